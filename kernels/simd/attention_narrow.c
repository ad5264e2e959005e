/* Attention's products in pairs of 16-bit values. Keys and values are narrowed once for a head, queries and
 * upstream gradients once for a band, and the weights of a sum for each patch.
 *
 * In a product along the width each token is a line of kernels/narrow.h. A sum over tokens has no runs, since
 * a patch may start anywhere, and a hidden token's size must cost the others no bits. So each token is scaled
 * by its own largest value, its size, which then multiplies its weights. Those are scaled by their 1-norm,
 * which bounds the sum. */
#include "kernels/simd/attention_band.h"
#include "kernels/simd/narrow_lines.h"
#include "kernels/simd/pair_gemm.h"

enum {
    PANEL = VEC_LANES == 4 ? 16 : TG_BRGEMM_COLUMNS,
    MOST_IN_TOKEN = 8191,
    MOST_WEIGHTS = 262000 /* in all; rounding adds half of TG_PATCH_KEYS, and f32's own errors less */
};
_Static_assert((int64_t)MOST_IN_TOKEN *(MOST_WEIGHTS + TG_PATCH_KEYS) <= INT32_MAX, "no sum may overflow");

/* Above this, a scale and its reciprocal are normal numbers. */
static const float TINY = 0x1p-110F;

static bool is_int16(const attention_head *head) {
    return head->arguments->method == TG_METHOD_INT16;
}

static bool can_narrow_rows(const attention_head *head, int operand, int64_t first, int64_t end,
                            int64_t width) {
    enum { AHEAD = 12 }; /* rows; this is their first reading, and they are too far apart for the hardware */
    vec magnitudes = vec_zero();
    for (int64_t r = first; r < end && width > 0; r++) {
        const float *row = head_row(head, operand, r);
        vec own = vec_zero();
        VEC_FOR_EACH(i, lanes, width, {
            vec_prefetch(row + AHEAD * head->at[operand].stride + i);
            own += vec_abs(vec_load_lanes(row + i, lanes));
        });
        magnitudes += own;
    }
    return can_be_narrowed(magnitudes);
}

/* Products along the width */

static void start_narrower(tg_narrower *self, const attention_head *head, matrix from, int64_t lines,
                           int64_t width, bool is_transposed) {
    self->how = (tg_narrowing){head->arguments->method, (int32_t)tg_attention_run(width),
                               is_transposed ? PANEL : 0, is_transposed, false};
    self->from = from;
    self->lines = lines;
    self->terms = width;
    self->live = NULL;
    self->prefetches = false;
    tg_narrower_start_run(self, 0);
}

static void narrow_keys(const attention_head *head, int operand, int64_t first, int64_t end, int64_t width,
                        int64_t to) {
    tg_narrower narrower;
    start_narrower(&narrower, head, dense_matrix(head_row(head, operand, first), head->at[operand].stride),
                   end - first, width, false);
    const int64_t words = tg_narrow_row_words(narrower.how.run);
    tg_narrow_lines(&narrower, 0, end - first, head->scratch + to + first * words, words);
}

static void narrow_queries(const attention_band *band, int64_t transposed, int64_t width, int64_t to) {
    const attention_head *head = band->head;
    tg_narrower narrower;
    start_narrower(&narrower, head, dense_matrix(head->scratch + transposed, head->layout.stride),
                   band->columns, width, true);
    for (int64_t c = 0; c < band->columns; c += PANEL)
        tg_narrow_lines(&narrower, c, tg_round_up(tg_min(band->columns - c, PANEL), TG_PATCH_GRANULE),
                        head->scratch + to + c * tg_narrow_panel_words(narrower.how.run), PANEL);
}

/* Multiplies A by the columns of some panels from `column` on, and their rows from `row` on. A panel has
 * `words` rows, of which the last holds its scales. */
