/* Tile mapping: each cluster becomes a compute set, and one more for each result that is made in parts. A
 * tensor lies in the blocks of the set that writes it; else in those of a reader that needs each element
 * once; else, or if those blocks would overfill their tiles, it is spread over the emptiest tiles. Each stage
 * is mapped as if it had its device to itself, so that the schedule, which says what shares a device, changes
 * nothing here. */
#include <math.h>
#include <string.h>

#include "compiler/gradient_norm.h"
#include "compiler/guards.h"
#include "compiler/layers.h"
#include "compiler/live_calls.h"
#include "compiler/partials.h"
#include "compiler/placement.h"
#include "compiler/row_sums.h"
#include "graph/ops/control.h"
#include "tegula/activity.h"

enum { SPREAD_GRANULE = 64 };
/* A value of the update that outlives this many clusters is waiting for other weights, as for their norm. */
enum { LONG_WAIT = 8 };
/* The share of its spare room that a tile may be crowded by, which leaves some for schedules that stash more
 * than 1f1b; and the least, as a share of the tile. */
static const double SLACK_SHARE = 0.2, LEAST_SLACK = 0.02;

typedef struct mapper {
    tg_compiler *compiler;
    tg_program *program;
    tg_split_memory memory;
    bool is_hopeless;
    int64_t *loads;        /* by stage, then tile: the bytes that live long */
    double *slack;         /* by stage: how many bytes more than its share a tile may be given */
    int32_t *first_reader; /* by cluster: the first other cluster that reads a result */
    bool *is_written;      /* by value: some compute set changes it in place */
    bool *is_stashed;      /* by value: read in another phase than its own */
    bool *waits;           /* by value: see LONG_WAIT */
    int32_t value_count;   /* that those three know of */
    int32_t cluster;       /* the one being mapped */
    tg_row_sums row_sums;
    tg_norm_meter norm_meter;
    tg_guards guards;
    tg_tiling tilings[2]; /* too large for the stack of a caller's thread */
    tg_fused_kernel fused_kernels[2];
} mapper;

static int64_t *load_of(const mapper *self, int32_t stage) {
    return self->loads + (int64_t)stage * self->program->target.tile_count;
}

/* Stashes are counted as 1f1b holds them, as for the cuts. */
static int64_t stash_count(const tg_compilation *out, int32_t stage) {
    return out->mode == TG_MODE_TRAINING ? tg_min(out->stage_count - stage, out->micro_batch_count) : 1;
}

/* How many copies of a value's tensor live long. Partial results never count, so that those of a reported
 * norm move nothing. */
static int64_t lasting_copies(const mapper *self, tg_value value, int32_t tensor, int32_t stage) {
    if (value >= self->value_count) return 0;
    if (!self->program->tensors.items[tensor].is_transient) return 1;
    if (!self->is_stashed[value]) return self->waits[value];
    const tg_node *producer = tg_graph_info(self->compiler->graph, value)->producer;
    return !producer || producer->phase == TG_PHASE_FORWARD ? stash_count(self->compiler->out, stage) : 1;
}

static tg_status map_tensor(mapper *self, int32_t tensor, const tg_blocks *blocks, int32_t stage,
                            int64_t copies) {
    tg_tensor *about = &self->program->tensors.items[tensor];
    about->mapping = (tg_mapping){tg_heap_copy(&self->program->heap, blocks, sizeof *blocks), 1, NULL};
    if (!about->mapping.pieces) return TG_NO_MEMORY;
    if (copies > 0)
        tg_mapping_add_room(&about->mapping, copies * (int64_t)tg_dtype_bytes(about->type),
                            load_of(self, stage));
    return TG_OK;
}

static tg_status spread(mapper *self, int32_t tensor, int32_t stage, int64_t copies) {
    const tg_target *target = &self->program->target;
    if (tensor == TG_NONE || self->program->tensors.items[tensor].mapping.piece_count) return TG_OK;
    tg_blocks blocks =
        tg_blocks_spread(&self->program->tensors.items[tensor].shape, SPREAD_GRANULE, 0, target->tile_count);
    blocks.grid.first_tile = tg_emptiest_tiles(target, load_of(self, stage), blocks.grid.tile_span);
    return map_tensor(self, tensor, &blocks, stage, copies);
}

