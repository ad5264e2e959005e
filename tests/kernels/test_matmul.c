#include <math.h>

#include "base/size.h"
#include "kernels/matmul.h"
#include "tests/support/check.h"
#include "tests/support/views.h"

enum {
    BIAS = TG_MATMUL_EPILOGUE + TG_EPILOGUE_BIAS,
    RESIDUAL = TG_MATMUL_EPILOGUE + TG_EPILOGUE_RESIDUAL,
    GATE = TG_MATMUL_EPILOGUE + TG_EPILOGUE_GATE,
    OPERANDS = TG_MATMUL_EPILOGUE + TG_EPILOGUE_OPERANDS
};

enum {
    TRANSPOSE_A = 1,
    TRANSPOSE_B = 2,
    PACKED_B = 4,
    PACKED_C = 8,
    WITH_BIAS = 16,
    WITH_RESIDUAL = 32,
    WITH_RELU = 64,
    WITH_GATE = 128,
    FLAG_COMBINATIONS = 256
};

typedef struct problem {
    int64_t m, n, k;
    int flags;
    tg_shape a_batch, b_batch; /* the leading dimensions */
    tg_method method;
    int32_t run;
    bool reals;      /* otherwise small integers, whose sums are exact */
    double zeros[2]; /* the shares of A and of B */
    bool skips_rows, pairs_terms;
    tg_shape c_batch;
    tg_view *views[OPERANDS];
} problem;

static tg_view *new_matrix(tg_random *random, tg_shape shape, int64_t rows, int64_t columns, bool packed) {
    if (packed) {
        const int64_t width = 16 * (1 + tg_random_below(random, 5));
        return view_new(random, TG_F32, TG_SHAPE(tg_ceil_div(columns, width), rows, width));
    }
    shape.size[shape.rank++] = rows;
    shape.size[shape.rank++] = columns;
    return view_new(random, TG_F32, shape);
}

static int64_t index_of(const tg_view *view, bool packed, int64_t matrix, int64_t row, int64_t column) {
    const int64_t width = view->size[view->rank - 1];
    return ((packed ? column / width : matrix) * view->size[view->rank - 2] + row) * width + column % width;
}

static void make_operands(problem *p, tg_random *random) {
    const bool transpose_a = p->flags & TRANSPOSE_A, transpose_b = p->flags & TRANSPOSE_B;
    const int64_t b_columns = transpose_b ? p->k : p->n;
    assert_true(tg_shape_broadcast(&p->a_batch, &p->b_batch, &p->c_batch));
    tg_shape ones = p->c_batch;
    for (int d = 0; d < ones.rank; d++) ones.size[d] = 1;
    tg_view **views = p->views;
    views[TG_MATMUL_A] =
        new_matrix(random, p->a_batch, transpose_a ? p->k : p->m, transpose_a ? p->m : p->k, false);
    views[TG_MATMUL_B] =
        new_matrix(random, p->b_batch, transpose_b ? p->n : p->k, b_columns, p->flags & PACKED_B);
    if (p->pairs_terms) {
        view_free(views[TG_MATMUL_B]);
        views[TG_MATMUL_B] = view_new(random, TG_F32, TG_SHAPE(tg_ceil_div(p->n, 64), p->k, 64));
    }
    views[TG_MATMUL_C] = new_matrix(random, p->c_batch, p->m, p->n, p->flags & PACKED_C);
    if ((p->flags & (PACKED_B | PACKED_C | TRANSPOSE_B)) == (PACKED_B | PACKED_C)) {
        /* No operand gives the true N, so the two must have the same panels. */
        const tg_view *b = views[TG_MATMUL_B];
        view_free(views[TG_MATMUL_C]);
        views[TG_MATMUL_C] = view_new(random, TG_F32, TG_SHAPE(b->size[0], p->m, b->size[2]));
    }
    if (p->flags & WITH_BIAS) views[BIAS] = new_matrix(random, ones, 1, p->n, false);
    if (p->flags & WITH_RESIDUAL) views[RESIDUAL] = new_matrix(random, p->c_batch, p->m, p->n, false);
    if (p->flags & WITH_GATE) views[GATE] = new_matrix(random, p->c_batch, p->m, p->n, false);
    for (int i = 0; i < OPERANDS; i++) {
        if (!views[i] || i == TG_MATMUL_C) continue;
        if (p->reals)
            view_fill_uniform(views[i], random, -1, 1);
        else
            view_fill_integers(views[i], random, -3, 3);
        for (int64_t e = 0; i <= TG_MATMUL_B && p->zeros[i] > 0 && e < tg_view_count(views[i]); e++)
            if (tg_random_uniform(random) < p->zeros[i]) view_set(views[i], e, 0);
    }
    const tg_view *b = views[TG_MATMUL_B];
    for (int64_t row = 0; p->flags & PACKED_B && row < b->size[1]; row++)
        for (int64_t j = b_columns; j < b->size[0] * b->size[2]; j++)
            view_set(b, index_of(b, true, 0, row, j), 0);
}

