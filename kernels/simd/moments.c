/* Means and centred squares in one pass. Each run is summed about the mean of the runs before it, so the
 * squares never hold much that has to cancel. */
#include "kernels/simd/channel_strips.h"

/* The moments of the same channels in several parts of the data. */
typedef struct moment_parts {
    const float *data;
    int64_t count, part_stride, field_stride;
} moment_parts;

#define WIDE_FIELD(parts, part, field, channel, lanes)                                                       \
    VEC_WIDEN(vec_load_lanes(                                                                                \
        (parts)->data + (part) * (parts)->part_stride + (field) * (parts)->field_stride + (channel), lanes))

static void merge(const moment_parts *parts, int64_t channels, float *to, int64_t field_stride) {
    for (int64_t c = 0; c < channels; c += VEC_LANES) {
        const int lanes = (int)tg_min(channels - c, VEC_LANES);
        wide_vec count = {0};
        wide_vec sum = {0};
        wide_vec squares = {0};
        for (int64_t p = 0; p < parts->count; p++) {
            wide_vec own = WIDE_FIELD(parts, p, TG_MOMENT_COUNT, c, lanes);
            count += own;
            sum += own * (WIDE_FIELD(parts, p, TG_MOMENT_MEAN, c, lanes) +
                          WIDE_FIELD(parts, p, TG_MOMENT_MEAN_REST, c, lanes));
        }
        wide_vec mean = sum / (count + DBL_MIN); /* 0 for no data; it changes no other count */
        for (int64_t p = 0; p < parts->count; p++) {
            wide_vec distance = WIDE_FIELD(parts, p, TG_MOMENT_MEAN, c, lanes) - mean +
                                WIDE_FIELD(parts, p, TG_MOMENT_MEAN_REST, c, lanes);
            squares += WIDE_FIELD(parts, p, TG_MOMENT_SQUARES, c, lanes) +
                       WIDE_FIELD(parts, p, TG_MOMENT_COUNT, c, lanes) * distance * distance;
        }
        vec rounded = VEC_NARROW(mean);
        vec_store_lanes(to + TG_MOMENT_COUNT * field_stride + c, VEC_NARROW(count), lanes);
        vec_store_lanes(to + TG_MOMENT_MEAN * field_stride + c, rounded, lanes);
        vec_store_lanes(to + TG_MOMENT_MEAN_REST * field_stride + c, VEC_NARROW(mean - VEC_WIDEN(rounded)),
                        lanes);
        vec_store_lanes(to + TG_MOMENT_SQUARES * field_stride + c, VEC_NARROW(squares), lanes);
    }
}

/* Takes in a run whose distances from `centre`, the mean so far, have this sum and these squares. */
TG_INLINE void advance_moments(const run_columns *columns, int v, vec centre, vec sum, vec squares) {
    vec count = table_load(columns, TG_MOMENT_COUNT, v);
    vec rest = table_load(columns, TG_MOMENT_MEAN_REST, v);
    vec earlier = count * rest;
    sum += earlier;
    count += (float)columns->run.height;
    vec shift = sum / count;
    vec mean = centre + shift;
    squares = vec_max(vec_zero(), vec_fnma(sum, shift, vec_fma(earlier, rest, squares)));
    table_store(columns, TG_MOMENT_COUNT, v, count);
    table_store(columns, TG_MOMENT_MEAN, v, mean);
    table_store(columns, TG_MOMENT_MEAN_REST, v, shift - (mean - centre));
    table_store(columns, TG_MOMENT_SQUARES, v, table_load(columns, TG_MOMENT_SQUARES, v) + squares);
}

TG_INLINE void add_columns(const run_columns *columns) {
    vec centre[RUN_VECTORS];
    vec sum[RUN_VECTORS];
    vec squares[RUN_VECTORS];
    const bool is_first = *table_element(columns, TG_MOMENT_COUNT, 0) == 0;
    vec x[RUN_VECTORS];
    run_load(columns, 0, 0, x);
    FOR_EACH_VECTOR(columns) {
        centre[v] = is_first ? x[v] : table_load(columns, TG_MOMENT_MEAN, v);
        sum[v] = squares[v] = vec_zero();
    }
    for (int64_t row = 0; row < columns->run.height; row++) {
        run_prefetch(columns, 0, row);
        run_load(columns, 0, row, x);
        FOR_EACH_VECTOR(columns) {
            vec distance = x[v] - centre[v];
            sum[v] += distance;
            squares[v] = vec_fma(distance, distance, squares[v]);
        }
    }
    FOR_EACH_VECTOR(columns) advance_moments(columns, v, centre[v], sum[v], squares[v]);
}

STRIP_RUN_FUNCTION(add_run, add_columns(&columns))

TG_KERNEL(moments) {
    const tg_view *moments = vertex->operands[1];
    const tg_view x = samples_of(vertex->operands[0], moments);
    const tg_view *views[RUN_VIEWS] = {&x};
    const strip_tables tables = strip_tables_for(views[0], vertex->scratch);
    const moment_parts parts = {tables.data, tables.rows, tables.channels, tables.stride};
    for (int64_t sample = 0; sample < moments->size[0] && tables.channels > 0; sample++) {
        strip_tables_clear(&tables, TG_MOMENT_FIELDS);
        walk_strips(&tables, views, sample, add_run);
        merge(&parts, tables.channels, (float *)moments->data + sample * moments->stride[0],
              moments->stride[1]);
    }
    return NULL;
}

TG_KERNEL(merge_moments) {
    const tg_view *from = vertex->operands[0];
    const tg_view *to = vertex->operands[1];
    for (int64_t sample = 0; sample < to->size[1]; sample++) {
        const moment_parts parts = {(const float *)from->data + sample * from->stride[1], from->size[0],
                                    from->stride[0], from->stride[2]};
        merge(&parts, to->size[3], (float *)to->data + sample * to->stride[1], to->stride[2]);
    }
    return NULL;
}
