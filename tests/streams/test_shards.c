/* Data in many files, or in flat files of tokens, as a feeder gives it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/shape.h"
#include "runtime/streams/feeder.h"
#include "runtime/streams/shuffle.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

enum { WIDTH = 5, SHARDS = 40 };

static int64_t row_count;

static const char *path_of(const char *kind, int number) {
    static char path[128];
    snprintf(path, sizeof path, "%s%03d.safetensors", kind, number);
    return path;
}

/* Element j of row r is 8r + j, and its label is r. */
static void save_rows(const char *path, int64_t first, int64_t count, int64_t width) {
    TG_TEMPORARY int32_t *x = TG_NEW(int32_t, count * width);
    TG_TEMPORARY int64_t *y = TG_NEW(int64_t, count);
    for (int64_t row = 0; row < count; row++) {
        y[row] = first + row;
        for (int64_t j = 0; j < width; j++) x[row * width + j] = (int32_t)(8 * (first + row) + j);
    }
    tg_array arrays[] = {{"x", TG_I32, TG_SHAPE(count, width), x}, {"y", TG_I64, TG_SHAPE(count), y}};
    assert_ok(tg_arrays_save(path, arrays, 2, NULL, 0));
}

/* Of very uneven sizes, some of them empty. */
static int make_shards(void **state) {
    /* The feeder then has workers to help it, however few CPUs there are. */
    assert_int_equal(setenv("HWLOC_SYNTHETIC", "core:3 pu:1", 1), 0);
    assert_int_equal(enter_scratch(state), 0);
    for (int shard = 0; shard < SHARDS; shard++) {
        int64_t count = shard == 3 ? 200 : shard * 7 % 5;
        save_rows(path_of("part", shard), row_count, count, WIDTH);
        row_count += count;
    }
    save_rows(path_of("whole", 0), 0, row_count, WIDTH);
    return 0;
}

static tg_status try_open(const char *kind, tg_dataset **out_data) {
    char pattern[128];
    snprintf(pattern, sizeof pattern, "%s*", kind);
    TG_TRY(tg_dataset_create(out_data));
    return tg_dataset_add_shards(*out_data, NULL, pattern, NULL, NULL);
}

static tg_feeder *open_feeder(const tg_dataset *data, int64_t rows, int64_t width,
                              tg_feeder_options options) {
    tg_feed feeds[] = {{"x", NULL, TG_F32, TG_SHAPE(rows, width), 0, false},
                       {"y", NULL, TG_I32, TG_SHAPE(rows), 1 << 20, true}};
    tg_feeder *feeder = NULL;
    assert_ok(tg_feeder_create(data, feeds, 2, &options, &feeder));
    return feeder;
}

TEST(shards_give_the_rows_of_one_file_in_every_order) {
    tg_dataset *sets[2] = {0};
    assert_ok(try_open("part", &sets[0]));
    assert_ok(try_open("whole", &sets[1]));
    for (int order = 0; order < 3; order++) {
        tg_feeder_options options = {3, 11, .first_step = 5, .shuffle = order == 0, .every_row = order == 1};
        tg_feeder *feeders[] = {open_feeder(sets[0], 3, WIDTH, options),
                                open_feeder(sets[1], 3, WIDTH, options)};
        assert_int_equal(tg_feeder_sample_hash(feeders[0]), tg_feeder_sample_hash(feeders[1]));
        for (int step = 0; step < 100; step++) {
            const void *buffers[2][2];
            int64_t valid[2];
            for (int i = 0; i < 2; i++) assert_ok(tg_feeder_acquire(feeders[i], buffers[i], &valid[i]));
            assert_int_equal(valid[0], valid[1]);
            assert_memory_equal(buffers[0][0], buffers[1][0], sizeof(float[9][WIDTH]));
            assert_memory_equal(buffers[0][1], buffers[1][1], sizeof(int32_t[9]));
            for (int i = 0; i < 2; i++) tg_feeder_release(feeders[i]);
        }
        for (int i = 0; i < 2; i++) tg_feeder_destroy(feeders[i]);
    }
    for (int i = 0; i < 2; i++) tg_dataset_destroy(sets[i]);
}

/* Too large to be converted at the start, and read by a consumer that does nothing else. Half of the rows are
 * another rank's. */
