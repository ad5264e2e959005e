#include "graph/ops/loss.h"

#include "graph/op.h"
#include "graph/ops/reshape.h"
#include "graph/ops/reshard.h"
#include "graph/ops/wide_loss.h"

typedef struct loss_attributes {
    tg_loss_arguments arguments;
    tg_loss_kind kind;
} loss_attributes;

static const struct {
    const tg_kernel *forward, *gradient;
    double operations;
} losses[] = {
    [TG_LOSS_CROSS_ENTROPY] = {&tg_kernel_cross_entropy, &tg_kernel_cross_entropy_gradient, 16},
    [TG_LOSS_NLL] = {&tg_kernel_nll, &tg_kernel_nll_gradient, 2},
    [TG_LOSS_BCE] = {&tg_kernel_bce, &tg_kernel_bce_gradient, 30},
    [TG_LOSS_MSE] = {&tg_kernel_mse, &tg_kernel_mse_gradient, 3},
    [TG_LOSS_L1] = {&tg_kernel_l1, &tg_kernel_l1_gradient, 3},
    [TG_LOSS_HUBER] = {&tg_kernel_huber, &tg_kernel_huber_gradient, 6},
    [TG_LOSS_OUTPUT] = {&tg_kernel_own_loss, &tg_kernel_own_loss_gradient, 1},
};

/* A row of classes is reduced across a vector's lanes twice, each step waiting for the last. */
enum { OPERATIONS_PER_ROW = 700, ELEMENT_GRANULE = 16 };
enum { ITEMS, CLASSES };

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const bool is_gradient = !node->op->gradient;
    const loss_attributes *attributes = node->attributes;
    const tg_shape *shape = tg_graph_shape(graph, node->inputs[TG_LOSS_PREDICTION]);
    bool has_classes = tg_loss_has_classes(attributes->kind);
    tiling->refuses_padding = !has_classes;
    int items = tg_tiling_axis(tiling, shape->size[0], has_classes ? 1 : ELEMENT_GRANULE);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[TG_LOSS_PREDICTION]), 0, items);
    tg_tiled_follow(tg_tiling_read(tiling, node->inputs[TG_LOSS_LABEL]), 0, items);
    tg_tiling_read(tiling, node->inputs[TG_LOSS_EXTRA]);
    tg_tiled *result = tg_tiling_write(tiling, node->outputs[0]);
    if (is_gradient) tg_tiled_follow(result, 0, items);
    tiling->works_in_place = is_gradient;
    tiling->kernel = is_gradient ? losses[attributes->kind].gradient : losses[attributes->kind].forward;
    if (is_gradient || node->inputs[TG_LOSS_EXTRA] == TG_NO_VALUE) tiling->sliceable_axes = 1U << items;
    double operations = losses[attributes->kind].operations;
    tiling->operations_per_point =
        has_classes ? OPERATIONS_PER_ROW + operations * (double)shape->size[1] : operations;
    if (is_gradient || !has_classes || graph->group_size == 1) return;
    /* The kernel takes whole rows, but a group can share the classes. */
    tg_tiled_follow(&tiling->operands[TG_LOSS_PREDICTION], 1,
                    tg_tiling_axis(tiling, shape->size[1], shape->size[1]));
    tiling->operations_per_point /= (double)tg_max(shape->size[1], 1);
    tiling->divisible_axes = tiling->ordered_axes = 1U << CLASSES;
}

static tg_value divide(tg_graph *graph, const tg_node *node, double workspace_bytes) {
    /* The gradient's vertex has a row of logits, one of results, and that again in half precision. */
    enum { BYTES_PER_CLASS = 10 };
    const loss_attributes *attributes = node->attributes;
    if (!tg_loss_has_classes(attributes->kind)) return TG_NO_VALUE;
    tg_loss_arguments arguments = attributes->arguments;
    arguments.classes = tg_graph_shape(graph, node->inputs[TG_LOSS_PREDICTION])->size[1];
    arguments.on_logits = attributes->kind == TG_LOSS_CROSS_ENTROPY;
    if (BYTES_PER_CLASS * (double)arguments.classes <= workspace_bytes) return TG_NO_VALUE;
    return (node->op->gradient ? tg_wide_loss : tg_wide_loss_gradient)(graph, &arguments, node->inputs);
}

static const tg_op gradient_op = {.name = "loss_gradient",
                                  .attribute_bytes = sizeof(loss_attributes),
                                  .infer = tg_infer_like_input,
                                  .divide = divide,
                                  .tile = tile};

static tg_value gradient(tg_backward *backward, int input) {
    const tg_node *node = backward->node;
    if (input != TG_LOSS_PREDICTION) return TG_NO_VALUE;
    return TG_APPLY(backward->graph, &gradient_op, node->attributes, node->inputs[TG_LOSS_PREDICTION],
                    node->inputs[TG_LOSS_LABEL], backward->of_output[0]);
}

static tg_live live(tg_demand *demand, int input) {
    const loss_attributes *attributes = demand->node->attributes;
    return tg_loss_has_classes(attributes->kind) ? tg_live_unless_ignored(demand, input) : TG_ALL_LIVE;
}

static tg_outputs build_part(tg_graph *graph, const tg_part *part) {
    const loss_attributes *attributes = part->node->attributes;
    if (part->axis == ITEMS) {
        const tg_value totals = tg_part_rebuild(graph, part, attributes).at[0];
        const tg_shape *shape = tg_graph_shape(graph, totals);
        return (tg_outputs){{tg_reshard(graph, totals, shape, (tg_group_placement){.kind = TG_PLACED_PARTIAL},
                                        (tg_group_placement){.kind = TG_PLACED_REPLICATED})}};
    }
    tg_loss_arguments arguments = attributes->arguments;
    arguments.classes = tg_graph_shape(graph, part->node->inputs[TG_LOSS_PREDICTION])->size[1];
    arguments.on_logits = attributes->kind == TG_LOSS_CROSS_ENTROPY;
    arguments.member_classes = tg_part_extent(part);
    return (tg_outputs){{tg_split_loss(graph, &arguments, part->inputs)}};
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph;
    (void)node;
    *out = (tg_signature){TG_F32, TG_SHAPE(TG_TOTAL_COUNT), true};
    return 1;
}

static const tg_op loss_op = {.name = "loss",
                              .attribute_bytes = sizeof(loss_attributes),
                              .infer = infer,
                              .gradient = gradient,
                              .live = live,
                              .divide = divide,
                              .build_part = build_part,
                              .joins_parts = true,
                              .tile = tile};

tg_value tg_loss(tg_graph *graph, tg_loss_kind kind, tg_value prediction, tg_value label, tg_value valid_rows,
                 int64_t rows) {
    const tg_shape *shape = tg_graph_shape(graph, prediction);
    bool has_classes = tg_loss_has_classes(kind);
    tg_shape items = TG_SHAPE(tg_shape_product(shape, 0, shape->rank - has_classes));
    prediction =
        has_classes ? tg_flatten(graph, prediction, shape->rank - 1) : tg_reshape(graph, prediction, &items);
    label = kind == TG_LOSS_OUTPUT ? prediction : tg_reshape(graph, label, &items);
    loss_attributes attributes = {{.items_per_row = items.size[0] / tg_max(rows, 1)}, kind};
    return TG_APPLY(graph, &loss_op, &attributes, prediction, label, valid_rows);
}
