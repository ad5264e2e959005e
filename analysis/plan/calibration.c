/* Instructions that call the same kernels on the same blocks, with operands as far away, are of one kind.
 * Each kind is looked up in the cache, or else probed, the costliest first, until the time is up. Any that is
 * left takes its static cost, times what its kernel has been found to take for each second of static cost. So
 * kernels may be added or tuned with no change here. */
#include "analysis/plan/calibration.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "analysis/plan/cache.h"
#include "analysis/plan/handoff.h"
#include "analysis/plan/probe.h"
#include "base/clock.h"
#include "base/hash.h"
#include "kernels/pointwise.h"
#include "scheduler/topology.h"

enum { COPY_ITEM_BYTES = 8192, COPY_OPERANDS = 2 };
/* Keys of the cache that are no kind's. */
enum { CLOCK_KEY = 1, ANY_KERNEL_KEY, FIRST_HANDOFF_KEY };
/* What is spent on one kind: a few times its share of the program, within these bounds. */
static const double LEAST_PROBE_SECONDS = 5e-4, MOST_PROBE_SECONDS = 2e-2;

/* A timing is trusted for this long, and after that while a few of them still come out about the same. */
enum { TRUSTED_SECONDS = 20, KINDS_CHECKED = 3 };
static const double TOLERATED_DRIFT = 0.08, MOVED_FROM = 1.5, FADING = 0.9;

typedef struct kind {
    uint64_t key, kernel_key;
    int32_t instruction;    /* one that is of this kind */
    double weight;          /* the static time of all of them */
    double guessed_seconds; /* of an item */
    double seconds;         /* likewise; 0 until it is known */
} kind;

typedef struct calibrator {
    const tg_compilation *compiled;
    const tg_program *program;
    int32_t core_count;
    tg_caches caches;
    tg_heap heap;
    tg_instruction_cache_level *cache_level; /* by instruction */
    const void **constants;                  /* by tensor */
    kind *by_instruction, *kinds;
    int32_t kind_count;
    tg_timing_cache cache;
    tg_probe *probe;
    double allowed_seconds, seconds_per_weight;
    double started; /* with the first probe, so that no delay before it leaves everything untimed */
    bool has_new_timings;
} calibrator;

/* A specimen, with room for the group that stands for a copy. */
typedef struct sample {
    tg_specimen specimen;
    tg_vertex_group group;
    tg_operand operands[COPY_OPERANDS];
} sample;

static tg_fault copy_bytes(const tg_vertex *vertex) {
    memcpy(vertex->operands[1]->data, vertex->operands[0]->data,
           (size_t)vertex->operands[0]->size[0] * sizeof(float));
    return NULL;
}

static void describe_copy(const calibrator *self, const tg_instruction *instruction, sample *out) {
    static tg_call call = {"copy", copy_bytes, NULL, COPY_OPERANDS, .operands = {0, 1}};
    const tg_tensor *tensor = &self->program->tensors.items[instruction->tensor];
    int64_t bytes = tg_tensor_bytes(tensor);
    if (instruction->kind == TG_INSTRUCTION_COLLECTIVE) {
        /* It costs about a copy of its larger end, and taking a view costs nothing. */
        const tg_tensor *other = &self->program->tensors.items[instruction->destination];
        bool is_free =
            other->is_view && self->program->channels.items[instruction->channel].route == TG_ROUTE_SHARD;
        bytes = is_free ? 1 : tg_max(bytes, tg_tensor_bytes(other));
    }
    tg_shape shape = TG_SHAPE(tg_ceil_div(bytes, sizeof(float)));
    tg_blocks blocks = tg_blocks_spread(&shape, COPY_ITEM_BYTES / sizeof(float), 0, TG_MAX_TILES);
    for (int i = 0; i < COPY_OPERANDS; i++)
        out->operands[i] = (tg_operand){instruction->tensor, TG_F32, i ? TG_ACCESS_WRITE : TG_ACCESS_READ,
                                        .cover = blocks.cover};
    out->group = (tg_vertex_group){blocks.grid,
                                   out->operands,
                                   COPY_OPERANDS,
                                   &call,
                                   1,
                                   .work = {.bytes = 2 * (double)tg_min(bytes, COPY_ITEM_BYTES)}};
    out->specimen.group = &out->group;
    uint8_t *cache_level = out->specimen.cache_level.operands;
    if (instruction->kind == TG_INSTRUCTION_RECEIVE || instruction->kind == TG_INSTRUCTION_READ_STREAM) {
        uint8_t of_tensor = cache_level[0];
        cache_level[0] = cache_level[1];
        cache_level[1] = of_tensor;
    }
}

