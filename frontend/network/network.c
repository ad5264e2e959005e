/* The builder of tegula/network.h. */
#include "frontend/network/network.h"

#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "base/number.h"
#include "base/sized.h"
#include "frontend/network/operators.h"
#include "io/tensors/arrays.h"

tg_status tg_network_set_opset(tg_network *network, int64_t opset) {
    if (opset < TG_OLDEST_OPSET || opset > TG_NEWEST_OPSET)
        return tg_fail(TG_UNSUPPORTED,
                       "opset %" PRId64
                       " is not supported: use one from %d to %d, by exporting with opset_version or "
                       "converting with onnx.version_converter",
                       opset, TG_OLDEST_OPSET, TG_NEWEST_OPSET);
    network->opset = (int32_t)opset;
    return TG_OK;
}

tg_status tg_network_create(int32_t opset, tg_network **out_network) {
    TG_REQUIRE(out_network);
    tg_network empty = {0};
    *out_network = NULL;
    TG_TRY(tg_network_set_opset(&empty, opset));
    *out_network = TG_NEW(tg_network, 1);
    if (!*out_network) return TG_NO_MEMORY;
    **out_network = empty;
    return TG_OK;
}

void tg_network_destroy(tg_network *network) {
    if (!network) return;
    for (int32_t v = 0; v < network->values.count; v++) {
        const tg_weight *weight = network->values.items[v].weight;
        if (weight) (weight->is_shared ? tg_variable_release : tg_variable_end_loan)(weight->variable);
    }
    tg_contents_release(&network->memory);
    tg_free(network->values.items);
    tg_free(network->nodes.items);
    tg_free(network->inputs.items);
    tg_free(network->outputs.items);
    tg_free(network->defaults.items);
    tg_free(network->signature.items);
    tg_free(network->buckets);
    tg_free(network);
}

tg_status tg_network_status(const tg_network *network) {
    if (!network) return tg_fail(TG_INVALID, "the network is NULL");
    return network->status == TG_OK ? TG_OK : tg_fail(network->status, "%s", network->message);
}

static tg_status stick(tg_network *network, tg_status status) {
    if (status != TG_OK) snprintf(network->message, sizeof network->message, "%s", tg_last_error());
    return network->status = status;
}

static int32_t *bucket_of(const tg_network *network, const char *name) {
    return &network->buckets[tg_hash_text(name) % (uint64_t)network->bucket_count];
}

int32_t tg_network_find(const tg_network *network, const char *name) {
    int32_t value = network->buckets ? *bucket_of(network, name) : TG_ABSENT;
    while (value != TG_ABSENT && strcmp(network->values.items[value].name, name) != 0)
        value = network->values.items[value].next;
    return value;
}

static void chain(tg_network *network, int32_t value) {
    int32_t *bucket = bucket_of(network, network->values.items[value].name);
    network->values.items[value].next = *bucket;
    *bucket = value;
}

static tg_status grow_buckets(tg_network *network) {
    int32_t count = 4 * network->bucket_count + 61;
    int32_t *buckets = TG_NEW(int32_t, count);
    if (!buckets) return TG_NO_MEMORY;
    tg_free(network->buckets);
    network->buckets = buckets;
    network->bucket_count = count;
    for (int32_t i = 0; i < count; i++) buckets[i] = TG_ABSENT;
    for (int32_t i = 0; i < network->values.count; i++) chain(network, i);
    return TG_OK;
}

tg_status tg_network_define(tg_network *network, tg_network_value value) {
    if (!value.name || !value.name[0]) return tg_fail(TG_INVALID, "a value has no name; give it one");
    if (tg_network_find(network, value.name) != TG_ABSENT)
        return tg_fail(TG_INVALID, "two values are called '%s'; rename one", value.name);
    if (network->values.count == TG_NETWORK_MAX_VALUES)
        return tg_fail(TG_INVALID, "the limit is %d values in a model", TG_NETWORK_MAX_VALUES);
    if (network->values.count == network->bucket_count) TG_TRY(grow_buckets(network));
    TG_TRY(tg_heap_keep_text(&network->memory.heap, &value.name));
    value.root = network->values.count;
    TG_TRY(TG_PUSH(network->values, value));
    chain(network, network->values.count - 1);
    return value.origin == TG_FROM_INPUT ? TG_PUSH(network->inputs, network->values.count - 1) : TG_OK;
}