static int64_t broadcast_index(const tg_shape *batch, const tg_shape *whole, int64_t index) {
    int64_t result = 0;
    for (int d = 0; d < whole->rank; d++) {
        const int64_t place = index / tg_shape_product(whole, d + 1, whole->rank) % whole->size[d];
        result = result * batch->size[d] + place % batch->size[d];
    }
    return result;
}

/* `count` rows of length K, from an operand that stores them as rows or as columns. */
static double *read_along_k(const tg_view *view, bool packed, bool as_columns, int64_t matrix, int64_t count,
                            int64_t k) {
    double *values = calloc((size_t)(count * k + 1), sizeof *values);
    assert_non_null(values);
    for (int64_t i = 0; i < count; i++)
        for (int64_t j = 0; j < k; j++)
            values[i * k + j] =
                view_get(view, index_of(view, packed, matrix, as_columns ? j : i, as_columns ? i : j));
    return values;
}

static double finish(const problem *p, double sum, int64_t index) {
    if (p->views[BIAS]) sum += view_get(p->views[BIAS], index % p->n);
    if (p->views[RESIDUAL]) sum += view_get(p->views[RESIDUAL], index);
    if (p->flags & WITH_RELU && sum < 0) sum = 0;
    return p->views[GATE] && view_get(p->views[GATE], index) <= 0 ? 0 : sum;
}

static tg_view *reference(const problem *p) {
    tg_view *expected = view_clone(NULL, p->views[TG_MATMUL_C]);
    for (int64_t i = 0; i < tg_view_count(expected); i++) view_set(expected, i, 0);
    for (int64_t matrix = 0; matrix < tg_shape_count(&p->c_batch); matrix++) {
        double *a = read_along_k(p->views[TG_MATMUL_A], false, p->flags & TRANSPOSE_A,
                                 broadcast_index(&p->a_batch, &p->c_batch, matrix), p->m, p->k);
        double *b = read_along_k(p->views[TG_MATMUL_B], p->flags & PACKED_B, !(p->flags & TRANSPOSE_B),
                                 broadcast_index(&p->b_batch, &p->c_batch, matrix), p->n, p->k);
        for (int64_t i = 0; i < p->m; i++) {
            for (int64_t j = 0; j < p->n; j++) {
                double sum = 0;
                for (int64_t k = 0; k < p->k; k++) sum += a[i * p->k + k] * b[j * p->k + k];
                view_set(expected, index_of(expected, p->flags & PACKED_C, matrix, i, j),
                         finish(p, sum, (matrix * p->m + i) * p->n + j));
            }
        }
        free(a);
        free(b);
    }
    return expected;
}

static tg_view *narrow_form(const problem *p, int operand, int32_t panel, tg_isa isa, tg_random *random) {
    const bool is_a = operand == TG_MATMUL_A, transpose_a = p->flags & TRANSPOSE_A;
    const tg_narrowing how = {p->method, p->run, panel, is_a ? transpose_a : !(p->flags & TRANSPOSE_B),
                              !is_a && p->flags & PACKED_B};
    tg_shape shape = is_a ? p->a_batch : p->b_batch;
    const tg_view *b = p->views[TG_MATMUL_B];
    shape.size[shape.rank++] = tg_ceil_div(p->k, p->run);
    shape.size[shape.rank++] =
        is_a ? p->m
             : tg_ceil_div(how.is_packed && how.terms_are_rows ? b->size[0] * b->size[2] : p->n, panel);
    shape.size[shape.rank++] = is_a ? tg_narrow_row_words(p->run) : tg_narrow_panel_words(p->run) * panel;
    tg_view *form = view_new(random, TG_I32, shape);
    const tg_view *operands[] = {p->views[operand], transpose_a ? p->views[TG_MATMUL_LIVE] : NULL, form};
    assert_null(call_kernel(&tg_kernel_narrow, isa, (tg_vertex){operands, 3, &how, .scratch = NULL}, 0));
    return form;
}

static bool can_run(tg_method method, tg_isa isa) {
    if (method == TG_METHOD_AMX) return isa == TG_ISA_AVX512;
    return method != TG_METHOD_BF16 || tg_isa_multiplies_bf16(isa);
}

