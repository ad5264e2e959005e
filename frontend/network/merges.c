#include "frontend/network/merges.h"

#include <string.h>

#include "frontend/network/operators.h"

enum { COMPARED_MATRICES = 4096 };

typedef struct uses {
    bool as_statistic, as_other;
    const tg_network_node *first; /* that reads it */
    int32_t first_input;
} uses;

bool tg_array_is_uniform(const tg_array *array) {
    for (int64_t i = 1; i < tg_shape_count(&array->shape); i++)
        if (tg_load_real(array->data, array->type, i) != tg_load_real(array->data, array->type, 0))
            return false;
    return true;
}

bool tg_is_parameter_name(const char *name) {
    return tg_name_ends_with(name, "weight") || tg_name_ends_with(name, "bias");
}

tg_status tg_network_copy_input(tg_network *network, tg_network_node *node, int32_t input, const char *name) {
    if (name && tg_network_find(network, name) != TG_ABSENT)
        name = tg_heap_format(&network->memory.heap, "%s.%d", name, network->values.count);
    if (!name) return TG_NO_MEMORY;
    tg_network_value *source = &network->values.items[node->inputs[input]];
    source->is_copied = true;
    node->inputs[input] = network->values.count;
    return tg_network_define(network, (tg_network_value){name, TG_FROM_CONSTANT, .array = source->array,
                                                         .is_initializer = true, .copy_of = source->name});
}

static bool reads_elements(const tg_network_node *node, int32_t input) {
    return node->inputs[input] != TG_ABSENT && !node->rules->keeps_elements &&
           !tg_has_input(node->rules->unread_inputs, input);
}

/* The TorchScript exporter calls a module's node "/block/fc/MatMul", and in a later call
 * "/block/fc_1/MatMul". */
static const tg_network_node *first_call(const tg_network *network, const tg_network_node *node) {
    const char *end = strrchr(node->name, '/');
    const char *number = end;
    while (number && number > node->name && strchr("0123456789", number[-1])) number--;
    if (number == end || number == node->name || number[-1] != '_') return NULL;
    char output[1024];
    snprintf(output, sizeof output, "%.*s%s_output_0", (int)(number - 1 - node->name), node->name, end);
    int32_t value = tg_network_find(network, output);
    if (value == TG_ABSENT || network->values.items[value].origin != TG_FROM_NODE) return NULL;
    return &network->nodes.items[network->values.items[value].producer];
}

/* Weights that became an Identity of another */

static bool is_identity_of_initializer(const tg_network *network, const tg_network_node *node) {
    return tg_node_is(node, "Identity") && node->output_count == 1 && node->outputs[0] != TG_ABSENT &&
           tg_is_real_initializer(&network->values.items[node->inputs[0]]);
}

/* Then an Identity is a tie, which the exporter found by address. A dropout that is always on outlives an
 * export for inference, but that merges fresh tensors. */
static bool was_exported_for_training(const tg_network *network) {
    bool trains = false;
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++) {
        if (is_identity_of_initializer(network, node) &&
            tg_array_is_uniform(network->values.items[node->inputs[0]].array))
            return false;
        trains |=
            tg_node_is(node, "Dropout") || (tg_node_is(node, "BatchNormalization") && node->output_count > 1);
    }
    return trains;
}

static void restore(tg_network *network, const tg_network_node *identity, const uses *found) {
    tg_network_value *source = &network->values.items[identity->inputs[0]];
    tg_network_value *copy = &network->values.items[identity->outputs[0]];
    copy->origin = TG_FROM_CONSTANT;
    copy->array = source->array;
    copy->copy_of = source->name;
    copy->is_restored = !found[identity->inputs[0]].as_statistic;
    copy->is_computed = tg_is_computed_name(copy->name);
    copy->is_initializer = source->is_copied = true;
}

/* The TorchScript exporter gives each merged tensor as an Identity under its own name, and a tied one under
 * one name. In a file of another making, only what looks like a fresh parameter is taken so. */
