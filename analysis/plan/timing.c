/* A plan's account of time: the simulated step, by stage, layer and device, and with more replicas. */
#include <math.h>

#include "analysis/plan/plan.h"
#include "tiles/constants.h"

/* As if the cut were between the first device and the last. */
static double cut_seconds(const tg_plan *plan, double bytes) {
    const tg_target *target = &plan->compiled->program.target;
    if (target->is_host && plan->options.nodes == 1) return tg_cost_link_seconds(target, bytes);
    tg_traffic traffic = {TG_BETWEEN_STAGES, 0,
                          plan->summary.device_count > 1 ? plan->summary.device_count - 1 : 1,
                          .bytes = bytes / plan->workload.job.whole.members};
    tg_passage passage = tg_network_time(target, &plan->workload.job, &traffic);
    return passage.sending + passage.latency;
}

static void start_tables(tg_plan *plan, const tg_options *options) {
    const tg_compilation *compiled = plan->compiled;
    for (int32_t s = 0; s < compiled->stage_count; s++) {
        const tg_stage *stage = &compiled->stages[s];
        plan->stages[s] = (tg_plan_stage){.device = stage->device,
                                          .stash_count = tg_schedule_stash_count(compiled->schedule, s),
                                          .cost = plan->step.stage_costs[s]};
    }
    for (int32_t l = compiled->layers.count - 1; l >= 0; l--) {
        const tg_layer_cost *layer = &compiled->layers.items[l];
        double stashed = options->mode == TG_MODE_TRAINING ? layer->stash_bytes : 0;
        plan->layers[l] =
            (tg_plan_layer){.name = layer->name,
                            .stage = layer->stage,
                            .cost = {.link = cut_seconds(plan, fmax(layer->cut_bytes, 0)),
                                     .activation = stashed,
                                     .kept = stashed > 0 ? fmin(layer->kept_bytes / stashed, 1) : 1},
                            .weight_bytes = (int64_t)layer->weight_bytes};
        plan->stages[layer->stage].first_layer = l;
        plan->stages[layer->stage].layer_count++;
    }
}

static void add_to_cost(tg_stage_cost *cost, const tg_instruction_site *site, double seconds) {
    if (site->phase == TG_PHASE_FORWARD) cost->forward += seconds;
    if (site->phase == TG_PHASE_INPUT_GRADIENT) cost->input_gradient += seconds;
    if (site->phase == TG_PHASE_WEIGHT_GRADIENT) cost->weight_gradient += seconds;
}

static bool uses_links(const tg_instruction_demand *demand) {
    return demand->kind == TG_DEMAND_COLLECTIVE ||
           (demand->kind == TG_DEMAND_SEND && demand->traffic.from_device != demand->traffic.to_device);
}

static void add_demand(tg_plan *plan, const tg_instruction_demand *demand) {
    int32_t index = demand->instruction;
    const tg_program *program = &plan->compiled->program;
    const tg_instruction *instruction = &program->instructions.items[index];
    const tg_instruction_site *site = &plan->sites[index];
    const tg_price *price = &plan->prices[index];
    tg_plan_layer *layer = &plan->layers[site->layer];
    tg_plan_device *device = &plan->devices[site->device];
    double seconds = tg_plan_time_total(&price->time);
    /* A layer's costs are for any cuts, and its `link` stands for what these cuts send. */
    if (demand->kind != TG_DEMAND_SEND && demand->kind != TG_DEMAND_RECEIVE)
        add_to_cost(&layer->cost, site, seconds);
    layer->seconds += site->runs * seconds;
    tg_plan_time_add(&device->time, &price->time, site->runs);

    int64_t runs = (int64_t)site->runs * program->replica_count * plan->workload.job.whole.members;
    if (uses_links(demand)) plan->summary.link_bytes += runs * (int64_t)demand->traffic.bytes;
    if (demand->kind == TG_DEMAND_LOAD || demand->kind == TG_DEMAND_STORE)
        plan->summary.offload_bytes += runs * (int64_t)demand->traffic.bytes;
    if (demand->kind == TG_DEMAND_STREAM) plan->summary.host_bytes += runs * (int64_t)demand->traffic.bytes;
    if (instruction->kind != TG_INSTRUCTION_COMPUTE) return;
    const tg_compute_set *set = &program->sets.items[instruction->set];
    plan->summary.offload_bytes += runs * (int64_t)demand->kernel.streamed_bytes;
    const int64_t exchange_bytes = set->exchange_bytes * tg_set_expected_runs(set);
    layer->flops += site->runs * set->flops;
    layer->exchange_bytes += site->runs * exchange_bytes;
    device->exchange_bytes += site->runs * exchange_bytes;
    plan->summary.flops += (double)runs * set->flops;
    plan->summary.exchange_bytes += runs * exchange_bytes;
}

static double calibrated_share(const tg_plan *plan) {
    const tg_workload *workload = &plan->workload;
    double all = 0;
    double calibrated = 0;
    for (int32_t d = 0; d < workload->demand_count; d++) {
        const tg_core_price *price = &workload->core_prices[d];
        double seconds = plan->sites[workload->demands[d].instruction].runs * price->work.compute;
        all += seconds;
        calibrated += price->is_calibrated ? seconds : 0;
    }
    return all > 0 ? calibrated / all : 0;
}

