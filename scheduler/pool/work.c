/* What a worker does: it runs chunks, releases the successors of the jobs that it finishes, and steals. */
#include "base/clock.h"
#include "base/size.h"
#include "scheduler/pool/cpu.h"
#include "scheduler/pool/worker_team.h"

/* How long a thief leaves mail for its addressee: enough for a spinning worker to pick it up. */
static const double MAIL_GRACE_SECONDS = 0.5e-6;
/* Over a network a poll takes a few microseconds, so a caller that has work does this much between two. */
static const float SECONDS_PER_POLL = 30e-6F;
/* How far into its deque a worker sorts a share; the second in a graph with polled nodes. */
enum { SORTED_DEPTH = 4, POLLED_SORTED_DEPTH = 64 };
enum { RELEASE_BATCH = 32 };
/* With L levels, an idle worker searches again after (L - 1) / this of the time that it has waited so far.
 * That keeps its probes in a stretch without work about the same for any number of workers. */
enum { SEARCH_BACKOFF = 32 };

/* A wake-up missed here loses no work, since the worker still holds it, and it asks again at its next chunk.
 */
static void advertise_for(tg_worker *worker, const tg_worker *holder) {
    if (atomic_load_explicit(&worker->worker_team->sleeper_count, memory_order_relaxed) > 0)
        tg_worker_wake_thief(worker, holder);
}

static void advertise(tg_worker *worker) {
    advertise_for(worker, worker);
}

static void push(tg_worker *worker, int32_t share) {
    if (!tg_deque_push(&worker->deque, share))
        worker->overflow = tg_mail_prepend(worker->overflow, worker->worker_team->links, share);
}

/* Whether the bottom of the deque should run before a share. Jobs that are cut keep their order, so that a
 * side branch runs while its inputs are in cache. Small whole jobs go newest first, which costs nothing.
 * Beside polled nodes all keep their order, since a job that is left behind may hold back a message. */
static bool is_behind_deque(const tg_worker *worker, int32_t share) {
    const tg_replay *replay = &worker->worker_team->replay;
    int32_t bottom = tg_deque_peek(&worker->deque);
    return bottom != TG_NO_ITEM && bottom < share &&
           (replay->has_polled || replay->jobs[replay->shares[share].job].chunk_count > 1);
}

static void shelve(tg_worker *worker, int32_t share) {
    int32_t lifted[POLLED_SORTED_DEPTH];
    int32_t depth = worker->worker_team->replay.has_polled ? POLLED_SORTED_DEPTH : SORTED_DEPTH;
    int32_t count = 0;
    while (count < depth && is_behind_deque(worker, share)) {
        lifted[count] = tg_deque_pop(&worker->deque);
        count += lifted[count] != TG_NO_ITEM;
    }
    push(worker, share);
    while (count > 0) push(worker, lifted[--count]);
    advertise(worker);
}

/* Keeps the earliest share in hand, where taking it needs no atomics. */
static void keep(tg_worker *worker, int32_t share) {
    int32_t held = worker->next;
    if (held == TG_NO_ITEM || share < held) worker->next = share;
    if (held != TG_NO_ITEM) shelve(worker, (int32_t)tg_max(held, share));
}

static void post_share(tg_worker *worker, int32_t index) {
    tg_worker_team *worker_team = worker->worker_team;
    const tg_share *share = &worker_team->replay.shares[index];
    tg_worker *addressee = &worker_team->workers[worker_team->is_orphaned ? 0 : share->home.begin];
    tg_mailbox_post(&addressee->mailbox, worker_team->links, index);
    tg_worker_count(&worker->posts);
    /* What others could run, or wait to be sent, may find its addressee busy and those others asleep. */
    bool concerns_others = share->home.end - share->home.begin > 1 || share->relay_end > index + 1;
    if (!tg_worker_wake(worker, addressee) && concerns_others) advertise_for(worker, addressee);
}

/* Sends the shares [begin, end) of a job towards their homes. Returns the one that is at home here, if that
 * needed no other worker to get here. */
