/* What sealing makes of a task graph: the read-only tables that every run follows.
 *
 * A job is what workers synchronise on: one node that is cut into chunks, one polled node, or a list of
 * nodes that one worker runs back to back. A share is the chunks of a job that have one home. Jobs and
 * shares are numbered in the order in which they are preferred. */
#ifndef TG_SCHEDULER_POOL_REPLAY_H
#define TG_SCHEDULER_POOL_REPLAY_H

#include "scheduler/pool/dag.h"
#include "scheduler/pool/pool.h"

typedef struct tg_worker_span {
    int16_t begin, end;
} tg_worker_span;

static inline bool tg_worker_span_has(tg_worker_span span, int32_t worker) {
    return worker >= span.begin && worker < span.end;
}

/* The workers of a domain. Never empty. */
tg_worker_span tg_domain_workers(int32_t domain, int32_t domain_count, int32_t worker_count);

typedef struct tg_task_call {
    tg_task_fn function;
    void *context;
    int64_t count;
} tg_task_call;

typedef struct tg_job {
    const tg_task_call *calls;
    const int32_t *successors; /* ascending */
    tg_poll_fn poll;
    void *poll_context;
    int32_t call_count, successor_count, predecessor_count;
    int32_t chunk_count; /* above 1 only with one call */
    int32_t first_share, share_count;
    float chunk_seconds; /* roughly */
} tg_job;

typedef struct tg_share {
    int32_t job;
    uint16_t begin, end; /* chunks */
    tg_worker_span home; /* one worker; or, for a job that is not cut, all that would do equally well */
    /* A job's shares travel down a tree, so that no worker sends more than a few: whoever gets this one sends
     * on those that follow it, up to here. */
    int32_t relay_end;
} tg_share;

typedef struct tg_replay {
    tg_job *jobs;
    tg_share *shares;
    tg_task_call *calls; /* of all the jobs */
    tg_trace_tag *tags;  /* by call; apart, since only a trace reads them */
    int32_t job_count, share_count;
    tg_job start;         /* no work; its successors are the jobs that wait for nothing */
    int32_t sink_count;   /* jobs with no successor */
    int32_t worker_count; /* 1 when the graph has nothing worth sharing */
    bool is_serial;       /* the caller can run the jobs in order, and nothing would be gained otherwise */
    bool has_polled;
    tg_heap heap;
} tg_replay;

typedef struct tg_replay_source {
    tg_task_options options; /* with both counts at least 1 */
    const float *speeds;     /* by worker; NULL when they are alike */
    const tg_task *tasks;
    const tg_dag_edge *edges;
    int32_t task_count, edge_count;
} tg_replay_source;

/* Release the result with tg_heap_release(&replay.heap). A failure leaves nothing to release. */
tg_status tg_replay_build(const tg_replay_source *source, tg_replay *out_replay);

#endif
