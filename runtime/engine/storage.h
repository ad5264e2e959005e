/* The devices' memory, for this process's replicas: where each tensor is. In direct mode a device has one
 * arena of whole tensors. In isolated mode each tile has an arena of exactly its planned size. The part of an
 * arena that is planned for variables is the state's, and lies apart. */
#ifndef TG_RUNTIME_ENGINE_STORAGE_H
#define TG_RUNTIME_ENGINE_STORAGE_H

#include "runtime/state/device_copy.h"
#include "tiles/memory.h"

typedef struct tg_storage {
    const tg_program *program;
    tg_mesh mesh;
    bool is_isolated;
    tg_liveness liveness;
    tg_memory_plan plan;
    const tg_device_copy *const *copies; /* by tensor, for those of the state */
    /* A device's arenas lie together, without the state's parts. */
    int64_t *arena_starts;   /* by device, then arena */
    int64_t *device_bytes;   /* by device */
    char **devices;          /* by domain */
    bool has_new_transients; /* whose pages nobody has touched */
    /* The offloaded tensors that are not the state's, each with its replicas and slots side by side. */
    tg_large_memory *large_memory;
    int64_t large_bytes;
    int64_t *large_offsets; /* by tensor */
} tg_storage;

/* Plans, and allocates nothing large. Release the result on failure too. */
tg_status tg_storage_plan(const tg_program *program, const tg_mesh *mesh, bool is_isolated,
                          tg_storage *out_storage);
/* What all the domains take, with and without the state. */
double tg_storage_bytes(const tg_storage *storage, bool with_state);
/* Lays the domains out from `memory`. If that is new, its pages are first touched by the workers that they
 * are at home on: those of transient tensors in the second call, and the others at once. */
tg_status tg_storage_place(tg_storage *storage, char *memory, bool is_new, const tg_task_options *options);
tg_status tg_storage_touch_transients(tg_storage *storage, const tg_task_options *options);
/* Gives their pages back to the system, and so makes them new. */
void tg_storage_drop_transients(tg_storage *storage);
/* So many bytes of one domain's transient tensors, from a cache line on; or NULL. */
char *tg_storage_transient_memory(const tg_storage *storage, int64_t bytes);
void tg_storage_release(tg_storage *storage);

static inline int32_t tg_storage_domain(const tg_storage *storage, int32_t pipeline, int32_t device) {
    return tg_mesh_domain(&storage->mesh, pipeline, device);
}

static inline int32_t tg_storage_domain_count(const tg_storage *storage) {
    return storage->mesh.pipelines.count * storage->mesh.devices.count;
}

static inline int64_t tg_storage_domain_bytes(const tg_storage *storage, int32_t domain) {
    return storage->device_bytes[storage->mesh.devices.first + domain % storage->mesh.devices.count];
}

static inline bool tg_storage_has_tensor(const tg_storage *storage, int32_t tensor) {
    return tg_span_has(storage->mesh.devices, storage->program->tensors.items[tensor].device);
}

/* Whether the tensor is the caller's array, and so may be elsewhere in the next run. */
static inline bool tg_storage_may_move(const tg_storage *storage, int32_t tensor) {
    return tensor != TG_NONE && storage->program->tensors.items[tensor].is_state &&
           storage->copies[tensor]->variable->memory == TG_VARIABLE_IN_PLACE;
}

static inline char *tg_storage_address(const tg_storage *storage, int32_t pipeline, int32_t device,
                                       int32_t arena, int64_t offset) {
    return storage->devices[tg_storage_domain(storage, pipeline, device)] +
           (storage->arena_starts[(int64_t)device * storage->plan.arenas_per_device + arena] + offset);
}

/* Which copy of a tensor a frame uses. */
static inline int32_t tg_frame_slot(const tg_frame *frame, const tg_tensor *tensor) {
    return tensor->slot_count > 1 ? frame->slots[tensor->slot_class] : 0;
}

tg_site tg_storage_site(const tg_storage *storage, int32_t pipeline, int32_t tensor, int32_t slot);

#endif
