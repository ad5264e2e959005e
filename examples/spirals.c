/* Builds a small network, trains it to tell three spirals apart, evaluates it and saves it.
 *
 *     example_spirals [FILE.onnx | FILE.safetensors]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <tegula/executor.h>
#include <tegula/layer_kinds.h>
#include <tegula/layer_model.h>
#include <tegula/layer_run.h>

enum {
    CLASSES = 3,
    TRAINING_ROWS = 1536,
    TEST_ROWS = 300,
    ROWS = TRAINING_ROWS + TEST_ROWS,
    EPOCHS = 20,
    SEED = 1
};

static float points[ROWS][2];
static int64_t labels[ROWS];

static void check(tg_status status) {
    if (status == TG_OK) return;
    fprintf(stderr, "%s\n", tg_last_error());
    exit(1);
}

/* Multiples of the golden ratio spread evenly, so the test rows fall between the training rows. */
static void make_spirals(void) {
    const double turn = 6.283185307179586;
    for (int row = 0; row < ROWS; row++) {
        labels[row] = row % CLASSES;
        double radius = 0.1 + fmod(row * 0.6180339887, 1);
        double angle = turn * (radius + (double)labels[row] / CLASSES);
        points[row][0] = (float)(radius * cos(angle));
        points[row][1] = (float)(radius * sin(angle));
    }
}

static tg_dataset *take_rows(int first, int count) {
    tg_dataset *data = NULL;
    check(tg_dataset_create(&data));
    check(tg_dataset_add_array(data, &(tg_array){"x", TG_F32, {2, {count, 2}}, points[first]}));
    check(tg_dataset_add_array(data, &(tg_array){"label", TG_I64, {1, {count}}, &labels[first]}));
    return data;
}

int main(int argc, char **argv) {
    make_spirals();
    tg_dataset *training = take_rows(0, TRAINING_ROWS);
    tg_dataset *test = take_rows(TRAINING_ROWS, TEST_ROWS);

    /* Build. The widths that are left out follow from the data. */
    tg_layer *block =
        tg_layer_residual(tg_layer_chain(TG_LAYERS(tg_layer_linear(TG_INFER, TG_INFER), tg_layer_relu())));
    tg_layer *tree = tg_layer_chain(TG_LAYERS(tg_layer_linear(64, TG_INFER), tg_layer_relu(),
                                              tg_layer_clone(block, 2), tg_layer_linear(CLASSES, TG_INFER)));
    check(tg_layer_initialize(tree, tg_dataset_find(training, "x"), NULL, SEED));
    tg_model *model = NULL;
    check(tg_layer_make_model(tree, &(tg_array){.type = TG_F32, .shape = {2, {TG_SIZE_BATCH, 2}}}, NULL,
                              &model));

    /* Compile one executor to train the model, and one to evaluate it. */
    tg_optimizer adam;
    tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
    adam.learning_rate = 0.005;
    tg_options options;
    tg_options_init(&options);
    options.heads = &(tg_head){.kind = TG_LOSS_CROSS_ENTROPY, .weight = 1};
    options.head_count = 1;
    options.optimizer = &adam;
    options.micro_batch = 64;
    options.mode = TG_MODE_TRAINING;
    tg_executor *trainer = NULL;
    check(tg_executor_create(model, &options, training, &trainer));
    options.mode = TG_MODE_EVALUATION;
    tg_executor *evaluator = NULL;
    check(tg_executor_create(model, &options, test, &evaluator));

    /* Train. The evaluator finds the newest weights by itself. */
    int64_t steps_per_epoch = 0;
    check(tg_executor_set_data(trainer, training, &steps_per_epoch));
    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        tg_metrics metrics = TG_METRICS_INIT;
        check(tg_executor_train(trainer, steps_per_epoch, NULL));
        check(tg_executor_evaluate(evaluator, test, &metrics));
        printf("epoch %2d  loss %.4f  accuracy %.1f%%\n", epoch, metrics.loss, 100 * metrics.accuracy);
    }

    check(tg_model_save(model, argc > 1 ? argv[1] : "spirals.onnx"));

    tg_executor_destroy(evaluator);
    tg_executor_destroy(trainer);
    tg_model_destroy(model);
    tg_layer_release(tree);
    tg_dataset_destroy(test);
    tg_dataset_destroy(training);
    return 0;
}
