/* How the kernels of kernels/matmul.h find their way about their operands. */
#ifndef TG_KERNELS_SIMD_MATMUL_PRODUCT_H
#define TG_KERNELS_SIMD_MATMUL_PRODUCT_H

#include "base/size.h"
#include "kernels/matmul_blocking.h"
#include "kernels/simd/brgemm.h"
#include "kernels/simd/pack.h"

/* A matrix as it is stored. One that is not packed is a single panel of endless width. */
typedef struct matrix {
    char *data;
    int64_t stride, panel_width, panel_stride; /* in elements */
    int64_t element_bytes;
    tg_dtype type;
} matrix;

/* See kernels/narrow.h. A line here is a row, or a whole panel. */
typedef struct narrow_form {
    const float *data;
    int64_t run_stride, line_stride, line_words;
} narrow_form;

typedef struct product {
    const tg_matmul_arguments *arguments;
    int64_t m, n, k;
    matrix a, b, c;
    narrow_form narrow_a, narrow_b;
    tg_epilogue epilogue;
    matrix upcoming[TG_MOST_UPCOMING];
    int upcoming_count;
    float *scratch;
    const float *live;
    /* Optional: the M rows of A and C, with the `live_count` that are multiplied first. */
    const int32_t *rows;
    int64_t live_count;
    /* Optional: which rows of a transposed A, and of B, the K terms are. */
    const int32_t *terms;
} product;

/* Rows [k, k + depth) and columns [n, n + width) of B, as it is multiplied. */
typedef struct slab {
    int64_t k, n, depth, width;
} slab;

TG_INLINE int64_t panel_of(const matrix *stored, int64_t column) {
    return column < stored->panel_width ? 0 : quick_divide(column, stored->panel_width);
}

TG_INLINE int64_t place_in_panel(const matrix *stored, int64_t column) {
    return column - panel_of(stored, column) * stored->panel_width;
}

TG_INLINE int64_t left_in_panel(const matrix *stored, int64_t column) {
    return stored->panel_width - place_in_panel(stored, column);
}

TG_INLINE void *element_at(const matrix *stored, int64_t row, int64_t column) {
    return stored->data + stored->element_bytes * (panel_of(stored, column) * stored->panel_stride +
                                                   row * stored->stride + place_in_panel(stored, column));
}

TG_INLINE const float *shifted(const float *optional, int64_t distance) {
    return optional ? optional + distance : NULL;
}

/* The columns from `n` that one slab can take. */
TG_INLINE int64_t slab_width(const product *p, int64_t n) {
    const int64_t width = tg_min(tg_min(p->n - n, TG_BRGEMM_COLUMNS), left_in_panel(&p->c, n));
    return p->arguments->transpose_b ? width : tg_min(width, left_in_panel(&p->b, n));
}

/* A slab's terms of an operand that stores them as rows, with those between them that are left out. */
TG_INLINE tg_prefetch terms_of(const product *p, const matrix *stored, slab part, int64_t column,
                               int64_t width) {
    const int64_t first = p->terms ? p->terms[part.k] : part.k;
    const int64_t count =
        p->terms ? tg_min(p->terms[part.k + part.depth - 1] + 1 - first, 2 * part.depth) : part.depth;
    return (tg_prefetch){element_at(stored, first, column), count, width, stored->stride};
}

static inline void copy_terms(const product *p, const matrix *stored, slab part, float *to, int64_t stride) {
    if (p->terms)
        tg_pack_rows(to, stride, element_at(stored, 0, part.n), stored->stride, p->terms + part.k, part.depth,
                     part.width);
    else
        tg_pack_copy(to, stride, element_at(stored, part.k, part.n), stored->stride, part.depth, part.width);
}

TG_INLINE tg_prefetch memory_of(const product *p, slab part) {
    const matrix *b = &p->b;
    if (!p->arguments->transpose_b) return terms_of(p, b, part, part.n, part.width);
    if (!p->arguments->packed_b)
        return (tg_prefetch){element_at(b, part.n, part.k), part.width, part.depth, b->stride};
    const int64_t skipped = place_in_panel(b, part.k);
    return (tg_prefetch){element_at(b, part.n, part.k - skipped), panel_of(b, skipped + part.depth - 1) + 1,
                         part.width * b->stride, b->panel_stride};
}

/* Unless B is transposed, the slab must lie in one panel. */
static inline void copy_slab(const product *p, slab part, float *to, int64_t stride) {
    const matrix *b = &p->b;
    if (!p->arguments->transpose_b) {
        copy_terms(p, b, part, to, stride);
        return;
    }
    const float *from = element_at(b, part.n, part.k);
    int64_t skipped = place_in_panel(b, part.k);
    for (int64_t done = 0; done < part.depth; skipped = 0) {
        const int64_t depth = tg_min(part.depth - done, b->panel_width - skipped);
        tg_pack_transpose(to + done * stride, stride, from, b->stride, part.width, depth);
        done += depth;
        if (done < part.depth) from += b->panel_stride - skipped;
    }
}

