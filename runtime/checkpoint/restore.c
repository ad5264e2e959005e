/* From a checkpoint to an executor, under any layout. */
#include <inttypes.h>
#include <string.h>

#include "frontend/network/network.h"
#include "runtime/checkpoint/file.h"
#include "runtime/executor/identity.h"

/* The file's pages count as the process's until they are dropped. That takes a walk over all of the file's,
 * so small tensors share one. */
typedef struct reader {
    const tg_checkpoint *checkpoint;
    int64_t held_bytes;
} reader;

static void finish_reading(reader *self, const tg_array *array) {
    enum { MOST_HELD_BYTES = 4 << 20 };
    self->held_bytes += tg_shape_bytes(&array->shape, array->type);
    if (self->held_bytes < MOST_HELD_BYTES) return;
    tg_contents_drop_pages(&self->checkpoint->contents);
    self->held_bytes = 0;
}

static void compare_array(const tg_array *array, const tg_shape *shape, tg_message *differences) {
    if (!tg_shape_equal(&array->shape, shape))
        tg_message_add(differences, "; ", "'%s' was %s, and is %s", array->name,
                       tg_shape_text(&array->shape).text, tg_shape_text(shape).text);
    else if (array->type != TG_F32 || (uintptr_t)array->data % sizeof(float) != 0)
        tg_message_add(differences, "; ", "'%s' is not stored as aligned f32", array->name);
}

/* Version 1 has an export's weights as its exporter merged them. One that is now apart is under the name of
 * the one that stood for it, and one that was put back is not there: that gives NULL. */
static const char *saved_name(const tg_checkpoint *checkpoint, const tg_model *model, const char *name) {
    const tg_network_value *value = &model->network->values.items[tg_network_find(model->network, name)];
    if (!checkpoint->is_first_version || !value->is_restored || tg_checkpoint_weight(checkpoint, name))
        return name;
    return tg_checkpoint_weight(checkpoint, value->copy_of) ? value->copy_of : NULL;
}

static json_t *parameter_of(const tg_checkpoint *checkpoint, const char *name) {
    return json_object_get(json_object_get(checkpoint->root, "parameters"), name);
}

/* The names of the weight's slots in turn, and then NULL. */
static const char *slot_at(const tg_checkpoint *checkpoint, const char *name, size_t index) {
    return json_string_value(json_array_get(json_object_get(parameter_of(checkpoint, name), "slots"), index));
}

bool tg_checkpoint_shows_frozen(const tg_checkpoint *checkpoint, const tg_model *model, const char *name) {
    if (!checkpoint || !model || !name || !tg_model_find_weight(model, name)) return false;
    name = saved_name(checkpoint, model, name);
    return tg_checkpoint_weight(checkpoint, name) && !parameter_of(checkpoint, name) &&
           json_object_size(json_object_get(checkpoint->root, "parameters")) > 0;
}

tg_status tg_checkpoint_prepare_model(const tg_checkpoint *checkpoint, tg_model *model) {
    TG_REQUIRE(checkpoint);
    TG_REQUIRE(model);
    for (int32_t v = 0; v < model->network->values.count; v++) {
        const tg_network_value *value = &model->network->values.items[v];
        if (value->stored)
            TG_TRY(tg_model_untie(model, v, tg_checkpoint_weight(checkpoint, value->name)));
        else if (tg_model_could_adopt(model, v) && tg_checkpoint_weight(checkpoint, value->name))
            TG_TRY(tg_model_adopt(model, v, !parameter_of(checkpoint, value->name)));
    }
    return TG_OK;
}

