#include "graph/ops/channel_norm.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/concat.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshape.h"

/* The axes of a pass over x. */
enum { SAMPLES, ROWS, CHANNELS };

int64_t tg_channel_norm_check(tg_graph *graph, const tg_node *node, const char *const *names) {
    const tg_value_info *x = tg_graph_info(graph, node->inputs[0]);
    if (x->shape.rank < 2 || !tg_dtype_is_float(x->type)) {
        tg_graph_fail(graph, TG_INVALID,
                      "%s takes real values with a batch and a channel dimension, not %s %s", names[0],
                      tg_dtype_name(x->type), tg_shape_text(&x->shape).text);
        return 0;
    }
    int64_t channels = x->shape.size[x->shape.rank - 1];
    for (int i = 1; i < node->input_count; i++) {
        const tg_value_info *other = tg_graph_info(graph, node->inputs[i]);
        if (node->inputs[i] != TG_NO_VALUE &&
            (!tg_shape_equal(&other->shape, &TG_SHAPE(channels)) || !tg_dtype_is_float(other->type)))
            tg_graph_fail(graph, TG_INVALID,
                          "%s over %" PRId64 " channels needs a %s of as many real values, not %s %s",
                          names[0], channels, names[i], tg_dtype_name(other->type),
                          tg_shape_text(&other->shape).text);
    }
    return channels;
}

void tg_tiled_per_channel(tg_tiled *operand, int axis) {
    if (operand->value != TG_NO_VALUE) tg_tiled_follow(operand, 0, axis);
}

/* Moments and sums. */
static tg_tiled *per_sample(tg_tiled *operand, int channel_axis) {
    return tg_tiled_follow(tg_tiled_follow(operand, 0, SAMPLES), operand->cover.shape.rank - 1, channel_axis);
}

static void per_point(const tg_tiling *tiling, tg_tiled *operand) {
    const tg_axis *axes = tiling->grid.axes;
    tg_tiled_reshape(operand, &TG_SHAPE(axes[SAMPLES].extent, axes[ROWS].extent, axes[CHANNELS].extent));
    for (int axis = SAMPLES; axis <= CHANNELS; axis++) tg_tiled_follow(operand, axis, axis);
    operand->takes = TG_TAKES_HALVES;
}

static void measure_pass(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    /* Per sample, the tables are set up. A block of part of each row steps from row to row. */
    enum { SETUP_OPERATIONS = 1000, OPERATIONS_PER_CHANNEL = 40, OPERATIONS_PER_STEP = 128 };
    bool whole_rows = block[CHANNELS] >= tiling->grid.axes[CHANNELS].extent;
    double steps = whole_rows ? 0 : (double)block[ROWS];
    work->operations +=
        (double)block[SAMPLES] *
        (SETUP_OPERATIONS + OPERATIONS_PER_CHANNEL * (double)block[CHANNELS] + OPERATIONS_PER_STEP * steps);
    work->scratch_bytes = tg_channel_norm_scratch_bytes(block[ROWS], block[CHANNELS]);
}

/* Starts the rule of a pass, whose first operand is x. */
static void begin_pass(tg_tiling *tiling, tg_value x, tg_value moments, const tg_kernel *kernel,
                       double operations) {
    const tg_shape *shape = tg_graph_shape(tiling->graph, x);
    int64_t samples = tg_graph_shape(tiling->graph, moments)->size[0];
    tg_tiling_axis(tiling, samples, 1);
    tg_tiling_axis(tiling, tg_shape_product(shape, 0, shape->rank - 1) / tg_max(samples, 1), 1);
    tg_tiling_axis(tiling, shape->size[shape->rank - 1], TG_CHANNEL_GRANULE);
    per_point(tiling, tg_tiling_read(tiling, x));
    tiling->kernel = kernel;
    tiling->operations_per_point = operations;
    tiling->measure = measure_pass;
}

/* Starts the rule of a node that pools, from an operand whose ends are samples and channels. Its channel axis
 * is 1. */
