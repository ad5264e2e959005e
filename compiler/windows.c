#include "compiler/windows.h"

#include <stdlib.h>

#include "compiler/stash.h"

/* The reach of a run is how many bytes may be on their way in, how many on their way out, and how many of
 * other tensors may be fetched while a window stays open. It is the least of a part of all that the run
 * fetches to a device, its largest tensor, and a part of the device. More would hide more latency,
 * and save less memory. One transfer alone may be larger, or a model of few layers would have no prefetch. */
enum { REACH_PARTS = 64, REACH_PARTS_OF_DEVICE = 32, LONE_PARTS = 8, LONE_PARTS_OF_DEVICE = 16 };

/* A tensor that is more than this part of its device's offloaded state would decide the peak by itself. The
 * host's file is read and written in runs of at least a block. */
enum { STREAMED_PARTS = 32, SHORTEST_STREAMED_BYTES = 4096 };

typedef struct window {
    int32_t tensor;
    int32_t own;                /* the tensor that stands in for it, or TG_NONE if it stays */
    int32_t first, last;        /* places of its uses */
    int32_t previous, next;     /* the tensor's other windows, or TG_NONE */
    int32_t fetch_at, store_at; /* the places that they come before */
    int64_t bytes;
    int64_t opened_bytes; /* the run's, after its last use */
    bool is_overwritten;  /* whole, by its first use */
    bool is_streamed;     /* it has one use, whose vertices fetch and return their own regions */
    bool is_written, is_recomputing, fetches, stores;
} window;

/* Instructions that follow each other with nothing of the same stage between. A place is an instruction, or a
 * send with its receive. */
typedef struct run {
    tg_instruction_list *list;
    int32_t begin, end; /* entries */
    int32_t first_place, first_window, window_end;
    int32_t place_end;
    int64_t reach, lone_reach;
} run;

typedef struct windower {
    tg_compiler *compiler;
    tg_program *program;
    const int32_t *homes;
    int32_t tensor_count;                /* that the tables know of */
    int32_t *owners;                     /* by tensor of shards: the tensor that it is the home of */
    int32_t *newest;                     /* by tensor: its latest window so far */
    int32_t *home_written;               /* by tensor: the last place that wrote its shards */
    int32_t *counted_in;                 /* by tensor: the run that last counted it */
    int64_t *device_bytes, *state_bytes; /* by device: what a run fetches, and the state that is elsewhere */
    tg_instruction_list setup;
    TG_LIST(window) windows;
    TG_LIST(run) runs;
    /* For the visitors. */
    run *run;
    const tg_instruction *instruction;
    int32_t place;
    int64_t opened_bytes, opened_before, largest_bytes;
    tg_status status;
} windower;

static int64_t bytes_of(const windower *self, int32_t tensor) {
    return tg_tensor_bytes(&self->program->tensors.items[tensor]);
}

bool tg_entry_ends_pair(const tg_program *program, const tg_instruction_list *list, int32_t entry) {
    if (entry == 0 || entry >= list->count) return false;
    const tg_instruction *send = &program->instructions.items[list->items[entry - 1].instruction];
    const tg_instruction *receive = &program->instructions.items[list->items[entry].instruction];
    return send->kind == TG_INSTRUCTION_SEND && receive->kind == TG_INSTRUCTION_RECEIVE &&
           send->channel == receive->channel;
}

/* The function that an entry is part of. Functions run in this order. */
static tg_phase function_of(tg_phase phase, bool is_split) {
    return phase == TG_PHASE_WEIGHT_GRADIENT && !is_split ? TG_PHASE_INPUT_GRADIENT : phase;
}

static tg_status sort_list(tg_compiler *compiler, tg_instruction_list *list, bool is_split) {
    const tg_phase_instruction *entries =
        tg_heap_copy(&compiler->heap, list->items, (size_t)list->count * sizeof *list->items);
    if (!entries) return TG_NO_MEMORY;
    int32_t count = 0;
    for (tg_phase function = TG_PHASE_BEGIN; function < TG_PHASE_COUNT; function++)
        for (int32_t e = 0; e < list->count; e++)
            if (function_of(entries[e].phase, is_split) == function) list->items[count++] = entries[e];
    return TG_OK;
}

tg_status tg_stage_sort(tg_compiler *compiler, int32_t stage) {
    return sort_list(compiler, &compiler->stage_instructions[stage],
                     tg_stage_use_of(compiler, stage).is_split);
}

