/* Attention as models see it: its shape rule, and the choice of the nodes that compute it on a target. */
#include "graph/ops/attention.h"

#include <inttypes.h>
#include <math.h>

#include "base/number.h"
#include "graph/ops/attention_nodes.h"
#include "graph/ops/concat.h"
#include "graph/ops/movement.h"

enum { Q, K, V, MASK, RANDOM_STATE };
/* For each token of a block, the backward pass holds four times as much as a key and a value. */
enum { GRADIENT_ROWS = 4 };

/* What the shape of Q, K or V says. */
typedef struct operand_sizes {
    int64_t batch, tokens, heads, width;
} operand_sizes;

/* `heads` is 0 where the shape must tell. Returns false if it cannot be read that way. */
static bool read_sizes(const tg_shape *shape, tg_attention_order order, int64_t heads, operand_sizes *out) {
    const int64_t *size = shape->size;
    if (shape->rank == 4 && order != TG_ATTENTION_PACKED) {
        bool heads_first = order == TG_ATTENTION_HEADS_FIRST;
        *out = (operand_sizes){size[0], size[heads_first ? 2 : 1], size[heads_first ? 1 : 2], size[3]};
        return out->heads > 0 && (heads == 0 || heads == out->heads);
    }
    if (shape->rank != 3 || order == TG_ATTENTION_HEADS_FIRST || heads < 1 || size[2] % heads != 0)
        return false;
    *out = (operand_sizes){size[0], size[1], heads, size[2] / heads};
    return true;
}

static bool read_operand(tg_graph *graph, const tg_value *inputs, int input, tg_attention_order order,
                         int64_t heads, operand_sizes *out) {
    static const char *const names[] = {"queries", "keys", "values"};
    static const char *const forms[] = {
        [TG_ATTENTION_TOKENS_FIRST] = "[batch, tokens, heads, width] or [batch, tokens, heads * width]",
        [TG_ATTENTION_HEADS_FIRST] = "[batch, heads, tokens, width]",
        [TG_ATTENTION_PACKED] = "[batch, tokens, heads * width], counting those of the keys and values,"};
    const tg_value_info *info = tg_graph_info(graph, inputs[input]);
    if (tg_dtype_is_float(info->type) && read_sizes(&info->shape, order, heads, out)) return true;
    char count[32] = "a known number of";
    if (heads != 0) snprintf(count, sizeof count, "%" PRId64, heads);
    tg_graph_fail(graph, TG_INVALID, "attention needs real %s of shape %s with %s heads, not %s %s",
                  names[input], forms[order], count, tg_dtype_name(info->type),
                  tg_shape_text(&info->shape).text);
    return false;
}

static bool read_packed(tg_graph *graph, const tg_value *inputs, const tg_attention_attributes *attributes,
                        operand_sizes *out) {
    const int64_t heads = attributes->heads;
    const int64_t key_heads = attributes->key_heads ? attributes->key_heads : heads;
    if (heads < 1 || heads > TG_MAX_ELEMENTS || key_heads < 1 || key_heads > heads ||
        inputs[K] != TG_NO_VALUE || inputs[V] != TG_NO_VALUE) {
        tg_graph_fail(graph, TG_INVALID,
                      "packed attention takes one tensor, a positive number of heads and no more key heads");
        return false;
    }
    if (!read_operand(graph, inputs, Q, TG_ATTENTION_PACKED, heads + 2 * key_heads, &out[Q])) return false;
    out[K] = out[V] = out[Q];
    out[Q].heads = heads;
    out[K].heads = out[V].heads = key_heads;
    return true;
}

static bool read_separate(tg_graph *graph, const tg_value *inputs, const tg_attention_attributes *attributes,
                          operand_sizes *out) {
    if (!read_operand(graph, inputs, Q, attributes->order, attributes->heads, &out[Q])) return false;
    const tg_shape *keys = tg_graph_shape(graph, inputs[K]);
    int64_t key_heads = attributes->key_heads;
    if (key_heads == 0 && keys->rank == 3)
        key_heads = out[Q].width ? keys->size[2] / out[Q].width : out[Q].heads;
    if (!read_operand(graph, inputs, K, attributes->order, key_heads, &out[K]) ||
        !read_operand(graph, inputs, V, attributes->order, out[K].heads, &out[V]))
        return false;
    if (out[K].batch == out[Q].batch && out[V].batch == out[Q].batch && out[K].width == out[Q].width &&
        out[K].tokens == out[V].tokens)
        return true;
    tg_graph_fail(
        graph, TG_INVALID,
        "attention cannot take queries %s, keys %s and values %s: they need one batch, keys as wide as "
        "the queries, and a value for each key",
        tg_shape_text(tg_graph_shape(graph, inputs[Q])).text, tg_shape_text(keys).text,
        tg_shape_text(tg_graph_shape(graph, inputs[V])).text);
    return false;
}

