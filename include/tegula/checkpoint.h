/* Saving an executor's state, and going on from it. A checkpoint is one safetensors file with the weights,
 * optimiser state, progress and options, keyed by name and independent of layout; see docs/checkpoints.md. It
 * is replaced atomically and durably, so a failed write leaves the previous one. */
#ifndef TEGULA_CHECKPOINT_H
#define TEGULA_CHECKPOINT_H

#include "tegula/executor.h"
#include "tegula/ranks.h"

TG_BEGIN_DECLS

/* Writes a checkpoint that also holds the network. The weights are downloaded, and the executor stays
 * attached. A model with layers of the caller's own is TG_UNSUPPORTED. */
TG_API tg_status tg_executor_save(tg_executor *executor, const char *path);
/* Makes the model and the executor again, from a file of tg_executor_save; the caller destroys both. The
 * executor goes on bit for bit. `machine` may be NULL; if it names no target, the saved one is used. */
TG_API tg_status tg_executor_load(const char *path, const tg_machine_options *machine, tg_model **out_model,
                                  tg_executor **out_executor);

/* The same without the network, for a caller that builds the model and the executor itself. Loading is
 * tg_checkpoint_restore. */
TG_API tg_status tg_executor_save_state(tg_executor *executor, const char *path);
TG_API tg_status tg_executor_load_state(tg_executor *executor, const char *path);

/* tg_executor_save_state, with arrays of the caller's that the checksum covers too. */
TG_API tg_status tg_executor_save_state_with(tg_executor *executor, const char *path,
                                             const tg_array *attachments, int32_t count);

/* A file that is open for reading. Opening checks its version and its checksum. */
typedef struct tg_checkpoint tg_checkpoint;
TG_API tg_status tg_checkpoint_open(const char *path, tg_checkpoint **out_checkpoint);
/* The same on all ranks together, each of which then reads only a part for the checksum. */
TG_API tg_status tg_checkpoint_open_shared(tg_ranks *ranks, const char *path, tg_checkpoint **out_checkpoint);
TG_API void tg_checkpoint_close(tg_checkpoint *checkpoint);

/* Both last until it is closed. The options give the same target, cuts and batch layout, and so the same
 * bits. The note is "" if there was none. */
TG_API const tg_options *tg_checkpoint_options(const tg_checkpoint *checkpoint);
TG_API const char *tg_checkpoint_note(const tg_checkpoint *checkpoint);
/* So do these, which are NULL if the file has none of that name. */
TG_API const tg_array *tg_checkpoint_weight(const tg_checkpoint *checkpoint, const char *name);
TG_API const tg_array *tg_checkpoint_slot(const tg_checkpoint *checkpoint, const char *weight,
                                          const char *slot);
TG_API const tg_array *tg_checkpoint_attachment(const tg_checkpoint *checkpoint, const char *name);
TG_API const char *tg_checkpoint_metadata(const tg_checkpoint *checkpoint, const char *key);
/* Whether the run left this weight alone, as far as the file tells: others have optimiser state, and it has
 * none. */
TG_API bool tg_checkpoint_shows_frozen(const tg_checkpoint *checkpoint, const tg_model *model,
                                       const char *name);
/* Makes weights of those tensors of an imported model that were weights in the saved run: constants that it
 * trained or loaded, and tied ones that it had apart. It must come before the model's first executor. */
TG_API tg_status tg_checkpoint_prepare_model(const tg_checkpoint *checkpoint, tg_model *model);

/* Gives the executor and its model the weights, optimiser state and progress, under any layout. The
 * hyper-parameters stay the executor's. Weights of other names or shapes, or the state of another kind of
 * optimiser, are TG_INVALID with the difference, and then nothing has changed. */
TG_API tg_status tg_checkpoint_restore(const tg_checkpoint *checkpoint, tg_executor *executor);
/* TG_INVALID, with the difference, if the executor has another network, loss or training data than the run
 * that was saved. Other hyper-parameters, and a layout that gives other bits, get a notice. */
TG_API tg_status tg_checkpoint_compare(const tg_checkpoint *checkpoint, tg_executor *executor);

/* Keeps one checkpoint up to date during a run, writing in the background. Creating it fails if the path
 * cannot be written, or if another checkpointer, in any process, has it. */
typedef struct tg_checkpointer tg_checkpointer;
TG_API tg_status tg_checkpointer_create(const char *path, tg_checkpointer **out_checkpointer);
/* For every rank of an executor, so that all write their parts in the background. Only rank 0 checks and
 * takes the path. Destroy it before the ranks. */
TG_API tg_status tg_checkpointer_create_shared(const tg_ranks *ranks, const char *path,
                                               tg_checkpointer **out_checkpointer);
/* Waits for a write in progress. */
TG_API void tg_checkpointer_destroy(tg_checkpointer *checkpointer);

/* Waits for the last write, copies the state, and starts to write it; the executor is then free for any use.
 * `note` is NULL, or text of the caller's to keep. Weights that are not finite are never written. Over ranks,
 * any but rank 0 may give NULL and leave the writing to others; all then return when the file is on the disk.
 */
TG_API tg_status tg_checkpointer_write(tg_checkpointer *checkpointer, tg_executor *executor,
                                       const char *note);
/* The same, but it returns when the file is on the disk, and so needs no memory for a copy. */
TG_API tg_status tg_checkpointer_write_and_wait(tg_checkpointer *checkpointer, tg_executor *executor,
                                                const char *note);
/* Returns when the last write is on the disk, or with its failure. A failure is returned once, by this call
 * or by those above. On ranks other than 0 it waits only for their own part. */
TG_API tg_status tg_checkpointer_wait(tg_checkpointer *checkpointer);
/* An open file, such as a log, that each later write syncs first, so that it is never behind; or -1. */
TG_API void tg_checkpointer_sync_first(tg_checkpointer *checkpointer, int descriptor);

TG_END_DECLS
#endif