/* Runs on copies of the operands with new strides, and returns the result. */
static tg_view *run(const problem *p, tg_isa isa, bool takes_short_cuts, tg_random *random) {
    const tg_matmul_arguments arguments = {
        .relu = p->flags & WITH_RELU,
        .transpose_a = p->flags & TRANSPOSE_A,
        .transpose_b = p->flags & TRANSPOSE_B,
        .packed_b = p->flags & PACKED_B,
        .packed_c = p->flags & PACKED_C,
        .uses_vnni = takes_short_cuts && tg_isa_has_vnni(isa),
        .uses_winograd = takes_short_cuts && tg_isa_has_vnni(isa),
        .narrows_a = random && p->method != TG_METHOD_F32 && tg_random_below(random, 2),
        .narrows_b = random && p->method != TG_METHOD_F32 && tg_random_below(random, 2),
        .mixes_rows = p->flags & TRANSPOSE_A,
        .pairs_terms = p->pairs_terms,
        .method = p->method,
        .run = p->run,
        .copy_a = takes_short_cuts && p->flags & TRANSPOSE_A,
        .skips_zeros = takes_short_cuts && p->zeros[0] + p->zeros[1] > 0,
        .skips_rows = takes_short_cuts && p->skips_rows};
    tg_view *views[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) views[i] = view_clone(random, p->views[i]);
    if (p->method != TG_METHOD_F32) {
        const tg_view *b = p->views[TG_MATMUL_B];
        const int64_t panel = p->flags & PACKED_B ? b->size[2]
                              : takes_short_cuts  ? tg_isa_panel_width(isa)
                                                  : 48;
        if (!arguments.narrows_a) views[TG_MATMUL_NARROW_A] = narrow_form(p, TG_MATMUL_A, 0, isa, random);
        if (!arguments.narrows_b)
            views[TG_MATMUL_NARROW_B] = narrow_form(p, TG_MATMUL_B, (int32_t)panel, isa, random);
    }
    const tg_view *c = views[TG_MATMUL_C];
    const int64_t n = arguments.packed_b && arguments.packed_c ? c->size[0] * c->size[2] : p->n;
    const tg_vertex vertex = {.operands = (const tg_view *const *)views,
                              .operand_count = p->flags < WITH_BIAS ? TG_MATMUL_EPILOGUE : OPERANDS,
                              .arguments = &arguments};
    assert_null(call_kernel(p->method != TG_METHOD_F32 ? &tg_kernel_matmul_narrow : &tg_kernel_matmul, isa,
                            vertex, tg_matmul_scratch_bytes(&arguments, p->m, n, p->k)));
    for (int i = 0; i < OPERANDS; i++) {
        if (!views[i] || i == TG_MATMUL_C) continue;
        assert_true(!p->views[i] || views_have_same_bits(views[i], p->views[i]));
        view_free(views[i]);
    }
    return views[TG_MATMUL_C];
}

static void check_and_release(problem *p, tg_random *random) {
    tg_view *expected = reference(p);
    double tolerance = p->reals ? 2e-7 * (double)(p->k + 4) : 0;
    /* A term that is lost or misplaced is an error of 1 or more. */
    if (p->method == TG_METHOD_INT16) tolerance = (p->reals ? 6e-4 : 6e-3) * sqrt((double)p->k);
    FOR_EACH_ISA(isa) {
        if (!can_run(p->method, isa)) continue;
        const bool takes_short_cuts =
            tg_random_below(random, 2) || p->skips_rows || p->zeros[0] + p->zeros[1] > 0;
        tg_view *actual = run(p, isa, takes_short_cuts, random);
        for (int64_t i = 0; i < tg_view_count(expected); i++) {
            const double got = view_get(actual, i), wanted = view_get(expected, i);
            if (got == wanted || fabs(got - wanted) <= tolerance || (isnan(got) && isnan(wanted))) continue;
            fail_msg("%s, %d x %d x %d, flags %d: element %d is %g, not %g", tg_isa_name(isa), (int)p->m,
                     (int)p->n, (int)p->k, p->flags, (int)i, got, wanted);
        }
        if (p->reals) {
            tg_view *dense = run(p, isa, !takes_short_cuts, NULL);
            assert_true(views_have_same_bits(actual, dense));
            view_free(dense);
        }
        view_free(actual);
    }
    view_free(expected);
    for (int i = 0; i < OPERANDS; i++) view_free(p->views[i]);
}

static void check(problem p, tg_random *random) {
    if (p.flags & PACKED_C) p.flags &= WITH_BIAS - 1;
    make_operands(&p, random);
    check_and_release(&p, random);
}

static int64_t up_to(tg_random *random, int64_t most) {
    return 1 + tg_random_below(random, most);
}

