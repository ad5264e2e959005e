#include "compiler/gradient_norm.h"

#include <math.h>

#include "graph/ops/arithmetic.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/reshard.h"
#include "graph/ops/transfer.h"
#include "kernels/reduce.h"

#define NORM_LAYER "gradient norm"

static tg_value add_or_start(tg_graph *graph, tg_value sum, tg_value term) {
    return sum == TG_NO_VALUE ? term : tg_add(graph, sum, term);
}

void tg_squares_add(tg_graph *graph, tg_value squares, float share, tg_value *by_stage) {
    if (share != 1) squares = tg_affine(graph, squares, share, 0);
    by_stage[graph->stage] = add_or_start(graph, by_stage[graph->stage], squares);
}

tg_value tg_squares_total(tg_compiler *compiler, const tg_value *by_stage) {
    tg_graph *graph = compiler->graph;
    graph->layer = NORM_LAYER;
    graph->stage = 0;
    graph->phase = TG_PHASE_UPDATE;
    tg_value total = TG_NO_VALUE;
    for (int32_t s = 0; s < compiler->out->stage_count; s++)
        if (by_stage[s] != TG_NO_VALUE) total = add_or_start(graph, total, tg_bring(graph, by_stage[s]));
    if (total == TG_NO_VALUE) return total;
    total = tg_all_reduce(graph, tg_group_all_reduce(graph, total));
    tg_port_add(compiler, TG_PORT_SQUARES, 0, "squares", total);
    return total;
}

/* By value, whether any node takes it other than to change it. NULL when memory runs out. */
static bool *find_read(tg_compiler *compiler) {
    const tg_graph *graph = compiler->graph;
    bool *is_read = TG_HEAP_NEW(&compiler->heap, bool, graph->values.count);
    for (int32_t n = 0; is_read && n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count && !node->op->is_alias; i++)
            if (node->inputs[i] != TG_NO_VALUE && !(node->op->updates >> i & 1U))
                is_read[tg_graph_storage(graph, node->inputs[i])] = true;
    }
    return is_read;
}

tg_status tg_pass_norm(tg_compiler *compiler) {
    if (compiler->measured.count == 0) return TG_OK;
    tg_graph *graph = compiler->graph;
    tg_value *by_stage = tg_compiler_table(compiler, compiler->out->stage_count);
    tg_value *by_gradient = tg_compiler_table(compiler, graph->values.count);
    const bool *is_read = find_read(compiler);
    if (!by_stage || !by_gradient || !is_read) return TG_NO_MEMORY;
    graph->layer = NORM_LAYER;
    graph->origin = NULL;
    graph->phase = TG_PHASE_UPDATE;
    graph->loop = NULL;
    graph->trip_count = graph->segment = 0;
    for (tg_measured_gradient *each = compiler->measured.items; each != TG_END(compiler->measured); each++) {
        each->value = tg_graph_storage(graph, tg_graph_resolve(graph, each->value));
        const tg_value_info *info = tg_graph_info(graph, each->value);
        /* A gradient that does not follow from the loss's seed is zero. */
        if (info->role == TG_ROLE_CONSTANT || tg_shape_count(&info->shape) == 0) continue;
        /* One that an update network ignores may not be computed at all. */
        if (!is_read[each->value]) continue;
        graph->stage = info->stage;
        if (by_gradient[each->value] == TG_NO_VALUE)
            by_gradient[each->value] =
                tg_snapshot(graph, tg_graph_constant(graph, TG_F32, &TG_SHAPE(1), &(float){NAN}));
        each->squares = by_gradient[each->value];
        tg_squares_add(graph, each->squares, each->share, by_stage);
    }
    tg_squares_total(compiler, by_stage);
    return graph->status;
}

