/* Layers are measured on a trial backward pass, which is then taken off the graph again. Only the static cost
 * model is used, since cuts decide the result's bits. */
#include "compiler/layers.h"

#include <math.h>
#include <string.h>

#include "compiler/weight_precision.h"
#include "graph/ops/control.h"

double tg_device_capacity(const tg_target *target) {
    return tg_device_bytes(target) * (1 - TG_WORKSPACE_SHARE);
}

void tg_node_set_stage(tg_graph *graph, tg_node *node, int32_t stage) {
    node->stage = stage;
    for (int i = 0; i < node->output_count; i++) graph->values.items[node->outputs[i]]->stage = stage;
}

/* A layer is a run of nodes of one name, and never ends inside a loop or a custom backward pass. Nodes on
 * weights alone count with their first user. */
static tg_status list_layers(tg_compiler *compiler, const bool *weight_only) {
    tg_graph *graph = compiler->graph;
    tg_compilation *out = compiler->out;
    bool is_in_pattern = false;
    int32_t open_loops = 0;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        tg_node *node = graph->nodes.items[n];
        if (tg_node_is_weight_only(node, weight_only)) continue;
        bool may_start = !is_in_pattern && node->op->pattern != TG_CLOSES_PATTERN && open_loops == 0 &&
                         node->op->in_loop != TG_LEAVES_LOOP;
        open_loops += (node->op->in_loop == TG_OPENS_LOOP) - (node->op->in_loop == TG_CLOSES_LOOP);
        is_in_pattern = (is_in_pattern || tg_graph_info(graph, node->outputs[0])->is_pattern) &&
                        node->op->pattern != TG_CLOSES_PATTERN;
        if (out->layers.count == 0 ||
            (may_start && strcmp(out->layers.items[out->layers.count - 1].name, node->layer) != 0))
            TG_TRY(TG_PUSH(out->layers, (tg_layer_cost){.name = node->layer,
                                                        .is_recomputed = tg_recomputes_layer(
                                                            compiler->options, node->layer)}));
        tg_node_set_stage(graph, node, out->layers.count - 1);
    }
    if (out->layers.count == 0) TG_TRY(TG_PUSH(out->layers, (tg_layer_cost){.name = "model"}));
    for (int32_t n = graph->nodes.count - 1; n >= 0; n--) {
        const tg_node *node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            tg_node *producer = tg_graph_info(graph, node->inputs[i])->producer;
            if (producer && weight_only[node->inputs[i]]) tg_node_set_stage(graph, producer, node->stage);
        }
    }
    return TG_OK;
}

double tg_stored_bytes(const tg_compiler *compiler, tg_value value) {
    const tg_value_info *info = tg_graph_info(compiler->graph, value);
    if (tg_is_narrow_weight(compiler, info))
        return (double)tg_shape_bytes(&info->shape, compiler->options->weight_precision);
    bool is_narrowed = info->type == TG_F32 && info->producer && !info->full_precision;
    return (double)tg_shape_bytes(&info->shape, is_narrowed ? compiler->options->precision : info->type);
}

static tg_work whole_work(const tg_tiling *tiling) {
    tg_cell whole;
    tg_grid_cell(&tiling->grid, 0, &whole);
    return tg_tiling_work(tiling, whole.box.end);
}

tg_work tg_node_work(const tg_compiler *compiler, const tg_node *node) {
    tg_tiling tiling;
    tg_tiling_describe(compiler->graph, node, compiler->target, &tiling);
    return whole_work(&tiling);
}

/* As if the node were shared evenly by the lanes. A pointwise node usually finds its input in cache. */
static double node_seconds(const tg_compiler *compiler, const tg_node *node) {
    if (!node->op->tile || tg_graph_is_fixed(compiler->graph, node->outputs[0])) return 0;
    const tg_target *target = compiler->target;
    tg_tiling tiling;
    tg_tiling_describe(compiler->graph, node, target, &tiling);
    tg_work work = whole_work(&tiling);
    work.half = compiler->options->precision != TG_F32;
    for (int i = 0; i < tiling.operand_count && !node->op->is_pointwise; i++)
        if (tiling.operands[i].value != TG_NO_VALUE)
            work.bytes += tg_stored_bytes(compiler, tiling.operands[i].value);
    work.flops /= target->lane_count;
    work.operations /= target->lane_count;
    work.bytes /= target->lane_count;
    double seconds = tg_time_total(
        tg_cost_set(target, node->op->is_pointwise ? 1 : target->lane_count, &work, work.bytes));
    return node->op->is_pointwise ? seconds : fmax(seconds, tg_cost_launch_seconds(target));
}

static void add_weight(const tg_compiler *compiler, tg_value value, tg_layer_cost *layer) {
    const tg_value_info *info = tg_graph_info(compiler->graph, value);
    const double own = tg_stored_bytes(compiler, value);
    layer->weight_bytes += own;
    if (info->role != TG_ROLE_PARAMETER) return;
    const int32_t replicas = compiler->options->replicas;
    const double slots =
        __builtin_popcount(compiler->out->form.slots) * (double)tg_shape_bytes(&info->shape, TG_F32);
    const double optimizer = (slots + (replicas > 1) * own) / replicas;
    layer->gradient_bytes += own;
    layer->optimizer_bytes += optimizer;
    layer->weight_bytes += own + optimizer;
}

