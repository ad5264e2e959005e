/* The matrix product of narrow forms: for each run, each strip of rows goes over each slab, which is one
 * panel wide. An operand that comes without a form is narrowed into scratch, a strip or a slab at a time, and
 * the next of those is prefetched while the core multiplies. */
#include <float.h>
#include <math.h>

#include "base/number.h"
#include "kernels/simd/math.h"
#include "kernels/simd/matmul_sparse.h"
#include "kernels/simd/narrow_lines.h"
#include "kernels/simd/pair_gemm.h"

_Static_assert(sizeof(tg_row_terms) <= TG_ROW_TERM_FLOATS * sizeof(float), "they must fit their scratch");

/* Its time over the dense product's in f32, which leaving out zeros has to beat. It decides bits, so only the
 * instruction set may change it. */
static const double NARROW_TIME = VEC_LANES > 8 ? 0.45 : 0.55;
/* With fewer rows, or fewer words in a run of B, cross terms cost more than Winograd's inner product saves.
 */
enum { FEWEST_WINOGRAD_ROWS = 16, FEWEST_WINOGRAD_WORDS = 4096 };

/* Rows [first, first + count) in the run that starts at term k. After the last comes one of no rows. */
typedef struct strip {
    int64_t k, first, count;
} strip;

typedef struct job {
    const product *p;
    tg_narrow_scratch scratch;
    tg_narrower of_a, of_b;
    int64_t strip_rows;
    const float *is_narrow; /* NULL if every row is multiplied here; else 0 for those that are not */
    int64_t narrow_count, sparse_count;
    bool has_run_of_b; /* in scratch, from an earlier strip */
    /* A flag for each row, and then for each column, that has had an infinite scale. */
    bool *is_infinite;
    bool has_infinities;
} job;

static int64_t panel_width(const product *p) {
    if (p->arguments->narrows_b) return TG_BRGEMM_COLUMNS;
    return tg_max(p->narrow_b.line_words / tg_narrow_panel_words(p->arguments->run), 1);
}

static const float *rows_of_form(const product *p, int64_t k) {
    return p->narrow_a.data + quick_divide(k, p->arguments->run) * p->narrow_a.run_stride;
}

static const float *columns_of_form(const product *p, int64_t k, int64_t column) {
    const narrow_form *b = &p->narrow_b;
    const int64_t width = panel_width(p), panel = quick_divide(column, width);
    return b->data + quick_divide(k, p->arguments->run) * b->run_stride + panel * b->line_stride + column -
           panel * width;
}

/* After a run's last slab comes one of no width. */
static slab slab_at(const product *p, int64_t k, int64_t n) {
    if (n == p->n || k >= p->k) return (slab){0};
    const int64_t width = panel_width(p);
    return (slab){k, n, tg_min(p->k - k, p->arguments->run),
                  p->arguments->narrows_b
                      ? slab_width(p, n)
                      : tg_min(tg_min(p->n - n, width - n % width), left_in_panel(&p->c, n))};
}

static strip strip_at(const job *self, int64_t k, int64_t first) {
    const product *p = self->p;
    if (first == p->m) return strip_at(self, k + p->arguments->run, 0);
    return (strip){k, first, k < p->k ? tg_min(self->strip_rows, p->m - first) : 0};
}

static bool is_live_term(const product *p, int64_t k) {
    return !p->live || !p->arguments->transpose_a || p->live[k] != 0;
}

static int64_t count_live(const float *live, int64_t first, int64_t count) {
    int64_t dead = 0;
    for (int64_t i = first; live && i < first + count; i++) dead += live[i] == 0;
    return count - dead;
}

static double live_share(const product *p) {
    const int64_t count = p->arguments->transpose_a ? p->k : p->m;
    return (double)count_live(p->live, 0, count) / (double)count;
}

/* With the zeros that fill a turn of the GEMM's loop. */
static int64_t count_pairs(const product *p, int64_t k) {
    const float *live = p->arguments->transpose_a ? p->live : NULL;
    return tg_round_up(count_live(live, k, tg_min(p->k - k, p->arguments->run)), TG_RUN_GRANULE / 2) / 2;
}

static tg_prefetch in_floats(tg_prefetch region, const matrix *stored) {
    if (stored->type == TG_F32) return region;
    return (tg_prefetch){region.data, region.rows, (region.columns + 1) / 2, (region.stride + 1) / 2};
}

