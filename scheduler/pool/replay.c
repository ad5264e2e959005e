#include "scheduler/pool/replay.h"

#include <math.h>

#include "base/size.h"
#include "scheduler/pool/thresholds.h"

/* A lone worker cuts a node only to poll between its chunks, since MPI moves a large message only while both
 * its ends poll. */
static const double POLL_SECONDS = 100e-6;
/* How long merging may hold back work that another worker could have started. */
static const double MERGE_DELAY_SECONDS = 2e-6;
/* What it costs to schedule one node. */
static const double SCHEDULING_SECONDS = 1.5e-7;
/* The last chunk of a node is at most this fraction of a worker's share. */
enum { CHUNKS_PER_WORKER = 64 };
/* The branches at each fork of the tree that shares travel down. More make it shallower, but each may cost
 * the sender a wake-up. */
enum { RELAY_BRANCHES = 4 };

/* The nodes that become one job. Whatever they wait for outside the group, the first of them waits for too,
 * so merging adds no dependency: it cannot make a cycle, nor make a send wait for a receive. */
typedef struct group {
    int32_t head; /* the first node's place */
    int32_t call_count, chunk_count;
    int32_t outgoing_edges;
    bool is_closed; /* cut or polled */
    double seconds;
    double delay; /* the part of `seconds` that held others back */
    tg_worker_span home;
    int64_t mark; /* for set operations */
} group;

typedef struct builder {
    const tg_replay_source *source;
    tg_replay *replay;
    tg_heap scratch;
    tg_dag dag;
    group *groups;
    int32_t *group_at; /* by place */
    int64_t last_mark;
    bool is_literal;  /* the options ask for each node to be spread as it is, whatever its size */
    bool is_confined; /* no work may leave its domain */
} builder;

tg_worker_span tg_domain_workers(int32_t domain, int32_t domain_count, int32_t worker_count) {
    int64_t begin = (int64_t)domain * worker_count / domain_count;
    int64_t end = ((int64_t)domain + 1) * worker_count / domain_count;
    return (tg_worker_span){(int16_t)begin, (int16_t)tg_max(end, begin + 1)};
}

static const tg_task *task_at(const builder *b, int32_t place) {
    return &b->source->tasks[b->dag.node_at[place]];
}

static bool has_call(const tg_task *task) {
    return task->function && (task->count > 0 || task->poll);
}

static double seconds_of(const tg_task *task) {
    return has_call(task) ? task->seconds : 0;
}

static bool is_worth_sharing(const builder *b) {
    double gain = 0;
    for (int32_t i = 0; i < b->source->task_count; i++)
        gain += fmax(seconds_of(&b->source->tasks[i]) - SCHEDULING_SECONDS, 0);
    return gain >= TG_WORTH_SHARING_SECONDS;
}

static int32_t count_chunks(const builder *b, const tg_task *task, tg_worker_span home) {
    int32_t home_count = home.end - home.begin;
    int32_t taker_count = b->is_confined ? home_count : b->replay->worker_count;
    bool is_alone = taker_count == 1 && !b->is_literal;
    if (!has_call(task) || task->poll || (is_alone && !b->replay->has_polled)) return 1;
    int64_t chunks = tg_min(task->count, tg_min((int64_t)taker_count * CHUNKS_PER_WORKER, UINT16_MAX));
    if (!b->is_literal)
        chunks = (int64_t)fmin((double)chunks,
                               fmax(task->seconds / (is_alone ? POLL_SECONDS : TG_CHUNK_SECONDS), 1));
    /* Whole shares of chunks start at the same items as whole shares of items would. */
    if (chunks < task->count && chunks > home_count) chunks -= chunks % home_count;
    return (int32_t)chunks;
}

