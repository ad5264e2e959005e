/* Builds the graph that each member of a group runs. It comes before packing and gradients, so those see a
 * smaller model with collectives in it, and nothing else. */
#include "compiler/tensor_parallel/strategy.h"
#include "graph/ops/reshape.h"

/* What a member has of a value. */
typedef struct form {
    tg_placement_code code;
    tg_value value;
    struct form *next;
} form;

typedef struct value_forms {
    form made;       /* and the others after it */
    uint32_t wanted; /* by its readers, as bits */
    tg_placement_code first_wanted;
} value_forms;

typedef struct partitioner {
    const tg_group_plan *plan;
    tg_graph *graph;
    value_forms *values; /* by root */
    int32_t visited;
} partitioner;

static void note_wanted(partitioner *self, tg_value value, tg_placement_code code) {
    value_forms *own = &self->values[self->plan->roots[value]];
    if (!own->wanted) own->first_wanted = code;
    own->wanted |= 1U << code;
}

/* A weight that only split nodes read has its gradient summed over the group once in a step. */
static void place_sources(partitioner *self) {
    const tg_group_plan *plan = self->plan;
    for (tg_value v = 0; v < plan->value_count; v++) {
        value_forms *own = &self->values[v];
        const tg_group_value *value = &plan->values[v];
        own->made = (form){TG_PLACED_REPLICATED, v, NULL};
        if (!tg_is_variable(self->graph, v)) continue;
        const tg_group_placement stored = tg_placement_of(value, value->stored);
        own->made = (form){value->stored, tg_split_weight(self->graph, v, &stored.split), NULL};
        if (stored.kind == TG_PLACED_SPLIT || own->wanted != 1U << TG_PLACED_SHARED) continue;
        own->made.code = TG_PLACED_SHARED;
        self->graph->values.items[v]->has_partial_gradient = true;
    }
}

static tg_value form_of(partitioner *self, tg_value root, tg_placement_code code) {
    form *made = &self->values[root].made;
    if (made->code == code) return made->value;
    for (const form *known = made->next; known; known = known->next)
        if (known->code == code) return known->value;
    const tg_group_value *value = &self->plan->values[root];
    const tg_value guard = self->graph->guard;
    self->graph->guard = TG_NO_VALUE; /* later readers share it */
    const form added = {code,
                        tg_reshard(self->graph, made->value, tg_graph_shape(self->graph, root),
                                   tg_placement_of(value, made->code), tg_placement_of(value, code)),
                        made->next};
    self->graph->guard = guard;
    made->next = tg_heap_copy(&self->plan->compiler->heap, &added, sizeof added);
    tg_graph_check(self->graph, made->next ? TG_OK : TG_NO_MEMORY);
    return added.value;
}

static tg_split_layout split_of(const partitioner *self, tg_value value, tg_placement_code code) {
    return tg_placement_of(tg_group_value_of(self->plan, value), code).split;
}

static tg_shape part_shape(const partitioner *self, tg_value value, tg_placement_code code) {
    const tg_split_layout split = split_of(self, value, code);
    return tg_split_part_shape(&split, tg_graph_shape(self->graph, value));
}

static tg_value placed(partitioner *self, tg_value value, tg_placement_code code) {
    if (value == TG_NO_VALUE) return value;
    const tg_value root = self->plan->roots[value], own = form_of(self, root, code);
    const tg_shape shape = part_shape(self, value, code);
    return own == root ? value : tg_reshape(self->graph, own, &shape);
}

/* Padding must add nothing to a sum. A weight's is zeros, and stays so if the other factor's is cleared. */
static void clear_padding(const partitioner *self, const tg_strategy *strategy, tg_part *part) {
    const tg_node *node = part->node;
    bool may_skip = node->input_count > 1;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE || strategy->inputs[i] < TG_PLACED_SPLIT) continue;
        const tg_split_layout split = split_of(self, node->inputs[i], strategy->inputs[i]);
        if (may_skip && tg_is_variable(self->graph, tg_graph_storage(self->graph, part->inputs[i])))
            may_skip = false;
        else
            part->inputs[i] = tg_clear_split_padding(self->graph, part->inputs[i], &split);
    }
}