/* Each slab fetches its share of the next strip of A. */
static tg_prefetch share_of_a(const product *p, slab part, strip next) {
    const int64_t depth = tg_min(p->k - next.k, p->arguments->run);
    const bool is_turned = p->arguments->narrows_a && p->arguments->transpose_a;
    const int64_t rows = is_turned ? depth : next.count;
    const int64_t skipped = quick_divide(rows * part.n, p->n);
    const int64_t count = quick_divide(rows * (part.n + part.width), p->n) - skipped;
    if (!p->arguments->narrows_a)
        return (tg_prefetch){rows_of_form(p, next.k) + (next.first + skipped) * p->narrow_a.line_stride,
                             count, p->narrow_a.line_words, p->narrow_a.line_stride};
    if (is_turned)
        return in_floats(
            (tg_prefetch){element_at(&p->a, next.k + skipped, next.first), count, next.count, p->a.stride},
            &p->a);
    return in_floats(
        (tg_prefetch){element_at(&p->a, next.first + skipped, next.k), count, depth, p->a.stride}, &p->a);
}

static int list_prefetches(const job *self, slab part, slab next, strip next_strip,
                           tg_prefetch regions[MOST_PREFETCHES]) {
    const product *p = self->p;
    const bool is_last = part.n + part.width == p->n;
    const bool starts_run = is_last && next_strip.first == 0;
    int count = 0;
    if (next.width > 0 && (is_last ? starts_run : !self->has_run_of_b)) {
        const int64_t words = p->narrow_b.line_words;
        regions[count++] = p->arguments->narrows_b
                               ? in_floats(memory_of(p, next), &p->b)
                               : (tg_prefetch){columns_of_form(p, next.k, next.n), 1, words, words};
    }
    if (next_strip.count > 0) regions[count++] = share_of_a(p, part, next_strip);
    return count;
}

static void note_infinity(job *self, int64_t line, float scale) {
    if (scale > FLT_MAX) self->has_infinities = self->is_infinite[line] = true;
}

static void list_rows(const job *self, strip rows, tg_brgemm *gemm) {
    int32_t *list = (int32_t *)(self->p->scratch + self->scratch.list);
    gemm->m = rows.count;
    if (!self->is_narrow) return;
    gemm->m = 0;
    for (int64_t i = 0; i < rows.count; i++) {
        list[gemm->m] = (int32_t)i;
        gemm->m += self->is_narrow[rows.first + i] != 0;
    }
    if (gemm->m < rows.count) gemm->rows = list;
}

static void prepare_a(job *self, strip rows, tg_brgemm *gemm) {
    const product *p = self->p;
    if (p->arguments->narrows_a) {
        float *words = p->scratch + self->scratch.a;
        gemm->a = words;
        gemm->a_row_stride = tg_narrow_row_words(p->arguments->run);
        tg_narrow_lines(&self->of_a, rows.first, rows.count, words, gemm->a_row_stride);
        self->of_a.prefetches = false; /* the GEMM does from here on */
    } else {
        gemm->a_row_stride = p->narrow_a.line_stride;
        gemm->a = rows_of_form(p, rows.k) + rows.first * gemm->a_row_stride;
    }
    gemm->a_scales = gemm->a + p->arguments->run / 2;
    if (p->arguments->method != TG_METHOD_INT16) return;
    if (p->arguments->uses_winograd && gemm->m >= FEWEST_WINOGRAD_ROWS &&
        gemm->k * p->n >= FEWEST_WINOGRAD_WORDS)
        find_row_terms(gemm, (tg_row_terms *)(p->scratch + self->scratch.row_terms));
    for (int64_t i = 0; i < gemm->m; i++) {
        const int64_t row = gemm->rows ? gemm->rows[i] : i;
        note_infinity(self, rows.first + row, gemm->a_scales[row * gemm->a_row_stride]);
    }
}

static void prepare_b(const job *self, slab part, tg_brgemm *gemm) {
    const product *p = self->p;
    if (p->arguments->narrows_b) {
        const int64_t place = self->strip_rows < p->m ? part.n * tg_narrow_panel_words(p->arguments->run) : 0;
        float *panel = p->scratch + self->scratch.b + place;
        gemm->b = panel;
        gemm->b_stride = tg_round_up(part.width, VEC_LANES);
        if (!self->has_run_of_b) tg_narrow_lines(&self->of_b, part.n, gemm->b_stride, panel, gemm->b_stride);
    } else {
        gemm->b = columns_of_form(p, part.k, part.n);
        gemm->b_stride = panel_width(p);
    }
    gemm->b_scales = gemm->b + p->arguments->run / 2 * gemm->b_stride;
}