static tg_status keep_declaration(tg_network *network, const char *name, tg_declaration given,
                                  const tg_declaration **out_kept) {
    tg_shape smallest = given.shape;
    for (int d = 0; d < tg_min(smallest.rank, TG_MAX_RANK); d++) {
        if (smallest.size[d] == TG_SIZE_OPEN || (smallest.size[d] == TG_SIZE_BATCH && d == 0))
            smallest.size[d] = 1;
        TG_TRY(tg_heap_keep_text(&network->memory.heap, &given.symbols[d]));
    }
    TG_TRY(tg_explain(tg_contents_check_shape(&smallest), "input '%s'", name));
    *out_kept = tg_heap_copy(&network->memory.heap, &given, sizeof given);
    return *out_kept ? TG_OK : TG_NO_MEMORY;
}

static tg_status add_input(tg_network *network, const char *name, tg_dtype type, const tg_shape *shape,
                           const char *const *symbols) {
    if (!name || !tg_dtype_bytes(type)) return tg_fail(TG_INVALID, "an input needs a name and a type");
    tg_declaration given = {.has_shape = shape != NULL, .type = type};
    if (shape) given.shape = *shape;
    for (int d = 0; symbols && d < tg_min(given.shape.rank, TG_MAX_RANK); d++) given.symbols[d] = symbols[d];
    tg_network_value input = {name, .origin = TG_FROM_INPUT};
    TG_TRY(keep_declaration(network, name, given, &input.declaration));
    return tg_network_define(network, input);
}

tg_status tg_network_add_input(tg_network *network, const char *name, tg_dtype type, const tg_shape *shape,
                               const char *const *symbols) {
    TG_TRY(tg_network_status(network));
    return stick(network, add_input(network, name, type, shape, symbols));
}

tg_status tg_network_add_default(tg_network *network, int32_t value, const tg_declaration *declaration) {
    tg_network_value *about = &network->values.items[value];
    if (about->is_default) return tg_fail(TG_INVALID, "two inputs are called '%s'; rename one", about->name);
    TG_TRY(keep_declaration(network, about->name, *declaration, &about->declaration));
    about->is_default = true;
    return TG_PUSH(network->defaults, value);
}

/* An array without data stays without. */
static tg_status copy_array(tg_network *network, const tg_array **array) {
    const void *data = (*array)->data;
    tg_array *copy = tg_heap_copy(&network->memory.heap, *array, sizeof *copy);
    if (!copy) return TG_NO_MEMORY;
    *array = copy;
    TG_TRY(tg_heap_keep_text(&network->memory.heap, &copy->name));
    if (!data) return TG_OK;
    int64_t bytes = tg_shape_bytes(&copy->shape, copy->type);
    TG_TRY(tg_contents_allocate(&network->memory, bytes, &copy->data));
    memcpy(copy->data, data, (size_t)bytes);
    return TG_OK;
}

static tg_status add_constant(tg_network *network, const tg_array *array) {
    TG_TRY(tg_array_check(array));
    TG_TRY(copy_array(network, &array));
    return tg_network_define(network, (tg_network_value){array->name, TG_FROM_CONSTANT, .array = array});
}

tg_status tg_network_add_constant(tg_network *network, const tg_array *array) {
    TG_TRY(tg_network_status(network));
    return stick(network, add_constant(network, array));
}

tg_status tg_network_make_weight(tg_network *network, int32_t value, bool is_parameter) {
    tg_network_value *constant = &network->values.items[value];
    tg_weight *weight = TG_HEAP_NEW(&network->memory.heap, tg_weight, 1);
    if (!weight) return TG_NO_MEMORY;
    *weight = (tg_weight){.name = constant->name,
                          .shape = constant->array->shape,
                          .is_parameter = is_parameter,
                          .given = constant->array,
                          .variable = tg_variable_new(constant->name, &constant->array->shape)};
    if (!weight->variable) return TG_NO_MEMORY;
    constant->origin = TG_FROM_WEIGHT;
    constant->weight = weight;
    return TG_OK;
}

void tg_weight_options_init_sized(tg_weight_options *options, size_t size) {
    tg_weight_options defaults = {.size = sizeof defaults};
    tg_sized_write(&defaults, options, size);
}

