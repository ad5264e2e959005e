#include "compiler/gradient_sums.h"

#include <string.h>

#include "compiler/gradient_norm.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/expand.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/pack.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshard.h"
#include "graph/ops/sparse_rows.h"
#include "graph/ops/transfer.h"
#include "graph/ops/weight_use.h"

/* A micro-batch's share. Lists pay while the whole step's are shorter than half of the table. They are
 * sorted on one tile, so they must also fit in half of its workspace. */
static tg_gradient split_share(const tg_update_builder *self, const tg_step_weight *item,
                               const tg_weight_copy *place) {
    enum { ROWS_PER_LOOKUP = 2, BYTES_PER_LOOKUP = 64 };
    const tg_compiler *compiler = self->compiler;
    tg_value share = compiler->gradient_of[place->value];
    if (tg_gradient_is_returned(compiler, place->info) || place->info->has_partial_gradient)
        return tg_dense_gradient(share);
    int64_t lists = (int64_t)compiler->out->micro_batch_count * self->replicas;
    if (tg_update_reads(self, "lookups", item))
        return tg_find_sparse_part(self->graph, share, INT32_MAX / lists, 0);
    int64_t most = tg_min((int64_t)tg_workspace_limit(compiler->target) / BYTES_PER_LOOKUP, INT32_MAX);
    return tg_find_sparse_part(self->graph, share, most / lists / item->copy_count, ROWS_PER_LOOKUP * lists);
}

static tg_value collect(tg_update_builder *self, const tg_weight_copy *place, const char *suffix,
                        tg_value x) {
    tg_graph *graph = self->graph;
    tg_shape shape =
        TG_SHAPE(self->compiler->out->micro_batch_count, tg_shape_count(tg_graph_shape(graph, x)));
    tg_value all = tg_copy_add_state(graph, place, suffix, tg_graph_type(graph, x), &shape);
    tg_collect(graph, x, all);
    return all;
}

/* A stage's share of the gradient, over the whole step. */
static tg_gradient share_of(tg_update_builder *self, const tg_step_weight *item,
                            const tg_weight_copy *place) {
    tg_graph *graph = self->graph;
    tg_enter_copy(graph, place, TG_PHASE_WEIGHT_GRADIENT);
    tg_gradient share = split_share(self, item, place);
    /* Even one micro-batch's are copied, since no stash outlasts W. */
    if (tg_has_sparse_part(&share) && tg_update_phase(self, item) == TG_PHASE_UPDATE) {
        share.sparse.indices = collect(self, place, "grad_indices", share.sparse.indices);
        share.sparse.rows = collect(self, place, "grad_rows", share.sparse.rows);
    }
    if (share.dense == TG_NO_VALUE) return share;
    if (self->compiler->out->micro_batch_count > 1) {
        tg_value total = tg_copy_add_state(graph, place, "grad", TG_F32, tg_graph_shape(graph, share.dense));
        if (total != TG_NO_VALUE)
            graph->values.items[total]->full_precision = tg_gradient_is_returned(self->compiler, place->info);
        tg_accumulate(graph, share.dense, total);
        share.dense = total;
    }
    if (place->info->has_partial_gradient) {
        tg_enter_copy(graph, place, tg_update_phase(self, item));
        share.dense = tg_group_all_reduce(graph, share.dense);
    }
    if (tg_gradient_is_returned(self->compiler, place->info)) {
        tg_enter_copy(graph, place, TG_PHASE_UPDATE);
        tg_value plain =
            place->info->is_packed ? tg_unpack(graph, share.dense, &place->info->packing) : share.dense;
        plain = tg_whole_of(graph, plain, place->info);
        tg_port_add(self->compiler, TG_PORT_WEIGHT_GRADIENT, 0,
                    tg_suffixed_name(graph, place->info->name, "grad"), plain);
    }
    return share;
}

static void move_present(tg_graph *graph, tg_gradient *gradient, tg_value (*move)(tg_graph *, tg_value)) {
    if (gradient->dense != TG_NO_VALUE) gradient->dense = move(graph, gradient->dense);
    if (!tg_has_sparse_part(gradient)) return;
    gradient->sparse.indices = move(graph, gradient->sparse.indices);
    gradient->sparse.rows = move(graph, gradient->sparse.rows);
}

/* At home, in the phase of the update. */
static tg_gradient sum_shares(tg_update_builder *self, const tg_step_weight *item) {
    tg_graph *graph = self->graph;
    tg_gradient sum = tg_dense_gradient(TG_NO_VALUE);
    for (int32_t c = 0; c < item->copy_count; c++) {
        tg_gradient share = share_of(self, item, &item->copies[c]);
        tg_enter_copy(graph, item->copies, tg_update_phase(self, item));
        if (!self->form->rule->build) continue;
        move_present(graph, &share, tg_bring);
        /* A total has room for the later stages' shares, which saves a tensor of the weight's size. */
        const tg_value_info *total = tg_graph_info(graph, sum.dense);
        if (share.dense != TG_NO_VALUE && total->role == TG_ROLE_STATE && !total->full_precision) {
            tg_add_into(graph, share.dense, sum.dense);
            share.dense = TG_NO_VALUE;
        }
        tg_gradient_add(graph, &sum, &share, &item->copies->info->shape);
    }
    return sum;
}

/* With replicas a slot is in shards, which are not cut by rows. */
static bool updates_sparsely(const tg_update_builder *self) {
    const tg_update_form *form = self->form;
    return form->rule->build_sparse && !(form->slots & (self->replicas > 1 ? ~0U : form->rule->dense_slots));
}

