/* Taking and freeing the devices, and giving each executable its turn with them. */
#include "comm/ranks.h"
#include "runtime/executor/coordinator.h"

static int64_t copy_stashes(const tg_executable *executable, char *buffer, tg_direction direction) {
    const tg_compilation *compiled = executable->compiled;
    return tg_engine_copy_tensors(executable->engine, compiled->stashes.items, compiled->stashes.count,
                                  buffer, direction);
}

/* Copies the resident activations out of the arena. */
static tg_status spill(tg_executor *executor) {
    tg_activations *resident = executor->resident;
    if (resident && !resident->stashes) {
        if (!(resident->stashes = tg_alloc((size_t)copy_stashes(executor->active, NULL, TG_FROM_TENSOR), 1)))
            return TG_NO_MEMORY;
        copy_stashes(executor->active, resident->stashes, TG_FROM_TENSOR);
    }
    executor->resident = NULL;
    return TG_OK;
}

static void leave(tg_executor *executor) {
    if (executor->active) tg_engine_leave(executor->active->engine);
    executor->active = NULL;
    executor->resident = NULL;
}

void tg_executable_unload(tg_executor *executor, tg_executable *executable) {
    if (executor->active == executable) leave(executor);
    if (executable->engine)
        executor->earlier_exchanged_bytes += tg_engine_exchanged_bytes(executable->engine);
    tg_engine_destroy(executable->engine);
    tg_free(executable->buffers);
    tg_free(executable->totals);
    executable->totals = NULL;
    executable->engine = NULL;
    executable->buffers = NULL;
}

tg_status tg_executable_evict(tg_executor *executor, tg_executable *executable) {
    tg_executable_unload(executor, executable);
    return tg_state_unbind(&executor->state, &executable->bindings, TG_KEEP_ALL);
}

/* A device whose memory is limited has room for the program's own copies of the state. Those that other
 * programs have in other layouts stay only if they fit beside it. */
static tg_status make_room(tg_executor *executor, const tg_executable *executable) {
    if (executor->target.is_host) return TG_OK;
    int64_t bytes = executable->tile_bytes;
    tg_bindings_count_copies(&executable->bindings, true);
    for (int32_t e = 0; e < executor->cache.count; e++)
        bytes += tg_bindings_count_copies(&executor->cache.items[e]->bindings, true);
    for (int32_t e = 0; e < executor->cache.count; e++)
        tg_bindings_count_copies(&executor->cache.items[e]->bindings, false);
    for (int32_t e = 0; bytes > executor->target.tile_bytes && e < executor->cache.count; e++)
        if (executor->cache.items[e] != executable)
            TG_TRY(tg_executable_evict(executor, executor->cache.items[e]));
    return TG_OK;
}

static int64_t buffer_bytes(const tg_executable *executable, const tg_port *port) {
    if (port->kind == TG_PORT_DATA || port->kind == TG_PORT_OUTPUT_GRADIENT) return 0;
    int64_t copies =
        tg_port_is_per_micro_batch(port->kind) ? executable->copies : executable->settings.options.replicas;
    return tg_round_up(copies * tg_port_bytes(port), TG_CACHE_LINE);
}

static tg_status load(tg_executor *executor, tg_executable *executable) {
    const tg_compilation *compiled = executable->compiled;
    tg_state *state = &executor->state;
    TG_TRY(tg_engine_plan(&compiled->program, &state->machine, &state->devices.mesh, &executable->engine));
    if (compiled->entry_point == TG_ENTRY_STEP)
        TG_TRY(tg_engine_defer_gathers(executable->engine, compiled->begin));
    tg_engine_watch(executable->engine, &executor->stop_requested);
    state->offload_dir = executor->arena.offload_dir = executable->settings.options.offload_dir;
    TG_TRY(tg_state_bind(state, &executable->bindings));
    int64_t bytes = 0;
    for (int32_t p = 0; p < compiled->ports.count; p++)
        bytes += buffer_bytes(executable, &compiled->ports.items[p]);
    char *next = NULL;
    TG_TRY(
        tg_engine_load(executable->engine, executable->bindings.by_tensor, &executor->arena, bytes, &next));
    executable->arena_generation = executor->arena.generation;
    executable->buffers = TG_NEW(void *, compiled->ports.count);
    executable->totals = tg_alloc((size_t)compiled->terms.count, sizeof *executable->totals);
    if (!executable->buffers || !executable->totals) return TG_NO_MEMORY;
    for (int32_t p = 0; p < compiled->ports.count;
         next += buffer_bytes(executable, &compiled->ports.items[p++]))
        tg_engine_bind_stream(executable->engine, p, executable->buffers[p] = next);
    return TG_OK;
}

