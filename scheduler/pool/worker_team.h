/* The workers of one sealed graph, and the state of its run. worker_team.c sets them up, work.c runs jobs and
 * steals, and idle.c spins, sleeps and wakes.
 *
 * A ready share is in exactly one place: a worker's mailbox, its deque, its open range, or its own hands.
 * Thieves can reach the first three, so a run does not wait for a worker that is slow to wake.
 *
 * A thief probes one victim in each of its levels (worker_tree.h), and another one each time. So that work
 * which only one worker has is found by many in a logarithm of the time, thieves pass on leads: the name of
 * a worker that had some. */
#ifndef TG_SCHEDULER_POOL_WORKER_TEAM_H
#define TG_SCHEDULER_POOL_WORKER_TEAM_H

#include <stdalign.h>

#include "base/random.h"
#include "scheduler/pool/deque.h"
#include "scheduler/pool/mailbox.h"
#include "scheduler/pool/range.h"
#include "scheduler/pool/threads.h"
#include "scheduler/pool/worker_tree.h"

/* Processors fetch cache lines in pairs, so what different threads write is kept two lines apart. */
enum { TG_APART = 128 };

typedef struct tg_worker_team tg_worker_team;

typedef struct tg_level {
    tg_worker_span workers;
    int32_t victim; /* the one to probe next */
} tg_level;

typedef struct tg_worker {
    /* Written by others. */
    alignas(TG_APART) tg_mailbox mailbox;
    _Atomic uint32_t is_asleep;
    _Atomic int32_t lead; /* whom to probe before the victim of that level, or TG_NO_ITEM */
    tg_wake_request wake_request;

    /* Written by the worker and watched by thieves. */
    alignas(TG_APART) tg_open_range range;
    tg_deque deque;
    _Atomic int32_t supplier; /* a lead for others: whom it has lately stolen from, or TG_NO_ITEM */

    /* The worker's own. */
    alignas(TG_APART) tg_worker_team *worker_team;
    int32_t index;
    int32_t next;     /* the share that it runs next, or TG_NO_ITEM */
    tg_mail overflow; /* shares that did not fit in the deque */
    tg_level *levels; /* of those that it may steal from, nearest first */
    int32_t level_count;
    int32_t wake_level; /* the nearest in which it has woken no thief for the share in hand */
    _Atomic int64_t probes, wake_ups, posts;
    tg_random random;
    /* For a trace, which hears of them with the next work: only then is a run known to be going on. */
    int32_t robbed; /* whose work it has in hand, or TG_NO_ITEM */
    double slept_at, woke_at;
} tg_worker;

/* Both count up, and whoever completes one sets it back to 0 for the next run. */
typedef struct tg_job_progress {
    _Atomic int32_t predecessors, chunks;
} tg_job_progress;

struct tg_worker_team {
    tg_replay replay;
    tg_pool *pool;
    tg_worker *workers;
    tg_job_progress *progress;
    tg_mail *links;  /* by share */
    tg_trace *trace; /* or NULL */
    bool is_chaotic;
    bool is_crowded;  /* more workers than CPUs */
    bool is_orphaned; /* after a fork, where the caller is alone and gets all the mail */
    atomic_bool is_closing;
    tg_cpus caller_cpus;

    alignas(TG_APART) _Atomic int32_t sleeper_count;
    _Atomic int32_t pool_thread_count;              /* wake requests not yet served to the end */
    _Atomic uint64_t sleepers[TG_MAX_WORKERS / 64]; /* a bit for each; `is_asleep` has the last word */

    alignas(TG_APART) _Atomic int32_t open_sinks;
    tg_mailbox polled_mailbox; /* polled jobs that are ready to start */

    alignas(TG_APART) int32_t *polled_jobs; /* started and not complete; the caller's own */
    int32_t polled_count;
    float unpolled_seconds; /* of the work that the caller has taken since it polled them */
};

/* Only the worker itself adds to its counts. */
static inline void tg_worker_count(_Atomic int64_t *count) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + 1, memory_order_relaxed);
}

/* Whether a thief would find any. */
static inline bool tg_worker_has_work(const tg_worker *worker) {
    return !tg_open_range_is_empty(&worker->range) || !tg_deque_is_empty(&worker->deque) ||
           !tg_mailbox_is_empty(&worker->mailbox);
}

tg_status tg_worker_team_create(tg_pool *pool, const tg_replay_source *source,
                                tg_worker_team **out_worker_team);
/* Waits until the pool's threads have left. */
void tg_worker_team_destroy(tg_worker_team *worker_team);

/* work.c: one run, on the caller; and a pool thread's stay, given its tg_worker. */
void tg_worker_team_run(tg_worker_team *worker_team);
void tg_worker_serve(void *context);

/* idle.c: one stretch without work. It starts as {0}. */
typedef struct tg_idle {
    int64_t rounds;
    int64_t next_search; /* the round in which to probe the levels again */
    double since;
    long nap_nanoseconds;
} tg_idle;

/* Passes a little time, and more as the stretch goes on. False tells a pool thread to leave the worker team.
 */
bool tg_worker_idle(tg_worker *worker, tg_idle *idle);
/* The same for the caller of a serial graph, which only a poll can end. */
void tg_idle_between_polls(tg_idle *idle);

/* Call it after posting to the worker: it then cannot sleep through the mail. False if it was awake. */
bool tg_worker_wake(tg_worker *waker, tg_worker *worker);
/* Wakes the sleeper nearest the victim, and sends it there. A worker does so at most once in each level for
 * one share of its own: the thieves wake the rest. */
void tg_worker_wake_thief(tg_worker *waker, const tg_worker *victim);

#endif
