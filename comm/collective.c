/* Steps that all ranks take together, outside any program. What only moves many bytes is MPI's own. The small
 * ones take a logarithmic number of rounds of plain messages, so that the watchdog can tell who is missing;
 * besides, Open MPI's non-blocking all-gather sends a message for every rank. */
#include <limits.h>
#include <string.h>

#include "base/size.h"
#include "comm/mesh.h"
#include "comm/ranks.h"

/* For each rank, on average. From here on the bytes take longer than the messages. */
enum { LARGE_RECORD_BYTES = 64 << 10 };

static void start(tg_ranks *ranks, int32_t position, tg_comm_request request,
                  tg_request_group *request_group) {
    request.peer = ranks->rank_at[position];
    tg_ranks_start(ranks, &request, request_group);
}

/* Recursive doubling, among ranks that are sorted by node. Those past the largest power of two first hand
 * their records to a neighbour, and get the result from it. */
static tg_status all_reduce(tg_ranks *ranks, const tg_reduction *reduction) {
    tg_request_group group = {.what = reduction->what};
    const tg_comm_request send = {reduction->record, reduction->bytes, reduction->tag, .sends = true};
    const tg_comm_request receive = {reduction->scratch, reduction->bytes, reduction->tag, .sends = false};
    int32_t own = ranks->positions[ranks->rank];
    int32_t doubling = 1 << (31 - __builtin_clz((unsigned)ranks->count));
    int32_t pairs = ranks->count - doubling;
    bool is_paired = own < 2 * pairs;
    if (is_paired) {
        if (own % 2) start(ranks, own ^ 1, send, &group);
        start(ranks, own ^ 1, receive, &group);
        TG_TRY(tg_ranks_wait(ranks, &group));
        if (own % 2) {
            memcpy(reduction->record, reduction->scratch, (size_t)reduction->bytes);
            return TG_OK;
        }
        reduction->combine(reduction->record, reduction->scratch, reduction->bytes);
    }
    int32_t place = is_paired ? own / 2 : own - pairs;
    for (int32_t bit = 1; bit < doubling; bit *= 2) {
        int32_t partner = (place ^ bit) + (int32_t)tg_min(place ^ bit, pairs);
        start(ranks, partner, receive, &group);
        start(ranks, partner, send, &group);
        TG_TRY(tg_ranks_wait(ranks, &group));
        reduction->combine(reduction->record, reduction->scratch, reduction->bytes);
    }
    if (is_paired) start(ranks, own ^ 1, send, &group);
    return tg_ranks_wait(ranks, &group);
}

tg_status tg_ranks_all_reduce(tg_ranks *ranks, const tg_reduction *reduction) {
    TG_RANKS_LOCKED(ranks);
    return all_reduce(ranks, reduction);
}

static void add_words(void *sums, const void *terms, int64_t bytes) {
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(uint64_t); i++)
        ((uint64_t *)sums)[i] += ((const uint64_t *)terms)[i];
}

tg_status tg_ranks_sum(tg_ranks *ranks, const char *what, int64_t *values, int64_t count) {
    int64_t scratch[512];
    for (int64_t done = 0; done < count; done += TG_COUNT_OF(scratch)) {
        int64_t bytes = tg_min(count - done, TG_COUNT_OF(scratch)) * (int64_t)sizeof *values;
        TG_TRY(tg_ranks_all_reduce(
            ranks, &(tg_reduction){what, TG_TAG_SUM, values + done, scratch, bytes, add_words}));
    }
    return TG_OK;
}

typedef struct gathering {
    char *records;
    int64_t bytes_each;
    const int64_t *offsets;
    tg_request_group group;
    const tg_mesh *mesh; /* if only the ranks along its replicas take part, each with one record */
} gathering;

static int32_t record_count(const tg_ranks *ranks, const gathering *self) {
    return self->mesh ? self->mesh->replica_count / self->mesh->replicas.count : ranks->count;
}

static int32_t owner_of(const gathering *self, int32_t record) {
    const tg_mesh *mesh = self->mesh;
    return mesh ? tg_mesh_owner(mesh, record * mesh->replicas.count, mesh->devices.first, mesh->members.first)
                : record;
}

static int64_t offset_of(const gathering *self, int32_t rank) {
    return self->offsets ? self->offsets[rank] : rank * self->bytes_each;
}

