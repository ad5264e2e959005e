/* A weight that the network treats element by element is updated as it is stored: split, packed, and one
 * shard in each replica. Any other is unpacked and gathered, and every replica and member updates all of it.
 * A node runs in the stage of its largest input, so only what several weights have in common, such as a
 * global norm, crosses stages. */
#include "compiler/update_network.h"

#include <stdlib.h>
#include <string.h>

#include "compiler/update_order.h"
#include "frontend/network/lowering.h"
#include "graph/ops/arithmetic.h"
#include "graph/ops/logic.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/pack.h"
#include "graph/ops/reshape.h"
#include "graph/ops/reshard.h"
#include "graph/ops/slice.h"
#include "graph/ops/transfer.h"

enum { LONGEST_NAME = 2048, MOST_SCALARS = 1 << 20 };
typedef enum role { WEIGHT, GRADIENT, LOOKUPS, SLOT, SCALAR, ROLE_COUNT } role;

/* What an input's or an output's name says. */
typedef struct meaning {
    role role;
    int32_t index; /* of the weight, or of the scalar */
    const char *slot;
} meaning;

typedef struct slot {
    int32_t weight;
    const char *name;
    tg_value value;
} slot;

typedef struct assignment {
    tg_value destination;
    tg_value gathered; /* the weight whose shard the destination is, or TG_NO_VALUE */
} assignment;

typedef struct stage_settings {
    tg_value gradient_scale, skips;
    tg_value *scalars;
} stage_settings;

typedef struct builder {
    tg_compiler *compiler;
    tg_graph *graph;
    const tg_network *network;
    const tg_trained_weight *weights;
    int32_t weight_count;
    tg_lowering lowering;
    meaning *inputs, *outputs; /* by value of the network, and by output */
    tg_lowered *at_home;       /* by value of the network, before it was brought to any other stage */
    bool *is_whole;            /* by weight: it is updated unpacked and unsharded */
    tg_value *shards;          /* by weight */
    stage_settings *stages;
    slot *slots;
    int32_t slot_count;
    assignment *assignments; /* in the order of the graph's last results, which are their values */
    int32_t assignment_count;
    tg_value first_value;
} builder;

bool tg_update_network_reads(const tg_model *network, const char *role_name, const char *name) {
    char input[LONGEST_NAME];
    snprintf(input, sizeof input, "%s/%s", role_name, name);
    return network && tg_network_find(network->network, input) != TG_ABSENT;
}

static const tg_value_info *weight_info(const builder *self, int32_t weight) {
    return tg_graph_info(self->graph, self->weights[weight].weight);
}

static const tg_shape *plain_shape(const tg_value_info *weight) {
    if (tg_is_split(&weight->split)) return weight->whole_shape;
    return weight->is_packed ? &weight->packing.shape : &weight->shape;
}

