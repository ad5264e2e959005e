#include "compiler/fit/footprint.h"

#include <math.h>

#include "comm/comm.h"
#include "compiler/fit/sites.h"
#include "scheduler/topology.h"

static void find_fullest(tg_footprint *footprint) {
    const tg_target *target = &footprint->program->target;
    for (int32_t device = 0; device < footprint->program->device_count; device++) {
        const tg_arena_plan *arenas = tg_footprint_arenas(footprint, device);
        int32_t *fullest = &footprint->fullest_tiles[device];
        for (int32_t tile = 1; tile < target->tile_count; tile++)
            if (arenas[tile].bytes > arenas[*fullest].bytes) *fullest = tile;
        if (arenas[*fullest].bytes + target->code_bytes <= footprint->tile_bytes_max) continue;
        footprint->tile_bytes_max = arenas[*fullest].bytes + target->code_bytes;
        footprint->fullest_device = device;
    }
    footprint->tiles_fit = footprint->tile_bytes_max <= target->tile_bytes;
}

static tg_status measure_large_memory(tg_footprint *footprint) {
    const tg_program *program = footprint->program;
    TG_TEMPORARY double *by_device = TG_NEW(double, program->device_count);
    if (!by_device) return TG_NO_MEMORY;
    for (const tg_tensor *tensor = program->tensors.items; tensor != TG_END(program->tensors); tensor++) {
        by_device[tensor->device] +=
            (double)tg_tensor_large_bytes(tensor) * (double)tg_max(tensor->slot_count, 1);
        footprint->large_memory_bytes =
            tg_max(footprint->large_memory_bytes, (int64_t)fmin(by_device[tensor->device], 0x1p62));
    }
    footprint->large_memory_fits = footprint->large_memory_bytes <= program->target.large_memory_bytes;
    return TG_OK;
}

/* A rank has a run of devices in each of some replicas, and the host's copy of those devices' weights. */
static double fullest_rank_bytes(const tg_compilation *compiled, const tg_memory_plan *plan,
                                 int32_t rank_count, double *by_rank) {
    const tg_program *program = &compiled->program;
    tg_mesh share =
        tg_mesh_first_block(rank_count, program->replica_count, program->device_count, program->group_size);
    for (int64_t a = 0; a < (int64_t)plan->arenas_per_device * program->device_count; a++)
        by_rank[a / plan->arenas_per_device / share.devices.count] +=
            (double)plan->arenas[a].bytes * share.pipelines.count;
    for (const tg_store *store = compiled->stores.items; store != TG_END(compiled->stores); store++) {
        const tg_tensor *tensor = &program->tensors.items[store->tensor];
        if (!store->slot && !store->is_copy && !store->layout.is_offloaded && !store->layout.is_shard)
            by_rank[tensor->device / share.devices.count] += (double)tg_shape_bytes(&tensor->shape, TG_F32);
    }
    double most = 0;
    for (; share.devices.first < program->device_count; share.devices.first += share.devices.count)
        most = fmax(most, by_rank[share.devices.first / share.devices.count] +
                              tg_comm_bytes(program->channels.items, program->channels.count, &share));
    return most;
}

static tg_status measure_process(const tg_compilation *compiled, bool is_isolated, int32_t rank_count,
                                 tg_footprint *footprint) {
    tg_machine machine;
    TG_TRY(tg_machine_describe(&machine));
    footprint->process_limit = machine.memory_limit_bytes > 0 ? machine.memory_limit_bytes : INT64_MAX;
    TG_SCOPED(tg_memory_plan_release) tg_memory_plan direct = {0};
    TG_TEMPORARY double *by_rank = TG_NEW(double, compiled->program.device_count);
    if (!by_rank) return TG_NO_MEMORY;
    if (!is_isolated)
        TG_TRY(tg_memory_plan_create(&compiled->program, &footprint->liveness, TG_MEMORY_DEVICES, &direct));
    footprint->process_bytes = (int64_t)fmin(
        fullest_rank_bytes(compiled, is_isolated ? &footprint->tiles : &direct, rank_count, by_rank), 0x1p62);
    return TG_OK;
}

tg_status tg_footprint_measure_tiles(const tg_program *program, tg_footprint *out_footprint) {
    tg_footprint *footprint = out_footprint;
    *footprint = (tg_footprint){.program = program, .fullest_tiles = TG_NEW(int32_t, program->device_count)};
    if (!footprint->fullest_tiles) return TG_NO_MEMORY;
    TG_TRY(tg_liveness_analyze(program, &footprint->liveness));
    TG_TRY(tg_memory_plan_create(program, &footprint->liveness, TG_MEMORY_TILE_SIZES, &footprint->tiles));
    find_fullest(footprint);
    TG_TRY(measure_large_memory(footprint));
    footprint->fits = footprint->tiles_fit && footprint->large_memory_fits;
    return TG_OK;
}

tg_status tg_footprint_measure(const tg_compilation *compiled, const tg_machine_options *machine,
                               int32_t rank_count, tg_footprint *out_footprint) {
    const tg_program *program = &compiled->program;
    tg_footprint *footprint = out_footprint;
    TG_TRY(tg_footprint_measure_tiles(program, footprint));
    TG_TRY(measure_process(compiled, machine && machine->exchange == TG_EXCHANGE_ISOLATED, rank_count,
                           footprint));
    bool runs_here = program->target.is_host && !(machine && machine->offline);
    footprint->fits &= !runs_here || footprint->process_bytes <= footprint->process_limit;
    return TG_OK;
}

