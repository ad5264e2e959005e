/* Schedules in CSV form and costs in JSON, good and bad. */
#include "base/alloc.h"
#include "base/random.h"
#include "tests/pipeline/pipeline.h"

static const char plain[] = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n";

TEST(every_spelling_of_a_file_gives_the_same_schedule) {
    const char *const spellings[] = {
        plain,
        "0F0,0F1,0WAIT_SEND_F0,0B0,0B1,0WAIT_REDUCE_GRAD\n1F0,1B0,1WAIT_SEND_B0,1F1,1B1\n",
        "0F0;(0F1;0B0)OVERLAP_F_B;0B1\r1F0;1B0;\"(1F1;1B1)OVERLAP_F_B\";\r",
        "0F0\t(0F1;0B0)OVERLAP_F_B\t0B1\n1F0\t1B0\t\t1F1\t1B1\n",
        "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1",
        "sep=;\r\n0f0;0f1;0b0;0b1\r\n1f0;1b0;(1f1;1b1)overlap_f_b\r\n",
        "\357\273\2770F0,0F1,0B0,0B1\r\n1F0,1B0,1F1,1B1\r\n\r\n",
        "\xEF\xBB\xBF\"0F0\", \" 0F1 \" ,\"\",\t0B0,0B1,,,\n,,1F0,1B0,1F1,\"1B1\"\r\n,,,\n",
        "0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1B0,(1F1; 1B1)OVERLAP_F_B\n",
        ("0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0REDUCE_GRAD,0RESHARD\n1RECV_F0,1F0,1B0,1SEND_B0,1F1,"
         "1B1\n"),
    };
    tg_schedule_options options = options_for(2, 2, 1, (tg_stage_cost){0});
    tg_schedule *expected = NULL;
    assert_ok(tg_schedule_create("1f1b", &options, &expected));
    for (int i = 0; i < TG_COUNT_OF(spellings); i++) {
        tg_schedule *schedule = NULL;
        assert_ok(tg_schedule_create(file_with(spellings[i]), &options, &schedule));
        assert_same_actions(schedule, expected);
        tg_schedule_destroy(schedule);
    }
    tg_schedule_destroy(expected);
}

TEST(bad_files_are_refused_with_their_row_and_column) {
    const char *const cases[][2] = {
        {"0F0,,0X0\n", "row 1, column 3: '0X0' is not an action"},
        {"0F0,0B0\n1F0,1B0 x\n", "row 2, column 2: '1B0 x' is not"},
        {"0F,0B0", "row 1, column 1: '0F' is not"},
        {"0F0,-1B0", "row 1, column 2: '-1B0' is not"},
        {"0F0,0B0,0SEND_F", "row 1, column 3: '0SEND_F' is not"},
        {"0F0,0B0,0UNSHARD0", "row 1, column 3"},
        {"(0F0;0B0)", "row 1, column 1"},
        {"(0F0;0B0;0F1)OVERLAP_F_B", "row 1, column 1"},
        {"0F0,\"0B0", "row 1, column 2"},
        {"0F0,0B0\x1b", "row 1, column 2: '0B0?' is not"},
        {"0F0,0B99999999999999999999",
         "row 1, column 2: '0B99999999999999999999' makes the schedule too large"},
        {"0F0,0B0,,0F0", "row 1, column 4: 0F0 repeats 0F0 at row 1, column 1"},
        {"0F0,0B0,0W0", "row 1, column 3: 0W0 repeats 0B0 at row 1, column 2"},
        {"0F0,0I0,0B0", "row 1, column 3: 0B0 repeats 0I0"},
        {"0F0,0F1,0B0", "row 1, column 2: 0F1 is here, but 0B1 is missing"},
        {"0F0,0B0\n,1F0,1I0", "row 2, column 2: 1F0 is here, but 1W0 is missing"},
        {"0F0,0W0", "row 1, column 1: 0F0 is here, but 0I0 is missing"},
        {"0F0,0B0\n1B0", "row 2, column 1: 1B0 is here, but 1F0 is missing"},
        {"0F0,0B0\n2F0,2B0", "row 1, column 1: 0F0 is here, but 1F0 is missing"},
        {"0F0,0B0\n1F0,0F1", "row 2, column 2: 0F1 puts stage 0 on two devices"},
        {"0F0,0B0,0R0", "row 1, column 2: 0B0 comes before 0R0"},
        {"0R0,0F0,0B0", "row 1, column 1: 0R0 comes before 0F0"},
        {"0F0,0L0,0O0,0B0", "row 1, column 2: 0L0 comes before 0O0"},
        {"0F0,0O0,0B0", "row 1, column 2: 0O0 is only half of an offload"},
        {"0F0,0O0,0L0,0R0,0B0", "row 1, column 2: 0O0 is for a micro-batch that is recomputed too"},
        {"0F0,0R0,0R0,0B0", "row 1, column 3: 0R0 repeats 0R0"},
        {"0B0,0F0", "row 1, column 1: 0B0 comes before 0F0 (row 1, column 2)"},
        {"0F0,0W0,0I0", "row 1, column 2: 0W0 comes before 0I0"},
        {"1F0,0F0,1B0,0B0", "row 1, column 1: 1F0 comes before 0F0"},
        {"0F0,1F0,0B0,1B0", "row 1, column 3: 0B0 comes before 1B0"},
        {"0F0,0B0,0F1,0B1\n,1F0,1F1,1B0,1B1", ("row 1, column 2: deadlock: 0B0 waits for 1B0 (row 2, column "
                                               "4), which is behind 1F1 (row 2, column 3), "
                                               "which waits for 0F1 (row 1, column 3), which is behind 0B0 "
                                               "(row 1, column 2), which closes the cycle")},
        /* The first device is stuck too, but outside the cycle. */
        {"0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2B0,2B1", "row 2, column 2: deadlock: 1B0 waits for 2B0"},
        {"0F0,0B0\n\n1F0,1B0", "row 2, column 1: device 1 has no actions"},
        {"", "row 1, column 1: there are no actions"},
    };
    tg_schedule *schedule = NULL;
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        assert_fails(tg_schedule_create(file_with(cases[i][0]), NULL, &schedule), TG_INVALID, cases[i][1]);
        assert_non_null(strstr(tg_last_error(), SCRATCH_FILE));
    }
    assert_fails(tg_schedule_create("absent.csv", NULL, &schedule), TG_INVALID, "absent.csv: cannot open");
    assert_fails(tg_schedule_create(".", NULL, &schedule), TG_INVALID, "cannot read");
    tg_schedule_options options = options_for(2, 3, 0, (tg_stage_cost){0});
    assert_fails(tg_schedule_create(file_with(plain), &options, &schedule), TG_INVALID,
                 "2 micro-batches, not 3");
}

