/* A few lines are read twice: to measure them, and to round them. Their words are stored directly if they lie
 * the way that the form wants, and else through a transposition. */
#include "kernels/simd/narrow_lines.h"

#include "kernels/simd/reals.h"

enum {
    /* A row's squares are added in this many sums, and those by halves, so that every instruction set rounds
     * alike. */
    STEP = 32,
    STEP_VECTORS = STEP / VEC_LANES,
    WIDE = TG_BRGEMM_COLUMNS / VEC_LANES, /* the vectors of columns that are taken together */
    TURNED_WORDS = 16
};

/* The root of 2^31 is 46,340. Rounding to integers adds at most 8 to a norm, and f32's own errors 3. */
static const float MOST_NORM = 46300;
_Static_assert(TG_LONGEST_RUN <= 256, "longer runs need more slack");
/* Between these, a scale and its reciprocal are normal numbers, and a scaled sum is finite. */
static const float TINY = 0x1p-110F, HUGE_VALUE = 0x1p100F;
/* A line whose largest value is outside these is measured again, enlarged or shrunk, since its squares would
 * underflow or overflow. */
static const float SMALL = 0x1p-52F, LARGE = 0x1p56F, ENLARGED = 0x1p90F, SHRUNK = 0x1p-72F;

/* The last gives the bits of the one before it, but for denormals, which products of bf16 take for zeros. */
typedef enum rounding { TO_INT16, TO_BF16, TO_BF16_BY_INSTRUCTION } rounding;

/* Lane by lane. The largest passes over a NaN, and the squares keep it. */
typedef struct measures {
    vec largest, squares;
} measures;

TG_INLINE void measure(measures *so_far, vec x) {
    so_far->largest = vec_max(vec_abs(x), so_far->largest);
    so_far->squares += x * x;
}

TG_INLINE vec gain_for(vec largest) {
    const vmask is_small = mask_and(vec_below(largest, SMALL), vec_above(largest, 0));
    return vec_select(is_small, vec_broadcast(ENLARGED),
                      vec_select(vec_above(largest, LARGE), vec_broadcast(SHRUNK), vec_one()));
}

TG_INLINE bool needs_gain(vec largest) {
    return mask_any(vec_not_equal(gain_for(largest), vec_one()));
}

TG_INLINE vec scale_for(const tg_narrower *self, vec largest, vec norm) {
    const float step = self->how.panel ? 1.0F / TG_MOST_IN_PANEL : 1.0F / INT16_MAX;
    const vec scale = vec_max(vec_max(largest, vec_broadcast(TINY)) * step, norm * (1 / MOST_NORM));
    return vec_select(vec_above(largest, HUGE_VALUE), vec_broadcast(__builtin_inff()), scale);
}

/* In the low half of each lane. Adding 1.5 * 2^23 rounds, and leaves the integer in the last bits. */
TG_INLINE ivec rounded(rounding way, tg_dtype type, vec x, vec factor) {
    if (way == TO_INT16) return vec_bits(x * factor + 0x1.8p23F);
    return type == TG_BF16 ? vec_bits(x) >> 16 : vec_to_bf16(x);
}

#ifdef TG_BUILD_AVX512
/* All of `first`, and then all of `second`. */
TG_INLINE __m512i as_bf16(vec first, vec second) {
    __m512i halves;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
    return halves;
}
#endif

TG_INLINE ivec paired(rounding way, tg_dtype type, vec even, vec odd, vec factor) {
#ifdef TG_BUILD_AVX512
    if (way == TO_BF16_BY_INSTRUCTION)
        return (ivec)_mm512_permutexvar_epi16((__m512i)(ivec_iota() * 0x10001U + 0x100000U),
                                              as_bf16(even, odd));
#endif
    return (rounded(way, type, even, factor) & 0xffffU) | rounded(way, type, odd, factor) << 16;
}

/* Its stores may reach into the spare words. */
TG_INLINE void finish_row(float *row, int64_t filled, int64_t words, float scale) {
    for (; filled < words; filled += VEC_LANES) {
        vec_store(row + filled, vec_zero());
        __asm__("" : "+r"(filled)); /* or the loop becomes a call of memset */
    }
    vec_store(row + words, (vec){scale});
    TG_UNROLL
    for (int i = VEC_LANES; i < TG_NARROW_SPARE_WORDS; i += VEC_LANES) vec_store(row + words + i, vec_zero());
}

