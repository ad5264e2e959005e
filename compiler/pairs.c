/* Large f32 products go by Winograd's inner product, on a CPU that gains by it; see kernels/matmul_paired.h.
 * Training does without, so that a checkpoint resumes with the same bits on any CPU of one instruction set.
 */
#include "compiler/passes.h"

static void pair_node(tg_graph *graph, tg_node *node, void *context) {
    const tg_compiler *compiler = context;
    const tg_value paired = node->op->pair_terms && !node->loop
                                ? node->op->pair_terms(graph, node, compiler->target)
                                : TG_NO_VALUE;
    tg_keep_or_replace(graph, node, paired);
}

tg_status tg_pass_pairs(tg_compiler *compiler) {
    const tg_target *target = compiler->target;
    if (compiler->out->mode == TG_MODE_TRAINING || !target->is_host ||
        target->paired_flops <= target->f32_flops)
        return TG_OK;
    return tg_graph_rewrite(compiler->graph, pair_node, compiler);
}
