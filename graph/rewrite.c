/* Changing a graph that has been built. */
#include "graph/op.h"

tg_value tg_graph_resolve(const tg_graph *graph, tg_value value) {
    while (tg_graph_info(graph, value)->replacement != TG_NO_VALUE)
        value = tg_graph_info(graph, value)->replacement;
    return value;
}

void tg_graph_replace(tg_graph *graph, tg_value old_value, tg_value new_value) {
    if (graph->status == TG_OK && old_value != new_value)
        graph->values.items[old_value]->replacement = new_value;
}

tg_status tg_graph_rewrite(tg_graph *graph, tg_rewrite_fn rewrite, void *context) {
    TG_TEMPORARY tg_node_list nodes = graph->nodes;
    graph->nodes = (tg_node_list){0};
    for (int32_t n = 0; n < nodes.count && graph->status == TG_OK; n++) {
        tg_node *node = nodes.items[n];
        for (int i = 0; i < node->input_count; i++)
            node->inputs[i] = tg_graph_resolve(graph, node->inputs[i]);
        graph->layer = node->layer;
        graph->origin = node->origin;
        graph->stage = node->stage;
        graph->phase = node->phase;
        graph->segment = node->segment;
        graph->guard = node->guard;
        rewrite(graph, node, context);
    }
    graph->origin = NULL;
    graph->segment = 0;
    graph->guard = TG_NO_VALUE;
    for (int32_t r = 0; r < graph->results.count; r++)
        graph->results.items[r].value = tg_graph_resolve(graph, graph->results.items[r].value);
    return graph->status;
}

tg_status tg_graph_prune(tg_graph *graph) {
    TG_TRY(graph->status);
    TG_TEMPORARY bool *needed = TG_NEW(bool, graph->values.count);
    if (!needed) return TG_NO_MEMORY;
    for (int32_t r = 0; r < graph->results.count; r++) needed[graph->results.items[r].value] = true;
    for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
        tg_node *node = graph->nodes.items[n];
        bool keep = node->is_kept || node->op->has_effect || node->op->updates;
        for (int i = 0; i < node->output_count; i++) keep |= needed[node->outputs[i]];
        for (int i = 0; keep && i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) needed[node->inputs[i]] = true;
        if (keep && node->guard != TG_NO_VALUE) needed[node->guard] = true;
        if (!keep) graph->nodes.items[n] = NULL;
    }
    int32_t kept = 0;
    for (int32_t n = 0; n < graph->nodes.count; n++)
        if (graph->nodes.items[n]) graph->nodes.items[kept++] = graph->nodes.items[n];
    graph->nodes.count = kept;
    return TG_OK;
}
