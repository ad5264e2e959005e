/* Many programs on one state: what is compiled when, and that neither the cache nor an entry point changes a
 * bit. */
#include "runtime/executor/executor.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

enum { SCRIPT_LENGTH = 40 };

static void start(training *run, tg_optimizer *optimizer, int layout) {
    training_init(run, ROWS);
    run->options.optimizer = optimizer;
    run->options.devices = layout & 1 ? 2 : 1;
    run->options.replicas = layout & 2 ? 2 : 1;
    run->options.accumulate = layout ? 2 : 1;
    run->machine.exchange = layout & 4 ? TG_EXCHANGE_ISOLATED : TG_EXCHANGE_DIRECT;
    run->machine.target = layout & 4 ? "ipu-mk2" : NULL;
    run->machine.tile_count = layout & 4 ? 8 : 0;
    run->machine.chaos_seed = (uint64_t)layout;
}

/* What a run may do between its steps without changing them. */
static void disturb(training *run, tg_random *random) {
    tg_executor *other = NULL;
    tg_options options = run->options;
    options.mode = TG_MODE_EVALUATION;
    switch (tg_random_below(random, 6)) {
    case 0:
        assert_ok(tg_executor_evaluate(run->executor, run->data, &(tg_metrics)TG_METRICS_INIT));
        break;
    case 1:
        assert_ok(tg_executor_create(run->model, &options, NULL, &other));
        assert_ok(tg_executor_evaluate(other, run->data, &(tg_metrics)TG_METRICS_INIT));
        tg_executor_destroy(other);
        break;
    case 2:
        assert_ok(tg_executor_detach(run->executor));
        break;
    case 3:
        assert_ok(tg_executor_save_state(run->executor, "state"));
        assert_ok(call_on_rows(run->executor, 8, NULL, NULL, NULL));
        assert_ok(tg_executor_load_state(run->executor, "state"));
        break;
    case 4:
        fingerprint(run->model);
        break;
    default:
        break;
    }
}

static uint64_t run_script(int layout, tg_optimizer_kind kind, bool is_disturbed) {
    tg_optimizer optimizer;
    tg_optimizer_init(&optimizer, kind);
    training run;
    start(&run, &optimizer, layout);
    run.options.cached_programs = is_disturbed ? 2 : 0;
    small_start(&run, TG_F32);
    tg_random script = {.key = (uint64_t)layout};
    tg_random disturbances = {.key = 99};
    for (int i = 0; i < SCRIPT_LENGTH; i++) {
        if (tg_random_below(&script, 5) == 0) {
            assert_ok(tg_model_set_trained(run.model, "second.weight", tg_random_below(&script, 2)));
            assert_ok(tg_executor_select(run.executor, run.model, &run.options, NULL));
        }
        assert_ok(call_on_rows(run.executor, 8 + 2 * (int64_t)tg_random_below(&script, 7), NULL, NULL, NULL));
        assert_true(run.executor->cache.count <= (is_disturbed ? 2 : TG_CACHED_PROGRAMS));
        if (is_disturbed) disturb(&run, &disturbances);
    }
    return training_finish(&run);
}

TEST(evictions_evaluations_and_reloads_change_no_bit) {
    const tg_optimizer_kind kinds[] = {TG_OPTIMIZER_ADAMW, TG_OPTIMIZER_LAMB, TG_OPTIMIZER_RMSPROP};
    for (int layout = 0; layout < 8; layout++)
        assert_int_equal(run_script(layout, kinds[layout % 3], true),
                         run_script(layout, kinds[layout % 3], false));
}

TEST(a_known_shape_is_not_compiled_again_and_moves_no_weight) {
    training run;
    start(&run, NULL, 0);
    small_start(&run, TG_F32);
    for (int round = 0; round < 2; round++) {
        for (int64_t rows = 2; rows <= 6; rows++)
            assert_ok(call_on_rows(run.executor, rows, NULL, NULL, NULL));
        assert_ok(tg_executor_evaluate(run.executor, run.data, &(tg_metrics)TG_METRICS_INIT));
        assert_int_equal(tg_executor_compilations(run.executor), 6);
    }
    assert_int_equal(tg_executor_steps(run.executor), 10);
    assert_int_equal(tg_executor_transfers(run.executor)->uploads, 1);
    assert_int_equal(tg_executor_transfers(run.executor)->downloads, 0);
    assert_int_equal(tg_model_variable(run.model, "first.weight")->copies.count, 1);
    training_finish(&run);
}

