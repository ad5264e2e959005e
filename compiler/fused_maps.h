/* Consecutive element-wise calls of a vertex become one call of kernels/fused_map.h. */
#ifndef TG_COMPILER_FUSED_MAPS_H
#define TG_COMPILER_FUSED_MAPS_H

#include "compiler/fused_kernel.h"

/* Whether a pointwise node with a result of this shape may be a step. */
bool tg_may_fuse_maps(const tg_compiler *compiler, const tg_node *node, const tg_shape *shape);

/* The local blocks that only pass between the steps of one call are dropped from the operands. */
tg_status tg_fuse_maps(const tg_compiler *compiler, tg_heap *heap, tg_fused_kernel *fused_kernel);

#endif
