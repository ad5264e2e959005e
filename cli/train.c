/* tegula train: checks everything that could go wrong, then runs the loop, evaluates and saves. */
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "cli/bus_error.h"
#include "cli/data.h"
#include "cli/ending.h"
#include "cli/help.h"
#include "cli/paths.h"
#include "cli/stop.h"

enum { SYNTHETIC_EPOCH_STEPS = 100 };

typedef struct settings {
    cli_setup setup;
    cli_list data, eval;
    cli_table table;
    cli_tokens tokens;
    int64_t epochs, steps, iterations, eval_every;
    bool no_shuffle;
    const char *save, *save_best, *log, *tensorboard;
    cli_checkpoint_settings checkpoint;
    cli_profile profile;
} settings;

static const cli_flag data_flags[] = {
    {"--data", "[NAME=]FILE|DIR|synthetic", CLI_LIST, offsetof(settings, data), .help = CLI_DATA_HELP},
    {"--eval", "[NAME=]FILE|DIR|synthetic", CLI_LIST, offsetof(settings, eval),
     .help = "data to evaluate after each epoch and at the end; repeatable (default: a folder's test files)"},
    {"--eval-every", "STEPS", CLI_INTEGER, offsetof(settings, eval_every),
     "evaluate this often, and not after each epoch", 1, 0},
    {"--no-shuffle", NULL, CLI_SWITCH, offsetof(settings, no_shuffle), .help = "take the rows in order"},
    {0},
};

static const cli_flag length_flags[] = {
    {"--epochs", "N", CLI_INTEGER, offsetof(settings, epochs),
     .help =
         "passes over the data since the start of the run (default 1); for synthetic data, 100 steps each"},
    {"--steps", "N", CLI_INTEGER, offsetof(settings, steps), .help = "updates, in place of --epochs"},
    {"--iterations", "D", CLI_INTEGER, offsetof(settings, iterations),
     "steps per return to the host (default 1); the results do not depend on it", 1, CLI_MOST_ITERATIONS},
    {0},
};

static const cli_flag file_flags[] = {
    {"--save", "FILE", CLI_ONE_TEXT, offsetof(settings, save),
     .help = "write the trained weights (.safetensors or .npz) or the whole model (.onnx)"},
    {"--save-best", "FILE", CLI_TEXT, offsetof(settings, save_best),
     .help = "the same, each time that the evaluation loss is the lowest so far"},
    {"--log", "FILE", CLI_TEXT, offsetof(settings, log),
     .help = "write each step and evaluation as a line of JSON"},
    {"--tensorboard", "DIR", CLI_TEXT, offsetof(settings, tensorboard),
     .help = "write the same as TensorBoard's events, in a new file there"},
    {0},
};

static const cli_term keys[] = {
    {"steps", "made since the start of the run"},
    {"loss", "of the last step"},
    {"step_ms", "the steady-state wall time of a step, streams included"},
    {"compile_ms", "the time to compile"},
    {"rows_per_step, rows_per_second", "over all replicas"},
    {"matmul_method", "how large matrix products multiply: f32, int16, bf16 or amx-bf16"},
    {"exchanged_bytes", "between tiles, in all the steps of this command"},
    {"eval_loss, eval_accuracy",
     "of the last evaluation, if there was one. The accuracy is from 0 to 1, or null without classes"},
    {"kept_in", "the file with the training so far, if the run was stopped; or null"},
    {0},
};

static void set_defaults(void *memory) {
    settings *asked = memory;
    asked->epochs = 1;
    asked->steps = -1;
    asked->iterations = 1;
}

typedef struct training {
    const settings *asked;
    cli_model model;
    cli_earlier_run earlier;
    tg_dataset *data;
    bool has_guessed_classes; /* they are the evaluation table's, sorted */
    double compile_seconds;
    cli_training loop;
    const char *matmul_method;
} training;

