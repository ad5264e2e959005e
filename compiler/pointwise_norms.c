/* A batch or group norm whose result goes to an activation that its epilogue lacks, such as SiLU, becomes a
 * pointwise node. The two then take one pass, as a fused map, and the bits stay as they were. */
#include "compiler/fused_maps.h"

typedef struct rewriter {
    const tg_compiler *compiler;
    const bool *has_follower; /* by value: a pointwise node that no epilogue can take reads it */
} rewriter;

static void rewrite_norm(tg_graph *graph, tg_node *node, void *context) {
    const rewriter *self = context;
    const bool gains = node->op->as_pointwise && !node->loop && self->has_follower[node->outputs[0]] &&
                       tg_graph_type(graph, node->outputs[0]) == TG_F32 &&
                       tg_may_fuse_maps(self->compiler, node, tg_graph_shape(graph, node->outputs[0]));
    tg_keep_or_replace(graph, node, gains ? node->op->as_pointwise(graph, node) : TG_NO_VALUE);
}

tg_status tg_pass_pointwise_norms(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    /* The norm's own kernel converts half precision as it goes. */
    if (compiler->options->precision != TG_F32) return TG_OK;
    bool *has_follower = TG_HEAP_NEW(&compiler->heap, bool, graph->values.count);
    if (!has_follower) return TG_NO_MEMORY;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (!node->op->is_pointwise || node->op->fusion != TG_FUSES_AS_CALL) continue;
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE) continue;
            const tg_value stored = tg_graph_storage(graph, node->inputs[i]);
            const tg_node *producer = tg_graph_info(graph, stored)->producer;
            has_follower[stored] |= producer && producer->phase == node->phase;
        }
    }
    return tg_graph_rewrite(graph, rewrite_norm, &(rewriter){compiler, has_follower});
}
