/* The inner loop of kernels/matmul_paired.h, for brgemm_block.h. Here `k` counts the terms of one third, and
 * the cross terms follow the scales. */
#ifndef TG_KERNELS_SIMD_BRGEMM_PAIRED_H
#define TG_KERNELS_SIMD_BRGEMM_PAIRED_H

#include "kernels/matmul_paired.h"

enum { STEPS_IN_A_TURN = 1 };

TG_INLINE int64_t count_turns(const tg_brgemm *gemm) {
    return gemm->k;
}

TG_INLINE int64_t prefetch_slots(const tg_brgemm *gemm) {
    return 2 * gemm->k;
}

/* In assembly for the reason that vec_accumulate is. */
TG_INLINE vec add_pair(vec sum, vec a0, vec a1, vec b0, vec b1) {
    vec left, right;
    __asm__("vaddps %3, %6, %1\n\tvaddps %4, %5, %2\n\tvfmadd231ps %1, %2, %0"
            : "+v"(sum), "=&v"(left), "=&v"(right)
            : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

TG_INLINE void add_paired_products(block_form form, block_sums sums, const tg_brgemm *gemm,
                                   block_place *place) {
    const int64_t width = TG_PAIRED_COLUMNS, third = TG_PAIRED_THIRD;
    const float *rows[MAX_ROWS];
    FOR_EACH_ROW(form) {
        const int64_t offset = row_at(form, place, r) * TG_PAIRED_ROW_FLOATS;
        const vec of_row = vec_broadcast(-gemm->a_scales[offset + 1]);
        rows[r] = gemm->a + offset;
        OPAQUE(rows[r]);
        FOR_EACH_VECTOR(form) sums[r][v] = of_row - vec_load(gemm->b_scales + width + v * VEC_LANES);
    }
    uintptr_t ahead = place->ahead;
    const float *b = gemm->b;
    for (int64_t k = 0; k < gemm->k;) {
        const int64_t end = k + start_stretch(place, gemm->k - k);
        do {
            OPAQUE(b);
            OPAQUE(k);
            vec b0[MAX_VECTORS], b1[MAX_VECTORS];
            FOR_EACH_VECTOR(form) {
                b0[v] = vec_load(b + v * VEC_LANES);
                b1[v] = vec_load(b + width + v * VEC_LANES);
            }
            FOR_EACH_ROW(form) {
                const vec a0 = vec_broadcast(rows[r][k]), a1 = vec_broadcast(rows[r][k + third]);
                FOR_EACH_VECTOR(form) sums[r][v] = add_pair(sums[r][v], a0, a1, b0[v], b1[v]);
            }
            add_outer_product(form, sums, rows, k + 2 * third, b + 2 * width, VEC_LANES);
            vec_prefetch_far((const void *)ahead);                       // NOLINT(performance-no-int-to-ptr)
            vec_prefetch_far((const void *)(ahead + place->ahead_step)); // NOLINT(performance-no-int-to-ptr)
            ahead += 2 * place->ahead_step;
            b += 3 * width;
        } while (++k < end);
    }
}

#endif
