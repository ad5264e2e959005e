/* Rematerialisation. A stashed value that is cheap to make from others that are stashed anyway, such as an
 * activation function's or a norm's result, is made again just before the backward pass reads it. The choice
 * follows from sizes and static costs alone, so the schedule has no say in the bits.
 *
 * A norm's result that only pointwise nodes read, such as an activation and its gradient, is inlined whatever
 * the stashes hold: the gradient's own vertices make it again, which is quicker than to store and load it. */
#include <math.h>

#include "compiler/layers.h"
#include "graph/ops/reshape.h"

/* Stashes below either of these are not worth any time: bytes, and a share of the device's memory. */
static const double TOLERATED_BYTES = 128 << 20, TOLERATED_SHARE = 0.25;
/* The share of a stage's static cost that may be spent. The host really spends half of it or less, since its
 * caches keep a value that has just been made, and would have lost a stashed one. */
static const double TIME_SHARE = 0.03, HOST_TIME_SHARE = 0.1;
/* What one value may cost, in copies of itself. */
static const double MOST_COPIES = 6;
/* An input that is this many times smaller than the value is stashed in its place. */
enum { SMALL_RATIO = 8 };
/* Of a chain of nodes, all of whose results are made at once. */
enum { MOST_DEPTH = 4 };

typedef struct value_use {
    int32_t changed_at; /* the first node that changes it in place, after which it cannot be read again */
    bool is_stashed;
    int32_t depth; /* not 0: it is made again, at the end of a chain of this many nodes */
    int32_t place; /* of its node, or of the first in the cluster that its node is likely to join */
    int32_t needed_at;
    bool is_needed_in_i;
    tg_value copy;
    bool has_block_reader; /* one that is not pointwise, and so needs it stored */
    int32_t reads, sums;   /* its readers, and those of them that sum its rows */
    bool is_inlined;
    int32_t inlined_at;
    bool is_inlined_in_i;
    tg_value inlined_copy;
} value_use;

typedef struct rematerializer {
    tg_compiler *compiler;
    tg_graph *graph;
    value_use *uses;
    double *excess_bytes, *spare_seconds; /* by stage */
} rematerializer;

/* What it takes to make one value again. */
typedef struct estimate {
    double bytes; /* of the value */
    int32_t needed_at;
    double new_bytes; /* that have to be stashed for it */
    tg_work work;
    bool commits;
} estimate;

static bool is_backward(const tg_node *node) {
    return (node->phase == TG_PHASE_INPUT_GRADIENT || node->phase == TG_PHASE_WEIGHT_GRADIENT) &&
           !node->op->is_alias;
}

/* Whether it has to be stashed for the backward pass to read it. */
static bool is_activation(const tg_value_info *info) {
    return info->producer ? info->producer->phase == TG_PHASE_FORWARD : info->role == TG_ROLE_INPUT;
}

static void survey(rematerializer *self) {
    const tg_compilation *out = self->compiler->out;
    double tolerated = fmin(TOLERATED_BYTES, TOLERATED_SHARE * tg_device_capacity(self->compiler->target));
    double share = self->compiler->target->is_host ? HOST_TIME_SHARE : TIME_SHARE;
    for (int32_t s = 0; s < out->stage_count; s++) self->excess_bytes[s] = -tolerated;
    for (const tg_layer_cost *layer = out->layers.items; layer != TG_END(out->layers); layer++)
        for (int phase = 0; phase < TG_PHASE_COUNT; phase++)
            self->spare_seconds[layer->stage] += share * layer->seconds[phase];
    for (int32_t n = 0; n < self->graph->nodes.count; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE) continue;
            tg_value stored = tg_graph_storage(self->graph, node->inputs[i]);
            const tg_value_info *info = tg_graph_info(self->graph, stored);
            value_use *use = &self->uses[stored];
            if (node->op->updates >> i & 1U) use->changed_at = (int32_t)tg_min(use->changed_at, n);
            use->has_block_reader |= !node->op->is_pointwise && !node->op->is_alias;
            use->reads += !node->op->is_alias;
            use->sums += node->op->sums_rows;
            if (use->is_stashed || !is_backward(node) || !is_activation(info)) continue;
            use->is_stashed = true;
            self->excess_bytes[info->stage] += tg_stored_bytes(self->compiler, stored);
        }
    }
}

