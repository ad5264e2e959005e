/* Lowering a Loop or a Scan; see control.h. */
#include <string.h>

#include "base/number.h"
#include "frontend/network/walk.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/concat.h"
#include "graph/ops/control.h"
#include "graph/ops/gather.h"
#include "graph/ops/logic.h"
#include "graph/ops/reshape.h"
#include "graph/ops/slice.h"
#include "graph/ops/transpose.h"

/* Of those that depend on data: how many are written out, or are kept for the backward pass. */
enum { MOST_OPEN_TRIPS = 1024 };
enum { VALUES_PER_VISIT = 1024 }; /* saving that many costs about as much as lowering a node */

/* What a Loop and a Scan have in common. */
typedef struct loop_form {
    tg_walked first, last;
    int32_t carried, sliced, scanned;
    int32_t first_carried; /* among the opening bracket's inputs and outputs */
    int32_t first_next;    /* among the closing bracket's inputs */
    tg_value limit;        /* of the trips: an int64 without axes, or TG_NO_VALUE */
    tg_value condition;    /* of the first trip, or TG_NO_VALUE if the loop has none */
} loop_form;

static bool is_scan(const loop_form *form) {
    return form->first->rules->bracket == TG_BRACKET_SCAN;
}

static bool is_known(const tg_graph *graph, tg_value x) {
    return tg_graph_info(graph, x)->role == TG_ROLE_CONSTANT;
}

/* INT64_MAX unless the limit is a constant. */
static int64_t most_trips(const tg_graph *graph, const loop_form *form) {
    return is_known(graph, form->limit) ? tg_load_integer(tg_graph_info(graph, form->limit)->data, TG_I64, 0)
                                        : INT64_MAX;
}

/* One of a Scan's lists, which has a number for each scan input or output. */
static int64_t setting(tg_walk *self, tg_walked scan, const char *name, int32_t index, int32_t count) {
    const tg_attribute *list = tg_node_attribute(scan, name);
    if (list && list->count != count)
        tg_graph_fail(self->graph, TG_INVALID, "'%s' has %d numbers, where it needs %d", name, list->count,
                      count);
    return list && list->count == count ? list->integers[index] : 0;
}

/* With its slices in the order of the trips. */
static tg_value scan_input(tg_walk *self, const loop_form *form, int32_t index, int *out_axis) {
    const tg_value whole = tg_walk_tensor(self, tg_walk_input(self, form->first, form->carried + index));
    *out_axis =
        tg_lower_axis(self->lowering, setting(self, form->first, "scan_input_axes", index, form->sliced),
                      tg_graph_shape(self->graph, whole)->rank);
    return setting(self, form->first, "scan_input_directions", index, form->sliced)
               ? tg_slice_axis(self->graph, whole, *out_axis, -1, INT64_MIN, -1)
               : whole;
}

typedef struct sequence {
    tg_value whole;
    int axis;
} sequence;

/* Gives the body its inputs, but for the state. */
static void begin_trip(tg_walk *self, const loop_form *form, const sequence *sequences, tg_value trip) {
    tg_graph *graph = self->graph;
    for (int32_t i = 0; sequences && i < form->sliced; i++)
        tg_walk_set(self, form->first, form->carried + i,
                    tg_walk_lowered(self, tg_gather(graph, sequences[i].whole, trip, sequences[i].axis)));
    if (is_scan(form)) return;
    tg_walk_set(self, form->first, TG_LOOP_TRIP_COUNT, tg_walk_lowered(self, trip));
    tg_walk_set(self, form->first, TG_LOOP_CONDITION,
                tg_walk_lowered(self, tg_graph_scalar(graph, TG_BOOL, 1)));
}

static tg_lowered trip_result(tg_walk *self, const loop_form *form, int32_t index) {
    return tg_walk_input(self, form->last, form->first_next + index);
}

static tg_value next_condition(tg_walk *self, const loop_form *form) {
    return form->condition == TG_NO_VALUE ? TG_NO_VALUE
                                          : tg_walk_condition(self, tg_walk_input(self, form->last, 0));
}

/* `rows` has one for each trip, with the elements of that trip's `part`. */
static void set_scan_output(tg_walk *self, const loop_form *form, int32_t index, tg_value rows,
                            tg_value part) {
    tg_graph *graph = self->graph;
    tg_shape shape = *tg_graph_shape(graph, part);
    if (shape.rank == TG_MAX_RANK)
        tg_graph_fail(graph, TG_UNSUPPORTED, "the limit is %d dimensions", TG_MAX_RANK);
    if (graph->status != TG_OK) return;
    for (int d = shape.rank++; d > 0; d--) shape.size[d] = shape.size[d - 1];
    shape.size[0] = tg_graph_shape(graph, rows)->size[0];
    if (setting(self, form->first, "scan_output_directions", index, form->scanned))
        rows = tg_slice_axis(graph, rows, 0, -1, INT64_MIN, -1);
    const int axis = tg_lower_axis(
        self->lowering, setting(self, form->first, "scan_output_axes", index, form->scanned), shape.rank);
    tg_walk_set(self, form->last, form->carried + index,
                tg_walk_lowered(self, tg_move_axis(graph, tg_reshape(graph, rows, &shape), 0, axis)));
}

