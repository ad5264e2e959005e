/* The built-in models. */
#include <math.h>
#include <zlib.h>

#include "frontend/layers/internal_kinds.h"
#include "frontend/models/builtin.h"
#include "frontend/models/builtin_trees.h"
#include "frontend/network/model.h"
#include "frontend/network/opsets.h"
#include "graph/ops/attention.h"
#include "tests/layers/trees.h"

static tg_model *open_model(const char *name, uint64_t seed) {
    tg_model *model = NULL;
    assert_ok(tg_model_open(name, seed, &model));
    return model;
}

static const tg_weight *weight_of(tg_model *model, const char *name) {
    tg_weight *weight = tg_model_find_weight(model, name);
    assert_non_null(weight);
    assert_ok(tg_model_materialize(model, weight));
    return weight;
}

static int64_t parameter_count(const tg_model *model) {
    int64_t count = 0;
    for (int32_t i = 0; i < model->weights.count; i++)
        if (tg_model_weight_is_trained(model, i)) count += tg_shape_count(&model->weights.items[i]->shape);
    return count;
}

/* From PyTorch: the number of parameters' elements, and over the state dict without its counters,
 * sum(zlib.crc32(f"{key} {list(value.shape)}".encode())) % 2**32. */
static const struct {
    const char *name;
    int64_t parameters;
    uint32_t names_and_shapes;
    tg_loss_kind loss;
    tg_optimizer_kind optimizer;
    int64_t batch;
    tg_shape input, output; /* for a batch of 2 */
} workloads[] = {
    {"tiny", 110, 0x12c31b7d, TG_LOSS_CROSS_ENTROPY, TG_OPTIMIZER_SGD, 1, {2, {2, 10}}, {2, {2, 10}}},
    {"mlp",
     669706,
     0x9c11179e,
     TG_LOSS_CROSS_ENTROPY,
     TG_OPTIMIZER_ADAMW,
     128,
     {4, {2, 1, 28, 28}},
     {2, {2, 10}}},
    {"cnn",
     421738,
     0xd02c67d4,
     TG_LOSS_CROSS_ENTROPY,
     TG_OPTIMIZER_SGD,
     64,
     {4, {2, 1, 28, 28}},
     {2, {2, 10}}},
    {"resnet20",
     272474,
     0x784551e6,
     TG_LOSS_CROSS_ENTROPY,
     TG_OPTIMIZER_SGD,
     64,
     {4, {2, 3, 32, 32}},
     {2, {2, 10}}},
    {"unet",
     62993,
     0x62be0a6a,
     TG_LOSS_MSE,
     TG_OPTIMIZER_ADAMW,
     32,
     {4, {2, 1, 28, 28}},
     {4, {2, 1, 28, 28}}},
    {"gpt",
     3257856,
     0x7f217a16,
     TG_LOSS_CROSS_ENTROPY,
     TG_OPTIMIZER_ADAMW,
     8,
     {2, {2, 128}},
     {3, {2, 128, 256}}},
};

TEST(weights_and_defaults_are_those_of_pytorch) {
    for (int i = 0; i < TG_COUNT_OF(workloads); i++) {
        tg_model *model = open_model(workloads[i].name, 0);
        uint32_t sum = 0;
        for (int32_t w = 0; w < model->weights.count; w++) {
            char text[300];
            const tg_weight *weight = model->weights.items[w];
            int length =
                snprintf(text, sizeof text, "%s %s", weight->name, tg_shape_text(&weight->shape).text);
            sum += (uint32_t)crc32(0, (const Bytef *)text, (uInt)length);
        }
        assert_int_equal(sum, workloads[i].names_and_shapes);
        assert_int_equal(parameter_count(model), workloads[i].parameters);
        tg_optimizer optimizer;
        tg_model_default_optimizer(model, &optimizer);
        bool is_sgd = workloads[i].optimizer == TG_OPTIMIZER_SGD;
        assert_int_equal(optimizer.kind, workloads[i].optimizer);
        assert_true(optimizer.learning_rate == (is_sgd ? 0.01 : 0.001) &&
                    optimizer.momentum == (is_sgd ? 0.9 : 0));
        assert_true(model->has_loss && model->loss == workloads[i].loss);
        assert_int_equal(tg_model_default_batch(model), workloads[i].batch);
        tg_model_destroy(model);
    }
}

static void build(const char *name, tg_graph *out_graph) {
    tg_model *model = open_model(name, 0);
    tg_graph_init(out_graph, 1);
    assert_ok(tg_model_build(model, &(tg_build){TG_MODE_TRAINING, .micro_batch = 2}, out_graph));
    for (int32_t i = 0; i < model->weights.count; i++) assert_null(model->weights.items[i]->variable->data);
    tg_model_destroy(model);
}