void tg_narrower_start_run(tg_narrower *self, int64_t run) {
    const int64_t first = run * self->how.run, end = tg_min(first + self->how.run, self->terms);
    if (!self->how.terms_are_rows) {
        self->count = end - first;
        for (int64_t k = 0; k < self->count; k += TG_RUN_GRANULE)
            self->offsets[k / TG_RUN_GRANULE] =
                (char *)element_at(&self->from, 0, first + k) - self->from.data;
        return;
    }
    int64_t count = 0;
    for (int64_t row = first; row < end; row++) {
        self->offsets[count] = row * self->from.stride * self->from.element_bytes;
        count += !self->live || self->live[row] != 0;
    }
    self->count = count;
}

/* Where lines are rows */

TG_INLINE const char *terms_at(const tg_narrower *self, tg_dtype type, const char *row, uint64_t k, int v) {
    const int within = v * VEC_LANES;
    return row + self->offsets[k / TG_RUN_GRANULE + within / TG_RUN_GRANULE] +
           within % TG_RUN_GRANULE * real_bytes(type);
}

/* Vector v of the last step, which is not whole. */
TG_INLINE vec load_last_terms(const tg_narrower *self, tg_dtype type, const char *row, int64_t k, int v) {
    const int lanes = (int)tg_min(self->count - k - (int64_t)v * VEC_LANES, VEC_LANES);
    return lanes > 0 ? load_reals(terms_at(self, type, row, (uint64_t)k, v), type, lanes) : vec_zero();
}

#define FOR_EACH_OF_STEP TG_UNROLL for (int v = 0; v < STEP_VECTORS; v++)

TG_INLINE measures measure_row(const tg_narrower *self, tg_dtype type, const char *row, float gain) {
    measures sums[STEP_VECTORS];
    FOR_EACH_OF_STEP sums[v] = (measures){vec_zero(), vec_zero()};
    int64_t k = 0;
    for (; k + STEP <= self->count; k += STEP) {
        FOR_EACH_OF_STEP {
            const vec x = load_reals(terms_at(self, type, row, (uint64_t)k, v), type, VEC_LANES);
            measure(&sums[v], x * gain);
        }
    }
    if (k < self->count) {
        FOR_EACH_OF_STEP measure(&sums[v], load_last_terms(self, type, row, k, v) * gain);
    }
    TG_UNROLL
    for (int half = STEP_VECTORS / 2; half > 0; half /= 2)
        for (int v = 0; v < half; v++)
            sums[v] = (measures){vec_max(sums[v].largest, sums[v + half].largest),
                                 sums[v].squares + sums[v + half].squares};
    return sums[0];
}

static __attribute__((noinline)) vec norms_of_extreme_rows(const tg_narrower *self, const char *const *rows,
                                                           vec gains) {
    float squares[VEC_LANES] = {0};
    for (int i = 0; i < VEC_LANES; i++)
        if (rows[i])
            squares[i] = vec_reduce_sum(measure_row(self, self->from.type, rows[i], gains[i]).squares);
    return vec_sqrt(vec_load(squares)) / gains;
}

TG_INLINE vec scales_of_rows(const tg_narrower *self, tg_dtype type, const char *const *rows) {
    float most[VEC_LANES] = {0}, squares[VEC_LANES] = {0};
    for (int i = 0; i < VEC_LANES; i++) {
        if (!rows[i]) continue;
        const measures row = measure_row(self, type, rows[i], 1);
        most[i] = vec_reduce_max(row.largest);
        squares[i] = vec_reduce_sum(row.squares);
    }
    const vec largest = vec_load(most);
    return scale_for(self, largest,
                     needs_gain(largest) ? norms_of_extreme_rows(self, rows, gain_for(largest))
                                         : vec_sqrt(vec_load(squares)));
}

TG_INLINE void store_step(rounding way, tg_dtype type, const vec values[STEP_VECTORS], vec factor,
                          float *words) {
#ifdef TG_BUILD_AVX512
    const __m512i low_halves = (__m512i)(ivec_iota() * 0x40004U + 0x20000U);
    const __m512i first = (__m512i)rounded(way, type, values[0], factor);
    const __m512i second = (__m512i)rounded(way, type, values[1], factor);
    ivec_store(words,
               (ivec)(way == TO_BF16_BY_INSTRUCTION ? as_bf16(values[0], values[1])
                                                    : _mm512_permutex2var_epi16(first, low_halves, second)));
#else
    FOR_EACH_OF_STEP ivec_store_u16((uint16_t *)words + (int64_t)v * VEC_LANES,
                                    rounded(way, type, values[v], factor));
#endif
}

