/* The libFuzzer target for every reader. TEGULA_READER names the one to run; see scripts/fuzz. A reader may
 * refuse its input, but must not crash, hang, leak or take much memory. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/log.h"
#include "cli/output.h"
#include "compiler/compile.h"
#include "frontend/models/builtin.h"
#include "io/datasets/dataset.h"
#include "tegula/tegula.h"
#include "tests/fuzz/mutate.h"

static void touch_arrays(const tg_dataset *data) {
    for (int32_t i = 0; i < tg_dataset_count(data); i++) {
        const tg_array *array = tg_dataset_array(data, i);
        int64_t bytes = tg_shape_bytes(&array->shape, array->type);
        if (bytes > 0) (void)((const volatile char *)array->data)[bytes - 1];
    }
}

static void read_data(const char *path, const char *label_column) {
    tg_table_options table;
    tg_table_options_init(&table);
    table.label_column = label_column;
    for (int named = 0; named < 2; named++) {
        tg_dataset *data = NULL;
        if (tg_dataset_create(&data) != TG_OK) return;
        if (tg_dataset_add_file_or_table(data, named ? "x" : NULL, path, &table) == TG_OK) touch_arrays(data);
        tg_dataset_destroy(data);
    }
}

static void read_arrays(const char *path) {
    read_data(path, NULL);
}

static void read_tokens(const char *path) {
    for (int type = TG_TOKENS_AUTO; type <= TG_TOKENS_U32; type++) {
        tg_dataset *data = NULL;
        if (tg_dataset_create(&data) != TG_OK) return;
        if (tg_dataset_add_tokens(data, &path, 1, (tg_token_type)type, 3) == TG_OK) touch_arrays(data);
        tg_dataset_destroy(data);
    }
}

static void read_table(const char *path) {
    read_data(path, "last");
}

/* As --resume does, into the model of the stored checkpoint. */
static void resume(const tg_checkpoint *checkpoint, const tg_machine_options *machine) {
    tg_options options = *tg_checkpoint_options(checkpoint);
    options.machine = machine;
    tg_model *model = NULL;
    tg_executor *executor = NULL;
    if (tg_model_open("tiny:width=3,classes=2", 0, &model) != TG_OK) abort();
    if (tg_executor_create(model, &options, NULL, &executor) == TG_OK) {
        tg_checkpoint_compare(checkpoint, executor);
        tg_checkpoint_restore(checkpoint, executor);
    }
    tg_executor_destroy(executor);
    tg_model_destroy(model);
}

/* Offline, since a file may rightly ask for devices with more memory than a fuzzer is allowed. */
static void read_checkpoint(const char *path) {
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.offline = true;
    tg_model *model = NULL;
    tg_executor *executor = NULL;
    tg_checkpoint *checkpoint = NULL;
    if (tg_executor_load(path, &machine, &model, &executor) != TG_OK &&
        tg_checkpoint_open(path, &checkpoint) == TG_OK)
        resume(checkpoint, &machine);
    tg_checkpoint_close(checkpoint);
    tg_executor_destroy(executor);
    tg_model_destroy(model);
}

static void compile(tg_model *model, const tg_options *options) {
    tg_request request;
    tg_compilation *compilation = NULL;
    if (tg_request_for_model(model, options, NULL, &request) == TG_OK) tg_compile(&request, &compilation);
    tg_compilation_destroy(compilation);
}

/* Most of a model is checked only by compiling it. The devices are small, so that small tensors press on
 * them, and large ones do not take the fuzzer's time. */
static void compile_both_modes(tg_model *model) {
    for (int mode = TG_MODE_TRAINING; mode <= TG_MODE_INFERENCE; mode += TG_MODE_INFERENCE) {
        tg_machine_options machine;
        tg_machine_options_init(&machine);
        machine.target = mode == TG_MODE_TRAINING ? "host" : "ipu-mk2";
        machine.tile_count = 8;
        machine.tile_memory = 256 << 10;
        tg_options options;
        tg_options_init(&options);
        options.machine = &machine;
        options.mode = (tg_mode)mode;
        options.micro_batch = 2;
        options.heads = &(tg_head){.kind = TG_LOSS_MSE, .weight = 1};
        options.head_count = 1;
        compile(model, &options);
    }
}

