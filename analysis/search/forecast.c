#include "analysis/search/forecast.h"

#include <math.h>
#include <string.h>

#include "analysis/plan/network.h"
#include "analysis/search/savings.h"
#include "scheduler/pipeline/partition.h"
#include "scheduler/pipeline/schedule.h"

static void add_times(tg_work_times *sum, const tg_work_times *times) {
    sum->forward += times->forward;
    sum->input_gradient += times->input_gradient;
    sum->weight_gradient += times->weight_gradient;
    sum->replay += times->replay;
    sum->update += times->update;
}

double tg_work_times_total(const tg_work_times *times, bool recomputes) {
    return times->forward + times->input_gradient + times->weight_gradient + (recomputes ? times->replay : 0);
}

static bool saves(const tg_scenario *scenario, unsigned saving) {
    return tg_savings_of(scenario->layout) & saving;
}

static tg_chain_layer merge(const tg_layer_chain *chain, int32_t first, int32_t end) {
    tg_chain_layer sum = {.cut_bytes = first > 0 ? chain->layers[first - 1].cut_bytes : INFINITY};
    for (const tg_chain_layer *layer = chain->layers + first; layer < chain->layers + end; layer++) {
        add_times(&sum.times, &layer->times);
        sum.link = layer->link;
        sum.cut_bytes = fmin(sum.cut_bytes, layer->cut_bytes > 0 ? layer->cut_bytes : INFINITY);
        sum.kept += layer->kept * layer->demand.stash_bytes;
        sum.demand.parameters += layer->demand.parameters;
        sum.demand.trained_bytes += layer->demand.trained_bytes;
        sum.demand.frozen_bytes += layer->demand.frozen_bytes;
        sum.demand.stash_bytes += layer->demand.stash_bytes;
        sum.demand.working_bytes = fmax(sum.demand.working_bytes, layer->demand.working_bytes);
        sum.demand.largest_weight_bytes =
            fmax(sum.demand.largest_weight_bytes, layer->demand.largest_weight_bytes);
    }
    if (isinf(sum.cut_bytes)) sum.cut_bytes = 0;
    sum.kept = sum.demand.stash_bytes > 0 ? fmin(sum.kept / sum.demand.stash_bytes, 1) : 1;
    return sum;
}

tg_chain_layer tg_chain_total(const tg_layer_chain *chain) {
    return merge(chain, 0, chain->count);
}

static double weight_bytes(const tg_scenario *scenario, const tg_layer_demand *demand) {
    return (scenario->scales.weight_bytes * demand->trained_bytes + demand->frozen_bytes) *
           scenario->scales.parameters;
}

static double accumulator_bytes(const tg_scenario *scenario, const tg_layer_demand *demand) {
    if (scenario->layout->accumulate == 1) return 0;
    return scenario->scales.weight_bytes * scenario->scales.parameters * demand->trained_bytes;
}

static double slot_bytes(const tg_scenario *scenario, const tg_layer_demand *demand) {
    return scenario->scales.parameters * demand->parameters * scenario->chain->slot_count * sizeof(float) /
           scenario->layout->replicas;
}

static double lasting_bytes(const tg_scenario *scenario, const tg_layer_demand *demand) {
    double weights = weight_bytes(scenario, demand);
    if (saves(scenario, TG_SAVING_SHARD)) weights /= scenario->layout->replicas;
    return (saves(scenario, TG_OFFLOAD_WEIGHTS) ? 0 : weights + accumulator_bytes(scenario, demand)) +
           (saves(scenario, TG_OFFLOAD_OPTIMIZER) ? 0 : slot_bytes(scenario, demand));
}

/* A sharded weight comes whole for each use. */
static double working_bytes(const tg_scenario *scenario, const tg_layer_demand *demand) {
    const tg_scales *scales = &scenario->scales;
    double weight = scales->weight_bytes * scales->parameters * demand->largest_weight_bytes;
    return fmax(scales->activations * demand->working_bytes, saves(scenario, TG_SAVING_SHARD) ? weight : 0);
}

/* Of `held` micro-batches. Recomputation in k segments keeps k cuts for each, and one segment's activations.
 */
static double stash_bytes(const tg_scenario *scenario, const tg_chain_layer *stage, double held) {
    double whole = scenario->scales.activations * stage->demand.stash_bytes;
    double cut = scenario->scales.activations * stage->cut_bytes;
    if (saves(scenario, TG_OFFLOAD_ACTIVATIONS)) return 0;
    if (!saves(scenario, TG_SAVING_RECOMPUTE)) return held * whole;
    return fmin(2 * sqrt(held * cut * whole), held * whole);
}

