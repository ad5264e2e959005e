#include "graph/ops/wide_loss.h"

#include "graph/ops/arithmetic.h"
#include "graph/ops/live.h"
#include "graph/ops/logic.h"
#include "graph/ops/reshape.h"
#include "graph/ops/transfer.h"

enum { CLASS_GRANULE = 256, OPERATIONS_PER_CLASS = 16, OPERATIONS_PER_ITEM = 100 };
/* Of the gradient's node. */
enum { SUMMARY_INPUT = TG_LOSS_EXTRA + 1 };
enum { ITEMS, CLASSES };

static void tile_prediction(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_shape *shape = tg_graph_shape(graph, node->inputs[TG_LOSS_PREDICTION]);
    tg_tiling_axis(tiling, shape->size[ITEMS], 1);
    tg_tiling_axis(tiling, shape->size[CLASSES], CLASS_GRANULE);
    tg_tiled_broadcast(tiling, tg_tiling_read(tiling, node->inputs[TG_LOSS_PREDICTION]));
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[TG_LOSS_LABEL]), 0, ITEMS);
    tiling->operations_per_point = OPERATIONS_PER_CLASS;
}

static int infer_summary(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int64_t items = tg_graph_shape(graph, node->inputs[TG_LOSS_PREDICTION])->size[ITEMS];
    *out = (tg_signature){TG_F32, TG_SHAPE(items, TG_SUMMARY_COUNT), true};
    return 1;
}

static void tile_summary(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    tile_prediction(graph, node, tiling);
    tg_tiled_follow(tg_tiling_write(tiling, node->outputs[0]), 0, ITEMS)->combine =
        &tg_kernel_class_summary_combine;
    tiling->kernel = &tg_kernel_class_summary;
}

tg_live tg_live_unless_ignored(tg_demand *demand, int input) {
    tg_graph *graph = demand->graph;
    const tg_node *node = demand->node;
    if (input != TG_LOSS_PREDICTION || demand->foresight[TG_LOSS_LABEL] == TG_NOT_KNOWN) return TG_ALL_LIVE;
    const tg_shape *shape = tg_graph_shape(graph, node->inputs[input]);
    const tg_value is_ignored =
        tg_equal(graph, node->inputs[TG_LOSS_LABEL], tg_graph_scalar(graph, TG_I32, TG_IGNORED_LABEL));
    const tg_value counts = tg_cast(graph, tg_not(graph, is_ignored), TG_F32);
    return tg_live_where(graph, tg_reshape(graph, counts, &TG_SHAPE(shape->size[0], 1)), shape);
}

static const tg_op summary_op = {.name = "class_summary",
                                 .attribute_bytes = sizeof(tg_loss_arguments),
                                 .infer = infer_summary,
                                 .live = tg_live_unless_ignored,
                                 .tile = tile_summary,
                                 .stops_gradient = true};

/* The loss and its gradient share one. */
static tg_value summary_of(tg_graph *graph, const tg_value *inputs) {
    const tg_value prediction = tg_graph_storage(graph, inputs[TG_LOSS_PREDICTION]);
    const tg_value label = tg_graph_storage(graph, inputs[TG_LOSS_LABEL]);
    for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        if (node->op == &summary_op &&
            tg_graph_storage(graph, node->inputs[TG_LOSS_PREDICTION]) == prediction &&
            tg_graph_storage(graph, node->inputs[TG_LOSS_LABEL]) == label)
            return node->outputs[0];
    }
    /* As for any other loss. */
    graph->values.items[prediction]->full_precision = true;
    return TG_APPLY(graph, &summary_op, NULL, inputs[TG_LOSS_PREDICTION], inputs[TG_LOSS_LABEL]);
}

static int infer_totals(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph;
    (void)node;
    *out = (tg_signature){TG_F32, TG_SHAPE(TG_TOTAL_COUNT), true};
    return 1;
}

static void tile_totals(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_value summary =
        node->inputs[node->input_count > SUMMARY_INPUT ? SUMMARY_INPUT : TG_LOSS_PREDICTION];
    tg_tiling_axis(tiling, tg_graph_shape(graph, summary)->size[ITEMS], 1);
    tg_tiled_follow(tg_tiling_read(tiling, summary), 0, ITEMS);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[TG_LOSS_LABEL]), 0, ITEMS);
    tg_tiling_read(tiling, node->inputs[TG_LOSS_EXTRA]);
    tg_tiling_write(tiling, node->outputs[0]);
    tiling->kernel = &tg_kernel_summary_loss;
    tiling->operations_per_point = OPERATIONS_PER_ITEM;
}

