/* The library on four ranks, which this program starts: messages past MPI's limits, calls, and failures that
 * leave the ranks in step. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "comm/launcher.h"
#include "comm/ranks.h"
#include "tegula/checkpoint.h"
#include "tegula/executor.h"
#include "tests/support/check.h"

enum { SKIPPED = 77, ROWS = 8, PIXELS = 28 * 28 };

static tg_ranks *ranks;

/* Pages that are only read cost nothing, so the sender marks just a few. */
TEST(a_message_may_pass_the_limits_on_bytes_and_tags) {
    const int64_t bytes = (INT64_C(1) << 31) + 12345;
    const int64_t tag = (INT64_C(1) << 31) + 7;
    const int64_t marks[] = {0, (1 << 30) - 1, 1 << 30, bytes - 12345, bytes - 1};
    assert_ok(tg_ranks_reserve(ranks, 1, tag + 1));
    if (ranks->rank > 1) return;
    char *data = tg_alloc_pages((size_t)bytes);
    assert_non_null(data);
    for (int i = 0; ranks->rank == 0 && i < 5; i++) data[marks[i]] = (char)(i + 1);
    tg_request_group request_group = {.what = "a long message"};
    tg_ranks_start(ranks, &(tg_comm_request){data, bytes, tag, 1 - ranks->rank, ranks->rank == 0},
                   &request_group);
    assert_ok(tg_ranks_wait(ranks, &request_group));
    for (int i = 0; i < 5; i++) assert_int_equal(data[marks[i]], i + 1);
    tg_free_pages(data, (size_t)bytes);
}

typedef struct trainer {
    tg_model *model;
    tg_executor *executor;
} trainer;

static trainer make_trainer(tg_ranks *over) {
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.ranks = over;
    tg_options options;
    tg_options_init(&options);
    options.machine = &machine;
    options.devices = options.replicas = options.accumulate = options.micro_batch = 2;
    options.return_outputs = true;
    trainer made;
    assert_ok(tg_model_open("mlp:width=16", 3, &made.model));
    const char *name = tg_model_weight_name(made.model, 0);
    options.gradients = &name;
    options.gradient_count = 1;
    assert_ok(tg_executor_create(made.model, &options, NULL, &made.executor));
    return made;
}

static void destroy(trainer made) {
    tg_executor_destroy(made.executor);
    tg_model_destroy(made.model);
}

static void assert_same(const tg_array *a, const tg_array *b) {
    assert_string_equal(a->name, b->name);
    size_t bytes = sizeof(float);
    for (int d = 0; d < a->shape.rank; d++) bytes *= (size_t)a->shape.size[d];
    assert_memory_equal(a->data, b->data, bytes);
}

static void assert_same_weights(tg_model *alone, tg_model *other) {
    for (int32_t w = 0; w < tg_model_weight_count(alone); w++) {
        tg_array expected;
        tg_array actual;
        assert_ok(tg_model_weight(alone, w, &expected));
        assert_ok(tg_model_weight(other, w, &actual));
        assert_same(&expected, &actual);
    }
}

static void call_both_on(trainer alone, trainer spread, int64_t rows) {
    static float pixels[ROWS * PIXELS];
    for (int i = 0; i < ROWS * PIXELS; i++) pixels[i] = sinf((float)i);
    int32_t labels[ROWS] = {1, -100, 3, 4, -100, -100, 7, 8};
    tg_array inputs[] = {{"x", TG_F32, {4, {rows, 1, 28, 28}}, pixels},
                         {"label", TG_I32, {1, {rows}}, labels}};
    tg_call_options options;
    tg_call_options_init(&options);
    options.output_mode = TG_OUTPUT_ALL;
    const tg_array *expected = NULL;
    const tg_array *actual = NULL;
    int32_t count = 0;
    assert_ok(tg_executor_call(alone.executor, inputs, 2, &options, &expected, NULL));
    assert_ok(tg_executor_call(spread.executor, inputs, 2, &options, &actual, &count));
    assert_int_equal(count, 3);
    for (int32_t i = 0; i < count; i++) assert_same(&expected[i], &actual[i]);
}

static void call_both(trainer alone, trainer spread) {
    call_both_on(alone, spread, ROWS);
}

