/* Element-wise arithmetic on reals. */
#include "kernels/simd/fused_map.h"

/* clang-format off */
TG_FUSIBLE_MAP(add, 2, x + y)
TG_FUSIBLE_MAP(subtract, 2, x - y)
TG_FUSIBLE_MAP(multiply, 2, x * y)
TG_FUSIBLE_MAP(divide, 2, x / y)
TG_FUSIBLE_MAP_WITH_CONSTANTS(affine, 1, vec_fma(alpha, x, beta))
TG_FUSIBLE_MAP(relu, 1, vec_max(vec_zero(), x))
TG_FUSIBLE_MAP(gate, 2, vec_unless(vec_less_equal(y, vec_zero()), x))
TG_MAP_STACK(assign_stack, 1, TG_F32, TG_F32, x)
/* clang-format on */

TG_KERNEL(accumulate) {
    if (vertex->replay) return NULL;
    if (vertex->first_micro_batch) return TG_SIMD(tg_map)(vertex->operands, 1, NULL, assign_stack);
    const tg_view *total = vertex->operands[1];
    return TG_SIMD(tg_map)((const tg_view *[]){total, vertex->operands[0], total}, 2, NULL, add_stack);
}
