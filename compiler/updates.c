/* From each micro-batch's gradients to new weights.
 *
 * Each stage adds up its own share of a weight's gradient. The first stage that has the weight is its home:
 * there the shares are summed in stage order, then over replicas in replica order, each replica taking one
 * shard, which it updates and hands back to all: a reduce-scatter and an all-gather, as in ZeRO. With nothing
 * to wait for, the update runs as part of W instead, where fusion lets it work on each block of the gradient
 * while that is in cache.
 *
 * A table's gradient stays a list of rows for as long as it can: the micro-batches' and the stages' lists are
 * joined, not summed. A rule that can take it so updates those rows alone, in every replica, from all the
 * replicas' lists. For any other it is scattered at the end, one block at a time as the update wants it. */
#include <stdlib.h>
#include <string.h>

#include "compiler/gradient_norm.h"
#include "compiler/update_network.h"
#include "compiler/update_order.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/custom_gradient.h"
#include "graph/ops/expand.h"
#include "graph/ops/logic.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/pack.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshape.h"
#include "graph/ops/reshard.h"
#include "graph/ops/slice.h"
#include "graph/ops/sparse_rows.h"
#include "graph/ops/transfer.h"
#include "graph/ops/weight_use.h"

/* One stage's copy of a weight. */
typedef struct copy {
    const tg_value_info *info;
    tg_value value;
    const char *layer;
    bool is_advanced; /* this stage's forward pass changes it */
} copy;

typedef struct weight {
    copy *copies; /* in stage order */
    int32_t copy_count;
    tg_value
        last_share;    /* values are numbered as they are made, so this tells when the gradient is complete */
    tg_value gradient; /* summed, at home */
    tg_value keys;     /* the rows that `gradient` holds, or TG_NO_VALUE for all */
    tg_value lookups;  /* see tg_trained_weight */
    tg_value uses;     /* in the whole step, at home; TG_NO_VALUE if every step uses it */
    /* Its gradient is a dense share and a list of rows. Their sum must be stored whole, which is best done
     * last, when the stashes are empty. */
    bool is_tied_table;
} weight;

typedef struct updater {
    tg_compiler *compiler;
    tg_graph *graph;
    const tg_update_form *form;
    int32_t replicas;
    weight *weights;
    int32_t weight_count;
    tg_value *squares; /* by stage */
    tg_value *rates;   /* by stage */
    tg_value rates_port, clip_limit;
    tg_update_order order;
} updater;

static int compare_copies(const void *left, const void *right) {
    const copy *a = left;
    const copy *b = right;
    int order = strcmp(a->info->name, b->info->name);
    return order ? order : a->value - b->value;
}

static int compare_weights(const void *left, const void *right) {
    const weight *a = left;
    const weight *b = right;
    return a->last_share != b->last_share ? a->last_share - b->last_share
                                          : a->copies->value - b->copies->value;
}

static void note_use(const tg_graph *graph, copy *by_value, tg_value input, const char *layer, bool changes) {
    tg_value value = tg_graph_storage(graph, input);
    const tg_value_info *info = tg_graph_info(graph, value);
    if (info->role != TG_ROLE_PARAMETER && info->role != TG_ROLE_BUFFER) return;
    if (!by_value[value].info) by_value[value] = (copy){info, value, layer, false};
    by_value[value].is_advanced |= changes;
}

/* In the order in which their gradients become complete. */
static tg_status list_weights(updater *self) {
    const tg_graph *graph = self->graph;
    copy *copies = TG_HEAP_NEW(&self->compiler->heap, copy, graph->values.count);
    if (!copies) return TG_NO_MEMORY;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++)
            note_use(graph, copies, node->inputs[i], node->layer, node->op->updates >> i & 1U);
    }
    for (int32_t r = 0; r < graph->results.count; r++)
        note_use(graph, copies, graph->results.items[r].value, "", false);
    const tg_value *gradient_of = self->compiler->gradient_of;
    int32_t count = 0;
    for (int32_t v = 0; v < graph->values.count; v++)
        if (copies[v].info) copies[count++] = copies[v];
    qsort(copies, (size_t)count, sizeof *copies, compare_copies);

    self->weights = TG_HEAP_NEW(&self->compiler->heap, weight, count);
    if (!self->weights) return TG_NO_MEMORY;
    for (int32_t c = 0; c < count; c++) {
        if (c == 0 || strcmp(copies[c].info->name, copies[c - 1].info->name) != 0)
            self->weights[self->weight_count++] = (weight){&copies[c],  0,           TG_NO_VALUE, TG_NO_VALUE,
                                                           TG_NO_VALUE, TG_NO_VALUE, TG_NO_VALUE, false};
        weight *last = &self->weights[self->weight_count - 1];
        last->copy_count++;
        if (gradient_of) last->last_share = (tg_value)tg_max(last->last_share, gradient_of[copies[c].value]);
    }
    qsort(self->weights, (size_t)self->weight_count, sizeof *self->weights, compare_weights);
    return TG_OK;
}

