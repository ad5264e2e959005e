#include "runtime/engine/communication.h"

#include "runtime/engine/collective.h"

static const tg_channel *channel_of(const tg_instance *instance) {
    return &instance->engine->program->channels.items[tg_instance_instruction(instance)->channel];
}

static const char *describe(const tg_instance *instance) {
    const char *layer =
        instance->engine->program->tensors.items[tg_instance_instruction(instance)->tensor].layer;
    const tg_channel *channel = channel_of(instance);
    const char *what = channel->route == TG_ROUTE_DIRECT ? "a tensor"
                       : channel->axis == TG_AXIS_GROUP  ? "a member's share"
                                                         : "a replica's share";
    return layer && layer[0] ? tg_heap_format(&instance->engine->heap, "%s of layer %s", what, layer) : what;
}

static int32_t newest(const tg_task_graph_builder *builder) {
    return builder->events.count - 1;
}

static tg_status await(tg_task_graph_builder *builder, int32_t event) {
    return TG_PUSH(builder->awaited, event);
}

static tg_status add_join(tg_task_graph_builder *builder, tg_instance instance) {
    return tg_add_meeting(builder, (tg_task){0}, instance);
}

/* These go on after a fault, since the other ranks are waiting. */

static void depart(void *remote_transfer, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    tg_remote_transfer_depart(remote_transfer);
}

static void release(void *remote_transfer, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    tg_remote_transfer_release(remote_transfer);
}

static bool is_over(void *remote_transfer) {
    return tg_remote_transfer_is_over(remote_transfer);
}

static void exchange(void *bucket, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    tg_bucket_depart(bucket);
}

static bool has_arrived(void *bucket) {
    return tg_bucket_has_arrived(bucket);
}

static tg_status add_remote_event(tg_task_graph_builder *builder, tg_instance instance, tg_extent slot,
                                  tg_task_fn function, tg_remote_transfer *remote_transfer) {
    TG_TRY(tg_use_extent(builder, slot, true));
    return tg_add_meeting(
        builder, (tg_task){.function = function, .poll = is_over, .context = remote_transfer}, instance);
}

tg_status tg_add_message_events(tg_task_graph_builder *builder, tg_instance instance) {
    tg_engine *engine = builder->engine;
    const tg_instruction *instruction = tg_instance_instruction(&instance);
    const tg_channel *channel = channel_of(&instance);
    const tg_tensor *tensor = &engine->program->tensors.items[instruction->tensor];
    if (channel->type != tensor->type)
        return tg_fail(TG_INVALID, "tensor '%s' does not have the type of channel %d", tensor->name,
                       instruction->channel);
    bool sends = instruction->kind == TG_INSTRUCTION_SEND;
    int32_t index = tg_channel_slot(channel, instance.frame->micro_batch);
    tg_extent slot = {tg_channel_space(engine->program, instruction->channel), index, index + 1};
    tg_remote_transfer *remote_transfer = NULL;
    if (tg_channel_crosses(channel, &engine->storage.mesh)) {
        const char *what = describe(&instance);
        if (!what) return TG_NO_MEMORY;
        TG_TRY(tg_comm_add_remote_transfer(engine->comm, engine->entry, instruction->channel,
                                           instance.frame->micro_batch, what, &remote_transfer));
    }
    if (remote_transfer && !sends) TG_TRY(add_remote_event(builder, instance, slot, NULL, remote_transfer));
    TG_TRY(tg_use_extent(builder, slot, sends));
    TG_TRY(tg_use_tensor(builder, instance.frame, instruction->tensor, !sends));
    TG_TRY(tg_add_event(builder, tg_transfer_task, instance));
    if (!remote_transfer || (!sends && tg_channel_slot_count(channel) == channel->depth)) return TG_OK;
    return add_remote_event(builder, instance, slot, sends ? depart : release, remote_transfer);
}

static tg_status add_segment_event(tg_task_graph_builder *builder, tg_instance instance,
                                   const tg_segment *segment, tg_segment_work work) {
    tg_span pipelines = builder->engine->storage.mesh.pipelines;
    for (int32_t i = 0; i < pipelines.count; i++) {
        instance.pipeline = pipelines.first + i;
        TG_TRY(tg_segment_task(&instance, segment, work, &builder->tasks[i]));
        builder->tasks[i].is_urgent = segment->bucket != NULL;
    }
    return tg_add_tasks(builder, instance);
}