/* The members of a group each count their share of a weight that they all have. */
static void add_squares(tg_update_builder *self, const tg_step_weight *item, tg_value gradient, float share) {
    tg_graph *graph = self->graph;
    if (!tg_is_split(&item->copies->info->split)) share /= (float)graph->group_size;
    if (self->form->takes_norm)
        tg_squares_add(graph, tg_sum_of_squares(graph, gradient), share, self->squares);
    if (self->form->measures_norm)
        tg_graph_check(
            graph, TG_PUSH(self->compiler->measured, (tg_measured_gradient){gradient, share, TG_NO_VALUE}));
}

/* Every replica has the whole sum, so each counts its share of the squares. */
static void take_sparse(tg_update_builder *self, tg_step_weight *item, tg_gradient *sum) {
    tg_graph *graph = self->graph;
    if (self->replicas > 1) move_present(graph, sum, tg_all_gather);
    tg_coalesced_rows rows = tg_coalesce(graph, &sum->sparse);
    item->keys = rows.keys;
    item->gradient = rows.sums;
    add_squares(self, item, rows.sums, 1.0F / (float)self->replicas);
}

static void take_dense(tg_update_builder *self, tg_step_weight *item, const tg_gradient *sum) {
    tg_graph *graph = self->graph;
    item->gradient = tg_gradient_to_dense(graph, sum, &item->copies->info->shape);
    item->is_tied_table = sum->dense != TG_NO_VALUE && tg_has_sparse_part(sum);
    if (self->replicas > 1) item->gradient = tg_reduce_scatter(graph, item->gradient);
    /* An update that waits for the norm would otherwise have to store the whole table's gradient. */
    bool takes_rows = self->form->takes_norm && sum->dense == TG_NO_VALUE && self->replicas == 1;
    add_squares(self, item, takes_rows ? tg_coalesce(graph, &sum->sparse).sums : item->gradient, 1);
}

static void count_lookups(tg_update_builder *self, tg_step_weight *item, tg_gradient sum) {
    tg_graph *graph = self->graph;
    if (sum.dense != TG_NO_VALUE) {
        tg_graph_fail(
            graph, TG_UNSUPPORTED,
            "the optimiser needs a sparse gradient of '%s', which is dense unless only an embedding "
            "reads it and it is not returned; use another optimiser for it",
            item->copies->info->name);
        return;
    }
    sum.sparse.rows = tg_full(graph, TG_F32, tg_graph_shape(graph, sum.sparse.rows), 1);
    item->lookups = tg_gradient_to_dense(graph, &sum, &item->copies->info->shape);
    if (self->replicas > 1) item->lookups = tg_reduce_scatter(graph, item->lookups);
}

/* The mark may lie in any stage. */
static void count_uses(tg_update_builder *self, tg_step_weight *item, const tg_node *mark) {
    tg_graph *graph = self->graph;
    graph->layer = mark->layer;
    graph->stage = mark->stage;
    graph->phase = TG_PHASE_WEIGHT_GRADIENT;
    tg_value total = tg_copy_add_state(graph, item->copies, "uses", TG_F32, &TG_SHAPE(1));
    if (total != TG_NO_VALUE) graph->values.items[total]->full_precision = true;
    tg_accumulate(graph, mark->outputs[0], total);
    tg_enter_copy(graph, item->copies, TG_PHASE_UPDATE);
    total = tg_all_reduce(graph, tg_bring(graph, total));
    item->uses = item->uses == TG_NO_VALUE ? total : tg_add(graph, item->uses, total);
}

tg_status tg_count_weight_uses(tg_update_builder *self) {
    for (int32_t n = 0, count = self->graph->nodes.count; n < count && self->form->rule->build; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        const char *name = tg_weight_used_by(node);
        for (tg_step_weight *item = self->weights; name && item < self->weights + self->weight_count;
             item++) {
            if (item->last_share == TG_NO_VALUE || strcmp(item->copies->info->name, name) != 0) continue;
            if (tg_update_is_network(self) || self->compiler->out->entry_point != TG_ENTRY_STEP)
                return tg_fail(TG_UNSUPPORTED,
                               "a step may not use '%s'; make whole steps, with a built-in optimiser", name);
            count_uses(self, item, node);
        }
    }
    return self->graph->status;
}

/* An update alone takes what the backward entry has added up. */
void tg_sum_gradient(tg_update_builder *self, tg_step_weight *item) {
    if (self->compiler->out->entry_point == TG_ENTRY_UPDATE) {
        tg_enter_copy(self->graph, item->copies, TG_PHASE_UPDATE);
        item->gradient = tg_copy_add_slot(self, item->copies, TG_GRADIENT_SLOT);
        add_squares(self, item, item->gradient, 1);
        return;
    }
    tg_gradient sum = sum_shares(self, item);
    if (!tg_has_gradient(&sum) && item->copies->info->role == TG_ROLE_PARAMETER &&
        tg_update_reads(self, "gradient", item))
        sum.dense = tg_full(self->graph, TG_F32, &item->copies->info->shape, 0);
    if (!tg_has_gradient(&sum)) return;
    if (tg_update_reads(self, "lookups", item)) count_lookups(self, item, sum);
    if (sum.dense == TG_NO_VALUE && !sum.sparse.panel && updates_sparsely(self))
        take_sparse(self, item, &sum);
    else
        take_dense(self, item, &sum);
}
