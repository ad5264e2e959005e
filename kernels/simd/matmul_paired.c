/* For each run, a strip of rows is scaled into scratch, and goes over one scaled slab after another. */
#include "kernels/simd/matmul_paired.h"

#include <math.h>

#include "kernels/matmul_paired.h"
#include "kernels/simd/math.h"

#ifdef TG_BUILD_AVX512

enum {
    WIDTH = TG_PAIRED_COLUMNS,
    VECTORS = WIDTH / VEC_LANES,
    THIRD = TG_PAIRED_THIRD,
    THIRD_VECTORS = THIRD / VEC_LANES,
    RUN_VECTORS = 3 * THIRD_VECTORS,
    SHORTEST_RUN = TG_PAIRED_RUN / 2, /* that repays its scaling */
    GROUP_ROWS = VEC_LANES / 2
};

#define FOR_EACH(index, count) TG_UNROLL for (int64_t index = 0; (index) < (count); (index)++)

typedef struct row_list {
    int64_t count;
    int32_t rows[TG_PAIRED_STRIP_ROWS + 2 * GROUP_ROWS];
} row_list;

typedef struct strip {
    product p;
    product next; /* of no rows after the last */
    float *scaled_a, *scaled_b;
    float usual;        /* sum of squares, to which runs are scaled */
    float least_weight; /* that a term needs in some column: about a quarter of a usual one */
    row_list live, dead;
    row_list paired, plain; /* the live ones, in the present run */
} strip;

/* Of a run's sum of squares. Within these limits neither it nor a scaled sum leaves f32's range. */
TG_INLINE vmask can_be_scaled(vec squares) {
    return mask_and(vec_above(squares, 0x1p-100F), vec_below(squares, 0x1p100F));
}

/* The power of two that, as a divisor, brings a sum of squares within a factor of two of the usual one. */
TG_INLINE vec scale_of(vec squares, float usual) {
    return vec_from_bits(((vec_bits(squares * (2 / usual)) + (127U << 23)) >> 1) & (255U << 23));
}

TG_INLINE vec inverse_of(vec power_of_two) {
    return vec_from_bits((254U << 23) - vec_bits(power_of_two));
}

/* Lane i is the sum of the lanes of vector i, which are added in the same order for every i. */
TG_INLINE vec sum_each(vec parts[VEC_LANES]) {
    FOR_EACH(i, 8)
    parts[i] = _mm512_unpacklo_ps(parts[2 * i], parts[2 * i + 1]) +
               _mm512_unpackhi_ps(parts[2 * i], parts[2 * i + 1]);
    FOR_EACH(i, 4)
    parts[i] = _mm512_shuffle_ps(parts[2 * i], parts[2 * i + 1], 0x44) +
               _mm512_shuffle_ps(parts[2 * i], parts[2 * i + 1], 0xee);
    FOR_EACH(i, 3)
    parts[4 + i] = _mm512_shuffle_f32x4(parts[2 * i], parts[2 * i + 1], 0x88) +
                   _mm512_shuffle_f32x4(parts[2 * i], parts[2 * i + 1], 0xdd);
    return parts[6];
}

/* The terms in each third of a run, with the padding. */
TG_INLINE int64_t third_of(int64_t depth) {
    return tg_round_up(tg_ceil_div(depth, 3), TG_PAIRED_STEPS);
}

/* Where the vectors of a row's run start, and which of their lanes are not padding. */
typedef struct run_form {
    int64_t starts[RUN_VECTORS];
    vmask masks[RUN_VECTORS];
} run_form;

TG_INLINE run_form form_of_run(int64_t depth) {
    const int64_t third = third_of(depth);
    run_form form;
    FOR_EACH(v, RUN_VECTORS) {
        const int64_t t = v / THIRD_VECTORS, end = tg_min((t + 1) * third, depth);
        form.starts[v] = tg_min(t * third + v % THIRD_VECTORS * VEC_LANES, end);
        form.masks[v] = mask_first((int)tg_min(end - form.starts[v], VEC_LANES));
    }
    return form;
}

TG_INLINE vec load_terms(const run_form *form, const float *row, int64_t v) {
    return _mm512_maskz_loadu_ps(form->masks[v], row + form->starts[v]);
}

