#include <jansson.h>
#include <math.h>

#include "base/cgroup.h"
#include "base/size.h"
#include "scheduler/cpus.h"
#include "scheduler/host_target.h"
#include "tests/formats/samples.h"

static tg_status load_text(const char *json, tg_target *out_target) {
    return tg_target_load(NULL, put("target.json", raw(json, strlen(json))), out_target);
}

static double peak(const tg_target *target, double per_cycle) {
    return target->tile_count * per_cycle * target->clock_hz;
}

static void assert_within_a_percent(double actual, double published) {
    assert_true(fabs(actual / published - 1) < 0.01);
}

TEST(presets_add_up_to_the_published_totals) {
    tg_target mk1;
    assert_ok(tg_target_load(NULL, "ipu-mk1", &mk1));
    assert_string_equal(mk1.name, "ipu-mk1");
    assert_int_equal(mk1.tile_count, 1216);
    assert_int_equal(mk1.tile_count * mk1.tile_bytes, 304 << 20);
    assert_within_a_percent(peak(&mk1, mk1.f32_flops), 31.1e12);
    assert_within_a_percent(peak(&mk1, mk1.f16_flops), 124.5e12);

    tg_target mk2;
    assert_ok(tg_target_load(NULL, "ipu-mk2", &mk2));
    assert_int_equal(mk2.tile_count, 1472);
    assert_int_equal(mk2.lane_count, 1472);
    assert_int_equal(mk2.tile_bytes, 624 << 10);
    assert_within_a_percent(peak(&mk2, mk2.f32_flops), 62.5e12);
    assert_within_a_percent(peak(&mk2, mk2.f16_flops), 250e12);
    assert_false(mk2.is_host);
    tg_target bow;
    assert_ok(tg_target_load(NULL, "ipu-bow", &bow));
    assert_within_a_percent(peak(&bow, bow.f16_flops), 350e12);

    const struct {
        const char *name;
        double flops;
        int64_t gibibytes;
    } others[] = {{"a100", 312e12, 80}, {"h100", 989.4e12, 80}, {"wormhole", 74e12, 12}};
    for (int i = 0; i < TG_COUNT_OF(others); i++) {
        tg_target target;
        assert_ok(tg_target_load(NULL, others[i].name, &target));
        assert_within_a_percent(peak(&target, target.f16_flops), others[i].flops);
        assert_within_a_percent((double)(target.tile_bytes * target.tile_count),
                                (double)(others[i].gibibytes << 30));
        assert_within_a_percent(peak(&target, target.memory_bytes), target.large_memory_bandwidth);
    }
}

TEST(a_description_gives_the_same_target_again) {
    const char *const names[] = {
        "host", "a100", "ipu-bow",
        ("{\"version\": 2, \"base\": \"host\", \"numa_nodes\": 4, \"network\": [{\"bandwidth\": "
         "1e9, \"latency\": 0.5}, {\"size\": 3, \"bandwidth\": 2e9, \"latency\": 1}]}")};
    for (int i = 0; i < TG_COUNT_OF(names); i++) {
        tg_target target;
        tg_target again;
        assert_ok(tg_target_resolve(&(tg_machine_options){.target = names[i]}, &target));
        json_auto_t *description = tg_target_describe(&target);
        char *text = json_dumps(description, 0);
        assert_ok(tg_target_load(NULL, text, &again));
        free(text);
        json_auto_t *second = tg_target_describe(&again);
        assert_true(json_equal(description, second) && again.tile_bytes == target.tile_bytes);
        assert_true(again.large_memory_bytes > 0 && again.level_count == (names[i][0] == '{' ? 2 : 1));
    }
}