static void enter(tg_graph *graph, const copy *place, tg_phase phase) {
    graph->layer = place->layer;
    graph->stage = place->info->stage;
    graph->phase = phase;
}

static const char *suffixed(tg_graph *graph, const char *name, const char *suffix) {
    const char *text = tg_heap_format(&graph->heap, "%s.%s", name, suffix);
    return tg_graph_check(graph, text ? TG_OK : TG_NO_MEMORY) ? text : "";
}

static tg_value new_state(tg_graph *graph, const copy *owner, const char *suffix, tg_dtype type,
                          const tg_shape *shape) {
    return tg_graph_source(graph, TG_ROLE_STATE, suffixed(graph, owner->info->name, suffix), type, shape);
}

static void add_store(updater *self, const copy *of, tg_store store) {
    store.name = of->info->name;
    store.layout.is_packed = of->info->is_packed;
    store.layout.packing = of->info->packing;
    store.layout.split = of->info->split;
    tg_graph_check(self->graph, TG_PUSH(self->compiler->out->stores, store));
}

/* A slot that the program changes, or with NULL the replica's shard of the weight. */
static tg_value add_slot(updater *self, const copy *home, const char *slot) {
    tg_shape shape = self->replicas > 1 ? tg_shard_shape(self->graph, home->value) : home->info->shape;
    tg_value value = new_state(self->graph, home, slot ? slot : "shard", TG_F32, &shape);
    add_store(self, home,
              (tg_store){.slot = slot,
                         .value = value,
                         .layout.is_shard = self->replicas > 1,
                         .is_copy = !slot,
                         .changes = true});
    return value;
}

static bool is_network(const updater *self) {
    return self->form->rule == &tg_rule_network;
}

static bool network_reads(const updater *self, const char *role, const weight *item) {
    return tg_update_network_reads(self->form->network, role, item->copies->info->name);
}

/* The copy that the forward pass changes, or NULL. */
static copy *advanced_copy(const weight *item) {
    for (copy *place = item->copies; place < item->copies + item->copy_count; place++)
        if (place->is_advanced) return place;
    return NULL;
}

static tg_phase update_phase(const updater *self, const weight *item) {
    const tg_compilation *out = self->compiler->out;
    bool waits = out->entry_point == TG_ENTRY_UPDATE || out->micro_batch_count > 1 || self->replicas > 1 ||
                 self->form->takes_norm || item->copy_count > 1 || is_network(self) ||
                 item->uses != TG_NO_VALUE || advanced_copy(item);
    return waits ? TG_PHASE_UPDATE : TG_PHASE_WEIGHT_GRADIENT;
}

/* A micro-batch's share. Lists pay while the whole step's are shorter than half of the table. They are
 * sorted on one tile, so they must also fit in half of its workspace. */
static tg_gradient split_share(const updater *self, const weight *item, const copy *place) {
    enum { ROWS_PER_LOOKUP = 2, BYTES_PER_LOOKUP = 64 };
    const tg_compiler *compiler = self->compiler;
    tg_value share = compiler->gradient_of[place->value];
    if (tg_gradient_is_returned(compiler, place->info) || place->info->has_partial_gradient)
        return tg_dense_gradient(share);
    int64_t lists = (int64_t)compiler->out->micro_batch_count * self->replicas;
    if (network_reads(self, "lookups", item))
        return tg_find_sparse_part(self->graph, share, INT32_MAX / lists, 0);
    int64_t most = tg_min((int64_t)tg_workspace_limit(compiler->target) / BYTES_PER_LOOKUP, INT32_MAX);
    return tg_find_sparse_part(self->graph, share, most / lists / item->copy_count, ROWS_PER_LOOKUP * lists);
}

