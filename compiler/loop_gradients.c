/* The gradient of a loop is a loop through its trips from the last. The forward loop keeps only its state in
 * each trip. A backward trip runs a copy of the body on that state, and then the copy's gradient. It carries
 * the state's gradient, and a sum for each value that the body reads from outside. */
#include <string.h>

#include "compiler/differentiator.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/control.h"
#include "graph/ops/gather.h"
#include "graph/ops/logic.h"
#include "graph/ops/movement.h"
#include "graph/ops/reshape.h"
#include "graph/ops/transpose.h"

bool tg_want_carried(const tg_graph *graph, bool *wanted) {
    bool has_grown = false;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (node->op != &tg_op_loop_result || !wanted[node->inputs[TG_LEAVING_NEXT]]) continue;
        has_grown |= !wanted[node->inputs[TG_LEAVING_STATE]];
        wanted[node->inputs[TG_LEAVING_STATE]] = true;
    }
    return has_grown;
}

/* A gradient of zero for a state that only steers the loop, such as a residual's norm, could become NaN. */
tg_status tg_drop_unreached_state(tg_compiler *compiler, bool *wanted) {
    const tg_graph *graph = compiler->graph;
    TG_TEMPORARY bool *is_reached = TG_NEW(bool, graph->values.count);
    if (!is_reached) return TG_NO_MEMORY;
    for (const tg_term *term = compiler->out->terms.items; term != TG_END(compiler->out->terms); term++)
        is_reached[graph->results.items[term->result].value] = true;
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
            const tg_node *node = graph->nodes.items[n];
            bool flows = node->op == &tg_op_loop_result && is_reached[node->inputs[TG_LEAVING_STATE]];
            for (int i = 0; i < node->output_count; i++) flows |= is_reached[node->outputs[i]];
            for (int i = 0; flows && i < node->input_count; i++) {
                const tg_value input = node->inputs[i];
                if (input == TG_NO_VALUE || !wanted[input] || is_reached[input]) continue;
                is_reached[input] = true;
                has_grown |= tg_graph_made_by(graph, input, &tg_op_carry) != NULL;
            }
        }
    }
    for (tg_value v = 0; v < graph->values.count; v++)
        if (!is_reached[v] && tg_graph_made_by(graph, v, &tg_op_carry)) wanted[v] = false;
    return TG_OK;
}

/* What the backward loop gives a gradient. */
typedef struct target {
    enum { STATE, OUTER, SEQUENCE } kind;
    tg_value value;   /* a state's first value, an outer value, or one of which each trip reads a slice */
    tg_value copy;    /* what stands for it in a trip */
    tg_value carried; /* its gradient so far */
    tg_value next;    /* that after the trip, or the slice's; TG_NO_VALUE if the trip gives none */
    int32_t axis;     /* of a sequence */
} target;

typedef struct reverser {
    tg_differentiator *outer;
    tg_graph *graph;
    const tg_node *closing;
    tg_loop forward, backward;
    tg_trips trips;
    tg_value trip; /* of the forward loop, that a backward trip undoes */
    tg_node_list leaving;
    TG_LIST(target) targets;
    /* By value, of those that there were. */
    tg_value *copy_of;
    bool *is_in_body;
} reverser;

static void release(reverser *self) {
    tg_free(self->leaving.items);
    tg_free(self->targets.items);
    tg_free(self->copy_of);
    tg_free(self->is_in_body);
}

static void *regrown(tg_heap *heap, const void *table, size_t old_bytes, size_t bytes, int fill) {
    char *grown = tg_heap_alloc(heap, bytes, 1);
    if (!grown) return NULL;
    memcpy(grown, table, old_bytes);
    memset(grown + old_bytes, fill, bytes - old_bytes);
    return grown;
}

/* Makes the tables hold all the values that there now are. */
static bool grow(tg_differentiator *self) {
    if (self->graph->status != TG_OK || self->capacity >= self->graph->values.count)
        return self->graph->status == TG_OK;
    tg_compiler *compiler = self->compiler;
    const size_t old = (size_t)self->capacity, count = 2 * (size_t)self->graph->values.count;
    const size_t size = sizeof(tg_value);
    self->capacity = (int32_t)count;
    self->wanted = regrown(&compiler->heap, self->wanted, old, count, 0);
    self->weight_only = regrown(&compiler->heap, self->weight_only, old, count, 0);
    self->copies = regrown(&compiler->heap, self->copies, old * size, count * size, -1);
    compiler->gradient_of = regrown(&compiler->heap, compiler->gradient_of, old * size, count * size, -1);
    const bool has_room = self->wanted && self->weight_only && self->copies && compiler->gradient_of;
    return tg_graph_check(self->graph, has_room ? TG_OK : TG_NO_MEMORY) && has_room;
}