static group group_of_one(const builder *b, int32_t place) {
    const tg_task *task = task_at(b, place);
    int32_t worker_count = b->replay->worker_count;
    group alone = {
        .head = place,
        .call_count = has_call(task),
        .outgoing_edges = b->dag.successor_count[place],
        .seconds = seconds_of(task),
        .home = tg_domain_workers(task->domain, b->source->options.domain_count, worker_count),
    };
    alone.chunk_count = count_chunks(b, task, alone.home);
    alone.is_closed = alone.chunk_count > 1 || task->poll || b->is_literal;
    bool is_cheaper_here = !b->is_confined && !b->is_literal && alone.seconds < TG_CHUNK_SECONDS;
    if (!has_call(task) || is_cheaper_here)
        alone.home = (tg_worker_span){0, (int16_t)worker_count};
    else if (b->source->options.keep_at_home && alone.chunk_count == 1)
        alone.home.end = (int16_t)(alone.home.begin + 1);
    return alone;
}

/* Whether a node would be ready by the time its turn came in a group and, unless it follows a member, no
 * sooner than the group. */
static bool starts_with(builder *b, int32_t place, const group *into, bool follows_member) {
    tg_adjacency lists = b->dag.predecessors;
    int64_t awaited = ++b->last_mark;
    int64_t matched = ++b->last_mark;
    int32_t unmatched_count = 0;
    for (int32_t i = lists.start[into->head]; i < lists.start[into->head + 1]; i++) {
        group *before = &b->groups[b->group_at[lists.items[i]]];
        unmatched_count += before->mark != awaited;
        before->mark = awaited;
    }
    for (int32_t i = lists.start[place]; i < lists.start[place + 1]; i++) {
        group *before = &b->groups[b->group_at[lists.items[i]]];
        if (before == into || before->mark == matched) continue;
        if (before->mark != awaited) return false;
        before->mark = matched;
        unmatched_count--;
    }
    return follows_member || unmatched_count == 0;
}

static bool try_merge(builder *b, const group *node, int32_t index) {
    group *into = &b->groups[index];
    tg_worker_span home = {(int16_t)tg_max(into->home.begin, node->home.begin),
                           (int16_t)tg_min(into->home.end, node->home.end)};
    if (into->is_closed || node->is_closed || home.begin >= home.end) return false;
    tg_adjacency lists = b->dag.predecessors;
    int32_t edge_count = lists.start[node->head + 1] - lists.start[node->head];
    int32_t inner_edges = 0;
    for (int32_t i = lists.start[node->head]; i < lists.start[node->head + 1]; i++)
        inner_edges += b->group_at[lists.items[i]] == index;
    bool follows_member = inner_edges > 0;
    double delay = (follows_member ? into->delay : into->seconds) + node->seconds;
    if (follows_member && inner_edges == into->outgoing_edges)
        delay = 0; /* nobody else waits for the group */
    if (delay > MERGE_DELAY_SECONDS) return false;
    bool follows_only_members = follows_member && inner_edges == edge_count;
    if (!follows_only_members && !starts_with(b, node->head, into, follows_member)) return false;
    into->call_count += node->call_count;
    into->outgoing_edges += node->outgoing_edges - inner_edges;
    into->seconds += node->seconds;
    into->delay = delay;
    into->home = home;
    b->group_at[node->head] = index;
    return true;
}

static void form_groups(builder *b) {
    tg_adjacency lists = b->dag.predecessors;
    for (int32_t place = 0; place < b->source->task_count; place++) {
        group node = group_of_one(b, place);
        bool has_predecessor = lists.start[place] < lists.start[place + 1];
        if (has_predecessor && try_merge(b, &node, b->group_at[lists.items[lists.start[place]]])) continue;
        if (place > 0 && try_merge(b, &node, b->group_at[place - 1])) continue;
        b->group_at[place] = b->replay->job_count;
        b->groups[b->replay->job_count++] = node;
    }
}

/* With one worker and nothing to wait for, the order is all there is to decide. */
static bool form_one_group(builder *b) {
    if (b->replay->worker_count > 1 || b->replay->has_polled || b->source->task_count == 0) return false;
    group all = {.chunk_count = 1, .home = {0, 1}};
    for (int32_t i = 0; i < b->source->task_count; i++) all.call_count += has_call(&b->source->tasks[i]);
    b->groups[b->replay->job_count++] = all;
    return true;
}

