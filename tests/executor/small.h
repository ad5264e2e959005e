/* A small model with all that makes state: dropout, running statistics, and a parameter of rank 0. */
#ifndef TG_TESTS_EXECUTOR_SMALL_H
#define TG_TESTS_EXECUTOR_SMALL_H

#include <math.h>

#include "base/random.h"
#include "tegula/checkpoint.h"
#include "tests/executor/training.h"
#include "tests/network/networks.h"

enum { FEATURES = 6, HIDDEN = 20, CLASSES = 3, ROWS = 4, DATA_ROWS = 50 };

#define TEXT(name, value) ((tg_attribute){name, TG_ATTRIBUTE_TEXT, .text = (value)})

static inline void add_typed(tg_network *network, const char *name, tg_dtype type, tg_shape shape,
                             double offset) {
    tg_weight_options weight;
    tg_weight_options_init(&weight);
    weight.array = (tg_array){name, type, shape, NULL};
    weight.initializer = (tg_initializer){TG_INITIALIZER_UNIFORM, offset, 0.4};
    weight.is_statistic = strstr(name, "running") != NULL;
    tg_network_add_weight(network, &weight);
}

/* It makes no assertion, so that allocation may fail in it. */
static inline tg_status small_model_create(tg_dtype type, tg_model **out_model) {
    tg_network *network = NULL;
    TG_TRY(tg_network_create(20, &network));
    tg_network_add_input(network, "x", type, &TG_SHAPE(TG_SIZE_BATCH, FEATURES), NULL);
    add_typed(network, "first.weight", type, TG_SHAPE(FEATURES, HIDDEN), 0);
    add_typed(network, "norm.weight", TG_F32, TG_SHAPE(HIDDEN), 1);
    add_typed(network, "norm.bias", TG_F32, TG_SHAPE(HIDDEN), 0);
    add_typed(network, "norm.running_mean", TG_F32, TG_SHAPE(HIDDEN), 0);
    add_typed(network, "norm.running_var", TG_F32, TG_SHAPE(HIDDEN), 1);
    add_typed(network, "second.weight", type, TG_SHAPE(HIDDEN, CLASSES), 0);
    add_typed(network, "gain", type, (tg_shape){0}, 1);
    add_typed(network, "unused", type, TG_SHAPE(2), 0);
    add_real(network, "rate", 0.25F);
    LINES(network, "a = MatMul x first.weight",
          "b = BatchNormalization a norm.weight norm.bias norm.running_mean norm.running_var");
    add_line(network, "c = LeakyRelu b", (tg_attribute){"alpha", TG_ATTRIBUTE_REAL, .real = 0.3F});
    LINES(network, "d = Dropout c rate", "e = MatMul d second.weight", "y = Mul e gain");
    tg_network_add_output(network, "y");
    tg_model_options options;
    tg_model_options_init(&options);
    options.has_loss = true;
    options.batch = ROWS;
    return tg_model_create(network, &options, out_model);
}

/* DATA_ROWS rows, which are the same in every test. */
static inline const tg_array *small_arrays(void) {
    static float x[DATA_ROWS * FEATURES];
    static int32_t labels[DATA_ROWS];
    static const tg_array arrays[] = {{"x", TG_F32, {2, {DATA_ROWS, FEATURES}}, x},
                                      {"label", TG_I32, {1, {DATA_ROWS}}, labels}};
    tg_random random = {.key = 1};
    if (x[0] != 0) return arrays;
    for (int i = 0; i < DATA_ROWS * FEATURES; i++) x[i] = (float)tg_random_normal(&random);
    for (int i = 0; i < DATA_ROWS; i++) labels[i] = (int32_t)tg_random_below(&random, CLASSES);
    return arrays;
}

static inline tg_status small_data_create(tg_dataset **out_data) {
    TG_TRY(tg_dataset_create(out_data));
    TG_TRY(tg_dataset_add_array(*out_data, &small_arrays()[0]));
    return tg_dataset_add_array(*out_data, &small_arrays()[1]);
}

/* As training_start, with the small model and its data. */
static inline void small_start(training *run, tg_dtype type) {
    assert_ok(small_model_create(type, &run->model));
    assert_ok(small_data_create(&run->data));
    assert_ok(tg_executor_create(run->model, &run->options, run->data, &run->executor));
    assert_ok(tg_executor_set_data(run->executor, run->data, NULL));
}

static inline tg_executor *executor_for(tg_model *model, tg_mode mode, int64_t micro_batch) {
    tg_options options;
    tg_options_init(&options);
    options.mode = mode;
    options.micro_batch = micro_batch;
    tg_executor *executor = NULL;
    assert_ok(tg_executor_create(model, &options, NULL, &executor));
    return executor;
}

static inline const tg_array *named(const tg_array *arrays, int32_t count, const char *name) {
    for (int32_t i = 0; i < count; i++)
        if (strcmp(arrays[i].name, name) == 0) return &arrays[i];
    fail_msg("there is no array %s", name);
    return NULL;
}

/* Calls with the first rows of the data. `options` may be NULL. */
static inline tg_status call_on_rows(tg_executor *executor, int64_t rows, const tg_call_options *options,
                                     const tg_array **out_outputs, int32_t *out_count) {
    tg_array inputs[] = {small_arrays()[0], small_arrays()[1]};
    inputs[0].shape.size[0] = inputs[1].shape.size[0] = rows;
    return tg_executor_call(executor, inputs, 2, options, out_outputs, out_count);
}

static inline const tg_array *result_of(tg_executor *executor, int64_t rows, const tg_call_options *options,
                                        const char *name) {
    const tg_array *outputs = NULL;
    int32_t count = 0;
    assert_ok(call_on_rows(executor, rows, options, &outputs, &count));
    return named(outputs, count, name);
}

static inline float *elements_of(tg_model *model, const char *name) {
    int32_t index = 0;
    while (strcmp(tg_model_weight_name(model, index), name) != 0) index++;
    tg_array weight;
    assert_ok(tg_model_weight(model, index, &weight));
    return weight.data;
}

/* What the library has logged at one level since listening began. */
static char heard[8192];

static inline void hear(void *wanted, tg_log_level level, const char *message) {
    if (level == *(tg_log_level *)wanted)
        snprintf(heard + strlen(heard), sizeof heard - strlen(heard), "%s\n", message);
}

static inline void listen_to(tg_log_level level) {
    static tg_log_level wanted;
    wanted = level;
    heard[0] = '\0';
    tg_log_set_callback(hear, &wanted);
}

#define assert_heard(text) assert_non_null(strstr(heard, text))

#endif
