/* The loop of `tegula train`: steps, with the evaluations and checkpoints that fall between them. */
#ifndef TG_CLI_TRAINING_H
#define TG_CLI_TRAINING_H

#include "cli/checkpoint.h"
#include "cli/profile.h"
#include "cli/rescue.h"
#include "cli/resume.h"
#include "cli/stopwatch.h"

typedef struct cli_training {
    /* Set before the loop. The evaluator and the paths may be NULL, and the period 0. */
    const cli_model *model;
    tg_executor *trainer, *evaluator;
    tg_dataset *eval_data;
    int64_t total_steps, iterations;
    int64_t steps_per_epoch;
    int64_t data_lead; /* the place in the data, less the steps made: see tg_progress */
    int64_t eval_every;
    const char *save_path, *best_path;
    cli_log log;
    cli_checkpoint checkpoint;
    cli_history history;
    cli_profile profile;

    int64_t first_step;
    cli_kept interim;   /* the last periodic checkpoint of a run without --checkpoint */
    bool is_spoilt;     /* the weights are not worth keeping */
    bool has_lost_best; /* their file could not be written */
    tg_status setback;  /* the first failure, which the command ends with */
    char setback_message[4096];

    bool has_metrics;
    tg_metrics metrics;
    cli_stopwatch watch;
} cli_training;

/* Trains until `total_steps`, TG_STOPPED, or a failure that it cannot go on after. cli/ending.h does the
 * rest. */
tg_status cli_train(cli_training *run);

/* Writes one if the run has a file for it, in the background unless it `waits`. */
tg_status cli_training_checkpoint(cli_training *run, bool waits);

/* cli_rescue, beside the first file that the run has of --save, --save-best and --checkpoint. */
tg_status cli_training_rescue(cli_training *run, cli_kept *out_kept);
/* Removes the interim file, if there is one. */
void cli_training_drop_interim(cli_training *run);

/* Gives whether the status is TG_OK. The first failure becomes the setback, and later ones are warnings. */
bool cli_training_bear(cli_training *run, tg_status status);

void cli_describe_metrics(const tg_metrics *metrics, char *text, size_t bytes);

#endif
