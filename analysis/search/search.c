#include "analysis/search/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "compiler/layout.h"
#include "tegula/activity.h"

/* A layout that has more to it must gain this much to rank before a plainer one: for its own cuts or a
 * searched schedule, and for each saving. */
static const double PLAINNESS = 0.005, THRIFT = 0.001;
/* Estimates are this rough, so a candidate that is so near the best is tried even if only the best is wanted.
 */
static const double TIME_DOUBT = 0.01;
/* One that seems too large by less than this is tried last, if it would be the best. */
static const double MEMORY_DOUBT = 1.1;
/* Only those this near the best are given a searched schedule. */
static const double LEADING = 1.1;
/* A tensor-parallel group wider than this waits until one of half its size has been planned. */
enum { USUAL_GROUP = 8 };
/* A micro-batch or a group's size is given up once it has been refused this often, and never taken. */
enum { MOST_REFUSALS = 3, MOST_LAST_RESORTS = 2 };

static double rank_of(const tg_searcher *self, const tg_candidate *candidate) {
    const tg_layout *layout = &candidate->layout;
    bool is_searched = tg_texts_equal(layout->schedule, "auto");
    double rank = candidate->seconds * (1 + PLAINNESS * ((candidate->first_layers != NULL) + is_searched) +
                                        THRIFT * __builtin_popcount(tg_savings_of(layout)));
    return self->goal.prefers_few_devices ? (double)tg_layout_device_count(layout) + rank / (1 + rank) : rank;
}

static double rank_to_beat(const tg_searcher *self, int32_t place) {
    if (self->results.count < place) return INFINITY;
    double doubt = self->goal.recuts && !self->goal.prefers_few_devices ? TIME_DOUBT : 0;
    return fmax(rank_of(self, self->results.items[place - 1]),
                (1 + doubt) * rank_of(self, self->results.items[0]));
}

static double fullness_of(const tg_searcher *self, const tg_candidate *candidate) {
    return candidate->estimate.bytes / tg_searcher_device_bytes(self, &candidate->layout);
}

static bool is_open(const tg_candidate *candidate) {
    return !candidate->trial && !candidate->is_out;
}

/* An outline settles nothing, unless it shows the layout to be too large. */
static bool is_verdict(const tg_searcher *self, const tg_trial *trial) {
    return trial->outcome != TG_OUTLINED || trial->least_bytes > tg_device_bytes(&self->target);
}

/* Savings only cost time, unless they free the cuts or shorten transfers. */
static bool makes_needless(const tg_trial *trial, const tg_layout *layout) {
    unsigned savings = tg_savings_of(&trial->layout);
    if (!trial->fits || trial->cuts_are_forced || savings & ~tg_savings_of(layout) ||
        tg_savings_that_relieve(savings) & tg_savings_of(layout))
        return false;
    tg_layout same = tg_layout_saving(*layout, savings);
    return tg_layout_equal(&same, &trial->layout);
}

static void catch_up(tg_searcher *self, tg_candidate *candidate) {
    tg_estimate *estimate = &candidate->estimate;
    const tg_layout *layout = &candidate->layout;
    bool is_new = !estimate->costs.trial;
    if (!is_open(candidate) || (!is_new && estimate->trials_seen == self->trials.count)) return;
    if (self->measured && is_new) {
        tg_estimate_learn(estimate, layout, self->measured);
        estimate->cuts.trial = self->measured;
    }
    for (; estimate->trials_seen < self->trials.count; estimate->trials_seen++) {
        const tg_trial *trial = self->trials.items[estimate->trials_seen];
        if (tg_layout_equal(layout, &trial->layout) && is_verdict(self, trial)) {
            candidate->trial = trial;
            if (!is_new) return;
        } else {
            candidate->is_out |= makes_needless(trial, layout);
        }
        if (!self->measured) tg_estimate_learn(estimate, layout, trial);
    }
    tg_estimate_update(estimate, layout, tg_searcher_device_bytes(self, layout));
    candidate->seconds = estimate->seconds;
}

