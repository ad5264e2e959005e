/* What brgemm_winograd.h needs to know of a run beforehand. For x86 alone. */
#ifndef TG_KERNELS_SIMD_CROSS_TERMS_H
#define TG_KERNELS_SIMD_CROSS_TERMS_H

#include "kernels/narrow.h"
#include "kernels/simd/brgemm.h"
#include "kernels/simd/math.h"

_Static_assert(TG_LONGEST_RUN <= 4 * 64 && TG_MOST_IN_PANEL == 0x3fff, "outliers are found by one bit");

#ifdef TG_BUILD_AVX512
/* Two words go by Winograd's inner product in every so many. */
enum { WINOGRAD_PERIOD = 2 };

TG_INLINE ivec multiply_words(vec a, vec b) {
    return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

TG_INLINE tg_row_terms terms_of_row(const float *words, int64_t count) {
    __m512i sums = _mm512_setzero_si512();
    uint64_t outliers = 0;
    VEC_FOR_EACH(k, lanes, count, {
        const __m512i some = (__m512i)vec_load_lanes(words + k, lanes);
        const uint64_t found = _mm512_test_epi64_mask(_mm512_abs_epi16(some), _mm512_set1_epi16(0x4000));
        sums = _mm512_add_epi32(sums, _mm512_madd_epi16(some, _mm512_srli_epi64(some, 32)));
        outliers |= found << k / 2;
    });
    sums = _mm512_add_epi32(sums, _mm512_shuffle_i32x4(sums, sums, 0x4e));
    sums = _mm512_add_epi32(sums, _mm512_shuffle_i32x4(sums, sums, 0xb1));
    return (tg_row_terms){outliers, ((ivec)sums)[0] + ((ivec)sums)[2]};
}

#else
enum { WINOGRAD_PERIOD = 4 };

TG_INLINE ivec multiply_words(vec a, vec b) {
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

TG_INLINE tg_row_terms terms_of_row(const float *words, int64_t count) {
    ivec sums = {0};
    uint64_t outliers = 0;
    VEC_FOR_EACH(k, lanes, count, {
        const __m256i some = (__m256i)vec_load_lanes(words + k, lanes);
        const __m256i large = _mm256_and_si256(_mm256_abs_epi16(some), _mm256_set1_epi16(0x4000));
        const __m256i found = _mm256_cmpgt_epi64(large, _mm256_setzero_si256());
        sums += multiply_words((vec)some, (vec)_mm256_srli_epi64(some, 32));
        outliers |= (uint64_t)_mm256_movemask_pd((__m256d)found) << k / 2;
    });
    return (tg_row_terms){outliers & 0x5555555555555555U, sums[0] + sums[WINOGRAD_PERIOD]};
}
#endif

/* In the order of memory, since this is what brings the panel into the first-level cache. */
TG_INLINE void sum_cross_terms(const float *panel, int64_t count, int64_t vectors, uint32_t *out_terms) {
    ivec sums[TG_BRGEMM_COLUMNS / VEC_LANES] = {0};
    for (int64_t k = 0; k < count; k += WINOGRAD_PERIOD, panel += WINOGRAD_PERIOD * vectors * VEC_LANES) {
        TG_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            sums[v] +=
                multiply_words(vec_load(panel + v * VEC_LANES), vec_load(panel + (vectors + v) * VEC_LANES));
    }
    TG_UNROLL
    for (int64_t v = 0; v < vectors; v++) ivec_store(out_terms + v * VEC_LANES, sums[v]);
}

TG_INLINE bool has_winograd_block(int64_t width) {
    return width == TG_BRGEMM_COLUMNS || (VEC_REGISTERS == 32 && width == TG_BRGEMM_COLUMNS - VEC_LANES);
}

static inline void find_terms_of_columns(const float *panel, int64_t count, int64_t width,
                                         uint32_t *out_terms) {
    if (width == TG_BRGEMM_COLUMNS)
        sum_cross_terms(panel, count, TG_BRGEMM_COLUMNS / VEC_LANES, out_terms);
    else
        sum_cross_terms(panel, count, TG_BRGEMM_COLUMNS / VEC_LANES - 1, out_terms);
}

#endif
