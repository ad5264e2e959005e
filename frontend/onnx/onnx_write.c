/* tg_onnx_write. The messages point into the model, and are packed straight into the file. */
#include <inttypes.h>
#include <string.h>

#include "base/file.h"
#include "base/number.h"
#include "frontend/network/element_types.h"
#include "frontend/network/inputs.h"
#include "frontend/onnx/onnx.h"
#include "frontend/onnx/onnx_subgraphs.h"

/* protobuf's limit is 2 GiB. External tensors start on pages, so that a reader can map them. */
enum { MOST_INLINE_BYTES = 15 << 27, EXTERNAL_ALIGNMENT = 4096 };

/* Running out of memory sticks: `make` then gives NULL, and nothing is written. */
typedef struct writer {
    tg_model *model;
    const tg_array *weights;
    const tg_network *network;
    tg_heap heap;
    tg_status status;
    bool *is_used; /* by value */
    Onnx__GraphProto graph;
    Onnx__StringStringEntryProto **metadata;
    size_t metadata_count;
    ProtobufCBinaryData *external; /* by initialiser, when they are kept apart */
} writer;

static void *make(writer *to, int64_t count, size_t size) {
    void *memory = to->status == TG_OK ? tg_heap_alloc(&to->heap, (size_t)count, size) : NULL;
    if (!memory && to->status == TG_OK) to->status = TG_NO_MEMORY;
    return memory;
}

static void *make_message(writer *to, const ProtobufCMessageDescriptor *type) {
    void *message = make(to, 1, type->sizeof_message);
    if (message) protobuf_c_message_init(type, message);
    return message;
}

static char *kept(writer *to, char *text) {
    if (!text && to->status == TG_OK) to->status = TG_NO_MEMORY;
    return text;
}

static char *name_of(const writer *to, int32_t value) {
    return (char *)(value == TG_ABSENT ? "" : to->network->values.items[value].name);
}

static Onnx__TensorProto *make_tensor(writer *to, const char *name, const tg_array *array, void *data) {
    Onnx__TensorProto *tensor = make_message(to, &onnx__tensor_proto__descriptor);
    if (!tensor) return NULL;
    tensor->name = (char *)name;
    tensor->n_dims = (size_t)array->shape.rank;
    tensor->dims = (int64_t *)array->shape.size;
    tensor->has_data_type = tensor->has_raw_data = true;
    tensor->data_type = tg_onnx_type_number(array->type);
    tensor->raw_data =
        (ProtobufCBinaryData){(size_t)tg_shape_bytes(&array->shape, array->type), data ? data : ""};
    return tensor;
}

static void split_at_commas(writer *to, const char *text, Onnx__AttributeProto *attribute) {
    attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRINGS;
    attribute->strings = make(to, (int64_t)strlen(text) + 1, sizeof *attribute->strings);
    while (attribute->strings && *text) {
        size_t length = strcspn(text, ",");
        attribute->strings[attribute->n_strings++] = (ProtobufCBinaryData){length, (uint8_t *)text};
        text += length + (text[length] == ',');
    }
}

static Onnx__AttributeProto *make_attribute(writer *to, const tg_operator *rules, const tg_attribute *from) {
    Onnx__AttributeProto *attribute = make_message(to, &onnx__attribute_proto__descriptor);
    if (!attribute) return NULL;
    attribute->name = (char *)from->name;
    attribute->has_type = true;
    switch (from->kind) {
    case TG_ATTRIBUTE_INTEGER:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT;
        attribute->has_i = true;
        attribute->i = from->integer;
        break;
    case TG_ATTRIBUTE_REAL:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT;
        attribute->has_f = true;
        attribute->f = from->real;
        break;
    case TG_ATTRIBUTE_TEXT:
        if (rules && tg_operator_takes_texts(rules, from->name)) {
            split_at_commas(to, from->text, attribute);
            break;
        }
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING;
        attribute->has_s = true;
        attribute->s = (ProtobufCBinaryData){strlen(from->text), (uint8_t *)from->text};
        break;
    case TG_ATTRIBUTE_INTEGERS:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS;
        attribute->n_ints = (size_t)from->count;
        attribute->ints = (int64_t *)from->integers;
        break;
    case TG_ATTRIBUTE_REALS:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOATS;
        attribute->n_floats = (size_t)from->count;
        attribute->floats = (float *)from->reals;
        break;
    case TG_ATTRIBUTE_ARRAY:
        attribute->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__TENSOR;
        attribute->t = make_tensor(to, NULL, from->array, from->array->data);
        break;
    case TG_ATTRIBUTE_POINTER:
        to->status =
            tg_fail(TG_UNSUPPORTED, "attribute '%s' is a pointer, which a file cannot hold", from->name);
    }
    return attribute;
}

