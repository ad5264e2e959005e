/* Dead rows: those of an activation that cannot reach a loss or a returned output in a step, such as padded
 * tokens and ignored labels.
 *
 * The operators' rules carry liveness backwards through the forward graph, as small masks that depend only
 * on what is known before the step. Each stage computes its own masks, so nothing is sent and no cut moves.
 * A node that can skip rows takes a mask as one more input, and leaves finite numbers of no meaning in the
 * dead ones. So the gradient of a dead row is exactly zero, which the backward pass sees for itself. */
#include "base/number.h"
#include "compiler/passes.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/live.h"
#include "graph/ops/logic.h"
#include "graph/ops/reshape.h"

/* A smaller node takes little longer than its mask would. */
static const double FEWEST_FLOPS = 0x1p22;
/* What an operator with a pole gets in dead rows: inside the domain of each. */
static const double HARMLESS = 0.5;

typedef struct value_facts {
    tg_foresight foresight;
    bool follows_skipper; /* it is computed from a node that could skip rows */
    bool is_read;
    tg_live live;
    bool is_spoiled; /* its dead rows have no meaning */
    tg_value rows;   /* a product's mask whose dead rows are dead here too */
} value_facts;

typedef struct node_facts {
    bool can_skip;
    tg_value rows; /* the mask that it skips by */
    uint32_t poles;
    uint32_t dead_with; /* bit i: where a row of input i is dead, so is that of the result */
} node_facts;

typedef struct finder {
    tg_compiler *compiler;
    tg_graph *graph;
    int32_t node_count; /* the model's. The masks' come after them */
    value_facts *facts; /* by value of the model */
    node_facts *of_node;
    tg_value *copy; /* by value: what the present stage has of it before the first node that skips */
} finder;

static double flops_of(const finder *self, const tg_node *node) {
    if (!node->op->tile) return 0;
    tg_tiling tiling;
    tg_tiling_describe(self->graph, node, self->compiler->target, &tiling);
    double flops = tiling.flops_per_point;
    for (int a = 0; a < tiling.grid.axis_count; a++) flops *= (double)tiling.grid.axes[a].extent;
    return flops;
}

static bool is_pure(const tg_node *node) {
    const tg_op *op = node->op;
    return (op->tile || op->is_alias) && !op->has_effect && !op->updates && !op->pattern && !node->is_kept &&
           node->guard == TG_NO_VALUE;
}

/* A weight that another stage reads would have a copy there, so a pipeline's masks do without weights. */
static tg_foresight foresight_of_source(const finder *self, tg_value value, bool is_steady) {
    const tg_value_info *info = tg_graph_info(self->graph, value);
    if (info->role == TG_ROLE_CONSTANT) return TG_KNOWN_AHEAD;
    if (info->role == TG_ROLE_INPUT) {
        const bool is_data = self->compiler->out->ports.items[info->stream].kind == TG_PORT_DATA;
        return is_data && !tg_gradient_is_returned(self->compiler, info) ? TG_KNOWN_AHEAD : TG_NOT_KNOWN;
    }
    if (info->producer || !is_steady || self->compiler->out->stage_count > 1) return TG_NOT_KNOWN;
    return info->role == TG_ROLE_PARAMETER ? TG_KNOWN_WITH_GRADIENT : TG_KNOWN_AHEAD;
}

/* Returns whether any node could skip rows. */
static bool look_forwards(finder *self, const bool *weight_only) {
    for (tg_value v = 0; v < self->graph->values.count; v++)
        self->facts[v] = (value_facts){foresight_of_source(self, v, weight_only[v]), .live = TG_ALL_LIVE,
                                       .rows = TG_NO_VALUE};
    bool has_skipper = false;
    for (int32_t n = 0; n < self->node_count; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        const bool can_skip = node->op->live_rows && !tg_node_is_weight_only(node, weight_only) &&
                              flops_of(self, node) >= FEWEST_FLOPS;
        self->of_node[n] = (node_facts){can_skip, .rows = TG_NO_VALUE};
        has_skipper |= can_skip;
        tg_foresight foresight = is_pure(node) ? TG_KNOWN_AHEAD : TG_NOT_KNOWN;
        bool follows_skipper = can_skip;
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE) continue;
            foresight = (tg_foresight)tg_min(foresight, self->facts[node->inputs[i]].foresight);
            follows_skipper |= self->facts[node->inputs[i]].follows_skipper;
        }
        if (foresight != TG_NOT_KNOWN && flops_of(self, node) > 0) foresight = TG_NOT_KNOWN;
        for (int i = 0; i < node->output_count; i++) {
            self->facts[node->outputs[i]].foresight = foresight;
            self->facts[node->outputs[i]].follows_skipper = follows_skipper;
        }
    }
    return has_skipper;
}