/* Spreading costs an exchange on every use, so it is for tensors whose blocks would overfill their tiles. */
static tg_status adopt_or_spread(mapper *self, int32_t tensor, const tg_blocks *blocks, int32_t stage,
                                 int64_t copies) {
    const tg_tensor *about = &self->program->tensors.items[tensor];
    const tg_compilation *out = self->compiler->out;
    /* Other schedules than 1f1b may stash this many in any stage. */
    bool may_stash = about->is_transient && out->mode == TG_MODE_TRAINING && out->stage_count > 1;
    int64_t most = may_stash ? tg_min(2 * (int64_t)out->stage_count, out->micro_batch_count) : copies;
    double bytes = (double)most * (double)tg_dtype_bytes(about->type);
    if (copies > 0 && tg_blocks_would_crowd(blocks, bytes, load_of(self, stage), self->slack[stage]))
        return spread(self, tensor, stage, copies);
    return map_tensor(self, tensor, blocks, stage, copies);
}

static tg_status adopt_blocks(mapper *self, const tg_fused_kernel *fused_kernel, const tg_compute_set *set,
                              const tg_node *node) {
    const tg_vertex_group *group = set->groups;
    const tg_grid *grid = &group->grid;
    for (int32_t i = 0; i < group->operand_count; i++) {
        const tg_operand *operand = &group->operands[i];
        tg_value value = fused_kernel->values[i];
        if (operand->tensor == TG_NONE) continue;
        const tg_blocks blocks = {*grid, tg_cover_swept(&operand->cover, tg_set_trip_count(set))};
        bool partitions = tg_cover_partitions(&blocks.cover, grid);
        if (operand->access == TG_ACCESS_WRITE && !partitions && tg_shape_count(&operand->cover.shape) > 0)
            return tg_fail(TG_FAILED, "layer %s: the tiling rule of %s does not write each element once",
                           node->layer, node->op->name);
        bool is_known = value < self->value_count;
        bool waits = operand->access == TG_ACCESS_READ && is_known && self->is_written[value];
        if (!partitions || waits || self->program->tensors.items[operand->tensor].mapping.piece_count)
            continue;
        /* The few tiles that suit one trip may have no room for a whole sequence, however briefly it lives.
         */
        bool is_sequence = !tg_cover_equal(&blocks.cover, &operand->cover);
        int64_t copies = tg_max(lasting_copies(self, value, operand->tensor, node->stage), is_sequence);
        TG_TRY(adopt_or_spread(self, operand->tensor, &blocks, node->stage, copies));
    }
    return TG_OK;
}

/* Of fused kernel `slot`. */
static tg_status add_set(mapper *self, int slot, tg_placement *placement, const tg_node *node,
                         const char *name) {
    tg_heap *heap = &self->program->heap;
    tg_fused_kernel *fused_kernel = &self->fused_kernels[slot];
    TG_TRY(tg_row_sums_take(&self->row_sums, placement, fused_kernel));
    TG_TRY(tg_skip_dead_rows(self->compiler, fused_kernel));
    TG_TRY(tg_norm_meter_take(&self->norm_meter, self->cluster, placement, fused_kernel));
    uint64_t cleared = 0;
    TG_TRY(tg_guards_add(&self->guards, node, fused_kernel, &cleared));
    tg_vertex_group group = {
        .grid = placement->grid,
        .operands = tg_heap_copy(heap, fused_kernel->operands,
                                 (size_t)fused_kernel->operand_count * sizeof(tg_operand)),
        .operand_count = fused_kernel->operand_count,
        .calls = tg_heap_copy(heap, fused_kernel->calls, (size_t)fused_kernel->call_count * sizeof(tg_call)),
        .call_count = fused_kernel->call_count,
        .work = placement->split.work,
        .slicing = placement->split.slicing,
        .is_conditional = node->guard != TG_NO_VALUE,
        .cleared = cleared};
    tg_compute_set set = {.name = name,
                          .layer = node->layer,
                          .origin = node->origin,
                          .device = self->compiler->out->stages[node->stage].device,
                          .groups = tg_heap_copy(heap, &group, sizeof group),
                          .group_count = 1,
                          .trip_count = node->trip_count,
                          .expected_runs = tg_expected_runs(self->compiler->graph, node->guard),
                          .segment = node->segment};
    set.flops = fused_kernel->anchor->flops_per_point * tg_set_expected_trips(&set);
    for (int a = 0; a < group.grid.axis_count; a++) set.flops *= (double)group.grid.axes[a].extent;
    if (!group.operands || !group.calls || !set.groups) return TG_NO_MEMORY;
    if (self->program->target.is_host) tg_group_lead_with_largest(set.groups);
    TG_TRY(adopt_blocks(self, fused_kernel, &set, node));
    return TG_PUSH(self->program->sets, set);
}

