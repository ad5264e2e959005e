#include "compiler/guards.h"

static void note_read(tg_guards *guards, tg_value value, tg_value guard) {
    const tg_graph *graph = guards->compiler->graph;
    if (value != TG_NO_VALUE && !tg_graph_is_within(graph, guard, tg_graph_guard_of(graph, value)))
        guards->escapes[tg_graph_storage(graph, value)] = true;
}

tg_status tg_guards_find(tg_compiler *compiler, tg_guards *out_guards) {
    const tg_graph *graph = compiler->graph;
    *out_guards =
        (tg_guards){compiler, TG_HEAP_NEW(&compiler->heap, bool, graph->values.count), graph->values.count};
    if (!out_guards->escapes) return TG_NO_MEMORY;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        note_read(out_guards, node->guard, TG_NO_VALUE);
        for (int i = 0; !node->op->is_alias && i < node->input_count; i++)
            note_read(out_guards, node->inputs[i], node->guard);
    }
    for (int32_t r = 0; r < graph->results.count; r++)
        note_read(out_guards, graph->results.items[r].value, TG_NO_VALUE);
    return TG_OK;
}

tg_status tg_guards_add(const tg_guards *guards, const tg_node *node, tg_fused_kernel *fused_kernel,
                        uint64_t *out_cleared) {
    *out_cleared = 0;
    if (node->guard == TG_NO_VALUE) return TG_OK;
    if (fused_kernel->operand_count == TG_MAX_OPERANDS)
        return tg_fail(TG_FAILED, "layer %s: %s has too many operands for a branch", node->layer,
                       node->op->name);
    for (int32_t i = 0; i < fused_kernel->operand_count; i++) {
        const tg_operand *operand = &fused_kernel->operands[i];
        const tg_value value = fused_kernel->values[i];
        if (operand->tensor != TG_NONE && operand->access == TG_ACCESS_WRITE && value < guards->value_count &&
            guards->escapes[value])
            *out_cleared |= UINT64_C(1) << i;
    }
    fused_kernel->values[fused_kernel->operand_count] = node->guard;
    fused_kernel->operands[fused_kernel->operand_count++] =
        (tg_operand){.tensor = tg_tensor_of(guards->compiler, node->guard),
                     .type = TG_BOOL,
                     .access = TG_ACCESS_READ,
                     .cover = tg_cover_whole(&TG_SHAPE(1))};
    return TG_OK;
}
