/* Inside the ranks: transfers between them that never block, under a watchdog, and the few collective steps
 * that are built from those. Nothing but joining and reserving allocates.
 *
 * Once the ranks are broken no transfer starts, and every wait ends at once with the cause. */
#ifndef TG_COMM_RANKS_H
#define TG_COMM_RANKS_H

#include <pthread.h>
#include <sys/types.h>

#include "base/alloc.h"
#include "comm/transport.h"
#include "tegula/ranks.h"

/* Each kind of exchange has its own tag, so that ranks that are out of step wait and are found out, and never
 * take one message for another. The channels' tags follow. */
enum {
    TG_TAG_VOTE,
    TG_TAG_ALL_GATHER,
    TG_TAG_SUM,
    TG_TAG_STEP,
    TG_TAG_STATE,
    TG_TAG_SUMMONS,
    TG_TAG_ROLL_CALL,
    TG_TAG_ANSWER,
    TG_FIRST_CHANNEL_TAG
};
enum { TG_RANK_TEXT_BYTES = 1024 };

/* Requests that are awaited together. */
typedef struct tg_request_group {
    const char *what;    /* for the watchdog: "rank 1 waits for WHAT from rank 2" */
    int32_t micro_batch; /* from 1; 0 when it is of none */
    int32_t open_count;
} tg_request_group;

typedef struct tg_open_request {
    tg_request_group *request_group;
    int32_t peer; /* -1 for all */
    bool sends, has_summoned;
} tg_open_request;

/* A vote is settled among the ranks whose votes are the most urgent, and the others then cast theirs again.
 * So some ranks may read or save the state while the rest have gone on to their next call. */
typedef enum tg_urgency { TG_ABSTAINING, TG_TOGETHER, TG_SAVING, TG_WRITING, TG_FETCHING } tg_urgency;

typedef struct tg_vote {
    int32_t status;
    int16_t is_last, urgency;
    uint64_t subject; /* a hash of what it is about */
    uint64_t value;
} tg_vote;

static inline bool tg_vote_asks_for(const tg_vote *vote, uint64_t number) {
    return vote->urgency == TG_FETCHING && vote->value == number;
}

/* See comm/progress_thread.c. A summons names a round of voting, counted from 1. */
typedef struct tg_summons {
    uint64_t round; /* the latest that is known to be urgent */
    uint64_t received, sent;
    tg_request_group receiving, sending;
    bool is_voting;
    double patience; /* of this rank's vote, in seconds */
} tg_summons;

/* Keeps the tensors that ranks may fetch from each other; runtime/state/ranks.c is the one. */
typedef struct tg_server {
    /* Moves what the votes ask for. `out` takes what this rank does, if anything. */
    tg_status (*serve)(tg_ranks *ranks, const tg_vote *votes, void *out);
    /* All have voted together, so none will ask for a tensor that this rank had let go of before. */
    void (*forget)(tg_ranks *ranks, bool is_leaving);
} tg_server;

typedef struct tg_rank_text {
    char text[TG_RANK_TEXT_BYTES];
} tg_rank_text;

struct tg_ranks {
    const tg_transport *transport;
    const struct tg_coordinator *coordinator; /* of the executors on them */
    tg_group *group;
    int32_t rank, count;
    int32_t *nodes; /* by rank: its node's lowest rank */
    int32_t *positions,
        *rank_at;        /* each rank's place when they are sorted by node, and the rank in each place */
    tg_vote *votes;      /* by rank, as last cast */
    tg_rank_text *texts; /* by rank: room for failures and answers */
    int *gather_counts;  /* room for two by rank */
    uint32_t vote_count; /* of those that all took part in */
    uint64_t round_count;

    /* Held through every call, and by the progress thread between them. It is recursive. */
    pthread_mutex_t lock;
    bool has_progress_thread; /* on all ranks or on none */
    _Atomic bool stops_progress_thread;
    pthread_t progress_thread;
    pid_t progress_thread_owner;
    tg_summons summons;

    struct tg_deferred *deferred; /* see comm/deferred.h */
    int64_t deferring_calls;

    const tg_server *server; /* or NULL. The next two are its own */
    struct tg_device_copy *shared;
    _Atomic bool has_retired;

    /* The open requests and their handles, oldest first. */
    tg_open_request *requests;
    char *handles;
    int *completed;
    int32_t request_count, request_capacity;

    double timeout, last_move, last_look, last_probe;
    bool is_finishing; /* after a failure, which the timeout must not talk over */
    tg_request_group roll_call, answers;
    tg_rank_text answer;

    /* Not TG_OK once they are broken, or a rank has finished. */
    _Atomic tg_status ending;
    _Atomic bool is_broken;
    char cause[4 * TG_RANK_TEXT_BYTES];
};

