/* Running out of memory, null handles, calls in the wrong order, and option structs of other versions. Leaks
 * show under the address sanitizer. */
#include <jansson.h>

#include "tests/executor/small.h"
#include "tests/support/scratch.h"

/* The thread sanitizer is slow to set executors up, and has nothing to find in most of the failures. */
#ifdef __SANITIZE_THREAD__
enum { STRIDE = 17 };
#else
enum { STRIDE = 1 };
#endif

typedef struct session {
    training run;
    tg_optimizer optimizer;
    tg_executor *other;
    tg_model *loaded;
    tg_dataset *outputs;
    tg_checkpointer *writer;
    tg_checkpoint *checkpoint;
} session;

static void open_session(session *self) {
    *self = (session){0};
    training_init(&self->run, ROWS);
    tg_optimizer_init(&self->optimizer, TG_OPTIMIZER_ADAM);
    self->run.options.optimizer = &self->optimizer;
    self->run.machine.worker_count = 1;
}

static void close_session(session *self) {
    tg_checkpoint_close(self->checkpoint);
    tg_checkpointer_destroy(self->writer);
    tg_dataset_destroy(self->outputs);
    tg_executor_destroy(self->other);
    tg_executor_destroy(self->run.executor);
    tg_dataset_destroy(self->run.data);
    tg_model_destroy(self->loaded);
    tg_model_destroy(self->run.model);
}

/* Fails each allocation of `act` in turn. A failure must leave things so that acting again, if `can_repeat`,
 * ends as if there had been none. */
static void sweep(const char *what, void (*prepare)(session *), tg_status (*act)(session *),
                  bool can_repeat) {
    uint64_t expected = 0;
    int64_t total = 0;
    for (int64_t failing = 0; failing <= total; failing += STRIDE) {
        session self;
        open_session(&self);
        if (prepare) prepare(&self);
        int64_t before = tg_alloc_count();
        tg_alloc_fail_at(failing ? before + failing : 0);
        tg_status status = act(&self);
        tg_alloc_fail_at(0);
        if (failing == 0) total = tg_alloc_count() - before;
        if ((status == TG_OK) != (failing == 0) || (failing && !strstr(tg_last_error(), "memory")) ||
            (failing && status != TG_NO_MEMORY))
            fail_msg("%s, allocation %d of %d: status %d, \"%s\"", what, (int)failing, (int)total, status,
                     tg_last_error());
        if (can_repeat) {
            if (status != TG_OK) assert_ok(act(&self));
            assert_ok(tg_executor_train(self.run.executor, 2, NULL));
            if (failing == 0) expected = fingerprint(self.run.model);
            assert_int_equal(fingerprint(self.run.model), expected);
        }
        close_session(&self);
    }
    print_message("%s: %d allocations\n", what, (int)total);
    assert_true(total > 0);
}

static tg_status create_and_run(session *self) {
    training *run = &self->run;
    TG_TRY(small_model_create(TG_F32, &run->model));
    TG_TRY(small_data_create(&run->data));
    TG_TRY(tg_executor_create(run->model, &run->options, run->data, &run->executor));
    TG_TRY(tg_executor_set_data(run->executor, run->data, NULL));
    TG_TRY(tg_executor_train(run->executor, 2, NULL));
    TG_TRY(call_on_rows(run->executor, tg_executor_rows_per_step(run->executor), NULL, NULL, NULL));
    return tg_executor_download(run->executor);
}

static void ask_for_a_pipeline(session *self) {
    tg_options *options = &self->run.options;
    options->devices = options->replicas = options->accumulate = 2;
    options->schedule = "zb-h1";
    options->recompute = options->return_outputs = true;
    options->precision = TG_F16;
    self->run.machine.exchange = TG_EXCHANGE_ISOLATED;
}

static void train_a_little(session *self) {
    small_start(&self->run, TG_F32);
    assert_ok(tg_executor_train(self->run.executor, 2, NULL));
}

static tg_status detach_and_change_form(session *self) {
    tg_optimizer clipped = self->optimizer;
    clipped.clip_norm = 0.1;
    TG_TRY(tg_executor_set_optimizer(self->run.executor, &clipped));
    TG_TRY(tg_executor_detach(self->run.executor));
    return tg_executor_attach(self->run.executor);
}

