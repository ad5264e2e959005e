#include "graph/ops/arithmetic.h"

#include "graph/ops/logic.h"
#include "graph/ops/pointwise.h"
#include "graph/ops/unary.h"
#include "kernels/binary.h"
#include "kernels/integer.h"

TG_GRADIENT_STEP(divisor_gradient, 4);
TG_GRADIENT_STEP(modulo_gradient, 34);
TG_GRADIENT_STEP(fmod_gradient, 5);
TG_GRADIENT_STEP(maximum_gradient, 4);
TG_GRADIENT_STEP(clip_gradient, 4);
TG_GRADIENT_STEP(open_clip_gradient, 4);
TG_GRADIENT_STEP(clip_low_gradient, 4);
TG_GRADIENT_STEP(clip_high_gradient, 4);
TG_GRADIENT_STEP(prelu_gradient, 4);
TG_GRADIENT_STEP(prelu_slope_gradient, 3);
static const tg_op gate_op =
    TG_POINTWISE(gate, NULL, TG_FUSES_AS_GATE, .real = &tg_kernel_gate, .operations = 2);

static tg_value add_gradient(tg_backward *backward, int input) {
    return tg_gradient_for_input(backward, input, backward->of_output[0]);
}

static tg_value subtract_gradient(tg_backward *backward, int input) {
    tg_value gradient = add_gradient(backward, input);
    return input == 0 ? gradient : tg_negate(backward->graph, gradient);
}

static tg_value multiply_gradient(tg_backward *backward, int input) {
    tg_value other = backward->node->inputs[1 - input];
    return tg_gradient_for_input(backward, input,
                                 tg_multiply(backward->graph, backward->of_output[0], other));
}

static tg_value divide_gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    tg_value gradient = backward->of_output[0];
    return tg_gradient_for_input(backward, input,
                                 input == 0 ? tg_divide(graph, gradient, node->inputs[1])
                                            : TG_APPLY(graph, &divisor_gradient_op, NULL, gradient,
                                                       node->outputs[0], node->inputs[1]));
}

/* Applies a step that takes the result's gradient and then all of the node's inputs. */
static tg_value by_step(tg_backward *backward, int input, const tg_op *step) {
    const tg_node *node = backward->node;
    const tg_value inputs[] = {backward->of_output[0], node->inputs[0], node->inputs[1], node->inputs[2]};
    return tg_gradient_for_input(
        backward, input, tg_graph_add(backward->graph, step, NULL, inputs, node->input_count + 1).at[0]);
}

static tg_value modulo_gradient(tg_backward *backward, int input) {
    return input == 0 ? add_gradient(backward, input) : by_step(backward, input, &modulo_gradient_op);
}

static tg_value fmod_gradient(tg_backward *backward, int input) {
    return input == 0 ? add_gradient(backward, input) : by_step(backward, input, &fmod_gradient_op);
}

/* The gradient reaches an input where input `larger` is not the smaller of the two. */
static tg_value extreme_gradient(tg_backward *backward, int input, int larger) {
    const tg_value *inputs = backward->node->inputs;
    return tg_gradient_for_input(backward, input,
                                 TG_APPLY(backward->graph, &maximum_gradient_op, NULL, backward->of_output[0],
                                          inputs[larger], inputs[1 - larger]));
}

static tg_value maximum_gradient(tg_backward *backward, int input) {
    return extreme_gradient(backward, input, input);
}

static tg_value minimum_gradient(tg_backward *backward, int input) {
    return extreme_gradient(backward, input, 1 - input);
}

static tg_value clip_gradient(tg_backward *backward, int input) {
    const tg_op *steps[] = {&clip_gradient_op, &clip_low_gradient_op, &clip_high_gradient_op};
    return by_step(backward, input, steps[input]);
}

static tg_value open_clip_gradient(tg_backward *backward, int input) {
    return input == 0 ? by_step(backward, input, &open_clip_gradient_op) : clip_gradient(backward, input);
}

static tg_value prelu_gradient(tg_backward *backward, int input) {
    return by_step(backward, input, input == 0 ? &prelu_gradient_op : &prelu_slope_gradient_op);
}

tg_value tg_gate(tg_graph *graph, tg_value gradient, tg_value rectified) {
    const tg_node *producer = tg_graph_info(graph, gradient)->producer;
    tg_value gated = producer && producer->op->gate && producer->guard == graph->guard
                         ? producer->op->gate(graph, producer, rectified)
                         : TG_NO_VALUE;
    return gated != TG_NO_VALUE ? gated : TG_APPLY(graph, &gate_op, NULL, gradient, rectified);
}

/* Gating by the output lets the input be dropped, or never stored. */
static tg_value relu_gradient(tg_backward *backward, int input) {
    (void)input;
    return tg_gate(backward->graph, backward->of_output[0], backward->node->outputs[0]);
}

static tg_value affine_gradient(tg_backward *backward, int input) {
    (void)input;
    const tg_pointwise_arguments *constants = backward->node->attributes;
    return tg_affine(backward->graph, backward->of_output[0], constants->alpha, 0);
}

