#include "frontend/network/control.h"

#include "base/number.h"
#include "graph/ops/concat.h"
#include "graph/ops/control.h"
#include "graph/ops/gather.h"
#include "graph/ops/logic.h"
#include "graph/ops/reshape.h"

enum { TRIP_COUNT, CONDITION, FIRST_CARRIED }; /* a Loop's inputs, and its body's */
enum { MOST_OPEN_TRIPS = 1024 };               /* that depend on data */

typedef const tg_network_node *place;

typedef struct walk {
    tg_lowering *lowering;
    tg_graph *graph;
    int32_t depth;
    int64_t visits;
} walk;

static tg_status lower_range(walk *self, place begin, place end);

static tg_bracket bracket_of(place node) {
    return node->rules->bracket;
}

/* The next bracket at the depth of the nodes after this one, or NULL unless it is of that kind. */
static place next_bracket(place node, place end, tg_bracket kind) {
    for (int depth = 0; ++node < end;) {
        const tg_bracket met = bracket_of(node);
        if (depth == 0 && met >= TG_BRACKET_ELSE) return met == kind ? node : NULL;
        depth += met > TG_BRACKET_ELSE ? -1 : met != TG_BRACKET_NONE && met != TG_BRACKET_ELSE;
    }
    return NULL;
}

static tg_lowered lowered_of(walk *self, tg_value x) {
    const tg_permuted tensor = tg_permuted_unwrap(self->graph, tg_permuted_plain(x));
    return (tg_lowered){.is_set = true, .tensor = tensor, .copy = tg_permuted_plain(x)};
}

static tg_lowered input_of(walk *self, place node, int32_t input) {
    return *tg_lower_value(self->lowering, node->inputs[input]);
}

static void set_output(walk *self, place node, int32_t output, tg_lowered x) {
    if (node->outputs[output] != TG_ABSENT) self->lowering->values[node->outputs[output]] = x;
}

static tg_value tensor_of(walk *self, tg_lowered x) {
    if (x.pieces)
        tg_graph_fail(self->graph, TG_UNSUPPORTED, "it is given a sequence; pass tensors one by one");
    return tg_permuted_settle(self->graph, x.tensor);
}

static tg_value condition_of(walk *self, tg_lowered x) {
    const tg_value condition = tensor_of(self, x);
    if (tg_graph_type(self->graph, condition) != TG_BOOL ||
        tg_shape_count(tg_graph_shape(self->graph, condition)) != 1)
        return tg_graph_fail(self->graph, TG_INVALID, "its condition must be one bool");
    return tg_reshape(self->graph, condition, &(tg_shape){0});
}

static bool is_known_to_be(const tg_graph *graph, tg_value condition, bool truth) {
    const tg_value_info *info = tg_graph_info(graph, tg_graph_storage(graph, condition));
    return info->role == TG_ROLE_CONSTANT && (tg_load_integer(info->data, info->type, 0) != 0) == truth;
}

/* A constant may bound a loop that data can end sooner. */
static bool is_false(const tg_graph *graph, tg_value condition) {
    const tg_node *both = tg_graph_made_by(graph, tg_graph_storage(graph, condition), &tg_op_and);
    return is_known_to_be(graph, condition, false) ||
           (both &&
            (is_known_to_be(graph, both->inputs[0], false) || is_known_to_be(graph, both->inputs[1], false)));
}

static tg_lowered either(walk *self, tg_value condition, tg_lowered first, tg_lowered second) {
    tg_graph *graph = self->graph;
    const tg_value a = tensor_of(self, first), b = tensor_of(self, second);
    if (!tg_shape_equal(tg_graph_shape(graph, a), tg_graph_shape(graph, b)))
        tg_graph_fail(graph, TG_UNSUPPORTED, "a result is %s or %s, as the data decide; give both one shape",
                      tg_shape_text(tg_graph_shape(graph, a)).text,
                      tg_shape_text(tg_graph_shape(graph, b)).text);
    return lowered_of(self, tg_where(graph, condition, a, b));
}

/* The nodes run only where the condition holds. */
static tg_status lower_if(walk *self, place begin, place end, tg_value condition) {
    const tg_value outer = self->graph->guard;
    self->graph->guard = tg_guard(self->graph, condition);
    const tg_status status = lower_range(self, begin, end);
    self->graph->guard = outer;
    return status;
}

/* Branches and loops */

