/* `auto`. The named schedules that fit, a tuned greedy scheduler and a polish of the best of them all
 * compete, as the simulator judges them. Effort is counted in actions, never in seconds, so the result is
 * repeatable. */
#include <math.h>
#include <string.h>

#include "base/size.h"
#include "scheduler/pipeline/search.h"

/* Effort, for each placement: how many runs or moves, and how many actions those may handle in all. */
enum {
    GREEDY_RUNS_PER_ACTION = 4,
    GREEDY_RUNS_MOST = 800,
    GREEDY_ACTIONS = 6 << 20,
    POLISH_MOVES_PER_ACTION = 100,
    POLISH_ACTIONS = 64 << 20
};

typedef struct search {
    tg_schedule_shape shape;
    const tg_schedule_options *options;
    tg_heap heap;
    tg_random random;
    double *limit;
    tg_action *actions, *trial_actions;
    int32_t action_count;
    tg_entrant best, best_here; /* of all placements, and of the one at hand */
} search;

/* Enters s->actions, if they fit. */
static tg_status enter(search *s) {
    TG_OWNED(tg_schedule) schedule = tg_schedule_new(&s->shape);
    if (!schedule) return TG_NO_MEMORY;
    for (int32_t d = 0; d <= s->shape.devices; d++)
        schedule->first[d] = s->action_count / s->shape.devices * d;
    for (int32_t i = 0; i < s->action_count; i++) TG_TRY(TG_PUSH(schedule->actions, s->actions[i]));
    TG_TRY(tg_schedule_validate(schedule, NULL));
    return tg_entrant_challenge(&s->best_here, &schedule, s->options, s->limit);
}

/* Splitting a backward sends its gradient sooner and changes no peak, so it never makes a schedule worse. */
static tg_status enter_named(search *s, const tg_search_problem *problem, const tg_generator *generator) {
    if (generator->instead && generator->chunks != s->shape.chunks) return TG_OK;
    TG_OWNED(tg_schedule) named = NULL;
    TG_TRY(tg_schedule_generate(generator, &s->shape, &named));
    bool placed_alike =
        memcmp(named->stage_device, problem->stage_device, (size_t)s->shape.stages * sizeof(int32_t)) == 0;
    tg_action *to = s->actions;
    for (int32_t i = 0; i < named->actions.count; i++) {
        tg_action action = named->actions.items[i];
        if (action.kind == TG_ACTION_BACKWARD) {
            *to++ = (tg_action){TG_ACTION_INPUT_GRADIENT, action.stage, action.micro_batch};
            action.kind = TG_ACTION_WEIGHT_GRADIENT;
        }
        *to++ = action;
    }
    return placed_alike ? enter(s) : TG_OK;
}

/* Where each habit is drawn from. */
static const double habit_ranges[TG_HABIT_COUNT][2] = {
    [TG_HABIT_PACE] = {-1.5, 1},    [TG_HABIT_LEAD] = {-1, 2},    [TG_HABIT_WEIGHT_LAG] = {0, 10},
    [TG_HABIT_PATIENCE] = {0, 1.2}, [TG_HABIT_SLACK] = {-0.3, 2}, [TG_HABIT_DEPTH] = {-0.7, 1},
    [TG_HABIT_EXTRA] = {-1, 3},
};

