/* Winograd's inner product of 1968, for brgemm_block.h. With words a0, a1 of a row and b0, b1 of a column,
 *
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 *
 * and the last two products, the cross terms, serve a whole row or column of C. So two additions replace a
 * multiplication, which pays on a core with more adders than multipliers. Half of the products are made as
 * usual, which keeps both kinds busy: with AVX-512 every other row's, and with AVX2 every other two words'.
 *
 * The sums are the usual ones to the bit, since int32 wraps and nothing is rounded. Only a0 + b1 can
 * overflow, and B's values are small enough that it takes an outlier in A. Those words are put right
 * afterwards. */
#ifndef TG_KERNELS_SIMD_BRGEMM_WINOGRAD_H
#define TG_KERNELS_SIMD_BRGEMM_WINOGRAD_H

#include "kernels/simd/cross_terms.h"

TG_INLINE int64_t width_of(block_form form) {
    return (int64_t)form.vectors * VEC_LANES;
}

#ifdef TG_BUILD_AVX512
TG_INLINE bool goes_by_winograd(int r) {
    return r % 2 == 0;
}

TG_INLINE vec add_winograd_product(vec sum, vec a0, vec a1, vec b0, vec b1) {
    vec left, right;
    __asm__("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpdpwssd %1, %2, %0"
            : "+v"(sum), "=&v"(left), "=&v"(right)
            : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

TG_INLINE void add_two_words(block_form form, block_sums sums, const float *const *rows, int64_t k,
                             const float *b) {
    vec b0[MAX_VECTORS], b1[MAX_VECTORS];
    FOR_EACH_VECTOR(form) {
        b0[v] = vec_load(b + v * VEC_LANES);
        b1[v] = vec_load(b + width_of(form) + v * VEC_LANES);
    }
    FOR_EACH_ROW(form) {
        const vec a0 = vec_broadcast(rows[r][k]), a1 = vec_broadcast(rows[r][k + 1]);
        if (goes_by_winograd(r)) {
            FOR_EACH_VECTOR(form) sums[r][v] = add_winograd_product(sums[r][v], a0, a1, b0[v], b1[v]);
        } else {
            FOR_EACH_VECTOR(form) sums[r][v] = add_product(sums[r][v], a0, b0[v]);
            FOR_EACH_VECTOR(form) sums[r][v] = add_product(sums[r][v], a1, b1[v]);
        }
    }
}

#else
typedef uint16_t halves __attribute__((vector_size(sizeof(vec))));

TG_INLINE bool goes_by_winograd(int r) {
    (void)r;
    return true;
}

TG_INLINE vec add_winograd_product(vec sum, vec a0, vec a1, vec b0, vec b1) {
    return add_product(sum, (vec)((halves)a0 + (halves)b1), (vec)((halves)a1 + (halves)b0));
}

/* Ten sums and four vectors of B leave two registers. So a row's factors are made in place: for the first
 * vector, and from those for the second, by the difference between the two. */
TG_INLINE void add_two_words(block_form form, block_sums sums, const float *const *rows, int64_t k,
                             const float *b) {
    const halves b0 = (halves)vec_load(b), b1 = (halves)vec_load(b + width_of(form));
    const halves step0 = b0 - (halves)vec_load(b + VEC_LANES);
    const halves step1 = b1 - (halves)vec_load(b + width_of(form) + VEC_LANES);
    FOR_EACH_ROW(form) {
        vec left, right;
        __asm__("vbroadcastss %[a0], %[left]\n\tvbroadcastss %[a1], %[right]\n\t"
                "vpaddw %[b1], %[left], %[left]\n\tvpaddw %[b0], %[right], %[right]\n\t"
                "%{vex%} vpdpwssd %[left], %[right], %0\n\t"
                "vpsubw %[step1], %[left], %[left]\n\tvpsubw %[step0], %[right], %[right]\n\t"
                "%{vex%} vpdpwssd %[left], %[right], %1"
                : "+&x"(sums[r][0]), "+&x"(sums[r][1]), [left] "=&x"(left), [right] "=&x"(right)
                : [a0] "m"(rows[r][k]), [a1] "m"(rows[r][k + 1]), [b0] "x"(b0), [b1] "x"(b1),
                  [step0] "x"(step0), [step1] "x"(step1));
    }
}
#endif

/* Takes back what two words added, and adds what they should have. */
TG_INLINE void mend_two_words(block_form form, vec *sums, const float *a, const float *b) {
    const vec a0 = vec_broadcast(a[0]), a1 = vec_broadcast(a[1]);
    const vec of_row = add_product(vec_zero(), a0, a1);
    FOR_EACH_VECTOR(form) {
        const vec b0 = vec_load(b + v * VEC_LANES), b1 = vec_load(b + width_of(form) + v * VEC_LANES);
        const vec right = add_product(add_product(add_product(of_row, b0, b1), a0, b0), a1, b1);
        const vec wrong = add_winograd_product(vec_zero(), a0, a1, b0, b1);
        sums[v] = (vec)((ivec)sums[v] + (ivec)right - (ivec)wrong);
    }
}

TG_INLINE void add_products_by_winograd(block_form form, block_sums sums, const tg_brgemm *gemm,
                                        block_place *place) {
    const float *rows[MAX_ROWS];
    FOR_EACH_ROW(form) {
        const int64_t row = row_at(form, place, r);
        rows[r] = gemm->a + row * gemm->a_row_stride;
        OPAQUE(rows[r]);
        if (!goes_by_winograd(r)) continue;
        FOR_EACH_VECTOR(form)
        sums[r][v] = (vec)(-gemm->row_terms[row].cross - ivec_load(gemm->column_terms + v * VEC_LANES));
    }
    uintptr_t ahead = place->ahead;
    const float *b = gemm->b;
    for (int64_t k = 0; k < gemm->k;) {
        const int64_t end = k + start_stretch(place, gemm->k - k);
        do {
            TG_UNROLL
            for (int64_t step = 0; step < GROUP; step += WINOGRAD_PERIOD) {
                add_two_words(form, sums, rows, k + step, b + step * width_of(form));
                TG_UNROLL
                for (int64_t plain = step + 2; plain < step + WINOGRAD_PERIOD; plain++)
                    add_outer_product(form, sums, rows, k + plain, b + plain * width_of(form), VEC_LANES);
                vec_prefetch_far((const void *)ahead); // NOLINT(performance-no-int-to-ptr)
                ahead += place->ahead_step;
            }
            b += GROUP * width_of(form);
            OPAQUE(b);
            OPAQUE(k);
        } while ((k += GROUP) < end);
    }
    FOR_EACH_ROW(form) {
        if (!goes_by_winograd(r)) continue;
        for (uint64_t left = gemm->row_terms[row_at(form, place, r)].outliers; left; left &= left - 1) {
            const int64_t k = 2 * (int64_t)__builtin_ctzll(left);
            mend_two_words(form, sums[r], rows[r] + k, gemm->b + k * width_of(form));
        }
    }
}

#endif
