/* The memory plan: an address for every buffer, reusing the room of dead ones. */
#ifndef TG_TILES_MEMORY_H
#define TG_TILES_MEMORY_H

#include "tiles/liveness.h"

typedef enum tg_memory_kind {
    TG_MEMORY_TILES,      /* an arena for each tile, which holds its blocks and its vertices' workspaces */
    TG_MEMORY_TILE_SIZES, /* the same, keeping no addresses */
    TG_MEMORY_DEVICES /* an arena for each device, which holds whole tensors; see tg_operand.may_overwrite */
} tg_memory_kind;

typedef struct tg_arena_plan {
    int64_t bytes;
    int64_t state_bytes, always_live_bytes; /* it starts with the first, which are part of the second */
} tg_arena_plan;

typedef struct tg_memory_plan {
    int32_t arenas_per_device;
    tg_arena_plan *arenas; /* by device, then tile */
    /* Offsets by tile: for each tensor a row per slot, and for the workspaces a row per time. */
    int64_t **tensor_offsets, **workspace_offsets;
    int32_t tensor_count, time_count;
} tg_memory_plan;

/* Release the result on failure too. */
tg_status tg_memory_plan_create(const tg_program *program, const tg_liveness *liveness, tg_memory_kind kind,
                                tg_memory_plan *out_plan);
void tg_memory_plan_release(tg_memory_plan *plan);

/* Its bytes, with the padding of its shards. */
int64_t tg_tensor_padded_bytes(const tg_tensor *tensor);
/* The room that a whole tensor takes in a device's arena. */
int64_t tg_tensor_device_bytes(const tg_tensor *tensor);
/* The room that one slot of it takes in the device's large memory. */
int64_t tg_tensor_large_bytes(const tg_tensor *tensor);
/* Overwrites per_tile with the exact bytes of one slot of a tensor. */
void tg_tensor_tile_bytes(const tg_program *program, int32_t tensor, int64_t *per_tile);
/* On one tile, of a slot and of the workspace that an instruction needs, as an arena counts them: with the
 * padding that alignment adds. */
int64_t tg_tensor_bytes_on(const tg_program *program, int32_t tensor, int32_t tile);
int64_t tg_instruction_bytes_on(const tg_program *program, const tg_instruction *instruction, int32_t tile);

#endif
