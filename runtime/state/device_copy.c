#include "runtime/state/device_copy.h"

#include <pthread.h>
#include <string.h>

#include "comm/ranks.h"
#include "tiles/memory.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void tg_copies_lock(void) {
    pthread_mutex_lock(&lock);
}

void tg_copies_unlock(void) {
    pthread_mutex_unlock(&lock);
}

static int32_t arena_count(const tg_devices *devices) {
    return devices->is_isolated ? devices->tile_count : 1;
}

tg_device_copy *tg_device_copy_new(tg_variable *variable, const tg_devices *devices,
                                   const tg_store_layout *layout, const tg_program *program, int32_t tensor) {
    int64_t *by_tile = TG_NEW(int64_t, devices->tile_count);
    tg_device_copy *copy =
        by_tile ? tg_alloc(1, sizeof *copy + 2 * (size_t)arena_count(devices) * sizeof(int64_t)) : NULL;
    if (copy) {
        copy->variable = tg_variable_retain(variable);
        copy->references = 1;
        copy->devices = *devices;
        copy->layout = *layout;
        copy->tensor = (tg_tensor){.name = variable->name,
                                   .type = layout->type,
                                   .shape = layout->shape,
                                   .device = layout->device,
                                   .shard_count = layout->is_shard ? 0 : devices->mesh.replica_count,
                                   .mapping = {&copy->layout.blocks, 1, NULL},
                                   .is_offloaded = layout->is_offloaded};
        tg_tensor_tile_bytes(program, tensor, by_tile);
        for (int32_t tile = 0; tile < devices->tile_count; tile++) {
            int64_t bytes = tg_round_up(by_tile[tile], program->target.alignment);
            if (devices->is_isolated) copy->offsets[tile] = copy->replica_bytes;
            copy->replica_bytes += tg_round_up(bytes, TG_CACHE_LINE);
            copy->tile_bytes = tg_max(copy->tile_bytes, bytes);
        }
        if (!devices->is_isolated) copy->replica_bytes = tg_tensor_device_bytes(&copy->tensor);
        if (layout->is_offloaded) copy->replica_bytes = tg_tensor_large_bytes(&copy->tensor);
    }
    tg_free(by_tile);
    return copy;
}

void tg_device_copy_free(tg_device_copy *copy) {
    tg_variable *variable = copy->variable;
    int32_t kept = 0;
    for (int32_t c = 0; c < variable->copies.count; c++)
        if (variable->copies.items[c] != copy) variable->copies.items[kept++] = variable->copies.items[c];
    variable->copies.count = kept;
    if (!tg_host_is_fresh(variable) && !tg_variable_fresh_copy(variable, NULL))
        tg_variable_mark_written(variable);
    if (copy->number) {
        tg_ranks_retire(copy);
        return;
    }
    if (copy->memory && --copy->memory->references == 0) {
        tg_free_pages(copy->memory->pages, (size_t)copy->memory->bytes);
        tg_large_memory_destroy(copy->memory->large_memory);
        tg_free(copy->memory);
    }
    tg_variable_release(variable);
    tg_free(copy);
}

tg_site tg_device_copy_site(const tg_device_copy *copy, int32_t pipeline) {
    const tg_devices *devices = &copy->devices;
    int64_t offset = (pipeline - devices->mesh.pipelines.first) * copy->replica_bytes;
    tg_site site = {&copy->tensor,
                    (int64_t)tg_dtype_bytes(copy->tensor.type),
                    devices->is_isolated,
                    .arena_starts = copy->offsets + arena_count(devices),
                    .offsets = copy->offsets,
                    .large_memory = copy->memory ? copy->memory->large_memory : NULL,
                    .large_offset = copy->large_offset + offset};
    if (!site.large_memory) site.memory = copy->elements + offset;
    return site;
}

/* A copy that one rank has to itself is not in the others' lists. */
static int source_merit(const tg_device_copy *copy) {
    return 2 * (copy->devices.mesh.ranks != NULL) + !tg_device_copy_is_rounded(copy);
}

