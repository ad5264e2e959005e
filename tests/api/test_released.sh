#!/usr/bin/env bash
# Today's headers and shared library keep all that released.h records, and may have more. The check is itself checked,
# on headers with one break each.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cat >check.c <<'END'
#include <string.h>
#include <tegula/tegula.h>

#define OF(type, member) __typeof__(((type *)0)->member)
#define VALUE(name, value) _Static_assert(name == value, #name " has another value");
#define AT_LEAST(name, value) _Static_assert(name >= value, #name " is smaller");
#define TEXT(name, value) failures += strcmp(name, value) != 0;
#define GROWING(type, ...) typedef struct __VA_ARGS__ released_##type;
#define CLOSED(type, ...) \
    GROWING(type, __VA_ARGS__) _Static_assert(sizeof(type) == sizeof(released_##type), #type " has another size");
#define MEMBER(type, member) \
    _Static_assert(offsetof(type, member) == offsetof(released_##type, member) && \
                   __builtin_types_compatible_p(OF(type, member), OF(released_##type, member)), \
                   #type "." #member " has another place or type");
#define CALLBACK(result, name, parameters) \
    _Static_assert(__builtin_types_compatible_p(name, result(*) parameters), #name " has another signature");
#define FUNCTION(result, name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name " has another signature"); \
    linked = (void (*)(void))name;

static void (*volatile linked)(void);

int main(void) {
    int failures = 0;
#include "released.h"
    return failures;
}
END

keeps_the_api() {
    cc -std=c11 -I"$1" -I"$here" check.c -L"$TEGULA_BUILD" -ltegula -Wl,--allow-shlib-undefined -o check
}
keeps_the_api "$TEGULA_SOURCE/include"
# A sanitized library cannot be loaded by a program that is not.
grep -q '^TEGULA_SANITIZE:STRING=.' "$TEGULA_BUILD/CMakeCache.txt" || LD_LIBRARY_PATH=$TEGULA_BUILD ./check

edited() {
    rm -rf include
    cp -r "$TEGULA_SOURCE/include" .
    sed -i "$1" include/tegula/*.h
    keeps_the_api include 2>errors
}
edited 's/^} tg_options;/int later; &/; s/^} tg_mode;/, TG_MODE_LATER &/'
for break in 's/^    TG_MODE_EVALUATION,/TG_MODE_LATER, &/' 's/^} tg_head;/int later; &/' \
    's/double clip_norm;/int64_t clip_norm;/' 's/(tg_executor \*executor, int64_t steps/(tg_executor *executor, int steps/'; do
    edited "$break" && echo "the change '$break' was not noticed" && exit 1
    grep -q 'has another' errors
done
