/* Compute sets in direct mode. An item is a vertex, which uses its tensors where they lie, and keeps its
 * scratch and local blocks in the workspace of whichever worker runs it. */
#include "runtime/engine/numa_copies.h"
#include "runtime/engine/offload.h"
#include "runtime/engine/vertex.h"

/* Working out a vertex's views takes about 100 ns, so it is done once for vertices that take less than this.
 */
static const double SHORT_VERTEX_SECONDS = 4e-6;

/* A ready vertex is quicker than a new one even from memory, since its parts lie together and in the order
 * of the run. So the first only bounds what they take: it holds about 25,000. Past the second, they and their
 * weights have left the core's caches by the next step, and a kernel's first loads would wait in turn. */
enum { MOST_READY_BYTES = 16 << 20, CACHED_READY_BYTES = 2 << 20 };
/* Of each weight or slot. By then the core's own prefetcher has caught on. */
enum { PREFETCHED_BYTES = 8 << 10 };
/* What follows a ready vertex's views in memory is the next few vertices of the run. */
enum { FOLLOWING_BYTES = 2 << 10 };
enum { USUAL_ARGUMENT_BYTES = 2 * TG_CACHE_LINE };

static char *workspace_of(const tg_engine *engine, int32_t worker) {
    return engine->workspaces + worker * engine->workspace_bytes;
}

/* For a vertex that may move among the workers, `worker` is TG_NONE. */
static void view_operands(const tg_instance *instance, const tg_vertex_group *group, const tg_cell *cell,
                          int32_t worker, tg_view *out_views) {
    char *workspace = workspace_of(instance->engine, worker == TG_NONE ? 0 : worker);
    bool has_copies = instance->engine->numa_copies && worker != TG_NONE;
    for (int32_t i = 0; i < group->operand_count; i++) {
        const tg_operand *operand = &group->operands[i];
        tg_box region;
        tg_cover_region(&operand->cover, cell, &region);
        if (operand->tensor == TG_NONE || tg_operand_is_streamed(instance->engine->program, operand)) {
            tg_operand_view(operand, workspace + operand->offset, &region, &region, &out_views[i]);
        } else {
            tg_site site = tg_instance_site(instance, operand->tensor);
            char *copy = has_copies ? tg_numa_copies_find(instance, operand->tensor, worker) : NULL;
            tg_operand_view(operand, copy ? copy : tg_site_address(&site, 0), NULL, &region, &out_views[i]);
        }
    }
}

static bool run_vertex(const tg_instance *instance, const tg_vertex_group *group, int64_t vertex,
                       int32_t worker) {
    char *workspace = workspace_of(instance->engine, worker);
    const int32_t tile = tg_grid_tile(&group->grid, vertex);
    tg_view views[TG_MAX_OPERANDS];
    tg_cell cell;
    tg_cell slice;
    tg_instance_cell(instance, group, vertex, &cell);
    if (group->slicing.points == 0) view_operands(instance, group, &cell, worker, views);
    for (int64_t s = 0; tg_cell_slice(&cell, group->slicing, s, &slice); s++) {
        view_operands(instance, group, &slice, worker, views);
        if (!tg_vertex_run(instance, group, tile, views, workspace, tg_slice_time(s))) return false;
    }
    return tg_vertex_run(instance, group, tile, views, workspace, TG_AFTER_SLICES);
}

static void stream(const tg_instance *instance, int64_t vertex, int32_t worker, tg_access access) {
    const tg_vertex_group *group = tg_instance_set(instance)->groups;
    tg_cell cell;
    tg_box region;
    tg_instance_cell(instance, group, vertex, &cell);
    for (const tg_operand *operand = group->operands; operand < group->operands + group->operand_count;
         operand++) {
        if (!(operand->access & access) || !tg_operand_is_streamed(instance->engine->program, operand))
            continue;
        tg_cover_region(&operand->cover, &cell, &region);
        tg_offload_stream(instance, operand, &region, workspace_of(instance->engine, worker),
                          access == TG_ACCESS_READ ? TG_FROM_TENSOR : TG_INTO_TENSOR);
    }
}

static void run_streaming_vertices(void *context, int64_t begin, int64_t end, int32_t worker) {
    const tg_instance *instance = context;
    for (int64_t vertex = begin; vertex < end; vertex++) {
        stream(instance, vertex, worker, TG_ACCESS_READ);
        if (tg_engine_has_failed(instance->engine) ||
            !run_vertex(instance, tg_instance_set(instance)->groups, vertex, worker))
            return;
        stream(instance, vertex, worker, TG_ACCESS_WRITE);
    }
}

