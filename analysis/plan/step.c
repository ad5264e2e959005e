/* Each action is followed instruction by instruction, which gives the stages' costs, on which the schedule's
 * simulator times the actions. Each device then goes on to its part of the update, and waits only for what it
 * receives. On the host that is the critical path, and the step also lasts for as long as the cores need for
 * all the work. All-gathers that the engine defers are timed against the first micro-batch's forward pass.
 *
 * Everything is followed twice: with transfers beside the arithmetic, and with the device waiting for each.
 * The target's overlap weighs the two. Clocks only add and take maxima, so that shorter prices cannot end
 * later. */
#include "analysis/plan/step.h"

#include <math.h>

#include "tiles/constants.h"

double tg_plan_time_total(const tg_plan_time *time) {
    return time ? time->compute + time->exchange + time->sync + time->link + time->host + time->bubble : 0;
}

/* Each has a queue of transfers. */
enum { LINK, LOADS, STORES, ENGINE_COUNT };

/* fmax is a call, and a fit follows millions of demands. */
static double later(double a, double b) {
    return a > b ? a : b;
}

/* When each of a device's parts is next free. */
typedef struct clocks {
    double device, launcher;
    double engines[ENGINE_COUNT];
    int32_t last_users[ENGINE_COUNT];
} clocks;

/* Of a demand. */
typedef struct course {
    double not_before; /* in the walk at hand: when the transfers that it needs are done */
    int32_t awaited;   /* the last of them */
    double done;       /* in the walk at hand */
    double ready;      /* when its last run is done, from its action's start and later from the step's */
    double carried;    /* by a reduce-scatter: the seconds of the all-gathers that follow it at once */
    double start;      /* from the step's, at the earliest and if no all-gather is late */
    double stalled, exposed; /* the weighted waits for its launch, and for it as a transfer */
} course;

typedef struct simulation {
    const tg_workload *workload;
    const tg_target *target;
    tg_step_time *step;
    course *courses;
    clocks *clocks; /* by device */
    double *starts; /* by device: when it comes to the update */
} simulation;

typedef struct walk {
    bool overlaps, is_lone;
    double weight;
} walk;

static void wait_until(simulation *self, const walk *how, clocks *clock, double time, int32_t transfer) {
    if (time <= clock->device) return;
    self->courses[transfer].exposed += how->weight * (time - clock->device);
    clock->device = time;
}

static bool is_carried(const tg_workload *workload, const tg_instruction_demand *demand) {
    return demand->kind == TG_DEMAND_COLLECTIVE && demand->after != TG_NONE &&
           workload->demands[demand->after].kind == TG_DEMAND_COLLECTIVE &&
           tg_span_has(workload->update, demand->after);
}

static void transfer(simulation *self, const walk *how, int32_t index, clocks *clock) {
    const tg_instruction_demand *demand = &self->workload->demands[index];
    if (how->overlaps && is_carried(self->workload, demand)) return;
    int engine = demand->kind == TG_DEMAND_LOAD ? LOADS : demand->kind == TG_DEMAND_STORE ? STORES : LINK;
    double ready = clock->device;
    if (how->overlaps && demand->after != TG_NONE)
        ready = engine == STORES ? self->courses[demand->after].done : self->courses[demand->after].ready;
    double done = later(clock->engines[engine], ready) + self->step->prices[index].beside;
    clock->engines[engine] = done + (how->overlaps ? self->courses[index].carried : 0);
    clock->last_users[engine] = index;
    /* A store is listed where its memory is needed again. */
    if (!how->overlaps || engine == STORES) wait_until(self, how, clock, done, index);
    course *reader = demand->needed_by == TG_NONE ? NULL : &self->courses[demand->needed_by];
    if (!reader || done <= reader->not_before) return;
    reader->not_before = done;
    reader->awaited = index;
}

