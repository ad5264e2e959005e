/* Direct convolution, forward and transposed. The weights of a sweep are cut into slabs, and all its pixels
 * pass over each slab, a row of a region at a time: one batch-reduce product whose terms are the taps. */
#include "kernels/conv_block.h"
#include "kernels/simd/conv_products.h"
#include "kernels/simd/pack.h"

_Static_assert((int)TG_BRGEMM_COLUMNS <= (int)TG_CONV_SLAB_COLUMNS, "a slab must fit its scratch");

/* The source's channels [k, k + depth) and the target's [n, n + width). */
typedef struct slab {
    int64_t k, n, depth, width;
    const float *weights;
    int64_t stride;
    bool is_first, is_last; /* of those that add up to the target */
} slab;

typedef struct convolution {
    const tg_conv_block *block;
    int64_t taps_done, taps; /* of the phase */
    slab slab;
} convolution;

/* Whether the taps across the width lie end to end in both operands, and so make one longer term. The
 * micro-kernel's order of arithmetic is the same either way. */
static bool joins_taps(const convolution *c, const tg_conv_line *width) {
    return c->block->arguments->method == TG_CONV_DIRECT && width->taps > 1 &&
           width->tap_step * c->block->source.stride[TG_CONV_WIDTH] == c->slab.depth &&
           width->weight_step == c->slab.depth * c->slab.stride;
}

/* The first of the taps under which a pixel meets source pixels that no pixel before it has met. */
static int64_t first_new_tap(const tg_conv_line *line) {
    return tg_max(line->taps - tg_max(line->source_step / line->tap_step, 1), 0);
}

/* Lists the source pixels that the product's row is the first to touch. Returns the count. */
static int list_source_streams(const tg_conv_sweep *region, const tg_brgemm *gemm, int64_t to_next_row,
                               tg_stream streams[TG_MOST_STREAMS]) {
    enum { MOST = TG_MOST_STREAMS - 3 }; /* beside the target, a residual and a gate */
    const tg_conv_line *height = &region->lines[TG_CONV_HEIGHT], *width = &region->lines[TG_CONV_WIDTH];
    const tg_brgemm_term *last_layer = gemm->terms + gemm->term_count - height->taps * width->taps;
    int count = 0;
    for (int64_t h = first_new_tap(height); h < height->taps; h++)
        for (int64_t w = first_new_tap(width); w < width->taps; w++)
            for (int64_t k = 0; k < gemm->k && count < MOST; k += TG_BRGEMM_COLUMNS)
                streams[count++] = (tg_stream){gemm->a + last_layer[h * width->taps + w].a + k,
                                               gemm->a_row_stride, to_next_row};
    return count;
}

/* A row of a region, and the one after it. */
typedef struct row_pair {
    const tg_conv_sweep *region;
    tg_conv_rows now, next;
} row_pair;

/* Returns where the row starts in an image shaped as the target, and adds it to the product's streams. */
TG_INLINE float *stream_row(const row_pair *rows, const tg_conv_image *image, int64_t channel, int64_t stride,
                            tg_stream *streams, int *count) {
    if (!image->data) return NULL;
    const int64_t offset = tg_conv_target_offset(rows->region, &rows->now, image);
    streams[(*count)++] = (tg_stream){image->data + channel + offset, stride,
                                      tg_conv_target_offset(rows->region, &rows->next, image) - offset};
    return image->data + channel + offset;
}

static void multiply_region(const tg_conv_sweep *region, void *context) {
    const convolution *c = context;
    const tg_conv_block *block = c->block;
    const slab *part = &c->slab;
    const tg_conv_line *width = &region->lines[TG_CONV_WIDTH];
    const bool joins = joins_taps(c, width);
    const tg_conv_rows rows = tg_conv_first_row(region);
    const tg_conv_line *line = &region->lines[rows.along];
    tg_epilogue epilogue = {.bias = block->bias ? block->bias + part->n : NULL,
                            .residual_stride = line->target_step * block->residual.stride[rows.along],
                            .relu = block->arguments->relu,
                            .gate_stride = line->target_step * block->gate.stride[rows.along]};
    const bool has_epilogue = block->bias || block->residual.data || epilogue.relu || block->gate.data;
    tg_brgemm_term terms[TG_CONV_MOST_TERMS];
    tg_brgemm gemm = {.m = line->count,
                      .n = part->width,
                      .k = joins ? width->taps * part->depth : part->depth,
                      .a = part->weights, /* any valid address, for a region with no taps */
                      .a_k_stride = 1,
                      .b = part->weights,
                      .b_stride = part->stride,
                      .c_stride = line->target_step * block->target.stride[rows.along],
                      .terms = terms,
                      .term_count = list_taps(region, &block->source, joins ? 1 : width->taps, terms),
                      .accumulate = !part->is_first,
                      .epilogue = part->is_last && has_epilogue ? &epilogue : NULL};
    if (gemm.term_count > 0) gemm.a_row_stride = line->source_step * block->source.stride[rows.along];
    tg_stream streams[TG_MOST_STREAMS];
    gemm.streams = streams;
    row_pair pair = {region, rows, rows};
    for (bool has_next = true; has_next; pair.now = pair.next) {
        has_next = tg_conv_next_row(region, &pair.next);
        int count = 0;
        if (gemm.term_count > 0) {
            const int64_t offset = tg_conv_source_offset(region, &pair.now, &block->source);
            gemm.a = block->source.data + part->k + offset;
            if (!joins && part->n == 0)
                count = list_source_streams(
                    region, &gemm, tg_conv_source_offset(region, &pair.next, &block->source) - offset,
                    streams);
        }
        gemm.c = stream_row(&pair, &block->target, part->n, gemm.c_stride, streams, &count);
        if (gemm.epilogue) {
            epilogue.residual =
                stream_row(&pair, &block->residual, part->n, epilogue.residual_stride, streams, &count);
            epilogue.gate = stream_row(&pair, &block->gate, part->n, epilogue.gate_stride, streams, &count);
        }
        gemm.stream_count = count;
        (block->arguments->method == TG_CONV_DOT ? tg_dot_run : tg_brgemm_run)(&gemm);
    }
}