/* Whether the node passes on its result's mask as it is, to an input with the same rows. */
static bool passes_rows_on(const tg_demand *demand, int input, const tg_live *live) {
    const tg_graph *graph = demand->graph;
    const tg_node *node = demand->node;
    return (node->op->is_pointwise || node->op->is_row_wise || node->op->is_alias) &&
           live->mask != TG_NO_VALUE &&
           tg_graph_storage(graph, live->mask) == tg_graph_storage(graph, demand->of_output[0].mask) &&
           tg_shape_count(tg_graph_shape(graph, node->inputs[input])) ==
               tg_shape_count(tg_graph_shape(graph, node->outputs[0]));
}

static void pass_liveness_on(finder *self, int32_t index) {
    const tg_node *node = self->graph->nodes.items[index];
    self->graph->origin = node->origin; /* a mask may be the first to meet a bad index */
    tg_demand demand = {.graph = self->graph, .node = node, .shared = TG_NO_VALUE};
    node_facts *own = &self->of_node[index];
    bool has_rule = false;
    for (int i = 0; i < node->output_count; i++) {
        demand.of_output[i] = self->facts[node->outputs[i]].live;
        has_rule |= demand.is_read[i] = self->facts[node->outputs[i]].is_read;
    }
    has_rule &= node->op->live && is_pure(node);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_NO_VALUE) demand.foresight[i] = self->facts[node->inputs[i]].foresight;
    if (has_rule && own->can_skip) own->rows = node->op->live_rows(&demand);
    for (int i = 0; i < node->input_count; i++) {
        value_facts *input = node->inputs[i] == TG_NO_VALUE ? NULL : &self->facts[node->inputs[i]];
        if (!input || !input->follows_skipper || (input->is_read && input->live.mask == TG_NO_VALUE))
            continue;
        const tg_live live = has_rule ? node->op->live(&demand, i) : TG_ALL_LIVE;
        if (passes_rows_on(&demand, i, &live)) own->dead_with |= 1U << i;
        input->live = input->is_read ? tg_live_union(self->graph, &input->live, &live) : live;
        input->is_read = true;
    }
    own->poles = demand.poles;
}

static bool is_at_hand(const finder *self, tg_value value) {
    return !tg_graph_info(self->graph, value)->producer ||
           (self->copy[value] != TG_NO_VALUE &&
            tg_graph_info(self->graph, self->copy[value])->stage == self->graph->stage);
}

static tg_value at_hand(const finder *self, tg_value value) {
    return tg_graph_info(self->graph, value)->producer ? self->copy[value] : value;
}

/* Neither is ever rounded, so that a mask is made from the numbers that the model itself sees. */
static void copy_node(finder *self, const tg_node *node) {
    tg_graph *graph = self->graph;
    tg_value inputs[TG_MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++) inputs[i] = at_hand(self, node->inputs[i]);
    graph->origin = node->origin;
    const tg_outputs copies = tg_graph_add(graph, node->op, node->attributes, inputs, node->input_count);
    for (int i = 0; i < node->output_count && graph->status == TG_OK; i++) {
        self->copy[node->outputs[i]] = copies.at[i];
        graph->values.items[copies.at[i]]->stage = graph->stage;
        graph->values.items[copies.at[i]]->full_precision = true;
        graph->values.items[node->outputs[i]]->full_precision = true;
    }
}

/* Adds the nodes that the present stage still lacks for a mask. Their chain is as long as the model. */
static tg_value compute_here(finder *self, tg_value mask) {
    tg_graph *graph = self->graph;
    TG_TEMPORARY TG_LIST(tg_value) pending = {0};
    tg_graph_check(graph, TG_PUSH(pending, mask));
    while (pending.count > 0 && graph->status == TG_OK) {
        const tg_value value = pending.items[--pending.count];
        if (is_at_hand(self, value)) continue;
        const tg_node *node = tg_graph_info(graph, value)->producer;
        int i = 0;
        while (i < node->input_count && is_at_hand(self, node->inputs[i])) i++;
        if (i == node->input_count)
            copy_node(self, node);
        else if (tg_graph_check(graph, TG_PUSH(pending, value)))
            tg_graph_check(graph, TG_PUSH(pending, node->inputs[i]));
    }
    return at_hand(self, mask);
}

