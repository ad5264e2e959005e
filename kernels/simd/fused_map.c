#include "kernels/simd/fused_map.h"

#include "base/size.h"

/* In elements. A piece is long enough to repay its calls, and so short that the memory is never left idle for
 * long. The distance covers main memory's latency at its full speed. */
enum { PIECE = 512, PREFETCH_DISTANCE = 1536, LINE = TG_CACHE_LINE / sizeof(float) };

typedef void (*step_fn)(const map_piece *piece, const tg_map_step *step, bool prefetches);

TG_MAP_STEP(convert, 1, x)

#define LIST_STEP(name) TG_SIMD(tg_step_##name),
static const step_fn step_functions[] = {TG_FUSIBLE_KERNELS(LIST_STEP)};

typedef struct piece_walk {
    const tg_fused_map_arguments *arguments;
    tg_rows rows;
    int64_t height, length, pitch; /* of a whole piece, and of its rows in a buffer */
    map_piece piece;
    int streams[MAP_STREAMS]; /* operands, of which the last may be named several times */
    int64_t distances[MAP_STREAMS];
    /* An operand that repeats one value along its rows is spread out in its buffer. */
    uint32_t spread;
    const float *spread_from[TG_MAP_MOST_OPERANDS];
    _Alignas(TG_CACHE_LINE) float buffers[MAP_PLACES][PIECE + LINE];
} piece_walk;

static void choose_streams(piece_walk *walk) {
    const tg_rows *rows = &walk->rows;
    uint32_t left = walk->arguments->prefetched;
    int operand = rows->view_count - 1;
    for (int s = 0; s < MAP_STREAMS; s++, left &= left - 1) {
        if (left) operand = __builtin_ctz(left);
        const int64_t pitch = tg_row_pitch(rows, operand);
        const bool runs_on = rows->height == 1 || pitch == rows->length;
        walk->streams[s] = operand;
        walk->distances[s] =
            runs_on ? PREFETCH_DISTANCE : tg_ceil_div(PREFETCH_DISTANCE, rows->length) * pitch;
        walk->piece.ahead[s].pitch = pitch;
    }
}

static void lay_out_pieces(piece_walk *walk) {
    const tg_rows *rows = &walk->rows;
    walk->pitch = tg_round_up(tg_ceil_div(rows->length, tg_ceil_div(rows->length, PIECE)), LINE);
    walk->length = tg_min(walk->pitch, rows->length);
    walk->height = PIECE / walk->pitch;
    walk->spread = 0;
    for (int p = 0; p < MAP_PLACES; p++) walk->piece.places[p] = (piece_rows){walk->buffers[p], walk->pitch};
    for (int v = 0; v < rows->view_count; v++) {
        const bool is_spread = rows->length > 1 && tg_row_step(rows, v) == 0;
        walk->spread |= (uint32_t)is_spread << v;
        walk->spread_from[v] = NULL;
        if (!is_spread || tg_row_pitch(rows, v) == 0) walk->piece.places[v].pitch = tg_row_pitch(rows, v);
    }
}

static void spread_out(piece_walk *walk, int operand, const float *from) {
    const int64_t pitch = tg_row_pitch(&walk->rows, operand);
    for (int64_t r = 0; r < (pitch ? walk->piece.height : 1); r++)
        for (int64_t i = 0; i < walk->pitch; i += VEC_LANES)
            vec_store(walk->buffers[operand] + r * walk->pitch + i, vec_broadcast(from[r * pitch]));
    walk->spread_from[operand] = from;
}

static void run_piece(piece_walk *walk, int64_t row, int64_t column) {
    const tg_fused_map_arguments *arguments = walk->arguments;
    map_piece *piece = &walk->piece;
    piece->height = tg_min(walk->height, walk->rows.height - row);
    piece->length = tg_min(walk->length, walk->rows.length - column);
    for (int v = 0; v < walk->rows.view_count; v++) {
        float *from = tg_row(&walk->rows, v, row);
        if (!(walk->spread >> v & 1U))
            piece->places[v].data = from + column;
        else if (from != walk->spread_from[v])
            spread_out(walk, v, from);
    }
    for (int s = 0; s < MAP_STREAMS; s++)
        piece->ahead[s].data = piece->places[walk->streams[s]].data + walk->distances[s];
    for (int32_t s = 0; s < arguments->step_count; s++)
        step_functions[arguments->steps[s].kernel](piece, &arguments->steps[s],
                                                   s == arguments->costliest_step);
}

TG_KERNEL(fused_map) {
    piece_walk walk; /* its buffers are too long to clear */
    walk.arguments = vertex->arguments;
    const int count = walk.arguments->operand_count;
    if (!tg_rows_begin(&walk.rows, vertex->operands, count, vertex->operands[count - 1]->size,
                       TG_ROWS_MERGED))
        return NULL;
    lay_out_pieces(&walk);
    choose_streams(&walk);
    do {
        for (int64_t row = 0; row < walk.rows.height; row += walk.height)
            for (int64_t column = 0; column < walk.rows.length; column += walk.length)
                run_piece(&walk, row, column);
    } while (tg_rows_next(&walk.rows));
    return NULL;
}
