/* The register blocks of each instruction set, and how a product is covered with them. */
#include "kernels/simd/brgemm.h"

#include "base/size.h"
#include "kernels/simd/brgemm_block.h"

/* A family is the blocks of one width, in every height up to the tallest:
 * X(name, tallest, vectors, layout of A, layout of B). Sums and one row of B must fit the vector registers,
 * and row pointers the general ones. */
// clang-format off
#if defined(TG_PAIRS_F32)
#define FAMILIES(X)        X(PAIRED,        5, 4, UNIT_K_STRIDE, DENSE_B)
#define LISTED_FAMILIES(X) X(PAIRED_LISTED, 5, 4, UNIT_K_STRIDE, DENSE_B)
#elif defined(TG_PAIRS_WINOGRAD) && defined(TG_BUILD_AVX2)
#define FAMILIES(X)        X(WINOGRAD_TWO,        5, 2, UNIT_K_STRIDE, DENSE_B)
#define LISTED_FAMILIES(X) X(WINOGRAD_TWO_LISTED, 5, 2, UNIT_K_STRIDE, DENSE_B)
#elif defined(TG_PAIRS_WINOGRAD)
#define FAMILIES(X)                                      \
    X(WINOGRAD_FOUR,  5,  4, UNIT_K_STRIDE,   DENSE_B)   \
    X(WINOGRAD_THREE, 7,  3, UNIT_K_STRIDE,   DENSE_B)
#define LISTED_FAMILIES(X)                               \
    X(WINOGRAD_FOUR_LISTED,  5, 4, UNIT_K_STRIDE, DENSE_B) \
    X(WINOGRAD_THREE_LISTED, 7, 3, UNIT_K_STRIDE, DENSE_B)
#elif defined(TG_PAIRS) && defined(TG_BUILD_AVX512)
#define FAMILIES(X)                                      \
    X(DENSE_ROWS,     6,  4, UNIT_K_STRIDE,   DENSE_B)   \
    X(THREE_VECTORS,  8,  3, ANY_STRIDES,     ANY_B)     \
    X(TWO_VECTORS,    8,  2, ANY_STRIDES,     ANY_B)     \
    X(REMAINDER,      8,  1, ANY_STRIDES,     PARTIAL_B)
#define LISTED_FAMILIES(X)                               \
    X(DENSE_LISTED,   6,  4, UNIT_K_STRIDE,   DENSE_B)   \
    X(ONE_LISTED,     8,  1, ANY_STRIDES,     PARTIAL_B)
#elif defined(TG_PAIRS) && defined(TG_BUILD_AVX2)
#define FAMILIES(X)                                      \
    X(DENSE_ROWS,     6,  2, UNIT_K_STRIDE,   DENSE_B)   \
    X(REMAINDER,      8,  1, ANY_STRIDES,     PARTIAL_B)
#define LISTED_FAMILIES(X)                               \
    X(DENSE_LISTED,   6,  2, UNIT_K_STRIDE,   DENSE_B)   \
    X(ONE_LISTED,     8,  1, ANY_STRIDES,     PARTIAL_B)
#elif defined(TG_PAIRS)
#define FAMILIES(X)        X(REMAINDER,  4, 1, ANY_STRIDES, PARTIAL_B)
#define LISTED_FAMILIES(X) X(ONE_LISTED, 4, 1, ANY_STRIDES, PARTIAL_B)
#elif defined(TG_BUILD_AVX512) || defined(TG_BUILD_NEON)
/* Blocks of one vector are bound by loads. So where masks are cheap, the last columns join a wider block. */
#ifdef TG_BUILD_AVX512
#define MASKED_FAMILIES(X)                               \
    X(THREE_MASKED,   8,  3, ANY_STRIDES,     PARTIAL_B) \
    X(MASKED_COLUMNS, 12, 2, UNIT_ROW_STRIDE, PARTIAL_B) \
    X(TWO_MASKED,     8,  2, ANY_STRIDES,     PARTIAL_B)