static void upload_constants(const tg_executable *executable, const tg_mesh *mesh) {
    const tg_compilation *compiled = executable->compiled;
    for (tg_value v = 0; v < compiled->tensor_of.count; v++) {
        const tg_value_info *info = tg_graph_info(&compiled->graph, v);
        int32_t tensor = compiled->tensor_of.items[v];
        if (info->role != TG_ROLE_CONSTANT || tensor == TG_NONE ||
            !tg_span_has(mesh->devices, compiled->program.tensors.items[tensor].device))
            continue;
        for (int32_t pipeline = mesh->pipelines.first; pipeline < tg_span_end(mesh->pipelines); pipeline++)
            tg_engine_write(executable->engine, pipeline, tensor, info->data);
    }
}

/* Ranks keep one engine at a time, since the messages of two would have the same tags. */
static tg_status enter(tg_executor *executor, tg_executable *executable, bool compiles, bool rebinds) {
    tg_ranks *ranks = executor->state.devices.mesh.ranks;
    TG_TRY(spill(executor));
    if (ranks && executor->active) tg_executable_unload(executor, executor->active);
    leave(executor);
    if (rebinds || executable->arena_generation != executor->arena.generation)
        tg_executable_unload(executor, executable);
    if (rebinds) TG_TRY(tg_executable_renew(executor, executable, compiles));
    if (compiles && executor->recorded == executable) tg_recorder_restart(executor->recorder);
    tg_status status = executable->engine ? TG_OK : load(executor, executable);
    if (ranks) status = tg_ranks_vote(ranks, "the making of the devices", status, 0);
    if (ranks && status == TG_OK) status = tg_engine_connect(executable->engine);
    if (status == TG_OK) status = tg_engine_enter(executable->engine);
    if (status != TG_OK) {
        tg_executable_unload(executor, executable);
        return status;
    }
    upload_constants(executable, &executor->state.devices.mesh);
    executor->active = executable;
    return TG_OK;
}

/* What one rank needs to do before a call, all take part in. */
enum { NEEDS_COMPILING = 1, NEEDS_BINDING = 2, NEEDS_ENTERING = 4, NEEDS_FILLING = 8 };

/* `run` is the call that follows, of that many steps, or NULL. */
static tg_status take_turn(tg_executor *executor, tg_executable *executable, bool is_attaching,
                           const tg_run *run, int64_t steps) {
    tg_state *state = &executor->state;
    TG_RANKS_LOCKED(state->devices.mesh.ranks);
    tg_bindings *bindings = &executable->bindings;
    uint8_t needs = executor->active == executable ? 0 : NEEDS_ENTERING;
    /* One that was compiled before its trainer would otherwise copy all the weights after every step. */
    if (executable->compiled->mode != TG_MODE_TRAINING && !executable->has_followed_trainer &&
        tg_bindings_are_displaced(state, bindings))
        needs |= NEEDS_COMPILING;
    if (tg_bindings_are_outdated(bindings)) needs |= NEEDS_BINDING;
    if (executor->coordinator) {
        if (is_attaching || !tg_bindings_are_fresh(bindings)) needs |= NEEDS_FILLING;
        TG_TRY(executor->coordinator->begin_call(state->machine.ranks, run, steps, &needs));
        if (run && run->has_own_rows)
            TG_TRY(executor->coordinator->check_own_rows(&state->devices.mesh, run->own_rows_hash));
    }
    bool compiles = needs & NEEDS_COMPILING;
    bool enters = needs & ~NEEDS_FILLING;
    executable->has_followed_trainer |= compiles;
    if (enters) TG_TRY(enter(executor, executable, compiles, compiles || needs & NEEDS_BINDING));
    bool is_changed = false;
    tg_status status = tg_state_update(state, bindings, is_attaching, &is_changed);
    if (enters && status == TG_OK) status = tg_engine_touch_pages(executable->engine);
    if (is_changed) tg_engine_repeat_setup(executable->engine);
    TG_TRY(needs ? tg_ranks_agree(state->devices.mesh.ranks, status, NULL) : status);
    if (state->devices.mesh.ranks)
        TG_TRY(tg_state_gather(state, bindings, tg_engine_deferred_weights(executable->engine), enters));
    if (!enters) return TG_OK;
    TG_TRY(make_room(executor, executable));
    return tg_executor_trim_cache(executor);
}

