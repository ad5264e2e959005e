/* One register block of the batch-reduce GEMM. This is a template for brgemm.c: with a constant `form` every
 * loop over rows and vectors unrolls, and the sums live in registers. */
#ifndef TG_KERNELS_SIMD_BRGEMM_BLOCK_H
#define TG_KERNELS_SIMD_BRGEMM_BLOCK_H

#include "kernels/simd/brgemm.h"
#include "kernels/simd/pairs.h"

enum {
    MAX_ROWS = 16,
    MAX_VECTORS = TG_BRGEMM_COLUMNS / VEC_LANES,
    LOOKAHEAD = 6, /* steps of k: enough to hide the second-level cache, and fewer than the first has ways */
    GROUP = 4      /* steps of k in one turn of the inner loop */
};

/* Which of A's strides is known to be 1, so that the other can be the only one held in registers. */
typedef enum a_layout { ANY_STRIDES, UNIT_K_STRIDE, UNIT_ROW_STRIDE } a_layout;

/* The last vector of a partial B may reach past the last column. A dense one has rows as long as the
 * block's, so that its steps are displacements: AVX2's block has few enough multiply-adds for its loads that
 * every other instruction counts, the more so beside another hardware thread. */
typedef enum b_layout { ANY_B, PARTIAL_B, DENSE_B } b_layout;

typedef struct block_form {
    int rows, vectors;
    a_layout layout;
    b_layout b;
    bool is_listed; /* the product has `rows` */
} block_form;

typedef struct stream_cursor {
    uintptr_t at, step;
} stream_cursor;

/* Where a block is, and the addresses that it prefetches: one after another, `ahead_step` bytes apart. */
typedef struct block_place {
    int64_t row, column;
    const int32_t *listed; /* the product's `rows` */
    uintptr_t ahead, ahead_step;
    /* It also fetches `streamed_rows` of the streams, each before a stretch of so many steps of k. All at
     * once they would fill the core's miss buffers, and a test in every turn of the inner loop would slow
     * that. */
    int64_t streamed_rows, stretch;
    stream_cursor *streams_end;
    stream_cursor streams[TG_MOST_STREAMS];
} block_place;

/* Fetches a row of each stream, if one is due. Returns the steps of the stretch, out of those left. */
TG_INLINE int64_t start_stretch(block_place *place, int64_t left) {
    if (place->streamed_rows == 0) return left;
    stream_cursor *stream = place->streams;
    do {
        TG_UNROLL
        for (uintptr_t at = 0; at < sizeof(float[TG_BRGEMM_COLUMNS]); at += TG_CACHE_LINE)
            vec_prefetch_far((const void *)(stream->at + at)); // NOLINT(performance-no-int-to-ptr)
        stream->at += stream->step;
    } while (++stream < place->streams_end);
    return --place->streamed_rows > 0 && place->stretch < left ? place->stretch : left;
}

typedef vec block_sums[MAX_ROWS][MAX_VECTORS];

/* Hides a value from the optimiser, which would otherwise derive more induction variables from it than there
 * are registers. */
#define OPAQUE(variable) __asm__("" : "+r"(variable))

#define FOR_EACH_ROW(form) TG_UNROLL for (int r = 0; r < (form).rows; r++)
#define FOR_EACH_VECTOR(form) TG_UNROLL for (int64_t v = 0; v < (form).vectors; v++)

TG_INLINE int prefetches_per_group(int vectors) {
    return vectors > 2 ? 2 : 1;
}

TG_INLINE bool is_partial(block_form form, int64_t v) {
    return form.b == PARTIAL_B && v == form.vectors - 1;
}

TG_INLINE vec load_part(block_form form, const float *from, int64_t v, int lanes) {
    from += v * VEC_LANES;
    return is_partial(form, v) ? vec_load_partial(from, lanes) : vec_load(from);
}

/* Adds the outer product of one column of A, at `offset` from each of `rows`, and one row of B. */
TG_INLINE void add_outer_product(block_form form, block_sums sums, const float *const *rows, int64_t offset,
                                 const float *b, int lanes) {
    vec columns[MAX_VECTORS];
    FOR_EACH_VECTOR(form) columns[v] = load_part(form, b, v, lanes);
    FOR_EACH_ROW(form) {
        const float *element = form.layout == UNIT_ROW_STRIDE ? rows[0] + r : rows[r] + offset;
        if (form.vectors == 1) {
            sums[r][0] = add_product_of_scalar(sums[r][0], element, columns[0]);
        } else {
            const vec factor = vec_broadcast(*element);
            FOR_EACH_VECTOR(form) sums[r][v] = add_product(sums[r][v], factor, columns[v]);
        }
    }
}

/* Moves along A. With any strides the row pointers stay and share an index, which costs one addition. With a
 * known stride the pointers move, unless the block is dense: Intel cores split an FMA in two if its operand
 * has an index. */