static void multiply_panels(const attention_head *head, tg_brgemm gemm, const float *panels, int64_t words,
                            int64_t column, int64_t row) {
    const int64_t end = column + gemm.n;
    gemm.a_k_stride = 1;
    gemm.b_stride = PANEL;
    for (; column < end; column += gemm.n, gemm.c += gemm.n) {
        gemm.n = tg_min(end - column, PANEL - column % PANEL);
        const float *top = panels + column / PANEL * PANEL * words + column % PANEL;
        gemm.b = top + row * PANEL;
        gemm.b_scales = top + (words - 1) * PANEL;
        multiply_pairs(head->arguments->method, head->arguments->uses_vnni, &gemm);
    }
}

void tg_attention_narrow_product(const attention_band *band, const attention_patch *patch, int operand,
                                 tg_brgemm gemm) {
    const attention_head *head = band->head;
    const tg_attention_pairs *pairs = &head->layout.pairs;
    const bool of_keys = operand == TG_ATTENTION_K;
    const int64_t run = tg_attention_run(gemm.k);
    gemm.k = (gemm.k + 1) / 2;
    gemm.a_row_stride = tg_narrow_row_words(run);
    gemm.a = head->scratch + (of_keys ? pairs->key_rows : pairs->value_rows) +
             patch->first_key * gemm.a_row_stride;
    gemm.a_scales = gemm.a + run / 2;
    multiply_panels(head, gemm, head->scratch + (of_keys ? pairs->q_panels : pairs->upstream_panels),
                    tg_narrow_panel_words(run), patch->column, 0);
}

/* Sums over tokens */

/* In the low half of each lane. Adding 1.5 * 2^23 rounds, and leaves the integer in the last bits. */
TG_INLINE ivec to_half(bool as_integer, vec x, vec factor) {
    if (as_integer) return vec_bits(vec_fma(x, factor, vec_broadcast(0x1.8p23F)));
    return vec_to_bf16(x);
}

TG_INLINE ivec to_pair(ivec even, ivec odd) {
    return (even & 0xffffU) | odd << 16;
}

static void find_sizes(head_matrix tokens, int64_t count, int64_t width, float *out_sizes) {
    for (int64_t r = 0; r < count; r++) {
        const float *row = tokens.data + r * tokens.stride;
        vec largest = vec_broadcast(TINY);
        VEC_FOR_EACH(i, lanes, width, largest = vec_max(vec_abs(vec_load_lanes(row + i, lanes)), largest));
        out_sizes[r] = vec_reduce_max(largest);
    }
}

/* Up to a panel of the tokens' columns, with a row for every two tokens. */
TG_INLINE void pair_tokens_as(bool as_integer, head_matrix tokens, const float *sizes, int64_t count,
                              int64_t width, float *to) {
    for (int64_t r = 0; r < count; r += 2, to += PANEL) {
        const int64_t next = tg_min(r + 1, count - 1);
        const float *even = tokens.data + r * tokens.stride, *odd = tokens.data + next * tokens.stride;
        const vec of_even = vec_broadcast(as_integer ? MOST_IN_TOKEN / sizes[r] : 1);
        const vec of_odd = vec_broadcast(as_integer ? MOST_IN_TOKEN / sizes[next] : 1);
        /* A last token without a partner stands in for one, whose weights are zeros. */
        VEC_FOR_EACH(
            i, lanes, width,
            ivec_store(to + i, to_pair(to_half(as_integer, vec_load_lanes(even + i, lanes), of_even),
                                       to_half(as_integer, vec_load_lanes(odd + i, lanes), of_odd))));
    }
}

static void pair_tokens(const attention_head *head, head_matrix tokens, const float *sizes, int64_t count,
                        int64_t width, float *to) {
    if (is_int16(head))
        pair_tokens_as(true, tokens, sizes, count, width, to);
    else
        pair_tokens_as(false, tokens, sizes, count, width, to);
}

