/* Winograd's inner product of 1968, for brgemm_block.h. With words a0, a1 of a row and b0, b1 of a column,
 *
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 *
 * and the last two products, the cross terms, serve a whole row or column of C. So two additions replace a
 * multiplication, which pays on a core with more adders than multipliers. Every other row of a block is
 * multiplied as usual, which keeps both kinds busy.
 *
 * The sums are the usual ones to the bit, since int32 wraps and nothing is rounded. Only a0 + b1 can
 * overflow, and B's values are small enough that it takes an outlier in A. Those words are put right
 * afterwards. */
#ifndef TG_KERNELS_SIMD_BRGEMM_WINOGRAD_H
#define TG_KERNELS_SIMD_BRGEMM_WINOGRAD_H

TG_INLINE int64_t width_of(block_form form) {
    return (int64_t)form.vectors * VEC_LANES;
}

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
            for (int64_t step = 0; step < GROUP; step += 2) {
                add_two_words(form, sums, rows, k + step, b + step * width_of(form));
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