static const char *after_prefix(const char *text, const char *prefix) {
    return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static tg_status parse(builder *self, const char *name, const char *prefix, meaning *out) {
    static const char *const roles[] = {"weight/", "gradient/", "lookups/", "slot/", "scalar/"};
    const char *rest = NULL;
    for (int r = 0; r < ROLE_COUNT && !rest; r++) {
        rest = after_prefix(after_prefix(name, prefix), roles[r]);
        *out = (meaning){(role)r, 0, NULL};
    }
    const char *end = rest && out->role == SLOT ? strchr(rest, '/') : rest;
    if (!end || (prefix[0] && out->role != WEIGHT && out->role != SLOT))
        return tg_fail(TG_INVALID, "'%s' is none of the names in tegula/update.h", name);
    if (out->role == SCALAR) {
        char *last = NULL;
        const long index = strtol(rest, &last, 10);
        out->index = (int32_t)tg_clamp(index, 0, MOST_SCALARS);
        return *last || last == rest || index != out->index
                   ? tg_fail(TG_INVALID, "'%s' needs an index from 0 to %d", name, MOST_SCALARS)
                   : TG_OK;
    }
    if (out->role == SLOT) {
        out->slot = tg_heap_format(&self->graph->heap, "%.*s", (int)(end - rest), rest);
        if (!out->slot) return TG_NO_MEMORY;
        if (strcmp(out->slot, TG_GRADIENT_SLOT) == 0)
            return tg_fail(TG_INVALID, "the slot of '%s' needs another name", name);
        rest = end + 1;
    }
    while (out->index < self->weight_count && strcmp(weight_info(self, out->index)->name, rest) != 0)
        out->index++;
    if (out->index < self->weight_count) return TG_OK;
    return tg_fail(TG_INVALID, "'%s' names no parameter that is trained", name);
}

static tg_status check_input(const builder *self, const tg_network_value *input, const meaning *what) {
    const tg_declaration *declared = input->declaration;
    const tg_shape *shape = what->role == SCALAR ? &(const tg_shape){0}
                            : what->role == SLOT ? &declared->shape
                                                 : plain_shape(weight_info(self, what->index));
    if (declared->type == TG_F32 && declared->has_shape && tg_shape_is_valid(shape) &&
        tg_shape_equal(&declared->shape, shape))
        return TG_OK;
    return tg_fail(TG_INVALID, "input '%s' must be f32, of the fixed shape %s", input->name,
                   tg_shape_text(shape).text);
}

static tg_status parse_names(builder *self) {
    const tg_network *network = self->network;
    tg_compilation *out = self->compiler->out;
    for (int32_t i = 0; i < network->inputs.count; i++) {
        const tg_network_value *input = &network->values.items[network->inputs.items[i]];
        meaning *what = &self->inputs[network->inputs.items[i]];
        TG_TRY(parse(self, input->name, "", what));
        TG_TRY(check_input(self, input, what));
        if (what->role == SCALAR) out->scalar_count = (int32_t)tg_max(out->scalar_count, what->index + 1);
    }
    for (int32_t i = 0; i < network->outputs.count; i++)
        TG_TRY(parse(self, network->values.items[network->outputs.items[i]].name, "new/", &self->outputs[i]));
    return TG_OK;
}

/* A value's elements are those of a weight, one for one, or it is one of these. */
enum { IS_SCALAR = -1, IS_OTHER = -2 };

static void keep_whole(builder *self, int32_t kind) {
    if (kind >= 0) self->is_whole[kind] = true;
}

static int32_t source_kind(const builder *self, int32_t value) {
    const tg_network_value *about = &self->network->values.items[value];
    const meaning *what = &self->inputs[value];
    if (about->origin == TG_FROM_CONSTANT) return about->array->shape.rank == 0 ? IS_SCALAR : IS_OTHER;
    if (about->origin != TG_FROM_INPUT) return IS_OTHER;
    if (what->role == SCALAR) return IS_SCALAR;
    return tg_shape_equal(&about->declaration->shape, plain_shape(weight_info(self, what->index)))
               ? what->index
               : IS_OTHER;
}

static int32_t result_kind(builder *self, const tg_network_node *node, const int32_t *kinds) {
    int32_t kind =
        node->rules->follow == tg_follow_broadcast && !node->rules->reshapes ? IS_SCALAR : IS_OTHER;
    for (int32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_ABSENT && kinds[node->inputs[i]] != IS_SCALAR)
            kind = kind == IS_SCALAR || kind == kinds[node->inputs[i]] ? kinds[node->inputs[i]] : IS_OTHER;
    for (int32_t i = 0; kind == IS_OTHER && i < node->input_count; i++)
        if (node->inputs[i] != TG_ABSENT) keep_whole(self, kinds[node->inputs[i]]);
    return kind;
}

static tg_status choose_layouts(builder *self) {
    const tg_network *network = self->network;
    int32_t *kinds = tg_compiler_table(self->compiler, network->values.count);
    if (!kinds) return TG_NO_MEMORY;
    for (int32_t v = 0; v < network->values.count; v++) kinds[v] = source_kind(self, v);
    for (const tg_network_node *node = network->nodes.items; node != TG_END(network->nodes); node++) {
        const int32_t kind = result_kind(self, node, kinds);
        for (int32_t i = 0; i < node->output_count; i++)
            if (node->outputs[i] != TG_ABSENT) kinds[node->outputs[i]] = kind;
    }
    for (int32_t i = 0; i < network->outputs.count; i++) {
        const int32_t kind = kinds[network->outputs.items[i]];
        if (kind == self->outputs[i].index) continue;
        keep_whole(self, kind);
        keep_whole(self, self->outputs[i].index);
    }
    return TG_OK;
}

/* Every row of the rates has the same of the two that are read here. The scalars come before all that reads
 * them, or they would stand between a chain's nodes and keep those from fusing. */
static tg_status add_settings(builder *self, const tg_value *rates) {
    tg_compiler *compiler = self->compiler;
    tg_graph *graph = self->graph;
    const int32_t count = compiler->out->scalar_count;
    const tg_value port =
        count ? tg_port_add_source(compiler, TG_PORT_SCALARS, 0, "scalars", TG_F32, &TG_SHAPE(count))
              : TG_NO_VALUE;
    for (graph->stage = 0; graph->stage < compiler->out->stage_count; graph->stage++) {
        if (rates[graph->stage] == TG_NO_VALUE) continue;
        const tg_update row = {graph, .rates = rates[graph->stage]};
        stage_settings *stage = &self->stages[graph->stage];
        stage->gradient_scale = tg_update_rate(&row, TG_RATE_GRADIENT_SCALE);
        stage->skips = tg_cast(graph, tg_update_rate(&row, TG_RATE_SKIP), TG_BOOL);
        if (!(stage->scalars = tg_compiler_table(compiler, count))) return TG_NO_MEMORY;
        const tg_value all = count ? tg_graph_copy_source(graph, port) : TG_NO_VALUE;
        for (int32_t i = 0; i < count; i++)
            stage->scalars[i] = tg_reshape(graph, tg_slice_axis(graph, all, 0, i, i + 1, 1), &(tg_shape){0});
    }
    return graph->status;
}

static bool is_sharded(const builder *self, int32_t weight) {
    return self->graph->replica_count > 1 && !self->is_whole[weight];
}

/* With no name, the replica's shard of the weight itself. */
static tg_value add_store(builder *self, int32_t weight, const char *name, const tg_shape *shape) {
    tg_graph *graph = self->graph;
    const tg_value_info *info = weight_info(self, weight);
    tg_store store = {info->name, name, .is_copy = !name, .changes = true};
    tg_shape stored = *shape;
    if (!self->is_whole[weight] && tg_shape_equal(shape, plain_shape(info))) {
        store.layout = (tg_store_layout){.is_shard = is_sharded(self, weight),
                                         .is_packed = info->is_packed,
                                         .packing = info->packing,
                                         .split = info->split};
        stored = store.layout.is_shard ? tg_shard_shape(graph, self->weights[weight].weight) : info->shape;
    }
    const char *label = tg_heap_format(&graph->heap, "%s.%s", info->name, name ? name : "shard");
    if (!tg_graph_check(graph, label ? TG_OK : TG_NO_MEMORY)) return TG_NO_VALUE;
    store.value = tg_graph_source(graph, TG_ROLE_STATE, label, TG_F32, &stored);
    tg_graph_check(graph, TG_PUSH(self->compiler->out->stores, store));
    return store.value;
}

static tg_value find_slot(builder *self, const meaning *what, const tg_shape *shape) {
    for (const slot *known = self->slots; known < self->slots + self->slot_count; known++)
        if (known->weight == what->index && strcmp(known->name, what->slot) == 0) return known->value;
    self->slots[self->slot_count] =
        (slot){what->index, what->slot, add_store(self, what->index, what->slot, shape)};
    return self->slots[self->slot_count++].value;
}

/* What an update of the weight reads and assigns to. */
static tg_value stored_weight(builder *self, int32_t weight) {
    if (!is_sharded(self, weight)) return self->weights[weight].weight;
    if (self->shards[weight] == TG_NO_VALUE)
        self->shards[weight] = add_store(self, weight, NULL, plain_shape(weight_info(self, weight)));
    return self->shards[weight];
}

static tg_value gather_shards(tg_graph *graph, tg_value shard, const tg_shape *shape) {
    if (graph->replica_count == 1) return shard;
    tg_value all = tg_all_gather(graph, shard);
    all = tg_reshape(graph, all, &TG_SHAPE(tg_shape_count(tg_graph_shape(graph, all))));
    return tg_reshape(graph, tg_slice_axis(graph, all, 0, 0, tg_shape_count(shape), 1), shape);
}

/* Only a collective reads the shard of such a gradient, so no vertex could add up its squares. */
static void measure_whole(tg_compiler *compiler, tg_value shard, tg_value whole) {
    const float share = 1.0F / (float)(compiler->graph->replica_count * compiler->graph->group_size);
    for (tg_measured_gradient *each = compiler->measured.items; each != TG_END(compiler->measured); each++)
        if (each->value == shard) *each = (tg_measured_gradient){whole, share, TG_NO_VALUE};
}

static tg_value build_input(builder *self, int32_t value) {
    tg_graph *graph = self->graph;
    const meaning *what = &self->inputs[value];
    const tg_trained_weight *trained = &self->weights[what->index];
    const tg_value_info *info = weight_info(self, what->index);
    graph->stage = info->stage;
    if (what->role == SLOT)
        return find_slot(self, what, &self->network->values.items[value].declaration->shape);
    tg_value x = what->role == WEIGHT     ? stored_weight(self, what->index)
                 : what->role == GRADIENT ? trained->gradient
                                          : trained->lookups;
    if (self->is_whole[what->index] && what->role != WEIGHT) x = gather_shards(graph, x, &info->shape);
    if (self->is_whole[what->index] && info->is_packed) x = tg_unpack(graph, x, &info->packing);
    if (self->is_whole[what->index]) x = tg_whole_of(graph, x, info);
    if (what->role != GRADIENT) return x;
    if (self->is_whole[what->index] && graph->replica_count > 1)
        measure_whole(self->compiler, trained->gradient, x);
    return tg_multiply(graph, x, self->stages[info->stage].gradient_scale);
}

static tg_lowered lowered_as(tg_permuted x) {
    return (tg_lowered){.is_set = true, .tensor = x, .copy = x};
}

static bool is_scalar_input(const builder *self, int32_t value) {
    return self->network->values.items[value].origin == TG_FROM_INPUT && self->inputs[value].role == SCALAR;
}

/* An input enters the graph when it is first read, so that it lies near its readers. */
static tg_value at_home(builder *self, int32_t value) {
    tg_lowered *home = &self->at_home[value];
    if (!home->is_set)
        *home = self->network->values.items[value].origin == TG_FROM_INPUT
                    ? lowered_as(tg_permuted_plain(build_input(self, value)))
                    : *tg_lower_value(&self->lowering, value);
    return home->tensor.stored;
}

static void bring(builder *self, int32_t value, int32_t stage) {
    tg_graph *graph = self->graph;
    tg_lowered *lowered = &self->lowering.values[value];
    if (is_scalar_input(self, value)) {
        *lowered = lowered_as(tg_permuted_plain(self->stages[stage].scalars[self->inputs[value].index]));
    } else if (!lowered->is_set || tg_graph_info(graph, lowered->tensor.stored)->stage != stage) {
        const tg_value stored = at_home(self, value);
        graph->stage = stage;
        *lowered = lowered_as((tg_permuted){tg_bring(graph, stored), self->at_home[value].tensor.layout});
    }
    graph->stage = stage;
}

static tg_status lower_node(builder *self, const tg_network_node *node) {
    int32_t stage = self->graph->stage;
    int64_t largest = 0;
    for (int32_t i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_ABSENT || is_scalar_input(self, node->inputs[i])) continue;
        const tg_value_info *info = tg_graph_info(self->graph, at_home(self, node->inputs[i]));
        if (info->role == TG_ROLE_CONSTANT || tg_shape_count(&info->shape) <= largest) continue;
        largest = tg_shape_count(&info->shape);
        stage = info->stage;
    }
    TG_TRY(self->graph->status);
    for (int32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] != TG_ABSENT) bring(self, node->inputs[i], stage);
    TG_TRY(tg_lower_node(&self->lowering, node));
    for (int32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] != TG_ABSENT)
            self->at_home[node->outputs[i]] = self->lowering.values[node->outputs[i]];
    return TG_OK;
}

