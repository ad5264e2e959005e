/* Instructions: each cluster's compute sets, transfers or host call, and the reads and writes of streams,
 * listed by where they run. */
#include "compiler/passes.h"
#include "graph/ops/control.h"
#include "graph/ops/transfer.h"

static bool is_per_micro_batch(tg_phase phase) {
    return phase != TG_PHASE_BEGIN && phase < TG_PHASE_UPDATE;
}

static tg_status add_instruction(tg_compiler *compiler, int32_t stage, tg_phase phase,
                                 tg_instruction instruction) {
    tg_instruction_list *list = is_per_micro_batch(phase) ? &compiler->stage_instructions[stage]
                                : phase == TG_PHASE_BEGIN ? &compiler->begin_instructions
                                                          : &compiler->update_instructions;
    tg_phase_instruction entry = {.phase = phase};
    TG_TRY(tg_program_add_instruction(compiler->program, &instruction, &entry.instruction));
    return TG_PUSH(*list, entry);
}

static tg_status add_transfer(tg_compiler *compiler, const tg_node *node) {
    tg_program *program = compiler->program;
    const tg_transfer_attributes *attributes = node->attributes;
    tg_instruction send = {TG_INSTRUCTION_SEND, .tensor = tg_tensor_of(compiler, node->inputs[0]),
                           .channel = program->channels.count};
    tg_instruction receive = {TG_INSTRUCTION_RECEIVE, .channel = send.channel};
    receive.tensor = tg_tensor_of(compiler, node->output_count ? node->outputs[0] : node->inputs[1]);
    const tg_tensor *from = &program->tensors.items[send.tensor];
    tg_channel channel = {attributes->route,
                          from->device,
                          program->tensors.items[receive.tensor].device,
                          from->type,
                          attributes->piece,
                          is_per_micro_batch(node->phase) ? compiler->out->micro_batch_count : 1,
                          .axis = attributes->axis};
    TG_TRY(TG_PUSH(program->channels, channel));
    if (channel.route != TG_ROUTE_DIRECT)
        return add_instruction(compiler, node->stage, node->phase,
                               (tg_instruction){TG_INSTRUCTION_COLLECTIVE, .tensor = send.tensor,
                                                .destination = receive.tensor, .channel = send.channel});
    TG_TRY(
        add_instruction(compiler, tg_graph_info(compiler->graph, node->inputs[0])->stage, node->phase, send));
    return add_instruction(compiler, node->stage, node->phase, receive);
}

static tg_status stream_values(tg_compiler *compiler, const tg_node *node, tg_instruction_kind kind,
                               const tg_value *values, int count) {
    for (int i = 0; i < count; i++) {
        tg_instruction instruction = {kind, .tensor = tg_tensor_of(compiler, values[i])};
        instruction.stream = tg_port_add(compiler, TG_PORT_HOST_CALL, i, node->layer, values[i]);
        TG_TRY(compiler->graph->status);
        TG_TRY(add_instruction(compiler, node->stage, node->phase, instruction));
    }
    return TG_OK;
}

static tg_status add_host_call(tg_compiler *compiler, const tg_node *node) {
    tg_host_site site = {node, compiler->out->ports.count, compiler->request->context};
    tg_instruction call = {TG_INSTRUCTION_HOST_CALL, .function = compiler->request->call_host,
                           .context = tg_heap_copy(&compiler->program->heap, &site, sizeof site)};
    if (!call.context) return TG_NO_MEMORY;
    TG_TRY(stream_values(compiler, node, TG_INSTRUCTION_WRITE_STREAM, node->inputs, node->input_count));
    TG_TRY(add_instruction(compiler, node->stage, node->phase, call));
    return stream_values(compiler, node, TG_INSTRUCTION_READ_STREAM, node->outputs, node->output_count);
}

/* The instructions of loops' bodies, which wait for their loops' ends. What lies among them and is in no loop
 * does not depend on them, and so comes first. */
typedef struct waiting_instruction {
    int32_t instruction;
    tg_value running;
} waiting_instruction;
typedef TG_LIST(waiting_instruction) waiting_list;

static tg_status add_guarded(tg_compiler *compiler, waiting_list *waiting, const tg_node *node,
                             tg_value guard, tg_instruction instruction) {
    waiting_instruction entry = {.running = tg_loop_around(compiler->graph, guard)};
    if (entry.running == TG_NO_VALUE) return add_instruction(compiler, node->stage, node->phase, instruction);
    TG_TRY(tg_program_add_instruction(compiler->program, &instruction, &entry.instruction));
    return TG_PUSH(*waiting, entry);
}

/* For the last node of a loop's body. */
static tg_status add_while(tg_compiler *compiler, waiting_list *waiting, const tg_node *node) {
    const tg_graph *graph = compiler->graph;
    int32_t *children = tg_compiler_table(compiler, waiting->count);
    if (!children) return TG_NO_MEMORY;
    tg_instruction sequence = {TG_INSTRUCTION_SEQUENCE, children, .tensor = TG_NONE};
    int32_t parts[2] = {TG_NONE, TG_NONE}, kept = 0;
    TG_TRY(tg_program_add_instruction(compiler->program, &sequence, &parts[0]));
    for (const waiting_instruction *entry = waiting->items; entry != TG_END(*waiting); entry++) {
        if (entry->running == node->guard)
            children[sequence.child_count++] = entry->instruction;
        else
            waiting->items[kept++] = *entry;
    }
    waiting->count = kept;
    TG_TRY(tg_program_add_instruction(compiler->program, &sequence, &parts[1]));
    const bool may_be_endless =
        node->phase == TG_PHASE_FORWARD && tg_loop_trips(graph, node->guard)->may_be_endless;
    return add_guarded(compiler, waiting, node, tg_graph_guard_of(graph, node->guard),
                       (tg_instruction){TG_INSTRUCTION_WHILE, parts, 2,
                                        .tensor = tg_tensor_of(compiler, node->guard),
                                        .may_be_endless = may_be_endless});
}

