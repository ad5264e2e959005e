/* Saved executors and checkpoints. */
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "runtime/state/device_copy.h"
#include "tests/executor/small.h"
#include "tests/support/scratch.h"

enum { BEFORE = 7, AFTER = 9 };

/* What the other process does. */
static int go_on(void) {
    training run = {0};
    assert_ok(tg_executor_load("saved", NULL, &run.model, &run.executor));
    assert_ok(small_data_create(&run.data));
    assert_ok(tg_executor_set_data(run.executor, run.data, NULL));
    assert_ok(tg_executor_train(run.executor, AFTER, NULL));
    assert_ok(tg_model_save(run.model, "after.safetensors"));
    training_finish(&run);
    return 0;
}

static uint64_t bits_from_another_process(void) {
    pid_t child = 0;
    int status = -1;
    assert_int_equal(
        posix_spawn(&child, "/proc/self/exe", NULL, NULL, (char *[]){"test", "go-on", NULL}, environ), 0);
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    training run = {0};
    assert_ok(small_model_create(TG_F32, &run.model));
    assert_ok(tg_model_load(run.model, "after.safetensors"));
    return training_finish(&run);
}

static void init_adamw(training *run, tg_optimizer *adamw) {
    static const tg_parameter_group no_decay = {"norm.*", NAN, 0, NAN, NAN, NAN, NAN};
    tg_optimizer_init(adamw, TG_OPTIMIZER_ADAMW);
    adamw->learning_rate = 0.05;
    adamw->groups = &no_decay;
    adamw->group_count = 1;
    adamw->warmup_steps = 3;
    adamw->decay = TG_DECAY_COSINE;
    adamw->decay_steps = 20;
    training_init(run, ROWS);
    run->options.optimizer = adamw;
    run->options.seed = UINT64_MAX - 5;
}

TEST(a_loaded_executor_goes_on_bit_for_bit) {
    for (int way = 0; way < 5; way++) {
        training run;
        tg_optimizer optimizer;
        init_adamw(&run, &optimizer);
        if (way == 2) run.options.precision = TG_F16;
        if (way == 3) run.options.devices = run.options.replicas = run.options.accumulate = 2;
        if (way == 3) run.machine = (tg_machine_options){sizeof run.machine, "ipu-mk1", .tile_count = 5};
        if (way == 4)
            optimizer =
                (tg_optimizer){sizeof optimizer, TG_OPTIMIZER_SGD, 0.1, .momentum = 0.9, .clip_norm = 0.5};
        small_start(&run, way == 1 ? TG_F16 : TG_F32);
        assert_ok(tg_executor_train(run.executor, BEFORE, NULL));
        optimizer.momentum = optimizer.clip_norm = 0;
        assert_ok(tg_executor_set_optimizer(run.executor, &optimizer));
        if (way == 2) assert_ok(tg_executor_detach(run.executor));
        assert_ok(tg_executor_save(run.executor, "saved"));
        assert_int_equal(tg_executor_is_attached(run.executor), way != 2);
        assert_int_equal(tg_executor_transfers(run.executor)->downloads, 1);
        assert_int_equal(tg_executor_transfers(run.executor)->moment_downloads, 1);
        assert_ok(tg_executor_train(run.executor, AFTER, NULL));
        assert_int_equal(bits_from_another_process(), training_finish(&run));
    }
}

/* Its products are large enough to be done in bf16, on a processor that can. */
TEST(a_loaded_executor_multiplies_as_the_saved_one_does) {
    tg_model *models[2] = {NULL};
    tg_executor *executors[2] = {NULL};
    tg_dataset *data = NULL;
    float losses[2][2];
    tg_options options;
    tg_options_init(&options);
    options.precision = TG_BF16;
    options.micro_batch = 256;
    assert_ok(tg_model_open("mlp:width=128,image=16", 0, &models[0]));
    assert_ok(tg_executor_create(models[0], &options, NULL, &executors[0]));
    assert_ok(tg_executor_synthetic_data(executors[0], &data));
    assert_ok(tg_executor_save(executors[0], "saved"));
    assert_ok(tg_executor_load("saved", NULL, &models[1], &executors[1]));
    for (int i = 0; i < 2; i++) {
        assert_ok(tg_executor_set_data(executors[i], data, NULL));
        assert_ok(tg_executor_train(executors[i], 2, losses[i]));
        tg_executor_destroy(executors[i]);
        tg_model_destroy(models[i]);
    }
    tg_dataset_destroy(data);
    assert_memory_equal(losses[0], losses[1], sizeof losses[0]);
}

