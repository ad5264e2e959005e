/* For each run, a strip of rows is scaled into scratch, and goes over one scaled slab after another. */
#include "kernels/simd/matmul_paired.h"

#include "kernels/matmul_paired.h"
#include "kernels/simd/math.h"

#ifdef TG_BUILD_AVX512

enum {
    WIDTH = TG_PAIRED_COLUMNS,
    VECTORS = WIDTH / VEC_LANES,
    THIRD = TG_PAIRED_THIRD,
    THIRD_VECTORS = THIRD / VEC_LANES,
    ROWS_AHEAD = 6 /* rows are too short, and too far apart, for the CPU to foresee */
};

#define FOR_EACH(index, count) TG_UNROLL for (int64_t index = 0; (index) < (count); (index)++)

typedef struct row_list {
    int64_t count;
    int32_t rows[TG_PAIRED_STRIP_ROWS];
} row_list;

typedef struct strip {
    product p;
    product next; /* of no rows after the last */
    float *scaled_a, *scaled_b;
    row_list live, dead;
    row_list paired, plain; /* the live ones, in the present run */
} strip;

/* Of a run's sum of squares. Within these limits neither it nor a scaled sum leaves f32's range. */
TG_INLINE vmask can_be_scaled(vec squares) {
    return mask_and(vec_above(squares, 0x1p-100F), vec_below(squares, 0x1p100F));
}

/* The largest power of two that is at most the root. */
TG_INLINE vec scale_of(vec squares) {
    return vec_from_bits(((vec_bits(squares) + (127U << 23)) >> 1) & (255U << 23));
}

TG_INLINE vec inverse_of(vec power_of_two) {
    return vec_from_bits((254U << 23) - vec_bits(power_of_two));
}

static void scale_rows(strip *self, slab part) {
    const int64_t third = tg_ceil_div(part.depth, 3);
    vmask masks[3][THIRD_VECTORS];
    int64_t starts[3][THIRD_VECTORS];
    FOR_EACH(t, 3) FOR_EACH(v, THIRD_VECTORS) {
        const int64_t end = tg_min((t + 1) * third, part.depth);
        starts[t][v] = tg_min(t * third + v * VEC_LANES, end);
        masks[t][v] = mask_first((int)tg_min(end - starts[t][v], VEC_LANES));
    }
    const float *first = element_at(&self->p.a, 0, part.k);
    int64_t paired = 0, plain = 0;
    for (int64_t i = 0; i < self->live.count; i++) {
        const int32_t row = self->live.rows[i];
        const float *from = first + row * self->p.a.stride;
        const float *ahead =
            first + self->live.rows[tg_min(i + ROWS_AHEAD, self->live.count - 1)] * self->p.a.stride;
        FOR_EACH(v, 3 * THIRD_VECTORS) vec_prefetch(ahead + starts[v / THIRD_VECTORS][v % THIRD_VECTORS]);
        vec terms[3][THIRD_VECTORS], squares[3] = {0}, cross = vec_zero();
        FOR_EACH(t, 3) FOR_EACH(v, THIRD_VECTORS) {
            terms[t][v] = _mm512_maskz_loadu_ps(masks[t][v], from + starts[t][v]);
            squares[t] = vec_fma(terms[t][v], terms[t][v], squares[t]);
        }
        const vec sum = vec_broadcast(vec_reduce_sum(squares[0] + squares[1] + squares[2]));
        if (!mask_any(can_be_scaled(sum))) {
            self->plain.rows[plain++] = row;
            continue;
        }
        self->paired.rows[paired++] = row;
        const vec scale = scale_of(sum), inverse = inverse_of(scale);
        float *to = self->scaled_a + (int64_t)row * TG_PAIRED_ROW_FLOATS;
        FOR_EACH(v, THIRD_VECTORS) {
            FOR_EACH(t, 3) vec_store(to + t * THIRD + v * VEC_LANES, terms[t][v] *= inverse);
            cross = vec_fma(terms[0][v], terms[1][v], cross);
        }
        to[TG_PAIRED_RUN] = scale[0];
        to[TG_PAIRED_RUN + 1] = vec_reduce_sum(cross);
    }
    self->paired.count = paired;
    self->plain.count = plain;
}

