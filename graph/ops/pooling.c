#include "graph/ops/pooling.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/movement.h"
#include "graph/ops/pointwise.h"
#include "kernels/pooling.h"

/* Kernels see [batch, depth, height, width, channels], and each of these is an axis of the tiling. */
enum { CHANNELS = TG_POOL_AXES + 1, KERNEL_RANK = TG_POOL_AXES + 2 };

enum {
    BLOCK_CYCLES = 300, /* to find which of a block's pixels read alike */
    LARGE_WINDOW =
        1024 /* a window cannot be cut, so one of more pixels may only fit a few channels at a time */
};

/* The attributes of both are a tg_pooling. Max pooling has a second output: which of its window's taps each
 * maximum came from, as uint8 or int32. */
static const tg_op max_pool_op, average_pool_op;

/* Shape rules */

static bool check_axis(tg_graph *graph, const char *name, const tg_shape *x, const tg_pooling *pooling,
                       int a) {
    const int64_t sizes[] = {pooling->kernel[a], pooling->stride[a], pooling->dilation[a]};
    bool in_range = tg_min(pooling->pad_begin[a], pooling->pad_end[a]) >= 0 &&
                    tg_max(pooling->pad_begin[a], pooling->pad_end[a]) <= INT32_MAX;
    for (int i = 0; i < TG_COUNT_OF(sizes); i++) in_range &= sizes[i] >= 1 && sizes[i] <= INT32_MAX;
    if (!in_range)
        tg_graph_fail(graph, TG_INVALID,
                      "%s of %s: along spatial axis %d the kernel, stride and dilation must be positive, the "
                      "padding not "
                      "negative, and all below 2^31",
                      name, tg_shape_text(x).text, a);
    return in_range;
}

static int64_t result_size(const tg_pooling *pooling, int a, int64_t size) {
    const int64_t stride = pooling->stride[a];
    const int64_t slack = size + pooling->pad_begin[a] + pooling->pad_end[a] -
                          (pooling->kernel[a] - 1) * pooling->dilation[a] - 1;
    if (!pooling->ceil_mode) return tg_floor_div(slack, stride) + 1;
    const int64_t last = tg_ceil_div(slack, stride);
    return last * stride < size + pooling->pad_begin[a] ? last + 1 : last;
}

/* Describes the pooled values, and returns the number of a window's taps. */
static int64_t describe(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const tg_pooling *pooling = node->attributes;
    const char *name = node->op->name;
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    *out = tg_moved_signature(graph, node->inputs[0], x);
    if (!tg_dtype_is_float(out->type) && !(out->type == TG_U8 && node->op == &max_pool_op))
        tg_graph_fail(graph, TG_UNSUPPORTED, "%s does not take %s; cast it to f32 first", name,
                      tg_dtype_name(out->type));
    if (x->rank < 3 || x->rank > TG_POOLING_MAX_RANK + 2)
        tg_graph_fail(graph, TG_INVALID, "%s needs a batch, 1 to %d spatial dimensions and channels, not %s",
                      name, TG_POOLING_MAX_RANK, tg_shape_text(x).text);
    int64_t taps = 1;
    for (int a = 0; a < x->rank - 2 && graph->status == TG_OK && check_axis(graph, name, x, pooling, a);
         a++) {
        out->shape.size[a + 1] = result_size(pooling, a, x->size[a + 1]);
        if (out->shape.size[a + 1] < 1 || x->size[a + 1] == 0)
            tg_graph_fail(graph, TG_INVALID,
                          "%s of %s: a kernel of %" PRId64 " with dilation %" PRId64
                          " does not fit spatial axis %d; pad it, or use a smaller kernel",
                          name, tg_shape_text(x).text, pooling->kernel[a], pooling->dilation[a], a);
        taps *= pooling->kernel[a];
        if (taps > INT32_MAX)
            tg_graph_fail(graph, TG_UNSUPPORTED, "%s needs a window of fewer than 2^31 elements", name);
    }
    return taps;
}

static int max_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int64_t taps = describe(graph, node, &out[0]);
    /* Less than a vector of bytes is slow to load. */
    const bool fits_bytes = graph->status == TG_OK && taps <= UINT8_MAX + 1 &&
                            out->shape.size[out->shape.rank - 1] >= TG_ROW_GRANULE;
    out[1] = (tg_signature){.type = fits_bytes ? TG_U8 : TG_I32, .shape = out[0].shape};
    return 2;
}

static int average_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    describe(graph, node, out);
    return 1;
}

/* Tiling */

/* Spatial dimensions that the tensor lacks come first, with size 1. */
static tg_shape kernel_shape(const tg_shape *shape) {
    tg_shape padded = TG_SHAPE(shape->size[0], 1, 1, 1, 1);
    for (int d = 1; d < shape->rank; d++) padded.size[d + KERNEL_RANK - shape->rank] = shape->size[d];
    return padded;
}