TEST(an_offline_executor_runs_only_once_loaded) {
    uint64_t bits[2];
    for (int offline = 0; offline < 2; offline++) {
        training run;
        tg_optimizer optimizer;
        init_adamw(&run, &optimizer);
        run.machine.offline = offline;
        small_start(&run, TG_F32);
        assert_int_equal(tg_executor_is_attached(run.executor), !offline);
        assert_fails(tg_executor_train(run.executor, AFTER, NULL), offline ? TG_INVALID : TG_OK,
                     "offline target");
        assert_ok(tg_executor_save(run.executor, "saved"));
        assert_int_equal(tg_executor_transfers(run.executor)->uploads, !offline);
        bits[offline] = training_finish(&run);
    }
    assert_int_equal(bits_from_another_process(), bits[0]);
}

TEST(shapes_that_the_sample_gave_are_saved) {
    tg_network *network = new_network(20, TG_SHAPE(TG_SIZE_OPEN, TG_SIZE_OPEN));
    tg_network_add_input(network, "sizes", TG_I64, &TG_SHAPE(2), NULL);
    LINES(network, "flat = Reshape x sizes");
    add_line(network, "y = Transpose flat", INTEGERS("perm", 1, 0));
    training run;
    training_init(&run, TG_WHOLE_ARRAYS);
    run.model = finish(network);
    run.options.mode = TG_MODE_INFERENCE;
    assert_ok(small_data_create(&run.data));
    assert_ok(tg_dataset_add_array(run.data, &(tg_array){"sizes", TG_I64, TG_SHAPE(2), (int64_t[]){100, 3}}));
    assert_ok(tg_executor_create(run.model, &run.options, run.data, &run.executor));
    assert_ok(tg_executor_save(run.executor, "saved"));
    training_finish(&run);

    training_init(&run, 0);
    assert_ok(tg_executor_load("saved", &run.machine, &run.model, &run.executor));
    const tg_array *y = result_of(run.executor, DATA_ROWS, NULL, "y");
    assert_true(tg_shape_equal(&y->shape, &TG_SHAPE(3, 100)));
    assert_true(((float *)y->data)[1] == ((float *)small_arrays()[0].data)[3]);
    training_finish(&run);
}

TEST(a_snapshot_is_of_its_moment) {
    training run;
    tg_optimizer optimizer;
    init_adamw(&run, &optimizer);
    small_start(&run, TG_F32);
    tg_checkpointer *writer = NULL;
    tg_checkpointer *other = NULL;
    assert_ok(tg_checkpointer_create("checkpoint", &writer));
    assert_fails(tg_checkpointer_create("./checkpoint", &other), TG_INVALID, "in use by another run");
    assert_ok(tg_executor_train(run.executor, BEFORE, NULL));
    assert_ok(tg_checkpointer_write(writer, run.executor, "a \"note\""));
    assert_ok(tg_executor_train(run.executor, AFTER, NULL));
    assert_int_equal(tg_executor_transfers(run.executor)->downloads, 0);
    assert_int_equal(tg_executor_transfers(run.executor)->snapshots, 1);
    uint64_t expected = training_finish(&run);
    assert_ok(tg_checkpointer_wait(writer));
    tg_checkpointer_destroy(writer);

    tg_checkpoint *checkpoint = NULL;
    assert_ok(tg_checkpoint_open("checkpoint", &checkpoint));
    assert_string_equal(tg_checkpoint_note(checkpoint), "a \"note\"");
    run.options = *tg_checkpoint_options(checkpoint);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_train(run.executor, 2, NULL));
    assert_ok(tg_checkpoint_restore(checkpoint, run.executor));
    listen_to(TG_LOG_NOTICE);
    assert_ok(tg_checkpoint_compare(checkpoint, run.executor));
    assert_string_equal(heard, "");
    tg_checkpoint_close(checkpoint);
    assert_ok(tg_executor_train(run.executor, AFTER, NULL));
    assert_int_equal(training_finish(&run), expected);
    assert_fails(tg_executor_load("checkpoint", NULL, &run.model, &run.executor), TG_INVALID,
                 "holds no network");
}