/* As rows of A, one for each place along the width. `first` is even. */
static void pair_keys(const attention_head *head, int operand, int64_t first, int64_t end, int64_t width) {
    enum { TOGETHER = 2 * TG_PATCH_GRANULE };
    const tg_attention_pairs *pairs = &head->layout.pairs;
    float *sizes = head->scratch + pairs->key_sizes, *rows = head->scratch + pairs->keys_transposed;
    _Alignas(TG_CACHE_LINE) float panel[TOGETHER / 2 * PANEL];
    for (int64_t key = first; key < end; key += TOGETHER) {
        const int64_t count = tg_min(end - key, TOGETHER);
        const head_matrix tokens = {head_row(head, operand, key), head->at[operand].stride};
        if (is_int16(head)) find_sizes(tokens, count, width, sizes + key);
        for (int64_t i = 0; i < width; i += PANEL) {
            const int64_t columns = tg_min(width - i, PANEL);
            pair_tokens(head, (head_matrix){tokens.data + i, tokens.stride}, sizes + key, count, columns,
                        panel);
            tg_pack_transpose(rows + i * pairs->key_stride + key / 2, pairs->key_stride, panel, PANEL,
                              (count + 1) / 2, columns);
        }
    }
    for (int64_t i = 1; i <= width; i++) rows[i * pairs->key_stride - 1] = 1.0F / MOST_IN_TOKEN;
}

/* As panels of B. */
static void pair_queries(const attention_band *band, int64_t rows, int64_t width, int64_t to,
                         int64_t sizes_to) {
    const attention_head *head = band->head;
    const head_matrix tokens = {head->scratch + rows, tg_round_up(width, TG_PATCH_GRANULE)};
    float *sizes = head->scratch + sizes_to;
    if (is_int16(head)) find_sizes(tokens, band->count, width, sizes);
    for (int64_t r = band->count; r < band->columns; r++) sizes[r] = 0;
    for (int64_t i = 0; i < width; i += PANEL) {
        float *panel = head->scratch + to + i * TG_QUERY_PAIR_WORDS;
        pair_tokens(head, (head_matrix){tokens.data + i, tokens.stride}, sizes, band->count,
                    tg_min(width - i, PANEL), panel);
        for (int64_t j = 0; j < PANEL; j += VEC_LANES)
            vec_store(panel + (int64_t)(TG_QUERY_PAIR_WORDS - 1) * PANEL + j,
                      vec_broadcast(1.0F / MOST_IN_TOKEN));
    }
}

/* Of weights times sizes. The largest passes over a NaN, and the sum keeps it. */
typedef struct weight_measures {
    vec largest, sum;
} weight_measures;

TG_INLINE void measure(weight_measures *so_far, vec x) {
    so_far->largest = vec_max(vec_abs(x), so_far->largest);
    so_far->sum += vec_abs(x);
}

TG_INLINE vec scale_of_weights(vec largest, vec sum) {
    return vec_max(vec_max(largest, vec_broadcast(TINY)) * (1.0F / INT16_MAX), sum * (1.0F / MOST_WEIGHTS));
}

TG_INLINE ivec key_weight(bool as_integer, const float *weights, const float *size, vec factor) {
    return to_half(as_integer, as_integer ? vec_load(weights) * *size : vec_load(weights), factor);
}

