/* The pool's promises to the program around it. */
#include <fenv.h>
#include <float.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "scheduler/pool/pool.h"
#include "tests/support/check.h"

enum { WORKERS = 4 };

/* Four threads on any machine; and with the second, every item on its own home. */
static const tg_task_options chaotic = {.worker_count = WORKERS, .chaos_seed = 1};
static const tg_task_options at_home = {.worker_count = WORKERS, .chaos_seed = 1, .keep_at_home = true};

static tg_pool *pool;
static tg_task_graph *graph;

static tg_status try_build(const tg_task_options *options, const tg_task *tasks, int32_t count) {
    TG_TRY(tg_pool_acquire(&pool));
    TG_TRY(tg_task_graph_create(pool, options, &graph));
    for (int32_t i = 0; i < count; i++) TG_TRY(tg_task_graph_add(graph, &tasks[i], NULL));
    return tg_task_graph_seal(graph);
}

static void build(const tg_task_options *options, tg_task_fn function, void *context, int64_t count) {
    assert_ok(try_build(
        options, &(tg_task){.function = function, .context = context, .count = count, .seconds = 1}, 1));
}

static int clean_up(void **state) {
    (void)state;
    tg_task_graph_destroy(graph);
    tg_pool_release(pool);
    graph = NULL;
    pool = NULL;
    return 0;
}

static void count_items(void *total, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    *(_Atomic int64_t *)total += end - begin;
}

static void note_worker(void *workers, int64_t begin, int64_t end, int32_t worker) {
    for (int64_t i = begin; i < end; i++) ((int32_t *)workers)[i] = worker;
}

TEST(items_can_be_kept_at_home) {
    int32_t workers[1001] = {0};
    const tg_task_options options[] = {at_home, {.worker_count = 64, .keep_at_home = true}};
    for (int i = 0; i < 4; i++) {
        int32_t count = i / 2 ? 1001 : 3;
        build(&options[i % 2], note_worker, workers, count);
        tg_task_graph_run(graph);
        for (int32_t item = 0; item < count; item++)
            assert_int_equal(workers[item], item * tg_task_graph_worker_count(graph) / count);
        clean_up(NULL);
    }
}

/* Item 0 holds its worker until all the others are done, so the rest of its share has to be stolen. */
static void wait_for_the_rest(void *total, int64_t begin, int64_t end, int32_t worker) {
    count_items(total, begin, end, worker);
    while (begin == 0 && *(_Atomic int64_t *)total < 64) usleep(100);
}

TEST(thieves_split_the_range_of_a_busy_worker) {
    _Atomic int64_t total = 0;
    build(&chaotic, wait_for_the_rest, &total, 64);
    tg_task_graph_run(graph);
    assert_int_equal(total, 64);
}

TEST(empty_graphs_and_huge_counts_run) {
    assert_ok(try_build(&chaotic, NULL, 0));
    tg_task_graph_run(graph);
    clean_up(NULL);
    _Atomic int64_t total = 0;
    build(&chaotic, count_items, &total, INT64_MAX);
    tg_task_graph_run(graph);
    assert_int_equal(total, INT64_MAX);
}

typedef struct surroundings {
    bool flushes, rounds_to_nearest, blocks_signals;
    cpu_set_t cpus;
} surroundings;

static surroundings look_around(void) {
    volatile float smallest = FLT_MIN;
    volatile float denormal = FLT_TRUE_MIN;
    volatile float one = 1;
    volatile float quarter = smallest / 4;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    surroundings seen = {.flushes = quarter == 0 && denormal * 0x1p30F == 0,
                         .rounds_to_nearest = one + smallest == 1,
                         .blocks_signals = sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGTERM)};
    sched_getaffinity(0, sizeof seen.cpus, &seen.cpus);
    return seen;
}

static void note_surroundings(void *all, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end;
    ((surroundings *)all)[worker] = look_around();
}

static void assert_same_surroundings(surroundings before) {
    surroundings now = look_around();
    assert_true(!now.flushes && !now.rounds_to_nearest && !now.blocks_signals);
    assert_true(CPU_EQUAL(&now.cpus, &before.cpus));
}

TEST(workers_share_one_mode_and_the_caller_gets_its_own_back) {
    surroundings seen[WORKERS] = {0};
    fesetround(FE_UPWARD);
    surroundings before = look_around();
    build(&at_home, note_surroundings, seen, WORKERS);
    /* Start on the last CPU, so that the caller has to be moved. */
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        if (CPU_ISSET(cpu, &before.cpus)) sched_setaffinity(0, sizeof one, &one);
    }
    sched_setaffinity(0, sizeof before.cpus, &before.cpus);
    tg_task_graph_run(graph);
    assert_same_surroundings(before);
    tg_task_graph_enter(graph);
    tg_task_graph_run(graph);
    assert_true(look_around().flushes);
    tg_task_graph_leave(graph);
    assert_same_surroundings(before);
    fesetround(FE_TONEAREST);
    for (int i = 0; i < WORKERS; i++) {
        cpu_set_t inside;
        CPU_AND(&inside, &seen[i].cpus, &before.cpus);
        assert_true(seen[i].flushes && seen[i].rounds_to_nearest && CPU_EQUAL(&inside, &seen[i].cpus));
        assert_int_equal(seen[i].blocks_signals, i > 0);
        if (i > 0 && CPU_COUNT(&before.cpus) > 1) assert_true(CPU_COUNT(&inside) < CPU_COUNT(&before.cpus));
    }
}

