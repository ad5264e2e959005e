/* Naming a file's layers as its author knows them: by module path where the exporter kept one, else by weight
 * or node. The nodes between two modules join the earlier, so that a layer is one run of nodes. */
#include <string.h>

#include "frontend/network/network.h"

static void append(tg_module_name *name, const char *separator, const char *part, size_t length) {
    size_t used = strlen(name->text);
    snprintf(name->text + used, sizeof name->text - used, "%s%.*s", used ? separator : "",
             (int)tg_min((int64_t)length, sizeof name->text), part);
}

/* "/3/body/body.0/Conv" is in "3.body.0": a numbered child repeats its parent's name. */
tg_module_name tg_module_of_path(const char *path) {
    tg_module_name module = {""};
    const char *parent = "";
    size_t parent_length = 0;
    for (const char *part = path + 1, *end; (end = strchr(part, '/')); part = end + 1) {
        size_t length = (size_t)(end - part);
        bool repeats = parent_length && length > parent_length && part[parent_length] == '.' &&
                       strncmp(part, parent, parent_length) == 0;
        size_t skipped = repeats ? parent_length + 1 : 0;
        append(&module, ".", part + skipped, length - skipped);
        parent = part;
        parent_length = length;
    }
    return module;
}

static const char *first_parameter(const tg_network *network, const tg_network_node *node) {
    for (int32_t i = 0; i < node->input_count; i++) {
        int32_t root = tg_network_root(network, node->inputs[i]);
        const tg_weight *weight = root == TG_ABSENT ? NULL : network->values.items[root].weight;
        if (weight && weight->is_parameter) return weight->name;
    }
    return NULL;
}

/* Whether `layer` is a module, or some part, of the one called `module`. */
static bool is_inside(const char *layer, const char *module) {
    size_t length = strlen(module);
    return layer[0] && strncmp(layer, module, length) == 0 &&
           (!length || !layer[length] || layer[length] == '.');
}

/* Gives "" for a node that joins the previous layer. */
static tg_module_name choose(const tg_network *network, const tg_network_node *node, const char *previous) {
    const char *parameter = first_parameter(network, node);
    const char *own = node->name[0] ? node->name : parameter ? parameter : tg_node_label(network, node);
    tg_module_name name = {""};
    if (node->scope || node->name[0] == '/') {
        if (node->scope)
            append(&name, "", node->scope, strlen(node->scope));
        else
            name = tg_module_of_path(node->name);
        bool is_between_modules = is_inside(previous, name.text);
        if (is_between_modules && (!parameter || strcmp(previous, name.text) == 0))
            return (tg_module_name){""};
        if (!is_between_modules && name.text[0]) return name;
        if (parameter && previous[0] && !strchr(parameter, '.') && !name.text[0]) own = parameter;
        const char *slash = strrchr(own, '/');
        own = slash ? slash + 1 : own;
    } else if (parameter && strchr(parameter, '.')) {
        append(&name, "", parameter, (size_t)(strrchr(parameter, '.') - parameter));
        return name;
    } else if (!parameter && !node->name[0] && previous[0]) {
        return name;
    }
    append(&name, ".", own, strlen(own));
    return name;
}

static bool gives_activation(const tg_network *network, const tg_network_node *node) {
    return node->output_count && node->outputs[0] != TG_ABSENT &&
           network->values.items[node->outputs[0]].is_activation;
}

tg_status tg_network_name_layers(tg_network *network) {
    const char *previous = "";
    for (int32_t n = 0; n < network->nodes.count; n++) {
        tg_network_node *node = &network->nodes.items[n];
        if (!node->layer && gives_activation(network, node)) {
            tg_module_name name = choose(network, node, previous);
            node->layer = name.text[0] ? tg_heap_format(&network->memory.heap, "%s", name.text) : previous;
            if (!node->layer) return TG_NO_MEMORY;
        }
        if (node->layer) previous = node->layer;
    }
    /* Work on weights and shapes alone prepares for the layer that follows. */
    const char *next = previous;
    for (int32_t n = network->nodes.count - 1; n >= 0; n--) {
        tg_network_node *node = &network->nodes.items[n];
        if (!node->layer) node->layer = next;
        next = node->layer;
    }
    return TG_OK;
}