static void follow_demand(simulation *self, const walk *how, int32_t index) {
    const tg_instruction_demand *demand = &self->workload->demands[index];
    const tg_price *price = &self->step->prices[index];
    course *own = &self->courses[index];
    clocks *clock = &self->clocks[demand->device];
    wait_until(self, how, clock, own->not_before, own->awaited);
    own->not_before = own->done = 0;
    if (how->is_lone && demand->kind == TG_DEMAND_COLLECTIVE && demand->traffic.kind == TG_AMONG_REPLICAS)
        return;
    clock->launcher += price->launches;
    if (clock->launcher > clock->device) {
        own->stalled += how->weight * (clock->launcher - clock->device);
        clock->device = clock->launcher;
    }
    if (demand->kind == TG_DEMAND_RECEIVE && demand->after != TG_NONE)
        clock->device = later(clock->device, self->courses[demand->after].done);
    clock->device += tg_plan_time_total(&price->time);
    own->done = clock->device + price->delay;
    own->ready += how->weight * clock->device;
    if (price->beside > 0 && !demand->is_deferred) transfer(self, how, index, clock);
}

/* Returns when the last of the devices is done. They start at 0, or in the update where their actions left
 * them. */
static double follow(simulation *self, const walk *how, tg_span demands, tg_span devices, bool is_update) {
    for (int32_t d = devices.first; d < tg_span_end(devices); d++)
        self->clocks[d] = is_update ? (clocks){.device = self->starts[d]} : (clocks){0};
    for (int32_t d = demands.first; d < tg_span_end(demands); d++) follow_demand(self, how, d);
    double latest = 0;
    for (clocks *clock = self->clocks + devices.first; clock < self->clocks + tg_span_end(devices); clock++) {
        for (int e = 0; e < TG_COUNT_OF(clock->engines); e++)
            wait_until(self, how, clock, clock->engines[e], clock->last_users[e]);
        latest = later(latest, clock->device);
    }
    return latest;
}

/* A lone replica's walk leaves no record. */
static double follow_both_ways(simulation *self, tg_span demands, tg_span devices, bool is_update,
                               bool is_lone) {
    bool has_transfers = false;
    for (int32_t d = demands.first; !has_transfers && d < tg_span_end(demands); d++)
        has_transfers = self->step->prices[d].beside > 0;
    double overlap = has_transfers ? self->target->constants[is_update ? TG_UPDATE_OVERLAP : TG_OVERLAP] : 1;
    double seconds = 0;
    for (int overlaps = 0; overlaps < 2; overlaps++) {
        double weight = overlaps ? overlap : 1 - overlap;
        walk how = {overlaps, is_lone, is_lone ? 0 : weight};
        if (weight > 0) seconds += weight * follow(self, &how, demands, devices, is_update);
    }
    return seconds;
}

static void settle_prices(simulation *self, tg_span demands) {
    for (int32_t d = demands.first; d < tg_span_end(demands); d++) {
        tg_plan_time *time = &self->step->prices[d].time;
        time->host += self->courses[d].stalled;
        *(self->workload->demands[d].kind == TG_DEMAND_COLLECTIVE ? &time->link : &time->host) +=
            self->courses[d].exposed;
    }
}

/* Leaves each demand's `ready` counted back from the end of the stage's last action. */
static tg_stage_cost cost_stage(simulation *self, int32_t index) {
    const tg_workload *workload = self->workload;
    const tg_stage_demands *stage = &workload->stages[index];
    tg_stage_cost cost = {.activation = stage->activation, .kept = stage->kept};
    for (int a = 0; a < TG_COUNT_OF(stage->actions); a++) {
        tg_span demands = stage->actions[a];
        double seconds = follow_both_ways(self, demands, (tg_span){stage->device, 1}, false, false);
        settle_prices(self, demands);
        for (int32_t d = demands.first; d < tg_span_end(demands); d++) {
            tg_phase phase = workload->demands[d].phase;
            *(phase == TG_PHASE_FORWARD          ? &cost.forward
              : phase == TG_PHASE_INPUT_GRADIENT ? &cost.input_gradient
                                                 : &cost.weight_gradient) +=
                tg_plan_time_total(&self->step->prices[d].time);
            self->courses[d].ready =
                a + 1 == TG_COUNT_OF(stage->actions) ? self->courses[d].ready - seconds : 0;
        }
    }
    int32_t next = workload->stages[tg_min(index + 1, workload->stage_count - 1)].device;
    cost.link = tg_network_time(self->target, &workload->job,
                                &(tg_traffic){TG_BETWEEN_STAGES, stage->device, next, .bytes = 0})
                    .latency;
    return cost;
}

