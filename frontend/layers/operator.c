/* The operator layer, and the other layers without weights that are a single node. */
#include "frontend/layers/operator.h"

#include <string.h>

#include "frontend/layers/emit.h"
#include "frontend/layers/initialize.h"
#include "tegula/layer_kinds.h"

enum { ATTENTION_KEYS = 1, ATTENTION_MASK = 3, ATTENTION_PAST_KEYS };

/* As a list of one. The axis counts from the end. */
static const char *size_along(tg_emitter *emitter, const char *x, int64_t axis) {
    int64_t end = axis == -1 ? TG_MAX_RANK : axis + 1;
    return TG_EMIT(emitter, "Shape", TG_INPUTS(x),
                   TG_ATTRIBUTES(TG_INTEGER("start", axis), TG_INTEGER("end", end)));
}

/* Opset 23 broadcasts a mask of length 1 over the keys, and later ones pad it. A tree's other layers choose
 * the opset, so the broadcast is written out. */
static const char *broadcast_mask(tg_emitter *emitter, const char *const *inputs, int32_t input_count) {
    const char *keys = size_along(emitter, inputs[ATTENTION_KEYS], -2);
    if (input_count > ATTENTION_PAST_KEYS) {
        const char *past = size_along(emitter, inputs[ATTENTION_PAST_KEYS], -2);
        keys = TG_EMIT(emitter, "Add", TG_INPUTS(keys, past));
    }
    const char *length = size_along(emitter, inputs[ATTENTION_MASK], -1);
    const char *is_one =
        TG_EMIT(emitter, "Equal", TG_INPUTS(length, tg_emit_integers(emitter, &(int64_t){1}, 1)));
    length = TG_EMIT(emitter, "Where", TG_INPUTS(is_one, keys, length));
    return TG_EMIT(emitter, "Expand", TG_INPUTS(inputs[ATTENTION_MASK], length));
}

static const char *emit_operator(tg_emitter *emitter, tg_layer *layer, const char *x) {
    tg_attribute op_type = {0};
    if (!tg_emit_check(emitter, tg_layer_need_attr(layer, "op_type", TG_ATTRIBUTE_TEXT, &op_type)))
        return NULL;
    int32_t attribute_count = layer->parts[TG_LAYER_ATTR].count;
    int32_t input_count = (int32_t)tg_max(layer->children.count, 1);
    const char **names = TG_HEAP_NEW(&emitter->weights.heap, const char *, attribute_count);
    const char **inputs = TG_HEAP_NEW(&emitter->weights.heap, const char *, input_count);
    if (!tg_emit_check(emitter, names && inputs ? TG_OK : TG_NO_MEMORY)) return NULL;
    for (int32_t i = 0, count = 0; i < attribute_count; i++) {
        const char *name = tg_layer_part_name(layer, TG_LAYER_ATTR, i);
        if (strcmp(name, op_type.name) != 0) names[count++] = name;
    }
    inputs[0] = x;
    for (int32_t i = 0; i < layer->children.count; i++) inputs[i] = tg_emit_child(emitter, layer, i, x);
    if (strcmp(op_type.text, "Attention") == 0 && input_count > ATTENTION_MASK)
        inputs[ATTENTION_MASK] = broadcast_mask(emitter, inputs, input_count);
    return tg_emit_with_attrs(
        emitter, layer, names,
        (tg_node_options){.op_type = op_type.text, .inputs = inputs, .input_count = input_count});
}

/* The width of an operator's output says nothing of its inputs'. */
static tg_status initialize_operator(tg_initialization *initialization, tg_layer *layer, const tg_array *x,
                                     const tg_array *y) {
    (void)y;
    return tg_initialize_children(initialization, layer, x, NULL);
}

static const tg_layer_kind operator_kind = {
    .name = "operator", .initialize = initialize_operator, .emit = emit_operator};
static const tg_layer_kind joining_kind = {
    .name = "concatenate", .only_combines = true, .initialize = initialize_operator, .emit = emit_operator};

tg_layer *tg_layer_new_operator(const char *name, const char *op_type) {
    return tg_layer_with_attr(tg_layer_new(&operator_kind, name), TG_TEXT("op_type", op_type));
}

tg_layer *tg_layer_operator(const char *op_type, const tg_attribute *attributes, int32_t attribute_count,
                            tg_layer *const *children, int32_t child_count) {
    tg_layer *layer = tg_layer_with_children(tg_layer_new_operator(op_type, op_type), children, child_count);
    if (attribute_count < 0 || (attribute_count > 0 && !attributes))
        return tg_layer_unless(layer,
                               tg_fail(TG_INVALID, "the list of attributes is NULL or of negative length"));
    for (int32_t i = 0; i < attribute_count; i++) layer = tg_layer_with_attr(layer, attributes[i]);
    return layer;
}

tg_layer *tg_layer_concatenate(int32_t axis, tg_layer *const *children, int32_t child_count) {
    tg_layer *layer =
        tg_layer_with_children(tg_layer_new(&joining_kind, "concatenate"), children, child_count);
    layer = tg_layer_with_attr(layer, TG_TEXT("op_type", "Concat"));
    layer = tg_layer_with_attr(layer, TG_INTEGER("axis", axis));
    return tg_layer_named_after_children(layer, "", "|", "");
}

tg_layer *tg_layer_relu(void) {
    return tg_layer_new_operator("relu", "Relu");
}

tg_layer *tg_layer_gelu(bool tanh_form) {
    return tg_layer_with_attr(tg_layer_new_operator("gelu", "Gelu"),
                              TG_TEXT("approximate", tanh_form ? "tanh" : "none"));
}

tg_layer *tg_layer_softmax(int32_t axis) {
    return tg_layer_with_attr(tg_layer_new_operator("softmax", "Softmax"), TG_INTEGER("axis", axis));
}

tg_layer *tg_layer_flatten(void) {
    return tg_layer_with_attr(tg_layer_new_operator("flatten", "Flatten"), TG_INTEGER("axis", 1));
}

tg_layer *tg_layer_global_pool(void) {
    return tg_layer_new_operator("global_pool", "GlobalAveragePool");
}

static const char *emit_constant(tg_emitter *emitter, tg_layer *layer, const char *x) {
    (void)x;
    tg_attribute value = {0};
    if (!tg_emit_check(emitter, tg_layer_need_attr(layer, "value", TG_ATTRIBUTE_ARRAY, &value))) return NULL;
    return tg_emit_constant(emitter, value.array);
}

tg_layer *tg_layer_constant(const tg_array *value) {
    static const tg_layer_kind kind = {.name = "constant", .only_combines = true, .emit = emit_constant};
    return tg_layer_with_attr(tg_layer_new(&kind, kind.name),
                              (tg_attribute){"value", TG_ATTRIBUTE_ARRAY, .array = value});
}
