#include "frontend/network/lowering.h"

#include <inttypes.h>
#include <string.h>

#include "base/number.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/optimizer.h"

enum { MOST_NUMBERS = 1 << 20, MOST_ALLOCATED_BYTES = 256 << 20 };

tg_status tg_lowering_init(tg_lowering *lowering, const tg_network *network, const tg_build *build,
                           tg_graph *graph) {
    int64_t spare = 0;
    for (int32_t n = 0; n < network->nodes.count; n++)
        spare = tg_max(spare, network->nodes.items[n].input_count);
    *lowering = (tg_lowering){graph, network, build, TG_NEW(tg_lowered, network->values.count + spare),
                              .rebatched_axis = -1};
    return lowering->values ? TG_OK : TG_NO_MEMORY;
}

void tg_lowering_release(tg_lowering *lowering) {
    tg_free(lowering->values);
}

tg_status tg_lower_node(tg_lowering *lowering, const tg_network_node *node) {
    tg_graph *graph = lowering->graph;
    if (strcmp(graph->layer, node->layer) != 0) tg_graph_enter(graph, node->layer);
    lowering->node = node;
    lowering->axes = 0;
    graph->segment = (int32_t)tg_clamp(tg_lower_integer(lowering, TG_SEGMENT_ATTRIBUTE, 0), 0, INT32_MAX);
    if (node->name[0]) graph->origin = tg_heap_format(&graph->heap, "%.511s", node->name);
    if (tg_graph_check(graph, graph->origin || !node->name[0] ? TG_OK : TG_NO_MEMORY))
        node->rules->lower(lowering);
    graph->origin = NULL;
    graph->segment = 0;
    return tg_explain(graph->status, "%s node '%s'", node->op_type, tg_node_label(lowering->network, node));
}

tg_dtype tg_lower_type(tg_lowering *lowering, tg_dtype type) {
    if (type > TG_F64)
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED,
                      "tensors of %s are not supported; use f32, f16, bf16, uint8, int32, int64 or bool",
                      tg_dtype_name(type));
    return type >= TG_F64 ? TG_F32 : type;
}

void *tg_lower_allocate(tg_lowering *lowering, int64_t count, size_t size) {
    lowering->allocated_bytes += (double)count * (double)size;
    if (lowering->allocated_bytes > MOST_ALLOCATED_BYTES)
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED,
                      "the model's ranges, lists and converted constants pass the limit of %d MiB; make them "
                      "inputs or f32 initialisers",
                      MOST_ALLOCATED_BYTES >> 20);
    if (tg_lower_failed(lowering)) return NULL;
    void *memory = tg_heap_alloc(&lowering->graph->heap, (size_t)count, size);
    tg_graph_check(lowering->graph, memory ? TG_OK : TG_NO_MEMORY);
    return memory;
}

tg_value tg_lower_array(tg_lowering *lowering, const char *name, const tg_array *array) {
    tg_graph *graph = lowering->graph;
    if (array->type != TG_F64)
        return tg_graph_constant(graph, tg_lower_type(lowering, array->type), &array->shape, array->data);
    float *narrow = tg_lower_allocate(lowering, tg_shape_count(&array->shape), sizeof(float));
    if (!narrow || !tg_graph_check(graph, tg_array_to_f32(name, array, narrow))) return TG_NO_VALUE;
    return tg_graph_constant(graph, TG_F32, &array->shape, narrow);
}

/* The network reads an assigned weight as it was before the assignment, in the backward pass too. */
static tg_value add_weight(tg_lowering *lowering, const tg_network_value *about) {
    const tg_weight *weight = about->weight;
    bool is_trained = lowering->build->mode == TG_MODE_TRAINING && weight->is_parameter &&
                      !tg_build_freezes(lowering->build, weight);
    tg_value value = tg_graph_source(lowering->graph, is_trained ? TG_ROLE_PARAMETER : TG_ROLE_BUFFER,
                                     weight->name, TG_F32, &weight->shape);
    if (value != TG_NO_VALUE)
        lowering->graph->values.items[value]->is_in_place = weight->variable->memory == TG_VARIABLE_IN_PLACE;
    if (about->is_assigned) value = tg_snapshot(lowering->graph, value);
    return tg_cast(lowering->graph, value, tg_lower_type(lowering, weight->given->type));
}

static void set(tg_lowering *lowering, int32_t value, tg_permuted x) {
    if (x.stored == TG_NO_VALUE) x.layout = tg_permutation_plain();
    lowering->values[value] =
        (tg_lowered){.is_set = true, .tensor = tg_permuted_unwrap(lowering->graph, x), .copy = x};
}