/* To and from the large memory, in a step. */
static double offloaded_bytes(const tg_scenario *scenario, const tg_chain_layer *stage) {
    const tg_layer_demand *demand = &stage->demand;
    double each = 0;
    if (saves(scenario, TG_OFFLOAD_WEIGHTS) && !saves(scenario, TG_SAVING_SHARD))
        each += weight_bytes(scenario, demand) + accumulator_bytes(scenario, demand);
    if (saves(scenario, TG_OFFLOAD_ACTIVATIONS))
        each += scenario->scales.activations *
                (saves(scenario, TG_SAVING_RECOMPUTE) ? stage->cut_bytes : demand->stash_bytes);
    return scenario->layout->accumulate * each +
           (saves(scenario, TG_OFFLOAD_OPTIMIZER) ? slot_bytes(scenario, demand) : 0);
}

/* To gather a device's weights from the replicas, or to sum its gradients. */
static double gather_seconds(const tg_scenario *scenario, double bytes) {
    const tg_target *target = scenario->chain->target;
    const tg_layout *layout = scenario->layout;
    if (!target || target->is_host || layout->replicas == 1) return 0;
    tg_placed_job job = tg_network_place(
        target, (tg_mesh_block){layout->tensor_parallel, layout->replicas, layout->devices}, true);
    return tg_network_time(target, &job,
                           &(tg_traffic){TG_AMONG_REPLICAS, .peer_count = layout->replicas, .stride = 1,
                                         .phase_count = 1,
                                         .bytes = bytes * (layout->replicas - 1) / layout->replicas})
        .sending;
}

/* Loads and gathers may all be hidden behind arithmetic, but a step cannot be shorter than they are. The sums
 * over the replicas can hide only behind the last micro-batch. `total` is what all the devices have. */
static double with_transfers(const tg_scenario *scenario, const tg_chain_layer *total, double seconds) {
    const tg_target *target = scenario->chain->target;
    const tg_layout *layout = scenario->layout;
    if (!target) return seconds;
    const tg_scales *scales = &scenario->scales;
    double passes = scenario->chain->trains ? 2 : 1;
    double trained = scales->weight_bytes * scales->parameters * total->demand.trained_bytes;
    double sums = gather_seconds(scenario, trained / layout->devices);
    double last = scales->time * tg_work_times_total(&total->times, true) / layout->devices;
    if (!saves(scenario, TG_SAVING_SHARD)) {
        seconds += fmax(2 * sums - last, 0);
    } else {
        double gathers = gather_seconds(scenario, weight_bytes(scenario, &total->demand) / layout->devices);
        seconds = fmax(seconds, passes * layout->accumulate * gathers + sums);
    }
    if (!layout->offload || target->tensors_in_large_memory || target->large_memory_bandwidth == 0)
        return seconds;
    return fmax(seconds, offloaded_bytes(scenario, total) / layout->devices / target->large_memory_bandwidth);
}

/* No schedule's fullest device holds less than a third of the micro-batches that fill the pipeline. */
tg_forecast tg_scenario_bound(const tg_scenario *scenario, const tg_chain_layer *total, int32_t stage_count) {
    const tg_layout *layout = scenario->layout;
    double devices = layout->devices;
    double work = tg_work_times_total(&total->times, saves(scenario, TG_SAVING_RECOMPUTE));
    double filling = (devices - 1) * total->times.forward / stage_count;
    double seconds = scenario->scales.time * (layout->accumulate * work / devices + filling);
    double held = fmax(fmin(layout->accumulate, devices) / 3, 1);
    double bytes = (lasting_bytes(scenario, &total->demand) + stash_bytes(scenario, total, held)) / devices;
    return (tg_forecast){with_transfers(scenario, total, seconds),
                         .bytes = fmax(bytes, working_bytes(scenario, &total->demand))};
}

static tg_chain_layer stage_of(const tg_scenario *scenario, int32_t stage) {
    const tg_layer_chain *chain = scenario->chain;
    tg_chain_layer merged = merge(chain, scenario->first_layers[stage], scenario->first_layers[stage + 1]);
    if (chain->transfers) {
        add_times(&merged.times, &chain->transfers[stage]);
        return merged;
    }
    int32_t first = scenario->first_layers[stage];
    double share = fmin(scenario->scales.activations / scenario->scales.time, 1);
    if (first > 0) merged.times.input_gradient += share * chain->layers[first - 1].link;
    if (scenario->first_layers[stage + 1] < chain->count) merged.times.forward += share * merged.link;
    merged.link = 0;
    return merged;
}

