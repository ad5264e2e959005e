#include "tiles/memory.h"

#include <string.h>

#include "base/shape.h"
#include "base/size.h"

/* Whole tensors that are streamed side by side stall the core if their addresses agree modulo a page. */
enum { STAGGER_FROM_BYTES = 8192, STAGGER_BYTES = 5 * TG_CACHE_LINE };

typedef struct gap {
    int64_t begin, end;
} gap;

/* In ascending order. */
typedef TG_LIST(gap) gap_list;

/* The unused room below an arena's top. Slivers pile up between long-lived buffers, so only the largest few
 * gaps are searched, and the others wait to be joined by a neighbour. */
typedef struct free_room {
    gap_list open, slivers;
} free_room;

enum { MOST_OPEN_GAPS = 24 };

/* Buffers that are stacked from one end of an arena. */
typedef struct pile {
    free_room room;
    int64_t highest; /* that it has ever been */
} pile;

/* On a tile, workspaces and the tensors that live about as briefly are stacked down from the top. They are
 * the largest, and would otherwise push the others up, where those would then be in their way. */
enum { BOTTOM, TOP, ENDS, BRIEF_INSTRUCTIONS = 3 };

typedef struct planner {
    const tg_program *program;
    tg_memory_kind kind;
    tg_memory_plan *plan;
    pile (*piles)[ENDS];  /* by arena */
    int64_t *sizes;       /* of the buffer in hand, by tile */
    bool *is_overwritten; /* by tensor: another has taken over its room */
} planner;

void tg_tensor_tile_bytes(const tg_program *program, int32_t tensor, int64_t *per_tile) {
    const tg_tensor *about = &program->tensors.items[tensor];
    memset(per_tile, 0, (size_t)program->target.tile_count * sizeof *per_tile);
    if (!about->is_offloaded)
        tg_mapping_add_room(&about->mapping, (int64_t)tg_dtype_bytes(about->type), per_tile);
}

static void workspace_tile_bytes(const tg_program *program, const tg_instruction *instruction,
                                 int64_t *per_tile) {
    memset(per_tile, 0, (size_t)program->target.tile_count * sizeof *per_tile);
    if (instruction->kind != TG_INSTRUCTION_COMPUTE) return;
    const tg_compute_set *set = &program->sets.items[instruction->set];
    for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++) {
        int64_t first = 0;
        for (int32_t i = 0, tile = group->grid.first_tile; i < group->grid.tile_span; i++) {
            if (tg_grid_on_tile(&group->grid, tile, &first) > 0)
                per_tile[tile] = tg_max(per_tile[tile], group->workspace_bytes);
            if (++tile == group->grid.tile_count) tile = 0;
        }
    }
}

int64_t tg_tensor_bytes_on(const tg_program *program, int32_t tensor, int32_t tile) {
    const tg_tensor *about = &program->tensors.items[tensor];
    int64_t count = 0;
    int64_t first = 0;
    for (int32_t p = 0; !about->is_offloaded && p < about->mapping.piece_count; p++) {
        const tg_blocks *piece = &about->mapping.pieces[p];
        count += tg_cover_largest(&piece->cover, &piece->grid) * tg_grid_on_tile(&piece->grid, tile, &first);
    }
    return tg_round_up(count * (int64_t)tg_dtype_bytes(about->type), program->target.alignment);
}

int64_t tg_instruction_bytes_on(const tg_program *program, const tg_instruction *instruction, int32_t tile) {
    if (instruction->kind != TG_INSTRUCTION_COMPUTE) return 0;
    const tg_compute_set *set = &program->sets.items[instruction->set];
    int64_t bytes = 0;
    int64_t first = 0;
    for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++)
        if (tg_grid_on_tile(&group->grid, tile, &first) > 0) bytes = tg_max(bytes, group->workspace_bytes);
    return bytes;
}

int64_t tg_tensor_padded_bytes(const tg_tensor *tensor) {
    int64_t count = tg_shape_count(&tensor->shape);
    if (tensor->shard_count > 1) count = tg_shard_elements(count, tensor->shard_count) * tensor->shard_count;
    return count * (int64_t)tg_dtype_bytes(tensor->type);
}

int64_t tg_tensor_device_bytes(const tg_tensor *tensor) {
    int64_t bytes = tensor->is_view ? 0 : tg_round_up(tg_tensor_padded_bytes(tensor), TG_CACHE_LINE);
    return bytes + (bytes >= STAGGER_FROM_BYTES ? STAGGER_BYTES : 0);
}

int64_t tg_tensor_large_bytes(const tg_tensor *tensor) {
    /* Part of a block could be written only after the rest has been read. */
    enum { BLOCK_BYTES = 4096 };
    return tensor->is_offloaded ? tg_round_up(tg_tensor_bytes(tensor), BLOCK_BYTES) : 0;
}