static tg_status follow_schedule(simulation *self) {
    const tg_workload *workload = self->workload;
    tg_step_time *step = self->step;
    double *ends = TG_HEAP_NEW(&step->heap, double, workload->stage_count);
    if (!ends) return TG_NO_MEMORY;
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.stage_costs = step->stage_costs;
    options.stage_cost_count = workload->stage_count;
    TG_TRY(tg_schedule_simulate(workload->schedule, &options, &step->timeline));
    for (int32_t device = 0; device < workload->job.whole.devices; device++) {
        int32_t count = 0;
        const tg_action *actions = tg_schedule_actions(workload->schedule, device, &count);
        for (int32_t a = 0; a < count; a++)
            if (workload->trains || actions[a].kind == TG_ACTION_FORWARD)
                self->starts[device] = ends[actions[a].stage] = step->timeline->end[device][a];
    }
    for (int32_t s = 0; s < workload->stage_count; s++) {
        const tg_span *actions = workload->stages[s].actions;
        for (int32_t d = actions[1].first; d < tg_span_end(actions[2]); d++)
            self->courses[d].ready += ends[s];
    }
    return TG_OK;
}

/* Returns when the last of them ends. */
static double note_starts(simulation *self, tg_span demands, double time) {
    for (int32_t d = demands.first; d < tg_span_end(demands); d++) {
        self->courses[d].start = time;
        time += tg_plan_time_total(&self->step->prices[d].time);
    }
    return time;
}

/* The first micro-batch goes through the stages in turn. What the beginning reads is needed at once, and what
 * only comes later, by the end of that pass. */
static void note_first_pass(simulation *self, double begin) {
    const tg_workload *workload = self->workload;
    double end = begin;
    for (int32_t s = 0; s < workload->stage_count; s++)
        end = note_starts(self, workload->stages[s].actions[0], end) + self->step->stage_costs[s].link;
    for (int32_t s = 0; s < workload->stage_count; s++) {
        const tg_span *actions = workload->stages[s].actions;
        for (int32_t d = actions[1].first; d < tg_span_end(actions[2]); d++) self->courses[d].start = end;
    }
    for (int32_t d = workload->update.first; d < tg_span_end(workload->update); d++)
        self->courses[d].start = end;
}

/* A device's deferred all-gathers leave one after another as the step starts. Returns by how much the latest
 * holds the step back. */
static double follow_deferred(simulation *self, double begin) {
    const tg_workload *workload = self->workload;
    if (workload->deferred_count == 0) return 0;
    note_first_pass(self, begin);
    const double overlap = self->target->constants[TG_UPDATE_OVERLAP];
    for (int32_t device = 0; device < workload->job.whole.devices; device++)
        self->clocks[device] = (clocks){0};
    double delay = 0;
    for (const int32_t *d = workload->deferred; d < workload->deferred + workload->deferred_count; d++) {
        const tg_instruction_demand *demand = &workload->demands[*d];
        const double sending = self->step->prices[*d].beside;
        clocks *clock = &self->clocks[demand->device]; /* whose `device` is how far that has fallen behind */
        clock->engines[LINK] += sending;
        double behind = later(clock->device, clock->engines[LINK] - self->courses[demand->needed_by].start);
        self->courses[*d].exposed += overlap * (behind - clock->device) + (1 - overlap) * sending;
        clock->device = behind;
        delay = later(delay, overlap * behind + (1 - overlap) * clock->engines[LINK]);
    }
    return delay;
}