static void begin_pooling(tg_tiling *tiling, const tg_node *node, const tg_kernel *kernel) {
    const tg_channel_norm_arguments *arguments = node->attributes;
    const tg_shape *shape = tg_graph_shape(tiling->graph, node->inputs[0]);
    tg_tiling_axis(tiling, shape->size[0], 1);
    tg_tiling_axis(tiling, shape->size[shape->rank - 1], arguments->group_width);
    tiling->kernel = kernel;
    tiling->operations_per_point = 80; /* in scalars */
}

static int moments_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    const int64_t *samples = node->attributes;
    *out = (tg_signature){TG_F32, TG_SHAPE(*samples, TG_MOMENT_FIELDS, x->size[x->rank - 1]), true};
    return 1;
}

static void moments_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    begin_pass(tiling, node->inputs[0], node->outputs[0], &tg_kernel_moments, 1.5);
    per_sample(tg_tiling_write(tiling, node->outputs[0]), CHANNELS)->combine = &tg_kernel_merge_moments;
}

static const tg_op moments_op = {.name = "moments",
                                 .attribute_bytes = sizeof(int64_t),
                                 .infer = moments_infer,
                                 .tile = moments_tile,
                                 .sums_rows = true,
                                 .stops_gradient = true};

static int pool_moments_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = (tg_signature){TG_F32, *tg_graph_shape(graph, node->inputs[0]), true};
    return 1;
}

static void pool_moments_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    begin_pooling(tiling, node, &tg_kernel_pool_moments);
    per_sample(tg_tiling_read(tiling, node->inputs[0]), 1);
    per_sample(tg_tiling_write(tiling, node->outputs[0]), 1);
}

static const tg_op pool_moments_op = {.name = "pool_moments",
                                      .attribute_bytes = sizeof(tg_channel_norm_arguments),
                                      .infer = pool_moments_infer,
                                      .tile = pool_moments_tile,
                                      .stops_gradient = true};

/* Moments that have been taken under the same conditions as a new node's, or TG_NO_VALUE. */
static tg_value known_moments(const tg_graph *graph, tg_value x, int64_t samples) {
    const tg_node *producer = tg_graph_info(graph, x)->producer;
    for (int32_t n = graph->nodes.count - 1; producer && n >= 0 && graph->nodes.items[n] != producer; n--) {
        const tg_node *node = graph->nodes.items[n];
        if (node->op == &moments_op && node->inputs[0] == x &&
            *(const int64_t *)node->attributes == samples && node->guard == graph->guard &&
            node->segment == graph->segment && !tg_graph_info(graph, node->outputs[0])->is_pattern)
            return node->outputs[0];
    }
    return TG_NO_VALUE;
}

/* Those of concatenated channels come from the pieces, which a dense block joins again in every layer. Not if
 * joining may round a piece: the norm would magnify the rounding of a channel that hardly varies. */
static tg_value channel_moments(tg_graph *graph, tg_value x, int64_t samples, bool is_piece) {
    const tg_node *concat = tg_graph_made_by(graph, x, &tg_op_concat);
    if (!concat || graph->rounds_activations ||
        ((const tg_concat_attributes *)concat->attributes)->axis != tg_graph_shape(graph, x)->rank - 1) {
        const tg_value known = is_piece ? known_moments(graph, x, samples) : TG_NO_VALUE;
        return known != TG_NO_VALUE ? known : TG_APPLY(graph, &moments_op, &samples, x);
    }
    tg_value pieces[TG_MAX_INPUTS];
    for (int i = 0; i < concat->input_count; i++)
        pieces[i] = channel_moments(graph, concat->inputs[i], samples, true);
    return tg_concat(graph, pieces, concat->input_count, -1);
}

tg_value tg_moments(tg_graph *graph, tg_value x, int64_t samples, int64_t group_width) {
    tg_value moments = channel_moments(graph, x, samples, false);
    tg_channel_norm_arguments arguments = {.group_width = group_width};
    return group_width > 1 ? TG_APPLY(graph, &pool_moments_op, &arguments, moments) : moments;
}

/* The two sums, from moments or from other sums. */
static int sums_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_shape *shape = tg_graph_shape(graph, node->inputs[1]);
    out[0] = out[1] = (tg_signature){TG_F32, TG_SHAPE(shape->size[0], shape->size[shape->rank - 1]), true};
    return 2;
}