TEST(every_combination_of_flags_is_exact_on_integers) {
    tg_random random = {.key = 1};
    for (int flags = 0; flags < FLAG_COMBINATIONS; flags++)
        check(
            (problem){
                .m = up_to(&random, 27), .n = up_to(&random, 140), .k = up_to(&random, 40), .flags = flags},
            &random);
}

static void narrow(tg_view **view, tg_random *random) {
    tg_shape shape = {.rank = (*view)->rank};
    for (int d = 0; d < shape.rank; d++) shape.size[d] = (*view)->size[d];
    tg_view *narrowed = view_new(random, TG_BF16, shape);
    for (int64_t i = 0; i < tg_view_count(narrowed); i++) view_set(narrowed, i, view_get(*view, i));
    view_free(*view);
    *view = narrowed;
}

static problem narrow_problem(tg_method method, int flags, tg_random *random) {
    problem p = {.m = up_to(random, flags % 17 ? 27 : 100),
                 .n = up_to(random, 140),
                 .k = up_to(random, flags % 7 ? 40 : 600),
                 .method = method,
                 .run = (int32_t)up_to(random, TG_LONGEST_RUN / TG_RUN_GRANULE) * TG_RUN_GRANULE,
                 .flags = flags & PACKED_C ? flags % WITH_BIAS : flags};
    if (method == TG_METHOD_BF16 && tg_random_below(random, 2) && tg_amx_is_ready()) p.method = TG_METHOD_AMX;
    return p;
}

TEST(bf16_products_are_exact_on_integers_and_int16_products_are_close) {
    tg_random random = {.key = 9};
    for (int turn = 0; turn < 2 * FLAG_COMBINATIONS; turn++) {
        problem p = narrow_problem(turn % 2 ? TG_METHOD_BF16 : TG_METHOD_INT16, turn / 2, &random);
        p.reals = turn % 6 == 0;
        if (!(p.flags & (PACKED_B | PACKED_C)) && turn % 5 == 0) {
            p.a_batch = TG_SHAPE(2, 1);
            p.b_batch = TG_SHAPE(2, 3);
        }
        make_operands(&p, &random);
        for (int i = TG_MATMUL_A; i <= TG_MATMUL_B; i++)
            if (tg_random_below(&random, 2)) narrow(&p.views[i], &random);
        check_and_release(&p, &random);
    }
}

TEST(narrow_products_give_infinities_and_nans_where_f32_does) {
    static const double specials[] = {INFINITY, -INFINITY, NAN};
    tg_random random = {.key = 19};
    for (int turn = 0; turn < FLAG_COMBINATIONS; turn++) {
        const int flags = turn / 2 % WITH_BIAS + WITH_BIAS * (int)tg_random_below(&random, 16);
        problem p = narrow_problem(turn % 4 ? TG_METHOD_INT16 : TG_METHOD_BF16, flags, &random);
        if ((p.flags & (PACKED_B | PACKED_C | TRANSPOSE_B)) == (PACKED_B | PACKED_C)) p.flags &= ~PACKED_C;
        make_operands(&p, &random);
        for (int64_t left = up_to(&random, 4); left > 0; left--) {
            const int64_t i = tg_random_below(&random, p.m), j = tg_random_below(&random, p.n);
            const int64_t k = tg_random_below(&random, p.k);
            const bool in_a = tg_random_below(&random, 2),
                       turns = p.flags & (in_a ? TRANSPOSE_A : TRANSPOSE_B);
            const int64_t row = in_a ? i : k, column = in_a ? k : j;
            const tg_view *view = p.views[in_a ? TG_MATMUL_A : TG_MATMUL_B];
            view_set(
                view,
                index_of(view, !in_a && p.flags & PACKED_B, 0, turns ? column : row, turns ? row : column),
                specials[tg_random_below(&random, TG_COUNT_OF(specials))]);
        }
        check_and_release(&p, &random);
    }
}

