/* Setting an engine up, and following its commands on the calling thread. */
#include <math.h>

#include "base/clock.h"
#include "base/number.h"
#include "base/size.h"
#include "runtime/engine/numa_copies.h"
#include "runtime/engine/offload.h"
#include "scheduler/topology.h"

static int64_t workspace_total(const tg_engine *engine) {
    return engine->workspace_bytes * tg_task_graph_worker_count(engine->anchor);
}

static int64_t largest_workspace(const tg_program *program) {
    int64_t bytes = 0;
    for (const tg_compute_set *set = program->sets.items; set != TG_END(program->sets); set++)
        for (int32_t g = 0; g < set->group_count; g++) bytes = tg_max(bytes, set->groups[g].local_bytes);
    return tg_round_up(bytes, TG_PAGE_BYTES);
}

static tg_status check_memory(const tg_engine *engine) {
    const tg_program *program = engine->program;
    const tg_mesh *mesh = &engine->storage.mesh;
    tg_machine machine;
    TG_TRY(tg_machine_describe(&machine));
    double arenas = tg_storage_bytes(&engine->storage, true);
    double buffers = tg_comm_bytes(program->channels.items, program->channels.count, mesh) +
                     (double)workspace_total(engine);
    if (machine.memory_limit_bytes <= 0 || arenas + buffers <= (double)machine.memory_limit_bytes)
        return TG_OK;
    const double mebibyte = 1 << 20;
    return tg_fail(
        TG_DOES_NOT_FIT,
        "running needs %.0f MiB of memory (%.0f for the tensors of %d x %d devices, %.0f for messages and "
        "workspaces), but this process may use %.0f MiB; use a smaller model or micro-batch, fewer "
        "replicas, or a machine with more memory",
        (arenas + buffers) / mebibyte, arenas / mebibyte, mesh->pipelines.count, mesh->devices.count,
        buffers / mebibyte, (double)machine.memory_limit_bytes / mebibyte);
}

void tg_arena_release(tg_arena *arena) {
    tg_free_pages(arena->memory, (size_t)arena->bytes);
    tg_large_memory_destroy(arena->large_memory);
    *arena = (tg_arena){.generation = arena->generation + 1};
}

static tg_status grow_arena(tg_arena *arena, int64_t bytes, int64_t large_bytes) {
    const char *folder = arena->offload_dir;
    bytes = tg_max(bytes, arena->bytes);
    large_bytes = tg_max(large_bytes, arena->large_bytes);
    tg_arena_release(arena);
    if (large_bytes > 0) TG_TRY(tg_large_memory_create(folder, large_bytes, &arena->large_memory));
    arena->large_bytes = large_bytes;
    if (!(arena->memory = tg_alloc_pages((size_t)bytes))) return TG_NO_MEMORY;
    arena->bytes = bytes;
    return TG_OK;
}

tg_status tg_engine_plan(const tg_program *program, const tg_machine_options *options, const tg_mesh *mesh,
                         tg_engine **out_engine) {
    tg_engine *engine = *out_engine = TG_NEW(tg_engine, 1);
    if (!engine) return TG_NO_MEMORY;
    bool is_isolated = options->exchange == TG_EXCHANGE_ISOLATED;
    engine->program = program;
    engine->task_options = tg_task_options_for(options, mesh);
    TG_TRY(tg_pool_acquire(&engine->pool));
    TG_TRY(tg_task_graph_create(engine->pool, &engine->task_options, &engine->anchor));
    engine->task_options.worker_count = tg_task_graph_worker_count(engine->anchor);
    engine->workspace_bytes = is_isolated ? 0 : largest_workspace(program);
    TG_TRY(tg_storage_plan(program, mesh, is_isolated, &engine->storage));
    return check_memory(engine);
}

/* The arena holds the workspaces, the devices' tensors, the messages and the caller's bytes, in that order.
 */
