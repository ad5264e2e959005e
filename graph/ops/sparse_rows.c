#include "graph/ops/sparse_rows.h"

#include "graph/ops/arithmetic.h"
#include "graph/ops/concat.h"
#include "graph/ops/logic.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reshape.h"
#include "kernels/sparse_rows.h"

static int64_t count_of(const tg_graph *graph, tg_value x) {
    return tg_shape_count(tg_graph_shape(graph, x));
}

/* Sums */

static bool can_join(const tg_sparse_rows *a, const tg_sparse_rows *b) {
    return a->row_count == b->row_count && a->width == b->width && a->skipped_row == b->skipped_row &&
           a->panel == b->panel;
}

/* One list after another. The forward pass has refused a negative index where it is an error. */
static tg_sparse_rows join(tg_graph *graph, const tg_sparse_rows *lists, int32_t count) {
    tg_sparse_rows all = lists[0];
    if (count == 1) return all;
    TG_TEMPORARY tg_value *indices = TG_NEW(tg_value, 2 * (int64_t)count);
    if (!tg_graph_check(graph, indices ? TG_OK : TG_NO_MEMORY) || !indices) return all;
    tg_value *rows = indices + count;
    for (int32_t i = 0; i < count; i++) {
        const int64_t length = count_of(graph, lists[i].indices);
        indices[i] = tg_cast(graph, tg_reshape(graph, lists[i].indices, &TG_SHAPE(length)), TG_I64);
        rows[i] = tg_reshape(graph, lists[i].rows, &TG_SHAPE(length, all.width));
        all.counts_from_end |= lists[i].counts_from_end;
    }
    all.indices = tg_concat(graph, indices, count, 0);
    all.rows = tg_concat(graph, rows, count, 0);
    return all;
}

static tg_value add_present(tg_graph *graph, tg_value a, tg_value b) {
    return a == TG_NO_VALUE ? b : b == TG_NO_VALUE ? a : tg_add(graph, a, b);
}

/* The backward pass adds each term to the sum so far. Gives the last, and leaves the rest. */
static tg_value take_last_term(const tg_graph *graph, tg_value *sum) {
    const tg_node *add = tg_graph_made_by(graph, *sum, &tg_op_add);
    const bool is_sum =
        add && tg_shape_equal(tg_graph_shape(graph, add->inputs[0]), tg_graph_shape(graph, add->inputs[1]));
    const tg_value term = is_sum ? add->inputs[1] : *sum;
    *sum = is_sum ? add->inputs[0] : TG_NO_VALUE;
    return term;
}

tg_gradient tg_find_sparse_part(tg_graph *graph, tg_value sum, int64_t most_lookups,
                                int64_t rows_per_lookup) {
    TG_TEMPORARY TG_LIST(tg_sparse_rows) lists = {0};
    TG_TEMPORARY TG_LIST(tg_value) others = {0};
    int64_t lookups = 0;
    for (tg_value rest = sum; rest != TG_NO_VALUE && graph->status == TG_OK;) {
        const tg_value term = take_last_term(graph, &rest);
        tg_sparse_rows list;
        if (tg_is_scattered_rows(graph, term, &list) && (lists.count == 0 || can_join(lists.items, &list))) {
            /* In a branch that is not taken the rows are zeros, but nothing has checked the indices. */
            const tg_value guard = tg_graph_guard_of(graph, term);
            if (guard != TG_NO_VALUE)
                list.indices = tg_where(graph, guard, list.indices,
                                        tg_graph_scalar(graph, tg_graph_type(graph, list.indices), 0));
            tg_graph_check(graph, TG_PUSH(lists, list));
            lookups += count_of(graph, list.indices);
        } else {
            tg_graph_check(graph, TG_PUSH(others, term));
        }
    }
    if (lists.count == 0 || lookups > most_lookups ||
        (rows_per_lookup > 0 && lookups > lists.items->row_count / rows_per_lookup))
        return tg_dense_gradient(sum);
    tg_gradient gradient = {TG_NO_VALUE, join(graph, lists.items, lists.count)};
    for (int32_t i = others.count - 1; i >= 0; i--)
        gradient.dense = add_present(graph, gradient.dense, others.items[i]);
    return gradient;
}

