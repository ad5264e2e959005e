#include "compiler/row_sums.h"

#include "base/number.h"
#include "compiler/partials.h"

/* With fewer rows in a block, the partial results would be about as large as the rows. */
enum { FEWEST_ROWS = 16 };

/* The input that is computed last, if the vertices that write it may also read the others. */
static tg_value last_input(const tg_compiler *compiler, const bool *is_updated, const tg_node *node) {
    const tg_graph *graph = compiler->graph;
    tg_value inputs[TG_MAX_INPUTS];
    int count = 0;
    int last = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        inputs[count] = tg_graph_storage(graph, node->inputs[i]);
        if (compiler->cluster_of[inputs[count]] > compiler->cluster_of[inputs[last]]) last = count;
        if (is_updated[inputs[count++]]) return TG_NO_VALUE;
    }
    const tg_node *writer = count > 0 ? tg_graph_info(graph, inputs[last])->producer : NULL;
    if (!writer || writer->loop || writer->guard != node->guard) return TG_NO_VALUE;
    for (int i = 0; i < count; i++) {
        const tg_node *other = tg_graph_info(graph, inputs[i])->producer;
        if (inputs[i] != inputs[last] && other &&
            (other->phase > writer->phase ||
             compiler->cluster_of[inputs[i]] == compiler->cluster_of[inputs[last]]))
            return TG_NO_VALUE;
    }
    /* I takes a part of W's work under every schedule alike. */
    bool is_same_pass = writer->phase == node->phase ||
                        (writer->phase == TG_PHASE_INPUT_GRADIENT && node->phase == TG_PHASE_WEIGHT_GRADIENT);
    return is_same_pass && writer->stage == node->stage ? inputs[last] : TG_NO_VALUE;
}

tg_status tg_row_sums_find(tg_compiler *compiler, const bool *is_updated, tg_row_sums *out_sums) {
    out_sums->compiler = compiler;
    out_sums->value_count = compiler->graph->values.count;
    out_sums->summer = tg_compiler_table(compiler, out_sums->value_count);
    out_sums->partials = TG_HEAP_NEW(&compiler->heap, tg_value *, compiler->clusters.count);
    if (!out_sums->summer || !out_sums->partials) return TG_NO_MEMORY;
    for (int32_t c = compiler->clusters.count - 1; c >= 0; c--) {
        const tg_node *node = compiler->clusters.items[c].nodes[0];
        tg_value input = node->op->sums_rows ? last_input(compiler, is_updated, node) : TG_NO_VALUE;
        if (input != TG_NO_VALUE && tg_dtype_is_float(tg_graph_type(compiler->graph, input)))
            out_sums->summer[input] = c;
    }
    return TG_OK;
}

/* 1 where each sample has a sum of its own, along an axis before the rows, and else 0. */
static int sample_dimensions(const tg_tiling *sum) {
    return sum->grid.axis_count == 3 && sum->grid.axes[0].extent > 1;
}

/* Whether the sum's axes are dimensions of its input in this shape. */
static bool fits(const tg_tiling *sum, const tg_shape *shape) {
    const int columns = sum->grid.axis_count - 1;
    const int first = sample_dimensions(sum);
    const int last = shape->rank - 1;
    return columns > 0 && last > first && sum->grid.axes[columns].extent == shape->size[last] &&
           sum->grid.axes[columns - 1].extent == tg_shape_product(shape, first, last) &&
           (!first || sum->grid.axes[0].extent == shape->size[0]);
}

/* Whether each block is a run of consecutive rows from dimension `first` on, which are then evenly spaced
 * wherever they are stored. */
static bool has_runs_of_rows(const tg_cover *blocks, int first, const tg_grid *grid) {
    bool has_several = false;
    for (int d = first; d < blocks->shape.rank - 1; d++) {
        const tg_reach *reach = &blocks->reach[d];
        const tg_axis *axis = &grid->axes[reach->axis];
        bool is_cut = reach->kind != TG_REACH_FIXED && axis->parts > 1;
        if (is_cut && has_several) return false;
        has_several |= is_cut ? tg_axis_block(axis) * reach->multiplier > 1 : blocks->shape.size[d] > 1;
    }
    return true;
}

/* Changes the covers of a summing node's tiling to ones on the blocks of `input`, if they can be. */
static bool move_onto(tg_tiling *tiling, tg_value input, const tg_cover *blocks, uint32_t cut_axes) {
    const int columns = tiling->grid.axis_count - 1;
    const int rows = columns - 1;
    const int last = blocks->shape.rank - 1;
    for (tg_tiled *operand = tiling->operands; operand < tiling->operands + tiling->operand_count;
         operand++) {
        tg_cover *cover = &operand->cover;
        if (operand->value == TG_NO_VALUE) continue;
        bool is_written = operand->access != TG_ACCESS_READ;
        if (tg_cover_follows(cover, rows)) {
            if (is_written) return false;
            *cover = *blocks;
            continue;
        }
        if (tg_graph_storage(tiling->graph, operand->value) == input || !tg_cover_follows(cover, columns) ||
            cover->shape.rank + __builtin_popcount(cut_axes) > TG_MAX_RANK)
            return false;
        const bool is_per_sample = sample_dimensions(tiling) && tg_cover_follows(cover, 0);
        *cover = tg_cover_whole(&cover->shape);
        if (is_per_sample) cover->reach[0] = blocks->reach[0];
        cover->reach[cover->shape.rank - 1] = blocks->reach[last];
    }
    return true;
}

