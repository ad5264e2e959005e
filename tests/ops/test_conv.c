/* Convolution and transposed convolution through the compiler, against their definitions. */
#include <math.h>

#include "base/random.h"
#include "graph/op.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/conv.h"
#include "graph/ops/conv_pass.h"
#include "graph/ops/norm.h"
#include "tests/support/check.h"
#include "tests/support/graph_check.h"

typedef struct layer {
    tg_shape x, weight;
    tg_conv_attributes attributes;
    bool transposed;
    bool has_epilogue; /* a bias, a residual and a ReLU */
    bool computed_weight;
    tg_dtype type;
} layer;

static tg_shape result_shape(const layer *l) {
    const tg_conv_attributes *a = &l->attributes;
    tg_shape shape = l->x;
    shape.size[shape.rank - 1] = l->transposed ? l->weight.size[1] * a->groups : l->weight.size[0];
    for (int d = 0; d < shape.rank - 2; d++) {
        const int64_t span = a->dilation[d] * (l->weight.size[2 + d] - 1) + 1;
        const int64_t padding = a->pad_begin[d] + a->pad_end[d];
        shape.size[1 + d] =
            l->transposed ? (l->x.size[1 + d] - 1) * a->stride[d] - padding + span + a->output_padding[d]
                          : tg_floor_div(l->x.size[1 + d] + padding - span, a->stride[d]) + 1;
    }
    return shape;
}

/* Where a tap of a pixel of the image that is strided over lands in the other image, or -1. */
static int64_t landing(const layer *l, const tg_shape *coarse, const tg_shape *fine, int64_t pixel,
                       int64_t tap) {
    const tg_conv_attributes *a = &l->attributes;
    int64_t position = 0;
    int64_t scale = 1;
    for (int d = coarse->rank - 3; d >= 0; d--) {
        const int64_t place = pixel % coarse->size[1 + d] * a->stride[d] +
                              tap % l->weight.size[2 + d] * a->dilation[d] - a->pad_begin[d];
        if (place < 0 || place >= fine->size[1 + d]) return -1;
        position += place * scale;
        scale *= fine->size[1 + d];
        pixel /= coarse->size[1 + d];
        tap /= l->weight.size[2 + d];
    }
    return position + pixel * scale;
}

static void reference(const double *const *inputs, double *out, const void *context) {
    const layer *l = context;
    const tg_shape result = result_shape(l);
    const tg_shape *coarse = l->transposed ? &l->x : &result;
    const int64_t taps = tg_shape_product(&l->weight, 2, l->weight.rank);
    const int64_t filters = l->weight.size[0];
    const int64_t depth = l->weight.size[1];
    const int64_t count = tg_shape_count(&result);
    for (int64_t i = 0; i < count; i++) out[i] = 0;
    for (int64_t pixel = 0; pixel < tg_shape_count(coarse) / filters; pixel++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t other = landing(l, coarse, l->transposed ? &result : &l->x, pixel, tap);
            for (int64_t k = 0; other >= 0 && k < filters; k++) {
                const int64_t first =
                    (other * l->attributes.groups + k * l->attributes.groups / filters) * depth;
                const double *weights = inputs[1] + k * depth * taps + tap;
                for (int64_t c = 0; c < depth; c++) {
                    if (l->transposed)
                        out[first + c] += inputs[0][pixel * filters + k] * weights[c * taps];
                    else
                        out[pixel * filters + k] += inputs[0][first + c] * weights[c * taps];
                }
            }
        }
    }
    for (int64_t i = 0; l->has_epilogue && i < count; i++)
        out[i] = fmax(out[i] + inputs[2][i % result.size[result.rank - 1]] + inputs[3][i], 0);
}

static tg_value build(tg_graph *graph, const tg_value *inputs, const void *context) {
    const layer *l = context;
    const tg_value y =
        (l->transposed ? tg_conv_transpose : tg_conv)(graph, inputs[0], inputs[1], &l->attributes);
    return l->has_epilogue ? tg_relu(graph, tg_add(graph, tg_add(graph, y, inputs[2]), inputs[3])) : y;
}

static void check_layer(const layer *l, uint64_t seed) {
    const tg_shape result = result_shape(l);
    check_graph(&(graph_case){.inputs = {{l->type, l->x, .data = NULL},
                                         {l->computed_weight ? l->type : TG_F32, l->weight,
                                          .role = l->computed_weight ? TG_ROLE_INPUT : TG_ROLE_PARAMETER},
                                         {.type = TG_F32,
                                          .shape = TG_SHAPE(result.size[result.rank - 1]),
                                          .role = TG_ROLE_PARAMETER},
                                         {l->type, result, .data = NULL}},
                              .input_count = l->has_epilogue ? 4 : 2,
                              .build = build,
                              .reference = reference,
                              .context = l,
                              .seed = seed});
}