static tg_value make_harmless(finder *self, tg_value x) {
    tg_graph *graph = self->graph;
    const tg_live *live = &self->facts[x].live;
    const tg_value is_dead =
        tg_equal(graph, compute_here(self, live->mask), tg_graph_scalar(graph, TG_F32, 0));
    const tg_value harmless =
        tg_where(graph, is_dead, tg_graph_scalar(graph, tg_graph_type(graph, x), HARMLESS),
                 tg_reshape(graph, x, &live->frame));
    if (harmless != TG_NO_VALUE)
        graph->values.items[harmless]->full_precision = tg_graph_info(graph, x)->full_precision;
    return tg_reshape(graph, harmless, tg_graph_shape(graph, x));
}

/* A row-wise node skips by the mask of a product before it. One with a pole does not, since its gradient may
 * divide by its result. */
static void inherit_rows(finder *self, const tg_node *node, const node_facts *own) {
    tg_value *rows = &self->facts[node->outputs[0]].rows;
    for (int i = 0; *rows == TG_NO_VALUE && i < node->input_count; i++)
        if (own->dead_with >> i & 1U) *rows = self->facts[node->inputs[i]].rows;
    if (!own->poles) self->compiler->row_mask_of[node->outputs[0]] = *rows;
}

static void place_node(finder *self, tg_node *node, const node_facts *own) {
    tg_graph *graph = self->graph;
    graph->layer = node->layer;
    graph->stage = node->stage;
    bool is_spoiled = own->rows != TG_NO_VALUE;
    if (own->dead_with) inherit_rows(self, node, own);
    for (int i = 0; i < node->input_count; i++) {
        const tg_value input = node->inputs[i];
        if (input == TG_NO_VALUE || !self->facts[input].is_spoiled) continue;
        is_spoiled = true;
        if (own->poles >> i & 1U && tg_dtype_is_float(tg_graph_type(graph, input)))
            node->inputs[i] = make_harmless(self, input);
    }
    if (own->rows != TG_NO_VALUE) {
        const tg_value mask = node->inputs[node->input_count++] = compute_here(self, own->rows);
        if (tg_graph_shape(graph, mask)->rank == 1) self->facts[node->outputs[0]].rows = mask;
    }
    for (int i = 0; i < node->output_count; i++) {
        value_facts *output = &self->facts[node->outputs[i]];
        output->is_spoiled = is_spoiled && output->live.mask != TG_NO_VALUE;
    }
    tg_graph_keep(graph, node);
}

/* Tiles that run in step would wait for the fullest, so only the host skips. */
tg_status tg_pass_dead_rows(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    if (!compiler->target->is_host) return TG_OK;
    finder self = {compiler,
                   graph,
                   graph->nodes.count,
                   TG_HEAP_NEW(&compiler->heap, value_facts, graph->values.count),
                   TG_HEAP_NEW(&compiler->heap, node_facts, graph->nodes.count),
                   NULL};
    const bool *weight_only = tg_find_weight_only(compiler);
    if (!self.facts || !self.of_node || !weight_only) return TG_NO_MEMORY;
    if (!look_forwards(&self, weight_only)) return TG_OK;
    if (!(compiler->row_mask_of = tg_compiler_table(compiler, graph->values.count))) return TG_NO_MEMORY;
    compiler->masked_value_count = graph->values.count;

    graph->phase = TG_PHASE_FORWARD;
    for (int32_t r = 0; r < graph->results.count; r++)
        self.facts[graph->results.items[r].value].is_read = true;
    for (int32_t n = self.node_count - 1; n >= 0 && graph->status == TG_OK; n--) pass_liveness_on(&self, n);

    if (!(self.copy = tg_compiler_table(compiler, graph->values.count))) return TG_NO_MEMORY;
    TG_TEMPORARY tg_node_list nodes = graph->nodes;
    graph->nodes = (tg_node_list){0};
    for (int32_t n = 0; n < self.node_count && graph->status == TG_OK; n++)
        place_node(&self, nodes.items[n], &self.of_node[n]);
    graph->origin = NULL;
    return graph->status;
}
