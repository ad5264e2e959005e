/* What a plan predicts, in a profile's terms: the costs, each device's parts, and the memory. */
#include "analysis/profile/profile.h"

static void take_costs(tg_profile *profile, const tg_plan *plan) {
    for (int32_t s = 0; s < plan->compiled->program.instructions.count; s++) {
        const tg_instruction_site *site = &plan->sites[s];
        const tg_activity *activity = &profile->activities[s];
        if (site->runs == 0) continue;
        double seconds = tg_plan_time_total(&plan->prices[s].time);
        tg_times *times = tg_activity_times(profile, activity);
        times->seconds[activity->kind] += seconds;
        if (activity->layer != TG_NONE)
            profile->layers[site->layer].core_seconds +=
                site->runs * (profile->target.is_host ? tg_plan_time_total(&plan->prices[s].work)
                                                      : seconds * profile->target.lane_count);
    }
    /* The bytes' time is in the sends already. */
    for (int32_t s = 1; s < profile->shape.stages; s++)
        profile->layers[profile->stages[s].first_layer - 1].link = plan->stages[s - 1].cost.link;
}

static void take_parts(tg_profile *profile, const tg_plan *plan) {
    profile->step_seconds = plan->summary.step_seconds;
    for (int32_t t = 0; t < profile->track_count; t++) {
        const tg_plan_time *time = &plan->devices[t % profile->shape.devices].time;
        profile->parts[t] = (tg_step_parts){{[TG_PART_COMPUTE] = time->compute + time->sync,
                                             [TG_PART_EXCHANGE] = time->exchange,
                                             [TG_PART_TRANSFER] = time->link,
                                             [TG_PART_HOST] = time->host,
                                             [TG_PART_WAITING] = time->bubble}};
    }
}

static void add_loads(tg_profile *profile, const tg_plan *plan) {
    const tg_program *program = &plan->compiled->program;
    for (int32_t s = 0; s < program->instructions.count; s++) {
        if (program->instructions.items[s].kind != TG_INSTRUCTION_COMPUTE) continue;
        const tg_compute_set *set = &program->sets.items[program->instructions.items[s].set];
        const tg_grid *grid = &set->groups->grid;
        double seconds = plan->sites[s].runs * tg_set_expected_trips(set) *
                         tg_cost_vertex_seconds(&program->target, &set->groups->work);
        for (int32_t i = 0; i < grid->tile_span; i++) {
            int32_t tile = (grid->first_tile + i) % grid->tile_count;
            profile->memory[set->device].tile_seconds[tile] +=
                seconds * (double)tg_grid_on_tile(grid, tile, &(int64_t){0});
        }
    }
}

static tg_status take_moments(tg_profile *profile, const tg_plan *plan, int32_t device) {
    tg_profile_memory *memory = &profile->memory[device];
    const tg_plan_moment *end = plan->moments + plan->moment_count;
    int64_t count = 0;
    for (const tg_plan_moment *moment = plan->moments; moment < end; moment++)
        count += moment->device == device;
    memory->live_count = (int32_t)tg_min(count, TG_LIVE_POINTS);
    if (!(memory->live = TG_HEAP_NEW(&profile->heap, tg_plan_moment, memory->live_count)))
        return TG_NO_MEMORY;
    int64_t seen = 0;
    for (const tg_plan_moment *moment = plan->moments; moment < end && count > 0; moment++) {
        if (moment->device != device) continue;
        tg_plan_moment *point = &memory->live[seen++ * memory->live_count / count];
        if (moment->tile_bytes >= point->tile_bytes) *point = *moment;
    }
    for (tg_plan_moment *point = memory->live; point < memory->live + memory->live_count; point++) {
        point->name = NULL;
        if (!(point->layer = tg_profile_text(profile, point->layer))) return TG_NO_MEMORY;
    }
    return TG_OK;
}

static tg_status take_memory(tg_profile *profile, const tg_plan *plan, int32_t device) {
    tg_profile_memory *memory = &profile->memory[device];
    size_t tile_count = (size_t)profile->target.tile_count;
    memory->tile_bytes =
        tg_heap_copy(&profile->heap, plan->devices[device].tile_bytes, tile_count * sizeof(int64_t));
    memory->tile_seconds = TG_HEAP_NEW(&profile->heap, double, tile_count);
    if (!memory->tile_bytes || !memory->tile_seconds) return TG_NO_MEMORY;
    memory->fullest_tile = plan->devices[device].fullest_tile;
    const tg_program *program = &plan->compiled->program;
    for (const tg_tensor *tensor = program->tensors.items; tensor != TG_END(program->tensors); tensor++)
        if (tensor->is_offloaded && tensor->device == device)
            memory->offloaded_bytes += tg_max(tensor->slot_count, 1) * tg_tensor_bytes(tensor);
    memory->peak = plan->peak_buffers[device];
    for (tg_plan_buffer *buffer = memory->peak.items; buffer != TG_END(memory->peak); buffer++) {
        buffer->name = tg_profile_text(profile, buffer->name);
        buffer->layer = tg_profile_text(profile, buffer->layer);
        if (!buffer->name || !buffer->layer) return TG_NO_MEMORY;
    }
    return take_moments(profile, plan, device);
}

tg_status tg_profile_take_plan(tg_profile *profile, const tg_plan *plan) {
    profile->fits = plan->summary.fits;
    profile->parts = TG_HEAP_NEW(&profile->heap, tg_step_parts, profile->track_count);
    profile->memory = TG_HEAP_NEW(&profile->heap, tg_profile_memory, profile->shape.devices);
    if (!profile->parts || !profile->memory) return TG_NO_MEMORY;
    take_costs(profile, plan);
    take_parts(profile, plan);
    for (int32_t device = 0; device < profile->shape.devices; device++)
        TG_TRY(take_memory(profile, plan, device));
    add_loads(profile, plan);
    return TG_OK;
}
