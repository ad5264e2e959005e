#include "compiler/fused_maps.h"

#include <stdio.h>
#include <string.h>

#include "kernels/fused_map.h"

/* The separate kernels join rows that are shorter than this. */
enum { SHORTEST_ROW = 16, LONGEST_NAME = 256 };
_Static_assert((int)TG_MAP_MOST_STEPS >= (int)TG_MAX_FUSED, "a whole cluster must fit one call");

/* Calls [begin, end), with sets of the vertex's operands. */
typedef struct call_run {
    int32_t begin, end;
    uint64_t used, written, temporary;
} call_run;

/* Whether the node only makes again what the forward pass made, within this many nodes. */
static bool is_repeated(const tg_graph *graph, const tg_node *node, int depth) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        const tg_value_info *input = tg_graph_info(graph, tg_graph_storage(graph, node->inputs[i]));
        const bool is_at_hand = input->producer
                                    ? input->producer->phase == TG_PHASE_FORWARD
                                    : input->role == TG_ROLE_PARAMETER || input->role == TG_ROLE_BUFFER ||
                                          input->role == TG_ROLE_CONSTANT;
        if (!is_at_hand && !(input->producer && depth > 1 && is_repeated(graph, input->producer, depth - 1)))
            return false;
    }
    return true;
}

/* A device's tiles have no caches. A weight's gradient must stay a block, since its norm may yet be taken. */
bool tg_may_fuse_maps(const tg_compiler *compiler, const tg_node *node, const tg_shape *shape) {
    return compiler->target->is_host && tg_shape_count(shape) >= TG_LEAST_MOVED_ELEMENTS &&
           shape->size[shape->rank - 1] >= SHORTEST_ROW &&
           (node->phase == TG_PHASE_FORWARD || node->phase == TG_PHASE_INPUT_GRADIENT ||
            (node->phase == TG_PHASE_WEIGHT_GRADIENT && is_repeated(compiler->graph, node, TG_MAX_FUSED)));
}

static uint64_t bit(int32_t operand) {
    return UINT64_C(1) << operand;
}

static int32_t result_of(const tg_call *call) {
    return call->operands[call->operand_count - 1];
}

static uint64_t operands_of(const tg_call *call) {
    uint64_t operands = 0;
    for (int32_t i = 0; i < call->operand_count; i++)
        if (call->operands[i] != TG_NONE) operands |= bit(call->operands[i]);
    return operands;
}

static bool is_step(const tg_compiler *compiler, const tg_fused_kernel *fused_kernel, int32_t index) {
    const tg_row_wise_call *about = &fused_kernel->row_wise[index];
    const tg_call *call = &fused_kernel->calls[index];
    if (!about->node || about->node->op->updates || tg_fusible_index(about->kernel) < 0) return false;
    for (int32_t i = 0; i < call->operand_count; i++)
        if (call->operands[i] == TG_NONE || fused_kernel->operands[call->operands[i]].type != TG_F32)
            return false;
    return tg_may_fuse_maps(compiler, about->node, &fused_kernel->operands[result_of(call)].cover.shape);
}

/* The steps of a call skip the same dead rows. */
static tg_value row_mask(const tg_compiler *compiler, const tg_row_wise_call *about) {
    const tg_value result = about->node->outputs[0];
    return result < compiler->masked_value_count && compiler->row_mask_of[result] != TG_NO_VALUE
               ? tg_graph_storage(compiler->graph, compiler->row_mask_of[result])
               : TG_NO_VALUE;
}

static call_run describe_run(const tg_fused_kernel *fused_kernel, int32_t begin, int32_t end) {
    call_run run = {begin, end, .used = 0};
    for (int32_t c = begin; c < end; c++) {
        const int32_t result = result_of(&fused_kernel->calls[c]);
        run.used |= operands_of(&fused_kernel->calls[c]);
        run.written |= bit(result);
        if (c < end - 1 && fused_kernel->operands[result].tensor == TG_NONE) run.temporary |= bit(result);
    }
    for (int32_t c = end; c < fused_kernel->call_count; c++)
        run.temporary &= ~operands_of(&fused_kernel->calls[c]);
    return run;
}

static call_run longest_run(const tg_compiler *compiler, const tg_fused_kernel *fused_kernel, int32_t begin) {
    const tg_row_wise_call *about = fused_kernel->row_wise;
    call_run run = {begin, begin, .used = 0};
    for (int32_t c = begin; c < fused_kernel->call_count && is_step(compiler, fused_kernel, c) &&
                            row_mask(compiler, &about[c]) == row_mask(compiler, &about[begin]);
         c++) {
        const call_run longer = describe_run(fused_kernel, begin, c + 1);
        if (__builtin_popcountll(longer.used & ~longer.temporary) <= TG_MAP_MOST_OPERANDS) run = longer;
    }
    return run;
}

/* Whether all the run's results are zero in a row where that operand is. */
static bool keeps_zeros(const tg_fused_kernel *fused_kernel, const call_run *run, int32_t operand) {
    uint64_t zeros = bit(operand);
    for (int32_t c = run->begin; c < run->end; c++) {
        const tg_call *call = &fused_kernel->calls[c];
        for (int32_t i = 0; i < call->operand_count - 1; i++)
            if (fused_kernel->row_wise[c].keeps_zeros >> i & 1U && zeros & bit(call->operands[i]))
                zeros |= bit(result_of(call));
    }
    return !(run->written & bit(operand)) && !(run->written & ~run->temporary & ~zeros);
}