static bool is_saved(const tg_attribute *attribute) {
    return strcmp(attribute->name, "training_mode") != 0 &&
           strncmp(attribute->name, "tegula.", strlen("tegula.")) != 0;
}

/* A name of the form that PyTorch gives carries the layer, and so brings it back when the file is read. */
static void add_node(writer *to, const tg_network_node *from) {
    Onnx__NodeProto *node = make_message(to, &onnx__node_proto__descriptor);
    char **names = make(to, (int64_t)from->input_count + from->output_count, sizeof *names);
    Onnx__AttributeProto **attributes = make(to, from->attribute_count, sizeof(void *));
    if (!node || !names || !attributes) return;
    node->op_type = (char *)from->op_type;
    if (from->rules && from->rules->bracket) node->domain = (char *)from->domain;
    if (from->name[0] == '/')
        node->name = (char *)from->name;
    else if (from->layer)
        node->name =
            kept(to, tg_heap_format(&to->heap, "/%s/%s_%zu", from->layer, from->op_type, to->graph.n_node));
    node->input = names;
    node->output = names + from->input_count;
    node->attribute = attributes;
    for (int32_t i = 0; i < from->input_count; i++)
        node->input[node->n_input++] = name_of(to, from->inputs[i]);
    for (int32_t i = 0; i < from->output_count; i++)
        node->output[node->n_output++] = name_of(to, from->outputs[i]);
    for (int32_t i = 0; i < from->attribute_count; i++)
        if (is_saved(&from->attributes[i]))
            attributes[node->n_attribute++] = make_attribute(to, from->rules, &from->attributes[i]);
    to->graph.node[to->graph.n_node++] = node;
}

static void add_identity(writer *to, int32_t input, int32_t output) {
    if (output != TG_ABSENT && input != TG_ABSENT && to->is_used[output])
        add_node(to, &(tg_network_node){"Identity", .name = "", .inputs = &input, .outputs = &output,
                                        .input_count = 1, .output_count = 1});
}

/* A marked loss keeps its reduction, which with no axes is over all. */
static void add_loss(writer *to, tg_network_node node) {
    const tg_attribute *given = tg_node_attribute(&node, "reduction");
    const char *reduction = given && given->kind == TG_ATTRIBUTE_TEXT ? given->text : "mean";
    tg_attribute keep = {"keepdims", TG_ATTRIBUTE_INTEGER, .integer = 0};
    node.op_type = strcmp(reduction, "sum") == 0 ? "ReduceSum" : "ReduceMean";
    node.attributes = &keep;
    node.attribute_count = 1;
    if (!node.output_count || node.outputs[0] == TG_ABSENT) return;
    if (strcmp(reduction, "none") == 0)
        add_identity(to, node.inputs[0], node.outputs[0]);
    else
        add_node(to, &node);
}

/* Leaves out what only training needs. */
static void add_for_evaluation(writer *to, tg_network_node node) {
    if (node.rules->saves_as_identity) {
        if (node.output_count) add_identity(to, tg_node_input(&node, 0), node.outputs[0]);
        return;
    }
    if (strcmp(node.rules->name, "tegula.Loss") == 0) {
        add_loss(to, node);
        return;
    }
    if (node.domain[0] && (!node.rules->bracket || node.rules->bracket == TG_BRACKET_WHEN) &&
        to->status == TG_OK)
        to->status =
            tg_fail(TG_UNSUPPORTED, "layer %s runs only in Tegula (%s); save the weights as .safetensors",
                    node.layer, node.rules->name);
    if (tg_node_is(&node, "Dropout")) node.input_count = (int32_t)tg_min(node.input_count, 2);
    if (tg_node_is(&node, "BatchNormalization")) {
        for (int32_t i = 1; i < tg_min(node.output_count, 3); i++)
            add_identity(to, node.inputs[2 + i], node.outputs[i]);
        node.output_count = (int32_t)tg_min(node.output_count, 1);
    }
    add_node(to, &node);
}