TG_INLINE void advance(block_form form, const float **rows, int64_t *offset, int64_t distance) {
    if (form.layout == ANY_STRIDES || (form.layout == UNIT_K_STRIDE && form.b == DENSE_B)) {
        *offset += distance;
        OPAQUE(*offset);
        return;
    }
    FOR_EACH_ROW(form) {
        if (r > 0 && form.layout == UNIT_ROW_STRIDE) continue;
        rows[r] += distance;
        OPAQUE(rows[r]);
    }
}

/* How far along k a block has come. */
typedef struct k_cursor {
    int64_t offset, k_stride, b_stride;
    const float *b;
    uintptr_t ahead;
} k_cursor;

TG_INLINE void add_turn(block_form form, block_sums sums, const float **rows, k_cursor *at,
                        uintptr_t ahead_step, int lanes) {
    TG_UNROLL
    for (int step = 0; step < GROUP; step++) {
        add_outer_product(form, sums, rows, at->offset + (form.layout == UNIT_K_STRIDE ? step : 0), at->b,
                          lanes);
        /* Each step down a column is a new cache line, too far away for the hardware to foresee. */
        if (form.layout == UNIT_ROW_STRIDE && form.vectors > 1)
            vec_prefetch(rows[0] + LOOKAHEAD * at->k_stride + form.rows - 1);
        if (form.layout != UNIT_K_STRIDE) advance(form, rows, &at->offset, at->k_stride);
        at->b += at->b_stride;
        if (form.b != DENSE_B || step == GROUP - 1) OPAQUE(at->b);
        if (form.vectors > 1 && step % (GROUP / prefetches_per_group(form.vectors)) == 0) {
            vec_prefetch_far((const void *)at->ahead); // NOLINT(performance-no-int-to-ptr)
            at->ahead += ahead_step;
        }
    }
    if (form.layout == UNIT_K_STRIDE) advance(form, rows, &at->offset, GROUP);
}

TG_INLINE void add_products(block_form form, block_sums sums, const tg_brgemm *gemm, block_place *place,
                            int lanes) {
    static const tg_brgemm_term only_term = {0, 0};
    const tg_brgemm_term *term = gemm->terms ? gemm->terms : &only_term;
    const tg_brgemm_term *end = term + (gemm->terms ? gemm->term_count : 1);
    const int64_t k_stride = form.layout == UNIT_K_STRIDE ? 1 : gemm->a_k_stride;
    const int64_t b_stride = form.b == DENSE_B ? (int64_t)form.vectors * VEC_LANES : gemm->b_stride;
    const float *rows[MAX_ROWS];
    FOR_EACH_ROW(form) {
        if (form.is_listed)
            rows[r] = gemm->a + place->listed[place->row + r] * gemm->a_row_stride;
        else
            rows[r] = r ? rows[r - 1] + gemm->a_row_stride : gemm->a + place->row * gemm->a_row_stride;
        if (form.layout != UNIT_ROW_STRIDE) OPAQUE(rows[r]);
    }
    k_cursor at = {.k_stride = k_stride, .b_stride = b_stride, .ahead = place->ahead};
    for (int64_t reached = 0; term < end; reached = term->a + gemm->k * k_stride, term++) {
        advance(form, rows, &at.offset, term->a - reached);
        at.b = gemm->b + term->b + place->column;
        for (int64_t left = gemm->k & -GROUP; left > 0;) {
            int64_t steps = form.vectors > 1 ? start_stretch(place, left) : left;
            left -= steps;
            do {
                add_turn(form, sums, rows, &at, place->ahead_step, lanes);
                OPAQUE(steps);
            } while ((steps -= GROUP) > 0);
        }
        for (int64_t left = gemm->k & (GROUP - 1); left > 0; left--) {
            OPAQUE(left);
            add_outer_product(form, sums, rows, at.offset, at.b, lanes);
            advance(form, rows, &at.offset, k_stride);
            at.b += b_stride;
        }
    }
}

typedef enum merge_kind { MERGE_REPLACE, MERGE_ADD, MERGE_GATE } merge_kind;

/* Merges the block's part of a matrix into the sums. */
TG_INLINE void merge(block_form form, block_sums sums, merge_kind kind, const float *matrix, int64_t stride,
                     const block_place *place, int lanes) {
    const float *from = matrix + place->row * stride + place->column;
    FOR_EACH_ROW(form) {
        if (form.is_listed) from = matrix + place->listed[place->row + r] * stride + place->column;
        FOR_EACH_VECTOR(form) {
            vec other = load_part(form, from, v, lanes);
            if (kind == MERGE_REPLACE) sums[r][v] = other;
            if (kind == MERGE_ADD) sums[r][v] += other;
            if (kind == MERGE_GATE)
                sums[r][v] = vec_select(vec_less_equal(other, vec_zero()), vec_zero(), sums[r][v]);
        }
        from += stride;
        OPAQUE(from);
    }
}

TG_INLINE int64_t row_at(block_form form, const block_place *place, int r) {
    return form.is_listed ? place->listed[place->row + r] : place->row + r;
}

#ifdef TG_PAIRS_WINOGRAD
#include "kernels/simd/brgemm_winograd.h"
#endif