/* A temporary takes the first place that no later step reads, which keeps the pieces in few cache lines. */
static uint8_t free_place(const tg_fused_kernel *fused_kernel, const call_run *run, int32_t writer,
                          const uint8_t *places) {
    uint64_t read_later = 0;
    uint32_t taken = 0;
    for (int32_t c = writer + 1; c < run->end; c++) read_later |= operands_of(&fused_kernel->calls[c]);
    for (int32_t c = run->begin; c < writer; c++) {
        const int32_t result = result_of(&fused_kernel->calls[c]);
        if (read_later & bit(result)) taken |= 1U << places[result];
    }
    return (uint8_t)(TG_MAP_MOST_OPERANDS + __builtin_ctz(~(taken >> TG_MAP_MOST_OPERANDS)));
}

static void write_steps(const tg_fused_kernel *fused_kernel, const call_run *run, uint8_t *places,
                        tg_fused_map_arguments *arguments) {
    const tg_row_wise_call *about = fused_kernel->row_wise + run->begin;
    for (int32_t c = run->begin; c < run->end; c++) {
        const tg_call *call = &fused_kernel->calls[c];
        const int32_t index = arguments->step_count++;
        tg_map_step *step = &arguments->steps[index];
        if (run->temporary & bit(result_of(call)))
            places[result_of(call)] = free_place(fused_kernel, run, c, places);
        step->kernel = tg_fusible_index(about[index].kernel);
        for (int32_t i = 0; i < call->operand_count; i++) step->places[i] = places[call->operands[i]];
        if (about[index].argument_bytes == sizeof step->constants)
            memcpy(&step->constants, call->arguments, sizeof step->constants);
        if (about[index].operations > about[arguments->costliest_step].operations)
            arguments->costliest_step = index;
    }
}

/* As in "apply_norm+silu". */
static const char *name_of(const tg_fused_kernel *fused_kernel, const call_run *run, tg_heap *heap) {
    char name[LONGEST_NAME] = "";
    for (int32_t c = run->begin; c < run->end; c++)
        snprintf(name + strlen(name), sizeof name - strlen(name), "%s%s", c > run->begin ? "+" : "",
                 fused_kernel->calls[c].name);
    return tg_heap_copy(heap, name, strlen(name) + 1);
}

/* The run's call takes the place of its first. */
static tg_status fuse_run(const tg_compiler *compiler, tg_heap *heap, tg_fused_kernel *fused_kernel,
                          const call_run *run) {
    const int32_t last = result_of(&fused_kernel->calls[run->end - 1]);
    tg_call call = {.name = name_of(fused_kernel, run, heap),
                    .function = tg_kernel_function(&tg_kernel_fused_map, compiler->out->isa)};
    tg_row_wise_call about = {.node = fused_kernel->row_wise[run->end - 1].node};
    tg_fused_map_arguments arguments = {0};
    uint8_t places[TG_MAX_OPERANDS] = {0};
    /* A call's result is the newest of the vertex's operands, so the last one's comes last. */
    for (int32_t i = 0; i <= last; i++) {
        if (!(run->used & ~run->temporary & bit(i))) continue;
        const tg_operand *operand = &fused_kernel->operands[i];
        const int32_t place = call.operand_count++;
        call.operands[place] = (int8_t)i;
        places[i] = (uint8_t)place;
        if (run->written & bit(i)) about.written |= 1U << place;
        if (keeps_zeros(fused_kernel, run, i)) about.keeps_zeros |= 1U << place;
        if (operand->tensor != TG_NONE &&
            tg_cover_equal(&operand->cover, &fused_kernel->operands[last].cover))
            arguments.prefetched |= 1U << place;
    }
    arguments.operand_count = call.operand_count;
    write_steps(fused_kernel, run, places, &arguments);
    call.arguments = tg_heap_copy(heap, &arguments, sizeof arguments);
    fused_kernel->calls[run->begin] = call;
    fused_kernel->row_wise[run->begin] = about;
    for (int32_t from = run->end, to = run->begin + 1; from < fused_kernel->call_count; from++, to++) {
        fused_kernel->calls[to] = fused_kernel->calls[from];
        fused_kernel->row_wise[to] = fused_kernel->row_wise[from];
    }
    fused_kernel->call_count -= run->end - run->begin - 1;
    return call.name && call.arguments ? TG_OK : TG_NO_MEMORY;
}

static void drop_operand(tg_fused_kernel *fused_kernel, int32_t dropped) {
    fused_kernel->operand_count--;
    fused_kernel->anchor_operand_count -= dropped < fused_kernel->anchor_operand_count;
    for (int32_t i = dropped; i < fused_kernel->operand_count; i++) {
        fused_kernel->operands[i] = fused_kernel->operands[i + 1];
        fused_kernel->values[i] = fused_kernel->values[i + 1];
        fused_kernel->is_converted[i] = fused_kernel->is_converted[i + 1];
    }
    for (int32_t i = 0; i < fused_kernel->operand_count; i++) {
        uint64_t *bits = &fused_kernel->operands[i].may_overwrite;
        *bits = (*bits & (bit(dropped) - 1)) | (*bits >> (dropped + 1) << dropped);
    }
    for (tg_call *call = fused_kernel->calls; call < fused_kernel->calls + fused_kernel->call_count; call++)
        for (int32_t i = 0; i < call->operand_count; i++)
            if (call->operands[i] > dropped) call->operands[i]--;
}

tg_status tg_fuse_maps(const tg_compiler *compiler, tg_heap *heap, tg_fused_kernel *fused_kernel) {
    for (int32_t c = 0; c < fused_kernel->call_count; c++) {
        const call_run run = longest_run(compiler, fused_kernel, c);
        if (run.end - run.begin < 2) continue;
        TG_TRY(fuse_run(compiler, heap, fused_kernel, &run));
        for (int32_t i = fused_kernel->operand_count - 1; i >= 0; i--)
            if (run.temporary & bit(i)) drop_operand(fused_kernel, i);
    }
    return TG_OK;
}
