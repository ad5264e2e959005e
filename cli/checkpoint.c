#include "cli/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

#include "cli/ranks.h"
#include "cli/stop.h"
#include "cli/stopwatch.h"

#define FIELD(name) offsetof(cli_checkpoint_settings, name)

enum { USUAL_PERIOD_SECONDS = 600, LONGEST_STRIDE = 1 << 20 };

const cli_flag cli_checkpoint_flags[] = {
    {"--checkpoint", "FILE", CLI_TEXT, FIELD(path),
     .help = "write the run's whole state as it goes, at the end, and on a signal, which then exits 75"},
    {"--checkpoint-every", "STEPS|TIME", CLI_TEXT, FIELD(every),
     .help = "how often: in steps, or a time such as 30s or 1h (default 10m)"},
    {"--resume", NULL, CLI_SWITCH, FIELD(resume),
     .help =
         "go on from the checkpoint, with its settings as the defaults, or start afresh if there is none"},
    {"--overwrite", NULL, CLI_SWITCH, FIELD(overwrite),
     .help = "allow an existing checkpoint to be replaced"},
    {"--time-limit", "TIME", CLI_TEXT, FIELD(time_limit),
     .help = "stop as on a signal after this long: 90s, 30m, 1.5h or HH:MM:SS"},
    {0},
};

static tg_status read_period(const char *text, cli_checkpoint *checkpoint) {
    double steps = 0;
    bool is_steps = text && cli_read_real(text, &steps);
    checkpoint->clock = (cli_checkpoint_clock){
        .period = is_steps ? 0 : USUAL_PERIOD_SECONDS, .written = cli_seconds(), .stride = 1};
    if (is_steps ? steps < 1 || steps >= 0x1p63 || steps != floor(steps)
                 : text && !cli_read_duration(text, &checkpoint->clock.period))
        return cli_fail(
            TG_INVALID,
            "--checkpoint-every takes a number of steps from 1, or a time such as 30s or 1h, not '%s'", text);
    checkpoint->every_steps = is_steps ? (int64_t)steps : 0;
    return TG_OK;
}

/* An empty file, as mktemp makes, holds no run. */
static tg_status take_file(const cli_checkpoint_settings *asked, cli_checkpoint *checkpoint) {
    CLI_TRY(tg_checkpointer_create_shared(cli_ranks(), asked->path, &checkpoint->writer));
    struct stat about = {0};
    bool exists = stat(asked->path, &about) == 0 || errno != ENOENT;
    if (!asked->resume) {
        checkpoint->replaces = about.st_size > 0;
        if (checkpoint->replaces && !asked->overwrite && cli_is_first_rank())
            return cli_fail(TG_INVALID,
                            "%s exists; give --resume to go on from it, or --overwrite to replace it",
                            asked->path);
        return tg_ranks_any(cli_ranks(), &checkpoint->replaces);
    }
    CLI_TRY(tg_ranks_compare(cli_ranks(), "the checkpoint to resume from, which all must be able to read",
                             exists ? asked->path : "no such file"));
    if (exists) return tg_checkpoint_open_shared(cli_ranks(), asked->path, &checkpoint->resumed);
    cli_note("note: %s does not exist, so the run starts afresh", asked->path);
    return TG_OK;
}

tg_status cli_checkpoint_open(const cli_checkpoint_settings *asked, bool saves_weights,
                              cli_checkpoint *checkpoint) {
    if (!asked->path && ((asked->every && !saves_weights) || asked->resume || asked->time_limit))
        return cli_fail(TG_INVALID, "%s needs --checkpoint FILE",
                        asked->resume       ? "--resume"
                        : asked->time_limit ? "--time-limit"
                                            : "--checkpoint-every");
    if (asked->resume && asked->overwrite)
        return cli_fail(TG_INVALID, "give --resume or --overwrite, not both");
    if (asked->path || saves_weights) CLI_TRY(read_period(asked->every, checkpoint));
    if (!asked->path) return TG_OK;
    double seconds = 0;
    if (asked->time_limit && !cli_read_duration(asked->time_limit, &seconds))
        return cli_fail(TG_INVALID, "--time-limit takes a time such as 90s, 30m, 1.5h or HH:MM:SS, not '%s'",
                        asked->time_limit);
    cli_stop_catch(seconds);
    checkpoint->path = asked->path;
    return take_file(asked, checkpoint);
}

void cli_checkpoint_close(cli_checkpoint *checkpoint) {
    tg_checkpoint_close(checkpoint->resumed);
    tg_checkpointer_destroy(checkpoint->writer);
    checkpoint->resumed = NULL;
    checkpoint->writer = NULL;
}

tg_status cli_checkpoint_accept(cli_checkpoint *checkpoint, tg_executor *trainer) {
    if (!checkpoint->resumed) return TG_OK;
    CLI_TRY(tg_checkpoint_compare(checkpoint->resumed, trainer));
    cli_note("resuming from %s after step %" PRId64, checkpoint->path, tg_executor_steps(trainer));
    tg_checkpoint_close(checkpoint->resumed);
    checkpoint->resumed = NULL;
    return TG_OK;
}

/* The stride settles where looks are a small part of the period apart, and at most a second or two. */
tg_status cli_checkpoint_is_due(cli_checkpoint *checkpoint, int64_t step, double now, bool *out_is_due) {
    cli_checkpoint_clock *clock = &checkpoint->clock;
    *out_is_due = false;
    if (clock->period == 0 || step < clock->next_look) return TG_OK;
    *out_is_due = now - clock->written >= clock->period;
    if (!cli_ranks()) return TG_OK;
    bool is_seldom = now - clock->looked > fmin(1, clock->period / 8);
    CLI_TRY(tg_ranks_any(cli_ranks(), out_is_due));
    CLI_TRY(tg_ranks_any(cli_ranks(), &is_seldom));
    if (is_seldom && clock->stride > 1) clock->stride /= 2;
    if (!is_seldom && clock->stride < LONGEST_STRIDE) clock->stride *= 2;
    clock->looked = now;
    clock->next_look = step + clock->stride;
    return TG_OK;
}

tg_status cli_checkpoint_write(cli_checkpoint *checkpoint, tg_executor *trainer, const char *note,
                               cli_log *log, bool waits) {
    if (!checkpoint->path) return TG_OK;
    cli_log_flush(log);
    tg_checkpointer_sync_first(checkpoint->writer, log->lines.file ? fileno(log->lines.file) : -1);
    tg_status status =
        (waits ? tg_checkpointer_write_and_wait : tg_checkpointer_write)(checkpoint->writer, trainer, note);
    checkpoint->clock.written = cli_seconds();
    return status;
}

tg_status cli_checkpoint_wait(const cli_checkpoint *checkpoint) {
    return checkpoint->writer ? tg_ranks_agree(cli_ranks(), tg_checkpointer_wait(checkpoint->writer), NULL)
                              : TG_OK;
}
