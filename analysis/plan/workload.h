/* What a step asks of a machine: a program, reduced to the amounts of work and bytes that decide its time. It
 * has no need of the compilation, so a fit keeps one for each run and prices it many times. Replicas and the
 * members of a tensor-parallel group are alike, so one stands for all. */
#ifndef TG_ANALYSIS_PLAN_WORKLOAD_H
#define TG_ANALYSIS_PLAN_WORKLOAD_H

#include "analysis/plan/cores.h"
#include "analysis/plan/network.h"
#include "comm/mesh.h"

typedef enum tg_demand_kind {
    TG_DEMAND_KERNEL,
    TG_DEMAND_SEND,
    TG_DEMAND_RECEIVE,
    TG_DEMAND_COLLECTIVE,
    TG_DEMAND_STREAM,
    TG_DEMAND_HOST_CALL,
    TG_DEMAND_LOAD, /* from the large memory */
    TG_DEMAND_STORE
} tg_demand_kind;

/* On tiles, the amounts are the largest vertex's in one round. Where they share a memory, they are the whole
 * kernel's. */
typedef struct tg_kernel_demand {
    double streamed_bytes; /* of all the vertices, to and from the large memory */
    double flops, operations, bytes, exchange_bytes, scores;
    int32_t vertex_count, trip_count;
    bool half;
} tg_kernel_demand;

/* Of one instruction. Demands name each other by their places in the workload. */
typedef struct tg_instruction_demand {
    tg_demand_kind kind;
    tg_phase phase;
    int32_t instruction, device;
    /* TG_NONE; a receive's send; what writes a store's tensor in the same action; or, for a collective of the
     * update, what finishes its gradient in the backward pass, or the reduce-scatter that it follows. */
    int32_t after;
    /* Of a transfer: the first of its action that must wait for it, or TG_NONE. Of a deferred one: the first
     * of the next step. */
    int32_t needed_by;
    bool is_deferred; /* an all-gather that the engine leaves to the next step */
    union {
        tg_kernel_demand kernel;
        tg_traffic traffic; /* of any other kind; only a send's and a collective's has more than its bytes */
    };
} tg_instruction_demand;

/* A stage's actions, as runs of the demands. Unless the schedule splits the backward pass, it is all in the
 * last. */
typedef struct tg_stage_demands {
    tg_span actions[3];
    int32_t device;
    double activation, kept; /* as in its tg_stage_cost */
} tg_stage_demands;

typedef struct tg_workload {
    tg_heap heap;
    tg_instruction_demand *demands;
    int32_t demand_count;
    tg_span begin, update;
    tg_stage_demands *stages;
    int32_t stage_count, micro_batch_count;
    int64_t iterations;
    bool trains;
    const tg_schedule *schedule; /* the compilation's, unless it is the next */
    tg_schedule *own_schedule;
    bool replicas_send_more;
    tg_placed_job job;

    /* On the host. */
    tg_cores cores;
    tg_core_price *core_prices; /* by demand */
    int32_t *deferred;          /* those demands, in the order in which they leave */
    int32_t deferred_count;
    double loop_seconds; /* its own part in a step */
} tg_workload;

/* On the host this calibrates. Release the workload whether or not it succeeds. */
tg_status tg_workload_create(const tg_compilation *compiled, const tg_instruction_site *sites,
                             const tg_machine_options *machine, const tg_plan_options *options,
                             tg_workload *out_workload);
/* Takes the schedule from the compilation, which may then be destroyed. */
void tg_workload_detach(tg_workload *workload, tg_compilation *compiled);
void tg_workload_release(tg_workload *workload);

/* Those that each have a pace of their own: the job's devices, or on the host its nodes. */
static inline double tg_workload_machines(const tg_workload *workload) {
    const tg_mesh_block *whole = &workload->job.whole;
    return workload->core_prices ? workload->cores.node_count
                                 : (double)whole->members * whole->replicas * whole->devices;
}

/* What a compute set asks. */
tg_kernel_demand tg_kernel_demand_of(const tg_target *target, const tg_compute_set *set);

#endif
