/* Lines hold only numbers, and a step may last a microsecond, so they are printed without building JSON
 * values. */
#include "cli/log.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli/output.h"
#include "cli/tensorboard.h"

#define LINE_START "{\"step\": "

static const double flush_interval = 0.1;

static tg_status refuse(const cli_log_file *out, tg_status status) {
    return cli_fail(status, "cannot write %s: %s; choose another path or free some space", out->path,
                    strerror(out->error ? out->error : errno));
}

static bool takes_more(const cli_log_file *out) {
    return out->file && !out->error;
}

static void flush(cli_log_file *out) {
    if (!takes_more(out) || (fflush(out->file) == 0 && !ferror(out->file))) return;
    out->error = errno ? errno : EIO;
    cli_note("warning: cannot write %s: %s; the run goes on without its log", out->path,
             strerror(out->error));
}

void cli_log_flush(cli_log *log) {
    flush(&log->lines);
    flush(&log->events);
}

static double seconds_since_1970(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The length of the whole lines at the start of the file that a resumed run keeps. */
static off_t kept_bytes(const char *path, int64_t steps, int64_t evaluated_step) {
    FILE *file = steps > 0 || evaluated_step >= 0 ? fopen(path, "re") : NULL;
    off_t bytes = 0;
    int64_t last = 0;
    char line[256];
    while (file && fgets(line, sizeof line, file) && strchr(line, '\n') &&
           strncmp(line, LINE_START, strlen(LINE_START)) == 0) {
        int64_t step = strtoll(line + strlen(LINE_START), NULL, 10);
        if (step > (strstr(line, "eval_loss") ? evaluated_step : steps)) break;
        last = step;
        bytes += (off_t)strlen(line);
    }
    if (file) fclose(file);
    if (last < steps)
        cli_note("note: %s lacks steps %" PRId64 " to %" PRId64 ", from before the checkpoint", path,
                 last + 1, steps);
    return bytes;
}

static tg_status open_lines(const char *path, int64_t steps, int64_t evaluated_step, cli_log_file *out) {
    if (!(out->path = strdup(path))) return cli_fail_no_memory();
    out->file = fopen(path, "ae");
    struct stat about;
    if (!out->file || fstat(fileno(out->file), &about) != 0) return refuse(out, TG_INVALID);
    if (!S_ISREG(about.st_mode)) return TG_OK;
    return ftruncate(fileno(out->file), kept_bytes(path, steps, evaluated_step)) == 0
               ? TG_OK
               : refuse(out, TG_INVALID);
}

static tg_status open_events(const char *folder, int64_t steps, cli_log_file *out) {
    double now = seconds_since_1970();
    CLI_TRY(tg_folder_make(folder));
    if (!(out->path = cli_tensorboard_path(folder, now))) return cli_fail_no_memory();
    if (!(out->file = fopen(out->path, "wxe"))) return refuse(out, TG_INVALID);
    cli_tensorboard_begin(out->file, now, steps + 1);
    return TG_OK;
}

tg_status cli_log_open(const char *path, const char *events_folder, int64_t steps, int64_t evaluated_step,
                       cli_log *out_log) {
    *out_log = (cli_log){0};
    if (events_folder) CLI_TRY(open_events(events_folder, steps, &out_log->events));
    return path ? open_lines(path, steps, evaluated_step, &out_log->lines) : TG_OK;
}

/* The scalars end with one that has no name. TensorBoard gets only those that are numbers. */
static void write_entry(cli_log *log, int64_t step, const cli_scalar *scalars) {
    double now = seconds_since_1970();
    FILE *lines = takes_more(&log->lines) ? log->lines.file : NULL;
    if (lines) fprintf(lines, LINE_START "%" PRId64, step);
    for (const cli_scalar *scalar = scalars; scalar->name; scalar++) {
        if (lines && isfinite(scalar->value)) fprintf(lines, ", \"%s\": %.9g", scalar->name, scalar->value);
        if (lines && !isfinite(scalar->value)) fprintf(lines, ", \"%s\": null", scalar->name);
        if (takes_more(&log->events) && !isnan(scalar->value))
            cli_tensorboard_write(log->events.file, now, step, scalar);
    }
    if (lines) fprintf(lines, ", \"time\": %.6f}\n", now);
    if (fabs(now - log->flushed) < flush_interval && !(lines && ferror(lines))) return;
    log->flushed = now;
    cli_log_flush(log);
}

void cli_log_step(void *log, const tg_step_report *report) {
    write_entry(log, report->step,
                (const cli_scalar[]){{"loss", (float)report->loss},
                                     {"learning_rate", report->learning_rate},
                                     {"gradient_norm", report->gradient_norm},
                                     {"loss_scale", report->loss_scale},
                                     {0}});
}

void cli_log_evaluation(cli_log *log, int64_t step, int64_t epoch, const tg_metrics *metrics) {
    write_entry(log, step,
                (const cli_scalar[]){{"epoch", (double)epoch},
                                     {"eval_loss", metrics->loss},
                                     {"eval_accuracy", metrics->accuracy},
                                     {0}});
    cli_log_flush(log);
}

/* Gives the first failure. */
static tg_status close_file(cli_log_file *out, tg_status status) {
    if (out->file && fclose(out->file) != 0 && !out->error) out->error = errno;
    if (status == TG_OK && out->error) status = refuse(out, TG_IO_ERROR);
    free(out->path);
    *out = (cli_log_file){0};
    return status;
}

tg_status cli_log_close(cli_log *log) {
    return close_file(&log->events, close_file(&log->lines, TG_OK));
}
