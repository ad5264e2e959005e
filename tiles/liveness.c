#include "tiles/liveness.h"

static int32_t *new_table(tg_liveness *liveness, int32_t count) {
    int32_t *table = TG_HEAP_NEW(&liveness->heap, int32_t, count);
    for (int32_t i = 0; table && i < count; i++) table[i] = TG_NONE;
    return table;
}

static void touch(void *context, int32_t tensor, tg_access access) {
    (void)access;
    tg_liveness *liveness = context;
    liveness->last[tensor] = liveness->instructions.count - 1;
    if (liveness->first[tensor] == TG_NONE) liveness->first[tensor] = liveness->last[tensor];
}

typedef struct loop_span {
    tg_liveness *liveness;
    int32_t begin;
} loop_span;

static void keep_through_loop(void *context, int32_t tensor, tg_access access) {
    const loop_span *loop = context;
    touch(loop->liveness, tensor, access);
    if (loop->liveness->first[tensor] > loop->begin) loop->liveness->first[tensor] = loop->begin;
}

static void keep_if_earlier(void *context, int32_t tensor, tg_access access) {
    const loop_span *loop = context;
    const int32_t first = loop->liveness->first[tensor];
    if (first != TG_NONE && first < loop->begin) touch(loop->liveness, tensor, access);
}

static tg_status walk(const tg_program *program, int32_t index, bool *seen, tg_liveness *liveness) {
    if (seen[index]) return TG_OK;
    seen[index] = true;
    const tg_instruction *instruction = &program->instructions.items[index];
    if (tg_instruction_device(program, instruction) != TG_NONE) {
        liveness->time_of_instruction[index] = liveness->instructions.count;
        TG_TRY(TG_PUSH(liveness->instructions, index));
        tg_instruction_accesses(program, instruction, touch, liveness);
    }
    loop_span loop = {liveness, liveness->instructions.count};
    for (int32_t c = 0; c < instruction->child_count; c++)
        TG_TRY(walk(program, instruction->children[c], seen, liveness));
    if (instruction->kind == TG_INSTRUCTION_FOR)
        tg_instruction_accesses(program, instruction, keep_through_loop, &loop);
    if (instruction->kind == TG_INSTRUCTION_WHILE)
        tg_instruction_accesses(program, instruction, keep_if_earlier, &loop);
    return TG_OK;
}

tg_status tg_liveness_analyze(const tg_program *program, tg_liveness *out_liveness) {
    tg_liveness *liveness = out_liveness;
    *liveness = (tg_liveness){0};
    int32_t **by_tensor[] = {&liveness->first, &liveness->last, &liveness->next_born, &liveness->next_dying};
    int32_t **by_instruction[] = {&liveness->time_of_instruction, &liveness->born, &liveness->dying};
    for (int i = 0; i < 4; i++)
        if (!(*by_tensor[i] = new_table(liveness, program->tensors.count))) return TG_NO_MEMORY;
    for (int i = 0; i < 3; i++)
        if (!(*by_instruction[i] = new_table(liveness, program->instructions.count))) return TG_NO_MEMORY;
    bool *seen = TG_HEAP_NEW(&liveness->heap, bool, program->instructions.count);
    if (!seen) return TG_NO_MEMORY;
    if (program->setup != TG_NONE) TG_TRY(walk(program, program->setup, seen, liveness));
    TG_TRY(walk(program, program->root, seen, liveness));
    for (int32_t t = 0; t < program->tensors.count; t++) {
        const tg_tensor *view = &program->tensors.items[t];
        if (view->is_view && liveness->last[t] > liveness->last[view->whole])
            liveness->last[view->whole] = liveness->last[t];
    }
    for (int32_t t = program->tensors.count - 1; t >= 0; t--) {
        if (!program->tensors.items[t].is_transient || liveness->first[t] == TG_NONE) continue;
        liveness->next_born[t] = liveness->born[liveness->first[t]];
        liveness->born[liveness->first[t]] = t;
        liveness->next_dying[t] = liveness->dying[liveness->last[t]];
        liveness->dying[liveness->last[t]] = t;
    }
    return TG_OK;
}

void tg_liveness_release(tg_liveness *liveness) {
    tg_free(liveness->instructions.items);
    tg_heap_release(&liveness->heap);
    *liveness = (tg_liveness){0};
}