TEST(narrow_products_leave_out_dead_rows_and_terms) {
    tg_random random = {.key = 20};
    for (int turn = 0; turn < 64; turn++) {
        static const int layouts[] = {0, PACKED_B | WITH_BIAS, PACKED_B | TRANSPOSE_B | WITH_RESIDUAL,
                                      TRANSPOSE_A | PACKED_C};
        problem p = narrow_problem(turn & 4 ? TG_METHOD_BF16 : TG_METHOD_INT16, layouts[turn % 4], &random);
        const bool of_terms = p.flags & TRANSPOSE_A;
        if (of_terms) p.k += 300;
        make_operands(&p, &random);
        const int64_t rows = of_terms ? p.k : p.m, columns = of_terms ? p.m : p.k;
        const tg_view *live = p.views[TG_MATMUL_LIVE] = view_new(&random, TG_F32, TG_SHAPE(rows));
        const double share = floor(turn / 8.0) / 7;
        for (int64_t row = 0; row < rows; row++) {
            view_set(live, row, tg_random_uniform(&random) < share);
            for (int64_t j = 0; view_get(live, row) == 0 && j < columns; j++)
                view_set(p.views[TG_MATMUL_A], row * columns + j, 0);
        }
        FOR_EACH_ISA(isa) {
            if (!can_run(p.method, isa)) continue;
            problem spoiled = p;
            const tg_view *a = spoiled.views[TG_MATMUL_A] = view_clone(&random, p.views[TG_MATMUL_A]);
            for (int64_t i = 0; i < rows * columns; i++)
                if (view_get(live, i / columns) == 0) view_set(a, i, i % 3 ? 1e30 : INFINITY);
            tg_view *results[] = {run(&p, isa, true, &random), run(&spoiled, isa, true, &random)};
            assert_true(views_have_same_bits(results[0], results[1]));
            view_free(results[0]);
            view_free(results[1]);
            view_free(spoiled.views[TG_MATMUL_A]);
        }
        check_and_release(&p, &random);
    }
}

TEST(int16_bits_ignore_who_narrows_and_which_instructions_multiply) {
    tg_random random = {.key = 21};
    for (int turn = 0; turn < 24; turn++) {
        problem p = narrow_problem(TG_METHOD_INT16, turn % 2 + turn / 2 % 2 * TRANSPOSE_B, &random);
        p.m += turn % 5 ? 20 : 200; /* in strips */
        p.n += turn == 10 ? 260 : 64;
        p.k = up_to(&random, 400);
        p.reals = true;
        make_operands(&p, &random);
        for (int i = TG_MATMUL_A; i <= TG_MATMUL_B; i++) /* outliers, whose sums overflow 16 bits */
            for (int64_t e = 0; e < tg_view_count(p.views[i]); e += up_to(&random, 200))
                view_set(p.views[i], e, 40 * view_get(p.views[i], e));
        const tg_view *live = p.views[TG_MATMUL_LIVE] =
            turn % 3 || turn % 4 == 3
                ? NULL
                : view_new(&random, TG_F32, TG_SHAPE(p.flags & TRANSPOSE_A ? p.k : p.m));
        for (int64_t i = 0; live && i < live->size[0]; i++)
            view_set(live, i, tg_random_below(&random, 5) > 0);
        tg_view *expected = run(&p, TG_ISA_PLAIN, false, NULL);
        FOR_EACH_ISA(isa) {
            tg_view *results[] = {run(&p, isa, false, NULL), run(&p, isa, true, &random)};
            assert_true(views_have_same_bits(results[0], results[1]));
            for (int64_t i = 0; i < tg_view_count(expected); i++)
                assert_true(fabs(view_get(results[1], i) - view_get(expected, i)) < 1e-3);
            view_free(results[0]);
            view_free(results[1]);
        }
        view_free(expected);
        for (int i = 0; i < OPERANDS; i++) view_free(p.views[i]);
    }
}

TEST(very_sparse_rows_of_a_narrow_product_are_exact_whatever_the_others_hold) {
    static const int layouts[] = {PACKED_B | WITH_BIAS | WITH_RELU, TRANSPOSE_B | WITH_RESIDUAL | WITH_GATE,
                                  TRANSPOSE_A | PACKED_C};
    tg_random random = {.key = 22};
    for (int turn = 0; turn < 6; turn++) {
        problem p = {.m = turn ? 40 : 420, .n = 144, .k = 192, .flags = layouts[turn % 3]};
        p.method = TG_METHOD_INT16;
        p.run = 96;
        p.zeros[0] = 0.97;
        make_operands(&p, &random);
        const bool has_dense_rows = turn < 3 && !(p.flags & TRANSPOSE_A);
        for (int64_t i = 0; has_dense_rows && i < p.m * p.k; i++)
            if (i / p.k % 3 == 0) view_set(p.views[TG_MATMUL_A], i, (double)up_to(&random, 3));
        tg_view *expected = reference(&p);
        FOR_EACH_ISA(isa) {
            if (tg_isa_vector_width(isa) < 8) continue;
            tg_view *actual = run(&p, isa, true, &random);
            for (int64_t i = 0; i < tg_view_count(expected); i++)
                assert_true((has_dense_rows && i / p.n % 3 == 0) ||
                            view_get(actual, i) == view_get(expected, i));
            view_free(actual);
        }
        view_free(expected);
        check_and_release(&p, &random);
    }
}