static int64_t largest_along(const tg_cover *blocks, int dimension, const tg_grid *grid) {
    tg_cover line = tg_cover_whole(&TG_SHAPE(blocks->shape.size[dimension]));
    line.reach[0] = blocks->reach[dimension];
    return tg_cover_largest(&line, grid);
}

/* Adds the sum's work to the split's, unless the blocks are too short or would then overfill a workspace. */
static bool add_work(const tg_tiling *tiling, tg_value input, const tg_cover *blocks,
                     tg_placement *placement) {
    const tg_grid *grid = &placement->grid;
    int64_t block[TG_MAX_AXES] = {1, 1, 1, 1, 1, 1, 1, 1};
    int64_t *size = block + tiling->grid.axis_count - 2;
    const int64_t samples = sample_dimensions(tiling) ? largest_along(blocks, 0, grid) : 1;
    block[0] = samples;
    size[1] = largest_along(blocks, blocks->shape.rank - 1, grid);
    size[0] = tg_cover_largest(blocks, grid) / tg_max(samples * size[1], 1);
    tg_work work = tg_tiling_work(tiling, block);
    tg_split *split = &placement->split;
    double room = (double)work.scratch_bytes;
    for (const tg_tiled *operand = tiling->operands; operand < tiling->operands + tiling->operand_count;
         operand++) {
        if (operand->value == TG_NO_VALUE || tg_graph_storage(tiling->graph, operand->value) == input)
            continue;
        double bytes = sizeof(float) * (double)tg_cover_largest(&operand->cover, grid);
        int64_t rounds = tg_ceil_div(split->vertex_count, tiling->target->tile_count);
        work.bytes += bytes;
        room += bytes * (double)(operand->access == TG_ACCESS_READ ? 1 : rounds);
    }
    if (size[0] < FEWEST_ROWS || split->workspace_bytes + room > tg_workspace_limit(tiling->target))
        return false;
    split->workspace_bytes += room;
    split->work.operations += work.operations;
    split->work.bytes += work.bytes;
    split->work.scratch_bytes = tg_max(split->work.scratch_bytes, work.scratch_bytes);
    return true;
}

static tg_status take_sum(tg_row_sums *sums, int32_t written, tg_placement *placement,
                          tg_fused_kernel *fused_kernel) {
    tg_compiler *compiler = sums->compiler;
    const tg_value input = fused_kernel->values[written];
    const tg_cover *blocks = &fused_kernel->operands[written].cover;
    const tg_grid *grid = &placement->grid;
    const int32_t cluster = sums->summer[input];
    const tg_node *node = compiler->clusters.items[cluster].nodes[0];
    tg_tiling *tiling = &sums->tiling;
    tg_tiling_describe(compiler->graph, node, compiler->target, tiling);
    const int first = sample_dimensions(tiling);
    uint32_t row_axes = 0;
    for (int d = first; d < blocks->shape.rank - 1; d++)
        if (blocks->reach[d].kind != TG_REACH_FIXED && grid->axes[blocks->reach[d].axis].parts > 1)
            row_axes |= 1U << blocks->reach[d].axis;
    if (!tg_fused_kernel_has_room(fused_kernel, tiling) || !fits(tiling, &blocks->shape) ||
        !has_runs_of_rows(blocks, first, grid) || !move_onto(tiling, input, blocks, row_axes) ||
        !add_work(tiling, input, blocks, placement))
        return TG_OK;
    tg_value *partials = sums->partials[cluster] = tg_compiler_table(compiler, tiling->operand_count);
    if (!partials) return TG_NO_MEMORY;
    for (int i = 0; i < tiling->operand_count; i++) {
        tg_tiled *operand = &tiling->operands[i];
        if (operand->value == TG_NO_VALUE || operand->access == TG_ACCESS_READ) continue;
        TG_TRY(tg_partials_redirect(compiler, node, tiling, operand, grid, row_axes));
        partials[i] = operand->value;
    }
    TG_TRY(tg_fused_kernel_add(compiler, tiling, &compiler->program->heap, fused_kernel));
    if (compiler->reads[input] == 1 && fused_kernel->operands[written].type == TG_F32) {
        /* Nothing else reads it, so it stays in the vertex. */
        fused_kernel->operands[written].tensor = compiler->out->tensor_of.items[input] = TG_NONE;
        fused_kernel->operands[written].may_overwrite = 0;
    }
    return TG_OK;
}

tg_status tg_row_sums_take(tg_row_sums *sums, tg_placement *placement, tg_fused_kernel *fused_kernel) {
    for (int32_t i = 0, count = fused_kernel->operand_count; i < count; i++) {
        const tg_operand *operand = &fused_kernel->operands[i];
        if (operand->access == TG_ACCESS_WRITE && operand->tensor != TG_NONE &&
            fused_kernel->values[i] < sums->value_count && sums->summer[fused_kernel->values[i]] != TG_NONE)
            TG_TRY(take_sum(sums, i, placement, fused_kernel));
    }
    return TG_OK;
}