static __attribute__((noinline)) int32_t relay(tg_worker *worker, int32_t begin, int32_t end) {
    const tg_share *shares = worker->worker_team->replay.shares;
    int32_t own = TG_NO_ITEM;
    for (int32_t share = begin; share < end; share = shares[share].relay_end) {
        if (tg_worker_span_has(shares[share].home, worker->index))
            own = share;
        else
            post_share(worker, share);
    }
    if (own != TG_NO_ITEM && own + 1 < shares[own].relay_end) relay(worker, own + 1, shares[own].relay_end);
    return own;
}

/* A share passes through one mailbox, so whoever takes it out, addressee or thief, relays for it. */
static void keep_mail(tg_worker *worker, tg_mail mail) {
    while (mail) {
        int32_t share = tg_mail_remove(&mail, worker->worker_team->links);
        int32_t end = worker->worker_team->replay.shares[share].relay_end;
        int32_t own = share + 1 < end ? relay(worker, share + 1, end) : TG_NO_ITEM;
        keep(worker, share);
        if (own != TG_NO_ITEM) keep(worker, own);
    }
}

static int32_t send_shares(tg_worker *worker, const tg_job *job) {
    tg_worker_team *worker_team = worker->worker_team;
    /* Most small jobs stay with the worker that readies them. */
    if (!job->poll && job->share_count == 1 &&
        tg_worker_span_has(worker_team->replay.shares[job->first_share].home, worker->index))
        return job->first_share;
    if (!job->poll) return relay(worker, job->first_share, job->first_share + job->share_count);
    tg_mailbox_post(&worker_team->polled_mailbox, worker_team->links, job->first_share);
    tg_worker_wake(worker, &worker_team->workers[0]);
    return TG_NO_ITEM;
}

/* Whether adding `count` completes the total. The one addition that does sees what all the others wrote. */
static bool completes(_Atomic int32_t *counter, int32_t count, int32_t total) {
    if (count == total) return true;
    if (atomic_fetch_add_explicit(counter, count, memory_order_acq_rel) + count < total) return false;
    atomic_store_explicit(counter, 0, memory_order_relaxed);
    return true;
}

static void finish(tg_worker *worker, const tg_job *job) {
    tg_worker_team *worker_team = worker->worker_team;
    if (job->successor_count == 0 && atomic_fetch_sub(&worker_team->open_sinks, 1) == 1)
        tg_worker_wake(worker, &worker_team->workers[0]);
    /* Others get their shares earliest first; our own are kept in reverse, which leaves the earliest on top.
     */
    int32_t own[RELEASE_BATCH];
    int32_t own_count = 0;
    for (int32_t i = 0; i < job->successor_count; i++) {
        int32_t index = job->successors[i];
        const tg_job *successor = &worker_team->replay.jobs[index];
        if (completes(&worker_team->progress[index].predecessors, 1, successor->predecessor_count)) {
            own[own_count] = send_shares(worker, successor);
            own_count += own[own_count] != TG_NO_ITEM;
        }
        if (own_count < RELEASE_BATCH && i + 1 < job->successor_count) continue;
        while (own_count > 0) keep(worker, own[--own_count]);
    }
}

static void make_calls(const tg_job *job, int32_t worker) {
    for (const tg_task_call *call = job->calls, *end = call + job->call_count; call < end; call++)
        call->function(call->context, 0, call->count, worker);
}

static void start_polled_jobs(tg_worker_team *worker_team) {
    int32_t first_new = worker_team->polled_count;
    for (tg_mail mail = tg_mailbox_take_all(&worker_team->polled_mailbox); mail;) {
        int32_t job = worker_team->replay.shares[tg_mail_remove(&mail, worker_team->links)].job;
        worker_team->polled_jobs[worker_team->polled_count++] = job;
    }
    /* Mail comes newest first. */
    for (int32_t i = first_new, j = worker_team->polled_count - 1; i < j; i++, j--) {
        int32_t newer = worker_team->polled_jobs[i];
        worker_team->polled_jobs[i] = worker_team->polled_jobs[j];
        worker_team->polled_jobs[j] = newer;
    }
    for (int32_t i = first_new; i < worker_team->polled_count; i++)
        make_calls(&worker_team->replay.jobs[worker_team->polled_jobs[i]], 0);
}