static double cpu_seconds(clockid_t clock) {
    struct timespec now;
    assert_int_equal(clock_gettime(clock, &now), 0);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void note_clock(void *clocks, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end;
    pthread_getcpuclockid(pthread_self(), (clockid_t *)clocks + worker);
}

/* The threads' CPU clocks come to a full stop, however long a busy machine takes to let them. */
TEST(an_idle_pool_uses_no_cpu) {
    clockid_t clocks[WORKERS] = {0};
    build(&at_home, note_clock, clocks, WORKERS);
    tg_task_graph_run(graph);
    double used = 0;
    double earlier = -1;
    for (int attempt = 0; attempt < 100 && used != earlier; attempt++) {
        usleep(50000);
        earlier = used;
        used = 0;
        for (int i = 1; i < WORKERS; i++) used += cpu_seconds(clocks[i]);
    }
    assert_true(used == earlier && used < 0.04);
}

typedef struct slow_event {
    double due;
    int64_t poll_count;
} slow_event;

static bool is_due(void *context) {
    slow_event *event = context;
    const double now = tg_clock_seconds();
    event->poll_count += now > event->due - 0.05;
    return now > event->due;
}

TEST(a_long_wait_polls_between_naps) {
    for (int32_t count = 1; count <= 2; count++) { /* a serial graph, and one that is not */
        slow_event events[2] = {{.due = tg_clock_seconds() + 0.1}, {.due = 0}};
        tg_task tasks[] = {{.poll = is_due, .context = &events[0]}, {.poll = is_due, .context = &events[1]}};
        assert_ok(try_build(&chaotic, tasks, count));
        tg_task_graph_run(graph);
        assert_in_range(events[0].poll_count, 1, 20000);
        assert_int_equal(events[1].poll_count, count - 1);
        clean_up(NULL);
    }
}

static bool has_items(void *total) {
    return *(_Atomic int64_t *)total > 0;
}

TEST(an_open_polled_node_holds_back_no_other_work) {
    _Atomic int64_t total = 0;
    tg_task tasks[] = {{.poll = has_items, .context = &total},
                       {.function = count_items, .context = &total, .count = 1}};
    assert_ok(try_build(&(tg_task_options){.worker_count = 1}, tasks, 2));
    tg_task_graph_run(graph);
    assert_int_equal(total, 1);
}

static struct { int32_t entries[64], count; } calls;

static void note_call(void *number, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    calls.entries[calls.count++] = *(const int32_t *)number;
}

static bool has_all_calls(void *count) {
    return calls.count == *(const int32_t *)count;
}

/* Each link of a chain readies the next link, an early branch and a late one, as a backward pass does. */
TEST(a_lone_worker_keeps_the_order_beside_a_polled_node) {
    enum { LINKS = 10, COUNT = 3 * LINKS };
    int32_t numbers[COUNT + 1];
    assert_ok(tg_pool_acquire(&pool));
    assert_ok(tg_task_graph_create(pool, &(tg_task_options){.worker_count = 1}, &graph));
    for (int32_t node = 0; node <= COUNT; node++) {
        numbers[node] = node;
        tg_task task = {note_call, .context = &numbers[node], .count = 1, .seconds = 1e-5};
        if (node == COUNT) task = (tg_task){.poll = has_all_calls, .context = &numbers[node]};
        assert_ok(tg_task_graph_add(graph, &task, NULL));
    }
    for (int32_t link = 0; link < LINKS; link++) {
        assert_ok(tg_task_graph_order(graph, 2 * link, 2 * link + 1));
        assert_ok(tg_task_graph_order(graph, 2 * link, 2 * LINKS + link));
        if (link > 0) assert_ok(tg_task_graph_order(graph, 2 * link - 2, 2 * link));
    }
    assert_ok(tg_task_graph_seal(graph));
    tg_task_graph_run(graph);
    assert_memory_equal(calls.entries, numbers, COUNT * sizeof *numbers);
}

static bool notes_items_midway(void *context) {
    _Atomic int64_t *totals = context;
    totals[1] += totals[0] > 0 && totals[0] < 8;
    return totals[0] == 8;
}

TEST(a_lone_worker_polls_within_a_long_node) {
    _Atomic int64_t totals[2] = {0};
    tg_task tasks[] = {{.poll = notes_items_midway, .context = totals},
                       {.function = count_items, .context = totals, .count = 8, .seconds = 1}};
    assert_ok(try_build(&(tg_task_options){.worker_count = 1}, tasks, 2));
    tg_task_graph_run(graph);
    assert_int_equal(totals[1], 7);
}

static bool counts_polls(void *context) {
    _Atomic int64_t *totals = context;
    totals[1]++;
    return totals[0] == 200;
}

TEST(small_jobs_share_a_poll) {
    _Atomic int64_t totals[2] = {0};
    tg_task tasks[201] = {{.poll = counts_polls, .context = totals}};
    for (int i = 1; i <= 200; i++)
        tasks[i] = (tg_task){count_items, .context = totals, .count = 1, .seconds = 3e-6};
    assert_ok(try_build(&(tg_task_options){.worker_count = 1}, tasks, 201));
    tg_task_graph_run(graph);
    assert_in_range(totals[1], 10, 30);
}

TEST(a_forked_child_runs_its_parents_graph_alone) {
    _Atomic int64_t total = 0;
    build(&at_home, count_items, &total, 100);
    tg_task_graph_run(graph);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        tg_task_graph_run(graph);
        clean_up(NULL);
        _exit(total == 200 ? 0 : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

TEST(mistakes_in_building_are_named) {
    assert_fails(try_build(&(tg_task_options){.worker_count = -1}, NULL, 0), TG_INVALID, "-1 workers");
    assert_ok(tg_task_graph_create(pool, &chaotic, &graph));
    assert_fails(tg_task_graph_add(graph, &(tg_task){.count = -1}, NULL), TG_INVALID, "-1 items");
    assert_fails(tg_task_graph_add(graph, &(tg_task){.domain = 1}, NULL), TG_INVALID, "domain 1");
    for (int i = 0; i < 3; i++) assert_ok(tg_task_graph_add(graph, &(tg_task){0}, NULL));
    assert_fails(tg_task_graph_order(graph, 0, 3), TG_INVALID, "has 3 nodes");
    assert_ok(tg_task_graph_order(graph, 1, 2));
    assert_ok(tg_task_graph_order(graph, 2, 1));
    assert_fails(tg_task_graph_seal(graph), TG_INVALID, "cycle, so node 1");
    clean_up(NULL);
    assert_ok(try_build(&chaotic, NULL, 0));
    assert_fails(tg_task_graph_add(graph, &(tg_task){0}, NULL), TG_INVALID, "sealed");
}

TEST(every_allocation_may_fail) {
    static tg_task tasks[2000];
    for (int i = 0; i < 2000; i++) tasks[i] = (tg_task){.function = count_items, .count = 9};
    int64_t failures = 0;
    for (tg_status status = TG_NO_MEMORY; status != TG_OK; failures += status != TG_OK) {
        tg_alloc_fail_at(tg_alloc_count() + 1 + failures);
        status = try_build(&chaotic, tasks, 2000);
        assert_true(status == TG_OK || status == TG_NO_MEMORY);
        clean_up(NULL);
    }
    tg_alloc_fail_at(0);
    assert_true(failures > 20);
}

TEST(a_thread_that_cannot_start_is_a_status) {
    pthread_attr_t usual;
    pthread_attr_t impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, SIZE_MAX / 4 + 1);
    assert_int_equal(pthread_setattr_default_np(&impossible), 0);
    _Atomic int64_t total = 0;
    tg_status status =
        try_build(&chaotic, &(tg_task){.function = count_items, .context = &total, .count = 9}, 1);
    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&usual);
    pthread_attr_destroy(&impossible);
    assert_fails(status, TG_IO_ERROR, "cannot start the thread that is worker 2 of 4");
    assert_ok(tg_task_graph_seal(graph));
    tg_task_graph_run(graph);
    assert_int_equal(total, 9);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(items_can_be_kept_at_home, clean_up),
        cmocka_unit_test_teardown(thieves_split_the_range_of_a_busy_worker, clean_up),
        cmocka_unit_test_teardown(empty_graphs_and_huge_counts_run, clean_up),
        cmocka_unit_test_teardown(workers_share_one_mode_and_the_caller_gets_its_own_back, clean_up),
        cmocka_unit_test_teardown(an_idle_pool_uses_no_cpu, clean_up),
        cmocka_unit_test_teardown(a_long_wait_polls_between_naps, clean_up),
        cmocka_unit_test_teardown(an_open_polled_node_holds_back_no_other_work, clean_up),
        cmocka_unit_test_teardown(a_lone_worker_keeps_the_order_beside_a_polled_node, clean_up),
        cmocka_unit_test_teardown(a_lone_worker_polls_within_a_long_node, clean_up),
        cmocka_unit_test_teardown(small_jobs_share_a_poll, clean_up),
        cmocka_unit_test_teardown(a_forked_child_runs_its_parents_graph_alone, clean_up),
        cmocka_unit_test_teardown(mistakes_in_building_are_named, clean_up),
        cmocka_unit_test_teardown(every_allocation_may_fail, clean_up),
        cmocka_unit_test_teardown(a_thread_that_cannot_start_is_a_status, clean_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
