/* Walks several strided views of one rank together, a stack of rows at a time, in row-major order. A view's
 * dimension of size 1 is broadcast. It needs no vector instructions, so scalar kernels use it too.
 *
 *     tg_rows rows;
 *     bool more = tg_rows_begin(&rows, views, 2, size, TG_ROWS_MERGED);
 *     for (; more; more = tg_rows_next(&rows))
 *         for (int64_t r = 0; r < rows.height; r++)
 *             work(tg_row(&rows, 0, r), tg_row(&rows, 1, r), rows.length);
 */
#ifndef TG_KERNELS_ROWS_H
#define TG_KERNELS_ROWS_H

#include "tegula/vertex.h"

enum { TG_ROWS_MOST_VIEWS = 10 };

typedef enum tg_rows_form {
    /* A row is the last dimension. How rows are stacked depends on strides, but their order does not. */
    TG_ROWS_AS_GIVEN,
    /* A row is as long as the strides allow: only for work whose result cannot depend on where rows end. */
    TG_ROWS_MERGED
} tg_rows_form;

typedef struct tg_rows_level {
    int64_t size;
    int64_t stride[TG_ROWS_MOST_VIEWS];
} tg_rows_level;

typedef struct tg_rows {
    int64_t length, height;             /* elements in a row, and rows in the stack */
    int64_t offset[TG_ROWS_MOST_VIEWS]; /* from each view's data to the stack, in elements */
    const tg_view *const *views;
    int view_count, level_count;
    tg_rows_level level[TG_MAX_RANK + 1]; /* innermost first: along a row, down the stack, then the rest */
    int64_t index[TG_MAX_RANK + 1];
} tg_rows;

/* Starts a walk over a block of the given sizes. Returns false when it is empty. */
static inline __attribute__((always_inline)) bool tg_rows_begin(tg_rows *rows, const tg_view *const *views,
                                                                int view_count, const int64_t *size,
                                                                tg_rows_form form) {
    int rank = views[0]->rank;
    int top = 0;
    rows->views = views;
    rows->view_count = view_count;
    rows->length = rows->height = rows->level_count = 0;
    rows->level[0].size = rows->level[1].size = 1;
    for (int v = 0; v < view_count; v++)
        rows->offset[v] = rows->level[0].stride[v] = rows->level[1].stride[v] = 0;
    for (int d = rank - 1; d >= 0; d--) {
        if (size[d] == 0) return false;
        if (size[d] == 1) continue;
        tg_rows_level *level = &rows->level[top];
        int64_t stride[TG_ROWS_MOST_VIEWS];
        bool joins = top > 0 || form == TG_ROWS_MERGED || d == rank - 1;
        for (int v = 0; v < view_count; v++) {
            stride[v] = views[v]->size[d] == 1 ? 0 : views[v]->stride[d];
            joins &=
                level->size == 1 ? (uint64_t)stride[v] <= 1 : stride[v] == level->stride[v] * level->size;
        }
        if (joins && level->size > 1) {
            level->size *= size[d];
            continue;
        }
        if (!joins) level = &rows->level[++top];
        level->size = size[d];
        rows->index[top] = 0;
        for (int v = 0; v < view_count; v++) level->stride[v] = stride[v];
    }
    rows->level_count = top + 1;
    rows->length = rows->level[0].size;
    rows->height = rows->level[1].size;
    return true;
}

/* For a reduction of views[0] into views[1], starts a walk over the terms of the first result. */
static inline bool tg_rows_begin_terms(tg_rows *rows, const tg_view *const *views) {
    int64_t reduced[TG_MAX_RANK] = {0};
    for (int d = 0; d < views[0]->rank; d++) reduced[d] = views[1]->size[d] == 1 ? views[0]->size[d] : 1;
    return tg_rows_begin(rows, views, 1, reduced, TG_ROWS_AS_GIVEN);
}

/* Moves to the next stack. After the last it returns false, and the walk is back at its start. */
static inline bool tg_rows_next(tg_rows *rows) {
    for (int l = 2; l < rows->level_count; l++) {
        const tg_rows_level *level = &rows->level[l];
        bool more = ++rows->index[l] < level->size;
        int64_t steps = more ? 1 : 1 - level->size;
        for (int v = 0; v < rows->view_count; v++) rows->offset[v] += steps * level->stride[v];
        if (more) return true;
        rows->index[l] = 0;
    }
    return false;
}

/* The distance between a row's elements: 1, or 0 where the view repeats one value along the row. */
static inline int64_t tg_row_step(const tg_rows *rows, int view) {
    return rows->level[0].stride[view];
}

/* The distance between the stack's rows. */
static inline int64_t tg_row_pitch(const tg_rows *rows, int view) {
    return rows->level[1].stride[view];
}

static inline int64_t tg_row_offset(const tg_rows *rows, int view, int64_t row) {
    return rows->offset[view] + row * tg_row_pitch(rows, view);
}

/* A row of an f32 view. */
static inline float *tg_row(const tg_rows *rows, int view, int64_t row) {
    return (float *)rows->views[view]->data + tg_row_offset(rows, view, row);
}

/* A row of a view whose elements have this size. */
static inline void *tg_row_of(const tg_rows *rows, int view, int64_t row, size_t element_bytes) {
    return (char *)rows->views[view]->data + tg_row_offset(rows, view, row) * (int64_t)element_bytes;
}

#endif