/* Counts the chunk that the worker is likely to run next. One that has none is always due. */
static bool is_poll_due(const tg_worker *worker, const tg_job *running) {
    tg_worker_team *worker_team = worker->worker_team;
    const tg_replay *replay = &worker_team->replay;
    int32_t share = worker->next != TG_NO_ITEM ? worker->next : tg_deque_peek(&worker->deque);
    if (!running && share == TG_NO_ITEM) return true;
    worker_team->unpolled_seconds +=
        (running ? running : &replay->jobs[replay->shares[share].job])->chunk_seconds;
    return worker_team->unpolled_seconds >= SECONDS_PER_POLL;
}

/* Returns whether a polled job was completed. `running` is NULL between jobs. */
static bool poll_jobs(tg_worker *worker, const tg_job *running) {
    tg_worker_team *worker_team = worker->worker_team;
    if (worker->index != 0 ||
        (worker_team->polled_count == 0 && tg_mailbox_is_empty(&worker_team->polled_mailbox)))
        return false;
    start_polled_jobs(worker_team);
    if (!is_poll_due(worker, running)) return false;
    worker_team->unpolled_seconds = 0;
    int32_t count = worker_team->polled_count;
    worker_team->polled_count = 0;
    for (int32_t i = 0; i < count; i++) {
        const tg_job *job = &worker_team->replay.jobs[worker_team->polled_jobs[i]];
        if (job->poll(job->poll_context))
            finish(worker, job);
        else
            worker_team->polled_jobs[worker_team->polled_count++] = worker_team->polled_jobs[i];
    }
    return worker_team->polled_count < count;
}

/* ceil(chunk * items / chunks), without overflow. */
static int64_t first_item(const tg_job *job, int32_t chunk) {
    int64_t items = job->calls->count;
    if (items == job->chunk_count) return chunk;
    uint32_t chunks = (uint32_t)job->chunk_count;
    return chunk * (items / chunks) + ((uint32_t)chunk * (uint32_t)(items % chunks) + chunks - 1) / chunks;
}

/* Runs the chunks that no thief takes, and returns their number. */
static int32_t run_cut_job(tg_worker *worker, const tg_job *job, tg_chunks chunks) {
    int32_t chunk = chunks.begin;
    worker->wake_level = 0;
    if (chunk + 1 < chunks.end)
        tg_open_range_fill(&worker->range, (tg_chunks){chunks.job, chunk + 1, chunks.end});
    for (int64_t begin = first_item(job, chunk), end = 0;; begin = end) {
        end = first_item(job, ++chunk);
        if (chunk < chunks.end) advertise(worker);
        job->calls->function(job->calls->context, begin, end, worker->index);
        if (chunk == chunks.end || !tg_open_range_claim(&worker->range)) return chunk - chunks.begin;
        if (poll_jobs(worker, job) && worker->next != TG_NO_ITEM) {
            shelve(worker, worker->next); /* we are not free to run it */
            worker->next = TG_NO_ITEM;
        }
    }
}

static __attribute__((noinline)) int32_t run_traced(tg_worker *worker, const tg_job *job, tg_chunks chunks) {
    const tg_replay *replay = &worker->worker_team->replay;
    tg_trace_lane *lane = &worker->worker_team->trace->lanes[worker->index];
    const tg_trace_tag *tags = replay->tags + (job->calls - replay->calls);
    int32_t count = 1;
    double begin = tg_clock_seconds();
    for (int32_t i = 0; i < job->call_count; i++) {
        tg_trace_sleep(lane, tags[i], worker->slept_at, worker->woke_at);
        if (job->chunk_count == 1)
            job->calls[i].function(job->calls[i].context, 0, job->calls[i].count, worker->index);
        else
            count = run_cut_job(worker, job, chunks);
        begin = tg_trace_work(lane, tags[i], begin, i == 0 ? worker->robbed : TG_NO_ITEM);
    }
    return count;
}

