/* Several element-wise f32 kernels in one pass over a block. All the steps run on one small piece after
 * another, so what they hand on stays in the first-level cache, and the costliest step hides the wait for
 * memory. The results have the bits that the kernels would give in turn. */
#ifndef TG_KERNELS_FUSED_MAP_H
#define TG_KERNELS_FUSED_MAP_H

#include "kernels/pointwise.h"
#include "kernels/rows.h"

/* The kernels that can be steps. TG_FUSIBLE_MAP defines each, bar the copy that `convert` makes of f32. */
/* clang-format off */
#define TG_FUSIBLE_KERNELS(X)                                                                                \
    X(convert) X(add) X(subtract) X(multiply) X(divide) X(affine) X(relu) X(gate) X(apply_norm)              \
    X(clip) X(clip_gradient) X(open_clip_gradient)                                                           \
    X(tanh) X(tanh_gradient) X(sigmoid) X(sigmoid_gradient) X(softplus) X(softplus_gradient)                 \
    X(gelu) X(gelu_gradient) X(gelu_tanh) X(gelu_tanh_gradient) X(silu) X(silu_gradient)                     \
    X(mish) X(mish_gradient) X(hard_swish) X(hard_swish_gradient) X(hard_sigmoid) X(hard_sigmoid_gradient)   \
    X(leaky_relu) X(leaky_relu_gradient) X(elu) X(elu_gradient)
/* clang-format on */

/* The kernel's place in that list, or -1. */
int32_t tg_fusible_index(const tg_kernel *kernel);

enum {
    TG_MAP_MOST_INPUTS = 4,
    TG_MAP_MOST_STEPS = 8,
    TG_MAP_MOST_OPERANDS = TG_ROWS_MOST_VIEWS,
    TG_MAP_MOST_TEMPORARIES = TG_MAP_MOST_STEPS - 1
};

typedef struct tg_map_step {
    int32_t kernel; /* from tg_fusible_index */
    /* The inputs, then the result: operands of the call, or from TG_MAP_MOST_OPERANDS on, temporaries. */
    uint8_t places[TG_MAP_MOST_INPUTS + 1];
    tg_pointwise_arguments constants;
} tg_map_step;

typedef struct tg_fused_map_arguments {
    tg_map_step steps[TG_MAP_MOST_STEPS];
    int32_t step_count, costliest_step;
    int32_t operand_count;
    uint32_t prefetched; /* bit i: operand i is as large as the results, and may have to come from memory */
} tg_fused_map_arguments;

/* The operands are as in kernels/pointwise.h, and the last is a result. */
extern const tg_kernel tg_kernel_fused_map;

#endif