static void build_part(partitioner *self, const tg_node *node, const tg_strategy *strategy) {
    tg_graph *graph = self->graph;
    tg_part part = {node, strategy->axis, strategy->along,
                    .result = split_of(self, node->outputs[0], strategy->outputs[0]),
                    .shape = part_shape(self, node->outputs[0], strategy->outputs[0])};
    for (int i = 0; i < TG_MAX_INPUTS; i++)
        part.inputs[i] = placed(self, node->inputs[i], strategy->inputs[i]);
    if (strategy->is_summed && !node->op->joins_parts) clear_padding(self, strategy, &part);
    const tg_outputs made = node->op->build_part ? node->op->build_part(graph, &part)
                                                 : tg_part_rebuild(graph, &part, node->attributes);
    tg_node *maker = tg_graph_info(graph, made.at[0])->producer;
    if (maker) maker->is_kept |= node->is_kept;
    for (int i = 0; i < node->output_count && graph->status == TG_OK; i++) {
        const tg_shape shape = part_shape(self, node->outputs[i], strategy->outputs[i]);
        graph->values.items[tg_graph_storage(graph, made.at[i])]->full_precision |=
            tg_graph_info(graph, node->outputs[i])->full_precision;
        self->values[node->outputs[i]].made =
            (form){strategy->outputs[i], tg_reshape(graph, made.at[i], &shape), NULL};
    }
}

static void partition(tg_graph *graph, tg_node *node, void *context) {
    partitioner *self = context;
    const tg_group_node *own = &self->plan->nodes[self->visited++];
    if (own->strategies.count == 0) {
        const tg_value root = self->plan->roots[node->inputs[0]];
        if (self->values[root].made.value == root) tg_graph_keep(graph, node);
        return;
    }
    if (own->chosen == 0) {
        for (int i = 0; i < node->input_count; i++)
            node->inputs[i] = placed(self, node->inputs[i], TG_PLACED_REPLICATED);
        tg_graph_keep(graph, node);
        return;
    }
    build_part(self, node, &own->strategies.items[own->chosen]);
    /* A sum is completed in the layer that starts it, so that no cut between stages sends its terms. */
    for (int i = 0; i < node->output_count; i++) {
        const value_forms *output = &self->values[node->outputs[i]];
        if (output->made.code == TG_PLACED_PARTIAL && output->wanted)
            form_of(self, node->outputs[i], output->first_wanted);
        if (output->wanted >> TG_PLACED_REPLICATED & 1U)
            form_of(self, node->outputs[i], TG_PLACED_REPLICATED);
    }
}

static tg_status build_graph(const tg_group_plan *plan) {
    tg_graph *graph = plan->graph;
    partitioner self = {plan, graph, TG_HEAP_NEW(&plan->compiler->heap, value_forms, plan->value_count), 0};
    if (!self.values) return TG_NO_MEMORY;
    for (const tg_group_node *own = plan->nodes; own < plan->nodes + plan->node_count; own++)
        for (int i = 0; own->strategies.count > 0 && i < own->node->input_count; i++)
            if (own->node->inputs[i] != TG_NO_VALUE)
                note_wanted(&self, own->node->inputs[i], own->strategies.items[own->chosen].inputs[i]);
    for (int32_t r = 0; r < graph->results.count; r++)
        note_wanted(&self, graph->results.items[r].value, TG_PLACED_REPLICATED);
    place_sources(&self);
    TG_TRY(tg_graph_rewrite(graph, partition, &self));
    for (tg_graph_result *result = graph->results.items; result != TG_END(graph->results); result++) {
        const tg_node *maker = tg_graph_info(graph, result->value)->producer;
        if (maker) graph->layer = maker->layer;
        result->value = placed(&self, result->value, TG_PLACED_REPLICATED);
    }
    return tg_graph_prune(graph);
}

tg_status tg_pass_tensor_parallel(tg_compiler *compiler) {
    if (compiler->graph->group_size == 1) return TG_OK;
    TG_SCOPED(tg_group_plan_release) tg_group_plan plan = {0};
    TG_TRY(tg_find_strategies(compiler, &plan));
    tg_price_strategies(&plan);
    TG_TRY(tg_choose_strategies(&plan));
    return build_graph(&plan);
}
