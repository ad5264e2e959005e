#include "analysis/search/estimate.h"

#include <math.h>
#include <string.h>

#include "analysis/search/savings.h"
#include "base/text.h"
#include "compiler/layout.h"
#include "scheduler/pipeline/schedule.h"

/* A smaller micro-batch or a wider tensor-parallel group is never taken to be faster for each row by more. */
static const double SURE_SHARE = 0.95;
/* A layout this many times too large may have been cut into tiny blocks, so its figures say little. */
static const double FAR_TOO_FULL = 3, DOUBTFUL_SHARE = 0.5, UNEVENNESS = 1;
/* How much of what a forecast missed in one layout is counted for one that differs in its sizes or savings.
 */
static const double SIMILAR_SHARE = 0.9, DISSIMILAR_SHARE = 0.6;
/* Other cuts can take a layout from this many times too large to fitting. */
static const double MENDED_BY_CUTS = 1.6;
/* The savings that add transfers to the layers' times. */
enum { TRANSFERS = TG_OFFLOAD_ALL | TG_SAVING_SHARD };

/* Their layers have the same shapes and types, and so about the same costs. */
static bool have_same_sizes(const tg_layout *a, const tg_layout *b) {
    return a->micro_batch == b->micro_batch && a->tensor_parallel == b->tensor_parallel &&
           a->precision == b->precision && a->weight_precision == b->weight_precision;
}

static bool have_same_mesh(const tg_layout *a, const tg_layout *b) {
    return a->replicas == b->replicas && a->devices == b->devices && a->tensor_parallel == b->tensor_parallel;
}

static bool have_same_schedule(const tg_layout *a, const tg_layout *b) {
    return a->chunks == b->chunks && tg_texts_equal(a->schedule, b->schedule);
}

static bool has_transfers_of(const tg_layout *layout, const tg_layout *other) {
    return !(tg_savings_of(other) & ~tg_savings_of(layout) & TRANSFERS) &&
           !(tg_savings_that_relieve(tg_savings_of(other)) & tg_savings_of(layout));
}

static tg_scales scales_between(const tg_layout *from, const tg_layout *to) {
    double rows = from->micro_batch > 0 ? (double)to->micro_batch / (double)from->micro_batch : 1;
    double share = (double)from->tensor_parallel / to->tensor_parallel;
    return (tg_scales){.time = rows * share,
                       .activations = rows * share * (double)tg_dtype_bytes(to->precision) /
                                      (double)tg_dtype_bytes(from->precision),
                       .parameters = share,
                       .weight_bytes = (double)tg_dtype_bytes(to->weight_precision) /
                                       (double)tg_dtype_bytes(from->weight_precision)};
}

/* Higher for layouts that have more in common, with sizes counting most. */
static double likeness_of(const tg_layout *layout, const tg_layout *other) {
    tg_scales scales = scales_between(other, layout);
    double distance = fabs(log2(scales.activations / scales.parameters)) + fabs(log2(scales.parameters));
    return 1000 * have_same_sizes(layout, other) - 100 * distance -
           8 * __builtin_popcount(tg_savings_of(layout) ^ tg_savings_of(other)) +
           4 * have_same_mesh(layout, other) + 2 * (layout->chunks == other->chunks) +
           have_same_schedule(layout, other);
}

/* Of two that are as like, the later is nearer to where the search has got to. */
static void offer(tg_nearest *nearest, const tg_trial *trial, double likeness) {
    if (!nearest->trial || likeness >= nearest->likeness) *nearest = (tg_nearest){trial, likeness};
}

/* Larger blocks can only save the time that is not spent at the peak rate, and a narrower group its
 * transfers. */
static double least_work_by(const tg_trial *trial, const tg_layout *layout) {
    const tg_layout *tried = &trial->layout;
    tg_scales scales = scales_between(tried, layout);
    double work = tg_work_times_total(&trial->total.times, false) * scales.time;
    double growth = fmax(scales.time / scales.parameters, 1) * fmax(scales.parameters, 1);
    if (scales.parameters > 1 || !has_transfers_of(layout, tried)) work *= trial->compute_share;
    work *= trial->peak_share + (1 - trial->peak_share) / growth;
    bool is_sure = trial->fullness < FAR_TOO_FULL && layout->precision == tried->precision;
    return work * (is_sure ? SURE_SHARE : DOUBTFUL_SHARE);
}

/* Automatic cuts that memory has not moved stay where they are when more is saved. */
static bool shows_cuts(const tg_trial *trial, const tg_layout *layout) {
    const tg_layout *tried = &trial->layout;
    if (tried->devices != layout->devices || !tg_texts_equal(tried->split, layout->split)) return false;
    return tried->split || tg_layout_equal(tried, layout) ||
           (!trial->cuts_are_forced && have_same_sizes(layout, tried) &&
            !(tg_savings_of(tried) & ~tg_savings_of(layout)));
}

