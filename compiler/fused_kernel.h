/* What each vertex of a compute set does, before it is known where the set is cut. */
#ifndef TG_COMPILER_FUSED_KERNEL_H
#define TG_COMPILER_FUSED_KERNEL_H

#include "compiler/passes.h"

/* Every operand may be converted, both ways, by calls of its own. */
enum { TG_MAX_CALLS = TG_MAX_FUSED + TG_MAX_OPERANDS };

typedef struct tg_row_wise_call {
    const tg_node *node; /* NULL unless it is pointwise or row-wise */
    const tg_kernel *kernel;
    size_t argument_bytes;
    double operations;             /* for each element */
    uint32_t keeps_zeros, written; /* by the call's operands */
} tg_row_wise_call;

typedef struct tg_fused_kernel {
    const tg_tiling *anchor; /* the first node's, which gives the axes */
    tg_operand operands[TG_MAX_OPERANDS];
    tg_value values[TG_MAX_OPERANDS]; /* what each operand holds */
    int32_t operand_count;
    int32_t anchor_operand_count; /* those that come later are for followers alone */
    tg_call calls[TG_MAX_CALLS];
    tg_row_wise_call row_wise[TG_MAX_CALLS];
    int32_t call_count;
    const tg_cover *chain;   /* NULL without followers */
    double chain_operations; /* the followers', for each element of the chain */
    bool is_half;            /* the anchor reads half precision */
    bool is_converted[TG_MAX_OPERANDS];
    int32_t serial_axis; /* along which the anchor goes in slices, or TG_NONE */
} tg_fused_kernel;

/* The vertex makes the anchor's call, and then those of the cluster's followers on the anchor's blocks of the
 * chain; with no cluster there are none. The anchor's epilogue takes over the followers that it can. The
 * anchor must outlive the fused kernel, whose calls' arguments are kept in `heap`.
 *
 * With a serial axis the anchor is called for one slice of it after another, and its results are added up in
 * place before the followers run. */
tg_status tg_fused_kernel_write(const tg_compiler *compiler, const tg_tiling *anchor, int32_t serial_axis,
                                const tg_cluster *cluster, tg_heap *heap, tg_fused_kernel *out_fused_kernel);
/* Whether the anchor's one result is a sum along the axis. */
bool tg_can_serialize(const tg_tiling *anchor, int32_t axis);
/* Adds another node's call, whose covers follow the anchor's axes, after the others. */
bool tg_fused_kernel_has_room(const tg_fused_kernel *fused_kernel, const tg_tiling *tiling);
tg_status tg_fused_kernel_add(const tg_compiler *compiler, const tg_tiling *tiling, tg_heap *heap,
                              tg_fused_kernel *fused_kernel);

#endif
