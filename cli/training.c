#include "cli/training.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/progress.h"
#include "cli/ranks.h"

void cli_describe_metrics(const tg_metrics *metrics, char *text, size_t bytes) {
    if (isnan(metrics->accuracy))
        snprintf(text, bytes, "evaluation loss %.4g", metrics->loss);
    else
        snprintf(text, bytes, "evaluation loss %.4g, accuracy %.2f%%", metrics->loss,
                 100 * metrics->accuracy);
}

bool cli_training_bear(cli_training *run, tg_status status) {
    if (status == TG_OK) return true;
    if (run->setback == TG_OK) {
        run->setback = status;
        snprintf(run->setback_message, sizeof run->setback_message, "%s", cli_error());
    } else if (strcmp(run->setback_message, cli_error()) != 0) {
        cli_note("warning: %s", cli_error());
    }
    cli_clear_error();
    return false;
}

/* A file that is written on the side never ends the run. */
static bool go_on_after(cli_training *run, tg_status status) {
    if (status != TG_OK && run->setback == TG_OK) cli_note("warning: %s; the run goes on", cli_error());
    return cli_training_bear(run, status == TG_INVALID ? TG_IO_ERROR : status);
}

tg_status cli_training_checkpoint(cli_training *run, bool waits) {
    char *note = cli_note_of_run(&run->history, run->model);
    tg_status status = note ? cli_checkpoint_write(&run->checkpoint, run->trainer, note, &run->log, waits)
                            : cli_fail_no_memory();
    free(note);
    if (status == TG_FAILED) run->is_spoilt = true;
    return status;
}

tg_status cli_training_rescue(cli_training *run, cli_kept *out_kept) {
    const char *weights_path = run->save_path ? run->save_path : run->best_path;
    if (!weights_path && !run->checkpoint.path) return TG_OK;
    char *note = cli_note_of_run(&run->history, run->model);
    cli_log_flush(&run->log);
    tg_status status = cli_rescue(run->trainer, note, weights_path ? weights_path : run->checkpoint.path,
                                  weights_path != NULL, out_kept);
    free(note);
    if (status == TG_FAILED) run->is_spoilt = true;
    return status;
}

void cli_training_drop_interim(cli_training *run) {
    if (run->interim.path[0] && cli_is_first_rank()) unlink(run->interim.path);
    run->interim.path[0] = '\0';
}

/* A divergence or SIGKILL leaves no weights to keep, so an earlier state must be on the disk already. Nobody
 * asked for this file, so a failure to write it is only a warning. */
static tg_status write_interim(cli_training *run) {
    cli_kept newer = {0};
    tg_status status = cli_training_rescue(run, &newer);
    run->checkpoint.clock.written = cli_seconds();
    if (status == TG_OK) {
        cli_training_drop_interim(run);
        run->interim = newer;
    }
    if (status == TG_OK || run->is_spoilt || tg_ranks_are_broken(cli_ranks())) return status;
    cli_note("warning: %s; the run goes on", cli_error());
    cli_clear_error();
    return TG_OK;
}

static tg_status check_eval_files(const cli_training *run) {
    return tg_ranks_agree(cli_ranks(), tg_dataset_check_files(run->eval_data), NULL);
}

/* A resumed run may evaluate a step again for its results, but logs it only once. */
static tg_status evaluate(cli_training *run, int64_t step) {
    cli_history *history = &run->history;
    run->metrics = (tg_metrics)TG_METRICS_INIT;
    CLI_TRY(check_eval_files(run));
    CLI_TRY(tg_executor_evaluate(run->evaluator, run->eval_data, &run->metrics));
    CLI_TRY(check_eval_files(run));
    run->has_metrics = true;
    int64_t place = step + run->data_lead;
    int64_t epoch = place / run->steps_per_epoch + (place % run->steps_per_epoch > 0);
    char text[128];
    cli_describe_metrics(&run->metrics, text, sizeof text);
    cli_note("epoch %" PRId64 ", step %" PRId64 ": %s", epoch, step, text);
    if (run->best_path && isfinite(run->metrics.loss) && !(run->metrics.loss >= history->best_loss)) {
        run->has_lost_best = !go_on_after(run, tg_executor_save_model(run->trainer, run->best_path));
        if (!run->has_lost_best) history->best_loss = run->metrics.loss;
    }
    if (history->evaluated_step == step) return TG_OK;
    history->evaluated_step = step;
    cli_log_evaluation(&run->log, step, epoch, &run->metrics);
    return TG_OK;
}