TEST(damaged_files_are_read_or_refused_with_a_place) {
    const char letters[] = "0123FIWB,,\n\"(;) ";
    tg_random random = {.key = 3};
    for (int trial = 0; trial < 300; trial++) {
        char text[sizeof plain];
        memcpy(text, plain, sizeof plain);
        for (int i = 0; i <= trial % 3; i++)
            text[tg_random_below(&random, sizeof plain - 1)] =
                letters[tg_random_below(&random, sizeof letters - 1)];
        tg_schedule *schedule = NULL;
        tg_status status = tg_schedule_create(file_with(text), NULL, &schedule);
        if (status != TG_OK) assert_fails(status, TG_INVALID, ", column ");
        tg_schedule_destroy(schedule);
    }
}

TEST(a_file_may_descend_and_deal_its_stages_unevenly) {
    const char *path = file_with("1F0,1F1,1B1,1B0\n0F0,0F1,2F0,2F1,2B0,2B1,0B0,0B1\n");
    tg_schedule_shape shape;
    assert_ok(tg_schedule_resolve(path, NULL, &shape));
    assert_memory_equal(&shape, (&(tg_schedule_shape){2, 2, 2, 3}), sizeof shape);
    tg_schedule *schedule = NULL;
    assert_ok(tg_schedule_create(path, NULL, &schedule));
    assert_false(tg_schedule_ascends(schedule));
    assert_int_equal(tg_schedule_stage_device(schedule, 0), 1);
    tg_schedule_destroy(schedule);
}

#define TIMES(forward) "\"forward\": " #forward ", \"input_gradient\": 1, \"weight_gradient\": 0.5"

static const char layers[] =
    "\xEF\xBB\xBF{\"version\": 1, \"unit\": \"ms\", \"layers\": ["
    "{\"name\": \"a\", \"link\": 9, \"activation\": 3, \"kept\": 1, " TIMES(
        1) "},"
           "{\"name\": \"b\", \"cut\": false, " TIMES(1) "},"
                                                         "{\"name\": \"c\", \"link\": 9.5, " TIMES(
                                                             1) "},"
                                                                "{\"name\": \"d\", " TIMES(2) "}]}";

