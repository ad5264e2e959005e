/* Recomputation, or activation checkpointing. A stage's forward pass is divided into segments, and only what
 * passes between them is stashed. The backward pass runs each segment again just before it needs the rest.
 *
 * The model may mark segments of its own, which are recomputed whatever the options say.
 *
 * It works on finished instructions: the second run is a copy of the same compute sets, on tensors of its
 * own. So it can change no bit, and may follow the schedule. A tensor-parallel group repeats its collectives
 * too, or every member would keep the whole of what it has gathered. */
#include <fnmatch.h>
#include <string.h>

#include "compiler/segments.h"
#include "compiler/stash.h"

/* Places count a stage's forward instructions. */
typedef struct tensor_use {
    int32_t first_write, last_write, last_read; /* places, or TG_NONE */
    int32_t needed_at, changed_at; /* the first entries of the backward pass to touch it, and to write it */
    bool is_kept;                  /* it cannot be made again, or a later segment reads it */
    bool is_wanted;                /* by the backward pass, or by a second run */
    int32_t copy;
} tensor_use;

typedef struct forward_run {
    int32_t instruction, segment;
    int32_t mark; /* the model's own segment, or 0 */
    bool may_repeat, repeats;
} forward_run;

typedef struct recomputer {
    tg_compiler *compiler;
    tg_program *program;
    tensor_use *uses;
    int32_t tensor_count; /* that have one */
    TG_LIST(int32_t) touched;
    forward_run *runs;
    int32_t run_count;
    int32_t *starts; /* by segment: the entry that its second run comes before */
    bool has_matched;
    /* For the visitors. */
    int32_t place, entry;
    bool has_changed;
    tg_status status;
} recomputer;

static const tensor_use UNUSED = {TG_NONE, TG_NONE, TG_NONE, INT32_MAX, INT32_MAX, .copy = TG_NONE};

static void visit(recomputer *self, int32_t instruction, tg_access_fn visitor) {
    tg_instruction_accesses(self->program, &self->program->instructions.items[instruction], visitor, self);
}

static void visit_runs(recomputer *self, tg_access_fn visitor) {
    for (self->place = 0; self->place < self->run_count; self->place++)
        visit(self, self->runs[self->place].instruction, visitor);
}

static tensor_use *touch(recomputer *self, int32_t tensor) {
    tensor_use *use = &self->uses[tensor];
    bool is_new = use->last_write == TG_NONE && use->last_read == TG_NONE && use->needed_at == INT32_MAX;
    if (is_new && TG_PUSH(self->touched, tensor) != TG_OK) self->status = TG_NO_MEMORY;
    return use;
}

static void note_forward(void *context, int32_t tensor, tg_access access) {
    recomputer *self = context;
    tensor_use *use = touch(self, tensor);
    /* What is read before it is written comes from before the micro-batch. */
    use->is_kept |= !self->program->tensors.items[tensor].is_transient ||
                    (access & TG_ACCESS_READ && use->first_write == TG_NONE);
    if (access & TG_ACCESS_READ) use->last_read = self->place;
    if (access & TG_ACCESS_WRITE) use->last_write = self->place;
    if (use->first_write == TG_NONE) use->first_write = use->last_write;
}

static void note_backward(void *context, int32_t tensor, tg_access access) {
    recomputer *self = context;
    tensor_use *use = touch(self, tensor);
    use->is_wanted = true;
    use->needed_at = (int32_t)tg_min(use->needed_at, self->entry);
    if (access & TG_ACCESS_WRITE) use->changed_at = (int32_t)tg_min(use->changed_at, self->entry);
}

/* A pattern also stands for the layers inside those that it names. */
static bool matches(const char *patterns, const char *layer) {
    for (size_t length = 0; *patterns; patterns += length + (patterns[length] == ',')) {
        length = strcspn(patterns, ",");
        char pattern[1024];
        if (length + sizeof ".*" > sizeof pattern) continue;
        snprintf(pattern, sizeof pattern, "%.*s.*", (int)length, patterns);
        if (fnmatch(pattern, layer, 0) == 0) return true;
        pattern[length] = '\0';
        if (strcmp(pattern, layer) == 0 || fnmatch(pattern, layer, 0) == 0) return true;
    }
    return false;
}

bool tg_recomputes_layer(const tg_options *options, const char *layer) {
    return options->recompute_layers ? matches(options->recompute_layers, layer) : options->recompute;
}

