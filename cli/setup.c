#include "cli/setup.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/groups.h"

#define FIELD(name) offsetof(cli_setup, name)
#define LOSS_KINDS "cross-entropy|nll|bce|mse|l1|huber|output" /* in the order of tg_loss_kind */

enum { USUAL_BATCH = 32 };

const cli_flag cli_model_flags[] = {
    {"--load", "FILE", CLI_ONE_TEXT, FIELD(load),
     .help = "take the parameters and running statistics from a .safetensors or .npz file, a checkpoint, or "
             "a Hugging Face folder or index"},
    {"--precision", "f32|bf16|f16", CLI_CHOICE, FIELD(precision), .help = "of the activations (default f32)"},
    {"--weight-precision", "f32|bf16|f16", CLI_CHOICE, FIELD(weight_precision),
     .help = "of the weights and accumulated gradients on the devices, rounded stochastically (default f32)"},
    {"--matmul-precision", "highest|high|medium", CLI_CHOICE, FIELD(matmul_precision),
     .help = "matrix products are at least as accurate as in f32 (the default), TF32 or bf16"},
    {"--seed", "N", CLI_INTEGER, FIELD(seed),
     .help = "of initial weights, shuffling, dropout and synthetic data (default 0)"},
    {0},
};

const cli_flag cli_objective_flags[] = {
    {"--loss", "LOSS", CLI_LIST, FIELD(losses),
     .help = "needed for an ONNX model. For several heads, repeat it as LOSS:OUTPUT=ARRAY[*WEIGHT]; "
             "output:NAME is a loss that the model computes"},
    {"--freeze", "GLOB", CLI_LIST, FIELD(frozen),
     .help = "do not train the parameters of these names; repeatable"},
    {"--train", "GLOB", CLI_LIST, FIELD(trained), .help = "do train these, even if frozen; repeatable"},
    {0},
};

const cli_flag cli_optimizer_flags[] = {
    {"--optimizer", "sgd|adam|adamw|lamb|rmsprop", CLI_CHOICE, FIELD(optimizer.kind),
     .help = "with PyTorch's formulas and defaults, but SGD at 0.01 (default: a built-in's own, or sgd)"},
    {"--lr", "RATE", CLI_REAL, FIELD(optimizer.learning_rate), .help = "the learning rate"},
    {"--weight-decay", "RATE", CLI_REAL, FIELD(optimizer.weight_decay),
     .help = "added to the gradient; decoupled in AdamW"},
    {"--clip-norm", "NORM", CLI_REAL, FIELD(optimizer.clip_norm),
     .help = "limit the norm of all gradients together; 0 for no limit"},
    {"--momentum", "M", CLI_REAL, FIELD(optimizer.momentum), .help = "the momentum of SGD or RMSprop"},
    {"--nesterov", NULL, CLI_SWITCH, FIELD(optimizer.nesterov), .help = "use Nesterov's form of it"},
    {"--beta1", "B", CLI_REAL, FIELD(optimizer.beta1), "the decay of the mean gradient", 0, 1},
    {"--beta2", "B", CLI_REAL, FIELD(optimizer.beta2),
     "the decay of the mean squared gradient; RMSprop's alpha", 0, 1},
    {"--epsilon", "E", CLI_REAL, FIELD(optimizer.epsilon), .help = "added to the denominator"},
    {"--centered", NULL, CLI_SWITCH, FIELD(optimizer.centered),
     .help = "RMSprop divides by the gradient's deviation"},
    {"--warmup", "STEPS", CLI_INTEGER, FIELD(optimizer.warmup_steps),
     .help = "raise the learning rate evenly over the first steps"},
    {"--lr-schedule", "constant|step|cosine", CLI_CHOICE, FIELD(optimizer.decay),
     .help = "how it decays after them (default constant)"},
    {"--decay-steps", "N", CLI_INTEGER, FIELD(optimizer.decay_steps),
     "between step's drops; the length of cosine (default: the rest of the run)", 1, 0},
    {"--decay-factor", "F", CLI_REAL, FIELD(optimizer.decay_factor),
     .help =
         "what each drop multiplies the rate by (default 0.1); the share that cosine ends at (default 0)"},
    {"--group", "GLOBS:KEY=VALUE,...", CLI_LIST, FIELD(groups),
     .help = "another lr, weight-decay, momentum, beta1, beta2 or epsilon for the parameters of these names; "
             "repeatable, and the first match counts"},
    {"--no-bias-decay", NULL, CLI_SWITCH, FIELD(no_bias_decay),
     .help = "no weight decay on biases, norms and other vectors that are in no --group"},
    {0},
};

