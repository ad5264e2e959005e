/* Normalising by given moments, and the two passes of its gradient. Each subtracts the mean before anything
 * else, which is exact for data that lies far from zero. */
#include "kernels/matmul.h"
#include "kernels/simd/channel_strips.h"
#include "kernels/simd/fused_map.h"

/* Some channels of one sample. */
typedef struct channel_figures {
    vec count, mean, rest, inverse_deviation;
} channel_figures;

TG_INLINE float *sample_row(const tg_view *view, int64_t sample) {
    return (float *)view->data + sample * view->stride[0];
}

TG_INLINE channel_figures figures_of(const tg_vertex *vertex, const tg_view *moments, int64_t sample,
                                     int64_t channel, int lanes) {
    const tg_channel_norm_arguments *arguments = vertex->arguments;
    const float *from = sample_row(moments, sample) + channel;
    const int64_t stride = moments->stride[1];
    vec count = vec_max(vec_one(), vec_load_lanes(from + TG_MOMENT_COUNT * stride, lanes));
    vec variance = vec_load_lanes(from + TG_MOMENT_SQUARES * stride, lanes) / count;
    return (channel_figures){count, vec_load_lanes(from + TG_MOMENT_MEAN * stride, lanes),
                             vec_load_lanes(from + TG_MOMENT_MEAN_REST * stride, lanes),
                             1.0F / vec_sqrt(variance + arguments->epsilon)};
}

TG_INLINE vec channels_or(const tg_view *optional, int64_t channel, int lanes, float otherwise) {
    return optional ? vec_load_lanes((const float *)optional->data + channel, lanes)
                    : vec_broadcast(otherwise);
}

/* The tables of a pass that writes: (x - MEAN) * SLOPE + OFFSET, and in the gradient + upstream * GAIN. */
enum { MEAN, SLOPE, OFFSET, GAIN };

/* Forward */

enum { FORWARD_X, FORWARD_Y, FORWARD_RESIDUAL, FORWARD_GATE };

TG_INLINE void normalize_columns(const run_columns *columns, int64_t row, bool relu) {
    vec y[RUN_VECTORS];
    run_prefetch_along(columns, FORWARD_X, row);
    run_prefetch_along(columns, FORWARD_Y, row);
    run_load(columns, FORWARD_X, row, y);
    FOR_EACH_VECTOR(columns) {
        y[v] = vec_fma(y[v] - table_load(columns, MEAN, v), table_load(columns, SLOPE, v),
                       table_load(columns, OFFSET, v));
    }
    if (columns->run.data[FORWARD_RESIDUAL]) {
        vec residual[RUN_VECTORS];
        run_prefetch_along(columns, FORWARD_RESIDUAL, row);
        run_load(columns, FORWARD_RESIDUAL, row, residual);
        FOR_EACH_VECTOR(columns) y[v] += residual[v];
    }
    if (relu) {
        FOR_EACH_VECTOR(columns) y[v] = vec_max(vec_zero(), y[v]);
    }
    if (columns->run.data[FORWARD_GATE]) {
        vec gate[RUN_VECTORS];
        run_load(columns, FORWARD_GATE, row, gate);
        FOR_EACH_VECTOR(columns) y[v] = vec_unless(vec_less_equal(gate[v], vec_zero()), y[v]);
    }
    run_store(columns, FORWARD_Y, row, y);
}

STRIP_ROWS_FUNCTION(normalize_run, normalize_columns(&columns, row, false))
STRIP_ROWS_FUNCTION(normalize_and_rectify_run, normalize_columns(&columns, row, true))

