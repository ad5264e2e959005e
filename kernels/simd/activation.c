/* Activation functions. In a gradient, x is the incoming gradient and y the saved value. */
#include "kernels/unary.h"

#include "kernels/simd/fused_map.h"

TG_INLINE vec gelu(vec x) {
    vec density;
    return x * vec_normal_distribution(x, &density);
}

TG_INLINE vec gelu_slope(vec x) {
    vec density;
    vec share = vec_normal_distribution(x, &density);
    return vec_fma(x, density, share);
}

/* (1 + tanh u) / 2 is sigmoid(2 u), and 2 u is x (linear + cubic x^2). */
static const float gelu_linear = 1.59576912F, gelu_cubic = 0.0713548163F;

TG_INLINE vec gelu_tanh_share(vec x) {
    return vec_sigmoid(x * VEC_POLYNOMIAL(x * x, gelu_cubic, gelu_linear));
}

TG_INLINE vec gelu_tanh_slope(vec x) {
    vec share = gelu_tanh_share(x);
    return vec_fma(vec_fnma(share, share, share) * x, VEC_POLYNOMIAL(x * x, 3 * gelu_cubic, gelu_linear),
                   share);
}

TG_INLINE vec silu_slope(vec x) {
    vec share = vec_sigmoid(x);
    return vec_fma(vec_fnma(share, share, share), x, share);
}

/* With e = e^x and m = e (e + 2), tanh(softplus x) is m / (m + 2). It has reached 1 long before x is 20. */
TG_INLINE vec mish_share(vec x, vec *out_slope) {
    vec e = vec_exp_bounded(vec_clamp(x, -110.0F, 20.0F));
    vec m = e * (e + 2.0F);
    vec inverse = 1.0F / (m + 2.0F);
    *out_slope = vec_unless(vec_above(x, 20.0F), vec_fma(e, e, e) * inverse * inverse * 4.0F);
    return m * inverse;
}

TG_INLINE vec mish(vec x) {
    vec slope;
    return x * mish_share(x, &slope);
}

TG_INLINE vec mish_slope(vec x) {
    vec slope;
    vec share = mish_share(x, &slope);
    return vec_fma(x, slope, share);
}

TG_INLINE vec hard_swish_gradient(vec gradient, vec x) {
    vec inside = vec_select(vec_below(x, 3.0F), gradient * VEC_POLYNOMIAL(x, 1.0F / 3, 0.5F), gradient);
    return vec_unless(vec_less_equal(x, vec_broadcast(-3.0F)), inside);
}

TG_INLINE vmask is_fraction(vec x) {
    return mask_and(vec_above(x, 0.0F), vec_below(x, 1.0F));
}

/* clang-format off */
TG_FUSIBLE_MAP(tanh, 1, vec_tanh(x))
TG_FUSIBLE_MAP(tanh_gradient, 2, x * vec_fnma(y, y, vec_one()))
TG_FUSIBLE_MAP(sigmoid, 1, vec_sigmoid(x))
TG_FUSIBLE_MAP(sigmoid_gradient, 2, x * (1.0F - y) * y)
TG_FUSIBLE_MAP(gelu, 1, gelu(x))
TG_FUSIBLE_MAP(gelu_gradient, 2, x * gelu_slope(y))
TG_FUSIBLE_MAP(gelu_tanh, 1, x * gelu_tanh_share(x))
TG_FUSIBLE_MAP(gelu_tanh_gradient, 2, x * gelu_tanh_slope(y))
TG_FUSIBLE_MAP(silu, 1, x / vec_sigmoid_inverse(x))
TG_FUSIBLE_MAP(silu_gradient, 2, x * silu_slope(y))
TG_FUSIBLE_MAP(mish, 1, mish(x))
TG_FUSIBLE_MAP(mish_gradient, 2, x * mish_slope(y))
TG_FUSIBLE_MAP(softplus, 1, vec_softplus(x))
TG_FUSIBLE_MAP(softplus_gradient, 2, x * vec_sigmoid(y))
TG_FUSIBLE_MAP(hard_swish, 1, x * (vec_clamp(x + 3.0F, 0.0F, 6.0F) * (1.0F / 6)))
TG_FUSIBLE_MAP(hard_swish_gradient, 2, hard_swish_gradient(x, y))
TG_FUSIBLE_MAP_WITH_CONSTANTS(hard_sigmoid, 1, vec_clamp(vec_fma(alpha, x, beta), 0.0F, 1.0F))
TG_FUSIBLE_MAP_WITH_CONSTANTS(hard_sigmoid_gradient, 2,
                              vec_where(is_fraction(vec_fma(alpha, y, beta)), x * alpha))
TG_FUSIBLE_MAP_WITH_CONSTANTS(leaky_relu, 1, vec_select(vec_above(x, 0.0F), x, x * alpha))
TG_FUSIBLE_MAP_WITH_CONSTANTS(leaky_relu_gradient, 2, vec_select(vec_above(y, 0.0F), x, x * alpha))
TG_FUSIBLE_MAP_WITH_CONSTANTS(elu, 1, vec_select(vec_above(x, 0.0F), x * beta, vec_expm1(x) * alpha))
TG_FUSIBLE_MAP_WITH_CONSTANTS(elu_gradient, 2,
                              x * vec_select(vec_above(y, 0.0F), beta, alpha * vec_exp(y)))
/* clang-format on */