/* Each element of the plain tensor is its own position, and the packed one is made from the definition. */
TEST(a_weight_is_unpacked_in_pieces_in_any_order_of_axes) {
    enum { PANEL = 4 };
    static const int32_t orders[][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    const int64_t sizes[] = {11, 6, 5};
    for (int o = 0; o < TG_COUNT_OF(orders); o++) {
        const int32_t *order = orders[o];
        const tg_packing packing = {TG_SHAPE(11, 6, 5), {order[0], order[1], order[2]}, PANEL};
        float stored[12 * 8 * 8] = {0};
        for (int64_t i = 0; i < tg_shape_count(&packing.shape); i++) {
            const int64_t at[] = {i / 30, i / 5 % 6, i % 5};
            const int64_t row =
                (at[order[2]] / PANEL * sizes[order[0]] + at[order[0]]) * sizes[order[1]] + at[order[1]];
            stored[row * PANEL + at[order[2]] % PANEL] = (float)i;
        }
        const int64_t each = 2 * tg_unpacking_unit(&packing);
        for (int64_t first = 0; first < sizes[0]; first += each) {
            float rows[2 * PANEL * 30];
            const int64_t count = tg_min(each, sizes[0] - first);
            tg_unpack_rows(&packing, TG_ISA_PLAIN, stored, first, count, rows);
            for (int64_t i = 0; i < count * 30; i++) assert_true(rows[i] == (float)(first * 30 + i));
        }
    }
}

static size_t read_whole(const char *path, char *bytes, size_t most) {
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    size_t size = fread(bytes, 1, most, file);
    fclose(file);
    assert_in_range(size, 1, most - 1);
    return size;
}

static tg_status open_bytes(const char *bytes, size_t size) {
    /* A new file each time, since rewriting one makes some file systems flush it. */
    remove("damaged");
    FILE *file = fopen("damaged", "wb");
    assert_non_null(file);
    fwrite(bytes, 1, size, file);
    fclose(file);
    tg_checkpoint *checkpoint = NULL;
    tg_status status = tg_checkpoint_open("damaged", &checkpoint);
    tg_checkpoint_close(checkpoint);
    return status;
}

TEST(damage_anywhere_is_found) {
    training run;
    training_init(&run, ROWS);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_save_state(run.executor, "whole"));
    training_finish(&run);
    static char bytes[1 << 14];
    size_t size = read_whole("whole", bytes, sizeof bytes);
    assert_ok(open_bytes(bytes, size));
    for (size_t bit = 0; bit < 8 * size; bit += bit < 800 ? 1 : 9) {
        ((uint8_t *)bytes)[bit / 8] ^= 1U << bit % 8;
        assert_in_range(open_bytes(bytes, size), TG_INVALID, TG_UNSUPPORTED);
        ((uint8_t *)bytes)[bit / 8] ^= 1U << bit % 8;
    }
    for (size_t kept = 0; kept < size; kept += 17) assert_int_equal(open_bytes(bytes, kept), TG_INVALID);
    assert_int_equal(open_bytes(bytes, size + 1), TG_INVALID);
    const char version[] = "\"format_version\":\"";
    ((char *)memmem(bytes, size, version, strlen(version)))[strlen(version)]++;
    assert_fails(open_bytes(bytes, size), TG_UNSUPPORTED, "format version 3");
}

TEST(a_failed_write_keeps_the_last_checkpoint) {
    empty_scratch();
    training run;
    training_init(&run, ROWS);
    small_start(&run, TG_F32);
    tg_checkpointer *writer = NULL;
    assert_ok(tg_checkpointer_create("checkpoint", &writer));
    assert_ok(tg_checkpointer_write_and_wait(writer, run.executor, NULL));
    assert_int_equal(tg_executor_transfers(run.executor)->snapshots, 0);
    uint64_t expected = fingerprint(run.model);
    assert_ok(tg_executor_train(run.executor, 1, NULL));

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){3000, before.rlim_max});
    tg_status started = tg_checkpointer_write(writer, run.executor, NULL);
    tg_status ended = tg_checkpointer_wait(writer);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_ok(started);
    assert_fails(ended, TG_IO_ERROR, "step 1 was not written, and the previous one is kept");

    elements_of(run.model, "first.weight")[FEATURES * HIDDEN - 1] = INFINITY;
    assert_ok(tg_executor_upload(run.executor));
    assert_ok(tg_checkpointer_write(writer, run.executor, NULL));
    assert_fails(tg_checkpointer_write(writer, run.executor, NULL), TG_FAILED,
                 "'first.weight' is NaN or infinite");
    tg_checkpointer_destroy(writer);
    assert_ok(tg_executor_load_state(run.executor, "checkpoint"));
    assert_int_equal(training_finish(&run), expected);
    assert_int_equal(empty_scratch(), 1);
}

static void select_mode(training *run, tg_mode mode, int32_t accumulate) {
    run->options.mode = mode;
    run->options.accumulate = accumulate;
    assert_ok(tg_executor_select(run->executor, run->model, &run->options, run->data));
}