static double step_in_parts_and_evaluate(trainer made) {
    tg_dataset *data = NULL;
    tg_activations *activations = NULL;
    tg_metrics metrics = TG_METRICS_INIT;
    assert_ok(tg_executor_synthetic_data(made.executor, &data));
    tg_array inputs[] = {*tg_dataset_array(data, 0), *tg_dataset_array(data, 1)};
    inputs[0].shape.size[0] = inputs[1].shape.size[0] = ROWS;
    assert_ok(tg_executor_forward(made.executor, inputs, 2, &activations, NULL, NULL));
    assert_ok(tg_executor_evaluate(made.executor, data, &metrics));
    assert_ok(tg_executor_backward(made.executor, activations, NULL, 0, NULL, NULL));
    tg_activations_release(activations);
    assert_ok(tg_executor_update(made.executor));
    assert_ok(tg_executor_evaluate(made.executor, data, &metrics));
    tg_dataset_destroy(data);
    return metrics.loss;
}

TEST(every_rank_gets_the_outputs_and_weights_of_one_process) {
    trainer alone = make_trainer(NULL);
    trainer spread = make_trainer(ranks);
    call_both(alone, spread);
    int64_t allocations = tg_alloc_count();
    call_both(alone, spread);
    assert_int_equal(tg_alloc_count(), allocations);
    tg_optimizer lamb;
    tg_optimizer_init(&lamb, TG_OPTIMIZER_LAMB);
    assert_ok(tg_executor_set_optimizer(alone.executor, &lamb));
    assert_ok(tg_executor_set_optimizer(spread.executor, &lamb));
    for (int64_t rows = 3; rows <= ROWS; rows++) call_both_on(alone, spread, rows);
    assert_true(step_in_parts_and_evaluate(alone) == step_in_parts_and_evaluate(spread));
    assert_ok(tg_executor_detach(spread.executor));
    call_both(alone, spread);
    assert_same_weights(alone.model, spread.model);
    destroy(spread);
    destroy(alone);
}

static void read_moment_of_both(trainer alone, trainer spread) {
    float moments[2][16];
    const char *bias = tg_model_weight_name(alone.model, 1);
    assert_ok(tg_executor_read_moment(alone.executor, bias, TG_MOMENT_FIRST, moments[0], 16));
    assert_ok(tg_executor_read_moment(spread.executor, bias, TG_MOMENT_FIRST, moments[1], 16));
    assert_memory_equal(moments[0], moments[1], sizeof *moments);
}

static void save_and_compare(trainer alone, trainer spread) {
    char path[64];
    snprintf(path, sizeof path, "saved-by-%d.safetensors", (int)getpid());
    tg_model *loaded = NULL;
    assert_ok(tg_executor_save_model(spread.executor, path));
    assert_ok(tg_model_open("mlp:width=16", 0, &loaded));
    assert_ok(tg_model_load(loaded, path));
    assert_same_weights(alone.model, loaded);
    tg_model_destroy(loaded);
    unlink(path);
}

TEST(ranks_read_and_save_alone_while_the_others_go_on) {
    trainer alone = make_trainer(NULL);
    trainer spread = make_trainer(ranks);
    for (int32_t turn = 0; turn <= ranks->count; turn++) {
        call_both(alone, spread);
        if (ranks->rank == turn) assert_same_weights(alone.model, spread.model);
        if (ranks->rank == (turn + 1) % ranks->count) read_moment_of_both(alone, spread);
        if (ranks->rank == (turn + 2) % ranks->count) save_and_compare(alone, spread);
    }
    if (ranks->rank == 1) assert_same_weights(alone.model, spread.model);
    destroy(spread);
    destroy(alone);
    assert_ok(tg_ranks_agree(ranks, TG_OK, NULL));
}

static void count_cached_writes(void *count, tg_log_level level, const char *message) {
    (void)level;
    *(int *)count += strstr(message, "in the background, from the page cache") != NULL;
}

TEST(ranks_write_in_the_background_without_a_snapshot) {
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.ranks = ranks;
    tg_options options;
    tg_options_init(&options);
    options.machine = &machine;
    options.replicas = ranks->count;
    options.micro_batch = 1;
    trainer own;
    tg_dataset *data = NULL;
    assert_ok(tg_model_open("mlp:width=16", 3, &own.model));
    assert_ok(tg_executor_create(own.model, &options, NULL, &own.executor));
    assert_ok(tg_executor_synthetic_data(own.executor, &data));
    assert_ok(tg_executor_set_data(own.executor, data, NULL));
    char path[64];
    snprintf(path, sizeof path, "written-by-%ld.safetensors", (long)getppid());
    tg_checkpointer *writer = NULL;
    assert_ok(tg_checkpointer_create_shared(ranks, path, &writer));
    int cached_writes = 0;
    tg_log_set_callback(count_cached_writes, &cached_writes);
    assert_ok(tg_executor_train(own.executor, 2, NULL));
    assert_ok(tg_checkpointer_write(writer, own.executor, NULL));
    assert_ok(tg_executor_train(own.executor, 1, NULL));
    assert_ok(tg_ranks_agree(ranks, tg_checkpointer_wait(writer), NULL));
    tg_log_set_callback(NULL, NULL);
    assert_int_equal(cached_writes, 1);
    assert_int_equal(tg_executor_transfers(own.executor)->snapshots, 0);
    assert_ok(tg_executor_load_state(own.executor, path));
    assert_int_equal(tg_executor_steps(own.executor), 2);
    assert_ok(tg_ranks_agree(ranks, TG_OK, NULL));
    unlink(path);
    tg_checkpointer_destroy(writer);
    destroy(own);
    tg_dataset_destroy(data);
}