tg_status tg_engine_load(tg_engine *engine, const tg_device_copy *const *copies, tg_arena *arena,
                         int64_t extra_bytes, char **out_extra) {
    const tg_program *program = engine->program;
    tg_storage *storage = &engine->storage;
    double messages = (double)workspace_total(engine) + tg_storage_bytes(storage, false);
    double extra = messages + tg_comm_bytes(program->channels.items, program->channels.count, &storage->mesh);
    /* Below this the sizes are exact, and far above any memory. */
    if (extra + (double)extra_bytes > 0x1p52) return tg_fail_no_memory();
    int64_t bytes = (int64_t)extra + extra_bytes;
    bool grows = bytes > arena->bytes || storage->large_bytes > arena->large_bytes;
    if (grows) TG_TRY(grow_arena(arena, bytes, storage->large_bytes));
    storage->large_memory = arena->large_memory;
    *out_extra = arena->memory + (int64_t)extra;
    engine->workspaces = arena->memory;
    storage->copies = copies;
    TG_TRY(tg_storage_place(storage, arena->memory + workspace_total(engine), grows, &engine->task_options));
    TG_TRY(tg_comm_open(program->channels.items, program->channels.count, &storage->mesh,
                        arena->memory + (int64_t)messages, &engine->comm));
    engine->streams = TG_HEAP_NEW(&engine->heap, char *, program->stream_count);
    engine->tile_vertices =
        TG_HEAP_NEW(&engine->heap, tg_adjacency, storage->is_isolated ? program->sets.count : 0);
    if (!engine->streams || !engine->tile_vertices) return TG_NO_MEMORY;
    if (storage->is_isolated && (TG_POISON_IS_WATCHED || engine->task_options.chaos_seed != 0))
        engine->poison.storage = storage;
    TG_TRY(tg_numa_copies_create(engine));
    return tg_engine_lower(engine);
}

tg_status tg_engine_enter(tg_engine *engine) {
    tg_engine_repeat_setup(engine);
    return engine->poison.storage ? tg_poison_begin(&engine->poison) : TG_OK;
}

void tg_engine_leave(tg_engine *engine) {
    tg_poison_end(&engine->poison);
}

void tg_engine_repeat_setup(tg_engine *engine) {
    engine->is_set_up = engine->has_fresh_copies = false;
}

tg_status tg_engine_create(const tg_program *program, const tg_machine_options *options,
                           tg_engine **out_engine) {
    tg_mesh whole = tg_mesh_whole(program->replica_count, program->device_count, program->group_size);
    tg_engine *engine = NULL;
    char *extra = NULL;
    tg_status status = tg_engine_plan(program, options, &whole, &engine);
    if (status == TG_OK) status = tg_engine_load(engine, NULL, &engine->own_arena, 0, &extra);
    if (status == TG_OK) status = tg_engine_touch_pages(engine);
    if (status == TG_OK) status = tg_engine_enter(engine);
    if (status != TG_OK) tg_engine_destroy(engine);
    *out_engine = status == TG_OK ? engine : NULL;
    return status;
}

void tg_engine_destroy(tg_engine *engine) {
    if (!engine) return;
    for (int32_t i = 0; i < engine->commands.count; i++)
        tg_task_graph_destroy(engine->commands.items[i].graph);
    tg_free(engine->commands.items);

    tg_offload_queues_destroy(engine->offload_queues);
    tg_numa_copies_destroy(engine->numa_copies);
    tg_comm_close(engine->comm);
    tg_poison_end(&engine->poison);
    tg_storage_release(&engine->storage);
    tg_arena_release(&engine->own_arena);
    tg_heap_release(&engine->heap);
    tg_task_graph_destroy(engine->anchor);
    if (engine->pool) tg_pool_release(engine->pool);
    tg_free(engine);
}

void tg_engine_watch(tg_engine *engine, const atomic_bool *stop_requested) {
    engine->stop_requested = stop_requested;
}

void tg_engine_bind_stream(tg_engine *engine, int32_t stream, void *buffer) {
    engine->streams[stream] = buffer;
}

/* The first element of the tensor that steers a control command. */
static int64_t read_control(const tg_engine *engine, const tg_command *command, int32_t pipeline) {
    int32_t index = command->instruction->tensor;
    if (!tg_storage_has_tensor(&engine->storage, index)) return engine->far_count;
    const tg_tensor *tensor = &engine->program->tensors.items[index];
    tg_site site = tg_storage_site(&engine->storage, pipeline, index, tg_frame_slot(command->frame, tensor));
    char element[sizeof(int64_t)] = {0};
    tg_site_copy(&site, 0, 1, element, TG_FROM_TENSOR);
    if (command->kind == TG_COMMAND_REPEAT) return tg_load_integer(element, tensor->type, 0);
    return tg_load_real(element, tensor->type, 0) != 0;
}

tg_status tg_engine_connect(const tg_engine *engine) {
    return tg_comm_connect(engine->comm);
}

void tg_engine_expect_messages(tg_engine *engine) {
    tg_comm_expect(engine->comm, engine->entry);
}

static const char halted[] = "the host has failed";

void tg_engine_halt(tg_engine *engine) {
    if (!tg_engine_has_failed(engine)) atomic_store(&engine->fault, halted);
}

static const char stopped[] = "a loop that had not ended was stopped on request";

