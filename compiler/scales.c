/* A batch norm that uses its running statistics only scales and shifts each channel. Where nothing is
 * trained, the scale goes into the weight of the product or convolution before it, and the shift into the
 * bias. */
#include <string.h>

#include "compiler/passes.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/reshape.h"

typedef struct folder {
    const int32_t *reads; /* by value, of those that there were */
    int32_t value_count;
} folder;

static int64_t channels_of(const tg_graph *graph, tg_value value) {
    const tg_shape *shape = tg_graph_shape(graph, value);
    return shape->rank > 0 ? shape->size[shape->rank - 1] : 0;
}

static bool is_fixed_f32(const tg_graph *graph, tg_value value) {
    return tg_graph_is_fixed(graph, value) && tg_graph_type(graph, value) == TG_F32;
}

/* The node that computes these channels for one reader alone, seen through reshapes; or NULL. */
static const tg_node *sole_source(const folder *self, const tg_graph *graph, tg_value value,
                                  int64_t channels) {
    for (;;) {
        const tg_node *producer = tg_graph_info(graph, value)->producer;
        if (!producer || value >= self->value_count || self->reads[value] != 1 ||
            channels_of(graph, value) != channels)
            return NULL;
        if (!producer->op->is_alias) return producer;
        value = producer->inputs[0];
    }
}

/* The place among the node's inputs of a bias that it adds, or TG_NONE. */
static int bias_of(const tg_graph *graph, const tg_node *node, int64_t channels) {
    for (int i = 0; node && node->op->fusion == TG_FUSES_AS_ADD && i < 2; i++)
        if (is_fixed_f32(graph, node->inputs[i]) && channels_of(graph, node->inputs[i]) == channels &&
            tg_shape_count(tg_graph_shape(graph, node->inputs[i])) == channels)
            return i;
    return TG_NONE;
}

static tg_value folded(const folder *self, tg_graph *graph, const tg_node *node) {
    const int64_t channels = channels_of(graph, node->outputs[0]);
    const tg_node *linear = sole_source(self, graph, node->inputs[0], channels);
    const int place = bias_of(graph, linear, channels);
    const tg_value bias = place == TG_NONE ? TG_NO_VALUE : linear->inputs[place];
    if (place != TG_NONE) linear = sole_source(self, graph, linear->inputs[!place], channels);
    tg_value scale = TG_NO_VALUE;
    tg_value shift = TG_NO_VALUE;
    if (!linear || linear->guard != node->guard || !linear->op->scale_weight ||
        !is_fixed_f32(graph, linear->inputs[1]) || !node->op->as_affine(graph, node, &scale, &shift) ||
        !tg_graph_is_fixed(graph, scale) || !tg_graph_is_fixed(graph, shift))
        return TG_NO_VALUE;
    if (bias != TG_NO_VALUE)
        shift = tg_add(graph, tg_multiply(graph, tg_reshape(graph, bias, &TG_SHAPE(channels)), scale), shift);
    graph->layer = linear->layer;
    tg_value inputs[TG_MAX_INPUTS];
    memcpy(inputs, linear->inputs, sizeof inputs);
    if ((inputs[1] = linear->op->scale_weight(graph, linear, scale)) == TG_NO_VALUE) return TG_NO_VALUE;
    tg_value y = tg_graph_add(graph, linear->op, linear->attributes, inputs, linear->input_count).at[0];
    graph->layer = node->layer;
    return tg_add(graph, tg_reshape(graph, y, tg_graph_shape(graph, node->outputs[0])), shift);
}

static void fold(tg_graph *graph, tg_node *node, void *context) {
    bool may_fold = node->op->as_affine && tg_graph_type(graph, node->outputs[0]) == TG_F32;
    tg_value replacement = may_fold ? folded(context, graph, node) : TG_NO_VALUE;
    tg_keep_or_replace(graph, node, replacement);
}

tg_status tg_pass_scales(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    TG_TRY(tg_graph_prune(graph));
    int32_t *reads = TG_HEAP_NEW(&compiler->heap, int32_t, graph->values.count);
    if (!reads) return TG_NO_MEMORY;
    for (int32_t n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n]->input_count; i++)
            if (graph->nodes.items[n]->inputs[i] != TG_NO_VALUE) reads[graph->nodes.items[n]->inputs[i]]++;
    for (int32_t r = 0; r < graph->results.count; r++) reads[graph->results.items[r].value]++;
    TG_TRY(tg_graph_rewrite(graph, fold, &(folder){reads, graph->values.count}));
    return tg_graph_prune(graph);
}