static layer plain(tg_shape x, tg_shape weight, int64_t stride, int64_t padding, int64_t groups) {
    layer l = {x, weight, .attributes = tg_conv_uniform(stride, padding)};
    l.attributes.groups = groups;
    return l;
}

static int64_t between(tg_random *random, int64_t low, int64_t high) {
    return low + tg_random_below(random, high - low + 1);
}

/* It may have no output. */
static layer random_layer(tg_random *random, bool transposed) {
    const int spatial = (int)between(random, 1, 3);
    const int64_t groups = tg_random_below(random, 2) ? 1 : between(random, 2, 4);
    const int64_t most_channels = tg_random_below(random, 4) ? 20 / groups : 1;
    layer l = plain(TG_SHAPE(between(random, 1, 3)),
                    TG_SHAPE(groups * between(random, 1, most_channels), between(random, 1, most_channels)),
                    1, 0, groups);
    l.transposed = transposed;
    l.has_epilogue = tg_random_below(random, 3) == 0;
    l.computed_weight = tg_random_below(random, 4) == 0;
    for (int d = 0; d < spatial; d++) {
        l.x.size[l.x.rank++] = between(random, 1, (transposed ? 9 : 15) / spatial);
        l.weight.size[l.weight.rank++] = between(random, 1, spatial == 3 ? 2 : 4);
        l.attributes.stride[d] = between(random, 1, 3);
        l.attributes.dilation[d] = between(random, 1, 2);
        l.attributes.pad_begin[d] = between(random, -1, 2);
        l.attributes.pad_end[d] = between(random, -1, 2);
        l.attributes.output_padding[d] = between(random, 0, 2);
    }
    l.x.size[l.x.rank++] = transposed ? l.weight.size[0] : l.weight.size[1] * groups;
    return l;
}

TEST(random_layers) {
    tg_random random = {.key = 1};
    for (uint64_t checked = 0; checked < 60;) {
        const layer l = random_layer(&random, checked % 2);
        const tg_shape result = result_shape(&l);
        if (tg_shape_is_valid(&result) && tg_shape_count(&result) > 0) check_layer(&l, checked++);
    }
}

/* They become a slice and a matrix product, unless their padding adds or drops pixels. */
TEST(strided_layers_of_one_tap) {
    layer layers[] = {plain(TG_SHAPE(2, 5, 4, 6), TG_SHAPE(130, 6, 1, 1), 2, 0, 1),
                      plain(TG_SHAPE(2, 7, 5), TG_SHAPE(128, 5, 1), 3, 0, 1),
                      plain(TG_SHAPE(1, 4, 3, 5), TG_SHAPE(128, 5, 1, 1), 2, 0, 1),
                      plain(TG_SHAPE(1, 4, 5), TG_SHAPE(128, 5, 1), 2, 0, 1)};
    layers[0].has_epilogue = true;
    layers[2].attributes.stride[1] = 1;
    layers[2].attributes.pad_end[0] = -1;
    layers[3].attributes.pad_end[0] = 1;
    for (int i = 0; i < TG_COUNT_OF(layers); i++) check_layer(&layers[i], (uint64_t)i);
}

TEST(common_layers) {
    layer layers[] = {plain(TG_SHAPE(2, 3, 3, 20), TG_SHAPE(70, 20, 1, 1), 1, 0, 1),
                      plain(TG_SHAPE(2, 4, 4, 33), TG_SHAPE(1, 33, 1, 1), 1, 0, 1),
                      plain(TG_SHAPE(2, 4, 4, 18), TG_SHAPE(34, 18, 1, 1), 2, 0, 1),
                      plain(TG_SHAPE(2, 5, 5, 40), TG_SHAPE(40, 1, 3, 3), 1, 1, 40),
                      plain(TG_SHAPE(2, 6, 6, 40), TG_SHAPE(40, 1, 3, 3), 2, 1, 40),
                      plain(TG_SHAPE(1, 3, 3, 36), TG_SHAPE(36, 18, 3, 3), 1, 1, 2),
                      plain(TG_SHAPE(1, 3, 3, 32), TG_SHAPE(32, 4, 3, 3), 1, 1, 8),
                      plain(TG_SHAPE(1, 3, 3, 12), TG_SHAPE(24, 1, 3, 3), 1, 1, 12),
                      plain(TG_SHAPE(0, 4, 4, 3), TG_SHAPE(5, 3, 3, 3), 1, 1, 1)};
    for (int i = 0; i < TG_COUNT_OF(layers); i++) {
        layers[i].has_epilogue = true;
        check_layer(&layers[i], (uint64_t)i);
    }
}

