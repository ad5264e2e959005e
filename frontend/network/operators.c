#include "frontend/network/operators.h"

#include <string.h>

#include "base/message.h"

static const tg_operator *const families[] = {
    tg_attention_operators, tg_control_operators,   tg_einsum_operators,    tg_elementwise_operators,
    tg_host_operators,      tg_marker_operators,    tg_indexing_operators,  tg_linear_algebra_operators,
    tg_loss_operators,      tg_movement_operators,  tg_norm_operators,      tg_product_operators,
    tg_random_operators,    tg_recurrent_operators, tg_reduction_operators, tg_sampling_operators,
    tg_shape_operators,     tg_window_operators};

enum { LISTED_OPERATORS = 64, LISTED_NODES = 4 };

const tg_operator *tg_operator_find(const char *domain, const char *op_type) {
    char name[128];
    if (strchr(op_type, '.')) return NULL;
    snprintf(name, sizeof name, "%s%s%s", domain, domain[0] ? "." : "", op_type);
    for (int f = 0; f < TG_COUNT_OF(families); f++)
        for (const tg_operator *rules = families[f]; rules->name; rules++)
            if (rules->name[0] == name[0] && strcmp(rules->name, name) == 0) return rules;
    return NULL;
}

static bool same_operator(const tg_network_node *a, const tg_network_node *b) {
    return strcmp(a->op_type, b->op_type) == 0 && strcmp(a->domain, b->domain) == 0;
}

static void list_missing(const tg_network *network, const tg_network_node *first, tg_message *message) {
    tg_message nodes = {""};
    int32_t count = 0;
    for (const tg_network_node *node = first; node != TG_END(network->nodes); node++)
        if (same_operator(node, first) && count++ < LISTED_NODES)
            tg_message_add(&nodes, ", ", "'%s'", tg_node_label(network, node));
    if (count > LISTED_NODES) tg_message_add(&nodes, " ", "and %d more", count - LISTED_NODES);
    tg_message_add(message, "; ", "%s%s%s (node%s %s)", first->domain, first->domain[0] ? "." : "",
                   first->op_type, count > 1 ? "s" : "", nodes.text);
}

static tg_status check_missing(const tg_network *network) {
    const tg_network_node *listed[LISTED_OPERATORS];
    int count = 0;
    tg_message message = {""};
    for (int32_t n = 0; n < network->nodes.count && count < LISTED_OPERATORS; n++) {
        const tg_network_node *node = &network->nodes.items[n];
        bool is_new = !node->rules;
        for (int i = 0; i < count && is_new; i++) is_new = !same_operator(node, listed[i]);
        if (!is_new) continue;
        listed[count++] = node;
        list_missing(network, node, &message);
    }
    if (!count) return TG_OK;
    return tg_fail(TG_UNSUPPORTED, "Tegula lacks %s: %s. Replace %s with operators that docs/models.md lists",
                   count > 1 ? "these operators" : "this operator", message.text, count > 1 ? "them" : "it");
}

static tg_status check_node(const tg_network_node *node) {
    const tg_operator *rules = node->rules;
    if (node->input_count > rules->most_inputs)
        return tg_fail(TG_INVALID, "it has %d inputs, and takes at most %d", node->input_count,
                       rules->most_inputs);
    int32_t needed = rules->most_inputs == TG_ANY_COUNT ? node->input_count : 0;
    for (int32_t i = 0; i < tg_max(needed, rules->least_inputs); i++)
        if (tg_node_input(node, i) == TG_ABSENT) return tg_fail(TG_INVALID, "it lacks its input %d", i + 1);
    return tg_node_check_attributes(node);
}

tg_status tg_network_check_operators(const tg_network *network) {
    TG_TRY(check_missing(network));
    for (int32_t n = 0; n < network->nodes.count; n++) {
        const tg_network_node *node = &network->nodes.items[n];
        TG_TRY(tg_explain(check_node(node), "%s node '%s'", tg_node_type_label(node),
                          tg_node_label(network, node)));
    }
    return TG_OK;
}