/* Either may be TG_NO_VALUE, which holds. */
static tg_value both(tg_graph *graph, tg_value a, tg_value b) {
    if (a == TG_NO_VALUE || tg_is_known_to_be(graph, a, true))
        return b == TG_NO_VALUE ? tg_graph_scalar(graph, TG_BOOL, 1) : b;
    return b == TG_NO_VALUE ? a : tg_and(graph, a, b);
}

static tg_value makes_trip(tg_graph *graph, const loop_form *form, tg_value condition, tg_value trip) {
    return both(graph, condition,
                form->limit == TG_NO_VALUE ? TG_NO_VALUE : tg_less(graph, trip, form->limit));
}

static bool always_holds(const tg_graph *graph, tg_value condition) {
    return condition == TG_NO_VALUE || tg_is_known_to_be(graph, condition, true);
}

static tg_trips trips_of(tg_walk *self, const loop_form *form, bool is_counted) {
    const int64_t most = most_trips(self->graph, form);
    if (is_counted || most <= MOST_OPEN_TRIPS) return (tg_trips){most, most, false};
    const tg_attribute *kept = tg_node_attribute(form->first, TG_KEPT_TRIPS);
    return (tg_trips){1, kept ? tg_max(kept->integer, 1) : MOST_OPEN_TRIPS, true};
}

/* A failure says why the trips cannot share their nodes. */
static tg_status lower_once(tg_walk *self, const loop_form *form, const sequence *sequences) {
    tg_graph *graph = self->graph;
    tg_value *state =
        tg_lower_allocate(self->lowering, 2 * (int64_t)form->carried + form->scanned + 1, sizeof *state);
    if (!state) return graph->status;
    tg_value *results = state + form->carried;
    for (int32_t i = 0; i < form->carried; i++)
        state[i] = tg_walk_tensor(self, tg_walk_input(self, form->first, form->first_carried + i));
    tg_loop loop =
        tg_loop_open(graph, makes_trip(graph, form, form->condition, tg_graph_scalar(graph, TG_I64, 0)));
    const int32_t first_node = graph->nodes.count;
    for (int32_t i = 0; i < form->carried; i++) {
        state[i] = tg_loop_carry(graph, &loop, state[i], tg_graph_shape(graph, state[i]));
        tg_walk_set(self, form->first, form->first_carried + i, tg_walk_lowered(self, state[i]));
    }
    begin_trip(self, form, sequences, loop.trip);
    TG_TRY(tg_walk_range(self, form->first + 1, form->last));
    const tg_value condition = next_condition(self, form);
    bool is_pattern =
        tg_graph_info(graph, condition)->is_pattern || tg_graph_info(graph, loop.running)->is_pattern;
    for (int32_t i = 0; i < form->carried + form->scanned; i++) {
        const tg_value_info *next =
            tg_graph_info(graph, results[i] = tg_walk_tensor(self, trip_result(self, form, i)));
        const tg_value_info *before = i < form->carried ? tg_graph_info(graph, state[i]) : next;
        is_pattern |= next->is_pattern || before->is_pattern;
        if (next->type != before->type || !tg_shape_equal(&next->shape, &before->shape))
            tg_graph_fail(graph, TG_UNSUPPORTED, "a trip changes the shape or type of the state");
    }
    TG_TRY(graph->status);
    if (is_pattern || !tg_can_be_loop_body(graph, first_node))
        return tg_fail(TG_UNSUPPORTED, "its body has an effect, or lies in a custom backward pass");
    const bool has_no_end = always_holds(graph, form->condition) && always_holds(graph, condition);
    const bool is_counted = has_no_end && is_known(graph, form->limit);
    if (has_no_end && form->limit == TG_NO_VALUE) return tg_fail(TG_UNSUPPORTED, "it never ends");
    if (form->scanned && !is_counted) return tg_fail(TG_UNSUPPORTED, "its scan outputs have no fixed length");
    const tg_value next_trip = tg_add(graph, loop.trip, tg_graph_scalar(graph, TG_I64, 1));
    tg_loop_close(graph, &loop, makes_trip(graph, form, condition, next_trip),
                  trips_of(self, form, is_counted));
    for (int32_t i = 0; i < form->carried; i++) state[i] = tg_loop_result(graph, state[i], results[i]);
    tg_value *stacks = tg_lower_allocate(self->lowering, form->scanned + 1, sizeof *stacks);
    for (int32_t i = 0; stacks && i < form->scanned; i++)
        stacks[i] = tg_loop_stack(graph, &loop, results[form->carried + i], loop.trip);
    for (int32_t i = 0; i < form->carried; i++)
        tg_walk_set(self, form->last, i, tg_walk_lowered(self, state[i]));
    for (int32_t i = 0; stacks && i < form->scanned; i++)
        set_scan_output(self, form, i, stacks[i], results[form->carried + i]);
    return graph->status;
}

