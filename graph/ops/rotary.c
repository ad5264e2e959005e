#include "graph/ops/rotary.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/expand.h"
#include "graph/ops/live.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "kernels/rotary.h"

enum { X, COSINES, SINES, INPUTS };
enum { OPERATIONS = 4 };

static int64_t row_length(const tg_shape *shape) {
    return shape->rank ? shape->size[shape->rank - 1] : 1;
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int64_t span = ((const tg_rotary_arguments *)node->attributes)->span;
    *out = tg_signature_like(graph, node->inputs[X], false);
    const int64_t length = row_length(&out->shape);
    if (span < 1 || length % 2 || length / 2 % span)
        tg_graph_fail(graph, TG_INVALID, "the rows of %s do not divide into pairs that are %" PRId64 " apart",
                      tg_shape_text(&out->shape).text, span);
    for (int i = 0; i < INPUTS; i++) {
        const tg_value_info *info = tg_graph_info(graph, node->inputs[i]);
        if (!tg_dtype_is_float(info->type) || row_length(&info->shape) != length ||
            !tg_broadcasts_to(&info->shape, &out->shape))
            tg_graph_fail(graph, TG_INVALID,
                          "a rotary embedding needs reals whose whole rows broadcast to %s, not %s %s",
                          tg_shape_text(&out->shape).text, tg_dtype_name(info->type),
                          tg_shape_text(&info->shape).text);
    }
    return 1;
}

static tg_value gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    const tg_value upstream = backward->of_output[0];
    tg_rotary_arguments arguments = *(const tg_rotary_arguments *)node->attributes;
    if (input == X) {
        arguments.transposed = true;
        return TG_APPLY(graph, node->op, &arguments, upstream, node->inputs[COSINES], node->inputs[SINES]);
    }
    tg_value factor = node->inputs[X];
    if (input == SINES) { /* they multiply x after a quarter turn */
        const tg_shape row = TG_SHAPE(row_length(tg_graph_shape(graph, factor)));
        const tg_value zeros = tg_full(graph, TG_F32, &row, 0);
        factor = tg_rotary(graph, factor, zeros, tg_full(graph, TG_F32, &row, 1), arguments.span);
    }
    return tg_gradient_for_input(backward, input, tg_multiply(graph, upstream, factor));
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_shape *shape = tg_graph_shape(graph, node->outputs[0]);
    const int64_t run = 2 * ((const tg_rotary_arguments *)node->attributes)->span;
    for (int d = 0; d < shape->rank; d++)
        tg_tiling_axis(tiling, shape->size[d], d == shape->rank - 1 ? run : 1);
    for (int i = 0; i < INPUTS; i++) tg_tiled_broadcast(tiling, tg_tiling_read(tiling, node->inputs[i]));
    tg_tiled_broadcast(tiling, tg_tiling_write(tiling, node->outputs[0]));
    tiling->kernel = &tg_kernel_rotary;
    tiling->divisible_axes = (1U << (shape->rank - 1)) - 1;
    tiling->operations_per_point = OPERATIONS;
    tiling->measure = tg_measure_rows;
}

static tg_live live(tg_demand *demand, int input) {
    const int rank = tg_graph_shape(demand->graph, demand->node->outputs[0])->rank;
    return tg_live_along(demand, input, 1U << (rank - 1));
}

static const tg_op rotary_op = {.name = "rotary",
                                .attribute_bytes = sizeof(tg_rotary_arguments),
                                .infer = infer,
                                .gradient = gradient,
                                .live = live,
                                .tile = tile};

tg_value tg_rotary(tg_graph *graph, tg_value x, tg_value cosines, tg_value sines, int64_t span) {
    return TG_APPLY(graph, &rotary_op, &(tg_rotary_arguments){.span = span}, x, cosines, sines);
}