static tg_status list_calls(builder *b) {
    tg_replay *replay = b->replay;
    tg_task_call *calls = replay->calls = TG_HEAP_NEW(&replay->heap, tg_task_call, b->source->task_count);
    replay->tags = TG_HEAP_NEW(&replay->heap, tg_trace_tag, b->source->task_count);
    replay->jobs = TG_HEAP_NEW(&replay->heap, tg_job, replay->job_count);
    if (!calls || !replay->tags || !replay->jobs) return TG_NO_MEMORY;
    for (int32_t i = 0, first = 0; i < replay->job_count; first += b->groups[i++].call_count) {
        const tg_task *head = task_at(b, b->groups[i].head);
        replay->jobs[i] = (tg_job){
            .calls = calls + first,
            .poll = head->poll,
            .poll_context = head->context,
            .chunk_count = b->groups[i].chunk_count,
            .chunk_seconds = (float)(b->groups[i].seconds / b->groups[i].chunk_count + SCHEDULING_SECONDS)};
    }
    for (int32_t place = 0; place < b->source->task_count; place++) {
        const tg_task *task = task_at(b, place);
        tg_job *job = &replay->jobs[b->group_at[place]];
        if (!has_call(task)) continue;
        int64_t call = job->calls - calls + job->call_count++;
        calls[call] = (tg_task_call){task->function, task->context, task->count};
        replay->tags[call] = task->tag;
    }
    return TG_OK;
}

static tg_status link_jobs(builder *b) {
    tg_replay *replay = b->replay;
    tg_adjacency lists = b->dag.predecessors;
    int32_t start = replay->job_count;
    int32_t edge_count = 0;
    tg_dag_edge *edges = TG_HEAP_NEW(&b->scratch, tg_dag_edge, (int64_t)b->source->edge_count + start);
    if (!edges) return TG_NO_MEMORY;
    for (int32_t job = 0; job < replay->job_count; job++) {
        int32_t head = b->groups[job].head;
        int32_t first_edge = edge_count;
        int64_t linked = ++b->last_mark;
        for (int32_t i = lists.start[head]; i < lists.start[head + 1]; i++) {
            int32_t before = b->group_at[lists.items[i]];
            if (b->groups[before].mark != linked) edges[edge_count++] = (tg_dag_edge){before, job};
            b->groups[before].mark = linked;
        }
        if (edge_count == first_edge) edges[edge_count++] = (tg_dag_edge){start, job};
        replay->jobs[job].predecessor_count = edge_count - first_edge;
    }
    tg_adjacency successors;
    TG_TRY(tg_adjacency_build(&replay->heap, start + 1, edges, edge_count, &successors));
    for (int32_t i = 0; i <= start; i++) {
        tg_job *job = i == start ? &replay->start : &replay->jobs[i];
        job->successors = successors.items + successors.start[i];
        job->successor_count = successors.start[i + 1] - successors.start[i];
        replay->sink_count += i != start && job->successor_count == 0;
    }
    return TG_OK;
}

static int32_t count_shares(const group *of) {
    return (int32_t)tg_min(of->chunk_count, of->home.end - of->home.begin);
}

/* Chunk c of n goes to the worker c / n of the way through the domain. */
static tg_share share_of(const group *of, int32_t job, int32_t index) {
    if (of->chunk_count == 1) return (tg_share){job, 0, 1, .home = of->home};
    int32_t home_count = of->home.end - of->home.begin;
    int64_t begin = tg_ceil_div((int64_t)index * of->chunk_count, count_shares(of));
    int64_t end = tg_ceil_div(((int64_t)index + 1) * of->chunk_count, count_shares(of));
    int16_t home = (int16_t)(of->home.begin + begin * home_count / of->chunk_count);
    return (tg_share){job, (uint16_t)begin, (uint16_t)end, .home = {home, (int16_t)(home + 1)}};
}

/* Moves the borders between one share for each worker, so that slow cores finish with the fast ones. */
static void weigh_shares(tg_share *shares, const group *of, const float *speeds) {
    int32_t count = of->home.end - of->home.begin;
    double total = 0;
    double done = 0;
    for (int32_t i = 0; i < count; i++) total += speeds[of->home.begin + i];
    for (int32_t i = 1; i < count; i++) {
        done += speeds[of->home.begin + i - 1];
        shares[i].begin = shares[i - 1].end = (uint16_t)tg_clamp(
            llround(of->chunk_count * done / total), shares[i - 1].begin + 1, of->chunk_count - (count - i));
    }
}