static void check_mask(tg_graph *graph, tg_value mask, const tg_shape *scores) {
    const tg_value_info *info = tg_graph_info(graph, mask);
    if (!tg_dtype_is_float(info->type) || !tg_broadcasts_to(&info->shape, scores))
        tg_graph_fail(
            graph, TG_INVALID, "attention needs a real mask that broadcasts to its scores, %s, not %s %s",
            tg_shape_text(scores).text, tg_dtype_name(info->type), tg_shape_text(&info->shape).text);
}

static void describe_dropout(const tg_graph *graph, tg_dropout_attributes dropout, tg_attention_form *form) {
    const int64_t extents[] = {form->batch, form->key_heads, form->members, form->sizes.queries};
    uint64_t scores = (uint64_t)form->sizes.keys;
    for (int i = TG_COUNT_OF(extents) - 1; i >= 0; i--) {
        form->arguments.score_steps[i] = scores;
        scores *= (uint64_t)extents[i];
    }
    form->arguments.dropout = tg_dropout_arguments_of(graph, &dropout, (int64_t)scores);
}

/* Checks the inputs, and fills in every default. */
static bool describe(tg_graph *graph, const tg_value *inputs, const tg_attention_attributes *attributes,
                     tg_attention_form *out) {
    operand_sizes sizes[3];
    const bool is_packed = attributes->order == TG_ATTENTION_PACKED;
    if (!(is_packed ? read_packed : read_separate)(graph, inputs, attributes, sizes)) return false;
    const operand_sizes *q = &sizes[Q];
    const operand_sizes *k = &sizes[K];
    if (q->heads % k->heads != 0)
        tg_graph_fail(graph, TG_INVALID,
                      "attention cannot share %" PRId64 " key heads equally among %" PRId64 " query heads",
                      k->heads, q->heads);
    check_mask(graph, inputs[MASK], &TG_SHAPE(q->batch, q->heads, q->tokens, k->tokens));
    if (!(attributes->cap >= 0 && isfinite(attributes->cap)))
        tg_graph_fail(graph, TG_INVALID, "attention's soft cap is %g; use a positive number, or 0 for none",
                      (double)attributes->cap);
    *out = (tg_attention_form){
        .arguments = {.heads_first = attributes->order == TG_ATTENTION_HEADS_FIRST,
                      .causal = attributes->causal,
                      .windowed = attributes->windowed,
                      .scale = attributes->scale != 0 ? attributes->scale
                                                      : (float)(1 / sqrt((double)tg_max(q->width, 1))),
                      .cap = attributes->cap,
                      .causal_offset = tg_clamp(attributes->causal_offset, -q->tokens, k->tokens),
                      .window_offset = tg_clamp(attributes->window_offset, -q->tokens, k->tokens)},
        .sizes = {q->tokens, k->tokens, q->width, sizes[V].width},
        .batch = q->batch,
        .key_heads = k->heads,
        .members = q->heads / k->heads,
        .is_packed = is_packed};
    describe_dropout(graph, attributes->dropout, out);
    return graph->status == TG_OK;
}

static int infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    tg_attention_form form;
    if (describe(graph, node->inputs, node->attributes, &form))
        *out = tg_attention_result(graph, node->inputs[Q], &form);
    return 1;
}

/* The rows, each as wide as a key and a value together, that a tile has room to spare for. Beside them are
 * scratch, converted copies and the tile's part of every tensor. */
static int64_t rows_in_tile(const tg_target *target, const tg_attention_form *form) {
    enum { SHARE = 8 };
    const int64_t row_bytes = tg_max(form->sizes.width + form->sizes.value_width, 1) * (int64_t)sizeof(float);
    return (target->tile_bytes - target->code_bytes) / SHARE / row_bytes;
}

/* Each block of queries and keys gives a partial result for all its rows. Together those can take more memory
 * than the scores would, so only as many queries go at a time as keep them to a share of the device. */
static int64_t queries_in_round(const tg_target *target, const tg_attention_form *form) {
    enum { DEVICE_SHARE = 12, MOST_ROUNDS = 1024 };
    const tg_attention_sizes *sizes = &form->sizes;
    const int64_t block = tg_max(rows_in_tile(target, form) / GRADIENT_ROWS, TG_PATCH_GRANULE);
    const double query_bytes = (double)(form->batch * form->key_heads * form->members) *
                               (double)tg_ceil_div(sizes->keys, block) *
                               (double)(2 * sizes->width + sizes->value_width) * sizeof(float);
    const double room = (double)target->tile_count * (double)target->tile_bytes / DEVICE_SHARE;
    if (query_bytes * (double)sizes->queries <= room) return sizes->queries;
    return tg_round_up(tg_max((int64_t)(room / query_bytes), tg_ceil_div(sizes->queries, MOST_ROUNDS)),
                       TG_PATCH_GRANULE);
}