const cli_flag cli_batch_flags[] = {
    {"--micro-batch", "B", CLI_INTEGER, FIELD(micro_batch),
     "rows that a device takes at once (default: the model's own batch size, or 32; for run, all of them)", 1,
     CLI_MOST_ROWS},
    {"--accumulate", "A", CLI_INTEGER, FIELD(accumulate),
     "micro-batches per replica and step, which a pipeline overlaps (default 1)", 1, CLI_MOST_MICRO_BATCHES},
    {"--replicas", "R", CLI_INTEGER, FIELD(replicas),
     "copies of the model; a step takes A x R x B rows (default 1)", 1, CLI_MOST_DEVICES},
    {0},
};

const cli_flag cli_target_flags[] = {
    {"--target", "host|ipu-mk1|ipu-mk2|ipu-bow|a100|h100|wormhole|FILE.json", CLI_TEXT, FIELD(machine.target),
     .help = "the machine to compile for (default host)"},
    {"--tiles", "N", CLI_INTEGER, FIELD(machine.tile_count), "per device, in place of the target's", 1,
     CLI_MOST_TILES},
    {"--tile-memory", "BYTES", CLI_BYTES, FIELD(machine.tile_memory),
     "per tile, such as 256K, in place of the target's", 1, 0},
    {0},
};

const cli_flag cli_pipeline_flags[] = {
    {"--devices", "P", CLI_INTEGER, FIELD(devices), "devices per replica (default 1)", 1, CLI_MOST_DEVICES},
    {"--chunks", "V", CLI_INTEGER, FIELD(chunks), "stages on each device (default: what the schedule needs)",
     1, CLI_MOST_DEVICES},
    {"--schedule", "SCHEDULE", CLI_TEXT, FIELD(schedule),
     .help = "the order of the micro-batches (default 1f1b, or interleaved with several chunks)"},
    {"--split", "LAYER,...", CLI_TEXT, FIELD(split),
     .help = "each later stage's first layer, by the names that 'tegula plan' lists (default: automatic)"},
    {"--costs", "FILE.json", CLI_TEXT, FIELD(costs),
     .help = "costs for the cuts and for --schedule auto, as --profile writes them"},
    {"--memory", "N", CLI_POSITIVE, FIELD(memory),
     .help = "the most micro-batches' activations that a device may hold under --schedule auto (default: "
             "what fits)"},
    {"--recompute", NULL, CLI_SWITCH, FIELD(recompute),
     .help = "compute activations again for the backward pass, block by block, to save memory"},
    {"--recompute-layers", "GLOB,...", CLI_TEXT, FIELD(recompute_layers),
     .help = "the same for these layers alone, by the names that 'tegula plan' lists"},
    {"--tensor-parallel", "T", CLI_INTEGER, FIELD(tensor_parallel),
     "devices that each stage spans; a job has R x P x T in all (default 1)", 1, CLI_MOST_DEVICES},
    {"--shard", "optimizer|weights", CLI_CHOICE, FIELD(shard),
     .help = "what the replicas divide among them (default optimizer)"},
    {"--offload", "optimizer|weights|activations", CLI_CHOICES, FIELD(offload),
     .help = "keep any of these, with commas between, in the device's large memory"},
    {"--offload-dir", "DIR", CLI_TEXT, FIELD(offload_dir),
     .help = "where the host keeps its large memory (default: the system's temporary folder)"},
    {"--fit", NULL, CLI_SWITCH, FIELD(fit),
     .help = "choose the fastest sharding, offloading and recomputation that fit"},
    {0},
};