static tg_stage_cost cost_of(const tg_scenario *scenario, const tg_chain_layer *stage, double held) {
    const tg_work_times *times = &stage->times;
    bool recomputes = saves(scenario, TG_SAVING_RECOMPUTE);
    double scale = scenario->scales.time;
    return (tg_stage_cost){scale * times->forward,
                           scale * (times->input_gradient + (recomputes ? times->replay : 0)),
                           scale * times->weight_gradient,
                           fmin(scenario->scales.activations, 1) * stage->link,
                           stash_bytes(scenario, stage, held) / held,
                           recomputes ? 1 : stage->kept};
}

static tg_status search_schedule(const tg_scenario *scenario, tg_schedule_options *options,
                                 tg_schedule **out_schedule) {
    options->stage_cost_count = options->devices * options->chunks;
    TG_TEMPORARY tg_stage_cost *costs = TG_NEW(tg_stage_cost, options->stage_cost_count);
    if (!costs) return TG_NO_MEMORY;
    for (int32_t s = 0; s < options->stage_cost_count; s++) {
        tg_chain_layer stage = stage_of(scenario, s);
        costs[s] = cost_of(scenario, &stage, 1);
        costs[s].activation = fmax(costs[s].activation, 1);
    }
    options->stage_costs = costs;
    options->objective = TG_SCHEDULE_MAKESPAN;
    return tg_schedule_create("auto", options, out_schedule);
}

static tg_status make_schedule(const tg_scenario *scenario, tg_schedule **out_schedule) {
    const tg_layout *layout = scenario->layout;
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.devices = layout->devices;
    options.chunks = layout->chunks;
    options.micro_batches = layout->accumulate;
    const char *name =
        tg_schedule_name(&(tg_options){.schedule = layout->schedule, .chunks = layout->chunks});
    tg_schedule_shape shape;
    TG_TRY(tg_schedule_resolve(name, &options, &shape));
    options.chunks = shape.chunks;
    if (!scenario->chain->trains) return tg_schedule_create("looped-bfs", &options, out_schedule);
    if (strcmp(name, "auto") != 0) return tg_schedule_create(name, &options, out_schedule);
    if (scenario->first_layers) return search_schedule(scenario, &options, out_schedule);
    return tg_schedule_create(shape.chunks > 1 ? "looped-bfs" : "1f1b", &options, out_schedule);
}

tg_status tg_scenario_choose_schedule(tg_scenario *scenario, tg_schedule **out_made) {
    const tg_layout *layout = scenario->layout;
    const tg_layout *own = scenario->chain->own_layout;
    *out_made = NULL;
    scenario->schedule = scenario->chain->own_schedule;
    if (own && own->schedule == layout->schedule && own->accumulate == layout->accumulate) return TG_OK;
    TG_TRY(make_schedule(scenario, out_made));
    scenario->schedule = *out_made;
    return TG_OK;
}

static double held_by(const tg_scenario *scenario, int32_t stage) {
    return (double)tg_max(tg_schedule_stash_count(scenario->schedule, stage), 1);
}

static void even_out(tg_chain_layer *stages, int32_t count) {
    tg_work_times sum = {0};
    for (int32_t s = 0; s < count; s++) add_times(&sum, &stages[s].times);
    for (int32_t s = 0; s < count; s++)
        stages[s].times =
            (tg_work_times){sum.forward / count, sum.input_gradient / count, sum.weight_gradient / count,
                            sum.replay / count, sum.update / count};
}

static void add_updates(const tg_scenario *scenario, tg_simulation *simulation) {
    const tg_layer_chain *chain = scenario->chain;
    const tg_timeline *timeline = simulation->timeline;
    int32_t devices = tg_schedule_device_count(scenario->schedule);
    double busy = 0;
    double length = 0;
    for (int32_t d = 0; d < devices; d++) {
        int32_t count = 0;
        const tg_action *actions = tg_schedule_actions(scenario->schedule, d, &count);
        for (int32_t a = 0; a < count; a++) {
            if (!chain->trains && actions[a].kind != TG_ACTION_FORWARD) continue;
            busy += timeline->end[d][a] - timeline->start[d][a];
            simulation->ends[d] = chain->updates_together ? timeline->makespan : timeline->end[d][a];
        }
        busy += simulation->updates[d];
        length = fmax(length, simulation->ends[d] + simulation->updates[d]);
    }
    simulation->forecast.seconds = length + chain->host_seconds;
    simulation->forecast.idle_share = length > 0 ? fmax(1 - busy / devices / length, 0) : 0;
}

typedef struct device_load {
    double lasting_bytes, working_bytes;
} device_load;