static void add_weight(writer *to, tg_weight *weight) {
    float *elements = to->weights[weight->index].data;
    tg_dtype type = weight->given->type;
    int64_t count = tg_shape_count(&weight->shape);
    void *data = type == TG_F32 ? elements : make(to, count, tg_dtype_bytes(type));
    for (int64_t i = 0; type != TG_F32 && data && i < count; i++) tg_store_real(data, type, i, elements[i]);
    to->graph.initializer[to->graph.n_initializer++] = make_tensor(to, weight->name, weight->given, data);
}

/* Constants become nodes, so that a reader cannot take them for weights. An input's default cannot be one. */
static void add_sources(writer *to) {
    for (int32_t i = 0; i < to->network->values.count; i++) {
        const tg_network_value *value = &to->network->values.items[i];
        if (value->weight) add_weight(to, value->weight);
        if (value->origin == TG_FROM_CONSTANT && value->is_default)
            to->graph.initializer[to->graph.n_initializer++] =
                make_tensor(to, value->name, value->array, value->array->data);
        if (value->origin != TG_FROM_CONSTANT || value->is_default || !to->is_used[i]) continue;
        tg_attribute attribute = {"value", TG_ATTRIBUTE_ARRAY, .array = value->array};
        add_node(to, &(tg_network_node){"Constant", .name = "", .outputs = &i, .output_count = 1,
                                        .attributes = &attribute, .attribute_count = 1});
    }
}

static Onnx__TensorShapeProto *make_shape(writer *to, const tg_declaration *declared) {
    Onnx__TensorShapeProto *shape = make_message(to, &onnx__tensor_shape_proto__descriptor);
    if (!shape || !(shape->dim = make(to, declared->shape.rank, sizeof(void *)))) return NULL;
    for (int d = 0; d < declared->shape.rank; d++) {
        Onnx__TensorShapeProto__Dimension *size =
            make_message(to, &onnx__tensor_shape_proto__dimension__descriptor);
        if (!size) return NULL;
        shape->dim[shape->n_dim++] = size;
        if (declared->shape.size[d] >= 0) {
            size->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
            size->dim_value = declared->shape.size[d];
        } else if (declared->symbols[d] || declared->shape.size[d] == TG_SIZE_BATCH) {
            size->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM;
            size->dim_param = (char *)(declared->symbols[d] ? declared->symbols[d] : "batch");
        }
    }
    return shape;
}

static Onnx__ValueInfoProto *make_info(writer *to, int32_t value, const tg_declaration *declared) {
    Onnx__ValueInfoProto *info = make_message(to, &onnx__value_info_proto__descriptor);
    Onnx__TypeProto *type = make_message(to, &onnx__type_proto__descriptor);
    Onnx__TypeProto__Tensor *tensor = make_message(to, &onnx__type_proto__tensor__descriptor);
    if (!info || !type || !tensor) return NULL;
    info->name = name_of(to, value);
    if (!declared) return info;
    info->type = type;
    type->value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
    type->tensor_type = tensor;
    tensor->has_elem_type = true;
    tensor->elem_type = tg_onnx_type_number(declared->type);
    if (declared->has_shape) tensor->shape = make_shape(to, declared);
    return info;
}

static Onnx__ValueInfoProto *describe_inner_end(void *context, const char *name) {
    writer *to = context;
    const int32_t value = tg_network_find(to->network, name);
    return make_info(to, value, value == TG_ABSENT ? NULL : to->network->values.items[value].declaration);
}

/* Finds what the outputs give by building with two batch sizes. Where that takes data, they stay undeclared.
 */