/* Writes fused kernel `slot` for tiling `slot`, and searches for its splits. */
static tg_status search(mapper *self, int slot, int32_t serial_axis, const tg_cluster *cluster,
                        tg_candidate *out_candidate) {
    out_candidate->fused_kernel = &self->fused_kernels[slot];
    TG_TRY(tg_fused_kernel_write(self->compiler, &self->tilings[slot], serial_axis, cluster,
                                 &self->program->heap, &self->fused_kernels[slot]));
    return tg_splits_search(&self->program->target, out_candidate->fused_kernel, self->is_hopeless,
                            &self->memory, &out_candidate->shortlist);
}

/* The same, in the best form. Where workspaces force a sum into rounds of small blocks, or into partial
 * results, larger blocks that are serialised may be faster. */
static tg_status consider(mapper *self, int slot, const tg_cluster *cluster, tg_candidate *out_candidate) {
    const tg_target *target = &self->program->target;
    TG_TRY(search(self, slot, TG_NONE, cluster, out_candidate));
    tg_split best = out_candidate->shortlist.splits[0];
    if (target->is_host ||
        (best.vertex_count <= target->tile_count && best.excess == 1 && !best.has_partials))
        return TG_OK;
    int32_t best_axis = TG_NONE;
    for (int32_t axis = 0; axis < self->tilings[slot].grid.axis_count; axis++) {
        if (!tg_can_serialize(&self->tilings[slot], axis)) continue;
        TG_TRY(search(self, slot, axis, cluster, out_candidate));
        if (!tg_split_is_better(&out_candidate->shortlist.splits[0], &best)) continue;
        best = out_candidate->shortlist.splits[0];
        best_axis = axis;
    }
    return self->fused_kernels[slot].serial_axis == best_axis
               ? TG_OK
               : search(self, slot, best_axis, cluster, out_candidate);
}

/* For each operand of tiling 0 that has partial results. Followers go with the set that finishes the chain.
 */
static tg_status add_combines(mapper *self, const tg_cluster *cluster, const tg_value *partials) {
    const tg_node *node = cluster->nodes[0];
    const tg_tiling *anchor = &self->tilings[0];
    for (int i = 0; i < anchor->operand_count; i++) {
        if (partials[i] == TG_NO_VALUE) continue;
        tg_candidate combine;
        tg_partials_describe_combine(anchor, &anchor->operands[i], partials[i], &self->tilings[1]);
        TG_TRY(consider(self, 1, cluster, &combine));
        tg_placement place = tg_place(self->program, load_of(self, node->stage), &combine, NULL);
        TG_TRY(add_set(self, 1, &place, node, "combine"));
    }
    return TG_OK;
}