tg_status tg_scenario_simulate(const tg_scenario *scenario, tg_simulation *out_simulation) {
    tg_simulation *self = out_simulation;
    tg_schedule_shape shape = tg_schedule_get_shape(scenario->schedule);
    tg_chain_layer *stages = TG_HEAP_NEW(&self->heap, tg_chain_layer, shape.stages);
    tg_stage_cost *costs = TG_HEAP_NEW(&self->heap, tg_stage_cost, shape.stages);
    device_load *loads = TG_HEAP_NEW(&self->heap, device_load, shape.devices);
    self->updates = TG_HEAP_NEW(&self->heap, double, shape.devices);
    self->ends = TG_HEAP_NEW(&self->heap, double, shape.devices);
    if (!stages || !costs || !loads || !self->updates || !self->ends) return TG_NO_MEMORY;
    for (int32_t s = 0; s < shape.stages; s++) stages[s] = stage_of(scenario, s);
    if (scenario->is_even) even_out(stages, shape.stages);
    for (int32_t s = 0; s < shape.stages; s++) {
        int32_t device = tg_schedule_stage_device(scenario->schedule, s);
        costs[s] = cost_of(scenario, &stages[s], held_by(scenario, s));
        self->updates[device] += stages[s].times.update;
        loads[device].lasting_bytes += lasting_bytes(scenario, &stages[s].demand);
        loads[device].working_bytes =
            fmax(loads[device].working_bytes, working_bytes(scenario, &stages[s].demand));
    }
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.stage_costs = costs;
    options.stage_cost_count = shape.stages;
    TG_TRY(tg_schedule_simulate(scenario->schedule, &options, &self->timeline));
    add_updates(scenario, self);
    tg_forecast *forecast = &self->forecast;
    tg_chain_layer total = tg_chain_total(scenario->chain);
    forecast->seconds = with_transfers(scenario, &total, forecast->seconds);
    for (int32_t d = 0; d < shape.devices; d++) {

        forecast->bytes = fmax(forecast->bytes, loads[d].lasting_bytes + fmax(self->timeline->peak_sizes[d],
                                                                              loads[d].working_bytes));
    }
    return TG_OK;
}

void tg_simulation_release(tg_simulation *simulation) {
    tg_timeline_destroy(simulation->timeline);
    tg_heap_release(&simulation->heap);
}

tg_status tg_scenario_forecast(const tg_scenario *scenario, tg_forecast *out_forecast) {
    TG_SCOPED(tg_simulation_release) tg_simulation simulation = {0};
    TG_TRY(tg_scenario_simulate(scenario, &simulation));
    *out_forecast = simulation.forecast;
    return TG_OK;
}

/* The partition wants stashes in proportion to a stage's layers, which with recomputation they are only near
 * the mean stage's size. */
static void weigh_stashes(const tg_scenario *scenario, int32_t stage_count, double *out_multipliers) {
    tg_chain_layer mean = tg_chain_total(scenario->chain);
    mean.demand.stash_bytes /= stage_count;
    for (int32_t s = 0; s < stage_count && mean.demand.stash_bytes > 0; s++)
        out_multipliers[s] = stash_bytes(scenario, &mean, held_by(scenario, s)) / mean.demand.stash_bytes;
}

double tg_scenario_slowest_stage(const tg_scenario *scenario, int32_t stage_count) {
    double slowest = 0;
    for (int32_t s = 0; s < stage_count; s++) {
        tg_chain_layer stage =
            merge(scenario->chain, scenario->first_layers[s], scenario->first_layers[s + 1]);
        slowest = fmax(slowest, tg_work_times_total(&stage.times, saves(scenario, TG_SAVING_RECOMPUTE)));
    }
    return slowest;
}

tg_status tg_scenario_cut(const tg_scenario *scenario, int32_t stage_count, double device_bytes,
                          int32_t *out_first_layers) {
    const tg_chain_layer *layers = scenario->chain->layers;
    int32_t count = scenario->chain->count;
    TG_TEMPORARY double *times = TG_NEW(double, 4 * (int64_t)count + stage_count);
    if (!times) return TG_NO_MEMORY;
    double *delays = times + count;
    double *lasting = delays + count;
    double *stashed = lasting + count;
    double *multipliers = stashed + count;
    for (int32_t l = 0; l < count; l++) {
        times[l] = tg_work_times_total(&layers[l].times, saves(scenario, TG_SAVING_RECOMPUTE));
        delays[l] = l + 1 < count && layers[l + 1].can_start_stage ? layers[l].link : INFINITY;
        lasting[l] = lasting_bytes(scenario, &layers[l].demand);
        stashed[l] = layers[l].demand.stash_bytes;
    }
    tg_delays_to_cut_times(count, delays);
    if (!isinf(device_bytes)) weigh_stashes(scenario, stage_count, multipliers);
    double limit = isinf(device_bytes) ? 0 : fmax(device_bytes, 1) * scenario->layout->devices / stage_count;
    return tg_chain_partition(&(tg_chain){count, times, delays, limit, lasting, stashed, multipliers},
                              stage_count, out_first_layers);
}
