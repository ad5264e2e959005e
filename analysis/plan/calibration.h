/* The host's calibration: how long this machine's cores take over the instructions of a program. It affects
 * predictions only, never a plan. */
#ifndef TG_ANALYSIS_PLAN_CALIBRATION_H
#define TG_ANALYSIS_PLAN_CALIBRATION_H

#include "compiler/fit/sites.h"
#include "tegula/plan.h"

/* An item is what the pool gives to one worker: a vertex, or a few pages of a copy. */
typedef struct tg_instruction_timing {
    int64_t item_count; /* in each trip */
    double trip_count;
    double item_seconds; /* on one core, while the others are busy too */
    double unevenness;   /* the largest item, over the mean */
    bool is_measured;    /* on such items, and not estimated from others */
} tg_instruction_timing;

/* Yardsticks for what happens between the items. */
typedef struct tg_yardsticks {
    double clock_seconds;   /* of reading the clock */
    double handoff_seconds; /* of passing a cache line to another core and back */
} tg_yardsticks;

/* Fills a table by instruction that starts as zeros. */
tg_status tg_calibration_time_instructions(const tg_compilation *compiled, const tg_instruction_site *sites,
                                           int32_t core_count, const tg_plan_options *options,
                                           tg_instruction_timing *out_timings, tg_yardsticks *out_yardsticks);

#endif
