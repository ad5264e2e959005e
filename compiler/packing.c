/* Packings are chosen before gradients are taken, so that a weight that is stored packed has its gradient and
 * its optimiser state packed too, and no step repacks anything. */
#include "compiler/passes.h"
#include "graph/ops/pack.h"

static void prepare(tg_graph *graph, tg_node *node, void *context) {
    const tg_compiler *compiler = context;
    tg_value prepared = node->op->prepare ? node->op->prepare(graph, node, compiler->target) : TG_NO_VALUE;
    tg_keep_or_replace(graph, node, prepared);
}

/* How the nodes use a weight. */
typedef struct weight_use {
    const tg_packing *packing; /* in which it will be stored */
    bool is_plain;             /* it will not be: some node needs it unpacked, or in another packing */
    bool is_updated;           /* in place, as it is */
    tg_value packed, unpacked;
} weight_use;

static bool prefers_packed(const tg_graph *graph, const tg_node *node) {
    return node->op->prefers_packed && node->op->prefers_packed(graph, node);
}

static void note_uses(const tg_graph *graph, weight_use *uses) {
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == TG_NO_VALUE) continue;
            weight_use *use = &uses[node->inputs[i]];
            use->is_updated |= node->op->updates >> i & 1U;
            if (i == 0 && prefers_packed(graph, node)) continue;
            if (node->op != &tg_op_pack ||
                (use->packing && !tg_packing_equal(use->packing, node->attributes)))
                use->is_plain = true;
            else
                use->packing = node->attributes;
        }
    }
    for (int32_t r = 0; r < graph->results.count; r++) uses[graph->results.items[r].value].is_plain = true;
}

/* A packing that the state has settled stands, whatever this program would like. */
static tg_status choose_packing(tg_compiler *compiler, tg_value value, weight_use *use) {
    const tg_value_info *info = tg_graph_info(compiler->graph, value);
    tg_store_layout settled;
    use->packed = use->unpacked = TG_NO_VALUE;
    if (!use->is_updated && tg_find_settled_weight(compiler, value, &settled)) {
        use->is_plain = !settled.is_packed;
        if (!(use->packing = tg_heap_copy(&compiler->heap, &settled.packing, sizeof settled.packing)))
            return TG_NO_MEMORY;
    }
    bool is_weight = info->role == TG_ROLE_PARAMETER || info->role == TG_ROLE_BUFFER;
    if (use->is_plain || !is_weight || info->is_in_place) use->packing = NULL;
    return TG_OK;
}

tg_value tg_add_packed(tg_graph *graph, tg_value weight, const tg_packing *packing) {
    tg_value packed = tg_graph_copy_source(graph, weight);
    if (packed == TG_NO_VALUE) return packed;
    tg_value_info *info = graph->values.items[packed];
    info->is_packed = true;
    info->packing = *packing;
    info->shape = tg_packing_packed_shape(packing);
    return packed;
}

typedef struct packer {
    weight_use *uses; /* by value, of those that there were */
    int32_t value_count;
} packer;

/* What a reader gets in place of a value: for a weight that is stored packed, that or its unpacking. */
static tg_value as_stored(const packer *self, tg_graph *graph, tg_value value, bool stays_packed) {
    weight_use *use = value != TG_NO_VALUE && value < self->value_count ? &self->uses[value] : NULL;
    if (!use || !use->packing) return value;
    if (use->packed == TG_NO_VALUE) use->packed = tg_add_packed(graph, value, use->packing);
    if (!stays_packed && use->unpacked == TG_NO_VALUE) {
        const tg_value guard = graph->guard;
        graph->guard = TG_NO_VALUE; /* later readers share it */
        use->unpacked = tg_unpack(graph, use->packed, use->packing);
        graph->guard = guard;
    }
    return stays_packed ? use->packed : use->unpacked;
}

/* The result of a node that takes its first input as it is stored, or else TG_NO_VALUE. */
static tg_value on_packed(const packer *self, tg_graph *graph, const tg_node *node) {
    tg_value weight = node->inputs[0];
    const tg_packing *stored =
        weight != TG_NO_VALUE && weight < self->value_count ? self->uses[weight].packing : NULL;
    if (!stored) return TG_NO_VALUE;
    tg_value packed = as_stored(self, graph, weight, true);
    if (node->op == &tg_op_pack) return tg_packing_equal(stored, node->attributes) ? packed : TG_NO_VALUE;
    return prefers_packed(graph, node) ? node->op->read_packed(graph, node, packed, stored) : TG_NO_VALUE;
}

static void store_packed(tg_graph *graph, tg_node *node, void *context) {
    const packer *self = context;
    for (int i = 1; i < node->input_count; i++)
        node->inputs[i] = as_stored(self, graph, node->inputs[i], false);
    tg_value replacement = on_packed(self, graph, node);
    if (replacement != TG_NO_VALUE) {
        tg_graph_replace(graph, node->outputs[0], replacement);
        return;
    }
    node->inputs[0] = as_stored(self, graph, node->inputs[0], false);
    tg_graph_keep(graph, node);
}

tg_status tg_pass_packing(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    TG_TRY(tg_graph_rewrite(graph, prepare, compiler));
    TG_TRY(tg_graph_prune(graph));
    packer self = {TG_HEAP_NEW(&compiler->heap, weight_use, graph->values.count), graph->values.count};
    if (!self.uses) return TG_NO_MEMORY;
    note_uses(graph, self.uses);
    for (tg_value v = 0; v < self.value_count; v++) TG_TRY(choose_packing(compiler, v, &self.uses[v]));
    TG_TRY(tg_graph_rewrite(graph, store_packed, &self));
    for (tg_graph_result *result = graph->results.items; result != TG_END(graph->results); result++)
        result->value = as_stored(&self, graph, result->value, false);
    return graph->status;
}