static tg_status share_variable(const tg_network *network, tg_weight *weight, tg_variable *variable) {
    if (!tg_shape_equal(&variable->shape, &weight->shape))
        return tg_fail(TG_INVALID, "weight '%s' has the shape %s, but its variable has %s", weight->name,
                       tg_shape_text(&weight->shape).text, tg_shape_text(&variable->shape).text);
    for (const tg_network_value *value = network->values.items; value != TG_END(network->values); value++)
        if (value->weight && value->weight->variable == variable)
            return tg_fail(TG_INVALID,
                           "weights '%s' and '%s' are one variable; use one name for a tied weight",
                           value->name, weight->name);
    tg_variable_release(weight->variable);
    weight->variable = tg_variable_retain(variable);
    weight->is_shared = true;
    return TG_OK;
}

static tg_status add_weight(tg_network *network, tg_weight_options *options) {
    if (options->variable) options->array.data = NULL;
    const tg_array *array = &options->array;
    if (!array->name) return tg_fail(TG_INVALID, "a weight has no name; give it one");
    if (!tg_dtype_is_float(array->type))
        return tg_fail(TG_INVALID, "weight '%s' is not of a real type; add it as a constant", array->name);
    if ((unsigned)options->initializer.kind > TG_INITIALIZER_NORMAL)
        return tg_fail(TG_INVALID, "weight '%s' has an unknown kind of initialiser", array->name);
    TG_TRY(tg_explain(tg_contents_check_shape(&array->shape), "weight '%s'", array->name));
    TG_TRY(copy_array(network, &array));
    TG_TRY(tg_network_define(network, (tg_network_value){array->name, TG_FROM_CONSTANT, .array = array}));
    int32_t value = network->values.count - 1;
    TG_TRY(tg_network_make_weight(network, value, !options->is_statistic));
    tg_weight *weight = network->values.items[value].weight;
    weight->is_frozen = options->is_frozen;
    weight->initializer = options->initializer;
    if (options->variable) return share_variable(network, weight, options->variable);
    if (array->type == TG_F32) tg_variable_borrow(weight->variable, array->data);
    return TG_OK;
}

tg_status tg_network_add_weight(tg_network *network, const tg_weight_options *options) {
    TG_TRY(tg_network_status(network));
    tg_weight_options own;
    tg_weight_options_init(&own);
    TG_TRY(stick(network, tg_sized_read(options, &own, "tg_weight_options_init")));
    return stick(network, add_weight(network, &own));
}

static tg_status copy_list(tg_network *network, const void *items, int32_t count, size_t item_bytes,
                           const void **out_copy) {
    if (count < 0 || (count && !items))
        return tg_fail(TG_INVALID, "a list is NULL, or its count is negative");
    *out_copy = tg_heap_copy(&network->memory.heap, items, (size_t)count * item_bytes);
    return *out_copy ? TG_OK : TG_NO_MEMORY;
}

/* Makes an attribute own what it points to. */
static tg_status copy_attribute(tg_network *network, tg_attribute *attribute) {
    if (!attribute->name) return tg_fail(TG_INVALID, "an attribute has no name");
    TG_TRY(tg_heap_keep_text(&network->memory.heap, &attribute->name));
    const void *list = NULL;
    switch (attribute->kind) {
    case TG_ATTRIBUTE_INTEGER:
    case TG_ATTRIBUTE_REAL:
    case TG_ATTRIBUTE_POINTER:
        return TG_OK;
    case TG_ATTRIBUTE_INTEGERS:
        TG_TRY(copy_list(network, attribute->integers, attribute->count, sizeof(int64_t), &list));
        attribute->integers = list;
        return TG_OK;
    case TG_ATTRIBUTE_REALS:
        TG_TRY(copy_list(network, attribute->reals, attribute->count, sizeof(float), &list));
        attribute->reals = list;
        return TG_OK;
    case TG_ATTRIBUTE_TEXT:
        if (!attribute->text) break;
        return tg_heap_keep_text(&network->memory.heap, &attribute->text);
    case TG_ATTRIBUTE_ARRAY:
        if (!attribute->array) break;
        TG_TRY(tg_array_check(&(tg_array){attribute->name, attribute->array->type, attribute->array->shape,
                                          attribute->array->data}));
        return copy_array(network, &attribute->array);
    }
    return tg_fail(TG_INVALID, "attribute '%s' has no value of a known kind", attribute->name);
}