static void describe(const calibrator *self, int32_t index, sample *out) {
    const tg_instruction *instruction = &self->program->instructions.items[index];
    out->specimen = (tg_specimen){.cache_level = self->cache_level[index]};
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
        const tg_vertex_group *group = out->specimen.group =
            self->program->sets.items[instruction->set].groups;
        for (int32_t i = 0; i < group->operand_count; i++)
            if (group->operands[i].tensor != TG_NONE)
                out->specimen.constants[i] = self->constants[group->operands[i].tensor];
    } else {
        describe_copy(self, instruction, out);
    }
    out->specimen.guessed_seconds =
        fmax(tg_cost_vertex_seconds(&self->program->target, &out->specimen.group->work), 1e-9);
}

static uint64_t kernel_key(const tg_vertex_group *group) {
    const tg_call *call = group->calls;
    while (call + 1 < group->calls + group->call_count && strcmp(call->name, tg_kernel_convert.name) == 0)
        call++;
    return tg_hash_text(call->name);
}

/* A call's arguments have no size to read them by, but those that matter to its time show in its work. */
static uint64_t key_of(const calibrator *self, const tg_specimen *specimen) {
    const tg_vertex_group *group = specimen->group;
    const double work[] = {group->work.flops, group->work.operations, group->work.bytes, self->core_count,
                           (double)specimen->cache_level.shared_bytes};
    uint64_t key = tg_hash_mix(0, work, sizeof work);
    for (const tg_call *call = group->calls; call < group->calls + group->call_count; call++)
        key = tg_hash_mix(key ^ tg_hash_text(call->name), call->operands, (size_t)call->operand_count);
    for (const tg_axis *axis = group->grid.axes; axis < group->grid.axes + group->grid.axis_count; axis++)
        key = tg_hash_mix(key, (int64_t[]){axis->extent, axis->granule, axis->parts}, 3 * sizeof(int64_t));
    for (int32_t i = 0; i < group->operand_count; i++) {
        const tg_operand *operand = &group->operands[i];
        const int32_t use[] = {operand->type, operand->access, specimen->cache_level.operands[i]};
        key = tg_cover_hash(tg_hash_mix(key, use, sizeof use), &operand->cover);
    }
    return key;
}

static int compare_keys(const void *left, const void *right) {
    const kind *a = left;
    const kind *b = right;
    return (a->key > b->key) - (a->key < b->key);
}

static int compare_weights(const void *left, const void *right) {
    const kind *a = left;
    const kind *b = right;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight) : compare_keys(a, b);
}

static bool is_timed(const tg_instruction *instruction, const tg_instruction_site *site) {
    return site->runs > 0 && instruction->kind != TG_INSTRUCTION_HOST_CALL;
}

static double unevenness_of(const tg_grid *grid) {
    double factor = 1;
    for (const tg_axis *axis = grid->axes; axis < grid->axes + grid->axis_count; axis++)
        if (axis->parts > 1) factor *= (double)(tg_axis_block(axis) * axis->parts) / (double)axis->extent;
    return factor;
}

static void list_kinds(calibrator *self, const tg_instruction_site *sites, tg_instruction_timing *timings) {
    int32_t count = 0;
    for (int32_t s = 0; s < self->program->instructions.count; s++) {
        const tg_instruction *instruction = &self->program->instructions.items[s];
        bool computes = instruction->kind == TG_INSTRUCTION_COMPUTE;
        timings[s].trip_count =
            computes ? tg_set_expected_trips(&self->program->sets.items[instruction->set]) : 1;
        if (!is_timed(instruction, &sites[s])) continue;
        sample one;
        describe(self, s, &one);
        timings[s].item_count = tg_grid_vertex_count(&one.specimen.group->grid);
        timings[s].unevenness = unevenness_of(&one.specimen.group->grid);
        double guessed = one.specimen.guessed_seconds;
        self->kinds[count++] = self->by_instruction[s] =
            (kind){.key = key_of(self, &one.specimen),
                   .kernel_key = kernel_key(one.specimen.group),
                   .instruction = s,
                   .weight = sites[s].runs * timings[s].trip_count * (double)timings[s].item_count * guessed,
                   .guessed_seconds = guessed};
    }
    qsort(self->kinds, (size_t)count, sizeof *self->kinds, compare_keys);
    for (const kind *each = self->kinds; each < self->kinds + count; each++) {
        if (self->kind_count > 0 && self->kinds[self->kind_count - 1].key == each->key)
            self->kinds[self->kind_count - 1].weight += each->weight;
        else
            self->kinds[self->kind_count++] = *each;
    }
}