void tg_estimate_learn(tg_estimate *estimate, const tg_layout *layout, const tg_trial *trial) {
    if (trial->chain.count == 0) return;
    const tg_layout *tried = &trial->layout;
    double likeness = likeness_of(layout, tried);
    bool is_planned = trial->outcome == TG_PLANNED;
    const tg_trial *before = estimate->costs.trial;
    /* Of trials that have some of its transfers, the one that waited longest for them is the best guide. */
    double stalls = tg_savings_of(tried) & TRANSFERS ? 40 * (1 - trial->compute_share) : 0;
    /* Forecasts are dear, so costs give way only to better ones. */
    double worth = likeness + 500 * is_planned + (has_transfers_of(layout, tried) ? 50 + stalls : 0);
    if (!before || worth > estimate->costs.likeness) {
        estimate->costs = (tg_nearest){trial, worth};
        estimate->is_forecast &= before && before->outcome == TG_PLANNED && !have_same_sizes(layout, tried);
    }
    if (shows_cuts(trial, layout)) {
        estimate->is_forecast &= estimate->cuts.trial && !tg_layout_equal(tried, layout);
        offer(&estimate->cuts, trial, tg_layout_equal(tried, layout) ? INFINITY : likeness);
    }
    if (!is_planned) return;
    estimate->least_work = fmax(estimate->least_work, least_work_by(trial, layout));
    if (have_same_mesh(layout, tried) && has_transfers_of(layout, tried) &&
        layout->precision == tried->precision)
        offer(&estimate->missed_time, trial, likeness + stalls);
    offer(&estimate->missed_bytes, trial, likeness - (trial->fullness < FAR_TOO_FULL ? 0 : 6));
}

static tg_scales scales_for(const tg_estimate *estimate, const tg_layout *layout) {
    const tg_trial *trial = estimate->costs.trial;
    tg_scales scales = scales_between(&trial->layout, layout);
    double work = tg_work_times_total(&trial->total.times, false);
    if (trial->outcome == TG_PLANNED && have_same_sizes(layout, &trial->layout))
        scales.time = has_transfers_of(layout, &trial->layout) ? 1 : trial->compute_share;
    else if (estimate->least_work > 0 && work > 0)
        scales.time = estimate->least_work / work;
    return scales;
}

static double with_missed_time(const tg_estimate *estimate, const tg_layout *layout) {
    const tg_trial *trial = estimate->missed_time.trial;
    double seconds = estimate->forecast.seconds;
    if (!trial) return seconds;
    const tg_layout *tried = &trial->layout;
    double missed = trial->seconds - trial->forecast.seconds;
    if (missed < 0) return seconds * trial->seconds / trial->forecast.seconds;
    /* Some of it may be spent on each micro-batch, and another schedule may hide some. */
    missed *= fmin((double)layout->accumulate / tried->accumulate, 1);
    if (!have_same_sizes(layout, tried)) return seconds + DISSIMILAR_SHARE * missed;
    if (!have_same_schedule(layout, tried)) missed *= SIMILAR_SHARE;
    bool does_as_much = !(tg_savings_of(tried) & ~tg_savings_of(layout));
    return fmax(seconds + missed, does_as_much ? trial->busy_seconds : 0);
}

static double missed_bytes(const tg_estimate *estimate, const tg_layout *layout, double device_bytes) {
    const tg_trial *trial = estimate->missed_bytes.trial;
    if (!trial) return 0;
    const tg_layout *tried = &trial->layout;
    double missed = trial->fullness * device_bytes - trial->forecast.bytes;
    if (missed < 0) return missed * fmin(estimate->forecast.bytes / trial->forecast.bytes, 1);
    /* Much of it may then be unevenness, which shrinks with what is held. */
    if (trial->fullness >= FAR_TOO_FULL) missed = fmax(missed - UNEVENNESS * trial->forecast.bytes, 0);
    tg_scales scales = scales_between(tried, layout);
    missed *= fmin(scales.activations, 1) * fmin(scales.weight_bytes, 1);
    unsigned differing = tg_savings_of(layout) ^ tg_savings_of(tried);
    if (!have_same_sizes(layout, tried) || differing & TG_SAVING_RECOMPUTE) return DISSIMILAR_SHARE * missed;
    return have_same_mesh(layout, tried) && !differing ? missed : SIMILAR_SHARE * missed;
}

static void add_missed(tg_estimate *estimate, const tg_layout *layout, double device_bytes) {
    estimate->seconds = with_missed_time(estimate, layout);
    estimate->bytes = estimate->forecast.bytes + missed_bytes(estimate, layout, device_bytes);
}

void tg_estimate_update(tg_estimate *estimate, const tg_layout *layout, double device_bytes) {
    const tg_trial *trial = estimate->costs.trial;
    if (!trial) return;
    /* A schedule's own number of chunks is at most two. */
    int32_t stage_count = layout->devices * (layout->chunks > 0 ? layout->chunks : 2);
    estimate->scales = scales_for(estimate, layout);
    tg_forecast bound = tg_scenario_bound(&(tg_scenario){&trial->chain, layout, .scales = estimate->scales},
                                          &trial->total, stage_count);
    if (!estimate->is_forecast)
        estimate->forecast = bound;
    else if (estimate->bound_seconds > 0)
        estimate->forecast.seconds *= bound.seconds / estimate->bound_seconds;
    estimate->bound_seconds = bound.seconds;
    add_missed(estimate, layout, device_bytes);
}