/* A list is one run if nothing comes between its functions, and else a run for each. */
static tg_status add_runs(windower *self, tg_instruction_list *list, bool is_split, bool is_one) {
    TG_TRY(sort_list(self->compiler, list, is_split));
    for (int32_t begin = 0, end = 1; end <= list->count; end++) {
        if (end < list->count && (is_one || function_of(list->items[end].phase, is_split) ==
                                                function_of(list->items[begin].phase, is_split)))
            continue;
        TG_TRY(TG_PUSH(self->runs, (run){list, begin, end, .reach = 0}));
        begin = end;
    }
    return TG_OK;
}

static tg_status list_runs(windower *self) {
    tg_compiler *compiler = self->compiler;
    const tg_instruction *setup = &self->program->instructions.items[self->program->setup];
    for (int32_t c = 0; c < setup->child_count; c++)
        TG_TRY(TG_PUSH(self->setup, (tg_phase_instruction){setup->children[c], TG_PHASE_BEGIN}));
    TG_TRY(add_runs(self, &self->setup, false, true));
    TG_TRY(add_runs(self, &compiler->begin_instructions, false, true));
    for (int32_t s = 0; s < compiler->out->stage_count; s++) {
        tg_stage_use use = tg_stage_use_of(compiler, s);
        TG_TRY(
            add_runs(self, &compiler->stage_instructions[s], use.is_split, use.is_periodic && !use.is_split));
    }
    return add_runs(self, &compiler->update_instructions, false, false);
}

static void visit(windower *self, int32_t entry, tg_access_fn visitor) {
    self->instruction = &self->program->instructions.items[self->run->list->items[entry].instruction];
    tg_instruction_accesses(self->program, self->instruction, visitor, self);
}

static void count_bytes(void *context, int32_t tensor, tg_access access) {
    (void)access;
    windower *self = context;
    int32_t index = (int32_t)(self->run - self->runs.items);
    if (self->homes[tensor] == TG_NONE || self->counted_in[tensor] == index) return;
    self->counted_in[tensor] = index;
    self->device_bytes[self->program->tensors.items[tensor].device] += bytes_of(self, tensor);
    self->largest_bytes = tg_max(self->largest_bytes, bytes_of(self, tensor));
}

static void find_reach(windower *self) {
    const tg_target *target = &self->program->target;
    self->largest_bytes = 0;
    for (int32_t e = self->run->begin; e < self->run->end; e++) visit(self, e, count_bytes);
    int64_t most = 0;
    for (int32_t device = 0; device < self->program->device_count; device++) {
        most = tg_max(most, self->device_bytes[device]);
        self->device_bytes[device] = 0;
    }
    /* The host's memory is left out, so that ranks with different limits make the same program. */
    int64_t capacity = target->is_host ? INT64_MAX : target->tile_bytes * target->tile_count;
    self->run->reach =
        tg_min(tg_min(most / REACH_PARTS, self->largest_bytes), capacity / REACH_PARTS_OF_DEVICE);
    self->run->lone_reach = tg_min(most / LONE_PARTS, capacity / LONE_PARTS_OF_DEVICE);
}

/* What a block's recomputation reads, its backward pass soon reads again. */
static bool stays_open(const windower *self, int32_t index) {
    if (index < self->run->first_window) return false;
    const window *last = &self->windows.items[index];
    if (self->home_written[last->tensor] >= last->first) return false;
    return last->is_recomputing || self->opened_before - last->opened_bytes <= self->run->reach;
}

/* Whether a tensor is too large to be worth a window, and the instruction at hand needs each element once and
 * few at a time. That is so for the slots in the update of a large table. */
static bool can_stream(const windower *self, int32_t tensor) {
    const tg_target *target = &self->program->target;
    const tg_tensor *about = &self->program->tensors.items[tensor];
    int64_t bytes = bytes_of(self, tensor);
    bool is_large =
        bytes > self->run->lone_reach || (!about->is_transient && self->state_bytes[about->device] > 0 &&
                                          bytes > self->state_bytes[about->device] / STREAMED_PARTS);
    if (self->homes[tensor] != tensor || !is_large || self->instruction->kind != TG_INSTRUCTION_COMPUTE)
        return false;
    const tg_vertex_group *group = self->program->sets.items[self->instruction->set].groups;
    const tg_operand *operand = group->operands;
    while (operand->tensor != tensor) operand++;
    int64_t block[TG_MAX_AXES] = {0};
    for (int a = 0; a < group->grid.axis_count; a++) block[a] = tg_axis_block(&group->grid.axes[a]);
    int64_t run_bytes =
        tg_cover_run(&operand->cover, &group->grid, block) * (int64_t)tg_dtype_bytes(about->type);
    int64_t at_once = tg_min(tg_grid_vertex_count(&group->grid), target->lane_count);
    return tg_cover_partitions(&operand->cover, &group->grid) &&
           !tg_cover_is_sliced(&operand->cover, group->slicing) &&
           2 * at_once * tg_cover_largest(&operand->cover, &group->grid) <= tg_shape_count(&about->shape) &&
           (!target->is_host || run_bytes >= SHORTEST_STREAMED_BYTES);
}