/* A kernel's entry holds sums, so that long vertices count for most. Earlier ones fade. */
static tg_status add_to_ratio(tg_timing_cache *cache, uint64_t key, const kind *one) {
    tg_timing sum = tg_timing_cache_get(cache, key);
    return tg_timing_cache_put(cache, key, FADING * sum.seconds + one->seconds,
                               FADING * sum.guessed_seconds + one->guessed_seconds);
}

static double ratio_of(const tg_timing_cache *cache, uint64_t key, double otherwise) {
    tg_timing sum = tg_timing_cache_get(cache, key);
    return sum.seconds > 0 ? sum.seconds / sum.guessed_seconds : otherwise;
}

/* Gives 0 when the time is up. */
static tg_status probe_kind(calibrator *self, const kind *one, double *out_seconds) {
    *out_seconds = 0;
    double now = tg_clock_seconds();
    if (!self->probe) self->started = now;
    if (one->guessed_seconds > (self->allowed_seconds - (now - self->started)) / 2) return TG_OK;
    sample taken;
    describe(self, one->instruction, &taken);
    if (!self->probe) TG_TRY(tg_probe_create(self->core_count, &self->caches, &self->probe));
    double seconds =
        fmin(fmax(self->seconds_per_weight * one->weight, LEAST_PROBE_SECONDS), MOST_PROBE_SECONDS);
    return tg_probe_time(self->probe, &taken.specimen, seconds, out_seconds);
}

static bool is_old(const calibrator *self, const kind *one) {
    return tg_timing_cache_get(&self->cache, one->key).age > TRUSTED_SECONDS;
}

/* A machine's speed changes with its clock and its neighbours, and a kernel's with the build. Times the
 * costliest few of the old kinds again, and gives what they now take for each second of before; 0 if it timed
 * none. */
static tg_status check_drift(calibrator *self, double *out_drift) {
    double before = 0;
    double now = 0;
    int checked = 0;
    for (const kind *one = self->kinds; one < self->kinds + self->kind_count && checked < KINDS_CHECKED;
         one++) {
        if (!is_old(self, one)) continue;
        double seconds = 0;
        TG_TRY(probe_kind(self, one, &seconds));
        if (seconds == 0) continue;
        before += one->weight * one->seconds / one->guessed_seconds;
        now += one->weight * seconds / one->guessed_seconds;
        checked++;
    }
    *out_drift = checked > 0 ? now / before : 0;
    return TG_OK;
}

static tg_status update_kind(calibrator *self, kind *one, double drift) {
    if (one->seconds > 0 && (drift == 0 || !is_old(self, one))) return TG_OK;
    if (one->seconds == 0 || fabs(drift - 1) > TOLERATED_DRIFT) {
        double seconds = 0;
        TG_TRY(probe_kind(self, one, &seconds));
        one->seconds = seconds > 0 ? seconds : one->seconds * drift;
        if (seconds == 0) return TG_OK;
        self->has_new_timings = true;
        TG_TRY(add_to_ratio(&self->cache, one->kernel_key, one));
        TG_TRY(add_to_ratio(&self->cache, ANY_KERNEL_KEY, one));
    }
    return tg_timing_cache_put(&self->cache, one->key, one->seconds, one->guessed_seconds);
}

static tg_status time_kinds(calibrator *self, double seconds) {
    double total = 0;
    for (kind *one = self->kinds; one < self->kinds + self->kind_count; one++) {
        total += one->weight;
        one->seconds = tg_timing_cache_get(&self->cache, one->key).seconds;
    }
    self->allowed_seconds = seconds;
    self->seconds_per_weight = seconds / 2 / total;
    qsort(self->kinds, (size_t)self->kind_count, sizeof *self->kinds, compare_weights);
    double drift = 0;
    TG_TRY(check_drift(self, &drift));
    self->has_new_timings = drift > 0 && fabs(drift - 1) > TOLERATED_DRIFT;
    for (int32_t k = 0; k < self->kind_count; k++) TG_TRY(update_kind(self, &self->kinds[k], drift));
    qsort(self->kinds, (size_t)self->kind_count, sizeof *self->kinds, compare_keys);
    return TG_OK;
}