TEST(inputs_and_outputs_are_those_of_pytorch) {
    for (int i = 0; i < TG_COUNT_OF(workloads); i++) {
        tg_graph graph;
        build(workloads[i].name, &graph);
        assert_string_equal(tg_graph_info(&graph, 0)->name, "x");
        assert_int_equal(tg_graph_type(&graph, 0), strcmp(workloads[i].name, "gpt") == 0 ? TG_I64 : TG_F32);
        assert_shape(tg_graph_shape(&graph, 0), workloads[i].input);
        assert_shape(tg_graph_shape(&graph, graph.results.items[0].value), workloads[i].output);
        tg_graph_release(&graph);
    }
}

TEST(attention_is_fused_and_layers_have_the_names_of_pytorch) {
    tg_graph graph;
    build("gpt:layers=2", &graph);
    int fused = 0;
    for (int32_t n = 0; n < graph.nodes.count; n++) {
        const tg_node *node = graph.nodes.items[n];
        if (node->op != &tg_op_attention) continue;
        const tg_attention_attributes *attributes = node->attributes;
        assert_true(attributes->order == TG_ATTENTION_PACKED && attributes->causal);
        assert_string_equal(tg_graph_info(&graph, node->inputs[0])->producer->layer,
                            fused++ ? "blocks.1.qkv" : "blocks.0.qkv");
    }
    assert_int_equal(fused, 2);
    tg_graph_release(&graph);
}

/* Its mean is 0 and its spread as given, to a few percent; and for a bound other than 0, it fills that range.
 */
static void assert_drawn(const tg_weight *weight, double deviation, double bound) {
    int64_t count = tg_shape_count(&weight->shape);
    double sum = 0;
    double squares = 0;
    double largest = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += weight->variable->data[i];
        squares += (double)weight->variable->data[i] * weight->variable->data[i];
        largest = fmax(largest, fabsf(weight->variable->data[i]));
    }
    assert_true(fabs(sum / (double)count) < 0.15 * deviation);
    assert_true(fabs(sqrt(squares / (double)count) / deviation - 1) < 0.07);
    assert_true(bound ? largest <= bound && largest > 0.95 * bound : largest > 3 * deviation);
}

static void assert_uniform(tg_model *model, const char *name, double fan_in) {
    assert_drawn(weight_of(model, name), 1 / sqrt(3 * fan_in), 1 / sqrt(fan_in));
}

TEST(weights_are_drawn_as_pytorch_draws_them) {
    tg_model *model = open_model("gpt", 1);
    assert_drawn(weight_of(model, "tokens.weight"), 0.02, 0);
    assert_drawn(weight_of(model, "positions"), 0.02, 0);
    assert_uniform(model, "blocks.0.qkv.bias", 256);
    assert_uniform(model, "blocks.3.down.weight", 1024);
    assert_true(weight_of(model, "blocks.1.qkv.bias")->variable->data[0] !=
                weight_of(model, "blocks.0.qkv.bias")->variable->data[0]);
    assert_true(weight_of(model, "norm.weight")->variable->data[9] == 1 &&
                weight_of(model, "norm.bias")->variable->data[9] == 0);
    tg_model_destroy(model);
    model = open_model("unet", 1);
    assert_uniform(model, "up2.0.weight", 64 * 3 * 3);
    assert_uniform(model, "up2.3.weight", 16 * 4 * 4);
    assert_true(weight_of(model, "up1.1.running_var")->variable->data[3] == 1);
    assert_true(weight_of(model, "up1.1.running_mean")->variable->data[3] == 0);
    tg_model_destroy(model);
}

TEST(sizes_change_the_model) {
    tg_model *model = open_model("mlp:layers=3,width=20", 0);
    assert_int_equal(parameter_count(model), 785 * 20 + 2 * 21 * 20 + 21 * 10);
    tg_model_destroy(model);
    static const struct {
        const char *name;
        tg_shape output;
    } sized[] = {{"tiny:width=3,classes=5", {2, {2, 5}}},
                 {"cnn:width=4,image=13,channels=3,classes=7", {2, {2, 7}}},
                 {"resnet20:layers=8,width=4,image=9", {2, {2, 10}}},
                 {"unet:width=2,image=12,channels=3", {4, {2, 3, 12, 12}}},
                 {"gpt:layers=1,width=6,heads=2,context=5,classes=9", {3, {2, 5, 9}}},
                 {"gpt:layers=48,width=8192,heads=64", {3, {2, 128, 256}}} /* 150 GB, never allocated */};
    for (int i = 0; i < TG_COUNT_OF(sized); i++) {
        tg_graph graph;
        build(sized[i].name, &graph);
        assert_shape(tg_graph_shape(&graph, graph.results.items[0].value), sized[i].output);
        tg_graph_release(&graph);
    }
}

