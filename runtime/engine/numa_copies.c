#include "runtime/engine/numa_copies.h"

#include <string.h>

#include "base/memory_budget.h"
#include "base/shape.h"
#include "base/size.h"
#include "scheduler/pool/worker_tree.h"

enum {
    /* A smaller tensor stays in every core's cache. */
    SMALLEST_BYTES = 64 << 10,
    /* A refresh reads the tensor from afar and writes it, so it is repaid by the third read. */
    READS_PER_REFRESH = 3,
    /* All the copies take at most this fraction of the memory. */
    MEMORY_PART = 8
};
/* Nodes share a tensor when they read this much of it on average. Otherwise each mostly has its own pages. */
static const double SHARED_PART = 0.75;

/* The workers of one domain that are on one node. */
typedef struct team {
    int32_t first, count;
} team;

typedef struct tensor_use {
    int64_t shared_reads; /* in a step, before any write */
    bool is_written, is_derived;
} tensor_use;

/* One pipeline's copy of a tensor, for one team. */
typedef struct copy {
    const char *from;
    char **to; /* its place among the addresses */
    int64_t bytes;
    team owners;
    bool is_trained;
} copy;

typedef struct tg_numa_copies {
    tg_heap heap;
    int32_t *nodes; /* by worker, numbered as they come */
    int32_t node_count;
    char ***addresses; /* by pipeline and tensor: NULL, or by node */
    bool *may_read;    /* by instruction */
    TG_LIST(copy) copies;
    TG_LIST(int32_t) commands; /* that read any, ascending */
    bool has_trained, refreshes_all;
    tg_task_graph *refresh;
    char *memory;
    int64_t bytes;
} tg_numa_copies;

typedef struct survey {
    tg_engine *engine;
    tg_numa_copies *copies;
    tensor_use *uses;       /* by tensor */
    uint64_t *shared_masks; /* by set: its operands that nodes share, or UINT64_MAX until that is known */
    int64_t line_count;     /* about how many task graphs of a step have such reads */
    bool is_line_counted, touches_written;
} survey;

static int32_t list_teams(const survey *self, int32_t pipeline, int32_t device, team *out_teams) {
    const tg_engine *engine = self->engine;
    tg_worker_span workers =
        tg_domain_workers(tg_storage_domain(&engine->storage, pipeline, device),
                          engine->task_options.domain_count, engine->task_options.worker_count);
    int32_t count = 0;
    for (int32_t worker = workers.begin; worker < workers.end; worker++) {
        if (worker == workers.begin || self->copies->nodes[worker] != self->copies->nodes[worker - 1])
            out_teams[count++] = (team){worker, 0};
        out_teams[count - 1].count++;
    }
    return count;
}

/* Of the operand's tensor: the part that the box around the regions of some vertices takes. */
static double hull_part(const tg_vertex_group *group, const tg_operand *operand, int64_t begin, int64_t end) {
    const tg_shape *shape = &operand->cover.shape;
    tg_box hull = {0};
    for (int64_t vertex = begin; vertex < end; vertex++) {
        tg_cell cell = {0};
        tg_box region;
        tg_grid_cell(&group->grid, vertex, &cell);
        tg_cover_region(&operand->cover, &cell, &region);
        for (int d = 0; d < shape->rank; d++) {
            hull.begin[d] = vertex == begin ? region.begin[d] : tg_min(hull.begin[d], region.begin[d]);
            hull.end[d] = tg_max(hull.end[d], region.end[d]);
        }
    }
    double part = begin < end;
    for (int d = 0; d < shape->rank; d++)
        part *= (double)(hull.end[d] - hull.begin[d]) / (double)shape->size[d];
    return part;
}

static bool is_weight(const survey *self, int32_t index) {
    const tg_storage *storage = &self->engine->storage;
    const tg_tensor *tensor = &storage->program->tensors.items[index];
    return (tensor->is_state || self->uses[index].is_derived) && !tensor->is_transient &&
           !tensor->is_offloaded && tg_storage_has_tensor(storage, index) &&
           !tg_storage_may_move(storage, index) &&
           !tg_gather_is_deferred(&self->engine->deferred_gathers, index) &&
           tg_tensor_bytes(tensor) >= SMALLEST_BYTES;
}

