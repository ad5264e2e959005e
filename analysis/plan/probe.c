#include "analysis/plan/probe.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/number.h"
#include "base/size.h"
#include "compiler/fused_kernel.h"
#include "runtime/engine/vertex.h"
#include "scheduler/pool/pool.h"

enum {
    RING_COUNT = TG_CACHE_LEVEL_MEMORY + 1,
    LEAST_SAMPLES = 4,
    MOST_SAMPLES = 15,
    MOST_REPEATS = 32,
    STAGGER_BYTES = 5 * TG_CACHE_LINE, /* as between the tensors of a device */
    ORDINARY_BYTE = 0x3C,              /* in every real type, a number of ordinary size */
    MOST_STEERING_ELEMENTS = 16
};
static const int64_t MEBIBYTE = 1 << 20;
/* A round is short, so that few are interrupted; but much longer than reading the clock. */
static const double ROUND_SECONDS = 1e-3, SHORTEST_TIMED_SECONDS = 1e-6;

/* Scratch memory of one cache level. The cores' is used again in every round. The others are taken in turn,
 * so that by the time a place comes round again it has left the nearer caches. */
typedef struct ring {
    char *memory;
    int64_t bytes, filled_bytes, next;
    int64_t round_bytes, used_bytes; /* by the specimen in hand: in a round, and in all */
} ring;

/* Where an operand lies in its ring's share of a round. */
typedef struct place {
    ring *ring; /* NULL for a constant or a local block */
    int64_t offset, core_stride;
} place;

struct tg_probe {
    tg_pool *pool;
    tg_task_graph *graph;
    int32_t core_count;
    double clock_seconds;
    ring rings[RING_COUNT];

    /* The measurement in hand. In a round each core takes a run of vertices from its own share of them. */
    const tg_specimen *specimen;
    int32_t busy_count, repeats;
    int64_t run;
    bool is_whole; /* the tensors are; otherwise each core has the boxes around one run, which it repeats */
    tg_box boxes[TG_MAX_PROBE_CORES][TG_MAX_OPERANDS];
    place places[TG_MAX_OPERANDS], workspace;
    double seconds;
    double samples[TG_MAX_PROBE_CORES][MOST_SAMPLES];
    int32_t sample_counts[TG_MAX_PROBE_CORES], round_counts[TG_MAX_PROBE_CORES];
};

double tg_probe_clock_seconds(void) {
    enum { READS = 64 };
    double samples[MOST_SAMPLES];
    for (int round = 0; round < MOST_SAMPLES; round++) {
        double start = tg_clock_seconds();
        for (int i = 1; i < READS; i++) tg_clock_seconds();
        samples[round] = (tg_clock_seconds() - start) / READS;
    }
    return tg_median(samples, MOST_SAMPLES);
}

static int64_t first_vertex(const tg_probe *probe, int32_t core) {
    return tg_grid_vertex_count(&probe->specimen->group->grid) * core / probe->busy_count;
}

static char *address_of(const tg_probe *probe, const place *where, int32_t core, int32_t round) {
    const ring *from = where->ring;
    int64_t offset = where->offset + core * where->core_stride;
    if (from == &probe->rings[TG_CACHE_LEVEL_CORE] || from->round_bytes == 0) return from->memory + offset;
    int64_t turn = tg_ceil_div(from->next, from->round_bytes) + round;
    return from->memory + turn % (from->used_bytes / from->round_bytes) * from->round_bytes + offset;
}

static void view_operands(const tg_probe *probe, int64_t vertex, int32_t core, int32_t round,
                          tg_view *out_views) {
    const tg_vertex_group *group = probe->specimen->group;
    tg_cell cell;
    tg_grid_cell(&group->grid, vertex, &cell);
    for (int32_t i = 0; i < group->operand_count; i++) {
        const tg_operand *operand = &group->operands[i];
        tg_box region;
        tg_cover_region(&operand->cover, &cell, &region);
        if (operand->tensor == TG_NONE)
            tg_operand_view(operand, address_of(probe, &probe->workspace, core, 0) + operand->offset, &region,
                            &region, &out_views[i]);
        else if (probe->specimen->constants[i])
            tg_operand_view(operand, (void *)probe->specimen->constants[i], NULL, &region, &out_views[i]);
        else
            tg_operand_view(operand, address_of(probe, &probe->places[i], core, round),
                            probe->is_whole ? NULL : &probe->boxes[core][i], &region, &out_views[i]);
    }
}

