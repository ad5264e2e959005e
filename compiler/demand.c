/* What the layers ask of memory, counted on the tensors before any is mapped. That takes a small part of the
 * time of compiling, and is often enough to tell that a layout cannot fit. */
#include <math.h>
#include <string.h>

#include "compiler/stash.h"
#include "scheduler/pipeline/schedule.h"

typedef struct stage_demand {
    int32_t first_layer, layer_count;
    int32_t layer; /* of the cluster before */
    bool recomputes;
    double weight_bytes, state_bytes, stash_bytes, working_bytes;
} stage_demand;

typedef struct counter {
    tg_compiler *compiler;
    stage_demand *stages;
    int32_t *layer_of; /* by tensor: the layer that first touches it */
    int32_t *last_cluster;
    bool *is_stashed;
} counter;

/* A shared layer's name occurs once for each use, so this takes the next in the direction of the pass. */
static int32_t follow_layer(const counter *self, const tg_node *node) {
    stage_demand *stage = &self->stages[node->stage];
    const tg_layer_cost *layers = self->compiler->out->layers.items;
    int32_t step = node->phase <= TG_PHASE_FORWARD ? 1 : stage->layer_count - 1;
    for (int32_t tried = 0, l = stage->layer; tried < stage->layer_count; tried++) {
        if (strcmp(layers[stage->first_layer + l].name, node->layer) == 0) {
            stage->layer = l;
            break;
        }
        l = (l + step) % stage->layer_count;
    }
    return stage->first_layer + stage->layer;
}

/* Returns the bytes that it adds to what the cluster works on. */
static double count_value(counter *self, int32_t cluster, const tg_node *node, int32_t layer,
                          tg_value value) {
    const tg_compiler *compiler = self->compiler;
    int32_t index = value == TG_NO_VALUE ? TG_NONE : tg_tensor_of(compiler, value);
    if (index == TG_NONE || self->last_cluster[index] == cluster) return 0;
    const tg_value_info *info = tg_graph_info(compiler->graph, tg_graph_storage(compiler->graph, value));
    const tg_tensor *tensor = &compiler->program->tensors.items[index];
    double bytes = (double)tg_tensor_bytes(tensor);
    bool is_new = self->last_cluster[index] == TG_NONE;
    if (is_new) self->layer_of[index] = layer;
    self->last_cluster[index] = cluster;
    tg_layer_demand *demand = &compiler->out->layers.items[self->layer_of[index]].demand;
    stage_demand *stage = &self->stages[info->stage];

    if (is_new && info->role == TG_ROLE_PARAMETER) {
        demand->parameters += (double)tg_shape_count(&tensor->shape);
        demand->trained_bytes += bytes;
    }
    if (is_new && info->role == TG_ROLE_BUFFER) demand->frozen_bytes += bytes;
    if (is_new && (info->role == TG_ROLE_PARAMETER || info->role == TG_ROLE_BUFFER)) {
        stage->weight_bytes += bytes;
        demand->largest_weight_bytes = fmax(demand->largest_weight_bytes, bytes);
    }
    if (is_new && info->role == TG_ROLE_STATE) stage->state_bytes += bytes;
    bool is_backward = node->phase == TG_PHASE_INPUT_GRADIENT || node->phase == TG_PHASE_WEIGHT_GRADIENT;
    if (is_backward && info->producer && info->producer->phase == TG_PHASE_FORWARD &&
        !self->is_stashed[index]) {
        self->is_stashed[index] = true;
        demand->stash_bytes += bytes;
        stage->stash_bytes += bytes;
    }
    return tensor->is_transient ? bytes : 0;
}