/* Asked after the GEMM, when a form's scales are in cache. */
static void note_infinite_columns(job *self, slab part, const float *scales) {
    vmask found = mask_first(0);
    VEC_FOR_EACH(j, lanes, part.width,
                 found = mask_or(found, vec_above(vec_load_lanes(scales + j, lanes), FLT_MAX)));
    for (int64_t j = 0; mask_any(found) && j < part.width; j++)
        note_infinity(self, self->p->m + part.n + j, scales[j]);
}

static void multiply_strip(job *self, strip now, strip next, int64_t pairs) {
    const product *p = self->p;
    tg_brgemm gemm = {.k = pairs, .a_k_stride = 1, .c_stride = p->c.stride, .accumulate = now.k > 0};
    list_rows(self, now, &gemm);
    if (gemm.m == 0) return;
    prepare_a(self, now, &gemm);
    const product rows = strip_of(p, now.first, now.count);
    tg_prefetch regions[MOST_PREFETCHES];
    tg_stream streams[TG_MOST_STREAMS];
    tg_epilogue epilogue;
    for (slab part = slab_at(p, now.k, 0); part.width > 0; part = slab_at(p, now.k, part.n + part.width)) {
        prepare_b(self, part, &gemm);
        epilogue = epilogue_at(&rows, 0, part.n);
        gemm.n = part.width;
        gemm.c = element_at(&rows.c, 0, part.n);
        gemm.epilogue = part.k + part.depth == p->k ? &epilogue : NULL;
        gemm.prefetches = regions;
        const next_call after = part.n + part.width < p->n
                                    ? (next_call){0, slab_at(p, part.k, part.n + part.width)}
                                    : (next_call){next.first - now.first, slab_at(p, next.k, 0)};
        gemm.prefetch_count = list_prefetches(self, part, after.part, next, regions);
        gemm.streams = streams;
        gemm.stream_count = list_streams_like_c(&rows, part, after, streams);
        multiply_pairs(p->arguments->method, p->arguments->uses_vnni, &gemm);
        if (!self->has_run_of_b) note_infinite_columns(self, part, gemm.b_scales);
    }
    self->has_run_of_b = true;
}

static void multiply_narrow_rows(job *self) {
    const product *p = self->p;
    self->strip_rows = p->m;
    if (tg_narrow_goes_in_strips(p->arguments, p->n))
        self->strip_rows = tg_round_up(tg_ceil_div(p->m, tg_ceil_div(p->m, TG_NARROW_STRIP_ROWS)),
                                       p->arguments->transpose_a ? TG_NARROW_STRIP : VEC_LANES);
    int64_t pairs = 0;
    for (strip now = strip_at(self, 0, 0); now.count > 0;) {
        const strip next = strip_at(self, now.k, now.first + now.count);
        if (now.first == 0) {
            const int64_t run = quick_divide(now.k, p->arguments->run);
            if (p->arguments->narrows_a) tg_narrower_start_run(&self->of_a, run);
            if (p->arguments->narrows_b) tg_narrower_start_run(&self->of_b, run);
            self->has_run_of_b = false;
            pairs = count_pairs(p, now.k);
        }
        multiply_strip(self, now, next, pairs);
        now = next;
    }
}

static float value_at(const matrix *stored, bool is_transposed, int64_t row, int64_t column) {
    const void *element = is_transposed ? element_at(stored, column, row) : element_at(stored, row, column);
    if (stored->type == TG_F32) return *(const float *)element;
    return (float)tg_load_real(element, stored->type, 0);
}

/* One element of C, from the operands that the forms were made of. */
static void multiply_in_f32(const product *p, int64_t row, int64_t column) {
    float sum = 0;
    for (int64_t k = 0; k < p->k && !__builtin_isnan(sum); k++)
        if (is_live_term(p, k))
            sum += value_at(&p->a, p->arguments->transpose_a, row, k) *
                   value_at(&p->b, p->arguments->transpose_b, k, column);
    const tg_epilogue epilogue = epilogue_at(p, row, column);
    tg_brgemm gemm = {.m = 1, .n = 1, .a = &sum, .b = &sum, .accumulate = true, .epilogue = &epilogue};
    gemm.c = element_at(&p->c, row, column);
    *gemm.c = sum;
    tg_brgemm_run(&gemm);
}

/* Integers cannot say what an infinity makes of each term. */
static void redo_infinite_lines(const job *self) {
    const product *p = self->p;
    for (int64_t row = 0; row < p->m; row++) {
        if (self->is_narrow && self->is_narrow[row] == 0) continue;
        for (int64_t column = 0; column < p->n; column++)
            if (self->is_infinite[row] || self->is_infinite[p->m + column]) multiply_in_f32(p, row, column);
    }
}

