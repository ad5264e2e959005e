/* The three ways to make a profile, and what it tells. */
#include "analysis/profile/profile.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "analysis/profile/findings.h"
#include "compiler/layout.h"
#include "runtime/executor/executor.h"
#include "scheduler/pipeline/schedule.h"

const char *tg_profile_text(tg_profile *profile, const char *text) {
    char *copy = tg_heap_format(&profile->heap, "%s", text ? text : "");
    if (!copy) return NULL;
    json_t *as_json = json_string(copy);
    for (unsigned char *at = (unsigned char *)copy; *at; at++)
        if (*at < ' ' || *at == 0x7f || (*at > 0x7f && !as_json)) *at = '?';
    json_decref(as_json);
    return copy;
}

/* Without a schedule there are no findings. */
static tg_status conclude(tg_profile *profile, const tg_schedule *schedule, const tg_plan *plan,
                          const tg_request *request) {
    profile->is_advised = schedule != NULL;
    if (schedule) TG_TRY(tg_profile_find(profile, schedule, plan, request));
    TG_TRY(tg_profile_summarize(profile));
    json_t *document = tg_profile_document(profile);
    profile->json = document ? json_dumps(document, JSON_COMPACT | JSON_REAL_PRECISION(8)) : NULL;
    json_decref(document);
    return profile->json ? TG_OK : tg_fail_no_memory();
}

TG_DEFINE_OWNED(tg_profile)

static tg_status find_peak(tg_profile *profile, const tg_plan *plan, const tg_options *options) {
    const tg_target *target = &profile->target;
    /* A plan's layers are those of one replica, and of one member of its tensor-parallel groups. */
    double pipelines = profile->replica_count;
    for (int32_t l = 0; l < profile->layer_count; l++) profile->flops += pipelines * profile->layers[l].flops;
    profile->lane_count = tg_profile_is_measured(profile) ? profile->recording.worker_count
                          : target->is_host ? (double)plan->summary.worker_count * plan->options.nodes
                                            : pipelines * profile->shape.devices * target->lane_count;
    if (target->is_host || tg_profile_is_measured(profile))
        return tg_measure_peak_flops(plan->compiled->isa, &profile->peak_flops);
    profile->peak_flops =
        target->clock_hz * (options->precision == TG_F32 ? target->f32_flops : target->f16_flops);
    return TG_OK;
}

/* A recording's costs take the place of the plan's, whose chart is kept if it is of another machine. */
static tg_status analyze(tg_profile *profile, const tg_schedule *schedule, const tg_plan *plan,
                         const tg_request *request) {
    if (tg_profile_is_measured(profile)) {
        if (!profile->target.is_host) TG_TRY(tg_scenario_chart(profile, schedule, &profile->modelled));
        TG_TRY(tg_profile_measure(profile));
    }
    TG_TRY(find_peak(profile, plan, &request->options));
    TG_TRY(tg_scenario_chart(profile, schedule, &profile->simulated));
    TG_TRY(tg_profile_follow_plan(profile, plan));
    return conclude(profile, schedule, plan, request);
}

/* The executor, unless NULL, has a recording. */
static tg_status fill_from_plan(tg_profile *profile, const tg_model *model, const tg_plan *plan,
                                const tg_request *request, const tg_executor *executor) {
    if (!(profile->model = tg_profile_text(profile, model->name))) return TG_NO_MEMORY;
    TG_TRY(tg_profile_outline(profile, plan, &request->options));
    TG_TRY(tg_profile_take_plan(profile, plan));
    if (executor) TG_TRY(tg_profile_collect(profile, executor));
    return analyze(profile, plan->workload.schedule, plan, request);
}

tg_status tg_profile_from_model(tg_model *model, const tg_options *options, const tg_dataset *sample,
                                const tg_plan_options *plan_options, tg_profile **out_profile) {
    TG_REQUIRE(out_profile);
    *out_profile = NULL;
    tg_request request;
    TG_OWNED(tg_plan) plan = NULL;
    TG_TRY(tg_request_for_model(model, options, sample, &request));
    TG_TRY(tg_plan_create(model, options, sample, plan_options, &plan));
    tg_layout_write(&plan->compiled->layout, &request.options);
    TG_OWNED(tg_profile) profile = TG_NEW(tg_profile, 1);
    TG_TRY(profile ? fill_from_plan(profile, model, plan, &request, NULL) : TG_NO_MEMORY);
    return TG_HAND_OVER(profile, out_profile);
}

static void stop_recording(tg_executor *executor) {
    tg_executor_record(executor, NULL);
    tg_recorder_destroy(executor->recorder);
    executor->recorder = NULL;
}