/* A layout whose schedule or cuts cannot be made is out. */
static tg_status forecast(tg_searcher *self, tg_candidate *candidate) {
    tg_forecast_terms terms = {
        candidate->first_layers, !self->goal.recuts, tg_searcher_device_bytes(self, &candidate->layout),
        self->goal.prefers_few_devices ? INFINITY : rank_to_beat(self, self->goal.wanted), &self->cut_cache};
    tg_status status = tg_estimate_forecast(&candidate->estimate, &candidate->layout, &terms);
    candidate->seconds = candidate->estimate.seconds;
    candidate->is_out |= status != TG_OK;
    return status == TG_NO_MEMORY ? status : TG_OK;
}

static tg_status time_on_measured_costs(tg_searcher *self, tg_candidate *candidate) {
    const tg_trial *trial = candidate->trial;
    /* What transfers cost cannot be told from the layers' times. */
    if (trial == self->modelled ||
        (tg_savings_of(&trial->layout) ^ tg_savings_of(&self->measured->layout)) & ~TG_SAVING_RECOMPUTE) {
        candidate->seconds = self->measured->seconds * trial->seconds / self->modelled->seconds;
        return TG_OK;
    }
    if (trial->layout.micro_batch != self->modelled->layout.micro_batch)
        candidate->estimate.scales.time = tg_work_times_total(&trial->total.times, false) /
                                          tg_work_times_total(&self->modelled->total.times, false);
    return forecast(self, candidate);
}

/* They differ at most in their cuts and savings, or several names give one schedule. */
static bool repeats(const tg_candidate *a, const tg_candidate *b) {
    const tg_layout *own = &a->layout;
    tg_layout other = tg_layout_saving(b->layout, tg_savings_of(own));
    other.split = own->split;
    if (a->seconds == b->seconds && a->trial->tile_bytes == b->trial->tile_bytes)
        other.schedule = own->schedule;
    return tg_layout_equal(own, &other);
}

static tg_status add_result(tg_searcher *self, const tg_candidate *candidate) {
    int32_t kept = 0;
    for (int32_t r = 0; r < self->results.count; r++) {
        const tg_candidate *other = self->results.items[r];
        if (repeats(candidate, other) && rank_of(self, other) <= rank_of(self, candidate)) return TG_OK;
    }
    for (int32_t r = 0; r < self->results.count; r++)
        if (!repeats(candidate, self->results.items[r])) self->results.items[kept++] = self->results.items[r];
    self->results.count = kept;
    TG_TRY(TG_PUSH(self->results, candidate)); /* NOLINT(bugprone-sizeof-expression) */
    const tg_candidate **results = self->results.items;
    for (; kept > 0 && rank_of(self, results[kept - 1]) > rank_of(self, candidate); kept--)
        results[kept] = results[kept - 1];
    results[kept] = candidate;
    return TG_OK;
}

/* For TEGULA_PRINT=search. */
static tg_status print_trial(const tg_searcher *self, const tg_candidate *candidate) {
    const char *printed = getenv("TEGULA_PRINT");
    if (!printed || strcmp(printed, "search") != 0) return TG_OK;
    TG_SCRATCH_HEAP(heap);
    const tg_trial *trial = candidate->trial;
    const char *flags = tg_layout_flags(&trial->layout, &self->trials.items[0]->layout, &heap);
    if (!flags) return TG_NO_MEMORY;
    fprintf(stderr, "%.200s: expected %.5g s and %.0f%% of the memory; ", flags, candidate->seconds,
            100 * fullness_of(self, candidate));
    if (trial->outcome == TG_PLANNED)
        fprintf(stderr, "%.5g s and %.0f%%\n", trial->seconds, 100 * trial->fullness);
    else
        fprintf(stderr, "%s\n", trial->outcome == TG_REFUSED ? trial->refusal : "too large to map");
    return TG_OK;
}

static tg_status conclude(tg_searcher *self, tg_candidate *candidate) {
    const tg_trial *trial = candidate->trial;
    candidate->is_concluded = true;
    candidate->is_out = false;
    if (trial->outcome == TG_REFUSED) return TG_OK;
    candidate->seconds = trial->seconds;
    if (self->measured && trial->fits) TG_TRY(time_on_measured_costs(self, candidate));
    candidate->fits = trial->fits && !candidate->is_out;
    if (candidate->fits) TG_TRY(add_result(self, candidate));
    if (!trial->fits || trial->cuts_are_forced || tg_savings_that_relieve(tg_savings_of(&trial->layout)))
        TG_TRY(tg_propose_savings(self, candidate));
    if (candidate->fits && candidate->seconds < LEADING * self->results.items[0]->seconds)
        TG_TRY(tg_propose_searched_schedule(self, candidate));
    return tg_propose_cuts(self, candidate);
}