static const char lost[] = "the large memory has failed";

void tg_engine_lose(tg_engine *engine, const tg_large_memory *memory) {
    tg_fault none = NULL;
    if (atomic_compare_exchange_strong(&engine->fault, &none, lost)) engine->lost_memory = memory;
}

bool tg_engine_is_halted(const tg_engine *engine) {
    return tg_engine_has_failed(engine);
}

tg_status tg_engine_fault(const tg_engine *engine) {
    const tg_compute_set *set = engine->faulty_set;
    tg_fault fault = atomic_load(&engine->fault);
    if (!fault || fault == halted) return TG_OK;
    if (fault == stopped) return tg_fail(TG_STOPPED, "%s", stopped);
    if (fault == lost) return tg_large_memory_check(engine->lost_memory);
    if (set->layer && set->layer[0])
        return tg_fail(TG_FAILED, "layer '%s' (%s): %s", set->layer, set->origin ? set->origin : set->name,
                       fault);
    return tg_fail(TG_FAILED, "compute set '%s': %s", set->name, fault);
}

/* The call itself may start or end a trace. */
static tg_status call_host(const tg_engine *engine, const tg_command *command) {
    const tg_instruction *instruction = command->instruction;
    if (!engine->trace) return instruction->function(instruction->context, command->frame);
    double begin = tg_clock_seconds();
    tg_status status = instruction->function(instruction->context, command->frame);
    tg_trace_tag tag = {(int32_t)(instruction - engine->program->instructions.items), command->call, 0};
    if (engine->trace) tg_trace_work(&engine->trace->lanes[0], tag, begin, TG_NONE);
    return status;
}

static tg_status follow(tg_engine *engine, int32_t begin, int32_t end);

/* A replica that has made its last trip waits for the others: its compute sets are conditional. */
static bool goes_on(const tg_engine *engine, const tg_command *command) {
    const tg_span pipelines = engine->storage.mesh.pipelines;
    for (int32_t pipeline = pipelines.first; pipeline < tg_span_end(pipelines); pipeline++)
        if (read_control(engine, command, pipeline)) return true;
    return false;
}

/* A request to stop usually waits for the step's end, so a loop is given some time. */
static tg_status follow_while(tg_engine *engine, int32_t at) {
    const double patience_seconds = 2;
    const tg_command *command = &engine->commands.items[at];
    const atomic_bool *stop = command->instruction->may_be_endless ? engine->stop_requested : NULL;
    double deadline = INFINITY;
    while (!tg_engine_has_failed(engine) && goes_on(engine, command)) {
        TG_TRY(follow(engine, at + 1, command->end));
        if (!stop || !atomic_load_explicit(stop, memory_order_relaxed)) continue;
        deadline = fmin(deadline, tg_clock_seconds() + patience_seconds);
        if (tg_clock_seconds() > deadline && !tg_engine_has_failed(engine))
            atomic_store(&engine->fault, stopped);
    }
    return engine->storage.mesh.ranks ? TG_OK : tg_engine_fault(engine);
}

static tg_status follow_control(tg_engine *engine, int32_t at) {
    const tg_command *command = &engine->commands.items[at];
    const int32_t first = engine->storage.mesh.pipelines.first;
    if (command->kind == TG_COMMAND_IF)
        return read_control(engine, command, first) ? follow(engine, at + 1, command->body_end)
                                                    : follow(engine, command->body_end, command->end);
    if (command->kind == TG_COMMAND_WHILE) return follow_while(engine, at);
    int64_t count = command->instruction->tensor == TG_NONE ? command->instruction->count
                                                            : read_control(engine, command, first);
    for (; count > 0; count--) TG_TRY(follow(engine, at + 1, command->end));
    return TG_OK;
}

static tg_status follow(tg_engine *engine, int32_t begin, int32_t end) {
    const tg_command *commands = engine->commands.items;
    for (int32_t at = begin; at < end; at = commands[at].end) {
        const tg_command *command = &commands[at];
        if (command->kind == TG_COMMAND_RUN) {
            if (engine->numa_copies) tg_numa_copies_refresh(engine, at);
            tg_task_graph_run(command->graph);
            if (tg_engine_has_failed(engine) && !engine->storage.mesh.ranks) return tg_engine_fault(engine);
            engine->planned_bytes += command->planned_bytes;
        } else if (command->kind == TG_COMMAND_HOST_CALL) {
            TG_TRY(call_host(engine, command));
        } else {
            TG_TRY(follow_control(engine, at));
        }
    }
    return TG_OK;
}

