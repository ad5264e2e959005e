/* Pairs, DualPipe, recomputation and offloading, and the lower bounds that hold with all of them. */
#include "base/alloc.h"
#include "base/random.h"
#include "tests/pipeline/pipeline.h"

static double most_of(const double *values, int32_t count) {
    double most = 0;
    for (int32_t i = 0; i < count; i++) most = fmax(most, values[i]);
    return most;
}

/* DeepSeek's figures: (P/2 - 1)(F&B + B - 3W) of idle time, and a peak of P + 1. */
TEST(dualpipe_has_its_published_bubble_and_peak) {
    const tg_stage_cost costs[] = {{1, 1, 1, 0, 1, 1}, {4, 4, 2, 0, 1, 1}, {6, 6, 5, 0, 1, 1}};
    for (int32_t p = 2; p <= 16; p += 2)
        for (int i = 0; i < 3 * TG_COUNT_OF(costs); i++) {
            tg_stage_cost cost = costs[i / 3];
            tg_schedule_options options = options_for(p, 2 * p + 4 * (i % 2), 0, cost);
            options.overlap = 0.5 * (i % 3);
            double backward = cost.input_gradient + cost.weight_gradient;
            double pair = cost.forward + backward - options.overlap * cost.forward;
            tg_timeline *timeline = timeline_of("dualpipe", &options);
            assert_close(most_of(timeline->idle, p),
                         (0.5 * p - 1) * (pair + backward - 3 * cost.weight_gradient), 1e-9);
            for (int32_t d = 0; d < p; d++) assert_close(timeline->peak_activations[d], p + 1, 0);
            tg_timeline_destroy(timeline);
        }
    tg_schedule *schedule = NULL;
    tg_schedule_options odd = options_for(3, 6, 0, costs[0]);
    assert_fails(tg_schedule_create("dualpipe", &odd, &schedule), TG_INVALID, "an even number of devices");
}

TEST(a_pair_waits_for_both_inputs_and_sends_after_both) {
    const char *path = file_with("0F0,0F1,(0F2;0B0)OVERLAP_F_B,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n");
    tg_schedule_options options = options_for(0, 0, 0, (tg_stage_cost){2, 2, 2, 0, 1, 1});
    tg_timeline *timeline = timeline_of(path, &options);
    assert_close(timeline->start[0][2], 4, 0);
    tg_timeline_destroy(timeline);
    options.overlap = 0.5;
    timeline = timeline_of(path, &options);
    /* 1B0 ends at 8, and the pair takes 2 + 4 - 1. */
    assert_close(timeline->start[0][2], 8, 0);
    assert_close(timeline->end[0][3], 13, 0);
    assert_close(timeline->idle[0], timeline->makespan - 17, 1e-12);
    tg_timeline_destroy(timeline);

    /* This backward needs the forward beside it. */
    timeline = timeline_of(file_with("(0F0;0B0)OVERLAP_F_B\n1F0,1B0\n"), &options);
    assert_close(timeline->makespan, 12, 0);
    tg_timeline_destroy(timeline);
}

TEST(a_recomputation_need_not_wait_for_its_gradient) {
    tg_schedule_options options = options_for(0, 0, 0, (tg_stage_cost){1, 1, 1, 0, 1, 1});
    options.input_share = 0.25;
    tg_timeline *timeline = timeline_of(file_with("0F0,0F1,0R0,0B0,0R1,0B1\n1F0,1B0,1F1,1B1\n"), &options);
    assert_close(timeline->start[0][2], 2, 0);
    assert_close(timeline->makespan, 9, 0); /* as without it */
    assert_close(timeline->peak_activations[0], 1.25, 0);
    tg_timeline_destroy(timeline);
}

TEST(copies_run_beside_the_actions) {
    tg_schedule_options options = options_for(0, 0, 0, (tg_stage_cost){1, 1, 1, 0, 1, 1});
    const char *path = file_with("0F0,0F1,0O0,0F2,0B2,0L0,0B1,0B0\n");
    /* The copy out hides behind F1, and the copy back behind B1. */
    const double cases[][2] = {{1, 9}, {2, 10}, {3, 12}};
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        options.offload_time = cases[i][0];
        tg_timeline *timeline = timeline_of(path, &options);
        assert_close(timeline->makespan, cases[i][1], 0);
        assert_close(timeline->peak_activations[0], 2, 0);
        tg_timeline_destroy(timeline);
    }
}

static int32_t count_kind(const tg_schedule *schedule, int32_t device, tg_action_kind kind) {
    int32_t count = 0;
    int32_t found = 0;
    const tg_action *actions = tg_schedule_actions(schedule, device, &count);
    for (int32_t a = 0; a < count; a++) found += actions[a].kind == kind;
    return found;
}