static void note_use(void *context, int32_t tensor, tg_access access) {
    windower *self = context;
    if (access & TG_ACCESS_WRITE && self->owners[tensor] != TG_NONE)
        self->home_written[self->owners[tensor]] = self->place;
    if (self->homes[tensor] == TG_NONE || self->status != TG_OK) return;
    tg_instruction_kind kind = self->instruction->kind;
    int32_t previous = self->newest[tensor];
    if (!stays_open(self, previous)) {
        window opened = {tensor,
                         TG_NONE,
                         self->place,
                         .previous = previous,
                         .next = TG_NONE,
                         .fetch_at = (int32_t)tg_max(self->home_written[tensor] + 1, self->run->first_place),
                         .bytes = bytes_of(self, tensor),
                         .is_overwritten = access == TG_ACCESS_WRITE && kind != TG_INSTRUCTION_COMPUTE &&
                                           kind != TG_INSTRUCTION_FOR && kind != TG_INSTRUCTION_WHILE};
        if ((self->status = TG_PUSH(self->windows, opened)) != TG_OK) return;
        self->newest[tensor] = self->windows.count - 1;
        if (previous != TG_NONE) self->windows.items[previous].next = self->newest[tensor];
        self->opened_bytes += opened.bytes;
    }
    window *own = &self->windows.items[self->newest[tensor]];
    own->is_streamed = self->newest[tensor] != previous && can_stream(self, tensor);
    own->last = self->place;
    own->opened_bytes = self->opened_bytes;
    own->is_written |= (access & TG_ACCESS_WRITE) != 0;
    own->is_recomputing =
        kind == TG_INSTRUCTION_COMPUTE && self->program->sets.items[self->instruction->set].is_recomputation;
}

/* Windows are listed in the order of their first uses. */
static tg_status find_windows(windower *self, run *each) {
    self->run = each;
    find_reach(self);
    each->first_window = self->windows.count;
    each->first_place = self->place + 1;
    for (int32_t e = each->begin; e < each->end; e++) {
        if (e == each->begin || !tg_entry_ends_pair(self->program, each->list, e)) {
            self->place++;
            self->opened_before = self->opened_bytes;
        }
        visit(self, e, note_use);
    }
    each->window_end = self->windows.count;
    each->place_end = self->place + 1;
    return self->status;
}

static bool is_sharded(const windower *self, const window *each) {
    return self->homes[each->tensor] != each->tensor;
}

static tg_status give_tensor(windower *self, window *each) {
    tg_tensor own = self->program->tensors.items[each->tensor];
    bool is_first = each->previous == TG_NONE;
    if (own.is_transient && is_first && each->next == TG_NONE) return TG_OK;
    self->program->tensors.items[each->tensor].is_offloaded = !is_sharded(self, each);
    each->store_at = each->last + 1;
    if (each->is_streamed) return TG_OK;
    each->fetches = !each->is_overwritten && !(own.is_transient && is_first);
    /* What a step's beginning made may be changed by one micro-batch for the next. */
    each->stores = each->is_written &&
                   (!own.is_transient || each->next != TG_NONE || self->compiler->out->micro_batch_count > 1);
    own.is_transient = true;
    own.is_state = own.is_offloaded = false;
    each->own = self->program->tensors.count;
    return TG_PUSH(self->program->tensors, own);
}

/* Whether one more transfer may be under way beside `count` others. */
static bool is_in_reach(const run *each, int64_t bytes, int32_t count) {
    return bytes <= (count == 0 ? each->lone_reach : each->reach);
}

static int compare_last_uses(const void *left, const void *right) {
    const window *a = *(const window *const *)left;
    const window *b = *(const window *const *)right;
    return a->last != b->last ? a->last - b->last : (a > b) - (a < b);
}

