/* profile.json, which the page reads too, and costs.json; docs/profiling.md describes them. jansson passes a
 * NULL upward, so a failure anywhere gives NULL at the top. */
#include <math.h>

#include "analysis/profile/scenario.h"
#include "base/json.h"
#include "compiler/layout.h"
#include "scheduler/pipeline/schedule.h"

/* More pieces of work than this are left to trace.json. */
enum { MOST_SHOWN_EVENTS = 40000 };

static const char *const part_keys[TG_PART_COUNT] = {"compute_ms", "exchange_ms", "transfer_ms",
                                                     "data_ms",    "host_ms",     "waiting_ms"};

static json_t *milliseconds(double seconds) {
    return json_real(1e3 * seconds);
}

static json_t *set_times(json_t *object, const tg_times *times) {
    static const char *const keys[TG_BAR_KINDS] = {"forward_ms", "input_gradient_ms", "weight_gradient_ms",
                                                   NULL,         "recompute_ms",      "update_ms"};
    for (int kind = 0; kind < TG_BAR_KINDS; kind++)
        if (keys[kind]) object = tg_json_with(object, keys[kind], milliseconds(times->seconds[kind]));
    return object;
}

static json_t *list_findings(const tg_profile *profile) {
    json_t *list = json_array();
    for (int32_t i = 0; i < profile->findings.count; i++) {
        const tg_finding *found = &profile->findings.items[i];
        list = tg_json_append(
            list,
            json_pack("{s:s, s:s, s:s, s:s, s:f, s:f, s:b, s:o}", "kind", found->kind, "title", found->title,
                      "detail", found->detail, "flags", found->flags, "cost_ms", found->cost_ms, "saving",
                      found->saving, "measured", found->is_measured, "changes",
                      found->layout ? tg_layout_describe(found->layout, &profile->layout) : json_null()));
    }
    return list;
}

static json_t *list_devices(const tg_profile *profile) {
    json_t *list = json_array();
    for (int32_t t = 0; t < profile->track_count; t++) {
        json_t *device = json_pack("{s:i, s:i, s:i, s:i}", "replica",
                                   t / profile->shape.devices / profile->tensor_parallel, "member",
                                   t / profile->shape.devices % profile->tensor_parallel, "device",
                                   t % profile->shape.devices, "rank",
                                   tg_profile_is_measured(profile) ? profile->recording.rank_of_track[t] : 0);
        for (int part = 0; part < TG_PART_COUNT; part++)
            device = tg_json_with(device, part_keys[part], milliseconds(profile->parts[t].seconds[part]));
        list = tg_json_append(list, device);
    }
    return list;
}

static json_t *list_stages(const tg_profile *profile) {
    json_t *list = json_array();
    for (int32_t s = 0; s < profile->shape.stages; s++) {
        const tg_profile_stage *stage = &profile->stages[s];
        tg_times times = tg_profile_stage_times(profile, s);
        list = tg_json_append(list, set_times(json_pack("{s:i, s:s}", "device", stage->device, "first_layer",
                                                        profile->layers[stage->first_layer].name),
                                              &times));
    }
    return list;
}

static json_t *list_layers(const tg_profile *profile) {
    json_t *list = json_array();
    for (int32_t l = 0; l < profile->layer_count; l++) {
        const tg_profile_layer *layer = &profile->layers[l];
        double seconds = tg_times_total(&layer->times) * profile->shape.micro_batches +
                         layer->times.seconds[TG_BAR_UPDATE];
        double rate = layer->core_seconds > 0 ? layer->flops / layer->core_seconds : 0;
        json_t *entry =
            json_pack("{s:s, s:i, s:o, s:f, s:f, s:f}", "name", layer->name, "stage", layer->stage, "step_ms",
                      milliseconds(seconds), "gflops", rate / 1e9, "peak_share",
                      rate > 0 ? rate / profile->peak_flops : 0, "stash_bytes", layer->activation);
        list = tg_json_append(list, set_times(entry, &layer->times));
    }
    return list;
}

static json_t *list_tracks(const tg_chart *chart, double origin) {
    json_t *tracks = json_array();
    const tg_bar *bar = chart->bars;
    for (int32_t t = 0; t < chart->track_count; t++) {
        json_t *bars = json_array();
        for (; bar < chart->bars + chart->bar_count && bar->track == t; bar++)
            bars = tg_json_append(bars,
                                  json_pack("[s#, i, i, o, o, i]", &TG_BAR_LETTERS[bar->kind], 1, bar->stage,
                                            bar->micro_batch, milliseconds(bar->start - origin),
                                            milliseconds(bar->end - origin), bar->is_critical));
        tracks = tg_json_append(tracks, bars);
    }
    return tracks;
}