/* The records of `count` ranks from `first` on, round the circle. */
static void start_records(tg_ranks *ranks, gathering *self, int32_t first, int32_t count, int32_t peer,
                          bool sends) {
    const int32_t ends[][2] = {{first, (int32_t)tg_min((int64_t)first + count, record_count(ranks, self))},
                               {0, (int32_t)tg_max((int64_t)first + count - record_count(ranks, self), 0)}};
    for (int i = 0; i < TG_COUNT_OF(ends); i++) {
        int64_t begin = offset_of(self, ends[i][0]);
        int64_t bytes = offset_of(self, ends[i][1]) - begin;
        if (bytes > 0)
            tg_ranks_start(ranks,
                           &(tg_comm_request){self->records + begin, bytes, TG_TAG_ALL_GATHER, peer, sends},
                           &self->group);
    }
}

/* Bruck's rounds, in place. */
static tg_status gather_in_rounds(tg_ranks *ranks, gathering *self, int32_t own) {
    const int64_t total = record_count(ranks, self);
    for (int64_t held = 1; held < total; held *= 2) {
        int32_t count = (int32_t)tg_min(held, total - held);
        int32_t ahead = (int32_t)((own + held) % total);
        int32_t behind = (int32_t)((own + total - held) % total);
        start_records(ranks, self, ahead, count, owner_of(self, ahead), false);
        start_records(ranks, self, own, count, owner_of(self, behind), true);
        TG_TRY(tg_ranks_wait(ranks, &self->group));
    }
    return TG_OK;
}

/* MPI counts in an int, so the records are told in the largest unit that divides them all. */
static tg_status gather_by_mpi(tg_ranks *ranks, gathering *self, tg_mpi_collective_kind kind) {
    int64_t unit = 1 << 30;
    for (int32_t rank = 1; rank <= ranks->count; rank++)
        while (offset_of(self, rank) % unit) unit /= 2;
    if (offset_of(self, ranks->count) / unit > INT_MAX)
        return tg_fail(TG_UNSUPPORTED, "%s is too large to gather; use fewer rows", self->group.what);
    int *counts = ranks->gather_counts;
    int *starts = counts + ranks->count;
    for (int32_t rank = 0; rank < ranks->count; rank++) {
        starts[rank] = (int)(offset_of(self, rank) / unit);
        counts[rank] = (int)(offset_of(self, rank + 1) / unit) - starts[rank];
    }
    tg_ranks_start_collective(ranks, &(tg_mpi_collective){kind, self->records, (int)unit, counts, starts},
                              &self->group);
    return tg_ranks_wait(ranks, &self->group);
}

tg_status tg_ranks_all_gather(tg_ranks *ranks, const char *what, void *records, int64_t bytes_each,
                              const int64_t *offsets) {
    TG_RANKS_LOCKED(ranks);
    gathering self = {records, bytes_each, offsets, .group.what = what};
    return offset_of(&self, ranks->count) / ranks->count < LARGE_RECORD_BYTES
               ? gather_in_rounds(ranks, &self, ranks->rank)
               : gather_by_mpi(ranks, &self, TG_MPI_ALL_GATHER);
}

tg_status tg_mesh_all_gather(const tg_mesh *mesh, const char *what, void *records, int64_t bytes_each) {
    TG_RANKS_LOCKED(mesh->ranks);
    gathering self = {records, bytes_each * mesh->replicas.count, .group.what = what, .mesh = mesh};
    return gather_in_rounds(mesh->ranks, &self, mesh->replicas.first / mesh->replicas.count);
}

tg_status tg_ranks_gather(tg_ranks *ranks, const char *what, void *records, const int64_t *offsets) {
    TG_RANKS_LOCKED(ranks);
    return gather_by_mpi(ranks, &(gathering){records, 0, offsets, .group.what = what}, TG_MPI_GATHER);
}

tg_status tg_ranks_broadcast(tg_ranks *ranks, const char *what, void *data, int bytes) {
    TG_RANKS_LOCKED(ranks);
    tg_request_group group = {.what = what};
    tg_ranks_start_collective(ranks, &(tg_mpi_collective){TG_MPI_BROADCAST, data, bytes, NULL, NULL}, &group);
    return tg_ranks_wait(ranks, &group);
}