static tg_status add_sets_with_partials(mapper *self, const tg_cluster *cluster, tg_placement *placement) {
    const tg_node *node = cluster->nodes[0];
    tg_tiling *anchor = &self->tilings[1];
    tg_value partials[TG_MAX_TILED] = {0};
    *anchor = self->tilings[0];
    for (int i = 0; i < anchor->operand_count; i++) {
        tg_tiled *operand = &anchor->operands[i];
        uint32_t axes = tg_split_reduced_axes(anchor, operand, placement->split.parts);
        if (axes) TG_TRY(tg_partials_redirect(self->compiler, node, anchor, operand, &placement->grid, axes));
        partials[i] = axes ? operand->value : TG_NO_VALUE;
    }
    TG_TRY(tg_fused_kernel_write(self->compiler, anchor, self->fused_kernels[0].serial_axis, cluster,
                                 &self->program->heap, &self->fused_kernels[1]));
    TG_TRY(add_set(self, 1, placement, node, node->op->name));
    return add_combines(self, cluster, partials);
}

static bool writes_anything(const tg_tiling *tiling) {
    for (const tg_tiled *operand = tiling->operands; operand < tiling->operands + tiling->operand_count;
         operand++)
        if (operand->value != TG_NO_VALUE && operand->access & TG_ACCESS_WRITE &&
            tg_shape_count(&operand->cover.shape) > 0)
            return true;
    return false;
}

static tg_work uncut_work(const tg_target *target, const tg_fused_kernel *fused_kernel) {
    tg_split whole = {0};
    tg_split_price(target, fused_kernel, (int32_t[TG_MAX_AXES]){1, 1, 1, 1, 1, 1, 1, 1}, &whole);
    const tg_grid *grid = &fused_kernel->anchor->grid;
    double bytes = 0;
    for (const tg_operand *operand = fused_kernel->operands;
         operand < fused_kernel->operands + fused_kernel->operand_count; operand++)
        if (operand->tensor != TG_NONE)
            bytes += (double)tg_cover_largest(&operand->cover, grid) * (double)tg_dtype_bytes(operand->type) *
                     (operand->access == TG_ACCESS_UPDATE ? 2 : 1);
    whole.work.bytes = fmax(bytes - whole.work.unread_bytes, 0);
    return whole.work;
}

static tg_status map_cluster(mapper *self, int32_t index) {
    const tg_compiler *compiler = self->compiler;
    const tg_cluster *cluster = &compiler->clusters.items[index];
    const tg_node *node = cluster->nodes[0];
    tg_tiling_describe(compiler->graph, node, compiler->target, &self->tilings[0]);
    if (!writes_anything(&self->tilings[0])) return TG_OK;
    if (self->row_sums.partials[index]) return add_combines(self, cluster, self->row_sums.partials[index]);
    tg_candidate set;
    tg_candidate next;
    TG_TRY(consider(self, 0, cluster, &set));
    tg_work uncut = uncut_work(compiler->target, set.fused_kernel);
    bool looks_ahead = self->first_reader[index] != TG_NONE && !tg_reads_in_place(compiler->target);
    if (looks_ahead) {
        const tg_cluster *reader = &compiler->clusters.items[self->first_reader[index]];
        tg_tiling_describe(compiler->graph, reader->nodes[0], compiler->target, &self->tilings[1]);
        TG_TRY(consider(self, 1, reader, &next));
    }
    tg_placement placement =
        tg_place(self->program, load_of(self, node->stage), &set, looks_ahead ? &next : NULL);
    TG_TRY(placement.split.has_partials ? add_sets_with_partials(self, cluster, &placement)
                                        : add_set(self, 0, &placement, node, node->op->name));
    self->program->sets.items[cluster->first_set].uncut = uncut;
    return TG_OK;
}

static void note_reads(mapper *self, int32_t index, const tg_node *node) {
    const tg_compiler *compiler = self->compiler;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value value = tg_graph_storage(compiler->graph, node->inputs[i]);
        const tg_node *producer = tg_graph_info(compiler->graph, value)->producer;
        int32_t writer = compiler->cluster_of[value];
        self->is_written[value] |= node->op->tile && node->op->updates >> i & 1U;
        self->is_stashed[value] |= node->phase != (producer ? producer->phase : TG_PHASE_FORWARD);
        self->waits[value] |=
            node->phase == TG_PHASE_UPDATE && writer != TG_NONE && index - writer > LONG_WAIT;
        if (writer != TG_NONE && writer != index && node->op->tile && self->first_reader[writer] == TG_NONE)
            self->first_reader[writer] = index;
    }
}

