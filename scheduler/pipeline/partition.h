/* Cuts a chain of items into contiguous, non-empty stages. The answer is exact and depends on the input
 * alone.
 *
 * A stage's time is that of its items plus that of the cuts at both its ends. Among the partitions that fit
 * in memory, the one chosen has the fastest slowest stage, and then the least sum of squared stage times.
 * When none fits, the choice is made in the same way among those whose fullest stage is least full. */
#ifndef TG_SCHEDULER_PIPELINE_PARTITION_H
#define TG_SCHEDULER_PIPELINE_PARTITION_H

#include <stdint.h>

#include "base/status.h"

/* Times and bytes are finite and not negative. Start from {0}: all but the count and the times is optional.
 */
typedef struct tg_chain {
    int32_t item_count;
    const double *time;
    const double *cut_time; /* of a cut after each item but the last; INFINITY forbids that cut */

    double memory_limit; /* of each stage; 0 means none */
    /* A stage needs its items' persistent bytes, and stash_multiplier[stage] (1 if NULL) times their stashed
     * bytes. */
    const double *persistent_bytes, *stashed_bytes, *stash_multiplier;
} tg_chain;

/* Stage s gets items [out_first[s], out_first[s + 1]), so the array has stage_count + 1 entries. Gives
 * TG_INVALID when too few cuts are allowed.  */
tg_status tg_chain_partition(const tg_chain *chain, int32_t stage_count, int32_t *out_first);
/* Turns the delay of a cut after each item but the last into its `cut_time`. The delay that every cut has
 * would only push work to the two end stages, so a cut is charged what it has beyond that. */
void tg_delays_to_cut_times(int32_t item_count, double *delays);

#endif
