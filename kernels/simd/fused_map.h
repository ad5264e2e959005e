/* TG_FUSIBLE_MAP is the TG_MAP of a kernel that kernels/fused_map.h lists: it also defines the step. */
#ifndef TG_KERNELS_SIMD_FUSED_MAP_H
#define TG_KERNELS_SIMD_FUSED_MAP_H

#include "kernels/fused_map.h"
#include "kernels/simd/map.h"

enum { MAP_PLACES = TG_MAP_MOST_OPERANDS + TG_MAP_MOST_TEMPORARIES, MAP_STREAMS = 4 };

typedef struct piece_rows {
    float *data;
    int64_t pitch;
} piece_rows;

/* A few rows, or a part of one. */
typedef struct map_piece {
    int64_t height, length;
    piece_rows places[MAP_PLACES];
    piece_rows ahead[MAP_STREAMS]; /* a later piece's, to prefetch */
} map_piece;

#define MAP_STEP_FUNCTION(name)                                                                              \
    void TG_SIMD(tg_step_##name)(const map_piece *piece, const tg_map_step *step, bool prefetches)
#define DECLARE_MAP_STEP(name) MAP_STEP_FUNCTION(name);
TG_FUSIBLE_KERNELS(DECLARE_MAP_STEP)

#define MAP_STEP_ROWS(inputs, stream_count, expression)                                                      \
    for (int64_t r = 0; r < height; r++) {                                                                   \
        VEC_FOR_EACH(i, lanes, length, {                                                                     \
            TG_UNROLL for (int s = 0; s < (stream_count); s++) vec_prefetch(ahead[s].data + i);              \
            const vec x = vec_load_lanes(rows[0].data + i, lanes);                                           \
            __attribute__((unused)) const vec y =                                                            \
                (inputs) > 1 ? vec_load_lanes(rows[1].data + i, lanes) : x;                                  \
            __attribute__((unused)) const vec z =                                                            \
                (inputs) > 2 ? vec_load_lanes(rows[2].data + i, lanes) : x;                                  \
            __attribute__((unused)) const vec w =                                                            \
                (inputs) > 3 ? vec_load_lanes(rows[3].data + i, lanes) : x;                                  \
            vec_store_lanes(rows[inputs].data + i, expression, lanes);                                       \
        });                                                                                                  \
        TG_UNROLL for (int p = 0; p <= (inputs); p++) rows[p].data += rows[p].pitch;                         \
        TG_UNROLL for (int s = 0; s < (stream_count); s++) ahead[s].data += ahead[s].pitch;                  \
    }

#define TG_MAP_STEP(name, inputs, expression)                                                                \
    MAP_STEP_FUNCTION(name) {                                                                                \
        __attribute__((unused)) const vec alpha = vec_broadcast(step->constants.alpha);                      \
        __attribute__((unused)) const vec beta = vec_broadcast(step->constants.beta);                        \
        const int64_t length = piece->length, height = piece->height;                                        \
        piece_rows rows[TG_MAP_MOST_INPUTS + 1];                                                             \
        piece_rows ahead[MAP_STREAMS];                                                                       \
        TG_UNROLL for (int p = 0; p <= (inputs); p++) rows[p] = piece->places[step->places[p]];              \
        if (prefetches) {                                                                                    \
            TG_UNROLL for (int s = 0; s < MAP_STREAMS; s++) ahead[s] = piece->ahead[s];                      \
            MAP_STEP_ROWS(inputs, MAP_STREAMS, expression)                                                   \
        } else {                                                                                             \
            MAP_STEP_ROWS(inputs, 0, expression)                                                             \
        }                                                                                                    \
    }

#define TG_FUSIBLE_MAP(name, inputs, expression)                                                             \
    TG_MAP_STEP(name, inputs, expression) TG_MAP(name, inputs, expression)
#define TG_FUSIBLE_MAP_WITH_CONSTANTS(name, inputs, expression)                                              \
    TG_MAP_STEP(name, inputs, expression) TG_MAP_WITH_CONSTANTS(name, inputs, expression)

#endif