static void restore_named(tg_network *network, const uses *found) {
    bool is_lossless = network->exporter == TG_EXPORTER_TEGULA || network->marks_parameters ||
                       (network->exporter == TG_EXPORTER_TORCHSCRIPT && was_exported_for_training(network));
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++) {
        if (!is_identity_of_initializer(network, node)) continue;
        const tg_network_value *copy = &network->values.items[node->outputs[0]];
        bool is_merge = network->exporter == TG_EXPORTER_OTHER
                            ? tg_is_parameter_name(copy->name) &&
                                  tg_array_is_uniform(network->values.items[node->inputs[0]].array)
                            : strncmp(node->name, "Identity_", strlen("Identity_")) == 0 &&
                                  !tg_is_computed_name(copy->name);
        if (found[node->inputs[0]].as_statistic || (is_merge && !is_lossless && !copy->is_output))
            restore(network, node, found);
    }
}

/* Whether the node's module has a parameter that equalled another's, in a model with cloned layers. */
static bool is_in_clone(const tg_network *network, const tg_network_node *node) {
    tg_module_name module = tg_module_of_path(node->name);
    size_t length = strlen(module.text);
    bool has_copy = false;
    bool has_clones = false;
    for (const tg_network_value *value = network->values.items; value != TG_END(network->values); value++) {
        if (!value->copy_of || value->is_computed) continue;
        has_copy |= strncmp(value->name, module.text, length) == 0 && value->name[length] == '.';
        has_clones = has_clones || !tg_array_is_uniform(value->array);
    }
    return has_copy && has_clones;
}

/* What the same layer read in its first call, if that is an equal tensor; or TG_ABSENT. */
static int32_t read_in_first_call(const tg_network *network, const uses *own, int32_t source) {
    const tg_network_node *first = own->first ? first_call(network, own->first) : NULL;
    int32_t value = first ? tg_node_input(first, own->first_input) : TG_ABSENT;
    return tg_network_root(network, value) == source ? value : TG_ABSENT;
}

/* That exporter computes a transposed or reshaped weight anew for each use, so equal ones may be one
 * parameter or several. Only the layers that read them can tell. */
static void restore_computed(tg_network *network, const uses *found) {
    tg_network_value *values = network->values.items;
    tg_network_node *end = TG_END(network->nodes);
    for (const tg_network_node *node = network->nodes.items; node != end; node++) {
        if (!is_identity_of_initializer(network, node) || values[node->outputs[0]].is_initializer ||
            !tg_is_computed_name(values[node->outputs[0]].name))
            continue;
        int32_t source = node->inputs[0];
        const uses *own = &found[node->outputs[0]];
        if (!own->first || read_in_first_call(network, own, source) != TG_ABSENT) continue;
        bool is_elsewhere = own->first->name[0] == '/' && found[source].first->name[0] == '/' &&
                            strcmp(tg_module_of_path(own->first->name).text,
                                   tg_module_of_path(found[source].first->name).text) != 0;
        if (is_elsewhere && (tg_array_is_uniform(values[source].array) || is_in_clone(network, own->first)))
            restore(network, node, found);
        else
            values[source].doubt = TG_DOUBT_MERGED;
    }
    for (tg_network_node *node = network->nodes.items; node != end; node++) {
        if (!is_identity_of_initializer(network, node) || values[node->outputs[0]].is_initializer ||
            !tg_is_computed_name(values[node->outputs[0]].name))
            continue;
        int32_t first = read_in_first_call(network, &found[node->outputs[0]], node->inputs[0]);
        if (first != TG_ABSENT && values[first].is_initializer) node->inputs[0] = first;
    }
}

static void number_producers(tg_network *network) {
    for (int32_t n = 0; n < network->nodes.count; n++)
        for (int32_t i = 0; i < network->nodes.items[n].output_count; i++)
            if (network->nodes.items[n].outputs[i] != TG_ABSENT)
                network->values.items[network->nodes.items[n].outputs[i]].producer = n;
}

