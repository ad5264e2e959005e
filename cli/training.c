#include "cli/training.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli/progress.h"

void cli_describe_metrics(const tg_metrics *metrics, char *text, size_t bytes) {
    if (isnan(metrics->accuracy))
        snprintf(text, bytes, "evaluation loss %.4g", metrics->loss);
    else
        snprintf(text, bytes, "evaluation loss %.4g, accuracy %.2f%%", metrics->loss,
                 100 * metrics->accuracy);
}

/* A resumed run may evaluate a step again for its results, but logs it only once. */
static tg_status evaluate(cli_training *run, int64_t step) {
    cli_history *history = &run->history;
    run->metrics = (tg_metrics)TG_METRICS_INIT;
    CLI_TRY(tg_executor_evaluate(run->evaluator, run->eval_data, &run->metrics));
    run->has_metrics = true;
    int64_t place = step + run->data_lead;
    int64_t epoch = place / run->steps_per_epoch + (place % run->steps_per_epoch > 0);
    char text[128];
    cli_describe_metrics(&run->metrics, text, sizeof text);
    cli_note("epoch %" PRId64 ", step %" PRId64 ": %s", epoch, step, text);
    if (run->best_path && isfinite(run->metrics.loss) && !(run->metrics.loss >= history->best_loss)) {
        CLI_TRY(tg_executor_save_model(run->trainer, run->best_path));
        history->best_loss = run->metrics.loss;
    }
    if (history->evaluated_step == step) return TG_OK;
    history->evaluated_step = step;
    return cli_log_evaluation(&run->log, step, epoch, &run->metrics);
}

/* One call's time runs from the end of the call before, so that it includes the host's share too. */
static tg_status make_steps(cli_training *run, int64_t steps, float *losses, cli_progress *progress) {
    double before = cli_seconds();
    for (int64_t step = tg_executor_steps(run->trainer), end = step + steps; step < end;) {
        tg_status status = tg_executor_train(
            run->trainer, end - step < run->iterations ? end - step : run->iterations, losses);
        double now = cli_seconds();
        int64_t count = tg_executor_steps(run->trainer) - step;
        CLI_TRY(cli_log_steps(&run->log, step, losses, count, now));
        if (count > 0) run->history.last_loss = losses[count - 1];
        CLI_TRY(status);
        step += count;
        double loss_sum = 0;
        for (int64_t i = 0; i < count; i++) loss_sum += losses[i];
        cli_stopwatch_add(&run->watch, now - before, count);
        cli_progress_advance(progress, step, loss_sum, now);
        before = now;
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
    const int64_t first = tg_executor_steps(run->trainer);
    cli_progress progress =
        cli_progress_start(first, run->total_steps, tg_executor_rows_per_step(run->trainer), cli_seconds());
    for (int64_t step = first; step < run->total_steps; step = tg_executor_steps(run->trainer)) {
        if (step > 0 && step + run->data_lead > 0 && steps_to_evaluation(run, step - 1) == 1 &&
            run->history.evaluated_step != step)
            CLI_TRY(evaluate(run, step));
        if (step > first && steps_to_multiple(step - 1, run->checkpoint_every) == 1)
            CLI_TRY(cli_checkpoint_write(&run->checkpoint, run->trainer, &run->history, &run->log));
        int64_t to_event =
            least(steps_to_evaluation(run, step), steps_to_multiple(step, run->checkpoint_every));
        if (cli_profile_steps_left(&run->profile) == 0) CLI_TRY(cli_profile_finish(&run->profile));
        to_event = least(to_event, cli_profile_steps_left(&run->profile));
        CLI_TRY(make_steps(run, least(to_event, run->total_steps - step), losses, &progress));
    }
    return run->evaluator ? evaluate(run, tg_executor_steps(run->trainer)) : TG_OK;
}

tg_status cli_train(cli_training *run) {
    float *losses = calloc((size_t)run->iterations, sizeof *losses);
    tg_status status = losses ? loop(run, losses) : cli_fail_no_memory();
    free(losses);
    cli_progress_finish();
    if (status != TG_OK && status != TG_STOPPED) return status;
    CLI_TRY(cli_checkpoint_write(&run->checkpoint, run->trainer, &run->history, &run->log));
    CLI_TRY(cli_checkpoint_wait(&run->checkpoint));
    return status;
}