static void run_chunks(tg_worker *worker, tg_chunks chunks) {
    tg_worker_team *worker_team = worker->worker_team;
    const tg_job *job = &worker_team->replay.jobs[chunks.job];
    /* On a machine with few cores, this is what lets the other workers in. */
    if (worker_team->is_chaotic && tg_random_below(&worker->random, 8) == 0) sched_yield();
    int32_t count = 1;
    if (worker_team->trace)
        count = run_traced(worker, job, chunks);
    else if (job->chunk_count == 1)
        make_calls(job, worker->index);
    else
        count = run_cut_job(worker, job, chunks);
    worker->robbed = TG_NO_ITEM;
    worker->wake_level = 0;
    if (completes(&worker_team->progress[chunks.job].chunks, count, job->chunk_count)) finish(worker, job);
}

static int32_t take_own_share(tg_worker *worker) {
    tg_mail *links = worker->worker_team->links;
    keep_mail(worker, tg_mailbox_take_all(&worker->mailbox));
    int32_t share = worker->next;
    worker->next = TG_NO_ITEM;
    if (share != TG_NO_ITEM && !is_behind_deque(worker, share)) return share;
    if (share != TG_NO_ITEM) shelve(worker, share);
    for (;;) {
        share = tg_deque_pop(&worker->deque);
        if (share != TG_NO_ITEM || !worker->overflow) return share;
        for (int64_t i = 0; i < worker->deque.mask && worker->overflow; i++)
            push(worker, tg_mail_remove(&worker->overflow, links));
        advertise(worker);
    }
}

static bool run_own_share(tg_worker *worker) {
    int32_t index = take_own_share(worker);
    if (index == TG_NO_ITEM) return false;
    const tg_share *share = &worker->worker_team->replay.shares[index];
    run_chunks(worker, (tg_chunks){share->job, share->begin, share->end});
    return true;
}

static tg_mail take_unclaimed_mail(const tg_worker *thief, tg_worker *victim) {
    if (tg_mailbox_is_empty(&victim->mailbox)) return 0;
    double deadline = tg_clock_seconds() + (thief->worker_team->is_chaotic ? 0 : MAIL_GRACE_SECONDS);
    while (tg_clock_seconds() < deadline) {
        if (tg_mailbox_is_empty(&victim->mailbox) || !tg_mailbox_is_empty(&thief->mailbox)) return 0;
        tg_cpu_relax();
    }
    return tg_mailbox_take_all(&victim->mailbox);
}

/* The open range comes first: its job is the one that the rest of the graph is likely to be waiting for. */
static bool steal_from(tg_worker *thief, tg_worker *victim) {
    if (!tg_open_range_is_empty(&victim->range)) {
        /* A victim that has just released a job posted our share before it opened its own. */
        if (!tg_mailbox_is_empty(&thief->mailbox)) return true;
        tg_chunks chunks;
        if (!tg_open_range_split(&victim->range, &chunks)) return true;
        thief->robbed = victim->index;
        run_chunks(thief, chunks);
        return true;
    }
    thief->next = tg_deque_steal(&victim->deque);
    if (thief->next == TG_NO_ITEM)
        keep_mail(thief, take_unclaimed_mail(thief, victim));
    else if (!tg_deque_is_empty(&victim->deque))
        advertise_for(thief, victim);
    if (thief->next != TG_NO_ITEM) thief->robbed = victim->index;
    return thief->next != TG_NO_ITEM;
}

static int32_t read_name(const _Atomic int32_t *name) {
    return atomic_load_explicit(name, memory_order_relaxed);
}

/* Others watch its cache line, so it is written only when it changes. */
static void set_name(_Atomic int32_t *name, int32_t worker) {
    if (read_name(name) != worker) atomic_store_explicit(name, worker, memory_order_relaxed);
}