static tg_status lower_branches(walk *self, place first, place second, place last) {
    tg_graph *graph = self->graph;
    const int32_t count = last->output_count;
    if (last->input_count != 2 * count)
        return tg_fail(TG_INVALID, "each branch must give its %d outputs", count);
    const tg_value condition = condition_of(self, input_of(self, first, 0));
    TG_TRY(graph->status);
    if (is_known_to_be(graph, condition, true) || is_false(graph, condition)) {
        const bool is_second = is_false(graph, condition);
        TG_TRY(lower_range(self, (is_second ? second : first) + 1, is_second ? last : second));
        for (int32_t i = 0; i < count; i++)
            set_output(self, last, i, input_of(self, last, is_second * count + i));
        return graph->status;
    }
    TG_TRY(lower_if(self, first + 1, second, condition));
    TG_TRY(lower_if(self, second + 1, last, tg_not(graph, condition)));
    for (int32_t i = 0; i < count; i++)
        set_output(self, last, i,
                   either(self, condition, input_of(self, last, i), input_of(self, last, count + i)));
    return graph->status;
}

typedef TG_LIST(tg_value) value_list;

/* Adds a trip's parts of the scan outputs, which are the closing bracket's inputs from `first` on. */
static void collect(walk *self, place last, int32_t first, value_list *parts) {
    for (int32_t i = first; i < last->input_count; i++)
        tg_graph_check(self->graph, TG_PUSH(*parts, tensor_of(self, input_of(self, last, i))));
}

static tg_value stacked(walk *self, const value_list *parts, int32_t which, int32_t count, int64_t given_axis,
                        bool reverses) {
    tg_graph *graph = self->graph;
    const int32_t trips = parts->count / count;
    if (trips == 0)
        tg_graph_fail(graph, TG_UNSUPPORTED, "it makes no trip, so its scan outputs have no shape");
    tg_value *pieces = tg_lower_allocate(self->lowering, trips, sizeof *pieces);
    int axis = 0;
    for (int32_t trip = 0; pieces && trip < trips; trip++) {
        const tg_value part = parts->items[trip * count + which];
        tg_shape shape = *tg_graph_shape(graph, part);
        if (shape.rank == TG_MAX_RANK)
            return tg_graph_fail(graph, TG_UNSUPPORTED, "the limit is %d dimensions", TG_MAX_RANK);
        axis = tg_lower_axis(self->lowering, given_axis, ++shape.rank);
        for (int d = shape.rank - 1; d >= axis; d--) shape.size[d] = d > axis ? shape.size[d - 1] : 1;
        pieces[reverses ? trips - 1 - trip : trip] = tg_reshape(graph, part, &shape);
    }
    return pieces ? tg_concat(graph, pieces, trips, axis) : TG_NO_VALUE;
}

static bool has_inputs_from(place node, int32_t first) {
    while (first < node->input_count && node->inputs[first] != TG_ABSENT) first++;
    return first == node->input_count;
}