static json_t *add_timeline(json_t *list, const char *name, const tg_chart *chart, double origin) {
    if (!chart->bars) return list;
    return tg_json_append(list, json_pack("{s:s, s:o, s:f, s:o}", "name", name, "step_ms",
                                          milliseconds(chart->seconds), "idle_share", chart->idle_share,
                                          "tracks", list_tracks(chart, origin)));
}

static double median_step_begin(const tg_recording *recording) {
    return recording->ranks[0].steps[recording->median_step].at[TG_MARK_BEGIN];
}

static json_t *list_timelines(const tg_profile *profile) {
    const tg_recording *recording = &profile->recording;
    json_t *list = json_array();
    if (tg_profile_is_measured(profile))
        list = add_timeline(list, "measured", &recording->charts[recording->median_step],
                            median_step_begin(recording));
    return add_timeline(add_timeline(list, "simulated", &profile->simulated, 0), "target", &profile->modelled,
                        0);
}

static json_t *describe_work(const tg_profile *profile, const tg_traced *traced) {
    const tg_trace_event *event = &traced->event;
    const tg_activity *activity = &profile->activities[event->tag.instruction];
    double origin = median_step_begin(&profile->recording);
    return json_pack("[s#, i, s, o, o, i]", &TG_BAR_LETTERS[activity->kind], 1, activity->layer,
                     activity->name, milliseconds(event->begin - origin), milliseconds(event->end - origin),
                     traced->track);
}

/* What each worker did in the median step. */
static json_t *list_workers(const tg_profile *profile) {
    const tg_recording *recording = &profile->recording;
    const tg_traced *first = recording->events;
    const tg_traced *end = first + recording->event_count;
    while (first < end && first->step < recording->median_step) first++;
    while (first < end && end[-1].step > recording->median_step) end--;
    json_t *list = json_array();
    for (int32_t rank = 0; rank < recording->rank_count && end - first <= MOST_SHOWN_EVENTS; rank++)
        for (int32_t worker = 0; worker < recording->ranks[rank].worker_count; worker++) {
            json_t *work = json_array();
            for (const tg_traced *traced = first; traced < end; traced++)
                if (traced->rank == rank && traced->worker == worker && !traced->event.is_sleep)
                    work = tg_json_append(work, describe_work(profile, traced));
            list = tg_json_append(list,
                                  json_pack("{s:i, s:i, s:o}", "rank", rank, "worker", worker, "work", work));
        }
    return list;
}

static json_t *describe_recording(const tg_profile *profile) {
    const tg_recording *recording = &profile->recording;
    if (!tg_profile_is_measured(profile)) return json_null();
    const tg_step_marks *steps = recording->ranks[0].steps;
    json_t *lengths = json_array();
    for (int32_t s = 0; s < recording->step_count; s++)
        lengths = tg_json_append(lengths, milliseconds(recording->charts[s].seconds));
    return json_pack(
        "{s:I, s:I, s:o, s:i, s:i, s:b, s:b, s:f, s:f, s:f, s:o}", "first_step", (json_int_t)steps->number,
        "median_step", (json_int_t)steps[recording->median_step].number, "steps_ms", lengths, "ranks",
        recording->rank_count, "worker_count", recording->worker_count, "own_workers",
        recording->has_own_workers, "crowded", recording->is_crowded, "worker_busy_share",
        recording->worker_busy_share, "steals", (double)recording->steal_count / recording->step_count,
        "sleeps", (double)recording->sleep_count / recording->step_count, "workers", list_workers(profile));
}

static json_t *describe_memory(const tg_profile_memory *memory, int32_t tile_count) {
    json_t *bytes = json_array();
    json_t *loads = json_array();
    json_t *live = json_array();
    json_t *tensors = json_array();
    for (int32_t tile = 0; tile < tile_count; tile++) {
        bytes = tg_json_append(bytes, json_integer(memory->tile_bytes[tile]));
        loads = tg_json_append(loads, milliseconds(memory->tile_seconds[tile]));
    }
    for (const tg_plan_moment *at = memory->live; at < memory->live + memory->live_count; at++)
        live = tg_json_append(live, json_pack("[I, I, s, s]", (json_int_t)at->tile_bytes,
                                              (json_int_t)at->device_bytes, at->layer, at->phase));
    for (const tg_plan_buffer *at = memory->peak.items; at != TG_END(memory->peak); at++)
        tensors = tg_json_append(tensors,
                                 json_pack("{s:s, s:s, s:i, s:I, s:I}", "name", at->name, "layer", at->layer,
                                           "copies", at->copies, "tile_bytes", (json_int_t)at->tile_bytes,
                                           "device_bytes", (json_int_t)at->device_bytes));
    return json_pack("{s:I, s:o, s:o, s:i, s:o, s:o}", "offloaded_bytes", (json_int_t)memory->offloaded_bytes,
                     "tile_bytes", bytes, "tile_load_ms", loads, "fullest_tile", memory->fullest_tile, "live",
                     live, "peak_tensors", tensors);
}

