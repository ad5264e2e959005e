/* From each micro-batch's gradients to the whole step's.
 *
 * Each stage adds up its own share of a weight's gradient. The first stage that has the weight is its home:
 * there the shares are summed in stage order, then over replicas in replica order, each replica taking one
 * shard: a reduce-scatter, as in ZeRO.
 *
 * A table's gradient stays a list of rows for as long as it can: the micro-batches' and the stages' lists are
 * joined, not summed. A rule that can take it so updates those rows alone, in every replica, from all the
 * replicas' lists. For any other it is scattered at the end, one block at a time as the update wants it. */
#ifndef TG_COMPILER_GRADIENT_SUMS_H
#define TG_COMPILER_GRADIENT_SUMS_H

#include "compiler/update_builder.h"

/* Sets `uses` of the weights that a step may leave unused. */
tg_status tg_count_weight_uses(tg_update_builder *self);
/* Sets `gradient`, `keys` and `lookups`, and counts the gradient in the norm. */
void tg_sum_gradient(tg_update_builder *self, tg_step_weight *item);

#endif
