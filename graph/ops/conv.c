/* The operators that models use, and their shape rule. Preparing one packs its weight and turns it into the
 * passes of conv_pass.c, which have the gradient and the tiling rule. */
#include "graph/ops/conv.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/conv_cost.h"
#include "graph/ops/conv_pass.h"
#include "graph/ops/matmul.h"
#include "graph/ops/pack.h"
#include "graph/ops/reshape.h"
#include "graph/ops/slice.h"

/* Low enough that a step times a size cannot overflow. */
enum { LARGEST_STEP = 1 << 17, LARGEST_PADDING = 1 << 30 };
/* The widest vector. */
enum { MERGED_CHANNELS = 16 };
/* The output channels from which a core with caches gains by a copy of the pixels that a stride picks. */
enum { FEWEST_TO_SLICE = 128 };

static const char *kind_of(const tg_node *node) {
    return node->op == &tg_op_conv ? "convolution" : "transposed convolution";
}

/* Returns the output's channels. */
static int64_t check_operands(tg_graph *graph, const tg_node *node) {
    const int64_t groups = ((const tg_conv_attributes *)node->attributes)->groups;
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    const tg_shape *weight = tg_graph_shape(graph, node->inputs[1]);
    const bool is_forward = node->op == &tg_op_conv;
    if (x->rank < 3 || x->rank > 2 + TG_CONV_MAX_SPATIAL || weight->rank != x->rank)
        return tg_graph_fail(
            graph, TG_INVALID, "a %s takes an input and a weight of one rank, from 3 to %d, not %s and %s",
            kind_of(node), 2 + TG_CONV_MAX_SPATIAL, tg_shape_text(x).text, tg_shape_text(weight).text);
    if (!tg_dtype_is_float(tg_graph_type(graph, node->inputs[0])) ||
        !tg_dtype_is_float(tg_graph_type(graph, node->inputs[1])))
        return tg_graph_fail(graph, TG_UNSUPPORTED, "a %s takes real values; cast its inputs to f32",
                             kind_of(node));
    if (tg_shape_count(weight) == 0)
        return tg_graph_fail(graph, TG_INVALID,
                             "the weight %s of a %s is empty; give it channels and a kernel",
                             tg_shape_text(weight).text, kind_of(node));
    if (groups < 1 || weight->size[0] % groups != 0)
        return tg_graph_fail(graph, TG_INVALID,
                             "a %s with the weight %s cannot have %" PRId64
                             " groups; their number must divide %" PRId64,
                             kind_of(node), tg_shape_text(weight).text, groups, weight->size[0]);
    const int64_t inputs = is_forward ? weight->size[1] * groups : weight->size[0];
    if (x->size[x->rank - 1] != inputs)
        return tg_graph_fail(graph, TG_INVALID,
                             "a %s with the weight %s and groups=%" PRId64 " takes %" PRId64
                             " channels, but its input has %" PRId64,
                             kind_of(node), tg_shape_text(weight).text, groups, inputs, x->size[x->rank - 1]);
    return is_forward ? weight->size[0] : weight->size[1] * groups;
}

static bool is_within(int64_t value, int64_t low, int64_t high) {
    return value >= low && value <= high;
}

static int64_t output_size(tg_graph *graph, const tg_node *node, int d) {
    const tg_conv_attributes *a = node->attributes;
    const bool is_forward = node->op == &tg_op_conv;
    const int64_t size = tg_graph_shape(graph, node->inputs[0])->size[1 + d];
    const int64_t taps = tg_graph_shape(graph, node->inputs[1])->size[2 + d];
    const int64_t extra = is_forward ? 0 : a->output_padding[d];
    if (!is_within(a->stride[d], 1, LARGEST_STEP) || !is_within(a->dilation[d], 1, LARGEST_STEP))
        return tg_graph_fail(graph, TG_INVALID,
                             "a %s's stride and dilation must be from 1 to %d, not %" PRId64 " and %" PRId64,
                             kind_of(node), LARGEST_STEP, a->stride[d], a->dilation[d]);
    if (!is_within(a->pad_begin[d], -LARGEST_PADDING, LARGEST_PADDING) ||
        !is_within(a->pad_end[d], -LARGEST_PADDING, LARGEST_PADDING) || !is_within(extra, 0, LARGEST_PADDING))
        return tg_graph_fail(graph, TG_INVALID,
                             "a %s's padding (%" PRId64 " and %" PRId64 ") or output padding (%" PRId64
                             ") is out of range; none may exceed %d, nor the last be negative",
                             kind_of(node), a->pad_begin[d], a->pad_end[d], extra, LARGEST_PADDING);
    const int64_t span = (taps - 1) * a->dilation[d] + 1;
    const int64_t padding = a->pad_begin[d] + a->pad_end[d];
    const int64_t result = is_forward ? tg_floor_div(size + padding - span, a->stride[d]) + 1
                                      : (size - 1) * a->stride[d] + span - padding + extra;
    if (result < 1)
        return tg_graph_fail(graph, TG_INVALID,
                             "a %s has no output in spatial dimension %d, where its input is %" PRId64
                             " long, its kernel spans %" PRId64 " and its padding adds up to %" PRId64
                             "; use a larger input or other padding",
                             kind_of(node), d, size, span, padding);
    return result;
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_signature_like(graph, node->inputs[0], false);
    const int64_t channels = check_operands(graph, node);
    if (graph->status != TG_OK) return 1;
    out->shape.size[out->shape.rank - 1] = channels;
    for (int d = 0; d < out->shape.rank - 2; d++) out->shape.size[1 + d] = output_size(graph, node, d);
    return 1;
}

