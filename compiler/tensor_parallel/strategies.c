/* The ways in which a group can share a node. Splitting an axis of its tiling rule splits the operands that
 * follow the axis, leaves the other inputs whole, and makes partial sums of the other results.
 *
 * An axis can be split in many ways: a product's columns into halves, or into halves of each of three blocks,
 * where they are queries, keys and values. So each node proposes the plain split of its axes, and takes up
 * the splits that its neighbours have proposed for its operands, until none is new. */
#include "base/number.h"
#include "compiler/tensor_parallel/strategy.h"
#include "compiler/update_network.h"
#include "graph/ops/control.h"
#include "graph/ops/reshape.h"

enum { MOST_SPLITS = 24, MOST_STRATEGIES = 32, MOST_SWEEPS = 8 };

/* An operand is [before, the axis, after], or with `before` 0 does not follow the axis. */
typedef struct reach {
    int64_t before, after;
} reach;

/* Operands are the inputs, and from TG_MAX_INPUTS on the outputs. */
typedef struct shared_axis {
    int32_t axis;
    int64_t extent;
    bool takes_padding, is_ordered;
    reach operands[TG_MAX_TILED];
} shared_axis;

typedef TG_LIST(shared_axis) axis_list;

static tg_value operand_value(const tg_node *node, int operand) {
    return operand < TG_MAX_INPUTS ? node->inputs[operand] : node->outputs[operand - TG_MAX_INPUTS];
}

/* False if a split of the axis is not a split of the operand. A window that reads one of several equal pieces
 * of a dimension splits them all alike. */
static bool find_reach(const tg_tiled *operand, int axis, int64_t extent, reach *out) {
    const tg_cover *cover = &operand->cover;
    *out = (reach){0, 0};
    for (int d = 0; d < cover->shape.rank; d++) {
        const tg_reach *own = &cover->reach[d];
        const int64_t size = cover->shape.size[d];
        if (own->kind == TG_REACH_FIXED || own->axis != axis) continue;
        if (out->before || own->kind != TG_REACH_WINDOW || own->multiplier != 1 || own->divisor != 1 ||
            own->low != own->high || own->low < 0 || own->low % extent != 0 || size % extent != 0)
            return false;
        *out = (reach){tg_shape_product(&cover->shape, 0, d + 1) / extent,
                       tg_shape_product(&cover->shape, d + 1, cover->shape.rank)};
    }
    return true;
}

static bool is_written(const tg_tiled *operand) {
    return operand->access == TG_ACCESS_WRITE;
}

/* A value that is several inputs has an operand for each, in order. One that is read through several operands
 * must be split alike by all. */
static bool reach_operand(const tg_tiling *tiling, int index, shared_axis *axis) {
    const tg_node *node = tiling->node;
    const tg_value value = operand_value(node, index);
    int earlier = 0, uses = 0, count = 0, seen = 0;
    for (int i = 0; i < TG_MAX_TILED; i++) {
        uses += operand_value(node, i) == value;
        earlier += operand_value(node, i) == value && i < index;
    }
    for (int o = 0; o < tiling->operand_count; o++) count += tiling->operands[o].value == value;
    for (int o = 0, met = 0; o < tiling->operand_count; o++) {
        const tg_tiled *operand = &tiling->operands[o];
        if (operand->value != value || (count == uses && met++ != earlier)) continue;
        reach own;
        if (tg_shape_count(&operand->cover.shape) != tg_shape_count(tg_graph_shape(tiling->graph, value)) ||
            !find_reach(operand, axis->axis, axis->extent, &own))
            return false;
        const bool can_sum = tg_dtype_is_float(tg_graph_type(tiling->graph, value)) && is_written(operand) &&
                             (!operand->combine || tiling->divisible_axes >> axis->axis & 1U);
        if (!own.before && operand->access != TG_ACCESS_READ && !can_sum) return false;
        if (seen++ &&
            (own.before != axis->operands[index].before || own.after != axis->operands[index].after))
            return false;
        axis->operands[index] = own;
    }
    return seen > 0 || index < TG_MAX_INPUTS;
}