/* It is no part of a step, so it is neither traced nor counted. */
static tg_status follow_setup(tg_engine *engine) {
    tg_trace *trace = engine->trace;
    int64_t bytes = tg_engine_exchanged_bytes(engine);
    tg_engine_trace(engine, NULL);
    tg_status status = follow(engine, 0, engine->entry_begins[0]);
    tg_engine_trace(engine, trace);
    engine->planned_bytes -= tg_engine_exchanged_bytes(engine) - bytes;
    engine->is_set_up = !tg_engine_has_failed(engine);
    engine->has_fresh_copies = false;
    return status;
}

tg_status tg_engine_run(tg_engine *engine) {
    return tg_engine_run_entry(engine, 0);
}

tg_status tg_engine_run_entry(tg_engine *engine, int32_t entry) {
    engine->entry = entry;
    atomic_store_explicit(&engine->fault, NULL, memory_order_relaxed);
    tg_task_graph_enter(engine->anchor);
    tg_status status = engine->is_set_up || engine->entry_begins[0] == 0 ? TG_OK : follow_setup(engine);
    if (status == TG_OK)
        status = follow(engine, engine->entry_begins[entry], engine->entry_begins[entry + 1]);
    tg_task_graph_leave(engine->anchor);
    return status;
}

void tg_engine_pause(tg_engine *engine) {
    tg_task_graph_leave(engine->anchor);
}

void tg_engine_resume(tg_engine *engine) {
    tg_task_graph_enter(engine->anchor);
}

static void copy_whole(const tg_engine *engine, int32_t pipeline, int32_t tensor, char *buffer,
                       tg_direction direction) {
    tg_site site = tg_storage_site(&engine->storage, pipeline, tensor, 0);
    tg_site_copy(&site, 0, tg_shape_count(&site.tensor->shape), buffer, direction);
}

void tg_engine_write(tg_engine *engine, int32_t pipeline, int32_t tensor, const void *data) {
    copy_whole(engine, pipeline, tensor, (char *)data, TG_INTO_TENSOR);
    tg_engine_repeat_setup(engine);
}

void tg_engine_write_count(tg_engine *engine, int32_t tensor, int64_t count) {
    engine->far_count = count;
    if (tg_storage_has_tensor(&engine->storage, tensor))
        copy_whole(engine, engine->storage.mesh.pipelines.first, tensor, (char *)&count, TG_INTO_TENSOR);
}

void tg_engine_read(const tg_engine *engine, int32_t pipeline, int32_t tensor, void *out_data) {
    copy_whole(engine, pipeline, tensor, out_data, TG_FROM_TENSOR);
}

int64_t tg_engine_copy_tensors(const tg_engine *engine, const int32_t *tensors, int32_t count, char *buffer,
                               tg_direction direction) {
    const tg_storage *storage = &engine->storage;
    int64_t done = 0;
    for (int32_t i = 0; i < count; i++) {
        const tg_tensor *tensor = &engine->program->tensors.items[tensors[i]];
        int64_t copies = tg_storage_has_tensor(storage, tensors[i])
                             ? (int64_t)tensor->slot_count * storage->mesh.pipelines.count
                             : 0;
        for (int64_t c = 0; c < copies; c++, done += tg_tensor_bytes(tensor)) {
            tg_site site =
                tg_storage_site(storage, storage->mesh.pipelines.first + (int32_t)(c / tensor->slot_count),
                                tensors[i], (int32_t)(c % tensor->slot_count));
            if (buffer) tg_site_copy(&site, 0, tg_shape_count(&tensor->shape), buffer + done, direction);
        }
    }
    return done;
}

void tg_engine_trace(tg_engine *engine, tg_trace *trace) {
    engine->trace = trace;
    for (int32_t i = 0; i < engine->commands.count; i++)
        if (engine->commands.items[i].graph) tg_task_graph_trace(engine->commands.items[i].graph, trace);
}

tg_status tg_engine_touch_pages(tg_engine *engine) {
    return tg_storage_touch_transients(&engine->storage, &engine->task_options);
}

char *tg_engine_idle_memory(const tg_engine *engine, int64_t bytes) {
    return engine->program->has_entries ? NULL : tg_storage_transient_memory(&engine->storage, bytes);
}

void tg_engine_drop_idle_pages(tg_engine *engine) {
    if (!engine->program->has_entries) tg_storage_drop_transients(&engine->storage);
}

int32_t tg_engine_worker_count(const tg_engine *engine) {
    return engine->task_options.worker_count;
}

int64_t tg_engine_exchanged_bytes(const tg_engine *engine) {
    return engine->planned_bytes + atomic_load_explicit(&engine->counted_bytes, memory_order_relaxed);
}