static void read_onnx(const char *path) {
    tg_model *model = NULL;
    if (tg_model_open(path, 0, &model) == TG_OK) compile_both_modes(model);
    tg_model_destroy(model);
}

/* A shape that fits the term of an equation, so that it gets past the parser. An ellipsis has up to two axes.
 */
static tg_shape shape_for_term(const char *term, int32_t place) {
    tg_shape shape = {0};
    for (int dots = 0; !strchr(",-", *term) && shape.rank < TG_MAX_RANK; term++)
        if (*term == '.' ? dots++ < (place + 2) % 3 : *term != ' ')
            shape.size[shape.rank++] = 1 + (uint8_t)*term % 3;
    return shape;
}

/* The file holds an equation. Its first operand is the model's input, and the others are weights. */
static void read_einsum(const char *path) {
    enum { MOST_OPERANDS = 20 };
    TG_TEMPORARY tg_text equation = {0};
    tg_network *network = NULL;
    if (tg_text_read(path, PATH_MAX, &equation) != TG_OK || tg_network_create(21, &network) != TG_OK) return;
    char names[MOST_OPERANDS][2];
    const char *inputs[MOST_OPERANDS];
    int32_t count = 0;
    for (const char *term = equation.bytes; term && count < MOST_OPERANDS; count++) {
        tg_weight_options weight;
        tg_weight_options_init(&weight);
        inputs[count] = memcpy(names[count], (char[]){(char)('a' + count), 0}, sizeof *names);
        weight.array = (tg_array){inputs[count], TG_F32, shape_for_term(term, count), NULL};
        if (count == 0)
            tg_network_add_input(network, inputs[0], TG_F32, &weight.array.shape, NULL);
        else
            tg_network_add_weight(network, &weight);
        if ((term = strchr(term, ','))) term++;
    }
    tg_network_add_node(
        network, &(tg_node_options){
                     sizeof(tg_node_options), .op_type = "Einsum", .inputs = inputs, .input_count = count,
                     .outputs = (const char *[]){"y"}, .output_count = 1,
                     .attributes = &(tg_attribute){"equation", TG_ATTRIBUTE_TEXT, .text = equation.bytes},
                     .attribute_count = 1});
    tg_network_add_output(network, "y");
    tg_model *model = NULL;
    if (tg_model_create(network, NULL, &model) == TG_OK) compile_both_modes(model);
    tg_model_destroy(model);
}

/* As --resume does, which cuts off the lines that came after its checkpoint. */
static void read_log(const char *path) {
    cli_log log;
    cli_set_quiet(true);
    cli_log_open(path, NULL, 4, 2, &log);
    cli_log_close(&log);
}

static void read_schedule(const char *path) {
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    tg_schedule *schedule = NULL;
    tg_timeline *timeline = NULL;
    if (tg_schedule_create(path, &options, &schedule) == TG_OK)
        tg_schedule_simulate(schedule, &options, &timeline);
    tg_timeline_destroy(timeline);
    tg_schedule_destroy(schedule);
}

static void read_costs(const char *path) {
    tg_costs *costs = NULL;
    tg_costs *stages = NULL;
    if (tg_costs_read(path, 1, &costs) == TG_OK) tg_costs_cut(costs, 2, &stages);
    tg_costs_destroy(stages);
    tg_costs_destroy(costs);
}

static void read_trace(const char *path) {
    tg_costs *costs = NULL;
    tg_costs *stages = NULL;
    if (tg_costs_read_torch_trace(&path, 1, NULL, NULL, &costs) == TG_OK) tg_costs_cut(costs, 2, &stages);
    tg_costs_destroy(stages);
    tg_costs_destroy(costs);
}

/* Its figures are divided by, and size tables, only when something is planned for it. */
static void read_target(const char *path) {
    tg_target target;
    if (tg_target_load(NULL, path, &target) != TG_OK) return;
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.target = path;
    tg_options options;
    tg_options_init(&options);
    options.machine = &machine;
    options.devices = options.accumulate = options.replicas = 2;
    tg_plan_options plan_options;
    tg_plan_options_init(&plan_options);
    plan_options.remedy_seconds = 0;
    tg_model *model = NULL;
    tg_plan *plan = NULL;
    char *text = NULL;
    if (tg_model_open("mlp:width=8,image=2", 0, &model) != TG_OK) abort();
    if (tg_plan_create(model, &options, NULL, &plan_options, &plan) == TG_OK)
        tg_plan_to_json(plan, false, &text);
    free(text);
    tg_plan_destroy(plan);
    tg_model_destroy(model);
}