static void sums_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    begin_pass(tiling, node->inputs[TG_NORM_GRADIENT_X], node->inputs[TG_NORM_GRADIENT_MOMENTS],
               &tg_kernel_normalize_sums, 2.25);
    per_sample(tg_tiling_read(tiling, node->inputs[TG_NORM_GRADIENT_MOMENTS]), CHANNELS);
    per_point(tiling, tg_tiling_read(tiling, node->inputs[TG_NORM_GRADIENT_UPSTREAM]));
    for (int i = 0; i < 2; i++) per_sample(tg_tiling_write(tiling, node->outputs[i]), CHANNELS);
}

static const tg_op sums_op = {.name = "normalize_sums",
                              .attribute_bytes = sizeof(tg_channel_norm_arguments),
                              .infer = sums_infer,
                              .tile = sums_tile,
                              .sums_rows = true};

static void pool_sums_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    begin_pooling(tiling, node, &tg_kernel_pool_sums);
    for (int i = 0; i < 2; i++) per_sample(tg_tiling_read(tiling, node->inputs[i]), 1);
    tg_tiled_per_channel(tg_tiling_read(tiling, node->inputs[2]), 1);
    for (int i = 0; i < 2; i++) per_sample(tg_tiling_write(tiling, node->outputs[i]), 1);
}

static const tg_op pool_sums_op = {.name = "pool_sums",
                                   .attribute_bytes = sizeof(tg_channel_norm_arguments),
                                   .infer = sums_infer,
                                   .tile = pool_sums_tile};

static void input_gradient_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    const tg_value *inputs = node->inputs;
    begin_pass(tiling, inputs[TG_NORM_GRADIENT_X], inputs[TG_NORM_GRADIENT_MOMENTS],
               &tg_kernel_normalize_gradient, 2.75);
    per_sample(tg_tiling_read(tiling, inputs[TG_NORM_GRADIENT_MOMENTS]), CHANNELS);
    per_point(tiling, tg_tiling_read(tiling, inputs[TG_NORM_GRADIENT_UPSTREAM]));
    per_sample(tg_tiling_read(tiling, inputs[TG_NORM_GRADIENT_PLAIN]), CHANNELS);
    per_sample(tg_tiling_read(tiling, inputs[TG_NORM_GRADIENT_SCALED]), CHANNELS);
    tg_tiled_per_channel(tg_tiling_read(tiling, inputs[TG_NORM_GRADIENT_WEIGHT]), CHANNELS);
    per_point(tiling, tg_tiling_write(tiling, node->outputs[0]));
    tiling->works_in_place = true;
}

static const tg_op input_gradient_op = {.name = "normalize_gradient",
                                        .attribute_bytes = sizeof(tg_channel_norm_arguments),
                                        .infer = tg_infer_like_input,
                                        .tile = input_gradient_tile};

/* The gradient of x needs the very sums that are the gradients of the bias and the weight. */
static tg_value normalize_gradient(tg_backward *backward, int input) {
    if (input == TG_NORMALIZE_MOMENTS) return TG_NO_VALUE;
    tg_graph *graph = backward->graph;
    const tg_channel_norm_arguments *arguments = backward->node->attributes;
    const tg_value *inputs = backward->node->inputs;
    tg_value x = inputs[TG_NORMALIZE_X];
    tg_value moments = inputs[TG_NORMALIZE_MOMENTS];
    tg_value weight = inputs[TG_NORMALIZE_WEIGHT];
    tg_value *shared = backward->shared;
    if (shared[TG_NORMALIZE_BIAS] == TG_NO_VALUE) {
        tg_outputs sums = TG_ADD(graph, &sums_op, arguments, x, moments, backward->of_output[0]);
        shared[TG_NORMALIZE_BIAS] = sums.at[0];
        shared[TG_NORMALIZE_WEIGHT] = sums.at[1];
    }
    if (input != TG_NORMALIZE_X) return tg_sum_to(graph, shared[input], tg_graph_shape(graph, inputs[input]));
    tg_outputs sums = {{shared[TG_NORMALIZE_BIAS], shared[TG_NORMALIZE_WEIGHT]}};
    if (arguments->group_width > 1)
        sums = TG_ADD(graph, &pool_sums_op, arguments, sums.at[0], sums.at[1], weight);
    return TG_APPLY(graph, &input_gradient_op, arguments, x, moments, backward->of_output[0], sums.at[0],
                    sums.at[1], weight);
}