static tg_declaration *declare_outputs(writer *to) {
    tg_declaration *declared = make(to, to->network->outputs.count, sizeof *declared);
    int64_t fixed = tg_network_fixed_batch(to->network);
    for (int64_t batch = 2; declared && batch <= 3; batch++) {
        tg_graph graph;
        tg_graph_init(&graph, 1);
        tg_status status = tg_model_build(
            to->model, &(tg_build){TG_MODE_EVALUATION, fixed ? fixed : batch, .sample = NULL}, &graph);
        for (int32_t i = 0; status == TG_OK && i < graph.results.count; i++) {
            const tg_value_info *info = tg_graph_info(&graph, graph.results.items[i].value);
            if (batch == 2) declared[i] = (tg_declaration){true, info->type, info->shape, {NULL}};
            for (int d = 0; d < info->shape.rank; d++)
                if (declared[i].shape.size[d] != info->shape.size[d])
                    declared[i].shape.size[d] = info->shape.size[d] == batch ? TG_SIZE_BATCH : TG_SIZE_OPEN;
        }
        tg_graph_release(&graph);
        if (status == TG_NO_MEMORY) to->status = status;
        if (status != TG_OK) return NULL;
    }
    return declared;
}

static void add_ends(writer *to) {
    const tg_network *network = to->network;
    for (int32_t i = 0; i < network->inputs.count; i++) {
        int32_t value = network->inputs.items[i];
        to->graph.input[to->graph.n_input++] = make_info(to, value, network->values.items[value].declaration);
    }
    for (int32_t i = 0; i < network->defaults.count; i++) {
        const tg_network_value *value = &network->values.items[network->defaults.items[i]];
        if (value->is_default)
            to->graph.input[to->graph.n_input++] =
                make_info(to, network->defaults.items[i], value->declaration);
    }
    bool all_declared = true;
    for (int32_t i = 0; i < network->outputs.count; i++)
        all_declared &= network->values.items[network->outputs.items[i]].declaration != NULL;
    const tg_declaration *found = all_declared ? NULL : declare_outputs(to);
    for (int32_t i = 0; i < network->outputs.count; i++) {
        int32_t value = network->outputs.items[i];
        to->graph.output[to->graph.n_output++] =
            make_info(to, value, found ? &found[i] : network->values.items[value].declaration);
    }
}

static tg_status make_graph(writer *to) {
    const tg_network *network = to->network;
    onnx__graph_proto__init(&to->graph);
    const char *name = network->description.graph_name;
    to->graph.name = (char *)(name && name[0] ? name : "tegula");
    to->graph.doc_string = (char *)network->description.graph_doc_string;
    to->graph.node = make(to, (int64_t)network->nodes.count + network->values.count, sizeof(void *));
    to->graph.initializer = make(to, to->model->weights.count + network->defaults.count, sizeof(void *));
    to->graph.input = make(to, network->inputs.count + network->defaults.count, sizeof(void *));
    to->graph.output = make(to, network->outputs.count, sizeof(void *));
    to->is_used = make(to, network->values.count, sizeof *to->is_used);
    TG_TRY(to->status);
    for (int32_t i = 0; i < network->outputs.count; i++) to->is_used[network->outputs.items[i]] = true;
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++)
        for (int32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i] != TG_ABSENT) to->is_used[node->inputs[i]] = true;
    add_sources(to);
    for (int32_t n = 0; n < network->nodes.count; n++) add_for_evaluation(to, network->nodes.items[n]);
    add_ends(to);
    TG_TRY(to->status);
    return tg_onnx_nest_subgraphs(&to->graph, &(tg_onnx_nester){&to->heap, describe_inner_end, to});
}

static Onnx__StringStringEntryProto *make_entry(writer *to, const char *key, char *value) {
    Onnx__StringStringEntryProto *entry = make_message(to, &onnx__string_string_entry_proto__descriptor);
    if (!entry) return NULL;
    entry->key = (char *)key;
    entry->value = kept(to, value);
    return entry;
}

/* All that the imported file had, and what the model has learnt since. The newest value of a key counts. */
static void add_metadata(writer *to) {
    const tg_contents *memory = &to->network->memory;
    to->metadata = make(to, memory->metadata.count, sizeof(void *));
    for (int32_t i = 0; to->metadata && i < memory->metadata.count; i++) {
        tg_metadata pair = memory->metadata.items[i];
        if (tg_model_metadata(to->model, pair.key) == pair.value)
            to->metadata[to->metadata_count++] = make_entry(to, pair.key, (char *)pair.value);
    }
}

