/* Loops. Each ends up as the nodes of one trip, which change its state in place. They are fused and mapped
 * once, as any others are, however many trips there will be.
 *
 * A recurrent layer is one node until here. Any other loop has lain in line; see graph/ops/control.h. */
#include "compiler/passes.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/control.h"
#include "graph/ops/optimizer.h"

typedef struct lowerer {
    int32_t *reads; /* by value, of those that there were */
    /* The nodes that leave loops, in a list for each loop. */
    int32_t *first_leaving; /* by `running`: a place among the nodes */
    int32_t *next_leaving;  /* by place */
    tg_node **nodes;
} lowerer;

static void expand(tg_graph *graph, tg_node *node, const int32_t *reads) {
    bool is_read[TG_MAX_OUTPUTS] = {false};
    for (int i = 0; i < node->output_count; i++) is_read[i] = reads[node->outputs[i]] > 0;
    graph->loop = node;
    graph->trip_count = 1;
    tg_outputs outputs = node->op->expand(graph, node, is_read);
    graph->loop = NULL;
    graph->trip_count = 0;
    for (int i = 0; i < node->output_count; i++)
        if (is_read[i]) tg_graph_replace(graph, node->outputs[i], outputs.at[i]);
}

/* One part of the state may be another's next value, and must then be read before any is changed. */
static tg_value steadied(tg_graph *graph, tg_value next) {
    return tg_graph_made_by(graph, tg_graph_storage(graph, next), &tg_op_carry) ? tg_snapshot(graph, next)
                                                                                : next;
}

static void add_stack(tg_graph *graph, const tg_node *node, const tg_node *closing) {
    const tg_value running = closing->inputs[TG_CLOSE_RUNNING];
    const tg_value_info *whole = tg_graph_info(graph, node->outputs[0]);
    graph->guard = closing->guard;
    const tg_value stack =
        TG_APPLY(graph, &tg_op_carry, &whole->shape, tg_graph_scalar(graph, whole->type, 0));
    graph->guard = running;
    graph->origin =
        tg_heap_format(&graph->heap, "a loop that keeps %lld trips", (long long)whole->shape.size[0]);
    tg_loop_keep(graph, tg_graph_resolve(graph, node->inputs[TG_LEAVING_NEXT]), node->inputs[TG_LEAVING_ROW],
                 stack);
    graph->origin = closing->origin;
    tg_graph_replace(graph, node->outputs[0], stack);
}

/* The term that a trip adds to a part of the state, if it does nothing else with it; or TG_NO_VALUE. */
static tg_value term_of(const lowerer *self, const tg_graph *graph, const tg_node *result) {
    const tg_value carried = result->inputs[TG_LEAVING_STATE], next = result->inputs[TG_LEAVING_NEXT];
    const tg_node *add = tg_graph_made_by(graph, next, &tg_op_add);
    const bool is_sum = add && add->inputs[0] == carried && tg_graph_type(graph, carried) == TG_F32 &&
                        self->reads[carried] == 2 && self->reads[next] == 1;
    return is_sum ? add->inputs[1] : TG_NO_VALUE;
}

static void close_loop(const lowerer *self, tg_graph *graph, const tg_node *closing) {
    const tg_value running = closing->inputs[TG_CLOSE_RUNNING];
    graph->guard = running;
    const tg_value goes_on = steadied(graph, closing->inputs[TG_CLOSE_GOES_ON]);
    for (int32_t n = self->first_leaving[running]; n != TG_NONE; n = self->next_leaving[n]) {
        tg_node *node = self->nodes[n];
        if (node->op == &tg_op_loop_stack) {
            add_stack(graph, node, closing);
            continue;
        }
        const tg_value term = term_of(self, graph, node), carried = node->inputs[TG_LEAVING_STATE];
        tg_value *next = &node->inputs[TG_LEAVING_NEXT];
        const bool adds =
            term != TG_NO_VALUE && !tg_graph_made_by(graph, tg_graph_storage(graph, term), &tg_op_carry);
        if (adds) tg_add_into(graph, term, carried);
        *next = adds || *next == carried ? TG_NO_VALUE : steadied(graph, tg_graph_resolve(graph, *next));
        tg_graph_replace(graph, node->outputs[0], carried);
    }
    for (int32_t n = self->first_leaving[running]; n != TG_NONE; n = self->next_leaving[n]) {
        const tg_node *node = self->nodes[n];
        if (node->op == &tg_op_loop_result && node->inputs[TG_LEAVING_NEXT] != TG_NO_VALUE)
            tg_loop_set(graph, node->inputs[TG_LEAVING_NEXT], node->inputs[TG_LEAVING_STATE]);
    }
    tg_loop_repeat(graph, goes_on, running);
}

static void lower(tg_graph *graph, tg_node *node, void *context) {
    const lowerer *self = context;
    if (node->op == &tg_op_carry) node->guard = tg_graph_guard_of(graph, node->guard);
    if (node->op->expand)
        expand(graph, node, self->reads);
    else if (node->op->in_loop == TG_CLOSES_LOOP)
        close_loop(self, graph, node);
    else if (node->op->in_loop != TG_LEAVES_LOOP)
        tg_graph_keep(graph, node);
}

tg_status tg_pass_loops(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    lowerer self = {TG_HEAP_NEW(&compiler->heap, int32_t, graph->values.count),
                    tg_compiler_table(compiler, graph->values.count),
                    tg_compiler_table(compiler, graph->nodes.count), graph->nodes.items};
    if (!self.reads || !self.first_leaving || !self.next_leaving) return TG_NO_MEMORY;
    bool has_leaving = false;
    for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) self.reads[node->inputs[i]]++;
        if (node->op->in_loop != TG_LEAVES_LOOP) continue;
        int32_t *first = &self.first_leaving[tg_graph_guard_of(graph, node->inputs[TG_LEAVING_STATE])];
        self.next_leaving[n] = *first;
        *first = n;
        has_leaving = true;
    }
    for (int32_t r = 0; r < graph->results.count; r++) self.reads[graph->results.items[r].value]++;
    TG_TRY(tg_graph_rewrite(graph, lower, &self));
    return has_leaving ? tg_graph_prune(graph) : TG_OK;
}