/* The first, in a loop. NULL for an instruction that computes nothing. */
static const tg_compute_set *set_of(const tg_program *program, int32_t index) {
    const tg_instruction *instruction = &program->instructions.items[index];
    if (instruction->kind == TG_INSTRUCTION_FOR)
        instruction = &program->instructions.items[instruction->children[0]];
    return instruction->kind == TG_INSTRUCTION_COMPUTE ? &program->sets.items[instruction->set] : NULL;
}

/* That of an instruction which could run again, or NULL. */
static const char *repeatable_layer(const tg_program *program, int32_t index) {
    const tg_instruction *instruction = &program->instructions.items[index];
    if (instruction->kind == TG_INSTRUCTION_COLLECTIVE &&
        program->channels.items[instruction->channel].axis == TG_AXIS_GROUP)
        return program->tensors.items[instruction->destination].layer;
    return set_of(program, index) ? set_of(program, index)->layer : NULL;
}

/* What the compiler has put in the midst of a marked segment belongs to it. */
static void add_run(recomputer *self, int32_t instruction, int32_t *last_marked) {
    const tg_compute_set *set = set_of(self->program, instruction);
    const char *layer = repeatable_layer(self->program, instruction);
    const bool is_asked = layer && tg_recomputes_layer(self->compiler->options, layer);
    const int32_t place = self->run_count++;
    self->has_matched |= is_asked;
    self->runs[place] = (forward_run){instruction, .may_repeat = is_asked};
    if (!set || !set->segment) return;
    const bool goes_on = *last_marked != TG_NONE && self->runs[*last_marked].mark == set->segment;
    for (int32_t i = goes_on ? *last_marked + 1 : place; i <= place; i++) {
        self->runs[i].mark = set->segment;
        self->runs[i].may_repeat = repeatable_layer(self->program, self->runs[i].instruction) != NULL;
    }
    *last_marked = place;
}

static tg_status survey(recomputer *self, const tg_instruction_list *list) {
    self->run_count = 0;
    if (!(self->runs = TG_HEAP_NEW(&self->compiler->heap, forward_run, list->count))) return TG_NO_MEMORY;
    int32_t last_marked = TG_NONE;
    for (const tg_phase_instruction *entry = list->items; entry != TG_END(*list); entry++)
        if (entry->phase == TG_PHASE_FORWARD) add_run(self, entry->instruction, &last_marked);
    visit_runs(self, note_forward);
    for (self->entry = 0; self->entry < list->count; self->entry++)
        if (list->items[self->entry].phase != TG_PHASE_FORWARD)
            visit(self, list->items[self->entry].instruction, note_backward);
    return self->status;
}

/* An instruction cannot be repeated if it touches a kept tensor that is not as it found it, such as a running
 * statistic; and what it writes is then kept. */
static void spread_kept(void *context, int32_t tensor, tg_access access) {
    recomputer *self = context;
    tensor_use *use = &self->uses[tensor];
    forward_run *run = &self->runs[self->place];
    bool is_state = !self->program->tensors.items[tensor].is_transient;
    bool is_gone =
        is_state ? use->last_write != TG_NONE : access & TG_ACCESS_READ && use->last_write >= self->place;
    bool bars = run->may_repeat && use->is_kept && is_gone;
    bool keeps = !use->is_kept && !run->may_repeat && access & TG_ACCESS_WRITE;
    run->may_repeat &= !bars;
    use->is_kept |= keeps;
    self->has_changed |= bars || keeps;
}

static void settle_kept(recomputer *self) {
    do {
        self->has_changed = false;
        visit_runs(self, spread_kept);
    } while (self->has_changed);
}

static void follow_marks(const recomputer *self, tg_link *links) {
    int32_t chosen = links[0].segment;
    for (int32_t i = 1; i < self->run_count; i++) {
        const int32_t mark = self->runs[i].mark;
        const bool begins = mark != self->runs[i - 1].mark || (!mark && links[i].segment != chosen);
        chosen = links[i].segment;
        links[i].segment = links[i - 1].segment + begins;
    }
}