tg_device_copy *tg_variable_fresh_copy(const tg_variable *variable, const tg_device_copy *except) {
    tg_device_copy *found = NULL;
    for (int32_t c = 0; c < variable->copies.count; c++) {
        tg_device_copy *copy = variable->copies.items[c];
        if (copy == except || !tg_device_copy_is_fresh(copy)) continue;
        if (!found || source_merit(copy) > source_merit(found)) found = copy;
    }
    return found;
}

const tg_device_copy *tg_variable_best_copy(const tg_variable *variable) {
    const tg_device_copy *copy = tg_variable_fresh_copy(variable, NULL);
    return copy && tg_device_copy_is_rounded(copy) && tg_host_is_fresh(variable) ? NULL : copy;
}

/* The stored elements of one member. */
static int64_t member_count(const tg_device_copy *copy) {
    return tg_shape_count(&copy->layout.shape) *
           (copy->layout.is_shard ? copy->devices.mesh.replica_count : 1);
}

int64_t tg_device_copy_count(const tg_device_copy *copy) {
    return member_count(copy) * tg_max(copy->layout.split.parts, 1);
}

int64_t tg_device_copy_position(const tg_device_copy *copy, int32_t replica, int32_t member) {
    return (tg_is_split(&copy->layout.split) ? member * member_count(copy) : 0) +
           (copy->layout.is_shard ? replica * tg_shape_count(&copy->layout.shape) : 0);
}

int64_t tg_unpacking_unit(const tg_packing *packing) {
    return packing->order[packing->shape.rank - 1] == 0 ? packing->panel : 1;
}

void tg_unpack_rows(const tg_packing *packing, tg_isa isa, const float *stored, int64_t first, int64_t count,
                    float *out_rows) {
    tg_shape plain_shape = packing->shape;
    plain_shape.size[0] = count;
    tg_shape packed_shape = tg_packing_packed_shape(packing);
    tg_view views[] = {tg_view_dense(out_rows, TG_F32, &plain_shape),
                       tg_view_dense((void *)stored, TG_F32, &packed_shape)};
    int axis = 0; /* the first axis's place when packed, or the panels' if it is cut into those */
    for (int d = 0; d < plain_shape.rank - 1; d++)
        if (packing->order[d] == 0) axis = d + 1;
    views[1].data = (float *)stored + first / tg_unpacking_unit(packing) * views[1].stride[axis];
    views[1].size[axis] = tg_ceil_div(count, tg_unpacking_unit(packing));
    tg_vertex vertex = {(const tg_view *[]){&views[0], &views[1]}, 2, packing, .scratch = NULL};
    tg_kernel_function(&tg_kernel_unpack, isa)(&vertex);
}

static void unpack(const tg_packing *packing, tg_isa isa, float *out_plain, const float *stored) {
    tg_unpack_rows(packing, isa, stored, 0, packing->shape.size[0], out_plain);
}

tg_status tg_unpack_parts(const tg_store_layout *layout, tg_isa isa, float *stored, int64_t count) {
    if (!layout->is_packed) return TG_OK;
    TG_TEMPORARY float *part = TG_NEW(float, tg_shape_count(&layout->packing.shape));
    if (!part) return TG_NO_MEMORY;
    for (int32_t member = 0; member < layout->split.parts; member++, stored += count / layout->split.parts) {
        unpack(&layout->packing, isa, part, stored);
        memcpy(stored, part, (size_t)tg_shape_bytes(&layout->packing.shape, TG_F32));
    }
    return TG_OK;
}

/* The stored elements of a split copy are overwritten. */
static tg_status unpack_elements(const tg_store_layout *layout, tg_isa isa, float *stored, int64_t count,
                                 float *out_elements) {
    const tg_split_layout *split = &layout->split;
    if (!tg_is_split(split)) {
        unpack(&layout->packing, isa, out_elements, stored);
        return TG_OK;
    }
    TG_TRY(tg_unpack_parts(layout, isa, stored, count));
    tg_split_join(split, stored, count / split->parts, 0, split->outer * split->extent * split->inner,
                  out_elements);
    return TG_OK;
}

/* Between one of this rank's members, in each replica, and that member's stored elements from `first`
 * on. */