typedef TG_LIST(tg_value) value_list;

/* `parts` has each trip's, one trip after another. */
static void join_parts(tg_walk *self, const loop_form *form, int32_t index, const value_list *parts) {
    tg_graph *graph = self->graph;
    const int32_t trips = parts->count / form->scanned;
    if (trips == 0)
        tg_graph_fail(graph, TG_UNSUPPORTED, "it makes no trip, so its scan outputs have no shape");
    tg_value *rows = tg_lower_allocate(self->lowering, trips, sizeof *rows);
    if (!rows || trips == 0) return;
    const tg_value first = parts->items[index];
    for (int32_t trip = 0; trip < trips; trip++) {
        const tg_value part = parts->items[trip * form->scanned + index];
        if (!tg_shape_equal(tg_graph_shape(graph, part), tg_graph_shape(graph, first)))
            tg_graph_fail(graph, TG_INVALID, "the trips' scan outputs differ in shape");
        rows[trip] = tg_flatten(graph, part, 0);
    }
    set_scan_output(self, form, index, tg_concat(graph, rows, trips, 0), first);
}

/* Trips that may not be made go on from each other's results, so that a counter stays a constant. */
static tg_status write_out(tg_walk *self, const loop_form *form, const sequence *sequences,
                           const char *cause) {
    tg_graph *graph = self->graph;
    tg_lowered *state = tg_lower_allocate(self->lowering, 2 * (int64_t)form->carried + 1, sizeof *state);
    if (!state) return graph->status;
    tg_lowered *results = state + form->carried;
    for (int32_t i = 0; i < form->carried; i++)
        results[i] = state[i] = tg_walk_input(self, form->first, form->first_carried + i);
    TG_TEMPORARY value_list parts = {0};
    tg_value is_running = TG_NO_VALUE, condition = form->condition;
    for (int64_t trip = 0, open_trips = 0; trip < most_trips(graph, form) && graph->status == TG_OK; trip++) {
        const tg_value number = tg_graph_scalar(graph, TG_I64, (double)trip);
        if (condition != TG_NO_VALUE && tg_is_known_false(graph, condition)) break;
        if (!is_known(graph, form->limit)) condition = makes_trip(graph, form, condition, number);
        if (!always_holds(graph, condition)) is_running = both(graph, is_running, condition);
        if (is_running != TG_NO_VALUE && (form->scanned || ++open_trips > MOST_OPEN_TRIPS))
            return tg_fail(
                TG_UNSUPPORTED,
                "data decide when it ends, and %s; give it a trip count of at most %d, and no scan outputs",
                cause, MOST_OPEN_TRIPS);
        begin_trip(self, form, sequences, number);
        for (int32_t i = 0; i < form->carried; i++)
            tg_walk_set(self, form->first, form->first_carried + i, state[i]);
        TG_TRY(is_running == TG_NO_VALUE ? tg_walk_range(self, form->first + 1, form->last)
                                         : tg_walk_if(self, form->first + 1, form->last, is_running));
        condition = next_condition(self, form);
        for (int32_t i = 0; i < form->carried; i++) state[i] = trip_result(self, form, i);
        for (int32_t i = 0; i < form->carried; i++)
            results[i] =
                is_running == TG_NO_VALUE ? state[i] : tg_walk_either(self, is_running, state[i], results[i]);
        for (int32_t i = 0; i < form->scanned; i++)
            tg_graph_check(graph,
                           TG_PUSH(parts, tg_walk_tensor(self, trip_result(self, form, form->carried + i))));
    }
    for (int32_t i = 0; i < form->carried; i++) tg_walk_set(self, form->last, i, results[i]);
    for (int32_t i = 0; i < form->scanned && graph->status == TG_OK; i++) join_parts(self, form, i, &parts);
    return graph->status;
}

/* Whether it makes at most one trip, gives a shape or the like, or marks a loss. */
static bool needs_each_trip(const tg_walk *self, const loop_form *form) {
    bool needs = most_trips(self->graph, form) <= 1 ||
                 (form->condition != TG_NO_VALUE && tg_is_known_false(self->graph, form->condition));
    for (int32_t i = 0; i < form->last->output_count; i++)
        needs |= form->last->outputs[i] != TG_ABSENT &&
                 self->lowering->network->values.items[form->last->outputs[i]].is_static;
    for (tg_walked node = form->first; node < form->last; node++) needs |= node->rules->mark_loss != NULL;
    return needs;
}

