/* One row of A at a time goes over a slab of B in the first-level cache, visiting only its elements that are
 * not zero. Each multiply-add then has a load of its own, which cores can just sustain, so this wins once
 * about half of the terms go. The rest are added in the order of brgemm.h. */
#include "kernels/simd/matmul_sparse.h"

#include <math.h>

#include "kernels/simd/math.h"

enum {
    /* A slab takes up to 27 KB, and a row's elements in it are the bits of one word. */
    DEPTH = VEC_LANES > 8 ? TG_SPARSE_LEAST_DEPTH : TG_SPARSE_MOST_DEPTH,
    MOST_VECTORS = VEC_LANES > 8 ? 9 : 12,
    FEWEST_VECTORS = 6,
    LINE_FLOATS = TG_CACHE_LINE / sizeof(float)
};
_Static_assert(MOST_VECTORS *VEC_LANES <= TG_SPARSE_COLUMNS &&
                   DEPTH * MOST_VECTORS * VEC_LANES <= TG_MATMUL_SLAB_FLOATS,
               "the slab and the sums must fit the scratch");

/* Goes through regions a cache line at a time. */
typedef struct fetcher {
    tg_prefetch regions[TG_MOST_UPCOMING];
    int count;
    int64_t column, lines_per_turn;
} fetcher;

static void add_region(fetcher *self, tg_prefetch region, int64_t turns) {
    self->regions[self->count++] = region;
    self->lines_per_turn += tg_ceil_div(region.rows * tg_ceil_div(region.columns, LINE_FLOATS), turns);
}

TG_INLINE void fetch_some(fetcher *self) {
    for (int64_t left = self->lines_per_turn; left > 0 && self->count > 0;) {
        tg_prefetch *region = &self->regions[self->count - 1];
        int64_t column = self->column;
        for (; left > 0 && column < region->columns; left--, column += LINE_FLOATS)
            vec_prefetch_far(region->data + column);
        self->column = column < region->columns ? column : 0;
        if (column < region->columns) return;
        if (--region->rows > 0)
            region->data += region->stride;
        else
            self->count--;
    }
}

/* Rows [0, rows) and columns [first, first + columns) of a matrix. */
static tg_prefetch region_of(const matrix *stored, int64_t row, int64_t rows, int64_t first,
                             int64_t columns) {
    if (stored->panel_width == INT64_MAX)
        return (tg_prefetch){element_at(stored, row, first), rows, columns, stored->stride};
    const int64_t skipped = place_in_panel(stored, first);
    return (tg_prefetch){element_at(stored, row, first - skipped),
                         panel_of(stored, skipped + columns - 1) + 1, rows * stored->stride,
                         stored->panel_stride};
}

/* Up to TG_SPARSE_ROWS rows of a product. */
typedef struct strip {
    const product *p;
    int64_t first_row, rows, row_stride;
    const int32_t *listed; /* optional: which rows they are. `first_row` is then 0 */
    float *slab, *sums;
    float *turned;   /* a transposed A's rows, by slab */
    uint64_t *masks; /* by slab, then row */
    fetcher next_slab, upcoming;
} strip;

TG_INLINE vmask is_term(const float *from, int lanes) {
    return mask_not(vec_equal(vec_load_lanes(from, lanes), vec_zero()));
}

TG_INLINE uint64_t mask_of_row(const float *row, int64_t depth) {
    uint64_t mask = 0;
    VEC_FOR_EACH(k, lanes, depth, mask |= (uint64_t)mask_bits(is_term(row + k, lanes)) << k);
    return mask;
}

TG_INLINE const float *rows_at(const strip *s, int64_t k) {
    return s->p->arguments->transpose_a ? s->turned + k * s->rows : element_at(&s->p->a, s->first_row, k);
}

TG_INLINE int64_t row_at(const strip *s, int64_t r) {
    return s->listed ? s->listed[r] : r;
}

static void find_masks(const strip *s, int64_t k, int64_t depth) {
    const product *p = s->p;
    if (p->arguments->transpose_a)
        tg_pack_transpose(s->turned + k * s->rows, DEPTH, element_at(&p->a, k, s->first_row), p->a.stride,
                          depth, s->rows);
    const float *rows = rows_at(s, k);
    uint64_t *masks = s->masks + k / DEPTH * s->rows;
    for (int64_t r = 0; r < s->rows; r++) {
        const float *row = rows + row_at(s, r) * s->row_stride;
        masks[r] = depth == DEPTH ? mask_of_row(row, DEPTH) : mask_of_row(row, depth);
    }
}