/* Trips that may not be made go on from each other's results, so that a counter stays a constant. */
static tg_status lower_loop(walk *self, place first, place last) {
    tg_graph *graph = self->graph;
    const int32_t carried = first->input_count - FIRST_CARRIED, scanned = last->output_count - carried;
    if (carried < 0 || scanned < 0 || first->output_count != first->input_count ||
        last->input_count != 1 + last->output_count || !has_inputs_from(first, FIRST_CARRIED))
        return tg_fail(TG_INVALID, "its body's inputs and outputs do not match its own");
    const tg_numbers given = tg_lower_numbers(self->lowering, TRIP_COUNT, NULL);
    tg_lowered *state = tg_lower_allocate(self->lowering, 2 * (int64_t)carried + 1, sizeof *state);
    if (!tg_lower_expect(self->lowering, &given, "M", 1) || !state) return graph->status;
    tg_lowered *results = state + carried + 1; /* the state has the condition first */
    const bool has_condition = first->inputs[CONDITION] != TG_ABSENT;
    state[0] = has_condition ? input_of(self, first, CONDITION)
                             : lowered_of(self, tg_graph_scalar(graph, TG_BOOL, 1));
    for (int32_t i = 0; i < carried; i++)
        results[i] = state[1 + i] = input_of(self, first, FIRST_CARRIED + i);
    TG_TEMPORARY value_list parts = {0};
    tg_value is_running = TG_NO_VALUE;
    for (int64_t trip = 0, open_trips = 0;
         (!given.is_given || trip < given.integers[0]) && graph->status == TG_OK; trip++) {
        const tg_value condition = condition_of(self, state[0]);
        if (has_condition && is_false(graph, condition)) break;
        if (has_condition && !is_known_to_be(graph, condition, true))
            is_running = is_running == TG_NO_VALUE ? condition : tg_and(graph, is_running, condition);
        if (is_running != TG_NO_VALUE && (scanned || ++open_trips > MOST_OPEN_TRIPS))
            return tg_fail(
                TG_UNSUPPORTED,
                "data decide when it ends, so it needs a trip count of at most %d, and no scan outputs",
                MOST_OPEN_TRIPS);
        set_output(self, first, TRIP_COUNT, lowered_of(self, tg_graph_scalar(graph, TG_I64, (double)trip)));
        for (int32_t i = 0; i <= carried; i++) set_output(self, first, CONDITION + i, state[i]);
        if (is_running != TG_NO_VALUE)
            set_output(self, first, CONDITION, lowered_of(self, tg_graph_scalar(graph, TG_BOOL, 1)));
        TG_TRY(is_running == TG_NO_VALUE ? lower_range(self, first + 1, last)
                                         : lower_if(self, first + 1, last, is_running));
        for (int32_t i = 0; i <= carried; i++) state[i] = input_of(self, last, i);
        for (int32_t i = 0; i < carried; i++)
            results[i] =
                is_running == TG_NO_VALUE ? state[1 + i] : either(self, is_running, state[1 + i], results[i]);
        collect(self, last, 1 + carried, &parts);
    }
    for (int32_t i = 0; i < last->output_count && graph->status == TG_OK; i++)
        set_output(self, last, i,
                   i < carried ? results[i]
                               : lowered_of(self, stacked(self, &parts, i - carried, scanned, 0, false)));
    return graph->status;
}

/* One of a Scan's lists, which has a number for each scan input or output. */
static int64_t setting(walk *self, place scan, const char *name, int32_t index, int32_t count) {
    const tg_attribute *list = tg_node_attribute(scan, name);
    if (list && list->count != count)
        tg_graph_fail(self->graph, TG_INVALID, "'%s' has %d numbers, where it needs %d", name, list->count,
                      count);
    return list && list->count == count ? list->integers[index] : 0;
}

/* Gives the body its slices of the scan inputs, unless the trip is past the last. Returns their length. */
static int64_t slice_inputs(walk *self, place first, int32_t count, int64_t trip) {
    tg_graph *graph = self->graph;
    int64_t length = 0;
    for (int32_t i = 0, input = first->input_count - count; i < count && graph->status == TG_OK;
         i++, input++) {
        const tg_value whole = tensor_of(self, input_of(self, first, input));
        const tg_shape *shape = tg_graph_shape(graph, whole);
        const int axis =
            tg_lower_axis(self->lowering, setting(self, first, "scan_input_axes", i, count), shape->rank);
        if (i > 0 && shape->size[axis] != length)
            tg_graph_fail(graph, TG_INVALID, "its scan inputs differ in length");
        length = shape->size[axis];
        const int64_t at = setting(self, first, "scan_input_directions", i, count) ? length - 1 - trip : trip;
        if (trip < length)
            set_output(
                self, first, input,
                lowered_of(self, tg_gather(graph, whole, tg_graph_scalar(graph, TG_I64, (double)at), axis)));
    }
    return length;
}

static tg_status lower_scan(walk *self, place first, place last) {
    const int64_t sliced = tg_lower_integer(self->lowering, "num_scan_inputs", 0);
    if (sliced < 1 || sliced > first->input_count || first->output_count != first->input_count ||
        last->input_count != last->output_count || last->output_count < first->input_count - sliced)
        return tg_fail(TG_INVALID, "its body's inputs and outputs do not match its own and num_scan_inputs");
    const int32_t carried = first->input_count - (int32_t)sliced, scanned = last->output_count - carried;
    tg_lowered *state = tg_lower_allocate(self->lowering, carried + 1, sizeof *state);
    if (!state) return self->graph->status;
    for (int32_t i = 0; i < carried; i++) state[i] = input_of(self, first, i);
    TG_TEMPORARY value_list parts = {0};
    for (int64_t trip = 0; trip < slice_inputs(self, first, (int32_t)sliced, trip); trip++) {
        for (int32_t i = 0; i < carried; i++) set_output(self, first, i, state[i]);
        TG_TRY(lower_range(self, first + 1, last));
        for (int32_t i = 0; i < carried; i++) state[i] = input_of(self, last, i);
        collect(self, last, carried, &parts);
    }
    for (int32_t i = 0; i < carried; i++) set_output(self, last, i, state[i]);
    for (int32_t i = 0; i < scanned && self->graph->status == TG_OK; i++) {
        const int64_t axis = setting(self, first, "scan_output_axes", i, scanned);
        const bool reverses = setting(self, first, "scan_output_directions", i, scanned);
        set_output(self, last, carried + i,
                   lowered_of(self, stacked(self, &parts, i, scanned, axis, reverses)));
    }
    return self->graph->status;
}

