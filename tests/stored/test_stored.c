/* The files beside this one were written by Tegula, and every later release must open them. Add a file when a
 * format gets a new version; never change one. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tegula/tegula.h"
#include "tests/support/check.h"
#include "tiles/target.h"

static const char *stored(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/tests/stored/%s", getenv("TEGULA_SOURCE"), name);
    return path;
}

static void assert_same_weights(tg_model *a, tg_model *b) {
    assert_int_equal(tg_model_weight_count(a), 2);
    for (int32_t w = 0; w < 2; w++) {
        tg_array first;
        tg_array second;
        assert_ok(tg_model_weight(a, w, &first));
        assert_ok(tg_model_weight(b, w, &second));
        assert_string_equal(first.name, second.name);
        assert_memory_equal(first.data, second.data, (size_t)tg_shape_count(&first.shape) * sizeof(float));
    }
}

/* The numbers that are expected here were read from the files with NumPy and the safetensors package. */
static float last_of(const tg_array *array) {
    float last = 0;
    assert_int_equal(array->type, TG_F32);
    memcpy(&last, (const float *)array->data + tg_shape_count(&array->shape) - 1, sizeof last);
    return last;
}

static float last_weight(tg_model *model, int32_t index) {
    tg_array weight;
    assert_ok(tg_model_weight(model, index, &weight));
    return last_of(&weight);
}

static float last_moment(tg_executor *executor, tg_moment moment) {
    float elements[6];
    assert_ok(tg_executor_read_moment(executor, "weight", moment, elements, 6));
    return elements[5];
}

TEST(one_run_left_the_same_weights_in_three_files) {
    tg_model *models[3] = {NULL};
    for (int i = 0; i < 2; i++) assert_ok(tg_model_open("tiny:width=3,classes=2", 10 + i, &models[i]));
    assert_ok(tg_model_open(stored("model.onnx"), 0, &models[2]));
    assert_ok(tg_model_load(models[0], stored("weights.safetensors")));
    tg_checkpoint *checkpoint = NULL;
    tg_executor *executor = NULL;
    assert_ok(tg_checkpoint_open(stored("checkpoint-1.safetensors"), &checkpoint));
    tg_optimizer adamw;
    tg_optimizer_init(&adamw, TG_OPTIMIZER_ADAMW);
    tg_options options;
    tg_options_init(&options);
    options.optimizer = &adamw;
    assert_ok(tg_executor_create(models[1], &options, NULL, &executor));
    assert_ok(tg_checkpoint_restore(checkpoint, executor));
    assert_int_equal(tg_executor_steps(executor), 3);
    assert_true(last_weight(models[1], 0) == 0.5493931F && last_weight(models[1], 1) == -0.012971203F);
    assert_true(last_moment(executor, TG_MOMENT_FIRST) == 0.02651234F);
    assert_true(last_moment(executor, TG_MOMENT_SECOND) == 0.00020630524F);
    const tg_options *saved = tg_checkpoint_options(checkpoint);
    assert_true(saved->micro_batch == 1 && saved->shuffle && saved->heads->kind == TG_LOSS_CROSS_ENTROPY);
    assert_true(saved->optimizer->kind == TG_OPTIMIZER_ADAMW && saved->optimizer->weight_decay == 0.01);
    assert_non_null(strstr(tg_checkpoint_note(checkpoint), "0.26489156"));
    assert_ok(tg_checkpoint_compare(checkpoint, executor));
    assert_same_weights(models[0], models[1]);
    assert_same_weights(models[0], models[2]);
    tg_executor_destroy(executor);
    tg_checkpoint_close(checkpoint);
    for (int i = 0; i < 3; i++) tg_model_destroy(models[i]);
}

static void assert_restored(const char *file, tg_optimizer_kind kind, const char *slot_name, float last) {
    tg_optimizer optimizer;
    tg_optimizer_init(&optimizer, kind);
    tg_options options;
    tg_options_init(&options);
    options.optimizer = &optimizer;
    tg_model *model = NULL;
    tg_executor *executor = NULL;
    assert_ok(tg_model_open("tiny:width=3,classes=2", 0, &model));
    assert_ok(tg_executor_create(model, &options, NULL, &executor));
    assert_ok(tg_executor_load_state(executor, stored(file)));
    tg_optimizer_state *state = tg_executor_optimizer_state(executor);
    tg_variable *slot = NULL;
    tg_array elements;
    assert_int_equal(tg_optimizer_state_steps(state, tg_model_variable(model, "bias")), 3);
    assert_ok(tg_optimizer_state_slot(state, tg_model_variable(model, "weight"), slot_name, &slot));
    assert_ok(tg_variable_read(slot, &elements));
    assert_true(last_of(&elements) == last);
    tg_executor_destroy(executor);
    tg_model_destroy(model);
}

TEST(both_versions_give_each_parameter_its_slots_and_steps) {
    assert_restored("checkpoint-1.safetensors", TG_OPTIMIZER_ADAMW, "first_moment", 0.02651234F);
    assert_restored("checkpoint-2.safetensors", TG_OPTIMIZER_RMSPROP, "momentum", 0.11379731F);
}

