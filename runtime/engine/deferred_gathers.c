#include "runtime/engine/internal.h"

typedef struct survey {
    const tg_program *program;
    int32_t *last_uses; /* by tensor: an instruction, or TG_NONE */
    int32_t *tensors;   /* in the order of their first uses */
    int32_t tensor_count;
    int32_t instruction;
} survey;

static void note_use(void *context, int32_t index, tg_access access) {
    (void)access;
    survey *self = context;
    const tg_tensor *tensor = &self->program->tensors.items[index];
    if (tensor->is_view) index = tensor->whole;
    if (self->last_uses[index] == TG_NONE) self->tensors[self->tensor_count++] = index;
    self->last_uses[index] = self->instruction;
}

static void walk(survey *self, int32_t index) {
    const tg_instruction *instruction = &self->program->instructions.items[index];
    self->instruction = index;
    tg_instruction_accesses(self->program, instruction, note_use, self);
    for (int32_t c = 0; c < instruction->child_count; c++) walk(self, instruction->children[c]);
}

static bool gathers_in_place(const tg_program *program, const tg_instruction *instruction, int32_t weight) {
    if (instruction->kind != TG_INSTRUCTION_COLLECTIVE || instruction->destination != weight) return false;
    const tg_channel *channel = &program->channels.items[instruction->channel];
    const tg_tensor *shard = &program->tensors.items[instruction->tensor];
    return channel->route == TG_ROUTE_ALL_GATHER && channel->axis == TG_AXIS_REPLICAS && shard->is_view &&
           shard->whole == weight && program->tensors.items[weight].is_state;
}

tg_status tg_deferred_gathers_find(const tg_program *program, const tg_mesh *mesh, tg_heap *heap,
                                   tg_deferred_gathers *out_gathers) {
    *out_gathers = (tg_deferred_gathers){0};
    if (mesh->replicas.count == mesh->replica_count) return TG_OK;
    const int32_t count = program->tensors.count;
    TG_TEMPORARY int32_t *tables = TG_NEW(int32_t, 2 * (int64_t)count);
    tg_deferred_gathers gathers = {TG_HEAP_NEW(heap, bool, count),
                                   TG_HEAP_NEW(heap, int32_t, program->channels.count), .count = 0};
    if (!tables || !gathers.weights || !gathers.instructions) return TG_NO_MEMORY;
    survey self = {program, tables, .tensors = tables + count};
    for (int32_t t = 0; t < count; t++) self.last_uses[t] = TG_NONE;
    walk(&self, program->root);
    for (int32_t i = 0; i < self.tensor_count; i++) {
        int32_t weight = self.tensors[i];
        if (!gathers_in_place(program, &program->instructions.items[self.last_uses[weight]], weight))
            continue;
        gathers.weights[weight] = true;
        gathers.instructions[gathers.count++] = self.last_uses[weight];
    }
    if (gathers.count > 0) *out_gathers = gathers;
    return TG_OK;
}

tg_status tg_engine_defer_gathers(tg_engine *engine, int32_t step_start) {
    if (engine->storage.is_isolated) return TG_OK;
    TG_TRY(tg_deferred_gathers_find(engine->program, &engine->storage.mesh, &engine->heap,
                                    &engine->deferred_gathers));
    engine->deferred_gathers.place = step_start;
    return TG_OK;
}

const bool *tg_engine_deferred_weights(const tg_engine *engine) {
    return engine->deferred_gathers.weights;
}
