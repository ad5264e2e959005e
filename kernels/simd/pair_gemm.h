/* What the kernels that multiply in pairs have in common. */
#ifndef TG_KERNELS_SIMD_PAIR_GEMM_H
#define TG_KERNELS_SIMD_PAIR_GEMM_H

#include "kernels/simd/math.h"
#include "kernels/simd/matmul_product.h"

#if defined(TG_BUILD_AVX512) || defined(TG_BUILD_AVX2)
#include "kernels/simd/cross_terms.h"
#endif

/* Whether Winograd's inner product saves more than its cross terms cost, for so many rows and columns. */
TG_INLINE bool repays_cross_terms(tg_method method, int64_t rows, int64_t columns, int64_t panel) {
    return method == TG_METHOD_INT16 && panel == TG_BRGEMM_COLUMNS && rows >= 16 && columns >= 128;
}

/* Has the GEMM go by Winograd's inner product, with its present rows of A. Both operands must be narrow
 * forms. */
TG_INLINE void find_row_terms(tg_brgemm *gemm, tg_row_terms *terms) {
#if defined(TG_BUILD_AVX512) || defined(TG_BUILD_AVX2)
    for (int64_t i = 0; i < gemm->m; i++) {
        const int64_t row = gemm->rows ? gemm->rows[i] : i;
        terms[row] = terms_of_row(gemm->a + row * gemm->a_row_stride, gemm->k);
    }
#endif
    gemm->row_terms = terms;
}

TG_INLINE void multiply_pairs(tg_method method, bool uses_vnni, const tg_brgemm *gemm) {
    void (*run)(const tg_brgemm *) = TG_SIMD(tg_brgemm_run_int16);
#if defined(TG_BUILD_AVX512) || defined(TG_BUILD_AVX2)
    if (uses_vnni) run = TG_SIMD(tg_brgemm_run_vnni);
    if (gemm->row_terms && gemm->n == gemm->b_stride && has_winograd_block(gemm->n)) {
        uint32_t column_terms[TG_BRGEMM_COLUMNS];
        tg_brgemm whole = *gemm;
        find_terms_of_columns(gemm->b, gemm->k, gemm->n, column_terms);
        whole.column_terms = column_terms;
        TG_SIMD(tg_brgemm_run_winograd)(&whole);
        return;
    }
#endif
#ifdef TG_BUILD_AVX512
    if (method == TG_METHOD_BF16) run = TG_SIMD(tg_brgemm_run_bf16);
    if (method == TG_METHOD_AMX) run = tg_brgemm_run_amx;
#endif
    (void)method;
    (void)uses_vnni;
    run(gemm);
}

TG_INLINE matrix dense_matrix(float *data, int64_t stride) {
    return (matrix){(char *)data, stride, INT64_MAX, 0, sizeof(float), TG_F32};
}

/* Whether values are finite and get finite scales, from each lane's sum of their magnitudes. */
TG_INLINE bool can_be_narrowed(vec magnitudes) {
    return !mask_any(mask_not(vec_less_equal(magnitudes, vec_broadcast(0x1p100F))));
}

#endif