TEST(paired_terms_are_exact_on_integers_and_close_on_reals) {
    tg_random random = {.key = 23};
    for (int turn = 0; turn < 32; turn++)
        check((problem){.m = turn == 5 ? 453 : up_to(&random, 14),
                        .n = 63 + up_to(&random, 80),
                        .k = turn < 5 ? turn : up_to(&random, 330),
                        .flags = PACKED_B + WITH_BIAS * (turn % 16),
                        .reals = turn >= 16,
                        .pairs_terms = true},
              &random);
}

static void scale_element(const tg_view *view, int64_t index, double factor) {
    view_set(view, index, factor * view_get(view, index));
}

enum { UNEVEN_TURNS = 6, EVEN_TURNS = 4 };

/* Rows, columns and terms of any magnitude, zeros and infinities among them. In the later turns the columns
 * differ so little that they are not scaled. */
static void spread_magnitudes(const problem *p, int turn, tg_random *random) {
    const tg_view *a = p->views[TG_MATMUL_A], *b = p->views[TG_MATMUL_B];
    for (int64_t row = 0; row < p->m; row++) {
        const double factor = row == 3 ? 0 : pow(10, 44 * tg_random_uniform(random) - 22);
        for (int64_t k = 0; k < p->k; k++) scale_element(a, row * p->k + k, factor);
    }
    for (int64_t column = 0; column < p->n; column++) {
        const double place = tg_random_uniform(random);
        const double factor = turn >= UNEVEN_TURNS  ? pow(2, 1.4 * place + 7 * (turn - 8))
                              : column == turn * 19 ? 0
                                                    : pow(10, 16 * place - 8);
        for (int64_t k = 0; k < p->k; k++) scale_element(b, index_of(b, true, 0, k, column), factor);
    }
    const int64_t term = tg_random_below(random, p->k);
    for (int64_t row = 0; turn % 2 && row < p->m; row++) scale_element(a, row * p->k + term, 1e6);
    for (int64_t column = 0; turn % 2 && column < p->n; column++)
        scale_element(b, index_of(b, true, 0, term, column), 1e-6);
    view_set(a, 5 * p->k + term, turn % 3 ? INFINITY : NAN);
    if (turn == 2) view_set(b, index_of(b, true, 0, term, 70), -INFINITY);
}

TEST(paired_terms_keep_the_accuracy_of_each_element_and_the_bits_of_live_rows) {
    tg_random random = {.key = 24};
    for (int turn = 0; turn < UNEVEN_TURNS + EVEN_TURNS; turn++) {
        problem p = {.m = 23, .n = 128, .k = 300, .flags = PACKED_B, .reals = true, .pairs_terms = true};
        make_operands(&p, &random);
        spread_magnitudes(&p, turn, &random);
        problem magnitudes = p, masked = p;
        for (int i = TG_MATMUL_A; i <= TG_MATMUL_B; i++) {
            const tg_view *view = magnitudes.views[i] = view_clone(NULL, p.views[i]);
            for (int64_t e = 0; e < tg_view_count(view); e++) view_set(view, e, fabs(view_get(view, e)));
        }
        tg_view *expected = reference(&p), *bounds = reference(&magnitudes);
        tg_view *live = masked.views[TG_MATMUL_LIVE] = view_new(&random, TG_F32, TG_SHAPE(p.m));
        masked.skips_rows = true;
        for (int64_t row = 0; row < p.m; row++) view_set(live, row, (row + turn) % 3 > 0);
        FOR_EACH_ISA(isa) {
            tg_view *all = run(&p, isa, false, NULL), *some = run(&masked, isa, true, &random);
            for (int64_t i = 0; i < p.m * p.n; i++) {
                const double exact = view_get(expected, i), found = view_get(all, i);
                assert_true(found == exact || (isnan(found) && isnan(exact)) ||
                            (isfinite(exact) && fabs(found - exact) <= 5e-7 * view_get(bounds, i)));
                if (!isnan(found)) assert_true(view_get(some, i) == (view_get(live, i / p.n) ? found : 0));
            }
            view_free(all);
            view_free(some);
        }
        tg_view *views[] = {expected,   bounds,     live,      magnitudes.views[0], magnitudes.views[1],
                            p.views[0], p.views[1], p.views[2]};
        for (int i = 0; i < TG_COUNT_OF(views); i++) view_free(views[i]);
    }
}

TEST(deep_sums_are_close_and_their_bits_ignore_strides) {
    tg_random random = {.key = 2};
    for (int layout = 0; layout < WITH_BIAS; layout++)
        check((problem){.m = 8 + up_to(&random, 12),
                        .n = 50 + up_to(&random, 40),
                        .k = 500 + up_to(&random, 600),
                        .flags = layout | (FLAG_COMBINATIONS - WITH_BIAS),
                        .reals = true},
              &random);
}

