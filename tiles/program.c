#include "tiles/program.h"

#include <inttypes.h>

#include "base/shape.h"

void tg_program_init(tg_program *program, const tg_target *target, int32_t device_count,
                     int32_t replica_count) {
    *program = (tg_program){.target = *target,
                            .device_count = device_count,
                            .replica_count = replica_count,
                            .root = TG_NONE,
                            .setup = TG_NONE};
}

void tg_program_release(tg_program *program) {
    for (int32_t s = 0; s < program->sets.count; s++) tg_free(program->sets.items[s].transfers.items);
    tg_free(program->tensors.items);
    tg_free(program->sets.items);
    tg_free(program->channels.items);
    tg_free(program->steps.items);
    tg_heap_release(&program->heap);
    *program = (tg_program){0};
}

tg_status tg_program_add_step(tg_program *program, const tg_step *step, int32_t *out_step) {
    tg_step copy = *step;
    copy.children = tg_heap_copy(&program->heap, step->children, (size_t)step->child_count * sizeof(int32_t));
    if (!copy.children) return TG_NO_MEMORY;
    *out_step = program->steps.count;
    return TG_PUSH(program->steps, copy);
}

static bool moves_tensor(tg_step_kind kind) {
    return kind == TG_STEP_SEND || kind == TG_STEP_RECEIVE || kind == TG_STEP_READ_STREAM ||
           kind == TG_STEP_WRITE_STREAM;
}

int32_t tg_step_device(const tg_program *program, const tg_step *step) {
    if (step->kind == TG_STEP_COMPUTE) return program->sets.items[step->set].device;
    return moves_tensor(step->kind) ? program->tensors.items[step->tensor].device : TG_NONE;
}

void tg_step_accesses(const tg_program *program, const tg_step *step, tg_access_fn visit, void *context) {
    if (step->kind == TG_STEP_COMPUTE) {
        const tg_compute_set *set = &program->sets.items[step->set];
        for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++)
            for (int32_t i = 0; i < group->operand_count; i++)
                if (group->operands[i].tensor != TG_NONE)
                    visit(context, group->operands[i].tensor, group->operands[i].access);
    } else if (step->kind == TG_STEP_RECEIVE || step->kind == TG_STEP_READ_STREAM) {
        visit(context, step->tensor, TG_ACCESS_WRITE);
    } else if (step->kind != TG_STEP_SEQUENCE && step->kind != TG_STEP_HOST_CALL &&
               step->kind != TG_STEP_CALL && step->tensor != TG_NONE) {
        visit(context, step->tensor, TG_ACCESS_READ);
    }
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
    }
    fprintf(file, ", %" PRId64 " bytes exchanged;", set->exchange_bytes);
}

static void print_access(void *file, int32_t tensor, tg_access access) {
    fprintf(file, " %s%s t%d", access & TG_ACCESS_READ ? "r" : "", access & TG_ACCESS_WRITE ? "w" : "",
            tensor);
}

void tg_program_print(const tg_program *program, FILE *file) {
    static const char *const kinds[] = {"sequence",  "compute", "send", "receive", "read", "write",
                                        "host call", "repeat",  "if",   "while",   "call"};
    for (int32_t t = 0; t < program->tensors.count; t++) {
        const tg_tensor *tensor = &program->tensors.items[t];
        fprintf(file, "t%d %s%s \"%s\" on device %d, %s, %d slots\n", t, tg_dtype_name(tensor->type),
                tg_shape_text(&tensor->shape).text, tensor->name, tensor->device,
                tensor->is_transient ? "transient" : "always live", tensor->slot_count);
    }
    for (int32_t s = 0; s < program->steps.count; s++) {
        const tg_step *step = &program->steps.items[s];
        fprintf(file, "s%d %s", s, kinds[step->kind]);
        if (step->kind == TG_STEP_COMPUTE) print_set(&program->sets.items[step->set], file);
        if (step->kind == TG_STEP_CALL) fprintf(file, " for micro-batch %d", step->frame.micro_batch);
        tg_step_accesses(program, step, print_access, file);
        for (int32_t c = 0; c < step->child_count; c++) fprintf(file, " s%d", step->children[c]);
        fputc('\n', file);
    }
}
