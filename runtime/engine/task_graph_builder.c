#include "runtime/engine/task_graph_builder.h"

#include "base/shape.h"
#include "runtime/engine/communication.h"
#include "runtime/engine/offload.h"

/* Calls are unrolled, and nested ones multiply. This many nodes take gigabytes. */
enum { MAX_NODES = 1 << 25 };

/* Address spaces: a device's reused memory in bytes, an always-live tensor's slots, a channel's slots, a
 * ring's, and a stream's copies. */
static int64_t tensor_space(const tg_program *program, int32_t tensor) {
    return (int64_t)program->device_count + tensor;
}

int64_t tg_channel_space(const tg_program *program, int32_t channel) {
    return tensor_space(program, program->tensors.count) + channel;
}

int64_t tg_ring_space(const tg_program *program, int32_t ring) {
    return tg_channel_space(program, program->channels.count) + ring;
}

static int64_t stream_space(const tg_program *program, int32_t stream) {
    return tg_ring_space(program, TG_RING_COUNT) + stream;
}

tg_status tg_task_graph_builder_init(tg_task_graph_builder *builder, tg_engine *engine) {
    const tg_program *program = engine->program;
    *builder = (tg_task_graph_builder){.engine = engine, .gates = TG_NEW(int32_t, program->device_count)};
    builder->tasks = TG_NEW(tg_task, engine->storage.mesh.pipelines.count);
    if (!builder->gates || !builder->tasks) return TG_NO_MEMORY;
    for (int32_t device = 0; device < program->device_count; device++) builder->gates[device] = TG_NONE;
    return tg_hazards_init(&builder->hazards, stream_space(program, program->stream_count));
}

void tg_task_graph_builder_release(tg_task_graph_builder *builder) {
    tg_task_graph_destroy(builder->graph);
    tg_hazards_release(&builder->hazards);
    tg_free(builder->events.items);
    tg_free(builder->awaited.items);
    tg_free(builder->gates);
    tg_free(builder->tasks);
}

tg_status tg_order_events(tg_task_graph_builder *builder, int32_t first, int32_t second) {
    const tg_event *before = &builder->events.items[first];
    const tg_event *after = &builder->events.items[second];
    int32_t count =
        before->is_meeting && after->is_meeting ? 1 : builder->engine->storage.mesh.pipelines.count;
    for (int32_t pipeline = 0; pipeline < count; pipeline++)
        TG_TRY(tg_task_graph_order(builder->graph, before->first_node + (before->is_meeting ? 0 : pipeline),
                                   after->first_node + (after->is_meeting ? 0 : pipeline)));
    return TG_OK;
}

/* Makes the newest event follow another. */
static tg_status follow(tg_task_graph_builder *builder, int32_t earlier) {
    int32_t newest = builder->events.count - 1;
    if (earlier < builder->first_event || earlier >= newest) return TG_OK;
    tg_event *before = &builder->events.items[earlier];
    tg_event *after = &builder->events.items[newest];
    if (before->last_follower == newest) return TG_OK;
    before->last_follower = newest;
    before->ends_call &= after->last_arrival == newest;
    if (before->last_arrival > after->last_arrival) after->last_arrival = before->last_arrival;
    return tg_order_events(builder, earlier, newest);
}

/* An event that follows another of its call is behind the gate already. */
static tg_status follow_gates(tg_task_graph_builder *builder) {
    int32_t latest = TG_NONE;
    for (int32_t i = 0; i < builder->awaited.count; i++) {
        int32_t event = builder->awaited.items[i];
        if (event > latest && event < builder->events.count - 1 && !builder->events.items[event].is_meeting)
            latest = event;
    }
    for (const tg_open_call *call = builder->call; call && latest < call->first_event; call = call->outer)
        TG_TRY(follow(builder, call->gate));
    return TG_OK;
}

