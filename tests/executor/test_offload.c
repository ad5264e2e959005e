/* Offloading and sharded weights save memory and change no bit. */
#include <sys/resource.h>
#include <sys/wait.h>

#include "runtime/executor/executor.h"
#include "tegula/checkpoint.h"
#include "tegula/plan.h"
#include "tests/executor/training.h"
#include "tests/support/scratch.h"

#define GPT "gpt:layers=2,width=48,heads=2,context=24,classes=70"

typedef struct job {
    const char *model, *schedule, *target;
    int32_t replicas, devices, accumulate;
    tg_optimizer_kind optimizer;
    double clip_norm;
    bool recompute;
    tg_matmul_precision matmul_precision;
    tg_dtype precision;
    int32_t tensor_parallel;
} job;

typedef struct layout {
    tg_shard shard;
    int32_t offload;
    bool is_isolated;
} layout;

static const layout PLAIN = {TG_SHARD_OPTIMIZER, 0, false},
                    EVERYTHING = {TG_SHARD_WEIGHTS, TG_OFFLOAD_ALL, false};

static void prepare(training *run, tg_optimizer *optimizer, const job *what, layout how) {
    training_init(run, 2);
    tg_optimizer_init(optimizer, what->optimizer);
    optimizer->clip_norm = what->clip_norm;
    run->options.optimizer = optimizer;
    run->options.replicas = (int32_t)tg_max(what->replicas, 1);
    run->options.devices = (int32_t)tg_max(what->devices, 1);
    run->options.accumulate = (int32_t)tg_max(what->accumulate, 1);
    run->options.tensor_parallel = (int32_t)tg_max(what->tensor_parallel, 1);
    run->options.schedule = what->schedule;
    run->options.recompute = what->recompute;
    run->options.matmul_precision = what->matmul_precision;
    run->options.precision = run->options.weight_precision = what->precision;
    run->options.shard = how.shard;
    run->options.offload = how.offload;
    run->options.offload_dir = ".";
    run->machine.target = what->target;
    run->machine.tile_count = what->target ? 23 : 0;
    run->machine.worker_count = 2;
    run->machine.exchange = how.is_isolated ? TG_EXCHANGE_ISOLATED : TG_EXCHANGE_DIRECT;
    run->machine.chaos_seed = how.is_isolated || how.shard == TG_SHARD_WEIGHTS;
}

static uint64_t train(const job *what, layout how) {
    training run;
    tg_optimizer optimizer;
    prepare(&run, &optimizer, what, how);
    training_start(&run, what->model);
    assert_ok(tg_executor_train(run.executor, 3, NULL));
    return training_finish(&run);
}

static void check_job(job what) {
    static const layout layouts[] = {{TG_SHARD_OPTIMIZER, TG_OFFLOAD_OPTIMIZER, false},
                                     {TG_SHARD_OPTIMIZER, TG_OFFLOAD_WEIGHTS | TG_OFFLOAD_ACTIVATIONS, false},
                                     {TG_SHARD_WEIGHTS, 0, false},
                                     {TG_SHARD_WEIGHTS, TG_OFFLOAD_ALL, false},
                                     {TG_SHARD_WEIGHTS, TG_OFFLOAD_ALL, true}};
    uint64_t expected = train(&what, PLAIN);
    for (int l = 0; l < TG_COUNT_OF(layouts); l++) assert_int_equal(train(&what, layouts[l]), expected);
}

TEST(one_device) {
    check_job((job){GPT, .optimizer = TG_OPTIMIZER_ADAMW});
    check_job((job){GPT, .optimizer = TG_OPTIMIZER_LAMB, .clip_norm = 0.5, .recompute = true});
    check_job((job){"resnet20:layers=8,image=8", .accumulate = 2, .optimizer = TG_OPTIMIZER_RMSPROP});
}