TEST(transposed_layers_in_single_and_half_precision) {
    layer layers[] = {plain(TG_SHAPE(1, 32, 32, 1), TG_SHAPE(1, 1, 3, 3), 1, 0, 1),
                      plain(TG_SHAPE(5, 5, 5, 1), TG_SHAPE(1, 1, 3, 3), 2, 1, 1),
                      plain(TG_SHAPE(1, 5, 5, 4), TG_SHAPE(4, 4, 3, 3), 2, 1, 1),
                      plain(TG_SHAPE(1, 5, 5, 4), TG_SHAPE(4, 4, 3, 3), 1, 0, 2),
                      plain(TG_SHAPE(2, 2, 2, 32), TG_SHAPE(32, 32, 1, 1), 1, 0, 1)};
    layers[1].attributes.output_padding[0] = layers[2].attributes.output_padding[1] = 1;
    layers[2].attributes.dilation[0] = layers[3].attributes.dilation[1] = 2;
    for (int i = 0; i < 2 * TG_COUNT_OF(layers); i++) {
        layer l = layers[i / 2];
        l.transposed = true;
        l.type = i % 2 ? TG_F16 : TG_F32;
        l.computed_weight = i % 2;
        check_layer(&l, (uint64_t)i);
    }
}

/* A layer with a bias, a batch norm, and then a product with another input, whose gradient the norm sums. */
enum { NORM_BIAS = 2, FACTOR, GAIN, OFFSET, RUNNING_MEAN, RUNNING_VARIANCE, NORMED_INPUTS };
typedef struct normed_layer {
    layer layer;
    bool is_frozen;
} normed_layer;

static void normed_reference(const double *const *inputs, double *out, const void *context) {
    const normed_layer *n = context;
    const tg_shape result = result_shape(&n->layer);
    const int64_t channels = result.size[result.rank - 1];
    const int64_t count = tg_shape_count(&result);
    const double share = (double)channels / (double)count;
    reference(inputs, out, &n->layer);
    for (int64_t c = 0; c < channels; c++) {
        double mean = n->is_frozen ? inputs[RUNNING_MEAN][c] : 0;
        double variance = n->is_frozen ? pow(inputs[RUNNING_VARIANCE][c], 2) : 0;
        for (int64_t i = c; i < count; i += channels) out[i] += inputs[NORM_BIAS][c];
        for (int64_t i = c; !n->is_frozen && i < count; i += channels) mean += out[i] * share;
        for (int64_t i = c; !n->is_frozen && i < count; i += channels)
            variance += pow(out[i] - mean, 2) * share;
        for (int64_t i = c; i < count; i += channels)
            out[i] = ((out[i] - mean) / sqrt(variance + 0.5) * inputs[GAIN][c] + inputs[OFFSET][c]) *
                     inputs[FACTOR][i];
    }
}

static tg_value build_normed(tg_graph *graph, const tg_value *inputs, const void *context) {
    const normed_layer *n = context;
    const tg_value variance = tg_multiply(graph, inputs[RUNNING_VARIANCE], inputs[RUNNING_VARIANCE]);
    const tg_value y = tg_add(graph, build(graph, inputs, &n->layer), inputs[NORM_BIAS]);
    const tg_outputs normed = tg_batch_norm(
        graph, y, inputs[GAIN], inputs[OFFSET], n->is_frozen ? inputs[RUNNING_MEAN] : TG_NO_VALUE,
        n->is_frozen ? variance : TG_NO_VALUE,
        &(tg_batch_norm_attributes){.epsilon = 0.5F, .training = !n->is_frozen});
    return tg_multiply(graph, normed.at[0], inputs[FACTOR]);
}

/* A frozen norm is folded into the weight, and a training one's sums are taken in its neighbours' vertices.
 */
TEST(random_layers_before_a_batch_norm) {
    tg_random random = {.key = 2};
    for (uint64_t checked = 0; checked < 32;) {
        normed_layer n = {random_layer(&random, checked % 2), checked / 2 % 2};
        n.layer.has_epilogue = false;
        if (!n.is_frozen) n.layer.x.size[0] += 6;
        const tg_shape result = result_shape(&n.layer);
        if (!tg_shape_is_valid(&result) || tg_shape_count(&result) == 0 || tg_shape_count(&result) > 8000)
            continue;
        const tg_role role = n.is_frozen ? TG_ROLE_BUFFER : TG_ROLE_PARAMETER;
        const check_input each = {TG_F32, TG_SHAPE(result.size[result.rank - 1]), .role = role};
        const check_input statistic = {TG_F32, each.shape, .role = TG_ROLE_BUFFER};
        check_graph(&(graph_case){{{TG_F32, n.layer.x, .data = NULL},
                                   {TG_F32, n.layer.weight, .role = role},
                                   each,
                                   {TG_F32, result, .data = NULL},
                                   each,
                                   each,
                                   statistic,
                                   statistic},
                                  NORMED_INPUTS,
                                  build_normed,
                                  normed_reference,
                                  &n,
                                  .seed = checked++});
    }
}

