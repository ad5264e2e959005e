#include "graph/ops/optimizer.h"

#include <math.h>

#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "kernels/optimizer.h"
#include "kernels/pointwise.h"

static int no_outputs(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph;
    (void)node;
    (void)out;
    return 0;
}

static void store_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    tg_tiling_pointwise(tiling, node, node->op->function, 1);
}

#define STORE(name_, kernel, destination)                                                                    \
    {                                                                                                        \
        .name = (name_), .infer = no_outputs, .tile = store_tile, .is_pointwise = true,                      \
        .updates = 1U << (destination), .function = (kernel)                                                 \
    }

static const tg_op accumulate_op = STORE("accumulate", &tg_kernel_accumulate, 1);
static const tg_op add_into_op = STORE("add_into", &tg_kernel_add, 2);
static const tg_op assign_op = STORE("assign", &tg_kernel_convert, 1);

void tg_accumulate(tg_graph *graph, tg_value x, tg_value total) {
    TG_ADD(graph, &accumulate_op, NULL, x, total);
}

void tg_add_into(tg_graph *graph, tg_value x, tg_value sum) {
    TG_ADD(graph, &add_into_op, NULL, sum, x, sum);
}

bool tg_accumulates(const tg_node *node) {
    return node->op == &accumulate_op;
}

tg_value tg_sum_added_to(const tg_node *node) {
    return node->op == &accumulate_op || node->op == &add_into_op ? node->inputs[node->input_count - 1]
                                                                  : TG_NO_VALUE;
}

void tg_assign(tg_graph *graph, tg_value x, tg_value destination) {
    TG_ADD(graph, &assign_op, NULL, x, destination);
}

static int snapshot_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_signature_like(graph, node->inputs[0], true);
    return 1;
}

static void snapshot_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    tg_tiling_pointwise(tiling, node, &tg_kernel_convert, 1);
}

static tg_value snapshot_gradient(tg_backward *backward, int input) {
    (void)input;
    return backward->of_output[0];
}

const tg_op tg_op_snapshot = {.name = "snapshot",
                              .infer = snapshot_infer,
                              .tile = snapshot_tile,
                              .gradient = snapshot_gradient,
                              .has_effect = true};

tg_value tg_snapshot(tg_graph *graph, tg_value x) {
    return TG_APPLY(graph, &tg_op_snapshot, NULL, x);
}

static void update_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    bool is_adam = node->inputs[TG_UPDATE_SECOND] != TG_NO_VALUE;
    tg_tiling_axes(tiling, tg_graph_shape(graph, node->inputs[TG_UPDATE_WEIGHT]));
    tg_tiled_broadcast(tiling, tg_tiling_read(tiling, node->inputs[TG_UPDATE_GRADIENT]));
    int32_t row = *(const int32_t *)node->attributes;
    tg_tiled_range(tg_tiling_read(tiling, node->inputs[TG_UPDATE_RATES]), 0, row, row + 1);
    tg_tiling_set_arguments(tiling, NULL, 0);
    for (int i = TG_UPDATE_WEIGHT; i <= TG_UPDATE_SECOND; i++)
        tg_tiled_broadcast(tiling, tg_tiling_update(tiling, node->inputs[i]));
    tiling->kernel = is_adam ? &tg_kernel_adam : &tg_kernel_sgd;
    tiling->operations_per_point = is_adam ? 16 : 5;
}

static const tg_op update_op = {.name = "update",
                                .attribute_bytes = sizeof(int32_t),
                                .infer = no_outputs,
                                .tile = update_tile,
                                .is_pointwise = true,
                                .updates =
                                    1U << TG_UPDATE_WEIGHT | 1U << TG_UPDATE_FIRST | 1U << TG_UPDATE_SECOND};

void tg_fused_update(tg_graph *graph, tg_value gradient, tg_value rates, int32_t row, tg_value weight,
                     tg_value first, tg_value second) {
    TG_ADD(graph, &update_op, &row, gradient, rates, weight, first, second);
}

/* The keys are taken to be spread evenly over the rows. */
static void measure_sparse(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    enum { ROW_CYCLES = 20, OPERATIONS = 5 };
    const double keys = (double)tiling->operands[TG_UPDATE_KEYS].cover.shape.size[0];
    const double own = ceil(keys * (double)block[0] / (double)tiling->grid.axes[0].extent);
    work->operations = own * (OPERATIONS * tg_padded_length(tiling->target, block[1]) +
                              tg_serial_operations(tiling->target, ROW_CYCLES));
    work->unread_bytes = fmax((double)block[0] + keys - 2 * own, 0) * (double)block[1] * sizeof(float);
}

static void sparse_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_value weight = node->inputs[TG_UPDATE_WEIGHT];
    const int64_t width = tg_graph_shape(graph, node->inputs[TG_UPDATE_GRADIENT])->size[1];
    const tg_shape table = TG_SHAPE(tg_shape_count(tg_graph_shape(graph, weight)) / width, width);
    const int rows = tg_tiling_axis(tiling, table.size[0], 1);
    /* Every block reads its columns of all the sums, which a small tile holds only if they are few. */
    const int columns = tg_tiling_axis(tiling, width, tiling->target->is_host ? TG_ROW_GRANULE : 1);
    const int32_t row = *(const int32_t *)node->attributes;
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[TG_UPDATE_GRADIENT]), 1, columns);
    tg_tiled_range(tg_tiling_read(tiling, node->inputs[TG_UPDATE_RATES]), 0, row, row + 1);
    tg_tiled_follow(tg_tiled_follow(tg_tiled_reshape(tg_tiling_update(tiling, weight), &table), 0, rows), 1,
                    columns);
    tg_tiling_read(tiling, node->inputs[TG_UPDATE_KEYS]);
    tg_tiling_set_arguments(tiling, NULL, 0);
    tiling->kernel = &tg_kernel_sparse_sgd;
    tiling->measure = measure_sparse;
}

static const tg_op sparse_op = {.name = "sparse_update",
                                .attribute_bytes = sizeof(int32_t),
                                .infer = no_outputs,
                                .tile = sparse_tile,
                                .updates = 1U << TG_UPDATE_WEIGHT};

void tg_sparse_update(tg_graph *graph, tg_value keys, tg_value sums, tg_value rates, int32_t row,
                      tg_value weight) {
    TG_ADD(graph, &sparse_op, &row, sums, rates, weight, keys);
}

static int clip_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = (tg_signature){TG_F32, *tg_graph_shape(graph, node->inputs[0]), true};
    return 1;
}

static void clip_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    int rows = tg_tiling_axis(tiling, tg_graph_shape(graph, node->inputs[0])->size[0], 64);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[0]), 0, rows);
    for (int i = 1; i < node->input_count; i++) tg_tiling_read(tiling, node->inputs[i]);
    tg_tiled_follow(tg_tiling_write(tiling, node->outputs[0]), 0, rows);
    tiling->kernel = &tg_kernel_clip_rates;
    tiling->operations_per_point = 100;
}

static const tg_op clip_op = {.name = "clip_rates",
                              .attribute_bytes = sizeof(tg_clip_arguments),
                              .infer = clip_infer,
                              .tile = clip_tile};

tg_value tg_clip_rates(tg_graph *graph, tg_value rates, tg_value squares, tg_value limit, bool skips) {
    return TG_APPLY(graph, &clip_op, &(tg_clip_arguments){skips}, rates, squares, limit);
}