static void copy_ragged_slab(const strip *s, slab part, int64_t stride) {
    const product *p = s->p;
    for (int64_t k = 0; k < part.depth; k++)
        for (int64_t j = part.width / VEC_LANES * VEC_LANES; j < stride; j += VEC_LANES)
            vec_store(s->slab + k * stride + j, vec_zero());
    for (int64_t done = 0, width = 0; done < part.width; done += width) {
        width = part.width - done;
        if (!p->arguments->transpose_b) width = tg_min(width, left_in_panel(&p->b, part.n + done));
        copy_slab(p, (slab){part.k, part.n + done, part.depth, width}, s->slab + done, stride);
    }
}

#define FOR_EACH_VECTOR TG_UNROLL for (int64_t v = 0; v < vectors; v++)

/* Fills the slab, with zeros past its last column. Returns whether all of it is finite. */
TG_INLINE bool load_slab(const strip *s, slab part, int vectors) {
    const product *p = s->p;
    const int64_t width = (int64_t)vectors * VEC_LANES;
    const bool is_whole = !p->arguments->transpose_b && part.width == width;
    if (!is_whole) copy_ragged_slab(s, part, width);
    const float *from[MOST_VECTORS];
    FOR_EACH_VECTOR from[v] =
        is_whole ? element_at(&p->b, part.k, part.n + v * VEC_LANES) : s->slab + v * VEC_LANES;
    const int64_t stride = is_whole ? p->b.stride : width;
    float *to = s->slab;
    ivec products = {0};
    for (int64_t k = 0; k < part.depth; k++, to += width) {
        vec nothing = vec_zero();
        FOR_EACH_VECTOR {
            const vec values = vec_load(from[v] + k * stride);
            vec_store(to + v * VEC_LANES, values);
            nothing = vec_fma(values, vec_zero(), nothing);
        }
        products |= (ivec)nothing;
    }
    return !mask_any(vec_is_nan((vec)products));
}

TG_INLINE void add_slab(strip *s, slab part, int vectors) {
    const int64_t k = part.k;
    /* Zero times an infinity or a NaN is NaN, so then every term is taken. */
    const uint64_t forced = load_slab(s, part, vectors) ? 0 : UINT64_MAX >> (64 - part.depth);
    const uint64_t *masks = s->masks + k / DEPTH * s->rows;
    const int64_t width = (int64_t)vectors * VEC_LANES;
    const float *rows = rows_at(s, k);
    const float *slab_rows = s->slab;
    for (int64_t r = 0; r < s->rows; r++) {
        const float *a = rows + row_at(s, r) * s->row_stride;
        float *to = s->sums + r * width;
        vec sums[MOST_VECTORS];
        fetch_some(&s->next_slab);
        fetch_some(&s->upcoming);
        for (int64_t ahead = 0; ahead < DEPTH; ahead += LINE_FLOATS) vec_prefetch(a + s->row_stride + ahead);
        FOR_EACH_VECTOR sums[v] = k > 0 ? vec_load(to + v * VEC_LANES) : vec_zero();
        for (uint64_t mask = masks[r] | forced; mask; mask &= mask - 1) {
            const uint32_t term = (uint32_t)__builtin_ctzll(mask);
            const vec factor = vec_broadcast(a[term]);
            const float *b = slab_rows + term * width;
            __asm__("" : "+r"(b)); /* Intel cores split a multiply-add whose operand has an index */
            FOR_EACH_VECTOR sums[v] = vec_fma(factor, vec_load(b + v * VEC_LANES), sums[v]);
        }
        FOR_EACH_VECTOR vec_store(to + v * VEC_LANES, sums[v]);
    }
}

static void add_slab_of_width(strip *s, slab part, int64_t vectors) {
    TG_UNROLL
    for (int each = FEWEST_VECTORS; each <= MOST_VECTORS; each++)
        if (vectors == each) add_slab(s, part, each);
}

/* Columns are shared evenly between as few slabs as can hold them. */
static int64_t width_at(const product *p, int64_t n) {
    const int64_t vectors = tg_ceil_div(p->n - n, VEC_LANES);
    return vectors <= 0
               ? 0
               : tg_min(tg_ceil_div(vectors, tg_ceil_div(vectors, MOST_VECTORS)) * VEC_LANES, p->n - n);
}

static int64_t vectors_for(int64_t width) {
    return tg_max(tg_ceil_div(width, VEC_LANES), FEWEST_VECTORS);
}

