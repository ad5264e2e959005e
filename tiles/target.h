/* The simulated machine. Every device of a target is alike; docs/targets.md describes the figures. */
#ifndef TG_TILES_TARGET_H
#define TG_TILES_TARGET_H

#include "base/status.h"
#include "kernels/narrow.h"
#include "tegula/types.h"

struct json_t;

enum { TG_MAX_TILES = 1 << 20, TG_MAX_LEVELS = 4, TG_MAX_CONSTANTS = 16 };

/* A level of the network, which is a tree: devices in a node, nodes in a rack. The members of a group share
 * one uplink to all that is outside it. */
typedef struct tg_level {
    int32_t size; /* members of a group; the host's first level has as many as a plan's nodes do */
    double bandwidth, latency; /* of the uplink, each way */
} tg_level;

typedef struct tg_target {
    char name[64];
    bool is_host;                     /* tiles share the memory and the cores of this machine */
    bool has_vnni, gains_by_winograd; /* host only, and never recorded: no bit depends on them */
    int32_t tile_count;               /* per device */
    int32_t lane_count;               /* tiles that run at once: the cores of the host, and otherwise all */
    int64_t tile_bytes;
    int64_t code_bytes;  /* of tile_bytes, reserved for code and stack */
    int64_t cache_bytes; /* host only: what a vertex's operands should stay within */
    int32_t alignment;   /* of every buffer in a tile */
    int32_t panel_width; /* of packed weights */
    double clock_hz;
    /* Per lane and cycle. */
    double f32_flops, f16_flops;               /* in matrix products */
    double int16_flops, bf16_flops, amx_flops; /* host only: in products of narrow forms; 0 if it has none */
    double paired_flops;                       /* host only: in f32 by kernels/matmul_paired.h; likewise */
    double vector_operations;                  /* simple element-wise operations */
    double memory_bytes;                       /* between a tile and its own memory */
    double exchange_bytes;                     /* into a tile from others */
    /* In cycles. */
    double sync_cycles, vertex_cycles;
    /* Bytes per second, and seconds. */
    double link_bandwidth, link_latency, host_bandwidth, host_latency;

    /* A device's second memory: streaming memory, DRAM, or on the host a file. 0 bytes if it has none. */
    int64_t large_memory_bytes;
    double large_memory_bandwidth, large_memory_latency;
    /* As on a GPU, every tensor lives there, so there is nothing to offload. A tile's memory is then its
     * share of the large one: tile_bytes, memory_bytes and exchange_bytes follow from that. */
    bool tensors_in_large_memory;

    bool compiles_by_rates; /* see tg_cost_nominal_target */

    /* The rest only predicts, and no pass reads it. */
    int32_t level_count;
    tg_level network[TG_MAX_LEVELS]; /* from the devices outwards */
    int32_t numa_nodes;              /* host only, like the link out of each */
    double numa_bandwidth, numa_latency;
    double constants[TG_MAX_CONSTANTS]; /* see tiles/constants.h */
} tg_target;

static inline double tg_target_flops(const tg_target *target, tg_method method) {
    const double rates[TG_METHOD_COUNT] = {target->f32_flops, target->int16_flops, target->bf16_flops,
                                           target->amx_flops};
    return rates[method];
}

/* What the host target is made from. It describes the whole machine, never the binding or the worker count.
 */
typedef struct tg_host {
    int32_t core_count, numa_node_count;
    int64_t cache_bytes; /* private to a core */
    int64_t memory_bytes;
    int32_t panel_width;
    int32_t vector_width; /* f32 values in a register; at least 4 are assumed */
} tg_host;

/* The tiles' memory of one device, less their code. */
static inline double tg_device_bytes(const tg_target *target) {
    return (double)target->tile_count * (double)(target->tile_bytes - target->code_bytes);
}

void tg_target_from_host(const tg_host *host, tg_target *out_target);
/* A preset's name, a JSON file, or such a file's text. `host` is what "base": "host" stands for, or NULL. */
tg_status tg_target_load(const tg_target *host, const char *name, tg_target *out_target);
/* The file, text or name that tg_target_load takes, as an object of today's version that may be amended.
 */
tg_status tg_target_source(const char *name, struct json_t **out_root);
/* What tg_target_load would make this target of, exactly; NULL if memory runs out. */
struct json_t *tg_target_describe(const tg_target *target);
/* Takes out of such a description what decides no bit of a result. */
void tg_target_keep_decisive(struct json_t *description);
/* Either figure may be 0, to keep the target's own. A memory that tiles share is divided among the new ones,
 * and code never takes more than half of a smaller tile. */
tg_status tg_target_override(tg_target *target, int64_t tile_count, int64_t tile_bytes);

#endif