static bool describe_axis(const tg_tiling *tiling, int a, shared_axis *out) {
    const tg_node *node = tiling->node;
    const bool is_divisible = tiling->divisible_axes >> a & 1U;
    *out = (shared_axis){a, tiling->grid.axes[a].extent,
                         !tiling->refuses_padding && (is_divisible || node->op->live),
                         .is_ordered = tiling->ordered_axes >> a & 1U};
    if (out->extent < 2 || !(is_divisible || tiling->sliceable_axes >> a & 1U)) return false;
    for (int i = 0; i < TG_MAX_TILED; i++) {
        const tg_value value = operand_value(node, i);
        if (value == TG_NO_VALUE) continue;
        if (!reach_operand(tiling, i, out)) return false;
        /* Padding is no index, label or divisor. */
        const tg_dtype type = tg_graph_type(tiling->graph, value);
        if (out->operands[i].before && !tg_dtype_is_float(type) && type != TG_BOOL)
            out->takes_padding = false;
        if (i > TG_MAX_INPUTS && !out->operands[i].before != !out->operands[TG_MAX_INPUTS].before)
            return false;
    }
    return true;
}

/* To a pointwise node, neighbouring axes that the same operands follow are one. */
static bool join_axes(shared_axis *first, const shared_axis *next) {
    for (int i = 0; i < TG_MAX_TILED; i++)
        if (first->operands[i].before * first->extent != next->operands[i].before) return false;
    for (int i = 0; i < TG_MAX_TILED; i++) first->operands[i].after = next->operands[i].after;
    first->extent *= next->extent;
    return true;
}

static bool is_matrix(const tg_graph *graph, tg_value value) {
    return tg_shape_squeezed(tg_graph_shape(graph, value), 0).rank >= 2;
}

static void find_contracted(const tg_group_plan *plan, const tg_tiling *tiling, tg_group_node *own) {
    uint32_t kept = 0;
    own->flops = tiling->flops_per_point;
    for (int a = 0; a < tiling->grid.axis_count; a++) {
        own->flops *= (double)tiling->grid.axes[a].extent;
        for (int o = 0; o < tiling->operand_count; o++)
            kept |= (uint32_t)(is_written(&tiling->operands[o]) &&
                               tg_cover_follows(&tiling->operands[o].cover, a))
                    << a;
    }
    for (const tg_tiled *operand = tiling->operands; operand < tiling->operands + tiling->operand_count;
         operand++) {
        if (operand->value == TG_NO_VALUE) continue;
        tg_group_value *value = tg_group_value_of(plan, operand->value);
        value->is_changed |= operand->access == TG_ACCESS_UPDATE;
        if (!value->is_weight_only || !value->is_costly || !is_matrix(plan->graph, operand->value)) continue;
        for (int a = 0; a < tiling->grid.axis_count; a++)
            for (int i = 0;
                 !(kept >> a & 1U) && tg_cover_follows(&operand->cover, a) && i < own->node->input_count; i++)
                own->contracted |= (uint32_t)(own->node->inputs[i] == operand->value) << i;
    }
}

/* A custom backward pass must see whole gradients, since it need not be linear in them. A loop holds no
 * collective. */
static bool may_be_shared(const tg_graph *graph, const tg_node *node) {
    const tg_op *op = node->op;
    if (op->has_effect || op->updates || op->pattern || op->expand || node->output_count == 0) return false;
    if (tg_loop_around(graph, tg_graph_guard_of(graph, node->outputs[0])) != TG_NO_VALUE) return false;
    for (int i = 0; i < TG_MAX_TILED; i++) {
        const tg_value_info *info = tg_graph_info(graph, operand_value(node, i));
        if (info->is_pattern || tg_shape_count(&info->shape) == 0) return false;
    }
    return op->tile || (op->is_alias && op->build_part);
}

static tg_status describe_node(const tg_group_plan *plan, tg_group_node *own, axis_list *axes) {
    const tg_node *node = own->node;
    if (!may_be_shared(plan->graph, node)) return TG_OK;
    if (node->op->is_alias)
        return TG_PUSH(*axes, (shared_axis){0, tg_shape_count(tg_graph_shape(plan->graph, node->inputs[0])),
                                            true, .operands = {[0] = {1, 1}, [TG_MAX_INPUTS] = {1, 1}}});
    tg_tiling tiling;
    tg_tiling_describe(plan->graph, node, plan->compiler->target, &tiling);
    find_contracted(plan, &tiling, own);
    for (int a = 0; a < tiling.grid.axis_count; a++) {
        shared_axis axis;
        if (!describe_axis(&tiling, a, &axis)) continue;
        if (!node->op->is_pointwise || axes->count == 0 || !join_axes(&axes->items[axes->count - 1], &axis))
            TG_TRY(TG_PUSH(*axes, axis));
    }
    return TG_OK;
}