/* One vector of queries, as columns of B. Pairs start at even keys, so there may be a zero at either end. */
TG_INLINE void narrow_key_weights(const attention_head *head, bool as_integer, const attention_patch *patch,
                                  const float *weights, float *to) {
    const int64_t stride = head->layout.stride, count = patch->key_count;
    const float *sizes = head->scratch + head->layout.pairs.key_sizes + patch->first_key;
    vec factor = vec_one();
    if (as_integer) {
        weight_measures even = {vec_zero(), vec_zero()}, odd = even;
        for (int64_t key = 0; key + 1 < count; key += 2) {
            measure(&even, vec_load(weights + key * stride) * sizes[key]);
            measure(&odd, vec_load(weights + (key + 1) * stride) * sizes[key + 1]);
        }
        if (count % 2) measure(&even, vec_load(weights + (count - 1) * stride) * sizes[count - 1]);
        const vec scale = scale_of_weights(vec_max(even.largest, odd.largest), even.sum + odd.sum);
        vec_store(to + (int64_t)(TG_KEY_PAIR_WORDS - 1) * PANEL, scale);
        factor = 1 / scale;
    }
    int64_t key = patch->first_key % 2;
    if (key) ivec_store(to, key_weight(as_integer, weights, sizes, factor) << 16);
    for (to += key * PANEL; key + 1 < count; key += 2, to += PANEL)
        ivec_store(to,
                   to_pair(key_weight(as_integer, weights + key * stride, sizes + key, factor),
                           key_weight(as_integer, weights + (key + 1) * stride, sizes + key + 1, factor)));
    if (key < count)
        ivec_store(to, key_weight(as_integer, weights + key * stride, sizes + key, factor) & 0xffffU);
}

void tg_attention_narrow_sum_over_keys(const attention_band *band, const attention_patch *patch,
                                       tg_brgemm gemm) {
    const attention_head *head = band->head;
    const tg_attention_pairs *pairs = &head->layout.pairs;
    float *panels = head->scratch + pairs->weights;
    for (int64_t c = patch->column; c < patch->end_column; c += VEC_LANES) {
        float *to = panels + c / PANEL * PANEL * TG_KEY_PAIR_WORDS + c % PANEL;
        if (is_int16(head))
            narrow_key_weights(head, true, patch, gemm.b + c - patch->column, to);
        else
            narrow_key_weights(head, false, patch, gemm.b + c - patch->column, to);
    }
    const float *rows = head->scratch + pairs->keys_transposed;
    gemm.k = (patch->first_key % 2 + patch->key_count + 1) / 2;
    gemm.a = rows + patch->first_key / 2;
    gemm.a_row_stride = pairs->key_stride;
    gemm.a_scales = rows + pairs->key_stride - 1;
    multiply_panels(head, gemm, panels, TG_KEY_PAIR_WORDS, patch->column, 0);
}

/* Up to VEC_LANES keys, as rows of A. */
TG_INLINE void narrow_query_weights(bool as_integer, const float *weights, int64_t stride, int64_t count,
                                    const float *sizes, int64_t columns, float *to) {
    float largest[VEC_LANES] = {0}, sums[VEC_LANES] = {0};
    for (int64_t r = 0; as_integer && r < count; r++) {
        weight_measures row = {vec_zero(), vec_zero()};
        for (int64_t c = 0; c < columns; c += VEC_LANES)
            measure(&row, vec_load(weights + r * stride + c) * vec_load(sizes + c));
        largest[r] = vec_reduce_max(row.largest);
        sums[r] = vec_reduce_sum(row.sum);
    }
    const vec scales = scale_of_weights(vec_load(largest), vec_load(sums)), factors = 1 / scales;
    for (int64_t r = 0; r < count; r++, weights += stride, to += TG_QUERY_ROW_WORDS) {
        const vec factor = vec_broadcast(factors[r]);
        for (int64_t c = 0; c < columns; c += VEC_LANES) {
            const vec x = as_integer ? vec_load(weights + c) * vec_load(sizes + c) : vec_load(weights + c);
            ivec_store_u16((uint16_t *)to + c, to_half(as_integer, x, factor));
        }
        to[TG_QUERY_ROW_WORDS - 1] = scales[r];
    }
}