TEST(an_evaluator_that_came_first_ends_up_on_the_trainers_copies) {
    training run;
    start(&run, NULL, 1);
    assert_ok(tg_model_open("mlp:width=64,layers=5", 1, &run.model));
    tg_options options = run.options;
    options.mode = TG_MODE_EVALUATION;
    tg_executor *evaluator = NULL;
    assert_ok(tg_executor_create(run.model, &options, NULL, &evaluator));
    assert_ok(tg_executor_create(run.model, &run.options, NULL, &run.executor));
    assert_ok(tg_executor_synthetic_data(run.executor, &run.data));
    assert_ok(tg_executor_set_data(run.executor, run.data, NULL));
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    assert_ok(tg_executor_evaluate(evaluator, run.data, &(tg_metrics)TG_METRICS_INIT));
    for (int32_t w = 0; w < run.model->weights.count; w++)
        assert_int_equal(run.model->weights.items[w]->variable->copies.count, 1);
    tg_executor_destroy(evaluator);
    training_finish(&run);
}

TEST(a_failed_selection_changes_nothing) {
    uint64_t bits[2];
    for (int fails = 0; fails < 2; fails++) {
        training run;
        start(&run, NULL, 0);
        small_start(&run, TG_F32);
        tg_optimizer adam;
        tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
        tg_options wrong = run.options;
        wrong.optimizer = &adam;
        wrong.heads = &(tg_head){TG_LOSS_MSE, "absent", .weight = 1};
        wrong.head_count = 1;
        assert_ok(tg_executor_train(run.executor, 2, NULL));
        if (fails)
            assert_fails(tg_executor_select(run.executor, run.model, &wrong, NULL), TG_INVALID,
                         "no output 'absent'");
        assert_ok(tg_executor_train(run.executor, 2, NULL));
        bits[fails] = training_finish(&run);
    }
    assert_int_equal(bits[0], bits[1]);
}

static void step_in_parts(tg_executor *executor, const tg_dataset *data, int64_t rows) {
    tg_array inputs[] = {small_arrays()[0], small_arrays()[1]};
    inputs[0].shape.size[0] = inputs[1].shape.size[0] = rows;
    tg_activations *activations = NULL;
    assert_ok(tg_executor_forward(executor, inputs, 2, &activations, NULL, NULL));
    if (rows % 3 == 0) assert_ok(tg_executor_evaluate(executor, data, &(tg_metrics)TG_METRICS_INIT));
    if (rows % 5 == 0) assert_ok(tg_executor_detach(executor));
    assert_ok(tg_executor_backward(executor, activations, NULL, 0, NULL, NULL));
    tg_activations_release(activations);
    assert_ok(tg_executor_update(executor));
}

TEST(the_entry_points_compose_to_the_fused_step) {
    for (int layout = 0; layout < 16; layout++) {
        training runs[2];
        tg_optimizer adam;
        tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
        for (int in_parts = 0; in_parts < 2; in_parts++) {
            training *run = &runs[in_parts];
            start(run, &adam, layout);
            run->options.recompute = layout & 8;
            small_start(run, TG_F32);
            for (int64_t rows = 16; rows >= 8; rows -= 2) {
                if (in_parts)
                    step_in_parts(run->executor, run->data, rows);
                else
                    assert_ok(call_on_rows(run->executor, rows, NULL, NULL, NULL));
            }
        }
        assert_int_equal(training_finish(&runs[0]), training_finish(&runs[1]));
    }
}

TEST(rows_are_never_dropped_by_a_split) {
    tg_random random = {.key = 5};
    for (int i = 0; i < 2000; i++) {
        tg_options options;
        tg_options_init(&options);
        options.devices = 1 + (int32_t)tg_random_below(&random, 3);
        options.chunks = 1 + (int32_t)tg_random_below(&random, 2);
        options.accumulate = options.devices * (1 + (int32_t)tg_random_below(&random, 3));
        options.replicas = 1 + (int32_t)tg_random_below(&random, 4);
        options.micro_batch = 1 + (int64_t)tg_random_below(&random, 9);
        int64_t iterations = 1 + (int64_t)tg_random_below(&random, 4);
        int64_t rows = 1 + (int64_t)tg_random_below(&random, 200);
        tg_batch_split split;
        assert_ok(tg_split_batch(&options, iterations, rows, &split));
        assert_int_equal(split.iterations * split.micro_batches * split.micro_batch, rows);
        assert_true(split.iterations <= iterations &&
                    split.micro_batches <= split.accumulate * options.replicas);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(evictions_evaluations_and_reloads_change_no_bit),
        cmocka_unit_test(a_known_shape_is_not_compiled_again_and_moves_no_weight),
        cmocka_unit_test(an_evaluator_that_came_first_ends_up_on_the_trainers_copies),
        cmocka_unit_test(a_failed_selection_changes_nothing),
        cmocka_unit_test(the_entry_points_compose_to_the_fused_step),
        cmocka_unit_test(rows_are_never_dropped_by_a_split),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