void tg_gradient_add(tg_graph *graph, tg_gradient *sum, const tg_gradient *term, const tg_shape *shape) {
    sum->dense = add_present(graph, sum->dense, term->dense);
    if (!tg_has_sparse_part(term)) return;
    if (!tg_has_sparse_part(sum))
        sum->sparse = term->sparse;
    else if (can_join(&sum->sparse, &term->sparse))
        sum->sparse = join(graph, (tg_sparse_rows[]){sum->sparse, term->sparse}, 2);
    else
        sum->dense = add_present(graph, sum->dense, tg_scatter_rows(graph, &term->sparse, shape));
}

tg_value tg_gradient_to_dense(tg_graph *graph, const tg_gradient *gradient, const tg_shape *shape) {
    if (!tg_has_sparse_part(gradient)) return gradient->dense;
    return add_present(graph, gradient->dense, tg_scatter_rows(graph, &gradient->sparse, shape));
}

/* Collecting */

static int collect_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph;
    (void)node;
    (void)out;
    return 0;
}

static void measure_collect(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    const tg_value_info *all = tg_graph_info(tiling->graph, tiling->operands[1].value);
    work->unread_bytes = (double)tg_shape_bytes(&TG_SHAPE(all->shape.size[0] - 1, block[0]), all->type);
}

static void collect_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_shape flat = TG_SHAPE(count_of(graph, node->inputs[0]));
    const int axis = tg_tiling_axis(tiling, flat.size[0], TG_ROW_GRANULE);
    tg_tiled_follow(tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[0]), &flat), 0, axis);
    tg_tiled_follow(tg_tiling_update(tiling, node->inputs[1]), 1, axis);
    tiling->kernel = &tg_kernel_collect;
    tiling->operations_per_point = 1;
    tiling->measure = measure_collect;
}

static const tg_op collect_op = {
    .name = "collect", .infer = collect_infer, .tile = collect_tile, .updates = 1U << 1};

void tg_collect(tg_graph *graph, tg_value x, tg_value all) {
    TG_ADD(graph, &collect_op, NULL, x, all);
}

/* Coalescing */

static int unique_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    out[0] = out[1] = (tg_signature){TG_I32, TG_SHAPE(count_of(graph, node->inputs[0])), false};
    return 2;
}

static void measure_unique(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    enum { CYCLES_PER_INDEX = 20 };
    work->operations = tg_serial_operations(tiling->target, CYCLES_PER_INDEX * (double)block[0]);
    work->scratch_bytes = tg_unique_rows_scratch_bytes(block[0]);
}

/* One vertex sorts them all. */
static void unique_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_shape *flat = tg_graph_shape(graph, node->outputs[0]);
    const int axis = tg_tiling_axis(tiling, flat->size[0], flat->size[0]);
    tg_tiled_follow(tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[0]), flat), 0, axis);
    for (int i = 0; i < 2; i++) tg_tiled_follow(tg_tiling_write(tiling, node->outputs[i]), 0, axis);
    tiling->kernel = &tg_kernel_unique_rows;
    tiling->measure = measure_unique;
}

static const tg_op unique_op = {.name = "unique_rows",
                                .attribute_bytes = sizeof(tg_gather_arguments),
                                .infer = unique_infer,
                                .tile = unique_tile};

tg_coalesced_rows tg_coalesce(tg_graph *graph, const tg_sparse_rows *sparse) {
    const tg_gather_arguments arguments = {TG_SHAPE(sparse->row_count), sparse->counts_from_end,
                                           sparse->skipped_row};
    const tg_outputs unique = TG_ADD(graph, &unique_op, &arguments, sparse->indices);
    const int64_t count = count_of(graph, sparse->indices);
    const tg_sparse_rows by_key = {unique.at[1], sparse->rows, count, sparse->width, .skipped_row = count};
    return (tg_coalesced_rows){unique.at[0],
                               tg_scatter_rows(graph, &by_key, &TG_SHAPE(count, sparse->width))};
}
