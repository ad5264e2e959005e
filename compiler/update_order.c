#include "compiler/update_order.h"

#include <stdlib.h>

/* Smaller updates stay at the end, where they run side by side. */
enum { FEWEST_ELEMENTS = 1 << 14 };

tg_status tg_update_order_begin(tg_compiler *compiler, tg_update_order *out_order) {
    tg_graph *graph = compiler->graph;
    int32_t *last_use = tg_compiler_table(compiler, graph->values.count);
    *out_order = (tg_update_order){graph, last_use, {0}};
    /* What a loop reads is in use until it closes. */
    for (int32_t n = graph->nodes.count - 1, place = n, open_loops = 0; last_use && n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        if (open_loops == 0) place = n;
        open_loops += (node->op->in_loop == TG_CLOSES_LOOP) - (node->op->in_loop == TG_OPENS_LOOP);
        for (int i = 0; i < node->input_count + node->output_count; i++) {
            const tg_value value = i < node->input_count ? tg_graph_storage(graph, node->inputs[i])
                                                         : node->outputs[i - node->input_count];
            if (value != TG_NO_VALUE && last_use[value] == TG_NONE) last_use[value] = place;
        }
    }
    return last_use ? TG_OK : TG_NO_MEMORY;
}

void tg_update_order_note(tg_update_order *order, int32_t begin, tg_value weight, tg_value gradient) {
    tg_graph *graph = order->graph;
    if (begin == graph->nodes.count || tg_shape_count(tg_graph_shape(graph, weight)) < FEWEST_ELEMENTS)
        return;
    int32_t after = (int32_t)tg_max(order->last_use[weight], order->last_use[gradient]);
    tg_graph_check(graph, TG_PUSH(order->moves, (tg_moved_nodes){after, begin, graph->nodes.count}));
}

static int compare_moves(const void *left, const void *right) {
    const tg_moved_nodes *a = left;
    const tg_moved_nodes *b = right;
    return a->after != b->after ? a->after - b->after : a->begin - b->begin;
}

static void move_nodes(tg_update_order *order) {
    tg_graph *graph = order->graph;
    qsort(order->moves.items, (size_t)order->moves.count, sizeof *order->moves.items, compare_moves);
    TG_TEMPORARY tg_node_list nodes = graph->nodes;
    graph->nodes = (tg_node_list){0};
    const tg_moved_nodes *move = order->moves.items;
    for (int32_t n = 0; n < nodes.count; n++) {
        if (nodes.items[n]) tg_graph_keep(graph, nodes.items[n]);
        for (; move != TG_END(order->moves) && move->after <= n; move++) {
            for (int32_t moved = move->begin; moved < move->end; moved++) {
                tg_graph_keep(graph, nodes.items[moved]);
                nodes.items[moved] = NULL;
            }
        }
    }
}

tg_status tg_update_order_finish(tg_update_order *order) {
    if (order->graph->status == TG_OK && order->moves.count > 0) move_nodes(order);
    tg_free(order->moves.items);
    return order->graph->status;
}