/* A set's vertices lie in order over its device's workers. The first pipeline stands for all. */
static uint64_t find_shared_operands(const survey *self, const tg_compute_set *set) {
    const tg_mesh *mesh = &self->engine->storage.mesh;
    if (set->group_count != 1 || !tg_span_has(mesh->devices, set->device)) return 0;
    team teams[TG_MAX_WORKERS];
    int32_t team_count = list_teams(self, mesh->pipelines.first, set->device, teams);
    int64_t vertices = tg_set_vertex_count(set);
    uint64_t mask = 0;
    for (int32_t i = 0; team_count > 1 && i < set->groups->operand_count; i++) {
        const tg_operand *operand = &set->groups->operands[i];
        if (operand->tensor == TG_NONE || operand->access != TG_ACCESS_READ ||
            !is_weight(self, operand->tensor))
            continue;
        double parts = 0;
        for (int32_t t = 0; t < team_count; t++)
            parts +=
                hull_part(set->groups, operand, vertices * t / team_count, vertices * (t + 1) / team_count);
        mask |= (uint64_t)(parts >= SHARED_PART * team_count) << i;
    }
    return mask;
}

typedef void (*visitor)(survey *self, int32_t instruction);

/* In the order in which they run, and a call's body as often as it is called. */
static void walk(survey *self, int32_t index, visitor visit) {
    const tg_instruction *instruction = &self->engine->program->instructions.items[index];
    visit(self, index);
    for (int32_t c = 0; c < instruction->child_count; c++) walk(self, instruction->children[c], visit);
}

static void note_write(void *context, int32_t tensor, tg_access access) {
    ((survey *)context)->uses[tensor].is_written |= access != TG_ACCESS_READ;
}

static void note_derived(void *context, int32_t tensor, tg_access access) {
    ((survey *)context)->uses[tensor].is_derived |= access != TG_ACCESS_READ;
}

static void visit_setup(survey *self, int32_t index) {
    const tg_program *program = self->engine->program;
    tg_instruction_accesses(program, &program->instructions.items[index], note_derived, self);
}

static void count_reads(survey *self, int32_t index) {
    const tg_program *program = self->engine->program;
    const tg_instruction *instruction = &program->instructions.items[index];
    tg_instruction_accesses(program, instruction, note_write, self);
    if (instruction->is_barrier || instruction->kind == TG_INSTRUCTION_HOST_CALL)
        self->is_line_counted = false;
    if (instruction->kind != TG_INSTRUCTION_COMPUTE) return;
    const tg_compute_set *set = &program->sets.items[instruction->set];
    uint64_t *mask = &self->shared_masks[instruction->set];
    if (*mask == UINT64_MAX) *mask = find_shared_operands(self, set);
    for (uint64_t left = *mask; left; left &= left - 1) {
        tensor_use *use = &self->uses[set->groups->operands[__builtin_ctzll(left)].tensor];
        if (use->is_written) continue;
        use->shared_reads += tg_set_trip_count(set);
        self->line_count += !self->is_line_counted;
        self->is_line_counted = true;
    }
}

static void note_touch(void *context, int32_t tensor, tg_access access) {
    survey *self = context;
    (void)access;
    self->touches_written |= self->uses[tensor].shared_reads > 0 && self->uses[tensor].is_written;
}

/* An instruction that is run several times may read the copies only if it may every time. */
static void forbid_late_reads(survey *self, int32_t index) {
    const tg_program *program = self->engine->program;
    const tg_instruction *instruction = &program->instructions.items[index];
    self->touches_written = false;
    tg_instruction_accesses(program, instruction, note_write, self);
    tg_instruction_accesses(program, instruction, note_touch, self);
    if (self->touches_written) self->copies->may_read[index] = false;
}

static void allow_reads(survey *self, int32_t index) {
    const tg_instruction *instruction = &self->engine->program->instructions.items[index];
    self->copies->may_read[index] =
        instruction->kind == TG_INSTRUCTION_COMPUTE && self->shared_masks[instruction->set];
}

