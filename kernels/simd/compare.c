/* Comparisons, and the functions that choose by one. In a gradient, x is the incoming gradient. */
#include "kernels/binary.h"

#include "kernels/simd/fused_map.h"

#define PREDICATE(name, inputs, mask)                                                                        \
    TG_MAP_KERNEL(name, inputs, TG_F32, TG_BOOL, NULL, vec_where(mask, vec_one()))

/* clang-format off */
PREDICATE(equal, 2, vec_equal(x, y))
PREDICATE(less, 2, vec_less(x, y))
PREDICATE(less_or_equal, 2, vec_less_equal(x, y))
PREDICATE(is_nan, 1, vec_is_nan(x))
TG_MAP_KERNEL(where, 3, TG_BOOL, TG_F32, NULL, vec_select(vec_above(x, 0.0F), y, z))

TG_MAP(maximum, 2, vec_maximum(x, y))
TG_MAP(minimum, 2, vec_minimum(x, y))
TG_MAP(maximum_gradient, 3, vec_unless(vec_less(y, z), vec_select(vec_equal(y, z), x * 0.5F, x)))
TG_FUSIBLE_MAP(clip, 3, vec_minimum(vec_maximum(x, y), z))
TG_FUSIBLE_MAP(clip_gradient, 4, vec_where(mask_and(vec_less_equal(z, y), vec_less_equal(y, w)), x))
TG_FUSIBLE_MAP(open_clip_gradient, 4, vec_where(mask_and(vec_less(z, y), vec_less(y, w)), x))
TG_MAP(clip_low_gradient, 4, vec_where(mask_and(vec_less(y, z), vec_less(z, w)), x))
TG_MAP(clip_high_gradient, 4, vec_where(mask_or(vec_less(w, y), vec_less(w, z)), x))
TG_MAP(prelu, 2, vec_select(vec_above(x, 0.0F), x, x * y))
TG_MAP(prelu_gradient, 3, vec_select(vec_above(y, 0.0F), x, x * z))
TG_MAP(prelu_slope_gradient, 3, vec_unless(vec_above(y, 0.0F), x * y))
/* clang-format on */