static tg_value collect(updater *self, const copy *place, const char *suffix, tg_value x) {
    tg_graph *graph = self->graph;
    tg_shape shape =
        TG_SHAPE(self->compiler->out->micro_batch_count, tg_shape_count(tg_graph_shape(graph, x)));
    tg_value all = new_state(graph, place, suffix, tg_graph_type(graph, x), &shape);
    tg_collect(graph, x, all);
    return all;
}

/* A stage's share of the gradient, over the whole step. */
static tg_gradient share_of(updater *self, const weight *item, const copy *place) {
    tg_graph *graph = self->graph;
    enter(graph, place, TG_PHASE_WEIGHT_GRADIENT);
    tg_gradient share = split_share(self, item, place);
    /* Even one micro-batch's are copied, since no stash outlasts W. */
    if (tg_has_sparse_part(&share) && update_phase(self, item) == TG_PHASE_UPDATE) {
        share.sparse.indices = collect(self, place, "grad_indices", share.sparse.indices);
        share.sparse.rows = collect(self, place, "grad_rows", share.sparse.rows);
    }
    if (share.dense == TG_NO_VALUE) return share;
    if (self->compiler->out->micro_batch_count > 1) {
        tg_value total = new_state(graph, place, "grad", TG_F32, tg_graph_shape(graph, share.dense));
        if (total != TG_NO_VALUE)
            graph->values.items[total]->full_precision = tg_gradient_is_returned(self->compiler, place->info);
        tg_accumulate(graph, share.dense, total);
        share.dense = total;
    }
    if (place->info->has_partial_gradient) {
        enter(graph, place, update_phase(self, item));
        share.dense = tg_group_all_reduce(graph, share.dense);
    }
    if (tg_gradient_is_returned(self->compiler, place->info)) {
        enter(graph, place, TG_PHASE_UPDATE);
        tg_value plain =
            place->info->is_packed ? tg_unpack(graph, share.dense, &place->info->packing) : share.dense;
        plain = tg_whole_of(graph, plain, place->info);
        tg_port_add(self->compiler, TG_PORT_WEIGHT_GRADIENT, 0, suffixed(graph, place->info->name, "grad"),
                    plain);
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
static tg_gradient sum_shares(updater *self, const weight *item) {
    tg_graph *graph = self->graph;
    tg_gradient sum = tg_dense_gradient(TG_NO_VALUE);
    for (int32_t c = 0; c < item->copy_count; c++) {
        tg_gradient share = share_of(self, item, &item->copies[c]);
        enter(graph, item->copies, update_phase(self, item));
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
static bool updates_sparsely(const updater *self) {
    const tg_update_form *form = self->form;
    return form->rule->build_sparse && !(form->slots & (self->replicas > 1 ? ~0U : form->rule->dense_slots));
}

/* The members of a group each count their share of a weight that they all have. */
static void add_squares(updater *self, const weight *item, tg_value gradient, float share) {
    tg_graph *graph = self->graph;
    if (!tg_is_split(&item->copies->info->split)) share /= (float)graph->group_size;
    if (self->form->takes_norm)
        tg_squares_add(graph, tg_sum_of_squares(graph, gradient), share, self->squares);
    if (self->form->measures_norm)
        tg_graph_check(
            graph, TG_PUSH(self->compiler->measured, (tg_measured_gradient){gradient, share, TG_NO_VALUE}));
}

/* Every replica has the whole sum, so each counts its share of the squares. */
static void take_sparse(updater *self, weight *item, tg_gradient *sum) {
    tg_graph *graph = self->graph;
    if (self->replicas > 1) move_present(graph, sum, tg_all_gather);
    tg_coalesced_rows rows = tg_coalesce(graph, &sum->sparse);
    item->keys = rows.keys;
    item->gradient = rows.sums;
    add_squares(self, item, rows.sums, 1.0F / (float)self->replicas);
}

static void take_dense(updater *self, weight *item, const tg_gradient *sum) {
    tg_graph *graph = self->graph;
    item->gradient = tg_gradient_to_dense(graph, sum, &item->copies->info->shape);
    item->is_tied_table = sum->dense != TG_NO_VALUE && tg_has_sparse_part(sum);
    if (self->replicas > 1) item->gradient = tg_reduce_scatter(graph, item->gradient);
    /* An update that waits for the norm would otherwise have to store the whole table's gradient. */
    bool takes_rows = self->form->takes_norm && sum->dense == TG_NO_VALUE && self->replicas == 1;
    add_squares(self, item, takes_rows ? tg_coalesce(graph, &sum->sparse).sums : item->gradient, 1);
}

static void count_lookups(updater *self, weight *item, tg_gradient sum) {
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
static void count_uses(updater *self, weight *item, const tg_node *mark) {
    tg_graph *graph = self->graph;
    graph->layer = mark->layer;
    graph->stage = mark->stage;
    graph->phase = TG_PHASE_WEIGHT_GRADIENT;
    tg_value total = new_state(graph, item->copies, "uses", TG_F32, &TG_SHAPE(1));
    if (total != TG_NO_VALUE) graph->values.items[total]->full_precision = true;
    tg_accumulate(graph, mark->outputs[0], total);
    enter(graph, item->copies, TG_PHASE_UPDATE);
    total = tg_all_reduce(graph, tg_bring(graph, total));
    item->uses = item->uses == TG_NO_VALUE ? total : tg_add(graph, item->uses, total);
}

static tg_status find_uses(updater *self) {
    for (int32_t n = 0, count = self->graph->nodes.count; n < count && self->form->rule->build; n++) {
        const tg_node *node = self->graph->nodes.items[n];
        const char *name = tg_weight_used_by(node);
        for (weight *item = self->weights; name && item < self->weights + self->weight_count; item++) {
            if (item->last_share == TG_NO_VALUE || strcmp(item->copies->info->name, name) != 0) continue;
            if (is_network(self) || self->compiler->out->entry_point != TG_ENTRY_STEP)
                return tg_fail(TG_UNSUPPORTED,
                               "a step may not use '%s'; make whole steps, with a built-in optimiser", name);
            count_uses(self, item, node);
        }
    }
    return self->graph->status;
}

/* An update alone takes what the backward entry has added up. */
static void find_gradient(updater *self, weight *item) {
    if (self->compiler->out->entry_point == TG_ENTRY_UPDATE) {
        enter(self->graph, item->copies, TG_PHASE_UPDATE);
        item->gradient = add_slot(self, item->copies, TG_GRADIENT_SLOT);
        add_squares(self, item, item->gradient, 1);
        return;
    }
    tg_gradient sum = sum_shares(self, item);
    if (!tg_has_gradient(&sum) && item->copies->info->role == TG_ROLE_PARAMETER &&
        network_reads(self, "gradient", item))
        sum.dense = tg_full(self->graph, TG_F32, &item->copies->info->shape, 0);
    if (!tg_has_gradient(&sum)) return;
    if (network_reads(self, "lookups", item)) count_lookups(self, item, sum);
    if (sum.dense == TG_NO_VALUE && !sum.sparse.panel && updates_sparsely(self))
        take_sparse(self, item, &sum);
    else
        take_dense(self, item, &sum);
}

/* Gives every stage the sum over all stages and shards. */
static void share_squares(updater *self) {
    tg_graph *graph = self->graph;
    tg_value total = tg_squares_total(self->compiler, self->squares);
    if (total == TG_NO_VALUE) return;
    self->clip_limit =
        tg_port_add_source(self->compiler, TG_PORT_CLIP_LIMIT, 0, "clip norm", TG_F32, &TG_SHAPE(1));
    for (graph->stage = 0; graph->stage < self->compiler->out->stage_count; graph->stage++)
        if (self->squares[graph->stage] != TG_NO_VALUE) self->squares[graph->stage] = tg_bring(graph, total);
}

/* The present stage's copy of the table of rates. */
static tg_value stage_rates(updater *self) {
    tg_graph *graph = self->graph;
    tg_value *rates = &self->rates[graph->stage];
    if (*rates != TG_NO_VALUE) return *rates;
    *rates = tg_graph_copy_source(graph, self->rates_port);
    if (self->form->takes_norm)
        *rates = tg_clip_rates(graph, *rates, self->squares[graph->stage],
                               tg_graph_copy_source(graph, self->clip_limit),
                               self->compiler->out->scales_dynamically);
    return *rates;
}

/* Gives the update a table of its own, whose one row says to skip it unless the weight was used. */
static void skip_if_unused(updater *self, const weight *item, tg_update *update) {
    static const float skipping[TG_RATE_COUNT] = {[TG_RATE_SKIP] = 1};
    tg_graph *graph = self->graph;
    tg_port_add(self->compiler, TG_PORT_USES, update->row, suffixed(graph, item->copies->info->name, "uses"),
                item->uses);
    update->rates = tg_where(graph, tg_cast(graph, item->uses, TG_BOOL),
                             tg_slice_axis(graph, update->rates, 0, update->row, update->row + 1, 1),
                             tg_graph_constant(graph, TG_F32, &TG_SHAPE(1, TG_RATE_COUNT), skipping));
    update->row = 0;
    update->may_skip = true;
}

/* Returns whether the weight changes. */
static bool update(updater *self, const weight *item) {
    tg_graph *graph = self->graph;
    tg_compilation *out = self->compiler->out;
    const tg_update_form *form = self->form;
    const copy *home = item->copies;
    bool is_alone = out->entry_point == TG_ENTRY_UPDATE;
    bool changes = out->entry_point != TG_ENTRY_BACKWARD && form->rule->build;
    bool is_sharded = self->replicas > 1 && item->keys == TG_NO_VALUE && !is_network(self);
    enter(graph, home, update_phase(self, item));
    tg_update update = {graph,
                        changes && is_sharded ? add_slot(self, home, NULL) : home->value,
                        item->gradient,
                        .row = out->updated.count,
                        .may_skip = out->scales_dynamically,
                        .keys = item->keys,
                        .is_split = tg_is_split(&home->info->split)};
    for (int s = 0; s < TG_MAX_SLOTS; s++)
        update.slots[s] = form->slots >> s & 1U ? add_slot(self, home, form->rule->slots[s]) : TG_NO_VALUE;
    update.rates = stage_rates(self);
    if (item->uses != TG_NO_VALUE) skip_if_unused(self, item, &update);
    tg_graph_check(graph, TG_PUSH(out->updated, home->info->name));
    if (item->keys != TG_NO_VALUE)
        form->rule->build_sparse(&update);
    else if (form->rule->build)
        form->rule->build(&update);
    if (changes && is_sharded) tg_all_gather_into(graph, update.weight, home->value);
    if (is_alone) tg_assign(graph, tg_graph_scalar(graph, TG_F32, 0), item->gradient);
    return changes;
}

/* The micro-batches change a working copy of a weight, so that a step that fails leaves it as it was. */
static tg_value make_working_copy(tg_graph *graph, copy *place) {
    tg_value working = place->value;
    enter(graph, place, TG_PHASE_BEGIN);
    place->value = tg_graph_copy_source(graph, working);
    graph->values.items[working]->role = TG_ROLE_STATE;
    tg_assign(graph, place->value, working);
    return working;
}

/* A trained weight that the forward pass changes, as by a mask or a constraint, is updated from there. */
static tg_status keep_assignment(updater *self, const weight *item) {
    copy *place = advanced_copy(item);
    if (!place || item->gradient == TG_NO_VALUE) return TG_OK;
    if (self->replicas > 1 || self->compiler->out->entry_point != TG_ENTRY_STEP)
        return tg_fail(TG_UNSUPPORTED,
                       "the forward pass changes '%s', which is trained; that needs whole steps and one "
                       "replica, so else change it between steps",
                       place->info->name);
    tg_value working = make_working_copy(self->graph, place);
    enter(self->graph, item->copies, TG_PHASE_UPDATE);
    tg_assign(self->graph, tg_bring(self->graph, working), item->copies->value);
    return TG_OK;
}

/* At the step's end the replicas' copies of a buffer are merged. Returns whether it changes. */
static bool merge_buffer(updater *self, const weight *item) {
    tg_graph *graph = self->graph;
    copy *place = advanced_copy(item);
    if (!place) return false;
    tg_value working = make_working_copy(graph, place);
    enter(graph, item->copies, TG_PHASE_MERGE);
    tg_value merged = tg_bring(graph, working);
    if (place->info->follows_first_replica)
        merged = tg_broadcast_first(graph, merged);
    else if (self->replicas > 1)
        merged = tg_affine(graph, tg_all_reduce(graph, merged), 1.0F / (float)self->replicas, 0);
    tg_assign(graph, merged, item->copies->value);
    return true;
}

static void finish_weight(updater *self, weight *item) {
    const copy *home = item->copies;
    bool is_trained = item->gradient != TG_NO_VALUE;
    bool changes = is_trained ? update(self, item) : merge_buffer(self, item);
    for (const copy *place = home; place < home + item->copy_count; place++) {
        add_store(self, place,
                  (tg_store){.value = place->value, .is_copy = place != home, .changes = changes});
        enter(self->graph, place, is_trained ? TG_PHASE_UPDATE : TG_PHASE_MERGE);
        if (changes && place != home) tg_bring_into(self->graph, home->value, place->value);
    }
}

/* Runs a step for one weight, whose nodes may then move up if they wait for no other weight's. */
static void build_for(updater *self, weight *item, void (*step)(updater *, weight *)) {
    int32_t begin = self->graph->nodes.count;
    step(self, item);
    if (item->gradient != TG_NO_VALUE && !item->is_tied_table &&
        update_phase(self, item) == TG_PHASE_WEIGHT_GRADIENT)
        tg_update_order_note(&self->order, begin, item->copies->value, item->last_share);
}

static void return_input_gradients(updater *self) {
    tg_compiler *compiler = self->compiler;
    for (tg_value v = 0; v < compiler->forward_value_count; v++) {
        const tg_value_info *info = tg_graph_info(self->graph, v);
        if (info->role == TG_ROLE_INPUT && compiler->gradient_of[v] != TG_NO_VALUE)
            tg_port_add(compiler, TG_PORT_INPUT_GRADIENT, 0, suffixed(self->graph, info->name, "grad"),
                        compiler->gradient_of[v]);
    }
}

static tg_status add_network(updater *self, int32_t trained_count) {
    tg_trained_weight *trained = TG_HEAP_NEW(&self->compiler->heap, tg_trained_weight, trained_count);
    if (!trained) return TG_NO_MEMORY;
    tg_trained_weight *next = trained;
    for (const weight *item = self->weights; item < self->weights + self->weight_count; item++) {
        if (item->gradient == TG_NO_VALUE) continue;
        if (item->lookups == TG_NO_VALUE && network_reads(self, "lookups", item))
            return tg_fail(TG_UNSUPPORTED, "an update alone knows no lookups; make whole steps");
        enter(self->graph, item->copies, TG_PHASE_UPDATE);
        stage_rates(self);
        *next++ = (tg_trained_weight){item->copies->value, item->gradient, item->lookups};
    }
    return tg_add_update_network(self->compiler, trained, trained_count, self->rates);
}

static tg_status add_updates(updater *self) {
    tg_compiler *compiler = self->compiler;
    const tg_compilation *out = compiler->out;
    TG_TRY(find_uses(self));
    int32_t trained_count = 0;
    for (int32_t w = 0; w < self->weight_count; w++) {
        build_for(self, &self->weights[w], find_gradient);
        TG_TRY(keep_assignment(self, &self->weights[w]));
        trained_count += self->weights[w].gradient != TG_NO_VALUE;
    }
    TG_TRY(self->graph->status);
    if (trained_count == 0 && out->entry_point == TG_ENTRY_STEP && out->form.rule->build &&
        compiler->options->gradient_count == 0)
        return tg_fail(TG_INVALID,
                       "there is nothing to train: no parameter that the loss depends on is trainable; "
                       "freeze fewer, or name some with --train");
    if (out->form.takes_norm) share_squares(self);
    if (trained_count > 0)
        self->rates_port = tg_port_add_source(compiler, TG_PORT_RATES, 0, "rates", TG_F32,
                                              &TG_SHAPE(trained_count, TG_RATE_COUNT));
    if (trained_count > 0 && out->form.network) TG_TRY(add_network(self, trained_count));
    for (int32_t w = 0; w < self->weight_count; w++) build_for(self, &self->weights[w], finish_weight);
    return TG_OK;
}

tg_status tg_pass_updates(tg_compiler *compiler) {
    const tg_compilation *out = compiler->out;
    updater self = {compiler,
                    compiler->graph,
                    &out->form,
                    compiler->options->replicas,
                    .squares = tg_compiler_table(compiler, out->stage_count),
                    .rates = tg_compiler_table(compiler, out->stage_count)};
    if (!self.squares || !self.rates) return TG_NO_MEMORY;
    tg_drop_backward_patterns(self.graph);
    TG_TRY(list_weights(&self));
    return_input_gradients(&self);
    TG_TRY(tg_update_order_begin(compiler, &self.order));
    tg_graph_check(self.graph, add_updates(&self));
    TG_TRY(tg_update_order_finish(&self.order));
    return tg_graph_prune(self.graph);
}
