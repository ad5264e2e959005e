/* Long lines. A loss or a softmax over a large vocabulary takes each row whole, which may be more than a
 * tile's workspace. Such a node gives way to ones that can be cut along the row too. */
#include "compiler/passes.h"

static void divide(tg_graph *graph, tg_node *node, void *context) {
    const tg_compiler *compiler = context;
    const tg_value divided =
        node->op->divide ? node->op->divide(graph, node, tg_workspace_limit(compiler->target)) : TG_NO_VALUE;
    tg_keep_or_replace(graph, node, divided);
}

tg_status tg_pass_divide(tg_compiler *compiler) {
    return tg_graph_rewrite(compiler->graph, divide, compiler);
}
