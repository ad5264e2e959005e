/* Three passes over the table of (stage, end of the stage): the least memory, only when nothing fits; the
 * least time for the slowest stage, by bisection; and the least sum of squares under both. */
#include "scheduler/pipeline/partition.h"

#include <math.h>

#include "base/alloc.h"
#include "base/size.h"

/* Times closer than this share of the whole are equal, so that rounding does not decide a tie. */
#define TIE 1e-12
/* The last pass skips starts in blocks of this many. */
enum { BLOCK = 32 };

/* Boundary b lies before item b. A stage from boundary b to boundary e takes closing[e] - opening[b]. */
typedef struct cutter {
    const tg_chain *chain;
    int32_t items, stages;
    double *opening, *closing;           /* a forbidden boundary closes at INFINITY */
    double *time, *persistent, *stashed; /* sums up to each boundary */
    int32_t *earliest;                   /* by stage and end: the first start that fits in memory */
    int32_t *choice;                     /* by stage and end: the best start */
    double *before, *after; /* by boundary: the best value of the stages so far, and with one more */
    int32_t *queue;
    double *block_value, *block_opening; /* the least of `before` and the greatest of `opening` */
} cutter;

static double stage_bytes(const cutter *c, int32_t stage, int32_t begin, int32_t end) {
    double multiplier = c->chain->stash_multiplier ? c->chain->stash_multiplier[stage] : 1;
    return c->persistent[end] - c->persistent[begin] + multiplier * (c->stashed[end] - c->stashed[begin]);
}

static int32_t *row_of(const cutter *c, int32_t *table, int32_t stage) {
    return table + (int64_t)stage * (c->items + 1);
}

static void start_pass(cutter *c) {
    for (int32_t b = 0; b <= c->items; b++) c->after[b] = b == 0 ? 0 : INFINITY;
}

static void start_stage(cutter *c) {
    double *spare = c->before;
    c->before = c->after;
    c->after = spare;
    for (int32_t b = 0; b <= c->items; b++) c->after[b] = INFINITY;
}

/* The boundaries at which a stage can end when none is slower than `limit`. They start as {0, 0}. */
typedef struct band {
    int32_t first, last;
} band;

static band next_band(const cutter *c, band ends, int32_t stage, double limit) {
    if (isinf(limit)) return (band){0, c->items};
    while (c->time[c->items] - c->time[ends.first] > (c->stages - 1 - stage) * limit) ends.first++;
    while (ends.last < c->items && c->time[ends.last + 1] <= (stage + 1) * limit) ends.last++;
    return ends;
}

static void limit_memory(cutter *c, double limit) {
    for (int32_t s = 0; s < c->stages; s++) {
        int32_t begin = 0;
        for (int32_t end = 1; end <= c->items; end++) {
            while (begin < end && !(stage_bytes(c, s, begin, end) <= limit)) begin++;
            row_of(c, c->earliest, s)[end] = begin;
        }
    }
}

/* A later start makes this stage smaller, so it beats any earlier one whose stages before are no emptier.
 * Among the starts that remain one term rises and the other falls, and the best is where they cross. */
static double least_fullest_bytes(cutter *c) {
    start_pass(c);
    for (int32_t s = 0; s < c->stages; s++) {
        start_stage(c);
        int32_t count = 0;
        int32_t cross = 0;
        for (int32_t end = 1; end <= c->items; end++) {
            while (count > 0 && c->before[c->queue[count - 1]] >= c->before[end - 1]) count--;
            cross = (int32_t)tg_min(cross, count);
            c->queue[count++] = end - 1;
            if (isinf(c->closing[end])) continue;
            while (cross < count && c->before[c->queue[cross]] < stage_bytes(c, s, c->queue[cross], end))
                cross++;
            if (cross < count) c->after[end] = c->before[c->queue[cross]];
            if (cross > 0) c->after[end] = fmin(c->after[end], stage_bytes(c, s, c->queue[cross - 1], end));
        }
    }
    return c->after[c->items];
}

/* The slowest stage of some partition with none slower than `limit`, or INFINITY. The queue keeps, of the
 * starts that can be reached and fit, those that open later than all after them. */
