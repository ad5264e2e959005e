/* The builder, and a model's weights and modes. */
#include <math.h>

#include "graph/ops/norm.h"
#include "tests/network/networks.h"
#include "tests/support/scratch.h"

static tg_model *small_model(void) {
    tg_network *network = new_network(17, TG_SHAPE(TG_SIZE_BATCH, 3));
    add_weight(network, "fc.weight", TG_SHAPE(3, 4));
    const char *vectors[] = {"bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"};
    for (int i = 0; i < TG_COUNT_OF(vectors); i++) add_weight(network, vectors[i], TG_SHAPE(4));
    LINES(network, "a = MatMul x fc.weight",
          "b = BatchNormalization a bn.weight bn.bias bn.running_mean bn.running_var", "y = Dropout b");
    return finish(network);
}

static float *elements(tg_model *model, int32_t index) {
    tg_array array;
    assert_ok(tg_model_weight(model, index, &array));
    return array.data;
}

TEST(the_first_failure_sticks) {
    tg_network *network = new_network(17, TG_SHAPE(2));
    assert_fails(add_line(network, "y = Relu z", (tg_attribute){0}), TG_INVALID, "its input 'z'");
    assert_fails(tg_network_create(10, &(tg_network *){NULL}), TG_UNSUPPORTED, "opset 10");
    assert_fails(tg_network_add_output(network, "x"), TG_INVALID, "its input 'z'");
    tg_model *model = NULL;
    assert_fails(tg_model_create(network, NULL, &model), TG_INVALID, "its input 'z'");
    assert_null(model);
    assert_fails(tg_model_create(NULL, NULL, &model), TG_INVALID, "NULL");
}

TEST(bad_networks_are_refused) {
    static const struct {
        const char *lines[4];
        tg_status status;
        const char *message;
    } cases[] = {
        {{"y = Relu x", "y = Relu x"}, TG_INVALID, "two values are called 'y'"},
        {{"z = Relu x"}, TG_INVALID, "nothing gives the output 'y'"},
        {{"y = Add x"}, TG_INVALID, "lacks its input 2"},
        {{"y = Relu x x"}, TG_INVALID, "takes at most 1"},
        {{"a = Scan x", "b = Loop a", "y = Scan b"},
         TG_UNSUPPORTED,
         "Scan (nodes 'a', 'y'); Loop (node 'b')"},
    };
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        tg_network *network = new_network(17, TG_SHAPE(2));
        add_lines(network, cases[i].lines);
        tg_network_add_output(network, "y");
        assert_fails(tg_model_create(network, NULL, &(tg_model *){NULL}), cases[i].status, cases[i].message);
    }
}

TEST(a_shape_error_names_its_node_and_layer) {
    tg_network *network = new_network(17, TG_SHAPE(TG_SIZE_BATCH, 3));
    add_weight(network, "fc.weight", TG_SHAPE(5, 4));
    LINES(network, "y = MatMul x fc.weight");
    tg_model *model = finish(network);
    tg_graph graph;
    assert_fails(build(model, TG_MODE_INFERENCE, 2, &graph), TG_INVALID,
                 "MatMul node 'y': layer fc: cannot multiply");
    tg_graph_release(&graph);
    tg_model_destroy(model);
}

TEST(a_weight_depends_on_its_name_and_the_seed_alone) {
    enum { COUNT = 20000 };
    tg_model *models[3];
    for (int i = 0; i < 3; i++) {
        tg_network *network = new_network(17, TG_SHAPE(COUNT));
        add_weight(network, i == 1 ? "b" : "a", TG_SHAPE(COUNT));
        add_weight(network, i == 1 ? "a" : "b", TG_SHAPE(COUNT));
        tg_network_add_output(network, "x");
        tg_model_options options;
        tg_model_options_init(&options);
        options.seed = i == 2;
        assert_ok(tg_model_create(network, &options, &models[i]));
    }
    assert_null(tg_model_find_weight(models[0], "a")->variable->data);
    const float *a = elements(models[0], 0);
    assert_memory_equal(a, elements(models[1], 1), COUNT * sizeof(float));
    assert_memory_not_equal(a, elements(models[0], 1), COUNT * sizeof(float));
    assert_memory_not_equal(a, elements(models[2], 0), COUNT * sizeof(float));
    double squares = 0;
    for (int i = 0; i < COUNT; i++) {
        assert_true(a[i] >= 0.5F && a[i] <= 1.5F);
        squares += (a[i] - 1.0) * (a[i] - 1.0);
    }
    assert_true(fabs(squares / COUNT - 1.0 / 12) < 0.003);
    for (int i = 0; i < 3; i++) tg_model_destroy(models[i]);
}