TEST(narrow_and_deep_products_stay_inside_their_scratch) {
    tg_random random = {.key = 3};
    for (int layout = 0; layout < WITH_BIAS; layout++)
        check((problem){.m = 13, .n = up_to(&random, 40), .k = 100 + up_to(&random, 600), .flags = layout},
              &random);
}

TEST(a_tall_transposed_operand_gives_the_same_bits_in_strips) {
    static const int flags[] = {PACKED_C, WITH_RESIDUAL | WITH_GATE, TRANSPOSE_B};
    tg_random random = {.key = 7};
    for (int i = 0; i < TG_COUNT_OF(flags); i++)
        check((problem){.m = 289 + 150 * i,
                        .n = 70 - 30 * i,
                        .k = 150,
                        .flags = TRANSPOSE_A | flags[i],
                        .reals = true},
              &random);
}

TEST(skipping_zeros_keeps_the_bits) {
    tg_random random = {.key = 10};
    for (int trial = 0; trial < 48; trial++) {
        const bool in_b = trial % 3 == 2;
        problem p = {.m = 30 + up_to(&random, trial % 8 ? 60 : 300),
                     .n = 60 + up_to(&random, trial % 7 ? 90 : 240),
                     .k = 30 + up_to(&random, 130),
                     .reals = true};
        p.flags =
            in_b ? TRANSPOSE_A | PACKED_C : trial % WITH_BIAS + WITH_BIAS * (int)tg_random_below(&random, 16);
        p.zeros[in_b] = 0.8 + 0.1 * tg_random_uniform(&random);
        check(p, &random);
    }
}

static void clear_row(tg_view *view, int64_t row) {
    for (int64_t j = 0; j < view->size[1]; j++) view_set(view, row * view->size[1] + j, 0);
}

/* None, a few, most or all of them. */
static double share_of_dead_rows(int trial) {
    return (const double[]){0, 0.1, 0.4, 0.9, 1}[trial % 5];
}

TEST(skipping_rows_of_zeros_keeps_the_bits) {
    tg_random random = {.key = 12};
    for (int trial = 0; trial < 80; trial++) {
        problem p = {.m = up_to(&random, trial % 9 ? 50 : 400),
                     .n = up_to(&random, 150),
                     .k = up_to(&random, trial % 7 ? 90 : 600),
                     .flags = trial % WITH_BIAS,
                     .reals = true,
                     .skips_rows = true};
        if (!(p.flags & PACKED_C)) p.flags += WITH_BIAS * (int)tg_random_below(&random, 16);
        make_operands(&p, &random);
        tg_view *sparse = p.views[(p.flags & 7) == TRANSPOSE_A && trial % 3 ? TG_MATMUL_B : TG_MATMUL_A];
        for (int64_t row = 0; row < sparse->size[0]; row++)
            if (tg_random_uniform(&random) < share_of_dead_rows(trial)) clear_row(sparse, row);
        check_and_release(&p, &random);
    }
}

/* A dead row of NaN would show if it were multiplied. */
TEST(dead_rows_are_taken_for_zeros) {
    tg_random random = {.key = 13};
    for (int trial = 1; trial < 20; trial++) {
        problem p = {.m = 30 + up_to(&random, 30),
                     .n = up_to(&random, 150),
                     .k = up_to(&random, 300),
                     .flags = (trial % 2 ? PACKED_B : 0) + WITH_BIAS * (trial % 16),
                     .skips_rows = true};
        make_operands(&p, &random);
        tg_view *live = p.views[TG_MATMUL_LIVE] = view_new(&random, TG_F32, TG_SHAPE(p.m));
        for (int64_t row = 0; row < p.m; row++) {
            view_set(live, row, row == 7 || tg_random_uniform(&random) < share_of_dead_rows(trial) ? 0 : 2);
            if (view_get(live, row) == 0) clear_row(p.views[TG_MATMUL_A], row);
        }
        tg_view *expected = reference(&p);
        view_set(p.views[TG_MATMUL_A], 7 * p.k, NAN);
        FOR_EACH_ISA(isa) {
            tg_view *actual = run(&p, isa, true, &random);
            for (int64_t i = 0; i < p.m * p.n; i++) assert_true(view_get(actual, i) == view_get(expected, i));
            view_free(actual);
        }
        view_free(expected);
        for (int i = 0; i < OPERANDS; i++) view_free(p.views[i]);
    }
}