/* A weight, and the groups that it has. */
typedef struct filters {
    tg_value weight;
    int64_t groups;
} filters;

static bool has_one_channel_each(const tg_shape *weight, int64_t groups) {
    return groups > 1 && weight->size[0] == groups && weight->size[1] == 1;
}

/* Groups of a few channels leave most of a vector idle. Neighbours are then merged into groups that fill one,
 * with zeros between them in the weight: no more multiplications, in far longer products. */
static filters with_merged_groups(tg_graph *graph, filters given) {
    tg_shape shape = *tg_graph_shape(graph, given.weight);
    const int64_t outputs = shape.size[0] / given.groups;
    int64_t merged = MERGED_CHANNELS / tg_max(outputs, shape.size[1]);
    while (merged > 1 && given.groups % merged != 0) merged--;
    if (merged <= 1 || has_one_channel_each(&shape, given.groups)) return given;
    float diagonal[MERGED_CHANNELS * MERGED_CHANNELS] = {0};
    for (int64_t i = 0; i < merged; i++) diagonal[i * merged + i] = 1;
    const tg_value mask =
        tg_cast(graph, tg_graph_constant(graph, TG_F32, &TG_SHAPE(merged, 1, merged, 1), diagonal),
                tg_graph_type(graph, given.weight));
    const tg_shape split =
        TG_SHAPE(given.groups / merged, merged, outputs, 1, tg_shape_product(&shape, 1, shape.rank));
    const tg_value spread = tg_multiply(graph, tg_reshape(graph, given.weight, &split), mask);
    shape.size[1] *= merged;
    return (filters){tg_reshape(graph, spread, &shape), given.groups / merged};
}

static tg_conv_layer layer_of(const tg_graph *graph, const tg_node *node, filters used,
                              const tg_target *target) {
    const tg_conv_attributes *attributes = node->attributes;
    const tg_shape *input = tg_graph_shape(graph, node->inputs[0]);
    const tg_shape *output = tg_graph_shape(graph, node->outputs[0]);
    const tg_shape *weight = tg_graph_shape(graph, used.weight);
    const bool is_depthwise = has_one_channel_each(weight, used.groups);
    tg_conv_layer layer = {.x = node->op == &tg_op_conv ? *input : *output,
                           .y = node->op == &tg_op_conv ? *output : *input,
                           .groups = is_depthwise ? 1 : used.groups,
                           .is_depthwise = is_depthwise,
                           .scratch_limit = tg_conv_scratch_limit(target)};
    for (int d = 0; d < TG_CONV_SPATIAL; d++) {
        const int own = d - TG_CONV_SPATIAL + input->rank - 2;
        layer.dimensions[d] =
            own < 0 ? (tg_conv_dimension){1, 1, 1, 0}
                    : (tg_conv_dimension){weight->size[2 + own], attributes->stride[own],
                                          attributes->dilation[own], attributes->pad_begin[own]};
    }
    const int64_t columns = weight->size[0] / layer.groups;
    const int64_t panel = is_depthwise ? columns : tg_panel_width(target, columns);
    layer.packed = TG_SHAPE(tg_ceil_div(columns, panel), layer.groups,
                            tg_shape_product(weight, 2, weight->rank), weight->size[1], panel);
    for (tg_conv_pass pass = TG_CONV_FORWARD; pass <= TG_CONV_WEIGHT_GRADIENT; pass++) {
        const tg_conv_arguments arguments = tg_conv_pass_arguments(&layer, pass);
        const tg_conv_extent extent = tg_conv_pass_extent(&layer, pass);
        layer.methods[pass] =
            is_depthwise ? TG_CONV_DEPTHWISE : tg_conv_choose_method(&arguments, &extent, target);
    }
    return layer;
}