static tg_pool_arguments arguments_of(const tg_pooling *pooling, const tg_shape *x) {
    tg_pool_arguments arguments = {0};
    for (int axis = 0; axis < TG_POOL_AXES; axis++) {
        const int a = axis - (KERNEL_RANK - x->rank);
        arguments.axes[axis] =
            (tg_pool_axis){.kernel = 1, .stride = 1, .dilation = 1, .input_size = 1, .counted_end = 1};
        if (a < 0) continue;
        const int64_t size = x->size[a + 1];
        arguments.axes[axis] =
            (tg_pool_axis){.kernel = pooling->kernel[a],
                           .stride = pooling->stride[a],
                           .dilation = pooling->dilation[a],
                           .pad_begin = pooling->pad_begin[a],
                           .input_size = size,
                           .counted_begin = pooling->count_include_pad ? -pooling->pad_begin[a] : 0,
                           .counted_end = size + (pooling->count_include_pad ? pooling->pad_end[a] : 0)};
    }
    return arguments;
}

static tg_tiled *follow_all(tg_tiled *operand) {
    const tg_shape shape = kernel_shape(&operand->cover.shape);
    tg_tiled_reshape(operand, &shape);
    for (int d = 0; d < KERNEL_RANK; d++) tg_tiled_follow(operand, d, d);
    return operand;
}

/* Forward the operand is the input, and backward it has the result's shape. */
static void follow_windows(tg_tiled *operand, const tg_pool_arguments *arguments, bool backward) {
    follow_all(operand);
    for (int d = 1; d <= TG_POOL_AXES; d++) {
        const tg_pool_axis *axis = &arguments->axes[d - 1];
        const int64_t last_tap = (axis->kernel - 1) * axis->dilation - axis->pad_begin;
        if (backward)
            tg_tiled_window(operand, d, d, 1, axis->stride - 1 - last_tap, axis->pad_begin, axis->stride);
        else
            tg_tiled_window(operand, d, d, axis->stride, -axis->pad_begin, last_tap, 1);
    }
}

typedef struct pool_kernel {
    const tg_kernel *kernel;
    bool backward;
    double tap_cycles;        /* for each tap of a vector that is written */
    double narrow_tap_cycles; /* the same, when a pixel has less than a vector of channels */
} pool_kernel;

static const pool_kernel max_forward = {&tg_kernel_max_pool, false, 1.8, 6};
static const pool_kernel max_backward = {&tg_kernel_max_pool_gradient, true, 1.8, 11};
static const pool_kernel average_forward = {&tg_kernel_average_pool, false, 1.8, 2};
static const pool_kernel average_backward = {&tg_kernel_average_pool_gradient, true, 4, 6};

/* The kernel reads only the first member. */
typedef struct pool_arguments {
    tg_pool_arguments pool;
    double tap_cycles, narrow_tap_cycles;
    double taps; /* that reach a written element, on average */
} pool_arguments;

static void measure(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    const pool_arguments *arguments = (const pool_arguments *)tiling->arguments;
    const double taps = tg_block_rows(tiling, block) * arguments->taps;
    const double lanes = tg_padded_length(tiling->target, block[CHANNELS]);
    work->operations = tg_serial_operations(tiling->target, BLOCK_CYCLES);
    if (block[CHANNELS] < (int64_t)tg_padded_length(tiling->target, 1))
        work->operations += taps * lanes * arguments->narrow_tap_cycles;
    else
        work->operations += taps * lanes * arguments->tap_cycles;
}

/* The axes are those of the first output. */
static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const pool_kernel *kind = node->op->function;
    const tg_value x = kind->backward ? node->outputs[0] : node->inputs[0];
    const tg_pool_arguments arguments = arguments_of(node->attributes, tg_graph_shape(graph, x));
    follow_windows(tg_tiling_read(tiling, node->inputs[0]), &arguments, kind->backward);
    const tg_tiled *written = follow_all(tg_tiling_write(tiling, node->outputs[0]));
    if (node->output_count > 1) follow_all(tg_tiling_write(tiling, node->outputs[1]));
    if (node->input_count > 1) follow_windows(tg_tiling_read(tiling, node->inputs[1]), &arguments, true);
    pool_arguments costed = {arguments, kind->tap_cycles, kind->narrow_tap_cycles, 1};
    int64_t window = 1;
    tg_tiling_axis(tiling, written->cover.shape.size[0], 1);
    for (int a = 0; a < TG_POOL_AXES; a++) {
        const tg_pool_axis *axis = &arguments.axes[a];
        window *= tg_min((axis->kernel - 1) * axis->dilation + 1, axis->input_size);
        costed.taps *= (double)axis->kernel / (double)(kind->backward ? axis->stride : 1);
        tg_tiling_axis(tiling, written->cover.shape.size[a + 1], kind->backward && axis->stride == 2 ? 2 : 1);
    }
    tg_tiling_axis(tiling, written->cover.shape.size[CHANNELS], window > LARGE_WINDOW ? 1 : TG_ROW_GRANULE);
    tg_tiling_set_arguments(tiling, &costed, sizeof costed);
    tiling->kernel = kind->kernel;
    if (!kind->backward) tiling->divisible_axes = 1U | 1U << CHANNELS;
    if (kind == &max_forward || kind == &max_backward) tg_tiling_moves(tiling, kind->kernel);
    tiling->measure = measure;
}

