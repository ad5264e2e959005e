/* A share of a weight's gradient that must wait for the other shares is computed only when they come, if its
 * operands are smaller than it is. That of a head which is tied to an embedding would otherwise be held
 * through the whole backward pass. The choice follows from sizes alone, so the schedule has no say in the
 * bits. */
#include "compiler/layers.h"
#include "graph/ops/arithmetic.h"

typedef struct value_use {
    const tg_node *first_reader; /* other than a reshaping */
    bool is_changed;             /* in place, by any node */
    tg_node *deferred;           /* its node, until that has been put back */
} value_use;

typedef struct deferrer {
    const tg_compiler *compiler;
    value_use *uses;
} deferrer;

static void survey(const tg_graph *graph, value_use *uses) {
    for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; !node->op->is_alias && i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE) continue;
            value_use *use = &uses[tg_graph_storage(graph, node->inputs[i])];
            use->first_reader = node;
            use->is_changed |= node->op->updates >> i & 1U;
        }
    }
}

static bool is_worth_deferring(const deferrer *self, const tg_node *node) {
    const tg_graph *graph = self->compiler->graph;
    if (node->phase != TG_PHASE_WEIGHT_GRADIENT || !node->op->tile || node->op->has_effect ||
        node->op->updates || node->output_count != 1)
        return false;
    const tg_node *reader = self->uses[node->outputs[0]].first_reader;
    if (!reader || reader->op != &tg_op_add || reader->phase != node->phase || reader->stage != node->stage ||
        tg_shape_count(tg_graph_shape(graph, node->outputs[0])) < TG_LEAST_MOVED_ELEMENTS)
        return false;
    double saved = tg_stored_bytes(self->compiler, node->outputs[0]);
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        const tg_value stored = tg_graph_storage(graph, node->inputs[i]);
        if (self->uses[stored].is_changed) return false;
        saved -= tg_stored_bytes(self->compiler, stored);
    }
    return saved > 0;
}

static void keep(tg_graph *graph, tg_node *node, value_use *uses);

static void require(tg_graph *graph, tg_value value, value_use *uses) {
    tg_node *deferred = value == TG_NO_VALUE ? NULL : uses[value].deferred;
    if (!deferred) return;
    uses[value].deferred = NULL;
    keep(graph, deferred, uses);
}

static void keep(tg_graph *graph, tg_node *node, value_use *uses) {
    for (int i = 0; i < node->input_count; i++) require(graph, node->inputs[i], uses);
    tg_graph_keep(graph, node);
}

static void keep_or_defer(tg_graph *graph, tg_node *node, void *context) {
    const deferrer *self = context;
    if (node->op->is_alias ? self->uses[node->inputs[0]].deferred != NULL : is_worth_deferring(self, node))
        self->uses[node->outputs[0]].deferred = node;
    else
        keep(graph, node, self->uses);
}

tg_status tg_pass_defer(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    deferrer self = {compiler, TG_HEAP_NEW(&compiler->heap, value_use, graph->values.count)};
    if (!self.uses) return TG_NO_MEMORY;
    survey(graph, self.uses);
    TG_TRY(tg_graph_rewrite(graph, keep_or_defer, &self));
    for (int32_t r = 0; r < graph->results.count; r++)
        require(graph, graph->results.items[r].value, self.uses);
    return graph->status;
}
