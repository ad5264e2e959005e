/* Each device's memory over the simulated step. */
#include <math.h>
#include <string.h>

#include "analysis/profile/profile.h"
#include "scheduler/pipeline/schedule.h"

static tg_status start(tg_profile *profile) {
    profile->occupancy =
        TG_HEAP_NEW(&profile->heap, double, (int64_t)profile->shape.devices *TG_OCCUPANCY_POINTS);
    return profile->occupancy ? TG_OK : TG_NO_MEMORY;
}

/* A point keeps the most of its interval, so that no peak is lost. */
static void hold(tg_profile *profile, int32_t device, double from, double until, double size) {
    double seconds = profile->simulated.seconds;
    if (!(seconds > 0)) return;
    double *points = profile->occupancy + (int64_t)device * TG_OCCUPANCY_POINTS;
    int64_t first = tg_clamp((int64_t)(from / seconds * TG_OCCUPANCY_POINTS), 0, TG_OCCUPANCY_POINTS - 1);
    int64_t end =
        tg_clamp((int64_t)ceil(until / seconds * TG_OCCUPANCY_POINTS), first + 1, TG_OCCUPANCY_POINTS);
    for (int64_t p = first; p < end; p++) points[p] = fmax(points[p], size);
}

tg_status tg_profile_follow_timeline(tg_profile *profile, const tg_schedule *schedule,
                                     const tg_timeline *timeline) {
    TG_TRY(start(profile));
    for (int32_t d = 0; d < profile->shape.devices; d++) {
        int32_t count = 0;
        const tg_action *actions = tg_schedule_actions(schedule, d, &count);
        double scale =
            timeline->peak_sizes[d] > 0 ? timeline->peak_activations[d] / timeline->peak_sizes[d] : 0;
        double now = 0;
        double held = 0;
        for (int32_t a = 0; a < count; a++) {
            /* Memory is taken when an action starts, and given back when it ends. */
            double after = scale * timeline->held[d][a];
            bool takes = after > held || actions[a].kind == TG_ACTION_RELOAD;
            double change = fmax(now, (takes ? timeline->start : timeline->end)[d][a] / 1e3);
            hold(profile, d, now, change, held);
            now = change;
            held = after;
        }
    }
    return TG_OK;
}

/* Dense bytes. A stage's stashes are for one micro-batch. */
typedef struct stage_memory {
    double stashes[TG_SLOT_CLASSES];
} stage_memory;

typedef struct device_memory {
    double resident, slots;    /* what is always live: the second is all its stashes' slots */
    double most[TG_BAR_KINDS]; /* that is live during each kind of bar, with all those slots */
} device_memory;

typedef struct survey {
    int32_t *stage_of; /* by tensor */
    int32_t stage;
} survey;

static void note_stage(void *context, int32_t tensor, tg_access access) {
    (void)access;
    survey *self = context;
    self->stage_of[tensor] = self->stage;
}

static tg_status measure_tensors(const tg_plan *plan, stage_memory *stages, device_memory *devices) {
    const tg_program *program = &plan->compiled->program;
    TG_TEMPORARY int32_t *stage_of = TG_NEW(int32_t, program->tensors.count);
    if (!stage_of) return TG_NO_MEMORY;
    for (int32_t i = 0; i < program->instructions.count; i++)
        if (plan->sites[i].runs > 0)
            tg_instruction_accesses(program, &program->instructions.items[i], note_stage,
                                    &(survey){stage_of, plan->sites[i].stage});
    for (const int32_t *t = plan->compiled->stashes.items; t != TG_END(plan->compiled->stashes); t++) {
        const tg_tensor *tensor = &program->tensors.items[*t];
        if (tensor->is_transient || tensor->is_offloaded || tensor->slot_count == 0) continue;
        double bytes = (double)tg_tensor_bytes(tensor);
        stages[stage_of[*t]].stashes[tensor->slot_class] += bytes;
        devices[tensor->device].slots += bytes * tensor->slot_count;
    }
    return TG_OK;
}

static void measure_moments(const tg_plan *plan, device_memory *devices) {
    for (const tg_plan_moment *at = plan->moments; at < plan->moments + plan->moment_count; at++) {
        device_memory *device = &devices[at->device];
        double bytes = (double)at->device_bytes;
        tg_bar_kind kind = strcmp(at->phase, "forward") == 0    ? TG_BAR_FORWARD
                           : strcmp(at->phase, "backward") == 0 ? TG_BAR_BACKWARD
                                                                : TG_BAR_UPDATE;
        device->most[kind] = fmax(device->most[kind], bytes);
        device->resident = device->resident > 0 ? fmin(device->resident, bytes) : bytes;
    }
}

tg_status tg_profile_follow_plan(tg_profile *profile, const tg_plan *plan) {
    TG_TEMPORARY stage_memory *stages = TG_NEW(stage_memory, profile->shape.stages);
    TG_TEMPORARY device_memory *devices = TG_NEW(device_memory, profile->shape.devices);
    if (!stages || !devices) return TG_NO_MEMORY;
    TG_TRY(start(profile));
    TG_TRY(measure_tensors(plan, stages, devices));
    measure_moments(plan, devices);
    const tg_chart *chart = &profile->simulated;
    const tg_bar *bar = chart->bars;
    for (int32_t d = 0; d < profile->shape.devices; d++) {
        const device_memory *device = &devices[d];
        double held = -device->slots;
        double now = 0;
        for (; bar < chart->bars + chart->bar_count && bar->track == d; bar++) {
            hold(profile, d, now, bar->start, device->resident + held);
            now = bar->end;
            const double *stashes =
                bar->kind == TG_BAR_UPDATE ? (double[TG_SLOT_CLASSES]){0} : stages[bar->stage].stashes;
            bool has_i = tg_passes_gradient((tg_action_kind)bar->kind);
            bool has_w = bar->kind == TG_BAR_WEIGHT_GRADIENT || bar->kind == TG_BAR_BACKWARD;
            if (bar->kind == TG_BAR_FORWARD) held += stashes[TG_SLOTS_F_TO_I] + stashes[TG_SLOTS_F_TO_W];
            if (has_i) held += stashes[TG_SLOTS_I_TO_W];
            hold(profile, d, bar->start, bar->end,
                 device->most[has_i || has_w ? TG_BAR_BACKWARD : bar->kind] + held);
            if (has_i) held -= stashes[TG_SLOTS_F_TO_I];
            if (has_w) held -= stashes[TG_SLOTS_F_TO_W] + stashes[TG_SLOTS_I_TO_W];
        }
        hold(profile, d, now, chart->seconds, device->resident + held);
    }
    return TG_OK;
}
