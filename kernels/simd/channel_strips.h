/* How the passes of kernels/channel_norm.h walk one sample's [rows, channels].
 *
 * Consecutive rows form a strip, as wide as fills whole vectors, and tables in scratch hold a pass's figures
 * for each element of a strip. A few strips make a run. A pass that sums goes down a run with some columns of
 * the tables in registers; one that writes goes along its strips, since memory is far quicker in its own
 * order. Rows with gaps between them meet the same places in the tables, one row of the strip at a time, so
 * strides change no sum. */
#ifndef TG_KERNELS_SIMD_CHANNEL_STRIPS_H
#define TG_KERNELS_SIMD_CHANNEL_STRIPS_H

#include "base/size.h"
#include "kernels/channel_norm.h"
#include "kernels/simd/reals.h"
#include "kernels/simd/row_runs.h"

enum { RUN_VIEWS = 4, RUN_VECTORS = 4, FULL_STRIP = 64 };

typedef struct strip_tables {
    float *data;
    int64_t stride; /* from one table to the next */
    int64_t rows, channels;
} strip_tables;

typedef struct strip_run {
    char *data[RUN_VIEWS];    /* NULL for an absent view */
    int64_t pitch[RUN_VIEWS]; /* in bytes */
    tg_dtype types[RUN_VIEWS];
    bool has_halves, is_dense;
    int64_t height, width;
    float *tables;
    int64_t table_stride;
} strip_run;

typedef void (*strip_run_fn)(const strip_run *run);

/* A pass that sums takes its rows in any shape. */
static inline tg_view samples_of(const tg_view *x, const tg_view *moments) {
    return tg_row_run(x, 3, moments->size[0]);
}

static inline strip_tables strip_tables_for(const tg_view *x, void *scratch) {
    int64_t channels = x->size[2];
    int64_t rows = 1;
    while (rows * channels % FULL_STRIP != 0 && 2 * rows * channels <= TG_LONGEST_STRIP &&
           2 * rows * TG_FEWEST_STRIPS <= x->size[1])
        rows *= 2;
    return (strip_tables){scratch, tg_round_up(rows * channels, TG_CACHE_LINE / sizeof(float)), rows,
                          channels};
}

/* Gives some channels of a table the same figures in every row of the strip. */
TG_INLINE void strip_tables_set(const strip_tables *tables, int table, int64_t channel, int lanes, vec v) {
    for (int64_t row = 0; row < tables->rows; row++)
        vec_store_lanes(tables->data + table * tables->stride + row * tables->channels + channel, v, lanes);
}

static inline void strip_tables_clear(const strip_tables *tables, int count) {
    memset(tables->data, 0, (size_t)(count * tables->stride) * sizeof(float));
}

/* Calls `function` on runs that cover the sample, in ascending order for each place in the tables. */
static inline void walk_strips(const strip_tables *tables, const tg_view *const views[RUN_VIEWS],
                               int64_t sample, strip_run_fn function) {
    /* A run of wide strips is as many streams through memory, of which a core follows only a few. */
    const int64_t tallest = tables->rows * tables->channels <= FULL_STRIP ? 64 : 8;
    strip_run run = {.is_dense = true, .table_stride = tables->stride};
    for (int v = 0; v < RUN_VIEWS; v++) {
        if (!views[v]) continue;
        run.is_dense &= views[v]->stride[1] == tables->channels;
        run.types[v] = views[v]->type;
        run.has_halves |= run.types[v] != TG_F32;
        run.pitch[v] = views[v]->stride[1] * tables->rows * real_bytes(run.types[v]);
    }
    for (int64_t first = 0, left = views[0]->size[1]; left > 0;) {
        const int64_t rows = tg_min(left, tables->rows);
        const int64_t joined = run.is_dense ? rows : 1;
        run.height = left >= tallest * rows ? tallest : left / rows;
        run.width = joined * tables->channels;
        for (int64_t row = 0; row < rows; row += joined) {
            for (int v = 0; v < RUN_VIEWS; v++)
                if (views[v])
                    run.data[v] = (char *)views[v]->data +
                                  (sample * views[v]->stride[0] + (first + row) * views[v]->stride[1]) *
                                      real_bytes(run.types[v]);
            run.tables = tables->data + row * tables->channels;
            function(&run);
        }
        first += run.height * rows;
        left -= run.height * rows;
    }
}

/* The columns of a run that are in registers: `vectors` and `has_halves` are constants, and so is `lanes`
 * unless `vectors` is 1. */
typedef struct run_columns {
    strip_run run;
    int64_t first;
    int vectors, lanes;
    bool has_halves;
} run_columns;

#define FOR_EACH_VECTOR(columns) TG_UNROLL for (int v = 0; v < (columns)->vectors; v++)

