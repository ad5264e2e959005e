#include "runtime/state/prefault.h"

#include <pthread.h>
#include <unistd.h>

#include "base/size.h"
#include "base/thread.h"
#include "runtime/state/device_copy.h"
#include "scheduler/topology.h"
#include "tegula/state.h"

/* Less is not worth a thread. Packing pads a weight, so one part in some more is mapped, and not touched. */
enum { FEWEST_BYTES = 8 * TG_HUGE_PAGE_BYTES, SPARE_RATIO = 8 };

static struct {
    char *pages;
    int64_t bytes, wanted_bytes;
    pid_t owner; /* of the thread, until that is joined */
    pthread_t thread;
    atomic_bool must_stop;
} reserve;

static void *touch(void *unused) {
    volatile char *pages = reserve.pages;
    for (int64_t done = 0; done < reserve.wanted_bytes && !reserve.must_stop; done += TG_PAGE_BYTES)
        pages[done] = 0;
    return unused;
}

/* A forked child lacks the thread. */
static void stop_touching(void) {
    reserve.must_stop = true;
    if (reserve.owner && reserve.owner == getpid()) pthread_join(reserve.thread, NULL);
    reserve.owner = 0;
}

void tg_prefault_end(void) {
    stop_touching();
    if (reserve.bytes > 0) tg_free_pages(reserve.pages, (size_t)reserve.bytes);
    reserve.bytes = 0;
}

void *tg_prefault_take(int64_t bytes) {
    const int64_t taken = tg_round_up(bytes, TG_HUGE_PAGE_BYTES);
    if (taken > reserve.bytes) tg_prefault_end();
    if (reserve.bytes == 0 || bytes < TG_HUGE_PAGE_BYTES) return tg_alloc_pages((size_t)bytes);
    stop_touching();
    reserve.pages += taken;
    reserve.bytes -= taken;
    return reserve.pages - taken;
}

/* With several NUMA nodes, each page must be touched first by the worker that will use it. */
static bool can_pay(int64_t bytes) {
    tg_machine machine;
    return bytes >= FEWEST_BYTES && tg_machine_describe(&machine) == TG_OK && machine.cpu_count > 1 &&
           machine.numa_node_count <= 1 && bytes < machine.memory_limit_bytes;
}

static void start(int64_t bytes) {
    const int64_t mapped = tg_round_up(bytes + bytes / SPARE_RATIO + FEWEST_BYTES, TG_HUGE_PAGE_BYTES);
    if (!(reserve.pages = tg_alloc_pages((size_t)mapped))) return;
    reserve.bytes = mapped;
    reserve.wanted_bytes = bytes;
    reserve.must_stop = false;
    if (tg_thread_start(touch, NULL, "touches the state's pages", &reserve.thread) == TG_OK)
        reserve.owner = getpid();
}

void tg_state_prefault(int64_t bytes) {
    tg_copies_lock();
    tg_prefault_end();
    if (can_pay(bytes)) start(bytes);
    tg_copies_unlock();
}
