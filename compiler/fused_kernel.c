#include "compiler/fused_kernel.h"

#include "base/number.h"
#include "compiler/chain.h"
#include "compiler/fused_maps.h"
#include "kernels/matmul.h"
#include "kernels/pointwise.h"
#include "kernels/rounding.h"

typedef struct writer {
    const tg_compiler *compiler;
    tg_heap *heap;
    tg_fused_kernel *fused_kernel;
} writer;

static int add_operand(tg_fused_kernel *fused_kernel, const tg_tiled *tiled, tg_value value, int32_t tensor,
                       tg_dtype type) {
    fused_kernel->operands[fused_kernel->operand_count] = (tg_operand){.tensor = tensor,
                                                                       .type = type,
                                                                       .access = tiled->access,
                                                                       .cover = tiled->cover,
                                                                       .hidden_rank = tiled->hidden_rank};
    fused_kernel->values[fused_kernel->operand_count] = value;
    fused_kernel->is_converted[fused_kernel->operand_count] = false;
    return fused_kernel->operand_count++;
}

/* A call that no node stands for. The third operand may be TG_NONE. */
static tg_call *add_own_call(writer *self, const tg_kernel *kernel, int first, int second, int third) {
    tg_fused_kernel *fused_kernel = self->fused_kernel;
    fused_kernel->row_wise[fused_kernel->call_count] = (tg_row_wise_call){0};
    tg_call *call = &fused_kernel->calls[fused_kernel->call_count++];
    *call = (tg_call){.name = kernel->name,
                      .function = tg_kernel_function(kernel, self->compiler->out->isa),
                      .operand_count = third == TG_NONE ? 2 : 3,
                      .operands = {(int8_t)first, (int8_t)second, (int8_t)third}};
    return call;
}

static void add_conversion(writer *self, int from, int to) {
    tg_fused_kernel *fused_kernel = self->fused_kernel;
    add_own_call(self, &tg_kernel_convert, from, to, TG_NONE);
    fused_kernel->is_converted[to] = true;
    for (int32_t i = 0; i < fused_kernel->operand_count; i++)
        fused_kernel->operands[i].may_overwrite &= ~(UINT64_C(1) << from);
}

static tg_dtype stored_type(const tg_compiler *compiler, tg_value value) {
    int32_t tensor = tg_tensor_of(compiler, value);
    return tensor == TG_NONE ? tg_graph_type(compiler->graph, value)
                             : compiler->program->tensors.items[tensor].type;
}

/* The type in which a kernel gets the real values that the graph calls f32. One that takes half precision may
 * have them narrow, if they all are. */
static tg_dtype type_of_reals(const tg_compiler *compiler, const tg_tiling *tiling) {
    if (!tiling->takes_half) return TG_F32;
    for (int i = 0; i < tiling->operand_count; i++) {
        tg_value value = tiling->operands[i].value;
        if (value != TG_NO_VALUE && tg_graph_type(compiler->graph, value) == TG_F32 &&
            stored_type(compiler, value) != compiler->options->precision)
            return TG_F32;
    }
    return compiler->options->precision;
}

static int operand_to_read(writer *self, const tg_tiled *tiled, tg_value value, tg_dtype type) {
    tg_fused_kernel *fused_kernel = self->fused_kernel;
    int source = TG_NONE;
    for (int i = 0; i < fused_kernel->operand_count; i++) {
        if (fused_kernel->values[i] != value ||
            !tg_cover_equal(&fused_kernel->operands[i].cover, &tiled->cover))
            continue;
        if (fused_kernel->operands[i].type != type) {
            source = i;
            continue;
        }
        if (tiled->access == TG_ACCESS_UPDATE) fused_kernel->operands[i].access = TG_ACCESS_UPDATE;
        return i;
    }
    if (source == TG_NONE)
        source = add_operand(fused_kernel, tiled, value, tg_tensor_of(self->compiler, value),
                             stored_type(self->compiler, value));
    if (fused_kernel->operands[source].type == type) return source;
    int converted = add_operand(fused_kernel, tiled, value, TG_NONE, type);
    add_conversion(self, source, converted);
    return converted;
}

/* Lets the newest call's results overwrite the blocks that the vertex has done with, and keeps every result
 * off those that this call reads. Each element is then read and written by one vertex alone. */
