/* The thin layer that kernels are written over: VEC_LANES floats (vec), unsigned 32-bit integers (ivec) and
 * truth values (vmask). Arithmetic is by C's operators. No address needs to be aligned.
 *
 * A function named *_partial takes a count from 0 to VEC_LANES and touches no memory past that many
 * elements; lanes that it does not load are zero.
 *
 * What differs between instruction sets is in vector_plain.h, vector_avx2.h, vector_avx512.h and
 * vector_neon.h, each of which provides:
 *
 *   vec_broadcast(x)
 *   vec_load_partial(p, count), vec_store_partial(p, v, count)
 *   vec_fma(a, b, c)      a * b + c; one rounding, but two in plain C
 *   vec_fnma(a, b, c)     c - a * b, likewise
 *   vec_accumulate(sum, a, b), vec_accumulate_scalar(sum, &a, b)
 *                         vec_fma(a, b, sum) in the register of `sum`, for loops that fill the registers:
 *                         given the choice, compilers move the sums about and spill some
 *   vec_min, vec_max      the second operand if either is NaN, so vec_max(vec_zero(), x) keeps a NaN
 *   vec_sqrt, vec_floor, vec_round (ties to even)
 *   mask_bits(m)                             lane i is bit i
 *   vec_select(m, if_true, if_false)
 *   vec_reduce_sum, vec_reduce_max           lane i with lane i + VEC_LANES / 2, and so on by halves
 *   ivec_mul_high(a, b)                      the upper 32 bits of the unsigned product
 *   ivec_from_vec(v)                         signed, toward zero; INT32_MIN for NaN or out of range
 *   ivec_load_u8, ivec_store_u8              widens with zeros; keeps each lane's low byte
 *   ivec_load_u16, ivec_store_u16            likewise
 *   vec_load_f16, vec_store_f16              rounds to nearest, ties to even
 *   vec_transpose(rows)                      VEC_LANES vectors, in place
 *   vec_load_columns(columns, p, stride)     four columns of VEC_LANES rows, with fewer shuffles than that */
#ifndef TG_KERNELS_SIMD_VECTOR_H
#define TG_KERNELS_SIMD_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/kernel.h"

/* A sanitizer adds checks to every copy of a body, and a kernel would then take minutes to compile. */
#ifdef TG_SANITIZED
#define TG_INLINE static __attribute__((unused))
#else
#define TG_INLINE static inline __attribute__((always_inline))
#endif
/* Before a loop of constant length that indexes an array of vectors, so that the array stays in registers. */
#if defined(TG_SANITIZED)
#define TG_UNROLL
#elif defined(__clang__)
#define TG_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TG_UNROLL _Pragma("GCC unroll 32")
#endif

/* TG_SIMD(tg_name) is this instruction set's symbol for a function that files in kernels/simd share. */
#if defined(TG_BUILD_AVX512)
#define TG_SIMD(name) name##_avx512
#define VEC_LANES 16
#define VEC_REGISTERS 32
#elif defined(TG_BUILD_AVX2)
#define TG_SIMD(name) name##_avx2
#define VEC_LANES 8
#define VEC_REGISTERS 16
#elif defined(TG_BUILD_NEON)
#define TG_SIMD(name) name##_neon
#define VEC_LANES 4
#define VEC_REGISTERS 32
#else
#define TG_SIMD(name) name##_plain
#define VEC_LANES 4
#define VEC_REGISTERS 16
#endif

typedef float vec __attribute__((vector_size(4 * VEC_LANES)));
typedef uint32_t ivec __attribute__((vector_size(4 * VEC_LANES)));
typedef int32_t signed_ivec __attribute__((vector_size(4 * VEC_LANES)));

/* `TG_KERNEL(name) { ...; return NULL; }` defines this instruction set's vertex function, whose parameter is
 * `vertex`. The plain build also defines the table tg_kernel_name. */
