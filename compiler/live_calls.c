#include "compiler/live_calls.h"

#include "kernels/live_rows.h"

/* With less, looking for dead rows costs about what it could save. */
enum { SHORTEST_ROW = 64, FEWEST_ELEMENTS = 1 << 14 };

static int32_t add_mask(const tg_compiler *compiler, tg_fused_kernel *fused_kernel, tg_value mask) {
    const tg_cover whole = tg_cover_whole(tg_graph_shape(compiler->graph, mask));
    for (int32_t i = 0; i < fused_kernel->operand_count; i++)
        if (fused_kernel->values[i] == mask && tg_cover_equal(&fused_kernel->operands[i].cover, &whole) &&
            fused_kernel->operands[i].type == TG_F32)
            return i;
    if (fused_kernel->operand_count == TG_MAX_OPERANDS) return TG_NONE;
    fused_kernel->operands[fused_kernel->operand_count] = (tg_operand){
        .tensor = tg_tensor_of(compiler, mask), .type = TG_F32, .access = TG_ACCESS_READ, .cover = whole};
    fused_kernel->values[fused_kernel->operand_count] = mask;
    return fused_kernel->operand_count++;
}

static bool guide_by_mask(const tg_compiler *compiler, tg_fused_kernel *fused_kernel, const tg_node *node,
                          const tg_shape *shape, tg_call *call, tg_live_rows_arguments *arguments) {
    const tg_value result = node->outputs[0];
    if (result >= compiler->masked_value_count || compiler->row_mask_of[result] == TG_NO_VALUE) return false;
    const tg_value mask = tg_graph_storage(compiler->graph, compiler->row_mask_of[result]);
    const tg_value_info *info = tg_graph_info(compiler->graph, mask);
    const int32_t tensor = tg_tensor_of(compiler, mask);
    if (tensor == TG_NONE || compiler->program->tensors.items[tensor].type != TG_F32 ||
        info->stage != node->stage ||
        tg_shape_count(&info->shape) != tg_shape_product(shape, 0, shape->rank - 1))
        return false;
    const int32_t operand = add_mask(compiler, fused_kernel, mask);
    if (operand == TG_NONE) return false;
    for (int d = 0; d < shape->rank - 1; d++)
        arguments->rows_apart[d] = tg_shape_product(shape, d + 1, shape->rank - 1);
    arguments->guide = call->operand_count;
    call->operands[call->operand_count++] = (int8_t)operand;
    return true;
}

static bool guide_by_gradient(const tg_compiler *compiler, const tg_fused_kernel *fused_kernel,
                              uint32_t keeps_zeros, const tg_cover *result, const tg_call *call,
                              tg_live_rows_arguments *arguments) {
    for (int32_t i = 0; i < call->operand_count; i++) {
        if (!(keeps_zeros >> i & 1U)) continue;
        const tg_operand *operand = &fused_kernel->operands[call->operands[i]];
        const tg_node *producer =
            tg_graph_info(compiler->graph, fused_kernel->values[call->operands[i]])->producer;
        arguments->guide = i;
        if (producer && producer->phase == TG_PHASE_INPUT_GRADIENT && operand->type == TG_F32 &&
            tg_cover_equal(&operand->cover, result))
            return true;
    }
    return false;
}

static uint8_t shared_dimensions(const tg_cover *cover, const tg_cover *result) {
    uint8_t dimensions = 0;
    for (int d = 0; d < cover->shape.rank && d < result->shape.rank - 1; d++)
        if (cover->shape.size[d] == result->shape.size[d] && cover->reach[d].kind == result->reach[d].kind &&
            cover->reach[d].axis == result->reach[d].axis)
            dimensions |= (uint8_t)(1U << d);
    return dimensions;
}

static tg_status skip_in_call(const tg_compiler *compiler, tg_fused_kernel *fused_kernel, int32_t index) {
    const tg_row_wise_call *about = &fused_kernel->row_wise[index];
    const tg_node *node = about->node;
    tg_call *call = &fused_kernel->calls[index];
    if (!node || node->op->updates || node->loop || call->operand_count > TG_LIVE_ROWS_MOST_OPERANDS)
        return TG_OK;
    const tg_cover *result = &fused_kernel->operands[call->operands[call->operand_count - 1]].cover;
    const tg_shape *shape = &result->shape;
    if (shape->rank < 2 || shape->size[shape->rank - 1] < SHORTEST_ROW ||
        tg_shape_count(shape) < FEWEST_ELEMENTS)
        return TG_OK;

    tg_live_rows_arguments arguments = {call->function, call->arguments, call->operand_count,
                                        .written = about->written};
    for (int32_t i = 0; i < call->operand_count; i++)
        if (call->operands[i] != TG_NONE)
            arguments.follows[i] =
                shared_dimensions(&fused_kernel->operands[call->operands[i]].cover, result);
    const bool is_guided =
        node->phase == TG_PHASE_FORWARD
            ? guide_by_mask(compiler, fused_kernel, node, shape, call, &arguments)
            : node->phase == TG_PHASE_INPUT_GRADIENT &&
                  guide_by_gradient(compiler, fused_kernel, about->keeps_zeros, result, call, &arguments);
    if (!is_guided) return TG_OK;
    call->function = tg_kernel_function(&tg_kernel_live_rows, compiler->out->isa);
    call->arguments = tg_heap_copy(&compiler->program->heap, &arguments, sizeof arguments);
    return call->arguments ? TG_OK : TG_NO_MEMORY;
}

tg_status tg_skip_dead_rows(const tg_compiler *compiler, tg_fused_kernel *fused_kernel) {
    for (int32_t c = 0; compiler->target->is_host && c < fused_kernel->call_count; c++)
        TG_TRY(skip_in_call(compiler, fused_kernel, c));
    return TG_OK;
}
