/* Turns the tree of instructions into commands. Calls and the trips of a `for` are inlined with their frames,
 * and other loops stay loops. */
#include "base/shape.h"
#include "runtime/engine/communication.h"

static const tg_frame outside_calls = {.first_micro_batch = true};

static tg_status lower(tg_task_graph_builder *builder, int32_t index, const tg_frame *frame);

static tg_status lower_child(tg_task_graph_builder *builder, const tg_instruction *instruction, int32_t child,
                             const tg_frame *frame) {
    return child < instruction->child_count ? lower(builder, instruction->children[child], frame) : TG_OK;
}

/* Ends the line so far, and gives the new command's number. */
static tg_status add_command(tg_task_graph_builder *builder, tg_command_kind kind,
                             const tg_instruction *instruction, const tg_frame *frame, int32_t *out_index) {
    tg_engine *engine = builder->engine;
    TG_TRY(tg_task_graph_builder_end(builder));
    *out_index = engine->commands.count;
    tg_command command = {.kind = kind,
                          .end = *out_index + 1,
                          .instruction = instruction,
                          .frame = frame,
                          .call = tg_task_graph_builder_call(builder)};
    return TG_PUSH(engine->commands, command);
}

static tg_status check_control(const tg_program *program, const tg_instruction *instruction) {
    if (instruction->kind == TG_INSTRUCTION_REPEAT && instruction->tensor == TG_NONE) return TG_OK;
    const tg_tensor *tensor = &program->tensors.items[instruction->tensor];
    if ((!tensor->is_transient || instruction->kind == TG_INSTRUCTION_WHILE) &&
        tg_shape_count(&tensor->shape) > 0)
        return TG_OK;
    return tg_fail(TG_INVALID, "tensor '%s' steers the program, so it must be always live and not empty",
                   tensor->name);
}

/* A while's condition is lowered twice, so that each test follows one graph that includes it. */
static tg_status lower_control(tg_task_graph_builder *builder, tg_command_kind kind,
                               const tg_instruction *instruction, const tg_frame *frame) {
    tg_engine *engine = builder->engine;
    int32_t index = 0;
    TG_TRY(check_control(engine->program, instruction));
    if (kind == TG_COMMAND_WHILE) TG_TRY(lower_child(builder, instruction, 0, frame));
    TG_TRY(add_command(builder, kind, instruction, frame, &index));
    if (kind == TG_COMMAND_WHILE) TG_TRY(lower_child(builder, instruction, 1, frame));
    TG_TRY(lower_child(builder, instruction, 0, frame));
    TG_TRY(tg_task_graph_builder_end(builder));
    engine->commands.items[index].body_end = engine->commands.count;
    if (kind == TG_COMMAND_IF) TG_TRY(lower_child(builder, instruction, 1, frame));
    TG_TRY(tg_task_graph_builder_end(builder));
    engine->commands.items[index].end = engine->commands.count;
    return TG_OK;
}

/* A loop's body holds no message, so other ranks have no part in it. */
static tg_status lower_while(tg_task_graph_builder *builder, const tg_instruction *loop,
                             const tg_frame *frame) {
    if (!tg_storage_has_tensor(&builder->engine->storage, loop->tensor)) return TG_OK;
    builder->open_whiles++;
    const tg_status status = lower_control(builder, TG_COMMAND_WHILE, loop, frame);
    builder->open_whiles--;
    return status;
}

static tg_status lower_call(tg_task_graph_builder *builder, int32_t index) {
    const tg_instruction *instruction = &builder->engine->program->instructions.items[index];
    tg_open_call call;
    tg_task_graph_builder_open_call(builder, index, &call);
    tg_status status = lower_child(builder, instruction, 0, &instruction->frame);
    if (status == TG_OK) status = tg_task_graph_builder_close_call(builder);
    builder->call = call.outer;
    return status;
}

static tg_status lower_for(tg_task_graph_builder *builder, const tg_instruction *loop,
                           const tg_frame *frame) {
    const tg_program *program = builder->engine->program;
    for (int64_t trip = 0; trip < loop->count; trip++) {
        tg_frame *own = tg_heap_copy(&builder->engine->heap, frame, sizeof *frame);
        if (!own) return TG_NO_MEMORY;
        own->trip = trip;
        for (const int32_t *child = loop->children; child < loop->children + loop->child_count; child++)
            if (trip < program->sets.items[program->instructions.items[*child].set].trip_count)
                TG_TRY(tg_task_graph_builder_add(builder, *child, own));
    }
    return TG_OK;
}

static bool is_deferred(const tg_engine *engine, const tg_instruction *collective) {
    return tg_gather_is_deferred(&engine->deferred_gathers, collective->destination) &&
           engine->program->tensors.items[collective->tensor].is_view;
}

static tg_status lower(tg_task_graph_builder *builder, int32_t index, const tg_frame *frame) {
    const tg_instruction *instruction = &builder->engine->program->instructions.items[index];
    const tg_deferred_gathers *gathers = &builder->engine->deferred_gathers;
    if (gathers->count > 0 && index == gathers->place) TG_TRY(tg_add_deferred_gathers(builder, frame));
    if (instruction->is_barrier) TG_TRY(tg_task_graph_builder_end(builder));
    switch (instruction->kind) {
    case TG_INSTRUCTION_SEQUENCE:

        for (int32_t child = 0; child < instruction->child_count; child++)
            TG_TRY(lower_child(builder, instruction, child, frame));
        return TG_OK;
    case TG_INSTRUCTION_CALL:
        return lower_call(builder, index);
    case TG_INSTRUCTION_FOR:
        return lower_for(builder, instruction, frame);
    case TG_INSTRUCTION_HOST_CALL:
        return add_command(builder, TG_COMMAND_HOST_CALL, instruction, frame, &index);
    case TG_INSTRUCTION_REPEAT:
        return lower_control(builder, TG_COMMAND_REPEAT, instruction, frame);
    case TG_INSTRUCTION_IF:
        return lower_control(builder, TG_COMMAND_IF, instruction, frame);
    case TG_INSTRUCTION_WHILE:
        return lower_while(builder, instruction, frame);
    case TG_INSTRUCTION_COLLECTIVE:
        return is_deferred(builder->engine, instruction) ? TG_OK
                                                         : tg_task_graph_builder_add(builder, index, frame);
    default:
        return tg_task_graph_builder_add(builder, index, frame);
    }
}

tg_status tg_engine_lower(tg_engine *engine) {
    TG_SCOPED(tg_task_graph_builder_release) tg_task_graph_builder builder = {0};
    TG_TRY(tg_task_graph_builder_init(&builder, engine));
    const tg_program *program = engine->program;
    if (program->setup != TG_NONE) TG_TRY(lower(&builder, program->setup, &outside_calls));
    TG_TRY(tg_task_graph_builder_end(&builder));

    const tg_instruction *root = &program->instructions.items[program->root];
    engine->entry_begins[0] = engine->commands.count;
    for (engine->entry = 0; engine->entry < (program->has_entries ? root->child_count : 1); engine->entry++) {
        TG_TRY(lower(&builder, program->has_entries ? root->children[engine->entry] : program->root,
                     &outside_calls));
        TG_TRY(tg_task_graph_builder_end(&builder));
        engine->entry_begins[engine->entry + 1] = engine->commands.count;
    }
    return TG_OK;
}
