/* Reductions: (x, result), of one rank. A dimension is reduced where the result's size is 1 and x's is not.
 */
#ifndef TG_KERNELS_REDUCE_H
#define TG_KERNELS_REDUCE_H

#include "kernels/kernel.h"

/* A reduced dimension other than the last is summed in ascending order, starting from its first element.
 * So that long sums stay accurate, each run of TG_SUM_RUN terms starts afresh, and runs are added in f64. */
enum { TG_SUM_RUN = 512 };
/* With a result of [1, columns], x may also be a run of rows of any rank: see kernels/simd/row_runs.h. */
extern const tg_kernel tg_kernel_sum;
extern const tg_kernel tg_kernel_sum_of_squares;
/* NaN if any element is. Of no elements, the largest is -infinity and the smallest +infinity. */
extern const tg_kernel tg_kernel_largest, tg_kernel_smallest;

#endif
