/* What holds for every built-in schedule, on random shapes and costs. The checks replay the actions by
 * themselves, and share no code with the validator or the simulator. */
#include "base/random.h"
#include "tests/pipeline/pipeline.h"

enum { MOST_DEVICES = 9, MOST_CHUNKS = 4, MOST_STAGES = MOST_DEVICES * MOST_CHUNKS, MOST_MICRO_BATCHES = 24 };

typedef struct replay {
    const tg_schedule *schedule;
    const tg_stage_cost *costs;
    int32_t done[MOST_STAGES][3], stashes[MOST_STAGES];
    double sent[MOST_STAGES][2][MOST_MICRO_BATCHES];
    int32_t next[MOST_DEVICES];
    double now[MOST_DEVICES], held[MOST_DEVICES], peak[MOST_DEVICES];
} replay;

static bool replay_next(replay *r, int32_t d, const tg_timeline *timeline) {
    int32_t count = 0;
    const tg_action *actions = tg_schedule_actions(r->schedule, d, &count);
    if (r->next[d] == count) return false;
    tg_action a = actions[r->next[d]];
    assert_int_equal(tg_schedule_stage_device(r->schedule, a.stage), d);
    int first = a.kind == TG_ACTION_BACKWARD ? 1 : (int)a.kind;
    int last = a.kind == TG_ACTION_BACKWARD ? 2 : (int)a.kind;
    int32_t from = a.stage + (first == 0 ? -1 : 1);
    if (first < 2 && from >= 0 && from < tg_schedule_stage_count(r->schedule)) {
        if (r->done[from][first] <= a.micro_batch) return false;
        double link =
            tg_schedule_stage_device(r->schedule, from) == d ? 0 : r->costs[tg_min(from, a.stage)].link;
        r->now[d] = fmax(r->now[d], r->sent[from][first][a.micro_batch] + link);
    }
    assert_close(timeline->start[d][r->next[d]], r->now[d], 1e-9);
    const tg_stage_cost *cost = &r->costs[a.stage];
    int32_t *done = r->done[a.stage];
    for (int part = first; part <= last; part++) {
        assert_true(part == 0 || done[part - 1] > a.micro_batch);
        assert_int_equal(done[part]++, a.micro_batch);
        r->now[d] += (double[]){cost->forward, cost->input_gradient, cost->weight_gradient}[part];
        r->held[d] += cost->activation * (double[]){1, cost->kept - 1, -cost->kept}[part];
    }
    assert_close(timeline->end[d][r->next[d]++], r->now[d], 1e-9);
    if (first < 2) r->sent[a.stage][first][a.micro_batch] = r->now[d];
    r->peak[d] = fmax(r->peak[d], r->held[d]);
    r->stashes[a.stage] = (int32_t)tg_max(r->stashes[a.stage], done[0] - done[2]);
    return true;
}

static void check_by_replay(const tg_schedule *schedule, const tg_schedule_options *options,
                            const tg_timeline *timeline) {
    replay r = {.schedule = schedule, .costs = options->stage_costs};
    for (bool moved = true; moved;) {
        moved = false;
        for (int32_t d = 0; d < options->devices; d++)
            while (replay_next(&r, d, timeline)) moved = true;
    }
    assert_true(tg_schedule_ascends(schedule));
    assert_int_equal(tg_schedule_stage_count(schedule), options->stage_cost_count);
    for (int32_t s = 0; s < options->stage_cost_count; s++) {
        assert_int_equal(r.done[s][2], options->micro_batches);
        assert_int_equal(tg_schedule_stash_count(schedule, s), r.stashes[s]);
    }
    for (int32_t d = 0; d < options->devices; d++) assert_close(timeline->peak_sizes[d], r.peak[d], 1e-9);
}

static void check_round_trip(const tg_schedule *schedule) {
    tg_schedule *copy = NULL;
    assert_ok(tg_schedule_write_csv(schedule, SCRATCH_FILE));
    assert_ok(tg_schedule_create(SCRATCH_FILE, NULL, &copy));
    assert_same_actions(schedule, copy);
    tg_schedule_destroy(copy);
}

/* Zeros and ties are where an order is easiest to get wrong. */
static double random_amount(tg_random *random, int style) {
    return style == 0 ? (double)tg_random_below(random, 3) : 0.1 + 3 * tg_random_uniform(random);
}

static tg_schedule_options random_options(tg_random *random, int32_t devices, int32_t micro_batches,
                                          int32_t chunks, tg_stage_cost *costs) {
    tg_schedule_options options = options_for(devices, micro_batches, chunks, (tg_stage_cost){0});
    options.stage_costs = costs;
    options.stage_cost_count = devices * chunks;
    int style = (int)tg_random_below(random, 3);
    for (int32_t s = 0; s < options.stage_cost_count; s++) {
        double *fields[] = {&costs[s].forward, &costs[s].input_gradient, &costs[s].weight_gradient,
                            &costs[s].link, &costs[s].activation};
        for (int i = 0; i < TG_COUNT_OF(fields); i++) *fields[i] = random_amount(random, style);
        costs[s].kept = fmin(1, random_amount(random, style) / 2);
        if (style == 2) costs[s] = costs[0];
    }
    return options;
}

