/* A vocabulary head and its loss, serialised over slices of rows, so that the logits are never whole.
 *
 * The head is every node that touches a value as large as the logits, in the forward and the backward pass.
 * The loss's seed is known before the step, so each slice can go through all of them before the next begins,
 * and nothing is computed twice. They all become part of I. What a node gives by rows is joined again, and
 * what it sums over rows, such as the weight's gradient, is added up in place: straight into the step's
 * total, if that is all that it is for.
 *
 * The tiling rules say which operands follow the rows. The choice follows from sizes alone, so the schedule
 * has no say in the bits. */
#include <math.h>

#include "compiler/layers.h"
#include "graph/ops/concat.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/reshape.h"
#include "graph/ops/slice.h"

/* What a slice's logits should take at most: bytes, and a share of the device's memory. */
static const double SLICE_BYTES = 32 << 20, SLICE_SHARE = 1.0 / 32;
/* Each slice reads the whole weight and adds to its gradient, which fewer rows would not repay. Each is
 * compiled by itself. */
enum { FEWEST_ROWS = 256, MOST_SLICES = 64, ROW_GRANULE = 16 };

/* Bit i: that operand has the head's rows. */
typedef struct row_operands {
    uint32_t inputs, outputs;
} row_operands;

typedef struct member {
    const tg_node *node;
    row_operands has_rows;
} member;

/* Of a value that is stored, and not of its reshapings. */
typedef struct value_part {
    bool is_wide;   /* it is to exist only in slices */
    bool is_inside; /* the head computes it */
    int32_t place;  /* of its node */
    tg_value slice; /* the present one */
    int32_t reads;
    const tg_node *accumulation; /* the last node that adds it to a total, or NULL */
} value_part;

typedef struct head {
    tg_compiler *compiler;
    tg_graph *graph;
    tg_value logits;
    int64_t rows, classes, slice_rows;
    int32_t place; /* of its first node in the backward pass, where the slices go */
    int32_t value_count;
    value_part *parts;
    bool *is_member; /* by node */
    TG_LIST(member) members;
    int32_t visited; /* nodes, while rewriting */
} head;

static value_part *part_of(const head *self, tg_value value) {
    return &self->parts[tg_graph_storage(self->graph, value)];
}

static bool is_wide(const head *self, tg_value value) {
    return value != TG_NO_VALUE && part_of(self, value)->is_wide;
}

/* How many of the leading dimensions make up the rows, or 0 if none do. */
static int row_rank(const head *self, const tg_shape *shape) {
    for (int rank = 1; rank <= shape->rank; rank++)
        if (tg_shape_product(shape, 0, rank) == self->rows) return rank;
    return 0;
}

/* The axes that an operand's rows follow point for point, as bits; or 0. The last may run on into the
 * columns.
 */
static uint32_t row_axes(const head *self, const tg_cover *cover) {
    uint32_t axes = 0;
    for (int d = 0; tg_shape_product(&cover->shape, 0, d) % self->rows; d++) {
        if (d == cover->shape.rank) return 0;
        const tg_reach *reach = &cover->reach[d];
        if (cover->shape.size[d] == 1) continue;
        if (reach->kind != TG_REACH_WINDOW || reach->multiplier != 1 || reach->divisor != 1 || reach->low ||
            reach->high)
            return 0;
        axes |= 1U << reach->axis;
    }
    return axes;
}

static bool follows_any(const tg_cover *cover, uint32_t axes) {
    for (int a = 0; a < TG_MAX_AXES; a++)
        if (axes >> a & 1U && tg_cover_follows(cover, a)) return true;
    return false;
}

/* Sets the bits of the values that have the rows. False if one can be neither sliced, left whole nor summed.
 */
static bool sort_operands(const head *self, const tg_tiling *tiling, uint32_t axes, const tg_value *values,
                          int count, uint32_t *out_has_rows) {
    for (int i = 0; i < count; i++) {
        for (int o = 0; values[i] != TG_NO_VALUE && o < tiling->operand_count; o++) {
            const tg_tiled *operand = &tiling->operands[o];
            if (operand->value != values[i]) continue;
            const bool is_summed = !operand->combine && tg_graph_type(self->graph, values[i]) == TG_F32;
            if (row_axes(self, &operand->cover) == axes &&
                row_rank(self, tg_graph_shape(self->graph, values[i])))
                *out_has_rows |= 1U << i;
            else if (follows_any(&operand->cover, axes) || is_wide(self, values[i]) ||
                     (operand->access != TG_ACCESS_READ && !is_summed))
                return false;
        }
    }
    return true;
}

