#include "graph/graph.h"

#include <stdarg.h>
#include <string.h>

#include "base/number.h"
#include "graph/fold.h"
#include "graph/op.h"

/* A few nodes of a file can stand for very many, as a Split does. */
enum { MOST_VALUES = 1 << 20 };

void tg_graph_init(tg_graph *graph, int32_t replica_count) {
    *graph = (tg_graph){.replica_count = replica_count,
                        .group_size = 1,
                        .random_state = TG_NO_VALUE,
                        .layer = "",
                        .guard = TG_NO_VALUE,
                        .phase = TG_PHASE_FORWARD};
}

void tg_graph_release(tg_graph *graph) {
    tg_free(graph->values.items);
    tg_free(graph->nodes.items);
    tg_free(graph->results.items);
    tg_heap_release(&graph->heap);
    *graph = (tg_graph){0};
}

tg_value tg_graph_fail(tg_graph *graph, tg_status status, const char *format, ...) {
    if (graph->status != TG_OK) return TG_NO_VALUE;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    graph->status = graph->layer[0] ? tg_fail(status, "layer %s: %s", graph->layer, message)
                                    : tg_fail(status, "%s", message);
    return TG_NO_VALUE;
}

bool tg_graph_check(tg_graph *graph, tg_status status) {
    if (graph->status == TG_OK) graph->status = status;
    return graph->status == TG_OK;
}

static void *allocated(tg_graph *graph, void *memory) {
    tg_graph_check(graph, memory ? TG_OK : TG_NO_MEMORY);
    return memory;
}

void tg_graph_enter(tg_graph *graph, const char *layer) {
    const char *copy = allocated(graph, tg_heap_format(&graph->heap, "%.511s", layer));
    if (copy) graph->layer = copy;
}

static tg_value add_value(tg_graph *graph, tg_value_info info) {
    if (graph->status != TG_OK) return TG_NO_VALUE;
    if (!tg_shape_is_valid(&info.shape))
        return tg_graph_fail(graph, TG_INVALID,
                             "a tensor of shape %s is negative or too large; use smaller sizes",
                             tg_shape_text(&info.shape).text);
    if (graph->values.count == MOST_VALUES)
        return tg_graph_fail(graph, TG_INVALID,
                             "the graph passes the limit of %d tensors; use a smaller model", MOST_VALUES);
    info.stage = graph->stage;
    info.replacement = TG_NO_VALUE;
    tg_value_info *copy = allocated(graph, tg_heap_copy(&graph->heap, &info, sizeof info));
    if (!copy || !tg_graph_check(graph, TG_PUSH(graph->values, copy))) return TG_NO_VALUE;
    return graph->values.count - 1;
}

tg_value tg_graph_source(tg_graph *graph, tg_role role, const char *name, tg_dtype type,
                         const tg_shape *shape) {
    const char *copy = allocated(graph, tg_heap_format(&graph->heap, "%s", name));
    return add_value(graph, (tg_value_info){.type = type, .shape = *shape, .role = role, .name = copy});
}

tg_value tg_graph_constant(tg_graph *graph, tg_dtype type, const tg_shape *shape, const void *data) {
    tg_value value =
        add_value(graph, (tg_value_info){.type = type, .shape = *shape, .role = TG_ROLE_CONSTANT});
    if (value == TG_NO_VALUE) return value;
    void *copy = allocated(graph, tg_heap_copy(&graph->heap, data, (size_t)tg_shape_bytes(shape, type)));
    graph->values.items[value]->data = copy;
    return copy ? value : TG_NO_VALUE;
}

tg_value tg_graph_copy_source(tg_graph *graph, tg_value source) {
    return add_value(graph, *tg_graph_info(graph, source));
}

tg_value tg_graph_scalar(tg_graph *graph, tg_dtype type, double value) {
    int64_t element = 0;
    tg_store_real(&element, type, 0, value);
    return tg_graph_constant(graph, type, &(tg_shape){0}, &element);
}

void tg_graph_add_result(tg_graph *graph, const char *name, tg_value value) {
    const char *copy = allocated(graph, tg_heap_format(&graph->heap, "%s", name));
    if (graph->status == TG_OK)
        tg_graph_check(graph, TG_PUSH(graph->results, (tg_graph_result){copy, value}));
}

tg_value tg_graph_random_state(tg_graph *graph, int32_t *out_stream) {
    if (graph->random_state == TG_NO_VALUE)
        graph->random_state = tg_graph_source(graph, TG_ROLE_SETTING, "random state", TG_I64, &TG_SHAPE(2));
    *out_stream = graph->random_streams++;
    return graph->random_state;
}

/* Work on fixed weights is done ahead of the steps, unless it has indices that may be wrong. */
static bool takes_guard(const tg_graph *graph, const tg_op *op, const tg_value *inputs, int32_t input_count) {
    if (op->is_alias || op->is_transfer || op->runs_on_host) return false;
    bool is_harmless = !op->has_effect && !op->updates;
    for (int i = 0; i < input_count; i++) {
        const tg_value_info *info = tg_graph_info(graph, inputs[i]);
        is_harmless &= inputs[i] == TG_NO_VALUE || info->role == TG_ROLE_CONSTANT ||
                       (tg_graph_is_fixed(graph, inputs[i]) && tg_dtype_is_float(info->type));
    }
    return !is_harmless;
}