tg_lowered *tg_lower_value(tg_lowering *lowering, int32_t value) {
    if (lowering->values[value].is_set) return &lowering->values[value];
    const tg_network_value *about = &lowering->network->values.items[value];
    tg_value x = TG_NO_VALUE;
    const tg_value guard = lowering->graph->guard;
    lowering->graph->guard = TG_NO_VALUE; /* later readers share it */
    if (about->origin == TG_FROM_WEIGHT)
        x = add_weight(lowering, about);
    else if (about->origin == TG_FROM_CONSTANT)
        x = tg_lower_array(lowering, about->name, about->array);
    else
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED,
                      "'%s' is an output of %s that Tegula does not compute; do without it", about->name,
                      lowering->network->nodes.items[about->producer].op_type);
    set(lowering, value, tg_permuted_plain(x));
    lowering->graph->guard = guard;
    return &lowering->values[value];
}

/* A file's mode is only the one that its model happened to be in when it was exported. */
bool tg_lower_is_evaluated(const tg_lowering *lowering) {
    const tg_build *build = lowering->build;
    if (build->mode != TG_MODE_INFERENCE) return build->mode == TG_MODE_EVALUATION;
    return lowering->network->exporter != TG_EXPORTER_NONE && !build->training_mode;
}

bool tg_lower_has(const tg_lowering *lowering, int32_t input) {
    return input >= 0 && tg_node_input(lowering->node, input) != TG_ABSENT;
}

tg_permuted tg_lower_permuted(tg_lowering *lowering, int32_t input) {
    if (!tg_lower_has(lowering, input)) return tg_permuted_plain(TG_NO_VALUE);
    const tg_lowered *lowered = tg_lower_value(lowering, lowering->node->inputs[input]);
    if (lowered->pieces)
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED, "input %d is a sequence, which only SequenceAt takes",
                      input + 1);
    return lowered->tensor;
}

tg_value tg_lower_input_in(tg_lowering *lowering, int32_t input, const tg_permutation *layout) {
    tg_graph *graph = lowering->graph;
    tg_permuted x = tg_lower_permuted(lowering, input);
    if (x.stored == TG_NO_VALUE || tg_permuted_is_in(graph, x, layout))
        return tg_permuted_store(graph, x, layout);
    tg_permuted *copy = &lowering->values[lowering->node->inputs[input]].copy;
    if (!tg_permuted_is_in(graph, *copy, layout) ||
        !tg_graph_is_within(graph, graph->guard, tg_graph_guard_of(graph, copy->stored)))
        *copy = (tg_permuted){tg_permuted_store(graph, x, layout), *layout};
    return tg_permuted_store(graph, *copy, layout);
}

tg_value tg_lower_input(tg_lowering *lowering, int32_t input) {
    tg_permutation plain = tg_permutation_plain();
    return tg_lower_input_in(lowering, input, &plain);
}

tg_value tg_lower_uncast(const tg_lowering *lowering, tg_value x) {
    const tg_graph *graph = lowering->graph;
    const tg_node *cast = tg_graph_made_by(graph, x, &tg_op_cast);
    bool is_of_weight =
        cast && tg_graph_is_weight(graph, cast->inputs[0]) && tg_graph_type(graph, cast->inputs[0]) == TG_F32;
    return is_of_weight && tg_dtype_is_half(tg_graph_type(graph, x)) ? cast->inputs[0] : x;
}

tg_shape tg_lower_shape(tg_lowering *lowering, int32_t input) {
    if (!tg_lower_has(lowering, input)) return (tg_shape){0};
    return tg_permuted_shape(lowering->graph,
                             tg_lower_value(lowering, lowering->node->inputs[input])->tensor);
}

int64_t tg_lower_integer(tg_lowering *lowering, const char *name, int64_t otherwise) {
    const tg_attribute *attribute = tg_node_attribute(lowering->node, name);
    return attribute ? attribute->integer : otherwise;
}

float tg_lower_real(tg_lowering *lowering, const char *name, float otherwise) {
    const tg_attribute *attribute = tg_node_attribute(lowering->node, name);
    return attribute ? attribute->real : otherwise;
}

const char *tg_lower_text(tg_lowering *lowering, const char *name, const char *otherwise) {
    const tg_attribute *attribute = tg_node_attribute(lowering->node, name);
    return attribute ? attribute->text : otherwise;
}

int tg_lower_choice(tg_lowering *lowering, const char *name) {
    return tg_node_choice(lowering->node, name);
}

static tg_numbers read_numbers(tg_lowering *lowering, const void *data, tg_dtype type, int64_t count) {
    if (count > MOST_NUMBERS)
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED, "the limit is %d numbers in a list", MOST_NUMBERS);
    int64_t *integers = tg_lower_allocate(lowering, count, sizeof *integers);
    double *reals = tg_lower_allocate(lowering, count, sizeof *reals);
    if (!integers || !reals) return (tg_numbers){0};
    for (int64_t i = 0; i < count; i++) {
        integers[i] = tg_load_integer(data, type, i);
        reals[i] = tg_load_real(data, type, i);
    }
    return (tg_numbers){true, (int32_t)count, integers, reals};
}