/* In panels of `columns`, which is one of the weight's first two dimensions. */
static tg_value pack_taps_first(tg_graph *graph, tg_value weight, int columns, int32_t panel) {
    const int rank = tg_graph_shape(graph, weight)->rank;
    int32_t order[TG_MAX_RANK] = {0};
    for (int d = 2; d < rank; d++) order[d - 2] = d;
    order[rank - 2] = !columns;
    order[rank - 1] = columns;
    return tg_pack(graph, weight, order, panel);
}

static tg_value packed_weight(tg_graph *graph, tg_value weight, const tg_conv_layer *layer) {
    const tg_shape *packed = &layer->packed;
    const int32_t panel = (int32_t)packed->size[packed->rank - 1];
    const tg_shape *shape = tg_graph_shape(graph, weight);
    if (layer->groups > 1) {
        const tg_shape split =
            TG_SHAPE(layer->groups, shape->size[0] / layer->groups, shape->size[1], packed->size[2]);
        return tg_pack(graph, tg_reshape(graph, weight, &split), (int32_t[]){0, 3, 2, 1}, panel);
    }
    return pack_taps_first(graph, weight, 0, panel);
}

/* Whether the layer only mixes the channels of each pixel that it takes, in vectors that are worth filling.
 */
static bool is_matrix_product(const tg_conv_layer *layer, tg_conv_pass pass, const tg_target *target) {
    const int channels = layer->x.rank - 1;
    const bool may_slice =
        target->is_host && pass == TG_CONV_FORWARD && layer->y.size[channels] >= FEWEST_TO_SLICE;
    for (int own = 1; own < channels; own++) {
        const tg_conv_dimension *along = &layer->dimensions[own + TG_CONV_SPATIAL - channels];
        if (along->taps != 1 || along->pad != 0 ||
            tg_ceil_div(layer->x.size[own], along->stride) != layer->y.size[own])
            return false;
        if (along->stride > 1 && !may_slice) return false;
    }
    return layer->groups == 1 && layer->methods[pass] == TG_CONV_DIRECT;
}

static tg_value as_matrix_product(tg_graph *graph, const tg_node *node, tg_value weight,
                                  const tg_target *target) {
    const tg_shape *shape = tg_graph_shape(graph, weight);
    const int outputs = node->op == &tg_op_conv ? 0 : 1;
    const tg_matmul_attributes attributes = {.arguments = {.packed_b = true},
                                             .packed_columns = shape->size[outputs],
                                             .panel = tg_panel_width(target, shape->size[outputs])};
    const tg_shape panels = TG_SHAPE(tg_ceil_div(shape->size[outputs], attributes.panel),
                                     shape->size[!outputs], attributes.panel);
    const tg_value matrix =
        tg_reshape(graph, pack_taps_first(graph, weight, outputs, attributes.panel), &panels);
    tg_slice_range picked[TG_MAX_RANK];
    for (int d = 0; d < shape->rank; d++) picked[d] = TG_SLICE_ALL;
    for (int d = 0; d < shape->rank - 2; d++)
        picked[1 + d].step = ((const tg_conv_attributes *)node->attributes)->stride[d];
    const tg_value rows = tg_flatten(graph, tg_slice(graph, node->inputs[0], picked), shape->rank - 1);
    return tg_reshape(graph, TG_APPLY(graph, &tg_op_matmul, &attributes, rows, matrix),
                      tg_graph_shape(graph, node->outputs[0]));
}

static tg_value prepare(tg_graph *graph, const tg_node *node, const tg_target *target) {
    const tg_conv_attributes *attributes = node->attributes;
    const filters used = with_merged_groups(graph, (filters){node->inputs[1], attributes->groups});
    if (graph->status != TG_OK) return TG_NO_VALUE;
    const tg_conv_layer layer = layer_of(graph, node, used, target);
    const tg_conv_pass pass = node->op == &tg_op_conv ? TG_CONV_FORWARD : TG_CONV_TRANSPOSED;
    if (is_matrix_product(&layer, pass, target)) return as_matrix_product(graph, node, used.weight, target);
    const tg_value packed = packed_weight(graph, used.weight, &layer);
    return tg_conv_add_pass(graph, &layer, pass, node->inputs[0], tg_reshape(graph, packed, &layer.packed));
}

/* Within a group, the output's channels lead a convolution's weight, and come second in a transposed one's.
 */
