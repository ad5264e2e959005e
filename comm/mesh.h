/* Which rank has which of a program's replicas x devices x members of a tensor-parallel group.
 *
 * A rank has a block: a run along each axis. Devices are dealt out first, so that a rank holds as few weights
 * as it can, and members last, since they exchange the most. Ranks that share a node share a group, and
 * beyond that lie along the pipeline or across the replicas, whichever carries more bytes.
 *
 * A pipeline is one copy of the program's devices: those of one member in one replica. */
#ifndef TG_COMM_MESH_H
#define TG_COMM_MESH_H

#include "base/channel.h"
#include "tegula/ranks.h"

typedef struct tg_span {
    int32_t first, count;
} tg_span;

static inline int32_t tg_span_end(tg_span span) {
    return span.first + span.count;
}

static inline bool tg_span_has(tg_span span, int32_t index) {
    return index >= span.first && index < tg_span_end(span);
}

typedef struct tg_mesh {
    tg_ranks *ranks; /* NULL when one process has everything */
    int32_t replica_count, device_count;
    tg_span replicas, devices; /* of one rank */
    bool groups_replicas;      /* neighbouring ranks have the same devices, and not the same replicas */
    int32_t group_size;
    tg_span members;
    tg_span pipelines; /* the rank's replicas x members, numbered so that they are consecutive */
} tg_mesh;

tg_mesh tg_mesh_whole(int32_t replica_count, int32_t device_count, int32_t group_size);

/* Of one of the rank's pipelines. */
static inline int32_t tg_mesh_replica(const tg_mesh *mesh, int32_t pipeline) {
    return mesh->replicas.first + (pipeline - mesh->pipelines.first) / mesh->members.count;
}

static inline int32_t tg_mesh_member(const tg_mesh *mesh, int32_t pipeline) {
    return mesh->members.first + (pipeline - mesh->pipelines.first) % mesh->members.count;
}

static inline int32_t tg_mesh_pipeline(const tg_mesh *mesh, int32_t replica, int32_t member) {
    return mesh->pipelines.first + (replica - mesh->replicas.first) * mesh->members.count + member -
           mesh->members.first;
}

static inline int32_t tg_mesh_place(const tg_mesh *mesh, int32_t pipeline, tg_mesh_axis axis) {
    return axis == TG_AXIS_GROUP ? tg_mesh_member(mesh, pipeline) : tg_mesh_replica(mesh, pipeline);
}

static inline int32_t tg_mesh_size(const tg_mesh *mesh, tg_mesh_axis axis) {
    return axis == TG_AXIS_GROUP ? mesh->group_size : mesh->replica_count;
}

static inline tg_span tg_mesh_span(const tg_mesh *mesh, tg_mesh_axis axis) {
    return axis == TG_AXIS_GROUP ? mesh->members : mesh->replicas;
}

/* TG_INVALID, with counts that would do, unless the ranks divide the devices. */
tg_status tg_mesh_check(const tg_ranks *ranks, int32_t replica_count, int32_t device_count,
                        int32_t group_size);
/* The first rank's block in a job of this many, which need not exist. Replicas that do not divide round up.
 */
tg_mesh tg_mesh_first_block(int32_t rank_count, int32_t replica_count, int32_t device_count,
                            int32_t group_size);
/* This rank's block, for counts that pass the check. */
tg_mesh tg_mesh_make(tg_ranks *ranks, int32_t replica_count, int32_t device_count, int32_t group_size,
                     const tg_channel *channels, int32_t channel_count);
/* Whether runs of ranks have runs of replicas, as tg_ranks_position tells; and a mesh like this one that
 * does. */
bool tg_mesh_has_replicas_first(const tg_mesh *mesh);
tg_mesh tg_mesh_with_replicas_first(const tg_mesh *mesh);
/* Another rank's. */
tg_mesh tg_mesh_of_rank(const tg_mesh *mesh, int32_t rank);
int32_t tg_mesh_owner(const tg_mesh *mesh, int32_t replica, int32_t device, int32_t member);

/* Among the ranks that have this one's devices and members, in place: each has a record of `bytes_each` for
 * each of its replicas, and gets the others'. */
tg_status tg_mesh_all_gather(const tg_mesh *mesh, const char *what, void *records, int64_t bytes_each);

#endif