static tg_status write_external(FILE *file, void *context) {
    static const char padding[EXTERNAL_ALIGNMENT];
    const writer *to = context;
    for (size_t i = 0; i < to->graph.n_initializer; i++) {
        int64_t bytes = (int64_t)to->external[i].len;
        fwrite(to->external[i].data, 1, (size_t)bytes, file);
        fwrite(padding, 1, (size_t)(tg_round_up(bytes, EXTERNAL_ALIGNMENT) - bytes), file);
    }
    return TG_OK;
}

static tg_status move_weights_out(writer *to, const char *path) {
    char *data_path = kept(to, tg_heap_format(&to->heap, "%s.data", path));
    to->external = make(to, (int64_t)to->graph.n_initializer, sizeof *to->external);
    TG_TRY(to->status);
    char *slash = strrchr(data_path, '/');
    int64_t offset = 0;
    for (size_t i = 0; i < to->graph.n_initializer; i++) {
        Onnx__TensorProto *tensor = to->graph.initializer[i];
        to->external[i] = tensor->raw_data;
        tensor->has_raw_data = false;
        tensor->has_data_location = true;
        tensor->data_location = ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL;
        tensor->n_external_data = 3;
        tensor->external_data = make(to, 3, sizeof(void *));
        TG_TRY(to->status);
        tensor->external_data[0] = make_entry(to, "location", slash ? slash + 1 : data_path);
        tensor->external_data[1] = make_entry(to, "offset", tg_heap_format(&to->heap, "%" PRId64, offset));
        tensor->external_data[2] =
            make_entry(to, "length", tg_heap_format(&to->heap, "%zu", tensor->raw_data.len));
        offset += tg_round_up((int64_t)tensor->raw_data.len, EXTERNAL_ALIGNMENT);
    }
    TG_TRY(to->status);
    return tg_file_replace(data_path, write_external, to);
}

typedef struct file_buffer {
    ProtobufCBuffer base;
    FILE *file;
} file_buffer;

static void append_to_file(ProtobufCBuffer *buffer, size_t length, const uint8_t *bytes) {
    fwrite(bytes, 1, length, ((file_buffer *)buffer)->file);
}

static tg_status write_model(FILE *file, void *context) {
    writer *to = context;
    Onnx__OperatorSetIdProto opset = ONNX__OPERATOR_SET_ID_PROTO__INIT;
    opset.domain = "";
    opset.has_version = true;
    opset.version = to->network->opset;
    Onnx__ModelProto model = ONNX__MODEL_PROTO__INIT;
    /* Runtimes refuse a later version of the format than they know, and we use nothing that the later add. */
    model.has_ir_version = true;
    model.ir_version = opset.version <= 18 ? 8 : opset.version <= 20 ? 9 : 10;
    model.producer_name = "tegula";
    model.producer_version = (char *)tg_version();
    const tg_description *description = &to->network->description;
    model.domain = (char *)description->domain;
    model.doc_string = (char *)description->doc_string;
    model.model_version = description->model_version;
    model.has_model_version = description->model_version != 0;
    model.n_opset_import = 1;
    model.opset_import = &(Onnx__OperatorSetIdProto *){&opset};
    model.graph = &to->graph;
    model.n_metadata_props = to->metadata_count;
    model.metadata_props = to->metadata;
    onnx__model_proto__pack_to_buffer(&model, &(file_buffer){{append_to_file}, file}.base);
    return TG_OK;
}

tg_status tg_onnx_write(tg_model *model, const tg_array *weights, const char *path) {
    writer to = {.model = model, .weights = weights, .network = model->network};
    add_metadata(&to);
    tg_status status = tg_explain(make_graph(&to), "cannot write %s", path);
    if (status == TG_OK && onnx__graph_proto__get_packed_size(&to.graph) > MOST_INLINE_BYTES)
        status = move_weights_out(&to, path);
    if (status == TG_OK) status = tg_file_replace(path, write_model, &to);
    tg_heap_release(&to.heap);
    return status;
}