/* Brings every candidate up to date with the trials, those that this proposes included. */
static tg_status take_stock(tg_searcher *self) {
    for (int32_t c = 0; c < self->candidates.count; c++) {
        tg_candidate *candidate = self->candidates.items[c];
        bool was_weighed = candidate->estimate.costs.trial != NULL;
        candidate->is_set_aside = false;
        catch_up(self, candidate);
        if (candidate->trial && !candidate->is_concluded) {
            if (was_weighed) TG_TRY(print_trial(self, candidate));
            TG_TRY(conclude(self, candidate));
        }
    }
    const tg_trial *best = self->results.count ? self->results.items[0]->trial : tg_searcher_leanest(self);
    for (int32_t t = 0; t < self->trials.count; t++) {
        tg_trial *trial = self->trials.items[t];
        if (trial == best) continue;
        tg_compilation_destroy(trial->compiled);
        trial->compiled = NULL;
    }
    return TG_OK;
}

static bool shares_size(const tg_layout *a, const tg_layout *b, bool by_group) {
    return by_group ? a->tensor_parallel == b->tensor_parallel : a->micro_batch == b->micro_batch;
}

/* A file may fix its rows, and a graph may not split. A refusal counts against the rows only in a group of a
 * size that has been taken. */
static bool is_barred(const tg_searcher *self, const tg_layout *layout, bool by_group) {
    int32_t refusals = 0;
    for (int32_t t = 0; t < self->trials.count; t++) {
        const tg_trial *trial = self->trials.items[t];
        if (!shares_size(layout, &trial->layout, by_group)) continue;
        if (trial->outcome != TG_REFUSED) return false;
        bool is_other_size_taken = false;
        for (int32_t o = 0; o < self->trials.count && !is_other_size_taken; o++)
            is_other_size_taken = self->trials.items[o]->outcome != TG_REFUSED &&
                                  shares_size(&trial->layout, &self->trials.items[o]->layout, !by_group);
        refusals += is_other_size_taken;
    }
    return refusals >= MOST_REFUSALS;
}

static int32_t widest_usual_group(const tg_searcher *self) {
    int64_t widest = USUAL_GROUP;
    for (int32_t t = 0; t < self->trials.count; t++)
        if (self->trials.items[t]->outcome == TG_PLANNED)
            widest = tg_max(widest, 2 * (int64_t)self->trials.items[t]->layout.tensor_parallel);
    return (int32_t)widest;
}

/* Which of the open candidates a round of trials takes. Each is used only when the one before has none. */
typedef enum tier { LIKELY, DOUBTFUL, LAST_RESORT } tier;

typedef struct trial_round {
    tier tier;
    tg_candidate *chosen[TG_MOST_SEARCH_THREADS];
    tg_trial_extent extents[TG_MOST_SEARCH_THREADS];
    int32_t count;
} trial_round;

static tg_candidate *find_leader(const tg_searcher *self, tier among) {
    tg_candidate *leader = NULL;
    double least = among == LIKELY ? rank_to_beat(self, self->goal.wanted) : rank_to_beat(self, 1);
    for (int32_t c = 0; c < self->candidates.count; c++) {
        tg_candidate *candidate = self->candidates.items[c];
        if (!is_open(candidate) || candidate->is_set_aside) continue;
        double key = among == LAST_RESORT ? fullness_of(self, candidate) : rank_of(self, candidate);
        if (key >= least) continue;
        least = key;
        leader = candidate;
    }
    return leader;
}

/* Two trials of one round would teach the same if they had the same sizes and nothing is known of those. */
static bool is_redundant(const trial_round *next, const tg_candidate *candidate) {
    const tg_layout *own = &candidate->layout;
    const tg_trial *known = candidate->estimate.missed_time.trial;
    if (known && known->layout.micro_batch == own->micro_batch) return false;
    for (int32_t c = 0; c < next->count; c++) {
        const tg_layout *other = &next->chosen[c]->layout;
        if (shares_size(own, other, true) && shares_size(own, other, false)) return true;
    }
    return false;
}