static void sum_columns(strip *s, int64_t n, int64_t width) {
    const product *p = s->p;
    for (int64_t k = 0; k < p->k; k += DEPTH) {
        const slab part = {k, n, tg_min(p->k - k, DEPTH), width};
        const slab next = k + DEPTH < p->k
                              ? (slab){k + DEPTH, n, tg_min(p->k - k - DEPTH, DEPTH), width}
                              : (slab){0, n + width, tg_min(p->k, DEPTH), width_at(p, n + width)};
        s->next_slab = (fetcher){0};
        if (next.width > 0)
            add_region(&s->next_slab,
                       p->arguments->transpose_b ? region_of(&p->b, next.n, next.width, next.k, next.depth)
                                                 : region_of(&p->b, next.k, next.depth, next.n, next.width),
                       s->rows);
        if (n == 0) find_masks(s, k, part.depth);
        add_slab_of_width(s, part, vectors_for(width));
    }
}

/* With `is_turned`, the strip is of C's transpose. */
static void store_columns(const strip *s, int64_t n, int64_t width, bool is_turned) {
    const product *p = s->p;
    const int64_t stride = vectors_for(width) * VEC_LANES;
    const int64_t first = is_turned ? s->first_row : n;
    const int64_t count = is_turned ? s->rows : width;
    for (int64_t done = 0, piece = 0; done < count; done += piece) {
        piece = tg_min(count - done, left_in_panel(&p->c, first + done));
        float *to = element_at(&p->c, is_turned ? n : s->first_row, first + done);
        if (is_turned)
            tg_pack_transpose(to, p->c.stride, s->sums + done * stride, stride, piece, width);
        else if (!s->listed)
            tg_pack_copy(to, p->c.stride, s->sums + done, stride, s->rows, piece);
        for (int64_t r = 0; s->listed && r < s->rows; r++)
            tg_pack_copy(to + s->listed[r] * p->c.stride, 0, s->sums + r * stride + done, 0, 1, piece);
    }
    const tg_epilogue epilogue = epilogue_at(p, s->first_row, n);
    if (epilogue.bias || epilogue.residual || epilogue.relu || epilogue.gate)
        tg_brgemm_run(&(tg_brgemm){.m = s->rows,
                                   .rows = s->listed,
                                   .n = width,
                                   .a = s->slab,
                                   .a_k_stride = 1,
                                   .b = s->slab,
                                   .c = element_at(&p->c, s->first_row, n),
                                   .c_stride = p->c.stride,
                                   .accumulate = true,
                                   .epilogue = &epilogue});
}

static void multiply(const product *p, bool is_turned) {
    const int64_t strips = tg_ceil_div(p->m, TG_SPARSE_ROWS);
    const int64_t turns =
        p->m * tg_ceil_div(p->k, DEPTH) * tg_ceil_div(p->n, (int64_t)MOST_VECTORS * VEC_LANES);
    strip s = {p, .row_stride = p->arguments->transpose_a ? DEPTH : p->a.stride, .slab = p->scratch};
    s.sums = s.slab + TG_MATMUL_SLAB_FLOATS;
    s.masks = (uint64_t *)(s.sums + tg_sparse_sum_floats(p->m));
    s.turned = (float *)s.masks + tg_sparse_mask_floats(p->m, p->k);
    for (int i = 0; i < p->upcoming_count; i++)
        add_region(&s.upcoming,
                   region_of(&p->upcoming[i], 0, is_turned ? p->n : p->m, 0, is_turned ? p->m : p->n), turns);
    for (int64_t done = 0; done < p->m; done += s.rows) {
        s.rows = tg_min(tg_ceil_div(p->m, strips), p->m - done);
        s.listed = p->rows ? p->rows + done : NULL;
        s.first_row = p->rows ? 0 : done;
        for (int64_t n = 0, width = 0; (width = width_at(p, n)) > 0; n += width) {
            sum_columns(&s, n, width);
            store_columns(&s, n, width, is_turned);
        }
    }
}

/* The share of A that is not zero, from the start of a few of its stored rows. They are not evenly
 * spaced, lest each be the first of a sequence, and are live if they can be. */
static double density_of(const product *p) {
    enum { SAMPLES = 8, LONGEST = 128 };
    const int64_t rows = p->arguments->transpose_a ? p->k : p->m;
    const int64_t length = tg_min(p->arguments->transpose_a ? p->m : p->k, LONGEST);
    int64_t terms = 0;
    for (int64_t sample = 0; sample < SAMPLES; sample++) {
        int64_t index = (rows * sample / SAMPLES + sample) % rows;
        for (int64_t left = rows; p->live && left > 0 && p->live[index] == 0; left--)
            index = (index ? index : rows) - 1;
        const float *row = element_at(&p->a, index, 0);
        VEC_FOR_EACH(i, lanes, length, terms += __builtin_popcount(mask_bits(is_term(row + i, lanes))));
        if (terms == (sample + 1) * length) return 1;
    }
    return (double)terms / (double)(SAMPLES * length);
}