/* A term whose weights are all small may meet large values of A, which would set their row's scale and yet
 * add little to its sums. The limit is about a third of a usual weight. */
TG_INLINE bool has_usual_weight(const vec weights[VECTORS]) {
    FOR_EACH(v, VECTORS)
    if (__builtin_expect(mask_any(vec_above(vec_abs(weights[v]), 0x1p-5F)), true)) return true;
    return false;
}

/* Returns whether the slab may be multiplied in pairs. */
static bool scale_slab(const strip *self, slab part) {
    if (part.width != WIDTH) return false;
    const float *from = element_at(&self->p.b, part.k, part.n);
    const int64_t stride = self->p.b.stride, third = tg_ceil_div(part.depth, 3);
    vec squares[VECTORS] = {0}, cross[VECTORS] = {0}, inverses[VECTORS];
    for (int64_t k = 0; k < part.depth; k++) {
        FOR_EACH(v, VECTORS) {
            const vec weights = vec_load(from + k * stride + v * VEC_LANES);
            squares[v] = vec_fma(weights, weights, squares[v]);
        }
    }
    FOR_EACH(v, VECTORS) {
        if (mask_any(mask_not(can_be_scaled(squares[v])))) return false;
        vec_store(self->scaled_b + v * VEC_LANES, scale_of(squares[v]));
        inverses[v] = inverse_of(scale_of(squares[v]));
    }
    float *to = self->scaled_b + 2 * WIDTH;
    for (int64_t k = 0; k < third; k++) {
        vec weights[3][VECTORS];
        FOR_EACH(t, 3) {
            const int64_t term = k + t * third;
            if (term < part.depth) {
                FOR_EACH(v, VECTORS)
                weights[t][v] = vec_load(from + term * stride + v * VEC_LANES) * inverses[v];
                if (!has_usual_weight(weights[t])) return false;
            } else {
                FOR_EACH(v, VECTORS) weights[t][v] = vec_zero();
            }
            FOR_EACH(v, VECTORS) vec_store(to + v * VEC_LANES, weights[t][v]);
            to += WIDTH;
        }
        FOR_EACH(v, VECTORS) cross[v] = vec_fma(weights[0][v], weights[1][v], cross[v]);
    }
    FOR_EACH(v, VECTORS) vec_store(self->scaled_b + WIDTH + v * VEC_LANES, cross[v]);
    return true;
}

/* Runs are even, and whole thirds. */
static slab slab_at(const product *p, int64_t k, int64_t n) {
    const int64_t left = p->k - k, runs = tg_ceil_div(left, TG_PAIRED_RUN);
    return (slab){k, n, tg_min(left, tg_round_up(tg_ceil_div(left, runs), 3)), slab_width(p, n)};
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
    tg_brgemm gemm = {.n = part.width,
                      .k = tg_ceil_div(part.depth, 3),
                      .a = self->scaled_a,
                      .a_row_stride = TG_PAIRED_ROW_FLOATS,
                      .a_k_stride = 1,
                      .b = self->scaled_b + 2 * WIDTH,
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
    const bool is_scaled = self->paired.count > 0 && scale_slab(self, part);
    if (is_scaled) run_on(p, &self->paired, &gemm, TG_SIMD(tg_brgemm_run_paired));
    gemm.k = part.depth;
    gemm.a = element_at(&p->a, 0, part.k);
    gemm.a_row_stride = p->a.stride;
    gemm.b = element_at(&p->b, part.k, part.n);
    gemm.b_stride = p->b.stride;
    run_on(p, is_scaled ? &self->plain : &self->live, &gemm, tg_brgemm_run);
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
