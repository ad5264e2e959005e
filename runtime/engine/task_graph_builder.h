/* Builds the task graph of a straight line of instructions, which then runs as dataflow.
 *
 * An event is one thing to do in every pipeline: a node for each, or one node where the pipelines meet.
 * Replicas are alike, so the order is worked out once, between events. In direct mode an event waits for
 * earlier ones that use the same addresses. In isolated mode addresses differ from tile to tile, and a device
 * takes its instructions in turn, as the real one would.
 *
 * The instructions of other ranks' devices are left out. */
#ifndef TG_RUNTIME_ENGINE_TASK_GRAPH_BUILDER_H
#define TG_RUNTIME_ENGINE_TASK_GRAPH_BUILDER_H

#include "comm/bucket.h"
#include "runtime/engine/hazards.h"
#include "runtime/engine/internal.h"

typedef struct tg_event {
    int32_t first_node;
    int32_t last_follower; /* or TG_NONE */
    int32_t last_arrival;  /* the latest event that it is, or depends on, that waits for another rank; or
                              TG_NONE */
    bool is_meeting;
    bool ends_call; /* nothing that its call waits for follows it */
} tg_event;

/* The bucket of a ring that more collectives may join. */
typedef struct tg_open_bucket {
    tg_bucket *bucket; /* or NULL */
    int32_t exchange;  /* its event */
    int32_t call;
} tg_open_bucket;

/* A call whose instructions are being added. */
typedef struct tg_open_call {
    int32_t instruction, device;
    int32_t gate; /* the event that ended the device's previous call */
    int32_t first_event;
    const struct tg_open_call *outer;
} tg_open_call;

/* One builder makes all of an engine's graphs, one after another. */
typedef struct tg_task_graph_builder {
    tg_engine *engine;
    tg_task_graph *graph; /* NULL until it has a node */
    int64_t planned_bytes;
    int32_t first_event; /* of this graph; earlier ones have finished when it starts */
    TG_LIST(tg_event) events;
    tg_event_list awaited; /* by the next event */
    tg_hazards hazards;
    tg_open_bucket open_buckets[TG_RING_COUNT];
    tg_task *tasks; /* of the next event, by pipeline */
    int32_t *gates; /* by device */
    const tg_open_call *call;
    int32_t open_whiles; /* within one, a tensor that is touched for the last time may be needed again */
} tg_task_graph_builder;

/* Release it on failure too. */
tg_status tg_task_graph_builder_init(tg_task_graph_builder *builder, tg_engine *engine);
void tg_task_graph_builder_release(tg_task_graph_builder *builder);

/* Adds a compute, channel or stream instruction. The frame must outlive the engine. */
tg_status tg_task_graph_builder_add(tg_task_graph_builder *builder, int32_t instruction,
                                    const tg_frame *frame);
/* The instructions added between these two start after the device's previous call has finished. */
void tg_task_graph_builder_open_call(tg_task_graph_builder *builder, int32_t instruction,
                                     tg_open_call *out_call);
tg_status tg_task_graph_builder_close_call(tg_task_graph_builder *builder);
/* The instruction of the innermost open call, or TG_NONE. */
static inline int32_t tg_task_graph_builder_call(const tg_task_graph_builder *builder) {
    return builder->call ? builder->call->instruction : TG_NONE;
}
/* Ends the line: appends its command to the engine's, unless it is empty. */
tg_status tg_task_graph_builder_end(tg_task_graph_builder *builder);

/* For runtime/engine/communication.c. An event follows those that are awaited, which a use adds to. */

typedef tg_status (*tg_task_maker)(const tg_instance *instance, tg_task *out_task);

int64_t tg_channel_space(const tg_program *program, int32_t channel);
int64_t tg_ring_space(const tg_program *program, int32_t ring);
tg_status tg_use_extent(tg_task_graph_builder *builder, tg_extent extent, bool writes);
tg_status tg_use_tensor(tg_task_graph_builder *builder, const tg_frame *frame, int32_t index, bool writes);
/* Without `make` its nodes only join edges. */
tg_status tg_add_event(tg_task_graph_builder *builder, tg_task_maker make, tg_instance instance);
/* Of the builder's `tasks`. */
tg_status tg_add_tasks(tg_task_graph_builder *builder, tg_instance instance);
/* One node for all the pipelines. If it is polled it waits for another rank, and no call waits for it. */
tg_status tg_add_meeting(tg_task_graph_builder *builder, tg_task task, tg_instance instance);
tg_status tg_order_events(tg_task_graph_builder *builder, int32_t first, int32_t second);

#endif