/* Draws habits at random for a third of the runs, and then varies the best ones, by steps of any scale. */
static tg_status enter_greedy(search *s, const tg_search_problem *problem) {
    tg_greedy *greedy = tg_greedy_new(problem, &s->heap);
    if (!greedy) return TG_NO_MEMORY;
    int64_t effort = (int64_t)s->action_count * tg_ceil_div(s->shape.chunks, 2);
    int64_t runs =
        tg_clamp(tg_min(GREEDY_RUNS_PER_ACTION * effort, GREEDY_ACTIONS / effort), 3, GREEDY_RUNS_MOST);
    double best_habits[TG_HABIT_COUNT] = {0};
    tg_search_score best = {INFINITY, INFINITY};
    for (int64_t run = 0; run < runs && best.worst > problem->bound; run++) {
        double habits[TG_HABIT_COUNT];
        double scale = 0.5 * exp2(-4.0 * tg_random_uniform(&s->random));
        for (int h = 0; h < TG_HABIT_COUNT; h++) {
            double width = habit_ranges[h][1] - habit_ranges[h][0];
            double draw = tg_random_uniform(&s->random);
            if (run < runs / 3)
                habits[h] = habit_ranges[h][0] + width * draw;
            else
                habits[h] = best_habits[h] + (draw < 0.5 ? width * scale * tg_random_normal(&s->random) : 0);
            habits[h] = fmax(habit_ranges[h][0] - width, fmin(habits[h], habit_ranges[h][1] + width));
        }
        /* The likeliest gain is to wait whenever that still beats the best so far, and never otherwise. */
        if (run % 4 == 3 && problem->period > 0) {
            double behind = (best.worst - problem->bound) / problem->period;
            habits[TG_HABIT_PATIENCE] = 1;
            habits[TG_HABIT_SLACK] = sqrt(behind * (1 - scale));
        }
        tg_search_score score = tg_greedy_run(greedy, habits, s->trial_actions);
        if (score.worst > best.worst * (1 + TG_TIE) ||
            (score.worst > best.worst * (1 - TG_TIE) && score.mean > best.mean))
            continue;
        best = score;
        memcpy(best_habits, habits, sizeof habits);
        memcpy(s->actions, s->trial_actions, (size_t)s->action_count * sizeof *s->actions);
    }
    return enter(s);
}

static tg_status enter_polished(search *s, const tg_search_problem *problem) {
    if (!s->best_here.schedule) return TG_OK;
    int64_t moves =
        tg_min((int64_t)POLISH_MOVES_PER_ACTION * s->action_count, POLISH_ACTIONS / s->action_count);
    TG_TRY(tg_search_polish(problem, s->best_here.schedule, moves, &s->random, s->actions));
    return enter(s);
}

static tg_status find_bound(tg_search_problem *p, tg_schedule_objective objective) {
    for (int32_t d = 0; d < p->shape.devices; d++) {
        const int32_t *stages = p->device_stages + (int64_t)d * p->shape.chunks;
        double work = 0;
        for (int32_t c = 0; c < p->shape.chunks; c++)
            work += p->costs[stages[c]].forward + tg_action_time(&p->costs[stages[c]], TG_ACTION_BACKWARD);
        double start = p->forward_start[stages[0]];
        p->origin[d] = objective == TG_SCHEDULE_SPAN ? start : 0;
        p->least[d] = start + p->shape.micro_batches * work - p->origin[d];
        p->period = fmax(p->period, work);
    }
    double bounds[2];
    TG_TRY(tg_schedule_bounds(&(tg_placed_stages){p->shape, p->stage_device, .costs = p->costs}, bounds));
    p->bound = bounds[objective] * (1 + TG_TIE);
    return TG_OK;
}

tg_status tg_search_find_limits(const tg_schedule_options *options, const tg_schedule_shape *shape,
                                const tg_stage_cost *costs, double *out_limits) {
    if (!(options->memory_limit >= 0))
        return tg_fail(TG_INVALID, "the memory limit is %g; give a positive number", options->memory_limit);
    tg_schedule_options own = *options;
    if (own.memory_limit == 0 && !own.device_limits) own.memory_limit = 2.0 * shape->devices;
    double unit = tg_activation_unit(costs, shape);
    for (int32_t d = 0; d < shape->devices; d++) {
        if (own.device_limits && isnan(own.device_limits[d]))
            return tg_fail(TG_INVALID, "device %d's memory limit is not a number; give a size", d);
        out_limits[d] = tg_size_limit(&own, unit, d) * (1 + TG_TIE);
    }
    return TG_OK;
}

static tg_status set_limits(search *s, const tg_search_problem *p) {
    TG_TRY(tg_search_find_limits(s->options, &s->shape, p->costs, s->limit));
    double unit = tg_activation_unit(p->costs, &s->shape);
    for (int32_t d = 0; d < s->shape.devices; d++) {
        double needed = 0;
        for (int32_t c = 0; c < s->shape.chunks; c++)
            needed += p->costs[p->device_stages[d * s->shape.chunks + c]].activation;
        if (needed <= s->limit[d]) continue;
        return tg_fail(TG_DOES_NOT_FIT,
                       "no schedule fits: device %d has room for %.4g activations, and a single "
                       "micro-batch leaves %.4g there; allow more memory",
                       d, unit > 0 ? s->limit[d] / unit : 0, unit > 0 ? needed / unit : 0);
    }
    return TG_OK;
}