static tg_status check_paths(const settings *asked, const char *model) {
    bool overwrites = asked->checkpoint.overwrite;
    const cli_written written[] = {
        {"--log", asked->log, .may_replace_checkpoint = overwrites},
        {"--checkpoint", asked->checkpoint.path, .may_replace_load = true, .may_replace_checkpoint = true},
        {"--save", asked->save, .may_replace_model = true, .may_replace_load = true,
         .may_replace_checkpoint = overwrites},
        {"--save-best", asked->save_best, .may_replace_model = true, .may_replace_load = true,
         .may_replace_checkpoint = overwrites},
        {0}};
    CLI_TRY(cli_check_paths(written, &(cli_read){model, &asked->setup, &asked->data, &asked->eval,
                                                 .tokens = &asked->tokens.training,
                                                 .eval_tokens = &asked->tokens.eval}));
    if (!cli_is_first_rank()) return TG_OK;
    if (asked->save_best) CLI_TRY(tg_model_check_path(asked->save_best));
    return asked->save ? tg_model_check_path(asked->save) : TG_OK;
}

static tg_status check_flags(const cli_call *call) {
    const settings *asked = call->settings;
    if (cli_given(call, "--epochs") && cli_given(call, "--steps"))
        return cli_fail(TG_INVALID, "give --epochs or --steps, not both");
    const cli_tokens *tokens = &asked->tokens;
    if (asked->data.count && tokens->training.count)
        return cli_fail(TG_INVALID, "give --data or --tokens, not both");
    if (asked->eval.count && tokens->eval.count)
        return cli_fail(TG_INVALID, "give --eval or --eval-tokens, not both");
    if ((tokens->type || tokens->context) && !tokens->training.count && !tokens->eval.count)
        return cli_fail(TG_INVALID, "%s is for --tokens; leave it out",
                        tokens->type ? "--token-type" : "--context");
    if (asked->data.count == 0 && tokens->training.count == 0 && asked->steps != 0)
        return cli_fail(TG_INVALID,
                        "train needs --data FILE, or --data synthetic for random data, or --tokens FILE");
    return check_paths(asked, call->operand);
}

static tg_status read_data(training *run) {
    const settings *asked = run->asked;
    const cli_tokens *tokens = &asked->tokens;
    cli_list eval = asked->eval.count || tokens->eval.count
                        ? asked->eval
                        : cli_folder_with_half(&asked->data, TG_FOLDER_EVALUATION);
    if (eval.count == 0 && tokens->eval.count == 0 && (asked->eval_every || asked->save_best))
        return cli_fail(TG_INVALID, "%s needs --eval FILE",
                        asked->eval_every ? "--eval-every" : "--save-best");
    tg_model *model = run->model.model;
    CLI_TRY(cli_read_data(&asked->data, TG_FOLDER_TRAINING, &asked->table, model, &run->data));
    bool knew_classes = tg_model_metadata(model, TG_METADATA_CLASSES) != NULL;
    CLI_TRY(cli_read_data(&eval, TG_FOLDER_EVALUATION, &asked->table, model, &run->loop.eval_data));
    if (tokens->training.count)
        CLI_TRY(cli_read_tokens("--tokens", &tokens->training, tokens, model, &run->data));
    if (tokens->eval.count)
        CLI_TRY(cli_read_tokens("--eval-tokens", &tokens->eval, tokens, model, &run->loop.eval_data));
    cli_bus_error_watch(run->data, run->loop.eval_data);
    CLI_TRY(cli_check_table_flags(&asked->table, run->data, run->loop.eval_data));
    run->has_guessed_classes = !knew_classes && tg_model_metadata(model, TG_METADATA_CLASSES);
    if (run->data && run->has_guessed_classes)
        return cli_fail(TG_INVALID, "the labels of --eval are names, and those of --data are not; list the "
                                    "names in the order of their numbers with --classes");
    return TG_OK;
}

static tg_status compile(training *run) {
    double start = cli_seconds();
    tg_options options = run->model.options;
    CLI_TRY(tg_executor_create(run->model.model, &options, run->data ? run->data : run->loop.eval_data,
                               &run->loop.trainer));
    options.mode = TG_MODE_EVALUATION;
    if (run->loop.eval_data || run->asked->eval.count)
        CLI_TRY(tg_executor_create(run->model.model, &options,
                                   run->loop.eval_data ? run->loop.eval_data : run->data,
                                   &run->loop.evaluator));
    run->compile_seconds = cli_seconds() - start;
    return TG_OK;
}