/* The code of a split among the value's, to which it is added if need be; or 0 if there is no room. */
static tg_placement_code code_of_split(const tg_group_plan *plan, tg_group_value *value,
                                       const tg_split_layout *split) {
    int32_t k = 0;
    while (k < value->splits.count && !tg_splits_equal(&value->splits.items[k], split)) k++;
    if (k == value->splits.count &&
        (k == MOST_SPLITS || !tg_graph_check(plan->graph, TG_PUSH(value->splits, *split))))
        return 0;
    return (tg_placement_code)(TG_PLACED_SPLIT + k);
}

/* Returns whether it is new. */
static bool add_strategy(const tg_group_plan *plan, tg_group_node *own, const shared_axis *axis,
                         tg_split_layout along) {
    if ((tg_split_is_padded(&along) && !axis->takes_padding) || (axis->is_ordered && along.outer > 1) ||
        own->strategies.count == MOST_STRATEGIES)
        return false;
    for (const tg_strategy *known = own->strategies.items; known != TG_END(own->strategies); known++)
        if (known->axis == axis->axis && tg_splits_equal(&known->along, &along)) return false;
    tg_strategy strategy = {axis->axis, along, .is_summed = !axis->operands[TG_MAX_INPUTS].before};
    for (int i = 0; i < TG_MAX_TILED; i++) {
        if (operand_value(own->node, i) == TG_NO_VALUE) continue;
        tg_group_value *value = tg_group_value_of(plan, operand_value(own->node, i));
        const reach *at = &axis->operands[i];
        tg_placement_code *code =
            i < TG_MAX_INPUTS ? &strategy.inputs[i] : &strategy.outputs[i - TG_MAX_INPUTS];
        if (at->before) {
            const tg_split_layout split =
                tg_split_of(at->before * along.outer, along.extent, along.inner * at->after, along.parts);
            if (!(*code = code_of_split(plan, value, &split))) return false;
        } else if (i < TG_MAX_INPUTS) {
            *code = value->has_gradient ? TG_PLACED_SHARED : TG_PLACED_REPLICATED;
        } else {
            *code = own->node->op->joins_parts ? TG_PLACED_REPLICATED : TG_PLACED_PARTIAL;
        }
    }
    return tg_graph_check(plan->graph, TG_PUSH(own->strategies, strategy));
}

static bool take_up_splits(const tg_group_plan *plan, tg_group_node *own, const shared_axis *axis) {
    bool has_grown = false;
    for (int i = 0; i < TG_MAX_TILED; i++) {
        const reach *at = &axis->operands[i];
        const tg_group_value *value =
            at->before ? tg_group_value_of(plan, operand_value(own->node, i)) : NULL;
        for (int32_t k = 0; value && k < value->splits.count; k++) {
            const tg_split_layout split = value->splits.items[k];
            if (split.outer % at->before == 0 && split.inner % at->after == 0)
                has_grown |= add_strategy(plan, own, axis,
                                          tg_split_of(split.outer / at->before, split.extent,
                                                      split.inner / at->after, split.parts));
        }
    }
    return has_grown;
}

static void propagate(const tg_group_plan *plan, const axis_list *axes) {
    for (int32_t n = 0; n < plan->node_count; n++) {
        const tg_op *op = plan->nodes[n].node->op;
        for (const shared_axis *axis = axes[n].items;
             !op->is_pointwise && !op->is_alias && axis != TG_END(axes[n]); axis++)
            add_strategy(plan, &plan->nodes[n], axis, tg_split_of(1, axis->extent, 1, plan->members));
    }
    bool has_grown = true;
    for (int sweep = 0; has_grown && sweep < MOST_SWEEPS; sweep++) {
        has_grown = false;
        for (int32_t turn = 0; turn < 2 * plan->node_count; turn++) {
            const int32_t n = turn < plan->node_count ? plan->node_count - 1 - turn : turn - plan->node_count;
            for (const shared_axis *axis = axes[n].items; axis != TG_END(axes[n]); axis++)
                has_grown |= take_up_splits(plan, &plan->nodes[n], axis);
        }
    }
}

static void describe_sources(const tg_group_plan *plan, const bool *weight_only) {
    const tg_compilation *out = plan->compiler->out;
    for (tg_value v = 0; v < plan->value_count; v++) {
        const tg_value_info *info = tg_graph_info(plan->graph, v);
        const bool is_parameter = info->role == TG_ROLE_PARAMETER;
        plan->roots[v] = v;
        plan->values[v] = (tg_group_value){
            .has_gradient = (is_parameter && out->mode == TG_MODE_TRAINING) ||
                            tg_gradient_is_returned(plan->compiler, info),
            .is_weight_only = weight_only[v],
            .is_costly = is_parameter || (info->role == TG_ROLE_BUFFER && is_matrix(plan->graph, v)),
            /* An optimiser that counts a table's lookups must see them as the model makes them. */
            .is_pinned = is_parameter && tg_update_network_reads(out->form.network, "lookups", info->name)};
    }
}

