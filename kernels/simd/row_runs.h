/* A kernel that sums over rows may be called on the block of another kernel's result, in that one's shape.
 * The block is then a run of consecutive rows, or one in each of the samples along its first dimension. */
#ifndef TG_KERNELS_SIMD_ROW_RUNS_H
#define TG_KERNELS_SIMD_ROW_RUNS_H

#include "tegula/vertex.h"

/* The block as [rows, columns], after as many dimensions of size 1 as give it the rank, or after its samples
 * if it has several. */
static inline tg_view tg_row_run(const tg_view *block, int rank, int64_t samples) {
    tg_view run = {.data = block->data, .type = block->type, .rank = rank};
    for (int d = 0; d < rank - 1; d++) {
        run.size[d] = 1;
        run.stride[d] = block->stride[block->rank - 2];
    }
    if (samples != 1) {
        run.size[0] = samples;
        run.stride[0] = block->stride[0];
    }
    for (int d = samples != 1; d < block->rank - 1; d++) run.size[rank - 2] *= block->size[d];
    run.size[rank - 1] = block->size[block->rank - 1];
    run.stride[rank - 1] = 1;
    return run;
}

#endif