const cli_flag cli_worker_flags[] = {
    {"--workers", "N", CLI_INTEGER, FIELD(workers),
     "threads in each process (default: as many as it may use)", 1, CLI_MOST_WORKERS},
    {"--steal", "all|device", CLI_CHOICE, FIELD(steal),
     .help = "where an idle worker looks for work (default all)"},
    {"--exchange", "direct|isolated", CLI_CHOICE, FIELD(machine.exchange),
     .help = "isolated gives each tile private memory and copies between them (default direct)"},
    {0},
};

/* Cuts `text` at `mark`, unless that is NULL, and gives what followed. */
static char *cut_at(char *mark) {
    if (!mark) return NULL;
    *mark = '\0';
    return mark + 1;
}

/* LOSS[:OUTPUT[=ARRAY]][*WEIGHT]. The head points into `copy`. */
static tg_status parse_head(const char *text, char *copy, tg_head *out_head) {
    const char *weight = cut_at(strrchr(copy, '*'));
    char *output = cut_at(strchr(copy, ':'));
    const char *label = output ? cut_at(strrchr(output, '=')) : NULL;
    int kind = cli_find_choice(LOSS_KINDS, copy);
    if (kind < 0) return cli_fail(TG_INVALID, "--loss takes " LOSS_KINDS ":NAME, not '%s'", text);
    *out_head = (tg_head){(tg_loss_kind)kind, output, label, 1};
    if ((weight && !cli_read_real(weight, &out_head->weight)) || (output && !*output) ||
        (label && (!*label || kind == TG_LOSS_OUTPUT)))
        return cli_fail(TG_INVALID, "--loss takes LOSS, LOSS:OUTPUT=ARRAY[*WEIGHT] or output:NAME, not '%s'",
                        text);
    return TG_OK;
}

/* One allocation holds the heads, then their strings. */
static tg_status choose_heads(const cli_list *losses, cli_model *model) {
    if (losses->count == 0) return TG_OK;
    size_t bytes = 0;
    for (int32_t i = 0; i < losses->count; i++) bytes += sizeof(tg_head) + strlen(losses->items[i]) + 1;
    model->heads = calloc(1, bytes + 1);
    if (!model->heads) return cli_fail_no_memory();
    char *copy = (char *)(model->heads + losses->count);
    for (int32_t i = 0; i < losses->count; i++) {
        size_t size = strlen(losses->items[i]) + 1;
        CLI_TRY(parse_head(losses->items[i], memcpy(copy, losses->items[i], size), &model->heads[i]));
        copy += size;
    }
    model->options.heads = model->heads;
    model->options.head_count = losses->count;
    return TG_OK;
}

static tg_status refuse_given(const cli_call *call, const char *const *names, const char *needed) {
    for (; *names; names++)
        if (cli_given(call, *names)) return cli_fail(TG_INVALID, "%s needs %s", *names, needed);
    return TG_OK;
}

/* `chosen` has the schedule of a resumed run, or none. The length of a cosine that lasts the whole run is set
 * once that is known. */
