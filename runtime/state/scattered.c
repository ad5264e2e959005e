/* Weights whose all-gather a trainer has left to its next step. Whatever else needs one gathers it first. */
#include <string.h>

#include "comm/ranks.h"
#include "runtime/state/state.h"

static char *elements_of(const tg_device_copy *copy, int32_t replica, int32_t member) {
    tg_site site = tg_device_copy_site(copy, tg_mesh_pipeline(&copy->devices.mesh, replica, member));
    return tg_site_address(&site, 0);
}

/* The rank's first replica collects the shards, and the others copy from it. */
static tg_status gather_member(const tg_device_copy *copy, int32_t member) {
    const tg_mesh *mesh = &copy->devices.mesh;
    const int64_t shard_bytes = tg_shard_elements(tg_shape_count(&copy->layout.shape), mesh->replica_count) *
                                (int64_t)tg_dtype_bytes(copy->layout.type);
    char *whole = elements_of(copy, mesh->replicas.first, member);
    for (int32_t replica = mesh->replicas.first + 1; replica < tg_span_end(mesh->replicas); replica++)
        memcpy(whole + replica * shard_bytes, elements_of(copy, replica, member) + replica * shard_bytes,
               (size_t)shard_bytes);
    TG_TRY(tg_mesh_all_gather(mesh, copy->variable->name, whole, shard_bytes));
    for (int32_t replica = mesh->replicas.first + 1; replica < tg_span_end(mesh->replicas); replica++)
        memcpy(elements_of(copy, replica, member), whole, (size_t)(mesh->replica_count * shard_bytes));
    return TG_OK;
}

tg_status tg_device_copy_gather(tg_device_copy *copy) {
    const tg_mesh *mesh = &copy->devices.mesh;
    if (tg_span_has(mesh->devices, copy->layout.device))
        for (int32_t member = mesh->members.first; member < tg_span_end(mesh->members); member++)
            TG_TRY(gather_member(copy, member));
    copy->is_scattered = false;
    return TG_OK;
}

static bool is_deferred(const tg_binding *binding, const bool *deferred) {
    return deferred && deferred[binding->store->tensor];
}

void tg_bindings_mark_scattered(const tg_bindings *bindings, const bool *deferred) {
    for (int32_t b = 0; deferred && b < bindings->count; b++)
        bindings->items[b].copy->is_scattered |= is_deferred(&bindings->items[b], deferred);
}

/* Ranks may destroy a trainer at different times, so one may have bound to its copy and another to a new one.
 */
static tg_status agree_on_scattered(tg_ranks *ranks, const tg_bindings *bindings) {
    enum { BATCH = 512 };
    for (int32_t first = 0; first < bindings->count; first += BATCH) {
        const tg_binding *batch = bindings->items + first;
        int64_t count = tg_min(bindings->count - first, BATCH);
        int64_t votes[BATCH];
        for (int64_t b = 0; b < count; b++) votes[b] = batch[b].copy->is_scattered;
        TG_TRY(tg_ranks_sum(ranks, "the weights to gather", votes, count));
        for (int64_t b = 0; b < count; b++) batch[b].copy->is_scattered = votes[b] > 0;
    }
    return TG_OK;
}

tg_status tg_state_gather(const tg_state *state, const tg_bindings *bindings, const bool *deferred,
                          bool is_entering) {
    if (is_entering) TG_TRY(agree_on_scattered(state->devices.mesh.ranks, bindings));
    for (const tg_binding *binding = bindings->items; binding < bindings->items + bindings->count; binding++)
        if (binding->copy->is_scattered && !is_deferred(binding, deferred))
            TG_TRY(tg_device_copy_gather(binding->copy));
    return TG_OK;
}