TG_INLINE tg_epilogue epilogue_at(const product *p, int64_t row, int64_t column) {
    const tg_epilogue *whole = &p->epilogue;
    return (tg_epilogue){shifted(whole->bias, column),
                         shifted(whole->residual, row * whole->residual_stride + column),
                         whole->residual_stride,
                         whole->relu,
                         shifted(whole->gate, row * whole->gate_stride + column),
                         whole->gate_stride};
}

enum { MOST_PREFETCHES = 2 }; /* the next slab of B, and a share of the next strip of A */

/* Where the GEMM's next call starts, from the first row of the present one's product. */
typedef struct next_call {
    int64_t row;
    slab part;
} next_call;

TG_INLINE tg_stream stream_of(const matrix *like_c, slab part, next_call next, bool goes_on) {
    const float *data = element_at(like_c, 0, part.n);
    return (tg_stream){data, like_c->stride,
                       goes_on ? (const float *)element_at(like_c, next.row, next.part.n) - data : 0};
}

/* Lists a slab's columns of C, and after the last terms those of all else that has its shape. Returns the
 * count, which is 0 if there is only a C that earlier terms have left in cache. */
TG_INLINE int list_streams_like_c(const product *p, slab part, next_call next, tg_stream *streams) {
    enum { CACHED_FLOATS = 128 * 1024 };
    const bool is_last = part.k + part.depth == p->k;
    const bool has_others = is_last && (p->epilogue.residual || p->epilogue.gate || p->upcoming_count > 0);
    if (part.k > 0 && !has_others && p->m * p->n <= CACHED_FLOATS) return 0;
    int count = 0;
    streams[count++] = stream_of(&p->c, part, next, next.part.width > 0);
    if (!has_others) return count;
    const bool goes_on = next.part.width > 0 && next.part.k == part.k;
    const tg_stream plain[] = {{p->epilogue.residual, p->epilogue.residual_stride, 0},
                               {p->epilogue.gate, p->epilogue.gate_stride, 0}};
    for (const tg_stream *each = plain; each < plain + TG_COUNT_OF(plain); each++)
        if (each->data)
            streams[count++] = (tg_stream){each->data + part.n, each->stride,
                                           goes_on ? next.row * each->stride + next.part.n - part.n : 0};
    for (int i = 0; i < p->upcoming_count; i++)
        streams[count++] = stream_of(&p->upcoming[i], part, next, goes_on);
    return count;
}

/* After a slab's live rows. The others are the epilogue of no terms. */
TG_INLINE void finish_dead_rows(const product *p, tg_brgemm *gemm) {
    if (!p->rows || !gemm->epilogue) return;
    gemm->rows += gemm->m;
    gemm->m = p->m - gemm->m;
    gemm->k = gemm->prefetch_count = gemm->stream_count = 0;
    gemm->accumulate = false;
    tg_brgemm_run(gemm);
}

TG_INLINE product strip_of(const product *p, int64_t row, int64_t count) {
    product strip = *p;
    strip.m = count;
    strip.a.data = p->arguments->transpose_a ? element_at(&p->a, 0, row) : element_at(&p->a, row, 0);
    strip.c.data = element_at(&p->c, row, 0);
    for (int i = 0; i < p->upcoming_count; i++) strip.upcoming[i].data = element_at(&p->upcoming[i], row, 0);
    strip.epilogue = epilogue_at(p, row, 0);
    return strip;
}

/* Cuts the rows evenly into runs of at most `most_rows`, so that a strip of A fits the scratch. */
TG_INLINE void for_each_strip(const product *p, int64_t most_rows, void (*multiply)(const product *)) {
    const int64_t rows =
        tg_round_up(tg_ceil_div(p->m, tg_ceil_div(p->m, most_rows)), TG_MATMUL_SLAB_ALIGNMENT);
    for (int64_t row = 0; row < p->m; row += rows) {
        const product strip = strip_of(p, row, tg_min(rows, p->m - row));
        multiply(&strip);
    }
}

TG_INLINE int64_t element_bytes(const tg_view *view) {
    return view->type == TG_F32 || view->type == TG_I32 ? 4 : 2;
}

/* Where matrix number `index` of the result's leading dimensions starts in a view, which may broadcast. */
TG_INLINE void *matrix_start(const tg_view *view, const tg_view *result, int64_t index) {
    if (!view) return NULL;
    char *start = view->data;
    for (int d = result->rank - 3; index > 0; d--) {
        if (view->size[d] > 1) start += index % result->size[d] * view->stride[d] * element_bytes(view);
        index /= result->size[d];
    }
    return start;
}