TEST(only_what_does_not_fit_is_evicted) {
    for (tg_eviction eviction = TG_EVICTION_RECOMPUTE; eviction <= TG_EVICTION_OFFLOAD; eviction++) {
        tg_schedule_options options = options_for(3, 10, 0, (tg_stage_cost){1, 1, 1, 0, 1, 1});
        options.eviction = eviction;
        options.memory_limit = 4;
        tg_schedule *schedule = NULL;
        tg_timeline *timeline = NULL;
        assert_ok(tg_schedule_create("gpipe", &options, &schedule));
        assert_ok(tg_schedule_simulate(schedule, &options, &timeline));
        assert_false(tg_schedule_can_train(schedule));
        for (int32_t d = 0; d < 3; d++) {
            assert_int_equal(
                count_kind(schedule, d,
                           eviction == TG_EVICTION_OFFLOAD ? TG_ACTION_RELOAD : TG_ACTION_RECOMPUTE),
                6);
            assert_close(timeline->peak_activations[d], 4, 0);
        }
        tg_timeline_destroy(timeline);
        tg_schedule_destroy(schedule);
    }
}

TEST(evicting_makes_auto_faster_in_little_memory) {
    tg_schedule_options options = options_for(6, 12, 0, (tg_stage_cost){1, 1, 1, 0, 1, 1});
    options.memory_limit = 2;
    options.objective = TG_SCHEDULE_MAKESPAN;
    tg_timeline *plain = timeline_of("auto", &options);
    options.eviction = TG_EVICTION_RECOMPUTE;
    tg_timeline *evicting = timeline_of("auto", &options);
    assert_true(evicting->makespan < 0.9 * plain->makespan);
    assert_true(most_of(evicting->peak_activations, 6) <= 2);
    tg_timeline_destroy(plain);
    tg_timeline_destroy(evicting);
}

static void check_bounds_and_file(const tg_schedule *schedule, tg_schedule_options options) {
    tg_timeline *timeline = NULL;
    assert_ok(tg_schedule_simulate(schedule, &options, &timeline));
    assert_true(timeline->makespan >= timeline->makespan_bound - 1e-9);
    assert_true(timeline->span >= timeline->span_bound - 1e-9);
    assert_ok(tg_schedule_write_csv(schedule, SCRATCH_FILE));
    options.eviction = TG_EVICTION_NONE;
    tg_timeline *again = timeline_of(SCRATCH_FILE, &options);
    assert_close(again->makespan, timeline->makespan, 0);
    assert_memory_equal(again->peak_sizes, timeline->peak_sizes, (size_t)options.devices * sizeof(double));
    tg_timeline_destroy(again);
    tg_timeline_destroy(timeline);
}

TEST(every_variant_respects_the_bounds_and_survives_its_file) {
    const char *const names[] = {"dualpipe", "dualpipe-v", "zb-h2", "interleaved", "auto"};
    tg_random random = {.key = 3};
    for (int trial = 0; trial < 150; trial++) {
        const char *name = names[trial % TG_COUNT_OF(names)];
        tg_stage_cost costs[12];
        tg_schedule_options options = options_for(
            2 + 2 * (int32_t)tg_random_below(&random, 3),
            1 + (int32_t)tg_random_below(&random, name[0] == 'a' ? 4 : 15), 0, (tg_stage_cost){0});
        tg_schedule_shape shape;
        assert_ok(tg_schedule_resolve(name, &options, &shape));
        for (int32_t s = 0; s < shape.stages; s++) {
            double drawn[5];
            for (int i = 0; i < 5; i++) drawn[i] = (double)tg_random_below(&random, 4);
            costs[s] = (tg_stage_cost){drawn[0], drawn[1], drawn[2], drawn[3] / 4, drawn[4], 0.5};
        }
        options.stage_costs = costs;
        options.stage_cost_count = shape.stages;
        options.overlap = (double)tg_random_below(&random, 3) / 2;
        options.eviction = (tg_eviction)tg_random_below(&random, 3);
        options.memory_limit = trial % 2 ? options.devices : 0;
        options.offload_time = 1.5;
        tg_schedule *schedule = NULL;
        assert_ok(tg_schedule_create(name, &options, &schedule));
        check_bounds_and_file(schedule, options);
        tg_schedule_destroy(schedule);
    }
}

TEST(variants_survive_every_failed_allocation) {
    tg_schedule_options options = options_for(2, 4, 0, (tg_stage_cost){1, 1, 1, 0, 1, 1});
    options.eviction = TG_EVICTION_OFFLOAD;
    tg_schedule *schedule = NULL;
    int64_t before = tg_alloc_count();
    assert_ok(tg_schedule_create("dualpipe", &options, &schedule));
    tg_schedule_destroy(schedule);
    for (int64_t n = tg_alloc_count() - before; n > 0; n--) {
        tg_alloc_fail_at(tg_alloc_count() + n);
        assert_fails(tg_schedule_create("dualpipe", &options, &schedule), TG_NO_MEMORY, "memory");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dualpipe_has_its_published_bubble_and_peak),
        cmocka_unit_test(a_pair_waits_for_both_inputs_and_sends_after_both),
        cmocka_unit_test(a_recomputation_need_not_wait_for_its_gradient),
        cmocka_unit_test(copies_run_beside_the_actions),
        cmocka_unit_test(only_what_does_not_fit_is_evicted),
        cmocka_unit_test(evicting_makes_auto_faster_in_little_memory),
        cmocka_unit_test(every_variant_respects_the_bounds_and_survives_its_file),
        cmocka_unit_test(variants_survive_every_failed_allocation),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