static void describe_results(const tg_group_plan *plan, const tg_group_node *own, int32_t *reads) {
    const tg_node *node = own->node;
    bool has_gradient = false, is_costly = own->flops > 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_group_value *input = tg_group_value_of(plan, node->inputs[i]);
        has_gradient |= input->has_gradient && !node->op->stops_gradient;
        is_costly |= input->is_costly;
        if (node->op->updates >> i & 1U) input->is_changed = input->is_pinned = true;
        reads[plan->roots[node->inputs[i]]]++;
    }
    for (int i = 0; i < node->output_count; i++) {
        tg_group_value *output = &plan->values[node->outputs[i]];
        output->has_gradient =
            has_gradient && tg_dtype_is_float(tg_graph_type(plan->graph, node->outputs[i]));
        output->is_costly = is_costly;
    }
}

/* A weight that changes lies as the one node that changes it wants. Any other stays where the state has it.
 */
static void settle_weight(const tg_group_plan *plan, tg_value weight, int32_t reads) {
    tg_group_value *value = &plan->values[weight];
    tg_store_layout settled;
    value->is_pinned |= value->is_changed && reads > 1;
    if (value->is_changed || value->is_pinned || !tg_find_settled_weight(plan->compiler, weight, &settled))
        return;
    value->is_stored = true;
    if (tg_is_split(&settled.split)) value->stored = code_of_split(plan, value, &settled.split);
}

static bool stays_replicated(const tg_group_plan *plan, const tg_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_NO_VALUE && tg_group_value_of(plan, node->inputs[i])->is_pinned)
            return true;
    return node->output_count == 0 || !tg_group_value_of(plan, node->outputs[0])->is_costly;
}

static tg_status find(const tg_group_plan *plan, axis_list *axes, int32_t *reads) {
    const tg_graph *graph = plan->graph;
    for (int32_t n = 0; n < plan->node_count; n++) {
        tg_group_node *own = &plan->nodes[n];
        own->node = graph->nodes.items[n];
        if (own->node->op == &tg_op_reshape) {
            plan->roots[own->node->outputs[0]] = plan->roots[own->node->inputs[0]];
            continue;
        }
        TG_TRY(TG_PUSH(own->strategies, (tg_strategy){.axis = TG_NONE}));
        TG_TRY(describe_node(plan, own, &axes[n]));
        describe_results(plan, own, reads);
    }
    for (int32_t r = 0; r < graph->results.count; r++) reads[plan->roots[graph->results.items[r].value]]++;
    for (tg_value v = 0; v < plan->value_count; v++)
        if (tg_is_variable(graph, v) && reads[v] > 0) settle_weight(plan, v, reads[v]);
    for (int32_t n = 0; n < plan->node_count; n++)
        if (stays_replicated(plan, plan->nodes[n].node)) axes[n].count = 0;
    propagate(plan, axes);
    return graph->status;
}

tg_status tg_find_strategies(tg_compiler *compiler, tg_group_plan *out_plan) {
    tg_graph *graph = compiler->graph;
    tg_heap *heap = &compiler->heap;
    tg_group_plan plan = {compiler,
                          graph,
                          graph->group_size,
                          TG_HEAP_NEW(heap, tg_group_node, graph->nodes.count),
                          graph->nodes.count,
                          graph->values.count,
                          tg_compiler_table(compiler, graph->values.count),
                          TG_HEAP_NEW(heap, tg_group_value, graph->values.count)};
    axis_list *axes = TG_HEAP_NEW(heap, axis_list, plan.node_count);
    int32_t *reads = TG_HEAP_NEW(heap, int32_t, plan.value_count);
    const bool *weight_only = tg_find_weight_only(compiler);
    if (!plan.nodes || !plan.roots || !plan.values || !axes || !reads || !weight_only) return TG_NO_MEMORY;
    *out_plan = plan;
    describe_sources(&plan, weight_only);
    const tg_status status = find(&plan, axes, reads);
    for (int32_t n = 0; n < plan.node_count; n++) tg_free(axes[n].items);
    return status;
}

void tg_group_plan_release(tg_group_plan *plan) {
    for (int32_t n = 0; n < plan->node_count; n++) tg_free(plan->nodes[n].strategies.items);
    for (tg_value v = 0; v < plan->value_count; v++) tg_free(plan->values[v].splits.items);
}