static tg_value gradient_of(const reverser *self, tg_value value) {
    return self->graph->status == TG_OK && self->outer->wanted[value]
               ? self->outer->compiler->gradient_of[value]
               : TG_NO_VALUE;
}

static void note_copy(reverser *self, tg_value value, tg_value copy) {
    self->copy_of[value] = copy;
    if (grow(self->outer)) self->outer->wanted[copy] = self->outer->wanted[value];
}

static void add_target(reverser *self, target added) {
    tg_graph_check(self->graph, TG_PUSH(self->targets, added));
}

/* An outer value is read through a new name, at which its gradient in one trip gathers. */
static tg_value copy_of(reverser *self, tg_value value) {
    if (value == TG_NO_VALUE || self->graph->status != TG_OK) return TG_NO_VALUE;
    if (self->copy_of[value] != TG_NO_VALUE) return self->copy_of[value];
    if (!self->outer->wanted[value]) return value;
    note_copy(self, value, tg_detach(self->graph, value));
    add_target(self, (target){OUTER, value, self->copy_of[value], TG_NO_VALUE, TG_NO_VALUE, 0});
    return self->copy_of[value];
}

static tg_value row_of(const reverser *self, tg_value stack, tg_value like) {
    tg_graph *graph = self->graph;
    return tg_reshape(graph, tg_gather(graph, stack, self->trip, 0), tg_graph_shape(graph, like));
}

static void restore_state(reverser *self, tg_value carried) {
    tg_graph *graph = self->graph;
    if (carried == self->forward.trip) {
        self->copy_of[carried] = self->trip;
        return;
    }
    graph->guard = self->closing->guard;
    graph->phase = self->closing->phase;
    const tg_value history = tg_loop_stack(graph, &self->forward, carried, self->forward.trip);
    graph->guard = self->backward.running;
    graph->phase = TG_PHASE_INPUT_GRADIENT;
    note_copy(self, carried, row_of(self, history, carried));
}

/* Whether trip i reads just slice i of an outer value. Its gradient is then a stack, and not a sum. */
static bool reads_sequence(const reverser *self, const tg_node *node) {
    if (node->op != &tg_op_gather || node->guard != self->forward.running) return false;
    const tg_gather_attributes *attributes = node->attributes;
    const tg_value table = node->inputs[0];
    return !self->is_in_body[table] && self->outer->wanted[table] && attributes->padding_index < 0 &&
           tg_graph_storage(self->graph, node->inputs[1]) == self->forward.trip &&
           tg_graph_shape(self->graph, table)->size[attributes->axis] == self->trips.kept;
}