static tg_status divide(recomputer *self, int32_t stage) {
    tg_compiler *compiler = self->compiler;
    tg_link *links = TG_HEAP_NEW(&compiler->heap, tg_link, self->run_count);
    if (!links) return TG_NO_MEMORY;
    for (const int32_t *tensor = self->touched.items; tensor != TG_END(self->touched); tensor++) {
        const tensor_use *use = &self->uses[*tensor];
        const tg_tensor *about = &self->program->tensors.items[*tensor];
        if (use->is_kept || use->first_write == TG_NONE) continue;
        double bytes = (double)tg_tensor_bytes(about);
        links[use->first_write].stash_bytes += use->is_wanted ? bytes : 0;
        links[use->first_write].cut_bytes += bytes;
        links[tg_max(use->last_read, use->last_write)].cut_bytes -= bytes;
    }
    for (int32_t i = 1; i < self->run_count; i++) links[i].cut_bytes += links[i - 1].cut_bytes;
    const tg_compilation *out = compiler->out;
    int32_t held = out->schedule ? tg_schedule_stash_count(out->schedule, stage) : out->micro_batch_count;
    TG_TRY(tg_segments_choose(links, self->run_count, held));
    follow_marks(self, links);
    /* Where the backward pass follows at once, the last segment's activations are the first that it needs. */
    bool keeps_last = out->schedule && held == 1 && tg_stage_use_of(compiler, stage).is_periodic &&
                      !compiler->options->recompute_layers;
    for (int32_t i = 0; i < self->run_count; i++) {
        self->runs[i].segment = links[i].segment;
        self->runs[i].may_repeat &=
            !keeps_last || self->runs[i].mark || links[i].segment != links[self->run_count - 1].segment;
    }
    for (const int32_t *tensor = self->touched.items; tensor != TG_END(self->touched); tensor++) {
        tensor_use *use = &self->uses[*tensor];
        use->is_kept |=
            use->first_write == TG_NONE ||
            links[use->first_write].segment != links[tg_max(use->last_read, use->last_write)].segment;
    }
    return TG_OK;
}

static void note_result(void *context, int32_t tensor, tg_access access) {
    recomputer *self = context;
    const tensor_use *use = &self->uses[tensor];
    self->runs[self->place].repeats |= access & TG_ACCESS_WRITE && use->is_wanted && !use->is_kept;
}

/* The second run comes before its results are needed, and before an update changes a weight that it reads. */
static void note_operand(void *context, int32_t tensor, tg_access access) {
    recomputer *self = context;
    tensor_use *use = &self->uses[tensor];
    int32_t *start = &self->starts[self->runs[self->place].segment];
    use->is_wanted |= access & TG_ACCESS_READ;
    *start = (int32_t)tg_min(*start, use->is_kept ? use->changed_at : use->needed_at);
}

static void choose_repeated(recomputer *self) {
    for (int32_t i = 0; i < self->run_count; i++) self->starts[i] = INT32_MAX;
    for (self->place = self->run_count - 1; self->place >= 0; self->place--) {
        visit(self, self->runs[self->place].instruction, note_result);
        if (self->runs[self->place].repeats) visit(self, self->runs[self->place].instruction, note_operand);
    }
}

/* What a second run writes gets a tensor of its own, which takes the first's place unless that is kept. */
static tg_status redirect(recomputer *self, tg_operand *operand, bool is_repeated) {
    if (operand->tensor == TG_NONE || operand->tensor >= self->tensor_count) return TG_OK;
    tensor_use *use = &self->uses[operand->tensor];
    bool writes = is_repeated && operand->access & TG_ACCESS_WRITE;
    if (writes && use->copy == TG_NONE) {
        tg_tensor copy = self->program->tensors.items[operand->tensor];
        use->copy = self->program->tensors.count;
        TG_TRY(TG_PUSH(self->program->tensors, copy));
    }
    if (use->copy != TG_NONE && (writes || !use->is_kept)) operand->tensor = use->copy;
    return TG_OK;
}

static tg_status copy_collective(recomputer *self, tg_instruction copy, int32_t *out_copy) {
    tg_program *program = self->program;
    tg_operand from = {copy.tensor, .access = TG_ACCESS_READ},
               to = {copy.destination, .access = TG_ACCESS_WRITE};
    TG_TRY(redirect(self, &from, true));
    TG_TRY(redirect(self, &to, true));
    const tg_channel channel = program->channels.items[copy.channel];
    copy.tensor = from.tensor;
    copy.destination = to.tensor;
    copy.channel = program->channels.count;
    TG_TRY(TG_PUSH(program->channels, channel));
    return tg_program_add_instruction(program, &copy, out_copy);
}

static tg_status copy_instruction(recomputer *self, int32_t index, int32_t *out_copy) {
    tg_program *program = self->program;
    tg_instruction copy = program->instructions.items[index];
    if (copy.kind == TG_INSTRUCTION_COLLECTIVE) return copy_collective(self, copy, out_copy);
    if (copy.kind == TG_INSTRUCTION_FOR) {
        int32_t *children = tg_compiler_table(self->compiler, copy.child_count);
        if (!children) return TG_NO_MEMORY;
        for (int32_t c = 0; c < copy.child_count; c++)
            TG_TRY(copy_instruction(self, copy.children[c], &children[c]));
        copy.children = children;
        return tg_program_add_instruction(program, &copy, out_copy);
    }
    tg_compute_set set = program->sets.items[copy.set];
    set.is_recomputation = true;
    if (!(set.groups = tg_heap_copy(&program->heap, set.groups, sizeof *set.groups))) return TG_NO_MEMORY;
    tg_vertex_group *group = set.groups;
    group->operands =
        tg_heap_copy(&program->heap, group->operands, (size_t)group->operand_count * sizeof *group->operands);
    if (!group->operands) return TG_NO_MEMORY;
    for (int32_t i = 0; i < group->operand_count; i++) TG_TRY(redirect(self, &group->operands[i], true));
    copy.set = program->sets.count;
    TG_TRY(TG_PUSH(program->sets, set));
    return tg_program_add_instruction(program, &copy, out_copy);
}