TEST(every_figure_of_a_file_reaches_its_field) {
    tg_target t;
    assert_ok(
        load_text("{\"version\": 1, \"name\": \"mine\", \"comment\": \"any\", \"tile_count\": 7,"
                  "\"tile_bytes\": 5e9, \"code_bytes\": 100, \"alignment\": 32, \"panel_width\": 48,"
                  "\"clock_hz\": 1e6, \"f32_flops\": 2, \"f16_flops\": 3, \"vector_operations\": 4,"
                  "\"memory_bytes\": 5, \"exchange_bytes\": 0.5, \"sync_cycles\": 7, \"vertex_cycles\": 8,"
                  "\"link_bandwidth\": 9e3, \"link_latency\": 0.25, \"host_bandwidth\": 1e4,"
                  "\"host_latency\": 0.125}",
                  &t));
    assert_string_equal(t.name, "mine");
    assert_true(t.tile_count == 7 && t.lane_count == 7 && t.tile_bytes == 5000000000 && t.code_bytes == 100);
    assert_true(t.alignment == 32 && t.panel_width == 48 && t.clock_hz == 1e6);
    assert_true(t.f32_flops == 2 && t.f16_flops == 3 && t.vector_operations == 4);
    assert_true(t.memory_bytes == 5 && t.exchange_bytes == 0.5 && t.sync_cycles == 7 && t.vertex_cycles == 8);
    assert_true(t.link_bandwidth == 9e3 && t.link_latency == 0.25);
    assert_true(t.host_bandwidth == 1e4 && t.host_latency == 0.125);
}

TEST(a_file_from_notepad_may_start_from_a_preset) {
    sample file = raw(BYTES("\xFF\xFE"));
    for (const char *at = "{\"version\": 1,\r\n\"base\": \"ipu-mk2\",\r\n\"tile_count\": 13}\r\n"; *at; at++)
        append(&file, (char[]){*at, 0}, 2);
    tg_target target;
    assert_ok(tg_target_load(NULL, put("my target.json", file), &target));
    assert_string_equal(target.name, "custom");
    assert_true(target.tile_count == 13 && target.lane_count == 13 && target.tile_bytes == 638976);
}

#define MK1 "{\"version\": 1, \"base\": \"ipu-mk1\", "

TEST(bad_targets_are_refused_with_the_cause) {
    static const char *const cases[][2] = {
        {"", "line 1"},
        {"[1]", "no version"},
        {"{\"version\": 1,\r\n\"tile_count\": 4,\r\n}", "line 3"},
        {"{\"version\": 1}", "no \"tile_count\""},
        {"{\"version\": 1, \"base\": \"ipu\"}", "ipu-bow, ipu-mk1, ipu-mk2"},
        {MK1 "\"tiles\": 4}", "\"tiles\" is not a key of a target"},
        {MK1 "\"tiles\": 4}", "host_latency"},
        {MK1 "\"tile_count\": 4, \"tile_count\": 5}", "duplicate"},
        {MK1 "\"tile_count\": 0}", "\"tile_count\" must be a whole number from 1 to 1048576"},
        {MK1 "\"tile_count\": 1e30}", "\"tile_count\" must be"},
        {MK1 "\"tile_count\": 2.5}", "whole number"},
        {MK1 "\"sync_cycles\": \"150\"}", "without quotes"},
        {MK1 "\"clock_hz\": 1.6}", "\"clock_hz\" must be"},
        {MK1 "\"tile_bytes\": 1000}", "leaves nothing"},
        {MK1 "\"alignment\": 24}", "power of two"},
        {MK1 "\"panel_width\": 24}", "multiple of 16"},
        {MK1 "\"network\": {}}", "a list of at most 4 levels"},
        {MK1 "\"network\": [3]}", "level 1 of \"network\": a level must be an object"},
        {MK1 "\"network\": [{\"size\": 8, \"bandwidth\": 1e9}]}", "no \"latency\""},
        {MK1 "\"network\": [{\"devices\": 8}]}", "the keys are size, bandwidth, latency"},
        {MK1 "\"constants\": {\"luck\": 1}}", "\"luck\" is not a key of \"constants\""},
        {MK1 "\"constants\": {\"matmul_efficiency\": 0}}", "\"matmul_efficiency\" must be"},
        {MK1 "\"tensors_in_large_memory\": true}", "from which \"tile_bytes\" follows"},
        {"{\"version\": 2, \"base\": \"a100\", \"large_memory_bytes\": 0}", "is for a device with"},
        {MK1 "\"name\": 3}", "\"name\" must be"},
    };
    tg_target target;
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        assert_fails(load_text(cases[i][0], &target), TG_INVALID, cases[i][1]);
        assert_non_null(strstr(tg_last_error(), "target.json"));
    }
    assert_fails(load_text("{\"version\": 3}", &target), TG_UNSUPPORTED, "version 3");
    assert_fails(tg_target_load(NULL, "ipu-mk3", &target), TG_INVALID,
                 "use host, a100, h100, ipu-bow, ipu-mk1");
    assert_fails(tg_target_load(NULL, "absent.json", &target), TG_INVALID, "No such file");
    assert_fails(tg_target_load(NULL, ".", &target), TG_INVALID, "directory");
}

