/* The rows of a CSV text, one at a time, split into cells. libcsv reads the quotes. */
#ifndef TG_IO_DATASETS_ROWS_H
#define TG_IO_DATASETS_ROWS_H

#include <csv.h>

#include "base/alloc.h"

enum { TG_ROWS_MAX_COLUMNS = 1 << 20, TG_ROWS_MAX_BYTES = 64 << 20 /* of one row */ };

/* As a separator: any number of spaces, as in columns that are lined up. */
#define TG_RUN_OF_SPACES '\1'

typedef struct tg_rows {
    int64_t number; /* of the current row, from 1, as a spreadsheet shows it */
    int32_t width;  /* up to its last cell that is not empty; 0 after the last row */

    struct csv_parser parser;
    const char *rest;
    TG_LIST(char) bytes;
    TG_LIST(int32_t) starts;
    bool skips_empty_cells, row_ended;
    tg_status status;
} tg_rows;

/* `text` is as base/text.h gives it, and must outlast the rows. */
void tg_rows_open(const char *text, char separator, tg_rows *out_rows);
void tg_rows_close(tg_rows *rows);

/* Goes to the next row that has anything in it. */
tg_status tg_rows_next(tg_rows *rows);

/* Unquoted and trimmed, and empty past the row's end. It lasts until the next row. */
static inline const char *tg_rows_cell(const tg_rows *rows, int32_t column) {
    return column < rows->width ? rows->bytes.items + rows->starts.items[column] : "";
}

#endif