/* 15 steps of 4 rows end at row 12 of the second epoch. In steps of 8, that is in the eighth. */
TEST(the_place_in_the_data_follows_the_rows_of_a_step_in_any_mode) {
    uint64_t expected = 0;
    for (int way = 0; way < 5; way++) {
        training run;
        training_init(&run, ROWS);
        small_start(&run, TG_F32);
        assert_ok(tg_executor_train(run.executor, 15, NULL));
        if (way & 1) select_mode(&run, TG_MODE_EVALUATION, 3);
        assert_ok(tg_executor_save_state(run.executor, "state"));
        select_mode(&run, way & 2 ? TG_MODE_EVALUATION : TG_MODE_TRAINING, way & 2 ? 5 : 2);
        if (way < 4) assert_ok(tg_executor_load_state(run.executor, "state"));
        select_mode(&run, TG_MODE_TRAINING, 2);
        assert_ok(tg_executor_train(run.executor, 1, NULL));
        tg_progress progress = TG_PROGRESS_INIT;
        assert_ok(tg_executor_get_progress(run.executor, &progress));
        assert_int_equal(progress.data_steps, 8);
        uint64_t bits = training_finish(&run);
        if (way == 0) expected = bits;
        assert_int_equal(bits, expected);
    }
}

TEST(another_model_or_optimiser_changes_nothing) {
    training run;
    tg_optimizer optimizer;
    init_adamw(&run, &optimizer);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    assert_ok(tg_executor_save_state(run.executor, "state"));
    uint64_t trained = training_finish(&run);

    training_init(&run, ROWS);
    training_start(&run, "tiny");
    assert_fails(tg_executor_load_state(run.executor, "state"), TG_INVALID, "'gain' is gone");
    training_finish(&run);
    small_start(&run, TG_F32);
    uint64_t untrained = fingerprint(run.model);
    assert_fails(tg_executor_load_state(run.executor, "state"), TG_INVALID, "optimiser adamw");
    assert_int_equal(fingerprint(run.model), untrained);
    assert_ok(tg_model_load(run.model, "state"));
    assert_int_equal(training_finish(&run), trained);
}

TEST(weights_slots_and_attachments_are_found_by_name) {
    training run;
    tg_optimizer optimizer;
    init_adamw(&run, &optimizer);
    small_start(&run, TG_F32);
    assert_ok(tg_executor_train(run.executor, 1, NULL));
    const char *name = "first.weight";
    char text[] = "odd";
    tg_array attached[] = {{name, TG_U8, {1, {3}}, text}, {name, TG_U8, {1, {3}}, text}};
    assert_fails(tg_executor_save_state_with(run.executor, "state", attached, 2), TG_INVALID, "of its own");
    assert_ok(tg_executor_save_state_with(run.executor, "state", attached, 1));
    float moment[FEATURES * HIDDEN];
    assert_ok(tg_executor_read_moment(run.executor, name, TG_MOMENT_SECOND, moment, TG_COUNT_OF(moment)));

    tg_checkpoint *file = NULL;
    assert_ok(tg_checkpoint_open("state", &file));
    assert_memory_equal(tg_checkpoint_attachment(file, name)->data, text, 3);
    assert_memory_equal(tg_checkpoint_weight(file, name)->data, elements_of(run.model, name), sizeof moment);
    assert_memory_equal(tg_checkpoint_slot(file, name, "second_moment")->data, moment, sizeof moment);
    assert_null(tg_checkpoint_slot(file, name, "momentum"));
    assert_null(tg_checkpoint_attachment(file, "first"));
    assert_ok(tg_checkpoint_restore(file, run.executor));
    tg_checkpoint_close(file);
    training_finish(&run);
}

int main(int argc, char **argv) {
    (void)argv;
    if (argc > 1) return go_on();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loaded_executor_goes_on_bit_for_bit),
        cmocka_unit_test(a_loaded_executor_multiplies_as_the_saved_one_does),
        cmocka_unit_test(an_offline_executor_runs_only_once_loaded),
        cmocka_unit_test(shapes_that_the_sample_gave_are_saved),
        cmocka_unit_test(a_snapshot_is_of_its_moment),
        cmocka_unit_test(the_place_in_the_data_follows_the_rows_of_a_step_in_any_mode),
        cmocka_unit_test(a_weight_is_unpacked_in_pieces_in_any_order_of_axes),
        cmocka_unit_test(damage_anywhere_is_found),
        cmocka_unit_test(weights_slots_and_attachments_are_found_by_name),
        cmocka_unit_test(a_failed_write_keeps_the_last_checkpoint),
        cmocka_unit_test(another_model_or_optimiser_changes_nothing)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