static void run_vertices(void *context, int64_t begin, int64_t end, int32_t worker) {
    const tg_instance *instance = context;
    if (tg_engine_has_failed(instance->engine)) return;
    const tg_compute_set *set = tg_instance_set(instance);
    for (int64_t item = begin; item < end; item++) {
        int64_t vertex = item;
        const tg_vertex_group *group = &set->groups[tg_set_group_of(set, &vertex)];
        if (!run_vertex(instance, group, vertex, worker)) return;
    }
}

typedef struct ready_call {
    tg_vertex_fn function;
    tg_vertex vertex;
} ready_call;

/* A view of the caller's array, which may be elsewhere in each run. */
typedef struct moving_view {
    const struct moving_view *next;
    tg_view *view;
    char *const *elements;
    int64_t offset;
} moving_view;

/* A vertex with everything worked out. Only the worker that is running it touches it. */
typedef struct ready_vertex {
    ready_call *calls, *calls_end;
    int32_t worker; /* whose workspace it points into, or TG_NONE when it needs none */
    int32_t view_bytes;
    bool is_conditional; /* as its group, which lies elsewhere in memory */
    const tg_vertex_group *group;
    tg_view *views;
    const moving_view *moving;
    uint64_t state_operands; /* a bit for each that is worth prefetching */
} ready_vertex;
_Static_assert(TG_MAX_OPERANDS <= 64, "an operand needs a bit");

typedef struct ready_set {
    tg_instance instance;
    ready_vertex vertices[];
} ready_set;

static void move_to_worker(const tg_engine *engine, ready_vertex *vertex, int32_t worker) {
    char *workspace = workspace_of(engine, worker);
    for (int32_t i = 0; i < vertex->group->operand_count; i++)
        if (vertex->group->operands[i].tensor == TG_NONE)
            vertex->views[i].data = workspace + vertex->group->operands[i].offset;
    for (ready_call *call = vertex->calls; call < vertex->calls_end; call++) call->vertex.scratch = workspace;
    vertex->worker = worker;
}

static void prefetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < tg_min(bytes, PREFETCHED_BYTES); at += TG_CACHE_LINE)
        __builtin_prefetch((const char *)start + at, 0, 2);
}

static void prefetch_vertex(const ready_vertex *vertex) {
    prefetch(vertex->views, vertex->view_bytes + FOLLOWING_BYTES);
    for (const ready_call *call = vertex->calls; call < vertex->calls_end; call++)
        if (call->vertex.arguments) prefetch(call->vertex.arguments, USUAL_ARGUMENT_BYTES);
    for (uint64_t rest = vertex->state_operands; rest; rest &= rest - 1) {
        const tg_view *view = &vertex->views[__builtin_ctzll(rest)];
        prefetch(view->data, tg_view_count(view) * (int64_t)tg_dtype_bytes(view->type));
    }
}

static void run_ready_vertices(void *context, int64_t begin, int64_t end, int32_t worker) {
    ready_set *set = context;
    if (tg_engine_has_failed(set->instance.engine)) return;
    for (ready_vertex *vertex = set->vertices + begin; vertex < set->vertices + end; vertex++) {
        for (const moving_view *each = vertex->moving; each; each = each->next)
            each->view->data = *each->elements + each->offset;
        if (vertex->is_conditional && tg_vertex_is_skipped(vertex->group, vertex->views)) {
            tg_vertex_clear(vertex->group, vertex->views);
            continue;
        }
        if (set->instance.engine->ready_bytes > CACHED_READY_BYTES) prefetch_vertex(vertex);
        if (vertex->worker != worker && vertex->worker != TG_NONE)
            move_to_worker(set->instance.engine, vertex, worker);
        for (const ready_call *call = vertex->calls; call < vertex->calls_end; call++) {
            tg_fault fault = call->function(&call->vertex);
            if (!fault) continue;
            tg_vertex_report(&set->instance, fault);
            return;
        }
    }
}