static bool takes_chunks(const char *name, const tg_schedule_options *options) {
    tg_schedule_shape shape;
    return tg_schedule_resolve(name, options, &shape) == TG_OK;
}

TEST(named_schedules_run_on_every_shape) {
    tg_random random = {.key = 1};
    tg_stage_cost costs[MOST_STAGES];
    for (int32_t p = 1; p <= MOST_DEVICES; p++)
        for (int32_t m = 1; m <= MOST_MICRO_BATCHES; m++)
            for (int32_t v = 1; v <= MOST_CHUNKS; v++) {
                tg_schedule_options options = random_options(&random, p, m, v, costs);
                for (int32_t i = 0; tg_schedule_builtin_name(i + 1); i++) {
                    if (!takes_chunks(tg_schedule_builtin_name(i), &options)) continue;
                    tg_schedule *schedule = NULL;
                    tg_timeline *timeline = NULL;
                    assert_ok(tg_schedule_create(tg_schedule_builtin_name(i), &options, &schedule));
                    assert_ok(tg_schedule_simulate(schedule, &options, &timeline));
                    check_by_replay(schedule, &options, timeline);
                    if (tg_random_below(&random, 64) == 0) check_round_trip(schedule);
                    tg_timeline_destroy(timeline);
                    tg_schedule_destroy(schedule);
                }
            }
}

static double objective_of(const tg_schedule_options *options, const tg_timeline *timeline) {
    return options->objective == TG_SCHEDULE_SPAN ? timeline->span : timeline->makespan;
}

static bool fits(const tg_schedule_options *options, const tg_timeline *timeline) {
    for (int32_t d = 0; d < options->devices; d++) {
        if (options->memory_limit > 0 && timeline->peak_activations[d] > options->memory_limit) return false;
        if (options->device_limits && timeline->peak_sizes[d] > options->device_limits[d] + 1e-9)
            return false;
    }
    return true;
}

static double best_named_that_fits(const tg_schedule_options *options) {
    double best = INFINITY;
    for (int32_t i = 0; tg_schedule_builtin_name(i + 1); i++) {
        if (!takes_chunks(tg_schedule_builtin_name(i), options)) continue;
        tg_timeline *timeline = timeline_of(tg_schedule_builtin_name(i), options);
        if (fits(options, timeline)) best = fmin(best, objective_of(options, timeline));
        tg_timeline_destroy(timeline);
    }
    return best;
}

TEST(auto_runs_fits_and_is_never_worse_than_a_name) {
    enum { TRIALS = 120 };
    tg_random random = {.key = 2};
    tg_stage_cost costs[MOST_STAGES];
    double limits[MOST_DEVICES];
    int compared = 0;
    int refused = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        int32_t p = 1 + (int32_t)tg_random_below(&random, 5);
        int32_t m = 1 + (int32_t)tg_random_below(&random, 8);
        int32_t v = 1 + (int32_t)tg_random_below(&random, 3);
        tg_schedule_options options = random_options(&random, p, m, v, costs);
        options.objective = trial % 2 ? TG_SCHEDULE_SPAN : TG_SCHEDULE_MAKESPAN;
        for (int32_t d = 0; d < p; d++)
            limits[d] = v * (double)(3 + tg_random_below(&random, 4 * (int64_t)p));
        if (trial % 3 == 0)
            options.device_limits = limits;
        else
            options.memory_limit = 1 + (double)tg_random_below(&random, 4 * (int64_t)p) / 2;
        tg_schedule *schedule = NULL;
        tg_status status = tg_schedule_create("auto", &options, &schedule);
        double named = best_named_that_fits(&options);
        if (status == TG_DOES_NOT_FIT) {
            options.micro_batches = 1;
            assert_true(isinf(best_named_that_fits(&options)));
            refused++;
            continue;
        }
        assert_ok(status);
        tg_timeline *timeline = NULL;
        assert_ok(tg_schedule_simulate(schedule, &options, &timeline));
        check_by_replay(schedule, &options, timeline);
        if (trial % 8 == 0) check_round_trip(schedule);
        assert_true(fits(&options, timeline));
        assert_true(objective_of(&options, timeline) <= named + 1e-9);
        compared += !isinf(named);
        tg_timeline_destroy(timeline);
        tg_schedule_destroy(schedule);
    }
    assert_true(compared > TRIALS / 3 && refused > 0 && compared + refused < TRIALS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(named_schedules_run_on_every_shape),
        cmocka_unit_test(auto_runs_fits_and_is_never_worse_than_a_name),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
