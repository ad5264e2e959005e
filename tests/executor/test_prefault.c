/* Pages that are touched ahead of an executor change nothing but the time. */
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/state/device_copy.h"
#include "runtime/state/prefault.h"
#include "scheduler/topology.h"
#include "tegula/state.h"
#include "tests/executor/training.h"

enum { MEBIBYTE = 1 << 20, WANTED_BYTES = 20 * MEBIBYTE };

static uint64_t bits_after_hint(int64_t bytes) {
    tg_optimizer adam;
    tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
    training run;
    training_init(&run, 4);
    run.options.optimizer = &adam;
    tg_state_prefault(bytes);
    training_start(&run, "mlp");
    assert_ok(tg_executor_train(run.executor, 2, NULL));
    return training_finish(&run);
}

TEST(any_hint_gives_the_same_bits) {
    const uint64_t expected = bits_after_hint(0);
    const int64_t hints[] = {-1, WANTED_BYTES, INT64_MAX};
    for (int i = 0; i < TG_COUNT_OF(hints); i++) assert_int_equal(bits_after_hint(hints[i]), expected);
}

TEST(parts_are_zeros_and_outlast_the_rest) {
    const int64_t sizes[] = {3 * MEBIBYTE + 1, 100, (int64_t)4 * MEBIBYTE, (int64_t)2 * WANTED_BYTES};
    char *parts[TG_COUNT_OF(sizes)];
    tg_machine machine;
    assert_ok(tg_machine_describe(&machine));
    tg_state_prefault(WANTED_BYTES);
    const int64_t allocations = tg_alloc_count();
    tg_copies_lock();
    for (int i = 0; i < TG_COUNT_OF(sizes); i++) parts[i] = tg_prefault_take(sizes[i]);
    tg_prefault_end();
    tg_copies_unlock();
    const bool is_followed = machine.cpu_count > 1 && machine.numa_node_count <= 1;
    assert_int_equal(tg_alloc_count() - allocations, is_followed ? 2 : 4);
    for (int i = 0; i < TG_COUNT_OF(sizes); i++) {
        assert_int_equal(parts[i][0] | parts[i][sizes[i] - 1], 0);
        parts[i][0] = parts[i][sizes[i] - 1] = 1;
        tg_free_pages(parts[i], (size_t)sizes[i]);
    }
}

TEST(a_forked_child_does_not_wait_for_the_thread) {
    tg_state_prefault(WANTED_BYTES);
    const pid_t child = fork();
    tg_state_prefault(0);
    if (child == 0) _exit(0);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_hint_gives_the_same_bits),
        cmocka_unit_test(parts_are_zeros_and_outlast_the_rest),
        cmocka_unit_test(a_forked_child_does_not_wait_for_the_thread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