static tg_node *new_node(tg_graph *graph, const tg_op *op, const void *attributes, const tg_value *inputs,
                         int32_t input_count) {
    if (input_count > TG_MAX_INPUTS)
        tg_graph_fail(graph, TG_UNSUPPORTED, "%s has %d inputs, and at most %d are supported", op->name,
                      input_count, TG_MAX_INPUTS);
    if (graph->status != TG_OK) return NULL;
    tg_node *node = allocated(graph, TG_HEAP_NEW(&graph->heap, tg_node, 1));
    void *copy = allocated(graph, tg_heap_alloc(&graph->heap, op->attribute_bytes, 1));
    if (!node || !copy) return NULL;
    if (attributes) memcpy(copy, attributes, op->attribute_bytes);
    *node = (tg_node){op,
                      copy,
                      input_count,
                      .layer = graph->layer,
                      .origin = graph->origin,
                      .stage = graph->stage,
                      .phase = graph->phase,
                      .loop = graph->loop,
                      .trip_count = graph->trip_count,
                      .segment = graph->segment,
                      .guard = takes_guard(graph, op, inputs, input_count) ? graph->guard : TG_NO_VALUE};
    for (int i = 0; i < TG_MAX_INPUTS; i++) node->inputs[i] = i < input_count ? inputs[i] : TG_NO_VALUE;
    for (int i = 0; i < TG_MAX_OUTPUTS; i++) node->outputs[i] = TG_NO_VALUE;
    return node;
}

tg_outputs tg_graph_add(tg_graph *graph, const tg_op *op, const void *attributes, const tg_value *inputs,
                        int32_t input_count) {
    tg_outputs outputs;
    tg_node *node = new_node(graph, op, attributes, inputs, input_count);
    if (node) {
        tg_signature signatures[TG_MAX_OUTPUTS] = {{0}};
        node->output_count = op->infer(graph, node, signatures);
        bool is_derived = !op->has_effect && !op->updates && node->guard == TG_NO_VALUE;
        bool is_pattern = op->pattern == TG_OPENS_PATTERN || tg_graph_info(graph, node->guard)->is_pattern;
        for (int i = 0; i < input_count; i++) {
            is_derived &= inputs[i] == TG_NO_VALUE || tg_graph_is_fixed(graph, inputs[i]);
            is_pattern |= !op->pattern && tg_graph_info(graph, inputs[i])->is_pattern;
        }
        for (int i = 0; i < node->output_count; i++)
            node->outputs[i] =
                add_value(graph, (tg_value_info){.type = signatures[i].type,
                                                 .shape = signatures[i].shape,
                                                 .full_precision = signatures[i].full_precision,
                                                 .is_derived = is_derived,
                                                 .is_pattern = is_pattern,
                                                 .producer = node});
        if (graph->status == TG_OK && !tg_fold(graph, node)) tg_graph_keep(graph, node);
    }
    for (int i = 0; i < TG_MAX_OUTPUTS; i++)
        outputs.at[i] = node && graph->status == TG_OK ? node->outputs[i] : TG_NO_VALUE;
    return outputs;
}

const tg_value_info *tg_graph_info(const tg_graph *graph, tg_value value) {
    static const tg_value_info nothing = {.replacement = TG_NO_VALUE};
    return value == TG_NO_VALUE ? &nothing : graph->values.items[value];
}

const tg_node *tg_graph_made_by(const tg_graph *graph, tg_value value, const tg_op *op) {
    const tg_node *producer = tg_graph_info(graph, value)->producer;
    return producer && producer->op == op ? producer : NULL;
}

tg_value tg_graph_storage(const tg_graph *graph, tg_value value) {
    for (;;) {
        const tg_node *producer = tg_graph_info(graph, value)->producer;
        if (!producer || !producer->op->is_alias) return value;
        value = producer->inputs[0];
    }
}

bool tg_graph_is_weight(const tg_graph *graph, tg_value value) {
    tg_role role = tg_graph_info(graph, value)->role;
    return role == TG_ROLE_PARAMETER || role == TG_ROLE_BUFFER || role == TG_ROLE_CONSTANT;
}

bool tg_graph_is_fixed(const tg_graph *graph, tg_value value) {
    const tg_value_info *info = tg_graph_info(graph, value);
    return (info->role == TG_ROLE_BUFFER && !info->is_in_place) || info->role == TG_ROLE_CONSTANT ||
           info->is_derived;
}

tg_value tg_graph_guard_of(const tg_graph *graph, tg_value value) {
    const tg_node *producer = tg_graph_info(graph, tg_graph_storage(graph, value))->producer;
    return producer ? producer->guard : TG_NO_VALUE;
}

bool tg_graph_is_within(const tg_graph *graph, tg_value guard, tg_value outer) {
    while (guard != outer && guard != TG_NO_VALUE) guard = tg_graph_guard_of(graph, guard);
    return guard == outer;
}

void tg_graph_keep(tg_graph *graph, tg_node *node) {
    tg_graph_check(graph, TG_PUSH(graph->nodes, node));
}
