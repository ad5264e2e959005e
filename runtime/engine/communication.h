/* The events of channel instructions. Those that wait for another rank are completed from outside: nothing
 * waits for a departure but the next use of its slot, and an arrival comes before what reads it.
 *
 * Small collectives travel together. One joins an earlier bucket only if it depends on nothing that has come
 * from another rank since that bucket was added, so holding the bucket back can close no cycle. Ranks with
 * the same devices build the same graphs, and so make the same choices. */
#ifndef TG_RUNTIME_ENGINE_COMMUNICATION_H
#define TG_RUNTIME_ENGINE_COMMUNICATION_H

#include "runtime/engine/task_graph_builder.h"

/* Each adds one instruction, and orders it against the other users of its tensors. */
tg_status tg_add_message_events(tg_task_graph_builder *builder, tg_instance instance);
tg_status tg_add_collective_events(tg_task_graph_builder *builder, tg_instance instance);
/* Adds the engine's deferred all-gathers, at the start of a step. */
tg_status tg_add_deferred_gathers(tg_task_graph_builder *builder, const tg_frame *frame);

#endif