/* Its inputs must be stashed anyway, or be no activations, and must not have changed by then. */
static bool can_inline(const rematerializer *self, const tg_node *node) {
    const value_use *use = &self->uses[node->outputs[0]];
    if (!use->is_stashed || use->has_block_reader || node->guard != TG_NO_VALUE ||
        tg_shape_count(tg_graph_shape(self->graph, node->outputs[0])) < TG_LEAST_MOVED_ELEMENTS)
        return false;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(self->graph, node->inputs[i]);
        const value_use *input = &self->uses[stored];
        if (input->changed_at < use->needed_at ||
            (!input->is_stashed && is_activation(tg_graph_info(self->graph, stored))))
            return false;
    }
    return true;
}

static void choose_inlined(rematerializer *self) {
    for (int32_t n = 0; n < self->graph->nodes.count; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        if (node->phase != TG_PHASE_FORWARD || !node->op->as_pointwise || !can_inline(self, node)) continue;
        value_use *use = &self->uses[node->outputs[0]];
        use->is_stashed = false;
        use->is_inlined = true;
        use->inlined_at = use->needed_at;
        use->is_inlined_in_i = use->is_needed_in_i;
        use->needed_at = INT32_MAX;
        use->is_needed_in_i = false;
        self->excess_bytes[node->stage] -= tg_stored_bytes(self->compiler, node->outputs[0]);
    }
}

/* Adds the node's arithmetic, unless it cannot be repeated or is a product. */
static bool add_work(const rematerializer *self, const tg_node *node, estimate *cost) {
    if (!node || !node->op->tile || node->op->expand || node->op->has_effect || node->op->updates ||
        node->guard != TG_NO_VALUE)
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_NO_VALUE &&
            self->uses[tg_graph_storage(self->graph, node->inputs[i])].changed_at < cost->needed_at)
            return false;
    /* A depthwise convolution is priced in operations. Making it again would use up the depth of a chain, and
     * so leave stashed the cheaper norm and activation after it. */
    tg_tiling tiling;
    tg_tiling_describe(self->graph, node, self->compiler->target, &tiling);
    if (tiling.flops_per_point > 0) return false;
    cost->work.operations += tg_node_work(self->compiler, node).operations;
    return true;
}

/* Follows a node's inputs back to what is at hand, through at most `most_depth` nodes, this one included.
 * Returns the length of the longest chain. */
static int32_t trace(rematerializer *self, const tg_node *node, int32_t most_depth, estimate *cost) {
    int32_t depth = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(self->graph, node->inputs[i]);
        const tg_value_info *info = tg_graph_info(self->graph, stored);
        value_use *use = &self->uses[stored];
        double bytes = tg_stored_bytes(self->compiler, stored);
        bool is_at_hand = !is_activation(info) || use->is_stashed || use->depth > 0;
        if (!is_at_hand && most_depth > 1 && bytes * SMALL_RATIO > cost->bytes &&
            add_work(self, info->producer, cost)) {
            int32_t own = trace(self, info->producer, most_depth - 1, cost);
            if (cost->commits) use->depth = own;
            if (!node->op->is_pointwise) cost->work.bytes += 2 * bytes;
            depth = (int32_t)tg_max(depth, own);
            continue;
        }
        depth = (int32_t)tg_max(depth, use->depth);
        cost->work.bytes += bytes;
        cost->new_bytes += is_at_hand ? 0 : bytes;
        use->is_stashed |= cost->commits && !is_at_hand;
    }
    return depth + 1;
}