/* Sorted names have the numbers that they had in training only if none is absent. */
static tg_status check_guessed_classes(const training *run) {
    if (!run->has_guessed_classes) return TG_OK;
    json_t *names = json_loads(tg_model_metadata(run->model.model, TG_METADATA_CLASSES), 0, NULL);
    int64_t count = (int64_t)json_array_size(names);
    json_decref(names);
    int64_t own = tg_executor_class_count(run->loop.evaluator);
    if (count >= own) return TG_OK;
    return cli_fail(TG_INVALID,
                    "the table of --eval has %" PRId64 " of the model's %" PRId64
                    " classes, and the weights do not say which; list the names in the order of their "
                    "numbers with --classes",
                    count, own);
}

static tg_status start_streams(training *run) {
    const settings *asked = run->asked;
    if (run->loop.evaluator && !run->loop.eval_data)
        CLI_TRY(tg_executor_synthetic_data(run->loop.evaluator, &run->loop.eval_data));
    if (run->loop.evaluator) CLI_TRY(tg_executor_check_data(run->loop.evaluator, run->loop.eval_data));
    CLI_TRY(check_guessed_classes(run));
    run->loop.steps_per_epoch = 1;
    if (run->loop.history.steps == 0) return TG_OK;

    bool is_synthetic = cli_data_is_synthetic(&asked->data);
    if (is_synthetic) CLI_TRY(tg_executor_synthetic_data(run->loop.trainer, &run->data));
    CLI_TRY(tg_executor_set_data(run->loop.trainer, run->data, &run->loop.steps_per_epoch));
    if (is_synthetic) run->loop.steps_per_epoch = SYNTHETIC_EPOCH_STEPS;
    return TG_OK;
}

static tg_status set_length(training *run) {
    cli_training *loop = &run->loop;
    const cli_history *asked = &loop->history;
    tg_progress progress = TG_PROGRESS_INIT;
    CLI_TRY(tg_executor_get_progress(loop->trainer, &progress));
    loop->data_lead = progress.data_steps - progress.steps;
    loop->total_steps = asked->steps;
    if (asked->steps < 0 &&
        (__builtin_mul_overflow(asked->epochs, loop->steps_per_epoch, &loop->total_steps) ||
         __builtin_sub_overflow(loop->total_steps, loop->data_lead, &loop->total_steps)))
        return cli_fail(TG_INVALID, "--epochs %" PRId64 " makes too many steps to count", asked->epochs);

    tg_optimizer *optimizer = &run->model.optimizer;
    if (!run->model.choices.decay_follows_run || loop->total_steps <= optimizer->warmup_steps) return TG_OK;
    optimizer->decay_steps = loop->total_steps - optimizer->warmup_steps;
    return tg_executor_set_optimizer(loop->trainer, optimizer);
}

static tg_status print_results(const training *run, const char *kept_in, bool as_json) {
    int64_t steps = tg_executor_steps(run->loop.trainer);
    int64_t step_rows = tg_executor_rows_per_step(run->loop.trainer);
    double step_seconds = cli_stopwatch_step_seconds(&run->loop.watch);
    if (as_json)
        return cli_print_json(json_pack(
            "{s:I, s:o, s:o, s:o, s:I, s:o, s:I, s:o*, s:o*, s:o?, s:s}", "steps", (json_int_t)steps, "loss",
            cli_json_real(run->loop.history.last_loss), "step_ms", cli_json_real(1e3 * step_seconds),
            "compile_ms", cli_json_real(1e3 * run->compile_seconds), "rows_per_step", (json_int_t)step_rows,
            "rows_per_second", cli_json_real((double)step_rows / step_seconds), "exchanged_bytes",
            (json_int_t)tg_executor_exchanged_bytes(run->loop.trainer), "eval_loss",
            run->loop.has_metrics ? cli_json_real(run->loop.metrics.loss) : NULL, "eval_accuracy",
            run->loop.has_metrics ? cli_json_real(run->loop.metrics.accuracy) : NULL, "kept_in",
            kept_in ? json_string(kept_in) : NULL, "matmul_method", run->matmul_method));

    printf("%" PRId64 " step%s of %" PRId64 " row%s, compiled in %.0f ms\n", steps, steps == 1 ? "" : "s",
           step_rows, step_rows == 1 ? "" : "s", 1e3 * run->compile_seconds);
    cli_print_matmul_method(&run->model, run->matmul_method);
    if (!isnan(step_seconds))
        printf("last loss %.4g, %.4g ms per step, %.0f rows/s\n", run->loop.history.last_loss,
               1e3 * step_seconds, (double)step_rows / step_seconds);
    if (kept_in) cli_printf("the training so far is in %s\n", kept_in);
    if (!run->loop.has_metrics) return TG_OK;
    char text[128];
    cli_describe_metrics(&run->loop.metrics, text, sizeof text);
    puts(text);
    return TG_OK;
}