static tg_status fill_with_rank(void *context, int64_t step, const tg_array *arrays, int32_t count) {
    (void)context, (void)count;
    *(float *)arrays->data = (float)(step > 0 && ranks->rank == 3);
    return TG_OK;
}

TEST(other_rows_or_calls_are_refused_on_every_rank) {
    static float pixels[ROWS * PIXELS];
    int32_t labels[ROWS] = {[ROWS - 1] = ranks->rank == 2};
    tg_array inputs[] = {{"x", TG_F32, {4, {ROWS, 1, 28, 28}}, pixels},
                         {"label", TG_I32, {1, {ROWS}}, labels}};
    trainer spread = make_trainer(ranks);
    assert_fails(tg_executor_call(spread.executor, inputs, 2, NULL, NULL, NULL), TG_INVALID,
                 "rank 2 has other rows");
    assert_fails(tg_executor_stream(spread.executor, 1 + (ranks->rank == 1), fill_with_rank, NULL, NULL),
                 TG_INVALID, "rank 1 is at a call of 2 x training step; all must make the same calls");
    assert_int_equal(tg_executor_steps(spread.executor), 0);
    assert_fails(tg_executor_stream(spread.executor, 3, fill_with_rank, NULL, NULL), TG_INVALID,
                 "rank 3 has other rows");
    assert_int_equal(tg_executor_steps(spread.executor), 1);
    destroy(spread);
}

static tg_status fail_on_rank_two(void *context, int64_t step, const tg_array *arrays, int32_t count) {
    (void)context, (void)arrays, (void)count;
    return ranks->rank == 2 && step == 3 ? TG_IO_ERROR : TG_OK;
}

TEST(one_ranks_failure_or_stop_reaches_all) {
    trainer spread = make_trainer(ranks);
    assert_fails(tg_executor_stream(spread.executor, 9, fail_on_rank_two, NULL, NULL), TG_IO_ERROR,
                 "rank 2: the callback");
    assert_int_equal(tg_executor_steps(spread.executor), 3);
    if (ranks->rank == 3) tg_executor_request_stop(spread.executor);
    assert_fails(tg_executor_stream(spread.executor, 3, fail_on_rank_two, NULL, NULL), TG_STOPPED,
                 "after 1 steps");
    assert_false(tg_ranks_are_broken(ranks));
    destroy(spread);
}

static int start_ranks(const char *program) {
    char module[4096];
    snprintf(module, sizeof module, "%s/libtegula_mpi.so",
             getenv("TEGULA_BUILD") ? getenv("TEGULA_BUILD") : "build");
    if (access(module, F_OK) != 0) return SKIPPED;
    /* Open MPI keeps what it allocates. */
    setenv("ASAN_OPTIONS", "detect_leaks=0", 1);
    execlp("mpirun", "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "pml",
           "ob1", "--mca", "btl", "self,vader", "-n", "4", program, NULL);
    return SKIPPED;
}

int main(int argc, char **argv) {
    (void)argc;
    if (!tg_launcher_detect().is_present) return start_ranks(argv[0]);
    assert_ok(tg_ranks_from_launcher(&ranks));
    tg_ranks_set_timeout(ranks, 120);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_may_pass_the_limits_on_bytes_and_tags),
        cmocka_unit_test(every_rank_gets_the_outputs_and_weights_of_one_process),
        cmocka_unit_test(ranks_read_and_save_alone_while_the_others_go_on),
        cmocka_unit_test(ranks_write_in_the_background_without_a_snapshot),
        cmocka_unit_test(other_rows_or_calls_are_refused_on_every_rank),
        cmocka_unit_test(one_ranks_failure_or_stop_reaches_all),
    };
    if (cmocka_run_group_tests(tests, NULL, NULL) != 0) tg_ranks_abort(ranks, 1);
    tg_status status = tg_ranks_finish(ranks, TG_OK, NULL);
    tg_ranks_destroy(ranks);
    return status != TG_OK;
}