static void measure_tensor(planner *self, int32_t tensor) {
    if (self->kind == TG_MEMORY_DEVICES) {
        self->sizes[0] = tg_tensor_device_bytes(&self->program->tensors.items[tensor]);
        return;
    }
    int64_t mask = self->program->target.alignment - 1;
    tg_tensor_tile_bytes(self->program, tensor, self->sizes);
    for (int32_t tile = 0; tile < self->plan->arenas_per_device; tile++)
        self->sizes[tile] = (self->sizes[tile] + mask) & ~mask;
}

static int64_t room_in(gap one) {
    return one.end - one.begin;
}

static void remove_gap(gap_list *gaps, int32_t index) {
    gaps->count--;
    memmove(gaps->items + index, gaps->items + index + 1, (size_t)(gaps->count - index) * sizeof(gap));
}

static int64_t height_of(const pile *one) {
    const gap_list *gaps = &one->room.open;
    return gaps->count && gaps->items[gaps->count - 1].end == one->highest
               ? gaps->items[gaps->count - 1].begin
               : one->highest;
}

/* The smallest gap that is large enough, or else the top. */
static int64_t take(pile *from, int64_t bytes) {
    gap_list *gaps = &from->room.open;
    int32_t best = TG_NONE;
    int64_t least = INT64_MAX;
    for (int32_t i = 0; i < gaps->count; i++) {
        int64_t room = room_in(gaps->items[i]);
        bool is_better = room >= bytes && room < least;
        best = is_better ? i : best;
        least = is_better ? room : least;
    }
    if (best != TG_NONE) {
        int64_t offset = gaps->items[best].begin;
        gaps->items[best].begin += bytes;
        if (gaps->items[best].begin == gaps->items[best].end) remove_gap(gaps, best);
        return offset;
    }
    int64_t offset = height_of(from);
    gaps->count -= offset < from->highest;
    from->highest = offset + bytes;
    return offset;
}

/* The place of the first gap that begins at or after an offset. That is mostly near the end, so the search
 * starts there, and leaves the rest of the list out of the cache. */
