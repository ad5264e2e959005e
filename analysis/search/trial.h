/* A trial: one layout, compiled and planned, and what the search learns from that. */
#ifndef TG_ANALYSIS_SEARCH_TRIAL_H
#define TG_ANALYSIS_SEARCH_TRIAL_H

#include "analysis/plan/plan.h"
#include "analysis/search/forecast.h"

typedef enum tg_outcome {
    TG_REFUSED,  /* the model does not allow it */
    TG_OUTLINED, /* stopped before mapping, so its costs are the static ones */
    TG_PLANNED
} tg_outcome;

/* Where compiling stops before mapping. */
typedef enum tg_trial_extent { TG_STOP_IF_OVERFULL, TG_STOP_ALWAYS, TG_STOP_NEVER } tg_trial_extent;

typedef struct tg_trial {
    tg_heap heap;
    tg_layout layout;
    tg_request request;
    tg_trial_extent extent;
    double (*clock)(void); /* optional: compiling is given up at `last_moment` by it */
    double last_moment;
    tg_compilation *compiled; /* between compiling and planning, and for as long as the search keeps it */

    tg_status status; /* of a refusal, with its message */
    const char *refusal;
    tg_outcome outcome;
    tg_layer_chain chain; /* it has no layers after a refusal, or for an update alone */
    tg_chain_layer total;
    int32_t stage_count;
    const int32_t *first_layers;
    bool cuts_are_forced; /* by memory */
    double least_bytes;   /* that its fullest device needs */

    /* Once planned. */
    bool fits;
    int64_t tile_bytes;
    double fullness;      /* the share of the memory that it needs, of the tiles' or of the process's */
    double seconds;       /* of a step */
    double busy_seconds;  /* on the host: what the cores need for the work, whatever its order */
    double compute_share; /* of the layers' time, that is not spent on transfers */
    double peak_share;    /* of that time, that their products would take at the target's peak */
    tg_forecast forecast; /* on its own chain, to tell what forecasts miss */
} tg_trial;

/* The request must outlast it. NULL if memory runs out. */
tg_trial *tg_trial_create(const tg_request *request, const tg_layout *layout, tg_trial_extent extent);
void tg_trial_destroy(tg_trial *trial);
TG_DEFINE_OWNED(tg_trial)

/* These two fail only when memory runs out. Trials may run on several threads at once, unless their plans
 * time the host. */
tg_status tg_trial_compile(tg_trial *trial, int32_t rank_count);
tg_status tg_trial_plan(tg_trial *trial, const tg_plan_options *options);
/* In their place, for a layout that has been planned already. */
tg_status tg_trial_take_plan(tg_trial *trial, const tg_plan *plan);

/* Whether a split would find this layer by its name. */
bool tg_can_start_stage(const tg_compilation *compiled, int32_t layer);

#endif