/* Gives the closing bracket. */
static tg_status lower_bracketed(walk *self, place first, place end, place *out_last) {
    const tg_bracket kind = bracket_of(first);
    const place second = kind == TG_BRACKET_THEN ? next_bracket(first, end, TG_BRACKET_ELSE) : NULL;
    const place last =
        kind != TG_BRACKET_THEN
            ? next_bracket(first, end, kind == TG_BRACKET_WHEN ? TG_BRACKET_END_WHEN : TG_BRACKET_END_LOOP)
        : second ? next_bracket(second, end, TG_BRACKET_END_IF)
                 : NULL;
    if (!last || kind >= TG_BRACKET_ELSE || self->depth == TG_DEEPEST_BRACKET)
        return tg_fail(TG_INVALID, "its brackets do not match, or nest past the limit of %d levels",
                       TG_DEEPEST_BRACKET);
    *out_last = last;
    self->lowering->node = first;
    tg_graph_enter(self->graph, first->layer);
    self->depth++;
    const tg_status status = kind == TG_BRACKET_WHEN   ? lower_if(self, first + 1, last,
                                                                  condition_of(self, input_of(self, first, 0)))
                             : kind == TG_BRACKET_THEN ? lower_branches(self, first, second, last)
                             : kind == TG_BRACKET_LOOP ? lower_loop(self, first, last)
                                                       : lower_scan(self, first, last);
    self->depth--;
    return status;
}

static tg_status lower_range(walk *self, place begin, place end) {
    self->visits += self->depth > 0 ? 1 + (end - begin) : 0;
    if (self->visits > TG_NETWORK_MAX_NODES)
        return tg_fail(TG_UNSUPPORTED, "its loops, written out, pass the limit of %d nodes",
                       TG_NETWORK_MAX_NODES);
    TG_TRY(self->graph->status);
    for (place node = begin; node < end; node++) {
        const place first = node;
        if (bracket_of(node) == TG_BRACKET_NONE)
            TG_TRY(tg_lower_node(self->lowering, node));
        else
            TG_TRY(tg_explain(lower_bracketed(self, first, end, &node), "%s node '%s'",
                              tg_node_type_label(first), first->name));
    }
    return TG_OK;
}

tg_status tg_lower_nodes(tg_lowering *lowering) {
    const tg_network *network = lowering->network;
    walk self = {lowering, lowering->graph, 0, 0};
    return network->nodes.count ? lower_range(&self, network->nodes.items, TG_END(network->nodes)) : TG_OK;
}

const tg_operator tg_control_operators[] = {
    {"tegula.When", NULL, 1, 1, .bracket = TG_BRACKET_WHEN},
    {"tegula.EndWhen", .bracket = TG_BRACKET_END_WHEN},
    {"tegula.Then", NULL, 1, 1, .bracket = TG_BRACKET_THEN, .discrete_inputs = TG_INPUT(0)},
    {"tegula.Else", .bracket = TG_BRACKET_ELSE},
    {"tegula.EndIf", NULL, 0, TG_ANY_COUNT, .bracket = TG_BRACKET_END_IF},
    {"tegula.Loop", NULL, 0, TG_NETWORK_MAX_VALUES, .bracket = TG_BRACKET_LOOP,
     .static_inputs = TG_INPUT(TRIP_COUNT), .discrete_inputs = TG_INPUT(TRIP_COUNT) | TG_INPUT(CONDITION)},
    {"tegula.Scan", NULL, 1, TG_ANY_COUNT, .bracket = TG_BRACKET_SCAN,
     TG_TAKES(TG_AN_INTEGER("num_scan_inputs"), TG_A_LIST("scan_input_axes"),
              TG_A_LIST("scan_input_directions"), TG_A_LIST("scan_output_axes"),
              TG_A_LIST("scan_output_directions"))},
    {"tegula.EndLoop", NULL, 0, TG_ANY_COUNT, .bracket = TG_BRACKET_END_LOOP},
    {0},
};