static int32_t find_gap(const gap_list *gaps, int64_t offset) {
    int32_t low = gaps->count;
    int32_t high = low;
    for (int32_t stride = 1; low > 0 && gaps->items[low - 1].begin >= offset; stride *= 2) {
        high = low - 1;
        low = (int32_t)tg_max(low - stride, 0);
    }
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (gaps->items[middle].begin < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static tg_status insert_gap(gap_list *gaps, int32_t index, gap added) {
    TG_TRY(TG_PUSH(*gaps, added));
    memmove(gaps->items + index + 1, gaps->items + index, (size_t)(gaps->count - 1 - index) * sizeof(gap));
    gaps->items[index] = added;
    return TG_OK;
}

/* Takes a gap's neighbours out of the list and into the gap. Returns the place where it would go. */
static int32_t absorb(gap_list *gaps, gap *freed) {
    int32_t next = find_gap(gaps, freed->begin);
    if (next < gaps->count && gaps->items[next].begin == freed->end) {
        freed->end = gaps->items[next].end;
        remove_gap(gaps, next);
    }
    if (next > 0 && gaps->items[next - 1].end == freed->begin) {
        freed->begin = gaps->items[--next].begin;
        remove_gap(gaps, next);
    }
    return next;
}

static tg_status give_back(free_room *room, gap freed) {
    gap_list *open = &room->open;
    absorb(&room->slivers, &freed);
    int32_t index = absorb(open, &freed);
    TG_TRY(insert_gap(open, index, freed));
    if (open->count <= MOST_OPEN_GAPS) return TG_OK;
    /* The last stays, since the arena may grow from it. */
    int32_t smallest = 0;
    for (int32_t i = 1; i < open->count - 1; i++)
        if (room_in(open->items[i]) < room_in(open->items[smallest])) smallest = i;
    gap sliver = open->items[smallest];
    remove_gap(open, smallest);
    return insert_gap(&room->slivers, find_gap(&room->slivers, sliver.begin), sliver);
}

/* Places `copies` of the buffer in hand. Offsets from the top are negative, until the arenas' sizes are
 * known. */
static tg_status place(planner *self, int32_t device, int end, int32_t copies, int64_t **out_offsets) {
    int32_t width = self->plan->arenas_per_device;
    int32_t rows = self->kind == TG_MEMORY_TILE_SIZES ? 1 : copies;
    int64_t *offsets = *out_offsets = TG_NEW(int64_t, (int64_t)rows * width);
    if (!offsets) return TG_NO_MEMORY;
    for (int32_t tile = 0; tile < width; tile++) {
        if (self->sizes[tile] == 0) continue;
        int64_t arena = (int64_t)device * width + tile;
        pile *piles = self->piles[arena];
        int64_t offset = take(&piles[end], copies * self->sizes[tile]);
        int64_t *bytes = &self->plan->arenas[arena].bytes;
        *bytes = tg_max(*bytes, height_of(&piles[BOTTOM]) + height_of(&piles[TOP]));
        if (end == TOP) offset = -offset - copies * self->sizes[tile];
        for (int64_t row = 0; row < rows; row++)
            offsets[row * width + tile] = offset + row * self->sizes[tile];
    }
    return TG_OK;
}

static void forget(const planner *self, int64_t **offsets) {
    if (self->kind != TG_MEMORY_TILE_SIZES) return;
    tg_free(*offsets);
    *offsets = NULL;
}

static tg_status vacate(planner *self, int32_t device, int64_t **offsets) {
    int32_t width = self->plan->arenas_per_device;
    for (int32_t tile = 0; tile < width; tile++) {
        if (self->sizes[tile] == 0) continue;
        pile *piles = self->piles[(int64_t)device * width + tile];
        const int64_t begin = (*offsets)[tile];
        const int64_t end = begin + self->sizes[tile];
        TG_TRY(begin < 0 ? give_back(&piles[TOP].room, (gap){-end, -begin})
                         : give_back(&piles[BOTTOM].room, (gap){begin, end}));
    }
    forget(self, offsets);
    return TG_OK;
}

static int32_t count_uses(const tg_vertex_group *group, int32_t tensor) {
    int32_t count = 0;
    for (int32_t i = 0; i < group->operand_count; i++) count += group->operands[i].tensor == tensor;
    return count;
}

static bool has_plain_room(const tg_tensor *tensor) {
    return tensor->is_transient && !tensor->is_view &&
           tg_tensor_padded_bytes(tensor) == tg_tensor_bytes(tensor);
}

/* The tensor, dying at this time, whose room a new one can have; or TG_NONE. A store to a cache line that has
 * just been read saves the load of another. */
static int32_t find_overwritten(const planner *self, const tg_liveness *liveness, int32_t time,
                                int32_t tensor) {
    const tg_program *program = self->program;
    const tg_instruction *instruction = &program->instructions.items[liveness->instructions.items[time]];
    if (self->kind != TG_MEMORY_DEVICES || instruction->kind != TG_INSTRUCTION_COMPUTE) return TG_NONE;
    const tg_compute_set *set = &program->sets.items[instruction->set];
    const tg_vertex_group *group = set->groups;
    if (set->group_count != 1 || set->trip_count > 0) return TG_NONE;
    uint64_t candidates = 0;
    for (int32_t i = 0; i < group->operand_count; i++)
        if (group->operands[i].tensor == tensor) candidates |= group->operands[i].may_overwrite;
    for (; candidates; candidates &= candidates - 1) {
        const int32_t old = group->operands[__builtin_ctzll(candidates)].tensor;
        if (has_plain_room(&program->tensors.items[old]) && has_plain_room(&program->tensors.items[tensor]) &&
            liveness->first[old] < time && liveness->last[old] == time && !self->is_overwritten[old] &&
            count_uses(group, old) == 1)
            return old;
    }
    return TG_NONE;
}

static tg_status place_tensor(planner *self, const tg_liveness *liveness, int32_t time, int32_t device,
                              int32_t tensor) {
    int64_t **offsets = self->plan->tensor_offsets;
    const int32_t old = find_overwritten(self, liveness, time, tensor);
    if (old == TG_NONE) {
        measure_tensor(self, tensor);
        const bool is_brief =
            self->kind != TG_MEMORY_DEVICES && liveness->last[tensor] - time <= BRIEF_INSTRUCTIONS;
        return place(self, device, is_brief ? TOP : BOTTOM, 1, &offsets[tensor]);
    }
    self->is_overwritten[old] = true;
    if (!(offsets[tensor] = TG_NEW(int64_t, 1))) return TG_NO_MEMORY;
    *offsets[tensor] = *offsets[old];
    return TG_OK;
}

static tg_status plan_time(planner *self, const tg_liveness *liveness, int32_t time) {
    const tg_instruction *instruction =
        &self->program->instructions.items[liveness->instructions.items[time]];
    int32_t device = tg_instruction_device(self->program, instruction);
    tg_memory_plan *plan = self->plan;
    for (int32_t t = liveness->born[time]; t != TG_NONE; t = liveness->next_born[t])
        TG_TRY(place_tensor(self, liveness, time, device, t));
    if (self->kind != TG_MEMORY_DEVICES && instruction->kind == TG_INSTRUCTION_COMPUTE) {
        workspace_tile_bytes(self->program, instruction, self->sizes);
        TG_TRY(place(self, device, TOP, 1, &plan->workspace_offsets[time]));
        TG_TRY(vacate(self, device, &plan->workspace_offsets[time]));
    }
    for (int32_t t = liveness->dying[time]; t != TG_NONE; t = liveness->next_dying[t]) {
        if (self->is_overwritten[t]) continue;
        measure_tensor(self, t);
        TG_TRY(vacate(self, device, &plan->tensor_offsets[t]));
    }
    return TG_OK;
}

static tg_status place_always_live(planner *self, bool of_state) {
    tg_memory_plan *plan = self->plan;
    for (int32_t t = 0; t < plan->tensor_count; t++) {
        const tg_tensor *tensor = &self->program->tensors.items[t];
        if (tensor->is_transient || tensor->is_offloaded || tensor->is_state != of_state) continue;
        measure_tensor(self, t);
        TG_TRY(place(self, tensor->device, BOTTOM, (int32_t)tg_max(tensor->slot_count, 1),
                     &plan->tensor_offsets[t]));
        forget(self, &plan->tensor_offsets[t]);
    }
    return TG_OK;
}

static void count_from_bottom(const tg_memory_plan *plan, int32_t device, int64_t *offsets) {
    for (int32_t tile = 0; offsets && tile < plan->arenas_per_device; tile++)
        if (offsets[tile] < 0)
            offsets[tile] += plan->arenas[(int64_t)device * plan->arenas_per_device + tile].bytes;
}

static tg_status plan_all(planner *self, const tg_liveness *liveness, int64_t arena_count) {
    tg_memory_plan *plan = self->plan;
    TG_TRY(place_always_live(self, true));
    for (int64_t a = 0; a < arena_count; a++) plan->arenas[a].state_bytes = plan->arenas[a].bytes;
    TG_TRY(place_always_live(self, false));
    for (int64_t a = 0; a < arena_count; a++) plan->arenas[a].always_live_bytes = plan->arenas[a].bytes;
    for (int32_t time = 0; time < plan->time_count; time++) TG_TRY(plan_time(self, liveness, time));
    const tg_program *program = self->program;
    for (int32_t t = 0; t < plan->tensor_count; t++)
        count_from_bottom(plan, program->tensors.items[t].device, plan->tensor_offsets[t]);
    for (int32_t time = 0; time < plan->time_count; time++)
        count_from_bottom(
            plan,
            tg_instruction_device(program, &program->instructions.items[liveness->instructions.items[time]]),
            plan->workspace_offsets[time]);
    return TG_OK;
}

tg_status tg_memory_plan_create(const tg_program *program, const tg_liveness *liveness, tg_memory_kind kind,
                                tg_memory_plan *out_plan) {
    int32_t width = kind == TG_MEMORY_DEVICES ? 1 : program->target.tile_count;
    int64_t arena_count = (int64_t)width * program->device_count;
    *out_plan = (tg_memory_plan){.arenas_per_device = width,
                                 .arenas = TG_NEW(tg_arena_plan, arena_count),
                                 .tensor_offsets = TG_NEW(int64_t *, program->tensors.count),
                                 .workspace_offsets = TG_NEW(int64_t *, liveness->instructions.count),
                                 .tensor_count = program->tensors.count,
                                 .time_count = liveness->instructions.count};
    planner self = {program,
                    kind,
                    out_plan,
                    tg_alloc((size_t)arena_count, sizeof *self.piles),
                    TG_NEW(int64_t, width),
                    TG_NEW(bool, program->tensors.count)};
    tg_status status = TG_NO_MEMORY;
    if (out_plan->arenas && out_plan->tensor_offsets && out_plan->workspace_offsets && self.piles &&
        self.sizes && self.is_overwritten)
        status = plan_all(&self, liveness, arena_count);
    for (int64_t a = 0; self.piles && a < arena_count; a++) {
        for (pile *one = self.piles[a]; one < self.piles[a] + ENDS; one++) {
            tg_free(one->room.open.items);
            tg_free(one->room.slivers.items);
        }
    }
    tg_free(self.piles);
    tg_free(self.sizes);
    tg_free(self.is_overwritten);
    return status;
}

void tg_memory_plan_release(tg_memory_plan *plan) {
    for (int32_t t = 0; plan->tensor_offsets && t < plan->tensor_count; t++) tg_free(plan->tensor_offsets[t]);
    for (int32_t t = 0; plan->workspace_offsets && t < plan->time_count; t++)
        tg_free(plan->workspace_offsets[t]);
    tg_free(plan->tensor_offsets);
    tg_free(plan->workspace_offsets);
    tg_free(plan->arenas);
    *plan = (tg_memory_plan){0};
}