TEST(replicas) {
    check_job((job){GPT, .replicas = 3, .optimizer = TG_OPTIMIZER_ADAM, .recompute = true});
    check_job((job){GPT, .replicas = 2, .optimizer = TG_OPTIMIZER_LAMB, .clip_norm = 0.5});
    check_job((job){"gpt:layers=1,width=32,heads=2,context=4,classes=300", .replicas = 2,
                    .optimizer = TG_OPTIMIZER_SGD});
    check_job((job){"mlp:layers=2,width=256", .replicas = 2, .accumulate = 2,
                    .matmul_precision = TG_MATMUL_MEDIUM});
}

TEST(pipelines) {
    check_job((job){GPT, .replicas = 2, .devices = 2, .optimizer = TG_OPTIMIZER_ADAM, .tensor_parallel = 2});
    check_job((job){GPT, "1f1b", .replicas = 2, .devices = 2, .accumulate = 3, TG_OPTIMIZER_ADAMW,
                    .recompute = true});
    check_job(
        (job){GPT, "zb-h1", .replicas = 2, .devices = 2, .accumulate = 4, TG_OPTIMIZER_ADAM, .clip_norm = 1});
    check_job((job){GPT, "zb-h1", .replicas = 2, .devices = 2, .optimizer = TG_OPTIMIZER_LAMB});
    check_job((job){GPT, "interleaved", "ipu-mk2", 2, 2, 2, TG_OPTIMIZER_ADAMW, .precision = TG_F16});
}

static int64_t planned_bytes(const job *what, layout how) {
    training run;
    tg_optimizer optimizer;
    tg_plan *plan = NULL;
    prepare(&run, &optimizer, what, how);
    run.machine.tile_count = 0;
    assert_ok(tg_model_open(what->model, 0, &run.model));
    assert_ok(tg_plan_create(run.model, &run.options, NULL, NULL, &plan));
    int64_t bytes = tg_plan_get_device(plan, 0)->peak_bytes -
                    tg_plan_get_summary(plan)->code_bytes * tg_plan_get_summary(plan)->tile_count;
    tg_plan_destroy(plan);
    tg_model_destroy(run.model);
    return bytes;
}

TEST(memory_is_saved) {
    const job deep = {"mlp:layers=48,width=512", .target = "ipu-mk2", .replicas = 8,
                      .optimizer = TG_OPTIMIZER_ADAM};
    int64_t whole = planned_bytes(&deep, PLAIN);
    assert_true(planned_bytes(&deep, (layout){TG_SHARD_WEIGHTS, 0, false}) < whole / 2);
    assert_true(planned_bytes(&deep, (layout){TG_SHARD_OPTIMIZER, TG_OFFLOAD_ALL, false}) < whole / 3);
}

static void check_streaming(job what) {
    training run;
    tg_optimizer optimizer;
    prepare(&run, &optimizer, &what, EVERYTHING);
    training_start(&run, what.model);
    const tg_program *program = &run.executor->selected->compiled->program;
    int64_t bytes = 0;
    for (int32_t s = 0; s < program->sets.count; s++)
        bytes += tg_set_streamed_bytes(program, &program->sets.items[s]);
    assert_true(bytes > 0);
    training_finish(&run);
    check_job(what);
}

TEST(large_tensors_are_streamed) {
    check_streaming((job){"mlp:layers=1,width=880", .target = "ipu-mk2", .optimizer = TG_OPTIMIZER_ADAM,
                          .precision = TG_F16});
    check_streaming((job){"mlp:layers=1,width=880", .target = "ipu-mk2", .accumulate = 2,
                          .optimizer = TG_OPTIMIZER_ADAM});
}

