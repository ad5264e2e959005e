#include "compiler/update_builder.h"

#include <stdlib.h>
#include <string.h>

#include "compiler/update_network.h"
#include "graph/ops/transfer.h"

static int compare_copies(const void *left, const void *right) {
    const tg_weight_copy *a = left;
    const tg_weight_copy *b = right;
    int order = strcmp(a->info->name, b->info->name);
    return order ? order : a->value - b->value;
}

static int compare_weights(const void *left, const void *right) {
    const tg_step_weight *a = left;
    const tg_step_weight *b = right;
    return a->last_share != b->last_share ? a->last_share - b->last_share
                                          : a->copies->value - b->copies->value;
}

static void note_use(const tg_graph *graph, tg_weight_copy *by_value, tg_value input, const char *layer,
                     bool changes) {
    tg_value value = tg_graph_storage(graph, input);
    const tg_value_info *info = tg_graph_info(graph, value);
    if (info->role != TG_ROLE_PARAMETER && info->role != TG_ROLE_BUFFER) return;
    if (!by_value[value].info) by_value[value] = (tg_weight_copy){info, value, layer, false};
    by_value[value].is_advanced |= changes;
}

tg_status tg_list_weights(tg_update_builder *self) {
    const tg_graph *graph = self->graph;
    tg_weight_copy *copies = TG_HEAP_NEW(&self->compiler->heap, tg_weight_copy, graph->values.count);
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

    self->weights = TG_HEAP_NEW(&self->compiler->heap, tg_step_weight, count);
    if (!self->weights) return TG_NO_MEMORY;
    for (int32_t c = 0; c < count; c++) {
        if (c == 0 || strcmp(copies[c].info->name, copies[c - 1].info->name) != 0)
            self->weights[self->weight_count++] = (tg_step_weight){
                &copies[c], 0, TG_NO_VALUE, TG_NO_VALUE, TG_NO_VALUE, TG_NO_VALUE, TG_NO_VALUE, false};
        tg_step_weight *last = &self->weights[self->weight_count - 1];
        last->copy_count++;
        if (gradient_of) last->last_share = (tg_value)tg_max(last->last_share, gradient_of[copies[c].value]);
    }
    qsort(self->weights, (size_t)self->weight_count, sizeof *self->weights, compare_weights);
    return TG_OK;
}

void tg_enter_copy(tg_graph *graph, const tg_weight_copy *place, tg_phase phase) {
    graph->layer = place->layer;
    graph->stage = place->info->stage;
    graph->phase = phase;
}

const char *tg_suffixed_name(tg_graph *graph, const char *name, const char *suffix) {
    const char *text = tg_heap_format(&graph->heap, "%s.%s", name, suffix);
    return tg_graph_check(graph, text ? TG_OK : TG_NO_MEMORY) ? text : "";
}

tg_value tg_copy_add_state(tg_graph *graph, const tg_weight_copy *owner, const char *suffix, tg_dtype type,
                           const tg_shape *shape) {
    return tg_graph_source(graph, TG_ROLE_STATE, tg_suffixed_name(graph, owner->info->name, suffix), type,
                           shape);
}

void tg_copy_add_store(tg_update_builder *self, const tg_weight_copy *of, tg_store store) {
    store.name = of->info->name;
    store.layout.is_packed = of->info->is_packed;
    store.layout.packing = of->info->packing;
    store.layout.split = of->info->split;
    tg_graph_check(self->graph, TG_PUSH(self->compiler->out->stores, store));
}

tg_value tg_copy_add_slot(tg_update_builder *self, const tg_weight_copy *home, const char *slot) {
    tg_shape shape = self->replicas > 1 ? tg_shard_shape(self->graph, home->value) : home->info->shape;
    tg_value value = tg_copy_add_state(self->graph, home, slot ? slot : "shard", TG_F32, &shape);
    tg_copy_add_store(self, home,
                      (tg_store){.slot = slot,
                                 .value = value,
                                 .layout.is_shard = self->replicas > 1,
                                 .is_copy = !slot,
                                 .changes = true});
    return value;
}

bool tg_update_is_network(const tg_update_builder *self) {
    return self->form->rule == &tg_rule_network;
}

bool tg_update_reads(const tg_update_builder *self, const char *role, const tg_step_weight *item) {
    return tg_update_network_reads(self->form->network, role, item->copies->info->name);
}

tg_weight_copy *tg_advanced_copy(const tg_step_weight *item) {
    for (tg_weight_copy *place = item->copies; place < item->copies + item->copy_count; place++)
        if (place->is_advanced) return place;
    return NULL;
}

tg_phase tg_update_phase(const tg_update_builder *self, const tg_step_weight *item) {
    const tg_compilation *out = self->compiler->out;
    bool waits = out->entry_point == TG_ENTRY_UPDATE || out->micro_batch_count > 1 || self->replicas > 1 ||
                 self->form->takes_norm || item->copy_count > 1 || tg_update_is_network(self) ||
                 item->uses != TG_NO_VALUE || tg_advanced_copy(item);
    return waits ? TG_PHASE_UPDATE : TG_PHASE_WEIGHT_GRADIENT;
}