#else
#define MASKED_FAMILIES(X)
#endif
#define FAMILIES(X)                                      \
    X(DENSE_ROWS,     6,  4, UNIT_K_STRIDE,   DENSE_B)   \
    X(FOUR_BY_COLUMNS, 6, 4, UNIT_ROW_STRIDE, ANY_B)     \
    X(FOUR_VECTORS,   6,  4, ANY_STRIDES,     ANY_B)     \
    MASKED_FAMILIES(X)                                   \
    X(THREE_VECTORS,  8,  3, ANY_STRIDES,     ANY_B)     \
    X(TWO_BY_COLUMNS, 12, 2, UNIT_ROW_STRIDE, ANY_B)     \
    X(TWO_VECTORS,    8,  2, ANY_STRIDES,     ANY_B)     \
    X(ONE_BY_ROWS,    11, 1, UNIT_K_STRIDE,   ANY_B)     \
    X(ONE_BY_COLUMNS, 16, 1, UNIT_ROW_STRIDE, ANY_B)     \
    X(REMAINDER,      8,  1, ANY_STRIDES,     PARTIAL_B)
#define LISTED_FAMILIES(X)                               \
    X(DENSE_LISTED,   6,  4, UNIT_K_STRIDE,   DENSE_B)   \
    X(FOUR_LISTED,    6,  4, ANY_STRIDES,     ANY_B)     \
    X(ONE_LISTED,     8,  1, ANY_STRIDES,     PARTIAL_B)
#elif defined(TG_BUILD_AVX2)
#define FAMILIES(X)                                      \
    X(DENSE_ROWS,     6,  2, UNIT_K_STRIDE,   DENSE_B)   \
    X(DENSE_COLUMNS,  6,  2, UNIT_ROW_STRIDE, DENSE_B)   \
    X(TWO_BY_ROWS,    6,  2, UNIT_K_STRIDE,   ANY_B)     \
    X(TWO_BY_COLUMNS, 6,  2, UNIT_ROW_STRIDE, ANY_B)     \
    X(ONE_BY_ROWS,    11, 1, UNIT_K_STRIDE,   ANY_B)     \
    X(ONE_BY_COLUMNS, 12, 1, UNIT_ROW_STRIDE, ANY_B)     \
    X(REMAINDER,      8,  1, ANY_STRIDES,     PARTIAL_B)
#define LISTED_FAMILIES(X)                               \
    X(DENSE_LISTED,   6,  2, UNIT_K_STRIDE,   DENSE_B)   \
    X(TWO_LISTED,     6,  2, UNIT_K_STRIDE,   ANY_B)     \
    X(ONE_LISTED,     8,  1, ANY_STRIDES,     PARTIAL_B)
#else
#define FAMILIES(X)                                      \
    X(TWO_VECTORS,    6,  2, ANY_STRIDES,     ANY_B)     \
    X(REMAINDER,      6,  1, ANY_STRIDES,     PARTIAL_B)
#define LISTED_FAMILIES(X)                               \
    X(TWO_LISTED,     6,  2, ANY_STRIDES,     ANY_B)     \
    X(ONE_LISTED,     6,  1, ANY_STRIDES,     PARTIAL_B)
#endif

#define UP_TO_4(X, ...)  X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#define UP_TO_5(X, ...)  UP_TO_4(X, __VA_ARGS__) X(5, __VA_ARGS__)
#define UP_TO_6(X, ...)  UP_TO_5(X, __VA_ARGS__) X(6, __VA_ARGS__)
#define UP_TO_7(X, ...)  UP_TO_6(X, __VA_ARGS__) X(7, __VA_ARGS__)
#define UP_TO_8(X, ...)  UP_TO_7(X, __VA_ARGS__) X(8, __VA_ARGS__)
#define UP_TO_10(X, ...) UP_TO_8(X, __VA_ARGS__) X(9, __VA_ARGS__) X(10, __VA_ARGS__)
#define UP_TO_11(X, ...) UP_TO_10(X, __VA_ARGS__) X(11, __VA_ARGS__)
#define UP_TO_12(X, ...) UP_TO_11(X, __VA_ARGS__) X(12, __VA_ARGS__)
#define UP_TO_16(X, ...) UP_TO_12(X, __VA_ARGS__) X(13, __VA_ARGS__) X(14, __VA_ARGS__) X(15, __VA_ARGS__) \
                         X(16, __VA_ARGS__)
// clang-format on

#define DEFINE_BLOCK(rows, name, ...)                                                                        \
    static void block_##name##_##rows(const tg_brgemm *gemm, block_place *place) {                           \
        compute_block((block_form){rows, __VA_ARGS__}, gemm, place);                                         \
    }
