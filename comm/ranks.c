/* Joining the ranks, and keeping their open requests. */
#include "comm/ranks.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "comm/deferred.h"

/* Besides the channels' requests, a rank may have this many open with each other one: four for a collective
 * step, two for a summons, two for a roll call of its own and two for theirs. */
enum { REQUESTS_PER_PEER = 10 };
static const double SPIN_SECONDS = 20e-6, YIELD_SECONDS = 2e-3, LONGEST_NAP_SECONDS = 2e-3;

static tg_status make_room(tg_ranks *ranks, int64_t request_count) {
    int64_t capacity = request_count + (int64_t)REQUESTS_PER_PEER * ranks->count;
    if (capacity <= ranks->request_capacity) return TG_OK;
    if (capacity > INT32_MAX) return tg_fail_no_memory();
    size_t handle_bytes = ranks->transport->handle_bytes;
    tg_open_request *requests = tg_alloc((size_t)capacity, sizeof *requests + handle_bytes + sizeof(int));
    if (!requests) return TG_NO_MEMORY;
    char *handles = (char *)(requests + capacity);
    if (ranks->request_count) {
        memcpy(requests, ranks->requests, (size_t)ranks->request_count * sizeof *requests);
        memcpy(handles, ranks->handles, (size_t)ranks->request_count * handle_bytes);
    }
    tg_free(ranks->requests);
    ranks->requests = requests;
    ranks->handles = handles;
    ranks->completed = (int *)(handles + (size_t)capacity * handle_bytes);
    ranks->request_capacity = (int32_t)capacity;
    return TG_OK;
}

/* A launcher may deal ranks to nodes in turn, so neighbours in number need not be neighbours. */
static void seat_by_node(tg_ranks *ranks) {
    int32_t position = 0;
    for (int32_t node = 0; node < ranks->count; node++)
        for (int32_t rank = node; ranks->nodes[node] == node && rank < ranks->count; rank++) {
            if (ranks->nodes[rank] != node) continue;
            ranks->positions[rank] = position;
            ranks->rank_at[position++] = rank;
        }
}

/* MPI allows threads beside its caller only from the funneled level on, and most work at any. */
static tg_status check_thread_level(const tg_membership *own) {
    if (own->thread_level <= TG_THREADS_FUNNELED && !own->is_main_thread)
        return tg_fail(TG_INVALID,
                       "cannot use MPI: only the thread that started it may call it; join the ranks on that "
                       "thread, or ask MPI_Init_thread for MPI_THREAD_MULTIPLE");
    if (own->thread_level == TG_THREADS_SINGLE && own->rank == 0)
        tg_log(TG_LOG_WARNING,
               "MPI was started for a process without threads (MPI_THREAD_SINGLE), and Tegula has workers; "
               "ask MPI_Init_thread for MPI_THREAD_MULTIPLE, or at least MPI_THREAD_FUNNELED");
    return TG_OK;
}

/* Nobody can be summoned before the thread is known to run everywhere. */
static tg_status start_threads(tg_ranks *ranks, const tg_membership *own) {
    TG_RANKS_LOCKED(ranks);
    TG_TRY(tg_ranks_vote(ranks, "the thread level", check_thread_level(own), own->thread_level));
    for (int32_t rank = 0; rank < ranks->count; rank++)
        if (ranks->votes[rank].value != TG_THREADS_MULTIPLE) return TG_OK;
    tg_status status = tg_ranks_start_progress_thread(ranks);
    ranks->transport->before_finalizing(ranks->group, tg_ranks_stop_progress_thread, ranks);
    return tg_ranks_agree(ranks, status, NULL);
}

