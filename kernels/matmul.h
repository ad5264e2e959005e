/* Matrix products on the batch-reduce GEMM micro-kernel. */
#ifndef TG_KERNELS_MATMUL_H
#define TG_KERNELS_MATMUL_H

#include "kernels/narrow.h"

/* The epilogue is applied before the store, in this order: + bias, + residual, ReLU, gate. A kernel with an
 * epilogue takes these as its last operands, each optional, and has the ReLU flag in its arguments. */
enum {
    TG_EPILOGUE_BIAS,     /* one value per column (the last dimension); any other dimensions have size 1 */
    TG_EPILOGUE_RESIDUAL, /* shaped as the result */
    TG_EPILOGUE_GATE,     /* shaped as the result, which becomes 0 where the gate is <= 0 */
    TG_EPILOGUE_OPERANDS
};

/* C[..., M, N] = A[..., M, K] B[..., K, N]. The three have one rank, and leading dimensions of size 1 in A or
 * B are broadcast. A transposed operand is stored with its last two dimensions swapped.
 *
 * A packed matrix [rows, columns] is stored as [panels, rows, width], with zeros past the last column; the
 * width is a multiple of 16. Blocks hold whole panels, and the other operands, of rank 2, give the true
 * sizes. B may be both packed and transposed: its rows are then N and its columns K. A packed C has its
 * padding zeroed, and no epilogue. C overlaps no other operand: it holds partial sums along the way.
 *
 * LIVE is optional: f32 [M], which is 0 for the rows of C that nothing depends on. They get finite values if
 * A, B and the epilogue have such. Under a transposed A it is [K], and 0 only where B's row is zeros. */
enum {
    TG_MATMUL_A,
    TG_MATMUL_B,
    TG_MATMUL_C,
    TG_MATMUL_LIVE,
    TG_MATMUL_NARROW_A,
    TG_MATMUL_NARROW_B,
    TG_MATMUL_EPILOGUE
};
/* Up to three more operands may follow: f32 blocks shaped as C, which the rest of the vertex will need. They
 * are only prefetched, so that memory works while the core multiplies. */
enum { TG_MATMUL_UPCOMING = TG_MATMUL_EPILOGUE + TG_EPILOGUE_OPERANDS, TG_MOST_UPCOMING = 3 };
typedef struct tg_matmul_arguments {
    bool relu;
    bool transpose_a, transpose_b;
    bool packed_b, packed_c;
    bool copy_a; /* reads A, which must be transposed, through scratch; no bit changes */
    /* Leaves out the terms in which A, or B under a packed C, is zero, if enough of them are. That can change
     * only the sign of a zero. */
    bool skips_zeros;
    /* Leaves out A's rows of zeros, and takes those that LIVE calls dead for such. Under a transposed A it
     * leaves out the terms for which a row of either is zeros. It does so even if the other factor is not
     * finite, and otherwise can change only the sign of a zero. */
    bool skips_rows;
    /* With AVX-512, goes by kernels/matmul_paired.h, which rounds otherwise. B is packed and C is not,
     * nothing is transposed, and no zeros are skipped. */
    bool pairs_terms;
    /* For tg_kernel_matmul_narrow. */
    bool
        mixes_rows; /* the bits of a row may depend on how sparse the others are. No other flag changes any */
    bool uses_vnni, uses_winograd; /* the second needs the first */
    bool narrows_a, narrows_b;     /* the operand comes without a form */
    tg_method method;
    int32_t run;
} tg_matmul_arguments;

extern const tg_kernel tg_kernel_matmul;
/* Multiplies NARROW_A, as rows, by NARROW_B, as panels; see kernels/narrow.h. K is not 0. A and B may be of
 * any real type, and lines with an infinite scale are multiplied from them in f32. So are, with
 * `skips_zeros`, the very sparse rows of an A that is not transposed, or with `mixes_rows` all of a very
 * sparse product. Under a transposed A, both forms were made with LIVE. TG_METHOD_BF16 needs
 * tg_isa_multiplies_bf16, and TG_METHOD_AMX needs AVX-512 and tg_amx_is_ready. */
extern const tg_kernel tg_kernel_matmul_narrow;
/* Enough for a block of at most these sizes, on any instruction set. */
int64_t tg_matmul_scratch_bytes(const tg_matmul_arguments *arguments, int64_t m, int64_t n, int64_t k);
/* Whether a transposed A, whose rows are `stride` apart, is better copied on a core with caches. */
bool tg_matmul_should_copy_a(int64_t stride, int64_t n, int64_t panel_width);

#endif