static tg_status read_copies(recomputer *self, int32_t index) {
    tg_instruction *instruction = &self->program->instructions.items[index];
    for (int32_t c = 0; c < instruction->child_count; c++)
        TG_TRY(read_copies(self, instruction->children[c]));
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
        const tg_vertex_group *group = self->program->sets.items[instruction->set].groups;
        for (int32_t i = 0; i < group->operand_count; i++) TG_TRY(redirect(self, &group->operands[i], false));
    } else if (tg_instruction_device(self->program, instruction) != TG_NONE) {
        tg_operand moved = {.tensor = instruction->tensor};
        TG_TRY(redirect(self, &moved, false));
        instruction->tensor = moved.tensor;
    }
    return TG_OK;
}

/* `first_at` and `next` list the repeated runs by the entry that they come before. */
static tg_status insert_repeats(recomputer *self, tg_instruction_list *list) {
    int32_t *first_at = tg_compiler_table(self->compiler, list->count);
    int32_t *next = tg_compiler_table(self->compiler, self->run_count);
    if (!first_at || !next) return TG_NO_MEMORY;
    for (int32_t i = self->run_count - 1; i >= 0; i--) {
        if (!self->runs[i].repeats) continue;
        int32_t *first = &first_at[self->starts[self->runs[i].segment]];
        next[i] = *first;
        *first = i;
    }
    TG_TEMPORARY tg_instruction_list old = *list;
    *list = (tg_instruction_list){0};
    for (int32_t e = 0; e < old.count; e++) {
        for (int32_t i = first_at[e]; i != TG_NONE; i = next[i]) {
            tg_phase_instruction again = {.phase = TG_PHASE_INPUT_GRADIENT};
            TG_TRY(copy_instruction(self, self->runs[i].instruction, &again.instruction));
            TG_TRY(TG_PUSH(*list, again));
        }
        if (old.items[e].phase != TG_PHASE_FORWARD) TG_TRY(read_copies(self, old.items[e].instruction));
        TG_TRY(TG_PUSH(*list, old.items[e]));
    }
    return TG_OK;
}

static tg_status recompute_stage(recomputer *self, int32_t stage) {
    tg_instruction_list *list = &self->compiler->stage_instructions[stage];
    while (self->touched.count > 0) self->uses[self->touched.items[--self->touched.count]] = UNUSED;
    TG_TRY(survey(self, list));
    if (self->run_count == 0) return TG_OK;
    settle_kept(self);
    TG_TRY(divide(self, stage));
    settle_kept(self);
    if (!(self->starts = tg_compiler_table(self->compiler, self->run_count))) return TG_NO_MEMORY;
    choose_repeated(self);
    return insert_repeats(self, list);
}

static bool has_marks(const tg_program *program) {
    for (const tg_compute_set *set = program->sets.items; set != TG_END(program->sets); set++)
        if (set->segment) return true;
    return false;
}

tg_status tg_pass_recompute(tg_compiler *compiler) {
    const tg_options *options = compiler->options;
    if (!(tg_recomputes(options) || has_marks(compiler->program)) || compiler->out->mode != TG_MODE_TRAINING)
        return TG_OK;
    int32_t count = compiler->program->tensors.count;
    recomputer self = {compiler, compiler->program, TG_HEAP_NEW(&compiler->heap, tensor_use, count), count,
                       .status = TG_OK};
    if (!self.uses) return TG_NO_MEMORY;
    for (int32_t t = 0; t < count; t++) self.uses[t] = UNUSED;
    tg_status status = TG_OK;
    for (int32_t s = 0; s < compiler->out->stage_count && status == TG_OK; s++)
        status = recompute_stage(&self, s);
    tg_free(self.touched.items);
    if (status != TG_OK || self.has_matched || !options->recompute_layers) return status;
    return tg_fail(TG_INVALID,
                   "the model has no layer like '%s' to recompute; 'tegula plan' lists the layers",
                   options->recompute_layers);
}