static tg_status take_other_shapes(session *self) {
    TG_TRY(tg_executor_evaluate(self->run.executor, self->run.data, &(tg_metrics)TG_METRICS_INIT));
    return call_on_rows(self->run.executor, ROWS - 1, NULL, NULL, NULL);
}

static tg_status step_in_parts(session *self) {
    tg_executor *executor = self->run.executor;
    tg_activations *first = NULL;
    tg_activations *second = NULL;
    tg_status status = tg_executor_forward(executor, small_arrays(), 2, &first, NULL, NULL);
    if (status == TG_OK) status = tg_executor_forward(executor, small_arrays(), 2, &second, NULL, NULL);
    if (status == TG_OK) status = tg_executor_backward(executor, first, NULL, 0, NULL, NULL);
    tg_activations_release(first);
    tg_activations_release(second);
    return status == TG_OK ? tg_executor_update(executor) : status;
}

static tg_status infer(session *self) {
    tg_options options = self->run.options;
    options.mode = TG_MODE_INFERENCE;
    if (!self->other) TG_TRY(tg_executor_create(self->run.model, &options, self->run.data, &self->other));
    return tg_executor_infer(self->other, self->run.data, &self->outputs);
}

static tg_status fill_nothing(void *context, int64_t step, const tg_array *arrays, int32_t count) {
    (void)context, (void)step, (void)arrays, (void)count;
    return TG_OK;
}

static void make_marked_evaluator(session *self) {
    tg_network *network = new_network(20, TG_SHAPE(TG_SIZE_BATCH, FEATURES));
    LINES(network, "shown = tegula.Print x");
    add_line(network, "y = tegula.Loss shown", TEXT("reduction", "sum"));
    self->run.model = finish(network);
    self->other = executor_for(self->run.model, TG_MODE_EVALUATION, ROWS);
    assert_ok(small_data_create(&self->run.data));
}

static tg_status evaluate_and_stream(session *self) {
    TG_TRY(tg_executor_evaluate(self->other, self->run.data, &(tg_metrics)TG_METRICS_INIT));
    return tg_executor_stream(self->other, 2, fill_nothing, fill_nothing, NULL);
}

TEST(running_out_of_memory) {
    sweep("one device", NULL, create_and_run, false);
    sweep("a pipeline", ask_for_a_pipeline, create_and_run, false);
    sweep("detaching", train_a_little, detach_and_change_form, true);
    sweep("other shapes", train_a_little, take_other_shapes, true);
    sweep("a step in parts", train_a_little, step_in_parts, false);
    sweep("inference", train_a_little, infer, true);
    sweep("evaluation", make_marked_evaluator, evaluate_and_stream, false);
}

static tg_status save(session *self) {
    return tg_executor_save(self->run.executor, "saved");
}

static tg_status write_checkpoint(session *self) {
    if (!self->writer) TG_TRY(tg_checkpointer_create("checkpoint", &self->writer));
    TG_TRY(tg_checkpointer_write(self->writer, self->run.executor, "note"));
    return tg_checkpointer_wait(self->writer);
}

static tg_status load(session *self) {
    return tg_executor_load("saved", &self->run.machine, &self->loaded, &self->other);
}

static tg_status resume(session *self) {
    if (!self->checkpoint) TG_TRY(tg_checkpoint_open("checkpoint", &self->checkpoint));
    TG_TRY(tg_checkpoint_restore(self->checkpoint, self->run.executor));
    return tg_checkpoint_compare(self->checkpoint, self->run.executor);
}

TEST(running_out_of_memory_with_files) {
    sweep("saving", train_a_little, save, true);
    sweep("a checkpoint", train_a_little, write_checkpoint, true);
    sweep("loading", NULL, load, false);
    sweep("resuming", train_a_little, resume, true);
    assert_int_equal(empty_scratch(), 2);
}

static int64_t json_countdown;

static void *allocate_json(size_t bytes) {
    return --json_countdown == 0 ? NULL : malloc(bytes);
}