static void plan_relays(tg_share *shares, int32_t begin, int32_t end) {
    for (int32_t branches = RELAY_BRANCHES; begin < end; branches--) {
        shares[begin].relay_end = begin + (int32_t)tg_ceil_div(end - begin, branches);
        plan_relays(shares, begin + 1, shares[begin].relay_end);
        begin = shares[begin].relay_end;
    }
}

static tg_status deal_shares(builder *b) {
    tg_replay *replay = b->replay;
    int64_t total = 0;
    for (int32_t job = 0; job < replay->job_count; job++) total += count_shares(&b->groups[job]);
    if (total > INT32_MAX / 2)
        return tg_fail(TG_UNSUPPORTED, "the task graph is too large for %d workers; use fewer",
                       replay->worker_count);
    replay->shares = TG_HEAP_NEW(&replay->heap, tg_share, total);
    if (!replay->shares) return TG_NO_MEMORY;
    for (int32_t job = 0; job < replay->job_count; job++) {
        const group *of = &b->groups[job];
        int32_t first = replay->jobs[job].first_share = replay->share_count;
        int32_t count = replay->jobs[job].share_count = count_shares(of);
        for (int32_t i = 0; i < count; i++) replay->shares[replay->share_count++] = share_of(of, job, i);
        if (b->source->speeds && of->chunk_count > count)
            weigh_shares(replay->shares + first, of, b->source->speeds);
        plan_relays(replay->shares, first, first + count);
    }
    return TG_OK;
}

/* Whether the jobs form one line, with each of them whole and allowed on the caller. */
static bool is_serial(const builder *b) {
    for (int32_t i = 0; i < b->replay->job_count; i++) {
        const tg_job *job = &b->replay->jobs[i];
        bool leads_on = job->successor_count > 0 && job->successors[0] == i + 1;
        bool is_bound_elsewhere = (b->is_confined || b->is_literal) && b->groups[i].home.begin > 0;
        if (job->chunk_count > 1 || is_bound_elsewhere || (i + 1 < b->replay->job_count && !leads_on))
            return false;
    }
    return true;
}

static tg_status build(builder *b) {
    const tg_replay_source *source = b->source;
    bool *is_urgent = TG_HEAP_NEW(&b->scratch, bool, source->task_count);
    if (!is_urgent) return TG_NO_MEMORY;
    for (int32_t node = 0; node < source->task_count; node++) {
        is_urgent[node] = source->tasks[node].is_urgent;
        b->replay->has_polled |= source->tasks[node].poll != NULL;
    }
    TG_TRY(
        tg_dag_build(&b->scratch, source->task_count, is_urgent, source->edges, source->edge_count, &b->dag));
    b->groups = TG_HEAP_NEW(&b->scratch, group, source->task_count);
    b->group_at = TG_HEAP_NEW(&b->scratch, int32_t, source->task_count);
    if (!b->groups || !b->group_at) return TG_NO_MEMORY;
    if (!b->is_literal && !b->is_confined && !is_worth_sharing(b)) b->replay->worker_count = 1;
    if (!form_one_group(b)) form_groups(b);
    TG_TRY(list_calls(b));
    TG_TRY(link_jobs(b));
    TG_TRY(deal_shares(b));
    b->replay->is_serial = is_serial(b);
    if (b->replay->is_serial) b->replay->worker_count = 1;
    return TG_OK;
}

tg_status tg_replay_build(const tg_replay_source *source, tg_replay *out_replay) {
    const tg_task_options *options = &source->options;
    *out_replay = (tg_replay){.worker_count = options->worker_count};
    builder b = {.source = source,
                 .replay = out_replay,
                 .is_literal = options->chaos_seed != 0 || options->keep_at_home,
                 .is_confined = options->steal_within_domain && options->domain_count > 1};
    tg_status status = build(&b);
    tg_heap_release(&b.scratch);
    if (status != TG_OK) tg_heap_release(&out_replay->heap);
    return status;
}
