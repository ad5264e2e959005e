/* What goes into a call and what comes out: rows, output modes, markers, streams, evaluation's last rows. */
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

static const float *rows_of_x(void) {
    return small_arrays()[0].data;
}

/* y = the loss marker on gain * x * x, with a gain of 1. */
static tg_model *marked_model(const char *reduction, int64_t batch) {
    tg_network *network = new_network(20, TG_SHAPE(batch, FEATURES));
    add_typed(network, "gain", TG_F32, (tg_shape){0}, 0);
    LINES(network, "squares = Mul x x", "scaled = Mul squares gain");
    add_line(network, "y = tegula.Loss scaled", TEXT("reduction", reduction));
    tg_model *model = finish(network);
    *elements_of(model, "gain") = 1;
    return model;
}

static double squares_of_rows(int64_t first, int64_t count) {
    double sum = 0;
    for (int64_t i = first * FEATURES; i < (first + count) * FEATURES; i++)
        sum += rows_of_x()[i] * rows_of_x()[i];
    return sum;
}

static void assert_elements(const tg_array *array, const double *expected, int64_t count) {
    assert_int_equal(tg_shape_count(&array->shape), count);
    for (int64_t i = 0; i < count; i++)
        assert_float_equal(((const float *)array->data)[i], expected[i], 1e-4);
}

/* With one row in a micro-batch, each output tells which row it came from. */
TEST(outputs_come_back_as_the_mode_says) {
    enum { D = 4, A = 3, R = 2, ALL = D * A * R };
    training run;
    training_init(&run, 1);
    run.model = marked_model("sum", TG_SIZE_BATCH);
    tg_optimizer still;
    tg_optimizer_init(&still, TG_OPTIMIZER_SGD);
    still.learning_rate = 0;
    run.options.optimizer = &still;
    run.options.accumulate = A;
    run.options.replicas = R;
    assert_ok(tg_executor_create(run.model, &run.options, NULL, &run.executor));
    double all[ALL];
    double every[ALL / 2];
    double sums[R] = {0};
    for (int i = 0; i < ALL; i++) {
        sums[i % R] += all[i] = squares_of_rows(i, 1);
        if (i / (A * R) % 2) every[i / (2 * A * R) * A * R + i % (A * R)] = all[i];
    }
    tg_call_options call = {sizeof call, D, TG_OUTPUT_DEFAULT, .period = 2};
    assert_elements(result_of(run.executor, ALL, &call, "loss"), all + ALL - R, R);
    assert_int_equal(tg_executor_steps(run.executor), D);
    call.output_mode = TG_OUTPUT_ALL;
    assert_elements(result_of(run.executor, ALL, &call, "loss"), all, ALL);
    call.output_mode = TG_OUTPUT_SUM;
    assert_elements(result_of(run.executor, ALL, &call, "loss"), sums, R);
    call.output_mode = TG_OUTPUT_EVERY;
    assert_elements(result_of(run.executor, ALL, &call, "loss"), every, ALL / 2);
    assert_int_equal(result_of(run.executor, ALL - 1, &call, "loss")->shape.size[0], ALL - 1);

    tg_executor *reader = executor_for(run.model, TG_MODE_INFERENCE, 1);
    call.output_mode = TG_OUTPUT_DEFAULT;
    assert_elements(result_of(reader, D, &call, "y"), all, D);
    tg_executor_destroy(reader);
    training_finish(&run);
}

