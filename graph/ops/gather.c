#include "graph/ops/gather.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/live.h"
#include "graph/ops/logic.h"
#include "graph/ops/lookup.h"
#include "graph/ops/movement.h"
#include "graph/ops/reduce.h"
#include "graph/ops/reshape.h"
#include "graph/ops/reshard.h"
#include "graph/ops/slice.h"

/* Of a gather that is given by its form. */
typedef struct lookup_attributes {
    tg_lookup form;
    tg_signature result;
} lookup_attributes;

/* Both take (x, indices), with ONNX's meaning. */
static const tg_op gather_elements_op, gather_nd_op;
static const tg_op lookup_op, packed_gather_op;

static tg_lookup lookup_of(const tg_graph *graph, const tg_node *node) {
    if (node->op == &lookup_op || node->op == &packed_gather_op)
        return ((const lookup_attributes *)node->attributes)->form;
    const tg_gather_attributes *attributes = node->attributes;
    const tg_shape *indices = tg_graph_shape(graph, node->inputs[1]);
    const int axis = attributes->axis;
    const int depth = node->op == &gather_nd_op ? (int)indices->size[indices->rank - 1] : 1;
    tg_lookup form = tg_lookup_of(tg_graph_shape(graph, node->inputs[0]), axis, depth,
                                  tg_shape_count(indices), !attributes->refuses_negative);
    form.arguments.skipped_row = attributes->padding_index;
    form.by_element = node->op == &gather_elements_op;
    if (form.by_element) form.indices = tg_shape_around(indices, axis, axis + 1);
    if (node->op == &gather_nd_op) form.indices = tg_shape_around(indices, axis, indices->rank - 1);
    return form;
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    const tg_lookup form = lookup_of(graph, node);
    tg_tiling_read(tiling, node->inputs[0]);
    tg_tiling_read(tiling, node->inputs[1]);
    tg_tiling_write(tiling, node->outputs[0])->combine = &tg_kernel_merge_bits;
    tg_lookup_cover(tiling, &form, true);
    tg_tiling_set_arguments(tiling, &form.arguments, sizeof form.arguments);
    tiling->ordered_axes = 1U << TG_LOOKUP_ROWS;
    if (node->op->build_part)
        tiling->divisible_axes = node->op == &tg_op_gather ? ~0U : ~(1U << TG_LOOKUP_ROWS);
    if (form.panel)
        tiling->kernel = &tg_kernel_gather_packed;
    else
        tg_tiling_moves(tiling, form.by_element ? &tg_kernel_gather_elements : &tg_kernel_gather);
}

static int given_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    (void)graph;
    *out = ((const lookup_attributes *)node->attributes)->result;
    return 1;
}

static tg_value gradient(tg_backward *backward, int input) {
    tg_graph *graph = backward->graph;
    const tg_node *node = backward->node;
    if (input != 0 || tg_shape_count(tg_graph_shape(graph, node->outputs[0])) == 0) return TG_NO_VALUE;
    const tg_value_info *table = tg_graph_info(graph, node->inputs[0]);
    const bool is_full = table->full_precision || table->role == TG_ROLE_PARAMETER;
    const tg_lookup form = lookup_of(graph, node);
    return tg_lookup_scatter(graph, &form, backward->of_output[0], node->inputs[1],
                             &(tg_signature){table->type, table->shape, is_full});
}

/* Of whole rows whose indices are known ahead, those that are not picked are dead. */
static tg_live live(tg_demand *demand, int input) {
    enum { MOST_SINGLE_ELEMENTS = 1 << 16 };
    if (input != 0) return TG_ALL_LIVE;
    tg_graph *graph = demand->graph;
    tg_lookup form = lookup_of(graph, demand->node);
    const tg_shape table = form.table;
    tg_shape picked = tg_lookup_picked(&form);
    if (form.by_element || demand->foresight[1] == TG_NOT_KNOWN || tg_shape_count(&picked) == 0 ||
        (table.size[2] == 1 && tg_shape_count(&table) > MOST_SINGLE_ELEMENTS))
        return tg_live_across(graph, &demand->of_output[0], &picked, 1U << TG_LOOKUP_ROWS, &table);
    const tg_live rows = tg_live_across(graph, &demand->of_output[0], &picked, 1U << 2, &picked);
    const tg_value mask = rows.mask == TG_NO_VALUE ? tg_graph_scalar(graph, TG_F32, 1) : rows.mask;
    picked.size[2] = form.table.size[2] = 1;
    form.arguments.skipped_row = -1;
    const tg_value counts =
        tg_lookup_scatter(graph, &form, tg_broadcast_to(graph, mask, &picked), demand->node->inputs[1],
                          &(tg_signature){TG_F32, form.table, true});
    return tg_live_where(graph, counts, &table);
}