static void move_pieces(const tg_device_copy *copy, int32_t member, float *stored, int64_t first,
                        tg_direction direction) {
    tg_span replicas = copy->devices.mesh.replicas;
    int64_t piece = tg_shape_count(&copy->layout.shape);
    if (!copy->layout.is_shard && direction == TG_FROM_TENSOR) replicas.count = 1;
    for (int32_t replica = replicas.first; replica < tg_span_end(replicas); replica++) {
        tg_site site = tg_device_copy_site(copy, tg_mesh_pipeline(&copy->devices.mesh, replica, member));
        tg_site_copy_reals(&site, 0, piece, stored + (copy->layout.is_shard ? piece * replica - first : 0),
                           direction);
    }
}

tg_status tg_device_copy_read_stored(const tg_device_copy *copy, float *out_stored) {
    if (!out_stored) return TG_OK;
    if (copy->devices.mesh.ranks)
        return tg_ranks_fetch(copy->devices.mesh.ranks, copy->variable->name, copy->number, out_stored);
    for (int32_t member = 0; member < tg_max(copy->layout.split.parts, 1); member++)
        move_pieces(copy, member, out_stored + member * member_count(copy), 0, TG_FROM_TENSOR);
    return tg_device_copy_check(copy);
}

static bool lies_plain(const tg_device_copy *copy) {
    return !copy->layout.is_packed && !tg_is_split(&copy->layout.split) &&
           tg_device_copy_count(copy) == tg_shape_count(&copy->variable->shape);
}

/* Whether this process has one member's elements in one dense run of f32, so that packing needs no buffer. */
static bool lies_dense(const tg_device_copy *copy) {
    const tg_mesh *mesh = &copy->devices.mesh;
    return !copy->devices.is_isolated && mesh->pipelines.count == 1 &&
           (!copy->layout.is_shard || mesh->replica_count == 1) && copy->layout.type == TG_F32 &&
           !copy->layout.is_offloaded;
}

float *tg_device_copy_in_place(const tg_device_copy *copy) {
    return lies_dense(copy) && !copy->devices.mesh.ranks ? (float *)copy->elements : NULL;
}

tg_status tg_device_copy_read(const tg_device_copy *copy, float *out_elements) {
    if (!out_elements || lies_plain(copy)) return tg_device_copy_read_stored(copy, out_elements);
    float *in_place = tg_device_copy_in_place(copy);
    float *buffer = in_place ? NULL : TG_NEW(float, tg_device_copy_count(copy));
    tg_status status = in_place ? TG_OK : buffer ? tg_device_copy_read_stored(copy, buffer) : TG_NO_MEMORY;
    float *stored = in_place ? in_place : buffer;
    if (status == TG_OK && (copy->layout.is_packed || tg_is_split(&copy->layout.split)))
        status = unpack_elements(&copy->layout, copy->devices.isa, stored, tg_device_copy_count(copy),
                                 out_elements);
    else if (status == TG_OK)
        memcpy(out_elements, stored, (size_t)tg_shape_bytes(&copy->variable->shape, TG_F32));
    tg_free(buffer);
    return status;
}

tg_status tg_device_copy_compare(const tg_device_copy *copy, const float *elements, bool *out_is_same) {
    const tg_shape *shape = &copy->variable->shape;
    bool is_at_hand = lies_plain(copy) && tg_device_copy_in_place(copy);
    TG_TEMPORARY float *buffer = is_at_hand ? NULL : TG_NEW(float, tg_shape_count(shape));
    if (!is_at_hand) TG_TRY(buffer ? tg_device_copy_read(copy, buffer) : TG_NO_MEMORY);
    const void *own = buffer ? (const void *)buffer : copy->elements;
    *out_is_same = memcmp(own, elements, (size_t)tg_shape_bytes(shape, TG_F32)) == 0;
    return TG_OK;
}

