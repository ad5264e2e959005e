/* Saving and opening ONNX files: round trips, damaged files, and running out of memory. */
#include "base/random.h"
#include "tests/network/networks.h"
#include "tests/support/scratch.h"

#define SMALL_GPT "gpt:layers=1,width=4,heads=2,context=3,classes=5"

static const char path[] = "model.onnx";

static void write_bytes(const void *bytes, size_t count) {
    FILE *file = fopen(path, "wb");
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    fclose(file);
}

static size_t read_bytes(uint8_t *bytes, size_t room) {
    FILE *file = fopen(path, "rb");
    size_t count = fread(bytes, 1, room, file);
    fclose(file);
    assert_true(count > 0 && count < room);
    return count;
}

static void save_builtin(const char *name) {
    tg_model *model = NULL;
    assert_ok(tg_model_open(name, 3, &model));
    assert_ok(tg_model_save(model, path));
    tg_model_destroy(model);
}

static void check_same_graphs(tg_model *const *models) {
    tg_graph graphs[2];
    for (int i = 0; i < 2; i++) assert_ok(build(models[i], TG_MODE_TRAINING, 5, &graphs[i]));
    assert_string_equal(operators_of(&graphs[0]).text, operators_of(&graphs[1]).text);
    for (int i = 0; i < 2; i++) tg_graph_release(&graphs[i]);
}

TEST(a_saved_model_comes_back_the_same) {
    const char *names[] = {"tiny", "unet", "resnet20", SMALL_GPT};
    for (int n = 0; n < TG_COUNT_OF(names); n++) {
        tg_model *models[2];
        assert_ok(tg_model_open(names[n], 3, &models[0]));
        assert_ok(tg_model_set_metadata(models[0], TG_METADATA_CLASSES, "[\"cat\"]"));
        assert_ok(tg_model_save(models[0], path));
        assert_ok(tg_model_open(path, 0, &models[1]));
        assert_string_equal(tg_model_metadata(models[1], TG_METADATA_CLASSES), "[\"cat\"]");
        assert_int_equal(tg_model_weight_count(models[0]), tg_model_weight_count(models[1]));
        for (int32_t i = 0; i < tg_model_weight_count(models[0]); i++) {
            tg_array arrays[2];
            for (int m = 0; m < 2; m++) assert_ok(tg_model_weight(models[m], i, &arrays[m]));
            assert_string_equal(arrays[0].name, arrays[1].name);
            assert_memory_equal(arrays[0].data, arrays[1].data, tg_shape_bytes(&arrays[0].shape, TG_F32));
            assert_int_equal(tg_model_weight_is_trained(models[0], i),
                             tg_model_weight_is_trained(models[1], i));
        }
        check_same_graphs(models);
        for (int m = 0; m < 2; m++) tg_model_destroy(models[m]);
    }
}

static tg_status open_and_build(const char *copy_path) {
    tg_model *model = NULL;
    TG_TRY(tg_model_open(path, 0, &model));
    tg_graph graph;
    tg_status status = build(model, TG_MODE_TRAINING, 2, &graph);
    if (status == TG_OK && copy_path) status = tg_model_save(model, copy_path);
    tg_graph_release(&graph);
    tg_model_destroy(model);
    return status;
}

TEST(damaged_files_are_refused_or_read_safely) {
    static uint8_t whole[1 << 16];
    static uint8_t damaged[sizeof whole];
    save_builtin(SMALL_GPT);
    size_t count = read_bytes(whole, sizeof whole);
    tg_random random = {.key = 5};
    int refused = 0;
    for (int trial = 0; trial < 1500; trial++) {
        memcpy(damaged, whole, count);
        damaged[tg_random_below(&random, (int64_t)count)] ^= (uint8_t)(1U << tg_random_below(&random, 8));
        write_bytes(damaged, count);
        tg_status status = open_and_build(NULL);
        assert_true(status == TG_OK || status == TG_INVALID || status == TG_UNSUPPORTED);
        refused += status != TG_OK;
    }
    assert_true(refused > 300);
    write_bytes(whole, count / 2);
    assert_fails(open_and_build(NULL), TG_INVALID, "cut off");
    write_bytes(whole, 0);
    assert_fails(open_and_build(NULL), TG_INVALID, "empty");
}

/* Written from the inside out: a graph has a node, which has an attribute, which has a graph. */
TEST(deep_nesting_is_refused) {
    static uint8_t bytes[1 << 20];
    static const uint8_t keys[] = {5 << 3 | 2, 1 << 3 | 2, 6 << 3 | 2};
    uint8_t *first = bytes + sizeof bytes;
    enum { LEVELS = 3 * 60000 };
    for (int level = 0; level < LEVELS; level++) {
        size_t length = (size_t)(bytes + sizeof bytes - first);
        *--first = (uint8_t)(length >> 14);
        *--first = (uint8_t)(length >> 7 | 0x80);
        *--first = (uint8_t)(length | 0x80);
        *--first = level == LEVELS - 1 ? 7 << 3 | 2 : keys[level % 3];
    }
    write_bytes(first, (size_t)(bytes + sizeof bytes - first));
    assert_fails(open_and_build(NULL), TG_INVALID, "nest past the limit");
}

TEST(every_allocation_may_fail) {
    save_builtin(SMALL_GPT);
    int64_t before = tg_alloc_count();
    assert_ok(open_and_build(path));
    int64_t count = tg_alloc_count() - before;
    for (int64_t i = 1; i <= count; i++) {
        tg_alloc_fail_at(tg_alloc_count() + i);
        assert_fails(open_and_build(path), TG_NO_MEMORY, "out of memory");
    }
    tg_alloc_fail_at(0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_saved_model_comes_back_the_same),
        cmocka_unit_test(damaged_files_are_refused_or_read_safely),
        cmocka_unit_test(deep_nesting_is_refused),
        cmocka_unit_test(every_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