/* NaN after a fault. */
static double time_vertex(const tg_probe *probe, const tg_view *views, void *scratch) {
    const tg_vertex_group *group = probe->specimen->group;
    const tg_view *operands[TG_MAX_CALLS][TG_MAX_CALL_OPERANDS];
    tg_vertex calls[TG_MAX_CALLS];
    for (int32_t c = 0; c < group->call_count; c++)
        calls[c] = tg_call_vertex(&(tg_instance){.frame = &(tg_frame){0}}, &group->calls[c], 0, views,
                                  scratch, operands[c]);
    double start = tg_clock_seconds();
    for (int32_t repeat = 0; repeat < probe->repeats; repeat++)
        for (int32_t c = 0; c < group->call_count; c++)
            if (group->calls[c].function(&calls[c])) return NAN;
    return (tg_clock_seconds() - start - probe->clock_seconds) / probe->repeats;
}

/* Gives the mean time of its vertices. */
static double time_round(const tg_probe *probe, int32_t core, int32_t round) {
    int64_t first = first_vertex(probe, core);
    int64_t share = first_vertex(probe, core + 1) - first;
    int64_t run = tg_min(probe->run, share);
    double seconds = 0;
    for (int64_t i = 0; i < run; i++) {
        tg_view views[TG_MAX_OPERANDS];
        view_operands(probe, first + (probe->is_whole ? (round * run + i) % share : i), core, round, views);
        seconds += time_vertex(probe, views, address_of(probe, &probe->workspace, core, 0));
    }
    return seconds / (double)run;
}

/* A sample is the mean of the rounds in its share of the time. An interruption may use up all the time, and
 * must not be all that is seen. */
static void measure_on_core(tg_probe *probe, int32_t core) {
    bool is_short = (double)probe->run * probe->specimen->guessed_seconds < MOST_SAMPLES * ROUND_SECONDS;
    double now = tg_clock_seconds();
    double end = now + probe->seconds;
    int32_t count = 0;
    int32_t round = 0;
    for (; count < MOST_SAMPLES && (count < (is_short ? LEAST_SAMPLES : 2) || now < end); count++) {
        double sample_end = now + probe->seconds / MOST_SAMPLES;
        int32_t first_round = round;
        double seconds = 0;
        do {
            seconds += time_round(probe, core, round++);
            now = tg_clock_seconds();
        } while (now < sample_end);
        probe->samples[core][count] = seconds / (round - first_round);
    }
    probe->sample_counts[core] = count;
    probe->round_counts[core] = round;
}

static void measure(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    tg_probe *probe = context;
    for (int64_t core = begin; core < tg_min(end, probe->busy_count); core++)
        measure_on_core(probe, (int32_t)core);
}

static place take_place(ring *from, int64_t bytes, int32_t copies) {
    int64_t stride = tg_round_up(bytes, TG_CACHE_LINE) + STAGGER_BYTES;
    place taken = {from, from->round_bytes, copies > 1 ? stride : 0};
    from->round_bytes += copies * stride;
    return taken;
}

