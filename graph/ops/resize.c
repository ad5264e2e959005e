#include "graph/ops/resize.h"

#include <inttypes.h>
#include <math.h>

#include "base/number.h"
#include "graph/ops/expand.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/resize_table.h"
#include "kernels/resample.h"

/* The node: (x, spans, optional weights) */

static tg_resize_table table_of(const tg_graph *graph, const tg_node *node) {
    const tg_value_info *spans = tg_graph_info(graph, node->inputs[1]);
    const tg_value_info *weights = tg_graph_info(graph, node->inputs[2]);
    return (tg_resize_table){spans->shape.size[0], weights->shape.size[1], (tg_resize_span *)spans->data,
                             (float *)weights->data};
}

static tg_value apply_table(tg_graph *graph, const tg_op *op, const tg_resize_attributes *attributes,
                            tg_value x, const tg_resize_table *table) {
    const tg_value spans = tg_graph_constant(graph, TG_I32, &TG_SHAPE(table->places, 2), table->spans);
    tg_value weights = TG_NO_VALUE;
    if (table->weights)
        weights = tg_graph_constant(graph, TG_F32, &TG_SHAPE(table->places, table->taps), table->weights);
    if (weights != TG_NO_VALUE) graph->values.items[weights]->full_precision = true;
    return TG_APPLY(graph, op, attributes, x, spans, weights);
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_resize_axis *along = &((const tg_resize_attributes *)node->attributes)->along;
    *out = tg_moved_signature(graph, node->inputs[0], tg_graph_shape(graph, node->inputs[0]));
    out->shape.size[along->axis] = along->size;
    return 1;
}

/* Makes dimension 1 of x follow axis 1 by the narrowest straight band that holds every span. */
static void follow_band(tg_tiled *x, const tg_resize_table *table) {
    const int64_t divisor = 4096;
    const tg_resize_span *spans = table->spans;
    int64_t first = 0;
    int64_t last = table->places - 1;
    while (first < last && spans[first].count == 0) first++;
    while (first < last && spans[last].count == 0) last--;
    const int64_t slope = (spans[last].first - spans[first].first) * divisor / tg_max(last - first, 1);
    int64_t low = spans[first].first * divisor - first * slope;
    int64_t high = low;
    for (int64_t p = first; p <= last; p++) {
        if (spans[p].count == 0) continue;
        low = tg_min(low, (spans[p].first + 1) * divisor - 1 - p * slope);
        high = tg_max(high, (spans[p].first + spans[p].count - 1) * divisor - p * slope);
    }
    tg_tiled_window(x, 1, 1, slope, low, high, divisor);
}

static void measure(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    const double taps =
        tiling->kernel == &tg_kernel_resample ? (double)tiling->operands[2].cover.shape.size[1] : 1;
    const double row =
        block[2] == 1 ? tg_serial_operations(tiling->target, 1) : tg_padded_length(tiling->target, block[2]);
    work->operations = 2 * taps * row * tg_block_rows(tiling, block);
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_resize_attributes *attributes = node->attributes;
    const int axis = (int)attributes->along.axis;
    const tg_shape x_shape = tg_shape_around(tg_graph_shape(graph, node->inputs[0]), axis, axis + 1);
    const tg_shape shape = tg_shape_around(tg_graph_shape(graph, node->outputs[0]), axis, axis + 1);
    const tg_resize_table table = table_of(graph, node);
    tg_tiling_axes(tiling, &shape);
    follow_band(
        tg_tiled_broadcast(tiling, tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[0]), &x_shape)),
        &table);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[1]), 0, 1);
    tg_tiled *weights = tg_tiling_read(tiling, node->inputs[2]);
    tg_tiled_broadcast(tiling, tg_tiled_reshape(tg_tiling_write(tiling, node->outputs[0]), &shape));
    if (table.weights) {
        tg_tiled_follow(weights, 0, 1);
        tiling->kernel = &tg_kernel_resample;
    } else {
        tg_tiling_moves(tiling, &tg_kernel_resample_nearest);
    }
    const tg_resample_arguments arguments = {attributes->method.extrapolation_value};
    tg_tiling_set_arguments(tiling, &arguments, sizeof arguments);
    tiling->measure = measure;
}

static const tg_op gradient_op = {
    .name = "resize_gradient", .attribute_bytes = sizeof(tg_resize_attributes), .infer = infer, .tile = tile};

static tg_value gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    if (input != 0) return TG_NO_VALUE;
    const int64_t axis = ((const tg_resize_attributes *)node->attributes)->along.axis;
    const tg_resize_attributes attributes = {
        .along = {.axis = axis, .size = tg_graph_shape(graph, node->inputs[0])->size[axis]}};
    const tg_resize_table forward = table_of(graph, node);
    TG_SCOPED(tg_resize_table_release) tg_resize_table table = {0};
    if (!tg_graph_check(graph, tg_resize_table_transpose(&forward, attributes.along.size, &table)))
        return TG_NO_VALUE;
    return apply_table(graph, &gradient_op, &attributes, backward->of_output[0], &table);
}

/* One axis: (x, and constant tables that the builder derives from the attributes). */
static const tg_op resize_op = {.name = "resize",
                                .attribute_bytes = sizeof(tg_resize_attributes),
                                .infer = infer,
                                .gradient = gradient,
                                .tile = tile};