static void note_overwrites(tg_fused_kernel *fused_kernel, int32_t first_new, bool works_in_place) {
    const tg_call *call = &fused_kernel->calls[fused_kernel->call_count - 1];
    uint64_t used = 0;
    for (int32_t i = 0; i < call->operand_count; i++)
        if (call->operands[i] != TG_NONE) used |= UINT64_C(1) << call->operands[i];
    for (int32_t w = 0; w < fused_kernel->operand_count; w++) {
        tg_operand *result = &fused_kernel->operands[w];
        if (result->access != TG_ACCESS_WRITE || result->tensor == TG_NONE) continue;
        for (int32_t i = 0; w >= first_new && i < fused_kernel->operand_count; i++) {
            const tg_operand *input = &fused_kernel->operands[i];
            if (input->access == TG_ACCESS_READ && input->tensor != TG_NONE && input->type == result->type &&
                tg_cover_equal(&input->cover, &result->cover))
                result->may_overwrite |= UINT64_C(1) << i;
        }
        if (w < first_new || !works_in_place) result->may_overwrite &= ~used;
    }
}

/* Takes a block that a call has changed back into the narrow tensor that it was widened from. */
static tg_status add_rounding(writer *self, const tg_tiled *tiled, int widened) {
    const tg_compiler *compiler = self->compiler;
    const tg_value value = tg_graph_storage(compiler->graph, tiled->value);
    const tg_rounding *rounding = &compiler->roundings[value];
    const int stored = operand_to_read(self, tiled, value, stored_type(compiler, value));
    const tg_tiled state = {rounding->random_state, TG_ACCESS_READ, .cover = tg_cover_whole(&TG_SHAPE(2))};
    const tg_rounding_arguments arguments = {rounding->key, tiled->cover.shape,
                                             rounding->is_per_replica ? compiler->options->replicas : 0};
    tg_call *call = add_own_call(self, &tg_kernel_round_stochastically, widened,
                                 operand_to_read(self, &state, state.value, TG_I64), stored);
    call->arguments = tg_heap_copy(self->heap, &arguments, sizeof arguments);
    return call->arguments ? TG_OK : TG_NO_MEMORY;
}

/* The newest call and its conversions become the body of a loop over slices. The first slice writes the
 * result, and each later one a block that is added to it. */
static void repeat_over_slices(writer *self, const tg_tiling *tiling) {
    tg_fused_kernel *fused_kernel = self->fused_kernel;
    for (int32_t c = 0; c < fused_kernel->call_count; c++) fused_kernel->calls[c].time = TG_IN_EVERY_SLICE;
    tg_call *first = &fused_kernel->calls[fused_kernel->call_count - 1];
    int written = 0;
    while (tiling->operands[written].value == TG_NO_VALUE ||
           tiling->operands[written].access != TG_ACCESS_WRITE)
        written++;
    const int sum = (uint8_t)first->operands[written];
    const int term = add_operand(fused_kernel, &tiling->operands[written], TG_NO_VALUE, TG_NONE, TG_F32);
    tg_call *later = add_own_call(self, tiling->kernel, 0, 0, 0);
    *later = *first;
    later->operands[written] = (int8_t)term;
    first->time = TG_IN_FIRST_SLICE;
    later->time = add_own_call(self, &tg_kernel_add, sum, term, sum)->time = TG_IN_LATER_SLICES;
    fused_kernel->operands[sum].may_overwrite = 0;
}

bool tg_can_serialize(const tg_tiling *anchor, int32_t axis) {
    int written = 0;
    for (const tg_tiled *operand = anchor->operands; operand < anchor->operands + anchor->operand_count;
         operand++) {
        if (operand->value == TG_NO_VALUE) continue;
        if (!tg_cover_can_be_sliced(&operand->cover, &anchor->grid, axis)) return false;
        if (operand->access == TG_ACCESS_READ) continue;
        if (operand->access == TG_ACCESS_UPDATE || operand->combine ||
            tg_cover_follows(&operand->cover, axis) ||
            !tg_dtype_is_float(tg_graph_type(anchor->graph, operand->value)))
            return false;
        written++;
    }
    return written == 1 && !anchor->takes_half && tg_axis_units(&anchor->grid.axes[axis]) > 1;
}

