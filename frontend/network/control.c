#include "frontend/network/control.h"

#include "base/number.h"
#include "frontend/network/walk.h"
#include "graph/ops/control.h"
#include "graph/ops/logic.h"
#include "graph/ops/reshape.h"

static tg_bracket bracket_of(tg_walked node) {
    return node->rules->bracket;
}

/* The next bracket at the depth of the nodes after this one, or NULL unless it is of that kind. */
static tg_walked next_bracket(tg_walked node, tg_walked end, tg_bracket kind) {
    for (int depth = 0; ++node < end;) {
        const tg_bracket met = bracket_of(node);
        if (depth == 0 && met >= TG_BRACKET_ELSE) return met == kind ? node : NULL;
        depth += met > TG_BRACKET_ELSE ? -1 : met != TG_BRACKET_NONE && met != TG_BRACKET_ELSE;
    }
    return NULL;
}

tg_lowered tg_walk_lowered(tg_walk *self, tg_value x) {
    const tg_permuted tensor = tg_permuted_unwrap(self->graph, tg_permuted_plain(x));
    return (tg_lowered){.is_set = true, .tensor = tensor, .copy = tg_permuted_plain(x)};
}

tg_lowered tg_walk_input(tg_walk *self, tg_walked node, int32_t input) {
    return *tg_lower_value(self->lowering, node->inputs[input]);
}

void tg_walk_set(tg_walk *self, tg_walked node, int32_t output, tg_lowered x) {
    if (node->outputs[output] != TG_ABSENT) self->lowering->values[node->outputs[output]] = x;
}

tg_value tg_walk_tensor(tg_walk *self, tg_lowered x) {
    if (x.pieces)
        tg_graph_fail(self->graph, TG_UNSUPPORTED, "it is given a sequence; pass tensors one by one");
    return tg_permuted_settle(self->graph, x.tensor);
}

tg_value tg_walk_condition(tg_walk *self, tg_lowered x) {
    const tg_value condition = tg_walk_tensor(self, x);
    if (tg_graph_type(self->graph, condition) != TG_BOOL ||
        tg_shape_count(tg_graph_shape(self->graph, condition)) != 1)
        return tg_graph_fail(self->graph, TG_INVALID, "its condition must be one bool");
    return tg_reshape(self->graph, condition, &(tg_shape){0});
}

bool tg_is_known_to_be(const tg_graph *graph, tg_value condition, bool truth) {
    const tg_value_info *info = tg_graph_info(graph, tg_graph_storage(graph, condition));
    return info->role == TG_ROLE_CONSTANT && (tg_load_integer(info->data, info->type, 0) != 0) == truth;
}

/* A constant may bound a loop that data can end sooner. */
bool tg_is_known_false(const tg_graph *graph, tg_value condition) {
    const tg_node *terms = tg_graph_made_by(graph, tg_graph_storage(graph, condition), &tg_op_and);
    return tg_is_known_to_be(graph, condition, false) ||
           (terms && (tg_is_known_to_be(graph, terms->inputs[0], false) ||
                      tg_is_known_to_be(graph, terms->inputs[1], false)));
}

tg_lowered tg_walk_either(tg_walk *self, tg_value condition, tg_lowered first, tg_lowered second) {
    tg_graph *graph = self->graph;
    const tg_value a = tg_walk_tensor(self, first), b = tg_walk_tensor(self, second);
    if (!tg_shape_equal(tg_graph_shape(graph, a), tg_graph_shape(graph, b)))
        tg_graph_fail(graph, TG_UNSUPPORTED, "a result is %s or %s, as the data decide; give both one shape",
                      tg_shape_text(tg_graph_shape(graph, a)).text,
                      tg_shape_text(tg_graph_shape(graph, b)).text);
    return tg_walk_lowered(self, tg_where(graph, condition, a, b));
}

tg_status tg_walk_if(tg_walk *self, tg_walked begin, tg_walked end, tg_value condition) {
    const tg_value outer = self->graph->guard;
    self->graph->guard = tg_guard(self->graph, condition);
    const tg_status status = tg_walk_range(self, begin, end);
    self->graph->guard = outer;
    return status;
}