#define TG_KERNEL_FUNCTION(symbol) tg_fault symbol(const tg_vertex *vertex)
#if defined(TG_BUILD_AVX512) || defined(TG_BUILD_AVX2) || defined(TG_BUILD_NEON)
#define TG_KERNEL(name) TG_KERNEL_FUNCTION(TG_SIMD(tg_vertex_##name))
#elif defined(__x86_64__)
#define TG_KERNEL(name)                                                                                      \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain);                                                            \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_avx2);                                                             \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_avx512);                                                           \
    const tg_kernel tg_kernel_##name = {                                                                     \
        #name, {tg_vertex_##name##_plain, tg_vertex_##name##_avx2, tg_vertex_##name##_avx512}};              \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain)
#elif defined(__aarch64__)
#define TG_KERNEL(name)                                                                                      \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain);                                                            \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_neon);                                                             \
    const tg_kernel tg_kernel_##name = {                                                                     \
        #name, {tg_vertex_##name##_plain, [TG_ISA_NEON] = tg_vertex_##name##_neon}};                         \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain)
#else
#define TG_KERNEL(name)                                                                                      \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain);                                                            \
    const tg_kernel tg_kernel_##name = {#name, {tg_vertex_##name##_plain}};                                  \
    TG_KERNEL_FUNCTION(tg_vertex_##name##_plain)
#endif

/* AVX-512 has registers for masks, and its own forms of these. Comparing with NaN gives false. */
#ifndef TG_BUILD_AVX512
typedef signed_ivec vmask; /* all ones or all zeros in each lane */

TG_INLINE vmask vec_less(vec a, vec b) {
    return a < b;
}
TG_INLINE vmask vec_less_equal(vec a, vec b) {
    return a <= b;
}
TG_INLINE vmask vec_equal(vec a, vec b) {
    return a == b;
}
TG_INLINE vmask ivec_less(ivec a, ivec b) {
    return (signed_ivec)a < (signed_ivec)b;
}
TG_INLINE vmask ivec_equal(ivec a, ivec b) {
    return a == b;
}
TG_INLINE vmask mask_not(vmask mask) {
    return ~mask;
}
#endif

#if defined(TG_BUILD_AVX512)
#include "kernels/simd/vector_avx512.h"
#elif defined(TG_BUILD_AVX2)
#include "kernels/simd/vector_avx2.h"
#elif defined(TG_BUILD_NEON)
#include "kernels/simd/vector_neon.h"
#else
#include "kernels/simd/vector_plain.h"
#endif

/* a / b, for a >= 0 and b > 0. Intel cores before Ice Lake divide 32 bits several times as fast as 64. */
TG_INLINE int64_t quick_divide(int64_t a, int64_t b) {
    return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}

/* Memory */

typedef float unaligned_vec __attribute__((vector_size(4 * VEC_LANES), aligned(4), may_alias));

TG_INLINE vec vec_load(const float *from) {
    return *(const unaligned_vec *)from;
}
TG_INLINE void vec_store(float *to, vec v) {
    *(unaligned_vec *)to = v;
}
TG_INLINE ivec ivec_load(const void *from) {
    return (ivec)vec_load(from);
}
TG_INLINE void ivec_store(void *to, ivec v) {
    vec_store(to, (vec)v);
}
TG_INLINE ivec ivec_load_partial(const void *from, int count) {
    return (ivec)vec_load_partial(from, count);
}
TG_INLINE void ivec_store_partial(void *to, ivec v, int count) {
    vec_store_partial(to, (vec)v, count);
}

/* Hints, into the first-level cache and into the second. Any address will do. */
TG_INLINE void vec_prefetch(const void *address) {
    __builtin_prefetch(address, 0, 3);
}
TG_INLINE void vec_prefetch_far(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

/* Integers */

TG_INLINE ivec ivec_broadcast(uint32_t x) {
    return (ivec){0} + x;
}
TG_INLINE ivec ivec_iota(void) {
    static const uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return ivec_load(lanes);
}
TG_INLINE ivec ivec_shift_right_signed(ivec a, int bits) {
    return (ivec)((signed_ivec)a >> bits);
}
TG_INLINE ivec ivec_select(vmask mask, ivec if_true, ivec if_false) {
    return (ivec)vec_select(mask, (vec)if_true, (vec)if_false);
}

/* The value of a signed integer. */
TG_INLINE vec vec_from_ivec(ivec a) {
    return __builtin_convertvector((signed_ivec)a, vec);
}
TG_INLINE vec vec_from_bits(ivec bits) {
    return (vec)bits;
}
TG_INLINE ivec vec_bits(vec a) {
    return (ivec)a;
}

/* Masks */

TG_INLINE vmask mask_and(vmask a, vmask b) {
    return a & b;
}
TG_INLINE vmask mask_or(vmask a, vmask b) {
    return a | b;
}
TG_INLINE vmask mask_xor(vmask a, vmask b) {
    return a ^ b;
}
TG_INLINE bool mask_any(vmask mask) {
    return mask_bits(mask) != 0;
}
/* True in the lanes below `count`, which may be out of range. */
TG_INLINE vmask mask_first(int count) {
    return ivec_less(ivec_iota(), ivec_broadcast((uint32_t)count));
}

/* Reals */

TG_INLINE vec vec_zero(void) {
    return (vec){0};
}
TG_INLINE vec vec_abs(vec a) {
    return (vec)((ivec)a & 0x7fffffffU);
}
TG_INLINE vec vec_copy_sign(vec magnitude, vec sign) {
    return (vec)((ivec)vec_abs(magnitude) | ((ivec)sign & 0x80000000U));
}
TG_INLINE vmask vec_greater(vec a, vec b) {
    return vec_less(b, a);
}
TG_INLINE vmask vec_greater_equal(vec a, vec b) {
    return vec_less_equal(b, a);
}
TG_INLINE vmask vec_not_equal(vec a, vec b) {
    return mask_not(vec_equal(a, b));
}
TG_INLINE vmask vec_is_nan(vec a) {
    return vec_not_equal(a, a);
}

/* Narrow types. Their tails go through the stack, because only AVX-512 has masks for them. */

TG_INLINE vec vec_load_bf16(const uint16_t *from) {
    return (vec)(ivec_load_u16(from) << 16);
}
/* In the low half of each lane. Ties go to even, and a NaN becomes a quiet one. */
TG_INLINE ivec vec_to_bf16(vec v) {
    const ivec bits = (ivec)v;
    return ivec_select(vec_is_nan(v), bits | 0x400000U, bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}
TG_INLINE void vec_store_bf16(uint16_t *to, vec v) {
    ivec_store_u16(to, vec_to_bf16(v));
}

TG_INLINE ivec ivec_load_u8_partial(const uint8_t *from, int count) {
    uint8_t whole[VEC_LANES] = {0};
    memcpy(whole, from, (size_t)count);
    return ivec_load_u8(whole);
}
TG_INLINE void ivec_store_u8_partial(uint8_t *to, ivec v, int count) {
    uint8_t whole[VEC_LANES];
    ivec_store_u8(whole, v);
    memcpy(to, whole, (size_t)count);
}
TG_INLINE vec vec_load_f16_partial(const uint16_t *from, int count) {
    uint16_t whole[VEC_LANES] = {0};
    memcpy(whole, from, (size_t)count * sizeof *from);
    return vec_load_f16(whole);
}
TG_INLINE void vec_store_f16_partial(uint16_t *to, vec v, int count) {
    uint16_t whole[VEC_LANES];
    vec_store_f16(whole, v);
    memcpy(to, whole, (size_t)count * sizeof *to);
}
TG_INLINE vec vec_load_bf16_partial(const uint16_t *from, int count) {
    uint16_t whole[VEC_LANES] = {0};
    memcpy(whole, from, (size_t)count * sizeof *from);
    return vec_load_bf16(whole);
}
TG_INLINE void vec_store_bf16_partial(uint16_t *to, vec v, int count) {
    uint16_t whole[VEC_LANES];
    vec_store_bf16(whole, v);
    memcpy(to, whole, (size_t)count * sizeof *to);
}

#endif
