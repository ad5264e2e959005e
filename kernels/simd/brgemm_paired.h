/* The inner loop of kernels/matmul_paired.h, for brgemm_block.h. Here `k` counts the terms of one third, and
 * the cross terms follow the scales. A has only the rows that take part, even where those of C are listed. */
#ifndef TG_KERNELS_SIMD_BRGEMM_PAIRED_H
#define TG_KERNELS_SIMD_BRGEMM_PAIRED_H

#include "kernels/matmul_paired.h"

enum { STEPS_IN_A_TURN = TG_PAIRED_STEPS, PREFETCHES_IN_A_TURN = 3 };

TG_INLINE int64_t count_turns(const tg_brgemm *gemm) {
    return gemm->k / STEPS_IN_A_TURN;
}

TG_INLINE int64_t prefetch_slots(const tg_brgemm *gemm) {
    return PREFETCHES_IN_A_TURN * count_turns(gemm);
}

/* In assembly for the reason that vec_accumulate is. */
TG_INLINE vec add_pair(vec sum, vec a0, vec a1, vec b0, vec b1) {
    vec left, right;
    __asm__ volatile("vaddps %3, %6, %1\n\tvaddps %4, %5, %2\n\tvfmadd231ps %1, %2, %0"
                     : "+v"(sum), "=&v"(left), "=&v"(right)
                     : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

TG_INLINE void add_three_terms(block_form form, block_sums sums, const float *a, const float *b) {
    const int64_t third = TG_PAIRED_THIRD, b_third = third * TG_PAIRED_COLUMNS;
    const float *rows[MAX_ROWS];
    vec b0[MAX_VECTORS], b1[MAX_VECTORS];
    FOR_EACH_VECTOR(form) {
        b0[v] = vec_load(b + v * VEC_LANES);
        b1[v] = vec_load(b + b_third + v * VEC_LANES);
    }
    FOR_EACH_ROW(form) {
        rows[r] = a + (int64_t)r * TG_PAIRED_ROW_FLOATS;
        const vec a0 = vec_broadcast(rows[r][0]), a1 = vec_broadcast(rows[r][third]);
        FOR_EACH_VECTOR(form) sums[r][v] = add_pair(sums[r][v], a0, a1, b0[v], b1[v]);
    }
    add_outer_product(form, sums, rows, 2 * third, b + 2 * b_third, VEC_LANES);
}

/* With four vector units at work the loop is bound by how fast the core takes instructions in, the more so
 * beside another hardware thread. So every address is a displacement from one of three registers. */
TG_INLINE void add_paired_products(block_form form, block_sums sums, const tg_brgemm *gemm,
                                   block_place *place) {
    FOR_EACH_ROW(form) {
        FOR_EACH_VECTOR(form) sums[r][v] = vec_load(gemm->b_scales + TG_PAIRED_COLUMNS + v * VEC_LANES);
    }
    uintptr_t ahead = place->ahead;
    const uintptr_t step = place->ahead_step;
    const float *a = gemm->a + place->row * TG_PAIRED_ROW_FLOATS, *b = gemm->b;
    for (const float *const last = a + gemm->k; a < last;) {
        const float *const end = a + start_stretch(place, last - a);
        do {
            TG_UNROLL
            for (int64_t i = 0; i < STEPS_IN_A_TURN; i++)
                add_three_terms(form, sums, a + i, b + i * TG_PAIRED_COLUMNS);
            __asm__ volatile("prefetcht1 (%0)\n\tprefetcht1 (%0,%1)\n\tprefetcht1 (%0,%1,2)" ::"r"(ahead),
                             "r"(step));
            ahead += PREFETCHES_IN_A_TURN * step;
            a += STEPS_IN_A_TURN;
            b += STEPS_IN_A_TURN * TG_PAIRED_COLUMNS;
            OPAQUE(a);
            OPAQUE(b);
            OPAQUE(ahead);
        } while (a < end);
    }
}

#endif