static tg_status open_model(const cli_call *call, training *run) {
    const cli_checkpoint *checkpoint = &run->loop.checkpoint;
    cli_setup setup = run->asked->setup;
    if (checkpoint->resumed) {
        CLI_TRY(cli_resume_recall(checkpoint->resumed, checkpoint->path, call, &run->earlier));
        setup.earlier = &run->earlier;
        cli_resume_take_savings(checkpoint->resumed, call, &setup);
    }
    CLI_TRY(cli_open_model(call, &setup, call->operand, TG_MODE_TRAINING, &run->model));
    run->model.options.shuffle = !run->asked->no_shuffle;
    run->model.options.measures_gradient_norm = run->asked->log || run->asked->tensorboard;
    return checkpoint->resumed
               ? cli_resume_take_defaults(checkpoint->resumed, call, &run->model, &run->loop.history)
               : TG_OK;
}

/* With --checkpoint, signals are caught from the start. Without it there is nothing to keep until now. */
static void guard_training(const training *run) {
    const settings *asked = run->asked;
    if (asked->checkpoint.path) return;
    if (asked->save || asked->save_best)
        cli_stop_catch(0);
    else if (run->loop.total_steps > 0)
        cli_note("note: the training is not kept; give --save FILE or --checkpoint FILE");
}

static tg_status prepare(const cli_call *call, training *run) {
    const settings *asked = run->asked;
    cli_training *loop = &run->loop;
    cli_stop_on_closed_pipe();
    CLI_TRY(check_flags(call));
    CLI_TRY(cli_profile_prepare(call, &loop->profile));
    CLI_TRY(cli_checkpoint_open(&asked->checkpoint, asked->save || asked->save_best, &loop->checkpoint));
    CLI_TRY(open_model(call, run));
    CLI_TRY(read_data(run));
    CLI_TRY(cli_profile_misfit(&loop->profile, &run->model, run->data, compile(run)));
    if (loop->checkpoint.resumed) CLI_TRY(tg_checkpoint_restore(loop->checkpoint.resumed, loop->trainer));
    /* The file is rank 0's, and all must save at the same steps. */
    bool lacks_best = asked->save_best && cli_is_first_rank() && access(asked->save_best, F_OK) != 0;
    CLI_TRY(tg_ranks_any(cli_ranks(), &lacks_best));
    if (lacks_best) loop->history.best_loss = NAN;
    CLI_TRY(start_streams(run));
    CLI_TRY(cli_check_source_names(&asked->data, run->model.model, &run->model.options));
    CLI_TRY(cli_check_source_names(&asked->eval, run->model.model, &run->model.options));
    CLI_TRY(set_length(run));
    /* A resumed run's target and losses point into the checkpoint, which is closed here. */
    run->matmul_method = cli_matmul_method(&run->model);
    CLI_TRY(cli_checkpoint_accept(&loop->checkpoint, loop->trainer));
    CLI_TRY(cli_profile_start(call, &loop->profile, loop->trainer));
    guard_training(run);
    /* Opened last, so that a run that cannot start leaves an earlier log as it was. */
    if (cli_is_first_rank() && (asked->log || asked->tensorboard)) {
        CLI_TRY(cli_log_open(asked->log, asked->tensorboard, tg_executor_steps(loop->trainer),
                             loop->history.evaluated_step, &loop->log));
        tg_executor_watch(loop->trainer, cli_log_step, &loop->log);
    }
    return tg_ranks_agree(cli_ranks(), TG_OK, NULL);
}