tg_numbers tg_lower_numbers(tg_lowering *lowering, int32_t input, const char *attribute) {
    const tg_attribute *list = attribute ? tg_node_attribute(lowering->node, attribute) : NULL;
    if (!tg_lower_has(lowering, input))
        return list ? read_numbers(lowering, list->integers, TG_I64, list->count) : (tg_numbers){0};
    if (list)
        tg_graph_fail(lowering->graph, TG_INVALID, "'%s' is both an attribute and an input; keep one",
                      attribute);
    const tg_value_info *info = tg_graph_info(lowering->graph, tg_lower_input(lowering, input));
    if (info->role != TG_ROLE_CONSTANT)
        tg_graph_fail(
            lowering->graph, TG_UNSUPPORTED,
            "'%s' must be known when compiling, but depends on data or weights; make it a constant, "
            "or run inference without a micro-batch, which reads such inputs first",
            lowering->network->values.items[lowering->node->inputs[input]].name);
    return read_numbers(lowering, info->data, info->type, tg_shape_count(&info->shape));
}

tg_shape tg_lower_sizes(tg_lowering *lowering, int32_t input) {
    tg_numbers sizes = tg_lower_numbers(lowering, input, NULL);
    tg_shape shape = {0};
    if (sizes.count > TG_MAX_RANK)
        tg_graph_fail(lowering->graph, TG_UNSUPPORTED, "a shape has %d dimensions, and the limit is %d",
                      sizes.count, TG_MAX_RANK);
    else
        for (; shape.rank < sizes.count; shape.rank++) shape.size[shape.rank] = sizes.integers[shape.rank];
    return shape;
}

bool tg_lower_expect(tg_lowering *lowering, const tg_numbers *numbers, const char *what, int32_t count) {
    if (numbers->is_given && numbers->count != count)
        tg_graph_fail(lowering->graph, TG_INVALID, "'%s' has %d numbers, where it needs %d", what,
                      numbers->count, count);
    return !tg_lower_failed(lowering);
}

int tg_lower_axis(tg_lowering *lowering, int64_t axis, int rank) {
    if (axis >= -rank && axis < rank) return (int)(axis < 0 ? axis + rank : axis);
    tg_graph_fail(lowering->graph, TG_INVALID, "axis %" PRId64 " is out of range for %d dimensions", axis,
                  rank);
    return 0;
}

uint32_t tg_lower_axes(tg_lowering *lowering, const tg_numbers *axes, int rank) {
    uint32_t bits = 0;
    for (int32_t i = 0; i < axes->count; i++) {
        int axis = tg_lower_axis(lowering, axes->integers[i], rank);
        if (bits >> axis & 1U) tg_graph_fail(lowering->graph, TG_INVALID, "axis %d is named twice", axis);
        bits |= 1U << axis;
    }
    return bits;
}

bool tg_lower_wants(const tg_lowering *lowering, int32_t output) {
    return output < lowering->node->output_count && lowering->node->outputs[output] != TG_ABSENT;
}

void tg_lower_set_permuted(tg_lowering *lowering, int32_t output, tg_permuted x) {
    if (tg_lower_wants(lowering, output)) set(lowering, lowering->node->outputs[output], x);
}

void tg_lower_set(tg_lowering *lowering, int32_t output, tg_value x) {
    tg_lower_set_permuted(lowering, output, tg_permuted_plain(x));
}

tg_shape tg_lower_output_shape(const tg_lowering *lowering) {
    for (int32_t i = 0; i < lowering->node->output_count; i++)
        if (tg_lower_wants(lowering, i) && lowering->values[lowering->node->outputs[i]].is_set)
            return tg_permuted_shape(lowering->graph, lowering->values[lowering->node->outputs[i]].tensor);
    return (tg_shape){0};
}

int tg_follow_broadcast(tg_lowering *lowering, int32_t input, int axis) {
    return axis + tg_lower_output_shape(lowering).rank - tg_lower_shape(lowering, input).rank;
}

int tg_follow_first(tg_lowering *lowering, int32_t input, int axis) {
    (void)lowering;
    return input == 0 && axis == 0 ? 0 : TG_MIXED;
}

int tg_follow_others(tg_lowering *lowering, int32_t input, int axis) {
    if (input != 0 || lowering->axes >> axis & 1U) return TG_MIXED;
    bool drops = tg_lower_output_shape(lowering).rank < tg_lower_shape(lowering, 0).rank;
    return drops ? axis - __builtin_popcount(lowering->axes & ((1U << axis) - 1)) : axis;
}