static void fill_timings(const calibrator *self, const tg_instruction_site *sites,
                         tg_instruction_timing *timings) {
    double usual_ratio = ratio_of(&self->cache, ANY_KERNEL_KEY, 1);
    for (int32_t s = 0; s < self->program->instructions.count; s++) {
        if (!is_timed(&self->program->instructions.items[s], &sites[s])) continue;
        const kind *own = bsearch(&self->by_instruction[s], self->kinds, (size_t)self->kind_count,
                                  sizeof *self->kinds, compare_keys);
        timings[s].is_measured = own->seconds > 0;
        timings[s].item_seconds =
            timings[s].is_measured
                ? own->seconds
                : own->guessed_seconds * ratio_of(&self->cache, own->kernel_key, usual_ratio);
    }
}

static tg_status set_up(calibrator *self, const tg_plan_options *options) {
    const tg_compilation *compiled = self->compiled;
    int32_t instruction_count = self->program->instructions.count;
    self->cache_level = TG_HEAP_NEW(&self->heap, tg_instruction_cache_level, instruction_count);
    self->by_instruction = TG_HEAP_NEW(&self->heap, kind, instruction_count);
    self->kinds = TG_HEAP_NEW(&self->heap, kind, instruction_count);
    self->constants = TG_HEAP_NEW(&self->heap, const void *, self->program->tensors.count);
    if (!self->cache_level || !self->by_instruction || !self->kinds || !self->constants) return TG_NO_MEMORY;
    for (tg_value v = 0; v < compiled->tensor_of.count; v++) {
        const tg_value_info *info = tg_graph_info(&compiled->graph, v);
        if (info->role == TG_ROLE_CONSTANT && compiled->tensor_of.items[v] != TG_NONE)
            self->constants[compiled->tensor_of.items[v]] = info->data;
    }
    tg_machine machine;
    TG_TRY(tg_machine_describe(&machine));
    self->caches = (tg_caches){(double)machine.l2_bytes * self->core_count, (double)machine.l3_bytes};
    TG_TRY(tg_cache_level_find(self->program, &self->caches, self->cache_level));
    if (options->static_costs) return TG_OK;
    return tg_timing_cache_open(machine.cpu_model, compiled->isa, options->recalibrate, &self->cache);
}

/* They are timed with the kernels, so that a prediction that rests on the cache alone never changes. The
 * system may also move a virtual machine's cores nearer or further apart. */
static tg_status find_yardsticks(calibrator *self, tg_yardsticks *out) {
    uint64_t handoff_key = FIRST_HANDOFF_KEY + (uint64_t)self->core_count;
    tg_timing handoff = tg_timing_cache_get(&self->cache, handoff_key);
    *out = (tg_yardsticks){tg_timing_cache_get(&self->cache, CLOCK_KEY).seconds, handoff.seconds};
    if (out->clock_seconds == 0 || self->has_new_timings) {
        out->clock_seconds = tg_probe_clock_seconds();
        TG_TRY(tg_timing_cache_put(&self->cache, CLOCK_KEY, out->clock_seconds, out->clock_seconds));
    }
    if (handoff.seconds > 0 && handoff.age <= TRUSTED_SECONDS && !self->has_new_timings) return TG_OK;
    double seconds = 0;
    TG_TRY(tg_handoff_time(self->core_count, &seconds));
    if (seconds > MOVED_FROM * handoff.seconds || handoff.seconds > MOVED_FROM * seconds)
        out->handoff_seconds = seconds;
    return tg_timing_cache_put(&self->cache, handoff_key, out->handoff_seconds, out->handoff_seconds);
}

tg_status tg_calibration_time_instructions(const tg_compilation *compiled, const tg_instruction_site *sites,
                                           int32_t core_count, const tg_plan_options *options,
                                           tg_instruction_timing *out_timings,
                                           tg_yardsticks *out_yardsticks) {
    calibrator self = {.compiled = compiled, .program = &compiled->program, .core_count = core_count};
    tg_status status = set_up(&self, options);
    if (status == TG_OK) list_kinds(&self, sites, out_timings);
    if (status == TG_OK && !options->only_estimates && !options->static_costs)
        status = time_kinds(&self, options->calibration_seconds);
    if (status == TG_OK && !options->static_costs) status = find_yardsticks(&self, out_yardsticks);
    if (status == TG_OK) fill_timings(&self, sites, out_timings);
    self.cache.has_changed &= status == TG_OK;
    tg_probe_destroy(self.probe);
    tg_timing_cache_close(&self.cache);
    tg_heap_release(&self.heap);
    return status;
}
