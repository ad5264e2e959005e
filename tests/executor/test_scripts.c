/* A seeded script of training, run twice. The second time all sorts of things that should change nothing are
 * done between its calls, and it must end with the same bits. TEGULA_SCRIPTS sets how many are run. */
#include "base/alloc.h"
#include "runtime/executor/executor.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

enum { SCRIPTS = 24, SCRIPT_LENGTH = 16, OTHERS = 2 };

typedef struct script {
    training run;
    tg_optimizer optimizer;
    tg_executor *others[OTHERS];
    tg_random disturbances;
    bool is_disturbed;
} script;

static int draw(tg_random *random, int count) {
    return (int)tg_random_below(random, (uint64_t)count);
}

static void draw_optimizer(tg_random *random, tg_optimizer *out_optimizer) {
    const tg_optimizer_kind kinds[] = {TG_OPTIMIZER_SGD, TG_OPTIMIZER_ADAM, TG_OPTIMIZER_ADAMW,
                                       TG_OPTIMIZER_LAMB, TG_OPTIMIZER_RMSPROP};
    tg_optimizer_init(out_optimizer, kinds[draw(random, TG_COUNT_OF(kinds))]);
    out_optimizer->learning_rate = 0.002;
    bool takes_momentum =
        out_optimizer->kind == TG_OPTIMIZER_SGD || out_optimizer->kind == TG_OPTIMIZER_RMSPROP;
    out_optimizer->momentum = takes_momentum && draw(random, 3) ? 0.5 : 0;
    out_optimizer->clip_norm = draw(random, 4) ? 0 : 0.5;
    out_optimizer->warmup_steps = 5;
}

static void draw_layout(tg_random *random, tg_options *options, tg_machine_options *machine) {
    bool is_isolated = draw(random, 3) == 0;
    options->machine = machine;
    options->devices = 1 + draw(random, 2);
    options->replicas = 1 + draw(random, 2);
    options->accumulate = options->devices == 2 ? 2 : 1 + draw(random, 2);
    machine->exchange = is_isolated ? TG_EXCHANGE_ISOLATED : TG_EXCHANGE_DIRECT;
    machine->target = is_isolated ? "ipu-mk2" : NULL;
    machine->tile_count = is_isolated ? 8 : 0;
    machine->worker_count = 1;
}

static void select_training(training *run) {
    assert_ok(tg_executor_select(run->executor, run->model, &run->options, NULL));
}

static void select_evaluation(training *run) {
    tg_options options = run->options;
    options.mode = TG_MODE_EVALUATION;
    options.micro_batch = 7;
    assert_ok(tg_executor_select(run->executor, run->model, &options, NULL));
}

static void evaluate(tg_executor *executor, const tg_dataset *data) {
    assert_ok(tg_executor_evaluate(executor, data, &(tg_metrics)TG_METRICS_INIT));
}

/* Another executor of the model, on the trainer's devices or on others. */
static void use_other(script *self) {
    tg_random *random = &self->disturbances;
    tg_executor **other = &self->others[draw(random, OTHERS)];
    tg_options options = self->run.options;
    tg_machine_options machine = self->run.machine;
    options.mode = TG_MODE_EVALUATION;
    if (draw(random, 2)) draw_layout(random, &options, &machine);
    if (!*other) assert_ok(tg_executor_create(self->run.model, &options, NULL, other));
    if (draw(random, 2)) evaluate(*other, self->run.data);
    if (draw(random, 3) == 0) assert_ok(tg_executor_upload(*other));
    if (draw(random, 4) == 0) assert_ok(tg_executor_detach(*other));
    if (draw(random, 3)) return;
    tg_executor_destroy(*other);
    *other = NULL;
}

static void run_out_of_memory(script *self) {
    tg_alloc_fail_at(tg_alloc_count() + 1 + draw(&self->disturbances, 1 << draw(&self->disturbances, 9)));
    tg_status status = draw(&self->disturbances, 2) ? tg_executor_detach(self->run.executor)
                                                    : tg_executor_evaluate(self->run.executor, self->run.data,
                                                                           &(tg_metrics)TG_METRICS_INIT);
    tg_alloc_fail_at(0);
    assert_true(status == TG_OK || status == TG_NO_MEMORY);
}

/* What may come even between the parts of a step. */
static void disturb(script *self) {
    training *run = &self->run;
    tg_options options = run->options;
    tg_optimizer none;
    tg_optimizer_init(&none, TG_OPTIMIZER_NONE);
    while (self->is_disturbed && draw(&self->disturbances, 2)) switch (draw(&self->disturbances, 9)) {
        case 0:
            evaluate(run->executor, run->data);
            break;
        case 1:
            assert_ok(tg_executor_detach(run->executor));
            break;
        case 2:
            fingerprint(run->model);
            break;
        case 3:
            options.precision = options.precision == TG_F16 ? TG_F32 : TG_F16;
            assert_ok(tg_executor_select(run->executor, run->model, &options, NULL));
            select_training(run);
            break;
        case 4:
            assert_ok(tg_executor_set_optimizer(run->executor, &none));
            select_training(run);
            break;
        case 5:
            run_out_of_memory(self);
            break;
        default:
            use_other(self);
        }
}