static tg_status add_call(writer *self, const tg_tiling *tiling, bool is_serial) {
    const tg_compiler *compiler = self->compiler;
    tg_fused_kernel *fused_kernel = self->fused_kernel;
    tg_call call = {tiling->kernel->name, tg_kernel_function(tiling->kernel, compiler->out->isa),
                    tg_heap_copy(self->heap, tiling->arguments, tiling->argument_bytes),
                    tiling->operand_count, .time = TG_AFTER_SLICES};
    if (!call.arguments) return TG_NO_MEMORY;
    if (tiling->argument_bytes == 0) call.arguments = NULL;
    tg_dtype reals = type_of_reals(compiler, tiling);
    const int32_t first_new = fused_kernel->operand_count;
    uint32_t written = 0;
    for (int i = 0; i < tiling->operand_count; i++) {
        const tg_tiled *tiled = &tiling->operands[i];
        call.operands[i] = TG_NONE;
        if (tiled->value == TG_NO_VALUE) continue;
        written |= (uint32_t)(tiled->access == TG_ACCESS_WRITE) << i;
        tg_value value = tg_graph_storage(compiler->graph, tiled->value);
        tg_dtype type = tg_graph_type(compiler->graph, value);
        if (type == TG_F32 || (tg_dtype_is_half(type) && !tiling->takes_half)) type = reals;
        const bool is_summed = is_serial && tiled->access == TG_ACCESS_WRITE;
        if (!is_summed && tiled->takes >> stored_type(compiler, value) & 1U)
            type = stored_type(compiler, value);
        int32_t tensor = stored_type(compiler, value) == type ? tg_tensor_of(compiler, value) : TG_NONE;
        call.operands[i] =
            (int8_t)(tiled->access == TG_ACCESS_WRITE ? add_operand(fused_kernel, tiled, value, tensor, type)
                                                      : operand_to_read(self, tiled, value, type));
    }
    const tg_node *node = tiling->node;
    const bool is_row_wise = node && (node->op->is_pointwise || node->op->is_row_wise);
    fused_kernel->row_wise[fused_kernel->call_count] =
        (tg_row_wise_call){is_row_wise ? node : NULL,    tiling->kernel,      tiling->argument_bytes,
                           tiling->operations_per_point, tiling->keeps_zeros, written};
    fused_kernel->calls[fused_kernel->call_count++] = call;
    note_overwrites(fused_kernel, first_new, tiling->works_in_place);
    if (is_serial) repeat_over_slices(self, tiling);
    for (int i = 0; i < tiling->operand_count; i++) {
        const tg_tiled *tiled = &tiling->operands[i];
        if (tiled->value == TG_NO_VALUE || tiled->access == TG_ACCESS_READ) continue;
        int32_t tensor = tg_tensor_of(compiler, tiled->value);
        if (tensor == fused_kernel->operands[call.operands[i]].tensor) continue;
        if (tiled->access == TG_ACCESS_WRITE)
            add_conversion(
                self, call.operands[i],
                add_operand(fused_kernel, tiled, tiled->value, tensor, stored_type(compiler, tiled->value)));
        else if (compiler->roundings[tg_graph_storage(compiler->graph, tiled->value)].is_narrow)
            TG_TRY(add_rounding(self, tiled, call.operands[i]));
    }
    return TG_OK;
}

/* The parts of an epilogue, in the order in which a kernel applies them. */
typedef enum epilogue_part { NO_PART, BIAS, RESIDUAL, RELU, GATE } epilogue_part;

static epilogue_part part_for(tg_fusion fusion, int chain_input, const tg_tiled *other, const tg_shape *chain,
                              epilogue_part last) {
    if (fusion == TG_FUSES_AS_RELU) return RELU;
    if (fusion == TG_FUSES_AS_CALL || chain->rank == 0) return NO_PART;
    const tg_shape *shape = &other->cover.shape;
    bool is_whole = tg_shape_equal(shape, chain);
    if (fusion == TG_FUSES_AS_GATE) return is_whole && chain_input == 0 ? GATE : NO_PART;
    int64_t columns = chain->size[chain->rank - 1];
    if (last == NO_PART && shape->size[shape->rank - 1] == columns && tg_shape_count(shape) == columns)
        return BIAS;
    return is_whole ? RESIDUAL : NO_PART;
}

static void describe_follower(const tg_compiler *compiler, const tg_node *node, const tg_cover *chain,
                              tg_tiling *out) {
    tg_tiling_describe(compiler->graph, node, compiler->target, out);
    if (node->op->is_pointwise) tg_tiling_follow_chain(out, chain);
}

/* Moves leading followers into the anchor's epilogue. Returns the number of the first node that is left. */
static int32_t absorb(const tg_compiler *compiler, const tg_cluster *cluster, tg_tiling *anchor,
                      tg_tiled *result) {
    const tg_graph *graph = compiler->graph;
    tg_tiled *epilogue = &anchor->operands[anchor->operand_count - TG_EPILOGUE_OPERANDS];
    epilogue_part last = NO_PART;
    int32_t n = 1;
    for (; n < cluster->node_count && compiler->reads[result->value] == 1; n++) {
        const tg_node *node = cluster->nodes[n];
        if (node->op->fusion == TG_FUSES_AS_CALL ||
            !tg_dtype_is_float(tg_graph_type(graph, node->outputs[0])))
            break;
        int chain_input = tg_graph_storage(graph, node->inputs[0]) != result->value;
        if (chain_input == node->input_count ||
            tg_graph_storage(graph, node->inputs[chain_input]) != result->value)
            break;
        tg_tiling follower;
        describe_follower(compiler, node, &result->cover, &follower);
        const tg_tiled *other = &follower.operands[!chain_input];
        epilogue_part part = part_for(node->op->fusion, chain_input, other, &result->cover.shape, last);
        if (part <= last) break;
        if (part == RELU) {
            anchor->arguments[anchor->relu_offset] = true;
        } else if (part == BIAS) {
            epilogue[TG_EPILOGUE_BIAS] = *other;
        } else {
            tg_tiled *whole = &epilogue[part == RESIDUAL ? TG_EPILOGUE_RESIDUAL : TG_EPILOGUE_GATE];
            *whole = *other;
            whole->takes = anchor->epilogue_takes;
        }
        last = part;
        result->value = node->outputs[0];
    }
    return n;
}