tg_status tg_ranks_join(const int *communicator, tg_ranks **out_ranks) {
    tg_ranks *ranks = *out_ranks = TG_NEW(tg_ranks, 1);
    if (!ranks) return TG_NO_MEMORY;
    ranks->timeout = TG_RANKS_DEFAULT_TIMEOUT;
    ranks->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    TG_TRY(tg_transport_load(&ranks->transport));
    if (!(ranks->group = tg_alloc(1, ranks->transport->group_bytes))) return TG_NO_MEMORY;
    tg_membership own = {0};
    const char *failure = ranks->transport->join(ranks->group, communicator, &own);
    if (failure) return tg_fail(TG_INVALID, "cannot use MPI: %s", failure);
    ranks->rank = own.rank;
    ranks->count = own.count;
    ranks->nodes = TG_NEW(int32_t, 3 * (int64_t)own.count);
    ranks->votes = TG_NEW(tg_vote, 2 * (int64_t)own.count);
    ranks->gather_counts = TG_NEW(int, 2 * (int64_t)own.count);
    ranks->texts = TG_NEW(tg_rank_text, own.count);
    if (!ranks->nodes || !ranks->votes || !ranks->gather_counts || !ranks->texts) return TG_NO_MEMORY;
    ranks->positions = ranks->nodes + own.count;
    ranks->rank_at = ranks->positions + own.count;
    TG_TRY(make_room(ranks, 0));
    ranks->nodes[own.rank] = own.node;
    TG_TRY(tg_ranks_all_gather(ranks, "the list of nodes", ranks->nodes, sizeof *ranks->nodes, NULL));
    seat_by_node(ranks);
    return start_threads(ranks, &own);
}

/* MPI may not be finalised with a request open. These are a few bytes, and finish at once. */
static void settle_summons(tg_ranks *ranks) {
    if (!ranks->has_progress_thread || ranks->transport->has_ended()) return;
    ranks->ending = TG_OK;
    tg_ranks_is_summoned(ranks);
    tg_ranks_wait(ranks, &ranks->summons.sending);
    tg_ranks_wait(ranks, &ranks->summons.receiving);
}

void tg_ranks_leave(tg_ranks *ranks) {
    if (!ranks) return;
    tg_ranks_stop_progress_thread(ranks);
    if (ranks->server) ranks->server->forget(ranks, true);
    tg_deferred_release(ranks);
    if (ranks->group && !ranks->is_broken) settle_summons(ranks);
    if (ranks->group && !ranks->is_broken) ranks->transport->leave(ranks->group);
    tg_free(ranks->requests);
    tg_free(ranks->texts);
    tg_free(ranks->votes);
    tg_free(ranks->gather_counts);
    tg_free(ranks->nodes);
    tg_free(ranks->group);
    tg_free(ranks);
}

tg_status tg_ranks_reserve(tg_ranks *ranks, int64_t request_count, int64_t tag_count) {
    TG_RANKS_LOCKED(ranks);
    /* Reserving tags may block where the watchdog cannot see, so all must be there first. */
    TG_TRY(tg_ranks_vote(ranks, "the opening of the channels", make_room(ranks, request_count), 0));
    const char *failure = ranks->transport->reserve_tags(ranks->group, tag_count);
    return failure ? tg_fail(TG_UNSUPPORTED, "cannot use MPI: %s", failure) : TG_OK;
}

void tg_ranks_break(tg_ranks *ranks, const char *format, ...) {
    if (ranks->is_broken) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(ranks->cause, sizeof ranks->cause, format, arguments);
    va_end(arguments);
    ranks->is_broken = true;
    ranks->ending = TG_FAILED;
}

tg_status tg_ranks_check(const tg_ranks *ranks) {
    return ranks->ending == TG_OK ? TG_OK : tg_fail(ranks->ending, "%s", ranks->cause);
}

/* NULL if no request may start. */
static void *next_handle(tg_ranks *ranks) {
    if (ranks->request_count == ranks->request_capacity)
        tg_ranks_break(ranks, "rank %d cannot start a transfer: too many are open", ranks->rank);
    if (ranks->ending != TG_OK) return NULL;
    return ranks->handles + (size_t)ranks->request_count * ranks->transport->handle_bytes;
}

static void keep_request(tg_ranks *ranks, tg_open_request request) {
    ranks->requests[ranks->request_count++] = request;
    request.request_group->open_count++;
    ranks->last_move = 0;
}