void tg_footprint_release(tg_footprint *footprint) {
    tg_memory_plan_release(&footprint->tiles);
    tg_liveness_release(&footprint->liveness);
    tg_free(footprint->fullest_tiles);
    *footprint = (tg_footprint){0};
}

static tg_plan_buffer buffer_of(const tg_footprint *footprint, int32_t index) {
    const tg_tensor *tensor = &footprint->program->tensors.items[index];
    int32_t copies = (int32_t)tg_max(tensor->slot_count, 1);
    int64_t on_tile = tg_tensor_bytes_on(footprint->program, index, footprint->fullest_tiles[tensor->device]);
    return (tg_plan_buffer){.layer = tensor->layer,
                            .name = tensor->name,
                            .copies = copies,
                            .is_always_live = !tensor->is_transient,
                            .device_bytes = copies * tg_tensor_bytes(tensor),
                            .tile_bytes = copies * on_tile};
}

static void count_tensor(const tg_footprint *footprint, int32_t tensor, int sign, tg_live_bytes *by_device) {
    tg_plan_buffer buffer = buffer_of(footprint, tensor);
    tg_live_bytes *live = &by_device[footprint->program->tensors.items[tensor].device];
    live->device += sign * buffer.device_bytes;
    live->tile += sign * buffer.tile_bytes;
}

static const tg_instruction *instruction_at(const tg_footprint *footprint, int32_t time) {
    return &footprint->program->instructions.items[footprint->liveness.instructions.items[time]];
}

static void consider(tg_peak_buffers *largest, tg_plan_buffer buffer) {
    if (buffer.tile_bytes == 0) return;
    int32_t place = largest->count;
    for (; place > 0 && buffer.tile_bytes > largest->items[place - 1].tile_bytes; place--)
        if (place < TG_PEAK_BUFFERS) largest->items[place] = largest->items[place - 1];
    if (place < TG_PEAK_BUFFERS) largest->items[place] = buffer;
    largest->count += largest->count < TG_PEAK_BUFFERS;
}

static void list_peaks(const tg_footprint *footprint, const int32_t *peak_times,
                       tg_peak_buffers *out_by_device) {
    const tg_program *program = footprint->program;
    for (int32_t t = 0; t < program->tensors.count; t++) {
        int32_t device = program->tensors.items[t].device;
        if (tg_is_live(program, &footprint->liveness, t, peak_times[device]))
            consider(&out_by_device[device], buffer_of(footprint, t));
    }
    for (int32_t device = 0; device < program->device_count; device++) {
        if (peak_times[device] == TG_NONE) continue;
        const tg_instruction *instruction = instruction_at(footprint, peak_times[device]);
        int64_t bytes = tg_instruction_bytes_on(program, instruction, footprint->fullest_tiles[device]);
        int64_t tiles = bytes ? program->sets.items[instruction->set].groups->grid.tile_span : 0;
        consider(&out_by_device[device],
                 (tg_plan_buffer){.layer = tg_instruction_layer_name(program, instruction),
                                  .name = "exchanged regions and scratch",
                                  .copies = 1,
                                  .device_bytes = bytes * tiles,
                                  .tile_bytes = bytes});
    }
}

tg_status tg_footprint_follow(const tg_footprint *footprint, tg_heap *heap, tg_memory_course *out_course) {
    const tg_program *program = footprint->program;
    const tg_liveness *liveness = &footprint->liveness;
    TG_TEMPORARY tg_live_bytes *live = TG_NEW(tg_live_bytes, program->device_count);
    tg_live_bytes *by_time = TG_HEAP_NEW(heap, tg_live_bytes, liveness->instructions.count);
    int32_t *peak_times = TG_HEAP_NEW(heap, int32_t, program->device_count);
    *out_course =
        (tg_memory_course){by_time, peak_times, TG_HEAP_NEW(heap, tg_peak_buffers, program->device_count)};
    if (!live || !by_time || !peak_times || !out_course->peak_buffers) return TG_NO_MEMORY;
    for (int32_t device = 0; device < program->device_count; device++) peak_times[device] = TG_NONE;
    for (int32_t t = 0; t < program->tensors.count; t++)
        if (!program->tensors.items[t].is_transient && !program->tensors.items[t].is_offloaded)
            count_tensor(footprint, t, 1, live);
    for (int32_t time = 0; time < liveness->instructions.count; time++) {
        const tg_instruction *instruction = instruction_at(footprint, time);
        int32_t device = tg_instruction_device(program, instruction);
        for (int32_t t = liveness->born[time]; t != TG_NONE; t = liveness->next_born[t])
            count_tensor(footprint, t, 1, live);
        by_time[time] = live[device];
        by_time[time].tile += program->target.code_bytes +
                              tg_instruction_bytes_on(program, instruction, footprint->fullest_tiles[device]);
        int32_t *peak = &peak_times[device];
        if (*peak == TG_NONE || by_time[time].tile > by_time[*peak].tile) *peak = time;
        for (int32_t t = liveness->dying[time]; t != TG_NONE; t = liveness->next_dying[t])
            count_tensor(footprint, t, -1, live);
    }
    list_peaks(footprint, peak_times, out_course->peak_buffers);
    return TG_OK;
}