#define DEFINE_FAMILY(name, tallest, ...) UP_TO_##tallest(DEFINE_BLOCK, name, __VA_ARGS__, false)
#define DEFINE_LISTED(name, tallest, ...) UP_TO_##tallest(DEFINE_BLOCK, name, __VA_ARGS__, true)
FAMILIES(DEFINE_FAMILY)
LISTED_FAMILIES(DEFINE_LISTED)

typedef struct block_family {
    block_form tallest;
    void (*by_height[MAX_ROWS])(const tg_brgemm *gemm, block_place *place);
} block_family;

#define LIST_BLOCK(rows, name) block_##name##_##rows,
#define LIST_FAMILY(name, tallest, ...) {{tallest, __VA_ARGS__, false}, {UP_TO_##tallest(LIST_BLOCK, name)}},
static const block_family consecutive[] = {FAMILIES(LIST_FAMILY)};
static const block_family listed[] = {LISTED_FAMILIES(LIST_FAMILY)};

/* The first family that can take the next of these columns. The last one takes anything. */
TG_INLINE const block_family *choose_family(const block_family *families, int count, const tg_brgemm *gemm,
                                            int64_t columns) {
    const int64_t vectors = columns / VEC_LANES;
    /* Blocks of one vector are bound by loads, so five vectors are better cut as three and two. */
    const int64_t widest =
        MAX_VECTORS > 2 && !gemm->rows && vectors == MAX_VECTORS + 1 ? vectors - 2 : vectors;
    TG_UNROLL
    for (int i = 0; i < count - 1; i++) {
        const block_form *form = &families[i].tallest;
        if (form->layout == UNIT_K_STRIDE && gemm->a_k_stride != 1) continue;
        if (form->layout == UNIT_ROW_STRIDE && gemm->a_row_stride != 1) continue;
        if (form->b == DENSE_B && gemm->b_stride != (int64_t)form->vectors * VEC_LANES) continue;
        const bool ends_in_last_vector = form->vectors == vectors + 1 && columns % VEC_LANES != 0;
        if (form->b == PARTIAL_B ? ends_in_last_vector : form->vectors <= widest) return &families[i];
    }
    return &families[count - 1];
}

/* Short blocks wait on the latency of their few sums, so the last three share their rows evenly. */
static int64_t next_height(int64_t rows_left, int64_t tallest) {
    if (rows_left <= tallest) return rows_left;
    if (rows_left <= 2 * tallest) return (rows_left + 1) / 2;
    return tg_min(tallest, (rows_left + 2) / 3);
}

enum { LINE_FLOATS = TG_CACHE_LINE / sizeof(float) };

/* Deals regions out to register blocks, each of which can prefetch along one straight line: `per_line`
 * blocks in turn take a piece of each of `lines` lines. */
typedef struct prefetch_plan {
    int next_region;
    uintptr_t line, line_step, piece_step, step;
    int64_t lines, per_line, piece;
} prefetch_plan;

/* The regions share the blocks equally. Requests are spread as thinly as that allows: a burst would fill the
 * core's few miss buffers and stall the loads of the product itself. */
static void plan_next_region(prefetch_plan *plan, const tg_brgemm *gemm) {
    const tg_prefetch *region = &gemm->prefetches[plan->next_region++];
    const int64_t slots = prefetch_slots(gemm);
    if (slots == 0 || region->rows == 0 || region->columns == 0) return;
    const int64_t blocks =
        tg_ceil_div(gemm->m, consecutive[0].tallest.rows) * tg_ceil_div(gemm->n, TG_BRGEMM_COLUMNS);
    const bool is_dense = region->columns == region->stride;
    const int64_t rows = is_dense ? 1 : region->rows;
    const int64_t row_bytes = (is_dense ? region->rows : 1) * region->columns * (int64_t)sizeof(float);
    const int64_t cache_lines = tg_ceil_div(row_bytes, TG_CACHE_LINE);
    const uintptr_t stride_bytes = (uintptr_t)region->stride * sizeof(float);
    plan->line = (uintptr_t)region->data;
    plan->piece = 0;
    if (rows <= cache_lines) {
        plan->lines = rows;
        plan->line_step = stride_bytes;
        plan->per_line = tg_max(1, quick_divide(blocks, rows * gemm->prefetch_count));
        /* The next weights come first, and with few rows they need more than their share. */
        if (is_dense && plan->next_region == 1)
            plan->per_line = tg_max(plan->per_line, 1 + quick_divide(cache_lines - 1, slots));
        plan->step =
            (uintptr_t)tg_min(TG_CACHE_LINE, 1 + quick_divide(row_bytes - 1, plan->per_line * slots));
    } else {
        plan->lines = cache_lines;
        plan->line_step = TG_CACHE_LINE;
        plan->per_line = 1 + quick_divide(rows - 1, slots);
        plan->step = stride_bytes;
    }
    plan->piece_step = plan->step * (uintptr_t)slots;
}