TG_INLINE int64_t row_stride(const tg_view *view) {
    return view ? view->stride[view->rank - 2] : 0;
}

TG_INLINE matrix matrix_of(const tg_view *view, bool packed) {
    return (matrix){view->data,      row_stride(view),    packed ? view->size[2] : INT64_MAX,
                    view->stride[0], element_bytes(view), view->type};
}

TG_INLINE narrow_form narrow_form_of(const tg_view *view) {
    if (!view) return (narrow_form){0};
    return (narrow_form){view->data, view->stride[view->rank - 3], row_stride(view),
                         view->size[view->rank - 1]};
}

TG_INLINE void zero_padding(const tg_view *packed, int64_t columns) {
    const int64_t width = packed->size[2];
    for (int64_t panel = 0; panel < packed->size[0]; panel++) {
        const int64_t used = tg_clamp(columns - panel * width, 0, width);
        for (int64_t row = 0; used < width && row < packed->size[1]; row++) {
            float *to = (float *)packed->data + panel * packed->stride[0] + row * packed->stride[1];
            for (int64_t j = used; j < width; j += VEC_LANES)
                vec_store_partial(to + j, vec_zero(), (int)tg_min(width - j, VEC_LANES));
        }
    }
}

TG_INLINE const tg_view *optional_operand(const tg_vertex *vertex, int which) {
    return which < vertex->operand_count ? vertex->operands[which] : NULL;
}

TG_INLINE int64_t columns_of_product(const tg_matmul_arguments *arguments, const tg_view *b,
                                     const tg_view *c) {
    if (!arguments->packed_c) return c->size[c->rank - 1];
    if (arguments->transpose_b) return b->size[b->rank - 2];
    return arguments->packed_b ? b->size[0] * b->size[2] : b->size[1];
}

/* Calls `multiply` for each matrix of the vertex's result. */
TG_INLINE tg_fault for_each_product(const tg_vertex *vertex, void (*multiply)(const product *)) {
    const tg_matmul_arguments *arguments = vertex->arguments;
    const tg_view *a = vertex->operands[TG_MATMUL_A];
    const tg_view *b = vertex->operands[TG_MATMUL_B];
    const tg_view *c = vertex->operands[TG_MATMUL_C];
    const tg_view *live = optional_operand(vertex, TG_MATMUL_LIVE);
    const tg_view *narrow_a = optional_operand(vertex, TG_MATMUL_NARROW_A);
    const tg_view *narrow_b = optional_operand(vertex, TG_MATMUL_NARROW_B);
    const tg_view *bias = optional_operand(vertex, TG_MATMUL_EPILOGUE + TG_EPILOGUE_BIAS);
    const tg_view *residual = optional_operand(vertex, TG_MATMUL_EPILOGUE + TG_EPILOGUE_RESIDUAL);
    const tg_view *gate = optional_operand(vertex, TG_MATMUL_EPILOGUE + TG_EPILOGUE_GATE);
    /* Field by field, since an initialiser would first clear it all, which a tiny product notices. */
    product p;
    p.arguments = arguments;
    p.m = c->size[c->rank - 2];
    p.n = columns_of_product(arguments, b, c);
    p.k = a->size[a->rank - (arguments->transpose_a ? 2 : 1)];
    p.a = matrix_of(a, false);
    p.b = matrix_of(b, arguments->packed_b);
    p.c = matrix_of(c, arguments->packed_c);
    p.narrow_a = narrow_form_of(narrow_a);
    p.narrow_b = narrow_form_of(narrow_b);
    p.epilogue = (tg_epilogue){bias ? bias->data : NULL, NULL, row_stride(residual),
                               arguments->relu,          NULL, row_stride(gate)};
    p.scratch = vertex->scratch;
    p.live = live ? live->data : NULL;
    p.rows = p.terms = NULL;
    p.live_count = p.upcoming_count = 0;
    int64_t count = p.m > 0 && p.n > 0;
    for (int d = 0; d < a->rank - 2; d++) count *= c->size[d];
    for (int i = TG_MATMUL_UPCOMING; count == 1 && i < vertex->operand_count; i++)
        p.upcoming[p.upcoming_count++] = matrix_of(vertex->operands[i], arguments->packed_c);
    for (int64_t index = 0; index < count; index++) {
        p.a.data = matrix_start(a, c, index);
        p.b.data = matrix_start(b, c, index);
        p.c.data = matrix_start(c, c, index);
        p.narrow_a.data = matrix_start(narrow_a, c, index);
        p.narrow_b.data = matrix_start(narrow_b, c, index);
        p.epilogue.residual = matrix_start(residual, c, index);
        p.epilogue.gate = matrix_start(gate, c, index);
        multiply(&p);
    }
    if (arguments->packed_c) zero_padding(c, p.n);
    return NULL;
}

#endif
