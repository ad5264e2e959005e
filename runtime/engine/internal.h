/* What the engine's files share. lower.c turns the program into commands and task graphs, and engine.c
 * follows the commands. The tasks come from direct.c and isolated.c for compute sets, and from transfer.c
 * for streams and channels. */
#ifndef TG_RUNTIME_ENGINE_INTERNAL_H
#define TG_RUNTIME_ENGINE_INTERNAL_H

#include <stdatomic.h>

#include "comm/comm.h"
#include "runtime/engine/deferred_gathers.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/poison.h"
#include "scheduler/pool/dag.h"

typedef enum tg_command_kind {
    TG_COMMAND_RUN, /* a straight line of instructions */
    TG_COMMAND_HOST_CALL,
    TG_COMMAND_REPEAT,
    TG_COMMAND_IF,
    TG_COMMAND_WHILE
} tg_command_kind;

/* A control command is followed by its body, up to `body_end`, and an `if` then by its other branch, up
 * to `end`. Any command's successor is at `end`. */
typedef struct tg_command {
    tg_command_kind kind;
    int32_t body_end, end;
    const tg_instruction *instruction;
    const tg_frame *frame;
    int32_t call; /* the call instruction that it lies in, or TG_NONE */
    tg_task_graph *graph;
    int64_t planned_bytes; /* that one run of the graph exchanges, when nobody counts them */
} tg_command;

enum { TG_MOST_ENTRIES = 2 };

struct tg_engine {
    const tg_program *program;
    tg_pool *pool;
    tg_task_options task_options;
    tg_task_graph *anchor; /* empty: entered for the length of a run, so that the others need not be */
    tg_storage storage;
    tg_poison poison; /* zeroed when nothing is poisoned */
    tg_comm *comm;
    tg_deferred_gathers deferred_gathers;
    struct tg_offload_queues *offload_queues; /* or NULL */
    char **streams;
    tg_trace *trace; /* or NULL */
    TG_LIST(tg_command) commands;
    int32_t entry_begins[TG_MOST_ENTRIES + 1]; /* the commands before the first are the set-up's */
    int32_t entry;                             /* that is being lowered or run */
    tg_arena own_arena;                        /* of one that shares none */
    bool is_set_up;
    const atomic_bool *stop_requested; /* or NULL */
    tg_heap heap;                      /* the tasks' contexts */

    /* Direct mode: a workspace for each worker, and what the vertices that are kept ready take. */
    char *workspaces;
    int64_t workspace_bytes;
    int64_t ready_bytes;
    struct tg_numa_copies *numa_copies; /* or NULL */
    bool has_fresh_copies;              /* of the weights that only the host changes */
    /* Isolated mode: by set, each tile's vertices. */
    tg_adjacency *tile_vertices;

    /* The first fault of a run. Whoever sets it also sets `faulty_set`. */
    _Atomic(tg_fault) fault;
    const tg_compute_set *faulty_set;
    const tg_large_memory *lost_memory; /* in place of the set */
    int64_t far_count;                  /* see tg_engine_write_count */
    int64_t planned_bytes;
    _Atomic int64_t counted_bytes;
};

/* One instruction, under one frame, in one pipeline of the mesh. */
typedef struct tg_instance {
    tg_engine *engine;
    const tg_frame *frame;
    int32_t instruction, pipeline;
} tg_instance;

static inline const tg_instruction *tg_instance_instruction(const tg_instance *instance) {
    return &instance->engine->program->instructions.items[instance->instruction];
}

static inline const tg_compute_set *tg_instance_set(const tg_instance *instance) {
    return &instance->engine->program->sets.items[tg_instance_instruction(instance)->set];
}

static inline int32_t tg_instance_replica(const tg_instance *instance) {
    return tg_mesh_replica(&instance->engine->storage.mesh, instance->pipeline);
}

static inline int32_t tg_instance_member(const tg_instance *instance) {
    return tg_mesh_member(&instance->engine->storage.mesh, instance->pipeline);
}

static inline tg_site tg_instance_site(const tg_instance *instance, int32_t tensor) {
    const tg_engine *engine = instance->engine;
    int32_t slot = tg_frame_slot(instance->frame, &engine->program->tensors.items[tensor]);
    return tg_storage_site(&engine->storage, instance->pipeline, tensor, slot);
}

/* After a fault tasks do nothing, so that what depends on a failed vertex never spreads its garbage. */
static inline bool tg_engine_has_failed(const tg_engine *engine) {
    return atomic_load_explicit(&engine->fault, memory_order_relaxed) != NULL;
}

/* Any thread may report that a large memory has failed. */
void tg_engine_lose(tg_engine *engine, const tg_large_memory *memory);

/* Fills engine->commands. */
tg_status tg_engine_lower(tg_engine *engine);

/* A rough time for a copy into or out of a tensor. */
double tg_copy_seconds(const tg_engine *engine, int64_t bytes);

/* Each gives all of a task but its domain. */
tg_status tg_direct_task(const tg_instance *instance, tg_task *out_task);
tg_status tg_isolated_task(const tg_instance *instance, tg_task *out_task);
tg_status tg_transfer_task(const tg_instance *instance, tg_task *out_task);

#endif
