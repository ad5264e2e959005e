/* From the step's gradients to new weights.
 *
 * Each replica updates the shard whose gradient it has summed, and hands it back to all: an all-gather, as in
 * ZeRO. With nothing to wait for, the update runs as part of W instead, where fusion lets it work on each
 * block of the gradient while that is in cache. */
#include "compiler/gradient_norm.h"
#include "compiler/gradient_sums.h"
#include "compiler/update_network.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/custom_gradient.h"
#include "graph/ops/logic.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/slice.h"
#include "graph/ops/transfer.h"

/* Gives every stage the sum over all stages and shards. */
static void share_squares(tg_update_builder *self) {
    tg_graph *graph = self->graph;
    tg_value total = tg_squares_total(self->compiler, self->squares);
    if (total == TG_NO_VALUE) return;
    self->clip_limit =
        tg_port_add_source(self->compiler, TG_PORT_CLIP_LIMIT, 0, "clip norm", TG_F32, &TG_SHAPE(1));
    for (graph->stage = 0; graph->stage < self->compiler->out->stage_count; graph->stage++)
        if (self->squares[graph->stage] != TG_NO_VALUE) self->squares[graph->stage] = tg_bring(graph, total);
}

/* The present stage's copy of the table of rates. */
static tg_value stage_rates(tg_update_builder *self) {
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
static void skip_if_unused(tg_update_builder *self, const tg_step_weight *item, tg_update *update) {
    static const float skipping[TG_RATE_COUNT] = {[TG_RATE_SKIP] = 1};
    tg_graph *graph = self->graph;
    tg_port_add(self->compiler, TG_PORT_USES, update->row,
                tg_suffixed_name(graph, item->copies->info->name, "uses"), item->uses);
    update->rates = tg_where(graph, tg_cast(graph, item->uses, TG_BOOL),
                             tg_slice_axis(graph, update->rates, 0, update->row, update->row + 1, 1),
                             tg_graph_constant(graph, TG_F32, &TG_SHAPE(1, TG_RATE_COUNT), skipping));
    update->row = 0;
    update->may_skip = true;
}

/* Returns whether the weight changes. */
static bool update(tg_update_builder *self, const tg_step_weight *item) {
    tg_graph *graph = self->graph;
    tg_compilation *out = self->compiler->out;
    const tg_update_form *form = self->form;
    const tg_weight_copy *home = item->copies;
    bool is_alone = out->entry_point == TG_ENTRY_UPDATE;
    bool changes = out->entry_point != TG_ENTRY_BACKWARD && form->rule->build;
    bool is_sharded = self->replicas > 1 && item->keys == TG_NO_VALUE && !tg_update_is_network(self);
    tg_enter_copy(graph, home, tg_update_phase(self, item));
    tg_update update = {graph,
                        changes && is_sharded ? tg_copy_add_slot(self, home, NULL) : home->value,
                        item->gradient,
                        .row = out->updated.count,
                        .may_skip = out->scales_dynamically,
                        .keys = item->keys,
                        .is_split = tg_is_split(&home->info->split)};
    for (int s = 0; s < TG_MAX_SLOTS; s++)
        update.slots[s] =
            form->slots >> s & 1U ? tg_copy_add_slot(self, home, form->rule->slots[s]) : TG_NO_VALUE;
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
static tg_value make_working_copy(tg_graph *graph, tg_weight_copy *place) {
    tg_value working = place->value;
    tg_enter_copy(graph, place, TG_PHASE_BEGIN);
    place->value = tg_graph_copy_source(graph, working);
    graph->values.items[working]->role = TG_ROLE_STATE;
    tg_assign(graph, place->value, working);
    return working;
}

/* A trained weight that the forward pass changes, as by a mask or a constraint, is updated from there. */
static tg_status keep_assignment(tg_update_builder *self, const tg_step_weight *item) {
    tg_weight_copy *place = tg_advanced_copy(item);
    if (!place || item->gradient == TG_NO_VALUE) return TG_OK;
    if (self->replicas > 1 || self->compiler->out->entry_point != TG_ENTRY_STEP)
        return tg_fail(TG_UNSUPPORTED,
                       "the forward pass changes '%s', which is trained; that needs whole steps and one "
                       "replica, so else change it between steps",
                       place->info->name);
    tg_value working = make_working_copy(self->graph, place);
    tg_enter_copy(self->graph, item->copies, TG_PHASE_UPDATE);
    tg_assign(self->graph, tg_bring(self->graph, working), item->copies->value);
    return TG_OK;
}

/* At the step's end the replicas' copies of a buffer are merged. Returns whether it changes. */
static bool merge_buffer(tg_update_builder *self, const tg_step_weight *item) {
    tg_graph *graph = self->graph;
    tg_weight_copy *place = tg_advanced_copy(item);
    if (!place) return false;
    tg_value working = make_working_copy(graph, place);
    tg_enter_copy(graph, item->copies, TG_PHASE_MERGE);
    tg_value merged = tg_bring(graph, working);
    if (place->info->follows_first_replica)
        merged = tg_broadcast_first(graph, merged);
    else if (self->replicas > 1)
        merged = tg_affine(graph, tg_all_reduce(graph, merged), 1.0F / (float)self->replicas, 0);
    tg_assign(graph, merged, item->copies->value);
    return true;
}

static void finish_weight(tg_update_builder *self, tg_step_weight *item) {
    const tg_weight_copy *home = item->copies;
    bool is_trained = item->gradient != TG_NO_VALUE;
    bool changes = is_trained ? update(self, item) : merge_buffer(self, item);
    for (const tg_weight_copy *place = home; place < home + item->copy_count; place++) {
        tg_copy_add_store(self, place,
                          (tg_store){.value = place->value, .is_copy = place != home, .changes = changes});
        tg_enter_copy(self->graph, place, is_trained ? TG_PHASE_UPDATE : TG_PHASE_MERGE);
        if (changes && place != home) tg_bring_into(self->graph, home->value, place->value);
    }
}

/* Runs a step for one weight, whose nodes may then move up if they wait for no other weight's. */
static void build_for(tg_update_builder *self, tg_step_weight *item,
                      void (*step)(tg_update_builder *, tg_step_weight *)) {
    int32_t begin = self->graph->nodes.count;
    step(self, item);
    if (item->gradient != TG_NO_VALUE && !item->is_tied_table &&
        tg_update_phase(self, item) == TG_PHASE_WEIGHT_GRADIENT)
        tg_update_order_note(&self->order, begin, item->copies->value, item->last_share);
}

static void return_input_gradients(tg_update_builder *self) {
    tg_compiler *compiler = self->compiler;
    for (tg_value v = 0; v < compiler->forward_value_count; v++) {
        const tg_value_info *info = tg_graph_info(self->graph, v);
        if (info->role == TG_ROLE_INPUT && compiler->gradient_of[v] != TG_NO_VALUE)
            tg_port_add(compiler, TG_PORT_INPUT_GRADIENT, 0,
                        tg_suffixed_name(self->graph, info->name, "grad"), compiler->gradient_of[v]);
    }
}

static tg_status add_network(tg_update_builder *self, int32_t trained_count) {
    tg_trained_weight *trained = TG_HEAP_NEW(&self->compiler->heap, tg_trained_weight, trained_count);
    if (!trained) return TG_NO_MEMORY;
    tg_trained_weight *next = trained;
    for (const tg_step_weight *item = self->weights; item < self->weights + self->weight_count; item++) {
        if (item->gradient == TG_NO_VALUE) continue;
        if (item->lookups == TG_NO_VALUE && tg_update_reads(self, "lookups", item))
            return tg_fail(TG_UNSUPPORTED, "an update alone knows no lookups; make whole steps");
        tg_enter_copy(self->graph, item->copies, TG_PHASE_UPDATE);
        stage_rates(self);
        *next++ = (tg_trained_weight){item->copies->value, item->gradient, item->lookups};
    }
    return tg_add_update_network(self->compiler, trained, trained_count, self->rates);
}

static tg_status add_updates(tg_update_builder *self) {
    tg_compiler *compiler = self->compiler;
    const tg_compilation *out = compiler->out;
    TG_TRY(tg_count_weight_uses(self));
    int32_t trained_count = 0;
    for (int32_t w = 0; w < self->weight_count; w++) {
        build_for(self, &self->weights[w], tg_sum_gradient);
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
    tg_update_builder self = {compiler,
                              compiler->graph,
                              &out->form,
                              compiler->options->replicas,
                              .squares = tg_compiler_table(compiler, out->stage_count),
                              .rates = tg_compiler_table(compiler, out->stage_count)};
    if (!self.squares || !self.rates) return TG_NO_MEMORY;
    tg_drop_backward_patterns(self.graph);
    TG_TRY(tg_list_weights(&self));
    return_input_gradients(&self);
    TG_TRY(tg_update_order_begin(compiler, &self.order));
    tg_graph_check(self.graph, add_updates(&self));
    TG_TRY(tg_update_order_finish(&self.order));
    return tg_graph_prune(self.graph);
}
