#include "runtime/engine/storage.h"

#include <string.h>

#include "base/shape.h"
#include "base/size.h"

static tg_status plan_large_memory(tg_storage *storage) {
    const tg_program *program = storage->program;
    if (!(storage->large_offsets = TG_NEW(int64_t, program->tensors.count))) return TG_NO_MEMORY;
    for (int32_t t = 0; t < program->tensors.count; t++) {
        const tg_tensor *tensor = &program->tensors.items[t];
        storage->large_offsets[t] = storage->large_bytes;
        if (!tensor->is_state && tg_storage_has_tensor(storage, t))
            storage->large_bytes +=
                tg_tensor_large_bytes(tensor) * tensor->slot_count * storage->mesh.pipelines.count;
    }
    return TG_OK;
}

tg_status tg_storage_plan(const tg_program *program, const tg_mesh *mesh, bool is_isolated,
                          tg_storage *out_storage) {
    tg_storage *storage = out_storage;
    *storage = (tg_storage){.program = program, .mesh = *mesh, .is_isolated = is_isolated};
    TG_TRY(tg_liveness_analyze(program, &storage->liveness));
    TG_TRY(tg_memory_plan_create(program, &storage->liveness,
                                 is_isolated ? TG_MEMORY_TILES : TG_MEMORY_DEVICES, &storage->plan));
    int64_t width = storage->plan.arenas_per_device;
    storage->arena_starts = TG_NEW(int64_t, width * program->device_count);
    storage->device_bytes = TG_NEW(int64_t, program->device_count);
    if (!storage->arena_starts || !storage->device_bytes) return TG_NO_MEMORY;
    for (int64_t arena = 0; arena < width * program->device_count; arena++) {
        /* A spare line after each arena belongs to nobody, so that a sanitizer can catch an overrun. */
        int64_t *bytes = &storage->device_bytes[arena / width];
        const tg_arena_plan *planned = &storage->plan.arenas[arena];
        /* Offsets keep their alignment, so the state's part is left out in whole lines. */
        int64_t left_out = planned->state_bytes / TG_CACHE_LINE * TG_CACHE_LINE;
        storage->arena_starts[arena] = *bytes - left_out;
        *bytes += tg_round_up(planned->bytes, TG_CACHE_LINE) - left_out + TG_CACHE_LINE;
    }
    return plan_large_memory(storage);
}

double tg_storage_bytes(const tg_storage *storage, bool with_state) {
    double bytes = 0;
    for (int32_t domain = 0; domain < tg_storage_domain_count(storage); domain++)
        bytes += (double)tg_round_up(tg_storage_domain_bytes(storage, domain), TG_PAGE_BYTES);
    int64_t width = storage->plan.arenas_per_device;
    for (int64_t a = storage->mesh.devices.first * width;
         with_state && a < tg_span_end(storage->mesh.devices) * width; a++)
        bytes += (double)storage->plan.arenas[a].state_bytes * storage->mesh.pipelines.count;
    return bytes;
}

/* In a device's memory, where it has one arena. */
static int64_t transient_start(const tg_storage *storage, int32_t device) {
    return storage->arena_starts[device] + storage->plan.arenas[device].always_live_bytes;
}

char *tg_storage_transient_memory(const tg_storage *storage, int64_t bytes) {
    const tg_span devices = storage->mesh.devices;
    for (int32_t device = devices.first; !storage->is_isolated && device < tg_span_end(devices); device++) {
        int64_t start = tg_round_up(transient_start(storage, device), TG_CACHE_LINE);
        if (start + bytes <= storage->device_bytes[device])
            return storage->devices[tg_storage_domain(storage, storage->mesh.pipelines.first, device)] +
                   start;
    }
    return NULL;
}

static tg_status list_always_live(const tg_storage *storage, int32_t pipeline, tg_page_runs *runs) {
    const tg_program *program = storage->program;
    for (int32_t t = 0; t < program->tensors.count; t++) {
        const tg_tensor *tensor = &program->tensors.items[t];
        if (tensor->is_transient || tensor->is_state || tensor->is_offloaded ||
            !tg_storage_has_tensor(storage, t))
            continue;
        for (int32_t slot = 0; slot < tg_max(tensor->slot_count, 1); slot++)
            TG_TRY(tg_page_runs_add(runs,
                                    tg_storage_address(storage, pipeline, tensor->device, 0,
                                                       storage->plan.tensor_offsets[t][slot]),
                                    tg_tensor_bytes(tensor),
                                    tg_storage_domain(storage, pipeline, tensor->device)));
    }
    return TG_OK;
}

