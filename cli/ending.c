#include "cli/ending.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli/stop.h"

static cli_kept kept_in(const cli_training *run, const char *path, bool is_checkpoint) {
    cli_kept kept = {.is_checkpoint = is_checkpoint, .steps = tg_executor_steps(run->trainer)};
    snprintf(kept.path, sizeof kept.path, "%s", path);
    return kept;
}

static bool has_trained(const cli_training *run) {
    return tg_executor_steps(run->trainer) > run->first_step;
}

/* A run that has made no step does not take the place of another's checkpoint. */
static void write_last_checkpoint(cli_training *run, tg_status status, cli_kept *kept) {
    if (!run->checkpoint.path ||
        (status != TG_OK && !has_trained(run) && (status != TG_STOPPED || run->checkpoint.replaces)))
        return;
    cli_training_bear(run, cli_checkpoint_wait(&run->checkpoint));
    status = cli_training_checkpoint(run, true);
    if (status == TG_FAILED) run->is_spoilt = true;
    if (cli_training_bear(run, status)) *kept = kept_in(run, run->checkpoint.path, true);
}

static void save_model(cli_training *run, const char *path, cli_kept *kept) {
    /* The last step may spoil the weights though its loss was finite. Over ranks each would fetch them all.
     */
    tg_status status = has_trained(run) && !cli_ranks() ? tg_executor_check_finite(run->trainer) : TG_OK;
    if (status == TG_FAILED) run->is_spoilt = true;
    if (status == TG_OK) status = tg_executor_save_model(run->trainer, path);
    if (cli_training_bear(run, status) && !kept->path[0]) *kept = kept_in(run, path, false);
}

static bool can_keep(const cli_training *run) {
    return !run->is_spoilt && !tg_ranks_are_broken(cli_ranks());
}

cli_kept cli_end_training(cli_training *run, tg_status status) {
    const char *save = run->save_path;
    cli_kept kept = {0};
    if (status != TG_STOPPED) cli_training_bear(run, status);
    bool is_complete = status != TG_STOPPED && tg_executor_steps(run->trainer) >= run->total_steps;
    if (can_keep(run)) write_last_checkpoint(run, status, &kept);
    if (can_keep(run) && is_complete && save) save_model(run, save, &kept);
    bool lacks_file = status != TG_OK || save || run->checkpoint.path || run->has_lost_best;
    if (can_keep(run) && !kept.path[0] && lacks_file && has_trained(run))
        cli_training_bear(run, cli_training_rescue(run, &kept));
    if (kept.path[0] || (can_keep(run) && !lacks_file)) cli_training_drop_interim(run);
    if (run->interim.path[0]) kept = run->interim;
    /* A write that is still going on syncs the log, so it must end first. */
    cli_checkpoint_close(&run->checkpoint);
    tg_status log_status = cli_log_close(&run->log);
    if (status == TG_STOPPED)
        cli_clear_error();
    else
        cli_training_bear(run, log_status);
    if (status == TG_OK || status == TG_STOPPED) cli_training_bear(run, cli_profile_finish(&run->profile));
    if (status == TG_OK && run->has_metrics && !isfinite(run->metrics.loss))
        cli_training_bear(
            run,
            cli_fail(TG_FAILED,
                     "the evaluation loss is %s; look for very large values in its data and in the weights",
                     isnan(run->metrics.loss) ? "NaN" : "infinite"));
    return kept;
}

tg_status cli_ending_status(const cli_training *run, tg_status status, const cli_kept *kept) {
    if (status == TG_OK && run->setback == TG_OK) return TG_OK;
    int64_t steps = tg_executor_steps(run->trainer);
    char where[2 * PATH_MAX + 128] = "";
    char extent[64] = "so far";
    if (kept->steps < steps) snprintf(extent, sizeof extent, "up to step %" PRId64, kept->steps);
    if (kept->path[0] && status == TG_OK && kept->steps == steps)
        snprintf(where, sizeof where, ". The training is complete, and is in %s", kept->path);
    else if (kept->path[0])
        snprintf(where, sizeof where, ". The training %s is in %s; give %s %s%s to go on", extent, kept->path,
                 kept->is_checkpoint ? "--checkpoint" : "--load", kept->path,
                 kept->is_checkpoint ? " --resume" : "");
    if (run->setback != TG_OK && status != TG_STOPPED)
        return cli_fail(run->setback, "%s%s", run->setback_message, where);
    if (run->setback != TG_OK) cli_note("warning: %s", run->setback_message);
    /* 75 tells a scheduler that the same command would go on. */
    bool can_go_on = run->checkpoint.path
                         ? run->setback == TG_OK || strcmp(kept->path, run->checkpoint.path) == 0
                         : (kept->path[0] && kept->steps == steps) || !has_trained(run);
    return cli_fail(can_go_on ? TG_STOPPED : TG_IO_ERROR, "stopped by %s after step %" PRId64 "%s",
                    cli_stop_cause() ? cli_stop_cause() : "another rank's signal or time limit", steps,
                    where);
}