static const tg_op lookup_op = {.name = "gather",
                                .attribute_bytes = sizeof(lookup_attributes),
                                .infer = given_infer,
                                .gradient = gradient,
                                .live = live,
                                .tile = tile};

tg_value tg_lookup_gather(tg_graph *graph, const tg_lookup *form, tg_value table, tg_value indices,
                          const tg_signature *result) {
    const lookup_attributes attributes = {*form, *result};
    return TG_APPLY(graph, form->panel ? &packed_gather_op : &lookup_op, &attributes, table, indices);
}

const tg_node *tg_lookup_that_makes(const tg_graph *graph, tg_value x, tg_lookup *out_form) {
    const tg_node *node = tg_graph_info(graph, x)->producer;
    if (!node || node->op->tile != tile) return NULL;
    *out_form = lookup_of(graph, node);
    return node;
}

/* A table that is tied to a head */

static const tg_op packed_gather_op = {.name = "gather_packed",
                                       .attribute_bytes = sizeof(lookup_attributes),
                                       .infer = given_infer,
                                       .gradient = gradient,
                                       .tile = tile};

/* A packed row is read one element at a time. */
static bool prefers_packed(const tg_graph *graph, const tg_node *node) {
    const tg_lookup form = lookup_of(graph, node);
    return node->op == &tg_op_gather && ((const tg_gather_attributes *)node->attributes)->axis == 0 &&
           tg_graph_shape(graph, node->inputs[0])->rank == 2 &&
           2 * form.indices.size[1] <= form.table.size[1];
}

static tg_value read_packed(tg_graph *graph, const tg_node *node, tg_value packed,
                            const tg_packing *packing) {
    if (packing->order[1] != 0) return TG_NO_VALUE;
    const tg_value_info *rows = tg_graph_info(graph, node->outputs[0]);
    tg_lookup form = lookup_of(graph, node);
    form.panel = packing->panel;
    return tg_lookup_gather(graph, &form, packed, node->inputs[1],
                            &(tg_signature){rows->type, rows->shape, rows->full_precision});
}

/* Shape rules */

/* The result has x's dimensions before the axis, dimensions [begin, end) of the indices, and x's from `rest`.
 */
static int describe(tg_graph *graph, const tg_node *node, int begin, int end, int rest, tg_signature *out) {
    const int axis = ((const tg_gather_attributes *)node->attributes)->axis;
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    const tg_value_info *indices = tg_graph_info(graph, node->inputs[1]);
    if (axis + end - begin + x->rank - rest > TG_MAX_RANK)
        tg_graph_fail(graph, TG_UNSUPPORTED, "%s of %s at %s would have more than %d dimensions",
                      node->op->name, tg_shape_text(x).text, tg_shape_text(&indices->shape).text,
                      TG_MAX_RANK);
    if (graph->status != TG_OK) return 1;
    tg_shape shape = *x;
    shape.rank = axis;
    for (int d = begin; d < end; d++) shape.size[shape.rank++] = indices->shape.size[d];
    for (int d = rest; d < x->rank; d++) shape.size[shape.rank++] = x->size[d];
    *out = tg_moved_signature(graph, node->inputs[0], &shape);
    const tg_lookup form = lookup_of(graph, node);
    tg_lookup_check(graph, node->op->name, &form, node->inputs[0], node->inputs[1]);
    return 1;
}

static int gather_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int axis = ((const tg_gather_attributes *)node->attributes)->axis;
    return describe(graph, node, 0, tg_graph_shape(graph, node->inputs[1])->rank, axis + 1, out);
}

static int elements_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int axis = ((const tg_gather_attributes *)node->attributes)->axis;
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    const tg_shape *indices = tg_graph_shape(graph, node->inputs[1]);
    tg_shape expected = *x;
    expected.size[axis] = indices->size[axis];
    if (!tg_shape_equal(indices, &expected))
        tg_graph_fail(graph, TG_INVALID,
                      "gather_elements of %s needs indices of the same rank that are no larger, except along "
                      "axis %d, not %s",
                      tg_shape_text(x).text, axis, tg_shape_text(indices).text);
    return describe(graph, node, axis, axis + 1, axis + 1, out);
}

