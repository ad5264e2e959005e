#include "graph/ops/custom_gradient.h"

#include "graph/op.h"
#include "graph/ops/reduce.h"

enum { LIST, TARGET, GRADIENT };
enum { RESULT, UPSTREAM, GRADIENTS };
enum { LONGEST_CHAIN = 8192 };

static const tg_op upstream_op = {
    .name = "upstream", .infer = tg_infer_like_input, .stops_gradient = true, .pattern = TG_OPENS_PATTERN};

tg_value tg_upstream(tg_graph *graph, tg_value result) {
    return TG_APPLY(graph, &upstream_op, NULL, result);
}

/* What a value of the pattern is in the backward pass. W may use what I has computed, but not the reverse. */
static tg_value copy_of(const tg_backward *backward, tg_value value, int depth) {
    tg_graph *graph = backward->graph;
    const tg_value_info *info = tg_graph_info(graph, value);
    if (!info->is_pattern) return value;
    const tg_node *node = info->producer;
    tg_value known = backward->copies[value];
    const tg_node *maker = tg_graph_info(graph, known)->producer;
    if (known != TG_NO_VALUE && (node->op == &upstream_op || !maker || maker->phase <= graph->phase))
        return known;
    if (node->op == &upstream_op)
        return tg_broadcast_to(graph, tg_graph_scalar(graph, info->type, 0), &info->shape);
    if (depth > LONGEST_CHAIN)
        tg_graph_fail(graph, TG_UNSUPPORTED, "a custom backward pass is limited to chains of %d operators",
                      LONGEST_CHAIN);
    if (graph->status != TG_OK) return TG_NO_VALUE;
    if (node->op->is_transfer && node->stage != tg_graph_info(graph, node->inputs[0])->stage)
        return tg_graph_fail(graph, TG_UNSUPPORTED,
                             "a custom backward pass cannot be cut between stages; cut elsewhere");
    tg_value inputs[TG_MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++) inputs[i] = copy_of(backward, node->inputs[i], depth + 1);
    const tg_value guard = graph->guard;
    if (node->guard != TG_NO_VALUE) graph->guard = copy_of(backward, node->guard, depth + 1);
    tg_outputs outputs = tg_graph_add(graph, node->op, node->attributes, inputs, node->input_count);
    graph->guard = guard;
    for (int i = 0; i < node->output_count; i++) backward->copies[node->outputs[i]] = outputs.at[i];
    return backward->copies[value];
}

static int list_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_shape *shapes[] = {tg_graph_shape(graph, node->inputs[TARGET]),
                                tg_graph_shape(graph, node->inputs[GRADIENT])};
    if (!tg_shape_equal(shapes[0], shapes[1]))
        tg_graph_fail(graph, TG_INVALID, "a value of shape %s cannot have a gradient of shape %s",
                      tg_shape_text(shapes[0]).text, tg_shape_text(shapes[1]).text);
    *out = (tg_signature){TG_F32, {0}, true};
    return 1;
}

/* A list has a gradient only so that the pass visits it. */
static tg_value list_gradient(tg_backward *backward, int input) {
    if (input == TARGET) return copy_of(backward, backward->node->inputs[GRADIENT], 0);
    return input == LIST ? backward->of_output[0] : TG_NO_VALUE;
}

static const tg_op list_op = {
    .name = "give_gradient", .infer = list_infer, .gradient = list_gradient, .pattern = TG_OPENS_PATTERN};

tg_value tg_give_gradient(tg_graph *graph, tg_value list, tg_value x, tg_value gradient) {
    return TG_APPLY(graph, &list_op, NULL, list, x, gradient);
}

static tg_value result_gradient(tg_backward *backward, int input) {
    if (input != GRADIENTS) return TG_NO_VALUE;
    backward->copies[backward->node->inputs[UPSTREAM]] = backward->of_output[0];
    return tg_graph_scalar(backward->graph, TG_F32, 0);
}

static int result_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    if (!tg_graph_made_by(graph, node->inputs[UPSTREAM], &upstream_op))
        tg_graph_fail(graph, TG_INVALID, "each result needs the tegula.Upstream of itself, in its own stage");
    *out = tg_signature_like(graph, node->inputs[RESULT],
                             tg_graph_info(graph, node->inputs[RESULT])->full_precision);
    return 1;
}

static const tg_op result_op = {.name = "with_gradients",
                                .infer = result_infer,
                                .gradient = result_gradient,
                                .is_alias = true,
                                .pattern = TG_CLOSES_PATTERN};

tg_value tg_with_gradients(tg_graph *graph, tg_value result, tg_value upstream, tg_value list) {
    /* A backward pass has no gradient itself. */
    if (tg_graph_info(graph, result)->is_pattern) return result;
    return TG_APPLY(graph, &result_op, NULL, result, upstream, list);
}

void tg_drop_backward_patterns(tg_graph *graph) {
    int32_t kept = 0;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        tg_node *node = graph->nodes.items[n];
        if (node->op == &result_op) node->input_count = 1;
        if (tg_graph_info(graph, node->outputs[0])->is_pattern) continue;
        graph->nodes.items[kept++] = node;
        graph->layer = node->layer;
        for (int i = 0; i < node->input_count; i++)
            if (tg_graph_info(graph, node->inputs[i])->is_pattern)
                tg_graph_fail(graph, TG_UNSUPPORTED, "a custom backward pass cannot change a buffer");
    }
    graph->nodes.count = kept;
    for (int32_t r = 0; r < graph->results.count; r++)
        if (tg_graph_info(graph, graph->results.items[r].value)->is_pattern)
            tg_graph_fail(graph, TG_INVALID, "'%s' depends on a gradient, so the forward pass cannot give it",
                          graph->results.items[r].name);
}