/* Shows the anchor's call the tensors that the later calls will go through. */
static void announce_upcoming(tg_fused_kernel *fused_kernel) {
    const tg_tiling *anchor = fused_kernel->anchor;
    if (!anchor->first_upcoming) return;
    const tg_tiled *result = anchor->operands;
    while (result->value == TG_NO_VALUE || result->access != TG_ACCESS_WRITE) result++;
    tg_call *call = fused_kernel->calls;
    while (call->name != anchor->kernel->name) call++;
    call->operand_count = (int32_t)tg_min(call->operand_count, anchor->first_upcoming);
    for (int32_t i = fused_kernel->anchor_operand_count; i < fused_kernel->operand_count; i++) {
        const tg_operand *operand = &fused_kernel->operands[i];
        if (operand->tensor == TG_NONE || operand->type != TG_F32 ||
            !tg_cover_equal(&operand->cover, &result->cover) ||
            call->operand_count == anchor->first_upcoming + TG_MOST_UPCOMING)
            continue;
        while (call->operand_count < anchor->first_upcoming) call->operands[call->operand_count++] = TG_NONE;
        call->operands[call->operand_count++] = (int8_t)i;
    }
}

tg_status tg_fused_kernel_write(const tg_compiler *compiler, const tg_tiling *anchor, int32_t serial_axis,
                                const tg_cluster *cluster, tg_heap *heap, tg_fused_kernel *out_fused_kernel) {
    tg_fused_kernel *fused_kernel = out_fused_kernel;
    writer self = {compiler, heap, fused_kernel};
    fused_kernel->anchor = anchor;
    fused_kernel->operand_count = fused_kernel->call_count = 0;
    fused_kernel->chain_operations = 0;
    fused_kernel->serial_axis = serial_axis;
    const tg_tiled *chain =
        cluster && cluster->node_count > 1 ? tg_tiling_writer_of(anchor, cluster->chain) : NULL;
    fused_kernel->chain = chain ? &chain->cover : NULL;

    tg_tiling tiling = *anchor;
    int32_t next = chain && anchor->has_epilogue && serial_axis == TG_NONE
                       ? absorb(compiler, cluster, &tiling, &tiling.operands[chain - anchor->operands])
                       : 1;
    /* Followers start from a result that has not been rounded. */
    if (chain && next < cluster->node_count) tiling.operands[chain - anchor->operands].takes = 0;
    TG_TRY(add_call(&self, &tiling, serial_axis != TG_NONE));
    fused_kernel->anchor_operand_count = fused_kernel->operand_count;
    fused_kernel->is_half = compiler->options->precision != TG_F32;
    for (int32_t i = 0; i < fused_kernel->operand_count; i++)
        fused_kernel->is_half |= tg_dtype_is_half(fused_kernel->operands[i].type);
    for (; chain && next < cluster->node_count; next++) {
        describe_follower(compiler, cluster->nodes[next], &chain->cover, &tiling);
        fused_kernel->chain_operations += tiling.operations_per_point;
        TG_TRY(add_call(&self, &tiling, false));
    }
    TG_TRY(tg_fuse_maps(compiler, heap, fused_kernel));
    announce_upcoming(fused_kernel);
    return TG_OK;
}

bool tg_fused_kernel_has_room(const tg_fused_kernel *fused_kernel, const tg_tiling *tiling) {
    return fused_kernel->operand_count + 2 * tiling->operand_count <= TG_MAX_OPERANDS &&
           fused_kernel->call_count + 1 + tiling->operand_count <= TG_MAX_CALLS;
}

tg_status tg_fused_kernel_add(const tg_compiler *compiler, const tg_tiling *tiling, tg_heap *heap,
                              tg_fused_kernel *fused_kernel) {
    TG_TRY(add_call(&(writer){compiler, heap, fused_kernel}, tiling, false));
    announce_upcoming(fused_kernel);
    return TG_OK;
}