/* Returns the number of words that it has written. */
TG_INLINE int64_t round_row(const tg_narrower *self, rounding way, tg_dtype type, const char *row, vec factor,
                            float *words) {
    const int64_t count = self->count;
    const int64_t ahead = self->prefetches ? VEC_LANES * self->from.stride * real_bytes(type) : 0;
    vec values[STEP_VECTORS];
    int64_t k = 0;
    for (; k + STEP <= count; k += STEP, words += STEP / 2) {
        FOR_EACH_OF_STEP {
            const char *from = terms_at(self, type, row, (uint64_t)k, v);
            if (ahead && real_bytes(type) * v * VEC_LANES % TG_CACHE_LINE == 0)
                vec_prefetch_far(from + ahead);
            values[v] = load_reals(from, type, VEC_LANES);
        }
        store_step(way, type, values, factor, words);
    }
    if (k == count) return k / 2;
    FOR_EACH_OF_STEP values[v] = load_last_terms(self, type, row, k, v);
    store_step(way, type, values, factor, words);
    return (k + STEP) / 2;
}

/* Up to VEC_LANES of them. */
TG_INLINE void narrow_rows(const tg_narrower *self, rounding way, tg_dtype type, int64_t first, int64_t count,
                           float *to, int64_t stride) {
    const int64_t run = self->how.run, words = tg_narrow_row_words(run);
    const char *rows[VEC_LANES];
    for (int64_t i = 0; i < VEC_LANES; i++) {
        const int64_t row = first + i;
        const bool is_live = i < count && row < self->lines && (!self->live || self->live[row] != 0);
        rows[i] = is_live ? self->from.data + row * self->from.stride * real_bytes(type) : NULL;
    }
    const vec scales = way == TO_INT16 ? scales_of_rows(self, type, rows) : vec_one();
    const vec factors = 1 / scales;
    _Alignas(TG_CACHE_LINE) float turned[VEC_LANES * (TG_LONGEST_RUN / 2 + TG_NARROW_SPARE_WORDS)];
    for (int64_t i = 0; i < count; i++) {
        float *line = self->how.panel ? turned + i * words : to + i * stride;
        const int64_t filled =
            rows[i] ? round_row(self, way, type, rows[i], vec_broadcast(factors[i]), line) : 0;
        finish_row(line, filled, run / 2, scales[i]);
    }
    if (!self->how.panel) return;
    tg_pack_transpose(to, stride, turned, words, VEC_LANES, run / 2);
    vec_store(to + run / 2 * stride, scales);
}

/* Where lines are columns: `vectors` of them, with `lanes` in each */

#define FOR_EACH_VECTOR TG_UNROLL for (int64_t v = 0; v < vectors; v++)

TG_INLINE vec load_term(const char *row, tg_dtype type, int64_t v, int lanes) {
    return load_reals(row + v * VEC_LANES * real_bytes(type), type, lanes);
}

static __attribute__((noinline)) vec norms_of_extreme_columns(const tg_narrower *self, const char *start,
                                                              int64_t v, int lanes, vec gains) {
    measures sums = {vec_zero(), vec_zero()};
    for (int64_t k = 0; k < self->count; k++)
        measure(&sums, load_term(start + self->offsets[k], self->from.type, v, lanes) * gains);
    return vec_sqrt(sums.squares) / gains;
}

TG_INLINE void find_scales_of_columns(const tg_narrower *self, tg_dtype type, const char *start, int vectors,
                                      int lanes, vec *out_scales) {
    measures sums[WIDE];
    FOR_EACH_VECTOR sums[v] = (measures){vec_zero(), vec_zero()};
    for (int64_t k = 0; k < self->count; k++) {
        FOR_EACH_VECTOR measure(&sums[v], load_term(start + self->offsets[k], type, v, lanes));
    }
    FOR_EACH_VECTOR {
        const vec largest = sums[v].largest;
        out_scales[v] =
            scale_for(self, largest,
                      needs_gain(largest) ? norms_of_extreme_columns(self, start, v, lanes, gain_for(largest))
                                          : vec_sqrt(sums[v].squares));
    }
}

