#include "graph/ops/reduce.h"

#include <math.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/logic.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reshape.h"
#include "kernels/integer.h"
#include "kernels/reduce.h"
#include "kernels/unary.h"

/* A reduction's attribute is the result's shape, from which x's shape is a broadcast. */
typedef struct reduction {
    const tg_kernel *real, *integer;
    int operations;
    bool is_sum; /* of reals, it gives f32 whatever they are stored as */
    tg_value (*of_nothing)(tg_graph *graph, tg_dtype type);
} reduction;

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const reduction *kind = node->op->function;
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    bool is_real_sum = kind->is_sum && tg_dtype_is_float(x->type);
    *out = (tg_signature){is_real_sum ? TG_F32 : x->type, *(const tg_shape *)node->attributes, is_real_sum};
    if (!tg_broadcasts_to(&out->shape, &x->shape))
        tg_graph_fail(graph, TG_INVALID, "%s cannot reduce %s to %s", node->op->name,
                      tg_shape_text(&x->shape).text, tg_shape_text(&out->shape).text);
    return 1;
}

/* Joins neighbouring dimensions that are both kept or both reduced, so that the kernel's rows are long. */
static void join_dimensions(const tg_shape *x, const tg_shape *result, tg_shape *out_x,
                            tg_shape *out_result) {
    int rank = 0;
    bool was_reduced = false;
    for (int d = 0; d < x->rank; d++) {
        if (x->size[d] == 1) continue;
        int own = d - (x->rank - result->rank);
        bool reduced = own < 0 || result->size[own] == 1;
        if (rank == 0 || reduced != was_reduced) {
            out_x->size[rank] = out_result->size[rank] = 1;
            rank++;
        }
        out_x->size[rank - 1] *= x->size[d];
        if (!reduced) out_result->size[rank - 1] *= x->size[d];
        was_reduced = reduced;
    }
    out_x->rank = out_result->rank = rank;
}

/* Where the last axis is reduced, each result folds a vector's lanes together. Where it is kept, each row
 * waits for the one before. */
static void measure(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    enum { FOLD_CYCLES = 4, LATENCY_CYCLES = 3 };
    const int last = tiling->grid.axis_count - 1;
    if (last < 0) return;
    const double elements = tg_padded_length(tiling->target, block[last]);
    const double row = tiling->operands[1].cover.shape.size[last] == 1
                           ? elements + tg_serial_operations(tiling->target, FOLD_CYCLES)
                           : fmax(elements, tg_serial_operations(tiling->target, LATENCY_CYCLES));
    work->operations = tg_block_rows(tiling, block) * row * tiling->operations_per_point;
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const reduction *kind = node->op->function;
    bool is_real = tg_dtype_is_float(tg_graph_type(graph, node->inputs[0]));
    tg_shape x = {0};
    tg_shape kept = {0};
    join_dimensions(tg_graph_shape(graph, node->inputs[0]), node->attributes, &x, &kept);
    tg_tiling_axes(tiling, &x);
    tg_tiled_broadcast(tiling, tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[0]), &x));
    tg_tiled *result =
        tg_tiled_broadcast(tiling, tg_tiled_reshape(tg_tiling_write(tiling, node->outputs[0]), &kept));
    tiling->kernel = is_real ? kind->real : kind->integer;
    tiling->operations_per_point =
        is_real ? kind->operations : tg_serial_operations(tiling->target, TG_SCALAR_CYCLES);
    if (is_real) tiling->measure = measure;
    for (int d = 0; d < kept.rank; d++) tiling->sliceable_axes |= (uint32_t)(kept.size[d] == 1) << d;
    if (!is_real || !kind->is_sum) result->combine = tiling->kernel;
    tiling->divisible_axes = ~tiling->sliceable_axes;
}

static tg_value sum_gradient(tg_backward *backward, int input) {
    const tg_value_info *x = tg_graph_info(backward->graph, backward->node->inputs[input]);
    return tg_broadcast_to(backward->graph, tg_cast(backward->graph, backward->of_output[0], x->type),
                           &x->shape);
}

