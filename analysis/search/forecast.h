/* Forecasts: what a step would take of time and memory, worked out from the costs of the layers and without
 * compiling. The costs are a plan's or a profile's, and the cuts, the schedule and the savings may be any.
 *
 * Times are in seconds and sizes in bytes, of one device and one micro-batch. */
#ifndef TG_ANALYSIS_SEARCH_FORECAST_H
#define TG_ANALYSIS_SEARCH_FORECAST_H

#include "compiler/compile.h"

typedef struct tg_work_times {
    double forward, input_gradient, weight_gradient;
    double replay; /* what recomputation adds */
    double update; /* in a step */
} tg_work_times;

/* For one micro-batch. */
double tg_work_times_total(const tg_work_times *times, bool recomputes);

typedef struct tg_chain_layer {
    const char *name;
    bool can_start_stage; /* a split would find it by its name */
    tg_work_times times;
    double link, cut_bytes; /* the delay of a cut after it, and what that would send */
    double kept;            /* as in tg_stage_cost */
    tg_layer_demand demand;
} tg_chain_layer;

typedef struct tg_layer_chain {
    tg_chain_layer *layers;
    int32_t count;
    /* By stage: what belongs to no layer, wherever the cuts are. With NULL, a sender is busy for its link. */
    const tg_work_times *transfers;
    double host_seconds; /* in which all devices stand still */
    bool trains;
    bool updates_together;   /* no device's update starts before all have finished their actions */
    int32_t slot_count;      /* of the optimiser */
    const tg_target *target; /* NULL where the times have the transfers in them already */
    /* Optional: a schedule that its name may not give again, and the layout that has it. */
    const tg_schedule *own_schedule;
    const tg_layout *own_layout;
} tg_layer_chain;

/* What the chain's figures are multiplied by, for a layout with other sizes than the one that they are of. */
typedef struct tg_scales {
    double time, activations, parameters, weight_bytes;
} tg_scales;
#define TG_UNSCALED ((tg_scales){1, 1, 1, 1})

typedef struct tg_scenario {
    const tg_layer_chain *chain;
    const tg_layout *layout; /* its split is not read */
    tg_scales scales;
    const tg_schedule *schedule; /* without training, only its forwards count */
    const int32_t *first_layers; /* by stage, and then the count of layers */
    bool is_even;                /* every stage takes the mean time */
} tg_scenario;

typedef struct tg_forecast {
    double seconds;    /* of a step */
    double idle_share; /* of the mean device, while the host does not hold it up */
    double bytes;      /* on the fullest device; it leaves out workspaces and what lives briefly */
} tg_forecast;

typedef struct tg_simulation {
    tg_heap heap;
    tg_timeline *timeline;
    double *updates, *ends; /* by device: the time that its update takes, and when that may start */
    tg_forecast forecast;
} tg_simulation;

/* The result starts as {0}. Release it on failure too. */
tg_status tg_scenario_simulate(const tg_scenario *scenario, tg_simulation *out_simulation);
void tg_simulation_release(tg_simulation *simulation);
tg_status tg_scenario_forecast(const tg_scenario *scenario, tg_forecast *out_forecast);

/* All of a chain as one layer, whose `cut_bytes` are the least of any cut. */
tg_chain_layer tg_chain_total(const tg_layer_chain *chain);
/* What no cuts and no schedule could beat with this many stages. It reads neither of the scenario. */
tg_forecast tg_scenario_bound(const tg_scenario *scenario, const tg_chain_layer *total, int32_t stage_count);

/* The cuts whose slowest stage is fastest, among those that keep within a device's bytes if any do.
 * TG_INVALID if too few layers can start a stage. Without a limit it reads no schedule. */
tg_status tg_scenario_cut(const tg_scenario *scenario, int32_t stage_count, double device_bytes,
                          int32_t *out_first_layers);
/* The time of the slowest stage, for one micro-batch and unscaled. */
double tg_scenario_slowest_stage(const tg_scenario *scenario, int32_t stage_count);

/* Gives the scenario its layout's schedule. `auto` is searched for if the scenario has cuts, and otherwise
 * gives way to a plain one. The caller destroys `*out_made`, which may be NULL. */
tg_status tg_scenario_choose_schedule(tg_scenario *scenario, tg_schedule **out_made);

#endif