/* When there is nothing to fetch, the block is given an address that is in cache already. */
TG_INLINE void deal_prefetch(prefetch_plan *plan, const tg_brgemm *gemm, block_place *place) {
    if (plan->lines == 0 && plan->next_region < gemm->prefetch_count) plan_next_region(plan, gemm);
    if (plan->lines == 0) {
        place->ahead = (uintptr_t)place;
        place->ahead_step = 0;
        return;
    }
    place->ahead = plan->line + (uintptr_t)plan->piece * plan->piece_step;
    place->ahead_step = plan->step;
    if (++plan->piece < plan->per_line) return;
    plan->piece = 0;
    plan->line += plan->line_step;
    plan->lines--;
}

/* A block fetches as many rows as it has, two blocks further on. A piece that straddles cache lines shares
 * its first with the columns before it. */
TG_INLINE void aim_streams(const tg_brgemm *gemm, block_place *place, int64_t lead, int64_t height) {
    const bool is_next = place->row + lead >= gemm->m;
    const int64_t index = place->row + lead - (is_next ? gemm->m : 0);
    const int64_t row = gemm->rows ? gemm->rows[index] : index;
    for (int i = 0; i < gemm->stream_count; i++) {
        const tg_stream *stream = &gemm->streams[i];
        const int64_t last_of_line = row * stream->stride + (is_next ? stream->next : 0) + LINE_FLOATS - 1;
        place->streams[i] = (stream_cursor){(uintptr_t)stream->data + (uintptr_t)last_of_line * sizeof(float),
                                            (uintptr_t)stream->stride * sizeof(float)};
    }
    place->streamed_rows = height;
}

#if defined(TG_PAIRS_INT16)
#define RUN TG_SIMD(tg_brgemm_run_int16)
#elif defined(TG_PAIRS_WINOGRAD)
#define RUN TG_SIMD(tg_brgemm_run_winograd)
#elif defined(TG_PAIRS_VNNI)
#define RUN TG_SIMD(tg_brgemm_run_vnni)
#elif defined(TG_PAIRS_F32)
#define RUN TG_SIMD(tg_brgemm_run_paired)
#elif defined(TG_PAIRS_BF16)
#define RUN TG_SIMD(tg_brgemm_run_bf16)
#else
#define RUN tg_brgemm_run
#endif

void RUN(const tg_brgemm *gemm) {
    prefetch_plan plan = {0};
    const int64_t usual_height = consecutive[0].tallest.rows;
    const int64_t lead = tg_min(2 * usual_height, gemm->m);
    block_place place; /* too large to clear for a small product */
    place.listed = gemm->rows;
    place.stretch = tg_max(count_turns(gemm) / usual_height, 1) * STEPS_IN_A_TURN;
    place.streams_end = place.streams + gemm->stream_count;
    for (place.column = 0; place.column < gemm->n;) {
        const int64_t columns = gemm->n - place.column;
        const block_family *family =
            gemm->rows ? choose_family(listed, TG_COUNT_OF(listed), gemm, columns)
                       : choose_family(consecutive, TG_COUNT_OF(consecutive), gemm, columns);
        const bool has_streams = gemm->stream_count > 0 && place.column == 0 && family->tallest.vectors > 1;
        for (place.row = 0; place.row < gemm->m;) {
            const int64_t height = next_height(gemm->m - place.row, family->tallest.rows);
            deal_prefetch(&plan, gemm, &place);
            place.streamed_rows = 0;
            if (has_streams) aim_streams(gemm, &place, lead, height);
            family->by_height[height - 1](gemm, &place);
            /* A shallow or tall block has fewer stretches than rows. */
            while (place.streamed_rows > 0) start_stretch(&place, 0);
            place.row += height;
        }
        place.column += (int64_t)family->tallest.vectors * VEC_LANES;
    }
}