/* Scales a group of live rows from number `begin` on. One sum across lanes serves them all. */
TG_INLINE void scale_group(strip *self, const run_form *form, const float *first, int64_t begin) {
    const int64_t stride = self->p.a.stride, count = tg_min(GROUP_ROWS, self->live.count - begin);
    const int32_t *rows = self->live.rows + begin;
    vec parts[VEC_LANES]; /* of each row's squares, and of its cross term */
    FOR_EACH(i, GROUP_ROWS) {
        const float *from = first + rows[i] * stride, *ahead = first + rows[i + GROUP_ROWS] * stride;
        vec terms[RUN_VECTORS];
        FOR_EACH(v, RUN_VECTORS) {
            vec_prefetch(ahead + form->starts[v]);
            terms[v] = load_terms(form, from, v);
            parts[2 * i] = v ? vec_fma(terms[v], terms[v], parts[2 * i]) : terms[v] * terms[v];
        }
        parts[2 * i + 1] = terms[0] * terms[THIRD_VECTORS];
        FOR_EACH(v, THIRD_VECTORS - 1)
        parts[2 * i + 1] = vec_fma(terms[v + 1], terms[v + 1 + THIRD_VECTORS], parts[2 * i + 1]);
    }
    const vec sums = sum_each(parts), squares = _mm512_moveldup_ps(sums);
    const vec scales = scale_of(squares, self->usual);
    const uint32_t scalable = mask_bits(can_be_scaled(squares));
    float inverses[VEC_LANES], endings[VEC_LANES];
    vec_store(inverses, inverse_of(scales));
    vec_store(endings, vec_select(0x5555, scales, -sums * inverse_of(scales)));
    int64_t paired = self->paired.count;
    for (int64_t i = 0; i < count; i++) {
        if (!(scalable >> 2 * i & 1)) {
            self->plain.rows[self->plain.count++] = rows[i];
            continue;
        }
        const float *from = first + rows[i] * stride;
        float *to = self->scaled_a + paired * TG_PAIRED_ROW_FLOATS;
        FOR_EACH(v, RUN_VECTORS) vec_store(to + v * VEC_LANES, load_terms(form, from, v) * inverses[2 * i]);
        memcpy(to + TG_PAIRED_RUN, endings + 2 * i, sizeof(float[2]));
        self->paired.rows[paired++] = rows[i];
    }
    self->paired.count = paired;
}

static void scale_rows(strip *self, slab part) {
    const float *first = element_at(&self->p.a, 0, part.k);
    const run_form whole = form_of_run(TG_PAIRED_RUN), shorter = form_of_run(part.depth);
    self->paired.count = self->plain.count = 0;
    if (part.depth < SHORTEST_RUN) return;
    for (int64_t i = 0; i < self->live.count; i += GROUP_ROWS) {
        if (part.depth == TG_PAIRED_RUN)
            scale_group(self, &whole, first, i);
        else
            scale_group(self, &shorter, first, i);
    }
}

/* A term whose weights are all small may meet large values of A, which would set their row's scale and yet
 * add little to its sums. */
TG_INLINE bool has_weight_above(const vec weights[VECTORS], float least) {
    FOR_EACH(v, VECTORS)
    if (__builtin_expect(mask_any(vec_above(vec_abs(weights[v]), least)), true)) return true;
    return false;
}

typedef struct slab_sums {
    vec squares[VECTORS], cross[VECTORS];
    bool has_small_term;
} slab_sums;

TG_INLINE void add_term(slab_sums *sums, const float *from, float least, vec out_weights[VECTORS]) {
    FOR_EACH(v, VECTORS) {
        out_weights[v] = vec_load(from + v * VEC_LANES);
        sums->squares[v] = vec_fma(out_weights[v], out_weights[v], sums->squares[v]);
    }
    if (!has_weight_above(out_weights, least)) sums->has_small_term = true;
}

TG_INLINE slab_sums sum_slab(const float *from, int64_t stride, int64_t depth, float least) {
    const int64_t third = third_of(depth);
    slab_sums sums = {0};
    for (int64_t k = 0; k < third; k++) {
        vec left[VECTORS], right[VECTORS];
        add_term(&sums, from + k * stride, least, left);
        add_term(&sums, from + (k + third) * stride, least, right);
        FOR_EACH(v, VECTORS) sums.cross[v] = vec_fma(left[v], right[v], sums.cross[v]);
        if (k + 2 * third < depth) add_term(&sums, from + (k + 2 * third) * stride, least, left);
    }
    return sums;
}