/* Over ranks, what lies outside the calls leads to a message or from one, so it runs as soon as it can. */
static tg_status add_nodes(tg_task_graph_builder *builder, const tg_task *tasks, tg_instance instance,
                           bool is_meeting) {
    tg_engine *engine = builder->engine;
    const tg_mesh *mesh = &engine->storage.mesh;
    if ((int64_t)builder->events.count * mesh->pipelines.count >= MAX_NODES)
        return tg_fail(
            TG_UNSUPPORTED,
            "the program has over %d steps once its calls are unrolled for every replica; use fewer "
            "micro-batches, shorter sequences, or a repeat in place of many calls",
            MAX_NODES);
    if (!builder->graph) TG_TRY(tg_task_graph_create(engine->pool, &engine->task_options, &builder->graph));
    const tg_instruction *instruction = tg_instance_instruction(&instance);
    int32_t device = instruction->kind == TG_INSTRUCTION_CALL
                         ? instruction->device
                         : tg_instruction_device(engine->program, instruction);
    bool is_remote = is_meeting && tasks->poll;
    tg_event event = {.last_follower = TG_NONE,
                      .last_arrival = is_remote ? builder->events.count : TG_NONE,
                      .is_meeting = is_meeting,
                      .ends_call = !is_remote};
    for (int32_t i = 0; i < (is_meeting ? 1 : mesh->pipelines.count); i++) {
        int32_t pipeline = mesh->pipelines.first + i;
        tg_task task = tasks[i];
        task.is_urgent |=
            mesh->ranks && (is_meeting || (!builder->call && instruction->kind != TG_INSTRUCTION_CALL));
        task.domain = tg_storage_domain(&engine->storage, pipeline, device);
        task.tag = (tg_trace_tag){instance.instruction, tg_task_graph_builder_call(builder), pipeline};
        TG_TRY(tg_task_graph_add(builder->graph, &task, i == 0 ? &event.first_node : NULL));
    }
    TG_TRY(TG_PUSH(builder->events, event));
    for (int32_t i = 0; i < builder->awaited.count; i++) TG_TRY(follow(builder, builder->awaited.items[i]));
    if (!is_meeting) TG_TRY(follow_gates(builder));
    builder->awaited.count = 0;
    return TG_OK;
}

tg_status tg_add_tasks(tg_task_graph_builder *builder, tg_instance instance) {
    return add_nodes(builder, builder->tasks, instance, false);
}

tg_status tg_add_meeting(tg_task_graph_builder *builder, tg_task task, tg_instance instance) {
    return add_nodes(builder, &task, instance, true);
}

tg_status tg_add_event(tg_task_graph_builder *builder, tg_task_maker make, tg_instance instance) {
    tg_span pipelines = builder->engine->storage.mesh.pipelines;
    for (int32_t i = 0; i < pipelines.count; i++) {
        instance.pipeline = pipelines.first + i;
        builder->tasks[i] = (tg_task){0};
        if (make) TG_TRY(make(&instance, &builder->tasks[i]));
    }
    return tg_add_tasks(builder, instance);
}

tg_status tg_use_extent(tg_task_graph_builder *builder, tg_extent extent, bool writes) {
    return tg_hazards_access(&builder->hazards, &extent, writes, builder->events.count, &builder->awaited);
}

/* In isolated mode an event has the whole device to itself. */
static tg_status use_device(tg_task_graph_builder *builder, int32_t device) {
    return tg_use_extent(builder, (tg_extent){device, 0, 1}, true);
}

tg_status tg_use_tensor(tg_task_graph_builder *builder, const tg_frame *frame, int32_t index, bool writes) {
    const tg_storage *storage = &builder->engine->storage;
    const tg_tensor *tensor = &storage->program->tensors.items[index];
    int32_t slot = tg_frame_slot(frame, tensor);
    if (slot != 0 && (slot < 0 || slot >= tensor->slot_count || tensor->is_transient))
        return tg_fail(TG_INVALID, "a call names slot %d of tensor '%s', which has no such slot", slot,
                       tensor->name);
    if (storage->is_isolated) return use_device(builder, tensor->device);
    if (tensor->is_view) return tg_use_tensor(builder, frame, tensor->whole, writes);
    tg_extent extent = {tensor_space(storage->program, index), slot, slot + 1};
    if (tensor->is_transient) {
        int64_t offset = storage->plan.tensor_offsets[index][0];
        extent = (tg_extent){tensor->device, offset, offset + tg_tensor_padded_bytes(tensor)};
    }
    return tg_use_extent(builder, extent, writes);
}

static tg_status use_stream(tg_task_graph_builder *builder, const tg_instruction *instruction,
                            const tg_frame *frame) {
    int32_t copy = instruction->whole_step ? 0 : frame->micro_batch;
    tg_extent extent = {stream_space(builder->engine->program, instruction->stream), copy, copy + 1};
    return tg_use_extent(builder, extent, instruction->kind == TG_INSTRUCTION_WRITE_STREAM);
}

typedef struct tensor_visitor {
    tg_task_graph_builder *builder;
    const tg_frame *frame;
    tg_status status;
} tensor_visitor;

static void use_tensor(void *context, int32_t index, tg_access access) {
    tensor_visitor *self = context;
    if (self->status == TG_OK)
        self->status = tg_use_tensor(self->builder, self->frame, index, access & TG_ACCESS_WRITE);
}

static void run_unpoison(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    const tg_instance *instance = context;
    tg_unpoison_touched(&instance->engine->poison, instance->pipeline, instance->instruction);
}

static void run_poison(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    const tg_instance *instance = context;
    tg_poison_dying(&instance->engine->poison, instance->pipeline, instance->instruction);
}

static tg_status small_task(tg_task_fn function, const tg_instance *instance, tg_task *out_task) {
    *out_task = (tg_task){.function = function,
                          .context = tg_heap_copy(&instance->engine->heap, instance, sizeof *instance),
                          .count = 1};
    return out_task->context ? TG_OK : TG_NO_MEMORY;
}