static tg_status lower_branches(tg_walk *self, tg_walked first, tg_walked second, tg_walked last) {
    tg_graph *graph = self->graph;
    const int32_t count = last->output_count;
    if (last->input_count != 2 * count)
        return tg_fail(TG_INVALID, "each branch must give its %d outputs", count);
    const tg_value condition = tg_walk_condition(self, tg_walk_input(self, first, 0));
    TG_TRY(graph->status);
    if (tg_is_known_to_be(graph, condition, true) || tg_is_known_false(graph, condition)) {
        const bool is_second = tg_is_known_false(graph, condition);
        TG_TRY(tg_walk_range(self, (is_second ? second : first) + 1, is_second ? last : second));
        for (int32_t i = 0; i < count; i++)
            tg_walk_set(self, last, i, tg_walk_input(self, last, is_second * count + i));
        return graph->status;
    }
    TG_TRY(tg_walk_if(self, first + 1, second, condition));
    TG_TRY(tg_walk_if(self, second + 1, last, tg_not(graph, condition)));
    for (int32_t i = 0; i < count; i++)
        tg_walk_set(self, last, i,
                    tg_walk_either(self, condition, tg_walk_input(self, last, i),
                                   tg_walk_input(self, last, count + i)));
    return graph->status;
}

/* Gives the closing bracket. */
static tg_status lower_bracketed(tg_walk *self, tg_walked first, tg_walked end, tg_walked *out_last) {
    const tg_bracket kind = bracket_of(first);
    const tg_walked second = kind == TG_BRACKET_THEN ? next_bracket(first, end, TG_BRACKET_ELSE) : NULL;
    const tg_walked last =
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
    const tg_status status =
        kind == TG_BRACKET_WHEN
            ? tg_walk_if(self, first + 1, last, tg_walk_condition(self, tg_walk_input(self, first, 0)))
        : kind == TG_BRACKET_THEN ? lower_branches(self, first, second, last)
        : kind == TG_BRACKET_LOOP ? tg_walk_loop(self, first, last)
                                  : tg_walk_scan(self, first, last);
    self->depth--;
    return status;
}

tg_status tg_walk_range(tg_walk *self, tg_walked begin, tg_walked end) {
    self->visits += self->depth > 0 ? 1 + (end - begin) : 0;
    if (self->visits > TG_NETWORK_MAX_NODES)
        return tg_fail(TG_UNSUPPORTED, "its loops, written out, pass the limit of %d nodes",
                       TG_NETWORK_MAX_NODES);
    TG_TRY(self->graph->status);
    for (tg_walked node = begin; node < end; node++) {
        const tg_walked first = node;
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
    tg_walk self = {lowering, lowering->graph, 0, 0};
    return network->nodes.count ? tg_walk_range(&self, network->nodes.items, TG_END(network->nodes)) : TG_OK;
}

const tg_operator tg_control_operators[] = {
    {"tegula.When", NULL, 1, 1, .bracket = TG_BRACKET_WHEN},
    {"tegula.EndWhen", .bracket = TG_BRACKET_END_WHEN},
    {"tegula.Then", NULL, 1, 1, .bracket = TG_BRACKET_THEN, .discrete_inputs = TG_INPUT(0)},
    {"tegula.Else", .bracket = TG_BRACKET_ELSE},
    {"tegula.EndIf", NULL, 0, TG_ANY_COUNT, .bracket = TG_BRACKET_END_IF},
    {"tegula.Loop", NULL, 0, TG_NETWORK_MAX_VALUES, .bracket = TG_BRACKET_LOOP,
     TG_TAKES(TG_AN_INTEGER(TG_KEPT_TRIPS)),
     .discrete_inputs = TG_INPUT(TG_LOOP_TRIP_COUNT) | TG_INPUT(TG_LOOP_CONDITION)},
    {"tegula.Scan", NULL, 1, TG_ANY_COUNT, .bracket = TG_BRACKET_SCAN,
     TG_TAKES(TG_AN_INTEGER("num_scan_inputs"), TG_A_LIST("scan_input_axes"),
              TG_A_LIST("scan_input_directions"), TG_A_LIST("scan_output_axes"),
              TG_A_LIST("scan_output_directions"))},
    {"tegula.EndLoop", NULL, 0, TG_ANY_COUNT, .bracket = TG_BRACKET_END_LOOP},
    {0},
};