/* A store starts when its window has been written. Its place says how long that memory is kept for it. */
static void delay_stores(const windower *self, const run *each, window **stores, int32_t count) {
    qsort((void *)stores, (size_t)count, sizeof(window *), compare_last_uses);
    for (int32_t i = 0; i < count; i++) {
        window *own = stores[i];
        int64_t bytes = own->bytes;
        for (int32_t j = i + 1; !is_sharded(self, own) && is_in_reach(each, bytes, j - i - 1); j++) {
            own->store_at = j < count ? stores[j]->last + 1 : each->place_end;
            if (j == count) break;
            bytes += stores[j]->bytes;
        }
        if (own->next != TG_NONE)
            own->store_at = (int32_t)tg_min(own->store_at, self->windows.items[own->next].first);
    }
}

static void hasten_fetches(const windower *self, const run *each, window **fetches, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        window *own = fetches[i];
        int32_t place = own->first;
        int64_t bytes = own->bytes;
        for (int32_t j = i - 1; is_in_reach(each, bytes, i - 1 - j); j--) {
            place = j >= 0 ? fetches[j]->first : each->first_place;
            if (j < 0) break;
            bytes += fetches[j]->bytes;
        }
        /* The last window that changed the tensor may not be the one just before. */
        for (int32_t w = own->previous; w >= each->first_window; w = self->windows.items[w].previous) {
            if (!self->windows.items[w].is_written) continue;
            place = (int32_t)tg_max(place, self->windows.items[w].store_at);
            break;
        }
        own->fetch_at = (int32_t)tg_max(own->fetch_at, place);
    }
}

/* Appends the instruction that fills a window, or that writes it back. A replica keeps only its own shard. */
static tg_status append_move(windower *self, tg_instruction_list *list, tg_phase phase, const window *each,
                             bool fills) {
    tg_program *program = self->program;
    int32_t home = self->homes[each->tensor];
    tg_instruction move = {fills ? TG_INSTRUCTION_LOAD : TG_INSTRUCTION_STORE,
                           .tensor = fills ? home : each->own, .destination = fills ? each->own : home};
    if (is_sharded(self, each)) {
        const tg_tensor *shard = &program->tensors.items[home];
        bool is_per_micro_batch = phase != TG_PHASE_BEGIN && phase < TG_PHASE_UPDATE;
        move.kind = TG_INSTRUCTION_COLLECTIVE;
        move.channel = program->channels.count;
        TG_TRY(
            TG_PUSH(program->channels,
                    (tg_channel){fills ? TG_ROUTE_ALL_GATHER : TG_ROUTE_SHARD, shard->device, shard->device,
                                 shard->type, tg_shape_count(&shard->shape),
                                 .depth = is_per_micro_batch ? self->compiler->out->micro_batch_count : 1}));
    }
    tg_phase_instruction entry = {.phase = phase};
    TG_TRY(tg_program_add_instruction(program, &move, &entry.instruction));
    return TG_PUSH(*list, entry);
}

static void redirect(windower *self, int32_t *tensor) {
    if (*tensor == TG_NONE || *tensor >= self->tensor_count || self->homes[*tensor] == TG_NONE) return;
    const window *own = &self->windows.items[self->newest[*tensor]];
    if (own->own != TG_NONE) *tensor = own->own;
}

static void use_windows(windower *self, int32_t index) {
    tg_instruction *instruction = &self->program->instructions.items[index];
    for (int32_t c = 0; c < instruction->child_count; c++) use_windows(self, instruction->children[c]);
    if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
        const tg_vertex_group *group = self->program->sets.items[instruction->set].groups;
        for (int32_t i = 0; i < group->operand_count; i++) redirect(self, &group->operands[i].tensor);
    } else if (tg_instruction_device(self->program, instruction) != TG_NONE) {
        redirect(self, &instruction->tensor);
        if (tg_instruction_has_destination(instruction)) redirect(self, &instruction->destination);
    }
}

static int compare_fetches(const void *left, const void *right) {
    const window *a = *(const window *const *)left;
    const window *b = *(const window *const *)right;
    return a->fetch_at != b->fetch_at ? a->fetch_at - b->fetch_at : (a > b) - (a < b);
}

static int compare_stores(const void *left, const void *right) {
    const window *a = *(const window *const *)left;
    const window *b = *(const window *const *)right;
    return a->store_at != b->store_at ? a->store_at - b->store_at : compare_last_uses(left, right);
}