static json_t *describe_target(const tg_profile *profile) {
    if (!profile->memory) return json_null();
    json_t *devices = json_array();
    for (int32_t d = 0; d < profile->shape.devices; d++)
        devices = tg_json_append(devices, describe_memory(&profile->memory[d], profile->target.tile_count));
    return json_pack("{s:s, s:b, s:I, s:i, s:I, s:b, s:f, s:o}", "name", profile->target_name,
                     "tensors_in_large_memory", profile->target.tensors_in_large_memory, "large_memory_bytes",
                     (json_int_t)profile->target.large_memory_bytes, "tiles", profile->target.tile_count,
                     "tile_bytes_limit", (json_int_t)profile->target.tile_bytes, "fits", profile->fits,
                     "peak_gflops", profile->peak_flops / 1e9, "devices", devices);
}

static json_t *describe_occupancy(const tg_profile *profile) {
    json_t *devices = json_array();
    const double *point = profile->occupancy;
    for (int32_t d = 0; d < profile->shape.devices; d++) {
        json_t *points = json_array();
        for (int p = 0; p < TG_OCCUPANCY_POINTS; p++) points = tg_json_append(points, json_real(*point++));
        devices = tg_json_append(devices, points);
    }
    return json_pack("{s:s, s:o, s:o}", "unit", profile->memory ? "bytes" : "micro-batches", "step_ms",
                     milliseconds(profile->simulated.seconds), "devices", devices);
}

static json_t *per_second(const tg_profile *profile, double amount) {
    return amount > 0 && profile->step_seconds > 0 ? json_real(amount / profile->step_seconds) : json_null();
}

static json_t *with_rates(json_t *document, const tg_profile *profile) {
    double rows = (double)profile->replica_count / profile->tensor_parallel * profile->shape.micro_batches *
                  (double)profile->micro_batch;
    double peak = profile->peak_flops * profile->lane_count;
    document = tg_json_with(document, "rows_per_second", per_second(profile, rows));
    document = tg_json_with(document, "tokens_per_second",
                            per_second(profile, rows * (double)profile->tokens_per_row));
    return tg_json_with(document, "peak_share", per_second(profile, peak > 0 ? profile->flops / peak : 0));
}

json_t *tg_profile_document(const tg_profile *profile) {
    const tg_schedule_shape *shape = &profile->shape;
    json_t *layout = json_pack("{s:s, s:i, s:i, s:i, s:i, s:I, s:b, s:b}", "schedule", profile->schedule_name,
                               "replicas", profile->replica_count / profile->tensor_parallel, "devices",
                               shape->devices, "stages", shape->stages, "micro_batches", shape->micro_batches,
                               "micro_batch", (json_int_t)profile->micro_batch, "training", profile->trains,
                               "recompute", profile->recomputes);
    layout = tg_json_with(layout, "tensor_parallel", json_integer(profile->tensor_parallel));
    json_t *document = json_pack(
        "{s:i, s:s?, s:b, s:o, s:f, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "version", TG_PROFILE_VERSION,
        "model", profile->model, "measured", tg_profile_is_measured(profile), "step_ms",
        milliseconds(profile->step_seconds), "idle_share", tg_profile_idle_share(profile), "layout", layout,
        "findings", list_findings(profile), "devices", list_devices(profile), "stages", list_stages(profile),
        "layers", list_layers(profile), "timelines", list_timelines(profile), "recording",
        describe_recording(profile), "target", describe_target(profile));
    document = tg_json_with(document, "advised", json_boolean(profile->is_advised));
    return tg_json_with(with_rates(document, profile), "occupancy", describe_occupancy(profile));
}

json_t *tg_profile_costs(const tg_profile *profile) {
    json_t *list = json_array();
    for (int32_t l = 0; l < profile->layer_count; l++) {
        const tg_profile_layer *layer = &profile->layers[l];
        const double *seconds = layer->times.seconds;
        json_t *entry =
            json_pack("{s:o, s:o, s:o, s:o, s:f, s:f}", "forward", milliseconds(seconds[TG_BAR_FORWARD]),
                      "input_gradient", milliseconds(seconds[TG_BAR_INPUT_GRADIENT]), "weight_gradient",
                      milliseconds(seconds[TG_BAR_WEIGHT_GRADIENT]), "link", milliseconds(layer->link),
                      "activation", layer->activation, "kept", fmin(layer->kept, 1));
        if (profile->has_layers)
            entry = tg_json_with(entry, "name", json_string(layer->name[0] ? layer->name : "unnamed"));
        if (profile->has_layers && l + 1 < profile->layer_count && !layer[1].can_start_stage)
            entry = tg_json_with(entry, "cut", json_false());
        list = tg_json_append(list, entry);
    }
    return json_pack("{s:i, s:s, s:b, s:o}", "version", TG_COSTS_VERSION, "unit", "ms", "measured",
                     tg_profile_is_measured(profile), profile->has_layers ? "layers" : "stages", list);
}