static tg_status choose_decay(const cli_call *call, const tg_optimizer *asked, cli_model *model) {
    tg_optimizer *chosen = &model->optimizer;
    if (cli_given(call, "--warmup")) chosen->warmup_steps = asked->warmup_steps;
    if (cli_given(call, "--lr-schedule") && asked->decay != chosen->decay) {
        if (asked->decay == TG_DECAY_STEP && !asked->decay_steps)
            return cli_fail(TG_INVALID, "--lr-schedule step needs --decay-steps N");
        chosen->decay = asked->decay;
        chosen->decay_steps = asked->decay != TG_DECAY_NONE;
        if (!cli_given(call, "--decay-factor"))
            chosen->decay_factor = asked->decay == TG_DECAY_STEP ? 0.1 : 0;
        model->choices.decay_follows_run = asked->decay == TG_DECAY_COSINE;
    }
    if (chosen->decay == TG_DECAY_NONE)
        return refuse_given(call, (const char *[]){"--decay-steps", "--decay-factor", NULL},
                            "--lr-schedule step or cosine");
    if (!asked->decay_steps) return TG_OK;
    chosen->decay_steps = asked->decay_steps;
    model->choices.decay_follows_run = false;
    return TG_OK;
}

/* `chosen` has the groups of a resumed run, or none. That of --no-bias-decay is made anew, for what is
 * trained now. */
static tg_status choose_groups(const cli_setup *setup, cli_model *model) {
    tg_optimizer *chosen = &model->optimizer;
    int32_t kept = setup->groups.count ? 0 : chosen->group_count;
    if (kept && model->choices.no_bias_decay) kept--;
    bool spares_vectors = setup->no_bias_decay || model->choices.no_bias_decay;
    if (setup->groups.count || spares_vectors) chosen->group_max_weight_norms = NULL;
    CLI_TRY(cli_read_groups(chosen->groups, kept, &setup->groups, spares_vectors, model->model,
                            &model->groups, &chosen->group_count));
    chosen->groups = model->groups;
    model->choices.no_bias_decay = chosen->group_count > kept + setup->groups.count;
    return TG_OK;
}

/* The first `count` groups are those of --group. */
static tg_status check_group_keys(const tg_optimizer *chosen, int32_t count) {
    bool is_sgd = chosen->kind == TG_OPTIMIZER_SGD;
    bool has_momentum = is_sgd || chosen->kind == TG_OPTIMIZER_RMSPROP;
    for (const tg_parameter_group *group = chosen->groups; group < chosen->groups + count; group++) {
        const char *unused = NULL;
        if (!isnan(has_momentum ? group->beta1 : group->momentum))
            unused = has_momentum ? "beta1" : "momentum";
        if (is_sgd && !isnan(group->beta2)) unused = "beta2";
        if (is_sgd && !isnan(group->epsilon)) unused = "epsilon";
        if (unused)
            return cli_fail(
                TG_INVALID,
                "--group %s sets %s, which this optimiser lacks; leave it out, or give another --optimizer",
                group->patterns, unused);
    }
    return TG_OK;
}

static bool is_adam(tg_optimizer_kind kind) {
    return kind == TG_OPTIMIZER_ADAM || kind == TG_OPTIMIZER_ADAMW;
}

static void choose_default_optimizer(const cli_call *call, const cli_setup *setup, cli_model *model) {
    const tg_optimizer *saved =
        setup->earlier ? tg_checkpoint_options(setup->earlier->checkpoint)->optimizer : NULL;
    bool is_named = cli_given(call, "--optimizer");
    /* The flag's choices leave out TG_OPTIMIZER_NONE. */
    tg_optimizer_kind kind = setup->optimizer.kind + (setup->optimizer.kind >= TG_OPTIMIZER_NONE);
    if (saved && saved->kind != TG_OPTIMIZER_NONE &&
        (!is_named || kind == saved->kind || (is_adam(kind) && is_adam(saved->kind)))) {
        model->optimizer = *saved;
        if (is_named) model->optimizer.kind = kind;
        model->choices.no_bias_decay = setup->earlier->choices.no_bias_decay;
        model->choices.decay_follows_run = setup->earlier->choices.decay_follows_run;
    } else if (is_named) {
        tg_optimizer_init(&model->optimizer, kind);
    } else {
        tg_model_default_optimizer(model->model, &model->optimizer);
    }
}

