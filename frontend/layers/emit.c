#include "frontend/layers/emit.h"

#include <inttypes.h>
#include <string.h>

#include "frontend/network/model.h"
#include "frontend/network/opsets.h"
#include "tegula/layer_model.h"

bool tg_emit_check(tg_emitter *emitter, tg_status status) {
    if (emitter->status == TG_OK && status != TG_OK)
        emitter->status = *emitter->path ? tg_explain(status, "at '%s'", emitter->path) : status;
    return emitter->status == TG_OK;
}

static const char *emit_use(tg_emitter *emitter, tg_layer *layer, const char *path, const char *x) {
    if (!path) {
        emitter->status = TG_NO_MEMORY;
        return NULL;
    }
    emitter->status = tg_layer_check_nesting(emitter->depth, ++emitter->use_count);
    if (emitter->status != TG_OK) return NULL;
    const char *outer_path = emitter->path;
    emitter->path = path;
    if (!layer->kind->only_combines || !emitter->layer) emitter->layer = *path ? path : layer->name;
    emitter->depth++;
    const char *y = layer->kind->emit(emitter, layer, x);
    emitter->depth--;
    emitter->path = outer_path;
    return y;
}

const char *tg_emit_child(tg_emitter *emitter, tg_layer *parent, int32_t place, const char *x) {
    if (emitter->status != TG_OK) return NULL;
    const char *path = tg_layer_child_path(&emitter->weights.heap, emitter->path, parent, place);
    return emit_use(emitter, parent->children.items[place], path, x);
}

static tg_status add_weight(const tg_emitter *emitter, const tg_tree_weight *weight, void *data) {
    tg_weight_options options;
    tg_weight_options_init(&options);
    options.array = (tg_array){weight->name, TG_F32, weight->spec.shape, data};
    options.initializer = weight->spec.initializer;
    options.is_statistic = weight->spec.is_statistic;
    options.variable = weight->variable;
    return tg_explain(tg_network_add_weight(emitter->network, &options), "the weight '%s'", weight->name);
}

static tg_status add_parameter(const tg_emitter *emitter, tg_tree_weight *weight) {
    const tg_array *value = tg_layer_maybe_param(weight->layer, weight->spec.param);
    weight->is_emitted = true;
    if (emitter->purpose != TG_EMIT_MODEL) TG_TRY(tg_tree_weight_take_variable(weight));
    return add_weight(emitter, weight, value ? value->data : NULL);
}

/* All of a layer's weights enter the network together, so that their order does not depend on its rule. */
const char *tg_emit_weight(tg_emitter *emitter, const tg_layer *layer, const char *param) {
    const tg_tree_weights *weights = &emitter->weights;
    int32_t index = tg_tree_find(&weights->tree, layer->id);
    const char *name = "";
    for (int32_t i = weights->first[index]; i < weights->first[index + 1] && emitter->status == TG_OK; i++) {
        tg_tree_weight *weight = &weights->list.items[i];
        if (strcmp(weight->spec.param, param) == 0) name = weight->name;
        if (!weight->is_emitted) tg_emit_check(emitter, add_parameter(emitter, weight));
    }
    return name;
}

const char *tg_emit_anchor(tg_emitter *emitter) {
    static const tg_tree_weight anchor = {.name = "/anchor", .spec.shape = {1, {1}}};
    if (!emitter->has_anchor) tg_emit_check(emitter, add_weight(emitter, &anchor, NULL));
    emitter->has_anchor = true;
    return anchor.name;
}

static const char *new_name(tg_emitter *emitter, const char *word) {
    if (emitter->status != TG_OK) return NULL;
    const char *name = tg_heap_format(&emitter->weights.heap, "/%s/%s_%" PRId32, emitter->layer, word,
                                      emitter->value_count++);
    tg_emit_check(emitter, name ? TG_OK : TG_NO_MEMORY);
    return name;
}

const char *tg_emit_constant(tg_emitter *emitter, const tg_array *value) {
    tg_array named = *value;
    named.name = new_name(emitter, "Constant");
    if (!named.name) return NULL;
    return tg_emit_check(emitter, tg_network_add_constant(emitter->network, &named)) ? named.name : NULL;
}

const char *tg_emit_real(tg_emitter *emitter, float value) {
    return tg_emit_constant(emitter, &(tg_array){.type = TG_F32, .data = &value});
}

const char *tg_emit_integers(tg_emitter *emitter, const int64_t *values, int32_t count) {
    return tg_emit_constant(emitter, &(tg_array){NULL, TG_I64, TG_SHAPE(count), (void *)values});
}

static bool add_node(tg_emitter *emitter, tg_node_options node) {
    if (emitter->status != TG_OK) return false;
    node.size = sizeof node;
    node.name = node.outputs[0];
    node.layer = emitter->layer;
    while (node.input_count > 1 && !*node.inputs[node.input_count - 1]) node.input_count--;
    tg_network_admit_operator(emitter->network, node.op_type);
    return tg_emit_check(emitter, tg_network_add_node(emitter->network, &node));
}

const char *tg_emit_node(tg_emitter *emitter, tg_node_options node, const char **out_values) {
    const char *only_output = NULL;
    const char **outputs = out_values ? out_values : &only_output;
    if (!out_values) node.output_count = 1;
    for (int32_t i = 0; i < node.output_count; i++) outputs[i] = new_name(emitter, node.op_type);
    node.outputs = outputs;
    return add_node(emitter, node) ? outputs[0] : NULL;
}

