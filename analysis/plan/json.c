/* A plan as JSON, and as a file of costs. docs/planning.md lists the keys. Times are in milliseconds.
 *
 * Each function here gives NULL if memory runs out or a name is not UTF-8, and json_pack passes that on. */
#include <jansson.h>

#include "analysis/plan/plan.h"
#include "base/file.h"
#include "base/json.h"
#include "compiler/layout.h"
#include "scheduler/pipeline/schedule.h"

enum { PLAN_VERSION = 1, SCALING_DOUBLINGS = 9, DIGITS = 9 };

typedef json_t *(*describer)(const tg_plan *plan, int32_t index);

static json_t *joined(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) == 0) return object;
    json_decref(object);
    return NULL;
}

static json_t *list_of(const tg_plan *plan, describer describe, int32_t first, int32_t count) {
    json_t *array = json_array();
    for (int32_t i = first; i < first + count; i++) array = tg_json_append(array, describe(plan, i));
    return array;
}

static json_t *integers(const int64_t *values, int32_t count) {
    json_t *array = json_array();
    for (int32_t i = 0; i < count; i++) array = tg_json_append(array, json_integer(values[i]));
    return array;
}

static json_t *describe_time(const tg_plan_time *time) {
    return json_pack("{s:f, s:f, s:f, s:f, s:f, s:f}", "compute", 1e3 * time->compute, "exchange",
                     1e3 * time->exchange, "sync", 1e3 * time->sync, "link", 1e3 * time->link, "host",
                     1e3 * time->host, "bubble", 1e3 * time->bubble);
}

static json_t *describe_cost(const char *name, const tg_stage_cost *cost) {
    return json_pack("{s:s, s:f, s:f, s:f, s:f, s:f, s:f}", "name", name, "forward", 1e3 * cost->forward,
                     "input_gradient", 1e3 * cost->input_gradient, "weight_gradient",
                     1e3 * cost->weight_gradient, "link", 1e3 * cost->link, "activation", cost->activation,
                     "kept", cost->kept);
}

static json_t *layer_name(const tg_plan *plan, int32_t layer) {
    return json_string(plan->layers[layer].name);
}

static json_t *layer_cost(const tg_plan *plan, int32_t layer) {
    return describe_cost(plan->layers[layer].name, &plan->layers[layer].cost);
}

static json_t *stage_cost(const tg_plan *plan, int32_t stage) {
    return describe_cost(plan->layers[plan->stages[stage].first_layer].name, &plan->stages[stage].cost);
}

static json_t *describe_stage(const tg_plan *plan, int32_t index) {
    const tg_plan_stage *stage = &plan->stages[index];
    return json_pack("{s:i, s:o, s:i, s:o}", "device", stage->device, "layers",
                     list_of(plan, layer_name, stage->first_layer, stage->layer_count), "stashes",
                     stage->stash_count, "cost", stage_cost(plan, index));
}

static json_t *describe_layer(const tg_plan *plan, int32_t index) {
    const tg_plan_layer *layer = &plan->layers[index];
    return json_pack("{s:s, s:i, s:f, s:f, s:I, s:I, s:I, s:o}", "name", layer->name, "stage", layer->stage,
                     "ms", 1e3 * layer->seconds, "flops", layer->flops, "weight_bytes",
                     (json_int_t)layer->weight_bytes, "stash_bytes", (json_int_t)layer->cost.activation,
                     "exchange_bytes", (json_int_t)layer->exchange_bytes, "cost", layer_cost(plan, index));
}

static json_t *describe_moment(const tg_plan *plan, int32_t index) {
    const tg_plan_moment *moment = &plan->moments[index];
    return json_pack("{s:i, s:s, s:s, s:s, s:I, s:I}", "device", moment->device, "layer", moment->layer,
                     "step", moment->name, "phase", moment->phase, "device_bytes",
                     (json_int_t)moment->device_bytes, "tile_bytes", (json_int_t)moment->tile_bytes);
}

static json_t *describe_buffers(const tg_peak_buffers *buffers) {
    json_t *array = json_array();
    for (const tg_plan_buffer *buffer = buffers->items; buffer != TG_END(*buffers); buffer++)
        array = tg_json_append(
            array, json_pack("{s:s, s:s, s:i, s:b, s:I, s:I}", "layer", buffer->layer, "name", buffer->name,
                             "copies", buffer->copies, "always_live", buffer->is_always_live, "device_bytes",
                             (json_int_t)buffer->device_bytes, "tile_bytes", (json_int_t)buffer->tile_bytes));
    return array;
}

static json_t *describe_device(const tg_plan *plan, int32_t index) {
    const tg_plan_device *device = &plan->devices[index];
    json_t *peak =
        device->peak ? describe_moment(plan, (int32_t)(device->peak - plan->moments)) : json_null();
    return json_pack(
        "{s:i, s:I, s:I, s:I, s:I, s:I, s:I, s:o, s:o, s:o}", "fullest_tile", device->fullest_tile,
        "tile_bytes_max", (json_int_t)device->tile_bytes_max, "tile_bytes_mean",
        (json_int_t)device->tile_bytes_mean, "tile_bytes_min", (json_int_t)device->tile_bytes_min,
        "always_live_bytes", (json_int_t)device->always_live_bytes, "peak_bytes",
        (json_int_t)device->peak_bytes, "exchange_bytes", (json_int_t)device->exchange_bytes, "time_ms",
        describe_time(&device->time), "peak", peak, "largest", describe_buffers(&plan->peak_buffers[index]));
}

static json_t *describe_tiles(const tg_plan *plan, int32_t index) {
    const tg_plan_device *device = &plan->devices[index];
    return json_pack("{s:o, s:o}", "bytes", integers(device->tile_bytes, plan->summary.tile_count),
                     "always_live_bytes", integers(device->tile_always_live_bytes, plan->summary.tile_count));
}

