/* A product in which one operand is largely zeros, as after a ReLU and before its gradient. */
#ifndef TG_KERNELS_SIMD_MATMUL_SPARSE_H
#define TG_KERNELS_SIMD_MATMUL_SPARSE_H

#include "kernels/simd/matmul_product.h"

/* Returns false, having written nothing, if a sample of the operands says that the dense product is quicker.
 */
#define tg_multiply_sparse TG_SIMD(tg_multiply_sparse)
bool tg_multiply_sparse(const product *p);

#endif