TEST(a_marked_loss_needs_no_head) {
    static const char *const reductions[] = {"mean", "sum", "none"};
    for (int r = 0; r < TG_COUNT_OF(reductions); r++) {
        training run;
        training_init(&run, ROWS);
        run.model = marked_model(reductions[r], TG_SIZE_BATCH);
        run.options.return_outputs = true;
        run.options.gradients = (const char *[]){"x", "gain"};
        run.options.gradient_count = 2;
        assert_ok(tg_executor_create(run.model, &run.options, NULL, &run.executor));
        const tg_array *outputs = NULL;
        int32_t count = 0;
        assert_ok(call_on_rows(run.executor, ROWS, NULL, &outputs, &count));
        double factor = r == 0 ? 1.0 / (ROWS * FEATURES) : 1;
        double loss = factor * squares_of_rows(0, ROWS);
        assert_int_equal(named(outputs, count, "loss")->shape.rank, 0);
        assert_elements(named(outputs, count, "loss"), &loss, 1);
        assert_elements(named(outputs, count, "gain.grad"), &loss, 1);
        assert_float_equal(((float *)named(outputs, count, "x.grad")->data)[5], 2 * factor * rows_of_x()[5],
                           1e-6);
        assert_int_equal(named(outputs, count, "y")->shape.rank, r == 2 ? 2 : 0);
        if (r < 2) assert_elements(named(outputs, count, "y"), &loss, 1);

        assert_ok(tg_executor_upload(run.executor));
        assert_ok(tg_model_save(run.model, "saved.onnx"));
        tg_model *saved = NULL;
        assert_ok(tg_model_open("saved.onnx", 0, &saved));
        tg_executor *reader = executor_for(saved, TG_MODE_INFERENCE, ROWS);
        assert_float_equal(*(float *)result_of(reader, ROWS, NULL, "y")->data,
                           *(float *)named(outputs, count, "y")->data, 1e-5);
        tg_executor_destroy(reader);
        tg_model_destroy(saved);
        training_finish(&run);
    }
}

TEST(whole_inputs_need_no_batch_axis_and_can_be_printed) {
    for (tg_dtype precision = TG_F32; precision <= TG_BF16; precision++) {
        tg_network *network = new_network(20, TG_SHAPE(3));
        add_typed(network, "gain", TG_F32, (tg_shape){0}, 0);
        add_line(network, "shown = tegula.Print gain", TEXT("title", "the gain"));
        LINES(network, "scaled = Mul x shown");
        add_line(network, "seen = tegula.Print scaled", INTEGER("print_gradient", 1));
        add_line(network, "y = tegula.Loss seen", TEXT("reduction", "sum"));
        training run;
        training_init(&run, TG_WHOLE_ARRAYS);
        run.model = finish(network);
        run.options.precision = precision;
        run.options.loss_scale = 1;
        *elements_of(run.model, "gain") = 2;
        assert_ok(tg_executor_create(run.model, &run.options, NULL, &run.executor));
        listen_to(TG_LOG_PRINT);
        assert_ok(tg_executor_call(run.executor,
                                   &(tg_array){"x", TG_F32, TG_SHAPE(3), (float[]){1, 2.5F, -3}}, 1, NULL,
                                   NULL, NULL));
        assert_heard("the gain: f32 []: 2\n");
        assert_heard("[3]: 2 5 -6\ngradient of seen: ");
        assert_heard("[3]: 1 1 1\n");
        assert_null(strstr(heard, "gradient of the gain"));
        assert_float_equal(*elements_of(run.model, "gain"), 2 - 0.01 * 0.5, 1e-6);
        training_finish(&run);
    }
}

static double evaluate(tg_model *model, int64_t micro_batch, int32_t replicas) {
    training run;
    training_init(&run, micro_batch);
    run.model = model;
    run.options.mode = TG_MODE_EVALUATION;
    run.options.replicas = replicas;
    assert_ok(small_data_create(&run.data));
    assert_ok(tg_executor_create(model, &run.options, run.data, &run.executor));
    tg_metrics first = TG_METRICS_INIT;
    tg_metrics again = TG_METRICS_INIT;
    assert_ok(tg_executor_evaluate(run.executor, run.data, &first));
    assert_ok(tg_executor_evaluate(run.executor, run.data, &again));
    assert_true(first.loss == again.loss);
    training_finish(&run);
    return first.loss;
}

/* The model reduces over rows itself, and then takes a root if asked. */
static tg_model *scalar_model(int64_t batch, bool takes_root) {
    tg_network *network = new_network(20, TG_SHAPE(batch, FEATURES));
    LINES(network, "squares = Mul x x");
    add_line(network, "mean = ReduceMean squares", INTEGER("keepdims", 0));
    LINES(network, takes_root ? "loss = Sqrt mean" : "loss = Identity mean", "y = tegula.Loss loss");
    return finish(network);
}