static tg_value factor_matters(const tg_demand *demand, int input) {
    tg_graph *graph = demand->graph;
    const tg_value other = demand->node->inputs[1 - input];
    if (!tg_live_can_depend_on(demand, 1 - input)) return TG_NO_VALUE;
    return tg_not(graph, tg_equal(graph, other, tg_graph_scalar(graph, tg_graph_type(graph, other), 0)));
}

/* The last arguments are the operations, and any other fields of its tg_pointwise. */
#define ARITHMETIC(name, fusion, ...)                                                                        \
    const tg_op tg_op_##name = TG_POINTWISE(name, name##_gradient, fusion, .real = &tg_kernel_##name,        \
                                            .integer = &tg_kernel_integer_##name, .operations = __VA_ARGS__)
#define BINARY(name, fusion, ...)                                                                            \
    tg_value tg_##name(tg_graph *graph, tg_value a, tg_value b) {                                            \
        return TG_APPLY(graph, &tg_op_##name, NULL, a, b);                                                   \
    }                                                                                                        \
    ARITHMETIC(name, fusion, __VA_ARGS__)

BINARY(add, TG_FUSES_AS_ADD, 2);
BINARY(subtract, TG_FUSES_AS_CALL, 2);
BINARY(multiply, TG_FUSES_AS_CALL, 2, .keeps_zeros = 3, .matters = factor_matters);
BINARY(divide, TG_FUSES_AS_CALL, 3, .poles = 1U << 1);
BINARY(modulo, TG_FUSES_AS_CALL, 28, .poles = 1U << 1);
BINARY(fmod, TG_FUSES_AS_CALL, 24, .poles = 1U << 1);
BINARY(maximum, TG_FUSES_AS_CALL, 2);
BINARY(minimum, TG_FUSES_AS_CALL, 2);
ARITHMETIC(clip, TG_FUSES_AS_CALL, 4);
static const tg_op open_clip_op =
    TG_POINTWISE(open_clip, open_clip_gradient, TG_FUSES_AS_CALL, .real = &tg_kernel_clip,
                 .integer = &tg_kernel_integer_clip, .operations = 4);
ARITHMETIC(relu, TG_FUSES_AS_RELU, 2);
ARITHMETIC(prelu, TG_FUSES_AS_CALL, 3);

/* A check joins no earlier node's vertex, so that its fault names its own origin. */
#define CHECK(name_)                                                                                         \
    static const tg_op name_##_op = {.name = #name_,                                                         \
                                     .attribute_bytes = sizeof(tg_pointwise_arguments),                      \
                                     .infer = tg_pointwise_infer,                                            \
                                     .tile = tg_pointwise_tile,                                              \
                                     .function =                                                             \
                                         &(const tg_pointwise){.integer = &tg_kernel_integer_##name_}}
CHECK(divisor);
CHECK(assertion);

const tg_op tg_op_affine =
    TG_POINTWISE(affine, affine_gradient, TG_FUSES_AS_CALL, .real = &tg_kernel_affine, .operations = 2);

static tg_value clip_by(tg_graph *graph, const tg_op *op, tg_value x, tg_value low, tg_value high) {
    if (low == TG_NO_VALUE) low = tg_lowest_value(graph, tg_graph_type(graph, x));
    if (high == TG_NO_VALUE) high = tg_highest_value(graph, tg_graph_type(graph, x));
    return TG_APPLY(graph, op, NULL, x, low, high);
}

tg_value tg_clip(tg_graph *graph, tg_value x, tg_value low, tg_value high) {
    return clip_by(graph, &tg_op_clip, x, low, high);
}

tg_value tg_clip_open(tg_graph *graph, tg_value x, tg_value low, tg_value high) {
    return clip_by(graph, &open_clip_op, x, low, high);
}

tg_value tg_divisor(tg_graph *graph, tg_value x) {
    return TG_APPLY(graph, &divisor_op, NULL, x);
}

tg_value tg_assertion(tg_graph *graph, tg_value x) {
    return TG_APPLY(graph, &assertion_op, NULL, x);
}

tg_value tg_relu(tg_graph *graph, tg_value x) {
    return TG_APPLY(graph, &tg_op_relu, NULL, x);
}

tg_value tg_prelu(tg_graph *graph, tg_value x, tg_value slope) {
    return TG_APPLY(graph, &tg_op_prelu, NULL, x, slope);
}

tg_value tg_affine(tg_graph *graph, tg_value x, float alpha, float beta) {
    tg_pointwise_arguments constants = {alpha, beta};
    return TG_APPLY(graph, &tg_op_affine, &constants, x);
}

static int cast_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out =
        (tg_signature){*(const tg_dtype *)node->attributes, *tg_graph_shape(graph, node->inputs[0]), false};
    return 1;
}

const tg_op tg_op_cast = {.name = "cast",
                          .attribute_bytes = sizeof(tg_dtype),
                          .infer = cast_infer,
                          .gradient = add_gradient,
                          .live = tg_live_broadcast,
                          .tile = tg_pointwise_tile_conversion,
                          .is_pointwise = true};

tg_value tg_cast(tg_graph *graph, tg_value x, tg_dtype type) {
    return tg_graph_type(graph, x) == type ? x : TG_APPLY(graph, &tg_op_cast, &type, x);
}
