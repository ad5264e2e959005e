/* Turns the tree of steps into instructions. Calls are inlined with their frames, and loops stay loops. */
#include "base/shape.h"
#include "runtime/engine/line.h"

static const tg_frame outside_calls = {.first_micro_batch = true};

static tg_status lower(tg_line *line, int32_t index, const tg_frame *frame);

static tg_status lower_child(tg_line *line, const tg_step *step, int32_t child, const tg_frame *frame) {
    return child < step->child_count ? lower(line, step->children[child], frame) : TG_OK;
}

/* Ends the line so far, and gives the new instruction's number. */
static tg_status add_instruction(tg_line *line, tg_instruction_kind kind, const tg_step *step,
                                 const tg_frame *frame, int32_t *out_index) {
    tg_engine *engine = line->engine;
    TG_TRY(tg_line_end(line));
    *out_index = engine->instructions.count;
    tg_instruction instruction = {
        .kind = kind, .end = *out_index + 1, .step = step, .frame = frame, .call = tg_line_call(line)};
    return TG_PUSH(engine->instructions, instruction);
}

static tg_status check_control(const tg_program *program, const tg_step *step) {
    if (step->kind == TG_STEP_REPEAT && step->tensor == TG_NONE) return TG_OK;
    const tg_tensor *tensor = &program->tensors.items[step->tensor];
    if (!tensor->is_transient && tg_shape_count(&tensor->shape) > 0) return TG_OK;
    return tg_fail(TG_INVALID, "tensor '%s' steers the program, so it must be always live and not empty",
                   tensor->name);
}

/* A while's condition is lowered twice, so that each test follows one graph that includes it. */
static tg_status lower_control(tg_line *line, tg_instruction_kind kind, const tg_step *step,
                               const tg_frame *frame) {
    tg_engine *engine = line->engine;
    int32_t index = 0;
    TG_TRY(check_control(engine->program, step));
    if (kind == TG_INSTRUCTION_WHILE) TG_TRY(lower_child(line, step, 0, frame));
    TG_TRY(add_instruction(line, kind, step, frame, &index));
    if (kind == TG_INSTRUCTION_WHILE) TG_TRY(lower_child(line, step, 1, frame));
    TG_TRY(lower_child(line, step, 0, frame));
    TG_TRY(tg_line_end(line));
    engine->instructions.items[index].body_end = engine->instructions.count;
    if (kind == TG_INSTRUCTION_IF) TG_TRY(lower_child(line, step, 1, frame));
    TG_TRY(tg_line_end(line));
    engine->instructions.items[index].end = engine->instructions.count;
    return TG_OK;
}

static tg_status lower_call(tg_line *line, int32_t index) {
    const tg_step *step = &line->engine->program->steps.items[index];
    tg_open_call call;
    tg_line_open_call(line, index, &call);
    tg_status status = lower_child(line, step, 0, &step->frame);
    if (status == TG_OK) status = tg_line_close_call(line);
    line->call = call.outer;
    return status;
}

static tg_status lower(tg_line *line, int32_t index, const tg_frame *frame) {
    const tg_step *step = &line->engine->program->steps.items[index];
    switch (step->kind) {
    case TG_STEP_SEQUENCE:
        for (int32_t child = 0; child < step->child_count; child++)
            TG_TRY(lower_child(line, step, child, frame));
        return TG_OK;
    case TG_STEP_CALL:
        return lower_call(line, index);
    case TG_STEP_HOST_CALL:
        return add_instruction(line, TG_INSTRUCTION_HOST_CALL, step, frame, &index);
    case TG_STEP_REPEAT:
        return lower_control(line, TG_INSTRUCTION_REPEAT, step, frame);
    case TG_STEP_IF:
        return lower_control(line, TG_INSTRUCTION_IF, step, frame);
    case TG_STEP_WHILE:
        return lower_control(line, TG_INSTRUCTION_WHILE, step, frame);
    default:
        return tg_line_add(line, index, frame);
    }
}

static tg_status lower_program(tg_line *line) {
    const tg_program *program = line->engine->program;
    if (program->setup != TG_NONE) TG_TRY(lower(line, program->setup, &outside_calls));
    TG_TRY(tg_line_end(line));
    line->engine->root_begin = line->engine->instructions.count;
    TG_TRY(lower(line, program->root, &outside_calls));
    return tg_line_end(line);
}

tg_status tg_engine_lower(tg_engine *engine) {
    tg_line line;
    tg_status status = tg_line_init(&line, engine);
    if (status == TG_OK) status = lower_program(&line);
    tg_line_release(&line);
    return status;
}
