/* Profiles through the library, and the pool's trace beneath them. */
#include <jansson.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "scheduler/pool/pool.h"
#include "tegula/profile.h"
#include "tests/executor/training.h"

static void start_pipeline(training *run) {
    training_init(run, 4);
    run->options.devices = 2;
    run->options.accumulate = 2;
    run->machine.chaos_seed = 7;
    run->machine.worker_count = 3;
    training_start(run, "mlp:width=16");
}

static json_t *finish(tg_executor *executor) {
    tg_profile *profile = NULL;
    assert_ok(tg_executor_finish_profile(executor, &profile));
    json_t *document = json_loads(tg_profile_json(profile), 0, NULL);
    assert_non_null(document);
    tg_profile_destroy(profile);
    return document;
}

static void assert_window(tg_executor *executor, int first_step, int step_count) {
    json_t *document = finish(executor);
    const json_t *recording = json_object_get(document, "recording");
    assert_int_equal(json_integer_value(json_object_get(recording, "first_step")), first_step);
    assert_int_equal(json_array_size(json_object_get(recording, "steps_ms")), step_count);
    json_decref(document);
}

TEST(a_window_is_recorded_without_allocating) {
    training run;
    start_pipeline(&run);
    assert_ok(tg_executor_start_profile(run.executor, NULL));
    int64_t before = tg_alloc_count();
    for (int call = 0; call < 10; call++) assert_ok(tg_executor_train(run.executor, 4, NULL));
    assert_int_equal(tg_alloc_count(), before);
    assert_window(run.executor, 4, 20);

    assert_ok(tg_executor_start_profile(run.executor, NULL));
    assert_ok(tg_executor_train(run.executor, 2, NULL));
    assert_window(run.executor, 41, 2);

    tg_profile_options options;
    tg_profile_options_init(&options);
    options.events = 1;
    assert_ok(tg_executor_start_profile(run.executor, &options));
    assert_ok(tg_executor_train(run.executor, 9, NULL));
    assert_window(run.executor, 46, 1);
    training_finish(&run);
}

TEST(a_recording_outlasts_detaching_and_compiling_again) {
    training run;
    start_pipeline(&run);
    assert_ok(tg_executor_start_profile(run.executor, NULL));
    assert_ok(tg_executor_train(run.executor, 5, NULL));
    tg_optimizer optimizer = *tg_executor_options(run.executor)->optimizer;
    optimizer.clip_norm = 1;
    assert_ok(tg_executor_set_optimizer(run.executor, &optimizer));
    for (int call = 0; call < 2; call++) {
        assert_ok(tg_executor_train(run.executor, 1, NULL));
        assert_ok(tg_executor_detach(run.executor));
    }
    assert_window(run.executor, 6, 2);
    assert_ok(tg_executor_start_profile(run.executor, NULL));
    training_finish(&run);
}

static tg_status fill_slowly(void *context, int64_t step, const tg_array *arrays, int32_t count) {
    (void)context, (void)step;
    for (int32_t i = 0; i < count; i++) {
        size_t bytes = tg_dtype_bytes(arrays[i].type);
        for (int d = 0; d < arrays[i].shape.rank; d++) bytes *= (size_t)arrays[i].shape.size[d];
        memset(arrays[i].data, 0, bytes);
    }
    nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    return TG_OK;
}

TEST(a_slow_source_is_the_first_finding) {
    training run;
    training_init(&run, 4);
    /* More would wait for each other on a busy machine, and that would come first. */
    run.machine.worker_count = 1;
    training_start(&run, "mlp:width=16");
    assert_ok(tg_executor_start_profile(run.executor, NULL));
    assert_ok(tg_executor_stream(run.executor, 3, fill_slowly, NULL, NULL));
    tg_profile *profile = NULL;
    assert_ok(tg_executor_finish_profile(run.executor, &profile));
    training_finish(&run);
    assert_string_equal(tg_profile_finding(profile, 0)->kind, "data");
    assert_true(tg_profile_finding(profile, 0)->cost_ms >= 50);
    assert_non_null(strstr(tg_profile_summary(profile), "1. The devices wait for data"));
    assert_null(tg_profile_finding(profile, 100));
    tg_profile_destroy(profile);
}