/* Gives each of the device's teams a copy, in every pipeline, while the budget lasts. */
static tg_status add_copies(survey *self, int32_t index, int64_t budget) {
    tg_numa_copies *copies = self->copies;
    const tg_storage *storage = &self->engine->storage;
    const tg_tensor *tensor = &storage->program->tensors.items[index];
    int64_t bytes = tg_tensor_bytes(tensor);
    int64_t taken = tg_round_up(bytes, TG_PAGE_BYTES);
    for (int32_t p = 0; p < storage->mesh.pipelines.count; p++) {
        team teams[TG_MAX_WORKERS];
        int32_t team_count = list_teams(self, storage->mesh.pipelines.first + p, tensor->device, teams);
        if (team_count == 1 || copies->bytes + team_count * taken > budget) continue;
        char ***addresses = &copies->addresses[(int64_t)p * storage->program->tensors.count + index];
        if (!(*addresses = TG_HEAP_NEW(&copies->heap, char *, copies->node_count))) return TG_NO_MEMORY;
        tg_site site = tg_storage_site(storage, storage->mesh.pipelines.first + p, index, 0);
        for (int32_t t = 0; t < team_count; t++, copies->bytes += taken)
            TG_TRY(TG_PUSH(copies->copies,
                           (copy){tg_site_address(&site, 0), &(*addresses)[copies->nodes[teams[t].first]],
                                  bytes, teams[t], self->uses[index].is_written}));
        copies->has_trained |= self->uses[index].is_written;
    }
    return TG_OK;
}

static tg_status choose_tensors(survey *self) {
    const tg_program *program = self->engine->program;
    memset(self->shared_masks, UINT8_MAX, (size_t)program->sets.count * sizeof *self->shared_masks);
    if (program->setup != TG_NONE) walk(self, program->setup, visit_setup);
    walk(self, program->root, count_reads);
    int64_t budget = tg_memory_budget_limit() / MEMORY_PART;
    for (int32_t t = 0; t < program->tensors.count; t++) {
        tensor_use *use = &self->uses[t];
        if (use->is_written && use->shared_reads < READS_PER_REFRESH * self->line_count)
            use->shared_reads = 0;
        if (use->shared_reads > 0) TG_TRY(add_copies(self, t, budget));
        use->is_written = false;
    }
    walk(self, program->root, allow_reads);
    walk(self, program->root, forbid_late_reads);
    return TG_OK;
}

/* Item w is worker w's, which writes its part of each copy on its node, and so touches those pages first. */
static void refresh_parts(void *context, int64_t begin, int64_t end, int32_t worker) {
    const tg_numa_copies *copies = context;
    (void)worker;
    for (const copy *each = copies->copies.items; each != TG_END(copies->copies); each++) {
        if (!each->is_trained && !copies->refreshes_all) continue;
        int64_t part = tg_round_up(tg_ceil_div(each->bytes, each->owners.count), TG_PAGE_BYTES);
        int64_t first = tg_clamp((begin - each->owners.first) * part, 0, each->bytes);
        int64_t stop = tg_clamp((end - each->owners.first) * part, 0, each->bytes);
        memcpy(*each->to + first, each->from + first, (size_t)(stop - first));
    }
}

/* Each team's copies lie together, so that a huge page holds those of one node. */
static tg_status allocate_copies(tg_engine *engine, tg_numa_copies *copies) {
    char *next = copies->memory = tg_alloc_pages((size_t)copies->bytes);
    if (!next) return TG_NO_MEMORY;
    for (int32_t node = 0; node < copies->node_count; node++)
        for (const copy *each = copies->copies.items; each != TG_END(copies->copies); each++) {
            if (copies->nodes[each->owners.first] != node) continue;
            *each->to = next;
            next += tg_round_up(each->bytes, TG_PAGE_BYTES);
        }
    int32_t worker_count = engine->task_options.worker_count;
    TG_TRY(tg_task_graph_create(engine->pool, &(tg_task_options){worker_count, .keep_at_home = true},
                                &copies->refresh));
    TG_TRY(tg_task_graph_add(copies->refresh,
                             &(tg_task){refresh_parts, .context = copies, .count = worker_count}, NULL));
    tg_log(TG_LOG_NOTICE, "the weights that all workers read have a copy on each NUMA node, in %.1f MiB",
           (double)copies->bytes / 0x1p20);
    return tg_task_graph_seal(copies->refresh);
}