static void consider(rematerializer *self, const tg_node *node, tg_value value) {
    const tg_target *target = self->compiler->target;
    double bytes = tg_stored_bytes(self->compiler, value);
    int32_t needed_at = self->uses[value].needed_at;
    estimate cost = {bytes, needed_at, .work = {.bytes = bytes}};
    if (!add_work(self, node, &cost) || trace(self, node, MOST_DEPTH, &cost) > MOST_DEPTH) return;
    double seconds = tg_cost_vertex_seconds(target, &cost.work) / target->lane_count;
    double copying = tg_cost_vertex_seconds(target, &(tg_work){.bytes = 2 * bytes}) / target->lane_count;
    if (2 * cost.new_bytes >= bytes ||
        seconds > fmin(MOST_COPIES * copying, self->spare_seconds[node->stage]))
        return;
    self->spare_seconds[node->stage] -= seconds;
    self->excess_bytes[node->stage] -= bytes - cost.new_bytes;
    self->uses[value].depth = trace(self, node, MOST_DEPTH, &(estimate){bytes, needed_at, .commits = true});
}

/* The earliest values come first, since they wait longest. */
static void choose(rematerializer *self) {
    for (int32_t n = 0; n < self->graph->nodes.count; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        for (int i = 0; node->phase == TG_PHASE_FORWARD && i < node->output_count; i++)
            if (self->uses[node->outputs[i]].is_stashed && self->excess_bytes[node->stage] > 0)
                consider(self, node, node->outputs[i]);
    }
}

static void note_needs(rematerializer *self, const tg_node *node, int32_t place, bool is_in_i) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        value_use *use = &self->uses[tg_graph_storage(self->graph, node->inputs[i])];
        use->needed_at = (int32_t)tg_min(use->needed_at, place);
        use->is_needed_in_i |= is_in_i;
    }
}

/* A pointwise result that is only summed is better fused with a value that is made again than with a product,
 * whose blocks may not be ones that can take the sum. */
static bool follows_producer(const rematerializer *self, const tg_node *node) {
    if (!node->op->is_pointwise || node->output_count != 1)
        return node->op->is_pointwise || node->op->sums_rows;
    const value_use *use = &self->uses[node->outputs[0]];
    return use->reads != 1 || use->sums != 1;
}

/* A node that may be fused needs its inputs before its producer runs, or they would part the two. */
static void note_readers(rematerializer *self) {
    const tg_graph *graph = self->graph;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (!is_backward(node)) continue;
        int32_t place = TG_NONE;
        for (int i = 0; follows_producer(self, node) && i < node->input_count; i++) {
            tg_value stored = tg_graph_storage(graph, node->inputs[i]);
            const tg_node *producer = tg_graph_info(graph, stored)->producer;
            if (producer && producer->phase == node->phase && producer->op->tile)
                place = (int32_t)tg_max(place, self->uses[stored].place);
        }
        if (place == TG_NONE) place = n;
        for (int i = 0; i < node->output_count; i++) self->uses[node->outputs[i]].place = place;
        note_needs(self, node, place, node->phase == TG_PHASE_INPUT_GRADIENT);
    }
}

/* A forward node that is repeated. */
typedef struct repeat {
    const tg_node *node;
    tg_phase phase;
    bool is_inlined;
    struct repeat *next;
} repeat;

static tg_status add_repeat(rematerializer *self, const tg_node *node, int32_t place, bool is_in_i,
                            bool is_inlined, repeat **before) {
    note_needs(self, node, place, is_in_i);
    repeat added = {node, is_in_i ? TG_PHASE_INPUT_GRADIENT : TG_PHASE_WEIGHT_GRADIENT, is_inlined,
                    before[place]};
    before[place] = tg_heap_copy(&self->compiler->heap, &added, sizeof added);
    return before[place] ? TG_OK : TG_NO_MEMORY;
}

/* The place at which I makes an input of a pointwise node again. Repeated there too, the node shares that
 * pass. */