TEST(a_checkpoint_resumes_under_any_layout) {
    const job what = {GPT, .replicas = 2, .devices = 2, .accumulate = 2, .optimizer = TG_OPTIMIZER_ADAMW};
    const layout layouts[] = {EVERYTHING, PLAIN, EVERYTHING};
    uint64_t bits = 0;
    for (int l = 0; l < TG_COUNT_OF(layouts); l++) {
        training run;
        tg_optimizer optimizer;
        prepare(&run, &optimizer, &what, layouts[l]);
        training_start(&run, what.model);
        if (l > 0) assert_ok(tg_executor_load_state(run.executor, "state.safetensors"));
        assert_ok(tg_executor_train(run.executor, 1, NULL));
        assert_ok(tg_executor_save_state(run.executor, "state.safetensors"));
        bits = training_finish(&run);
    }
    assert_int_equal(bits, train(&what, PLAIN));
    assert_int_equal(empty_scratch(), 1);
}

TEST(an_evaluation_shares_the_shards) {
    const job what = {GPT, .replicas = 2, .optimizer = TG_OPTIMIZER_ADAMW};
    double losses[2];
    for (int l = 0; l < 2; l++) {
        training run;
        tg_optimizer optimizer;
        tg_metrics metrics = TG_METRICS_INIT;
        prepare(&run, &optimizer, &what, l ? EVERYTHING : PLAIN);
        training_start(&run, what.model);
        assert_ok(tg_executor_train(run.executor, 1, NULL));
        run.options.mode = TG_MODE_EVALUATION;
        assert_ok(tg_executor_select(run.executor, run.model, &run.options, NULL));
        assert_ok(tg_executor_evaluate(run.executor, run.data, &metrics));
        losses[l] = metrics.loss;
        for (int32_t w = 0; l && w < run.model->weights.count; w++) {
            const tg_variable *variable = run.model->weights.items[w]->variable;
            if (tg_shape_count(&variable->shape) < 4096) continue;
            assert_int_equal(variable->copies.count, 1);
            assert_null(variable->data);
        }
        training_finish(&run);
    }
    assert_true(losses[0] == losses[1]);
}

TEST(a_folder_that_cannot_be_used_is_named) {
    const job what = {GPT, .optimizer = TG_OPTIMIZER_ADAM};
    training run;
    tg_optimizer optimizer;
    struct rlimit limit;
    prepare(&run, &optimizer, &what, EVERYTHING);
    assert_ok(tg_model_open(what.model, 0, &run.model));
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 16, limit.rlim_max}), 0);
    tg_status status = tg_executor_create(run.model, &run.options, NULL, &run.executor);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
    assert_fails(status, TG_IO_ERROR, "raise ulimit -f");
    run.options.offload_dir = "missing";
    assert_fails(tg_executor_create(run.model, &run.options, NULL, &run.executor), TG_INVALID,
                 "to missing: No such");
    tg_model_destroy(run.model);
}

TEST(a_forked_child_leaves_the_parents_file_alone) {
    const job what = {GPT, .optimizer = TG_OPTIMIZER_ADAM};
    training run;
    tg_optimizer optimizer;
    prepare(&run, &optimizer, &what, EVERYTHING);
    training_start(&run, what.model);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    pid_t child = fork();
    if (child == 0) _exit(tg_executor_upload(run.executor) != TG_INVALID);
    int ending = -1;
    assert_int_equal(waitpid(child, &ending, 0), child);
    assert_int_equal(ending, 0);
    assert_ok(tg_executor_train(run.executor, 2, NULL));
    assert_int_equal(training_finish(&run), train(&what, PLAIN));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_device),
                                       cmocka_unit_test(replicas),
                                       cmocka_unit_test(pipelines),
                                       cmocka_unit_test(memory_is_saved),
                                       cmocka_unit_test(large_tensors_are_streamed),
                                       cmocka_unit_test(a_checkpoint_resumes_under_any_layout),
                                       cmocka_unit_test(an_evaluation_shares_the_shards),
                                       cmocka_unit_test(a_folder_that_cannot_be_used_is_named),
                                       cmocka_unit_test(a_forked_child_leaves_the_parents_file_alone)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
