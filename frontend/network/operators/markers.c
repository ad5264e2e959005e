/* The operators of Tegula's own that mark a value: as the loss, to be printed, or to get no gradient or one
 * of its own; and that change a weight or reach the other replicas. */
#include "frontend/network/lowering.h"

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/custom_gradient.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/print.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshape.h"
#include "graph/ops/transfer.h"
#include "graph/ops/weight_use.h"

enum { MEAN, SUM, NONE };

static int reduction_of(tg_lowering *lowering) {
    return tg_lower_choice(lowering, "reduction");
}

static uint32_t all_dimensions(const tg_graph *graph, tg_value x) {
    return (1U << tg_graph_shape(graph, x)->rank) - 1;
}

static void lower_loss(tg_lowering *lowering) {
    tg_graph *graph = lowering->graph;
    tg_value x = tg_lower_input(lowering, 0);
    if (!tg_dtype_is_float(tg_graph_type(graph, x)))
        tg_graph_fail(graph, TG_INVALID, "a loss needs real values, not %s",
                      tg_dtype_name(tg_graph_type(graph, x)));
    int reduction = reduction_of(lowering);
    uint32_t dimensions = all_dimensions(graph, x);
    if (reduction != NONE && dimensions)
        x = (reduction == SUM ? tg_reduce_sum : tg_reduce_mean)(graph, x, dimensions, false);
    tg_lower_set(lowering, 0, x);
}

/* It starts from the marker's input, so that half precision does not round it. */
static void mark_loss(tg_lowering *lowering) {
    tg_graph *graph = lowering->graph;
    tg_value x = tg_lower_input(lowering, 0);
    bool is_mean = reduction_of(lowering) == MEAN;
    if (!is_mean) x = tg_sum_to(graph, tg_cast(graph, x, TG_F32), &(tg_shape){0});
    tg_graph_add_result(graph, is_mean ? TG_MARKED_MEAN : TG_MARKED_SUM, x);
}

static void lower_print(tg_lowering *lowering) {
    const char *title = tg_lower_text(lowering, "title", tg_node_label(lowering->network, lowering->node));
    bool prints_gradient = tg_lower_integer(lowering, "print_gradient", 0) != 0;
    tg_lower_set(lowering, 0, tg_print(lowering->graph, tg_lower_input(lowering, 0), title, prints_gradient));
}

static void lower_detach(tg_lowering *lowering) {
    tg_permuted x = tg_lower_permuted(lowering, 0);
    x.stored = tg_detach(lowering->graph, x.stored);
    tg_lower_set_permuted(lowering, 0, x);
}

static void lower_upstream(tg_lowering *lowering) {
    tg_permuted x = tg_lower_permuted(lowering, 0);
    x.stored = tg_upstream(lowering->graph, x.stored);
    tg_lower_set_permuted(lowering, 0, x);
}

/* The inputs are pairs: each result and its upstream gradient, and then each operand and the gradient that it
 * gets. */
static void lower_custom_gradient(tg_lowering *lowering) {
    tg_graph *graph = lowering->graph;
    const tg_network_node *node = lowering->node;
    bool is_whole = node->input_count % 2 == 0 && node->input_count > 2 * node->output_count;
    for (int32_t i = 0; i < node->input_count; i++) is_whole &= tg_lower_has(lowering, i);
    if (!is_whole)
        tg_graph_fail(graph, TG_INVALID,
                      "it needs a pair of inputs for each output, and one for each of at least one operand");
    tg_value list = TG_NO_VALUE;
    for (int32_t i = 2 * node->output_count; i < node->input_count && is_whole; i += 2) {
        tg_permuted x = tg_lower_permuted(lowering, i);
        list = tg_give_gradient(graph, list, x.stored, tg_lower_input_in(lowering, i + 1, &x.layout));
    }
    for (int32_t i = 0; i < node->output_count && is_whole; i++) {
        tg_permuted result = tg_lower_permuted(lowering, 2 * i);
        if (lowering->build->mode == TG_MODE_TRAINING)
            result.stored =
                tg_with_gradients(graph, result.stored, tg_lower_permuted(lowering, 2 * i + 1).stored, list);
        tg_lower_set_permuted(lowering, i, result);
    }
}

static void lower_assign(tg_lowering *lowering) {
    tg_graph *graph = lowering->graph;
    tg_value earlier = tg_lower_input(lowering, 0);
    tg_value value = tg_lower_input(lowering, 1);
    const tg_node *cast = tg_graph_made_by(graph, earlier, &tg_op_cast);
    const tg_node *snapshot = tg_graph_made_by(graph, cast ? cast->inputs[0] : earlier, &tg_op_snapshot);
    tg_value_info *weight = snapshot ? graph->values.items[snapshot->inputs[0]] : NULL;
    if (!weight || (weight->role != TG_ROLE_BUFFER && weight->role != TG_ROLE_PARAMETER) ||
        !tg_shape_equal(&weight->shape, tg_graph_shape(graph, value))) {
        tg_graph_fail(graph, TG_INVALID,
                      "only a weight can be assigned to, and only a value of its own shape");
        return;
    }
    weight->follows_first_replica = tg_lower_choice(lowering, "merge");
    tg_assign(graph, tg_cast(graph, value, TG_F32), snapshot->inputs[0]);
    tg_lower_set(lowering, 0, value);
}

static void lower_replica_mean(tg_lowering *lowering) {
    tg_graph *graph = lowering->graph;
    tg_value x = tg_lower_input(lowering, 0);
    tg_lower_set(lowering, 0,
                 graph->replica_count > 1
                     ? tg_affine(graph, tg_all_reduce(graph, x), 1.0F / (float)graph->replica_count, 0)
                     : x);
}

static void lower_used_if(tg_lowering *lowering) {
    tg_value condition = tg_lower_input(lowering, 0);
    const char *weight = tg_lower_text(lowering, "weight", "");
    if (!*weight)
        tg_graph_fail(lowering->graph, TG_INVALID, "it needs the attribute weight, a weight's name");
    if (lowering->build->mode == TG_MODE_TRAINING) tg_use_weight_if(lowering->graph, weight, condition);
    tg_lower_set(lowering, 0, condition);
}

const tg_operator tg_marker_operators[] = {
    {"tegula.Assign", lower_assign, .least_inputs = 2, .most_inputs = 2, .assigns = true,
     TG_TAKES(TG_A_CHOICE("merge", "mean", "first"))},
    {"tegula.CustomGradient", lower_custom_gradient, .least_inputs = 4, .most_inputs = TG_ANY_COUNT},
    {"tegula.ReplicaMean", lower_replica_mean, .least_inputs = 1, .most_inputs = 1},
    {"tegula.UsedIf", lower_used_if, .least_inputs = 1, .most_inputs = 1, TG_TAKES(TG_A_TEXT("weight"))},
    {"tegula.Upstream", lower_upstream, .least_inputs = 1, .most_inputs = 1},
    {"tegula.Detach", lower_detach, .least_inputs = 1, .most_inputs = 1, .follow = tg_follow_broadcast,
     .saves_as_identity = true},
    {"tegula.Loss", lower_loss, .least_inputs = 1, .most_inputs = 1, .mark_loss = mark_loss,
     TG_TAKES(TG_A_CHOICE("reduction", "mean", "sum", "none"))},
    {"tegula.Print", lower_print, .least_inputs = 1, .most_inputs = 1, .follow = tg_follow_broadcast,
     .saves_as_identity = true, TG_TAKES(TG_A_TEXT("title"), TG_AN_INTEGER("print_gradient"))},
    {0},
};