/* What a tile has to spare, once it holds its share of the stage's weights and stashes, and a workspace. */
static void find_slack(mapper *self) {
    const tg_compilation *out = self->compiler->out;
    const tg_target *target = self->compiler->target;
    for (int32_t s = 0; s < out->stage_count; s++)
        self->slack[s] = tg_device_capacity(target) / target->tile_count;
    for (const tg_layer_cost *layer = out->layers.items; layer < out->layers.items + out->layers.count;
         layer++)
        self->slack[layer->stage] -=
            (layer->weight_bytes + layer->stash_bytes * (double)stash_count(out, layer->stage)) /
            target->tile_count;
    for (int32_t s = 0; s < out->stage_count; s++)
        self->slack[s] = fmax(SLACK_SHARE * self->slack[s], LEAST_SLACK * (double)target->tile_bytes);
}

static tg_status map_all(mapper *self) {
    tg_compiler *compiler = self->compiler;
    tg_compilation *out = compiler->out;
    find_slack(self);
    for (int32_t c = 0; c < compiler->clusters.count; c++)
        for (int32_t n = 0; n < compiler->clusters.items[c].node_count; n++)
            note_reads(self, c, compiler->clusters.items[c].nodes[n]);
    TG_TRY(tg_guards_find(compiler, &self->guards));
    TG_TRY(tg_row_sums_find(compiler, self->is_written, &self->row_sums));
    TG_TRY(tg_norm_meter_init(compiler, self->row_sums.partials, &self->norm_meter));
    for (int32_t c = 0; c < compiler->clusters.count; c++) {
        tg_cluster *cluster = &compiler->clusters.items[c];
        TG_TRY(tg_compiler_may_go_on(compiler));
        tg_activity_show("compiling, at cluster", c + 1, compiler->clusters.count);
        self->cluster = c;
        cluster->first_set = self->program->sets.count;
        if (cluster->nodes[0]->op->tile) TG_TRY(map_cluster(self, c));
        cluster->set_count = self->program->sets.count - cluster->first_set;
    }
    for (tg_value v = 0; v < out->tensor_of.count; v++)
        TG_TRY(spread(self, out->tensor_of.items[v], tg_graph_info(compiler->graph, v)->stage, 1));
    return spread(self, out->step_count_tensor, 0, 1);
}

/* A model that is only a few times too large is still cut with care, since its figures guide the remedies. */
static bool has_hopeless_tensor(const tg_program *program) {
    double most_bytes = 16.0 * (double)program->target.tile_bytes * program->target.tile_count;
    for (const tg_tensor *tensor = program->tensors.items; tensor != TG_END(program->tensors); tensor++)
        if ((double)tg_tensor_bytes(tensor) > most_bytes) return true;
    return false;
}

tg_status tg_pass_mapping(tg_compiler *compiler) {
    tg_heap *heap = &compiler->heap;
    mapper *self = TG_HEAP_NEW(heap, mapper, 1);
    if (!self) return TG_NO_MEMORY;
    self->compiler = compiler;
    self->program = compiler->program;
    self->is_hopeless = has_hopeless_tensor(compiler->program);
    self->value_count = compiler->graph->values.count;
    self->loads =
        TG_HEAP_NEW(heap, int64_t, (int64_t)compiler->out->stage_count * compiler->target->tile_count);
    self->slack = TG_HEAP_NEW(heap, double, compiler->out->stage_count);
    self->first_reader = tg_compiler_table(compiler, compiler->clusters.count);
    self->is_written = TG_HEAP_NEW(heap, bool, self->value_count);
    self->is_stashed = TG_HEAP_NEW(heap, bool, self->value_count);
    self->waits = TG_HEAP_NEW(heap, bool, self->value_count);
    bool is_ready = self->waits && self->loads && self->slack && self->first_reader && self->is_written &&
                    self->is_stashed;
    tg_status status = is_ready ? map_all(self) : TG_NO_MEMORY;
    tg_split_memory_release(&self->memory);
    return status;
}
