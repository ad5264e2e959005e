/* State that must outlast a change of program, mode or executor. */
#include "runtime/executor/executor.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

static tg_optimizer optimizer;

static void prepare(training *run) {
    training_init(run, ROWS);
    tg_optimizer_init(&optimizer, TG_OPTIMIZER_ADAM);
    run->options.optimizer = &optimizer;
}

static void train(training *run, int64_t steps) {
    assert_ok(tg_executor_train(run->executor, steps, NULL));
}

static uint64_t bits_after(int64_t steps) {
    training run;
    prepare(&run);
    small_start(&run, TG_F32);
    train(&run, steps);
    return training_finish(&run);
}

static void select_mode(training *run, tg_mode mode) {
    run->options.mode = mode;
    assert_ok(tg_executor_select(run->executor, run->model, &run->options, NULL));
}

static tg_progress progress_of(const training *run) {
    tg_progress progress = TG_PROGRESS_INIT;
    assert_ok(tg_executor_get_progress(run->executor, &progress));
    return progress;
}

TEST(an_evaluators_upload_spares_training_whose_program_was_dropped) {
    training run;
    prepare(&run);
    run.options.cached_programs = 1;
    small_start(&run, TG_F32);
    tg_executor *evaluator = executor_for(run.model, TG_MODE_EVALUATION, ROWS);
    train(&run, 3);
    select_mode(&run, TG_MODE_EVALUATION);
    assert_ok(call_on_rows(run.executor, 2, NULL, NULL, NULL));
    assert_ok(tg_executor_upload(evaluator));
    tg_executor_destroy(evaluator);
    assert_int_equal(training_finish(&run), bits_after(3));
}

TEST(a_trainer_that_is_set_to_infer_saves_and_loads_its_optimiser) {
    training run;
    prepare(&run);
    small_start(&run, TG_F32);
    train(&run, 3);
    select_mode(&run, TG_MODE_INFERENCE);
    assert_ok(tg_executor_save(run.executor, "whole"));
    select_mode(&run, TG_MODE_TRAINING);
    train(&run, 1);
    tg_checkpoint *checkpoint = NULL;
    assert_ok(tg_checkpoint_open("whole", &checkpoint));
    select_mode(&run, TG_MODE_EVALUATION);
    assert_ok(tg_checkpoint_restore(checkpoint, run.executor));
    tg_checkpoint_close(checkpoint);
    select_mode(&run, TG_MODE_TRAINING);
    train(&run, 2);
    assert_int_equal(training_finish(&run), bits_after(5));

    assert_ok(tg_executor_load("whole", NULL, &run.model, &run.executor));
    assert_ok(small_data_create(&run.data));
    run.options.heads = &(tg_head){TG_LOSS_CROSS_ENTROPY, .weight = 1};
    run.options.head_count = 1;
    select_mode(&run, TG_MODE_TRAINING);
    assert_ok(tg_executor_set_data(run.executor, run.data, NULL));
    train(&run, 2);
    assert_int_equal(training_finish(&run), bits_after(5));
}

TEST(a_trainers_inference_draws_new_random_numbers) {
    tg_network *network = NULL;
    assert_ok(tg_network_create(20, &network));
    tg_network_add_input(network, "x", TG_F32, &TG_SHAPE(TG_SIZE_BATCH, FEATURES), NULL);
    add_typed(network, "weight", TG_F32, TG_SHAPE(FEATURES, HIDDEN), 0);
    add_real(network, "rate", 0.5F);
    tg_network_add_constant(network, &(tg_array){"always", TG_BOOL, {0}, &(bool){true}});
    LINES(network, "a = MatMul x weight", "y = Dropout a rate always");
    tg_network_add_output(network, "y");
    tg_model_options options;
    tg_model_options_init(&options);
    options.has_loss = true;
    training run;
    prepare(&run);
    assert_ok(tg_model_create(network, &options, &run.model));
    run.executor = executor_for(run.model, TG_MODE_TRAINING, ROWS);
    select_mode(&run, TG_MODE_INFERENCE);
    float first[ROWS * HIDDEN];
    memcpy(first, result_of(run.executor, ROWS, NULL, "y")->data, sizeof first);
    assert_memory_not_equal(first, result_of(run.executor, ROWS, NULL, "y")->data, sizeof first);
    assert_int_equal(tg_executor_steps(run.executor), 0);
    training_finish(&run);
}

TEST(a_loss_scale_lasts_until_other_scaling_is_asked_for) {
    training run;
    prepare(&run);
    run.options.precision = TG_F16;
    small_start(&run, TG_F32);
    const double asked[] = {0, 128};
    for (int i = 0; i < TG_COUNT_OF(asked); i++) {
        run.options.loss_scale = asked[i];
        select_mode(&run, TG_MODE_TRAINING);
        tg_progress progress = progress_of(&run);
        assert_true(progress.loss_scale == (i ? 128 : 65536));
        progress.loss_scale = 32 << i;
        assert_ok(tg_executor_set_progress(run.executor, &progress));
        assert_ok(tg_executor_set_optimizer(run.executor, &optimizer));
        assert_true(progress_of(&run).loss_scale == 32 << i);
    }
    run.options.loss_scale = 0;
    select_mode(&run, TG_MODE_TRAINING);
    assert_true(progress_of(&run).loss_scale == 32);
    training_finish(&run);
}

TEST(evaluating_first_does_not_move_the_start_of_training) {
    training run;
    prepare(&run);
    assert_ok(small_model_create(TG_F32, &run.model));
    assert_ok(small_data_create(&run.data));
    run.executor = executor_for(run.model, TG_MODE_EVALUATION, ROWS);
    assert_ok(tg_executor_evaluate(run.executor, run.data, &(tg_metrics)TG_METRICS_INIT));
    select_mode(&run, TG_MODE_TRAINING);
    assert_ok(tg_executor_set_data(run.executor, run.data, NULL));
    train(&run, 3);
    assert_int_equal(training_finish(&run), bits_after(3));
}

TEST(another_kind_of_optimiser_starts_frozen_parameters_afresh_too) {
    training run;
    prepare(&run);
    small_start(&run, TG_F32);
    train(&run, 2);
    assert_ok(tg_model_set_trained(run.model, "second.weight", false));
    select_mode(&run, TG_MODE_TRAINING);
    tg_optimizer_init(&optimizer, TG_OPTIMIZER_RMSPROP);
    assert_ok(tg_executor_set_optimizer(run.executor, &optimizer));
    assert_false(tg_executor_has_moment(run.executor, "second.weight", TG_MOMENT_FIRST));
    train(&run, 3);
    assert_ok(tg_model_set_trained(run.model, "second.weight", true));
    select_mode(&run, TG_MODE_TRAINING);
    assert_int_equal(progress_of(&run).updates, 3);
    training_finish(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_evaluators_upload_spares_training_whose_program_was_dropped),
        cmocka_unit_test(a_trainer_that_is_set_to_infer_saves_and_loads_its_optimiser),
        cmocka_unit_test(a_trainers_inference_draws_new_random_numbers),
        cmocka_unit_test(a_loss_scale_lasts_until_other_scaling_is_asked_for),
        cmocka_unit_test(evaluating_first_does_not_move_the_start_of_training),
        cmocka_unit_test(another_kind_of_optimiser_starts_frozen_parameters_afresh_too),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