/* The body is built once. If its trips turn out to differ, as when a shape depends on the trip, that is taken
 * back. */
static tg_status lower_trips(tg_walk *self, const loop_form *form, const sequence *sequences) {
    tg_lowering *lowering = self->lowering;
    tg_graph *graph = self->graph;
    TG_TRY(graph->status);
    if (needs_each_trip(self, form))
        return write_out(self, form, sequences, "its results are needed when compiling");
    TG_TEMPORARY tg_lowered *before = TG_NEW(tg_lowered, lowering->network->values.count);
    if (!before) return TG_NO_MEMORY;
    const size_t bytes = (size_t)lowering->network->values.count * sizeof *before;
    memcpy(before, lowering->values, bytes);
    const int32_t node_count = graph->nodes.count;
    const tg_value guard = graph->guard;
    self->visits += lowering->network->values.count / VALUES_PER_VISIT;
    const tg_status status = lower_once(self, form, sequences);
    graph->guard = guard;
    if (status == TG_OK || status == TG_NO_MEMORY) return status;
    char cause[512];
    snprintf(cause, sizeof cause, "%s", tg_last_error());
    memcpy(lowering->values, before, bytes);
    graph->nodes.count = node_count;
    graph->status = TG_OK;
    lowering->node = form->first;
    tg_graph_enter(graph, form->first->layer);
    return write_out(self, form, sequences, cause);
}

static bool has_inputs_from(tg_walked node, int32_t first) {
    while (first < node->input_count && node->inputs[first] != TG_ABSENT) first++;
    return first == node->input_count;
}

tg_status tg_walk_loop(tg_walk *self, tg_walked first, tg_walked last) {
    tg_graph *graph = self->graph;
    const int32_t carried = first->input_count - TG_LOOP_FIRST_CARRIED,
                  scanned = last->output_count - carried;
    if (carried < 0 || scanned < 0 || first->output_count != first->input_count ||
        last->input_count != 1 + last->output_count || !has_inputs_from(first, TG_LOOP_FIRST_CARRIED))
        return tg_fail(TG_INVALID, "its body's inputs and outputs do not match its own");
    loop_form form = {first, last, carried, 0, scanned, TG_LOOP_FIRST_CARRIED, 1, TG_NO_VALUE, TG_NO_VALUE};
    if (first->inputs[TG_LOOP_TRIP_COUNT] != TG_ABSENT) {
        const tg_value limit = tg_walk_tensor(self, tg_walk_input(self, first, TG_LOOP_TRIP_COUNT));
        if (tg_shape_count(tg_graph_shape(graph, limit)) != 1)
            tg_graph_fail(graph, TG_INVALID, "its trip count must be one number");
        form.limit = tg_reshape(graph, tg_cast(graph, limit, TG_I64), &(tg_shape){0});
    }
    if (first->inputs[TG_LOOP_CONDITION] != TG_ABSENT)
        form.condition = tg_walk_condition(self, tg_walk_input(self, first, TG_LOOP_CONDITION));
    return lower_trips(self, &form, NULL);
}

tg_status tg_walk_scan(tg_walk *self, tg_walked first, tg_walked last) {
    tg_graph *graph = self->graph;
    const int64_t sliced = tg_lower_integer(self->lowering, "num_scan_inputs", 0);
    if (sliced < 1 || sliced > first->input_count || first->output_count != first->input_count ||
        last->input_count != last->output_count || last->output_count < first->input_count - sliced)
        return tg_fail(TG_INVALID, "its body's inputs and outputs do not match its own and num_scan_inputs");
    const int32_t carried = first->input_count - (int32_t)sliced;
    loop_form form = {first, last, carried,     (int32_t)sliced, last->output_count - carried,
                      0,     0,    TG_NO_VALUE, TG_NO_VALUE};
    sequence *sequences = tg_lower_allocate(self->lowering, sliced, sizeof *sequences);
    int64_t length = 0;
    for (int32_t i = 0; sequences && i < sliced; i++) {
        sequences[i].whole = scan_input(self, &form, i, &sequences[i].axis);
        const int64_t own = tg_graph_shape(graph, sequences[i].whole)->size[sequences[i].axis];
        if (i > 0 && own != length) tg_graph_fail(graph, TG_INVALID, "its scan inputs differ in length");
        length = own;
    }
    form.limit = tg_graph_constant(graph, TG_I64, &(tg_shape){0}, &length);
    return lower_trips(self, &form, sequences);
}
