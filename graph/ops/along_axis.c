#include "graph/ops/along_axis.h"

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/live.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "kernels/scan.h"

enum { WIDEST_VECTOR = 16 };

int tg_axis_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_axis_function *function = node->op->function;
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    if (!tg_dtype_is_float(x->type) && !function->integer)
        tg_graph_fail(graph, TG_UNSUPPORTED, "%s does not take %s; cast it to f32 first", node->op->name,
                      tg_dtype_name(x->type));
    *out = (tg_signature){x->type, x->shape, false};
    return 1;
}

/* Shows an operand as [outer, line], or as [outer, line, inner] when there is an axis for that. */
static void cover_lines(const tg_tiling *tiling, tg_tiled *operand, int axis) {
    const tg_axis *axes = tiling->grid.axes;
    int64_t length = operand->cover.shape.size[axis];
    if (tiling->grid.axis_count == 1)
        tg_tiled_reshape(operand, &TG_SHAPE(axes[0].extent, length));
    else
        tg_tiled_follow(tg_tiled_reshape(operand, &TG_SHAPE(axes[0].extent, length, axes[1].extent)), 2, 1);
    tg_tiled_follow(operand, 0, 0);
}

tg_live tg_axis_live(tg_demand *demand, int input) {
    const tg_node *node = demand->node;
    if (tg_graph_shape(demand->graph, node->outputs[0])->rank !=
        tg_graph_shape(demand->graph, node->inputs[input])->rank)
        return TG_ALL_LIVE;
    return tg_live_along(demand, input, 1U << ((const tg_axis_attributes *)node->attributes)->axis);
}

tg_value tg_axis_divide(tg_graph *graph, const tg_node *node, double workspace_bytes) {
    const tg_axis_function *function = node->op->function;
    const int axis = ((const tg_axis_attributes *)node->attributes)->axis;
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    const int64_t lines = tg_min(tg_shape_product(&x->shape, axis + 1, x->shape.rank), WIDEST_VECTOR);
    const double bytes =
        (double)x->shape.size[axis] * (double)lines * (node->input_count + 1) * sizeof(float);
    if (!function->compose || bytes <= workspace_bytes) return TG_NO_VALUE;
    const tg_value first = graph->values.count;
    tg_value inputs[TG_MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++) inputs[i] = tg_cast(graph, node->inputs[i], TG_F32);
    const tg_value result = tg_cast(graph, function->compose(graph, inputs, 1U << axis), x->type);
    /* Only the result is rounded, as the kernel's would be. */
    for (tg_value v = first; v < graph->values.count; v++)
        graph->values.items[v]->full_precision =
            v != result || tg_graph_info(graph, node->outputs[0])->full_precision;
    return result;
}

void tg_axis_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_axis_function *function = node->op->function;
    const tg_axis_attributes *attributes = node->attributes;
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    int axis = attributes->axis;
    int64_t length = x->shape.size[axis];
    int64_t inner = tg_shape_product(&x->shape, axis + 1, x->shape.rank);
    tg_tiling_axis(tiling, tg_shape_product(&x->shape, 0, axis), 1);
    if (inner != 1) tg_tiling_axis(tiling, inner, WIDEST_VECTOR);
    for (int i = 0; i < node->input_count; i++)
        cover_lines(tiling, tg_tiling_read(tiling, node->inputs[i]), axis);
    cover_lines(tiling, tg_tiling_write(tiling, node->outputs[0]), axis);

    tg_tiling_set_arguments(tiling, &(tg_scan_arguments){attributes->exclusive, attributes->reverse},
                            sizeof(tg_scan_arguments));
    tiling->divisible_axes = ~0U;
    bool is_real = tg_dtype_is_float(x->type);
    tiling->kernel = is_real ? function->real : function->integer;
    const tg_target *target = tiling->target;
    if (!is_real || (inner == 1 && function->row_cycles == 0)) {
        tiling->operations_per_point = (double)length * tg_serial_operations(target, TG_SCALAR_CYCLES);
    } else if (inner == 1) {
        tiling->operations_per_point = tg_padded_length(target, length) * function->operations +
                                       tg_serial_operations(target, function->row_cycles);
    } else {
        tiling->operations_per_point = (double)length * function->operations;
        tiling->measure = tg_measure_columns;
    }
}

tg_value tg_along_axis(tg_graph *graph, const tg_op *op, tg_value x, int64_t axis,
                       tg_axis_attributes attributes) {
    attributes.axis = tg_resolve_axis(graph, op->name, x, axis);
    return attributes.axis < 0 ? TG_NO_VALUE : TG_APPLY(graph, op, &attributes, x);
}