void tg_ranks_start(tg_ranks *ranks, const tg_comm_request *request, tg_request_group *request_group) {
    void *handle = next_handle(ranks);
    if (!handle) return;
    const char *failure = ranks->transport->start(ranks->group, request, handle);
    if (failure)
        tg_ranks_break(ranks, "rank %d cannot start a transfer with rank %d: %s", ranks->rank, request->peer,
                       failure);
    else
        keep_request(ranks, (tg_open_request){request_group, request->peer, .sends = request->sends});
}

void tg_ranks_start_collective(tg_ranks *ranks, const tg_mpi_collective *collective,
                               tg_request_group *request_group) {
    void *handle = next_handle(ranks);
    if (!handle) return;
    const char *failure = ranks->transport->start_collective(ranks->group, collective, handle);
    if (failure)
        tg_ranks_break(ranks, "rank %d cannot exchange %s: %s", ranks->rank, request_group->what, failure);
    else
        keep_request(ranks, (tg_open_request){request_group, .peer = -1});
}

int32_t tg_ranks_reap(tg_ranks *ranks) {
    if (ranks->ending != TG_OK) return 0;
    int count = 0;
    const char *failure =
        ranks->transport->test(ranks->group, ranks->handles, ranks->request_count, ranks->completed, &count);
    if (failure) tg_ranks_break(ranks, "rank %d has lost touch with another: %s", ranks->rank, failure);
    if (count == 0) return 0;
    for (int i = 0; i < count; i++) {
        tg_open_request *request = &ranks->requests[ranks->completed[i]];
        request->request_group->open_count--;
        request->request_group = NULL;
    }
    size_t bytes = ranks->transport->handle_bytes;
    int32_t kept = 0;
    for (int32_t i = 0; i < ranks->request_count; i++) {
        if (!ranks->requests[i].request_group) continue;
        memmove(ranks->handles + (size_t)kept * bytes, ranks->handles + (size_t)i * bytes, bytes);
        ranks->requests[kept++] = ranks->requests[i];
    }
    ranks->request_count = kept;
    return count;
}

/* The clock is read only when nothing has happened. */
void tg_ranks_progress(tg_ranks *ranks) {
    if (tg_ranks_reap(ranks) > 0 || ranks->ending != TG_OK)
        ranks->last_move = 0;
    else if (ranks->last_move == 0)
        ranks->last_move = ranks->last_look = tg_clock_seconds();
    else
        tg_ranks_watch(ranks, tg_clock_seconds());
}

/* A nap adds only a small part to the time that has already been waited. */
void tg_ranks_back_off(double since) {
    double waited = tg_clock_seconds() - since;
    double nap = waited / 32 < LONGEST_NAP_SECONDS ? waited / 32 : LONGEST_NAP_SECONDS;
    if (waited > YIELD_SECONDS)
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * nap)}, NULL);
    else if (waited > SPIN_SECONDS)
        sched_yield();
}

tg_status tg_ranks_wait(tg_ranks *ranks, const tg_request_group *request_group) {
    while (request_group->open_count > 0 && ranks->ending == TG_OK) {
        tg_ranks_progress(ranks);
        if (ranks->last_move == 0) continue;
        double since = ranks->last_move;
        if (ranks->last_look - since > YIELD_SECONDS)
            tg_ranks_summon_awaited(ranks, ranks->last_look - since);
        tg_ranks_back_off(since);
    }
    return tg_ranks_check(ranks);
}

int32_t tg_ranks_rank(const tg_ranks *ranks) {
    return ranks ? ranks->rank : 0;
}

int32_t tg_ranks_position(const tg_ranks *ranks) {
    return ranks ? ranks->positions[ranks->rank] : 0;
}

int32_t tg_ranks_count(const tg_ranks *ranks) {
    return ranks ? ranks->count : 1;
}

void tg_ranks_set_timeout(tg_ranks *ranks, double seconds) {
    TG_RANKS_LOCKED(ranks);
    if (ranks) ranks->timeout = seconds;
}

bool tg_ranks_are_broken(const tg_ranks *ranks) {
    return ranks && ranks->is_broken;
}

void tg_ranks_abort(tg_ranks *ranks, int exit_status) {
    if (ranks) ranks->transport->abort(ranks->group, exit_status);
}
