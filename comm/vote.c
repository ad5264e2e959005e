/* Votes, by which the ranks agree to go on, compare their calls and ask each other for tensors. One on which
 * all say the same is a reduction of fixed size. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "comm/deferred.h"

/* How long a rank that has failed waits for the others to hear of it. */
static const double FINISHING_SECONDS = 2;

/* How long a rank waits in a vote before it summons those that are not there. */
static const double FETCHING_PATIENCE = 2e-3;

static tg_status share_texts(tg_ranks *ranks, const char *what, const char *text) {
    snprintf(ranks->texts[ranks->rank].text, TG_RANK_TEXT_BYTES, "%.*s", TG_RANK_TEXT_BYTES - 1, text);
    return tg_ranks_all_gather(ranks, what, ranks->texts, sizeof *ranks->texts, NULL);
}

/* A failure that all the ranks have is not put down to one of them. */
static tg_status tell_failure(tg_ranks *ranks, const tg_vote *votes, int32_t first, const char *message) {
    char own[sizeof ranks->cause];
    snprintf(own, sizeof own, "%s", votes[ranks->rank].status == TG_OK ? "" : message);
    TG_TRY(share_texts(ranks, "the cause of a failure", own));
    bool is_common = true;
    for (int32_t rank = 0; rank < ranks->count; rank++)
        is_common &= strcmp(ranks->texts[rank].text, ranks->texts[first].text) == 0;
    tg_status status = (tg_status)votes[first].status;
    if (is_common) return tg_fail(status, "%s", own);
    return tg_fail(status, "rank %d: %s", first, first == ranks->rank ? own : ranks->texts[first].text);
}

static tg_status tell_parting(tg_ranks *ranks, int32_t other, const char *what) {
    TG_TRY(share_texts(ranks, "the calls that differ", what));
    return tg_fail(TG_INVALID, "rank 0 is at %s, but rank %d is at %s; all must make the same calls",
                   ranks->texts[0].text, other, ranks->texts[other].text);
}

static int highest_urgency(const tg_ranks *ranks, const tg_vote *votes) {
    int highest = TG_TOGETHER;
    for (int32_t rank = 0; rank < ranks->count; rank++)
        if (votes[rank].urgency > highest) highest = votes[rank].urgency;
    return highest;
}

/* The outcome of the votes of one urgency. Every rank takes part in telling it. */
static tg_status count_votes(tg_ranks *ranks, const tg_vote *votes, int urgency, const char *what,
                             const char *message) {
    int32_t failed = -1;
    int32_t finished = -1;
    int32_t parted = -1;
    for (int32_t rank = ranks->count - 1; rank >= 0; rank--) {
        const tg_vote *cast = &votes[rank];
        if (cast->urgency != urgency) continue;
        if (cast->status != TG_OK) failed = rank;
        if (cast->is_last) finished = rank;
        if (urgency == TG_TOGETHER && cast->subject != votes[0].subject) parted = rank;
    }
    tg_status status =
        failed >= 0  ? tell_failure(ranks, votes, failed, message)
        : parted < 0 ? TG_OK
        : finished >= 0
            ? tg_fail(TG_FAILED, "rank %d finished before the others; all must make the same calls", finished)
            : tell_parting(ranks, parted, what);
    if (finished < 0 || ranks->is_broken) return status;
    ranks->ending = status == TG_OK ? TG_INVALID : status;
    snprintf(ranks->cause, sizeof ranks->cause, "%s",
             status == TG_OK ? "the ranks have finished" : tg_last_error());
    return status;
}

/* The bits that are set in some rank's vote, and those that are clear in some. */
typedef struct tally {
    uint64_t set[sizeof(tg_vote) / sizeof(uint64_t)], clear[sizeof(tg_vote) / sizeof(uint64_t)];
} tally;

static void add_tally(void *sum, const void *term, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i++) ((uint8_t *)sum)[i] |= ((const uint8_t *)term)[i];
}

