#include "graph/ops/control.h"

#include <string.h>

#include "base/hash.h"
#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/movement.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reshape.h"
#include "kernels/pointwise.h"
#include "kernels/trips.h"

/* A copy is a computed value of its own, which no pass moves, repeats or replaces. */
tg_value tg_guard(tg_graph *graph, tg_value condition) {
    return tg_snapshot(graph, condition);
}

/* The operators */

static int no_outputs(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph, (void)node, (void)out;
    return 0;
}

static int infer_like_first(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_signature_like(graph, node->inputs[0], true);
    return 1;
}

static int infer_carry(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = (tg_signature){tg_graph_type(graph, node->inputs[0]), *(const tg_shape *)node->attributes, true};
    return 1;
}

static int infer_stack(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_value_info *x = tg_graph_info(graph, node->inputs[TG_LEAVING_NEXT]);
    const tg_trips *trips = tg_loop_trips(graph, tg_graph_guard_of(graph, node->inputs[TG_LEAVING_STATE]));
    *out = (tg_signature){x->type, TG_SHAPE(trips->kept, tg_shape_count(&x->shape)), true};
    return 1;
}

static void copy_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    tg_tiling_pointwise(tiling, node, &tg_kernel_convert, 1);
    tg_tiling_set_arguments(tiling, NULL, 0);
    tiling->operands[0].takes = tiling->operands[1].takes = TG_TAKES_HALVES;
}

static void measure_keep(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    const tg_value_info *all = tg_graph_info(tiling->graph, tiling->operands[2].value);
    work->unread_bytes = (double)tg_shape_bytes(&TG_SHAPE(all->shape.size[0] - 1, block[0]), all->type);
}

static void keep_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    const tg_shape flat = TG_SHAPE(tg_shape_count(&x->shape));
    const int axis = tg_tiling_axis(tiling, flat.size[0], TG_ROW_GRANULE);
    tg_tiled_follow(tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[0]), &flat), 0, axis);
    tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[1]), &TG_SHAPE(1));
    tg_tiled_follow(tg_tiling_update(tiling, node->inputs[2]), 1, axis);
    if (tg_dtype_is_half(x->type)) tiling->operands[0].takes = tiling->operands[2].takes = TG_TAKES_HALVES;
    tiling->kernel = &tg_kernel_keep_trip;
    tiling->operations_per_point = 1;
    tiling->measure = measure_keep;
}

static const tg_op open_op = {.name = "open_loop",
                              .attribute_bytes = sizeof(tg_trips),
                              .infer = infer_like_first,
                              .tile = copy_tile,
                              .in_loop = TG_OPENS_LOOP,
                              .has_effect = true,
                              .stops_gradient = true};
const tg_op tg_op_carry = {.name = "carry",
                           .attribute_bytes = sizeof(tg_shape),
                           .infer = infer_carry,
                           .tile = copy_tile,
                           .has_effect = true};
static const tg_op close_op = {
    .name = "close_loop", .infer = no_outputs, .in_loop = TG_CLOSES_LOOP, .has_effect = true};
const tg_op tg_op_loop_result = {
    .name = "loop_result", .infer = infer_like_first, .in_loop = TG_LEAVES_LOOP, .has_effect = true};
const tg_op tg_op_loop_stack = {.name = "loop_stack", .infer = infer_stack, .in_loop = TG_LEAVES_LOOP};

static const tg_op set_op = {
    .name = "set_state", .infer = no_outputs, .tile = copy_tile, .is_pointwise = true, .updates = 1U << 1};
static const tg_op keep_op = {
    .name = "keep_trip", .infer = no_outputs, .tile = keep_tile, .updates = 1U << 2};
const tg_op tg_op_repeat = {.name = "repeat", .infer = no_outputs, .tile = copy_tile, .updates = 1U << 1};

void tg_loop_set(tg_graph *graph, tg_value next, tg_value carried) {
    TG_ADD(graph, &set_op, NULL, next, carried);
}

void tg_loop_keep(tg_graph *graph, tg_value x, tg_value trip, tg_value stack) {
    TG_ADD(graph, &keep_op, NULL, x, trip, stack);
}

void tg_loop_repeat(tg_graph *graph, tg_value goes_on, tg_value running) {
    TG_ADD(graph, &tg_op_repeat, NULL, goes_on, running);
}

/* Building */

