/* Moving one variable between ranks. Any rank may ask for a copy by itself: it gives the copy's number in an
 * urgent vote, and the others send their parts from whichever vote they come to next. */
#include "comm/deferred.h"

#include "runtime/state/device_copy.h"

/* A rank takes each shard and each part from its owner, and anything else from its own replica and member. */
static bool supplies(const tg_store_layout *layout, const tg_mesh *from, const tg_mesh *to) {
    return tg_span_has(from->devices, layout->device) &&
           (layout->is_shard || from->replicas.first == to->replicas.first) &&
           (tg_is_split(&layout->split) || from->members.first == to->members.first);
}

static tg_device_copy *asked_by(tg_ranks *ranks, const tg_vote *votes, int32_t rank) {
    if (votes[rank].urgency != TG_FETCHING || votes[rank].value & TG_OUTPUT_MARK) return NULL;
    tg_device_copy *copy = ranks->shared;
    while (copy && copy->number != votes[rank].value) copy = copy->next_shared;
    if (!copy)
        tg_ranks_break(ranks,
                       "rank %d reads a tensor that rank %d has let go of; all must make the same calls",
                       rank, ranks->rank);
    return copy;
}

/* A rank sends a split copy member by member. */
static int32_t members_sent(const tg_device_copy *copy) {
    return tg_is_split(&copy->layout.split) ? copy->devices.mesh.members.count : 1;
}

static int64_t member_bytes(const tg_device_copy *copy) {
    return tg_shape_count(&copy->layout.shape) *
           (copy->layout.is_shard ? copy->devices.mesh.replicas.count : 1) * (int64_t)sizeof(float);
}

static void read_member(const tg_device_copy *copy, int32_t nth, float *out) {
    const tg_mesh *own = &copy->devices.mesh;
    int64_t piece = tg_shape_count(&copy->layout.shape);
    for (int32_t i = 0; out && i < (copy->layout.is_shard ? own->replicas.count : 1); i++) {
        tg_site site = tg_device_copy_site(
            copy, tg_mesh_pipeline(own, own->replicas.first + i, own->members.first + nth));
        tg_site_copy_reals(&site, 0, piece, out + i * piece, TG_FROM_TENSOR);
    }
    if (!out || tg_device_copy_check(copy) != TG_OK)
        tg_ranks_break(own->ranks, "rank %d: %s", own->ranks->rank, tg_last_error());
}

/* A member's elements where they lie, if they can be sent from there. */
static float *member_in_place(const tg_device_copy *copy, int32_t nth) {
    const tg_mesh *own = &copy->devices.mesh;
    const tg_site site =
        tg_device_copy_site(copy, tg_mesh_pipeline(own, own->replicas.first, own->members.first + nth));
    const bool is_one_run =
        !site.is_isolated && !site.large_memory && (!copy->layout.is_shard || own->replicas.count == 1);
    return is_one_run && copy->layout.type == TG_F32 ? (float *)tg_site_address(&site, 0) : NULL;
}

static void receive_member(const tg_device_copy *copy, int32_t nth, float *out_stored,
                           tg_request_group *group) {
    const tg_mesh *own = &copy->devices.mesh;
    for (int32_t peer = 0; peer < own->ranks->count; peer++) {
        tg_mesh other = tg_mesh_of_rank(own, peer);
        if (!supplies(&copy->layout, &other, own)) continue;
        float *place =
            out_stored + tg_device_copy_position(copy, other.replicas.first, other.members.first + nth);
        if (peer == own->ranks->rank)
            read_member(copy, nth, place);
        else
            tg_ranks_start(own->ranks,
                           &(tg_comm_request){place, member_bytes(copy), TG_TAG_STATE, peer, false}, group);
    }
}

/* All the ranks are served at once, so those that save a file gather their tensors side by side. `asked` is
 * by rank. */
static tg_status move_member(tg_ranks *ranks, const tg_device_copy **asked, int32_t nth, float *out_stored) {
    TG_SCRATCH_HEAP(buffers);
    tg_request_group group = {.what = NULL};
    const tg_device_copy *read = NULL;
    float *buffer = NULL;
    for (int32_t peer = 0; peer < ranks->count; peer++) {
        const tg_device_copy *copy = asked[peer];
        if (!copy || nth >= members_sent(copy)) continue;
        if (!group.what || peer == ranks->rank) group.what = copy->variable->name;
        if (peer == ranks->rank) {
            receive_member(copy, nth, out_stored, &group);
            continue;
        }
        tg_mesh other = tg_mesh_of_rank(&copy->devices.mesh, peer);
        if (!supplies(&copy->layout, &copy->devices.mesh, &other)) continue;
        if (copy != read && !(buffer = member_in_place(copy, nth)))
            read_member(copy, nth, buffer = tg_heap_alloc(&buffers, (size_t)member_bytes(copy), 1));
        read = copy;
        tg_ranks_start(ranks, &(tg_comm_request){buffer, member_bytes(copy), TG_TAG_STATE, peer, true},
                       &group);
    }
    return tg_ranks_wait(ranks, &group);
}

static tg_status serve(tg_ranks *ranks, const tg_vote *votes, void *out_stored) {
    TG_TEMPORARY const tg_device_copy **asked = TG_NEW(const tg_device_copy *, ranks->count);
    if (!asked) tg_ranks_break(ranks, "rank %d: %s", ranks->rank, tg_last_error());
    int32_t most = 0;
    for (int32_t rank = 0; asked && rank < ranks->count; rank++) {
        tg_device_copy *copy = asked_by(ranks, votes, rank);
        if (!copy) continue;
        if (copy->is_scattered) TG_TRY(tg_device_copy_gather(copy));
        asked[rank] = copy;
        most = (int32_t)tg_max(most, members_sent(copy));
    }
    for (int32_t nth = 0; nth < most; nth++) TG_TRY(move_member(ranks, asked, nth, out_stored));
    return tg_ranks_check(ranks);
}

static void forget(tg_ranks *ranks, bool is_leaving) {
    if (!ranks->has_retired && !is_leaving) return;
    tg_copies_lock();
    ranks->has_retired = false;
    for (tg_device_copy *copy = NULL, **link = &ranks->shared; (copy = *link);) {
        if (copy->references > 0 && !is_leaving) {
            link = &copy->next_shared;
            continue;
        }
        *link = copy->next_shared;
        copy->number = 0;
        if (copy->references == 0) tg_device_copy_free(copy);
    }
    tg_copies_unlock();
}

static const tg_server server = {serve, forget};

void tg_ranks_number(tg_device_copy *copy, int32_t binding) {
    tg_ranks *ranks = copy->devices.mesh.ranks;
    if (!copy->number) {
        copy->next_shared = ranks->shared;
        ranks->shared = copy;
    }
    ranks->server = &server;
    copy->number = (uint64_t)ranks->vote_count << 30 | ((uint32_t)binding + 1);
}

void tg_ranks_retire(tg_device_copy *copy) {
    copy->devices.mesh.ranks->has_retired = true;
}