/* Sets each core's box around the regions of its run, and returns the elements of the largest. */
static int64_t enclose_runs(tg_probe *probe, int32_t index) {
    const tg_vertex_group *group = probe->specimen->group;
    const tg_cover *cover = &group->operands[index].cover;
    int64_t most = 0;
    for (int32_t core = 0; core < probe->busy_count; core++) {
        tg_box *box = &probe->boxes[core][index];
        int64_t first = first_vertex(probe, core);
        for (int64_t vertex = first; vertex < tg_min(first + probe->run, first_vertex(probe, core + 1));
             vertex++) {
            tg_cell cell;
            tg_box region;
            tg_grid_cell(&group->grid, vertex, &cell);
            tg_cover_region(cover, &cell, &region);
            if (vertex == first) *box = region;
            for (int d = 0; d < cover->shape.rank; d++) {
                box->begin[d] = tg_min(box->begin[d], region.begin[d]);
                box->end[d] = tg_max(box->end[d], region.end[d]);
            }
        }
        most = tg_max(most, tg_box_count(box, cover->shape.rank));
    }
    return most;
}

/* Indices, rates and seeds steer a kernel. Zeros are valid for all of them, and make it do its usual work. */
static bool steers(const tg_operand *operand, const tg_grid *grid) {
    const tg_cover *cover = &operand->cover;
    bool is_cut = false;
    for (int d = 0; d < cover->shape.rank; d++) is_cut |= cover->reach[d].kind != TG_REACH_FIXED;
    /* An update reads one row of all the weights' rates. */
    int64_t count = is_cut ? tg_shape_count(&cover->shape) : tg_cover_largest(cover, grid);
    return !tg_dtype_is_float(operand->type) || count <= MOST_STEERING_ELEMENTS;
}

static bool has_place(const tg_specimen *specimen, int32_t index) {
    return specimen->group->operands[index].tensor != TG_NONE && !specimen->constants[index];
}

/* Returns whether the rings are large enough. Those that steer come first, and end at *out_zero_bytes. */
static bool lay_out(tg_probe *probe, int64_t *out_zero_bytes) {
    const tg_specimen *specimen = probe->specimen;
    const tg_vertex_group *group = specimen->group;
    ring *nearest = &probe->rings[TG_CACHE_LEVEL_CORE];
    for (int r = 0; r < RING_COUNT; r++) probe->rings[r].round_bytes = 0;
    for (int steering = 1; steering >= 0; steering--) {
        *out_zero_bytes = nearest->round_bytes;
        for (int32_t i = 0; i < group->operand_count; i++) {
            const tg_operand *operand = &group->operands[i];
            if (!has_place(specimen, i) || steers(operand, &group->grid) != steering) continue;
            int64_t count = probe->is_whole ? tg_shape_count(&operand->cover.shape) : enclose_runs(probe, i);
            probe->places[i] = take_place(
                steering ? nearest : &probe->rings[specimen->cache_level.operands[i]],
                count * (int64_t)tg_dtype_bytes(operand->type), probe->is_whole ? 1 : probe->busy_count);
        }
    }
    probe->workspace = take_place(nearest, group->local_bytes, probe->busy_count);
    for (int r = 0; r < RING_COUNT; r++)
        if (probe->rings[r].round_bytes > probe->rings[r].bytes) return false;
    return true;
}

static bool fit_in_rings(tg_probe *probe, int64_t *out_zero_bytes) {
    probe->is_whole = true;
    if (lay_out(probe, out_zero_bytes)) return true;
    for (probe->is_whole = false; probe->run > 0; probe->run /= 2)
        if (lay_out(probe, out_zero_bytes)) return true;
    return false;
}

/* Pages are touched when they are first needed, and never while the clock runs. The shared cache's ring may
 * have been pushed out since it was last used. */
static tg_status prepare_rings(tg_probe *probe, int64_t zero_bytes) {
    for (int r = 0; r < RING_COUNT; r++) {
        ring *one = &probe->rings[r];
        if (one->round_bytes == 0) continue;
        if (!one->memory && !(one->memory = tg_alloc_pages((size_t)one->bytes))) return TG_NO_MEMORY;
        if (r != TG_CACHE_LEVEL_MEMORY) one->filled_bytes = 0;
        int64_t wanted[] = {0, probe->specimen->cache_level.shared_bytes, one->bytes};
        one->used_bytes = tg_clamp(wanted[r], one->round_bytes, one->bytes);
        if (one->used_bytes > one->filled_bytes) memset(one->memory, ORDINARY_BYTE, (size_t)one->used_bytes);
        one->filled_bytes = one->used_bytes;
    }
    memset(probe->rings[TG_CACHE_LEVEL_CORE].memory, 0, (size_t)zero_bytes);
    return TG_OK;
}