tg_status tg_norm_meter_init(tg_compiler *compiler, tg_value **partials, tg_norm_meter *out_meter) {
    const tg_graph *graph = compiler->graph;
    *out_meter = (tg_norm_meter){.compiler = compiler, .partials = partials};
    if (compiler->measured.count == 0) return TG_OK;
    out_meter->value_count = graph->values.count;
    out_meter->placeholder = tg_compiler_table(compiler, graph->values.count);
    out_meter->last_update = tg_compiler_table(compiler, graph->values.count);
    if (!out_meter->placeholder || !out_meter->last_update) return TG_NO_MEMORY;
    for (const tg_measured_gradient *each = compiler->measured.items; each != TG_END(compiler->measured);
         each++)
        if (each->squares != TG_NO_VALUE)
            out_meter->placeholder[each->value] = compiler->cluster_of[each->squares];
    for (int32_t c = 0; c < compiler->clusters.count; c++) {
        for (int32_t n = 0; n < compiler->clusters.items[c].node_count; n++) {
            const tg_node *node = compiler->clusters.items[c].nodes[n];
            for (int i = 0; i < node->input_count; i++)
                if (node->op->updates >> i & 1U && node->inputs[i] != TG_NO_VALUE)
                    out_meter->last_update[tg_graph_storage(graph, node->inputs[i])] = c;
        }
    }
    return TG_OK;
}

/* One element for each vertex, of the rank of blocks that partition their value. */
static tg_cover cover_of_parts(const tg_cover *blocks, const tg_grid *grid) {
    tg_cover parts = tg_cover_whole(&(tg_shape){blocks->shape.rank, {1, 1, 1, 1, 1, 1, 1, 1}});
    for (int d = 0; d < blocks->shape.rank; d++) {
        const tg_reach *reach = &blocks->reach[d];
        if (reach->kind == TG_REACH_FIXED || grid->axes[reach->axis].parts == 1) continue;
        parts.shape.size[d] = grid->axes[reach->axis].parts;
        parts.reach[d] = (tg_reach){.kind = TG_REACH_PART, .axis = reach->axis};
    }
    return parts;
}

/* The partial results are state, since nothing else outlasts the backward pass. */
static tg_status take_squares(tg_norm_meter *meter, int32_t operand, tg_placement *placement,
                              tg_fused_kernel *fused_kernel) {
    tg_compiler *compiler = meter->compiler;
    tg_graph *graph = compiler->graph;
    const tg_value gradient = fused_kernel->values[operand];
    const tg_cover *blocks = &fused_kernel->operands[operand].cover;
    tg_tiling *tiling = &meter->tiling;
    *tiling = (tg_tiling){.graph = graph, .target = compiler->target, .kernel = &tg_kernel_sum_of_squares};
    tg_tiling_read(tiling, gradient)->cover = *blocks;
    tg_tiled *result = tg_tiling_write(tiling, TG_NO_VALUE);
    if (!tg_fused_kernel_has_room(fused_kernel, tiling)) return TG_OK;

    result->cover = cover_of_parts(blocks, &placement->grid);
    graph->stage = tg_graph_info(graph, gradient)->stage;
    result->value = tg_graph_source(graph, TG_ROLE_STATE, "partial squares", TG_F32,
                                    &TG_SHAPE(tg_shape_count(&result->cover.shape), 1));
    TG_TRY(graph->status);
    TG_TRY(tg_tensor_add(compiler, result->value, TG_F32, NORM_LAYER));
    tg_value *partials = meter->partials[meter->placeholder[gradient]] = tg_compiler_table(compiler, 2);
    if (!partials) return TG_NO_MEMORY;
    partials[1] = result->value;
    meter->placeholder[gradient] = TG_NONE;
    placement->split.work.operations += (double)tg_cover_largest(blocks, &placement->grid);
    return tg_fused_kernel_add(compiler, tiling, &compiler->program->heap, fused_kernel);
}

tg_status tg_norm_meter_take(tg_norm_meter *meter, int32_t cluster, tg_placement *placement,
                             tg_fused_kernel *fused_kernel) {
    const tg_node *node = meter->compiler->clusters.items[cluster].nodes[0];
    if (node->loop || node->guard != TG_NO_VALUE) return TG_OK;
    for (int32_t i = 0, count = fused_kernel->operand_count; i < count; i++) {
        const tg_value value = fused_kernel->values[i];
        const tg_cover *cover = &fused_kernel->operands[i].cover;
        if (value == TG_NO_VALUE || value >= meter->value_count || meter->placeholder[value] == TG_NONE ||
            cluster <= meter->last_update[value] || !tg_cover_partitions(cover, &placement->grid) ||
            (fused_kernel->serial_axis != TG_NONE && tg_cover_follows(cover, fused_kernel->serial_axis)))
            continue;
        TG_TRY(take_squares(meter, i, placement, fused_kernel));
    }
    return TG_OK;
}
