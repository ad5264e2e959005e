/* The GEMM of bf16 pairs on AMX's eight tile registers: four hold 32 x 32 sums, two A and two B. It is a
 * template over the instructions, so that a model of them can test it on any CPU. Whoever includes it defines
 *
 *   TILE_CONFIGURE(config), TILE_RELEASE()
 *   TILE_ZERO(tile), TILE_LOAD(tile, from, stride), TILE_STORE(tile, to, stride)     strides are in floats
 *   TILE_MULTIPLY(sums, a, b)
 *
 * Tiles are always whole. Rows and pairs that would not fill one go through a copy with zeros. */
#ifndef TG_KERNELS_SIMD_AMX_GEMM_H
#define TG_KERNELS_SIMD_AMX_GEMM_H

#include "base/size.h"
#include "kernels/narrow.h"
#include "kernels/simd/brgemm.h"
#include "kernels/simd/math.h"

enum { TILE_SIDE = 16, TILE_BLOCK = 2 * TILE_SIDE, MOST_PAIRS = TG_LONGEST_RUN / 2 };

/* As ldtilecfg reads it. */
typedef struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

typedef struct tile_operand {
    const float *data;
    int64_t stride;
} tile_operand;

TG_INLINE int64_t listed_row(const tg_brgemm *gemm, int64_t row) {
    return gemm->rows ? gemm->rows[row] : row;
}

static tile_operand rows_for_tiles(const tg_brgemm *gemm, int64_t first, float copy[TILE_BLOCK][MOST_PAIRS]) {
    if (!gemm->rows && first + TILE_BLOCK <= gemm->m && gemm->k % TILE_SIDE == 0)
        return (tile_operand){gemm->a + first * gemm->a_row_stride, gemm->a_row_stride};
    for (int64_t i = 0; i < TILE_BLOCK; i++) {
        const int64_t pairs = first + i < gemm->m ? gemm->k : 0;
        const float *from = gemm->a + (pairs ? listed_row(gemm, first + i) : 0) * gemm->a_row_stride;
        VEC_FOR_EACH(k, lanes, pairs, vec_store(copy[i] + k, vec_load_lanes(from + k, lanes)));
        for (int64_t k = tg_round_up(pairs, VEC_LANES); k < tg_round_up(gemm->k, TILE_SIDE); k += VEC_LANES)
            vec_store(copy[i] + k, vec_zero());
    }
    return (tile_operand){copy[0], MOST_PAIRS};
}

static tile_operand columns_for_tiles(const tg_brgemm *gemm, int64_t k, int64_t column, int64_t width,
                                      float copy[TILE_SIDE][TILE_BLOCK]) {
    const float *from = gemm->b + k * gemm->b_stride + column;
    if (k + TILE_SIDE <= gemm->k) return (tile_operand){from, gemm->b_stride};
    for (int64_t i = 0; i < TILE_SIDE; i++)
        for (int64_t j = 0; j < tg_round_up(width, TILE_SIDE); j += VEC_LANES)
            vec_store(copy[i] + j, k + i < gemm->k ? vec_load(from + i * gemm->b_stride + j) : vec_zero());
    return (tile_operand){copy[0], TILE_BLOCK};
}

static void multiply_tiles(const tg_brgemm *gemm, tile_operand a, int64_t column, int64_t width,
                           float sums[TILE_BLOCK][TILE_BLOCK]) {
    _Alignas(TG_CACHE_LINE) float last_pairs[TILE_SIDE][TILE_BLOCK];
    TILE_ZERO(0);
    TILE_ZERO(1);
    TILE_ZERO(2);
    TILE_ZERO(3);
    for (int64_t k = 0; k < gemm->k; k += TILE_SIDE) {
        const tile_operand b = columns_for_tiles(gemm, k, column, width, last_pairs);
        TILE_LOAD(4, a.data + k, a.stride);
        TILE_LOAD(6, b.data, b.stride);
        TILE_MULTIPLY(0, 4, 6);
        TILE_LOAD(5, a.data + TILE_SIDE * a.stride + k, a.stride);
        TILE_MULTIPLY(2, 5, 6);
        if (width <= TILE_SIDE) continue;
        TILE_LOAD(7, b.data + TILE_SIDE, b.stride);
        TILE_MULTIPLY(1, 4, 7);
        TILE_MULTIPLY(3, 5, 7);
    }
    TILE_STORE(0, &sums[0][0], TILE_BLOCK);
    TILE_STORE(1, &sums[0][TILE_SIDE], TILE_BLOCK);
    TILE_STORE(2, &sums[TILE_SIDE][0], TILE_BLOCK);
    TILE_STORE(3, &sums[TILE_SIDE][TILE_SIDE], TILE_BLOCK);
}