TEST(workers_gather_large_shards_and_a_changed_one_is_never_used) {
    enum { ROWS = 16, WIDE = 4099, EACH = 70, COUNT = 8 };
    for (int shard = 0; shard < COUNT; shard++)
        save_rows(path_of("wide", shard), (int64_t)shard * EACH, EACH, WIDE);
    tg_dataset *data = NULL;
    assert_ok(try_open("wide", &data));
    const tg_feed_share shares[] = {{2, 1, 1}, {1, 0, 1}};
    tg_feeder *feeder =
        open_feeder(data, ROWS, WIDE, (tg_feeder_options){4, 3, .shuffle = true, .shares = shares});
    const void *buffers[2];
    int64_t valid = 0;
    tg_status status = TG_OK;
    for (int step = 0, changed_at = 0; step < (changed_at ? changed_at + 300 : 100000) &&
                                       (status = tg_feeder_acquire(feeder, buffers, &valid)) == TG_OK;
         step++) {
        for (int64_t row = 0; row < valid; row++) {
            const float *x = (const float *)buffers[0] + row * WIDE;
            int32_t label = ((const int32_t *)buffers[1])[row];
            if (row / ROWS % 2)
                assert_true(x[0] == (float)(8 * label) && x[WIDE - 1] == (float)(8 * label + WIDE - 1));
        }
        tg_feeder_release(feeder);
        if (changed_at || step < 50 || tg_feeder_helped_pieces(feeder) == 0) continue;
        changed_at = step;
        FILE *file = fopen(path_of("wide", 5), "a");
        assert_true(file && fputc(0, file) == 0 && fclose(file) == 0);
    }
    assert_fails(status, TG_IO_ERROR, "wide005.safetensors was changed");
    tg_feeder_destroy(feeder);
    tg_dataset_destroy(data);
}

TEST(a_bad_value_is_named_with_its_shard_and_its_row_there) {
    tg_dataset *data = NULL;
    assert_ok(try_open("part", &data));
    tg_feeder *feeder = NULL;
    tg_feed labels = {"y", NULL, TG_I32, TG_SHAPE(2), 10, true};
    assert_fails(tg_feeder_create(data, &labels, 1, &(tg_feeder_options){.micro_batches = 1}, &feeder),
                 TG_INVALID, "part003.safetensors, row 4 (counting from 0): the label 10 is out of range");
    tg_dataset_destroy(data);
}

static int64_t resident_bytes(void) {
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(text, sizeof text, file) && fclose(file) == 0);
    return strtoll(strchr(text, ' '), NULL, 10) * sysconf(_SC_PAGESIZE);
}

/* The file is one hole, so it takes no disk. */
TEST(tokens_that_are_larger_than_memory_are_shuffled_in_little) {
#ifdef TG_SANITIZED
    skip(); /* a sanitizer's shadow memory is resident too */
#endif
    const char *path = path_of("tokens", 0);
    FILE *file = fopen(path, "w");
    assert_true(file && ftruncate(fileno(file), INT64_C(8) << 30) == 0 && fclose(file) == 0);
    struct rlimit usual;
    getrlimit(RLIMIT_RSS, &usual);
    assert_int_equal(
        setrlimit(RLIMIT_RSS, &(struct rlimit){(rlim_t)resident_bytes() + (64 << 20), usual.rlim_max}), 0);
    tg_dataset *data = NULL;
    assert_ok(tg_dataset_create(&data));
    assert_ok(tg_dataset_add_tokens(data, &path, 1, TG_TOKENS_U16, 8));
    tg_feed feeds[] = {{"x", NULL, TG_I64, TG_SHAPE(512, 8), 10, false},
                       {"y", NULL, TG_I32, TG_SHAPE(512, 8), 10, true}};
    tg_feeder *feeder = NULL;
    int64_t before = resident_bytes();
    assert_ok(tg_feeder_create(data, feeds, 2,
                               &(tg_feeder_options){1, .first_step = 1000000, .shuffle = true}, &feeder));
    assert_int_equal(tg_feeder_row_count(feeder), (INT64_C(1) << 29) - 1);
    for (int step = 0; step < 20; step++) {
        const void *buffers[2];
        assert_ok(tg_feeder_acquire(feeder, buffers, &(int64_t){0}));
        tg_feeder_release(feeder);
    }
    assert_true(resident_bytes() - before < 48 << 20);
    tg_feeder_destroy(feeder);
    tg_dataset_destroy(data);
    setrlimit(RLIMIT_RSS, &usual);
}