/* The plain block of a run of panels, and the place that it packs to. */
static void pack_panels(const tg_device_copy *copy, const float *elements, int64_t first, int64_t count,
                        float *out_stored) {
    const tg_packing *packing = &copy->layout.packing;
    tg_shape packed_shape = tg_packing_packed_shape(packing);
    packed_shape.size[0] = count;
    tg_view views[] = {tg_view_dense((void *)elements, TG_F32, &packing->shape),
                       tg_view_dense(out_stored, TG_F32, &packed_shape)};
    int cut = packing->order[packing->shape.rank - 1];
    views[0].data = (float *)elements + first * packing->panel * views[0].stride[cut];
    views[0].size[cut] = tg_min(count * packing->panel, views[0].size[cut] - first * packing->panel);
    tg_vertex vertex = {(const tg_view *[]){&views[0], &views[1]}, 2, packing, .scratch = NULL};
    tg_kernel_function(&tg_kernel_pack, copy->devices.isa)(&vertex);
}

/* Writes a member's `count` elements, which are in their plain order. Only those of this rank's shards are
 * read, so a file that they lie in is read no further. */
static tg_status put_part(const tg_device_copy *copy, int32_t member, const float *elements, int64_t count) {
    const tg_store_layout *layout = &copy->layout;
    if (!layout->is_packed && count == member_count(copy)) {
        move_pieces(copy, member, (float *)elements, 0, TG_INTO_TENSOR);
        return TG_OK;
    }
    tg_span shards = layout->is_shard ? copy->devices.mesh.replicas : (tg_span){0, 1};
    int64_t piece = tg_shape_count(&layout->shape);
    tg_shape packed = layout->is_packed ? tg_packing_packed_shape(&layout->packing) : TG_SHAPE(count);
    int64_t unit = tg_max(tg_shape_product(&packed, 1, packed.rank), 1); /* a panel, or an element */
    int64_t first = shards.first * piece / unit;
    int64_t end = tg_ceil_div(tg_span_end(shards) * piece, unit);
    int64_t present = tg_min(end, packed.size[0]) - first;
    float *stored = lies_dense(copy) ? (float *)copy->elements : TG_NEW(float, (end - first) * unit);
    if (!stored) return TG_NO_MEMORY;
    if (present > 0 && layout->is_packed)
        pack_panels(copy, elements, first, present, stored);
    else if (present > 0)
        memcpy(stored, elements + first, (size_t)present * sizeof(float));
    if (lies_dense(copy)) return TG_OK;
    move_pieces(copy, member, stored, first * unit, TG_INTO_TENSOR);
    tg_free(stored);
    return TG_OK;
}

static tg_status put(const tg_device_copy *copy, const float *elements) {
    const tg_split_layout *split = &copy->layout.split;
    const tg_span members = copy->devices.mesh.members;
    const int64_t count =
        tg_is_split(split) ? split->outer * tg_split_run(split) : tg_shape_count(&copy->variable->shape);
    TG_TEMPORARY float *part = tg_is_split(split) ? TG_NEW(float, count) : NULL;
    if (tg_is_split(split) && !part) return TG_NO_MEMORY;
    for (int32_t member = members.first; member < tg_span_end(members); member++) {
        if (part) tg_split_take(split, member, elements, part);
        TG_TRY(put_part(copy, member, part ? part : elements, count));
    }
    return TG_OK;
}

static void clear(const tg_device_copy *copy) {
    static const char zeros[TG_PAGE_BYTES];
    int64_t bytes = copy->replica_bytes * copy->devices.mesh.pipelines.count;
    if (!copy->layout.is_offloaded) memset(copy->elements, 0, (size_t)bytes);
    for (int64_t done = 0; copy->layout.is_offloaded && done < bytes; done += TG_PAGE_BYTES)
        tg_large_memory_write(copy->memory->large_memory, copy->large_offset + done, zeros,
                              tg_min(bytes - done, TG_PAGE_BYTES));
}

tg_status tg_device_copy_write(tg_device_copy *copy, const float *elements) {
    /* One in place has no memory of its own, and new memory is zeros. */
    if (copy->memory && elements)
        TG_TRY(put(copy, elements));
    else if (copy->memory && copy->version != 0)
        clear(copy);
    TG_TRY(tg_device_copy_check(copy));
    if (copy->layout.type != TG_F32) copy->rounded_version = copy->variable->version;
    atomic_store_explicit(&copy->version, copy->variable->version, memory_order_release);
    return TG_OK;
}