static tg_status choose_optimizer(const cli_call *call, const cli_setup *setup, cli_model *model) {
    tg_optimizer *chosen = &model->optimizer;
    choose_default_optimizer(call, setup, model);
    for (const cli_flag *flag = cli_optimizer_flags; flag->name; flag++)
        if (flag->kind == CLI_REAL && cli_given(call, flag->name))
            memcpy((char *)chosen + (flag->offset - FIELD(optimizer)), (const char *)setup + flag->offset,
                   sizeof(double));
    chosen->nesterov = (chosen->nesterov && chosen->momentum > 0) || setup->optimizer.nesterov;
    chosen->centered = chosen->centered || setup->optimizer.centered;
    model->options.optimizer = chosen;
    CLI_TRY(choose_decay(call, &setup->optimizer, model));
    CLI_TRY(choose_groups(setup, model));
    CLI_TRY(check_group_keys(chosen, setup->groups.count));
    bool is_sgd = chosen->kind == TG_OPTIMIZER_SGD;
    bool is_rmsprop = chosen->kind == TG_OPTIMIZER_RMSPROP;
    if (!is_rmsprop) CLI_TRY(refuse_given(call, (const char *[]){"--centered", NULL}, "--optimizer rmsprop"));
    if (!is_sgd) CLI_TRY(refuse_given(call, (const char *[]){"--nesterov", NULL}, "--optimizer sgd"));
    if (is_sgd)
        CLI_TRY(refuse_given(call, (const char *[]){"--beta2", "--epsilon", NULL},
                             "--optimizer adam, adamw, lamb or rmsprop"));
    if (is_sgd || is_rmsprop)
        return refuse_given(call, (const char *[]){"--beta1", NULL}, "--optimizer adam, adamw or lamb");
    return refuse_given(call, (const char *[]){"--momentum", NULL}, "--optimizer sgd or rmsprop");
}

static void choose_machine(const cli_setup *setup, cli_model *model) {
    tg_machine_options *machine = &model->machine;
    tg_machine_options_init(machine);
    machine->target = setup->machine.target;
    machine->tile_count = setup->machine.tile_count;
    machine->tile_memory = setup->machine.tile_memory;
    machine->exchange = setup->machine.exchange;
    machine->worker_count = (int32_t)setup->workers;
    machine->steal_within_device = setup->steal == 1;
    machine->ranks = cli_ranks();
    model->options.machine = machine;
}

static void choose_layout(const cli_setup *setup, tg_options *options) {
    static const tg_dtype precisions[] = {TG_F32, TG_BF16, TG_F16};
    options->precision = precisions[setup->precision];
    options->matmul_precision = (tg_matmul_precision)setup->matmul_precision;
    options->seed = (uint64_t)setup->seed;
    options->micro_batch = setup->micro_batch;
    if (setup->accumulate) options->accumulate = (int32_t)setup->accumulate;
    if (setup->replicas) options->replicas = (int32_t)setup->replicas;
    if (setup->devices) options->devices = (int32_t)setup->devices;
    options->chunks = (int32_t)setup->chunks;
    options->schedule = setup->schedule;
    options->split = setup->split;
    options->recompute_layers = setup->recompute_layers;
    options->costs = setup->costs;
    options->memory = setup->memory;
    options->recompute = setup->recompute;
    if (setup->tensor_parallel) options->tensor_parallel = (int32_t)setup->tensor_parallel;
    options->shard = (tg_shard)setup->shard;
    options->offload = setup->offload;
    options->offload_dir = setup->offload_dir;
    options->fit = setup->fit;
    options->weight_precision = precisions[setup->weight_precision];
}

/* A resumed run may take its schedule from the checkpoint. */
static void warn_of_unused_memory(const cli_call *call, const cli_setup *setup) {
    bool is_searched = setup->schedule ? strcmp(setup->schedule, "auto") == 0 : cli_given(call, "--resume");
    if (setup->memory > 0 && !is_searched) cli_note("warning: --memory limits only --schedule auto");
}