/* A victim that yields work stays its level's. One that has none may have a lead. */
static bool probe(tg_worker *thief, tg_level *level, int32_t index) {
    tg_worker *victim = &thief->worker_team->workers[index];
    tg_worker_count(&thief->probes);
    if (tg_worker_has_work(victim)) {
        /* Said beforehand, since a stolen range is run at once. */
        set_name(&thief->supplier, index);
        if (steal_from(thief, victim)) {
            level->victim = index;
            return true;
        }
    }
    if (read_name(&thief->supplier) == index) set_name(&thief->supplier, TG_NO_ITEM);
    int32_t lead = read_name(&thief->lead);
    if (lead == TG_NO_ITEM || lead == index || lead == thief->index)
        set_name(&thief->lead, read_name(&victim->supplier));
    return false;
}

/* A lead may be stale for long, so it never takes the turn of the level's own victim. */
static bool search_level(tg_worker *thief, tg_level *level) {
    /* A level of one is probed in every search, so it needs no leads. */
    if (level->workers.end - level->workers.begin == 1) {
        tg_worker_count(&thief->probes);
        return steal_from(thief, &thief->worker_team->workers[level->victim]);
    }
    int32_t lead = read_name(&thief->lead);
    if (lead != level->victim && tg_worker_span_has(level->workers, lead) && probe(thief, level, lead))
        return true;
    if (probe(thief, level, level->victim)) return true;
    if (++level->victim == level->workers.end) level->victim = level->workers.begin;
    return false;
}

static bool steal(tg_worker *thief, tg_idle *idle) {
    if (idle->rounds < idle->next_search) return false;
    int32_t count = thief->level_count;
    idle->next_search = idle->rounds + idle->rounds * (count - 1) / SEARCH_BACKOFF;
    int32_t at =
        thief->worker_team->is_chaotic && count > 0 ? (int32_t)tg_random_below(&thief->random, count) : 0;
    for (int32_t i = 0; i < count; i++, at = at + 1 < count ? at + 1 : 0)
        if (search_level(thief, &thief->levels[at]) || !tg_mailbox_is_empty(&thief->mailbox)) return true;
    return false;
}

/* The caller works until the run is over, and a pool thread until it goes to sleep. */
static void work(tg_worker *worker) {
    tg_idle idle = {0};
    for (;;) {
        bool has_completed_poll = poll_jobs(worker, NULL);
        if (run_own_share(worker) || has_completed_poll) {
            idle = (tg_idle){0};
            continue;
        }
        if (worker->index == 0 && atomic_load(&worker->worker_team->open_sinks) == 0) return;
        if (steal(worker, &idle))
            idle = (tg_idle){0};
        else if (!tg_worker_idle(worker, &idle))
            return;
    }
}

void tg_worker_serve(void *context) {
    tg_worker *worker = context;
    worker->woke_at = tg_clock_seconds();
    work(worker);
    set_name(&worker->supplier, TG_NO_ITEM);
    worker->slept_at = tg_clock_seconds();
    atomic_fetch_sub(&worker->worker_team->pool_thread_count,
                     1); /* the worker team may be freed from here on */
}

static void run_serially(tg_worker_team *worker_team) {
    const tg_replay *replay = &worker_team->replay;
    for (const tg_job *job = replay->jobs, *end = job + replay->job_count; job < end; job++) {
        if (worker_team->trace && !job->poll)
            run_traced(&worker_team->workers[0], job, (tg_chunks){0});
        else
            make_calls(job, 0);
        if (!job->poll) continue;
        for (tg_idle idle = {0}; !job->poll(job->poll_context);) tg_idle_between_polls(&idle);
    }
}

static __attribute__((noinline)) void run_shared(tg_worker_team *worker_team) {
    tg_worker *caller = &worker_team->workers[0];
    if (tg_pool_is_orphaned(worker_team->pool)) worker_team->is_orphaned = true;
    if (worker_team->replay.worker_count > 1)
        tg_pool_settle_caller(worker_team->pool, &worker_team->caller_cpus);
    atomic_store_explicit(&worker_team->open_sinks, worker_team->replay.sink_count, memory_order_relaxed);
    finish(caller, &worker_team->replay.start);
    work(caller);
}

void tg_worker_team_run(tg_worker_team *worker_team) {
    if (worker_team->replay.is_serial)
        run_serially(worker_team);
    else
        run_shared(worker_team);
}