/* Every pipeline reads the others' tensors, so all meet before and after. */
static tg_status add_local(tg_task_graph_builder *builder, tg_instance instance, const tg_segment *whole) {
    const tg_instruction *instruction = tg_instance_instruction(&instance);
    TG_TRY(tg_use_tensor(builder, instance.frame, instruction->tensor, false));
    TG_TRY(tg_use_tensor(builder, instance.frame, instruction->destination, true));
    if (channel_of(&instance)->route == TG_ROUTE_SHARD)
        return add_segment_event(builder, instance, whole, TG_SEGMENT_MOVE);
    TG_TRY(add_join(builder, instance));
    TG_TRY(await(builder, newest(builder)));
    TG_TRY(add_segment_event(builder, instance, whole, TG_SEGMENT_MOVE));
    TG_TRY(await(builder, newest(builder)));
    TG_TRY(tg_use_tensor(builder, instance.frame, instruction->tensor, false));
    TG_TRY(tg_use_tensor(builder, instance.frame, instruction->destination, true));
    return add_join(builder, instance);
}

static tg_extent slot_of(const tg_instance *instance, const tg_bucket *bucket) {
    int32_t slot = tg_bucket_slot(bucket);
    return (tg_extent){tg_ring_space(instance->engine->program, tg_channel_ring(channel_of(instance))), slot,
                       slot + 1};
}

/* Adds two events: one after which the slot is free, which follows the awaited ones too, and the exchange. */
static tg_status add_bucket(tg_task_graph_builder *builder, tg_instance instance, tg_open_bucket *out_added) {
    const char *what = describe(&instance);
    if (!what) return TG_NO_MEMORY;
    tg_bucket *bucket = NULL;
    TG_TRY(tg_bucket_add(builder->engine->comm, tg_instance_instruction(&instance)->channel,
                         instance.frame->micro_batch, what, &bucket));
    tg_open_bucket *open = &builder->open_buckets[tg_channel_ring(channel_of(&instance))];
    if (open->bucket && tg_bucket_slot(open->bucket) == tg_bucket_slot(bucket)) open->bucket = NULL;
    TG_TRY(tg_use_extent(builder, slot_of(&instance, bucket), true));
    TG_TRY(add_join(builder, instance));
    TG_TRY(tg_use_extent(builder, slot_of(&instance, bucket), true));
    *out_added = (tg_open_bucket){bucket, builder->events.count, tg_task_graph_builder_call(builder)};
    return tg_add_meeting(builder, (tg_task){.function = exchange, .poll = has_arrived, .context = bucket},
                          instance);
}

/* The events of a collective between ranks: when its source may be read and its destination written, and
 * those that do so. */
typedef struct remote_collective {
    int32_t readable, writable;
    tg_event_list readers, writers;
} remote_collective;

static void release_lists(remote_collective *self) {
    tg_free(self->readers.items);
    tg_free(self->writers.items);
}

static tg_status add_in_place(tg_task_graph_builder *builder, tg_instance instance, const tg_segment *segment,
                              remote_collective *self) {
    const tg_channel *channel = channel_of(&instance);
    tg_open_bucket own;
    TG_TRY(await(builder, self->readable));
    TG_TRY(await(builder, self->writable));
    TG_TRY(add_bucket(builder, instance, &own));
    tg_bucket_reserve(own.bucket, channel, segment->count);
    tg_bucket_put_in_place(own.bucket, tg_segment_in_place(segment),
                           channel->piece * (int64_t)tg_dtype_bytes(channel->type));
    TG_TRY(TG_PUSH(self->readers, own.exchange));
    return TG_PUSH(self->writers, own.exchange);
}

static tg_status add_packed(tg_task_graph_builder *builder, tg_instance instance, tg_segment segment,
                            remote_collective *self) {
    const tg_channel *channel = channel_of(&instance);
    tg_open_bucket *open = &builder->open_buckets[tg_channel_ring(channel)];
    bool may_join = open->bucket && open->call == tg_task_graph_builder_call(builder) &&
                    builder->events.items[self->readable].last_arrival < open->exchange;
    segment.offset = may_join ? tg_bucket_reserve(open->bucket, channel, segment.count) : -1;
    if (segment.offset < 0) {
        TG_TRY(add_bucket(builder, instance, open));
        segment.offset = tg_bucket_reserve(open->bucket, channel, segment.count);
    }
    segment.bucket = open->bucket;
    TG_TRY(await(builder, self->readable));
    TG_TRY(await(builder, open->exchange - 1));
    TG_TRY(add_segment_event(builder, instance, &segment, TG_SEGMENT_PACK));
    TG_TRY(TG_PUSH(self->readers, newest(builder)));
    TG_TRY(tg_order_events(builder, newest(builder), open->exchange));
    TG_TRY(await(builder, self->writable));
    TG_TRY(tg_use_extent(builder, slot_of(&instance, open->bucket), false));
    TG_TRY(add_segment_event(builder, instance, &segment, TG_SEGMENT_UNPACK));
    return TG_PUSH(self->writers, newest(builder));
}

