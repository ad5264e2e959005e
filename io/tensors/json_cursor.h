/* Steps through a JSON text whose form the caller knows. jansson allocates every value, which for a header of
 * small tensors takes longer than loading them. So punctuation, plain texts and small integers are read in
 * place, and jansson gets the rest. */
#ifndef TG_IO_TENSORS_JSON_CURSOR_H
#define TG_IO_TENSORS_JSON_CURSOR_H

#include <jansson.h>

#include "base/alloc.h"

/* Starts as {text, end, heap}. The heap gets the texts that are read. */
typedef struct tg_json_cursor {
    const char *rest, *end;
    tg_heap *heap;
} tg_json_cursor;

/* Steps over any spaces. */
bool tg_json_is_at_end(tg_json_cursor *cursor);

/* Each of these fails with TG_INVALID if something else is next. Release a value with json_decref. */
tg_status tg_json_next_value(tg_json_cursor *cursor, json_t **out_value);
tg_status tg_json_next_text(tg_json_cursor *cursor, const char **out_text);
/* A list. All its integers are counted, and the first `room` are kept. */
tg_status tg_json_next_integers(tg_json_cursor *cursor, int64_t *out_integers, int32_t room,
                                int32_t *out_count);
/* An object. `read` is called after each key's colon, and must step over the value. */
tg_status tg_json_next_members(tg_json_cursor *cursor, tg_status (*read)(void *context, const char *key),
                               void *context);

#endif