tg_status tg_executor_start_profile(tg_executor *executor, const tg_profile_options *options) {
    TG_TRY(tg_executor_check(executor, __func__));
    tg_executable *executable = executor->selected;
    TG_TRY(tg_executor_activate(executor, executable));
    stop_recording(executor);
    int64_t task_count = executable->compiled->program.instructions.count * executable->copies;
    TG_TRY(tg_recorder_create(options, tg_engine_worker_count(executable->engine), task_count,
                              &executor->recorder));
    tg_executor_record(executor, executable);
    return TG_OK;
}

/* The times are measured, so the plan need not be calibrated. */
static tg_status fill_from_executor(tg_profile *profile, const tg_executor *executor) {
    tg_plan_options options;
    tg_plan_options_init(&options);
    options.nodes = tg_ranks_count(executor->state.devices.mesh.ranks);
    options.remedy_seconds = options.calibration_seconds = 0;
    tg_request request;
    tg_dataset *sample = NULL;
    TG_OWNED(tg_plan) plan = NULL;
    tg_status status = tg_executor_request(executor, &executor->recorded->settings, &request, &sample);
    if (status == TG_OK) tg_layout_write(&executor->recorded->compiled->layout, &request.options);
    if (status == TG_OK)
        status = tg_plan_from_compilation(&request, executor->recorded->compiled, &options, &plan);
    if (status == TG_OK)
        status = fill_from_plan(profile, executor->recorded->settings.model, plan, &request, executor);
    tg_dataset_destroy(sample);
    return status;
}

tg_status tg_executor_finish_profile(tg_executor *executor, tg_profile **out_profile) {
    TG_TRY(tg_executor_check(executor, __func__));
    TG_REQUIRE(out_profile);
    *out_profile = NULL;
    if (!executor->recorder)
        return tg_fail(TG_INVALID, "nothing is being recorded; call tg_executor_start_profile first");
    TG_OWNED(tg_profile) profile = TG_NEW(tg_profile, 1);
    tg_status status = profile ? fill_from_executor(profile, executor) : TG_NO_MEMORY;
    stop_recording(executor);
    return status == TG_OK ? TG_HAND_OVER(profile, out_profile) : status;
}

static tg_status take_layer(tg_profile *profile, int32_t index, const char *name, const tg_stage_cost *cost) {
    tg_times times = {{cost->forward / 1e3, cost->input_gradient / 1e3, cost->weight_gradient / 1e3}};
    tg_profile_layer *layer = &profile->layers[index];
    *layer = (tg_profile_layer){tg_profile_text(profile, name), .times = times, .link = cost->link / 1e3,
                                .activation = cost->activation, .kept = cost->kept};
    return layer->name ? TG_OK : TG_NO_MEMORY;
}

static tg_status take_stages(tg_profile *profile, const tg_schedule *schedule,
                             const tg_schedule_options *options) {
    tg_stage_cost *costs = TG_HEAP_NEW(&profile->heap, tg_stage_cost, profile->shape.stages);
    if (!costs) return TG_NO_MEMORY;
    TG_TRY(tg_stage_costs_resolve(options, profile->shape.stages, schedule->stage_device, costs));
    for (int32_t s = 0; s < profile->shape.stages; s++) {
        TG_TRY(take_layer(profile, s, NULL, &costs[s]));
        profile->layers[s].stage = profile->stages[s].first_layer = s;
    }
    return TG_OK;
}

static tg_status take_layers(tg_profile *profile, const tg_costs *layers) {
    const tg_stage_cost *costs = tg_costs_entries(layers, NULL);
    TG_OWNED(tg_costs) stages = NULL;
    TG_TRY(tg_costs_cut(layers, profile->shape.stages, &stages));
    for (int32_t l = 0, stage = 0; l < profile->layer_count; l++) {
        const char *name = tg_costs_name(layers, l);
        const char *next = tg_costs_name(stages, stage + 1);
        if (l > 0 && next && strcmp(name, next) == 0) profile->stages[++stage].first_layer = l;
        TG_TRY(take_layer(profile, l, name, &costs[l]));
        profile->layers[l].stage = stage;
        profile->layers[l].can_start_stage = l > 0 && tg_costs_allow_cut(layers, l - 1);
    }
    return TG_OK;
}

