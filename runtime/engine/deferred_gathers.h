/* Between ranks, the all-gathers that end a training step are made at the start of the next, in the order in
 * which the forward pass needs the weights. They then overlap that pass, and leave the link to the
 * reduce-scatters during the backward pass. Between steps each replica has only its own shard of such a
 * weight up to date: see tg_device_copy's `is_scattered`.
 *
 * One is deferred if its shard lies inside the weight, and nothing later in the step reads the weight. That
 * follows from the program and the mesh's shape, so all ranks defer the same ones. */
#ifndef TG_RUNTIME_ENGINE_DEFERRED_GATHERS_H
#define TG_RUNTIME_ENGINE_DEFERRED_GATHERS_H

#include "comm/mesh.h"
#include "tiles/program.h"

/* Starts as {0}, with none. */
typedef struct tg_deferred_gathers {
    bool *weights; /* by tensor; NULL if there are none */
    int32_t *instructions;
    int32_t count;
    int32_t place; /* the instruction that they come before */
} tg_deferred_gathers;

/* For the rank that has this block of the mesh. It leaves the place to the caller. */
tg_status tg_deferred_gathers_find(const tg_program *program, const tg_mesh *mesh, tg_heap *heap,
                                   tg_deferred_gathers *out_gathers);

static inline bool tg_gather_is_deferred(const tg_deferred_gathers *gathers, int32_t weight) {
    return gathers->weights && gathers->weights[weight];
}

#endif