/* Whether a node that touches a wide value can work on slices of its rows. */
static bool can_slice(const head *self, const tg_node *node, row_operands *out_has_rows) {
    if (!node->op->tile || node->op->updates || node->op->has_effect || node->is_kept ||
        node->guard != TG_NO_VALUE || node->stage != tg_graph_info(self->graph, self->logits)->stage)
        return false;
    tg_tiling tiling;
    tg_tiling_describe(self->graph, node, self->compiler->target, &tiling);
    uint32_t axes = 0;
    for (int o = 0; o < tiling.operand_count; o++)
        if (is_wide(self, tiling.operands[o].value)) axes = row_axes(self, &tiling.operands[o].cover);
    *out_has_rows = (row_operands){0};
    return axes && !(axes & ~tiling.sliceable_axes) &&
           sort_operands(self, &tiling, axes, node->inputs, node->input_count, &out_has_rows->inputs) &&
           sort_operands(self, &tiling, axes, node->outputs, node->output_count, &out_has_rows->outputs);
}

static bool touches_wide(const head *self, const tg_node *node) {
    bool touches = false;
    for (int i = 0; i < node->input_count; i++) touches |= is_wide(self, node->inputs[i]);
    for (int i = 0; i < node->output_count; i++) touches |= is_wide(self, node->outputs[i]);
    return touches && !node->op->is_alias;
}

/* Returns whether any was not wide before. */
static bool widen(head *self, const tg_value *values, uint32_t has_rows) {
    bool has_grown = false;
    for (int i = 0; has_rows >> i; i++) {
        if (!(has_rows >> i & 1U) || is_wide(self, values[i])) continue;
        const tg_value_info *info = tg_graph_info(self->graph, tg_graph_storage(self->graph, values[i]));
        if (info->producer && tg_shape_count(&info->shape) == self->rows * self->classes)
            has_grown = part_of(self, values[i])->is_wide = true;
    }
    return has_grown;
}

/* Spreads from the logits. Returns whether all the members can be sliced. */
static bool find_members(head *self) {
    self->parts[self->logits].is_wide = true;
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        self->members.count = 0;
        for (int32_t n = 0; n < self->graph->nodes.count; n++) {
            member found = {self->graph->nodes.items[n], {0}};
            if (!(self->is_member[n] = touches_wide(self, found.node))) continue;
            if (!can_slice(self, found.node, &found.has_rows) ||
                !tg_graph_check(self->graph, TG_PUSH(self->members, found)))
                return false;
            has_grown |= widen(self, found.node->inputs, found.has_rows.inputs);
            has_grown |= widen(self, found.node->outputs, found.has_rows.outputs);
        }
    }
    return true;
}

static void find_place(head *self) {
    for (int32_t n = self->graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = self->graph->nodes.items[n];
        if (self->is_member[n] && node->phase != TG_PHASE_FORWARD) self->place = n;
        for (int i = 0; i < node->output_count; i++) {
            self->parts[node->outputs[i]].place = n;
            self->parts[node->outputs[i]].is_inside = self->is_member[n];
        }
    }
}

static void count_reads(head *self) {
    const tg_graph *graph = self->graph;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; !node->op->is_alias && i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) part_of(self, node->inputs[i])->reads++;
        if (tg_accumulates(node)) part_of(self, node->inputs[0])->accumulation = node;
    }
    for (int32_t r = 0; r < graph->results.count; r++) part_of(self, graph->results.items[r].value)->reads++;
}

/* The total over micro-batches that alone takes a member's sum, or TG_NO_VALUE. */
static tg_value total_for(const head *self, const member *each, int output) {
    const value_part *part = &self->parts[each->node->outputs[output]];
    const bool is_taken = !(each->has_rows.outputs >> output & 1U) && part->accumulation && part->reads == 1;
    return is_taken ? tg_sum_added_to(part->accumulation) : TG_NO_VALUE;
}

static bool is_done_in_slices(const head *self, const tg_node *node) {
    for (const member *each = self->members.items; tg_accumulates(node) && each != TG_END(self->members);
         each++)
        for (int i = 0; i < each->node->output_count; i++)
            if (total_for(self, each, i) == tg_sum_added_to(node)) return true;
    return false;
}

/* Whether all that the head reads is there at its place, as it was, and nothing needs a result sooner. A
 * buffer that the forward pass changes is state. */
