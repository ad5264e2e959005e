#include "graph/fold.h"

#include "base/number.h"
#include "graph/op.h"

/* Larger results are computed on the devices, so that planning a large model needs little memory. */
enum { LARGEST_FOLDED_BYTES = 16 << 20 };

/* So is what follows once a graph has had this much folded, since a small file can ask for any amount. Slight
 * nodes are folded even then: they compute shapes, which must be known. */
static const double MOST_BYTES = 0x1p28, MOST_OPERATIONS = 0x1p32;
enum { SLIGHT_BYTES = 256, SLIGHT_OPERATIONS = 4096 };

static bool is_foldable(const tg_graph *graph, const tg_node *node) {
    const tg_op *op = node->op;
    if (op->has_effect || op->updates || op->prepare || op->knows_member || !(op->tile || op->is_alias))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_NO_VALUE && tg_graph_info(graph, node->inputs[i])->role != TG_ROLE_CONSTANT)
            return false;
    for (int i = 0; i < node->output_count && !op->is_alias; i++) {
        const tg_value_info *info = tg_graph_info(graph, node->outputs[i]);
        if (tg_shape_bytes(&info->shape, info->type) > LARGEST_FOLDED_BYTES) return false;
    }
    return true;
}

/* An operand as the kernel takes it: one that does not take half precision gets an f32 copy. */
static tg_array present(tg_graph *graph, const tg_tiling *tiling, tg_value value, tg_heap *copies) {
    const tg_value_info *info = tg_graph_info(graph, value);
    tg_array array = {NULL, info->type, info->shape, (void *)info->data};
    if (tiling->takes_half || !tg_dtype_is_half(info->type)) return array;
    float *wide = TG_HEAP_NEW(copies, float, tg_shape_count(&info->shape));
    if (!tg_graph_check(graph, wide ? TG_OK : TG_NO_MEMORY)) return array;
    for (int64_t i = 0; i < tg_shape_count(&info->shape); i++)
        wide[i] = (float)tg_load_real(info->data, info->type, i);
    return (tg_array){NULL, TG_F32, info->shape, wide};
}

static void narrow(const tg_value_info *result, const tg_array *wide) {
    for (int64_t i = 0; wide->type != result->type && i < tg_shape_count(&result->shape); i++)
        tg_store_real((void *)result->data, result->type, i, tg_load_real(wide->data, wide->type, i));
}

/* Calls the kernel once, on the whole iteration space. */
static void evaluate(tg_graph *graph, const tg_tiling *tiling) {
    tg_cell cell;
    tg_grid_cell(&tiling->grid, 0, &cell);
    TG_SCRATCH_HEAP(memory);
    tg_array arrays[TG_MAX_TILED] = {{0}};
    tg_view views[TG_MAX_TILED];
    const tg_view *operands[TG_MAX_CALL_OPERANDS] = {0};
    for (int i = 0; i < tiling->operand_count; i++) {
        const tg_tiled *operand = &tiling->operands[i];
        if (operand->value == TG_NO_VALUE) continue;
        arrays[i] = present(graph, tiling, operand->value, &memory);
        tg_box region;
        tg_cover_region(&operand->cover, &cell, &region);
        tg_box_view(arrays[i].data, arrays[i].type, &operand->cover.shape, NULL, &region, &views[i]);
        operands[i] = &views[i];
    }
    int64_t lines = tg_ceil_div(tg_tiling_work(tiling, cell.box.end).scratch_bytes, TG_CACHE_LINE);
    TG_TEMPORARY void *scratch = tg_alloc((size_t)lines, TG_CACHE_LINE);
    tg_graph_check(graph, scratch ? TG_OK : TG_NO_MEMORY);
    tg_vertex vertex = {operands, tiling->operand_count, tiling->arguments, scratch,
                        .first_micro_batch = true};
    tg_isa isa = TG_ISA_PLAIN;
    if (tg_graph_check(graph, tg_isa_choose(&isa))) {
        tg_fault fault = tg_kernel_function(tiling->kernel, isa)(&vertex);
        if (fault) tg_graph_fail(graph, TG_INVALID, "%s", fault);
    }
    for (int i = 0; i < tiling->operand_count && graph->status == TG_OK; i++)
        if (operands[i] && tiling->operands[i].access != TG_ACCESS_READ)
            narrow(tg_graph_info(graph, tiling->operands[i].value), &arrays[i]);
}

static bool take_from_budget(tg_graph *graph, const tg_node *node, const tg_tiling *tiling) {
    double bytes = 0;
    for (int i = 0; i < node->output_count; i++)
        bytes += (double)tg_shape_bytes(tg_graph_shape(graph, node->outputs[i]),
                                        tg_graph_type(graph, node->outputs[i]));
    if (bytes == 0) return true;
    tg_cell cell;
    tg_grid_cell(&tiling->grid, 0, &cell);
    tg_work work = tg_tiling_work(tiling, cell.box.end);
    bytes += (double)work.scratch_bytes;
    double operations = work.flops + work.operations;
    if ((bytes > SLIGHT_BYTES && graph->folded_bytes + bytes > MOST_BYTES) ||
        (operations > SLIGHT_OPERATIONS && graph->folded_operations + operations > MOST_OPERATIONS))
        return false;
    graph->folded_bytes += bytes;
    graph->folded_operations += operations;
    return true;
}

static bool compute_outputs(tg_graph *graph, const tg_node *node) {
    static const tg_target any_target = {.panel_width = 16};
    tg_tiling tiling;
    tg_tiling_describe(graph, node, &any_target, &tiling);
    if (!take_from_budget(graph, node, &tiling)) return false;
    int64_t total = 0;
    for (int i = 0; i < node->output_count; i++) {
        tg_value_info *info = graph->values.items[node->outputs[i]];
        total += tg_shape_count(&info->shape);
        info->data = tg_heap_alloc(&graph->heap, (size_t)tg_shape_bytes(&info->shape, info->type), 1);
        if (!tg_graph_check(graph, info->data ? TG_OK : TG_NO_MEMORY)) return false;
    }
    if (total > 0) evaluate(graph, &tiling);
    return true;
}

bool tg_fold(tg_graph *graph, tg_node *node) {
    if (!is_foldable(graph, node)) return false;
    if (node->op->is_alias)
        graph->values.items[node->outputs[0]]->data = tg_graph_info(graph, node->inputs[0])->data;
    else if (!compute_outputs(graph, node))
        return false;
    for (int i = 0; i < node->output_count; i++) {
        graph->values.items[node->outputs[i]]->role = TG_ROLE_CONSTANT;
        graph->values.items[node->outputs[i]]->producer = NULL;
    }
    return true;
}