/* One call's time runs from the end of the call before, so that it includes the host's share too. It ends
 * early when the clock asks for a checkpoint. */
static tg_status make_steps(cli_training *run, int64_t steps, float *losses, cli_progress *progress,
                            bool *out_is_due) {
    *out_is_due = false;
    double before = cli_seconds();
    for (int64_t step = tg_executor_steps(run->trainer), end = step + steps; step < end && !*out_is_due;) {
        tg_status status = tg_executor_train(
            run->trainer, end - step < run->iterations ? end - step : run->iterations, losses);
        double now = cli_seconds();
        int64_t count = tg_executor_steps(run->trainer) - step;
        if (count > 0) run->history.last_loss = losses[count - 1];
        run->is_spoilt = status == TG_FAILED;
        CLI_TRY(status);
        step += count;
        double loss_sum = 0;
        for (int64_t i = 0; i < count; i++) loss_sum += losses[i];
        cli_stopwatch_add(&run->watch, now - before, count);
        cli_progress_advance(progress, step, loss_sum, now);
        before = now;
        CLI_TRY(cli_checkpoint_is_due(&run->checkpoint, step, now, out_is_due));
    }
    return TG_OK;
}

/* From 1 to the period; a period of 0 never comes. */
static int64_t steps_to_multiple(int64_t step, int64_t period) {
    return period ? period - step % period : INT64_MAX;
}

static int64_t steps_to_evaluation(const cli_training *run, int64_t step) {
    if (!run->evaluator || run->eval_every) return steps_to_multiple(step, run->eval_every);
    return steps_to_multiple(step + run->data_lead, run->steps_per_epoch);
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* An evaluation comes before its step's checkpoint, so only one that a stop has cut short is made on
 * resuming. */
static tg_status loop(cli_training *run, float *losses) {
    const int64_t first = run->first_step;
    bool is_due = false;
    cli_progress progress =
        cli_progress_start(first, run->total_steps, tg_executor_rows_per_step(run->trainer), cli_seconds());
    for (int64_t step = first; step < run->total_steps; step = tg_executor_steps(run->trainer)) {
        if (step > 0 && step + run->data_lead > 0 && steps_to_evaluation(run, step - 1) == 1 &&
            run->history.evaluated_step != step)
            CLI_TRY(evaluate(run, step));
        if (is_due || (step > first && steps_to_multiple(step - 1, run->checkpoint.every_steps) == 1))
            CLI_TRY(run->checkpoint.path ? cli_training_checkpoint(run, false) : write_interim(run));
        int64_t to_event =
            least(steps_to_evaluation(run, step), steps_to_multiple(step, run->checkpoint.every_steps));
        if (cli_profile_steps_left(&run->profile) == 0) go_on_after(run, cli_profile_finish(&run->profile));
        to_event = least(to_event, cli_profile_steps_left(&run->profile));
        CLI_TRY(make_steps(run, least(to_event, run->total_steps - step), losses, &progress, &is_due));
    }
    return run->evaluator ? evaluate(run, tg_executor_steps(run->trainer)) : TG_OK;
}

tg_status cli_train(cli_training *run) {
    run->first_step = tg_executor_steps(run->trainer);
    float *losses = calloc((size_t)run->iterations, sizeof *losses);
    tg_status status = losses ? loop(run, losses) : cli_fail_no_memory();
    free(losses);
    cli_progress_finish();
    return status;
}