static const tg_op totals_op = {
    .name = "loss", .attribute_bytes = sizeof(tg_loss_arguments), .infer = infer_totals, .tile = tile_totals};

tg_value tg_wide_loss(tg_graph *graph, const tg_loss_arguments *arguments, const tg_value *inputs) {
    return TG_APPLY(graph, &totals_op, arguments, summary_of(graph, inputs), inputs[TG_LOSS_LABEL],
                    inputs[TG_LOSS_EXTRA]);
}

static void tile_gradient(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    tile_prediction(graph, node, tiling);
    tg_tiling_read(tiling, node->inputs[TG_LOSS_EXTRA]);
    tg_tiled_broadcast(tiling, tg_tiling_write(tiling, node->outputs[0]));
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[SUMMARY_INPUT]), 0, ITEMS);
    tiling->kernel = &tg_kernel_summary_loss_gradient;
    tiling->works_in_place = true;
}

static const tg_op gradient_op = {.name = "loss_gradient",
                                  .attribute_bytes = sizeof(tg_loss_arguments),
                                  .infer = tg_infer_like_input,
                                  .tile = tile_gradient};

tg_value tg_wide_loss_gradient(tg_graph *graph, const tg_loss_arguments *arguments, const tg_value *inputs) {
    return TG_APPLY(graph, &gradient_op, arguments, inputs[TG_LOSS_PREDICTION], inputs[TG_LOSS_LABEL],
                    inputs[TG_LOSS_EXTRA], summary_of(graph, inputs));
}

/* Of the members' summaries, [members, items, TG_SUMMARY_COUNT]. */
static int infer_joined(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = (tg_signature){TG_F32, *tg_graph_shape(graph, node->inputs[0]), true};
    out->shape.size[0] = 1;
    return 1;
}

static void tile_joined(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    tg_tiling_axis(tiling, tg_graph_shape(graph, node->inputs[0])->size[1], 1);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[0]), 1, ITEMS);
    tg_tiled_follow(tg_tiling_write(tiling, node->outputs[0]), 1, ITEMS);
    tiling->kernel = &tg_kernel_class_summary_combine;
    tiling->operations_per_point = OPERATIONS_PER_ITEM * graph->group_size;
}

static const tg_op joined_op = {.name = "join_class_summaries", .infer = infer_joined, .tile = tile_joined};

static tg_value split_gradient(tg_backward *backward, int input) {
    const tg_value *inputs = backward->node->inputs;
    if (input != TG_LOSS_PREDICTION) return TG_NO_VALUE;
    return TG_APPLY(backward->graph, &gradient_op, backward->node->attributes, inputs[TG_LOSS_PREDICTION],
                    inputs[TG_LOSS_LABEL], backward->of_output[0], inputs[SUMMARY_INPUT]);
}

/* It has the prediction only for the sake of the gradient. */
static const tg_op split_op = {.name = "loss",
                               .attribute_bytes = sizeof(tg_loss_arguments),
                               .infer = infer_totals,
                               .gradient = split_gradient,
                               .live = tg_live_unless_ignored,
                               .tile = tile_totals};

tg_value tg_split_loss(tg_graph *graph, const tg_loss_arguments *arguments, const tg_value *inputs) {
    const tg_value prediction = inputs[TG_LOSS_PREDICTION], label = inputs[TG_LOSS_LABEL];
    const int64_t items = tg_graph_shape(graph, prediction)->size[ITEMS];
    tg_value summary = tg_group_all_gather(graph, TG_APPLY(graph, &summary_op, arguments, prediction, label));
    summary = TG_APPLY(graph, &joined_op, NULL,
                       tg_reshape(graph, summary, &TG_SHAPE(graph->group_size, items, TG_SUMMARY_COUNT)));
    summary = tg_reshape(graph, summary, &TG_SHAPE(items, TG_SUMMARY_COUNT));
    return TG_APPLY(graph, &split_op, arguments, prediction, label, inputs[TG_LOSS_EXTRA], summary);
}