TEST(the_host_shares_its_memory_among_its_tiles) {
    tg_host host = {.core_count = 6,
                    .cache_bytes = 1 << 20,
                    .memory_bytes = INT64_C(24) << 30,
                    .panel_width = 64,
                    .vector_width = 16};
    tg_target target;
    tg_target_from_host(&host, &target);
    assert_true(target.is_host && target.tile_count == 24 && target.lane_count == 6);
    assert_true(target.tile_bytes == 1 << 30 && target.cache_bytes == 1 << 20 && target.f32_flops == 64);
    assert_ok(tg_target_override(&target, 3, 0));
    assert_true(target.tile_count == 3 && target.lane_count == 6 && target.tile_bytes == INT64_C(8) << 30);
}

TEST(overrides_replace_the_targets_figures) {
    tg_machine_options options = {.size = sizeof options, .target = "ipu-mk2", .tile_count = 7};
    tg_target target;
    assert_ok(tg_target_resolve(&options, &target));
    assert_true(target.tile_count == 7 && target.lane_count == 7 && target.tile_bytes == 638976);
    options.tile_memory = 4096;
    assert_ok(tg_target_resolve(&options, &target));
    assert_true(target.tile_bytes == 4096 && target.code_bytes == 2048);
    options.tile_memory = INT64_MAX;
    assert_fails(tg_target_resolve(&options, &target), TG_INVALID, "a tile cannot have");
    options.tile_count = TG_MAX_TILES + 1;
    assert_fails(tg_target_resolve(&options, &target), TG_INVALID, "use 1 to 1048576");
}

static int32_t planned_cores(int32_t worker_count, int32_t tile_count) {
    tg_target target;
    assert_ok(tg_target_resolve(&(tg_machine_options){.worker_count = worker_count, .tile_count = tile_count},
                                &target));
    assert_int_equal(target.tile_count, tile_count ? tile_count : 4 * target.lane_count);
    return target.lane_count;
}

/* The machine is chosen before the process first looks at it. */
TEST(a_large_host_is_planned_for_about_the_cores_of_the_job) {
    tg_cpus before;
    tg_cpus one = {0};
    tg_cpus_add(&one, sched_getcpu());
    assert_int_equal(sched_getaffinity(0, sizeof before, before.sets), 0);
    assert_int_equal(sched_setaffinity(0, sizeof one, one.sets), 0);
    assert_int_equal(setenv("HWLOC_SYNTHETIC", "package:2 core:96 pu:2", 1), 0);
    assert_int_equal(setenv("HWLOC_THISSYSTEM", "1", 1), 0);
    assert_true(planned_cores(0, 0) == 16 && planned_cores(100, 0) == 16);
    assert_int_equal(planned_cores(1, 800), 192);

    tg_node_share_set((tg_node_share){.is_launched = true, .sharer_count = 1});
    double quota = tg_cgroup_read("").cpus;
    int32_t expected = quota <= 16 ? 16 : quota <= 64 ? 64 : 192;
    assert_true(planned_cores(0, 0) == expected && planned_cores(16, 0) == 16);
    assert_int_equal(planned_cores(17, 0), tg_min(expected, 64));
    tg_node_share_set((tg_node_share){.sharer_count = 1});
    assert_int_equal(sched_setaffinity(0, sizeof before, before.sets), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_large_host_is_planned_for_about_the_cores_of_the_job),
        cmocka_unit_test(presets_add_up_to_the_published_totals),
        cmocka_unit_test(a_description_gives_the_same_target_again),
        cmocka_unit_test(every_figure_of_a_file_reaches_its_field),
        cmocka_unit_test(a_file_from_notepad_may_start_from_a_preset),
        cmocka_unit_test(bad_targets_are_refused_with_the_cause),
        cmocka_unit_test(the_host_shares_its_memory_among_its_tiles),
        cmocka_unit_test(overrides_replace_the_targets_figures),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