static double try_time(cutter *c, double limit) {
    band ends = {0, 0};
    start_pass(c);
    for (int32_t s = 0; s < c->stages; s++) {
        start_stage(c);
        const int32_t *earliest = row_of(c, c->earliest, s);
        int32_t head = 0;
        int32_t tail = 0;
        band starts = ends;
        ends = next_band(c, starts, s, limit);
        for (int32_t end = starts.first + 1; end <= ends.last; end++) {
            if (c->before[end - 1] < INFINITY) {
                while (tail > head && c->opening[c->queue[tail - 1]] <= c->opening[end - 1]) tail--;
                c->queue[tail++] = end - 1;
            }
            while (head < tail && c->queue[head] < earliest[end]) head++;
            if (head == tail) continue;
            double time = c->closing[end] - c->opening[c->queue[head]];
            double so_far = c->before[c->queue[head]];
            if (time <= limit) c->after[end] = time > so_far ? time : so_far;
        }
    }
    return c->after[c->items];
}

/* INFINITY when nothing fits. */
static double least_slowest_time(cutter *c) {
    double high = try_time(c, INFINITY);
    if (isinf(high)) return high;
    double whole = c->closing[c->items];
    double low = whole / c->stages;
    for (int32_t i = 0; i < c->items; i++) low = fmax(low, c->chain->time[i]);
    /* Testing just under the best so far ends the search as soon as that is the answer. */
    for (int round = 0; high - low > TIE * fmax(whole, high); round++) {
        double limit = round % 4 == 3 ? high - TIE * fmax(whole, high) / 2 : (low + high) / 2;
        if (low > 0 && limit > 1.5 * low && round % 4 != 3) limit = 1.5 * low; /* a narrow band is quick */
        if (limit <= low || limit >= high) break;
        double found = try_time(c, limit);
        if (isinf(found))
            low = limit;
        else
            high = found;
    }
    return high + TIE * fmax(whole, high);
}

static void summarise_blocks(cutter *c) {
    for (int32_t b = 0; b < c->items; b++) {
        int32_t block = b / BLOCK;
        if (b % BLOCK == 0) {
            c->block_value[block] = INFINITY;
            c->block_opening[block] = -INFINITY;
        }
        if (isinf(c->before[b])) continue;
        if (c->before[b] < c->block_value[block]) c->block_value[block] = c->before[b];
        if (c->opening[b] > c->block_opening[block]) c->block_opening[block] = c->opening[b];
    }
}

static void try_start(cutter *c, int32_t begin, int32_t end, double limit, int32_t *choice) {
    double time = c->closing[end] - c->opening[begin];
    double value = c->before[begin] + time * time;
    if (time > limit || value >= c->after[end]) return;
    c->after[end] = value;
    choice[end] = begin;
}

static void least_squares(cutter *c, double limit, int32_t *out_first) {
    band ends = {0, 0};
    start_pass(c);
    for (int32_t s = 0; s < c->stages; s++) {
        start_stage(c);
        summarise_blocks(c);
        const int32_t *earliest = row_of(c, c->earliest, s);
        int32_t *choice = row_of(c, c->choice, s);
        int32_t guess = 0; /* the last end's choice is nearly this one's, and rules out most blocks */
        ends = next_band(c, ends, s, limit);
        for (int32_t end = ends.first; end <= ends.last; end++) {
            if (isinf(c->closing[end]) || earliest[end] == end) continue;
            try_start(c, (int32_t)tg_max(guess, earliest[end]), end, limit, choice);
            for (int32_t block = earliest[end] / BLOCK; block * BLOCK < end; block++) {
                double shortest = c->closing[end] - c->block_opening[block];
                if (shortest < 0) shortest = 0;
                if (shortest > limit || c->block_value[block] + shortest * shortest >= c->after[end])
                    continue;
                int32_t last = (int32_t)tg_min(end, (block + 1) * (int64_t)BLOCK);
                for (int32_t b = (int32_t)tg_max(earliest[end], block * (int64_t)BLOCK); b < last; b++)
                    try_start(c, b, end, limit, choice);
            }
            if (c->after[end] < INFINITY) guess = choice[end];
        }
    }
    out_first[c->stages] = c->items;
    for (int32_t s = c->stages - 1; s >= 0; s--) out_first[s] = row_of(c, c->choice, s)[out_first[s + 1]];
}