static tg_status find_fastest(const tg_trial *trial, tg_scenario scenario, int32_t stage_count,
                              tg_cut_cache *cache, tg_fastest_cuts *out_cuts) {
    bool recomputes = tg_savings_of(scenario.layout) & TG_SAVING_RECOMPUTE;
    for (const tg_fastest_cuts *known = cache->cuts.items; known != TG_END(cache->cuts); known++) {
        *out_cuts = *known;
        if (known->trial == trial && known->stage_count == stage_count && known->recomputes == recomputes)
            return TG_OK;
    }
    *out_cuts = (tg_fastest_cuts){trial, stage_count, recomputes,
                                  .first_layers = TG_HEAP_NEW(&cache->heap, int32_t, stage_count + 1)};
    if (!out_cuts->first_layers) return TG_NO_MEMORY;
    TG_TRY(tg_scenario_cut(&scenario, stage_count, INFINITY, out_cuts->first_layers));
    scenario.first_layers = out_cuts->first_layers;
    out_cuts->slowest_stage = tg_scenario_slowest_stage(&scenario, stage_count);
    return TG_PUSH(cache->cuts, *out_cuts);
}

static const int32_t *known_cuts(const tg_estimate *estimate, const tg_layout *layout,
                                 const tg_forecast_terms *terms, int32_t stage_count) {
    const tg_trial *shown = estimate->cuts.trial;
    const int32_t *first_layers = terms->first_layers;
    if (!first_layers && shown && (terms->follows_compiler || layout->split) &&
        shown->stage_count == stage_count)
        first_layers = shown->first_layers;
    return first_layers && first_layers[stage_count] == estimate->costs.trial->chain.count ? first_layers
                                                                                           : NULL;
}

/* The fastest cuts, unless they hold a little too much and others would not. */
static tg_status forecast_best_cuts(tg_estimate *estimate, tg_scenario *scenario,
                                    const tg_forecast_terms *terms, int32_t *spare) {
    int32_t stage_count = tg_schedule_stage_count(scenario->schedule);
    tg_fastest_cuts fastest;
    TG_TRY(find_fastest(estimate->costs.trial, *scenario, stage_count, terms->cache, &fastest));
    scenario->first_layers = fastest.first_layers;
    TG_TRY(tg_scenario_forecast(scenario, &estimate->forecast));
    double room = terms->device_bytes - missed_bytes(estimate, scenario->layout, terms->device_bytes);
    if (stage_count == 1 || estimate->forecast.bytes <= room ||
        estimate->forecast.bytes > MENDED_BY_CUTS * room)
        return TG_OK;
    TG_TRY(tg_scenario_cut(scenario, stage_count, room, spare));
    scenario->first_layers = spare;
    return tg_scenario_forecast(scenario, &estimate->forecast);
}

static tg_status simulate(tg_estimate *estimate, tg_scenario *scenario, const tg_forecast_terms *terms) {
    TG_OWNED(tg_schedule) schedule = NULL;
    TG_OWNED(tg_schedule) searched = NULL;
    TG_TRY(tg_scenario_choose_schedule(scenario, &schedule));
    int32_t stage_count = tg_schedule_stage_count(scenario->schedule);
    TG_TEMPORARY int32_t *spare = TG_NEW(int32_t, stage_count + 1);
    if (!spare) return TG_NO_MEMORY;
    bool is_searched = tg_texts_equal(scenario->layout->schedule, "auto");
    if (!(scenario->first_layers = known_cuts(estimate, scenario->layout, terms, stage_count))) {
        TG_TRY(forecast_best_cuts(estimate, scenario, terms, spare));
        if (!is_searched) return TG_OK;
    }
    if (is_searched) TG_TRY(tg_scenario_choose_schedule(scenario, &searched));
    return tg_scenario_forecast(scenario, &estimate->forecast);
}

tg_status tg_estimate_forecast(tg_estimate *estimate, const tg_layout *layout,
                               const tg_forecast_terms *terms) {
    tg_scenario scenario = {&estimate->costs.trial->chain, layout, .scales = estimate->scales};
    estimate->is_forecast = true;
    /* The longest schedules are those of so many stages that they cannot come out even. */
    if (layout->chunks > 0 && !layout->split && !terms->follows_compiler) {
        tg_fastest_cuts fastest;
        TG_TRY(find_fastest(estimate->costs.trial, scenario, layout->devices * layout->chunks, terms->cache,
                            &fastest));
        estimate->forecast.seconds = fmax(estimate->forecast.seconds,
                                          estimate->scales.time * layout->accumulate * fastest.slowest_stage);
        add_missed(estimate, layout, terms->device_bytes);
        if (estimate->seconds > terms->seconds_to_beat) return TG_OK;
    }
    TG_TRY(simulate(estimate, &scenario, terms));
    add_missed(estimate, layout, terms->device_bytes);
    return TG_OK;
}