TG_KERNEL(normalize) {
    const tg_channel_norm_arguments *arguments = vertex->arguments;
    const tg_view *const *operands = vertex->operands;
    const tg_view *const *epilogue = operands + TG_NORMALIZE_EPILOGUE;
    const tg_view *views[RUN_VIEWS] = {operands[TG_NORMALIZE_X], operands[TG_NORMALIZE_Y],
                                       epilogue[TG_EPILOGUE_RESIDUAL], epilogue[TG_EPILOGUE_GATE]};
    const strip_tables tables = strip_tables_for(views[0], vertex->scratch);
    for (int64_t sample = 0; sample < views[0]->size[0]; sample++) {
        for (int64_t c = 0; c < tables.channels; c += VEC_LANES) {
            const int lanes = (int)tg_min(tables.channels - c, VEC_LANES);
            channel_figures figures = figures_of(vertex, operands[TG_NORMALIZE_MOMENTS], sample, c, lanes);
            vec slope = figures.inverse_deviation * channels_or(operands[TG_NORMALIZE_WEIGHT], c, lanes, 1);
            vec bias = channels_or(operands[TG_NORMALIZE_BIAS], c, lanes, 0) +
                       channels_or(epilogue[TG_EPILOGUE_BIAS], c, lanes, 0);
            strip_tables_set(&tables, MEAN, c, lanes, figures.mean);
            strip_tables_set(&tables, SLOPE, c, lanes, slope);
            strip_tables_set(&tables, OFFSET, c, lanes, vec_fnma(figures.rest, slope, bias));
        }
        walk_strips(&tables, views, sample, arguments->relu ? normalize_and_rectify_run : normalize_run);
    }
    return NULL;
}

TG_KERNEL(norm_coefficients) {
    enum { MOMENTS, WEIGHT, BIAS, TABLES };
    const tg_view *const *operands = vertex->operands;
    const tg_view *const *tables = operands + TABLES;
    for (int64_t sample = 0; sample < operands[MOMENTS]->size[0]; sample++) {
        for (int64_t c = 0; c < tables[MEAN]->size[1]; c += VEC_LANES) {
            const int lanes = (int)tg_min(tables[MEAN]->size[1] - c, VEC_LANES);
            channel_figures figures = figures_of(vertex, operands[MOMENTS], sample, c, lanes);
            vec slope = figures.inverse_deviation * channels_or(operands[WEIGHT], c, lanes, 1);
            vec offset = vec_fnma(figures.rest, slope, channels_or(operands[BIAS], c, lanes, 0));
            vec_store_lanes(sample_row(tables[MEAN], sample) + c, figures.mean, lanes);
            vec_store_lanes(sample_row(tables[SLOPE], sample) + c, slope, lanes);
            vec_store_lanes(sample_row(tables[OFFSET], sample) + c, offset, lanes);
        }
    }
    return NULL;
}

TG_FUSIBLE_MAP(apply_norm, 4, vec_fma(x - y, z, w))

/* Backward */

enum { BACKWARD_X, BACKWARD_UPSTREAM, BACKWARD_RESULT };
/* The tables of the sums, after MEAN: of upstream, and of upstream * (x - MEAN). */
enum { PLAIN = MEAN + 1, CENTRED, SUM_TABLES };

TG_INLINE void sum_columns(const run_columns *columns) {
    vec mean[RUN_VECTORS];
    vec plain[RUN_VECTORS];
    vec centred[RUN_VECTORS];
    FOR_EACH_VECTOR(columns) {
        mean[v] = table_load(columns, MEAN, v);
        plain[v] = centred[v] = vec_zero();
    }
    for (int64_t row = 0; row < columns->run.height; row++) {
        vec x[RUN_VECTORS];
        vec upstream[RUN_VECTORS];
        run_prefetch(columns, BACKWARD_X, row);
        run_prefetch(columns, BACKWARD_UPSTREAM, row);
        run_load(columns, BACKWARD_X, row, x);
        run_load(columns, BACKWARD_UPSTREAM, row, upstream);
        FOR_EACH_VECTOR(columns) {
            plain[v] += upstream[v];
            centred[v] = vec_fma(x[v] - mean[v], upstream[v], centred[v]);
        }
    }
    FOR_EACH_VECTOR(columns) {
        table_store(columns, PLAIN, v, table_load(columns, PLAIN, v) + plain[v]);
        table_store(columns, CENTRED, v, table_load(columns, CENTRED, v) + centred[v]);
    }
}

STRIP_RUN_FUNCTION(sum_run, sum_columns(&columns))

static vec table_total(const strip_tables *tables, int table, int64_t channel, int lanes) {
    vec total = vec_zero();
    for (int64_t row = 0; row < tables->rows; row++)
        total +=
            vec_load_lanes(tables->data + table * tables->stride + row * tables->channels + channel, lanes);
    return total;
}