static tg_value sum_of_squares_gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    tg_value twice = tg_affine(graph, backward->of_output[0], 2, 0);
    return tg_gradient_for_input(backward, input, tg_multiply(graph, backward->node->inputs[input], twice));
}

static tg_value extreme_gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    tg_value ties = tg_cast(graph, tg_equal(graph, node->inputs[input], node->outputs[0]), TG_F32);
    tg_value share = tg_divide(graph, backward->of_output[0], tg_sum_to(graph, ties, node->attributes));
    return tg_gradient_for_input(backward, input, tg_multiply(graph, ties, share));
}

static tg_value zero(tg_graph *graph, tg_dtype type) {
    return tg_graph_scalar(graph, type, 0);
}

/* An extreme's gradient divides by how many elements equal it. In a row that was skipped and is made again
 * for the backward pass, none may. */
static tg_live live(tg_demand *demand, int input) {
    demand->poles = demand->node->op->gradient == extreme_gradient;
    return tg_live_broadcast(demand, input);
}

#define REDUCTION(name_, gradient_, sums_rows_, ...)                                                         \
    {                                                                                                        \
        .name = #name_, .attribute_bytes = sizeof(tg_shape), .infer = infer, .gradient = (gradient_),        \
        .live = live, .build_part = tg_part_of_shape, .tile = tile, .sums_rows = (sums_rows_),               \
        .function = &(const reduction) {                                                                     \
            &tg_kernel_##name_, __VA_ARGS__                                                                  \
        }                                                                                                    \
    }

const tg_op tg_op_sum = REDUCTION(sum, sum_gradient, true, &tg_kernel_integer_sum, 1, true, zero);
static const tg_op sum_of_squares_op =
    REDUCTION(sum_of_squares, sum_of_squares_gradient, false, NULL, 1, true, zero);
static const tg_op largest_op =
    REDUCTION(largest, extreme_gradient, false, &tg_kernel_integer_largest, 2, false, tg_lowest_value);
static const tg_op smallest_op =
    REDUCTION(smallest, extreme_gradient, false, &tg_kernel_integer_smallest, 2, false, tg_highest_value);

static tg_value reduce_to(tg_graph *graph, const tg_op *op, tg_value x, const tg_shape *shape) {
    const reduction *kind = op->function;
    int64_t count = tg_shape_count(tg_graph_shape(graph, x));
    if (count == 0) return tg_broadcast_to(graph, kind->of_nothing(graph, tg_graph_type(graph, x)), shape);
    if (count == tg_shape_count(shape) && op != &sum_of_squares_op) return tg_reshape(graph, x, shape);
    return TG_APPLY(graph, op, shape, x);
}

tg_value tg_sum_to(tg_graph *graph, tg_value x, const tg_shape *shape) {
    return tg_cast(graph, reduce_to(graph, &tg_op_sum, x, shape), tg_graph_type(graph, x));
}

tg_value tg_sum_of_squares(tg_graph *graph, tg_value x) {
    tg_value flat = tg_reshape(graph, x, &TG_SHAPE(tg_shape_count(tg_graph_shape(graph, x))));
    return reduce_to(graph, &sum_of_squares_op, flat, &TG_SHAPE(1));
}

/* Reduces, keeping every dimension. */
static tg_value reduce(tg_graph *graph, const tg_op *op, tg_value x, uint32_t dimensions) {
    tg_shape shape = *tg_graph_shape(graph, x);
    if (dimensions >> shape.rank)
        return tg_graph_fail(graph, TG_INVALID, "a reduction of %s names an axis that it does not have",
                             tg_shape_text(&shape).text);
    for (int d = 0; d < shape.rank; d++)
        if (dimensions >> d & 1U) shape.size[d] = 1;
    return reduce_to(graph, op, x, &shape);
}