static bool can_move(const head *self) {
    const tg_graph *graph = self->graph;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE || is_wide(self, node->inputs[i])) continue;
            const value_part *part = part_of(self, node->inputs[i]);
            const tg_role role = tg_graph_info(graph, tg_graph_storage(graph, node->inputs[i]))->role;
            if (self->is_member[n] ? part->is_inside || part->place > self->place || role == TG_ROLE_STATE
                                   : part->is_inside && n < self->place)
                return false;
        }
    }
    for (int32_t r = 0; r < graph->results.count; r++)
        if (is_wide(self, graph->results.items[r].value)) return false;
    return self->place > 0;
}

/* The logits and their gradient shrink, but a sum is now stored whole, where an update might have taken it
 * block by block. */
static bool saves_memory(const head *self) {
    int64_t saved = 2 * (self->rows - self->slice_rows) * self->classes;
    for (const member *each = self->members.items; each != TG_END(self->members); each++)
        for (int i = 0; i < each->node->output_count; i++)
            if (!(each->has_rows.outputs >> i & 1U) && total_for(self, each, i) == TG_NO_VALUE)
                saved -= tg_shape_count(tg_graph_shape(self->graph, each->node->outputs[i]));
    return saved > 0;
}

static tg_value as_rows(tg_graph *graph, tg_value x, int64_t rows) {
    return tg_reshape(graph, x, &TG_SHAPE(rows, tg_shape_count(tg_graph_shape(graph, x)) / rows));
}

/* What a member reads in a slice. It keeps its rank, for the sake of broadcasting. */
static tg_value operand_for(head *self, tg_value value, bool has_rows, int64_t begin, int64_t end) {
    tg_graph *graph = self->graph;
    if (value == TG_NO_VALUE) return value;
    const tg_value stored = tg_graph_storage(graph, value);
    tg_shape shape = *tg_graph_shape(graph, value);
    if (!has_rows) return tg_reshape(graph, stored, &shape);
    value_part *part = &self->parts[stored];
    if (part->slice == TG_NO_VALUE) {
        part->slice = tg_slice_axis(graph, as_rows(graph, stored, self->rows), 0, begin, end, 1);
        if (part->slice != TG_NO_VALUE)
            graph->values.items[part->slice]->full_precision |= tg_graph_info(graph, stored)->full_precision;
    }
    const int rank = row_rank(self, &shape);
    for (int d = 0; d < rank; d++) shape.size[d] = d == rank - 1 ? end - begin : 1;
    return tg_reshape(graph, part->slice, &shape);
}