static int32_t place_of_repeated_input(const rematerializer *self, const tg_node *node) {
    if (!node->op->is_pointwise) return INT32_MAX;
    const int64_t count = tg_shape_count(tg_graph_shape(self->graph, node->outputs[0]));
    int32_t place = TG_NONE;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        const value_use *use = &self->uses[tg_graph_storage(self->graph, node->inputs[i])];
        if (use->depth == 0 || tg_shape_count(tg_graph_shape(self->graph, node->inputs[i])) != count)
            continue;
        if (!use->is_needed_in_i) return INT32_MAX;
        place = (int32_t)tg_max(place, use->needed_at);
    }
    return place == TG_NONE ? INT32_MAX : place;
}

/* Lists before each node those that are repeated there, in their own order. */
static tg_status list_repeats(rematerializer *self, repeat **before) {
    for (int32_t n = self->graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = self->graph->nodes.items[n];
        int32_t place = INT32_MAX;
        bool is_in_i = false;
        for (int i = 0; i < node->output_count; i++) {
            const value_use *use = &self->uses[node->outputs[i]];
            if (use->depth > 0) place = (int32_t)tg_min(place, use->needed_at);
            is_in_i |= use->depth > 0 && use->is_needed_in_i;
            if (use->is_inlined)
                TG_TRY(add_repeat(self, node, use->inlined_at, use->is_inlined_in_i, true, before));
        }
        if (place == INT32_MAX) continue;
        const int32_t shared = place_of_repeated_input(self, node);
        TG_TRY(add_repeat(self, node, (int32_t)tg_min(place, shared), is_in_i || shared < INT32_MAX, false,
                          before));
    }
    return TG_OK;
}

/* A repeated node reads a copy of its own in place of an inlined one, which would otherwise be stored. */
static void read_copies(const rematerializer *self, tg_node *node, bool is_repeated) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        const value_use *use = &self->uses[tg_graph_storage(self->graph, node->inputs[i])];
        const bool is_inlined = use->is_inlined && !is_repeated;
        if (is_inlined || use->depth > 0)
            node->inputs[i] = tg_reshape(self->graph, is_inlined ? use->inlined_copy : use->copy,
                                         tg_graph_shape(self->graph, node->inputs[i]));
    }
}

typedef struct inserter {
    rematerializer *self;
    repeat **before; /* the next node's */
} inserter;

static void insert_repeats(tg_graph *graph, tg_node *node, void *context) {
    inserter *at = context;
    for (const repeat *each = *at->before++; each; each = each->next) {
        tg_node again = *each->node;
        graph->layer = again.layer;
        graph->origin = again.origin;
        graph->stage = again.stage;
        graph->phase = each->phase;
        graph->guard = TG_NO_VALUE;
        read_copies(at->self, &again, true);
        if (each->is_inlined) {
            at->self->uses[again.outputs[0]].inlined_copy = again.op->as_pointwise(graph, &again);
            continue;
        }
        tg_outputs outputs = tg_graph_add(graph, again.op, again.attributes, again.inputs, again.input_count);
        for (int i = 0; i < again.output_count; i++) at->self->uses[again.outputs[i]].copy = outputs.at[i];
    }
    if (is_backward(node)) read_copies(at->self, node, false);
    tg_graph_keep(graph, node);
}

tg_status tg_pass_rematerialize(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    tg_heap *heap = &compiler->heap;
    rematerializer self = {compiler, graph, TG_HEAP_NEW(heap, value_use, graph->values.count),
                           TG_HEAP_NEW(heap, double, compiler->out->stage_count),
                           TG_HEAP_NEW(heap, double, compiler->out->stage_count)};
    inserter at = {&self, TG_HEAP_NEW(heap, repeat *, graph->nodes.count)};
    if (!self.uses || !self.excess_bytes || !self.spare_seconds || !at.before) return TG_NO_MEMORY;
    for (tg_value v = 0; v < graph->values.count; v++)
        self.uses[v].needed_at = self.uses[v].changed_at = INT32_MAX;
    survey(&self);
    note_readers(&self);
    choose_inlined(&self);
    choose(&self);
    TG_TRY(list_repeats(&self, at.before));
    TG_TRY(tg_graph_rewrite(graph, insert_repeats, &at));
    return tg_graph_prune(graph);
}