static tg_status check_weights(const tg_checkpoint *checkpoint, const tg_model *model) {
    const bool has_any_shapes = checkpoint->record.optimizer.kind == TG_OPTIMIZER_NETWORK;
    tg_message differences = {""};
    for (int32_t w = 0; w < model->weights.count; w++) {
        const tg_weight *weight = model->weights.items[w];
        const char *name = saved_name(checkpoint, model, weight->name);
        const tg_array *array = tg_checkpoint_find(checkpoint, NULL, name);
        if (name && !array) tg_message_add(&differences, "; ", "'%s' is new", name);
        if (array) compare_array(array, &weight->shape, &differences);
        for (size_t s = 0;
             array && tg_shape_equal(&array->shape, &weight->shape) && slot_at(checkpoint, name, s); s++) {
            const tg_array *slot = tg_checkpoint_find(checkpoint, slot_at(checkpoint, name, s), name);
            if (slot)
                compare_array(slot, has_any_shapes ? &slot->shape : &weight->shape, &differences);
            else
                tg_message_add(&differences, "; ", "'%s' lacks its slot '%s'", name,
                               slot_at(checkpoint, name, s));
        }
    }
    for (int32_t i = 0; i < checkpoint->contents.entries.count; i++) {
        const char *name = checkpoint->contents.entries.items[i].array.name;
        if (!tg_is_checkpoint_name(name) && !tg_model_find_weight(model, name))
            tg_message_add(&differences, "; ", "'%s' is gone", name);
    }
    if (!differences.text[0]) return TG_OK;
    return tg_fail(TG_INVALID,
                   "it is of another model than %s: %.600s%s. Give the same model, or another checkpoint",
                   model->name, differences.text, strlen(differences.text) > 600 ? "..." : "");
}

tg_status tg_checkpoint_restore_model(const tg_checkpoint *checkpoint, tg_model *model) {
    TG_TRY(check_weights(checkpoint, model));
    for (int32_t w = 0; w < model->weights.count; w++)
        TG_TRY(tg_model_materialize(model, model->weights.items[w]));
    const char *const keys[] = {TG_METADATA_CLASSES, TG_METADATA_COLUMNS, TG_METADATA_BYTE_RANGE};
    for (int i = 0; i < TG_COUNT_OF(keys); i++) {
        const char *value = tg_checkpoint_metadata(checkpoint, keys[i]);
        if (value) TG_TRY(tg_model_set_metadata(model, keys[i], value));
    }
    reader file = {checkpoint, 0};
    for (int32_t w = 0; w < model->weights.count; w++) {
        tg_weight *weight = model->weights.items[w];
        const char *name = saved_name(checkpoint, model, weight->name);
        const tg_array *saved = name ? tg_checkpoint_find(checkpoint, NULL, name) : weight->given;
        TG_TRY(tg_array_to_f32(weight->name, saved, weight->variable->data));
        finish_reading(&file, saved);
        tg_variable_mark_written(weight->variable);
    }
    return TG_OK;
}

/* A slot that the saved run did not have starts as zeros. */
static tg_status restore_parameter(reader *file, tg_executor *executor, const tg_weight *weight) {
    const tg_checkpoint *checkpoint = file->checkpoint;
    tg_optimizer_state *optimizer = executor->state.optimizer;
    tg_parameter *parameter = tg_parameter_find(optimizer, weight->variable);
    if (parameter) tg_parameter_reset(parameter);
    const char *name = saved_name(checkpoint, executor->selected->settings.model, weight->name);
    const json_t *steps = json_object_get(parameter_of(checkpoint, name), "steps");
    if (!steps) return TG_OK;
    TG_TRY(tg_optimizer_state_set_steps(optimizer, weight->variable, json_integer_value(steps)));
    for (size_t s = 0; slot_at(checkpoint, name, s); s++) {
        tg_variable *slot = NULL;
        const char *slot_name = slot_at(checkpoint, name, s);
        const tg_array *saved = tg_checkpoint_find(checkpoint, slot_name, name);
        TG_TRY(tg_optimizer_state_shaped_slot(optimizer, weight->variable, slot_name, &saved->shape, &slot));
        TG_TRY(tg_variable_set(slot, saved->data));
        finish_reading(file, saved);
    }
    tg_parameter_find(optimizer, weight->variable)->rule_slots =
        tg_optimizer_rule_of(checkpoint->record.optimizer.kind)->slots;
    return TG_OK;
}

static bool scales_alike(const tg_options *a, const tg_options *b) {
    return a->loss_scale == b->loss_scale && tg_has_f16_gradients(a) == tg_has_f16_gradients(b);
}

