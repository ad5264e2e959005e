/* Estimates: what a layout that has not been tried is likely to come to, going by the trials so far.
 *
 * The costs are those of the most similar trial, scaled to the layout's sizes. A forecast on them leaves some
 * things out, such as the sums over replicas and the workspaces; what it missed in a like trial is added. In
 * doubt an estimate is low, so that the search passes over only what cannot win. */
#ifndef TG_ANALYSIS_SEARCH_ESTIMATE_H
#define TG_ANALYSIS_SEARCH_ESTIMATE_H

#include "analysis/search/trial.h"

/* The trial that serves best for some purpose. */
typedef struct tg_nearest {
    const tg_trial *trial;
    double likeness;
} tg_nearest;

typedef struct tg_estimate {
    tg_nearest costs, missed_time, missed_bytes, cuts;
    double least_work; /* of one micro-batch over all stages, by trials of other sizes; 0 if there are none */
    int32_t trials_seen;

    /* A bound takes no time, and a forecast takes a partition and a simulation. */
    bool is_forecast;
    tg_scales scales;
    double bound_seconds; /* a forecast keeps its ratio to this while the costs are only borrowed */
    tg_forecast forecast;
    double seconds, bytes; /* with what that misses */
} tg_estimate;

/* Takes a trial into account. */
void tg_estimate_learn(tg_estimate *estimate, const tg_layout *layout, const tg_trial *trial);
/* After learning: brings the figures up to date, going back to a bound if the forecast no longer holds. */
void tg_estimate_update(tg_estimate *estimate, const tg_layout *layout, double device_bytes);

/* The cuts that are fastest on a trial's costs, whatever they hold. Many layouts share them. */
typedef struct tg_fastest_cuts {
    const tg_trial *trial;
    int32_t stage_count;
    bool recomputes;
    int32_t *first_layers;
    double slowest_stage;
} tg_fastest_cuts;

typedef struct tg_cut_cache {
    tg_heap heap;
    TG_LIST(tg_fastest_cuts) cuts;
} tg_cut_cache;

typedef struct tg_forecast_terms {
    /* Unless NULL, the cuts. Otherwise they are those that the compiler would make, if `follows_compiler` and
     * a trial has shown them, or else the best. */
    const int32_t *first_layers;
    bool follows_compiler;
    double device_bytes;
    double seconds_to_beat; /* beyond this a better bound will do */
    tg_cut_cache *cache;
} tg_forecast_terms;

/* Goes from the bound to a forecast. It fails if the layout has no such cuts or schedule. */
tg_status tg_estimate_forecast(tg_estimate *estimate, const tg_layout *layout,
                               const tg_forecast_terms *terms);

#endif