/* About the geometric mean of the columns' sums of squares. An extreme one could take a scale out of range.
 */
static float usual_squares(const product *p, slab part) {
    if (part.width != WIDTH || part.depth < SHORTEST_RUN) return 1;
    const slab_sums sums = sum_slab(element_at(&p->b, part.k, part.n), p->b.stride, part.depth, 0);
    vec logarithms = vec_zero();
    FOR_EACH(v, VECTORS) logarithms += vec_from_ivec(vec_bits(sums.squares[v]) >> 8);
    const float mean =
        vec_from_bits(ivec_from_vec(vec_broadcast(vec_reduce_sum(logarithms) / WIDTH)) << 8)[0];
    return mean > 0x1p-24F && mean < 0x1p24F ? mean : 1;
}

/* Scales a slab into scratch, in whole thirds. Returns NULL if it has a small term. */
static const float *copy_scaled(const strip *self, slab part) {
    const float *from = element_at(&self->p.b, part.k, part.n);
    const int64_t stride = self->p.b.stride, third = third_of(part.depth);
    const float least = self->least_weight;
    float *copy = self->scaled_b + 2 * WIDTH;
    vec inverses[VECTORS];
    FOR_EACH(v, VECTORS) inverses[v] = inverse_of(vec_load(self->scaled_b + v * VEC_LANES));
    for (int64_t t = 0, k = 0; t < 3; t++) {
        for (float *to = copy + t * THIRD * WIDTH; k < (t + 1) * third; k++, to += WIDTH) {
            vec weights[VECTORS] = {0};
            if (k < part.depth) {
                FOR_EACH(v, VECTORS) weights[v] = vec_load(from + k * stride + v * VEC_LANES) * inverses[v];
                if (!has_weight_above(weights, least)) return NULL;
            }
            FOR_EACH(v, VECTORS) vec_store(to + v * VEC_LANES, weights[v]);
        }
    }
    return copy;
}

/* Returns the slab's scaled terms, or NULL if it may not be multiplied in pairs. */
static const float *scale_slab(const strip *self, slab part) {
    if (part.width != WIDTH) return NULL;
    const float *from = element_at(&self->p.b, part.k, part.n);
    const slab_sums sums = sum_slab(from, self->p.b.stride, part.depth, self->least_weight);
    bool is_usual = true;
    FOR_EACH(v, VECTORS) {
        if (mask_any(mask_not(can_be_scaled(sums.squares[v])))) return NULL;
        is_usual &= !mask_any(vec_below(sums.squares[v], self->usual / 4) |
                              vec_above(sums.squares[v], self->usual * 4));
    }
    FOR_EACH(v, VECTORS) {
        const vec scale = is_usual ? vec_broadcast(1) : scale_of(sums.squares[v], self->usual);
        vec_store(self->scaled_b + v * VEC_LANES, scale);
        vec_store(self->scaled_b + WIDTH + v * VEC_LANES,
                  -sums.cross[v] * inverse_of(scale) * inverse_of(scale));
    }
    const bool serves_as_it_is =
        is_usual && !sums.has_small_term && self->p.b.stride == WIDTH && part.depth == TG_PAIRED_RUN;
    return serves_as_it_is ? from : copy_scaled(self, part);
}

static slab slab_at(const product *p, int64_t k, int64_t n) {
    return (slab){k, n, tg_min(p->k - k, TG_PAIRED_RUN), slab_width(p, n)};
}

/* The first slab of the next run, which may be the next strip's. After the last comes one of no width. */
static slab next_run(const strip *self, slab part) {
    if (part.k + part.depth < self->p.k) return slab_at(&self->p, part.k + part.depth, 0);
    return self->next.m > 0 ? slab_at(&self->p, 0, 0) : (slab){0};
}

static next_call call_after(const strip *self, slab part) {
    const product *p = &self->p;
    if (part.n + part.width < p->n) return (next_call){0, slab_at(p, part.k, part.n + part.width)};
    const slab run = next_run(self, part);
    return (next_call){run.k > 0 ? 0 : p->m, run};
}

/* The last two slabs across N also fetch the next run of A. */
static int list_streams(const strip *self, slab part, next_call next, tg_stream streams[TG_MOST_STREAMS]) {
    const product *p = &self->p;
    int count = list_streams_like_c(p, part, next, streams);
    const slab run = next_run(self, part);
    const int64_t skipped = part.n + part.width == p->n ? WIDTH : 0;
    if (part.n + 2 * WIDTH >= p->n && skipped < run.depth)
        streams[count++] =
            (tg_stream){element_at(run.k > 0 ? &p->a : &self->next.a, 0, run.k + skipped), p->a.stride, 0};
    return count;
}

