# What the command's tests share: a scratch folder to work in, assertions, and data files made from bytes.
# shellcheck shell=bash
set -euo pipefail

tegula=$(realpath "${TEGULA_BUILD:?set it to the build folder}/tegula")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
    echo "FAILED at line ${BASH_LINENO[-2]}: $*" >&2
    tail -n 20 out err >&2
    exit 1
}

# exits STATUS ARGUMENTS... runs tegula, with its two streams in the files out and err.
exits() {
    local status=0
    "$tegula" "${@:2}" >out 2>err || status=$?
    [[ $status == "$1" ]] || fail "tegula ${*:2} exited with $status, not $1"
}

holds() {
    grep -qF -- "$2" "$1" || fail "$1 lacks: $2"
}

same() {
    cmp "$1" "$2" || fail "$1 and $2 differ"
}

# But for their times.
same_logs() {
    cmp <(sed 's/"time".*//' "$1") <(sed 's/"time".*//' "$2") || fail "$1 and $2 differ"
}

# refuses CAUSE ARGUMENTS...
refuses() {
    exits 2 "${@:2}"
    holds err "$1"
    [[ ! -s out ]] || fail "a refusal printed a result"
}

# The value of a key in the JSON object that was printed last.
field() {
    sed -n "s/.*\"$1\": \([^,}]*\).*/\1/p" out
}

# true_that EXPRESSION, in awk's arithmetic.
true_that() {
    LC_ALL=C awk "BEGIN { exit !($1) }" || fail "not true: $1"
}

bytes() {
    local escapes
    printf -v escapes '\\x%02x' "$@"
    printf '%b' "$escapes"
}

# idx SIZES... writes the header of an IDX file of bytes.
idx() {
    local size
    bytes 0 0 8 $#
    for size in "$@"; do bytes $((size >> 24)) $((size >> 16 & 255)) $((size >> 8 & 255)) $((size & 255)); done
}

# one_hot_rows COUNT VALUE IMAGES LABELS writes a set that 'tiny' can learn: row r has VALUE at r % 10, its label.
one_hot_rows() {
    local row pixels
    idx "$1" 10 >"$3"
    idx "$1" >"$4"
    for ((row = 0; row < $1; row++)); do
        pixels=(0 0 0 0 0 0 0 0 0 0)
        pixels[row % 10]=$2
        bytes "${pixels[@]}" >>"$3"
        bytes $((row % 10)) >>"$4"
    done
}