static void take_a_step_back(script *self) {
    training *run = &self->run;
    if (draw(&self->disturbances, 2)) select_evaluation(run);
    assert_ok(tg_executor_save_state(run->executor, "state"));
    select_training(run);
    assert_ok(call_on_rows(run->executor, 8, NULL, NULL, NULL));
    if (draw(&self->disturbances, 2)) select_evaluation(run);
    assert_ok(tg_executor_load_state(run->executor, "state"));
    select_training(run);
}

/* The new executor is made before or after the old one ends. */
static void hand_over(script *self) {
    training *run = &self->run;
    tg_executor *old = run->executor;
    tg_progress progress = TG_PROGRESS_INIT;
    assert_ok(tg_executor_get_progress(old, &progress));
    bool overlaps = draw(&self->disturbances, 2);
    if (!overlaps) tg_executor_destroy(old);
    assert_ok(tg_executor_create(run->model, &run->options, NULL, &run->executor));
    assert_ok(tg_executor_set_data(run->executor, run->data, NULL));
    run->executor->state.progress = progress; /* the call would set every parameter's count too */
    if (overlaps) tg_executor_destroy(old);
}

static void step_in_parts(script *self, int64_t rows, int passes) {
    tg_executor *executor = self->run.executor;
    tg_activations *activations[2];
    for (int pass = 0; pass < passes; pass++) {
        tg_array inputs[] = {small_arrays()[0], small_arrays()[1]};
        inputs[0].shape.size[0] = inputs[1].shape.size[0] = rows + 4 * (int64_t)pass;
        assert_ok(tg_executor_forward(executor, inputs, 2, &activations[pass], NULL, NULL));
        disturb(self);
    }
    if (self->is_disturbed && draw(&self->disturbances, 2)) {
        assert_ok(tg_executor_backward(executor, activations[0], NULL, 0, NULL, NULL));
        for (int32_t w = 0; w < self->run.model->weights.count; w++)
            assert_ok(tg_variable_set_gradient(self->run.model->weights.items[w]->variable, NULL));
    }
    for (int pass = 0; pass < passes; pass++) {
        assert_ok(tg_executor_backward(executor, activations[pass], NULL, 0, NULL, NULL));
        tg_activations_release(activations[pass]);
        disturb(self);
    }
    assert_ok(tg_executor_update(executor));
}

static void act(script *self, tg_random *random) {
    training *run = &self->run;
    int64_t rows = 8 + 2 * (int64_t)draw(random, 5);
    switch (draw(random, 7)) {
    case 0:
        assert_ok(tg_model_set_trained(run->model, "second.weight", draw(random, 2)));
        select_training(run);
        break;
    case 1:
        draw_optimizer(random, &self->optimizer);
        assert_ok(tg_executor_set_optimizer(run->executor, &self->optimizer));
        break;
    case 2:
        assert_ok(tg_executor_train(run->executor, 2, NULL));
        break;
    case 3:
    case 4:
        step_in_parts(self, rows, 1 + draw(random, 2));
        break;
    default:
        assert_ok(call_on_rows(run->executor, rows, NULL, NULL, NULL));
    }
}

static uint64_t run_script(uint64_t seed, bool is_disturbed) {
    script self = {.disturbances = {.key = ~seed}, .is_disturbed = is_disturbed};
    training *run = &self.run;
    tg_random random = {.key = seed};
    training_init(run, ROWS);
    draw_layout(&random, &run->options, &run->machine);
    draw_optimizer(&random, &self.optimizer);
    run->options.optimizer = &self.optimizer;
    run->options.precision = draw(&random, 3) ? TG_F32 : TG_F16;
    run->options.recompute = draw(&random, 3) == 0;
    run->options.cached_programs = is_disturbed ? 1 + draw(&self.disturbances, 4) : 0;
    assert_ok(tg_optimizer_state_create(&run->options.optimizer_state));
    small_start(run, TG_F32);
    for (int i = 0; i < SCRIPT_LENGTH; i++) {
        act(&self, &random);
        disturb(&self);
        if (is_disturbed && draw(&self.disturbances, 8) == 0) take_a_step_back(&self);
        if (is_disturbed && draw(&self.disturbances, 8) == 0) hand_over(&self);
    }
    tg_optimizer_state_release(run->options.optimizer_state);
    TG_SWAP(tg_executor *, run->executor, self.others[0]);
    for (int i = 0; i < OTHERS; i++) tg_executor_destroy(self.others[i]);
    return training_finish(run);
}

TEST(what_comes_between_a_runs_calls_changes_no_bit) {
    const char *asked = getenv("TEGULA_SCRIPTS");
    int failures = 0;
    for (uint64_t seed = 0; seed < (asked ? strtoull(asked, NULL, 10) : SCRIPTS); seed++) {
        if (run_script(seed, true) == run_script(seed, false)) continue;
        print_error("script %d ends with other bits\n", (int)seed);
        failures++;
    }
    assert_int_equal(failures, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(what_comes_between_a_runs_calls_changes_no_bit)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
