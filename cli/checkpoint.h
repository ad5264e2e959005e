/* A training run's checkpoint: the flags, resuming from it, and writing it. */
#ifndef TG_CLI_CHECKPOINT_H
#define TG_CLI_CHECKPOINT_H

#include "cli/flags.h"
#include "cli/log.h"
#include "tegula/checkpoint.h"

typedef struct cli_checkpoint_settings {
    const char *path, *every, *time_limit;
    bool resume, overwrite;
} cli_checkpoint_settings;

extern const cli_flag cli_checkpoint_flags[]; /* --checkpoint --checkpoint-every --resume ... */

/* When the next checkpoint is due by the clock. Ranks must agree on that, so they look only every `stride`
 * steps. */
typedef struct cli_checkpoint_clock {
    double period; /* in seconds; 0: never */
    double written, looked;
    int64_t next_look, stride;
} cli_checkpoint_clock;

/* It starts as {0}. Every call accepts one without a path, and then writes nothing. */
typedef struct cli_checkpoint {
    const char *path;
    tg_checkpointer *writer;
    tg_checkpoint *resumed; /* NULL when the run starts afresh */
    bool replaces;          /* the file of another run */
    int64_t every_steps;    /* 0: by the clock */
    cli_checkpoint_clock clock;
} cli_checkpoint;

/* Takes the file for this run, reads it if resuming, and starts to catch signals. A run that has none, but
 * `saves_weights`, gets the period alone. */
tg_status cli_checkpoint_open(const cli_checkpoint_settings *asked, bool saves_weights,
                              cli_checkpoint *checkpoint);
void cli_checkpoint_close(cli_checkpoint *checkpoint);

/* Comes after the trainer is restored and given its data. It lets go of the file that was read, and of the
 * options that pointed into it. */
tg_status cli_checkpoint_accept(cli_checkpoint *checkpoint, tg_executor *trainer);

/* Whether the clock asks for one after this step. Every rank must ask at the same steps. */
tg_status cli_checkpoint_is_due(cli_checkpoint *checkpoint, int64_t step, double now, bool *out_is_due);

/* The log is flushed first, so that it holds every step that the checkpoint does. */
tg_status cli_checkpoint_write(cli_checkpoint *checkpoint, tg_executor *trainer, const char *note,
                               cli_log *log, bool waits);
tg_status cli_checkpoint_wait(const cli_checkpoint *checkpoint);

#endif