/* So that the next checkpoint knows the data even if none has been given since. */
static tg_status keep_data_identity(const tg_checkpoint *checkpoint, tg_executor *executor) {
    json_t *data = json_object_get(checkpoint->root, "data");
    if (executor->data || !json_is_object(data)) return TG_OK;
    tg_free(executor->data_identity);
    executor->data_identity = tg_json_finish(json_incref(data));
    return executor->data_identity ? TG_OK : TG_NO_MEMORY;
}

/* A run that has trained keeps its optimiser in the record, whatever mode it was in when it was saved. */
tg_status tg_checkpoint_restore_run(const tg_checkpoint *checkpoint, tg_executor *executor) {
    const tg_executable *selected = executor->selected;
    const tg_record *record = &checkpoint->record;
    tg_mode mode = selected->compiled->mode;
    bool has_trained =
        record->options.mode == TG_MODE_TRAINING || record->optimizer.kind != TG_OPTIMIZER_NONE;
    if (executor->trains ? !has_trained : mode != record->options.mode) return TG_OK;
    TG_TRY(keep_data_identity(checkpoint, executor));
    tg_progress progress = record->progress;
    int64_t rows = json_integer_value(json_object_get(json_object_get(checkpoint->root, "data"), "rows"));
    int64_t step_rows = has_trained && rows > 0 ? record->rows_per_step : 0;
    /* In another mode the rows of a training step are not known until there is training data. */
    if (mode == TG_MODE_TRAINING && step_rows > 0) {
        progress.data_steps =
            tg_place_in_data(progress.data_steps, rows, step_rows, tg_executor_rows_per_step(executor));
        step_rows = tg_executor_rows_per_step(executor);
    }
    if (!scales_alike(&record->options, &selected->settings.options)) {
        progress.loss_scale = executor->state.progress.loss_scale;
        progress.steps_at_scale = 0;
    }
    TG_TRY(tg_executor_set_progress(executor, &progress));
    executor->data_step_rows = step_rows;
    executor->shuffles_by_table = record->shuffles_by_table;
    if (!has_trained) return TG_OK;
    if (!executor->trains) {
        executor->trains = true;
        tg_optimizer_init(&executor->optimizer, record->optimizer.kind);
        if (tg_has_f16_gradients(&record->options) && record->options.loss_scale == 0)
            executor->state.dynamic = record->progress;
    }
    const tg_model *model = selected->settings.model;
    reader file = {checkpoint, 0};
    for (int32_t w = 0; w < model->weights.count; w++)
        TG_TRY(restore_parameter(&file, executor, model->weights.items[w]));
    tg_bindings_claim_slots(&selected->bindings);
    if (executor->is_attached && selected->compiled->form.slots)
        tg_state_count_slots(&executor->state, TG_INTO_TENSOR);
    return TG_OK;
}

static tg_status restore(const tg_checkpoint *checkpoint, tg_executor *executor) {
    tg_optimizer_kind saved = checkpoint->record.optimizer.kind;
    tg_optimizer_kind own = executor->optimizer.kind;
    tg_model *model = executor->selected->settings.model;
    TG_TRY(check_weights(checkpoint, model));
    if (saved != TG_OPTIMIZER_NONE && own != TG_OPTIMIZER_NONE && !tg_optimizers_share_slots(saved, own))
        return tg_fail(
            TG_INVALID,
            "it holds the state of the optimiser %s; use that, or start from its weights with --load or "
            "tg_model_load",
            tg_optimizer_names[saved]);
    tg_ranks *ranks = executor->state.devices.mesh.ranks;
    TG_TRY(tg_ranks_compare(ranks, "the checkpoint", tg_checkpoint_metadata(checkpoint, TG_KEY_CHECKSUM)));
    const bool is_lazy = tg_executor_outgrows_host(executor);
    TG_TRY(is_lazy ? tg_model_load_lazily(model, checkpoint->path)
                   : tg_checkpoint_restore_model(checkpoint, model));
    /* That makes room for the file's pages of the largest tensor. */
    if (is_lazy && executor->active) tg_engine_drop_idle_pages(executor->active->engine);
    TG_TRY(tg_executor_upload(executor));
    TG_TRY(tg_checkpoint_restore_run(checkpoint, executor));
    return executor->active ? tg_engine_touch_pages(executor->active->engine) : TG_OK;
}