/* Words [word, end), as a panel. */
TG_INLINE void round_columns(const tg_narrower *self, rounding way, tg_dtype type, const char *start,
                             int vectors, int lanes, const vec *factors, int64_t word, int64_t end, float *to,
                             int64_t stride) {
    const int64_t count = lanes > 0 ? self->count : 0;
    const int64_t step = self->how.is_packed ? self->from.panel_stride : TG_BRGEMM_COLUMNS;
    const int64_t ahead = self->prefetches ? step * real_bytes(type) : 0;
    for (const int64_t whole = tg_min(end, count / 2); word < whole; word++, to += stride) {
        const char *even = start + self->offsets[2 * word], *odd = start + self->offsets[2 * word + 1];
        FOR_EACH_VECTOR {
            const int64_t place = v * VEC_LANES * real_bytes(type);
            if (ahead && place % TG_CACHE_LINE == 0) {
                vec_prefetch_far(even + place + ahead);
                vec_prefetch_far(odd + place + ahead);
            }
            ivec_store(to + v * VEC_LANES, paired(way, type, load_term(even, type, v, lanes),
                                                  load_term(odd, type, v, lanes), factors[v]));
        }
    }
    for (; word < end; word++, to += stride) {
        FOR_EACH_VECTOR {
            const vec last =
                2 * word < count ? load_term(start + self->offsets[2 * word], type, v, lanes) : vec_zero();
            ivec_store(to + v * VEC_LANES, rounded(way, type, last, factors[v]) & 0xffffU);
        }
    }
}

TG_INLINE void narrow_columns(const tg_narrower *self, rounding way, tg_dtype type, int64_t first,
                              int vectors, int lanes, float *to, int64_t stride) {
    const int64_t words = self->how.run / 2;
    const char *start = element_at(&self->from, 0, lanes > 0 ? first : 0);
    vec scales[WIDE], factors[WIDE];
    FOR_EACH_VECTOR scales[v] = vec_one();
    if (way == TO_INT16) find_scales_of_columns(self, type, start, vectors, lanes, scales);
    FOR_EACH_VECTOR factors[v] = 1 / scales[v];
    if (self->how.panel) {
        round_columns(self, way, type, start, vectors, lanes, factors, 0, words, to, stride);
        FOR_EACH_VECTOR vec_store(to + words * stride + v * VEC_LANES, scales[v]);
        return;
    }
    const int64_t lines = (int64_t)vectors * lanes;
    const int64_t filled = tg_round_up(tg_ceil_div(self->count, 2), TURNED_WORDS);
    _Alignas(TG_CACHE_LINE) float turned[TURNED_WORDS * TG_BRGEMM_COLUMNS];
    for (int64_t word = 0; word < filled; word += TURNED_WORDS) {
        round_columns(self, way, type, start, vectors, lanes, factors, word, word + TURNED_WORDS, turned,
                      TG_BRGEMM_COLUMNS);
        tg_pack_transpose(to + word, stride, turned, TG_BRGEMM_COLUMNS, TURNED_WORDS, lines);
    }
    for (int64_t i = 0; i < lines; i++)
        finish_row(to + i * stride, filled, words, scales[i / VEC_LANES][i % VEC_LANES]);
}

TG_INLINE void narrow_lines(const tg_narrower *self, rounding way, tg_dtype type, int64_t first,
                            int64_t count, float *to, int64_t stride) {
    for (int64_t done = 0, taken = 0; done < count; done += taken) {
        const int64_t line = first + done;
        const int64_t left = tg_clamp(self->lines - line, 0, count - done);
        float *place = to + done * (self->how.panel ? 1 : stride);
        taken = VEC_LANES;
        if (!self->how.terms_are_rows) {
            narrow_rows(self, way, type, line, tg_min(count - done, VEC_LANES), place, stride);
        } else if (tg_min(left, left_in_panel(&self->from, line)) >= TG_BRGEMM_COLUMNS) {
            narrow_columns(self, way, type, line, WIDE, VEC_LANES, place, stride);
            taken = TG_BRGEMM_COLUMNS;
        } else {
            narrow_columns(self, way, type, line, 1, (int)tg_min(left, VEC_LANES), place, stride);
        }
    }
}

void tg_narrow_lines(const tg_narrower *self, int64_t first, int64_t count, float *to, int64_t stride) {
#ifdef TG_BUILD_AVX512
    if (self->how.method != TG_METHOD_INT16 && self->from.type == TG_F32 &&
        __builtin_cpu_supports("avx512bf16")) {
        narrow_lines(self, TO_BF16_BY_INSTRUCTION, TG_F32, first, count, to, stride);
        return;
    }
#endif
    if (self->how.method == TG_METHOD_INT16)
        WITH_REAL_TYPE(type, self->from.type, narrow_lines(self, TO_INT16, type, first, count, to, stride));
    else
        WITH_REAL_TYPE(type, self->from.type, narrow_lines(self, TO_BF16, type, first, count, to, stride));
}