static inline tg_ranks *tg_ranks_lock(tg_ranks *ranks) {
    if (ranks) pthread_mutex_lock(&ranks->lock);
    return ranks;
}

static inline void tg_ranks_unlock(tg_ranks *const *ranks) {
    if (*ranks) pthread_mutex_unlock(&(*ranks)->lock);
}

/* Keeps the progress thread out until the end of the scope. They may be NULL. */
#define TG_RANKS_LOCKED(ranks)                                                                               \
    TG_SCOPED(tg_ranks_unlock) __attribute__((unused)) tg_ranks *const locked_ranks = tg_ranks_lock(ranks)

/* Without a communicator they are the world's. Leave whether or not joining succeeds. */
tg_status tg_ranks_join(const int *communicator, tg_ranks **out_ranks);
void tg_ranks_leave(tg_ranks *ranks);
/* Makes room for a program's requests to be open all at once, and for its tags. Every rank gives the same
 * count of tags. */
tg_status tg_ranks_reserve(tg_ranks *ranks, int64_t request_count, int64_t tag_count);

void tg_ranks_start(tg_ranks *ranks, const tg_comm_request *request, tg_request_group *request_group);
void tg_ranks_start_collective(tg_ranks *ranks, const tg_mpi_collective *collective,
                               tg_request_group *request_group);
/* Moves all open requests along, and watches the time. */
void tg_ranks_progress(tg_ranks *ranks);
/* Spins briefly, and then sleeps between looks. */
tg_status tg_ranks_wait(tg_ranks *ranks, const tg_request_group *request_group);
/* TG_OK, or why the ranks can do no more. */
tg_status tg_ranks_check(const tg_ranks *ranks);
void tg_ranks_break(tg_ranks *ranks, const char *format, ...) TG_PRINTF(2);

/* For comm/watchdog.c: moving requests along and counting those that finished, and what to do when none has.
 */
int32_t tg_ranks_reap(tg_ranks *ranks);
void tg_ranks_watch(tg_ranks *ranks, double now);
/* One turn of a wait that began at `since`. */
void tg_ranks_back_off(double since);

/* For comm/progress_thread.c, and for the votes and waits that it follows. */
tg_status tg_ranks_start_progress_thread(tg_ranks *ranks);
void tg_ranks_stop_progress_thread(void *context);
bool tg_ranks_is_summoned(tg_ranks *ranks);
void tg_ranks_summon_awaited(tg_ranks *ranks, double waited);
void tg_ranks_abstain(tg_ranks *ranks);

/* `combine` must give the same bits in any order and grouping. The scratch has the record's size. */
typedef struct tg_reduction {
    const char *what;
    int64_t tag;
    void *record, *scratch;
    int64_t bytes;
    void (*combine)(void *sum, const void *term, int64_t bytes);
} tg_reduction;

/* Gives every rank the combination of all their records. */
tg_status tg_ranks_all_reduce(tg_ranks *ranks, const tg_reduction *reduction);
/* Replaces the values by their sums over the ranks, which wrap round. */
tg_status tg_ranks_sum(tg_ranks *ranks, const char *what, int64_t *values, int64_t count);
/* Gives every rank every rank's record. Rank r's lies at offsets[r] and ends at offsets[r + 1]; without
 * offsets each has `bytes_each`. */
tg_status tg_ranks_all_gather(tg_ranks *ranks, const char *what, void *records, int64_t bytes_each,
                              const int64_t *offsets);
/* The same for rank 0 alone. */
tg_status tg_ranks_gather(tg_ranks *ranks, const char *what, void *records, const int64_t *offsets);
tg_status tg_ranks_broadcast(tg_ranks *ranks, const char *what, void *data, int bytes);
/* tg_ranks_agree, which also leaves each rank's value in ranks->votes. It fails unless all give one `what`.
 */
tg_status tg_ranks_vote(tg_ranks *ranks, const char *what, tg_status status, uint64_t value);
/* Asks for the variable's copy or the deferred output of that number, which the other ranks send from the
 * next vote that they come to. */
tg_status tg_ranks_fetch(tg_ranks *ranks, const char *what, uint64_t number, void *out);

/* The savers of a file are the ranks that call the first of these, which leaves TG_SAVING in their votes. Any
 * that is in no call for `patience` seconds is left out. They hold the lock until their last vote. */
enum { TG_SAVING_PATIENCE = 1 };
tg_status tg_ranks_begin_saving(tg_ranks *ranks, double patience, uint64_t value);
tg_status tg_ranks_vote_among_savers(tg_ranks *ranks, tg_status status, uint64_t value);
/* The first of the ranks that call this runs the job, and all of those return its status when it has ended.
 * Without ranks it just runs. */
tg_status tg_ranks_lead(tg_ranks *ranks, tg_status (*job)(void *context), void *context);

#endif