TEST(bad_names_and_sizes_are_explained) {
    static const char *const cases[][2] = {
        {"mlp:heads=2", "there is no size 'heads'; the sizes and their defaults are mlp:layers=2,width=512"},
        {"mlp:", "there is no size ''"},
        {"mlp:width=8,", "there is no size ''"},
        {"mlp:width", "width must be a whole number from 1 to"},
        {"mlp:width=0", "whole number"},
        {"mlp:width=-4", "whole number"},
        {"mlp:width=4k", "whole number"},
        {"mlp:layers=99999999999999999999999", "whole number"},
        {"mlp:width=4,width=4", "given twice"},
        {"gpt:width=10", "gpt:width=10: width (10) must be a multiple of heads (4)"},
        {"resnet20:layers=21", "6n + 2"},
        {"unet:image=30", "multiple of 4"},
        {"cnn:width=262144,image=8192", "out of range"},
        {"mlp2", "those are tiny, mlp"},
    };
    tg_model *model = NULL;
    for (int i = 0; i < TG_COUNT_OF(cases); i++)
        assert_fails(tg_builtin_open(cases[i][0], 0, &model), TG_INVALID, cases[i][1]);
    assert_true(tg_builtin_exists("gpt:anything") && !tg_builtin_exists("gpt.onnx") &&
                !tg_builtin_exists(""));
    for (const tg_builtin *builtin = tg_builtins; builtin->name; builtin++)
        assert_non_null(strstr(TG_BUILTIN_NAMES, builtin->name));
}

static int32_t opset_of(tg_layer *tree) {
    tg_model *model = NULL;
    assert_ok(tg_layer_make_model(tree, ZEROS(1, 4), NULL, &model));
    int32_t opset = tg_network_opset(model->network);
    tg_model_destroy(model);
    tg_layer_release(tree);
    return opset;
}

TEST(a_tree_has_the_oldest_opset_with_all_its_operators) {
    tg_layer *activated = tg_layer_linear(4, 4);
    assert_ok(tg_layer_set_attr(activated, &TG_TEXT("activation", "Swish")));
    assert_int_equal(opset_of(activated), 24);
    assert_int_equal(opset_of(tg_layer_relu()), 21);
    assert_int_equal(opset_of(tg_layer_rms_norm(4)), 23);
    assert_int_equal(opset_of(CHAIN(tg_layer_operator("Swish", NULL, 0, NULL, 0), tg_layer_rms_norm(4))), 24);
}

/* With queries of zeros, attention gives the mean of the values that the mask leaves. */
static void assert_attends(tg_layer *last, const tg_array *mask, float mean) {
    tg_layer *inputs[] = {tg_layer_constant(ZEROS(1, 1, 1, 1)), tg_layer_identity(), tg_layer_identity(),
                          tg_layer_constant(mask)};
    tg_layer *tree = CHAIN(tg_layer_operator("Attention", NULL, 0, inputs, 4), last);
    tg_array y;
    assert_ok(tg_layer_predict(tree, REALS(TG_SHAPE(1, 1, 3, 1), 30, 40, 80), &y));
    assert_close(&y, REALS(TG_SHAPE(1, 1, 1, 1), mean), 1e-4);
    tg_array_release(&y);
    tg_layer_release(tree);
}

TEST(a_mask_means_the_same_whichever_opset_the_other_layers_need) {
    const char *const activations[] = {"Relu", "Swish"}; /* both leave large numbers as they are */
    for (int i = 0; i < 2; i++) {
        assert_attends(tg_layer_operator(activations[i], NULL, 0, NULL, 0), ZEROS(1, 1), 50);
        assert_attends(tg_layer_operator(activations[i], NULL, 0, NULL, 0), ZEROS(1, 2), 35);
        assert_attends(tg_layer_operator(activations[i], NULL, 0, NULL, 0), ZEROS(1, 3), 50);
        assert_attends(tg_layer_operator(activations[i], NULL, 0, NULL, 0),
                       &(tg_array){.type = TG_F32, .data = &(float){0}}, 50);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tree_has_the_oldest_opset_with_all_its_operators),
        cmocka_unit_test(a_mask_means_the_same_whichever_opset_the_other_layers_need),
        cmocka_unit_test(weights_and_defaults_are_those_of_pytorch),
        cmocka_unit_test(inputs_and_outputs_are_those_of_pytorch),
        cmocka_unit_test(attention_is_fused_and_layers_have_the_names_of_pytorch),
        cmocka_unit_test(weights_are_drawn_as_pytorch_draws_them),
        cmocka_unit_test(sizes_change_the_model),
        cmocka_unit_test(bad_names_and_sizes_are_explained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