#define FOR_EACH_COLUMNS(run, has_halves, ...)                                                               \
    do {                                                                                                     \
        const int64_t step = (int64_t)RUN_VECTORS * VEC_LANES;                                               \
        int64_t first = 0;                                                                                   \
        for (; first + step <= (run)->width; first += step) {                                                \
            const run_columns columns = {*(run), first, RUN_VECTORS, VEC_LANES, has_halves};                 \
            __VA_ARGS__;                                                                                     \
        }                                                                                                    \
        VEC_FOR_EACH(i, lanes, (run)->width - first, {                                                       \
            const run_columns columns = {*(run), first + i, 1, lanes, has_halves};                           \
            __VA_ARGS__;                                                                                     \
        });                                                                                                  \
    } while (0)

/* Defines the strip_run_fn `name`, which runs the statements for each `columns` of the run. They are compiled
 * for f32 alone, and again for any mixture of types. */
#define STRIP_RUN_FUNCTION(name, ...)                                                                        \
    static void name(const strip_run *run) {                                                                 \
        if (run->has_halves)                                                                                 \
            FOR_EACH_COLUMNS(run, true, __VA_ARGS__);                                                        \
        else                                                                                                 \
            FOR_EACH_COLUMNS(run, false, __VA_ARGS__);                                                       \
    }

/* The same, for each `row` of the run in turn. */
#define STRIP_ROWS_FUNCTION(name, ...)                                                                       \
    static void name(const strip_run *given) {                                                               \
        const strip_run own = *given; /* which no store can change */                                        \
        for (int64_t row = 0; row < own.height && own.has_halves; row++)                                     \
            FOR_EACH_COLUMNS(&own, true, __VA_ARGS__);                                                       \
        for (int64_t row = 0; row < own.height && !own.has_halves; row++)                                    \
            FOR_EACH_COLUMNS(&own, false, __VA_ARGS__);                                                      \
    }

TG_INLINE tg_dtype run_type(const run_columns *columns, int view) {
    return columns->has_halves ? columns->run.types[view] : TG_F32;
}
TG_INLINE char *run_row(const run_columns *columns, int view, int64_t row) {
    return columns->run.data[view] + row * columns->run.pitch[view] +
           columns->first * real_bytes(run_type(columns, view));
}

TG_INLINE void load_row_as(const run_columns *columns, const char *from, tg_dtype type, vec *out) {
    FOR_EACH_VECTOR(columns)
    out[v] = load_reals(from + real_bytes(type) * v * VEC_LANES, type, columns->lanes);
}
TG_INLINE void store_row_as(const run_columns *columns, char *to, tg_dtype type, const vec *values) {
    FOR_EACH_VECTOR(columns)
    store_reals(to + real_bytes(type) * v * VEC_LANES, type, values[v], columns->lanes);
}

/* These move all the columns of a row, so that they ask for the type once. */
TG_INLINE void run_load(const run_columns *columns, int view, int64_t row, vec *out) {
    const char *from = run_row(columns, view, row);
    WITH_REAL_TYPE(type, run_type(columns, view), load_row_as(columns, from, type, out));
}
TG_INLINE void run_store(const run_columns *columns, int view, int64_t row, const vec *values) {
    char *to = run_row(columns, view, row);
    WITH_REAL_TYPE(type, run_type(columns, view), store_row_as(columns, to, type, values));
}

/* Hardware does not foresee a walk down columns. So each step of one asks for as much of the next run, in the
 * order of memory. */
TG_INLINE void run_prefetch(const run_columns *columns, int view, int64_t row) {
    const strip_run *run = &columns->run;
    if (!run->is_dense || columns->vectors == 1) return;
    const int64_t bytes = real_bytes(run_type(columns, view));
    const char *next = run->data[view] + run->height * (run->pitch[view] + columns->first * bytes) +
                       row * RUN_VECTORS * VEC_LANES * bytes;
    TG_UNROLL
    for (int64_t at = 0; at < bytes * RUN_VECTORS * VEC_LANES; at += TG_CACHE_LINE)
        vec_prefetch_far(next + at);
}

/* A walk along rows is foreseen, but not from as far ahead as main memory needs. */
TG_INLINE void run_prefetch_along(const run_columns *columns, int view, int64_t row) {
    enum { DISTANCE = 6144 };
    if (!columns->run.is_dense || columns->vectors == 1) return;
    const char *ahead = run_row(columns, view, row) + DISTANCE;
    TG_UNROLL
    for (int64_t at = 0; at < real_bytes(run_type(columns, view)) * RUN_VECTORS * VEC_LANES;
         at += TG_CACHE_LINE)
        vec_prefetch(ahead + at);
}

TG_INLINE float *table_element(const run_columns *columns, int table, int v) {
    return columns->run.tables + table * columns->run.table_stride + columns->first + v * VEC_LANES;
}
TG_INLINE vec table_load(const run_columns *columns, int table, int v) {
    return vec_load_lanes(table_element(columns, table, v), columns->lanes);
}
TG_INLINE void table_store(const run_columns *columns, int table, int v, vec value) {
    vec_store_lanes(table_element(columns, table, v), value, columns->lanes);
}

#endif