TEST(evaluation_takes_every_row_once) {
    double total = squares_of_rows(0, DATA_ROWS);
    static const int64_t sizes[] = {5, 7, 8, 64};
    for (int s = 0; s < TG_COUNT_OF(sizes); s++) {
        int64_t rows = sizes[s];
        double mean = total / (DATA_ROWS * FEATURES);
        assert_float_equal(evaluate(marked_model("mean", TG_SIZE_BATCH), rows, 1 + s), mean, 1e-6);
        assert_float_equal(evaluate(scalar_model(TG_SIZE_BATCH, false), rows, 1 + s), mean, 1e-6);
        assert_float_equal(evaluate(scalar_model(rows, false), rows, 1 + s), mean, 1e-5);
        assert_float_equal(evaluate(marked_model("sum", TG_SIZE_BATCH), rows, 1),
                           total * (double)rows / DATA_ROWS, 1e-3);
        assert_float_equal(evaluate(marked_model("sum", rows), rows, 1), total * (double)rows / DATA_ROWS,
                           1e-3);
    }
    double roots = 32 * sqrt(squares_of_rows(0, 32) / (32 * FEATURES)) +
                   18 * sqrt(squares_of_rows(32, 18) / (18 * FEATURES));
    assert_float_equal(evaluate(scalar_model(TG_SIZE_BATCH, true), 32, 1), roots / DATA_ROWS, 1e-6);
}

typedef struct streaming {
    training run;
    float losses[5];
    int64_t stop_at, fail_at, bad_label_at;
} streaming;

static tg_status fill(void *context, int64_t step, const tg_array *inputs, int32_t count) {
    streaming *self = context;
    assert_fails(tg_executor_train(self->run.executor, 1, NULL), TG_INVALID, "inside a run");
    for (int i = 0; i < 2; i++) {
        const tg_array *input = named(inputs, count, small_arrays()[i].name);
        size_t bytes = (size_t)tg_shape_bytes(&input->shape, input->type);
        memcpy(input->data, (char *)small_arrays()[i].data + (size_t)step * bytes, bytes);
    }
    if (step == self->bad_label_at) *(int32_t *)named(inputs, count, "label")->data = CLASSES;
    return step == self->fail_at ? TG_IO_ERROR : TG_OK;
}

static tg_status take(void *context, int64_t step, const tg_array *outputs, int32_t count) {
    streaming *self = context;
    const float *halves = named(outputs, count, "loss")->data;
    self->losses[step] = (halves[0] + halves[1]) / 2;
    if (step == 1) fingerprint(self->run.model);
    if (step == self->stop_at) tg_executor_request_stop(self->run.executor);
    return TG_OK;
}

static void start_in_order(training *run) {
    training_init(run, ROWS);
    run->options.accumulate = 2;
    run->options.shuffle = false;
    small_start(run, TG_F32);
}

TEST(a_stream_trains_as_a_dataset_does) {
    training plain;
    start_in_order(&plain);
    float losses[5];
    assert_ok(tg_executor_train(plain.executor, 5, losses));
    streaming self = {.stop_at = -1, .fail_at = -1, .bad_label_at = -1};
    start_in_order(&self.run);
    assert_ok(tg_executor_stream(self.run.executor, 5, fill, take, &self));
    for (int i = 0; i < 5; i++) assert_float_equal(self.losses[i], losses[i], 1e-6);
    assert_int_equal(fingerprint(self.run.model), training_finish(&plain));

    self.stop_at = 2;
    assert_fails(tg_executor_stream(self.run.executor, 5, fill, take, &self), TG_STOPPED, "after 3 steps");
    self.fail_at = 1;
    assert_fails(tg_executor_stream(self.run.executor, 5, fill, NULL, &self), TG_IO_ERROR,
                 "fills the inputs");
    self.bad_label_at = 0;
    assert_fails(tg_executor_stream(self.run.executor, 5, fill, NULL, &self), TG_INVALID, "'label'");
    assert_int_equal(tg_executor_steps(self.run.executor), 5 + 3 + 1);
    training_finish(&self.run);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(outputs_come_back_as_the_mode_says),
                                       cmocka_unit_test(a_marked_loss_needs_no_head),
                                       cmocka_unit_test(whole_inputs_need_no_batch_axis_and_can_be_printed),
                                       cmocka_unit_test(evaluation_takes_every_row_once),
                                       cmocka_unit_test(a_stream_trains_as_a_dataset_does)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