TEST(a_skipped_zero_still_makes_nan_of_an_infinity) {
    tg_random random = {.key = 11};
    for (int sparse = 0; sparse < 2; sparse++) {
        problem p = {.m = 130, .n = 130, .k = 100, .flags = TRANSPOSE_A | PACKED_C};
        p.zeros[sparse] = 0.9;
        make_operands(&p, &random);
        view_set(p.views[!sparse], 70 * 130 + 129, INFINITY);
        view_set(p.views[!sparse], 0, NAN);
        view_set(p.views[sparse], 99 * 130 + 5, NAN);
        check_and_release(&p, &random);
    }
}

TEST(sizes_of_zero_and_one_work) {
    static const int64_t sizes[] = {0, 1, 17};
    tg_random random = {.key = 4};
    for (int layout = 0; layout < WITH_BIAS; layout++)
        for (int i = 0; i < 27; i++)
            check((problem){.m = sizes[i % 3],
                            .n = sizes[i / 3 % 3],
                            .k = sizes[i / 9],
                            .flags = layout | WITH_BIAS | WITH_RESIDUAL},
                  &random);
}

TEST(leading_dimensions_broadcast) {
    tg_random random = {.key = 5};
    for (int trial = 0; trial < 60; trial++) {
        problem p = {.m = up_to(&random, 15), .n = up_to(&random, 20), .k = up_to(&random, 9)};
        p.flags = (int)tg_random_below(&random, FLAG_COMBINATIONS) & ~(PACKED_B | PACKED_C);
        p.a_batch.rank = p.b_batch.rank = 1 + trial % 3;
        for (int d = 0; d < p.a_batch.rank; d++) {
            const int64_t size = trial % 20 ? up_to(&random, 3) : 0;
            p.a_batch.size[d] = tg_random_below(&random, 3) ? size : 1;
            p.b_batch.size[d] = tg_random_below(&random, 3) ? size : 1;
        }
        check(p, &random);
    }
}

TEST(a_nan_passes_relu_but_not_a_closed_gate) {
    tg_random random = {.key = 6};
    problem p = {.m = 3, .n = 70, .k = 5, .flags = WITH_RELU | WITH_GATE};
    make_operands(&p, &random);
    view_set(p.views[TG_MATMUL_A], 0, NAN);
    view_set(p.views[GATE], 100, NAN);
    check_and_release(&p, &random);
}

TEST(scratch_is_bounded_and_small_for_small_blocks) {
    const tg_matmul_arguments forward = {.packed_b = true};
    const tg_matmul_arguments backward = {.packed_b = true, .transpose_b = true};
    assert_int_equal(tg_matmul_scratch_bytes(&forward, 256, 256, 4096), 0);
    assert_in_range(tg_matmul_scratch_bytes(&backward, 1, 10, 10), 1, 1024);
    assert_in_range(tg_matmul_scratch_bytes(&backward, TG_MAX_ELEMENTS, TG_MAX_ELEMENTS, TG_MAX_ELEMENTS), 1,
                    32768);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_combination_of_flags_is_exact_on_integers),
        cmocka_unit_test(bf16_products_are_exact_on_integers_and_int16_products_are_close),
        cmocka_unit_test(narrow_products_give_infinities_and_nans_where_f32_does),
        cmocka_unit_test(narrow_products_leave_out_dead_rows_and_terms),
        cmocka_unit_test(int16_bits_ignore_who_narrows_and_which_instructions_multiply),
        cmocka_unit_test(very_sparse_rows_of_a_narrow_product_are_exact_whatever_the_others_hold),
        cmocka_unit_test(paired_terms_are_exact_on_integers_and_close_on_reals),
        cmocka_unit_test(paired_terms_keep_the_accuracy_of_each_element_and_the_bits_of_live_rows),
        cmocka_unit_test(deep_sums_are_close_and_their_bits_ignore_strides),
        cmocka_unit_test(narrow_and_deep_products_stay_inside_their_scratch),
        cmocka_unit_test(a_tall_transposed_operand_gives_the_same_bits_in_strips),
        cmocka_unit_test(skipping_zeros_keeps_the_bits),
        cmocka_unit_test(skipping_rows_of_zeros_keeps_the_bits),
        cmocka_unit_test(dead_rows_are_taken_for_zeros),
        cmocka_unit_test(a_skipped_zero_still_makes_nan_of_an_infinity),
        cmocka_unit_test(sizes_of_zero_and_one_work),
        cmocka_unit_test(leading_dimensions_broadcast),
        cmocka_unit_test(a_nan_passes_relu_but_not_a_closed_gate),
        cmocka_unit_test(scratch_is_bounded_and_small_for_small_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