/* A pattern that comes again counts only at its last place, so the list does not grow with each resumption.
 */
static tg_status freeze(cli_model *model, const char *pattern, bool is_frozen) {
    CLI_TRY(tg_model_set_trained(model->model, pattern, !is_frozen));
    json_object_del(model->choices.freezes, pattern);
    if (json_object_set_new(model->choices.freezes, pattern, json_boolean(is_frozen)) == 0) return TG_OK;
    return cli_fail(TG_INVALID, "the pattern '%s' is not UTF-8 text", pattern);
}

/* For a checkpoint that does not have the patterns. */
static tg_status freeze_as_shown(const tg_checkpoint *checkpoint, cli_model *model) {
    for (int32_t w = 0; w < tg_model_weight_count(model->model); w++) {
        const char *name = tg_model_weight_name(model->model, w);
        if (tg_model_weight_is_trained(model->model, w) &&
            tg_checkpoint_shows_frozen(checkpoint, model->model, name))
            CLI_TRY(freeze(model, name, true));
    }
    return TG_OK;
}

static tg_status choose_trained(const cli_setup *setup, cli_model *model) {
    if (!(model->choices.freezes = json_object())) return cli_fail_no_memory();
    json_t *earlier = setup->earlier ? setup->earlier->choices.freezes : NULL;
    if (setup->earlier) CLI_TRY(tg_checkpoint_prepare_model(setup->earlier->checkpoint, model->model));
    if (setup->earlier && !earlier) CLI_TRY(freeze_as_shown(setup->earlier->checkpoint, model));
    const char *pattern = NULL;
    json_t *is_frozen = NULL;
    json_object_foreach(earlier, pattern, is_frozen) CLI_TRY(freeze(model, pattern, json_is_true(is_frozen)));
    for (int32_t i = 0; i < setup->frozen.count; i++) CLI_TRY(freeze(model, setup->frozen.items[i], true));
    for (int32_t i = 0; i < setup->trained.count; i++) CLI_TRY(freeze(model, setup->trained.items[i], false));
    return TG_OK;
}

tg_status cli_open_model(const cli_call *call, const cli_setup *setup, const char *name, tg_mode mode,
                         cli_model *out_model) {
    *out_model = (cli_model){0};
    tg_options_init(&out_model->options);
    out_model->options.mode = mode;
    warn_of_unused_memory(call, setup);
    choose_layout(setup, &out_model->options);
    choose_machine(setup, out_model);
    CLI_TRY(choose_heads(&setup->losses, out_model));
    bool is_lazy = setup->loads_lazily || cli_ranks() || setup->offload || setup->fit;
    CLI_TRY((is_lazy ? tg_model_open_lazily : tg_model_open)(name, (uint64_t)setup->seed, &out_model->model));
    CLI_TRY(choose_trained(setup, out_model));
    if (setup->load) CLI_TRY((is_lazy ? tg_model_load_lazily : tg_model_load)(out_model->model, setup->load));
    return choose_optimizer(call, setup, out_model);
}

void cli_close_model(cli_model *model) {
    tg_model_destroy(model->model);
    free(model->heads);
    free(model->groups);
    json_decref(model->choices.freezes);
}

const char *cli_matmul_method(const cli_model *model) {
    const char *name = "f32"; /* options that have compiled are not refused */
    (void)tg_matmul_method(&model->options, &name);
    return name;
}

void cli_print_matmul_method(const cli_model *model, const char *name) {
    if (strcmp(name, "f32") != 0)
        printf("large matrix products are in %s\n", name);
    else if (model->options.matmul_precision != TG_MATMUL_HIGHEST)
        puts("matrix products are in f32: this target has nothing faster that is accurate enough");
}

int64_t cli_default_batch(const cli_model *model) {
    int64_t own = tg_model_default_batch(model->model);
    return own ? own : USUAL_BATCH;
}