/* Gradients: (the result's gradient, and for a maximum its taps) */

typedef struct gradient_attributes {
    tg_pooling pooling;
    tg_shape input_shape;
} gradient_attributes;

static int gradient_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_moved_signature(graph, node->inputs[0],
                              &((const gradient_attributes *)node->attributes)->input_shape);
    return 1;
}

/* Gradients go only to the maxima, so those gate them just as well, and there are several times fewer. */
static tg_value gate_by_maxima(tg_graph *graph, const tg_node *node, tg_value rectified) {
    const tg_node *pool = tg_graph_made_by(graph, node->inputs[1], &max_pool_op);
    if (!pool || pool->inputs[0] != rectified) return TG_NO_VALUE;
    tg_value gated = tg_gate(graph, node->inputs[0], pool->outputs[0]);
    return TG_APPLY(graph, node->op, node->attributes, gated, node->inputs[1]);
}

static const tg_op max_gradient_op = {.name = "max_pool_gradient",
                                      .attribute_bytes = sizeof(gradient_attributes),
                                      .infer = gradient_infer,
                                      .gate = gate_by_maxima,
                                      .tile = tile,
                                      .function = &max_backward};
static const tg_op average_gradient_op = {.name = "average_pool_gradient",
                                          .attribute_bytes = sizeof(gradient_attributes),
                                          .infer = gradient_infer,
                                          .tile = tile,
                                          .function = &average_backward};

static tg_value gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    const gradient_attributes attributes = {*(const tg_pooling *)node->attributes,
                                            *tg_graph_shape(graph, node->inputs[input])};
    if (node->op == &average_pool_op)
        return TG_APPLY(graph, &average_gradient_op, &attributes, backward->of_output[0]);
    return TG_APPLY(graph, &max_gradient_op, &attributes, backward->of_output[0], node->outputs[1]);
}

static const tg_op max_pool_op = {.name = "max_pool",
                                  .attribute_bytes = sizeof(tg_pooling),
                                  .infer = max_infer,
                                  .gradient = gradient,
                                  .tile = tile,
                                  .function = &max_forward};
static const tg_op average_pool_op = {.name = "average_pool",
                                      .attribute_bytes = sizeof(tg_pooling),
                                      .infer = average_infer,
                                      .gradient = gradient,
                                      .tile = tile,
                                      .function = &average_forward};

/* Indices, from the taps that max pooling chose */

typedef struct index_attributes {
    tg_pooling pooling;
    bool by_columns;
    tg_shape input_shape;
} index_attributes;

static int indices_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = (tg_signature){.type = TG_I64, .shape = *tg_graph_shape(graph, node->inputs[0])};
    return 1;
}

static void indices_tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    (void)graph;
    const index_attributes *attributes = node->attributes;
    const tg_shape x = kernel_shape(&attributes->input_shape);
    tg_pool_arguments arguments = arguments_of(&attributes->pooling, &attributes->input_shape);
    for (int d = 1; d <= TG_POOL_AXES; d++)
        arguments.index_stride[d] =
            attributes->by_columns ? tg_shape_product(&x, 1, d) : tg_shape_product(&x, d + 1, CHANNELS);
    arguments.index_stride[0] = tg_shape_product(&x, 1, KERNEL_RANK);
    arguments.index_stride[CHANNELS] = tg_shape_product(&x, 1, CHANNELS);
    follow_all(tg_tiling_read(tiling, node->inputs[0]));
    tg_tiling_axes(tiling, &follow_all(tg_tiling_write(tiling, node->outputs[0]))->cover.shape);
    tg_tiling_set_arguments(tiling, &arguments, sizeof arguments);
    tiling->kernel = &tg_kernel_max_pool_indices;
    tiling->operations_per_point = tg_serial_operations(tiling->target, 12);
}

static const tg_op indices_op = {.name = "max_pool_indices",
                                 .attribute_bytes = sizeof(index_attributes),
                                 .infer = indices_infer,
                                 .tile = indices_tile,
                                 .stops_gradient = true};

/* Builders */

tg_value tg_max_pool(tg_graph *graph, tg_value x, const tg_pooling *pooling) {
    return TG_APPLY(graph, &max_pool_op, pooling, x);
}

tg_value tg_max_pool_with_indices(tg_graph *graph, tg_value x, const tg_pooling *pooling, bool by_columns,
                                  tg_value *out_indices) {
    const index_attributes attributes = {*pooling, by_columns, *tg_graph_shape(graph, x)};
    const tg_outputs outputs = TG_ADD(graph, &max_pool_op, &attributes.pooling, x);
    *out_indices = TG_APPLY(graph, &indices_op, &attributes, outputs.at[1]);
    return outputs.at[0];
}

tg_value tg_average_pool(tg_graph *graph, tg_value x, const tg_pooling *pooling) {
    return TG_APPLY(graph, &average_pool_op, pooling, x);
}