static void add_to_c(const tg_brgemm *gemm, int64_t first, int64_t column, int64_t width,
                     float sums[TILE_BLOCK][TILE_BLOCK]) {
    for (int64_t i = 0; i < tg_min(gemm->m - first, TILE_BLOCK); i++) {
        float *to = gemm->c + listed_row(gemm, first + i) * gemm->c_stride + column;
        VEC_FOR_EACH(j, lanes, width, {
            const vec sum = vec_load(sums[i] + j);
            vec_store_lanes(to + j, gemm->accumulate ? vec_load_lanes(to + j, lanes) + sum : sum, lanes);
        });
    }
}

/* Each block of rows fetches its share of the first region, which is the next slab of B. */
static void prefetch_share(const tg_brgemm *gemm, int64_t first) {
    if (gemm->prefetch_count == 0) return;
    const tg_prefetch *region = gemm->prefetches;
    const int64_t end = region->columns * tg_min(first + TILE_BLOCK, gemm->m) / gemm->m;
    for (int64_t j = region->columns * first / gemm->m; j < end; j += TG_CACHE_LINE / (int64_t)sizeof(float))
        vec_prefetch_far(region->data + j);
}

/* As tg_brgemm_run_bf16, but with no terms, at most MOST_PAIRS, and B's rows readable to a multiple of 16. */
static void amx_gemm(const tg_brgemm *gemm) {
    static const tile_config config = {.palette = 1,
                                       .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                       .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    _Alignas(TG_CACHE_LINE) float rows[TILE_BLOCK][MOST_PAIRS];
    _Alignas(TG_CACHE_LINE) float sums[TILE_BLOCK][TILE_BLOCK];
    TILE_CONFIGURE(&config);
    for (int64_t first = 0; first < gemm->m; first += TILE_BLOCK) {
        const tile_operand a = rows_for_tiles(gemm, first, rows);
        prefetch_share(gemm, first);
        for (int64_t column = 0; column < gemm->n; column += TILE_BLOCK) {
            const int64_t width = tg_min(gemm->n - column, TILE_BLOCK);
            multiply_tiles(gemm, a, column, width, sums);
            add_to_c(gemm, first, column, width, sums);
        }
    }
    TILE_RELEASE();
    if (!gemm->epilogue) return;
    tg_brgemm rest = *gemm;
    rest.k = rest.prefetch_count = rest.stream_count = 0;
    rest.accumulate = true;
    tg_brgemm_run(&rest);
}

static int small_integer(int line, int term) {
    return (line * 7 + term * 3 + line * term) % 11 - 5;
}

static void store_pair(float *to, int line, int pair) {
    const vec values = {(float)small_integer(line, 2 * pair), (float)small_integer(line, 2 * pair + 1)};
    const uint32_t word = vec_bits(values)[0] >> 16 | (vec_bits(values)[1] & 0xffff0000U);
    memcpy(to, &word, sizeof word);
}

/* On small integers, whose sums are exact, with whole tiles and partial ones. */
static bool gives_known_answer(void) {
    enum { M = 35, N = 48, PAIRS = 19 };
    float a[M][PAIRS], b[PAIRS][N], c[M][N];
    for (int pair = 0; pair < PAIRS; pair++) {
        for (int i = 0; i < M; i++) store_pair(&a[i][pair], i, pair);
        for (int j = 0; j < N; j++) store_pair(&b[pair][j], M + j, pair);
    }
    amx_gemm(&(tg_brgemm){.m = M,
                          .n = N,
                          .k = PAIRS,
                          .a = a[0],
                          .a_row_stride = PAIRS,
                          .a_k_stride = 1,
                          .b = b[0],
                          .b_stride = N,
                          .c = c[0],
                          .c_stride = N});
    for (int i = 0; i < M * N; i++) {
        int sum = 0;
        for (int k = 0; k < 2 * PAIRS; k++) sum += small_integer(i / N, k) * small_integer(M + i % N, k);
        if (c[i / N][i % N] != (float)sum) return false;
    }
    return true;
}

#endif