/* Transposes the slab into scratch, a tap after another, and points the slab and the sweep at the copy. */
static void copy_slab(const tg_conv_block *block, slab *part, tg_conv_sweep *sweep) {
    const tg_conv_weights *weights = &block->weights;
    const bool transposed = block->arguments->pass == TG_CONV_TRANSPOSED;
    const int64_t row = transposed ? part->n : part->k;
    const int64_t rows = transposed ? part->width : part->depth;
    const int64_t column = transposed ? part->k : part->n;
    const int64_t columns = transposed ? part->depth : part->width;
    part->weights = block->scratch;
    part->stride = transposed ? tg_round_up(rows, TG_CONV_ALIGNMENT) : rows;
    tg_brgemm_term taps[TG_CONV_MOST_TERMS];
    const int64_t tap_count = list_taps(sweep, &block->source, sweep->lines[TG_CONV_WIDTH].taps, taps);
    for (int64_t done = 0, length = 0; done < columns; done += length) {
        const float *from = tg_conv_weight_at(weights, row, column + done);
        length = tg_min(columns - done, tg_conv_left_in_panel(weights, column + done));
        for (int64_t tap = 0; tap < tap_count; tap++)
            tg_pack_transpose(block->scratch + (tap * columns + done) * part->stride, part->stride,
                              from + taps[tap].b, weights->row_stride, rows, length);
    }
    int64_t step = columns * part->stride;
    for (int d = TG_CONV_WIDTH; d > TG_CONV_BATCH; d--) {
        sweep->lines[d].weight = 0;
        sweep->lines[d].weight_step = step;
        step *= sweep->lines[d].taps;
    }
}

/* The slab that starts at these channels, as the weights are stored. */
static slab slab_at(const tg_conv_block *block, int64_t taps, int64_t k, int64_t n) {
    const tg_conv_arguments *arguments = block->arguments;
    const tg_conv_weights *weights = &block->weights;
    const int64_t sources = block->source.channels;
    slab part = {k, n, sources - k, block->target.channels - n, weights->data, .stride = weights->row_stride};
    if (taps == 0) return part;
    const bool transposed = arguments->pass == TG_CONV_TRANSPOSED;
    part.width = tg_min(part.width, TG_BRGEMM_COLUMNS);
    if (!transposed) part.width = tg_min(part.width, tg_conv_left_in_panel(weights, n));
    const int64_t most = tg_conv_slab_floats(arguments) / (taps * tg_round_up(part.width, TG_CONV_ALIGNMENT));
    part.depth = tg_min(part.depth, tg_conv_even_piece(sources, most, TG_CONV_ALIGNMENT));
    if (transposed && !tg_conv_copies_weights(arguments))
        part.depth = tg_min(part.depth, tg_conv_left_in_panel(weights, k));
    part.weights = transposed ? tg_conv_weight_at(weights, n, k) : tg_conv_weight_at(weights, k, n);
    return part;
}

static void convolve_taps(const tg_conv_sweep *sweep, void *context) {
    convolution *c = context;
    const tg_conv_block *block = c->block;
    const int64_t taps = tg_conv_sweep_taps(sweep);
    for (int64_t n = 0; n < block->target.channels; n += c->slab.width) {
        for (int64_t k = 0; k < block->source.channels; k += c->slab.depth) {
            tg_conv_sweep placed = *sweep;
            c->slab = slab_at(block, taps, k, n);
            c->slab.is_first = k == 0 && c->taps_done == 0;
            c->slab.is_last = k + c->slab.depth == block->source.channels && c->taps_done + taps == c->taps;
            if (taps > 0 && tg_conv_copies_weights(block->arguments)) copy_slab(block, &c->slab, &placed);
            tg_conv_cut_regions(&placed, multiply_region, c);
        }
    }
    c->taps_done += taps;
}

static void convolve_phase(const tg_conv_sweep *sweep, void *context) {
    convolution *c = context;
    c->taps = tg_conv_sweep_taps(sweep);
    c->taps_done = 0;
    tg_conv_cut_taps(sweep, TG_CONV_MOST_TERMS, convolve_taps, c);
}

static void convolve(const tg_conv_block *block) {
    tg_conv_for_each_phase(block, convolve_phase, &(convolution){.block = block});
}

TG_KERNEL(conv) {
    tg_conv_for_each_group(vertex, convolve);
    return NULL;
}
