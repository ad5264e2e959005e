/* The matrix product. B is cut into slabs, one register block wide, and all rows of A pass over each slab
 * while the next is prefetched. Slabs go across N before they go down K, so that a strip of A is reused from
 * cache; only with copy_a is that strip copied. Where the cuts fall does not change the result's bits: see
 * brgemm.h. */
#include "kernels/matmul.h"

#include "kernels/simd/matmul_paired.h"
#include "kernels/simd/matmul_rows.h"
#include "kernels/simd/matmul_sparse.h"

_Static_assert((int)TG_BRGEMM_COLUMNS <= (int)TG_MATMUL_SLAB_COLUMNS, "a slab must fit its scratch");

enum {
    DEPTH = TG_MATMUL_SLAB_DEPTH,
    /* AVX2's register block is so short that its start and end show, and it can stream B from the
     * second-level cache. So it goes deeper along rows of A. */
    DEPTH_ALONG_ROWS = VEC_LANES == 8 ? 4 * DEPTH : DEPTH,
    LEAST_DEPTH = 64,
    COPIED_DEPTH = TG_MATMUL_SLAB_FLOATS / TG_BRGEMM_COLUMNS,
    /* Addresses a power of two apart share the sets of a second-level cache, which then keeps only so many
     * that they span about this. */
    CACHE_SPAN_FLOATS = 128 * 1024,
    /* A smaller C would notice the listing of its streams. */
    FEWEST_STREAMED = 1024,
    PIECES_OF_A = TG_MOST_STREAMS - 3 - TG_MOST_UPCOMING /* beside C, a residual and a gate */
};

TG_INLINE int64_t depth_at(const product *p, int64_t k) {
    const int64_t left = p->k - k;
    if (left <= LEAST_DEPTH) return left;
    int64_t most = p->arguments->transpose_a ? DEPTH : DEPTH_ALONG_ROWS;
    if (tg_matmul_copies_b(p->arguments, p->m)) most = tg_min(most, COPIED_DEPTH);
    if (p->arguments->copy_a)
        most = tg_min(most, TG_MATMUL_STRIP_DEPTH);
    else if (p->arguments->transpose_a && p->a.stride > 0)
        most =
            tg_clamp((int64_t)CACHE_SPAN_FLOATS >> __builtin_ctzll((uint64_t)p->a.stride), LEAST_DEPTH, most);
    /* A shallow last slab would not repay loading and storing C, so the last two share what is left. */
    return left <= most ? left : tg_min(most, tg_round_up((left + 1) / 2, TG_MATMUL_SLAB_ALIGNMENT));
}

TG_INLINE slab slab_at(const product *p, int64_t k, int64_t n) {
    return (slab){k, n, depth_at(p, k), slab_width(p, n)};
}

/* After the last slab comes one of no width. */
TG_INLINE slab slab_after(const product *p, slab now) {
    if (now.n + now.width < p->n) return slab_at(p, now.k, now.n + now.width);
    return now.k + now.depth < p->k ? slab_at(p, now.k + now.depth, 0) : (slab){0};
}

/* Lists what the next slab will be the first to touch. Returns the count. */
static int list_prefetches(const product *p, slab part, slab next, tg_prefetch regions[MOST_PREFETCHES]) {
    int count = 0;
    if (next.width > 0 && next.depth > 0) regions[count++] = memory_of(p, next);
    if (p->arguments->copy_a && part.k + part.depth < p->k) {
        /* Each slab fetches its share of the next strip of A. */
        const int64_t k = part.k + part.depth;
        const int64_t depth = depth_at(p, k);
        const int64_t begin = quick_divide(depth * part.n, p->n);
        const int64_t end = quick_divide(depth * (part.n + part.width), p->n);
        if (begin < end) regions[count++] = terms_of(p, &p->a, (slab){k + begin, 0, end - begin, 0}, 0, p->m);
    }
    return count;
}

/* The first slab across N is also the first to touch its terms of A. A row that is too long to list is left
 * to the hardware, which a partly fetched one would only confuse. */
static int list_streams(const product *p, slab part, slab next, tg_stream streams[TG_MOST_STREAMS]) {
    if (p->m * p->n < FEWEST_STREAMED) return 0;
    int count = list_streams_like_c(p, part, (next_call){0, next}, streams);
    if (part.n > 0 || p->arguments->transpose_a || part.depth > PIECES_OF_A * TG_BRGEMM_COLUMNS) return count;
    for (int64_t k = 0; k < part.depth; k += TG_BRGEMM_COLUMNS)
        streams[count++] =
            (tg_stream){element_at(&p->a, 0, part.k + k), p->a.stride, next.k > part.k ? part.depth : 0};
    return count;
}