static void fill_bubble(tg_plan_time *time, const tg_step_time *step) {
    time->host += step->loop_seconds;
    time->bubble = step->seconds - tg_plan_time_total(time);
    if (time->bubble < 1e-12 * step->seconds) time->bubble = 0; /* what rounding leaves */
}

static void sum_up(tg_plan *plan) {
    tg_plan_summary *summary = &plan->summary;
    summary->step_seconds = plan->step.seconds;
    summary->time = plan->step.core_time;
    summary->worker_count = plan->workload.cores.of_node;
    if (summary->is_host) summary->calibrated_share = calibrated_share(plan);
    for (tg_plan_device *device = plan->devices; device < plan->devices + summary->device_count; device++) {
        if (!summary->is_host) tg_plan_time_add(&summary->time, &device->time, 1.0 / summary->device_count);
        fill_bubble(&device->time, &plan->step);
    }
    fill_bubble(&summary->time, &plan->step);
}

tg_status tg_plan_simulate(tg_plan *plan, const tg_options *options) {
    const tg_compilation *compiled = plan->compiled;
    const tg_program *program = &compiled->program;
    plan->stages = TG_HEAP_NEW(&plan->heap, tg_plan_stage, compiled->stage_count);
    plan->layers = TG_HEAP_NEW(&plan->heap, tg_plan_layer, compiled->layers.count);
    plan->prices = TG_HEAP_NEW(&plan->heap, tg_price, program->instructions.count);
    if (!plan->stages || !plan->layers || !plan->prices) return TG_NO_MEMORY;
    TG_TRY(tg_workload_create(compiled, plan->sites, options->machine, &plan->options, &plan->workload));
    TG_TRY(tg_step_simulate(&plan->workload, &program->target, &plan->step));
    start_tables(plan, options);
    for (int32_t d = 0; d < plan->workload.demand_count; d++) {
        const tg_instruction_demand *demand = &plan->workload.demands[d];
        plan->prices[demand->instruction] = plan->step.prices[d];
        add_demand(plan, demand);
    }
    sum_up(plan);
    return TG_OK;
}

static tg_placed_job place_replicas(const tg_plan *plan, int32_t replicas) {
    const tg_target *target = &plan->compiled->program.target;
    tg_mesh_block whole = plan->workload.job.whole;
    whole.replicas = replicas;
    if (!target->is_host) return tg_network_place(target, whole, plan->workload.replicas_send_more);
    /* Each replica has as many nodes as the pipeline has now. */
    tg_placed_job job = tg_network_place_on_hosts(target, whole, 1, 1);
    job.levels[0].block.replicas = 1;
    job.levels[0].block.devices = plan->workload.cores.devices;
    return job;
}

/* Each device reduce-scatters every gradient, and then all-gathers every weight. Both can hide behind its
 * last backward pass, unless the update waits for the norm of all the gradients. The host's all-gathers hide
 * behind the next forward pass instead. */
static double sums_seconds(const tg_plan *plan, const tg_placed_job *job, int32_t device) {
    const tg_compilation *compiled = plan->compiled;
    const tg_program *program = &compiled->program;
    int32_t replicas = job->whole.replicas;
    double each_way = 0;
    for (const tg_store *store = compiled->stores.items; store != TG_END(compiled->stores); store++) {
        const tg_tensor *tensor = &program->tensors.items[store->tensor];
        if (store->slot || store->is_copy || !store->changes || tensor->device != device) continue;
        double bytes = (double)tg_tensor_bytes(tensor) * (replicas - 1) / replicas;
        tg_traffic traffic = {TG_AMONG_REPLICAS, .peer_count = replicas, .stride = 1, .phase_count = 1,
                              .bytes = bytes};
        tg_passage passage = tg_network_time(&program->target, job, &traffic);
        each_way += passage.sending + passage.latency;
    }
    double forward = 0;
    double backward = 0;
    for (const tg_plan_stage *stage = plan->stages; stage < plan->stages + compiled->stage_count; stage++) {
        if (stage->device != device) continue;
        forward = fmax(forward, stage->cost.forward);
        backward = fmax(backward, stage->cost.input_gradient + stage->cost.weight_gradient);
    }
    double hidden = program->target.is_host
                        ? fmin(each_way, backward) + fmin(each_way, forward)
                        : fmin(compiled->form.takes_norm ? each_way : 2 * each_way, backward);
    return 2 * each_way - program->target.constants[TG_UPDATE_OVERLAP] * hidden;
}

double tg_plan_scaled_seconds(const tg_plan *plan, int32_t replicas) {
    if (!plan || replicas < 1) return NAN;
    tg_placed_job job = place_replicas(plan, replicas);
    double slowest = 0;
    for (int32_t device = 0; replicas > 1 && device < job.whole.devices; device++)
        slowest = fmax(slowest, sums_seconds(plan, &job, device));
    const tg_target *target = &plan->compiled->program.target;
    const tg_plan_time *time = &plan->summary.time;
    double machines = tg_workload_machines(&plan->workload);
    double of_replica = target->is_host ? (double)tg_ceil_div(job.whole.devices, plan->workload.cores.devices)
                                        : machines / plan->summary.replica_count;
    double slowing = tg_straggling(target, of_replica * replicas) / tg_straggling(target, machines) - 1;
    double busy = tg_plan_time_total(time) - time->bubble;
    double computing = busy > 0 ? (time->compute + time->sync) / busy : 0;
    return plan->step.lone_seconds * (1 + computing * slowing) + slowest;
}