/* Where the compiler's cuts must do, an outline shows them at a fraction of the cost of a plan. */
static bool lacks_cuts(const tg_searcher *self, const tg_candidate *candidate) {
    return !self->goal.recuts && candidate->layout.devices > 1 && candidate->estimate.costs.trial &&
           !candidate->estimate.cuts.trial;
}

static bool is_late(tg_searcher *self) {
    self->is_cut_short |= self->clock() >= self->deadline;
    return self->is_cut_short;
}

/* One step towards choosing the leader, or setting it aside. */
static tg_status weigh(tg_searcher *self, tg_candidate *leader, trial_round *next) {
    const tg_layout *layout = &leader->layout;
    double most_full = next->tier == LIKELY ? 1 : next->tier == DOUBTFUL ? MEMORY_DOUBT : INFINITY;
    if (fullness_of(self, leader) > most_full) {
        leader->is_set_aside = true;
        int32_t first_new = self->candidates.count;
        TG_TRY(tg_propose_savings(self, leader));
        for (int32_t c = first_new; c < self->candidates.count; c++) {
            catch_up(self, self->candidates.items[c]);
            if (self->candidates.items[c]->trial) TG_TRY(conclude(self, self->candidates.items[c]));
        }
    } else if (next->tier == LIKELY && layout->tensor_parallel > widest_usual_group(self)) {
        leader->is_set_aside = true;
    } else if (!leader->estimate.is_forecast && leader->estimate.costs.trial) {
        TG_TRY(forecast(self, leader));
    } else if (is_barred(self, layout, true) || is_barred(self, layout, false)) {
        leader->is_out = true;
    } else {
        leader->is_set_aside = true;
        next->extents[next->count] = lacks_cuts(self, leader) ? TG_STOP_ALWAYS : TG_STOP_IF_OVERFULL;
        if (!is_redundant(next, leader)) next->chosen[next->count++] = leader;
    }
    return TG_OK;
}

static tg_status fill(tg_searcher *self, trial_round *next) {
    for (int32_t c = 0; c < self->candidates.count; c++) self->candidates.items[c]->is_set_aside = false;
    int32_t room = next->tier == LAST_RESORT ? 1 : self->thread_count;
    while (next->count < room) {
        tg_candidate *leader = find_leader(self, next->tier);
        if (!leader || is_late(self)) break;
        catch_up(self, leader);
        if (leader->trial)
            TG_TRY(conclude(self, leader));
        else if (is_open(leader))
            TG_TRY(weigh(self, leader, next));
    }
    return TG_OK;
}

static void show_progress(const tg_searcher *self) {
    char doing[64] = "searching; none fits yet; layouts planned";
    if (self->results.count > 0)
        snprintf(doing, sizeof doing, "searching; best %.5g ms; layouts planned",
                 1e3 * self->results.items[0]->seconds);
    tg_activity_show(doing, self->plan_count, 0);
}

static tg_status run_rounds(tg_searcher *self) {
    int32_t earlier_plans = self->plan_count;
    for (int32_t last_resorts = 0;;) {
        TG_TRY(take_stock(self));
        show_progress(self);
        if (self->report) TG_TRY(self->report(self->context));
        if (self->goal.most_plans && self->plan_count - earlier_plans >= self->goal.most_plans) return TG_OK;
        bool insists = self->goal.insists && self->results.count == 0 && last_resorts < MOST_LAST_RESORTS;
        trial_round next = {.tier = LIKELY};
        for (tier among = LIKELY; next.count == 0 && among <= (insists ? LAST_RESORT : DOUBTFUL); among++) {
            next.tier = among;
            TG_TRY(fill(self, &next));
        }
        if (next.count == 0) return TG_OK;
        last_resorts += next.tier == LAST_RESORT && next.extents[0] != TG_STOP_ALWAYS;
        const tg_layout *layouts[TG_MOST_SEARCH_THREADS];
        for (int32_t c = 0; c < next.count; c++) layouts[c] = &next.chosen[c]->layout;
        TG_TRY(self->request ? tg_searcher_try_all(self, layouts, next.extents, next.count)
                             : tg_searcher_assume(self, layouts[0], fullness_of(self, next.chosen[0]) <= 1));
    }
}

tg_status tg_searcher_run(tg_searcher *self) {
    tg_activity_begin();
    tg_status status = run_rounds(self);
    tg_activity_end();
    return status;
}