static tg_status activate(tg_executor *executor, tg_executable *executable, const tg_run *run,
                          int64_t steps) {
    if (!executor->is_attached) TG_TRY(tg_executor_attach(executor));
    return take_turn(executor, executable, false, run, steps);
}

tg_status tg_executor_activate(tg_executor *executor, tg_executable *executable) {
    return activate(executor, executable, NULL, 0);
}

tg_status tg_executor_attach(tg_executor *executor) {
    TG_TRY(tg_executor_check(executor, __func__));
    if (executor->is_attached) return TG_OK;
    if (executor->state.machine.offline)
        return tg_fail(
            TG_INVALID,
            "%s was compiled for an offline target, and cannot run; save the executor, and load that",
            executor->state.name);
    /* What is about to run must outlast the trimming. */
    for (int32_t e = 0; e < executor->cache.count; e++) executor->cache.items[e]->pins++;
    tg_status status = take_turn(executor, executor->selected, true, NULL, 0);
    for (int32_t e = 0; e < executor->cache.count; e++) executor->cache.items[e]->pins--;
    executor->is_attached = status == TG_OK;
    return status;
}

tg_status tg_executor_detach(tg_executor *executor) {
    TG_TRY(tg_executor_download(executor));
    TG_TRY(spill(executor));
    executor->is_attached = false;
    for (int32_t e = 0; e < executor->cache.count; e++)
        TG_TRY(tg_executable_evict(executor, executor->cache.items[e]));
    tg_arena_release(&executor->arena);
    return tg_ranks_agree(executor->state.devices.mesh.ranks, TG_OK, NULL); /* which frees what they shared */
}

bool tg_executor_is_attached(const tg_executor *executor) {
    return executor && executor->is_attached;
}

/* Points the results' streams at the caller's arrays, or back at their own buffers. */
static void bind_places(const tg_run *run, bool are_used) {
    const tg_executable *executable = run->executable;
    for (int32_t p = 0; run->places && p < executable->compiled->ports.count; p++)
        if (run->places[p])
            tg_engine_bind_stream(executable->engine, p, are_used ? run->places[p] : executable->buffers[p]);
}

tg_status tg_executor_run(tg_executor *executor, tg_run *run, int64_t steps) {
    tg_executable *executable = run->executable;
    TG_RANKS_LOCKED(executor->state.devices.mesh.ranks);
    tg_bindings_claim_slots(&executable->bindings);
    TG_TRY(activate(executor, executable, run, steps));
    if (steps == 0) return TG_OK;
    if (executor->resident != run->activations) {
        TG_TRY(spill(executor));
        if (run->entry == TG_BACKWARD_ENTRY)
            copy_stashes(executable, run->activations->stashes, TG_INTO_TENSOR);
        executor->resident = run->activations;
    }
    if (!run->valid_copies) run->valid_copies = executable->copies;
    tg_engine_write_count(executable->engine, executable->compiled->step_count_tensor, steps);
    executor->run = run;
    bind_places(run, true);
    tg_status status = tg_engine_run_entry(executable->engine, run->entry);
    bind_places(run, false);
    if (executor->holds_rows) tg_feeder_release(run->feeder);
    executor->holds_rows = false;
    executor->run = NULL;
    return status;
}
