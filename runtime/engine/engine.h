/* The engine runs a program: it gives every replica its memory, lowers the instructions to task graphs for
 * the pool, and binds channels to comm. One thread at a time may use it. */
#ifndef TG_RUNTIME_ENGINE_ENGINE_H
#define TG_RUNTIME_ENGINE_ENGINE_H

#include <stdatomic.h>

#include "base/trace.h"
#include "runtime/state/device_copy.h"
#include "tegula/options.h"
#include "tiles/program.h"

typedef struct tg_engine tg_engine;

/* The program must outlive the engine, have its exchanges planned, and list its instructions in an order that
 * one thread could follow: a message is sent before it is received. Always-live tensors start as zeros. Of
 * the options, only those that say how to run are read; in isolated mode a chaos seed also fills dead buffers
 * with NaN. A program that needs more memory than the process may use is TG_DOES_NOT_FIT. */
tg_status tg_engine_create(const tg_program *program, const tg_machine_options *options,
                           tg_engine **out_engine);
void tg_engine_destroy(tg_engine *engine);

/* Memory for all that a program has beside the state. Several engines may take turns with one. Starts as {0}.
 */
typedef struct tg_arena {
    char *memory;
    int64_t bytes;
    tg_large_memory *large_memory;
    int64_t large_bytes;
    const char *offload_dir; /* of the program that is being loaded */
    int64_t generation; /* changes when the memory does, after which the engines that were loaded on it cannot
                           run */
} tg_arena;
void tg_arena_release(tg_arena *arena);

/* The same in two parts, for this rank's part of a compiled program, which uses each message once in a step.
 * All the ranks make every host call. Replicas and tensors below must be of this part.
 *
 * Other ranks wait for this one's messages, so a fault does not end the run: vertices stop, messages go on,
 * and the host call at the end of the step asks for the fault. The caller destroys the engine either way. */
tg_status tg_engine_plan(const tg_program *program, const tg_machine_options *options, const tg_mesh *mesh,
                         tg_engine **out_engine);
/* Optional, before loading a training step: see runtime/engine/deferred_gathers.h. `step_start` is the
 * instruction that follows the step's first host call. */
tg_status tg_engine_defer_gathers(tg_engine *engine, int32_t step_start);
/* By tensor: whether a step gathers the weight as it starts, and leaves it scattered. NULL for none. */
const bool *tg_engine_deferred_weights(const tg_engine *engine);
/* `copies` are the state's, by tensor. The arena grows if need be, and the caller gets `extra_bytes` of it.
 */
tg_status tg_engine_load(tg_engine *engine, const tg_device_copy *const *copies, tg_arena *arena,
                         int64_t extra_bytes, char **out_extra);
/* Before the first run: takes a new arena's pages for gradients and activations. Until then the weights have
 * that memory to pass through, on their way to the devices. */
tg_status tg_engine_touch_pages(tg_engine *engine);
/* An engine's turn with its arena lies between these two. It finds nothing there from its last turn. */
tg_status tg_engine_enter(tg_engine *engine);
void tg_engine_leave(tg_engine *engine);
/* Between the runs of a program that has one entry: so many bytes that hold nothing until the next, or NULL.
 */
char *tg_engine_idle_memory(const tg_engine *engine, int64_t bytes);
/* Gives that memory back to the system, until tg_engine_touch_pages. */
void tg_engine_drop_idle_pages(tg_engine *engine);
/* After a change to what the set-up reads. */
void tg_engine_repeat_setup(tg_engine *engine);
/* Before the first run, on all the ranks together. */
tg_status tg_engine_connect(const tg_engine *engine);
/* Posts the receives of the step that begins. */
void tg_engine_expect_messages(tg_engine *engine);
/* Once the flag is set, a loop that may be endless is soon cut short, and the run fails with TG_STOPPED. */
void tg_engine_watch(tg_engine *engine, const atomic_bool *stop_requested);
/* Stops the vertices as a fault does, for a failure on the host. */
void tg_engine_halt(tg_engine *engine);
bool tg_engine_is_halted(const tg_engine *engine);
/* TG_OK unless a vertex has failed in this run. */
tg_status tg_engine_fault(const tg_engine *engine);
/* Writes the int64 tensor that steers the program's one loop, on whichever rank it lies. */
void tg_engine_write_count(tg_engine *engine, int32_t tensor, int64_t count);

/* Points a stream at its host buffer, between runs or from a host call. A stream instruction whose stream has
 * no buffer does nothing. */
void tg_engine_bind_stream(tg_engine *engine, int32_t stream, void *buffer);

/* Runs the program's set-up if it is due, and then its root, allocating nothing. It stops at the first host
 * call that fails, or at a vertex's fault, which is TG_FAILED with the layer's name; no instruction that
 * depends on that vertex runs. Control instructions follow replica 0's tensors. */
tg_status tg_engine_run(tg_engine *engine);
tg_status tg_engine_run_entry(tg_engine *engine, int32_t entry);
/* Host calls run in the vertices' floating-point mode, which flushes denormals. One that runs the user's code
 * puts it between these two, which give the thread its own mode back meanwhile. */
void tg_engine_pause(tg_engine *engine);
void tg_engine_resume(tg_engine *engine);

/* Copy the whole of an always-live tensor, dense, between runs or from a host call. */
void tg_engine_write(tg_engine *engine, int32_t pipeline, int32_t tensor, const void *data);
void tg_engine_read(const tg_engine *engine, int32_t pipeline, int32_t tensor, void *out_data);

/* Copies every slot of these tensors, in all replicas, to or from a buffer. Returns their bytes; NULL only
 * counts. */
int64_t tg_engine_copy_tensors(const tg_engine *engine, const int32_t *tensors, int32_t count, char *buffer,
                               tg_direction direction);

/* Between runs or from a host call: later steps are recorded in the trace, which has a lane for each worker.
 * NULL ends that. */
void tg_engine_trace(tg_engine *engine, tg_trace *trace);
int32_t tg_engine_worker_count(const tg_engine *engine);

/* Bytes that have crossed between the tiles of a device so far, in all replicas: counted while copying, or in
 * direct mode from the plan. */
int64_t tg_engine_exchanged_bytes(const tg_engine *engine);

#endif
