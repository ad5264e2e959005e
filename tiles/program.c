#include "tiles/program.h"

#include <inttypes.h>

#include "base/shape.h"

void tg_program_init(tg_program *program, const tg_target *target, int32_t device_count,
                     int32_t replica_count) {
    *program = (tg_program){.target = *target,
                            .device_count = device_count,
                            .replica_count = replica_count,
                            .group_size = 1,
                            .root = TG_NONE,
                            .setup = TG_NONE};
}

void tg_program_release(tg_program *program) {
    for (int32_t s = 0; s < program->sets.count; s++) tg_free(program->sets.items[s].transfers.items);
    tg_free(program->tensors.items);
    tg_free(program->sets.items);
    tg_free(program->channels.items);
    tg_free(program->instructions.items);
    tg_heap_release(&program->heap);
    *program = (tg_program){0};
}

tg_status tg_program_add_instruction(tg_program *program, const tg_instruction *instruction,
                                     int32_t *out_instruction) {
    tg_instruction copy = *instruction;
    copy.children = tg_heap_copy(&program->heap, instruction->children,
                                 (size_t)instruction->child_count * sizeof(int32_t));
    if (!copy.children) return TG_NO_MEMORY;
    *out_instruction = program->instructions.count;
    return TG_PUSH(program->instructions, copy);
}

static bool moves_tensor(tg_instruction_kind kind) {
    return kind == TG_INSTRUCTION_SEND || kind == TG_INSTRUCTION_RECEIVE ||
           kind == TG_INSTRUCTION_READ_STREAM || kind == TG_INSTRUCTION_WRITE_STREAM ||
           kind == TG_INSTRUCTION_LOAD || kind == TG_INSTRUCTION_STORE || kind == TG_INSTRUCTION_COLLECTIVE;
}

int32_t tg_instruction_device(const tg_program *program, const tg_instruction *instruction) {
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) return program->sets.items[instruction->set].device;
    return moves_tensor(instruction->kind) ? program->tensors.items[instruction->tensor].device : TG_NONE;
}

static void visit_within(const tg_program *program, const tg_instruction *outer, tg_access_fn visit,
                         void *context) {
    for (int32_t c = 0; c < outer->child_count; c++) {
        const tg_instruction *child = &program->instructions.items[outer->children[c]];
        tg_instruction_accesses(program, child, visit, context);
        if (child->kind != TG_INSTRUCTION_FOR && child->kind != TG_INSTRUCTION_WHILE)
            visit_within(program, child, visit, context);
    }
}

void tg_instruction_accesses(const tg_program *program, const tg_instruction *instruction, tg_access_fn visit,
                             void *context) {
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
        const tg_compute_set *set = &program->sets.items[instruction->set];
        for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++)
            for (int32_t i = 0; i < group->operand_count; i++)
                if (group->operands[i].tensor != TG_NONE)
                    visit(context, group->operands[i].tensor, group->operands[i].access);
    } else if (instruction->kind == TG_INSTRUCTION_FOR || instruction->kind == TG_INSTRUCTION_WHILE) {
        if (instruction->kind == TG_INSTRUCTION_WHILE) visit(context, instruction->tensor, TG_ACCESS_READ);
        visit_within(program, instruction, visit, context);
    } else if (instruction->kind == TG_INSTRUCTION_RECEIVE ||
               instruction->kind == TG_INSTRUCTION_READ_STREAM) {
        visit(context, instruction->tensor, TG_ACCESS_WRITE);
    } else if (instruction->kind != TG_INSTRUCTION_SEQUENCE &&
               instruction->kind != TG_INSTRUCTION_HOST_CALL && instruction->kind != TG_INSTRUCTION_CALL &&
               instruction->tensor != TG_NONE) {
        visit(context, instruction->tensor, TG_ACCESS_READ);
        if (tg_instruction_has_destination(instruction))
            visit(context, instruction->destination, TG_ACCESS_WRITE);
    }
}

int64_t tg_set_streamed_bytes(const tg_program *program, const tg_compute_set *set) {
    int64_t bytes = 0;
    for (int32_t i = 0; set->group_count == 1 && i < set->groups->operand_count; i++) {
        const tg_operand *operand = &set->groups->operands[i];
        if (tg_operand_is_streamed(program, operand))
            bytes += tg_shape_bytes(&operand->cover.shape, operand->type) *
                     (operand->access == TG_ACCESS_UPDATE ? 2 : 1);
    }
    return bytes;
}

int64_t tg_set_vertex_count(const tg_compute_set *set) {
    return set->group_count == 1 ? tg_grid_vertex_count(&set->groups[0].grid) : set->group_count;
}

static void print_set(const tg_compute_set *set, FILE *file) {
    fprintf(file, " %s: %s, %" PRId64 " vertices", set->layer, set->name, tg_set_vertex_count(set));
    if (set->group_count == 1) {
        const tg_grid *grid = &set->groups[0].grid;
        for (int a = 0; a < grid->axis_count; a++)
            fprintf(file, "%s%" PRId64 "/%d", a ? " x " : " of ", grid->axes[a].extent, grid->axes[a].parts);
        const tg_slicing slicing = set->groups[0].slicing;
        if (slicing.points) fprintf(file, ", axis %d in slices of %" PRId64, slicing.axis, slicing.points);
        if (set->groups->is_conditional)
            fprintf(file, ", if t%d", set->groups->operands[set->groups->operand_count - 1].tensor);
    }
    fprintf(file, ", %" PRId64 " bytes exchanged;", set->exchange_bytes);
}

static void print_access(void *file, int32_t tensor, tg_access access) {
    fprintf(file, " %s%s t%d", access & TG_ACCESS_READ ? "r" : "", access & TG_ACCESS_WRITE ? "w" : "",
            tensor);
}

void tg_program_print(const tg_program *program, FILE *file) {
    static const char *const kinds[] = {"sequence", "compute",   "send",   "receive", "read",
                                        "write",    "host call", "repeat", "if",      "while",
                                        "call",     "for",       "load",   "store",   "collective"};
    for (int32_t t = 0; t < program->tensors.count; t++) {
        const tg_tensor *tensor = &program->tensors.items[t];
        fprintf(file, "t%d %s%s \"%s\" on device %d, %s, %d slots\n", t, tg_dtype_name(tensor->type),
                tg_shape_text(&tensor->shape).text, tensor->name, tensor->device,
                tensor->is_offloaded   ? "offloaded"
                : tensor->is_transient ? "transient"
                                       : "always live",
                tensor->slot_count);
    }
    for (int32_t s = 0; s < program->instructions.count; s++) {
        const tg_instruction *instruction = &program->instructions.items[s];
        fprintf(file, "s%d %s", s, kinds[instruction->kind]);
        if (instruction->kind == TG_INSTRUCTION_COMPUTE)
            print_set(&program->sets.items[instruction->set], file);
        if (instruction->kind == TG_INSTRUCTION_CALL)
            fprintf(file, " for micro-batch %d", instruction->frame.micro_batch);
        if (instruction->kind == TG_INSTRUCTION_FOR)
            fprintf(file, " %" PRId64 " trips:", instruction->count);
        else if (instruction->kind == TG_INSTRUCTION_WHILE)
            print_access(file, instruction->tensor, TG_ACCESS_READ);
        else
            tg_instruction_accesses(program, instruction, print_access, file);
        for (int32_t c = 0; c < instruction->child_count; c++)
            fprintf(file, " s%d", instruction->children[c]);
        fputc('\n', file);
    }
}
