/* A program that sets a locale with decimal commas reads and writes the same bytes as any other. */
#include <locale.h>

#include "tegula/tegula.h"
#include "tests/formats/samples.h"

/* Few machines have one installed. localedef warns of all that this one lacks, and fails, but writes it. */
static bool set_comma_locale(const char *folder) {
    put("source", raw(BYTES("LC_NUMERIC\ndecimal_point \"<U002C>\"\nthousands_sep \"<U002E>\"\ngrouping 3\n"
                            "END LC_NUMERIC\n")));
    if (system("localedef -c -i ./source ./commas 2>/dev/null") < 0) return false; /* NOLINT(cert-env33-c) */
    setenv("LOCPATH", folder, 1);
    return setlocale(LC_NUMERIC, "commas") != NULL;
}

typedef struct results {
    sample checkpoint, profile, trace;
} results;

static void train_and_save(const char *table, results *out) {
    tg_dataset *data = NULL;
    tg_model *model = NULL;
    tg_executor *executor = NULL;
    tg_machine_options machine;
    tg_machine_options_init(&machine);
    machine.target =
        put("target.json", raw(BYTES("{\"version\": 1, \"base\": \"ipu-mk2\", \"tile_count\": 4, "
                                     "\"clock_hz\": 1.25e9, \"link_latency\": 0.5}")));
    tg_options options;
    tg_options_init(&options);
    options.machine = &machine;
    options.micro_batch = 2;
    assert_ok(tg_dataset_create(&data));
    assert_ok(
        tg_dataset_add_file_or_table(data, NULL, put("table", raw(table, strlen(table))),
                                     &(tg_table_options){sizeof(tg_table_options), .label_column = "y"}));
    assert_ok(tg_model_open("tiny:width=2,classes=2", 0, &model));
    assert_ok(tg_executor_create(model, &options, data, &executor));
    assert_ok(tg_executor_set_data(executor, data, NULL));
    assert_ok(tg_executor_train(executor, 1, NULL));
    assert_ok(tg_executor_save(executor, "saved"));
    tg_executor_destroy(executor);
    tg_model_destroy(model);

    assert_ok(tg_executor_load("saved", NULL, &model, &executor));
    assert_ok(tg_executor_set_data(executor, data, NULL));
    assert_ok(tg_executor_train(executor, 1, NULL));
    assert_ok(tg_executor_save_state(executor, "checkpoint"));
    out->checkpoint = get("checkpoint");
    tg_executor_destroy(executor);
    tg_model_destroy(model);
    tg_dataset_destroy(data);
}

static void profile_a_schedule(results *out) {
    tg_costs *costs = NULL;
    put("costs.json",
        raw(BYTES(
            "{\"version\": 1, \"stages\": [{\"forward\": 1.5, \"input_gradient\": 0.25, \"weight_gradient\": "
            "1234.5}]}")));
    assert_ok(tg_costs_read("costs.json", 1, &costs));
    int32_t count = 0;
    tg_schedule_options options;
    tg_schedule_options_init(&options);
    options.stage_costs = tg_costs_entries(costs, &count);
    options.stage_cost_count = count;
    tg_schedule *schedule = NULL;
    tg_profile *profile = NULL;
    assert_ok(tg_schedule_create(put("schedule.csv", raw(BYTES("0F0,0B0\n"))), &options, &schedule));
    assert_ok(tg_profile_from_schedule("mine", schedule, &options, NULL, &profile));
    assert_ok(tg_profile_write(profile, "profile"));
    out->profile = get("profile/profile.json");
    out->trace = get("profile/trace.json");
    tg_profile_destroy(profile);
    tg_schedule_destroy(schedule);
    tg_costs_destroy(costs);
}

#define assert_same(a, b) assert_memory_equal((a).bytes, (b).bytes, (a).size)

TEST(decimal_commas_change_nothing) {
    results plain;
    results local;
    train_and_save("a,b,y\n0.5,1.2345678901234567890,0\n-2.25e-30,3,1\n", &plain);
    profile_a_schedule(&plain);
    if (!set_comma_locale(*state)) skip();
    char text[8];
    snprintf(text, sizeof text, "%.1f", 0.5);
    assert_string_equal(text, "0,5");

    train_and_save("a,b,y\n0.5,1.2345678901234567890,0\n-2.25e-30,3,1\n", &local);
    assert_same(plain.checkpoint, local.checkpoint);
    train_and_save("a;b;y\n0,5;1,2345678901234567890;0\n-2,25e-30;3;1\n", &local);
    assert_same(plain.checkpoint, local.checkpoint);
    profile_a_schedule(&local);
    assert_same(plain.profile, local.profile);
    assert_same(plain.trace, local.trace);
    setlocale(LC_NUMERIC, "C");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(decimal_commas_change_nothing)};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