static tg_status restore_identities(tg_network *network, uses *found) {
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++)
        for (int32_t i = 0; i < node->input_count; i++) {
            int32_t value = node->inputs[i];
            if (tg_is_statistic_input(node, i)) found[tg_network_root(network, value)].as_statistic = true;
            /* Until a better one is found, the Identity itself stands as its source's reader. */
            if (value != TG_ABSENT && (!found[value].first || tg_node_is(found[value].first, "Identity"))) {
                found[value].first = node;
                found[value].first_input = i;
            }
        }
    restore_named(network, found);
    restore_computed(network, found);
    int32_t kept = 0;
    for (int32_t n = 0; n < network->nodes.count; n++) {
        tg_network_node node = network->nodes.items[n];
        if (is_identity_of_initializer(network, &node) &&
            network->values.items[node.outputs[0]].is_initializer)
            network->values.items[node.outputs[0]].root = node.outputs[0];
        else
            network->nodes.items[kept++] = node;
    }
    network->nodes.count = kept;
    number_producers(network);
    return TG_OK;
}

/* Running statistics under one name */

static bool have_one_scope(const tg_network_node *a, const tg_network_node *b) {
    return a->scope && b->scope && strcmp(a->scope, b->scope) == 0;
}

/* One module that is called twice has one set of statistics. Two modules are merged only while they are
 * fresh, and never by an export for training. */
static bool is_same_module(const tg_network *network, const tg_network_node *a, const tg_network_node *b,
                           const tg_array *statistic) {
    if (a == b) return false;
    return a->output_count > 1 || !tg_array_is_uniform(statistic) || have_one_scope(a, b) ||
           first_call(network, b) == a;
}

static tg_status separate_statistics(tg_network *network, uses *found) {
    tg_network_node *end = TG_END(network->nodes);
    for (const tg_network_node *node = network->nodes.items; node < end; node++)
        for (int32_t i = 0; i < node->input_count; i++)
            if (reads_elements(node, i) && !tg_is_statistic_input(node, i))
                found[tg_network_root(network, node->inputs[i])].as_other = true;
    for (tg_network_node *node = network->nodes.items; node < end; node++)
        for (int32_t i = TG_RUNNING_MEAN; tg_is_statistic_input(node, i) && i <= TG_RUNNING_VARIANCE; i++) {
            const tg_network_value *value = &network->values.items[node->inputs[i]];
            uses *own = &found[node->inputs[i]];
            if (!tg_is_real_initializer(value)) continue;
            if (own->as_other || (own->first && !is_same_module(network, own->first, node, value->array)))
                TG_TRY(tg_network_copy_input(
                    network, node, i,
                    tg_heap_format(&network->memory.heap, "%s.%s",
                                   node->scope ? node->scope : tg_node_label(network, node),
                                   i == TG_RUNNING_MEAN ? "running_mean" : "running_var")));
            else if (!own->first)
                own->first = node;
        }
    return TG_OK;
}

/* Tied weights that are stored twice */

static bool is_matrix(const tg_network_value *value) {
    return tg_is_real_initializer(value) && value->array->shape.rank == 2 && !value->is_static;
}

/* Matrices of one value, as fresh ones may be, and symmetric ones, as the identity is, are alike by chance.
 */
static bool is_transpose(const tg_array *a, const tg_array *b) {
    int64_t rows = a->shape.size[0];
    int64_t columns = a->shape.size[1];
    if (a->type != b->type || !tg_shape_equal(&b->shape, &TG_SHAPE(columns, rows))) return false;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            if (tg_load_real(a->data, a->type, row * columns + column) !=
                tg_load_real(b->data, b->type, column * rows + row))
                return false;
    return memcmp(a->data, b->data, (size_t)tg_shape_bytes(&a->shape, a->type)) != 0;
}

tg_status tg_network_derive(tg_network *network, int32_t value, const char *op_type, const int32_t *inputs,
                            int32_t input_count) {
    tg_heap *heap = &network->memory.heap;
    tg_network_value *replaced = &network->values.items[value];
    tg_array *stored = tg_heap_copy(heap, replaced->array, sizeof *stored);
    tg_network_node node = {op_type,
                            "",
                            "",
                            .inputs = tg_heap_copy(heap, inputs, (size_t)input_count * sizeof *inputs),
                            .outputs = tg_heap_copy(heap, &value, sizeof value),
                            .input_count = input_count,
                            .output_count = 1,
                            .rules = tg_operator_find("", op_type)};
    if (!stored || !node.inputs || !node.outputs) return TG_NO_MEMORY;
    TG_TRY(TG_PUSH(network->nodes, node));
    memmove(network->nodes.items + 1, network->nodes.items, (size_t)(network->nodes.count - 1) * sizeof node);
    network->nodes.items[0] = node;
    stored->name = replaced->name;
    *replaced = (tg_network_value){replaced->name, TG_FROM_NODE, .root = value, .stored = stored,
                                   .next = replaced->next};
    number_producers(network);
    return TG_OK;
}

