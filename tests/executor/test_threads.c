/* Executors on several threads, and stopping one from outside. cmocka's assertions are for the main thread.
 */
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tegula/checkpoint.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

enum { THREADS = 4, STEPS = 200 };

typedef struct job {
    training run;
    pthread_t thread;
    tg_status status;
    float result;
} job;

static void *train(void *context) {
    job *self = context;
    self->status = tg_executor_train(self->run.executor, STEPS, NULL);
    return NULL;
}

static uint64_t bits_after(int64_t steps) {
    training run;
    training_init(&run, ROWS);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_train(run.executor, steps, NULL));
    return training_finish(&run);
}

TEST(models_train_side_by_side) {
    job jobs[THREADS];
    for (job *each = jobs; each < jobs + THREADS; each++) {
        training_init(&each->run, ROWS);
        each->run.machine.chaos_seed = (uint64_t)(each - jobs);
        small_start(&each->run, TG_F32);
        assert_int_equal(pthread_create(&each->thread, NULL, train, each), 0);
    }
    uint64_t expected = bits_after(STEPS);
    for (job *each = jobs; each < jobs + THREADS; each++) {
        pthread_join(each->thread, NULL);
        assert_int_equal(each->status, TG_OK);
        assert_int_equal(training_finish(&each->run), expected);
    }
}

static void *serve(void *context) {
    job *self = context;
    tg_executor *executor = NULL;
    const tg_array *outputs = NULL;
    self->status = tg_executor_create(self->run.model, &self->run.options, NULL, &executor);
    for (int i = 0; i < STEPS && self->status == TG_OK; i++)
        self->status = call_on_rows(executor, ROWS, NULL, &outputs, NULL);
    if (self->status == TG_OK) self->result = *(const float *)outputs[0].data;
    tg_executor_destroy(executor);
    return NULL;
}

TEST(one_model_serves_several_threads) {
    training run;
    training_init(&run, ROWS);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_train(run.executor, 5, NULL));
    job jobs[THREADS];
    for (job *each = jobs; each < jobs + THREADS; each++) {
        training_init(&each->run, ROWS);
        each->run.model = run.model;
        each->run.options.mode = TG_MODE_INFERENCE;
        assert_int_equal(pthread_create(&each->thread, NULL, serve, each), 0);
    }
    for (job *each = jobs; each < jobs + THREADS; each++) pthread_join(each->thread, NULL);
    assert_int_equal(tg_executor_transfers(run.executor)->downloads, 0);
    tg_executor *alone = executor_for(run.model, TG_MODE_INFERENCE, ROWS);
    for (job *each = jobs; each < jobs + THREADS; each++) {
        assert_int_equal(each->status, TG_OK);
        assert_true(each->result == *(const float *)result_of(alone, ROWS, NULL, "y")->data);
    }
    tg_executor_destroy(alone);
    training_finish(&run);
}

static tg_executor *_Atomic to_stop;

static void stop_on_signal(int number) {
    (void)number;
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): it sets an atomic flag
    tg_executor_request_stop(to_stop);
}

static void *stop_soon(void *executor) {
    usleep(5000);
    tg_executor_request_stop(executor);
    return NULL;
}

TEST(a_long_call_stops_between_steps) {
    training run;
    training_init(&run, ROWS);
    small_start(&run, TG_F32);
    tg_executor_request_stop(run.executor);
    assert_fails(tg_executor_train(run.executor, 1, NULL), TG_STOPPED, "after 0 steps");
    tg_executor_request_stop(run.executor);
    assert_true(tg_executor_cancel_stop(run.executor));
    assert_false(tg_executor_cancel_stop(run.executor));

    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, stop_soon, run.executor), 0);
    assert_fails(tg_executor_train(run.executor, INT64_MAX, NULL), TG_STOPPED, "stopped");
    pthread_join(thread, NULL);
    to_stop = run.executor;
    signal(SIGALRM, stop_on_signal);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 5000}, NULL);
    assert_fails(tg_executor_train(run.executor, INT64_MAX, NULL), TG_STOPPED, "stopped");
    assert_ok(tg_executor_train(run.executor, 3, NULL));
    uint64_t expected = bits_after(tg_executor_steps(run.executor));
    assert_int_equal(training_finish(&run), expected);
}

TEST(a_forked_child_is_refused_its_parents_threads) {
    training run;
    training_init(&run, 4);
    training_start(&run, "tiny");
    tg_checkpointer *checkpointer = NULL;
    assert_ok(tg_checkpointer_create("run", &checkpointer));
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        bool is_refused = tg_executor_train(run.executor, INT32_MAX, NULL) == TG_INVALID &&
                          tg_checkpointer_write(checkpointer, run.executor, NULL) == TG_INVALID;
        tg_checkpointer_destroy(checkpointer);
        tg_executor_destroy(run.executor);
        _exit(!is_refused);
    }
    int ending = -1;
    assert_int_equal(waitpid(child, &ending, 0), child);
    assert_int_equal(ending, 0);
    assert_int_equal(access("run.lock", F_OK), 0);
    assert_ok(tg_executor_train(run.executor, STEPS, NULL));
    tg_checkpointer_destroy(checkpointer);
    training_finish(&run);
    assert_int_equal(empty_scratch(), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(models_train_side_by_side),
                                       cmocka_unit_test(one_model_serves_several_threads),
                                       cmocka_unit_test(a_forked_child_is_refused_its_parents_threads),
                                       cmocka_unit_test(a_long_call_stops_between_steps)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