static tg_status touch_row(void *context, int64_t row, int32_t column_count, const char *const *names,
                           const char *const *cells) {
    (void)row;
    for (int32_t c = 0; c < column_count; c++) *(size_t *)context += strlen(names[c]) + strlen(cells[c]);
    return TG_OK;
}

static void read_runs(const char *path) {
    tg_runs_read_table(path, touch_row, &(size_t){0});
}

static void read_index(const char *path) {
    const tg_array weight = {"weight", TG_F32, TG_SHAPE(2), (float[2]){0}};
    if (access("shard.safetensors", F_OK) != 0 &&
        tg_arrays_save("shard.safetensors", &weight, 1, NULL, 0) != TG_OK)
        abort();
    tg_dataset *data = NULL;
    if (tg_dataset_open(path, &data) == TG_OK) touch_arrays(data);
    tg_dataset_destroy(data);
}

/* The file holds a built-in model's name, with its sizes. */
static void read_builtin(const char *path) {
    TG_TEMPORARY tg_text name = {0};
    tg_model *model = NULL;
    if (tg_text_read(path, PATH_MAX, &name) == TG_OK && tg_builtin_exists(name.bytes))
        tg_model_open_lazily(name.bytes, 0, &model);
    tg_model_destroy(model);
}

static void read_tree(const char *path) {
    tg_layer *tree = tg_layer_chain(
        TG_LAYERS(tg_layer_linear(3, TG_INFER), tg_layer_dropout(0), tg_layer_linear(2, TG_INFER)));
    tg_array x = {NULL, TG_F32, TG_SHAPE(1, 4), (float[4]){0}};
    tg_array y;
    if (tg_layer_load(tree, path) == TG_OK) tg_layer_output_shape(tree, &x, &y);
    tg_layer_release(tree);
}

static const struct {
    const char *name, *file;
    void (*read)(const char *path);
    void (*mutate)(input *file);
} readers[] = {
    {"idx", "input", read_arrays, mutate_gzipped},
    {"npy", "input.npy", read_arrays, mutate_gzipped},
    {"npz", "input.npz", read_arrays, mutate_zip},
    {"safetensors", "input.safetensors", read_arrays, mutate_safetensors},
    {"table", "input.csv", read_table, mutate_gzipped},
    {"tokens", "input.bin", read_tokens, mutate_gzipped},
    {"checkpoint", "input.safetensors", read_checkpoint, mutate_checkpoint},
    {"onnx", "input.onnx", read_onnx, mutate_onnx},
    {"schedule", "input.csv", read_schedule, mutate_bytes},
    {"costs", "input.json", read_costs, mutate_json},
    {"trace", "input.json", read_trace, mutate_json},
    {"target", "input.json", read_target, mutate_json},
    {"runs", "input.csv", read_runs, mutate_bytes},
    {"index", "input.json", read_index, mutate_json},
    {"builtin", "input", read_builtin, mutate_bytes},
    {"einsum", "input", read_einsum, mutate_bytes},
    {"log", "input.jsonl", read_log, mutate_bytes},
    {"tree", "input.safetensors", read_tree, mutate_tree},
};

static int chosen = -1;
static int descriptor;

/* The input is a file in memory, under a link of the right name in the working folder. */
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc;
    (void)argv;
    const char *name = getenv("TEGULA_READER");
    for (int i = 0; name && i < TG_COUNT_OF(readers); i++)
        if (strcmp(name, readers[i].name) == 0) chosen = i;
    if (chosen < 0) {
        for (int i = 0; i < TG_COUNT_OF(readers); i++) puts(readers[i].name);
        exit(name != NULL);
    }
    char target[64];
    descriptor = memfd_create("input", 0);
    snprintf(target, sizeof target, "/proc/self/fd/%d", descriptor);
    unlink(readers[chosen].file);
    if (symlink(target, readers[chosen].file) != 0) abort();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (ftruncate(descriptor, (off_t)size) != 0 || pwrite(descriptor, data, size, 0) != (ssize_t)size)
        abort();
    readers[chosen].read(readers[chosen].file);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    input file = {.size = size, .capacity = max_size};
    file.bytes = data;
    srandom(seed);
    readers[chosen].mutate(&file);
    return file.size;
}
