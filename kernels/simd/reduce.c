/* One walk visits the results, and for each a second walk visits its terms. When the last dimension is kept,
 * a lane is a result; when it is reduced, lanes share a result and are folded at the end. */
#include "kernels/reduce.h"

#include "kernels/rows.h"
#include "kernels/simd/math.h"
#include "kernels/simd/row_runs.h"

typedef enum fold { SUM, SUM_OF_SQUARES, LARGEST, SMALLEST } fold;

/* Enough independent additions to hide their latency, in registers on every instruction set. */
enum { STRIP_VECTORS = 8, ROW_VECTORS = 4, ROW_STRIDE = ROW_VECTORS * VEC_LANES, SHORT_ROW = 8 * VEC_LANES };

TG_INLINE bool is_sum(fold kind) {
    return kind == SUM || kind == SUM_OF_SQUARES;
}

/* -0 rather than 0, since adding it changes nothing at all. */
TG_INLINE float identity(fold kind) {
    return is_sum(kind) ? -0.0F : kind == LARGEST ? -INFINITY : INFINITY;
}

TG_INLINE vec combine(fold kind, vec a, vec b) {
    return is_sum(kind) ? a + b : kind == LARGEST ? vec_maximum(a, b) : vec_minimum(a, b);
}

TG_INLINE vec take(fold kind, vec so_far, vec term) {
    return kind == SUM_OF_SQUARES ? vec_fma(term, term, so_far) : combine(kind, so_far, term);
}

/* Reduces `vectors` vectors of adjacent columns, each of `lanes` lanes. */
TG_INLINE void reduce_strip(fold kind, const float *x, tg_rows *terms, float *result, int vectors,
                            int lanes) {
    vec run[STRIP_VECTORS];
    wide_vec earlier[STRIP_VECTORS];
    bool has_earlier = false;
    int64_t room = TG_SUM_RUN;
#pragma GCC unroll 8
    for (int v = 0; v < vectors; v++) run[v] = vec_broadcast(identity(kind));
    do {
        for (int64_t r = 0; r < terms->height; r++) {
            if (is_sum(kind) && __builtin_expect(room-- == 0, 0)) {
#pragma GCC unroll 8
                for (int v = 0; v < vectors; v++) {
                    wide_vec finished = VEC_WIDEN(run[v]);
                    earlier[v] = has_earlier ? earlier[v] + finished : finished;
                    run[v] = vec_broadcast(identity(kind));
                }
                has_earlier = true;
                room = TG_SUM_RUN - 1;
            }
            const float *row = x + tg_row_offset(terms, 0, r);
#pragma GCC unroll 8
            for (int64_t v = 0; v < vectors; v++)
                run[v] = take(kind, run[v], vec_load_lanes(row + v * VEC_LANES, lanes));
        }
    } while (tg_rows_next(terms));
#pragma GCC unroll 8
    for (int64_t v = 0; v < vectors; v++) {
        if (has_earlier) run[v] = VEC_NARROW(earlier[v] + VEC_WIDEN(run[v]));
        vec_store_lanes(result + v * VEC_LANES, run[v], lanes);
    }
}

TG_INLINE void reduce_columns(fold kind, const float *x, tg_rows *terms, float *result, int64_t length) {
    const int64_t lanes = VEC_LANES;
    int64_t i = 0;
    for (; length - i >= STRIP_VECTORS * lanes; i += STRIP_VECTORS * lanes)
        reduce_strip(kind, x + i, terms, result + i, STRIP_VECTORS, VEC_LANES);
    if (length - i >= 4 * lanes) {
        reduce_strip(kind, x + i, terms, result + i, 4, VEC_LANES);
        i += 4 * lanes;
    }
    if (length - i >= 2 * lanes) {
        reduce_strip(kind, x + i, terms, result + i, 2, VEC_LANES);
        i += 2 * lanes;
    }
    for (; i < length; i += lanes)
        reduce_strip(kind, x + i, terms, result + i, 1, (int)(length - i < lanes ? length - i : lanes));
}

TG_INLINE float fold_lanes(fold kind, vec all) {
    if (is_sum(kind)) return vec_reduce_sum(all);
    if (mask_any(vec_is_nan(all))) return NAN;
    return kind == LARGEST ? vec_reduce_max(all) : -vec_reduce_max(-all);
}

