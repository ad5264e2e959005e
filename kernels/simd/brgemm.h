/* The batch-reduce GEMM, on which matrix products, convolution and attention are built:
 *
 *     C[m, n] = epilogue((C +) sum over i of A_i[m, k] B_i[k, n])
 *
 * An element of C is one chain of multiply-adds, in ascending order of i and then k, that starts from zero
 * or from C. So its bits depend on no stride and on no other row or column, and a sum that is split between
 * calls with `accumulate` gives the same bits as one call.
 *
 * Nothing is copied here. B is read once for every few rows of C, so it should be compact and stay in cache.
 * Strides and offsets are in elements, and may be zero or negative. C overlaps neither A nor B. */
#ifndef TG_KERNELS_SIMD_BRGEMM_H
#define TG_KERNELS_SIMD_BRGEMM_H

#include "kernels/simd/vector.h"

/* The register block that runs fastest. Other sizes work, with taller blocks for fewer columns. */
enum { TG_BRGEMM_ROWS = 6, TG_BRGEMM_COLUMNS = (VEC_REGISTERS == 32 ? 4 : 2) * VEC_LANES };

/* Applied in this order, as kernels/matmul.h describes; each is optional. */
typedef struct tg_epilogue {
    const float *bias;
    const float *residual;
    int64_t residual_stride;
    bool relu;
    const float *gate;
    int64_t gate_stride;
} tg_epilogue;

/* Where A_i and B_i start, from `a` and `b`. */
typedef struct tg_brgemm_term {
    int64_t a, b;
} tg_brgemm_term;

/* Rows of memory that the caller will need next, fetched little by little while the product is computed. */
typedef struct tg_prefetch {
    const float *data;
    int64_t rows, columns, stride;
} tg_prefetch;

/* Memory that has a piece, as wide as the fastest register block, for each row of C. Pieces are fetched just
 * before their rows are reached: rows are too far apart for hardware to foresee, and if fetched a whole call
 * ahead they would evict each other from the few sets of the cache that they share. */
typedef struct tg_stream {
    const float *data;
    int64_t stride;
    int64_t next; /* from `data` to the first row of the caller's next product */
} tg_stream;

enum { TG_MOST_STREAMS = 10 };

/* Of a row of A, for brgemm_winograd.h. Bit i: word 2i or 2i + 1 holds a value of more than 15 bits. */
typedef struct tg_row_terms {
    uint64_t outliers;
    uint32_t cross;
} tg_row_terms;

typedef struct tg_brgemm {
    int64_t m, n, k;
    const int32_t *rows; /* optional, if `a_k_stride` is 1: which m rows of A, C and the epilogue take part */
    const float *a;
    int64_t a_row_stride, a_k_stride;
    const float *b;
    int64_t b_stride;
    float *c;
    int64_t c_stride;
    const tg_brgemm_term *terms; /* NULL for the one product of `a` and `b` */
    int64_t term_count;
    bool accumulate;
    const tg_epilogue *epilogue;   /* NULL for none */
    const tg_prefetch *prefetches; /* in order; a short product may not get through them all */
    int prefetch_count;
    const tg_stream *streams;
    int stream_count;
    /* For int16: what the sums of a row, at `a_row_stride`, and of a column are multiplied by. */
    const float *a_scales, *b_scales;
    /* For Winograd's inner product; see cross_terms.h. */
    const tg_row_terms *row_terms;
    const uint32_t *column_terms;
} tg_brgemm;

#define tg_brgemm_run TG_SIMD(tg_brgemm_run)
void tg_brgemm_run(const tg_brgemm *gemm);

/* The same where each element of A and B is a pair, and `a_k_stride` is 1; see pairs.h. A call's integer sums
 * start from zero, and are scaled before C is added. x86 alone has the second, and AVX-512 the third. */
void TG_SIMD(tg_brgemm_run_int16)(const tg_brgemm *gemm);
void TG_SIMD(tg_brgemm_run_vnni)(const tg_brgemm *gemm);
void TG_SIMD(tg_brgemm_run_bf16)(const tg_brgemm *gemm);
/* The bits of tg_brgemm_run_vnni, for no `terms`, a k that is a multiple of 4, and a dense B of
 * a width that cross_terms.h takes, whose values take 15 bits. x86 alone has it. */
void TG_SIMD(tg_brgemm_run_winograd)(const tg_brgemm *gemm);
/* In f32, on the operands of kernels/matmul_paired.h. AVX-512 alone has it. */
void TG_SIMD(tg_brgemm_run_paired)(const tg_brgemm *gemm);
void tg_brgemm_run_amx(const tg_brgemm *gemm); /* see amx_gemm.h */

#endif