/* jansson allocates for itself. Its parser is left out, since it drops bytes when memory runs out. */
TEST(running_out_of_memory_while_writing_json) {
    session self;
    open_session(&self);
    train_a_little(&self);
    json_set_alloc_funcs(allocate_json, free);
    for (int64_t failing = 1; json_countdown <= 0; failing += 7L * STRIDE) {
        json_countdown = failing;
        if (save(&self) != TG_OK) continue;
        int64_t left = json_countdown;
        json_countdown = 0;
        assert_ok(tg_executor_load_state(self.run.executor, "saved"));
        json_countdown = left;
    }
    json_set_alloc_funcs(malloc, free);
    close_session(&self);
}

#define assert_refused(call) assert_int_equal(call, TG_INVALID)

TEST(null_handles) {
    session self;
    open_session(&self);
    train_a_little(&self);
    assert_ok(write_checkpoint(&self));
    assert_ok(resume(&self));
    tg_executor *executor = self.run.executor;
    tg_progress progress = TG_PROGRESS_INIT;
    float moment = 0;
    tg_status (*const take_an_executor[])(tg_executor *) = {tg_executor_attach, tg_executor_detach,
                                                            tg_executor_upload, tg_executor_download};
    for (int i = 0; i < TG_COUNT_OF(take_an_executor); i++) assert_refused(take_an_executor[i](NULL));
    tg_status (*const take_a_path[])(tg_executor *, const char *) = {tg_executor_save, tg_executor_save_state,
                                                                     tg_executor_load_state};
    for (int i = 0; i < TG_COUNT_OF(take_a_path); i++) {
        assert_refused(take_a_path[i](NULL, "checkpoint"));
        assert_refused(take_a_path[i](executor, NULL));
        assert_refused(take_a_path[i](executor, "no/such/folder"));
        assert_refused(take_a_path[i](executor, "."));
    }
    assert_refused(tg_executor_create(NULL, NULL, NULL, &self.other));
    assert_refused(tg_executor_create(self.run.model, NULL, NULL, NULL));
    assert_refused(tg_executor_load(NULL, NULL, &self.loaded, &self.other));
    assert_refused(tg_executor_load("checkpoint", NULL, NULL, NULL));
    assert_refused(tg_checkpoint_open("checkpoint", NULL));
    assert_refused(tg_checkpointer_create(NULL, &(tg_checkpointer *){NULL}));
    assert_refused(tg_checkpointer_create("another", NULL));
    assert_refused(tg_checkpointer_wait(NULL));
    assert_refused(tg_executor_train(NULL, 1, NULL));
    assert_refused(tg_executor_evaluate(NULL, self.run.data, &(tg_metrics)TG_METRICS_INIT));
    assert_refused(tg_executor_infer(NULL, self.run.data, &self.outputs));
    /* First with no executor, and then with nothing else. */
    for (int given = 0; given < 2; given++) {
        tg_executor *first = given ? executor : NULL;
        assert_refused(tg_executor_set_data(first, given ? NULL : self.run.data, NULL));
        assert_refused(tg_executor_check_data(first, given ? NULL : self.run.data));
        assert_refused(tg_executor_synthetic_data(first, given ? NULL : &self.outputs));
        assert_refused(tg_executor_set_optimizer(first, given ? NULL : &self.optimizer));
        assert_refused(tg_executor_call(first, given ? NULL : small_arrays(), 2, NULL, NULL, NULL));
        assert_refused(tg_executor_stream(first, 1, given ? NULL : fill_nothing, NULL, NULL));
        assert_refused(tg_executor_get_progress(first, given ? NULL : &progress));
        assert_refused(tg_executor_set_progress(first, given ? NULL : &progress));
        assert_refused(tg_executor_read_moment(first, "gain", TG_MOMENT_FIRST, given ? NULL : &moment, 1));
        assert_refused(tg_executor_write_moment(first, given ? NULL : "gain", TG_MOMENT_FIRST, &moment, 1));
        assert_refused(tg_checkpoint_restore(given ? NULL : self.checkpoint, first));
        assert_refused(tg_checkpoint_compare(given ? NULL : self.checkpoint, first));
        assert_refused(tg_checkpointer_write(given ? NULL : self.writer, first, NULL));
    }
    tg_executor_request_stop(NULL);
    tg_checkpointer_sync_first(NULL, 0);
    assert_false(tg_executor_cancel_stop(NULL) || tg_executor_is_attached(NULL) ||
                 tg_executor_options(NULL) || tg_executor_steps(NULL) || tg_executor_rows_per_step(NULL) ||
                 tg_executor_exchanged_bytes(NULL) || tg_executor_has_moment(NULL, "gain", TG_MOMENT_FIRST) ||
                 tg_executor_transfers(NULL) || tg_checkpoint_options(NULL) || *tg_checkpoint_note(NULL));
    close_session(&self);
}