/* The builder */

static tg_value resize_axis(tg_graph *graph, tg_value x, const tg_resize_attributes *attributes) {
    const int64_t size = tg_graph_shape(graph, x)->size[attributes->along.axis];
    if (graph->status != TG_OK) return TG_NO_VALUE;
    TG_SCOPED(tg_resize_table_release) tg_resize_table table = {0};
    if (tg_graph_check(graph, tg_resize_table_make(attributes, size, &table)) &&
        !tg_resize_table_is_identity(&table, size))
        x = apply_table(graph, &resize_op, attributes, x, &table);
    return graph->status == TG_OK ? x : TG_NO_VALUE;
}

/* Copies the axes, with their numbers counted from the start. */
static bool check_axes(tg_graph *graph, tg_value x, const tg_resize_axis *axes, int32_t count,
                       tg_resize_axis *out_axes) {
    const tg_shape *shape = tg_graph_shape(graph, x);
    uint32_t seen = 0;
    for (int32_t i = 0; i < count; i++) {
        const int d = tg_resolve_axis(graph, "a resize", x, axes[i].axis);
        if (d < 0) return false;
        if (seen >> d & 1U)
            tg_graph_fail(graph, TG_INVALID, "a resize of %s names axis %d twice", tg_shape_text(shape).text,
                          d);
        if (!(axes[i].scale >= 0 && isfinite(axes[i].scale + axes[i].crop_begin + axes[i].crop_end)) ||
            (axes[i].scale == 0 && axes[i].size < 0))
            tg_graph_fail(graph, TG_INVALID,
                          "a resize of %s has a negative or non-finite scale, size or region for axis %d",
                          tg_shape_text(shape).text, d);
        if (graph->status != TG_OK) return false;
        seen |= 1U << d;
        out_axes[i] = axes[i];
        out_axes[i].axis = d;
    }
    return graph->status == TG_OK;
}

/* The scale that all the axes given by size share, or NaN if each has its own. */
static double common_scale(const tg_shape *shape, tg_resize_aspect aspect, const tg_resize_axis *axes,
                           int32_t count) {
    double common = NAN;
    for (int32_t i = 0; i < count && aspect != TG_RESIZE_STRETCH; i++) {
        if (axes[i].scale != 0 || shape->size[axes[i].axis] == 0) continue;
        const double scale = (double)axes[i].size / (double)shape->size[axes[i].axis];
        common = aspect == TG_RESIZE_NOT_LARGER ? fmin(common, scale) : fmax(common, scale);
    }
    return common;
}

/* Gives each axis its size, and returns the result's shape. */
static tg_shape settle_sizes(tg_graph *graph, const tg_shape *shape, tg_resize_aspect aspect,
                             tg_resize_axis *axes, int32_t count) {
    const double common = common_scale(shape, aspect, axes, count);
    tg_shape result = *shape;
    for (tg_resize_axis *along = axes; along < axes + count; along++) {
        const int64_t input = shape->size[along->axis];
        double size = (double)along->size;
        if (along->scale != 0) {
            /* Scales are stored as f32, and 10 times the nearest to 0.7 is only 7 when rounded to f32 too. */
            size = floorf((float)fmin((double)input * along->scale, 2.0 * TG_RESIZE_MOST_PLACES));
        } else if (!isnan(common)) {
            along->scale = common;
            size = floor((double)input * common + 0.5);
        }
        if (fmax(size, (double)input) > TG_RESIZE_MOST_PLACES || (input == 0 && size > 0))
            tg_graph_fail(graph, TG_INVALID,
                          "cannot resize axis %" PRId64
                          " of %s: it must not be empty, nor have more than %d places before or after",
                          along->axis, tg_shape_text(shape).text, TG_RESIZE_MOST_PLACES);
        else
            result.size[along->axis] = along->size = (int64_t)size;
    }
    return result;
}

tg_value tg_resize(tg_graph *graph, tg_value x, const tg_resize_method *method, const tg_resize_axis *axes,
                   int32_t axis_count) {
    const tg_value_info *info = tg_graph_info(graph, x);
    tg_resize_axis settled[TG_MAX_RANK] = {0};
    if (method->mode != TG_RESIZE_NEAREST && !tg_dtype_is_float(info->type))
        return tg_graph_fail(graph, TG_UNSUPPORTED, "a %s resize does not take %s; cast it to f32 first",
                             method->mode == TG_RESIZE_LINEAR ? "linear" : "cubic",
                             tg_dtype_name(info->type));
    if (!check_axes(graph, x, axes, axis_count, settled)) return TG_NO_VALUE;
    const tg_shape shape = settle_sizes(graph, &info->shape, method->aspect, settled, axis_count);
    if (tg_shape_is_valid(&shape) && tg_shape_count(&shape) == 0)
        return tg_full(graph, info->type, &shape, 0);
    /* Axes that shrink go first, which leaves the others less to do. */
    for (int grows = 0; grows < 2; grows++)
        for (int32_t i = axis_count - 1; i >= 0; i--)
            if ((settled[i].size > info->shape.size[settled[i].axis]) == grows)
                x = resize_axis(graph, x, &(tg_resize_attributes){*method, settled[i]});
    return x;
}