TEST(layers_are_cut_where_that_is_allowed_and_merged) {
    tg_costs *costs = NULL;
    tg_costs *stages = NULL;
    tg_costs *copy = NULL;
    assert_ok(tg_costs_read(file_with(layers), 0.5, &costs));
    assert_true(tg_costs_are_per_layer(costs));
    assert_fails(tg_costs_cut(costs, 4, &stages), TG_INVALID, "at most 3 stages");
    assert_fails(tg_costs_cut(costs, 5, &stages), TG_INVALID, "use fewer devices");
    assert_ok(tg_costs_cut(costs, 2, &stages));
    tg_costs_destroy(costs);
    assert_fails(tg_costs_cut(stages, 3, &copy), TG_INVALID, "costs for 2 stages");
    assert_ok(tg_costs_cut(stages, 2, &copy));
    tg_costs_destroy(stages);
    int32_t count = 0;
    const tg_stage_cost expected[] = {{3, 3, 1.5, 9.5, 5, 0.8}, {2, 1, 0.5, 0, 1, 0.5}};
    assert_memory_equal(tg_costs_entries(copy, &count), expected, sizeof expected);
    assert_int_equal(count, 2);
    assert_string_equal(tg_costs_name(copy, 1), "d");
    assert_null(tg_costs_name(copy, 2));
    tg_costs_destroy(copy);
}

TEST(bad_costs_are_refused_by_entry) {
    const char *const cases[][2] = {
        {"{\"version\": 1,\n \"stages\": [", "line 2, column"},
        {"[]", "no version"},
        {"{\"version\": 1, \"stages\": []}", "either \"stages\" or \"layers\""},
        {"{\"version\": 1, \"stages\": [{" TIMES(1) "}], \"layers\": [{}]}", "either"},
        {"{\"version\": 1, \"stages\": [{" TIMES(1) "}, {\"forward\": 1}]}", "stages[1]"},
        {"{\"version\": 1, \"stages\": [3]}", "stages[0]"},
        {"{\"version\": 1, \"stages\": [{" TIMES(-1) "}]}", "forward time is -1"},
        {"{\"version\": 1, \"stages\": [{" TIMES("1") "}]}", "stages[0]"},
        {"{\"version\": 1, \"stages\": [{\"lnk\": 1, " TIMES(1) "}]}", "lnk"},
        {"{\"version\": 1, \"layers\": [{" TIMES(1) "}]}", "layers[0]: it has no name"},
    };
    tg_costs *costs = NULL;
    for (int i = 0; i < TG_COUNT_OF(cases); i++)
        assert_fails(tg_costs_read(file_with(cases[i][0]), 1, &costs), TG_INVALID, cases[i][1]);
    assert_fails(tg_costs_read(file_with("{\"version\": 2}"), 1, &costs), TG_UNSUPPORTED, "version 2");
    assert_fails(tg_costs_read("absent.json", 1, &costs), TG_INVALID, "absent.json: cannot open");
}

static tg_status read_and_cut(const char *path) {
    tg_costs *costs = NULL;
    tg_costs *stages = NULL;
    tg_status status = tg_costs_read(path, 1, &costs);
    if (status == TG_OK) status = tg_costs_cut(costs, 2, &stages);
    tg_costs_destroy(costs);
    tg_costs_destroy(stages);
    return status;
}

static tg_status resolve(const char *path) {
    tg_schedule_shape shape;
    return tg_schedule_resolve(path, NULL, &shape);
}

static void fail_each_allocation(tg_status (*use)(const char *), const char *path) {
    int64_t before = tg_alloc_count();
    assert_ok(use(path));
    for (int64_t n = tg_alloc_count() - before; n > 0; n--) {
        tg_alloc_fail_at(tg_alloc_count() + n);
        assert_fails(use(path), TG_NO_MEMORY, "memory");
    }
}

TEST(reading_survives_every_failed_allocation) {
    fail_each_allocation(read_and_cut, file_with(layers));
    fail_each_allocation(resolve, file_with(plain));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_of_a_file_gives_the_same_schedule),
        cmocka_unit_test(bad_files_are_refused_with_their_row_and_column),
        cmocka_unit_test(damaged_files_are_read_or_refused_with_a_place),
        cmocka_unit_test(a_file_may_descend_and_deal_its_stages_unevenly),
        cmocka_unit_test(layers_are_cut_where_that_is_allowed_and_merged),
        cmocka_unit_test(bad_costs_are_refused_by_entry),
        cmocka_unit_test(reading_survives_every_failed_allocation),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
