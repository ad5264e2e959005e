#include "io/datasets/rows.h"

#include <inttypes.h>
#include <string.h>

#include "base/size.h"

#define NO_BREAK_SPACE "\xC2\xA0"

/* libcsv grows its buffer by a fixed step. */
enum { BUFFER_STEP = 256 << 10 };
enum { BLOCK_BYTES = 64 };

void tg_rows_open(const char *text, char separator, tg_rows *out_rows) {
    *out_rows = (tg_rows){.rest = text, .skips_empty_cells = separator == TG_RUN_OF_SPACES};
    csv_init(&out_rows->parser, CSV_REPALL_NL);
    csv_set_delim(&out_rows->parser, out_rows->skips_empty_cells ? ' ' : (unsigned char)separator);
    csv_set_blk_size(&out_rows->parser, BUFFER_STEP);
}

void tg_rows_close(tg_rows *rows) {
    csv_free(&rows->parser);
    tg_free(rows->bytes.items);
    tg_free(rows->starts.items);
}

/* The bytes of the space at one end of a cell, or 0. */
static inline size_t space_at_end(const char *cell, size_t length, bool at_front) {
    if (length == 0) return 0;
    char outer = cell[at_front ? 0 : length - 1];
    if (outer == ' ' || outer == '\t') return 1;
    if (length < 2 || outer != NO_BREAK_SPACE[!at_front]) return 0;
    return memcmp(at_front ? cell : cell + length - 2, NO_BREAK_SPACE, 2) == 0 ? 2 : 0;
}

/* Appends to the row's bytes, with room for a NUL after them. NULL when memory runs out. */
static char *keep_bytes(tg_rows *rows, const char *text, size_t length) {
    int32_t *capacity = &rows->bytes.capacity;
    while (rows->bytes.count + (int64_t)length >= *capacity)
        if (!tg_list_reserve(&rows->bytes.items, *capacity, capacity, 1)) return NULL;
    char *kept = rows->bytes.items + rows->bytes.count;
    rows->bytes.count += (int32_t)length + 1;
    return length ? memcpy(kept, text, length) : kept;
}

/* Trims and ends a cell that lies in the row's bytes. */
static inline tg_status add_cell(tg_rows *rows, char *cell, size_t length) {
    for (size_t space; (space = space_at_end(cell, length, true)); length -= space) cell += space;
    for (size_t space; (space = space_at_end(cell, length, false));) length -= space;
    if (length == 0 && rows->skips_empty_cells) return TG_OK;
    if (rows->starts.count == TG_ROWS_MAX_COLUMNS)
        return tg_fail(TG_INVALID, "row %" PRId64 " is past the limit of %d columns", rows->number,
                       TG_ROWS_MAX_COLUMNS);
    int32_t *capacity = &rows->starts.capacity;
    if (rows->starts.count == *capacity &&
        !tg_list_reserve(&rows->starts.items, *capacity, capacity, sizeof(int32_t)))
        return TG_NO_MEMORY;
    rows->starts.items[rows->starts.count++] = (int32_t)(cell - rows->bytes.items);
    if (length) rows->width = rows->starts.count;
    cell[length] = '\0';
    return TG_OK;
}

/* A bit for each such byte among the first BLOCK_BYTES. With memchr each cell would wait for the one before.
 */
static uint64_t find_all(const char *text, int64_t length, unsigned char byte) {
    const uint64_t ones = 0x0101010101010101U, low_bits = 0x7F * ones;
    length = tg_min(length, BLOCK_BYTES);
    uint64_t found = 0;
    int64_t at = 0;
    for (uint64_t word; at + 8 <= length; at += 8) {
        memcpy(&word, text + at, sizeof word);
        word ^= byte * ones;
        uint64_t zeros =
            ~(((word & low_bits) + low_bits) | word | low_bits); /* the top bit of each zero byte */
        found |= zeros * 0x0002040810204081U >> 56 << at;        /* gathered into one */
    }
    for (; at < length; at++) found |= (uint64_t)((unsigned char)text[at] == byte) << at;
    return found;
}

/* Text with no quote or line end. */
static tg_status split_plain(tg_rows *rows, const char *text, size_t length) {
    char *cell = keep_bytes(rows, text, length);
    if (!cell) return TG_NO_MEMORY;
    const unsigned char separator = csv_get_delim(&rows->parser);
    char *end = cell + length;
    for (char *block = cell; block < end; block += tg_min(end - block, BLOCK_BYTES))
        for (uint64_t found = find_all(block, end - block, separator); found; found &= found - 1) {
            char *stop = block + __builtin_ctzll(found);
            TG_TRY(add_cell(rows, cell, (size_t)(stop - cell)));
            cell = stop + 1;
        }
    return add_cell(rows, cell, (size_t)(end - cell));
}

static void on_cell(void *cell, size_t length, void *context) {
    tg_rows *rows = context;
    if (rows->status != TG_OK) return;
    char *kept = keep_bytes(rows, cell, length);
    rows->status = kept ? add_cell(rows, kept, length) : TG_NO_MEMORY;
}

static void on_row_end(int ending, void *context) {
    (void)ending;
    ((tg_rows *)context)->row_ended = true;
}

static tg_status check_length(const tg_rows *rows, int64_t bytes) {
    if (bytes <= TG_ROWS_MAX_BYTES) return TG_OK;
    return tg_fail(TG_INVALID, "row %" PRId64 " is past the limit of %d bytes; is a quote left open?",
                   rows->number, TG_ROWS_MAX_BYTES);
}

/* The parser gets a line at a time, so that it stops where the row does. A quoted cell may hold several. */
static tg_status parse_quoted(tg_rows *rows, const char *row_start) {
    rows->row_ended = false;
    while (!rows->row_ended && *rows->rest && rows->status == TG_OK) {
        size_t length = strcspn(rows->rest, "\n");
        length += rows->rest[length] == '\n';
        TG_TRY(check_length(rows, rows->rest + length - row_start));
        if (csv_parse(&rows->parser, rows->rest, length, on_cell, on_row_end, rows) != length)
            return tg_fail_no_memory();
        rows->rest += length;
    }
    if (!rows->row_ended) csv_fini(&rows->parser, on_cell, on_row_end, rows);
    return rows->status;
}

/* libcsv goes byte by byte, so it starts only at the row's first cell that has a quote. */
static tg_status read_row(tg_rows *rows) {
    rows->number++;
    rows->bytes.count = rows->starts.count = 0;
    const char *start = rows->rest;
    const char *end = strchrnul(start, '\n');
    TG_TRY(check_length(rows, end - start));
    const char *quote = memchr(start, '"', (size_t)(end - start));
    const char *stop = quote ? memrchr(start, csv_get_delim(&rows->parser), (size_t)(quote - start)) : end;
    if (stop) {
        TG_TRY(split_plain(rows, start, (size_t)(stop - start)));
        rows->rest = *stop ? stop + 1 : stop;
    }
    return quote ? parse_quoted(rows, start) : TG_OK;
}

tg_status tg_rows_next(tg_rows *rows) {
    for (rows->width = 0; rows->width == 0 && *rows->rest;) TG_TRY(read_row(rows));
    return TG_OK;
}