/* In isolated mode, everything. */
static tg_status list_rest(const tg_storage *storage, int32_t pipeline, tg_page_runs *runs) {
    for (int32_t device = storage->mesh.devices.first; device < tg_span_end(storage->mesh.devices);
         device++) {
        int32_t domain = tg_storage_domain(storage, pipeline, device);
        int64_t done = storage->is_isolated ? 0 : transient_start(storage, device);
        TG_TRY(tg_page_runs_add(runs, storage->devices[domain] + done, storage->device_bytes[device] - done,
                                domain));
    }
    return TG_OK;
}

static tg_status touch(const tg_storage *storage, const tg_task_options *options,
                       tg_status (*list)(const tg_storage *storage, int32_t pipeline, tg_page_runs *runs)) {
    tg_page_runs runs = {0};
    tg_status status = TG_OK;
    for (int32_t pipeline = storage->mesh.pipelines.first;
         status == TG_OK && pipeline < tg_span_end(storage->mesh.pipelines); pipeline++)
        status = list(storage, pipeline, &runs);
    return tg_page_runs_touch(&runs, *options, status);
}

tg_status tg_storage_place(tg_storage *storage, char *memory, bool is_new, const tg_task_options *options) {
    if (!(storage->devices = TG_NEW(char *, tg_storage_domain_count(storage)))) return TG_NO_MEMORY;
    for (int32_t domain = 0; domain < tg_storage_domain_count(storage); domain++) {
        storage->devices[domain] = memory;
        memory += tg_round_up(tg_storage_domain_bytes(storage, domain), TG_PAGE_BYTES);
    }
    storage->has_new_transients = is_new && !storage->is_isolated;
    return is_new ? touch(storage, options, storage->is_isolated ? list_rest : list_always_live) : TG_OK;
}

tg_status tg_storage_touch_transients(tg_storage *storage, const tg_task_options *options) {
    if (!storage->has_new_transients) return TG_OK;
    storage->has_new_transients = false;
    return touch(storage, options, list_rest);
}

void tg_storage_drop_transients(tg_storage *storage) {
    if (storage->is_isolated) return;
    const tg_mesh *mesh = &storage->mesh;
    for (int32_t pipeline = mesh->pipelines.first; pipeline < tg_span_end(mesh->pipelines); pipeline++)
        for (int32_t device = mesh->devices.first; device < tg_span_end(mesh->devices); device++) {
            int64_t start = transient_start(storage, device);
            tg_drop_pages(storage->devices[tg_storage_domain(storage, pipeline, device)] + start,
                          storage->device_bytes[device] - start);
        }
    storage->has_new_transients = true;
}

void tg_storage_release(tg_storage *storage) {
    tg_free(storage->large_offsets);
    tg_free(storage->devices);
    tg_free(storage->device_bytes);
    tg_free(storage->arena_starts);
    tg_memory_plan_release(&storage->plan);
    tg_liveness_release(&storage->liveness);
    *storage = (tg_storage){0};
}

tg_site tg_storage_site(const tg_storage *storage, int32_t pipeline, int32_t tensor, int32_t slot) {
    const tg_tensor *about = &storage->program->tensors.items[tensor];
    if (about->is_view && !storage->is_isolated) {
        tg_site site = tg_storage_site(storage, pipeline, about->whole, 0);
        site.tensor = about;
        site.memory += tg_mesh_replica(&storage->mesh, pipeline) * tg_tensor_bytes(about);
        return site;
    }
    if (about->is_state) return tg_device_copy_site(storage->copies[tensor], pipeline);
    if (about->is_offloaded) {
        int64_t copy = (int64_t)(pipeline - storage->mesh.pipelines.first) * about->slot_count + slot;
        return (tg_site){about, (int64_t)tg_dtype_bytes(about->type), .large_memory = storage->large_memory,
                         .large_offset =
                             storage->large_offsets[tensor] + copy * tg_tensor_large_bytes(about)};
    }
    int64_t width = storage->plan.arenas_per_device;
    return (tg_site){.tensor = about,
                     .is_isolated = storage->is_isolated,
                     .element_bytes = (int64_t)tg_dtype_bytes(about->type),
                     .memory = storage->devices[tg_storage_domain(storage, pipeline, about->device)],
                     .arena_starts = storage->arena_starts + about->device * width,
                     .offsets = storage->plan.tensor_offsets[tensor] + slot * width};
}