static tg_status unpoison_task(const tg_instance *instance, tg_task *out_task) {
    return small_task(run_unpoison, instance, out_task);
}

static tg_status poison_task(const tg_instance *instance, tg_task *out_task) {
    return small_task(run_poison, instance, out_task);
}

static tg_status add_turn(tg_task_graph_builder *builder, tg_task_maker make, tg_instance instance,
                          int32_t device) {
    TG_TRY(use_device(builder, device));
    return tg_add_event(builder, make, instance);
}

static tg_status add_instruction(tg_task_graph_builder *builder, tg_instance instance, int32_t device) {
    const tg_engine *engine = builder->engine;
    const tg_instruction *about = tg_instance_instruction(&instance);
    if (about->kind == TG_INSTRUCTION_COLLECTIVE) return tg_add_collective_events(builder, instance);
    if (about->kind == TG_INSTRUCTION_SEND || about->kind == TG_INSTRUCTION_RECEIVE)
        return tg_add_message_events(builder, instance);
    bool computes = about->kind == TG_INSTRUCTION_COMPUTE;
    bool is_local = tg_instruction_has_destination(about);
    tg_task_maker moves = is_local ? tg_offload_task : tg_transfer_task;
    if (!computes && !is_local) TG_TRY(use_stream(builder, about, instance.frame));
    tensor_visitor visitor = {builder, instance.frame, TG_OK};
    tg_instruction_accesses(engine->program, about, use_tensor, &visitor);
    TG_TRY(visitor.status);
    if (engine->storage.is_isolated)
        return add_turn(builder, computes ? tg_isolated_task : moves, instance, device);
    if (computes && instance.frame->trip == 0)
        builder->planned_bytes +=
            tg_instance_set(&instance)->exchange_bytes * engine->storage.mesh.pipelines.count;
    return tg_add_event(builder, computes ? tg_direct_task : moves, instance);
}

tg_status tg_task_graph_builder_add(tg_task_graph_builder *builder, int32_t instruction,
                                    const tg_frame *frame) {
    tg_engine *engine = builder->engine;
    const tg_instruction *about = &engine->program->instructions.items[instruction];
    const tg_liveness *liveness = &engine->storage.liveness;
    int32_t device = tg_instruction_device(engine->program, about);
    if (!tg_span_has(engine->storage.mesh.devices, device)) return TG_OK;
    tg_instance instance = {engine, frame, instruction, 0};
    if (TG_POISON_IS_WATCHED && engine->poison.storage)
        TG_TRY(add_turn(builder, unpoison_task, instance, device));
    TG_TRY(add_instruction(builder, instance, device));
    if (!engine->poison.storage || builder->open_whiles > 0) return TG_OK;
    bool is_last_trip = about->kind != TG_INSTRUCTION_COMPUTE ||
                        frame->trip == tg_set_trip_count(tg_instance_set(&instance)) - 1;
    bool kills = is_last_trip && liveness->dying[liveness->time_of_instruction[instruction]] != TG_NONE;
    return kills ? add_turn(builder, poison_task, instance, device) : TG_OK;
}

void tg_task_graph_builder_open_call(tg_task_graph_builder *builder, int32_t instruction,
                                     tg_open_call *out_call) {
    int32_t device = builder->engine->program->instructions.items[instruction].device;
    *out_call =
        (tg_open_call){instruction, device, builder->gates[device], builder->events.count, builder->call};
    builder->call = out_call;
}

tg_status tg_task_graph_builder_close_call(tg_task_graph_builder *builder) {
    const tg_open_call *call = builder->call;
    builder->call = call->outer;
    for (int32_t event = builder->events.count - 1;
         event >= call->first_event && event >= builder->first_event; event--)
        if (builder->events.items[event].ends_call) TG_TRY(TG_PUSH(builder->awaited, event));
    if (builder->awaited.count == 0) return TG_OK;
    builder->gates[call->device] = builder->events.count;
    return tg_add_event(builder, NULL, (tg_instance){builder->engine, .instruction = call->instruction});
}

tg_status tg_task_graph_builder_end(tg_task_graph_builder *builder) {
    if (!builder->graph) return TG_OK;
    tg_engine *engine = builder->engine;
    tg_command run = {.kind = TG_COMMAND_RUN,
                      .end = engine->commands.count + 1,
                      .graph = builder->graph,
                      .planned_bytes = builder->planned_bytes};
    TG_TRY(tg_task_graph_seal(builder->graph));
    TG_TRY(TG_PUSH(engine->commands, run));
    builder->graph = NULL;
    for (int ring = 0; ring < TG_RING_COUNT; ring++) builder->open_buckets[ring].bucket = NULL;
    builder->planned_bytes = 0;
    builder->first_event = builder->events.count;
    return TG_OK;
}