static tg_status share_cores(const tg_workload *workload, tg_step_time *step) {
    const tg_cores *cores = &workload->cores;
    int32_t node_count = (int32_t)tg_ceil_div(workload->job.whole.devices, cores->devices);
    tg_plan_time *by_node = TG_HEAP_NEW(&step->heap, tg_plan_time, node_count); /* of one replica */
    if (!by_node) return TG_NO_MEMORY;
    for (int32_t d = 0; d < workload->demand_count; d++) {
        bool runs_once = tg_span_has(workload->begin, d) || tg_span_has(workload->update, d);
        tg_plan_time_add(&by_node[workload->demands[d].device / cores->devices], &step->prices[d].work,
                         runs_once ? 1 : workload->micro_batch_count);
    }
    const tg_plan_time *busiest = by_node;
    for (int32_t node = 1; node < node_count; node++)
        if (tg_plan_time_total(&by_node[node]) > tg_plan_time_total(busiest)) busiest = &by_node[node];
    tg_plan_time_add(&step->core_time, busiest, (double)cores->pipelines / cores->of_node);
    step->seconds = later(step->seconds, tg_plan_time_total(&step->core_time));
    double members = (double)tg_min(cores->pipelines, workload->job.whole.members);
    step->lone_seconds = later(step->lone_seconds, members * tg_plan_time_total(busiest) / cores->of_node);
    return TG_OK;
}

tg_status tg_step_simulate(const tg_workload *workload, const tg_target *target, tg_step_time *out_step) {
    tg_step_time *step = out_step;
    *step = (tg_step_time){0};
    tg_span devices = {0, workload->job.whole.devices};
    simulation self = {workload,
                       target,
                       step,
                       .courses = TG_HEAP_NEW(&step->heap, course, workload->demand_count),
                       .clocks = TG_HEAP_NEW(&step->heap, clocks, devices.count),
                       .starts = TG_HEAP_NEW(&step->heap, double, devices.count)};
    step->prices = TG_HEAP_NEW(&step->heap, tg_price, workload->demand_count);
    step->stage_costs = TG_HEAP_NEW(&step->heap, tg_stage_cost, workload->stage_count);
    if (!self.courses || !self.clocks || !self.starts || !step->prices || !step->stage_costs)
        return TG_NO_MEMORY;
    tg_prices_find(workload, target, step->prices);
    double begin = follow_both_ways(&self, workload->begin, devices, false, false);
    settle_prices(&self, workload->begin);
    for (int32_t s = 0; s < workload->stage_count; s++) step->stage_costs[s] = cost_stage(&self, s);
    TG_TRY(follow_schedule(&self));
    for (int32_t d = workload->update.first; d < tg_span_end(workload->update); d++)
        if (is_carried(workload, &workload->demands[d]))
            self.courses[workload->demands[d].after].carried += step->prices[d].beside;
    step->seconds = begin + follow_both_ways(&self, workload->update, devices, true, false);
    step->lone_seconds = begin + follow_both_ways(&self, workload->update, devices, true, true);
    step->seconds += follow_deferred(&self, begin);
    settle_prices(&self, workload->update);
    if (target->is_host) TG_TRY(share_cores(workload, step));

    step->loop_seconds =
        target->constants[TG_STEP_LATENCY] +
        (target->is_host ? workload->loop_seconds : 2 * target->host_latency / (double)workload->iterations);
    step->seconds += step->loop_seconds;
    step->lone_seconds += step->loop_seconds;
    return TG_OK;
}

void tg_step_release(tg_step_time *step) {
    tg_timeline_destroy(step->timeline);
    tg_heap_release(&step->heap);
    *step = (tg_step_time){0};
}