static tg_value attend_in_rounds(tg_graph *graph, const tg_value *inputs, const tg_attention_form *form,
                                 int64_t round) {
    if (round >= form->sizes.queries) return tg_attend_in_two_passes(graph, inputs, form);
    const int32_t count = (int32_t)tg_ceil_div(form->sizes.queries, round);
    const int axis = form->arguments.heads_first ? 2 : 1;
    const tg_shape *mask = tg_graph_shape(graph, inputs[MASK]);
    const bool cuts_mask = mask->rank >= 2 && mask->size[mask->rank - 2] > 1;
    int64_t *sizes = TG_HEAP_NEW(&graph->heap, int64_t, count);
    tg_value *pieces = TG_HEAP_NEW(&graph->heap, tg_value, 2 * count);
    if (!tg_graph_check(graph, sizes && pieces ? TG_OK : TG_NO_MEMORY)) return TG_NO_VALUE;
    tg_value *masks = pieces + count;
    for (int32_t i = 0; i < count; i++) sizes[i] = tg_min(round, form->sizes.queries - i * round);
    tg_split(graph, inputs[Q], axis, sizes, count, pieces);
    if (cuts_mask) tg_split(graph, inputs[MASK], -2, sizes, count, masks);
    for (int32_t i = 0; i < count; i++) {
        tg_attention_form part = *form;
        part.sizes.queries = sizes[i];
        part.arguments.causal_offset += i * round;
        part.arguments.window_offset += i * round;
        part.arguments.first_score = (uint64_t)(i * round) * (uint64_t)form->sizes.keys;
        pieces[i] =
            tg_attend_in_two_passes(graph,
                                    (tg_value[]){pieces[i], inputs[K], inputs[V],
                                                 cuts_mask ? masks[i] : inputs[MASK], inputs[RANDOM_STATE]},
                                    &part);
    }
    return tg_concat(graph, pieces, count, axis);
}

static tg_value prepare(tg_graph *graph, const tg_node *node, const tg_target *target) {
    tg_value inputs[] = {node->inputs[Q], node->inputs[K], node->inputs[V], node->inputs[MASK],
                         node->inputs[RANDOM_STATE]};
    tg_attention_form form;
    if (!describe(graph, inputs, node->attributes, &form)) return TG_NO_VALUE;
    const int64_t rows = rows_in_tile(target, &form);
    /* A packed gradient is written in whole heads. */
    if (form.is_packed && (form.members > 1 || GRADIENT_ROWS * form.sizes.keys > rows)) {
        const int64_t key_columns = form.key_heads * form.sizes.width;
        tg_split(graph, node->inputs[Q], 2, (int64_t[]){key_columns * form.members, key_columns, key_columns},
                 3, inputs);
        form.is_packed = false;
    }
    if (form.sizes.keys <= rows) return tg_attend_at_once(graph, inputs, &form);
    return attend_in_rounds(graph, inputs, &form, queries_in_round(target, &form));
}

static void tile(const tg_graph *graph, const tg_node *node, tg_tiling *tiling) {
    tg_attention_form form;
    /* The node has been checked, so nothing is written to the graph. */
    if (describe((tg_graph *)graph, node->inputs, node->attributes, &form))
        tg_attend_describe(node, &form, tiling);
}

/* Its axes are the batch, the key heads and the query heads that share each. */
static tg_outputs build_part(tg_graph *graph, const tg_part *part) {
    tg_attention_attributes attributes = *(const tg_attention_attributes *)part->node->attributes;
    tg_attention_form form = {0};
    describe(graph, part->node->inputs, &attributes, &form);
    int64_t extents[] = {form.batch, form.key_heads, form.members};
    tg_split_layout *scores = &attributes.dropout.split;
    *scores = part->along;
    scores->inner *= form.sizes.queries * form.sizes.keys;
    for (int a = 0; a < TG_COUNT_OF(extents); a++)
        if (a != part->axis) *(a < part->axis ? &scores->outer : &scores->inner) *= extents[a];
    extents[part->axis] = tg_part_extent(part);
    attributes.key_heads = extents[1];
    attributes.heads = extents[1] * extents[2];
    return tg_part_rebuild(graph, part, &attributes);
}

const tg_op tg_op_attention = {.name = "attention",
                               .attribute_bytes = sizeof(tg_attention_attributes),
                               .infer = infer,
                               .prepare = prepare,
                               .build_part = build_part,
                               .tile = tile};

tg_value tg_attention(tg_graph *graph, tg_value q, tg_value k, tg_value v, tg_value mask,
                      const tg_attention_attributes *attributes) {
    const tg_value inputs[] = {q, k, v, mask,
                               attributes->dropout.rate != 0 ? graph->random_state : TG_NO_VALUE};
    tg_attention_form form;
    if (!describe(graph, inputs, attributes, &form)) return TG_NO_VALUE;
    tg_attention_attributes filled = *attributes;
    filled.heads = form.key_heads * form.members;
    filled.key_heads = form.key_heads;
    filled.scale = form.arguments.scale;
    return tg_graph_add(graph, &tg_op_attention, &filled, inputs, TG_COUNT_OF(inputs)).at[0];
}