tg_status tg_checkpoint_restore(const tg_checkpoint *checkpoint, tg_executor *executor) {
    TG_TRY(tg_executor_check(executor, __func__));
    TG_REQUIRE(checkpoint);
    return tg_explain(restore(checkpoint, executor), "checkpoint %s", checkpoint->path);
}

static tg_message differences_in(const char *part, json_t *before, json_t *now) {
    tg_message differences = {""};
    before = json_object_get(before, part);
    now = json_object_get(now, part);
    if (!json_is_null(before) && !json_is_null(now))
        tg_json_differences(json_is_object(now) ? "" : part, before, now, &differences);
    return differences;
}

/* A copy of a record's arithmetic, without the target's figures that only predict. */
static json_t *decisive_part(const json_t *record) {
    json_t *arithmetic = json_deep_copy(json_object_get(record, "arithmetic"));
    tg_target_keep_decisive(json_object_get(arithmetic, "target"));
    return tg_json_with(json_object(), "arithmetic", arithmetic);
}

static tg_status compare(json_t *before, json_t *now) {
    static const struct {
        const char *part, *what;
    } fixed[] = {{"model", "another model"}, {"loss", "another loss"}, {"data", "other data"}};
    for (int i = 0; i < TG_COUNT_OF(fixed); i++) {
        tg_message differences = differences_in(fixed[i].part, before, now);
        if (differences.text[0])
            return tg_fail(TG_INVALID,
                           "it was trained with %s: %s. Give the same %s, or start a new run from its "
                           "weights with --load",
                           fixed[i].what, differences.text, fixed[i].part);
    }
    tg_message differences = differences_in("optimizer", before, now);
    if (differences.text[0])
        tg_log(TG_LOG_NOTICE, "the optimiser differs from the checkpoint's: %s", differences.text);
    json_auto_t *decisive_before = decisive_part(before);
    json_auto_t *decisive_now = decisive_part(now);
    if (!decisive_before || !decisive_now) return tg_fail_no_memory();
    differences = differences_in("arithmetic", decisive_before, decisive_now);
    if (differences.text[0])
        tg_log(TG_LOG_NOTICE, "the layout differs from the checkpoint's, so the bits will too: %.300s%s",
               differences.text, strlen(differences.text) > 300 ? "..." : "");
    return TG_OK;
}

/* Taking merges apart has changed the wiring since version 1 summed it, so such a model is known by its
 * weights and by the operators that compute. */
static void excuse_rewiring(const tg_checkpoint *checkpoint, const tg_network *network, json_t *now) {
    bool is_rewired = false;
    for (const tg_network_value *value = network->values.items; value != TG_END(network->values); value++)
        is_rewired |= value->is_restored || value->copy_of || value->stored;
    if (!checkpoint->is_first_version || !is_rewired) return;
    json_t *before = json_object_get(checkpoint->root, "model");
    json_t *model = json_object_get(now, "model");
    json_object_set(model, TG_IDENTITY_CHECKSUM, json_object_get(before, TG_IDENTITY_CHECKSUM));
    json_t *counts = json_object_get(model, TG_IDENTITY_COUNTS);
    const char *const movers[] = {"Identity", "Transpose", "Expand"};
    for (int i = 0; i < TG_COUNT_OF(movers); i++) {
        json_object_del(counts, movers[i]);
        json_object_set(counts, movers[i],
                        json_object_get(json_object_get(before, TG_IDENTITY_COUNTS), movers[i]));
    }
}

tg_status tg_checkpoint_compare(const tg_checkpoint *checkpoint, tg_executor *executor) {
    TG_TRY(tg_executor_check(executor, __func__));
    TG_REQUIRE(checkpoint);
    TG_TRY(tg_executor_identify(executor));
    json_t *now = tg_record_write(executor, executor->selected);
    if (!now) return tg_fail_no_memory();
    excuse_rewiring(checkpoint, executor->selected->settings.model->network, now);
    tg_status status = compare(checkpoint->root, now);
    json_decref(now);
    return tg_explain(status, "checkpoint %s", checkpoint->path);
}