/* Stages go round the devices in loops, or, folded, down and up again. */
static tg_status pose(search *s, bool folded, tg_search_problem *p) {
    tg_schedule_shape shape = s->shape;
    *p = (tg_search_problem){.shape = shape,
                             .stage_device = TG_HEAP_NEW(&s->heap, int32_t, shape.stages),
                             .device_stages = TG_HEAP_NEW(&s->heap, int32_t, shape.stages),
                             .costs = TG_HEAP_NEW(&s->heap, tg_stage_cost, shape.stages),
                             .forward_start = TG_HEAP_NEW(&s->heap, double, shape.stages),
                             .gradient_start = TG_HEAP_NEW(&s->heap, double, shape.stages),
                             .limit = s->limit,
                             .origin = TG_HEAP_NEW(&s->heap, double, shape.devices),
                             .least = TG_HEAP_NEW(&s->heap, double, shape.devices)};
    if (!p->stage_device || !p->device_stages || !p->costs || !p->forward_start || !p->gradient_start ||
        !p->origin || !p->least)
        return TG_NO_MEMORY;
    for (int32_t stage = 0; stage < shape.stages; stage++) {
        int32_t chunk = stage / shape.devices;
        int32_t device =
            folded && chunk % 2 ? shape.devices - 1 - stage % shape.devices : stage % shape.devices;
        p->stage_device[stage] = device;
        p->device_stages[device * shape.chunks + chunk] = stage;
    }
    TG_TRY(tg_stage_costs_resolve(s->options, shape.stages, p->stage_device, p->costs));
    tg_time_lone_micro_batch(p->costs, shape.stages, p->forward_start, p->gradient_start);
    TG_TRY(find_bound(p, s->options->objective));
    return set_limits(s, p);
}

static tg_status search_placement(search *s, bool folded) {
    tg_search_problem problem;
    TG_TRY(pose(s, folded, &problem));
    if (s->best.schedule && s->best.measures[0] < problem.bound * (1 - 2 * TG_TIE)) return TG_OK;
    for (int32_t i = 0; tg_generator_at(i)->fill_device; i++)
        TG_TRY(enter_named(s, &problem, tg_generator_at(i)));
    TG_TRY(enter_greedy(s, &problem));
    TG_TRY(enter_polished(s, &problem));
    tg_entrant_promote(&s->best_here, &s->best);
    return TG_OK;
}

static void release(search *s) {
    tg_heap_release(&s->heap);
    tg_schedule_destroy(s->best_here.schedule);
    tg_schedule_destroy(s->best.schedule);
}

tg_status tg_schedule_search(const tg_schedule_shape *shape, const tg_schedule_options *options,
                             tg_schedule **out_schedule) {
    if (options->objective != TG_SCHEDULE_SPAN && options->objective != TG_SCHEDULE_MAKESPAN)
        return tg_fail(TG_INVALID, "objective %d is unknown; choose the span or the makespan",
                       (int)options->objective);
    /* Every greedy choice looks at each of the device's stages. */
    if ((int64_t)shape->stages * shape->micro_batches * shape->chunks > 4 * (int64_t)TG_SCHEDULE_MAX_CELLS)
        return tg_fail(TG_INVALID, "%d chunks are too many to search at this size; use fewer, or interleaved",
                       shape->chunks);
    TG_SCOPED(release)
    search s = {.shape = *shape,
                .options = options,
                .action_count = shape->stages * shape->micro_batches * TG_ACTION_PARTS};
    s.limit = TG_HEAP_NEW(&s.heap, double, shape->devices);
    s.actions = TG_HEAP_NEW(&s.heap, tg_action, s.action_count);
    s.trial_actions = TG_HEAP_NEW(&s.heap, tg_action, s.action_count);
    if (!s.limit || !s.actions || !s.trial_actions) return TG_NO_MEMORY;
    for (int folded = shape->chunks > 1 && shape->devices > 1; folded >= 0; folded--) {
        tg_status status = search_placement(&s, folded);
        if (status != TG_DOES_NOT_FIT) TG_TRY(status);
    }
    return s.best.schedule ? TG_HAND_OVER(s.best.schedule, out_schedule) : TG_DOES_NOT_FIT;
}