static int nd_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    const int batch = ((const tg_gather_attributes *)node->attributes)->axis;
    const tg_shape *x = tg_graph_shape(graph, node->inputs[0]);
    const tg_shape *indices = tg_graph_shape(graph, node->inputs[1]);
    const int64_t depth = batch >= 0 && batch < indices->rank ? indices->size[indices->rank - 1] : 0;
    bool agree = depth >= 1 && batch + depth <= x->rank;
    for (int d = 0; agree && d < batch; d++) agree = x->size[d] == indices->size[d];
    if (agree) return describe(graph, node, batch, indices->rank - 1, batch + (int)depth, out);
    tg_graph_fail(graph, TG_INVALID,
                  "gather_nd cannot index %s by %s: they must share %d batch dimensions, and the last size "
                  "of the indices "
                  "must be from 1 to the number of dimensions after those",
                  tg_shape_text(x).text, tg_shape_text(indices).text, batch);
    return 1;
}

/* A member gives zeros for the rows that the others hold. An index that is out of range stays so. */
static tg_value gather_own_rows(tg_graph *graph, const tg_part *part) {
    const tg_lookup form = lookup_of(graph, part->node);
    const tg_gather_attributes *attributes = part->node->attributes;
    const tg_value zero = tg_graph_scalar(graph, TG_I64, 0);
    const tg_value rows = tg_graph_scalar(graph, TG_I64, (double)form.table.size[1]);
    const tg_value run = tg_graph_scalar(graph, TG_I64, (double)tg_split_run(&part->along));
    const tg_value beyond = tg_graph_scalar(graph, TG_I64, (double)tg_part_extent(part));
    tg_value index =
        tg_reshape(graph, tg_cast(graph, part->inputs[1], TG_I64), &TG_SHAPE(form.indices.size[1], 1));
    if (!attributes->refuses_negative)
        index = tg_where(graph, tg_less(graph, index, zero), tg_add(graph, index, rows), index);
    const tg_value is_bad =
        tg_or(graph, tg_less(graph, index, zero), tg_greater_or_equal(graph, index, rows));
    tg_value own = tg_subtract(graph, index, tg_multiply(graph, tg_member_index(graph), run));
    const tg_value is_held = tg_and(graph, tg_greater_or_equal(graph, own, zero), tg_less(graph, own, run));
    own = tg_where(graph, is_bad, beyond, tg_where(graph, is_held, own, zero));
    tg_value picked = tg_gather_from_start(
        graph, part->inputs[0], tg_reshape(graph, own, &TG_SHAPE(form.indices.size[1])), attributes->axis);
    const tg_shape shape = tg_lookup_picked(&form);
    picked = tg_reshape(graph, picked, &shape);
    if (attributes->padding_index >= 0) {
        const tg_value padding = tg_graph_scalar(graph, TG_I64, (double)attributes->padding_index);
        picked = tg_where(graph, tg_equal(graph, index, padding), tg_detach(graph, picked), picked);
    }
    return tg_where(graph, is_held, picked, tg_graph_scalar(graph, tg_graph_type(graph, picked), 0));
}

static tg_outputs build_part(tg_graph *graph, const tg_part *part) {
    if (part->axis == TG_LOOKUP_ROWS) return (tg_outputs){{gather_own_rows(graph, part)}};
    return tg_part_rebuild(graph, part, part->node->attributes);
}

#define GATHER(name_, infer_)                                                                                \
    {                                                                                                        \
        .name = (name_), .attribute_bytes = sizeof(tg_gather_attributes), .infer = (infer_),                 \
        .prefers_packed = prefers_packed, .read_packed = read_packed, .gradient = gradient, .live = live,    \
        .build_part = build_part, .tile = tile                                                               \
    }

const tg_op tg_op_gather = GATHER("gather", gather_infer);
static const tg_op gather_elements_op = GATHER("gather_elements", elements_infer);
static const tg_op gather_nd_op = GATHER("gather_nd", nd_infer);

/* Builders */

/* One known index is a slice, which reads no more of x than it needs. Gives TG_NO_VALUE for any other. */
static tg_value gather_by_slicing(tg_graph *graph, tg_value x, tg_value indices, int axis,
                                  bool refuses_negative) {
    const tg_value_info *info = tg_graph_info(graph, indices);
    tg_shape shape = *tg_graph_shape(graph, x);
    if (info->role != TG_ROLE_CONSTANT || info->shape.rank > 0 ||
        (info->type != TG_I32 && info->type != TG_I64))
        return TG_NO_VALUE;
    const int64_t index = tg_load_integer(info->data, info->type, 0);
    if (index < (refuses_negative ? 0 : -shape.size[axis]) || index >= shape.size[axis]) return TG_NO_VALUE;
    shape = tg_shape_without(&shape, 1U << axis);
    return tg_reshape(graph, tg_slice_axis(graph, x, axis, index, index == -1 ? INT64_MAX : index + 1, 1),
                      &shape);
}