#ifdef TG_PAIRS_F32
#include "kernels/simd/brgemm_paired.h"
#define SUMS_ARE_SCALED true
#else
#define SUMS_ARE_SCALED SUMS_ARE_INTEGERS
enum { STEPS_IN_A_TURN = GROUP };

TG_INLINE int64_t count_turns(const tg_brgemm *gemm) {
    return (gemm->terms ? gemm->term_count : 1) * (gemm->k / GROUP);
}

/* How many addresses a block of the full width prefetches. */
TG_INLINE int64_t prefetch_slots(const tg_brgemm *gemm) {
    return count_turns(gemm) * prefetches_per_group(MAX_VECTORS);
}
#endif

/* Integer sums meet C only at the end, when a miss would have nothing to hide behind. */
TG_INLINE void prefetch_c(block_form form, const tg_brgemm *gemm, const block_place *place) {
    FOR_EACH_ROW(form) {
        const float *row = gemm->c + row_at(form, place, r) * gemm->c_stride + place->column;
        FOR_EACH_VECTOR(form) vec_prefetch(row + v * VEC_LANES);
    }
}

/* The two scales are applied in turn, since their product could underflow. With paired terms, a row's cross
 * term follows its scale. */
TG_INLINE void scale_sums(block_form form, block_sums sums, const tg_brgemm *gemm, const block_place *place,
                          bool accumulates, int lanes) {
    FOR_EACH_ROW(form) {
        const int64_t row = row_at(form, place, r);
        const float *scale = gemm->a_scales + (SUMS_ARE_INTEGERS ? row : place->row + r) * gemm->a_row_stride;
        const vec of_row = vec_broadcast(*scale);
        FOR_EACH_VECTOR(form) {
            const vec sum = SUMS_ARE_INTEGERS ? vec_from_ivec(vec_bits(sums[r][v])) * of_row
                                              : vec_fma(sums[r][v], of_row, vec_broadcast(scale[1]));
            const vec of_columns = load_part(form, gemm->b_scales + place->column, v, lanes);
            const float *c = gemm->c + row * gemm->c_stride + place->column;
            sums[r][v] =
                accumulates ? vec_fma(sum, of_columns, load_part(form, c, v, lanes)) : sum * of_columns;
        }
    }
}

TG_INLINE void apply_epilogue(block_form form, block_sums sums, const tg_epilogue *epilogue,
                              const block_place *place, int lanes) {
    if (epilogue->bias) merge(form, sums, MERGE_ADD, epilogue->bias, 0, place, lanes);
    if (epilogue->residual)
        merge(form, sums, MERGE_ADD, epilogue->residual, epilogue->residual_stride, place, lanes);
    if (epilogue->relu) {
        FOR_EACH_ROW(form) {
            FOR_EACH_VECTOR(form) sums[r][v] = vec_max(vec_zero(), sums[r][v]);
        }
    }
    if (epilogue->gate) merge(form, sums, MERGE_GATE, epilogue->gate, epilogue->gate_stride, place, lanes);
}

TG_INLINE void compute_block(block_form form, const tg_brgemm *gemm, block_place *place) {
    const int64_t left = gemm->n - place->column - (int64_t)(form.vectors - 1) * VEC_LANES;
    const int lanes = form.b == PARTIAL_B && left < VEC_LANES ? (int)left : VEC_LANES;
    block_sums sums;
    FOR_EACH_ROW(form) {
        FOR_EACH_VECTOR(form) sums[r][v] = vec_zero();
    }
    if (SUMS_ARE_INTEGERS && place->streamed_rows == 0) prefetch_c(form, gemm, place);
    if (gemm->accumulate && !SUMS_ARE_SCALED)
        merge(form, sums, MERGE_REPLACE, gemm->c, gemm->c_stride, place, lanes);
#ifdef TG_PAIRS_WINOGRAD
    add_products_by_winograd(form, sums, gemm, place);
#elif defined(TG_PAIRS_F32)
    add_paired_products(form, sums, gemm, place);
#else
    add_products(form, sums, gemm, place, lanes);
#endif
    if (SUMS_ARE_SCALED && gemm->accumulate)
        scale_sums(form, sums, gemm, place, true, lanes);
    else if (SUMS_ARE_SCALED)
        scale_sums(form, sums, gemm, place, false, lanes);
    if (gemm->epilogue) apply_epilogue(form, sums, gemm->epilogue, place, lanes);
    const int64_t stride = gemm->c_stride;
    float *to = gemm->c + place->row * stride + place->column;
    FOR_EACH_ROW(form) {
        if (form.is_listed) to = gemm->c + place->listed[place->row + r] * stride + place->column;
        FOR_EACH_VECTOR(form) {
            if (is_partial(form, v))
                vec_store_partial(to + v * VEC_LANES, sums[r][v], lanes);
            else
                vec_store(to + v * VEC_LANES, sums[r][v]);
        }
        to += stride;
        OPAQUE(to);
    }
}

#endif
