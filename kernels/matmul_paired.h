/* Winograd's inner product of 1968 in f32: what the kernel, its scratch and its cost agree on.
 *
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 *
 * The last two products, the cross terms, serve a whole row or column of C, so two additions replace a
 * multiplication. A run of terms is cut into thirds. The first two are paired so, and the last is multiplied
 * as usual, which gives a core's adders as much work as its multipliers.
 *
 * A sum such as a0 + b1 loses the smaller value's low bits. So each run of a row of A, and of a column of B,
 * is first scaled by a power of two to about one 2-norm (Brent, 1970). The error is then about a plain sum's,
 * relative to the product of the two norms. That norm is the usual one of B's columns, so most slabs of B
 * need no scaling and are multiplied where they lie. A row that cannot be scaled is multiplied as usual, and
 * so is a slab that has such a column, or a term whose weights are all small. No row affects another. */
#ifndef TG_KERNELS_MATMUL_PAIRED_H
#define TG_KERNELS_MATMUL_PAIRED_H

#include <stdbool.h>

#include "base/size.h"

enum {
    TG_PAIRED_THIRD = 32, /* the most terms in one: a slab then takes half of the first-level cache */
    TG_PAIRED_RUN = 3 * TG_PAIRED_THIRD,
    TG_PAIRED_STEPS = 2, /* a third is padded to a multiple of this */
    TG_PAIRED_COLUMNS = 64,
    TG_PAIRED_STRIP_ROWS = 448,
    /* A scaled row is its thirds, each padded with zeros, then its scale and what is added to its sums
     * after that: the scaled row's cross term, negated, times the scale. */
    TG_PAIRED_ROW_FLOATS = TG_PAIRED_RUN + 16,
    /* A slab has a row of scales and a row of negated cross terms. If it is copied, its thirds follow. */
    TG_PAIRED_SLAB_FLOATS = (2 + TG_PAIRED_RUN) * TG_PAIRED_COLUMNS
};

/* With less, scaling the operands costs about what the pairs save. */
static inline bool tg_paired_gains(int64_t m, int64_t n, int64_t k, int64_t panel) {
    return m >= 40 && n >= 128 && k >= 96 && panel == TG_PAIRED_COLUMNS;
}

static inline int64_t tg_paired_scratch_floats(int64_t rows) {
    return TG_PAIRED_SLAB_FLOATS + tg_min(rows, TG_PAIRED_STRIP_ROWS) * TG_PAIRED_ROW_FLOATS;
}

#endif