static void normalize_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    const tg_value *inputs = node->inputs;
    begin_pass(tiling, inputs[TG_NORMALIZE_X], inputs[TG_NORMALIZE_MOMENTS], &tg_kernel_normalize, 2);
    per_sample(tg_tiling_read(tiling, inputs[TG_NORMALIZE_MOMENTS]), CHANNELS);
    tg_tiled_per_channel(tg_tiling_read(tiling, inputs[TG_NORMALIZE_WEIGHT]), CHANNELS);
    tg_tiled_per_channel(tg_tiling_read(tiling, inputs[TG_NORMALIZE_BIAS]), CHANNELS);
    per_point(tiling, tg_tiling_write(tiling, node->outputs[0]));
    tiling->has_epilogue = true;
    tiling->epilogue_takes = TG_TAKES_HALVES;
    tiling->relu_offset = offsetof(tg_channel_norm_arguments, relu);
}

static int coefficients_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_shape *moments = tg_graph_shape(graph, node->inputs[0]);
    out[0] = out[1] = out[2] = (tg_signature){TG_F32, TG_SHAPE(moments->size[0], moments->size[2]), true};
    return 3;
}

static void coefficients_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_shape *shape = tg_graph_shape(graph, node->outputs[0]);
    tg_tiling_axis(tiling, shape->size[0], 1);
    int channels = tg_tiling_axis(tiling, shape->size[1], TG_CHANNEL_GRANULE);
    per_sample(tg_tiling_read(tiling, node->inputs[0]), channels);
    for (int i = 1; i < node->input_count; i++)
        tg_tiled_per_channel(tg_tiling_read(tiling, node->inputs[i]), channels);
    for (int i = 0; i < node->output_count; i++)
        per_sample(tg_tiling_write(tiling, node->outputs[i]), channels);
    tiling->kernel = &tg_kernel_norm_coefficients;
    tiling->operations_per_point = 20;
}

static const tg_op coefficients_op = {.name = "norm_coefficients",
                                      .attribute_bytes = sizeof(tg_channel_norm_arguments),
                                      .infer = coefficients_infer,
                                      .tile = coefficients_tile};

static void apply_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    tg_pointwise_tile_with(tiling, node, &tg_kernel_apply_norm, 3);
}

static const tg_op apply_op = {
    .name = "apply_norm", .infer = tg_infer_like_input, .tile = apply_tile, .is_pointwise = true};

static tg_value normalize_pointwise(tg_graph *graph, const tg_node *node) {
    const tg_value *inputs = node->inputs;
    tg_outputs tables = TG_ADD(graph, &coefficients_op, node->attributes, inputs[TG_NORMALIZE_MOMENTS],
                               inputs[TG_NORMALIZE_WEIGHT], inputs[TG_NORMALIZE_BIAS]);
    tg_shape shape = *tg_graph_shape(graph, inputs[TG_NORMALIZE_X]);
    shape.size[0] = tg_graph_shape(graph, inputs[TG_NORMALIZE_MOMENTS])->size[0];
    for (int d = 1; d < shape.rank - 1; d++) shape.size[d] = 1;
    for (int i = 0; i < 3; i++) tables.at[i] = tg_reshape(graph, tables.at[i], &shape);
    return TG_APPLY(graph, &apply_op, NULL, inputs[TG_NORMALIZE_X], tables.at[0], tables.at[1], tables.at[2]);
}

static const tg_op normalize_op = {.name = "normalize",
                                   .attribute_bytes = sizeof(tg_channel_norm_arguments),
                                   .infer = tg_infer_like_input,
                                   .gradient = normalize_gradient,
                                   .as_pointwise = normalize_pointwise,
                                   .tile = normalize_tile};

tg_value tg_normalize(tg_graph *graph, tg_value x, tg_value moments, tg_value weight, tg_value bias,
                      int64_t group_width, float epsilon) {
    tg_channel_norm_arguments arguments = {.epsilon = epsilon, .group_width = group_width};
    return TG_APPLY(graph, &normalize_op, &arguments, x, moments, weight, bias);
}