TEST(wrong_order_and_wrong_shapes) {
    session self;
    open_session(&self);
    assert_ok(small_model_create(TG_F32, &self.run.model));
    assert_ok(small_data_create(&self.run.data));
    tg_executor *trainer = self.run.executor = executor_for(self.run.model, TG_MODE_TRAINING, ROWS);
    tg_executor *reader = self.other = executor_for(self.run.model, TG_MODE_INFERENCE, ROWS);
    assert_fails(tg_executor_train(trainer, 1, NULL), TG_INVALID, "tg_executor_set_data first");

    assert_fails(tg_executor_set_data(reader, self.run.data, NULL), TG_INVALID, "compiled for inference");
    assert_fails(tg_executor_set_optimizer(reader, &self.optimizer), TG_INVALID, "compiled for inference");
    tg_array unequal[] = {small_arrays()[0], small_arrays()[1]};
    unequal[0].shape.size[0] = ROWS;
    assert_fails(tg_executor_call(trainer, unequal, 2, NULL, NULL, NULL), TG_INVALID, "50 rows");
    tg_array x = {"x", TG_F32, TG_SHAPE(ROWS, FEATURES), small_arrays()[0].data};
    assert_fails(tg_executor_call(trainer, &x, 1, NULL, NULL, NULL), TG_INVALID, "no array 'label'");
    x.shape.size[1]--;
    assert_fails(tg_executor_call(reader, &x, 1, NULL, NULL, NULL), TG_INVALID, "takes rows of [6]");
    assert_ok(call_on_rows(trainer, ROWS, NULL, NULL, NULL));
    close_session(&self);
}

/* Each struct is allocated at its earlier size, so that the sanitizer sees any access past it. */
TEST(earlier_and_later_option_structs) {
    size_t sizes[] = {offsetof(tg_options, accumulate), offsetof(tg_optimizer, groups),
                      offsetof(tg_machine_options, exchange), offsetof(tg_call_options, output_mode)};
    void *structs[TG_COUNT_OF(sizes)];
    for (int i = 0; i < TG_COUNT_OF(sizes); i++) structs[i] = tg_alloc(sizes[i], 1);
    tg_options *options = structs[0];
    tg_options_init_sized(options, sizes[0]);
    tg_optimizer_init_sized(structs[1], TG_OPTIMIZER_ADAM, sizes[1]);
    tg_machine_options_init_sized(structs[2], sizes[2]);
    tg_call_options_init_sized(structs[3], sizes[3]);
    options->optimizer = structs[1];
    options->machine = structs[2];

    training runs[2];
    for (int earlier = 0; earlier < 2; earlier++) {
        training *run = &runs[earlier];
        tg_optimizer adam;
        tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
        training_init(run, 0);
        run->options.optimizer = &adam;
        assert_ok(small_model_create(TG_F32, &run->model));
        assert_ok(tg_executor_create(run->model, earlier ? options : &run->options, NULL, &run->executor));
        assert_ok(call_on_rows(run->executor, ROWS, earlier ? structs[3] : NULL, NULL, NULL));
    }
    tg_executor *executor = NULL;
    runs[0].options.size += 8;
    assert_fails(tg_executor_create(runs[0].model, &runs[0].options, NULL, &executor), TG_INVALID,
                 "later Tegula");
    assert_fails(tg_executor_create(runs[0].model, &(tg_options){0}, NULL, &executor), TG_INVALID,
                 "tg_options_init");
    assert_int_equal(training_finish(&runs[0]), training_finish(&runs[1]));
    for (int i = 0; i < TG_COUNT_OF(sizes); i++) tg_free(structs[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(running_out_of_memory),
                                       cmocka_unit_test(running_out_of_memory_with_files),
                                       cmocka_unit_test(running_out_of_memory_while_writing_json),
                                       cmocka_unit_test(null_handles),
                                       cmocka_unit_test(wrong_order_and_wrong_shapes),
                                       cmocka_unit_test(earlier_and_later_option_structs)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