tg_loop tg_loop_open(tg_graph *graph, tg_value condition) {
    tg_loop loop = {TG_APPLY(graph, &open_op, NULL, condition), .count = TG_NO_VALUE};
    graph->guard = loop.running;
    loop.trip = tg_loop_carry(graph, &loop, tg_graph_scalar(graph, TG_I64, 0), &(tg_shape){0});
    return loop;
}

tg_value tg_loop_carry(tg_graph *graph, const tg_loop *loop, tg_value first, const tg_shape *shape) {
    const tg_value guard = graph->guard;
    graph->guard = loop->running;
    const tg_value carried = TG_APPLY(graph, &tg_op_carry, shape, first);
    graph->guard = guard;
    return carried;
}

/* The place after that of a value's node. */
static int32_t place_after(const tg_graph *graph, tg_value value) {
    int32_t place = graph->nodes.count;
    while (graph->nodes.items[place - 1] != tg_graph_info(graph, value)->producer) place--;
    return place;
}

/* The seed moves on with the trip, by a stride of the loop's own. The nodes for that come first in the body.
 */
static void vary_random_state(tg_graph *graph, const tg_loop *loop) {
    const int32_t first = place_after(graph, loop->trip), end = graph->nodes.count;
    tg_value varied = TG_NO_VALUE;
    for (int32_t n = first; n < end && graph->random_state != TG_NO_VALUE; n++) {
        tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] != graph->random_state) continue;
            if (varied == TG_NO_VALUE) {
                int32_t stream = 0;
                const tg_value state = tg_graph_random_state(graph, &stream);
                const int64_t stride[] = {(int64_t)(tg_hash_mix(0, &stream, sizeof stream) >> 33 | 1), 0};
                const tg_value strides = tg_graph_constant(graph, TG_I64, &TG_SHAPE(2), stride);
                varied = tg_add(graph, state, tg_multiply(graph, loop->trip, strides));
            }
            node->inputs[i] = varied;
        }
    }
    tg_node **nodes = graph->nodes.items;
    for (int32_t n = end; n < graph->nodes.count; n++)
        for (int32_t at = n; at > first + n - end; at--) TG_SWAP(tg_node *, nodes[at], nodes[at - 1]);
}

void tg_loop_close(tg_graph *graph, tg_loop *loop, tg_value goes_on, tg_trips trips) {
    if (graph->status != TG_OK) return;
    tg_node *opening = tg_graph_info(graph, loop->running)->producer;
    const void *kept = tg_heap_copy(&graph->heap, &trips, sizeof trips);
    if (tg_graph_check(graph, kept ? TG_OK : TG_NO_MEMORY)) opening->attributes = kept;
    graph->guard = loop->running;
    vary_random_state(graph, loop);
    const tg_value next = tg_add(graph, loop->trip, tg_graph_scalar(graph, TG_I64, 1));
    graph->guard = opening->guard;
    TG_ADD(graph, &close_op, NULL, goes_on, loop->running, loop->trip);
    loop->count = tg_loop_result(graph, loop->trip, next);
}

tg_value tg_loop_result(tg_graph *graph, tg_value carried, tg_value next) {
    return TG_APPLY(graph, &tg_op_loop_result, NULL, carried, next);
}

tg_value tg_loop_stack(tg_graph *graph, const tg_loop *loop, tg_value x, tg_value row) {
    return TG_APPLY(graph, &tg_op_loop_stack, NULL, loop->trip, x, row);
}

/* Questions */

tg_value tg_loop_around(const tg_graph *graph, tg_value guard) {
    while (guard != TG_NO_VALUE && !tg_graph_made_by(graph, guard, &open_op))
        guard = tg_graph_guard_of(graph, guard);
    return guard;
}

const tg_trips *tg_loop_trips(const tg_graph *graph, tg_value running) {
    return tg_graph_info(graph, running)->producer->attributes;
}

int64_t tg_expected_runs(const tg_graph *graph, tg_value guard) {
    int64_t runs = 1;
    for (tg_value loop = tg_loop_around(graph, guard); loop != TG_NO_VALUE;
         loop = tg_loop_around(graph, tg_graph_guard_of(graph, loop)))
        runs = tg_min(runs * tg_min(tg_loop_trips(graph, loop)->expected, INT32_MAX), INT32_MAX);
    return runs;
}

bool tg_can_be_loop_body(const tg_graph *graph, int32_t first) {
    for (int32_t n = first; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        const tg_op *op = node->op;
        const bool only_copies = op->in_loop || op == &tg_op_carry || op == &tg_op_snapshot;
        if (op->updates || op->is_transfer || node->is_kept || (op->has_effect && !only_copies)) return false;
    }
    return true;
}