/* One round, which leaves every rank's vote in `votes`. */
static tg_status cast_votes(tg_ranks *ranks, const char *what, const tg_vote *own, double patience,
                            tg_vote *votes) {
    tally sum;
    tally scratch;
    memcpy(sum.set, own, sizeof *own);
    for (int i = 0; i < TG_COUNT_OF(sum.set); i++) sum.clear[i] = ~sum.set[i];
    ranks->summons.is_voting = true;
    ranks->summons.patience = patience;
    tg_status status =
        tg_ranks_all_reduce(ranks, &(tg_reduction){what, TG_TAG_VOTE, &sum, &scratch, sizeof sum, add_tally});
    ranks->summons.is_voting = false;
    ranks->round_count++;
    TG_TRY(status);
    bool is_unanimous = true;
    for (int i = 0; i < TG_COUNT_OF(sum.set); i++) is_unanimous &= (sum.set[i] & sum.clear[i]) == 0;
    for (int32_t rank = 0; rank < ranks->count; rank++) votes[rank] = *own;
    return is_unanimous ? TG_OK : tg_ranks_all_gather(ranks, what, votes, sizeof *votes, NULL);
}

static tg_status serve(tg_ranks *ranks, const tg_vote *votes, void *out) {
    TG_TRY(tg_deferred_serve(ranks, votes, out));
    return ranks->server ? ranks->server->serve(ranks, votes, out) : TG_OK;
}

static tg_status vote(tg_ranks *ranks, const char *what, tg_vote own, double patience, const char *message) {
    TG_RANKS_LOCKED(ranks);
    char cause[sizeof ranks->cause];
    cause[0] = '\0';
    if (own.status != TG_OK) snprintf(cause, sizeof cause, "%s", message ? message : tg_last_error());
    own.subject = tg_hash_text(what);
    for (;;) {
        TG_TRY(cast_votes(ranks, what, &own, patience, ranks->votes));
        int urgency = highest_urgency(ranks, ranks->votes);
        if (urgency == TG_TOGETHER) {
            ranks->vote_count++;
            if (ranks->server) ranks->server->forget(ranks, false);
        }
        tg_status status = count_votes(ranks, ranks->votes, urgency, what, cause);
        if (urgency == own.urgency) return status;
        if (urgency == TG_FETCHING) TG_TRY(serve(ranks, ranks->votes, NULL));
    }
}

/* The calling thread may still be reading the last votes, so these go elsewhere. */
void tg_ranks_abstain(tg_ranks *ranks) {
    static const char what[] = "a request to read or save the state";
    tg_vote *votes = ranks->votes + ranks->count;
    if (cast_votes(ranks, what, &(tg_vote){.urgency = TG_ABSTAINING}, 0, votes) != TG_OK) return;
    int urgency = highest_urgency(ranks, votes);
    count_votes(ranks, votes, urgency, what, "");
    if (urgency == TG_FETCHING) serve(ranks, votes, NULL);
}

tg_status tg_ranks_vote(tg_ranks *ranks, const char *what, tg_status status, uint64_t value) {
    return vote(ranks, what, (tg_vote){.status = (int32_t)status, .urgency = TG_TOGETHER, .value = value},
                INFINITY, NULL);
}

tg_status tg_ranks_fetch(tg_ranks *ranks, const char *what, uint64_t number, void *out) {
    TG_RANKS_LOCKED(ranks);
    TG_TRY(vote(ranks, what, (tg_vote){.urgency = TG_FETCHING, .value = number}, FETCHING_PATIENCE, NULL));
    return serve(ranks, ranks->votes, out);
}

static const char writing[] = "the writing of a file";

tg_status tg_ranks_begin_saving(tg_ranks *ranks, double patience, uint64_t value) {
    return vote(ranks, writing, (tg_vote){.urgency = TG_SAVING, .value = value}, patience, NULL);
}

tg_status tg_ranks_vote_among_savers(tg_ranks *ranks, tg_status status, uint64_t value) {
    return vote(ranks, writing, (tg_vote){.status = (int32_t)status, .urgency = TG_WRITING, .value = value},
                FETCHING_PATIENCE, NULL);
}

