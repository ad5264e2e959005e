/* When weights move between a model and its executors. Each test runs for an f32 model and an f16 one. */
#include "base/number.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

static tg_dtype model_type;

#define assert_transfers(executor, up, down)                                                                 \
    do {                                                                                                     \
        assert_int_equal(tg_executor_transfers(executor)->uploads, up);                                      \
        assert_int_equal(tg_executor_transfers(executor)->downloads, down);                                  \
    } while (0)

static void start(training *run) {
    training_init(run, ROWS);
    small_start(run, model_type);
}

static double prediction(tg_executor *executor) {
    const tg_array *y = result_of(executor, ROWS, NULL, "y");
    assert_int_equal(y->type, model_type);
    return tg_load_real(y->data, y->type, 0);
}

TEST(training_copies_nothing_and_the_first_read_everything) {
    training run;
    start(&run);
    assert_transfers(run.executor, 1, 0);
    const float *gain = elements_of(run.model, "gain");
    const float *mean = elements_of(run.model, "norm.running_mean");
    float before[] = {*gain, *mean};
    assert_ok(tg_executor_train(run.executor, 3, NULL));
    assert_transfers(run.executor, 1, 0);
    assert_true(*gain == before[0] && *mean == before[1]);

    listen_to(TG_LOG_DEBUG);
    elements_of(run.model, "first.weight");
    assert_true(*gain != before[0] && *mean != before[1]);
    assert_string_equal(heard, "copied the weights of model to the host\n");
    uint64_t bits = fingerprint(run.model);
    assert_ok(tg_executor_download(run.executor));
    assert_int_equal(fingerprint(run.model), bits);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    assert_transfers(run.executor, 1, 1);
    training_finish(&run);
}

TEST(saving_the_model_is_a_read) {
    training run;
    start(&run);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    assert_ok(tg_model_save(run.model, "saved.safetensors"));
    assert_ok(tg_model_save(run.model, "saved.safetensors"));
    assert_transfers(run.executor, 1, 1);
    training_finish(&run);
}

static double predict_after_training(bool is_made_first, bool host_reads) {
    tg_model *model = NULL;
    assert_ok(small_model_create(model_type, &model));
    tg_executor *reader = is_made_first ? executor_for(model, TG_MODE_INFERENCE, ROWS) : NULL;
    tg_executor *trainer = executor_for(model, TG_MODE_TRAINING, ROWS);
    if (!reader) reader = executor_for(model, TG_MODE_INFERENCE, ROWS);
    double untrained = prediction(reader);
    assert_ok(call_on_rows(trainer, ROWS, NULL, NULL, NULL));
    if (host_reads) fingerprint(model);
    double trained = prediction(reader);
    assert_true(trained != untrained && trained == prediction(reader));
    assert_transfers(trainer, 1, host_reads);
    assert_transfers(reader, 1, 0);
    tg_executor_destroy(trainer);
    tg_executor_destroy(reader);
    tg_model_destroy(model);
    return trained;
}

TEST(inference_gets_the_trained_weights) {
    double expected = predict_after_training(false, false);
    for (int way = 1; way < 4; way++) assert_true(predict_after_training(way & 1, way & 2) == expected);
}

TEST(an_edit_waits_for_an_upload) {
    training run;
    start(&run);
    tg_executor *reader = executor_for(run.model, TG_MODE_INFERENCE, ROWS);
    double before = prediction(reader);
    *elements_of(run.model, "gain") *= 2;
    assert_true(prediction(reader) == before);
    assert_ok(tg_executor_upload(reader));
    assert_true(prediction(reader) == 2 * before);
    tg_executor_destroy(reader);
    training_finish(&run);
}

TEST(an_upload_discards_unread_training) {
    training run;
    start(&run);
    uint64_t before = fingerprint(run.model);
    assert_ok(tg_executor_train(run.executor, 2, NULL));
    assert_ok(tg_executor_upload(run.executor));
    assert_int_equal(fingerprint(run.model), before);
    assert_transfers(run.executor, 2, 0);

    tg_optimizer still;
    tg_optimizer_init(&still, TG_OPTIMIZER_SGD);
    still.learning_rate = 0;
    float gain = *elements_of(run.model, "gain");
    assert_ok(tg_executor_set_optimizer(run.executor, &still));
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    assert_true(*elements_of(run.model, "gain") == gain);
    training_finish(&run);
}

static uint64_t train_with_pauses(int32_t replicas, bool detaches) {
    training run;
    training_init(&run, ROWS);
    tg_optimizer adam;
    tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
    run.options.optimizer = &adam;
    run.options.replicas = run.options.devices = replicas;
    small_start(&run, model_type);
    for (int64_t round = 1; round <= 3; round++) {
        assert_ok(tg_executor_train(run.executor, 5, NULL));
        assert_true(tg_executor_is_attached(run.executor));
        if (!detaches) continue;
        assert_ok(tg_executor_detach(run.executor));
        assert_ok(tg_executor_detach(run.executor));
        assert_false(tg_executor_is_attached(run.executor));
        assert_transfers(run.executor, round, round);
        assert_int_equal(tg_executor_transfers(run.executor)->moment_downloads, round);
        assert_int_equal(tg_executor_transfers(run.executor)->moment_uploads, round - 1);
        if (round == 1) assert_ok(tg_executor_attach(run.executor));
    }
    return training_finish(&run);
}

TEST(detaching_changes_nothing) {
    for (int32_t replicas = 1; replicas <= 3; replicas += 2)
        assert_int_equal(train_with_pauses(replicas, true), train_with_pauses(replicas, false));
}

TEST(the_defaults_are_plain_sgd_and_no_loss_scale) {
    training run;
    training_init(&run, ROWS);
    run.options.gradients = (const char *[]){"gain"};
    run.options.gradient_count = 1;
    small_start(&run, model_type);
    float before = *elements_of(run.model, "gain");
    float gradient = *(float *)result_of(run.executor, ROWS, NULL, "gain.grad")->data;
    assert_true(fabsf(gradient) > 1e-3);
    assert_float_equal(*elements_of(run.model, "gain"), before - 0.01F * gradient, 2e-7);
    tg_progress progress = {.size = sizeof progress};
    assert_ok(tg_executor_get_progress(run.executor, &progress));
    assert_true(progress.loss_scale == 1);
    training_finish(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(training_copies_nothing_and_the_first_read_everything),
        cmocka_unit_test(saving_the_model_is_a_read),
        cmocka_unit_test(inference_gets_the_trained_weights),
        cmocka_unit_test(an_edit_waits_for_an_upload),
        cmocka_unit_test(an_upload_discards_unread_training),
        cmocka_unit_test(detaching_changes_nothing),
        cmocka_unit_test(the_defaults_are_plain_sgd_and_no_loss_scale)};
    int failures = cmocka_run_group_tests_name("f32", tests, enter_scratch, leave_scratch);
    model_type = TG_F16;
    return failures + cmocka_run_group_tests_name("f16", tests, enter_scratch, leave_scratch);
}
