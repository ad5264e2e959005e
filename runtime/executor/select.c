/* Changing what later calls run: the model, the options and the optimiser. */
#include <string.h>

#include "base/check.h"
#include "base/sized.h"
#include "runtime/executor/executor.h"
#include "tegula/update.h"

static bool has_same_groups(const tg_optimizer *a, const tg_optimizer *b) {
    bool same = a->group_count == b->group_count && !a->group_max_weight_norms == !b->group_max_weight_norms;
    for (int32_t g = 0; same && g < a->group_count; g++)
        same = strcmp(a->groups[g].patterns, b->groups[g].patterns) == 0;
    return same;
}

/* A schedule may do this at every step, so it allocates nothing. */
static void take_values(tg_optimizer *own, tg_optimizer given) {
    for (int32_t g = 0; g < own->group_count; g++) {
        tg_parameter_group group = given.groups[g];
        group.patterns = own->groups[g].patterns;
        ((tg_parameter_group *)own->groups)[g] = group;
        if (own->group_max_weight_norms)
            ((double *)own->group_max_weight_norms)[g] = given.group_max_weight_norms[g];
    }
    given.groups = own->groups;
    given.group_max_weight_norms = own->group_max_weight_norms;
    *own = given;
}

static void commit(tg_executor *executor, tg_executable *executable, const tg_settings *wanted) {
    tg_state *state = &executor->state;
    const tg_compilation *compiled = executable->compiled;
    if (compiled->mode == TG_MODE_TRAINING) {
        double fixed_scale = wanted->options.loss_scale > 0 ? wanted->options.loss_scale : 1;
        tg_state_scale_loss(state, compiled->scales_dynamically ? 0 : fixed_scale);
        if (!executor->trains) tg_progress_count_passes(&state->progress, -state->passes);
        executor->trains = true;
    }
    tg_optimizer_state *earlier = state->optimizer;
    state->optimizer = tg_optimizer_state_retain(wanted->optimizer_state);
    tg_optimizer_state_release(earlier);
    executable->settings.options.optimizer_state = wanted->options.optimizer_state;
    if (tg_bindings_claim_slots(&executable->bindings)) state->progress.updates = 0;
    if (executable != executor->selected) executor->feeder_step = TG_NONE;
    executor->selected = executable;
}

static tg_status select_settings(tg_executor *executor, const tg_settings *wanted, const tg_dataset *sample) {
    tg_optimizer optimizer = *wanted->options.optimizer;
    bool trains = wanted->options.mode == TG_MODE_TRAINING;
    bool regroups = trains && !has_same_groups(&executor->optimizer, &optimizer);
    tg_heap group_heap = {0};
    tg_executable *executable = NULL;
    tg_status status = regroups ? tg_check_groups(wanted->model, &wanted->options) : TG_OK;
    if (status == TG_OK && regroups) status = tg_optimizer_copy_groups(&optimizer, &group_heap);
    if (status == TG_OK) status = tg_executor_find(executor, wanted, sample, &executable);
    /* A new program may not fit beside the state, which must be known before anything changes. */
    if (status == TG_OK && executor->is_attached && !executable->buffers)
        status = tg_executor_activate(executor, executable);
    if (status == TG_OK && trains) {
        if (optimizer.update) tg_model_retain(optimizer.update);
        tg_model_destroy(executor->optimizer.update);
    }
    if (status == TG_OK && regroups) {
        TG_SWAP(tg_heap, group_heap, executor->group_heap);
        executor->optimizer = optimizer;
        executor->groups_version++;
    }
    if (status == TG_OK && trains) take_values(&executor->optimizer, optimizer);
    if (status == TG_OK) commit(executor, executable, wanted);
    tg_heap_release(&group_heap);
    return status == TG_OK && !executor->is_attached ? tg_executor_trim_cache(executor) : status;
}

tg_status tg_executor_select_request(tg_executor *executor, tg_model *model, const tg_request *request) {
    if (request->options.mode == TG_MODE_TRAINING) TG_TRY(tg_model_check_trainable(model));
    tg_settings wanted = {model, request->options, request->options.optimizer_state, .build = request->build,
                          .source = request->source};
    tg_options *options = &wanted.options;
    if (!wanted.optimizer_state) wanted.optimizer_state = executor->state.optimizer;
    options->machine = &executor->state.machine;
    if (options->micro_batch == 0) options->micro_batch = TG_WHOLE_ARRAYS;
    if (options->mode == TG_MODE_INFERENCE) options->head_count = 0;
    tg_array *samples = NULL;
    TG_TRY(tg_samples_of_dataset(request->sample, &samples, &wanted.sample_count));
    wanted.samples = samples;
    tg_status status = select_settings(executor, &wanted, request->sample);
    tg_free(samples);
    return status;
}

tg_status tg_executor_select(tg_executor *executor, tg_model *model, const tg_options *options,
                             const tg_dataset *sample) {
    TG_TRY(tg_executor_check(executor, __func__));
    const tg_options *present = tg_executor_options(executor);
    tg_options own;
    tg_options_init(&own);
    if (options) TG_TRY(tg_sized_read(options, &own, "tg_options_init"));
    own.machine = present->machine;
    own.replicas = present->replicas;
    own.devices = present->devices;
    own.tensor_parallel = present->tensor_parallel;
    own.seed = present->seed;
    own.cached_programs = present->cached_programs;
    tg_request request;
    TG_TRY(tg_request_for_model(model, &own, sample, &request));
    return tg_executor_select_request(executor, model, &request);
}

tg_status tg_executor_set_optimizer(tg_executor *executor, const tg_optimizer *optimizer) {
    TG_TRY(tg_executor_check_training(executor, __func__));
    tg_optimizer own;
    TG_TRY(tg_optimizer_read(optimizer, &own));
    tg_settings wanted = executor->selected->settings;
    wanted.options.optimizer = &own;
    const tg_executable *earlier = executor->selected;
    bool is_recorded = executor->recorded == earlier;
    TG_TRY(select_settings(executor, &wanted, NULL));
    if (is_recorded && executor->selected != earlier) tg_executor_record(executor, executor->selected);
    return TG_OK;
}

tg_status tg_executor_set_scalars(tg_executor *executor, const float *scalars, int32_t count) {
    TG_TRY(tg_executor_check(executor, __func__));
    TG_TRY(tg_check_count("scalars", count, 0, scalars ? INT32_MAX : 0));
    executor->scalars.count = 0;
    for (int32_t i = 0; i < count; i++) TG_TRY(TG_PUSH(executor->scalars, scalars[i]));
    return TG_OK;
}
