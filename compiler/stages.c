/* Stages. Each gets its own copy of the weights, inputs and constants that it uses, and of the nodes that
 * depend on weights alone, which then run once in a step. Everything else that it needs is sent to it
 * directly by the stage that computes it. */
#include "compiler/passes.h"
#include "graph/ops/transfer.h"

bool tg_node_is_weight_only(const tg_node *node, const bool *weight_only) {
    return node->output_count > 0 && weight_only[node->outputs[0]];
}

bool *tg_find_weight_only(tg_compiler *compiler) {
    const tg_graph *graph = compiler->graph;
    bool *weight_only = TG_HEAP_NEW(&compiler->heap, bool, graph->values.count);
    if (!weight_only) return NULL;
    for (int32_t v = 0; v < graph->values.count; v++) weight_only[v] = tg_graph_is_weight(graph, v);
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++)
            if (node->op->updates >> i & 1U && node->inputs[i] != TG_NO_VALUE)
                weight_only[tg_graph_storage(graph, node->inputs[i])] = false;
    }
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        bool all = !node->op->has_effect && !node->op->updates && node->guard == TG_NO_VALUE;
        for (int i = 0; i < node->input_count; i++)
            all &= node->inputs[i] == TG_NO_VALUE || weight_only[node->inputs[i]];
        for (int i = 0; i < node->output_count; i++) weight_only[node->outputs[i]] = all;
    }
    return weight_only;
}

typedef struct splitter {
    tg_compiler *compiler;
    tg_graph *graph;
    tg_node_list nodes; /* as they were */
    const bool *weight_only;
    /* By value, as it was. */
    tg_value *copy;     /* in the last stage that needed it */
    tg_value *first;    /* of an input whose gradient is returned: the copy that the others are sent from */
    int32_t *needed_by; /* the last stage known to need it */
} splitter;

static tg_value local_copy(splitter *self, tg_value value) {
    if (value == TG_NO_VALUE) return value;
    tg_graph *graph = self->graph;
    const tg_value_info *info = tg_graph_info(graph, value);
    tg_value *copy = &self->copy[value];
    if (*copy != TG_NO_VALUE && tg_graph_info(graph, *copy)->stage == graph->stage) return *copy;
    if (info->role == TG_ROLE_COMPUTED) return *copy = tg_bring(graph, value);
    if (self->first[value] != TG_NO_VALUE) return *copy = tg_bring(graph, self->first[value]);
    *copy = tg_graph_copy_source(graph, value);
    if (info->role == TG_ROLE_INPUT && tg_gradient_is_returned(self->compiler, info))
        self->first[value] = *copy;
    return *copy;
}

/* A result that no stage's own node computes comes from the last stage. */
static int32_t stage_of_result(const splitter *self, tg_value value) {
    const tg_value_info *info = tg_graph_info(self->graph, value);
    return info->producer && !self->weight_only[value] ? info->stage : self->compiler->out->stage_count - 1;
}

static void copy_weight_only_nodes(splitter *self, const tg_value *results, int32_t result_count) {
    tg_graph *graph = self->graph;
    int32_t stage = graph->stage;
    for (int32_t r = 0; r < result_count; r++)
        if (stage_of_result(self, results[r]) == stage) self->needed_by[results[r]] = stage;
    for (int32_t n = self->nodes.count - 1; n >= 0; n--) {
        tg_node *node = self->nodes.items[n];
        if (node->phase == TG_PHASE_BEGIN) {
            node->stage = TG_NONE;
            for (int i = 0; i < node->output_count; i++)
                if (self->needed_by[node->outputs[i]] == stage) node->stage = stage;
        }
        for (int i = 0; node->stage == stage && node->phase == TG_PHASE_BEGIN && i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) self->needed_by[node->inputs[i]] = stage;
    }
    graph->phase = TG_PHASE_BEGIN;
    for (int32_t n = 0; n < self->nodes.count; n++) {
        const tg_node *node = self->nodes.items[n];
        if (node->phase != TG_PHASE_BEGIN || node->stage != stage) continue;
        tg_value inputs[TG_MAX_INPUTS];
        for (int i = 0; i < node->input_count; i++) inputs[i] = local_copy(self, node->inputs[i]);
        graph->layer = node->layer;
        tg_outputs outputs = tg_graph_add(graph, node->op, node->attributes, inputs, node->input_count);
        for (int i = 0; i < node->output_count; i++) self->copy[node->outputs[i]] = outputs.at[i];
    }
}

static void build_stage(splitter *self, const tg_value *results, int32_t result_count) {
    tg_graph *graph = self->graph;
    TG_TEMPORARY tg_node_list own = {0};
    for (int32_t n = 0; n < self->nodes.count; n++) {
        tg_node *node = self->nodes.items[n];
        if (node->phase != TG_PHASE_FORWARD || node->stage != graph->stage) continue;
        tg_graph_check(graph, TG_PUSH(own, node));
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) self->needed_by[node->inputs[i]] = graph->stage;
    }
    copy_weight_only_nodes(self, results, result_count);
    /* All that is received comes first, so that it stands in the way of no fusion. */
    graph->phase = TG_PHASE_FORWARD;
    for (int32_t n = 0; n < own.count; n++) {
        graph->layer = own.items[n]->layer;
        own.items[n]->guard = local_copy(self, own.items[n]->guard);
        for (int i = 0; i < own.items[n]->input_count; i++)
            own.items[n]->inputs[i] = local_copy(self, own.items[n]->inputs[i]);
    }
    for (int32_t r = 0; r < result_count; r++)
        if (stage_of_result(self, results[r]) == graph->stage)
            graph->results.items[r].value = local_copy(self, results[r]);
    for (int32_t n = 0; n < own.count; n++) tg_graph_keep(graph, own.items[n]);
}

tg_status tg_pass_stages(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    splitter self = {compiler,
                     graph,
                     graph->nodes,
                     tg_find_weight_only(compiler),
                     tg_compiler_table(compiler, graph->values.count),
                     tg_compiler_table(compiler, graph->values.count),
                     tg_compiler_table(compiler, graph->values.count)};
    int32_t result_count = graph->results.count;
    tg_value *results = tg_compiler_table(compiler, result_count);
    if (!self.weight_only || !self.copy || !self.first || !self.needed_by || !results) return TG_NO_MEMORY;
    for (int32_t r = 0; r < result_count; r++) results[r] = graph->results.items[r].value;
    for (int32_t n = 0; n < self.nodes.count; n++)
        if (tg_node_is_weight_only(self.nodes.items[n], self.weight_only))
            self.nodes.items[n]->phase = TG_PHASE_BEGIN;
    graph->nodes = (tg_node_list){0};
    for (int32_t stage = 0; stage < compiler->out->stage_count && graph->status == TG_OK; stage++) {
        graph->stage = stage;
        build_stage(&self, results, result_count);
    }
    tg_free(self.nodes.items);
    return graph->status;
}