static tg_status run_training(const cli_call *call, training *run) {
    cli_training *loop = &run->loop;
    CLI_TRY(prepare(call, run));
    cli_stop_watch(loop->trainer, loop->evaluator);
    tg_status status = cli_train(loop);
    cli_stop_watch(NULL, NULL);
    /* A file that is cut may ask for the stop before the feeder has found the change. */
    if (status == TG_STOPPED && !cli_ranks() &&
        (tg_dataset_check_files(run->data) != TG_OK || tg_dataset_check_files(loop->eval_data) != TG_OK))
        status = TG_IO_ERROR;
    cli_kept kept = cli_end_training(loop, status);
    if (status == TG_STOPPED || (status == TG_OK && !loop->is_spoilt))
        cli_training_bear(
            loop, print_results(run, status == TG_STOPPED && kept.path[0] ? kept.path : NULL, call->json));
    return cli_ending_status(loop, status, &kept);
}

static tg_status run_command(const cli_call *call) {
    const settings *asked = call->settings;
    training run = {.asked = asked,
                    .loop = {.iterations = asked->iterations,
                             .eval_every = asked->eval_every,
                             .save_path = asked->save,
                             .best_path = asked->save_best,
                             .profile = asked->profile,
                             .history = {NAN, NAN, -1, asked->epochs, asked->steps}}};
    run.loop.model = &run.model;
    tg_status status = run_training(call, &run);
    cli_checkpoint_close(&run.loop.checkpoint);
    (void)cli_log_close(&run.loop.log); /* still open only if the run never began */
    cli_resume_release(&run.earlier);
    tg_executor_discard(run.loop.evaluator);
    tg_executor_discard(run.loop.trainer);
    cli_bus_error_watch(NULL, NULL);
    tg_dataset_destroy(run.loop.eval_data);
    tg_dataset_destroy(run.data);
    cli_close_model(&run.model);
    return status;
}

const cli_command cli_train_command = {
    .name = "train",
    .operand = "MODEL",
    .summary = "Train a model.",
    .details =
        "A built-in model brings its own loss, optimiser and batch size as defaults. Arrays are named after\n"
        "the model's inputs, and 'label'; x and y stand for the only input and the label.\n"
        "Under mpirun or srun, the same command spreads its R x P x T devices over the ranks.\n\n"
        "  tegula train model.onnx --data train.npz --loss cross-entropy --epochs 3 --save trained.onnx",
    .groups = (const cli_group[]){{"Data", data_flags, 0},
                                  {NULL, cli_table_flags, offsetof(settings, table)},
                                  {NULL, cli_token_flags, offsetof(settings, tokens)},
                                  {"Length of the run", length_flags, 0},
                                  {"Model", cli_model_flags, offsetof(settings, setup)},
                                  {NULL, cli_objective_flags, offsetof(settings, setup)},
                                  {"Optimiser", cli_optimizer_flags, offsetof(settings, setup)},
                                  {"Batch", cli_batch_flags, offsetof(settings, setup)},
                                  {"Pipeline", cli_pipeline_flags, offsetof(settings, setup)},
                                  {"Machine", cli_target_flags, offsetof(settings, setup)},
                                  {NULL, cli_worker_flags, offsetof(settings, setup)},
                                  {NULL, cli_rank_flags, offsetof(settings, setup.timeout)},
                                  {"Files", file_flags, 0},
                                  {NULL, cli_profile_flags, offsetof(settings, profile)},
                                  {NULL, cli_window_flags, offsetof(settings, profile)},
                                  {"Checkpoints", cli_checkpoint_flags, offsetof(settings, checkpoint)},
                                  {0}},
    .spans_ranks = true,
    .glossaries = (const cli_glossary *const[]){&cli_models, &cli_losses, &cli_schedules, NULL},
    .keys = keys,
    .settings_bytes = sizeof(settings),
    .set_defaults = set_defaults,
    .run = run_command,
};