static tg_status add_cluster(tg_compiler *compiler, waiting_list *waiting, const tg_cluster *cluster) {
    const tg_node *node = cluster->nodes[0];
    if (node->op->is_transfer) return add_transfer(compiler, node);
    if (node->op->runs_on_host) return add_host_call(compiler, node);
    if (!node->op->tile)
        return tg_fail(TG_FAILED, "layer %s: %s has no tiling rule", node->layer, node->op->name);
    for (int32_t s = 0; s < cluster->set_count; s++)
        TG_TRY(add_guarded(compiler, waiting, node, node->guard,
                           (tg_instruction){TG_INSTRUCTION_COMPUTE, .set = cluster->first_set + s}));
    return node->op == &tg_op_repeat ? add_while(compiler, waiting, node) : TG_OK;
}

/* Of the clusters from *index on that are of one recurrent layer's loop, after which it leaves *index. */
static tg_status add_for(tg_compiler *compiler, waiting_list *waiting, int32_t *index) {
    const tg_cluster *clusters = compiler->clusters.items;
    const tg_node *node = clusters[*index].nodes[0];
    int32_t first_set = clusters[*index].first_set;
    tg_instruction loop = {TG_INSTRUCTION_FOR, .tensor = TG_NONE};
    for (; *index < compiler->clusters.count && clusters[*index].nodes[0]->loop == node->loop; ++*index) {
        loop.child_count += clusters[*index].set_count;
        loop.count = clusters[*index].nodes[0]->trip_count;
    }
    int32_t *children = tg_compiler_table(compiler, loop.child_count);
    if (!children) return TG_NO_MEMORY;
    for (int32_t c = 0; c < loop.child_count; c++)
        TG_TRY(tg_program_add_instruction(compiler->program,
                                          &(tg_instruction){TG_INSTRUCTION_COMPUTE, .set = first_set + c},
                                          &children[c]));
    loop.children = children;
    return add_guarded(compiler, waiting, node, node->loop->guard, loop);
}

static tg_status read_sources(tg_compiler *compiler) {
    for (tg_value v = 0; v < compiler->out->tensor_of.count; v++) {
        const tg_value_info *info = tg_graph_info(compiler->graph, v);
        tg_instruction instruction = {TG_INSTRUCTION_READ_STREAM, .tensor = compiler->out->tensor_of.items[v],
                                      .stream = info->stream, .whole_step = info->role == TG_ROLE_SETTING};
        if (instruction.tensor == TG_NONE || (info->role != TG_ROLE_INPUT && !instruction.whole_step))
            continue;
        tg_port_kind kind = compiler->out->ports.items[info->stream].kind;
        tg_phase phase = kind == TG_PORT_SEED || kind == TG_PORT_OUTPUT_GRADIENT ? TG_PHASE_INPUT_GRADIENT
                                                                                 : TG_PHASE_FORWARD;
        TG_TRY(add_instruction(compiler, info->stage, instruction.whole_step ? TG_PHASE_BEGIN : phase,
                               instruction));
    }
    return TG_OK;
}

static tg_status write_results(tg_compiler *compiler) {
    for (int32_t p = 0; p < compiler->out->ports.count; p++) {
        const tg_port *port = &compiler->out->ports.items[p];
        if (port->result == TG_NONE) continue;
        tg_value value =
            tg_graph_storage(compiler->graph, compiler->graph->results.items[port->result].value);
        const tg_node *producer = tg_graph_info(compiler->graph, value)->producer;
        bool is_late =
            port->kind == TG_PORT_INPUT_GRADIENT || (producer && producer->phase == TG_PHASE_INPUT_GRADIENT);
        tg_phase phase = !tg_port_is_per_micro_batch(port->kind) ? TG_PHASE_UPDATE
                         : is_late                               ? TG_PHASE_INPUT_GRADIENT
                                                                 : TG_PHASE_FORWARD;
        TG_TRY(add_instruction(compiler, tg_graph_info(compiler->graph, value)->stage, phase,
                               (tg_instruction){TG_INSTRUCTION_WRITE_STREAM,
                                                .tensor = tg_tensor_of(compiler, value), .stream = p}));
    }
    return TG_OK;
}

tg_status tg_pass_instructions(tg_compiler *compiler) {
    compiler->stage_instructions =
        TG_HEAP_NEW(&compiler->heap, tg_instruction_list, compiler->out->stage_count);
    if (!compiler->stage_instructions) return TG_NO_MEMORY;
    TG_TRY(read_sources(compiler));
    TG_TEMPORARY waiting_list waiting = {0};
    for (int32_t c = 0; c < compiler->clusters.count;) {
        if (compiler->clusters.items[c].nodes[0]->loop)
            TG_TRY(add_for(compiler, &waiting, &c));
        else
            TG_TRY(add_cluster(compiler, &waiting, &compiler->clusters.items[c++]));
    }
    TG_TRY(write_results(compiler));
    compiler->program->stream_count = compiler->out->ports.count;
    return TG_OK;
}