/* Gives a reduction of x the type of x, and drops its reduced dimensions unless they are to be kept. */
static tg_value finish(tg_graph *graph, tg_value reduced, tg_value x, uint32_t dimensions, bool keep) {
    const tg_value_info *info = tg_graph_info(graph, x);
    reduced = tg_cast(graph, reduced, info->type);
    if (keep) return reduced;
    const tg_shape shape = tg_shape_without(&info->shape, dimensions);
    return tg_reshape(graph, reduced, &shape);
}

tg_value tg_reduce_sum(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep) {
    return finish(graph, reduce(graph, &tg_op_sum, x, dimensions), x, dimensions, keep);
}

tg_value tg_reduce_max(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep) {
    return finish(graph, reduce(graph, &largest_op, x, dimensions), x, dimensions, keep);
}

tg_value tg_reduce_min(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep) {
    return finish(graph, reduce(graph, &smallest_op, x, dimensions), x, dimensions, keep);
}

tg_value tg_reduce_mean(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep) {
    const tg_value_info *info = tg_graph_info(graph, x);
    double count = 1;
    for (int d = 0; d < info->shape.rank; d++)
        if (dimensions >> d & 1U) count *= (double)info->shape.size[d];
    bool is_real = tg_dtype_is_float(info->type);
    tg_value sum = reduce(graph, &tg_op_sum, is_real ? x : tg_cast(graph, x, TG_I64), dimensions);
    tg_value mean = tg_divide(graph, sum, tg_graph_scalar(graph, is_real ? TG_F32 : TG_I64, count));
    return finish(graph, mean, x, dimensions, keep);
}

TG_GRADIENT_STEP(norm_gradient, 3);

static tg_value root_gradient(tg_backward *backward, int input) {
    (void)input;
    return TG_APPLY(backward->graph, &norm_gradient_op, NULL, backward->of_output[0],
                    backward->node->outputs[0]);
}

/* A square root whose gradient at 0 is 0, as a norm's is. */
static const tg_op root_op =
    TG_POINTWISE(norm_root, root_gradient, TG_FUSES_AS_CALL, .real = &tg_kernel_sqrt, .operations = 4);

tg_value tg_reduce_l2(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep) {
    tg_value real = tg_dtype_is_float(tg_graph_type(graph, x)) ? x : tg_cast(graph, x, TG_F32);
    tg_value squares = reduce(graph, &sum_of_squares_op, real, dimensions);
    return finish(graph, TG_APPLY(graph, &root_op, NULL, squares), x, dimensions, keep);
}

static int broadcast_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    *out = (tg_signature){x->type, *(const tg_shape *)node->attributes, false};
    if (!tg_broadcasts_to(&x->shape, &out->shape))
        tg_graph_fail(graph, TG_INVALID,
                      "%s cannot be broadcast to %s: from the last, its sizes must be the same or 1",
                      tg_shape_text(&x->shape).text, tg_shape_text(&out->shape).text);
    return 1;
}

static tg_value broadcast_gradient(tg_backward *backward, int input) {
    return tg_gradient_for_input(backward, input, backward->of_output[0]);
}

static void broadcast_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    tg_pointwise_tile_conversion(graph, node, tiling);
    tiling->sliceable_axes = 0;
    tiling->divisible_axes = ~0U;
}

const tg_op tg_op_broadcast = {.name = "broadcast",
                               .attribute_bytes = sizeof(tg_shape),
                               .infer = broadcast_infer,
                               .gradient = broadcast_gradient,
                               .live = tg_live_broadcast,
                               .build_part = tg_part_of_shape,
                               .tile = broadcast_tile,
                               .is_pointwise = true};

tg_value tg_broadcast_to(tg_graph *graph, tg_value x, const tg_shape *shape) {
    return tg_shape_equal(tg_graph_shape(graph, x), shape) ? x : TG_APPLY(graph, &tg_op_broadcast, shape, x);
}
