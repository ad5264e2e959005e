#include "compiler/fit/sites.h"

#include <stdlib.h>
#include <string.h>

typedef struct named_layer {
    const char *name;
    int32_t layer;
} named_layer;

typedef struct finder {
    const tg_compilation *compiled;
    tg_instruction_site *sites;
    named_layer *by_name;
    int32_t layer; /* of the instruction before */
} finder;

static int compare_layers(const void *left, const void *right) {
    const named_layer *a = left;
    const named_layer *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : a->layer - b->layer;
}

/* A shared layer's name occurs once for each use, so this takes the use nearest to the instruction before, on
 * the instruction's own device if there is one. What names no layer stays with the instruction before. */
static int32_t find_layer(const finder *self, const char *name, int32_t device) {
    const tg_compilation *compiled = self->compiled;
    int32_t low = 0;
    for (int32_t high = compiled->layers.count; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (compare_layers(&self->by_name[middle], &(named_layer){name, self->layer}) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    int32_t best = self->layer;
    int64_t least = INT64_MAX;
    for (int32_t i = (int32_t)tg_max(low - 1, 0); i <= low && i < compiled->layers.count; i++) {
        int32_t layer = self->by_name[i].layer;
        bool is_elsewhere = compiled->stages[compiled->layers.items[layer].stage].device != device;
        int64_t distance = abs(layer - self->layer) + (is_elsewhere ? compiled->layers.count : 0);
        if (strcmp(self->by_name[i].name, name) != 0 || distance >= least) continue;
        best = layer;
        least = distance;
    }
    return best;
}

const char *tg_instruction_layer_name(const tg_program *program, const tg_instruction *instruction) {
    if (instruction->kind == TG_INSTRUCTION_HOST_CALL)
        return ((const tg_host_site *)instruction->context)->node->layer;
    return instruction->kind == TG_INSTRUCTION_COMPUTE ? program->sets.items[instruction->set].layer
                                                       : program->tensors.items[instruction->tensor].layer;
}

static const char *name_of(const tg_program *program, const tg_instruction *instruction) {
    static const char *const names[] = {[TG_INSTRUCTION_SEND] = "send",
                                        [TG_INSTRUCTION_COLLECTIVE] = "collective",
                                        [TG_INSTRUCTION_RECEIVE] = "receive",
                                        [TG_INSTRUCTION_READ_STREAM] = "read stream",
                                        [TG_INSTRUCTION_WRITE_STREAM] = "write stream",
                                        [TG_INSTRUCTION_HOST_CALL] = "host call",
                                        [TG_INSTRUCTION_LOAD] = "load",
                                        [TG_INSTRUCTION_STORE] = "store"};
    return instruction->kind == TG_INSTRUCTION_COMPUTE ? program->sets.items[instruction->set].name
                                                       : names[instruction->kind];
}

const char *tg_phase_word(tg_phase phase) {
    static const char *const words[TG_PHASE_COUNT] = {"begin", "forward", "backward", "backward", "update"};
    return words[phase];
}

/* `stage` is TG_NONE outside the stages' functions. */
static void place_instructions(finder *self, int32_t sequence, tg_phase phase, int32_t stage) {
    const tg_compilation *compiled = self->compiled;
    const tg_program *program = &compiled->program;
    const tg_instruction *function = &program->instructions.items[sequence];
    for (int32_t c = 0; c < function->child_count; c++) {
        const tg_instruction *instruction = &program->instructions.items[function->children[c]];
        if (instruction->kind == TG_INSTRUCTION_FOR || instruction->kind == TG_INSTRUCTION_WHILE ||
            instruction->kind == TG_INSTRUCTION_SEQUENCE) {
            place_instructions(self, function->children[c], phase, stage);
            continue;
        }
        int32_t device = stage == TG_NONE ? (int32_t)tg_max(tg_instruction_device(program, instruction), 0)
                                          : compiled->stages[stage].device;
        int32_t layer = find_layer(self, tg_instruction_layer_name(program, instruction), device);
        /* A received tensor, or a shared weight's, may name a layer of another stage. */
        if (stage == TG_NONE || compiled->layers.items[layer].stage == stage) self->layer = layer;
        self->sites[function->children[c]] =
            (tg_instruction_site){.runs = stage == TG_NONE ? 1 : compiled->micro_batch_count,
                                  .is_recomputation = instruction->kind == TG_INSTRUCTION_COMPUTE &&
                                                      program->sets.items[instruction->set].is_recomputation,
                                  .phase = phase,
                                  .device = device,
                                  .stage = compiled->layers.items[self->layer].stage,
                                  .layer = self->layer,
                                  .name = name_of(program, instruction)};
    }
}

static void place_stage(finder *self, int32_t index, int32_t first_layer, int32_t last_layer) {
    const tg_compilation *compiled = self->compiled;
    const tg_stage *stage = &compiled->stages[index];
    for (int kind = TG_ACTION_FORWARD; kind <= TG_ACTION_WEIGHT_GRADIENT; kind++) {
        self->layer = kind == TG_ACTION_FORWARD ? first_layer : last_layer;
        place_instructions(self, stage->functions[kind], (tg_phase)(TG_PHASE_FORWARD + kind), index);
    }
}

tg_status tg_sites_find(const tg_compilation *compiled, tg_heap *heap, tg_instruction_site **out_sites) {
    int32_t count = compiled->layers.count;
    const tg_layer_cost *layers = compiled->layers.items;
    finder self = {compiled, TG_HEAP_NEW(heap, tg_instruction_site, compiled->program.instructions.count),
                   TG_HEAP_NEW(heap, named_layer, count), 0};
    if (!self.sites || !self.by_name) return TG_NO_MEMORY;
    for (int32_t l = 0; l < count; l++) self.by_name[l] = (named_layer){layers[l].name, l};
    qsort(self.by_name, (size_t)count, sizeof *self.by_name, compare_layers);
    const tg_instruction *setup = &compiled->program.instructions.items[compiled->program.setup];
    place_instructions(&self, compiled->program.setup, TG_PHASE_BEGIN, TG_NONE);
    for (int32_t c = 0; c < setup->child_count; c++) self.sites[setup->children[c]].runs = 0;
    self.layer = 0;
    place_instructions(&self, compiled->begin, TG_PHASE_BEGIN, TG_NONE);
    for (int32_t first = 0, last = 0; last < count; last++) {
        if (last + 1 < count && layers[last + 1].stage == layers[last].stage) continue;
        place_stage(&self, layers[last].stage, first, last);
        first = last + 1;
    }
    place_instructions(&self, compiled->update, TG_PHASE_UPDATE, TG_NONE);
    *out_sites = self.sites;
    return TG_OK;
}