static tg_value gather(tg_graph *graph, tg_value x, tg_value indices, int64_t axis, bool refuses_negative) {
    const tg_gather_attributes attributes = {tg_resolve_axis(graph, "a gather", x, axis), refuses_negative,
                                             -1};
    if (attributes.axis < 0) return TG_NO_VALUE;
    const tg_value slice = gather_by_slicing(graph, x, indices, attributes.axis, refuses_negative);
    return slice != TG_NO_VALUE ? slice : TG_APPLY(graph, &tg_op_gather, &attributes, x, indices);
}

tg_value tg_gather(tg_graph *graph, tg_value x, tg_value indices, int64_t axis) {
    return gather(graph, x, indices, axis, false);
}

tg_value tg_gather_from_start(tg_graph *graph, tg_value x, tg_value indices, int64_t axis) {
    return gather(graph, x, indices, axis, true);
}

static tg_value gather_elements(tg_graph *graph, tg_value x, tg_value indices, int64_t axis,
                                bool refuses_negative) {
    const tg_gather_attributes attributes = {tg_resolve_axis(graph, "a gather", x, axis), refuses_negative,
                                             -1};
    const tg_shape *shape = tg_graph_shape(graph, indices);
    tg_slice_range reached[TG_MAX_RANK];
    for (int d = 0; d < TG_MAX_RANK; d++)
        reached[d] =
            d == attributes.axis || d >= shape->rank ? TG_SLICE_ALL : (tg_slice_range){0, shape->size[d], 1};
    x = tg_slice(graph, x, reached);
    const tg_value picked = TG_APPLY(graph, &gather_elements_op, &attributes, x, indices);
    const tg_node *node = tg_graph_made_by(graph, picked, &gather_elements_op);
    if (!node) return picked;
    tg_lookup form = lookup_of(graph, node);
    indices = tg_lookup_simplify(graph, &form, indices);
    const tg_signature result = tg_moved_signature(graph, x, shape);
    return form.by_element ? picked : tg_lookup_gather(graph, &form, x, indices, &result);
}

tg_value tg_gather_elements(tg_graph *graph, tg_value x, tg_value indices, int64_t axis) {
    return gather_elements(graph, x, indices, axis, false);
}

tg_value tg_gather_elements_from_start(tg_graph *graph, tg_value x, tg_value indices, int64_t axis) {
    return gather_elements(graph, x, indices, axis, true);
}

tg_value tg_gather_nd(tg_graph *graph, tg_value x, tg_value indices, int64_t batch_dimensions) {
    const tg_gather_attributes attributes = {(int32_t)tg_clamp(batch_dimensions, INT32_MIN, INT32_MAX), false,
                                             -1};
    return TG_APPLY(graph, &gather_nd_op, &attributes, x, indices);
}

/* If the indices come straight from an integer input, notes that its values must be below `count`. */
static void limit_input(tg_graph *graph, tg_value indices, int64_t count) {
    indices = tg_graph_storage(graph, indices);
    const tg_node *cast = tg_graph_made_by(graph, indices, &tg_op_cast);
    tg_value_info *info = graph->values.items[indices];
    if (tg_dtype_is_float(info->type)) return;
    if (cast) limit_input(graph, cast->inputs[0], count);
    if (info->role == TG_ROLE_INPUT && graph->guard == TG_NO_VALUE)
        info->class_count = info->class_count ? tg_min(info->class_count, count) : count;
}

tg_value tg_embedding(tg_graph *graph, tg_value table, tg_value indices, int64_t padding_index) {
    const tg_shape *shape = tg_graph_shape(graph, table);
    if (shape->rank == 0 || padding_index < -1 || padding_index >= shape->size[0])
        return tg_graph_fail(graph, TG_INVALID,
                             "an embedding needs a table with rows, and a padding index that is one of them "
                             "or -1, not %s and %" PRId64,
                             tg_shape_text(shape).text, padding_index);
    const tg_gather_attributes attributes = {0, true, padding_index};
    const tg_value rows = TG_APPLY(graph, &tg_op_gather, &attributes, table, indices);
    if (rows != TG_NO_VALUE) limit_input(graph, indices, shape->size[0]);
    return rows;
}