void tg_numa_copies_destroy(tg_numa_copies *copies) {
    if (!copies) return;
    tg_task_graph_destroy(copies->refresh);
    tg_free_pages(copies->memory, (size_t)copies->bytes);
    tg_free(copies->commands.items);
    tg_free(copies->copies.items);
    tg_heap_release(&copies->heap);
    tg_free(copies);
}

TG_DEFINE_OWNED(tg_numa_copies)

tg_status tg_numa_copies_create(tg_engine *engine) {
    const tg_program *program = engine->program;
    int32_t last = engine->task_options.worker_count - 1;
    if (engine->storage.is_isolated || !program->target.is_host ||
        tg_task_graph_numa_node(engine->anchor, 0) == tg_task_graph_numa_node(engine->anchor, last))
        return TG_OK;
    TG_OWNED(tg_numa_copies) copies = TG_NEW(tg_numa_copies, 1);
    TG_TEMPORARY tensor_use *uses = TG_NEW(tensor_use, program->tensors.count);
    TG_TEMPORARY uint64_t *masks = TG_NEW(uint64_t, program->sets.count);
    if (!copies || !uses || !masks) return TG_NO_MEMORY;
    copies->nodes = TG_HEAP_NEW(&copies->heap, int32_t, last + 1);
    copies->may_read = TG_HEAP_NEW(&copies->heap, bool, program->instructions.count);
    copies->addresses = TG_HEAP_NEW(&copies->heap, char **,
                                    (int64_t)engine->storage.mesh.pipelines.count * program->tensors.count);
    if (!copies->nodes || !copies->may_read || !copies->addresses) return TG_NO_MEMORY;
    for (int32_t worker = 1; worker <= last; worker++)
        copies->nodes[worker] =
            copies->nodes[worker - 1] + (tg_task_graph_numa_node(engine->anchor, worker) !=
                                         tg_task_graph_numa_node(engine->anchor, worker - 1));
    copies->node_count = copies->nodes[last] + 1;
    TG_TRY(choose_tensors(&(survey){engine, copies, uses, .shared_masks = masks}));
    /* They are only for speed, so they give way. The other tensors may not have been touched yet. */
    if (copies->bytes == 0 || tg_memory_budget_check(2.0 * (double)copies->bytes) != TG_OK) return TG_OK;
    TG_TRY(allocate_copies(engine, copies));
    return TG_HAND_OVER(copies, &engine->numa_copies);
}

static bool is_read_by(const tg_numa_copies *copies, int32_t command) {
    for (int32_t i = copies->commands.count - 1; i >= 0 && copies->commands.items[i] >= command; i--)
        if (copies->commands.items[i] == command) return true;
    return false;
}

tg_status tg_numa_copies_note(const tg_instance *instance) {
    tg_numa_copies *copies = instance->engine->numa_copies;
    int32_t command = instance->engine->commands.count;
    return !copies->may_read[instance->instruction] || is_read_by(copies, command)
               ? TG_OK
               : TG_PUSH(copies->commands, command);
}

void tg_numa_copies_refresh(tg_engine *engine, int32_t command) {
    tg_numa_copies *copies = engine->numa_copies;
    if ((engine->has_fresh_copies && !copies->has_trained) || !is_read_by(copies, command)) return;
    copies->refreshes_all = !engine->has_fresh_copies;
    tg_task_graph_run(copies->refresh);
    engine->has_fresh_copies = true;
}

char *tg_numa_copies_find(const tg_instance *instance, int32_t tensor, int32_t worker) {
    const tg_engine *engine = instance->engine;
    const tg_numa_copies *copies = engine->numa_copies;
    int64_t pipeline = instance->pipeline - engine->storage.mesh.pipelines.first;
    char **addresses = copies->addresses[pipeline * engine->program->tensors.count + tensor];
    return addresses && copies->may_read[instance->instruction] ? addresses[copies->nodes[worker]] : NULL;
}
