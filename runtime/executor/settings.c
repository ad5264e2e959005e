#include "runtime/executor/settings.h"

#include <string.h>

#include "base/text.h"
#include "frontend/network/network.h"
#include "io/datasets/dataset.h"

static tg_status keep_options(tg_options *options, tg_heap *heap) {
    tg_head *heads = tg_heap_copy(heap, options->heads, (size_t)options->head_count * sizeof *heads);
    const char **names =
        tg_heap_copy(heap, options->gradients, (size_t)options->gradient_count * sizeof *names);
    if (!heads || !names) return TG_NO_MEMORY;
    options->heads = heads;
    options->gradients = names;
    for (int32_t h = 0; h < options->head_count; h++) {
        TG_TRY(tg_heap_keep_text(heap, &heads[h].output));
        TG_TRY(tg_heap_keep_text(heap, &heads[h].label));
    }
    for (int32_t i = 0; i < options->gradient_count; i++) TG_TRY(tg_heap_keep_text(heap, &names[i]));
    TG_TRY(tg_heap_keep_text(heap, &options->schedule));
    TG_TRY(tg_heap_keep_text(heap, &options->split));
    TG_TRY(tg_heap_keep_text(heap, &options->recompute_layers));
    TG_TRY(tg_heap_keep_text(heap, &options->offload_dir));
    return tg_heap_keep_text(heap, &options->costs);
}

/* An input that fixes a shape is read when compiling for inference on whole arrays. */
static bool is_read(const tg_settings *settings, const char *name) {
    const tg_network *network = settings->model->network;
    if (settings->options.mode != TG_MODE_INFERENCE || settings->options.micro_batch != TG_WHOLE_ARRAYS)
        return false;
    int32_t value = tg_network_find(network, name);
    if (network->inputs.count == 1 && strcmp(name, "x") == 0) value = network->inputs.items[0];
    return value != TG_ABSENT && network->values.items[value].is_static;
}

static tg_status keep_sample(const tg_settings *settings, tg_array *sample, tg_heap *heap) {
    TG_TRY(tg_heap_keep_text(heap, &sample->name));
    if (settings->options.micro_batch > 0 && sample->shape.rank > 0)
        sample->shape.size[0] = tg_min(sample->shape.size[0], settings->options.micro_batch);
    if (!is_read(settings, sample->name)) sample->data = NULL;
    if (!sample->data) return TG_OK;
    sample->data = tg_heap_copy(heap, sample->data, (size_t)tg_shape_bytes(&sample->shape, sample->type));
    return sample->data ? TG_OK : TG_NO_MEMORY;
}

tg_status tg_settings_keep(tg_settings *settings, tg_heap *heap) {
    bool *frozen = TG_HEAP_NEW(heap, bool, settings->model->weights.count);
    tg_array *samples =
        tg_heap_copy(heap, settings->samples, (size_t)settings->sample_count * sizeof *samples);
    if (!frozen || !samples) return TG_NO_MEMORY;
    for (int32_t w = 0; w < settings->model->weights.count; w++)
        frozen[w] = tg_settings_is_frozen(settings, w);
    settings->frozen = frozen;
    settings->weight_count = settings->model->weights.count;
    settings->samples = samples;
    for (int32_t i = 0; i < settings->sample_count; i++) TG_TRY(keep_sample(settings, &samples[i], heap));
    return keep_options(&settings->options, heap);
}

static bool options_equal(const tg_options *a, const tg_options *b) {
    bool same =
        a->mode == b->mode && a->entry_point == b->entry_point && a->micro_batch == b->micro_batch &&
        a->accumulate == b->accumulate && a->precision == b->precision &&
        a->matmul_precision == b->matmul_precision && a->chunks == b->chunks && a->memory == b->memory &&
        a->recompute == b->recompute && a->shuffle == b->shuffle && a->return_outputs == b->return_outputs &&
        a->training_mode == b->training_mode && a->overwrites_gradients == b->overwrites_gradients &&
        a->loss_scale == b->loss_scale && a->tensor_parallel == b->tensor_parallel && a->shard == b->shard &&
        a->offload == b->offload && a->fit == b->fit && a->weight_precision == b->weight_precision &&
        a->head_count == b->head_count && a->gradient_count == b->gradient_count &&
        tg_texts_equal(a->schedule, b->schedule) && tg_texts_equal(a->split, b->split) &&
        tg_texts_equal(a->recompute_layers, b->recompute_layers) && tg_texts_equal(a->costs, b->costs);
    for (int32_t h = 0; same && h < a->head_count; h++)
        same = a->heads[h].kind == b->heads[h].kind && a->heads[h].weight == b->heads[h].weight &&
               tg_texts_equal(a->heads[h].output, b->heads[h].output) &&
               tg_texts_equal(a->heads[h].label, b->heads[h].label);
    for (int32_t i = 0; same && i < a->gradient_count; i++)
        same = tg_texts_equal(a->gradients[i], b->gradients[i]);
    return same;
}

const tg_array *tg_arrays_find(const tg_array *arrays, int32_t count, const char *name) {
    for (int32_t i = 0; name && i < count; i++)
        if (tg_texts_equal(arrays[i].name, name)) return &arrays[i];
    return NULL;
}

bool tg_samples_agree(const tg_settings *settings, const tg_array *kept, const tg_array *given) {
    tg_shape shape = given->shape;
    if (settings->options.micro_batch > 0) shape.size[0] = kept->shape.size[0];
    if (!tg_shape_equal(&kept->shape, &shape)) return false;
    return !kept->data || (given->data && kept->type == given->type &&
                           memcmp(kept->data, given->data, (size_t)tg_shape_bytes(&shape, kept->type)) == 0);
}

bool tg_settings_equal(const tg_settings *kept, const tg_settings *wanted) {
    bool same = kept->model == wanted->model && kept->optimizer_state == wanted->optimizer_state &&
                kept->sample_count == wanted->sample_count && options_equal(&kept->options, &wanted->options);
    for (int32_t w = 0; same && kept->frozen != wanted->frozen && w < kept->model->weights.count; w++)
        same = tg_settings_is_frozen(kept, w) == tg_settings_is_frozen(wanted, w);
    for (int32_t i = 0; same && i < kept->sample_count; i++) {
        const tg_array *given = tg_arrays_find(wanted->samples, wanted->sample_count, kept->samples[i].name);
        same = given && tg_samples_agree(kept, &kept->samples[i], given);
    }
    return same;
}

tg_status tg_samples_to_dataset(const tg_array *samples, int32_t count, tg_dataset **out_dataset) {
    *out_dataset = NULL;
    tg_status status = count ? tg_dataset_create(out_dataset) : TG_OK;
    for (int32_t i = 0; i < count && status == TG_OK; i++) {
        void *zeros = NULL;
        status = samples[i].data ? tg_dataset_add_array(*out_dataset, &samples[i])
                                 : tg_dataset_add_zeros(*out_dataset, &samples[i], "the sample", &zeros);
    }
    if (status == TG_OK) return TG_OK;
    tg_dataset_destroy(*out_dataset);
    *out_dataset = NULL;
    return status;
}

tg_status tg_samples_of_dataset(const tg_dataset *dataset, tg_array **out_samples, int32_t *out_count) {
    *out_count = dataset ? tg_dataset_count(dataset) : 0;
    *out_samples = NULL;
    if (*out_count && !(*out_samples = TG_NEW(tg_array, *out_count))) return TG_NO_MEMORY;
    for (int32_t i = 0; i < *out_count; i++) (*out_samples)[i] = *tg_dataset_array(dataset, i);
    return TG_OK;
}