void tg_network_store_again(tg_network *network, int32_t value) {
    tg_network_value *derived = &network->values.items[value];
    tg_network_node *node = &network->nodes.items[derived->producer];
    memmove(node, node + 1, (size_t)(--network->nodes.count - derived->producer) * sizeof *node);
    *derived = (tg_network_value){derived->name, TG_FROM_CONSTANT,       .array = derived->stored,
                                  .root = value, .is_initializer = true, .next = derived->next};
    number_producers(network);
    tg_network_mark_values(network);
}

/* A matrix that the exporter computed, and that is another's transpose, was that one. */
static tg_status tie_transposes(tg_network *network) {
    int32_t named[COMPARED_MATRICES];
    int32_t count = 0;
    const tg_network_value *values = network->values.items;
    for (int32_t v = 0; v < network->values.count && count < COMPARED_MATRICES; v++)
        if (is_matrix(&values[v]) && !values[v].is_computed && !values[v].copy_of) named[count++] = v;
    for (int32_t v = 0, compared = 0; v < network->values.count && compared < COMPARED_MATRICES; v++) {
        if (!is_matrix(&values[v]) || !values[v].is_computed || values[v].is_output) continue;
        compared++;
        for (int32_t i = 0; i < count && values[v].is_initializer; i++)
            if (is_transpose(values[v].array, values[named[i]].array))
                TG_TRY(tg_network_derive(network, v, "Transpose", &named[i], 1));
    }
    return TG_OK;
}

/* Merges that leave no trace */

static bool is_vector(const tg_shape *shape) {
    int long_axes = 0;
    for (int d = 0; d < shape->rank; d++) long_axes += shape->size[d] != 1;
    return long_axes <= 1;
}

/* Different layers that read one tensor may have had one each, if it is as fresh ones are. Where PyTorch's
 * file has been through an optimiser, they may also be clones, which then share their vectors. */
static tg_status doubt_shared(tg_network *network, uses *found) {
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++)
        for (int32_t i = 0; i < node->input_count; i++) {
            if (!reads_elements(node, i) || tg_is_statistic_input(node, i)) continue;
            int32_t root = tg_network_root(network, node->inputs[i]);
            tg_network_value *value = &network->values.items[root];
            const tg_network_node *first = found[root].first;
            if (!first) found[root].first = node;
            if (!first || !tg_is_real_initializer(value) || found[root].as_other ||
                (first != node && have_one_scope(first, node)) || first_call(network, node) == first)
                continue;
            found[root].as_other = true;
            if (tg_array_is_uniform(value->array) ||
                (network->exporter == TG_EXPORTER_PYTORCH && is_vector(&value->array->shape)))
                value->doubt = TG_DOUBT_MERGED;
        }
    return TG_OK;
}

static tg_status with_uses(tg_network *network, tg_status (*pass)(tg_network *, uses *)) {
    tg_network_mark_values(network);
    TG_TEMPORARY uses *found = TG_NEW(uses, network->values.count);
    return found ? pass(network, found) : TG_NO_MEMORY;
}

tg_status tg_network_undo_merges(tg_network *network) {
    if (network->signature.count) TG_TRY(tg_network_follow_calls(network));
    TG_TRY(with_uses(network, restore_identities));
    TG_TRY(with_uses(network, separate_statistics));
    if (network->signature.count) TG_TRY(tg_network_unfold(network));
    TG_TRY(tie_transposes(network));
    bool shows_merges = network->signature.count || network->exporter == TG_EXPORTER_TORCHSCRIPT ||
                        network->exporter == TG_EXPORTER_TEGULA;
    return shows_merges ? TG_OK : with_uses(network, doubt_shared);
}