/* A run's windows that fetch or store, in the order of their places. Each list ends in NULL. */
static tg_status order_transfers(windower *self, const run *each, window ***out_fetches,
                                 window ***out_stores) {
    int32_t most = each->window_end - each->first_window + 1;
    window **fetches = *out_fetches = TG_HEAP_NEW(&self->compiler->heap, window *, most);
    window **stores = *out_stores = TG_HEAP_NEW(&self->compiler->heap, window *, most);
    if (!fetches || !stores) return TG_NO_MEMORY;
    int32_t fetch_count = 0;
    int32_t store_count = 0;
    for (int32_t w = each->first_window; w < each->window_end; w++) {
        window *own = &self->windows.items[w];
        TG_TRY(give_tensor(self, own));
        if (own->fetches) fetches[fetch_count++] = own;
        if (own->stores) stores[store_count++] = own;
    }
    delay_stores(self, each, stores, store_count);
    hasten_fetches(self, each, fetches, fetch_count);
    qsort((void *)fetches, (size_t)fetch_count, sizeof(window *), compare_fetches);
    qsort((void *)stores, (size_t)store_count, sizeof(window *), compare_stores);
    return TG_OK;
}

static tg_status rewrite_run(windower *self, const run *each, tg_instruction_list *out_list) {
    window **fetch = NULL;
    window **store = NULL;
    TG_TRY(order_transfers(self, each, &fetch, &store));
    const tg_phase_instruction *entries = each->list->items;
    int32_t opened = each->first_window;
    for (int32_t e = each->begin, place = each->first_place;; place++) {
        for (; *store && (*store)->store_at == place; store++)
            TG_TRY(append_move(self, out_list, entries[e - 1].phase, *store, false));
        if (e == each->end) return TG_OK;
        for (; *fetch && (*fetch)->fetch_at == place; fetch++)
            TG_TRY(append_move(self, out_list, entries[e].phase, *fetch, true));
        for (; opened < each->window_end && self->windows.items[opened].first == place; opened++)
            self->newest[self->windows.items[opened].tensor] = opened;
        do {
            use_windows(self, entries[e].instruction);
            TG_TRY(TG_PUSH(*out_list, entries[e]));
        } while (++e < each->end && tg_entry_ends_pair(self->program, each->list, e));
    }
}

static tg_status rewrite_lists(windower *self) {
    TG_TEMPORARY tg_instruction_list list = {0};
    for (const run *each = self->runs.items; each != TG_END(self->runs); each++) {
        TG_TRY(rewrite_run(self, each, &list));
        if (each->end < each->list->count) continue;
        TG_SWAP(tg_instruction_list, list, *each->list);
        list.count = 0;
    }
    int32_t *children = tg_compiler_table(self->compiler, self->setup.count);
    if (!children) return TG_NO_MEMORY;
    for (int32_t e = 0; e < self->setup.count; e++) children[e] = self->setup.items[e].instruction;
    return tg_program_add_instruction(
        self->program,
        &(tg_instruction){TG_INSTRUCTION_SEQUENCE, children, self->setup.count, .tensor = TG_NONE},
        &self->program->setup);
}

static void release(windower *self) {
    tg_free(self->setup.items);
    tg_free(self->windows.items);
    tg_free(self->runs.items);
}

tg_status tg_windows_add(tg_compiler *compiler, const int32_t *homes) {
    tg_program *program = compiler->program;
    int32_t count = program->tensors.count;
    TG_SCOPED(release)
    windower self = {compiler,
                     program,
                     homes,
                     count,
                     .owners = tg_compiler_table(compiler, count),
                     .newest = tg_compiler_table(compiler, count),
                     .home_written = tg_compiler_table(compiler, count),
                     .counted_in = tg_compiler_table(compiler, count),
                     .state_bytes = TG_HEAP_NEW(&compiler->heap, int64_t, program->device_count),
                     .device_bytes = TG_HEAP_NEW(&compiler->heap, int64_t, program->device_count)};
    if (!self.owners || !self.newest || !self.home_written || !self.counted_in || !self.device_bytes ||
        !self.state_bytes)
        return TG_NO_MEMORY;
    for (int32_t t = 0; t < count; t++) {
        const tg_tensor *tensor = &program->tensors.items[t];
        if (homes[t] == TG_NONE) continue;
        if (homes[t] != t) self.owners[homes[t]] = t;
        if (tensor->is_state) self.state_bytes[tensor->device] += bytes_of(&self, t);
    }
    TG_TRY(list_runs(&self));
    for (int32_t r = 0; r < self.runs.count; r++) TG_TRY(find_windows(&self, &self.runs.items[r]));
    return rewrite_lists(&self);
}