TEST(tokens_with_a_header_must_all_be_there) {
    const char *path = path_of("tokens", 0);
    const uint32_t words[256 + 5] = {20240801, 7, 5, [256] = 10, 11, 12, 13, 14};
    for (size_t missing = 0; missing < 2; missing++) {
        FILE *file = fopen(path, "w");
        assert_true(file && fwrite(words, sizeof words - missing * sizeof *words, 1, file) == 1 &&
                    fclose(file) == 0);
        tg_dataset *data = NULL;
        assert_ok(tg_dataset_create(&data));
        tg_status status = tg_dataset_add_tokens(data, &path, 1, TG_TOKENS_AUTO, 2);
        if (missing) {
            assert_fails(status, TG_INVALID, "gives 5 tokens, and it holds 4");
        } else {
            assert_ok(status);
            assert_memory_equal(tg_dataset_find(data, "y")->data, &words[257], 4 * sizeof *words);
        }
        tg_dataset_destroy(data);
    }
}

TEST(a_computed_order_takes_each_row_once_and_mixes_them) {
    enum { ROWS = (1 << 23) + 4321, WINDOW = 1 << 16, PARTS = 16 };
    TG_TEMPORARY bool *is_taken = TG_NEW(bool, ROWS);
    tg_shuffle shuffle;
    assert_ok(tg_shuffle_init(&shuffle, ROWS, WINDOW, 5, false));
    int64_t repeats = 0;
    for (int64_t first = 0; first < ROWS; first += WINDOW) {
        int64_t count = ROWS - first < WINDOW ? ROWS - first : WINDOW;
        const uint32_t *rows = tg_shuffle_rows(&shuffle, 0, first, count);
        for (int64_t i = 0; i < count; i++) {
            repeats += rows[i] >= ROWS || is_taken[rows[i]];
            is_taken[rows[i] % ROWS] = true;
        }
    }
    assert_int_equal(repeats, 0);
    /* Pearson's test of where neighbours lie, with 255 degrees of freedom. */
    uint32_t earlier = tg_shuffle_rows(&shuffle, 0, 0, 1)[0];
    const uint32_t *rows = tg_shuffle_rows(&shuffle, 1, 0, WINDOW);
    assert_int_not_equal(rows[0], earlier);
    double counts[PARTS * PARTS] = {0};
    double expected = (double)WINDOW / 2 / (PARTS * PARTS);
    double statistic = 0;
    for (int i = 0; i < WINDOW; i += 2) counts[rows[i] * PARTS / ROWS * PARTS + rows[i + 1] * PARTS / ROWS]++;
    for (int i = 0; i < PARTS * PARTS; i++)
        statistic += (counts[i] - expected) * (counts[i] - expected) / expected;
    assert_true(statistic > 180 && statistic < 340);
    tg_shuffle_release(&shuffle);
}

/* Fisher and Yates draw the first row evenly, so it lies as far through the rows whatever their number. */
TEST(a_run_that_began_with_a_table_keeps_its_order) {
    uint32_t firsts[2];
    for (int i = 0; i < 2; i++) {
        tg_shuffle shuffle;
        assert_ok(tg_shuffle_init(&shuffle, 1 << (i ? 24 : 16), 1, 5, true));
        firsts[i] = tg_shuffle_rows(&shuffle, 0, 0, 1)[0];
        tg_shuffle_release(&shuffle);
    }
    assert_int_equal(firsts[1] >> 8, firsts[0]);
}

TEST(every_failed_allocation_is_reported) {
    int64_t failures = 0;
    for (tg_status status = TG_NO_MEMORY; status != TG_OK; failures += status != TG_OK) {
        tg_dataset *data = NULL;
        tg_alloc_fail_at(tg_alloc_count() + 1 + failures);
        status = try_open("part00", &data);
        assert_true(status == TG_OK || (status == TG_NO_MEMORY && tg_dataset_count(data) == 0));
        tg_dataset_destroy(data);
    }
    tg_alloc_fail_at(0);
    assert_true(failures > 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_give_the_rows_of_one_file_in_every_order),
        cmocka_unit_test(workers_gather_large_shards_and_a_changed_one_is_never_used),
        cmocka_unit_test(a_bad_value_is_named_with_its_shard_and_its_row_there),
        cmocka_unit_test(tokens_that_are_larger_than_memory_are_shuffled_in_little),
        cmocka_unit_test(tokens_with_a_header_must_all_be_there),
        cmocka_unit_test(a_computed_order_takes_each_row_once_and_mixes_them),
        cmocka_unit_test(a_run_that_began_with_a_table_keeps_its_order),
        cmocka_unit_test(every_failed_allocation_is_reported),
    };
    return cmocka_run_group_tests(tests, make_shards, leave_scratch);
}
