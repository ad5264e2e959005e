/* The norm of all the gradients. A step that clips takes it with ordinary nodes, and its updates wait for it.
 *
 * A step that only reports it must train the same bits as one that does not, so no cluster may be fused or
 * cut differently. Its nodes therefore read no gradient: each starts from a placeholder. Once a set that
 * holds the gradient has been cut, each of its vertices adds up the squares of its own block, and those
 * partial results take the placeholder's place. */
#ifndef TG_COMPILER_GRADIENT_NORM_H
#define TG_COMPILER_GRADIENT_NORM_H

#include "compiler/placement.h"

/* Adds a share of a sum of squares to that of the graph's present stage. `by_stage` starts as TG_NO_VALUE. */
void tg_squares_add(tg_graph *graph, tg_value squares, float share, tg_value *by_stage);
/* Sums them over the stages, the group and the replicas, in stage 0, and sends that to the host. TG_NO_VALUE
 * if no stage has any. */
tg_value tg_squares_total(tg_compiler *compiler, const tg_value *by_stage);

typedef struct tg_norm_meter {
    tg_compiler *compiler;
    int32_t *placeholder; /* by value: the cluster that waits for its squares, or TG_NONE */
    int32_t *last_update; /* by value: the last cluster that changes it in place, or TG_NONE */
    int32_t value_count;
    tg_value **partials; /* as in tg_row_sums */
    tg_tiling tiling;
} tg_norm_meter;

tg_status tg_norm_meter_init(tg_compiler *compiler, tg_value **partials, tg_norm_meter *out_meter);
/* Adds to a placed fused kernel of this cluster the squares of the finished gradients that it is the first to
 * hold, with their work. */
tg_status tg_norm_meter_take(tg_norm_meter *meter, int32_t cluster, tg_placement *placement,
                             tg_fused_kernel *fused_kernel);

#endif