static tg_value scale_weight(tg_graph *graph, const tg_node *node, tg_value factors) {
    const int64_t groups = ((const tg_conv_attributes *)node->attributes)->groups;
    const tg_shape *weight = tg_graph_shape(graph, node->inputs[1]);
    const tg_shape split = TG_SHAPE(groups, weight->size[0] / groups, weight->size[1],
                                    tg_shape_product(weight, 2, weight->rank));
    const tg_shape spread = node->op == &tg_op_conv ? TG_SHAPE(groups, split.size[1], 1, 1)
                                                    : TG_SHAPE(groups, 1, split.size[2], 1);
    const tg_value scaled =
        tg_multiply(graph, tg_reshape(graph, node->inputs[1], &split), tg_reshape(graph, factors, &spread));
    return tg_reshape(graph, scaled, weight);
}

enum { BATCH, GROUPS, OUTPUTS, INPUTS };

static void follow_channels(const tg_tiling *tiling, tg_tiled *operand, int channels) {
    const tg_axis *axes = tiling->grid.axes;
    const tg_shape *own = &operand->cover.shape;
    tg_tiled_reshape(operand, &TG_SHAPE(own->size[0], tg_shape_product(own, 1, own->rank - 1),
                                        axes[GROUPS].extent, axes[channels].extent));
    tg_tiled_follow(tg_tiled_follow(tg_tiled_follow(operand, 0, BATCH), 2, GROUPS), 3, channels);
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const int64_t groups = ((const tg_conv_attributes *)node->attributes)->groups;
    const bool is_forward = node->op == &tg_op_conv;
    const tg_shape *weight = tg_graph_shape(graph, node->inputs[1]);
    const tg_shape *strided = tg_graph_shape(graph, is_forward ? node->outputs[0] : node->inputs[0]);
    const tg_shape blocks = TG_SHAPE(groups, weight->size[0] / groups, weight->size[1],
                                     tg_shape_product(weight, 2, weight->rank));
    tg_tiling_axis(tiling, strided->size[0], 1);
    tg_tiling_axis(tiling, groups, 1);
    tg_tiling_axis(tiling, blocks.size[is_forward ? 1 : 2], 1);
    tg_tiling_axis(tiling, blocks.size[is_forward ? 2 : 1], 1);
    follow_channels(tiling, tg_tiling_read(tiling, node->inputs[0]), INPUTS);
    tg_tiled *kernel =
        tg_tiled_follow(tg_tiled_reshape(tg_tiling_read(tiling, node->inputs[1]), &blocks), 0, GROUPS);
    tg_tiled_follow(tg_tiled_follow(kernel, is_forward ? 1 : 2, OUTPUTS), is_forward ? 2 : 1, INPUTS);
    follow_channels(tiling, tg_tiling_write(tiling, node->outputs[0]), OUTPUTS);
    tiling->flops_per_point =
        2 * (double)blocks.size[3] * (double)tg_shape_product(strided, 1, strided->rank - 1);
    tiling->divisible_axes = ~0U;
}

static tg_outputs build_part(tg_graph *graph, const tg_part *part) {
    tg_conv_attributes attributes = *(const tg_conv_attributes *)part->node->attributes;
    if (part->axis == GROUPS) attributes.groups = tg_part_extent(part);
    return tg_part_rebuild(graph, part, &attributes);
}

const tg_op tg_op_conv = {.name = "conv",
                          .attribute_bytes = sizeof(tg_conv_attributes),
                          .infer = infer,
                          .prepare = prepare,
                          .scale_weight = scale_weight,
                          .build_part = build_part,
                          .tile = tile};
const tg_op tg_op_conv_transpose = {.name = "conv_transpose",
                                    .attribute_bytes = sizeof(tg_conv_attributes),
                                    .infer = infer,
                                    .prepare = prepare,
                                    .scale_weight = scale_weight,
                                    .build_part = build_part,
                                    .tile = tile};

tg_conv_attributes tg_conv_uniform(int64_t stride, int64_t padding) {
    tg_conv_attributes attributes = {.groups = 1};
    for (int d = 0; d < TG_CONV_MAX_SPATIAL; d++) {
        attributes.stride[d] = stride;
        attributes.dilation[d] = 1;
        attributes.pad_begin[d] = attributes.pad_end[d] = padding;
    }
    return attributes;
}

tg_value tg_conv(tg_graph *graph, tg_value x, tg_value weight, const tg_conv_attributes *attributes) {
    return TG_APPLY(graph, &tg_op_conv, attributes, x, weight);
}

tg_value tg_conv_transpose(tg_graph *graph, tg_value x, tg_value weight,
                           const tg_conv_attributes *attributes) {
    return TG_APPLY(graph, &tg_op_conv_transpose, attributes, x, weight);
}