static void count_cluster(counter *self, int32_t index) {
    const tg_cluster *cluster = &self->compiler->clusters.items[index];
    const tg_node *first = cluster->nodes[0];
    int32_t layer = follow_layer(self, first);
    double bytes = 0;
    for (int32_t n = 0; n < cluster->node_count; n++) {
        const tg_node *node = cluster->nodes[n];
        for (int i = 0; i < node->input_count; i++)
            bytes += count_value(self, index, node, layer, node->inputs[i]);
        for (int i = 0; i < node->output_count; i++)
            bytes += count_value(self, index, node, layer, node->outputs[i]);
    }
    /* A transfer's two ends are on two devices, and an update may be made in pieces. */
    if (!first->op->tile || first->phase >= TG_PHASE_UPDATE) return;
    tg_layer_demand *demand = &self->compiler->out->layers.items[layer].demand;
    demand->working_bytes = fmax(demand->working_bytes, bytes);
    self->stages[first->stage].working_bytes = fmax(self->stages[first->stage].working_bytes, bytes);
}

/* How many micro-batches' stashes the stage surely holds at once. Those that only I reads are let go sooner,
 * and a searched schedule may yet give way to a leaner one. */
static double least_held(const tg_compiler *compiler, int32_t stage, bool recomputes) {
    const tg_options *options = compiler->options;
    const tg_schedule *schedule = compiler->out->schedule;
    if (recomputes || options->offload & TG_OFFLOAD_ACTIVATIONS) return 0;
    if (!schedule || strcmp(tg_schedule_name(options), "auto") == 0) return 1;
    return tg_stage_use_of(compiler, stage).is_split ? 1 : tg_schedule_stash_count(schedule, stage);
}

static tg_status bound_devices(const counter *self) {
    tg_compiler *compiler = self->compiler;
    const tg_options *options = compiler->options;
    tg_compilation *out = compiler->out;
    double *lasting = TG_HEAP_NEW(&compiler->heap, double, options->devices);
    double *stashed = TG_HEAP_NEW(&compiler->heap, double, options->devices);
    if (!lasting || !stashed) return TG_NO_MEMORY;
    double share = options->shard == TG_SHARD_WEIGHTS ? 1.0 / options->replicas : 1;
    for (int32_t s = 0; s < out->stage_count; s++) {
        const stage_demand *stage = &self->stages[s];
        int32_t device = out->stages[s].device;
        if (!(options->offload & TG_OFFLOAD_WEIGHTS)) lasting[device] += share * stage->weight_bytes;
        if (!(options->offload & (TG_OFFLOAD_WEIGHTS | TG_OFFLOAD_OPTIMIZER)))
            lasting[device] += share * stage->state_bytes;
        stashed[device] += least_held(compiler, s, stage->recomputes) * stage->stash_bytes;
    }
    for (int32_t s = 0; s < out->stage_count; s++) {
        int32_t device = out->stages[s].device;
        /* A very large stash may be streamed through the vertices that use it. */
        double working = options->offload & TG_OFFLOAD_ACTIVATIONS ? 0 : self->stages[s].working_bytes;
        out->least_device_bytes =
            fmax(out->least_device_bytes, lasting[device] + fmax(stashed[device], working));
    }
    return TG_OK;
}

tg_status tg_pass_demand(tg_compiler *compiler) {
    const tg_compilation *out = compiler->out;
    int32_t tensor_count = compiler->program->tensors.count;
    counter self = {compiler, TG_HEAP_NEW(&compiler->heap, stage_demand, out->stage_count),
                    tg_compiler_table(compiler, tensor_count), tg_compiler_table(compiler, tensor_count),
                    TG_HEAP_NEW(&compiler->heap, bool, tensor_count)};
    if (!self.stages || !self.layer_of || !self.last_cluster || !self.is_stashed) return TG_NO_MEMORY;
    for (int32_t l = out->layers.count - 1; l >= 0; l--) {
        self.stages[out->layers.items[l].stage].first_layer = l;
        self.stages[out->layers.items[l].stage].layer_count++;
        self.stages[out->layers.items[l].stage].recomputes |=
            out->layers.items[l].is_recomputed || tg_recomputes(compiler->options);
    }
    for (int32_t c = 0; c < compiler->clusters.count; c++) count_cluster(&self, c);
    TG_TRY(bound_devices(&self));
    const tg_request *request = compiler->request;
    return request->review ? request->review(request->reviewer, out) : TG_OK;
}
