/* The parts of `auto`: a greedy scheduler whose habits are parameters, and a polisher that improves any
 * schedule by small moves. search.c tunes the first, and hands the best schedule it has to the second. */
#ifndef TG_SCHEDULER_PIPELINE_SEARCH_H
#define TG_SCHEDULER_PIPELINE_SEARCH_H

#include "base/random.h"
#include "scheduler/pipeline/schedule.h"

/* Times and sizes closer than this share are equal. */
#define TG_TIE 1e-11

/* Each device's limit as a size. With none in the options, it is 2 x devices micro-batches. */
tg_status tg_search_find_limits(const tg_schedule_options *options, const tg_schedule_shape *shape,
                                const tg_stage_cost *costs, double *out_limits);

/* The best schedule so far, which it owns. Starts as {0}. */
typedef struct tg_entrant {
    tg_schedule *schedule;
    /* The objective, the other objective and the peak memory: the first to differ decides. */
    double measures[3];
} tg_entrant;

/* Keeps the better of the two in `holder`, and destroys the other. */
void tg_entrant_promote(tg_entrant *challenger, tg_entrant *holder);
/* Simulates the schedule, and takes it over if it keeps within each device's limit. */
tg_status tg_entrant_challenge(tg_entrant *holder, tg_schedule **schedule, const tg_schedule_options *options,
                               const double *limits);

/* One placement of the stages, with `chunks` of them on every device. A device's first action starts at the
 * same time in every schedule, so both objectives are the greatest over the devices of last end less origin.
 */
typedef struct tg_search_problem {
    tg_schedule_shape shape;
    int32_t *stage_device;
    int32_t *device_stages; /* by device and chunk, ascending */
    tg_stage_cost *costs;
    /* By stage: when a lone micro-batch starts its forward and its input gradient. */
    double *forward_start, *gradient_start;
    /* By device. */
    const double *limit;
    double *origin;
    double *least; /* its last end less its origin, if it never waits once it has started */
    double bound;  /* no schedule does better */
    double period; /* the longest that a device spends on one micro-batch */
} tg_search_problem;

static inline int32_t tg_search_device_actions(const tg_search_problem *problem) {
    return problem->shape.chunks * problem->shape.micro_batches * TG_ACTION_PARTS;
}

typedef struct tg_search_score {
    double worst; /* the objective */
    double mean;  /* the same over the mean device, which tells apart schedules that tie */
} tg_search_score;

/* An action's urgency is its start in a pipeline that takes in micro-batches at a steady pace. Times are in
 * periods. */
typedef enum tg_habit {
    TG_HABIT_PACE,       /* the logarithm of the time between micro-batches */
    TG_HABIT_LEAD,       /* how much sooner than that forwards are wanted */
    TG_HABIT_WEIGHT_LAG, /* the logarithm of how long a weight gradient may be put off */
    TG_HABIT_PATIENCE,   /* wait for a more urgent action if it comes within this share of the one at hand */
    TG_HABIT_SLACK,      /* but not if that would leave the device more than this behind the bound */
    TG_HABIT_DEPTH,      /* the logarithm of the micro-batches in flight, over the number that fit */
    TG_HABIT_EXTRA,      /* and how many more each stage may have */
    TG_HABIT_COUNT
} tg_habit;

typedef struct tg_greedy tg_greedy;

/* NULL when out of memory. */
tg_greedy *tg_greedy_new(const tg_search_problem *problem, tg_heap *heap);
/* Always gives a complete schedule within the limits, if they hold one micro-batch. */
tg_search_score tg_greedy_run(tg_greedy *greedy, const double habits[TG_HABIT_COUNT], tg_action *out_actions);

/* Tries `moves` moves on a schedule that fits and has no TG_ACTION_BACKWARD, and gives the best one seen. */
tg_status tg_search_polish(const tg_search_problem *problem, const tg_schedule *schedule, int64_t moves,
                           tg_random *random, tg_action *out_actions);

#endif