/* They are the epilogue of no terms. */
static void fill_dead_rows(const job *self) {
    const product *p = self->p;
    int32_t *list = (int32_t *)(p->scratch + self->scratch.list);
    int64_t count = 0;
    for (int64_t row = 0; row < p->m; row++)
        if (p->live[row] == 0) list[count++] = (int32_t)row;
    for (int64_t n = 0, width = 0; n < p->n; n += width) {
        const tg_epilogue epilogue = epilogue_at(p, 0, n);
        width = tg_min(p->n - n, left_in_panel(&p->c, n));
        tg_brgemm_run(&(tg_brgemm){.m = count,
                                   .n = width,
                                   .rows = list,
                                   .a = p->scratch,
                                   .a_k_stride = 1,
                                   .b = element_at(&p->c, 0, n),
                                   .c = element_at(&p->c, 0, n),
                                   .c_stride = p->c.stride,
                                   .epilogue = &epilogue});
    }
}

/* Where rows of both kinds meet, B is read twice. A margin moves that to a density at which the narrow rows
 * make up for it. Many rows share the cost, and need little margin. */
static double row_density_limit(const product *p) {
    const double most_margin = 0.25, rows_in_a_reading = 32;
    return tg_sparse_density_limit(p,
                                   NARROW_TIME * (1 + fmin(most_margin, rows_in_a_reading / (double)p->m)));
}

/* Sets aside the dead rows, and lists those that are so sparse that f32 is quicker. Each row is judged by
 * itself, so that no row changes the bits of another. */
static void sort_rows(job *self, double density_limit) {
    const product *p = self->p;
    int32_t *list = (int32_t *)(p->scratch + self->scratch.list);
    float *is_narrow = p->scratch + self->scratch.mask;
    for (int64_t row = 0; row < p->m; row++) {
        const bool is_dead = p->live && p->live[row] == 0;
        const bool is_sparse = !is_dead && density_limit > 0 && tg_row_is_sparse(p, row, density_limit);
        is_narrow[row] = is_dead || is_sparse ? 0.0F : 1.0F;
        self->narrow_count -= is_dead || is_sparse;
        if (is_sparse) list[self->sparse_count++] = (int32_t)row;
    }
    if (self->narrow_count < p->m) self->of_a.live = self->is_narrow = is_narrow;
}

static void multiply_sparse_rows(const job *self) {
    product p = *self->p;
    p.rows = self->sparse_count < p.m ? (const int32_t *)(p.scratch + self->scratch.list) : NULL;
    p.m = self->sparse_count;
    p.scratch += self->scratch.b;
    tg_multiply_sparse_rows(&p);
}

static void start_narrower(tg_narrower *self, const product *p, bool is_b) {
    const tg_matmul_arguments *arguments = p->arguments;
    self->how =
        (tg_narrowing){arguments->method, arguments->run, is_b ? TG_BRGEMM_COLUMNS : 0,
                       is_b ? !arguments->transpose_b : arguments->transpose_a, is_b && arguments->packed_b};
    self->from = is_b ? p->b : p->a;
    self->lines = is_b ? p->n : p->m;
    self->terms = p->k;
    self->live = arguments->transpose_a ? p->live : NULL;
    self->prefetches = !is_b;
}

static void multiply(const product *p) {
    const tg_matmul_arguments *arguments = p->arguments;
    const bool skips_zeros = arguments->skips_zeros && p->a.type == TG_F32 && p->b.type == TG_F32;
    if (skips_zeros && arguments->mixes_rows && tg_multiply_sparse(p, NARROW_TIME * live_share(p))) return;
    job self; /* too large to clear for a small product */
    self.p = p;
    self.scratch = tg_narrow_scratch_of(arguments, p->m, p->n);
    self.is_narrow = NULL;
    self.narrow_count = p->m;
    self.sparse_count = 0;
    self.is_infinite = memset(p->scratch + self.scratch.flags, 0, (size_t)(p->m + p->n));
    self.has_infinities = self.has_run_of_b = false;
    start_narrower(&self.of_a, p, false);
    start_narrower(&self.of_b, p, true);
    if (!arguments->transpose_a && p->m <= INT32_MAX)
        sort_rows(&self, skips_zeros && !arguments->mixes_rows ? row_density_limit(p) : 0);
    if (self.sparse_count > 0) multiply_sparse_rows(&self);
    if (self.narrow_count > 0) multiply_narrow_rows(&self);
    if (self.has_infinities) redo_infinite_lines(&self);
    if (p->live && self.narrow_count + self.sparse_count < p->m) fill_dead_rows(&self);
}

TG_KERNEL(matmul_narrow) {
    return for_each_product(vertex, multiply);
}