/* `pieces` has a row of MOST_SLICES for each of the member's results. A sum is kept in its first. */
static void add_member(head *self, const member *each, int32_t slice, tg_value (*pieces)[MOST_SLICES]) {
    tg_graph *graph = self->graph;
    const tg_node *node = each->node;
    const int64_t begin = slice * self->slice_rows;
    const int64_t end = tg_min(begin + self->slice_rows, self->rows);
    graph->layer = node->layer;
    graph->origin = node->origin;
    tg_value inputs[TG_MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = operand_for(self, node->inputs[i], each->has_rows.inputs >> i & 1U, begin, end);
    const tg_outputs made = tg_graph_add(graph, node->op, node->attributes, inputs, node->input_count);
    for (int i = 0; i < node->output_count && graph->status == TG_OK; i++) {
        const tg_value whole = node->outputs[i];
        const bool is_summed = !(each->has_rows.outputs >> i & 1U);
        graph->values.items[made.at[i]]->full_precision |=
            is_summed || whole == self->logits || tg_graph_info(graph, whole)->full_precision;
        self->parts[whole].slice = made.at[i];
        pieces[i][slice] = is_summed ? made.at[i] : as_rows(graph, made.at[i], end - begin);
        const tg_value total = total_for(self, each, i);
        if (total != TG_NO_VALUE)
            tg_add_into(graph, tg_reshape(graph, made.at[i], tg_graph_shape(graph, total)), total);
        else if (is_summed && slice > 0)
            tg_add_into(graph, made.at[i], pieces[i][0]);
    }
}

/* A total otherwise starts afresh in the step's first W, which may come after several of these. */
static void clear_totals(const head *self) {
    tg_graph *graph = self->graph;
    graph->phase = TG_PHASE_BEGIN;
    for (const member *each = self->members.items; each != TG_END(self->members); each++) {
        graph->layer = each->node->layer;
        for (int i = 0; i < each->node->output_count; i++)
            if (total_for(self, each, i) != TG_NO_VALUE)
                tg_assign(graph, tg_graph_scalar(graph, TG_F32, 0), total_for(self, each, i));
    }
}

static void add_slices(head *self) {
    tg_graph *graph = self->graph;
    const int32_t slice_count = (int32_t)tg_ceil_div(self->rows, self->slice_rows);
    tg_value(*pieces)[TG_MAX_OUTPUTS][MOST_SLICES] = (void *)tg_compiler_table(
        self->compiler, (int64_t)self->members.count * TG_MAX_OUTPUTS * MOST_SLICES);
    if (!pieces) {
        tg_graph_check(graph, TG_NO_MEMORY);
        return;
    }
    graph->guard = TG_NO_VALUE;
    clear_totals(self);
    graph->phase = TG_PHASE_INPUT_GRADIENT;
    for (int32_t slice = 0; slice < slice_count; slice++) {
        for (tg_value v = 0; v < self->value_count; v++) self->parts[v].slice = TG_NO_VALUE;
        for (int32_t m = 0; m < self->members.count; m++)
            add_member(self, &self->members.items[m], slice, pieces[m]);
    }
    for (int32_t m = 0; m < self->members.count; m++) {
        const member *each = &self->members.items[m];
        graph->layer = each->node->layer;
        for (int i = 0; i < each->node->output_count; i++) {
            const tg_value old = each->node->outputs[i];
            if (is_wide(self, old)) continue;
            const tg_value whole = each->has_rows.outputs >> i & 1U
                                       ? tg_concat(graph, pieces[m][i], slice_count, 0)
                                       : pieces[m][i][0];
            tg_graph_replace(graph, old, tg_reshape(graph, whole, tg_graph_shape(graph, old)));
        }
    }
}

static void replace_members(tg_graph *graph, tg_node *node, void *context) {
    head *self = context;
    if (self->visited == self->place) add_slices(self);
    if (!self->is_member[self->visited++] && !is_done_in_slices(self, node)) tg_graph_keep(graph, node);
}

int64_t tg_head_slice_rows(const tg_target *target, int64_t rows, int64_t classes) {
    /* A GPU has no cache for a slice to stay in, and each costs its launches. */
    const double bytes = fmin(target->tensors_in_large_memory ? INFINITY : SLICE_BYTES,
                              SLICE_SHARE * tg_device_capacity(target));
    const double wanted = ceil((double)rows * (double)classes * sizeof(float) / bytes);
    const int64_t count = (int64_t)fmin(wanted, (double)tg_min(rows / FEWEST_ROWS, MOST_SLICES));
    return count < 2 ? rows : tg_round_up(tg_ceil_div(rows, count), ROW_GRANULE);
}

static tg_status serialize(tg_compiler *compiler, const tg_node *loss) {
    tg_graph *graph = compiler->graph;
    const tg_shape *shape = tg_graph_shape(graph, loss->inputs[0]);
    if (shape->rank != 2) return TG_OK;
    head self = {compiler,       graph,          tg_graph_storage(graph, loss->inputs[0]),
                 shape->size[0], shape->size[1], .value_count = graph->values.count};
    self.slice_rows = tg_head_slice_rows(compiler->target, self.rows, self.classes);
    if (self.slice_rows >= self.rows || !tg_graph_info(graph, self.logits)->producer) return TG_OK;
    self.parts = TG_HEAP_NEW(&compiler->heap, value_part, graph->values.count);
    self.is_member = TG_HEAP_NEW(&compiler->heap, bool, graph->nodes.count);
    if (!self.parts || !self.is_member) return TG_NO_MEMORY;
    if (find_members(&self)) {
        find_place(&self);
        count_reads(&self);
        if (can_move(&self) && saves_memory(&self)) tg_graph_rewrite(graph, replace_members, &self);
    }
    tg_free(self.members.items);
    return tg_graph_prune(graph);
}

/* The backward entry is seeded only after its forward pass has given the loss. */
tg_status tg_pass_serialize(tg_compiler *compiler) {
    const tg_compilation *out = compiler->out;
    if (out->mode != TG_MODE_TRAINING || out->entry_point != TG_ENTRY_STEP) return TG_OK;
    for (const tg_term *term = out->terms.items; term != TG_END(out->terms); term++) {
        const tg_node *loss =
            tg_graph_info(compiler->graph, compiler->graph->results.items[term->result].value)->producer;
        if (loss && loss->phase == TG_PHASE_FORWARD) TG_TRY(serialize(compiler, loss));
    }
    return TG_OK;
}