/* By value of the forward pass: the last layer that reads it, and the first that has counted it. */
typedef struct tally {
    int32_t *last_reader;
    int32_t *counted[TG_PHASE_COUNT];
} tally;

static bool is_first_time(int32_t *counted, tg_value value, int32_t layer) {
    bool is_first = counted[value] == TG_NONE;
    if (is_first) counted[value] = layer;
    return is_first;
}

static void measure_node(tg_compiler *compiler, const tg_node *node, const bool *weight_only, tally *seen) {
    if (tg_graph_info(compiler->graph, node->outputs[0])->is_pattern) return;
    tg_layer_cost *layer = &compiler->out->layers.items[node->stage];
    layer->is_recomputed |= node->segment != 0;
    layer->seconds[node->phase] +=
        node_seconds(compiler, node) * (double)tg_expected_runs(compiler->graph, node->guard);
    if (node->op == &tg_op_loop_stack && node->outputs[0] >= compiler->forward_value_count &&
        node->phase == TG_PHASE_FORWARD)
        layer->stash_bytes += tg_stored_bytes(compiler, node->outputs[0]);
    for (int i = 0; i < node->input_count; i++) {
        tg_value input = node->inputs[i];
        tg_value stored = tg_graph_storage(compiler->graph, input);
        if (stored == TG_NO_VALUE || stored >= compiler->forward_value_count) continue;
        if (node->phase == TG_PHASE_FORWARD) {
            if (weight_only[stored] && is_first_time(seen->counted[TG_PHASE_FORWARD], stored, node->stage))
                add_weight(compiler, stored, layer);
            seen->last_reader[input] = (int32_t)tg_max(seen->last_reader[input], node->stage);
        } else if (!weight_only[stored] && !node->op->is_alias) {
            if (is_first_time(seen->counted[TG_PHASE_INPUT_GRADIENT], stored, node->stage))
                layer->stash_bytes += tg_stored_bytes(compiler, stored);
            if (node->phase == TG_PHASE_WEIGHT_GRADIENT &&
                is_first_time(seen->counted[node->phase], stored, node->stage))
                layer->kept_bytes += tg_stored_bytes(compiler, stored);
        }
    }
}

static void measure_cuts(tg_compiler *compiler, const bool *weight_only, const int32_t *last_reader) {
    tg_layer_cost *layers = compiler->out->layers.items;
    for (tg_value v = 0; v < compiler->forward_value_count; v++) {
        const tg_value_info *info = tg_graph_info(compiler->graph, v);
        if (!info->producer || weight_only[v] || last_reader[v] == TG_NONE) continue;
        layers[info->stage].cut_bytes += tg_stored_bytes(compiler, v);
        layers[last_reader[v]].cut_bytes -= tg_stored_bytes(compiler, v);
    }
    for (int32_t l = 1; l < compiler->out->layers.count; l++) layers[l].cut_bytes += layers[l - 1].cut_bytes;
}

/* A weight that a later layer reads again is likely to be in that one's stage too. */
static void measure_shared(tg_compiler *compiler, const tally *seen) {
    for (tg_value v = 0; v < compiler->forward_value_count; v++) {
        const int32_t first = seen->counted[TG_PHASE_FORWARD][v];
        if (!tg_graph_is_weight(compiler->graph, v) || first == TG_NONE || seen->last_reader[v] <= first)
            continue;
        const bool is_trained = tg_graph_info(compiler->graph, v)->role == TG_ROLE_PARAMETER;
        compiler->out->layers.items[seen->last_reader[v]].shared_bytes +=
            (1 + is_trained) * tg_stored_bytes(compiler, v);
    }
}

tg_status tg_layers_measure(tg_compiler *compiler) {
    tg_graph *graph = compiler->graph;
    const bool *weight_only = tg_find_weight_only(compiler);
    tally seen = {tg_compiler_table(compiler, graph->values.count), {NULL}};
    if (!weight_only || !seen.last_reader) return TG_NO_MEMORY;
    for (int phase = TG_PHASE_FORWARD; phase <= TG_PHASE_WEIGHT_GRADIENT; phase++)
        if (!(seen.counted[phase] = tg_compiler_table(compiler, graph->values.count))) return TG_NO_MEMORY;
    TG_TRY(list_layers(compiler, weight_only));
    int32_t forward_node_count = graph->nodes.count;
    TG_TRY(tg_pass_gradients(compiler));
    for (int32_t n = 0; n < graph->nodes.count; n++)
        measure_node(compiler, graph->nodes.items[n], weight_only, &seen);
    graph->nodes.count = forward_node_count;
    measure_cuts(compiler, weight_only, seen.last_reader);
    measure_shared(compiler, &seen);
    return TG_OK;
}
