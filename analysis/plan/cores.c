#include "analysis/plan/cores.h"

#include <math.h>

#include "analysis/plan/calibration.h"
#include "comm/mesh.h"
#include "scheduler/pool/thresholds.h"
#include "tegula/topology.h"

/* The host's part in a step and in a call, in the time that it takes to read the clock. */
enum { STEP_CLOCK_READS = 5, CALL_CLOCK_READS = 4 };
/* A shared instruction costs many hand-offs, since cores that have met then fetch each other's results. */
static const double HANDOFFS_PER_INSTRUCTION = 16, RAGGED_END_ITEMS = 0.2;

tg_status tg_cores_count(const tg_program *program, const tg_machine_options *machine, int32_t node_count,
                         tg_cores *out_cores) {
    tg_topology topology = TG_TOPOLOGY_INIT;
    TG_TRY(tg_topology_describe(&topology));
    /* A core's second thread adds little to kernels that keep its vector units busy. */
    int32_t asked = machine && machine->worker_count > 0 ? machine->worker_count : INT32_MAX;
    int32_t cores = (int32_t)tg_min(asked, topology.default_worker_count);
    tg_mesh share =
        tg_mesh_first_block(node_count, program->replica_count, program->device_count, program->group_size);
    int32_t at_home = (int32_t)tg_max(cores / ((int64_t)share.devices.count * share.pipelines.count), 1);
    const tg_target *target = &program->target;
    int64_t of_numa_node = tg_max(tg_ceil_div(topology.core_count, target->numa_nodes), 1);
    int32_t numa_nodes = (int32_t)tg_min(tg_ceil_div(cores, of_numa_node), target->numa_nodes);
    *out_cores =
        (tg_cores){.of_node = cores,
                   .of_device = machine && machine->steal_within_device ? at_home : cores,
                   .node_count = node_count,
                   .at_home = at_home,
                   .numa_nodes = numa_nodes,
                   .numa_nodes_of_device = (int32_t)tg_min(tg_ceil_div(at_home, of_numa_node), numa_nodes),
                   .devices = share.devices.count,
                   .pipelines = share.pipelines.count};
    return TG_OK;
}

static double *part_for(tg_plan_time *time, const tg_instruction *instruction) {
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) return &time->compute;
    return instruction->kind == TG_INSTRUCTION_COLLECTIVE || instruction->kind == TG_INSTRUCTION_SEND ||
                   instruction->kind == TG_INSTRUCTION_RECEIVE
               ? &time->link
               : &time->host;
}

static void price_on_cores(const tg_instruction *instruction, const tg_cores *cores,
                           const tg_instruction_timing *timing, double handoff_seconds,
                           tg_core_price *price) {
    /* The feeder's thread has gathered the rows on the same cores. */
    bool is_fed = instruction->kind == TG_INSTRUCTION_READ_STREAM && timing->item_count > 1;
    double item_seconds = timing->item_seconds * (is_fed ? 2 : 1);
    double work = item_seconds * (double)timing->item_count;
    int64_t sharers = work >= 2 * TG_CHUNK_SECONDS ? tg_clamp(timing->item_count, 1, cores->of_device) : 1;
    *part_for(&price->work, instruction) = work;
    *part_for(&price->time, instruction) =
        sharers == 1
            ? work
            : item_seconds * ((double)tg_ceil_div(timing->item_count, sharers) - 1 + timing->unevenness);
    if (sharers > 1) price->time.sync = fmin(HANDOFFS_PER_INSTRUCTION * handoff_seconds, work / 2);
    /* While every core has work, a device's instruction stays with its own cores. */
    price->work.sync = cores->at_home > 1 ? price->time.sync * (double)tg_min(sharers, cores->at_home) : 0;
    /* Cores never finish an instruction together. Other devices and replicas can fill that wait, so it is no
     * work. */
    if (sharers > 1) price->time.sync += RAGGED_END_ITEMS * item_seconds;
    /* So far, that is one trip. */
    tg_core_price trip = *price;
    tg_plan_time_add(&price->time, &trip.time, timing->trip_count - 1);
    tg_plan_time_add(&price->work, &trip.work, timing->trip_count - 1);
    price->is_calibrated = timing->is_measured;
}

tg_status tg_cores_price(const tg_compilation *compiled, const tg_instruction_site *sites,
                         const tg_cores *cores, const tg_plan_options *options, tg_core_price *out_prices,
                         double *out_loop_seconds) {
    const tg_program *program = &compiled->program;
    TG_TEMPORARY tg_instruction_timing *timings = TG_NEW(tg_instruction_timing, program->instructions.count);
    if (!timings) return TG_NO_MEMORY;
    tg_yardsticks yardsticks = {0};
    TG_TRY(tg_calibration_time_instructions(compiled, sites, cores->of_node, options, timings, &yardsticks));
    double total = 0;
    for (int32_t s = 0; s < program->instructions.count; s++)
        total +=
            sites[s].runs * timings[s].trip_count * timings[s].item_seconds * (double)timings[s].item_count;
    tg_cores used = *cores;
    if (total * program->replica_count < TG_WORTH_SHARING_SECONDS) used.of_device = 1;
    for (int32_t s = 0; s < program->instructions.count; s++)
        if (sites[s].runs > 0)
            price_on_cores(&program->instructions.items[s], &used, &timings[s], yardsticks.handoff_seconds,
                           &out_prices[s]);
    *out_loop_seconds =
        yardsticks.clock_seconds * (STEP_CLOCK_READS + CALL_CLOCK_READS / (double)options->iterations);
    return TG_OK;
}