/* Under a transposed A of few rows, a slab's product is too short to prefetch the next, whose copy would wait
 * for memory with nothing else to do. Rows of B that are close together stay in cache without one. */
TG_INLINE bool reads_b_in_place(const product *p) {
    enum { MOST_ROWS = 48, FAR_STRIDE = 256 };
    return p->arguments->transpose_a && !p->arguments->transpose_b && !p->terms && p->m <= MOST_ROWS &&
           p->b.stride < FAR_STRIDE;
}

TG_INLINE void multiply_slab(const product *p, slab part, slab next) {
    const bool transpose_a = p->arguments->transpose_a;
    const bool copies = tg_matmul_copies_b(p->arguments, p->m) && !reads_b_in_place(p);
    const int64_t b_stride = copies ? tg_round_up(part.width, TG_MATMUL_SLAB_ALIGNMENT) : p->b.stride;
    float *copy_of_b = p->scratch;
    if (p->arguments->copy_a && p->k > 0) copy_of_b += tg_matmul_strip_floats(p->arguments, p->m, p->k);
    if (copies && part.depth > 0) copy_slab(p, part, copy_of_b, b_stride);
    const float *a = (const float *)p->a.data + part.k * (transpose_a ? p->a.stride : 1);
    int64_t a_stride = p->a.stride;
    if (p->arguments->copy_a) {
        a_stride = tg_matmul_strip_stride(p->m);
        if (part.n == 0) copy_terms(p, &p->a, (slab){part.k, 0, part.depth, p->m}, p->scratch, a_stride);
        a = p->scratch;
    }
    const tg_epilogue epilogue = epilogue_at(p, 0, part.n);
    tg_prefetch regions[MOST_PREFETCHES];
    const int region_count = list_prefetches(p, part, next, regions);
    tg_stream streams[TG_MOST_STREAMS];
    tg_brgemm gemm = {
        .m = p->rows ? p->live_count : p->m,
        .rows = p->rows,
        .n = part.width,
        .k = part.depth,
        .a = a,
        .a_row_stride = transpose_a ? 1 : a_stride,
        .a_k_stride = transpose_a ? a_stride : 1,
        .b = copies ? copy_of_b : element_at(&p->b, part.k, part.n),
        .b_stride = b_stride,
        .c = element_at(&p->c, 0, part.n),
        .c_stride = p->c.stride,
        .accumulate = part.k > 0,
        .epilogue = part.k + part.depth == p->k ? &epilogue : NULL,
        .prefetches = regions,
        .prefetch_count = region_count,
        .streams = streams,
        .stream_count = list_streams(p, part, next, streams),
    };
    tg_brgemm_run(&gemm);
    finish_dead_rows(p, &gemm);
}

static void multiply(const product *p) {
    for (slab part = slab_at(p, 0, 0); part.width > 0;) {
        const slab next = slab_after(p, part);
        multiply_slab(p, part, next);
        part = next;
    }
}

static __attribute__((noinline)) void multiply_with_short_cuts(const product *given) {
    /* With fewer left out than this, those of a ReLU's zeros may be worth more. */
    const double many = 0.25;
    product p = *given;
    tg_matmul_arguments arguments = *given->arguments;
    p.arguments = &arguments;
    p.scratch += tg_matmul_list_floats(&arguments, p.m, p.k);
    product listed = p;
    const double left_out = arguments.skips_rows ? tg_list_live_rows(&listed, (int32_t *)given->scratch) : 0;
    p.live = NULL; /* few rows are dead */
    if (left_out < many && arguments.skips_zeros && tg_multiply_sparse(&p, 1)) return;
    arguments.copy_a |= listed.terms != NULL;
    if (arguments.copy_a)
        for_each_strip(&listed, TG_MATMUL_STRIP_ROWS, multiply);
    else
        multiply(&listed);
}

/* A tiny product would spend much of its time on the copies that the short cuts need. */
static void multiply_whole(const product *p) {
    const tg_matmul_arguments *arguments = p->arguments;
    if (arguments->pairs_terms && tg_multiply_paired(p)) return;
    (arguments->skips_rows || arguments->skips_zeros || arguments->copy_a ? multiply_with_short_cuts
                                                                          : multiply)(p);
}

TG_KERNEL(matmul) {
    return for_each_product(vertex, multiply_whole);
}