static bool is_amount(double value) {
    return value >= 0 && value <= 1e120; /* so that squares of sums stay finite */
}

static tg_status sum_chain(cutter *c) {
    const tg_chain *chain = c->chain;
    double time = 0;
    int32_t most_stages = 0;
    for (int32_t i = 0; i < c->items; i++) {
        double cut = chain->cut_time && i + 1 < c->items ? chain->cut_time[i] : 0;
        double persistent = chain->persistent_bytes ? chain->persistent_bytes[i] : 0;
        double stashed = chain->stashed_bytes ? chain->stashed_bytes[i] : 0;
        if (!is_amount(chain->time[i]) || !(is_amount(cut) || cut == INFINITY) || !is_amount(persistent) ||
            !is_amount(stashed))
            return tg_fail(TG_INVALID, "layer %d has a cost that is negative or not finite; mend it", i);
        time += chain->time[i];
        c->time[i + 1] = time;
        c->opening[i + 1] = time - cut;
        c->closing[i + 1] = time + cut;
        c->persistent[i + 1] = c->persistent[i] + persistent;
        c->stashed[i + 1] = c->stashed[i] + stashed;
        most_stages += cut < INFINITY;
    }
    if (most_stages >= c->stages) return TG_OK;
    return tg_fail(TG_INVALID,
                   "the layers can be cut into at most %d stages, not %d; use fewer devices or chunks",
                   most_stages, c->stages);
}

static bool fits(const cutter *c, const int32_t *first) {
    for (int32_t s = 0; s < c->stages && c->chain->memory_limit > 0; s++)
        if (stage_bytes(c, s, first[s], first[s + 1]) > c->chain->memory_limit) return false;
    return true;
}

tg_status tg_chain_partition(const tg_chain *chain, int32_t stage_count, int32_t *out_first) {
    if (stage_count < 1 || chain->item_count < 0)
        return tg_fail(TG_INVALID, "cannot cut %d layers into %d stages", chain->item_count, stage_count);
    cutter c = {.chain = chain, .items = chain->item_count, .stages = stage_count};
    TG_SCRATCH_HEAP(heap);
    int64_t boundaries = (int64_t)c.items + 1;
    double **arrays[] = {&c.time,   &c.opening, &c.closing,     &c.persistent,   &c.stashed,
                         &c.before, &c.after,   &c.block_value, &c.block_opening};
    for (int i = 0; i < TG_COUNT_OF(arrays); i++) {
        *arrays[i] = TG_HEAP_NEW(&heap, double, boundaries);
        if (!*arrays[i]) return TG_NO_MEMORY;
    }
    TG_TRY(sum_chain(&c));
    c.queue = TG_HEAP_NEW(&heap, int32_t, boundaries);
    c.earliest = TG_HEAP_NEW(&heap, int32_t, boundaries * c.stages);
    c.choice = TG_HEAP_NEW(&heap, int32_t, boundaries * c.stages);
    if (!c.queue || !c.earliest || !c.choice) return TG_NO_MEMORY;

    /* Memory seldom binds, so the first try ignores it. */
    least_squares(&c, least_slowest_time(&c), out_first);
    if (fits(&c, out_first)) return TG_OK;
    limit_memory(&c, c.chain->memory_limit);
    double slowest = least_slowest_time(&c);
    if (isinf(slowest)) {
        limit_memory(&c, least_fullest_bytes(&c));
        slowest = least_slowest_time(&c);
    }
    least_squares(&c, slowest, out_first);
    return TG_OK;
}

void tg_delays_to_cut_times(int32_t item_count, double *delays) {
    double common = INFINITY;
    for (int32_t i = 0; i + 1 < item_count; i++) common = fmin(common, delays[i]);
    for (int32_t i = 0; i + 1 < item_count && common < INFINITY; i++) delays[i] -= common;
}
