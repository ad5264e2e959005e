#include "io/tensors/json_cursor.h"

#include <string.h>

enum { MOST_SAFE_DIGITS = 18 }; /* no such integer overflows */

static tg_status expect(const char *what) {
    return tg_fail(TG_INVALID, "%s is expected", what);
}

bool tg_json_is_at_end(tg_json_cursor *cursor) {
    const char *at = cursor->rest;
    while (at < cursor->end && (*at == ' ' || *at == '\t' || *at == '\n' || *at == '\r')) at++;
    cursor->rest = at;
    return at == cursor->end;
}

static bool is_next(tg_json_cursor *cursor, char mark) {
    return !tg_json_is_at_end(cursor) && *cursor->rest == mark;
}

static bool accept(tg_json_cursor *cursor, char mark) {
    bool is_there = is_next(cursor, mark);
    cursor->rest += is_there;
    return is_there;
}

tg_status tg_json_next_value(tg_json_cursor *cursor, json_t **out_value) {
    json_error_t error;
    *out_value = json_loadb(cursor->rest, (size_t)(cursor->end - cursor->rest),
                            JSON_REJECT_DUPLICATES | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    if (!*out_value) return tg_fail(TG_INVALID, "%s", error.text);
    cursor->rest += error.position;
    return TG_OK;
}

static bool is_plain(char c) {
    return c >= ' ' && c <= '~' && c != '"' && c != '\\';
}

static tg_status keep_text(const tg_json_cursor *cursor, const char *text, size_t length,
                           const char **out_text) {
    char *kept = TG_HEAP_NEW(cursor->heap, char, length + 1);
    if (!kept) return TG_NO_MEMORY;
    *out_text = memcpy(kept, text, length);
    return TG_OK;
}

tg_status tg_json_next_text(tg_json_cursor *cursor, const char **out_text) {
    if (!is_next(cursor, '"')) return expect("a text");
    const char *start = cursor->rest + 1;
    const char *at = start;
    while (at < cursor->end && is_plain(*at)) at++;
    if (at < cursor->end && *at == '"') {
        cursor->rest = at + 1;
        return keep_text(cursor, start, (size_t)(at - start), out_text);
    }
    json_auto_t *value = NULL;
    TG_TRY(tg_json_next_value(cursor, &value));
    return keep_text(cursor, json_string_value(value), json_string_length(value), out_text);
}

static tg_status next_integer(tg_json_cursor *cursor, int64_t *out_integer) {
    if (tg_json_is_at_end(cursor)) return expect("an integer");
    const char *start = cursor->rest;
    const char *at = start;
    int64_t integer = 0;
    for (; at < cursor->end && at - start < MOST_SAFE_DIGITS && *at >= '0' && *at <= '9'; at++)
        integer = 10 * integer + (*at - '0');
    bool has_leading_zero = *start == '0' && at - start > 1;
    if (at > start && at < cursor->end && (*at == ',' || *at == ']') && !has_leading_zero) {
        cursor->rest = at;
        *out_integer = integer;
        return TG_OK;
    }
    json_auto_t *value = NULL;
    TG_TRY(tg_json_next_value(cursor, &value));
    *out_integer = json_integer_value(value);
    return json_is_integer(value) ? TG_OK : expect("an integer");
}

tg_status tg_json_next_integers(tg_json_cursor *cursor, int64_t *out_integers, int32_t room,
                                int32_t *out_count) {
    *out_count = 0;
    if (!accept(cursor, '[')) return expect("a list");
    if (accept(cursor, ']')) return TG_OK;
    do {
        int64_t dropped = 0;
        TG_TRY(next_integer(cursor, *out_count < room ? &out_integers[*out_count] : &dropped));
        ++*out_count;
    } while (accept(cursor, ','));
    return accept(cursor, ']') ? TG_OK : expect("',' or ']'");
}

tg_status tg_json_next_members(tg_json_cursor *cursor, tg_status (*read)(void *context, const char *key),
                               void *context) {
    if (!accept(cursor, '{')) return expect("'{'");
    if (accept(cursor, '}')) return TG_OK;
    do {
        const char *key = NULL;
        TG_TRY(tg_json_next_text(cursor, &key));
        TG_TRY(accept(cursor, ':') ? read(context, key) : expect("':'"));
    } while (accept(cursor, ','));
    return accept(cursor, '}') ? TG_OK : expect("',' or '}'");
}