static tg_status note_state(const tg_instance *instance, ready_vertex *vertex) {
    tg_engine *engine = instance->engine;
    for (int32_t i = 0; i < vertex->group->operand_count; i++) {
        int32_t tensor = vertex->group->operands[i].tensor;
        if (tensor == TG_NONE || !engine->program->tensors.items[tensor].is_state) continue;
        /* A loop's later trips find their weights in the cache. */
        if (instance->frame->trip == 0) vertex->state_operands |= UINT64_C(1) << i;
        if (!tg_storage_may_move(&engine->storage, tensor)) continue;
        char *const *elements = &engine->storage.copies[tensor]->elements;
        moving_view moving = {vertex->moving, &vertex->views[i], elements,
                              (char *)vertex->views[i].data - *elements};
        vertex->moving = tg_heap_copy(&engine->heap, &moving, sizeof moving);
        if (!vertex->moving) return TG_NO_MEMORY;
    }
    return TG_OK;
}

static tg_status make_ready(const tg_instance *instance, const tg_vertex_group *group, int64_t vertex,
                            ready_vertex *out_vertex) {
    tg_heap *heap = &instance->engine->heap;
    ready_call *calls = TG_HEAP_NEW(heap, ready_call, group->call_count);
    tg_view *views = TG_HEAP_NEW(heap, tg_view, group->operand_count);
    if (!calls || !views) return TG_NO_MEMORY;
    *out_vertex = (ready_vertex){calls,
                                 calls + group->call_count,
                                 .worker = group->local_bytes ? 0 : TG_NONE,
                                 .view_bytes = group->operand_count * (int32_t)sizeof *views,
                                 .is_conditional = group->is_conditional,
                                 .group = group,
                                 .views = views};
    char *workspace = workspace_of(instance->engine, 0);
    tg_cell cell;
    tg_instance_cell(instance, group, vertex, &cell);
    view_operands(instance, group, &cell, TG_NONE, views);
    TG_TRY(note_state(instance, out_vertex));
    int32_t tile = tg_grid_tile(&group->grid, vertex);
    for (int32_t c = 0; c < group->call_count; c++) {
        const tg_call *call = &group->calls[c];
        const tg_view **operands = TG_HEAP_NEW(heap, const tg_view *, call->operand_count);
        if (!operands) return TG_NO_MEMORY;
        calls[c] =
            (ready_call){call->function, tg_call_vertex(instance, call, tile, views, workspace, operands)};
    }
    return TG_OK;
}

/* Takes the room that keeping the set ready needs, if that is worth it and there is enough. */
static bool reserve_ready(tg_engine *engine, const tg_compute_set *set) {
    int64_t bytes = 0;
    for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++) {
        size_t each = sizeof(ready_vertex) + (size_t)group->operand_count * sizeof(tg_view) +
                      (size_t)group->call_count * sizeof(ready_call);
        bytes += (int64_t)each * tg_grid_vertex_count(&group->grid);
        if (engine->ready_bytes + bytes > MOST_READY_BYTES ||
            tg_vertex_host_seconds(group) > SHORT_VERTEX_SECONDS || group->slicing.points > 0)
            return false;
    }
    engine->ready_bytes += bytes;
    return true;
}

tg_status tg_direct_task(const tg_instance *instance, tg_task *out_task) {
    const tg_compute_set *set = tg_instance_set(instance);
    tg_heap *heap = &instance->engine->heap;
    *out_task = (tg_task){
        .function = run_vertices, .count = tg_set_vertex_count(set), .seconds = tg_set_host_seconds(set)};
    bool streams = tg_set_streamed_bytes(instance->engine->program, set) > 0;
    if (streams) out_task->function = run_streaming_vertices;
    if (streams || !reserve_ready(instance->engine, set)) {
        if (instance->engine->numa_copies) TG_TRY(tg_numa_copies_note(instance));
        out_task->context = tg_heap_copy(heap, instance, sizeof *instance);
        return out_task->context ? TG_OK : TG_NO_MEMORY;
    }
    ready_set *ready = tg_heap_alloc(heap, 1, sizeof *ready + (size_t)out_task->count * sizeof(ready_vertex));
    if (!ready) return TG_NO_MEMORY;
    ready->instance = *instance;
    for (int64_t item = 0; item < out_task->count; item++) {
        int64_t vertex = item;
        const tg_vertex_group *group = &set->groups[tg_set_group_of(set, &vertex)];
        TG_TRY(make_ready(instance, group, vertex, &ready->vertices[item]));
    }
    out_task->function = run_ready_vertices;
    out_task->context = ready;
    return TG_OK;
}