/* A packed weight's padding must stay zeros, whatever the update makes of zeros. */
static tg_value clear_padding(tg_graph *graph, tg_value x, const tg_packing *packing) {
    const tg_shape *packed = tg_graph_shape(graph, x);
    const int64_t columns = packing->shape.size[packing->order[packing->shape.rank - 1]];
    if (columns % packing->panel == 0) return x;
    tg_shape shape = *packed;
    for (int d = 1; d < shape.rank - 1; d++) shape.size[d] = 1;
    TG_TEMPORARY bool *is_used = TG_NEW(bool, tg_shape_count(&shape));
    if (!tg_graph_check(graph, is_used ? TG_OK : TG_NO_MEMORY) || !is_used) return x;
    memset(is_used, true, (size_t)columns);
    return tg_where(graph, tg_graph_constant(graph, TG_BOOL, &shape, is_used), x,
                    tg_graph_scalar(graph, TG_F32, 0));
}

/* And so must that of a member's part. */
static tg_value clear_part_padding(tg_graph *graph, tg_value x, const tg_value_info *info) {
    if (!tg_split_is_padded(&info->split)) return x;
    if (!info->is_packed) return tg_clear_split_padding(graph, x, &info->split);
    x = tg_clear_split_padding(graph, tg_unpack(graph, x, &info->packing), &info->split);
    return tg_pack(graph, x, info->packing.order, info->packing.panel);
}