/* Each of `count` results has one short row of terms, as in pooling. */
TG_INLINE void reduce_short_rows(fold kind, const float *x, int64_t pitch, int64_t length, float *result,
                                 int64_t result_pitch, int64_t count) {
    for (int64_t r = 0; r < count; r++) {
        vec run = vec_broadcast(identity(kind));
        VEC_FOR_EACH(i, lanes, length, {
            run = take(kind, run,
                       vec_keep_lanes(vec_load_lanes(x + r * pitch + i, lanes), lanes, identity(kind)));
        });
        result[r * result_pitch] = fold_lanes(kind, run);
    }
}

/* Folds the accumulators into one value, and clears them. */
TG_INLINE float drain(fold kind, vec run[ROW_VECTORS]) {
    vec all = combine(kind, combine(kind, run[0], run[1]), combine(kind, run[2], run[3]));
    run[0] = run[1] = run[2] = run[3] = vec_broadcast(identity(kind));
    return fold_lanes(kind, all);
}

TG_INLINE float reduce_rows(fold kind, const float *x, tg_rows *terms) {
    const vec start = vec_broadcast(identity(kind));
    vec run[ROW_VECTORS] = {start, start, start, start};
    double earlier = -0.0;
    int64_t depth = 0; /* no accumulator has taken more terms than this */
    do {
        for (int64_t r = 0; r < terms->height; r++) {
            const float *row = x + tg_row_offset(terms, 0, r);
            int64_t left = terms->length;
            for (;; left -= ROW_STRIDE, row += ROW_STRIDE, depth++) {
                if (is_sum(kind) && __builtin_expect(depth >= TG_SUM_RUN, 0)) {
                    earlier += drain(kind, run);
                    depth = 0;
                }
                if (left < ROW_STRIDE) break;
                TG_UNROLL
                for (int64_t v = 0; v < ROW_VECTORS; v++)
                    run[v] = take(kind, run[v], vec_load(row + v * VEC_LANES));
            }
            TG_UNROLL
            for (int64_t v = 0; v < ROW_VECTORS; v++) {
                if (left <= v * VEC_LANES) continue;
                int lanes = (int)(left - v * VEC_LANES < VEC_LANES ? left - v * VEC_LANES : VEC_LANES);
                vec term = vec_load_lanes(row + v * VEC_LANES, lanes);
                run[v] = take(kind, run[v], vec_keep_lanes(term, lanes, identity(kind)));
            }
            depth++;
        }
    } while (tg_rows_next(terms));
    return is_sum(kind) ? (float)(earlier + drain(kind, run)) : drain(kind, run);
}

TG_INLINE tg_fault reduce(fold kind, const tg_view *const *views) {
    tg_rows terms;
    tg_rows results;
    bool has_terms = tg_rows_begin_terms(&terms, views);
    /* Only sizes decide this, so the order of arithmetic does not depend on strides. */
    bool has_short_rows = has_terms && terms.height == 1 && terms.length > 1 && terms.length <= SHORT_ROW;
    for (bool more = tg_rows_begin(&results, views, 2, views[1]->size, TG_ROWS_MERGED); more;
         more = tg_rows_next(&results)) {
        if (has_short_rows && results.length == 1) {
            reduce_short_rows(kind, tg_row(&results, 0, 0), tg_row_pitch(&results, 0), terms.length,
                              tg_row(&results, 1, 0), tg_row_pitch(&results, 1), results.height);
            continue;
        }
        for (int64_t r = 0; r < results.height; r++) {
            float *result = tg_row(&results, 1, r);
            if (!has_terms)
                for (int64_t i = 0; i < results.length; i++) result[i] = is_sum(kind) ? 0.0F : identity(kind);
            else if (terms.length == 1)
                reduce_columns(kind, tg_row(&results, 0, r), &terms, result, results.length);
            else
                for (int64_t i = 0; i < results.length; i++)
                    result[i] =
                        reduce_rows(kind, tg_row(&results, 0, r) + i * tg_row_step(&results, 0), &terms);
        }
    }
    return NULL;
}

TG_KERNEL(sum) {
    const tg_view *x = vertex->operands[0];
    const tg_view *result = vertex->operands[1];
    const tg_view run = x->rank == result->rank ? *x : tg_row_run(x, result->rank, result->size[0]);
    return reduce(SUM, (const tg_view *[]){&run, result});
}

TG_KERNEL(sum_of_squares) {
    return reduce(SUM_OF_SQUARES, vertex->operands);
}

TG_KERNEL(largest) {
    return reduce(LARGEST, vertex->operands);
}

TG_KERNEL(smallest) {
    return reduce(SMALLEST, vertex->operands);
}