/* A join that stands for the use of a tensor by all of these events. */
static tg_status add_use(tg_task_graph_builder *builder, tg_instance instance, const tg_event_list *events,
                         bool writes) {
    const tg_instruction *instruction = tg_instance_instruction(&instance);
    for (int32_t i = 0; i < events->count; i++) TG_TRY(await(builder, events->items[i]));
    TG_TRY(tg_use_tensor(builder, instance.frame, writes ? instruction->destination : instruction->tensor,
                         writes));
    return add_join(builder, instance);
}

/* The segments of one collective never touch the same elements, so they do not wait for each other. */
static tg_status add_remote(tg_task_graph_builder *builder, tg_instance instance, const tg_segment *whole) {
    const tg_comm *comm = builder->engine->comm;
    int32_t channel = tg_instance_instruction(&instance)->channel;
    TG_SCOPED(release_lists)
    remote_collective self = {builder->events.count, .writable = builder->events.count + 1};
    TG_TRY(add_use(builder, instance, &self.readers, false));
    TG_TRY(add_use(builder, instance, &self.writers, true));
    int64_t each =
        tg_ceil_div(whole->count, tg_max(tg_ceil_div(whole->count, tg_bucket_capacity(comm, channel)), 1));
    for (tg_segment segment = *whole; segment.first < whole->count; segment.first += each) {
        segment.count = tg_min(each, whole->count - segment.first);
        bool is_in_place =
            tg_bucket_suits_in_place(comm, channel, segment.count) && tg_segment_in_place(&segment);
        TG_TRY(is_in_place ? add_in_place(builder, instance, &segment, &self)
                           : add_packed(builder, instance, segment, &self));
    }
    TG_TRY(add_use(builder, instance, &self.readers, false));
    return add_use(builder, instance, &self.writers, true);
}

tg_status tg_add_collective_events(tg_task_graph_builder *builder, tg_instance instance) {
    const tg_storage *storage = &builder->engine->storage;
    const tg_channel *channel = channel_of(&instance);
    const tg_tensor *destination =
        &storage->program->tensors.items[tg_instance_instruction(&instance)->destination];
    if (channel->route == TG_ROUTE_SHARD && destination->is_view && !storage->is_isolated) return TG_OK;
    tg_collective *collective = NULL;
    TG_TRY(tg_collective_create(&instance, &collective));
    tg_segment whole = {collective, .count = channel->piece};
    return tg_channel_crosses(channel, &storage->mesh) ? add_remote(builder, instance, &whole)
                                                       : add_local(builder, instance, &whole);
}

/* Buckets that leave together share the link and all arrive late, while the forward pass waits for the first.
 * So they start slowly, as TCP does: a few at first, and three more for each two that arrive. */
static tg_status start_slowly(tg_task_graph_builder *builder, int32_t first_event) {
    enum { FIRST_WINDOW = 3, RAMP = 3 * TG_MOST_RING_SLOTS };
    int32_t exchanges[RAMP];
    for (int32_t event = first_event, count = 0; event < builder->events.count && count < RAMP; event++) {
        if (builder->events.items[event].last_arrival != event) continue;
        if (count >= FIRST_WINDOW)
            TG_TRY(tg_order_events(builder, exchanges[(count - FIRST_WINDOW) * 2 / 3], event));
        exchanges[count++] = event;
    }
    return TG_OK;
}

tg_status tg_add_deferred_gathers(tg_task_graph_builder *builder, const tg_frame *frame) {
    const tg_deferred_gathers *gathers = &builder->engine->deferred_gathers;
    int32_t first_event = builder->events.count;
    for (int32_t i = 0; i < gathers->count; i++)
        TG_TRY(tg_task_graph_builder_add(builder, gathers->instructions[i], frame));
    /* Nothing later may hold the last of them back. */
    for (int ring = 0; ring < TG_RING_COUNT; ring++) builder->open_buckets[ring].bucket = NULL;
    return start_slowly(builder, first_event);
}