TG_KERNEL(normalize_sums) {
    const tg_view *const *operands = vertex->operands;
    const tg_view *moments = operands[TG_NORM_GRADIENT_MOMENTS];
    const tg_view x = samples_of(operands[TG_NORM_GRADIENT_X], moments);
    const tg_view upstream = samples_of(operands[TG_NORM_GRADIENT_UPSTREAM], moments);
    const tg_view *views[RUN_VIEWS] = {&x, &upstream};
    const strip_tables tables = strip_tables_for(views[0], vertex->scratch);
    for (int64_t sample = 0; sample < views[0]->size[0] && tables.channels > 0; sample++) {
        const float *means = sample_row(moments, sample) + TG_MOMENT_MEAN * moments->stride[1];
        strip_tables_clear(&tables, SUM_TABLES);
        VEC_FOR_EACH(c, lanes, tables.channels,
                     strip_tables_set(&tables, MEAN, c, lanes, vec_load_lanes(means + c, lanes)));
        walk_strips(&tables, views, sample, sum_run);
        for (int64_t c = 0; c < tables.channels; c += VEC_LANES) {
            const int lanes = (int)tg_min(tables.channels - c, VEC_LANES);
            channel_figures figures = figures_of(vertex, moments, sample, c, lanes);
            vec plain = table_total(&tables, PLAIN, c, lanes);
            vec centred = vec_fnma(figures.rest, plain, table_total(&tables, CENTRED, c, lanes));
            vec_store_lanes(sample_row(operands[TG_NORM_GRADIENT_PLAIN], sample) + c, plain, lanes);
            vec_store_lanes(sample_row(operands[TG_NORM_GRADIENT_SCALED], sample) + c,
                            centred * figures.inverse_deviation, lanes);
        }
    }
    return NULL;
}

TG_INLINE void gradient_columns(const run_columns *columns, int64_t row) {
    vec x[RUN_VECTORS];
    vec result[RUN_VECTORS];
    run_prefetch_along(columns, BACKWARD_X, row);
    run_prefetch_along(columns, BACKWARD_UPSTREAM, row);
    run_prefetch_along(columns, BACKWARD_RESULT, row);
    run_load(columns, BACKWARD_X, row, x);
    run_load(columns, BACKWARD_UPSTREAM, row, result);
    FOR_EACH_VECTOR(columns) {
        vec through_moments = vec_fma(x[v] - table_load(columns, MEAN, v), table_load(columns, SLOPE, v),
                                      table_load(columns, OFFSET, v));
        result[v] = vec_fma(result[v], table_load(columns, GAIN, v), through_moments);
    }
    run_store(columns, BACKWARD_RESULT, row, result);
}

STRIP_ROWS_FUNCTION(gradient_run, gradient_columns(&columns, row))

TG_KERNEL(normalize_gradient) {
    const tg_channel_norm_arguments *arguments = vertex->arguments;
    const tg_view *const *operands = vertex->operands;
    const tg_view *views[RUN_VIEWS] = {operands[TG_NORM_GRADIENT_X], operands[TG_NORM_GRADIENT_UPSTREAM],
                                       operands[TG_NORM_GRADIENT_RESULT]};
    const strip_tables tables = strip_tables_for(views[0], vertex->scratch);
    for (int64_t sample = 0; sample < views[0]->size[0]; sample++) {
        const float *plain = sample_row(operands[TG_NORM_GRADIENT_PLAIN], sample);
        const float *scaled = sample_row(operands[TG_NORM_GRADIENT_SCALED], sample);
        for (int64_t c = 0; c < tables.channels; c += VEC_LANES) {
            const int lanes = (int)tg_min(tables.channels - c, VEC_LANES);
            channel_figures figures =
                figures_of(vertex, operands[TG_NORM_GRADIENT_MOMENTS], sample, c, lanes);
            vec gain =
                figures.inverse_deviation * channels_or(operands[TG_NORM_GRADIENT_WEIGHT], c, lanes, 1);
            /* Pooled sums have the weights in them already. */
            vec share = -(arguments->group_width > 1 ? figures.inverse_deviation : gain) / figures.count;
            vec slope = share * vec_load_lanes(scaled + c, lanes) * figures.inverse_deviation;
            strip_tables_set(&tables, MEAN, c, lanes, figures.mean);
            strip_tables_set(&tables, SLOPE, c, lanes, slope);
            strip_tables_set(&tables, OFFSET, c, lanes,
                             vec_fnma(figures.rest, slope, share * vec_load_lanes(plain + c, lanes)));
            strip_tables_set(&tables, GAIN, c, lanes, gain);
        }
        walk_strips(&tables, views, sample, gradient_run);
    }
    return NULL;
}