/* The padding cannot be told within a shard. */
static bool has_padded_shards(const builder *self, int32_t weight) {
    const tg_value_info *info = weight_info(self, weight);
    return is_sharded(self, weight) &&
           tg_shape_count(&info->shape) * tg_max(info->split.parts, 1) != tg_shape_count(plain_shape(info));
}

/* Leaves the new value among the graph's results, where a rewrite follows it. */
static tg_status prepare_output(builder *self, int32_t index) {
    tg_graph *graph = self->graph;
    const int32_t value = self->network->outputs.items[index];
    const char *name = self->network->values.items[value].name;
    const meaning *what = &self->outputs[index];
    const tg_value_info *info = weight_info(self, what->index);
    const bool is_whole = self->is_whole[what->index];
    bring(self, value, info->stage);
    tg_value x = tg_cast(graph, tg_permuted_settle(graph, self->lowering.values[value].tensor), TG_F32);
    const tg_value destination =
        what->role == WEIGHT ? stored_weight(self, what->index)
                             : find_slot(self, what, is_whole ? tg_graph_shape(graph, x) : plain_shape(info));
    TG_TRY(graph->status);
    const tg_shape *wanted =
        is_whole && what->role == WEIGHT ? plain_shape(info) : tg_graph_shape(graph, destination);
    if (!tg_shape_equal(tg_graph_shape(graph, x), wanted))
        return tg_fail(TG_INVALID, "output '%s' must have the shape %s", name, tg_shape_text(wanted).text);
    if (what->role == WEIGHT && is_whole) x = tg_part_of(graph, x, info);
    if (what->role == WEIGHT && !is_whole && !is_sharded(self, what->index))
        x = clear_part_padding(graph, x, info);
    if (what->role == WEIGHT && info->is_packed && !is_sharded(self, what->index))
        x = is_whole ? tg_pack(graph, x, info->packing.order, info->packing.panel)
                     : clear_padding(graph, x, &info->packing);
    /* Another assignment might overwrite it first. */
    if (tg_graph_info(graph, tg_graph_storage(graph, x))->role != TG_ROLE_COMPUTED) x = tg_snapshot(graph, x);
    if (self->compiler->out->scales_dynamically)
        x = tg_where(graph, self->stages[info->stage].skips, destination, x);
    const bool gathers = what->role == WEIGHT && is_sharded(self, what->index);
    self->assignments[self->assignment_count++] =
        (assignment){destination, gathers ? self->weights[what->index].weight : TG_NO_VALUE};
    tg_graph_add_result(graph, name, x);
    return graph->status;
}