static void copy_node(reverser *self, const tg_node *node) {
    tg_graph *graph = self->graph;
    const bool is_slice = reads_sequence(self, node);
    tg_value inputs[TG_MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = is_slice && i == 0 ? node->inputs[i] : copy_of(self, node->inputs[i]);
    graph->layer = node->layer;
    graph->origin = node->origin;
    graph->guard = node->guard == TG_NO_VALUE ? self->backward.running : self->copy_of[node->guard];
    tg_outputs copies = tg_graph_add(graph, node->op, node->attributes, inputs, node->input_count);
    graph->origin = NULL;
    if (!grow(self->outer)) return;
    for (int i = 0; i < node->output_count; i++)
        graph->values.items[copies.at[i]]->full_precision =
            tg_graph_info(graph, node->outputs[i])->full_precision;
    if (is_slice) {
        copies.at[0] = tg_detach(graph, copies.at[0]);
        add_target(self, (target){SEQUENCE, node->inputs[0], copies.at[0], TG_NO_VALUE, TG_NO_VALUE,
                                  ((const tg_gather_attributes *)node->attributes)->axis});
    }
    for (int i = 0; i < node->output_count; i++) note_copy(self, node->outputs[i], copies.at[i]);
}

/* Reshapes have no guard, so they are known by what they read. */
static bool lies_in_body(const reverser *self, const tg_node *node) {
    bool is_in_body = tg_graph_is_within(self->graph, node->guard, self->forward.running);
    for (int i = 0; i < node->input_count; i++)
        is_in_body |= node->inputs[i] != TG_NO_VALUE && self->is_in_body[node->inputs[i]];
    return is_in_body;
}

static void copy_body(reverser *self, int32_t closing) {
    tg_graph *graph = self->graph;
    int32_t first = closing;
    while (graph->nodes.items[first - 1] != tg_graph_info(graph, self->forward.running)->producer) first--;
    self->copy_of[self->forward.running] = self->backward.running;
    for (int32_t n = first; n < closing && graph->status == TG_OK; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (!lies_in_body(self, node)) continue;
        if (node->op == &tg_op_carry && node->guard == self->forward.running)
            restore_state(self, node->outputs[0]);
        else
            copy_node(self, node);
        for (int i = 0; i < node->output_count; i++) self->is_in_body[node->outputs[i]] = true;
    }
}

static tg_value zero_like(tg_graph *graph, tg_value x) {
    return tg_graph_scalar(graph, tg_graph_type(graph, x), 0);
}

/* Gives what a trip leaves its gradient. */
static void seed_trip(reverser *self, const tg_node *leaving) {
    tg_graph *graph = self->graph;
    const tg_value state = leaving->inputs[TG_LEAVING_STATE], next = leaving->inputs[TG_LEAVING_NEXT];
    tg_value gradient = gradient_of(self, leaving->outputs[0]);
    graph->guard = self->backward.running;
    if (leaving->op == &tg_op_loop_stack) {
        if (gradient != TG_NO_VALUE) gradient = row_of(self, gradient, next);
    } else if (self->outer->wanted[state]) {
        gradient = tg_loop_carry(graph, &self->backward,
                                 gradient == TG_NO_VALUE ? zero_like(graph, state) : gradient,
                                 tg_graph_shape(graph, state));
        add_target(self, (target){STATE, tg_graph_info(graph, state)->producer->inputs[0],
                                  self->copy_of[state], gradient, TG_NO_VALUE, 0});
    } else {
        return;
    }
    const tg_value copy = copy_of(self, next);
    if (graph->status == TG_OK && self->outer->wanted[next]) tg_contribute(self->outer, copy, gradient);
}

static void end_trip(reverser *self, target *each) {
    tg_graph *graph = self->graph;
    each->next = gradient_of(self, each->copy);
    if (each->kind == STATE && each->next == TG_NO_VALUE) each->next = zero_like(graph, each->copy);
    if (each->kind != OUTER || each->next == TG_NO_VALUE) return;
    each->carried = tg_loop_carry(graph, &self->backward, tg_graph_scalar(graph, TG_F32, 0),
                                  tg_graph_shape(graph, each->value));
    each->next = tg_add(graph, each->carried, tg_cast(graph, each->next, TG_F32));
}

static tg_value sequence_gradient(const reverser *self, const target *each) {
    tg_graph *graph = self->graph;
    const tg_shape *whole = tg_graph_shape(graph, each->value);
    const tg_shape around = tg_shape_around(whole, each->axis, each->axis + 1);
    const tg_value stack = tg_loop_stack(graph, &self->backward, each->next, self->trip);
    const tg_value slices =
        tg_reshape(graph, stack, &TG_SHAPE(around.size[1], around.size[0], around.size[2]));
    return tg_reshape(graph, tg_move_axis(graph, slices, 0, 1), whole);
}

static bool is_stacked(const tg_graph *graph, tg_value trip, int32_t first) {
    for (int32_t n = first; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (node->op == &tg_op_loop_stack && node->inputs[TG_LEAVING_STATE] == trip) return true;
    }
    return false;
}

/* Only an inner loop's copy keeps its state, by nodes from `first` on. If that had too little room, it would
 * fail after some weights were updated. So the loop itself keeps its trips' numbers, and fails in time. */
static void check_inner_trips(const reverser *self, int32_t closing, int32_t first) {
    tg_graph *graph = self->graph;
    const tg_node *opening = tg_graph_info(graph, self->forward.running)->producer;
    graph->guard = self->closing->guard;
    graph->phase = self->closing->phase;
    for (int32_t n = closing - 1; graph->status == TG_OK && graph->nodes.items[n] != opening; n--) {
        const tg_node *node = graph->nodes.items[n];
        if (node->op->in_loop != TG_CLOSES_LOOP) continue;
        const tg_loop inner = {node->inputs[TG_CLOSE_RUNNING], node->inputs[TG_CLOSE_TRIP], TG_NO_VALUE};
        if (!tg_loop_trips(graph, inner.running)->may_be_endless ||
            !is_stacked(graph, self->copy_of[inner.trip], first))
            continue;
        const tg_value numbers = tg_loop_stack(graph, &inner, inner.trip, inner.trip);
        if (graph->status == TG_OK) tg_graph_info(graph, numbers)->producer->is_kept = true;
    }
    graph->phase = TG_PHASE_INPUT_GRADIENT;
}

static void reverse(reverser *self, int32_t closing) {
    tg_graph *graph = self->graph;
    tg_differentiator *outer = self->outer;
    const tg_value zero = tg_graph_scalar(graph, TG_I64, 0), around = outer->running;
    const tg_value last = tg_subtract(graph, self->forward.count, tg_graph_scalar(graph, TG_I64, 1));
    self->backward = tg_loop_open(graph, tg_greater(graph, self->forward.count, zero));
    self->trip = tg_subtract(graph, last, self->backward.trip);
    outer->running = self->backward.running;
    const int32_t begin = graph->nodes.count;
    copy_body(self, closing);
    const int32_t end = graph->nodes.count;
    for (int32_t n = 0; n < self->leaving.count && graph->status == TG_OK; n++)
        seed_trip(self, self->leaving.items[n]);
    tg_differentiate(outer, begin, end);
    graph->layer = self->closing->layer;
    check_inner_trips(self, closing, end);
    graph->guard = self->backward.running;
    for (target *each = self->targets.items; each != TG_END(self->targets); each++) end_trip(self, each);
    tg_loop_close(graph, &self->backward, tg_greater(graph, self->trip, zero),
                  (tg_trips){self->trips.expected, self->trips.kept, false});
    outer->running = around;
    for (target *each = self->targets.items; each != TG_END(self->targets); each++)
        if (each->next != TG_NO_VALUE)
            each->next = each->kind == SEQUENCE ? sequence_gradient(self, each)
                                                : tg_loop_result(graph, each->carried, each->next);
    /* A weight's other terms are W's, which I cannot read. */
    for (int of_weights = 0; of_weights < 2; of_weights++) {
        graph->phase =
            of_weights && around == TG_NO_VALUE ? TG_PHASE_WEIGHT_GRADIENT : TG_PHASE_INPUT_GRADIENT;
        for (const target *each = self->targets.items; each != TG_END(self->targets); each++)
            if (graph->status == TG_OK && outer->wanted[each->value] &&
                outer->weight_only[each->value] == of_weights)
                tg_contribute(outer, each->value, each->next);
    }
}

void tg_differentiate_loop(tg_differentiator *outer, int32_t closing, int32_t end) {
    tg_graph *graph = outer->graph;
    const tg_node *node = graph->nodes.items[closing];
    TG_SCOPED(release)
    reverser self = {outer,
                     graph,
                     node,
                     {node->inputs[TG_CLOSE_RUNNING], node->inputs[TG_CLOSE_TRIP], TG_NO_VALUE},
                     .trips = *tg_loop_trips(graph, node->inputs[TG_CLOSE_RUNNING])};
    bool has_gradient = false;
    for (int32_t n = closing + 1; n < end; n++) {
        tg_node *leaving = graph->nodes.items[n];
        if (leaving->op->in_loop != TG_LEAVES_LOOP ||
            tg_graph_guard_of(graph, leaving->inputs[TG_LEAVING_STATE]) != self.forward.running)
            continue;
        tg_graph_check(graph, TG_PUSH(self.leaving, leaving));
        has_gradient |= gradient_of(&self, leaving->outputs[0]) != TG_NO_VALUE;
        if (leaving->op == &tg_op_loop_result && leaving->inputs[TG_LEAVING_STATE] == self.forward.trip)
            self.forward.count = leaving->outputs[0];
    }
    if (!has_gradient) return;
    self.copy_of = TG_NEW(tg_value, graph->values.count);
    self.is_in_body = TG_NEW(bool, graph->values.count);
    if (!self.copy_of || !self.is_in_body) {
        tg_graph_check(graph, TG_NO_MEMORY);
        return;
    }
    memset(self.copy_of, -1, (size_t)graph->values.count * sizeof *self.copy_of);
    graph->layer = node->layer;
    graph->stage = node->stage;
    graph->phase = TG_PHASE_INPUT_GRADIENT;
    graph->guard = node->guard;
    reverse(&self, closing);
}
