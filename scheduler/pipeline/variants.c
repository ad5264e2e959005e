/* `auto` with pairs or an eviction, of which the search itself knows nothing. The named schedules and a few
 * searched ones are given them afterwards, and compete as the simulator then judges them. */
#include <math.h>

#include "base/size.h"
#include "scheduler/pipeline/search.h"

typedef struct contest {
    tg_schedule_shape shape;
    const tg_schedule_options *options;
    tg_heap heap;
    tg_stage_cost *costs; /* with every link */
    double *limits;
    tg_entrant best;
} contest;

/* With the original's pairs, or else with every forward that is next to a backward paired with it. */
static tg_status copy_schedule(const tg_schedule *original, bool pairs_all, tg_schedule **out_copy) {
    tg_schedule_shape shape = tg_schedule_get_shape(original);
    TG_OWNED(tg_schedule) copy = tg_schedule_new(&shape);
    if (!copy) return TG_NO_MEMORY;
    const tg_action *actions = original->actions.items;
    for (int32_t i = 0; i < original->actions.count; i++) {
        int32_t end = copy->first[original->device[i] + 1] = original->first[original->device[i] + 1];
        bool can_pair =
            i + 1 < end && actions[i].kind == TG_ACTION_FORWARD && tg_passes_gradient(actions[i + 1].kind);
        if (pairs_all ? can_pair : original->opens_pair[i]) TG_TRY(TG_PUSH(copy->pairs, i));
        TG_TRY(TG_PUSH(copy->actions, actions[i]));
    }
    TG_TRY(tg_schedule_validate(copy, NULL));
    return TG_HAND_OVER(copy, out_copy);
}

static tg_status enter_variants(contest *c, const tg_schedule *plain) {
    for (int pairs_all = 0; pairs_all <= (c->options->overlap > 0); pairs_all++) {
        TG_OWNED(tg_schedule) variant = NULL;
        TG_TRY(copy_schedule(plain, pairs_all, &variant));
        TG_TRY(tg_schedule_evict(c->options, &variant));
        TG_TRY(tg_entrant_challenge(&c->best, &variant, c->options, c->limits));
    }
    return TG_OK;
}

/* Searches with this many times the memory. If `replays`, each input gradient has a forward to do first. */
static tg_status enter_searched(contest *c, double room, bool replays) {
    TG_TEMPORARY double *limits = TG_NEW(double, c->shape.devices);
    TG_TEMPORARY tg_stage_cost *costs = TG_NEW(tg_stage_cost, c->shape.stages);
    if (!limits || !costs) return TG_NO_MEMORY;
    for (int32_t d = 0; d < c->shape.devices; d++) limits[d] = isinf(room) ? room : room * c->limits[d];
    for (int32_t s = 0; s < c->shape.stages; s++) {
        costs[s] = c->costs[s];
        if (replays)
            costs[s].input_gradient = fmin(costs[s].input_gradient + costs[s].forward, TG_LARGEST_COST);
    }
    tg_schedule_options options = *c->options;
    options.stage_costs = costs;
    options.stage_cost_count = c->shape.stages;
    options.memory_limit = 0;
    options.device_limits = limits;
    TG_OWNED(tg_schedule) searched = NULL;
    tg_status status = tg_schedule_search(&c->shape, &options, &searched);
    if (status == TG_OK) return enter_variants(c, searched);
    return status == TG_DOES_NOT_FIT ? TG_OK : status;
}

static tg_status prepare(contest *c) {
    int32_t *stage_device = TG_HEAP_NEW(&c->heap, int32_t, c->shape.stages);
    c->costs = TG_HEAP_NEW(&c->heap, tg_stage_cost, c->shape.stages);
    c->limits = TG_HEAP_NEW(&c->heap, double, c->shape.devices);
    if (!stage_device || !c->costs || !c->limits) return TG_NO_MEMORY;
    for (int32_t s = 0; s < c->shape.stages; s++) stage_device[s] = s % c->shape.devices;
    TG_TRY(tg_stage_costs_resolve(c->options, c->shape.stages, stage_device, c->costs));
    return tg_search_find_limits(c->options, &c->shape, c->costs, c->limits);
}

static void release(contest *c) {
    tg_heap_release(&c->heap);
    tg_schedule_destroy(c->best.schedule);
}

tg_status tg_schedule_search_variants(const tg_schedule_shape *shape, const tg_schedule_options *options,
                                      tg_schedule **out_schedule) {
    TG_SCOPED(release) contest c = {*shape, options, .heap = {0}};
    TG_TRY(prepare(&c));
    TG_TRY(enter_searched(&c, 1, false));
    if (options->eviction) {
        TG_TRY(enter_searched(&c, 2, false));
        TG_TRY(enter_searched(&c, INFINITY, options->eviction == TG_EVICTION_RECOMPUTE));
    }
    for (int32_t i = 0; tg_generator_at(i)->fill_device; i++) {
        const tg_generator *generator = tg_generator_at(i);
        if (generator->instead && generator->chunks != shape->chunks) continue;
        TG_OWNED(tg_schedule) named = NULL;
        TG_TRY(tg_schedule_generate(generator, shape, &named));
        TG_TRY(enter_variants(&c, named));
    }
    if (c.best.schedule) return TG_HAND_OVER(c.best.schedule, out_schedule);
    return tg_fail(TG_DOES_NOT_FIT, "no schedule fits%s; allow more memory",
                   options->eviction ? ", even with activations evicted" : "");
}