static void prepare_node(tg_graph *graph, tg_node *node, void *context) {
    const builder *self = context;
    const bool is_new = node->output_count > 0 && node->outputs[0] >= self->first_value;
    const tg_value prepared =
        is_new && node->op->prepare ? node->op->prepare(graph, node, self->compiler->target) : TG_NO_VALUE;
    tg_keep_or_replace(graph, node, prepared);
}

/* Each follows the last reader of what it overwrites, so that no new value waits for the other weights'. */
static tg_status add_assignments(builder *self) {
    tg_graph *graph = self->graph;
    const int32_t count = self->assignment_count;
    graph->results.count -= count;
    graph->phase = TG_PHASE_UPDATE;
    tg_update_order order;
    TG_TRY(tg_update_order_begin(self->compiler, &order));
    /* A new value's own readers need not be waited for, and the assignment may then fuse with its producer.
     */
    for (int32_t n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n]->output_count; i++)
            order.last_use[graph->nodes.items[n]->outputs[i]] = n;
    for (int32_t i = 0; i < count; i++) {
        const assignment *next = &self->assignments[i];
        const tg_value x = graph->results.items[graph->results.count + i].value;
        const int32_t begin = graph->nodes.count;
        graph->stage = tg_graph_info(graph, next->destination)->stage;
        tg_assign(graph, x, next->destination);
        if (next->gathered != TG_NO_VALUE) tg_all_gather_into(graph, next->destination, next->gathered);
        tg_update_order_note(&order, begin, next->destination, tg_graph_storage(graph, x));
    }
    return tg_update_order_finish(&order);
}