static tg_value add_layer(tg_graph *graph, const layer *l) {
    tg_graph_init(graph, 1);
    const tg_value x = tg_graph_source(graph, TG_ROLE_INPUT, "x", l->type, &l->x);
    const tg_value weight = tg_graph_source(graph, TG_ROLE_PARAMETER, "w", TG_F32, &l->weight);
    return tg_conv(graph, x, weight, &l->attributes);
}

/* Of the forward pass. */
static tg_conv_method method_of(layer l, const tg_target *target) {
    tg_graph graph;
    const tg_value y = add_layer(&graph, &l);
    const tg_node *node = tg_graph_info(&graph, y)->producer;
    node = tg_graph_info(&graph, node->op->prepare(&graph, node, target))->producer;
    tg_tiling tiling;
    tg_tiling_describe(&graph, node, target, &tiling);
    tg_graph_release(&graph);
    return ((const tg_conv_arguments *)tiling.arguments)->method;
}

TEST(winograd_is_chosen_where_it_saves_work) {
    layer l = plain(TG_SHAPE(1, 8, 11, 16), TG_SHAPE(16, 16, 3, 3), 1, 1, 1);
    const tg_target one_tile = eager_target(1);
    assert_int_equal(method_of(l, &one_tile), TG_CONV_WINOGRAD);
    assert_int_equal(method_of(plain(TG_SHAPE(1, 8, 11, 1), TG_SHAPE(16, 1, 3, 3), 1, 1, 1), &one_tile),
                     TG_CONV_DIRECT);
    assert_int_equal(method_of(plain(TG_SHAPE(1, 1, 1, 16), l.weight, 1, 1, 1), &one_tile), TG_CONV_DIRECT);
    tg_target small_tile = one_tile;
    small_tile.tile_bytes = 256 << 10;
    assert_int_equal(method_of(l, &small_tile), TG_CONV_DIRECT);
    l.has_epilogue = true;
    check_layer(&l, 1);
    l.transposed = true;
    l.has_epilogue = false;
    check_layer(&l, 2);
}

static void assert_refused(layer l, tg_status status, const char *fragment) {
    tg_graph graph;
    assert_int_equal(add_layer(&graph, &l), TG_NO_VALUE);
    assert_fails(graph.status, status, fragment);
    tg_graph_release(&graph);
}

TEST(bad_layers_are_refused) {
    const tg_shape x = TG_SHAPE(1, 5, 5, 4);
    const tg_shape weight = TG_SHAPE(6, 4, 3, 3);
    assert_refused(plain(x, TG_SHAPE(6, 4, 3), 1, 0, 1), TG_INVALID, "of one rank");
    assert_refused(plain(x, TG_SHAPE(6, 3, 3, 3), 1, 0, 1), TG_INVALID,
                   "takes 3 channels, but its input has 4");
    assert_refused(plain(x, TG_SHAPE(6, 4, 0, 3), 1, 0, 1), TG_INVALID, "is empty");
    assert_refused(plain(x, TG_SHAPE(6, 4, 3, 6), 1, 0, 1), TG_INVALID, "no output in spatial dimension 1");
    assert_refused(plain(x, weight, 1, 0, 4), TG_INVALID, "cannot have 4 groups");
    assert_refused(plain(x, weight, 1, 0, 0), TG_INVALID, "cannot have 0 groups");
    assert_refused(plain(x, weight, 0, 0, 1), TG_INVALID, "stride and dilation");
    assert_refused(plain(x, weight, INT64_MAX, 0, 1), TG_INVALID, "stride and dilation");
    assert_refused(plain(x, weight, 1, INT64_MIN, 1), TG_INVALID, "out of range");
    assert_refused(plain(x, weight, 1, 1 << 30, 1), TG_INVALID, "too large");
    layer integers = plain(x, weight, 1, 0, 1);
    integers.type = TG_I32;
    assert_refused(integers, TG_UNSUPPORTED, "real values");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_layers),
        cmocka_unit_test(strided_layers_of_one_tap),
        cmocka_unit_test(common_layers),
        cmocka_unit_test(random_layers_before_a_batch_norm),
        cmocka_unit_test(transposed_layers_in_single_and_half_precision),
        cmocka_unit_test(winograd_is_chosen_where_it_saves_work),
        cmocka_unit_test(bad_layers_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
