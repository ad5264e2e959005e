/* Reverse-mode gradients. The nodes that lead to an activation's gradient make a stage's I action, and those
 * that lead only to a weight's make its W action. */
#include <string.h>

#include "base/number.h"
#include "compiler/differentiator.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/reshape.h"

bool tg_gradient_is_returned(const tg_compiler *compiler, const tg_value_info *source) {
    if (source->role != TG_ROLE_INPUT && source->role != TG_ROLE_PARAMETER) return false;
    if (!tg_dtype_is_float(source->type) || compiler->out->mode != TG_MODE_TRAINING) return false;
    const tg_port *port = source->role == TG_ROLE_INPUT ? &compiler->out->ports.items[source->stream] : NULL;
    if (port && (port->kind != TG_PORT_DATA || port->about.is_label)) return false;
    for (int32_t i = 0; i < compiler->options->gradient_count; i++)
        if (strcmp(compiler->options->gradients[i], source->name) == 0) return true;
    return false;
}

static void spread_wanted(const tg_graph *graph, bool *wanted) {
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        bool passes = false;
        for (int i = 0; i < node->input_count; i++)
            passes |= node->inputs[i] != TG_NO_VALUE && wanted[node->inputs[i]];
        for (int i = 0; passes && !node->op->stops_gradient && i < node->output_count; i++)
            wanted[node->outputs[i]] = tg_dtype_is_float(tg_graph_type(graph, node->outputs[i]));
    }
}

static bool *find_differentiable(tg_compiler *compiler) {
    const tg_graph *graph = compiler->graph;
    bool *wanted = TG_HEAP_NEW(&compiler->heap, bool, graph->values.count);
    if (!wanted) return NULL;
    bool updates = compiler->out->form.rule->build != NULL;
    for (int32_t v = 0; v < graph->values.count; v++)
        wanted[v] = (updates && graph->values.items[v]->role == TG_ROLE_PARAMETER) ||
                    tg_gradient_is_returned(compiler, graph->values.items[v]);
    do spread_wanted(graph, wanted);
    while (tg_want_carried(graph, wanted));
    return tg_drop_unreached_state(compiler, wanted) == TG_OK ? wanted : NULL;
}

/* The sum runs where the value is computed, but within a backward loop at least in each trip. */
void tg_contribute(tg_differentiator *self, tg_value value, tg_value gradient) {
    tg_graph *graph = self->graph;
    if (gradient == TG_NO_VALUE) return;
    graph->guard = tg_graph_guard_of(graph, value);
    if (!tg_graph_is_within(graph, graph->guard, self->running)) graph->guard = self->running;
    gradient = tg_cast(graph, gradient, tg_graph_type(graph, value));
    tg_value *sum = &self->compiler->gradient_of[value];
    *sum = *sum == TG_NO_VALUE ? gradient : tg_add(graph, *sum, gradient);
}

static void differentiate_node(tg_differentiator *self, const tg_node *node) {
    tg_graph *graph = self->graph;
    const bool *wanted = self->wanted;
    tg_backward backward = {.graph = graph, .node = node, .copies = self->copies};
    bool has_gradient = false;
    for (int i = 0; i < TG_MAX_OUTPUTS; i++) {
        bool flows = i < node->output_count && wanted[node->outputs[i]];
        backward.of_output[i] = flows ? self->compiler->gradient_of[node->outputs[i]] : TG_NO_VALUE;
        has_gradient |= backward.of_output[i] != TG_NO_VALUE;
    }
    if (!has_gradient || node->op->stops_gradient) return;
    for (int i = 0; i < TG_MAX_INPUTS; i++) {
        backward.wanted[i] =
            i < node->input_count && node->inputs[i] != TG_NO_VALUE && wanted[node->inputs[i]];
        backward.shared[i] = TG_NO_VALUE;
    }
    graph->layer = node->layer;
    if (!node->op->gradient)
        tg_graph_fail(graph, TG_UNSUPPORTED, "%s has no gradient; freeze the parameters before it",
                      node->op->name);
    for (int of_weights = 0; of_weights < 2; of_weights++) {
        for (int i = 0; i < node->input_count && graph->status == TG_OK; i++) {
            if (!backward.wanted[i] || self->weight_only[node->inputs[i]] != of_weights) continue;
            graph->stage = node->stage;
            graph->guard = node->guard == TG_NO_VALUE ? self->running : node->guard;
            graph->phase = of_weights && self->running == TG_NO_VALUE ? TG_PHASE_WEIGHT_GRADIENT
                                                                      : TG_PHASE_INPUT_GRADIENT;
            tg_contribute(self, node->inputs[i], node->op->gradient(&backward, i));
        }
    }
}

void tg_differentiate(tg_differentiator *self, int32_t begin, int32_t end) {
    for (int32_t n = end - 1, leaving_end = end; n >= begin && self->graph->status == TG_OK; n--) {
        const tg_node *node = self->graph->nodes.items[n];
        if (node->op->in_loop == TG_CLOSES_LOOP) {
            tg_differentiate_loop(self, n, leaving_end);
            leaving_end = n;
        } else if (!node->op->in_loop) {
            differentiate_node(self, node);
        }
    }
}

static void seed(tg_differentiator *self, const tg_term *term) {
    tg_graph *graph = self->graph;
    tg_value result = graph->results.items[term->result].value;
    graph->layer = TG_LOSS_LAYER;
    graph->guard = TG_NO_VALUE;
    graph->stage = tg_graph_info(graph, result)->stage;
    graph->phase = TG_PHASE_INPUT_GRADIENT;
    tg_value factor = tg_graph_copy_source(graph, term->seed);
    if (term->totals != TG_NONE)
        self->compiler->gradient_of[result] = factor;
    else if (self->wanted[result])
        tg_contribute(self, result,
                      tg_multiply(graph, tg_graph_copy_source(graph, term->output_gradient),
                                  tg_reshape(graph, factor, &(tg_shape){0})));
}

tg_status tg_pass_gradients(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    compiler->forward_value_count = graph->values.count;
    compiler->gradient_of = tg_compiler_table(compiler, graph->values.count);
    if (!compiler->gradient_of) return TG_NO_MEMORY;
    if (compiler->out->mode != TG_MODE_TRAINING) return TG_OK;
    tg_differentiator self = {compiler,
                              graph,
                              find_differentiable(compiler),
                              tg_find_weight_only(compiler),
                              tg_compiler_table(compiler, graph->values.count),
                              graph->values.count,
                              TG_NO_VALUE};
    if (!self.wanted || !self.weight_only || !self.copies) return TG_NO_MEMORY;
    int32_t forward_node_count = graph->nodes.count;
    for (int32_t t = 0; t < compiler->out->terms.count; t++) seed(&self, &compiler->out->terms.items[t]);
    tg_differentiate(&self, 0, forward_node_count);
    graph->guard = TG_NO_VALUE;
    return graph->status;
}