/* An output's nodes follow its producer, for the same reason. */
static tg_status prepare_outputs_of(builder *self, int32_t node) {
    const tg_network *network = self->network;
    for (int32_t i = 0; i < network->outputs.count; i++) {
        const tg_network_value *output = &network->values.items[network->outputs.items[i]];
        if ((output->origin == TG_FROM_NODE ? output->producer : TG_NONE) == node)
            TG_TRY(prepare_output(self, i));
    }
    return TG_OK;
}

static tg_status build(builder *self, const tg_value *rates) {
    tg_graph *graph = self->graph;
    const tg_network *network = self->network;
    TG_TRY(parse_names(self));
    TG_TRY(choose_layouts(self));
    for (int32_t w = 0; w < self->weight_count; w++) self->is_whole[w] |= has_padded_shards(self, w);
    graph->layer = "optimizer";
    graph->phase = TG_PHASE_UPDATE;
    TG_TRY(add_settings(self, rates));
    graph->stage = weight_info(self, 0)->stage;
    TG_TRY(prepare_outputs_of(self, TG_NONE));
    for (int32_t n = 0; n < network->nodes.count; n++) {
        const tg_network_node *node = &network->nodes.items[n];
        TG_TRY(lower_node(self, node));
        bool gives_output = false;
        for (int32_t i = 0; i < node->output_count; i++)
            gives_output |=
                node->outputs[i] != TG_ABSENT && network->values.items[node->outputs[i]].is_output;
        if (gives_output) TG_TRY(prepare_outputs_of(self, n));
    }
    TG_TRY(tg_graph_rewrite(graph, prepare_node, self));
    return add_assignments(self);
}

tg_status tg_add_update_network(tg_compiler *compiler, const tg_trained_weight *weights, int32_t count,
                                const tg_value *rates) {
    const tg_model *model = compiler->out->form.network;
    const tg_network *network = model->network;
    tg_heap *heap = &compiler->heap;
    if (model->weights.count > 0)
        return tg_fail(TG_INVALID, "%s has weights; an update network keeps its state in slots", model->name);
    builder self = {compiler,
                    compiler->graph,
                    network,
                    weights,
                    count,
                    .inputs = TG_HEAP_NEW(heap, meaning, network->values.count),
                    .outputs = TG_HEAP_NEW(heap, meaning, network->outputs.count),
                    .at_home = TG_HEAP_NEW(heap, tg_lowered, network->values.count),
                    .is_whole = TG_HEAP_NEW(heap, bool, count),
                    .shards = tg_compiler_table(compiler, count),
                    .stages = TG_HEAP_NEW(heap, stage_settings, compiler->out->stage_count),
                    .slots = TG_HEAP_NEW(heap, slot, network->inputs.count + network->outputs.count),
                    .assignments = TG_HEAP_NEW(heap, assignment, network->outputs.count),
                    .first_value = compiler->graph->values.count};
    if (!self.inputs || !self.outputs || !self.at_home || !self.is_whole || !self.shards || !self.stages ||
        !self.slots || !self.assignments)
        return TG_NO_MEMORY;
    const tg_build what = {.mode = TG_MODE_INFERENCE};
    tg_status status = tg_lowering_init(&self.lowering, network, &what, compiler->graph);
    if (status == TG_OK) status = build(&self, rates);
    tg_lowering_release(&self.lowering);
    return tg_explain(status, "%s", model->name);
}