static void run_on(const product *p, const row_list *list, tg_brgemm *gemm, void (*run)(const tg_brgemm *)) {
    if (list->count == 0) return;
    gemm->m = list->count;
    gemm->rows = list->count < p->m ? list->rows : NULL;
    run(gemm);
    gemm->prefetch_count = gemm->stream_count = 0;
}

static void multiply_slab(const strip *self, slab part) {
    const product *p = &self->p;
    const tg_epilogue epilogue = epilogue_at(p, 0, part.n);
    tg_stream streams[TG_MOST_STREAMS];
    const next_call next = call_after(self, part);
    const tg_prefetch next_slab = next.part.width > 0 ? memory_of(p, next.part) : (tg_prefetch){0};
    const float *scaled = self->paired.count > 0 ? scale_slab(self, part) : NULL;
    tg_brgemm gemm = {.n = part.width,
                      .k = third_of(part.depth),
                      .a = self->scaled_a,
                      .a_row_stride = TG_PAIRED_ROW_FLOATS,
                      .a_k_stride = 1,
                      .b = scaled,
                      .b_stride = WIDTH,
                      .c = element_at(&p->c, 0, part.n),
                      .c_stride = p->c.stride,
                      .accumulate = part.k > 0,
                      .epilogue = part.k + part.depth == p->k ? &epilogue : NULL,
                      .prefetches = &next_slab,
                      .prefetch_count = 1,
                      .streams = streams,
                      .stream_count = list_streams(self, part, next, streams),
                      .a_scales = self->scaled_a + TG_PAIRED_RUN,
                      .b_scales = self->scaled_b};
    if (scaled) run_on(p, &self->paired, &gemm, TG_SIMD(tg_brgemm_run_paired));
    gemm.k = part.depth;
    gemm.a = element_at(&p->a, 0, part.k);
    gemm.a_row_stride = p->a.stride;
    gemm.b = element_at(&p->b, part.k, part.n);
    gemm.b_stride = p->b.stride;
    run_on(p, scaled ? &self->plain : &self->live, &gemm, tg_brgemm_run);
    /* Dead rows are the epilogue of no terms. */
    gemm.k = 0;
    gemm.accumulate = false;
    if (gemm.epilogue) run_on(p, &self->dead, &gemm, tg_brgemm_run);
}

static void multiply_strip(strip *self, const float *live) {
    const product *p = &self->p;
    self->live.count = self->dead.count = 0;
    for (int32_t row = 0; row < p->m; row++) {
        row_list *list = live && live[row] == 0 ? &self->dead : &self->live;
        list->rows[list->count++] = row;
    }
    /* scale_group reads whole groups, and prefetches the next. */
    FOR_EACH(i, 2 * GROUP_ROWS) self->live.rows[self->live.count + i] = (int32_t)p->m - 1;
    slab part = {0};
    for (int64_t k = 0; k < p->k; k += part.depth) {
        scale_rows(self, slab_at(p, k, 0));
        for (int64_t n = 0; n < p->n; n += part.width) {
            part = slab_at(p, k, n);
            multiply_slab(self, part);
        }
    }
}

bool tg_multiply_paired(const product *p) {
    if (p->k == 0) return false;
    const int64_t rows = tg_round_up(tg_ceil_div(p->m, tg_ceil_div(p->m, TG_PAIRED_STRIP_ROWS)), 4);
    strip self; /* too large to clear */
    self.scaled_b = p->scratch;
    self.scaled_a = p->scratch + TG_PAIRED_SLAB_FLOATS;
    self.usual = usual_squares(p, slab_at(p, 0, 0));
    self.least_weight = sqrtf(self.usual / 2) * 0x1p-5F;
    for (int64_t row = 0; row < p->m; row += rows) {
        const int64_t left = tg_max(p->m - row - rows, 0);
        self.p = strip_of(p, row, tg_min(rows, p->m - row));
        self.next = strip_of(p, left > 0 ? row + rows : row, tg_min(rows, left));
        multiply_strip(&self, shifted(p->live, row));
    }
    return true;
}

#else

bool tg_multiply_paired(const product *p) {
    (void)p;
    return false;
}

#endif