static tg_status connect(tg_network *network, const tg_node_options *options, tg_network_node *node) {
    if (node->input_count < 0 || node->output_count < 0 || (node->input_count && !options->inputs) ||
        (node->output_count && !options->outputs))
        return tg_fail(TG_INVALID, "a list is NULL, or its count is negative");
    node->inputs = TG_HEAP_NEW(&network->memory.heap, int32_t, node->input_count);
    node->outputs = TG_HEAP_NEW(&network->memory.heap, int32_t, node->output_count);
    if (!node->inputs || !node->outputs) return TG_NO_MEMORY;
    for (int32_t i = 0; i < node->input_count; i++) {
        const char *name = options->inputs[i] ? options->inputs[i] : "";
        node->inputs[i] = tg_network_find(network, name);
        if (name[0] && node->inputs[i] == TG_ABSENT)
            return tg_fail(TG_INVALID, "nothing before it gives its input '%s'; put the nodes in order",
                           name);
    }
    for (int32_t i = 0; i < node->output_count; i++) {
        const char *name = options->outputs[i];
        node->outputs[i] = name && name[0] ? network->values.count : TG_ABSENT;
        if (node->outputs[i] == TG_ABSENT) continue;
        TG_TRY(tg_network_define(network,
                                 (tg_network_value){name, TG_FROM_NODE, .producer = network->nodes.count}));
    }
    return TG_OK;
}

static tg_status add_node(tg_network *network, const tg_node_options *options) {
    if (network->nodes.count == TG_NETWORK_MAX_NODES)
        return tg_fail(TG_INVALID, "the limit is %d nodes in a model", TG_NETWORK_MAX_NODES);
    bool is_standard = !options->domain || strcmp(options->domain, "ai.onnx") == 0;
    tg_network_node node = {.op_type = options->op_type,
                            .domain = is_standard ? "" : options->domain,
                            .name = options->name ? options->name : "",
                            .layer = options->layer,
                            .input_count = options->input_count,
                            .output_count = options->output_count,
                            .attribute_count = options->attribute_count};
    const char **texts[] = {&node.op_type, &node.domain, &node.name, &node.layer};
    for (int i = 0; i < TG_COUNT_OF(texts); i++) TG_TRY(tg_heap_keep_text(&network->memory.heap, texts[i]));
    const void *attributes = NULL;
    TG_TRY(copy_list(network, options->attributes, node.attribute_count, sizeof(tg_attribute), &attributes));
    node.attributes = (tg_attribute *)attributes;
    for (int32_t i = 0; i < node.attribute_count; i++) TG_TRY(copy_attribute(network, &node.attributes[i]));
    TG_TRY(connect(network, options, &node));
    node.rules = tg_operator_find(node.domain, node.op_type);
    return TG_PUSH(network->nodes, node);
}

void tg_node_options_init_sized(tg_node_options *options, size_t size) {
    tg_node_options defaults = {.size = sizeof defaults};
    tg_sized_write(&defaults, options, size);
}

tg_status tg_network_add_node(tg_network *network, const tg_node_options *options) {
    TG_TRY(tg_network_status(network));
    tg_node_options own;
    tg_node_options_init(&own);
    TG_TRY(stick(network, tg_sized_read(options, &own, "tg_node_options_init")));
    if (!own.op_type) return stick(network, tg_fail(TG_INVALID, "a node has no op_type; give it one"));
    const char *label = own.name ? own.name : own.layer;
    return stick(network,
                 tg_explain(add_node(network, &own), "%s node '%s'", own.op_type, label ? label : ""));
}

static tg_status add_output(tg_network *network, const char *name) {
    int32_t value = tg_network_find(network, name);
    if (value == TG_ABSENT) return tg_fail(TG_INVALID, "nothing gives the output '%s'", name);
    if (network->values.items[value].is_output) return TG_OK;
    network->values.items[value].is_output = true;
    return TG_PUSH(network->outputs, value);
}

tg_status tg_network_add_output(tg_network *network, const char *name) {
    TG_TRY(tg_network_status(network));
    return stick(network, add_output(network, name ? name : ""));
}