static json_t *describe_remedy(const tg_plan *plan, int32_t index) {
    const tg_plan_remedy *remedy = &plan->remedies.items[index];
    return json_pack("{s:s, s:I, s:i, s:i, s:s, s:b, s:s?, s:I, s:o}", "flags", remedy->flags, "micro_batch",
                     (json_int_t)remedy->micro_batch, "accumulate", remedy->accumulate, "devices",
                     remedy->devices, "precision", tg_dtype_name(remedy->precision), "recompute",
                     remedy->recompute, "schedule", remedy->schedule, "tile_bytes_max",
                     (json_int_t)remedy->tile_bytes_max, "changes",
                     tg_layout_describe(remedy->layout, &plan->asked));
}

static json_t *describe_scaling(const tg_plan *plan, int32_t doublings) {
    double seconds = tg_plan_scaled_seconds(plan, 1 << doublings);
    return json_pack("{s:i, s:f, s:f, s:b}", "replicas", 1 << doublings, "step_ms", 1e3 * seconds,
                     "efficiency", tg_plan_scaled_seconds(plan, 1) / seconds, "modelled", true);
}

/* Scripts that search the text for a key find these first. */
static json_t *describe_summary(const tg_plan_summary *summary) {
    json_t *verdict = json_pack("{s:i, s:b, s:I, s:I, s:I, s:f, s:o}", "version", PLAN_VERSION, "fits",
                                summary->fits, "tile_bytes_max", (json_int_t)summary->tile_bytes_max,
                                "tile_bytes_limit", (json_int_t)summary->tile_bytes_limit, "exchange_bytes",
                                (json_int_t)summary->exchange_bytes, "predicted_step_ms",
                                1e3 * summary->step_seconds, "time_ms", describe_time(&summary->time));
    json_t *layout =
        json_pack("{s:s, s:i, s:i, s:I, s:i, s:i, s:i}", "target", summary->target, "tile_count",
                  summary->tile_count, "device_count", summary->device_count, "micro_batch",
                  (json_int_t)summary->micro_batch, "accumulate", summary->micro_batch_count, "replicas",
                  summary->replica_count, "tensor_parallel", summary->tensor_parallel);
    json_t *sizes =
        json_pack("{s:I, s:i, s:I, s:I, s:I, s:I, s:f}", "code_bytes", (json_int_t)summary->code_bytes,
                  "fullest_device", summary->fullest_device, "process_bytes",
                  (json_int_t)summary->process_bytes, "process_bytes_limit",
                  (json_int_t)summary->process_bytes_limit, "link_bytes", (json_int_t)summary->link_bytes,
                  "host_bytes", (json_int_t)summary->host_bytes, "flops", summary->flops);
    sizes = tg_json_with(sizes, "offload_bytes", json_integer(summary->offload_bytes));
    json_t *offloaded = json_pack("{s:I, s:I}", "large_memory_bytes", (json_int_t)summary->large_memory_bytes,
                                  "large_memory_bytes_limit", (json_int_t)summary->large_memory_bytes_limit);
    json_t *object = joined(joined(joined(verdict, layout), sizes), offloaded);
    if (!summary->is_host) return object;
    return joined(object, json_pack("{s:i, s:f}", "workers", summary->worker_count, "calibrated_share",
                                    summary->calibrated_share));
}

static json_t *describe_plan(const tg_plan *plan, bool with_memory) {
    const tg_plan_summary *summary = &plan->summary;
    json_t *object = joined(describe_summary(summary),
                            json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "layout",
                                      tg_layout_describe(summary->layout, NULL), "remedies",
                                      list_of(plan, describe_remedy, 0, plan->remedies.count), "stages",
                                      list_of(plan, describe_stage, 0, summary->stage_count), "devices",
                                      list_of(plan, describe_device, 0, summary->device_count), "layers",
                                      list_of(plan, describe_layer, 0, summary->layer_count), "scaling",
                                      list_of(plan, describe_scaling, 0, SCALING_DOUBLINGS)));
    if (!with_memory) return object;
    return joined(object,
                  json_pack("{s:o, s:o}", "tiles", list_of(plan, describe_tiles, 0, summary->device_count),
                            "moments", list_of(plan, describe_moment, 0, plan->moment_count)));
}

static tg_status fail_to_describe(void) {
    return tg_fail(TG_FAILED, "cannot write the plan as JSON: a name is not UTF-8, or memory ran out");
}

tg_status tg_plan_to_json(const tg_plan *plan, bool with_memory, char **out_text) {
    TG_REQUIRE(plan);
    TG_REQUIRE(out_text);
    json_auto_t *object = describe_plan(plan, with_memory);
    *out_text = json_dumps(object, JSON_REAL_PRECISION(DIGITS));
    return *out_text ? TG_OK : fail_to_describe();
}

static tg_status write_json(FILE *file, void *object) {
    json_dumpf(object, file, JSON_INDENT(1) | JSON_REAL_PRECISION(DIGITS));
    fputc('\n', file);
    return TG_OK;
}

tg_status tg_plan_write_costs(const tg_plan *plan, bool per_layer, const char *path) {
    TG_REQUIRE(plan);
    TG_REQUIRE(path);
    json_auto_t *object =
        json_pack("{s:i, s:o}", "version", TG_COSTS_VERSION, per_layer ? "layers" : "stages",
                  per_layer ? list_of(plan, layer_cost, 0, plan->summary.layer_count)
                            : list_of(plan, stage_cost, 0, plan->summary.stage_count));
    return object ? tg_file_replace(path, write_json, object) : fail_to_describe();
}