/* Offloads and reloads take none of a device's time, and have no bars. */
static tg_status chart_timeline(tg_profile *profile, const tg_schedule *schedule,
                                const tg_schedule_options *options) {
    TG_OWNED(tg_timeline) timeline = NULL;
    TG_TRY(tg_schedule_simulate(schedule, options, &timeline));
    tg_chart *chart = &profile->simulated;
    *chart = (tg_chart){TG_HEAP_NEW(&profile->heap, tg_bar, schedule->actions.count), 0,
                        profile->shape.devices, timeline->makespan / 1e3, timeline->makespan_bubble_rate};
    if (!chart->bars) return TG_NO_MEMORY;
    for (int32_t i = 0; i < schedule->actions.count; i++) {
        tg_action action = schedule->actions.items[i];
        int32_t device = schedule->device[i];
        int32_t place = i - schedule->first[device];
        if (tg_is_copy(action.kind)) continue;
        chart->bars[chart->bar_count++] = (tg_bar){(tg_bar_kind)action.kind,
                                                   device,
                                                   action.stage,
                                                   action.micro_batch,
                                                   timeline->start[device][place] / 1e3,
                                                   timeline->end[device][place] / 1e3,
                                                   .opens_pair = tg_runs_as_pair(schedule, options, i)};
    }
    TG_TRY(tg_chart_connect(chart, &profile->shape));
    return tg_profile_follow_timeline(profile, schedule, timeline);
}

static void divide_simulated(tg_profile *profile) {
    const tg_chart *chart = &profile->simulated;
    profile->step_seconds = chart->seconds;
    for (int32_t t = 0; t < profile->track_count; t++)
        profile->parts[t].seconds[TG_PART_WAITING] = chart->seconds;
    for (const tg_bar *bar = chart->bars; bar < chart->bars + chart->bar_count; bar++) {
        double *seconds = profile->parts[bar->track].seconds;
        seconds[TG_PART_COMPUTE] += bar->end - bar->start;
        seconds[TG_PART_WAITING] = fmax(chart->seconds - seconds[TG_PART_COMPUTE], 0);
    }
}

tg_status tg_profile_from_schedule(const char *name, const tg_schedule *schedule,
                                   const tg_schedule_options *options, const tg_costs *layers,
                                   tg_profile **out_profile) {
    TG_REQUIRE(name);
    TG_REQUIRE(schedule);
    TG_REQUIRE(out_profile);
    *out_profile = NULL;
    TG_OWNED(tg_profile) profile = TG_NEW(tg_profile, 1);
    if (!profile) return TG_NO_MEMORY;
    tg_schedule_options own;
    TG_TRY(tg_schedule_options_read(options, &own));
    tg_schedule_shape shape = tg_schedule_get_shape(schedule);
    *profile = (tg_profile){.shape = shape,
                            .replica_count = 1,
                            .tensor_parallel = 1,
                            .trains = true,
                            .layer_count = shape.stages,
                            .has_layers = tg_costs_are_per_layer(layers),
                            .track_count = shape.devices,
                            .fits = true};
    if (profile->has_layers) tg_costs_entries(layers, &profile->layer_count);
    profile->schedule_name = tg_profile_text(profile, name);
    profile->layers = TG_HEAP_NEW(&profile->heap, tg_profile_layer, profile->layer_count);
    profile->stages = TG_HEAP_NEW(&profile->heap, tg_profile_stage, shape.stages);
    profile->parts = TG_HEAP_NEW(&profile->heap, tg_step_parts, shape.devices);
    if (!profile->schedule_name || !profile->layers || !profile->stages || !profile->parts)
        return TG_NO_MEMORY;
    for (int32_t s = 0; s < shape.stages; s++)
        profile->stages[s].device = tg_schedule_stage_device(schedule, s);
    TG_TRY(profile->has_layers ? take_layers(profile, layers) : take_stages(profile, schedule, &own));
    TG_OWNED(tg_costs) stages = NULL;
    if (profile->has_layers && !own.stage_costs) {
        TG_TRY(tg_costs_cut(layers, shape.stages, &stages));
        own.stage_costs = tg_costs_entries(stages, &own.stage_cost_count);
    }
    TG_TRY(chart_timeline(profile, schedule, &own));
    divide_simulated(profile);
    /* A finding is a flag of train's, simulated as train would run. */
    TG_TRY(
        conclude(profile, tg_schedule_can_train(schedule) && own.overlap == 0 ? schedule : NULL, NULL, NULL));
    return TG_HAND_OVER(profile, out_profile);
}

void tg_profile_destroy(tg_profile *profile) {
    if (!profile) return;
    free(profile->json);
    tg_free(profile->findings.items);
    tg_heap_release(&profile->heap);
    tg_free(profile);
}

const tg_finding *tg_profile_finding(const tg_profile *profile, int32_t index) {
    return profile && index >= 0 && index < profile->findings.count ? &profile->findings.items[index] : NULL;
}

const char *tg_profile_summary(const tg_profile *profile) {
    return profile ? profile->summary : NULL;
}

const char *tg_profile_json(const tg_profile *profile) {
    return profile ? profile->json : NULL;
}