TEST(a_saved_executor_goes_on) {
    tg_model *model = NULL;
    tg_executor *executor = NULL;
    tg_dataset *data = NULL;
    float loss = NAN;
    assert_ok(tg_executor_load(stored("executor-checkpoint-1.safetensors"), NULL, &model, &executor));
    assert_true(last_weight(model, 0) == 0.54331106F && last_weight(model, 1) == -0.026022483F);
    assert_true(last_moment(executor, TG_MOMENT_FIRST) == 0.35769093F);
    assert_true(tg_executor_options(executor)->optimizer->momentum == 0.9);
    assert_ok(tg_executor_synthetic_data(executor, &data));
    assert_ok(tg_executor_set_data(executor, data, NULL));
    assert_ok(tg_executor_train(executor, 1, &loss));
    assert_true(loss > 0 && tg_executor_steps(executor) == 3);
    tg_executor_destroy(executor);
    tg_dataset_destroy(data);
    tg_model_destroy(model);
}

TEST(a_tree_gets_its_dimensions_back) {
    tg_layer *tree = tg_layer_chain(
        TG_LAYERS(tg_layer_linear(3, TG_INFER), tg_layer_dropout(0), tg_layer_linear(2, TG_INFER)));
    assert_ok(tg_layer_load(tree, stored("tree-1.safetensors")));
    assert_int_equal(tg_layer_maybe_param(tg_layer_child(tree, 0), "W")->shape.size[1], 4);
    assert_true(last_of(tg_layer_maybe_param(tg_layer_child(tree, 0), "W")) == 0.30337942F);
    assert_true(last_of(tg_layer_maybe_param(tg_layer_child(tree, 2), "b")) == 0.15703264F);
    tg_layer_release(tree);
}

TEST(a_tree_of_layers_that_are_alike_opens) {
    tg_layer *tree = tg_layer_clone(tg_layer_linear(2, TG_INFER), 3);
    assert_ok(tg_layer_load(tree, stored("tree-2.safetensors")));
    for (int32_t i = 0; i < 3; i++) {
        assert_int_equal(tg_layer_maybe_dim(tg_layer_child(tree, i), "nI"), 2);
        assert_true(last_of(tg_layer_maybe_param(tg_layer_child(tree, i), "b")) == (float)i);
    }
    tg_layer_release(tree);
}

TEST(outputs_schedules_costs_and_targets_open) {
    tg_dataset *outputs = NULL;
    assert_ok(tg_dataset_create(&outputs));
    assert_ok(tg_dataset_add_file(outputs, NULL, stored("outputs.npz")));
    assert_int_equal(tg_shape_count(&tg_dataset_find(outputs, "output")->shape), 16);
    assert_true(last_of(tg_dataset_find(outputs, "output")) == -0.33608034F);
    tg_dataset_destroy(outputs);

    tg_schedule_options options;
    tg_schedule_options_init(&options);
    tg_schedule *schedule = NULL;
    int32_t count = 0;
    assert_ok(tg_schedule_create(stored("schedule.csv"), &options, &schedule));
    const tg_action *actions = tg_schedule_actions(schedule, 1, &count);
    assert_true(count == 9 && actions[4].kind == TG_ACTION_WEIGHT_GRADIENT && actions[4].micro_batch == 0);
    tg_schedule_destroy(schedule);

    tg_costs *costs = NULL;
    assert_ok(tg_costs_read(stored("costs-1.json"), 1, &costs));
    assert_string_equal(tg_costs_name(costs, 1), "1");
    const tg_stage_cost *entries = tg_costs_entries(costs, &count);
    assert_true(count == 7 && entries[6].activation == 5632 && entries[6].kept == 0);
    assert_true(entries[5].forward == 0.001287 && entries[5].input_gradient == 0.0017625 &&
                entries[5].weight_gradient == 0.001231);
    tg_costs_destroy(costs);

    tg_target target;
    assert_ok(tg_target_load(NULL, stored("target-1.json"), &target));
    assert_int_equal(target.tile_count, 736);
    assert_string_equal(target.name, "half-mk2");
    assert_true(target.link_bandwidth == 16e9);
    assert_ok(tg_target_load(NULL, stored("target-2.json"), &target));
    assert_true(target.tensors_in_large_memory && target.tile_bytes == INT64_C(40000000000) / 108);
    assert_true(target.level_count == 2 && target.network[1].size == 16 &&
                target.network[0].bandwidth == 50e9);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_run_left_the_same_weights_in_three_files),
        cmocka_unit_test(both_versions_give_each_parameter_its_slots_and_steps),
        cmocka_unit_test(a_saved_executor_goes_on),
        cmocka_unit_test(a_tree_gets_its_dimensions_back),
        cmocka_unit_test(a_tree_of_layers_that_are_alike_opens),
        cmocka_unit_test(outputs_schedules_costs_and_targets_open)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
