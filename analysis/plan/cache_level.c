#include "analysis/plan/cache_level.h"

#include <math.h>

#include "base/shape.h"
#include "base/size.h"
#include "tiles/memory.h"

/* A device's reused memory is followed in this many pieces. */
enum { PIECES = 512, ROUNDS = 2 };

/* Time counts instructions from 1, over two rounds of the program, so that the second finds what the first
 * left. A mark is when some memory was last touched, or 0. */
typedef struct walker {
    const tg_program *program;
    const tg_caches *caches;
    const tg_memory_plan *plan;
    int32_t now, end;
    int32_t *tensor_marks; /* by always-live tensor */
    int32_t *piece_marks;  /* by device and piece */
    double *marked_bytes;  /* by time, as a Fenwick tree */
    double instruction_bytes;
} walker;

static void add_marked(walker *self, int32_t time, double bytes) {
    for (; time > 0 && time <= self->end; time += time & -time) self->marked_bytes[time] += bytes;
}

static double marked_until(const walker *self, int32_t time) {
    double bytes = 0;
    for (; time > 0; time -= time & -time) bytes += self->marked_bytes[time];
    return bytes;
}

/* The marks that stand for a tensor's memory. */
typedef struct marks {
    int32_t *times;
    int64_t count;
    double bytes; /* of each, in all replicas and slots */
} marks;

static marks marks_of(const walker *self, int32_t tensor) {
    const tg_tensor *about = &self->program->tensors.items[tensor];
    if (about->is_view) return marks_of(self, about->whole);
    double copies = (double)(self->program->replica_count * tg_max(about->slot_count, 1));
    if (!about->is_transient)
        return (marks){&self->tensor_marks[tensor], 1, copies * (double)tg_tensor_bytes(about)};
    const tg_arena_plan *arena = &self->plan->arenas[about->device];
    int64_t piece = (arena->bytes - arena->always_live_bytes) / PIECES + 1;
    int64_t offset = tg_max(self->plan->tensor_offsets[tensor][0] - arena->always_live_bytes, 0);
    return (marks){&self->piece_marks[(int64_t)about->device * PIECES + offset / piece],
                   (offset + tg_max(tg_tensor_bytes(about) - 1, 0)) / piece - offset / piece + 1,
                   copies * (double)piece};
}

/* From the middle of that instruction to the middle of this one. */
static double bytes_since(const walker *self, int32_t time) {
    double before = (marked_until(self, time - 1) + marked_until(self, time)) / 2;
    return marked_until(self, self->now) - before + self->instruction_bytes / 2;
}

static void classify(const walker *self, double bytes, int32_t operand,
                     tg_instruction_cache_level *cache_level) {
    /* Other programs, and lines that collide, leave about half of the shared cache. */
    tg_cache_level found = bytes <= self->caches->core_bytes         ? TG_CACHE_LEVEL_CORE
                           : bytes <= self->caches->shared_bytes / 2 ? TG_CACHE_LEVEL_SHARED
                                                                     : TG_CACHE_LEVEL_MEMORY;
    cache_level->operands[operand] = (uint8_t)found;
    /* Rounded to half a doubling, so that like instructions stay alike. */
    if (found == TG_CACHE_LEVEL_SHARED)
        cache_level->shared_bytes =
            tg_max(cache_level->shared_bytes, (int64_t)exp2(round(2 * log2(bytes)) / 2));
}

static void classify_tensor(const walker *self, int32_t tensor, int32_t operand,
                            tg_instruction_cache_level *cache_level) {
    marks own = marks_of(self, tensor);
    classify(self, bytes_since(self, own.times[own.count / 2]), operand, cache_level);
}

static void count_bytes(void *context, int32_t tensor, tg_access access) {
    (void)access;
    walker *self = context;
    self->instruction_bytes += (double)tg_tensor_bytes(&self->program->tensors.items[tensor]);
}

static void mark(void *context, int32_t tensor, tg_access access) {
    (void)access;
    walker *self = context;
    marks own = marks_of(self, tensor);
    for (int64_t first = 0, end = 0; first < own.count; first = end) {
        int32_t time = own.times[first];
        while (end < own.count && own.times[end] == time) own.times[end++] = self->now;
        add_marked(self, time, -own.bytes * (double)(end - first));
    }
    add_marked(self, self->now, own.bytes * (double)own.count);
}

static void take_instruction(walker *self, const tg_instruction *instruction,
                             tg_instruction_cache_level *out_cache_level) {
    *out_cache_level = (tg_instruction_cache_level){0};
    self->instruction_bytes = 0;
    tg_instruction_accesses(self->program, instruction, count_bytes, self);
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
        const tg_vertex_group *group = self->program->sets.items[instruction->set].groups;
        for (int32_t i = 0; i < group->operand_count; i++)
            if (group->operands[i].tensor != TG_NONE)
                classify_tensor(self, group->operands[i].tensor, i, out_cache_level);
    } else {
        /* A message is read soon after it is written, and anything else here is touched once in a round. */
        classify_tensor(self, instruction->tensor, 0, out_cache_level);
        classify(self, bytes_since(self, instruction->kind == TG_INSTRUCTION_RECEIVE ? self->now - 1 : 0), 1,
                 out_cache_level);
    }
    tg_instruction_accesses(self->program, instruction, mark, self);
}

tg_status tg_cache_level_find(const tg_program *program, const tg_caches *caches,
                              tg_instruction_cache_level *out_by_instruction) {
    TG_SCOPED(tg_liveness_release) tg_liveness liveness = {0};
    TG_SCOPED(tg_memory_plan_release) tg_memory_plan plan = {0};
    TG_TRY(tg_liveness_analyze(program, &liveness));
    TG_TRY(tg_memory_plan_create(program, &liveness, TG_MEMORY_DEVICES, &plan));
    int32_t count = liveness.instructions.count;
    walker self = {program, caches, &plan, .end = ROUNDS * count};
    TG_SCRATCH_HEAP(heap);
    self.tensor_marks = TG_HEAP_NEW(&heap, int32_t, program->tensors.count);
    self.piece_marks = TG_HEAP_NEW(&heap, int32_t, (int64_t)program->device_count * PIECES);
    self.marked_bytes = TG_HEAP_NEW(&heap, double, self.end + 1);
    if (!self.tensor_marks || !self.piece_marks || !self.marked_bytes) return TG_NO_MEMORY;
    for (self.now = 1; self.now <= self.end; self.now++) {
        int32_t index = liveness.instructions.items[(self.now - 1) % count];
        take_instruction(&self, &program->instructions.items[index], &out_by_instruction[index]);
    }
    return TG_OK;
}
