/* Text files as editors and spreadsheets save them. Every reader of text starts here, and then sees UTF-8
 * with '\n' for each line end. Messages leave it to the caller to name the file. */
#ifndef TG_BASE_TEXT_H
#define TG_BASE_TEXT_H

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* Ends in a NUL and holds no other. Release it with tg_free(text.bytes). */
typedef struct tg_text {
    char *bytes;
    int64_t length;
} tg_text;

/* Takes UTF-8 and UTF-16 of either byte order, with or without a byte-order mark, and reads what is neither
 * as Windows-1252. Lines may end in LF, CRLF or CR. Binary data is TG_INVALID. */
tg_status tg_text_decode(const void *bytes, int64_t count, tg_text *out_text);

/* Whether a file that starts so may be text: it has no control characters but tabs and line ends. */
bool tg_text_is_start(const void *bytes, int64_t count);

/* One more than its line ends. */
int64_t tg_text_count_lines(const tg_text *text);

/* Reads `bytes`, or fewer at the end of the stream. */
typedef tg_status (*tg_pull)(void *stream, void *into, int64_t bytes, int64_t *out_pulled);

/* These decode a whole stream, whose size is 0 when unknown, or a file or pipe. One of more than `max_bytes`
 * is TG_INVALID. */
tg_status tg_text_gather(tg_pull pull, void *stream, int64_t size, int64_t max_bytes, tg_text *out_text);
tg_status tg_text_read(const char *path, int64_t max_bytes, tg_text *out_text);

/* Either may be NULL, which equals only itself. */
bool tg_texts_equal(const char *a, const char *b);

#endif