const char *tg_emit_with_attrs(tg_emitter *emitter, const tg_layer *layer, const char *const *names,
                               tg_node_options node) {
    tg_attribute *attributes =
        TG_HEAP_NEW(&emitter->weights.heap, tg_attribute, layer->parts[TG_LAYER_ATTR].count);
    if (!tg_emit_check(emitter, attributes ? TG_OK : TG_NO_MEMORY)) return NULL;
    node.attributes = attributes;
    for (; *names; names++) {
        const tg_attribute *attribute = tg_layer_maybe_attr(layer, *names);
        if (attribute) attributes[node.attribute_count++] = *attribute;
    }
    return tg_emit_node(emitter, node, NULL);
}

static tg_status add_layers(tg_emitter *emitter, tg_layer *root, const char *x) {
    const char *y = emit_use(emitter, root, "", x);
    const char *output = TG_LAYER_OUTPUT;
    add_node(emitter,
             (tg_node_options){.op_type = "Identity", TG_INPUTS(y), .outputs = &output, .output_count = 1});
    TG_TRY(emitter->status);
    return tg_network_add_output(emitter->network, output);
}

/* A model must have an output, so this one gives its input. */
static tg_status add_parameters(const tg_emitter *emitter, const char *x) {
    for (tg_tree_weight *weight = emitter->weights.list.items; weight != TG_END(emitter->weights.list);
         weight++)
        if (tg_layer_maybe_param(weight->layer, weight->spec.param)) TG_TRY(add_parameter(emitter, weight));
    return tg_network_add_output(emitter->network, x);
}

static tg_status build_network(tg_emitter *emitter, tg_layer *root, const char *x, const tg_shape *shape) {
    TG_TRY(tg_tree_weights_list(root, &emitter->weights));
    for (int32_t i = 0; i < emitter->weights.tree.nodes.count; i++)
        emitter->edited = tg_max(emitter->edited, tg_tree_layer(&emitter->weights.tree, i)->edited);
    TG_TRY(tg_network_create(TG_USUAL_OPSET, &emitter->network));
    TG_TRY(tg_network_add_input(emitter->network, x, emitter->input_type, shape, NULL));
    return emitter->purpose == TG_EMIT_UPDATE ? add_parameters(emitter, x) : add_layers(emitter, root, x);
}

static void destroy_emitter(void *pointer) {
    tg_emitter *emitter = pointer;
    tg_hosts_release(&emitter->hosts);
    tg_tree_weights_release(&emitter->weights);
    tg_free(emitter);
}

/* The input is called `x`, and with no `shape` it may have any. */
static tg_status emit_model(tg_layer *root, tg_emit_purpose purpose, const char *x, tg_dtype type,
                            const tg_shape *shape, const tg_model_options *options, tg_model **out_model) {
    tg_emitter *emitter = TG_NEW(tg_emitter, 1);
    if (!emitter) return TG_NO_MEMORY;
    *emitter = (tg_emitter){purpose, type, .path = ""};
    tg_status status = build_network(emitter, root, x, shape);
    if (status == TG_OK)
        status = tg_model_create(emitter->network, options, out_model);
    else
        tg_network_destroy(emitter->network);
    if (status != TG_OK) {
        destroy_emitter(emitter);
        return status;
    }
    (*out_model)->owned = emitter;
    (*out_model)->release_owned = destroy_emitter;
    return TG_OK;
}

tg_status tg_layer_make_model(tg_layer *root, const tg_array *input, const tg_model_options *options,
                              tg_model **out_model) {
    TG_REQUIRE(input);
    TG_REQUIRE(out_model);
    *out_model = NULL;
    return emit_model(root, TG_EMIT_MODEL, input->name ? input->name : TG_LAYER_INPUT, input->type,
                      &input->shape, options, out_model);
}

/* The list is in pre-order, so a layer that has been freed comes after the parent that it was taken from. */
static bool is_current(const tg_emitter *emitter) {
    for (int32_t i = 0; i < emitter->weights.tree.nodes.count; i++)
        if (tg_tree_layer(&emitter->weights.tree, i)->edited > emitter->edited) return false;
    return true;
}

tg_status tg_layer_model_for(tg_layer *root, tg_emit_purpose purpose, tg_dtype input_type,
                             tg_model **out_model) {
    TG_TRY(tg_layer_status(root));
    const tg_emitter *latest = root->models[purpose] ? root->models[purpose]->owned : NULL;
    if (!latest || latest->input_type != input_type || !is_current(latest)) {
        TG_TRY(emit_model(root, purpose, purpose == TG_EMIT_UPDATE ? "/unused" : TG_LAYER_INPUT, input_type,
                          NULL, NULL, out_model));
        tg_model_destroy(root->models[purpose]);
        root->models[purpose] = *out_model;
    }
    *out_model = root->models[purpose];
    return TG_OK;
}

tg_status tg_layer_output_shape(tg_layer *root, const tg_array *x, tg_array *out_y) {
    TG_TRY(tg_array_check_given(x, false));
    TG_REQUIRE(out_y);
    tg_model *model = NULL;
    TG_TRY(emit_model(root, TG_EMIT_SAMPLE, TG_LAYER_INPUT, tg_layer_input_type(x), &x->shape, NULL, &model));
    tg_graph graph;
    tg_graph_init(&graph, 1);
    tg_status status = tg_model_build(model, &(tg_build){.mode = TG_MODE_INFERENCE}, &graph);
    if (status == TG_OK) {
        const tg_value_info *output = tg_graph_info(&graph, graph.results.items[0].value);
        *out_y = (tg_array){.type = output->type, .shape = output->shape};
    }
    tg_graph_release(&graph);
    tg_model_destroy(model);
    return status;
}