TEST(misuse_is_refused) {
    training run;
    start_pipeline(&run);
    tg_profile *profile = NULL;
    assert_fails(tg_executor_finish_profile(run.executor, &profile), TG_INVALID, "tg_executor_start_profile");
    assert_ok(tg_executor_start_profile(run.executor, NULL));
    assert_fails(tg_executor_finish_profile(run.executor, &profile), TG_INVALID, "no step was made");
    tg_profile_options options;
    tg_profile_options_init(&options);
    options.steps = 0;
    assert_fails(tg_executor_start_profile(run.executor, &options), TG_INVALID, "cannot profile 0 steps");
    assert_fails(tg_profile_write(NULL, "folder"), TG_INVALID, "profile is NULL");
    assert_fails(tg_profile_prepare_folder(""), TG_INVALID, "name of a folder");
    training_finish(&run);
}

/* A failed allocation that only costs a finding or a calibration may be passed over. */
TEST(any_allocation_may_fail) {
    training run;
    training_init(&run, 2);
    run.options.devices = 2;
    training_start(&run, "tiny");
    for (int64_t countdown = 1, used = INT64_MAX; countdown <= used; countdown++) {
        assert_ok(tg_executor_start_profile(run.executor,
                                            &(tg_profile_options){sizeof(tg_profile_options), 0, 1, 1}));
        assert_ok(tg_executor_train(run.executor, 1, NULL));
        tg_profile *profile = NULL;
        int64_t before = tg_alloc_count();
        tg_alloc_fail_at(before + countdown);
        tg_status status = tg_executor_finish_profile(run.executor, &profile);
        tg_alloc_fail_at(0);
        assert_true(status == TG_OK ? profile != NULL : status == TG_NO_MEMORY && !profile);
        if (status == TG_OK) used = tg_alloc_count() - before;
        tg_profile_destroy(profile);
    }
    training_finish(&run);
}

/* The last items are the other worker's own, and take no time, so it has to steal or to sleep. */
static void dawdle(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)context, (void)worker;
    for (int64_t item = begin; item < end && item < 8; item++)
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
}

TEST(the_pool_records_steals_and_sleeps) {
    tg_pool *pool = NULL;
    tg_task_graph *graph = NULL;
    tg_trace trace;
    assert_ok(tg_pool_acquire(&pool));
    assert_ok(tg_task_graph_create(pool, &(tg_task_options){.worker_count = 2, .chaos_seed = 1}, &graph));
    assert_ok(tg_task_graph_add(
        graph, &(tg_task){dawdle, .count = 16, .seconds = 0.016, .tag = {.instruction = 5}}, NULL));
    assert_ok(tg_task_graph_seal(graph));
    assert_ok(tg_trace_init(&trace, 2, 1000));
    tg_task_graph_trace(graph, &trace);
    for (int run = 0; run < 4; run++) {
        tg_task_graph_run(graph);
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    int steals = 0;
    int sleeps = 0;
    double worked = 0;
    for (int worker = 0; worker < 2; worker++)
        for (int64_t i = 0; i < trace.lanes[worker].count; i++) {
            const tg_trace_event *event = &trace.lanes[worker].events[i];
            assert_true(event->tag.instruction == 5 && event->victim != worker &&
                        (i == 0 || event[-1].end <= event->begin));
            steals += event->victim >= 0;
            sleeps += event->is_sleep;
            worked += event->is_sleep ? 0 : event->end - event->begin;
        }
    assert_true(steals > 0 && sleeps > 0 && worked >= 4 * 0.016);
    assert_false(tg_trace_has_lost_events(&trace));
    tg_trace_release(&trace);

    assert_ok(tg_trace_init(&trace, 2, 1));
    for (int run = 0; run < 3; run++) tg_task_graph_run(graph);
    assert_true(tg_trace_has_lost_events(&trace) && tg_trace_count(&trace) <= 2);
    tg_task_graph_destroy(graph);
    tg_trace_release(&trace);
    tg_pool_release(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_window_is_recorded_without_allocating),
                                       cmocka_unit_test(a_recording_outlasts_detaching_and_compiling_again),
                                       cmocka_unit_test(a_slow_source_is_the_first_finding),
                                       cmocka_unit_test(misuse_is_refused),
                                       cmocka_unit_test(any_allocation_may_fail),
                                       cmocka_unit_test(the_pool_records_steals_and_sleeps)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
