#include <math.h>

#include "kernels/simd/brgemm.h"
#include "kernels/simd/pack.h"
#include "tests/support/check.h"
#include "tests/support/views.h"

/* Outside kernels/simd the headers declare the plain functions. */
#define VARIANTS(name) __typeof__(name##_plain) name##_avx2, name##_avx512, name##_neon
#ifdef __x86_64__
#define VARIANT(name, isa)                                                                                   \
    ((isa) == TG_ISA_AVX512 ? name##_avx512 : (isa) == TG_ISA_AVX2 ? name##_avx2 : name##_plain)
#elif defined(__aarch64__)
#define VARIANT(name, isa) ((isa) == TG_ISA_NEON ? name##_neon : name##_plain)
#else
#define VARIANT(name, isa) name##_plain
#endif
VARIANTS(tg_brgemm_run);
VARIANTS(tg_pack_copy);
VARIANTS(tg_pack_transpose);

enum { POOL = 32768, MAX_TERMS = 4 };

/* The promised chain of multiply-adds, one element at a time. */
static float chain(const tg_brgemm *gemm, tg_isa isa, float sum, int64_t i, int64_t j) {
    for (int64_t t = 0; t < (gemm->terms ? gemm->term_count : 1); t++) {
        const tg_brgemm_term term = gemm->terms ? gemm->terms[t] : (tg_brgemm_term){0, 0};
        for (int64_t k = 0; k < gemm->k; k++) {
            const float a = gemm->a[term.a + i * gemm->a_row_stride + k * gemm->a_k_stride];
            const float b = gemm->b[term.b + k * gemm->b_stride + j];
            sum = isa == TG_ISA_PLAIN ? a * b + sum : fmaf(a, b, sum);
        }
    }
    const tg_epilogue *epilogue = gemm->epilogue;
    if (!epilogue) return sum;
    if (epilogue->bias) sum += epilogue->bias[j];
    if (epilogue->residual) sum += epilogue->residual[i * epilogue->residual_stride + j];
    if (epilogue->relu && sum < 0) sum = 0;
    return epilogue->gate && epilogue->gate[i * epilogue->gate_stride + j] <= 0 ? 0 : sum;
}

static int64_t signed_below(tg_random *random, int64_t bound) {
    return tg_random_below(random, 2 * bound - 1) - bound + 1;
}

static const float *maybe(tg_random *random, const float *pool) {
    return tg_random_below(random, 2) ? pool + signed_below(random, 100) : NULL;
}

/* Everything that is read comes from around the middle of one pool, with strides of either sign. */
static void check_product(tg_random *random, const float *pool, int64_t m, int64_t n, int layout) {
    tg_brgemm_term terms[MAX_TERMS];
    for (int t = 0; t < MAX_TERMS; t++)
        terms[t] = (tg_brgemm_term){signed_below(random, 500), signed_below(random, 500)};
    tg_epilogue epilogue = {.bias = maybe(random, pool), .residual_stride = 91, .gate_stride = -77};
    epilogue.residual = maybe(random, pool);
    epilogue.relu = tg_random_below(random, 2);
    epilogue.gate = maybe(random, pool);
    const tg_prefetch regions[] = {{pool, 3, 200, 300}, {pool, 0, 0, 0}, {pool, 90, 8, 64}};
    tg_brgemm gemm = {.m = m, .n = n, .a = pool, .b = pool + 1, .prefetches = regions};
    gemm.k = tg_random_below(random, 11);
    if (tg_random_below(random, 16) == 0) gemm.k += 48; /* stretches of several turns */
    gemm.a_row_stride = layout == 0 ? 1 : signed_below(random, 100);
    gemm.a_k_stride = layout == 1 ? 1 : signed_below(random, 100);
    gemm.b_stride = tg_random_below(random, 3) == 0 ? 16 : signed_below(random, 200); /* 16: dense panels */
    gemm.terms = tg_random_below(random, 4) ? terms : NULL;
    gemm.term_count = tg_random_below(random, MAX_TERMS + 1);
    gemm.accumulate = tg_random_below(random, 2);
    gemm.epilogue = tg_random_below(random, 4) ? &epilogue : NULL;
    gemm.prefetch_count = (int)tg_random_below(random, 4);
    tg_stream streams[TG_MOST_STREAMS];
    for (int i = 0; i < TG_MOST_STREAMS; i++)
        streams[i] = (tg_stream){pool, signed_below(random, 100), signed_below(random, 100)};
    gemm.streams = streams;
    gemm.stream_count = tg_random_below(random, 2) ? 1 + (int)tg_random_below(random, TG_MOST_STREAMS) : 0;
    FOR_EACH_ISA(isa) {
        tg_view *c = view_new(random, TG_F32, TG_SHAPE(m, n));
        gemm.c = c->data;
        gemm.c_stride = c->stride[0];
        for (int64_t i = 0; gemm.accumulate && i < m * n; i++)
            gemm.c[i / n * gemm.c_stride + i % n] = pool[i];
        VARIANT(tg_brgemm_run, isa)(&gemm);
        for (int64_t i = 0; i < m; i++)
            for (int64_t j = 0; j < n; j++)
                if (gemm.c[i * gemm.c_stride + j] !=
                    chain(&gemm, isa, gemm.accumulate ? pool[i * n + j] : 0, i, j))
                    fail_msg("%s, %d x %d, layout %d: (%d, %d) differs", tg_isa_name(isa), (int)m, (int)n,
                             layout, (int)i, (int)j);
        view_free(c);
    }
}

TEST(every_register_block_gives_the_bits_of_one_ascending_chain) {
    static const int64_t widths[] = {0, 1, 7, 8, 16, 29, 32, 41, 48, 64, 83};
    tg_random random = {.key = 1};
    tg_view *pool = view_fill_uniform(view_new(NULL, TG_F32, TG_SHAPE(POOL)), &random, -1, 1);
    for (int64_t m = 0; m <= 35; m++)
        for (size_t w = 0; w < sizeof widths / sizeof *widths; w++)
            for (int layout = 0; layout < 3; layout++)
                check_product(&random, (const float *)pool->data + POOL / 2, m, widths[w], layout);
    view_free(pool);
}

TEST(copies_and_transposes_move_every_element_and_no_more) {
    tg_random random = {.key = 2};
    for (int trial = 0; trial < 200; trial++) {
        const int64_t rows = trial % 37, columns = tg_random_below(&random, 50);
        tg_view *from = view_fill_uniform(view_new(&random, TG_F32, TG_SHAPE(rows, columns)), &random, -1, 1);
        FOR_EACH_ISA(isa) {
            tg_view *copy = view_new(&random, TG_F32, TG_SHAPE(rows, columns));
            tg_view *turned = view_new(&random, TG_F32, TG_SHAPE(columns, rows));
            VARIANT(tg_pack_copy, isa)
            (copy->data, copy->stride[0], from->data, from->stride[0], rows, columns);
            VARIANT(tg_pack_transpose, isa)
            (turned->data, turned->stride[0], from->data, from->stride[0], rows, columns);
            assert_true(views_have_same_bits(copy, from));
            for (int64_t i = 0; i < rows * columns; i++)
                assert_true(view_get(turned, i % columns * rows + i / columns) == view_get(from, i));
            view_free(copy);
            view_free(turned);
        }
        view_free(from);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_register_block_gives_the_bits_of_one_ascending_chain),
        cmocka_unit_test(copies_and_transposes_move_every_element_and_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