tg_status tg_ranks_lead(tg_ranks *ranks, tg_status (*job)(void *context), void *context) {
    if (!ranks) return job(context);
    TG_RANKS_LOCKED(ranks);
    TG_TRY(tg_ranks_begin_saving(ranks, TG_SAVING_PATIENCE, 0));
    int32_t leader = 0;
    while (ranks->votes[leader].urgency != TG_SAVING) leader++;
    return tg_ranks_vote_among_savers(ranks, leader == ranks->rank ? job(context) : TG_OK, 0);
}

static tg_status fail_alone(tg_status status, const char *message) {
    return status == TG_OK || !message ? status : tg_fail(status, "%s", message);
}

tg_status tg_ranks_agree(tg_ranks *ranks, tg_status status, const char *message) {
    if (!ranks) return fail_alone(status, message);
    return vote(ranks, "an agreement to go on", (tg_vote){.status = (int32_t)status, .urgency = TG_TOGETHER},
                INFINITY, message);
}

tg_status tg_ranks_any(tg_ranks *ranks, bool *flag) {
    TG_REQUIRE(flag);
    if (!ranks) return TG_OK;
    TG_TRY(tg_ranks_vote(ranks, "a decision", TG_OK, *flag));
    for (int32_t rank = 0; rank < ranks->count; rank++) *flag |= ranks->votes[rank].value != 0;
    return TG_OK;
}

/* The first rank whose last vote's value is not rank 0's; or their count. */
static int32_t first_dissenter(const tg_ranks *ranks) {
    int32_t other = 1;
    while (other < ranks->count && ranks->votes[other].value == ranks->votes[0].value) other++;
    return other;
}

tg_status tg_ranks_add_up(tg_ranks *ranks, const char *what, int64_t *values, int64_t count) {
    TG_REQUIRE(what);
    TG_REQUIRE(values);
    if (!ranks) return TG_OK;
    TG_TRY(tg_ranks_vote(ranks, what, TG_OK, (uint64_t)count));
    int32_t other = first_dissenter(ranks);
    if (other < ranks->count)
        return tg_fail(TG_INVALID,
                       "rank 0 adds up %" PRId64 " values of %s, but rank %d adds up %" PRId64
                       "; all must give the same count",
                       (int64_t)ranks->votes[0].value, what, other, (int64_t)ranks->votes[other].value);
    return tg_ranks_sum(ranks, what, values, count);
}

tg_status tg_ranks_compare(tg_ranks *ranks, const char *what, const char *text) {
    if (!what || !text) return tg_fail(TG_INVALID, "%s needs a text, and a name for it", __func__);
    if (!ranks) return TG_OK;
    TG_RANKS_LOCKED(ranks); /* the progress thread uses the texts too */
    TG_TRY(tg_ranks_vote(ranks, what, TG_OK, tg_hash_text(text)));
    int32_t other = first_dissenter(ranks);
    if (other == ranks->count) return TG_OK;
    TG_TRY(share_texts(ranks, what, text));
    return tg_fail(TG_INVALID,
                   "the ranks disagree on %s: rank 0 has %s, but rank %d has %s; make them the same", what,
                   ranks->texts[0].text, other, ranks->texts[other].text);
}

tg_status tg_ranks_finish(tg_ranks *ranks, tg_status status, const char *message) {
    if (!ranks) return fail_alone(status, message);
    TG_RANKS_LOCKED(ranks);
    TG_TRY(tg_ranks_check(ranks));
    char own[sizeof ranks->cause];
    snprintf(own, sizeof own, "%s", message ? message : tg_last_error());
    ranks->is_finishing = status != TG_OK;
    if (ranks->is_finishing) ranks->timeout = FINISHING_SECONDS;
    tg_status agreed =
        vote(ranks, "the end of the run",
             (tg_vote){.status = (int32_t)status, .is_last = true, .urgency = TG_TOGETHER}, INFINITY, own);
    return ranks->is_finishing && ranks->is_broken ? tg_fail(status, "rank %d: %s", ranks->rank, own)
                                                   : agreed;
}