/* Its time over the dense product's, from cycles as measured on AVX2. */
static double relative_time(const product *p, double density, bool is_turned) {
    const double dense_vector = 0.58, sparse_vector = 0.56, row_start = 45, slab_vector = 2.5,
                 mask_vector = 2;
    const double busy_vectors = 8;
    const double m = (double)p->m;
    const double k = (double)p->k;
    const double vectors = (double)tg_ceil_div(p->n, VEC_LANES);
    const double slabs = ceil(vectors / MOST_VECTORS);
    const double per_term = sparse_vector * (fmax(vectors, busy_vectors * slabs) + slabs);
    const double sparse = m * k * density * per_term + m * ceil(k / DEPTH) * slabs * row_start +
                          k * vectors * slab_vector + m * k / VEC_LANES * mask_vector +
                          m * vectors * (is_turned ? 4 : 2);
    return sparse / (m * k * vectors * dense_vector);
}

/* The sample is small, and cores differ. Not every core sustains two AVX-512 loads a cycle: on Skylake,
 * skipping starts to pay at about this prediction. */
static const double CLEAR_GAIN = VEC_LANES > 8 ? 0.65 : 0.9;

/* Narrower vectors have not been timed. */
enum { FEWEST_LANES = 8 };

bool tg_multiply_sparse(const product *p, double rival_time) {
    if (VEC_LANES < FEWEST_LANES || p->k == 0) return false;
    /* A weight's gradient is also the transpose of one whose A is this one's B. */
    static const tg_matmul_arguments turned_arguments = {.transpose_a = true};
    const tg_matmul_arguments *given = p->arguments;
    const bool may_turn = given->packed_c && given->transpose_a && !given->transpose_b && !given->packed_b;
    product turned = *p;
    turned.arguments = &turned_arguments;
    turned.m = p->n;
    turned.n = p->m;
    turned.a = p->b;
    turned.b = p->a;
    const double straight_time = relative_time(p, density_of(p), false);
    const double turned_time = may_turn ? relative_time(&turned, density_of(&turned), true) : 1;
    if (fmin(straight_time, turned_time) > fmin(CLEAR_GAIN, rival_time)) return false;
    multiply(turned_time < straight_time ? &turned : p, turned_time < straight_time);
    return true;
}

double tg_sparse_density_limit(const product *p, double rival_time) {
    if (VEC_LANES < FEWEST_LANES) return 0;
    const double least = relative_time(p, 0, false);
    return (fmin(CLEAR_GAIN, rival_time) - least) / (relative_time(p, 1, false) - least);
}

/* Most rows are dense, and their first few samples show that by a clear margin. A sample is as long as a
 * cache line, since fetching it is most of its cost. */
bool tg_row_is_sparse(const product *p, int64_t row, double density_limit) {
    enum { MOST_SAMPLES = 16, MARGIN = 5, ROWS_AHEAD = 16, SAMPLES_AHEAD = 3 };
    const float *terms = element_at(&p->a, row, 0);
    const float *ahead = element_at(&p->a, tg_min(row + ROWS_AHEAD, p->m - 1), 0);
    const int64_t places = p->k / LINE_FLOATS, samples = tg_min(places, MOST_SAMPLES);
    for (int64_t sample = 0; sample < tg_min(samples, SAMPLES_AHEAD); sample++)
        vec_prefetch(ahead + quick_divide(sample * places, samples) * LINE_FLOATS);
    int64_t count = 0;
    for (int64_t sample = 0; sample < samples; sample++) {
        const float *some = terms + quick_divide(sample * places, samples) * LINE_FLOATS;
        const int64_t seen = (sample + 1) * LINE_FLOATS;
        TG_UNROLL
        for (int i = 0; i < LINE_FLOATS; i += VEC_LANES)
            count += __builtin_popcount(mask_bits(is_term(some + i, VEC_LANES)));
        if (count >= tg_min((int64_t)(density_limit * (double)seen) + MARGIN, seen)) return false;
    }
    return count < (int64_t)(density_limit * (double)(samples * LINE_FLOATS));
}

void tg_multiply_sparse_rows(const product *p) {
    multiply(p, false);
}