void tg_attention_narrow_sum_over_queries(const attention_band *band, const attention_patch *patch,
                                          int operand, tg_brgemm gemm) {
    const attention_head *head = band->head;
    const tg_attention_pairs *pairs = &head->layout.pairs;
    const bool of_q = operand == TG_ATTENTION_Q;
    const float *sizes = head->scratch + (of_q ? pairs->q_sizes : pairs->upstream_sizes) + patch->column;
    const int64_t columns = patch->end_column - patch->column, stride = gemm.a_row_stride;
    float *rows = head->scratch + pairs->weights;
    for (int64_t key = 0; key < gemm.m; key += VEC_LANES) {
        const int64_t count = tg_min(gemm.m - key, VEC_LANES);
        float *to = rows + key * TG_QUERY_ROW_WORDS;
        if (is_int16(head) && columns == TG_PATCH_QUERIES)
            narrow_query_weights(true, gemm.a + key * stride, stride, count, sizes, TG_PATCH_QUERIES, to);
        else if (is_int16(head))
            narrow_query_weights(true, gemm.a + key * stride, stride, count, sizes, columns, to);
        else
            narrow_query_weights(false, gemm.a + key * stride, stride, count, sizes, columns, to);
    }
    gemm.k = (gemm.k + 1) / 2;
    gemm.a = rows;
    gemm.a_row_stride = TG_QUERY_ROW_WORDS;
    gemm.a_scales = rows + TG_QUERY_ROW_WORDS - 1;
    multiply_panels(head, gemm, head->scratch + (of_q ? pairs->q_pairs : pairs->upstream_pairs),
                    TG_QUERY_PAIR_WORDS, 0, patch->column / 2);
}

/* Heads and bands */

bool tg_attention_narrow_head(const attention_head *head, bool is_gradient) {
    const tg_attention_sizes *sizes = &head->sizes;
    const int64_t first = first_key_of(head, 0) / 2 * 2, end = end_key_of(head, sizes->queries - 1);
    if (head->arguments->method == TG_METHOD_F32 || first >= end ||
        !can_narrow_rows(head, TG_ATTENTION_K, first, end, sizes->width) ||
        !can_narrow_rows(head, TG_ATTENTION_V, first, end, sizes->value_width))
        return false;
    narrow_keys(head, TG_ATTENTION_K, first, end, sizes->width, head->layout.pairs.key_rows);
    if (is_gradient) {
        narrow_keys(head, TG_ATTENTION_V, first, end, sizes->value_width, head->layout.pairs.value_rows);
        pair_keys(head, TG_ATTENTION_K, first, end, sizes->width);
    } else if (sizes->value_width > 0) {
        pair_keys(head, TG_ATTENTION_V, first, end, sizes->value_width);
    }
    return true;
}

static bool can_narrow_lanes(const attention_band *band, int64_t transposed, int64_t width) {
    const attention_head *head = band->head;
    vec magnitudes = vec_zero();
    for (int64_t i = 0; i < width; i++) {
        const float *row = head->scratch + transposed + i * head->layout.stride;
        vec own = vec_zero();
        for (int64_t c = 0; c < band->columns; c += VEC_LANES) own += vec_abs(vec_load(row + c));
        magnitudes += own;
    }
    return can_be_narrowed(magnitudes);
}

bool tg_attention_narrow_band(const attention_band *band, bool is_gradient) {
    const attention_head *head = band->head;
    const tg_attention_scratch *layout = &head->layout;
    const tg_attention_pairs *pairs = &layout->pairs;
    const int64_t width = head->sizes.width, value_width = head->sizes.value_width;
    if (!head->is_narrow || !can_narrow_lanes(band, layout->q_transposed, width) ||
        (is_gradient && !can_narrow_lanes(band, layout->upstream_transposed, value_width)))
        return false;
    narrow_queries(band, layout->q_transposed, width, pairs->q_panels);
    if (!is_gradient) return true;
    narrow_queries(band, layout->upstream_transposed, value_width, pairs->upstream_panels);
    pair_queries(band, layout->q, width, pairs->q_pairs, pairs->q_sizes);
    pair_queries(band, layout->upstream, value_width, pairs->upstream_pairs, pairs->upstream_sizes);
    return true;
}