static void check_modes(tg_model *model, tg_mode mode, bool uses_batch, const char *operators) {
    tg_graph graph;
    assert_ok(build(model, mode, 5, &graph));
    assert_string_equal(operators_of(&graph).text, operators);
    const tg_node *norm = find_node(&graph, &tg_op_batch_norm);
    assert_int_equal(((const tg_batch_norm_attributes *)norm->attributes)->training, uses_batch);
    assert_int_equal(tg_graph_info(&graph, norm->inputs[1])->role,
                     uses_batch ? TG_ROLE_PARAMETER : TG_ROLE_BUFFER);
    assert_int_equal(tg_graph_info(&graph, norm->inputs[3])->role, TG_ROLE_BUFFER);
    tg_graph_release(&graph);
}

TEST(batch_norm_and_dropout_follow_the_mode) {
    tg_model *model = small_model();
    check_modes(model, TG_MODE_TRAINING, true, "matmul batch_norm dropout ");
    check_modes(model, TG_MODE_EVALUATION, false, "matmul batch_norm ");
    check_modes(model, TG_MODE_INFERENCE, false, "matmul batch_norm ");
    assert_fails(tg_model_set_trained(model, "conv*", false), TG_INVALID, "matches no weight");
    assert_ok(tg_model_set_trained(model, "bn.*", false));
    check_modes(model, TG_MODE_TRAINING, false, "matmul batch_norm dropout ");
    assert_true(tg_model_weight_is_trained(model, 0));
    assert_false(tg_model_weight_is_trained(model, 1));
    tg_model_destroy(model);
}

TEST(loading_takes_all_of_a_file_or_nothing) {
    const char *path = "weights.safetensors";
    tg_model *model = small_model();
    float first = elements(model, 0)[0];
    double numbers[12] = {7, 8, 9};
    tg_array arrays[6] = {[5] = {"bn.num_batches_tracked", TG_I64, {0}, numbers}};
    for (int i = 0; i < 5; i++)
        arrays[i] =
            (tg_array){tg_model_weight_name(model, i), TG_F64, model->weights.items[i]->shape, numbers};
    const struct {
        int index;
        tg_array array;
        const char *message;
    } faults[] = {
        {4, {"other", TG_F32, {0}, numbers}, "it lacks bn.running_var; the model has no other"},
        {4,
         {"bn.running_var", TG_F32, TG_SHAPE(2, 2), numbers},
         "has the shape [2, 2], but the model's is [4]"},
        {4, {"bn.running_var", TG_I32, TG_SHAPE(4), numbers}, "is int32"},
        {4, {"bn.running_var", TG_F64, TG_SHAPE(4), (double[]){0, 0, 1e300, 0}}, "in row 2, which overflows"},
    };
    for (int i = 0; i < TG_COUNT_OF(faults); i++) {
        tg_array faulty[6];
        memcpy(faulty, arrays, sizeof arrays);
        faulty[faults[i].index] = faults[i].array;
        assert_ok(tg_arrays_save(path, faulty, 6, NULL, 0));
        assert_fails(tg_model_load(model, path), TG_INVALID, faults[i].message);
        assert_true(elements(model, 0)[0] == first);
    }
    assert_ok(tg_arrays_save(path, arrays, 6, NULL, 0));
    assert_ok(tg_model_load(model, path));
    assert_ok(tg_model_save(model, path));
    tg_model *other = small_model();
    assert_ok(tg_model_load(other, path));
    for (int i = 0; i < 5; i++) assert_true(elements(other, i)[1] == 8);
    assert_fails(tg_model_save(model, "weights.pt"), TG_INVALID, ".safetensors, .npz or .onnx");
    tg_model_destroy(other);
    tg_model_destroy(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_failure_sticks),
        cmocka_unit_test(bad_networks_are_refused),
        cmocka_unit_test(a_shape_error_names_its_node_and_layer),
        cmocka_unit_test(a_weight_depends_on_its_name_and_the_seed_alone),
        cmocka_unit_test(batch_norm_and_dropout_follow_the_mode),
        cmocka_unit_test(loading_takes_all_of_a_file_or_nothing),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