/* The first sample only warms up. */
static double conclude(tg_probe *probe) {
    double sum = 0;
    for (int32_t core = 0; core < probe->busy_count; core++) {
        double *samples = probe->samples[core];
        int32_t count = probe->sample_counts[core];
        for (int32_t i = 0; i < count; i++)
            if (isnan(samples[i])) return 0;
        sum += count < LEAST_SAMPLES ? fmin(samples[0], samples[1]) : tg_median(samples + 1, count - 1);
    }
    for (ring *one = probe->rings; one < probe->rings + RING_COUNT; one++)
        one->next = (one->next + (probe->round_counts[0] + 1) * one->round_bytes) % one->bytes;
    return fmax(sum / probe->busy_count, 1e-9);
}

tg_status tg_probe_time(tg_probe *probe, const tg_specimen *specimen, double seconds,
                        double *out_vertex_seconds) {
    int64_t count = tg_grid_vertex_count(&specimen->group->grid);
    probe->specimen = specimen;
    probe->seconds = seconds;
    probe->busy_count = (int32_t)tg_min(probe->core_count, count);
    probe->run = (int64_t)fmin(ceil(ROUND_SECONDS / specimen->guessed_seconds),
                               (double)tg_ceil_div(count, probe->busy_count));
    probe->repeats =
        count > 1 ? 1 : (int32_t)fmin(ceil(SHORTEST_TIMED_SECONDS / specimen->guessed_seconds), MOST_REPEATS);
    *out_vertex_seconds = 0;
    int64_t zero_bytes = 0;
    if (!fit_in_rings(probe, &zero_bytes)) return TG_OK;
    TG_TRY(prepare_rings(probe, zero_bytes));
    tg_task_graph_run(probe->graph);
    *out_vertex_seconds = conclude(probe);
    return TG_OK;
}

static tg_status start_cores(tg_probe *probe) {
    TG_TRY(tg_pool_acquire(&probe->pool));
    TG_TRY(tg_task_graph_create(probe->pool,
                                &(tg_task_options){.worker_count = probe->core_count, .keep_at_home = true},
                                &probe->graph));
    TG_TRY(tg_task_graph_add(
        probe->graph, &(tg_task){.function = measure, .context = probe, .count = probe->core_count}, NULL));
    return tg_task_graph_seal(probe->graph);
}

tg_status tg_probe_create(int32_t core_count, const tg_caches *caches, tg_probe **out_probe) {
    tg_probe *probe = *out_probe = TG_NEW(tg_probe, 1);
    if (!probe) return TG_NO_MEMORY;
    probe->core_count = (int32_t)tg_clamp(core_count, 1, TG_MAX_PROBE_CORES);
    probe->clock_seconds = tg_probe_clock_seconds();
    double own_bytes = caches->core_bytes * probe->core_count / core_count;
    probe->rings[TG_CACHE_LEVEL_CORE].bytes = 16 * MEBIBYTE;
    probe->rings[TG_CACHE_LEVEL_SHARED].bytes =
        tg_clamp((int64_t)(4 * own_bytes), 16 * MEBIBYTE, 40 * MEBIBYTE);
    probe->rings[TG_CACHE_LEVEL_MEMORY].bytes = 64 * MEBIBYTE;
    return start_cores(probe);
}

void tg_probe_destroy(tg_probe *probe) {
    if (!probe) return;
    for (int r = 0; r < RING_COUNT; r++) tg_free_pages(probe->rings[r].memory, (size_t)probe->rings[r].bytes);
    tg_task_graph_destroy(probe->graph);
    if (probe->pool) tg_pool_release(probe->pool);
    tg_free(probe);
}
