#include "cli/target_runs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/setup.h"
#include "tegula/activity.h"

enum { LONGEST_NAME = 60 };

typedef struct settings {
    cli_setup setup;
    double step_ms;
    int64_t iterations, nodes;
    int mode;
} settings;

static const cli_flag flags[] = {
    {"--step-ms", "MS", CLI_POSITIVE, offsetof(settings, step_ms), .help = ""},
    {"--mode", "train|eval|run", CLI_CHOICE, offsetof(settings, mode), .help = ""},
    {"--iterations", "D", CLI_INTEGER, offsetof(settings, iterations), "", 1, CLI_MOST_ITERATIONS},
    {"--nodes", "N", CLI_INTEGER, offsetof(settings, nodes), "", 1, CLI_MOST_DEVICES},
    {0},
};

static const cli_command row_command = {
    .name = "target",
    .groups = (const cli_group[]){{NULL, flags, 0},
                                  {NULL, cli_model_flags, offsetof(settings, setup)},
                                  {NULL, cli_objective_flags, offsetof(settings, setup)},
                                  {NULL, cli_optimizer_flags, offsetof(settings, setup)},
                                  {NULL, cli_batch_flags, offsetof(settings, setup)},
                                  {NULL, cli_pipeline_flags, offsetof(settings, setup)},
                                  {NULL, cli_worker_flags, offsetof(settings, setup)},
                                  {0}},
    .settings_bytes = sizeof(settings),
};

typedef struct reader {
    const char *path;
    int32_t set;
    tg_runs *runs;
    int64_t count;
} reader;

/* A column's name is a flag's, with or without the dashes in front, and with underscores or dashes inside. */
static tg_status find_column(const char *column, const cli_flag **out_flag) {
    char name[LONGEST_NAME + 3];
    snprintf(name, sizeof name, "--%s", column + strspn(column, "-"));
    for (char *at = name; (at = strchr(at, '_'));) *at = '-';
    cli_guess guess = {.typed = name};
    for (const cli_group *group = row_command.groups; group->flags; group++)
        for (*out_flag = group->flags; (*out_flag)->name; ++*out_flag) {
            if (strcmp((*out_flag)->name, name) == 0) return TG_OK;
            cli_guess_offer(&guess, (*out_flag)->name);
        }
    if (guess.best)
        return cli_fail(TG_INVALID, "there is no column '%s'; did you mean %s?", column, guess.best + 2);
    return cli_fail(TG_INVALID,
                    "there is no column '%s'; the columns are model, step_ms, and the flags of 'tegula plan' "
                    "for the model and its layout",
                    column);
}

/* Leaves NULL for a cell that is empty, or that turns a switch off. */
static tg_status write_argument(const char *column, const char *cell, char **out_argument) {
    const cli_flag *flag = NULL;
    CLI_TRY(find_column(column, &flag));
    bool is_switch = flag->kind == CLI_SWITCH;
    if (!cell[0] || (is_switch && cli_find_choice("0|no|false", cell) >= 0)) return TG_OK;
    if (is_switch && cli_find_choice("1|yes|true", cell) < 0)
        return cli_fail(TG_INVALID, "%s takes true or false, not '%s'", column, cell);
    size_t bytes = strlen(flag->name) + strlen(cell) + 2;
    if (!(*out_argument = malloc(bytes))) return cli_fail_no_memory();
    snprintf(*out_argument, bytes, "%s%s%s", flag->name, is_switch ? "" : "=", is_switch ? "" : cell);
    return TG_OK;
}

static tg_status add_run(const reader *self, const char *model_name, const cli_call *call) {
    settings *asked = call->settings;
    if (!model_name[0] || asked->step_ms == 0)
        return cli_fail(TG_INVALID, "it has no %s; give every run one, in a column of that name",
                        model_name[0] ? "step_ms" : "model");
    asked->setup.loads_lazily = true;
    tg_plan_options options;
    tg_plan_options_init(&options);
    if (asked->iterations) options.iterations = asked->iterations;
    if (asked->nodes) options.nodes = (int32_t)asked->nodes;
    cli_model model;
    tg_status status = cli_open_model(call, &asked->setup, model_name, (tg_mode)asked->mode, &model);
    if (status == TG_OK)
        status =
            tg_runs_add(self->runs, model.model, &model.options, &options, self->set, asked->step_ms / 1e3);
    cli_close_model(&model);
    return status;
}

static tg_status take_row(void *context, int64_t row, int32_t column_count, const char *const *names,
                          const char *const *cells) {
    reader *self = context;
    tg_activity_show("compiling the runs of a file, at", ++self->count, 0);
    char **arguments = calloc((size_t)column_count, sizeof *arguments);
    if (!arguments) return cli_fail_no_memory();
    const char *model = "";
    int count = 0;
    tg_status status = TG_OK;
    for (int32_t c = 0; status == TG_OK && c < column_count; c++) {
        if (strcmp(names[c], "model") == 0)
            model = cells[c];
        else
            status = write_argument(names[c], cells[c], &arguments[count]);
        count += arguments[count] != NULL;
    }
    cli_call call = {0};
    if (status == TG_OK) status = cli_parse(&row_command, count, arguments, &call);
    if (status == TG_OK) status = add_run(self, model, &call);
    cli_release(&row_command, &call);
    for (int a = 0; a < count; a++) free(arguments[a]);
    free(arguments);
    return status == TG_OK ? TG_OK
                           : cli_fail(status, "%s, row %" PRId64 ": %s", self->path, row, cli_error());
}

tg_status cli_read_runs(const char *path, int32_t set, tg_runs *runs) {
    reader self = {path, set, runs, 0};
    CLI_TRY(tg_runs_read_table(path, take_row, &self));
    return self.count ? TG_OK : cli_fail(TG_INVALID, "%s has a header and no runs; add a row for each", path);
}
