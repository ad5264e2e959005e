#include "kernels/simd/map.h"

#include "base/size.h"

/* Short rows spend their time starting and ending. When every operand either runs on from row to row or
 * repeats one row, as a bias does, a run of rows is taken as one, against as many copies of the repeated row.
 */
enum { MOST_INPUTS = 4, RUN_ROWS = 16, SHORT_ROW = 48, WIDEST_ELEMENT = 4, FEWEST_ROWS = 4 * RUN_ROWS };

static bool can_join_rows(const tg_rows *rows) {
    for (int v = 0; v < rows->view_count; v++) {
        const bool runs_on = tg_row_step(rows, v) == 1 && tg_row_pitch(rows, v) == rows->length;
        const bool repeats =
            tg_row_pitch(rows, v) == 0 && tg_dtype_bytes(rows->views[v]->type) <= WIDEST_ELEMENT;
        if (!runs_on && !repeats) return false;
    }
    return true;
}

static __attribute__((noinline)) void map_joined_rows(const tg_rows *rows, tg_pointwise_arguments constants,
                                                      map_stack_fn function) {
    _Alignas(TG_CACHE_LINE) char copies[MOST_INPUTS][RUN_ROWS * SHORT_ROW * WIDEST_ELEMENT];
    tg_view stand_ins[MOST_INPUTS];
    const tg_view *views[MOST_INPUTS + 1];
    tg_rows runs = *rows;
    runs.views = views;
    for (int v = 0; v < rows->view_count; v++) {
        views[v] = rows->views[v];
        runs.level[1].stride[v] *= RUN_ROWS;
        if (tg_row_pitch(rows, v) != 0 || tg_row_step(rows, v) == 0) continue;
        const size_t bytes = tg_dtype_bytes(views[v]->type);
        const size_t row_bytes = (size_t)rows->length * bytes;
        for (size_t r = 0; r < RUN_ROWS; r++)
            memcpy(copies[v] + r * row_bytes, tg_row_of(rows, v, 0, bytes), row_bytes);
        stand_ins[v] = (tg_view){.data = copies[v], .type = views[v]->type};
        views[v] = &stand_ins[v];
        runs.offset[v] = 0;
    }
    runs.length = rows->length * RUN_ROWS;
    runs.height = rows->height / RUN_ROWS;
    function(&runs, constants.alpha, constants.beta);

    if (rows->height % RUN_ROWS == 0) return;
    for (int v = 0; v < rows->view_count; v++) runs.offset[v] = tg_row_offset(&runs, v, runs.height);
    runs.length = rows->length * (rows->height % RUN_ROWS);
    runs.height = 1;
    function(&runs, constants.alpha, constants.beta);
}

TG_INLINE bool begin(tg_rows *rows, const tg_view *const *views, int input_count) {
    return tg_rows_begin(rows, views, input_count + 1, views[input_count]->size, TG_ROWS_MERGED);
}

tg_fault TG_SIMD(tg_map)(const tg_view *const *views, int input_count,
                         const tg_pointwise_arguments *arguments, map_stack_fn function) {
    tg_pointwise_arguments constants = arguments ? *arguments : (tg_pointwise_arguments){0};
    tg_rows rows;
    /* With a constant count the loops over views unroll, which is much of a small block's time. */
    bool more = input_count == 1   ? begin(&rows, views, 1)
                : input_count == 2 ? begin(&rows, views, 2)
                                   : begin(&rows, views, input_count);
    const bool joins = rows.height >= FEWEST_ROWS && rows.length <= SHORT_ROW && can_join_rows(&rows);
    for (; more; more = tg_rows_next(&rows)) {
        if (joins)
            map_joined_rows(&rows, constants, function);
        else
            function(&rows, constants.alpha, constants.beta);
    }
    return NULL;
}
