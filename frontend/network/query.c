/* Questions about a network's nodes and values. */
#include <string.h>

#include "frontend/network/control.h"
#include "frontend/network/network.h"
#include "frontend/network/operators.h"

const tg_attribute *tg_node_attribute(const tg_network_node *node, const char *name) {
    for (int32_t i = 0; i < node->attribute_count; i++)
        if (strcmp(node->attributes[i].name, name) == 0) return &node->attributes[i];
    return NULL;
}

bool tg_node_is(const tg_network_node *node, const char *op_type) {
    return !node->domain[0] && strcmp(node->op_type, op_type) == 0;
}

/* The node that opens an If's branches is known to a user as the If. */
const char *tg_node_type_label(const tg_network_node *node) {
    return node->domain[0] && (strcmp(node->op_type, "Then") == 0 || strcmp(node->op_type, "When") == 0)
               ? "If"
               : node->op_type;
}

const char *tg_node_label(const tg_network *network, const tg_network_node *node) {
    if (node->name[0] || !node->output_count || node->outputs[0] == TG_ABSENT) return node->name;
    return network->values.items[node->outputs[0]].name;
}

int32_t tg_network_root(const tg_network *network, int32_t value) {
    return value == TG_ABSENT ? value : network->values.items[value].root;
}

bool tg_name_ends_with(const char *name, const char *end) {
    return strlen(name) >= strlen(end) && strcmp(name + strlen(name) - strlen(end), end) == 0;
}

bool tg_is_computed_name(const char *name) {
    return strncmp(name, "onnx::", strlen("onnx::")) == 0;
}

static void mark_forward(tg_network *network, const tg_network_node *node) {
    tg_network_value *values = network->values.items;
    bool is_activation = node->rules->bracket; /* a later trip may get one where the first does not */
    if (node->rules->assigns) values[node->inputs[0]].is_assigned = true;
    for (int32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_ABSENT && !tg_has_input(node->rules->unread_inputs, i))
            is_activation |= values[node->inputs[i]].is_activation;
    for (int32_t i = 0; i < node->output_count; i++) {
        if (node->outputs[i] == TG_ABSENT) continue;
        values[node->outputs[i]].is_activation = is_activation;
        if (node->rules->keeps_elements) values[node->outputs[i]].root = values[node->inputs[0]].root;
    }
}

/* Whether a Loop has scan outputs, or a body that reads one of its inputs when compiling. */
static bool needs_trip_count(const tg_network *network, const tg_network_node *loop) {
    for (int32_t i = 0; i < loop->output_count; i++)
        if (loop->outputs[i] != TG_ABSENT && network->values.items[loop->outputs[i]].is_static) return true;
    int32_t depth = 0;
    for (const tg_network_node *node = loop; node != TG_END(network->nodes); node++) {
        const tg_bracket bracket = node->rules->bracket;
        depth +=
            (bracket == TG_BRACKET_LOOP || bracket == TG_BRACKET_SCAN) - (bracket == TG_BRACKET_END_LOOP);
        if (depth == 0) return node->output_count > loop->input_count - 2;
        if (depth > TG_DEEPEST_BRACKET) break;
    }
    return false;
}

/* A bracket joins values that have nothing to do with each other. A condition is read if it is given. */
static bool is_static_in_bracket(const tg_network *network, const tg_network_node *node, int32_t input) {
    const tg_network_value *values = network->values.items;
    if (node->rules->bracket == TG_BRACKET_LOOP && input == 0 && needs_trip_count(network, node)) return true;
    if (node->rules->bracket != TG_BRACKET_END_IF)
        return values[node->inputs[input]].origin == TG_FROM_INPUT &&
               tg_has_input(node->rules->discrete_inputs, input);
    const int32_t output = node->output_count ? node->outputs[input % node->output_count] : TG_ABSENT;
    return output != TG_ABSENT && values[output].is_static;
}

static void mark_backward(tg_network *network, const tg_network_node *node) {
    tg_network_value *values = network->values.items;
    bool is_static = false;
    for (int32_t i = 0; i < node->output_count; i++)
        is_static |= node->outputs[i] != TG_ABSENT && values[node->outputs[i]].is_static;
    for (int32_t i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_ABSENT || tg_has_input(node->rules->unread_inputs, i)) continue;
        tg_network_value *input = &values[node->inputs[i]];
        input->is_read = true;
        input->is_static |= (node->rules->bracket ? is_static_in_bracket(network, node, i) : is_static) ||
                            tg_has_input(node->rules->static_inputs, i);
    }
}

void tg_network_mark_values(tg_network *network) {
    for (int32_t i = 0; i < network->inputs.count; i++)
        network->values.items[network->inputs.items[i]].is_activation = true;
    for (int32_t n = 0; n < network->nodes.count; n++) mark_forward(network, &network->nodes.items[n]);
    for (int32_t n = network->nodes.count - 1; n >= 0; n--) mark_backward(network, &network->nodes.items[n]);
}
