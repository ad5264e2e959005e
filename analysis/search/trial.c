#include "analysis/search/trial.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

#include "analysis/search/savings.h"
#include "compiler/fit/auto_schedule.h"
#include "compiler/layout.h"
#include "scheduler/pipeline/schedule.h"

/* Until a recomputation has been planned, this share of the forward pass is taken to be run again. The last
 * product of a block is not. */
static const double LEAST_REPLAYED = 0.6;

bool tg_can_start_stage(const tg_compilation *compiled, int32_t layer) {
    const tg_layer_cost *layers = compiled->layers.items;
    const char *name = layers[layer].name;
    size_t length = strlen(name);
    json_auto_t *as_json = json_string(name);
    if (length == 0 || strchr(name, ',') || !as_json) return false;
    for (const tg_layer_cost *other = layers; other < layers + layer; other++)
        if (strncmp(other->name, name, length) == 0 &&
            (other->name[length] == '\0' || other->name[length] == '.'))
            return false;
    return true;
}

static tg_status take_outline(tg_trial *trial, const tg_compilation *compiled) {
    const tg_target *target = trial->request.target;
    int32_t count = compiled->layers.count;
    tg_chain_layer *layers = TG_HEAP_NEW(&trial->heap, tg_chain_layer, count);
    int32_t *first_layers = TG_HEAP_NEW(&trial->heap, int32_t, compiled->stage_count + 1);
    if (!layers || !first_layers) return TG_NO_MEMORY;
    for (int32_t l = count - 1; l >= 0; l--) {
        const tg_layer_cost *layer = &compiled->layers.items[l];
        const double *seconds = layer->seconds;
        layers[l] = (tg_chain_layer){
            .name = layer->name,
            .can_start_stage = tg_can_start_stage(compiled, l),
            .times = {seconds[TG_PHASE_FORWARD], seconds[TG_PHASE_INPUT_GRADIENT],
                      seconds[TG_PHASE_WEIGHT_GRADIENT], LEAST_REPLAYED * seconds[TG_PHASE_FORWARD], 0},
            .link = tg_cost_link_seconds(target, fmax(layer->cut_bytes, 0)),
            .cut_bytes = fmax(layer->cut_bytes, 0),
            .kept = layer->stash_bytes > 0 ? fmin(layer->kept_bytes / layer->stash_bytes, 1) : 1,
            .demand = layer->demand};
        TG_TRY(tg_heap_keep_text(&trial->heap, &layers[l].name));
        first_layers[layer->stage] = l;
    }
    trial->stage_count = compiled->stage_count;
    first_layers[compiled->stage_count] = count;
    trial->first_layers = first_layers;
    trial->chain = (tg_layer_chain){.layers = layers,
                                    .count = count,
                                    .trains = compiled->schedule != NULL,
                                    .slot_count = __builtin_popcount(compiled->form.slots),
                                    .target = target};
    trial->total = tg_chain_total(&trial->chain);
    trial->cuts_are_forced = compiled->cuts_are_forced;
    trial->least_bytes = compiled->least_device_bytes;
    return TG_OK;
}

static tg_status review(void *context, const tg_compilation *compiled) {
    tg_trial *trial = context;
    bool is_overfull = compiled->least_device_bytes > tg_device_bytes(&compiled->program.target);
    if (trial->extent == TG_STOP_IF_OVERFULL && !is_overfull) return TG_OK;
    TG_TRY(take_outline(trial, compiled));
    trial->outcome = TG_OUTLINED;
    return TG_STOPPED;
}

static tg_status may_go_on(void *context) {
    const tg_trial *trial = context;
    if (!trial->clock || trial->clock() < trial->last_moment) return TG_OK;
    return tg_fail(TG_STOPPED, "the search's time ran out");
}

tg_trial *tg_trial_create(const tg_request *request, const tg_layout *layout, tg_trial_extent extent) {
    TG_OWNED(tg_trial) trial = TG_NEW(tg_trial, 1);
    if (!trial) return NULL;
    trial->layout = *layout;
    trial->extent = extent;
    if (tg_layout_keep(&trial->layout, &trial->heap) != TG_OK) return NULL;
    if (request) trial->request = *request;
    tg_layout_write(&trial->layout, &trial->request.options);
    trial->request.review = extent == TG_STOP_NEVER ? NULL : review;
    trial->request.may_go_on = may_go_on;
    trial->request.reviewer = trial;
    tg_trial *made = trial;
    trial = NULL;
    return made;
}

void tg_trial_destroy(tg_trial *trial) {
    if (!trial) return;
    tg_compilation_destroy(trial->compiled);
    tg_heap_release(&trial->heap);
    tg_free(trial);
}

static tg_status note_refusal(tg_trial *trial, tg_status status) {
    if (status == TG_OK || status == TG_NO_MEMORY) return status;
    trial->status = status;
    trial->outcome = TG_REFUSED;
    trial->chain.count = 0;
    trial->refusal = tg_last_error();
    return tg_heap_keep_text(&trial->heap, &trial->refusal);
}

tg_status tg_trial_compile(tg_trial *trial, int32_t rank_count) {
    tg_status status = tg_check_layout(&trial->request.options);
    if (status == TG_OK) status = tg_compile_fitting_schedule(&trial->request, rank_count, &trial->compiled);
    return trial->outcome == TG_OUTLINED ? TG_OK : note_refusal(trial, status);
}

tg_status tg_trial_plan(tg_trial *trial, const tg_plan_options *options) {
    if (!trial->compiled) return TG_OK;
    TG_OWNED(tg_plan) plan = NULL;
    tg_status status = tg_plan_from_compilation(&trial->request, trial->compiled, options, &plan);
    return note_refusal(trial, status == TG_OK ? tg_trial_take_plan(trial, plan) : status);
}

static void take_times(tg_trial *trial, const tg_plan *plan) {
    const tg_program *program = &plan->compiled->program;
    tg_chain_layer *layers = trial->chain.layers;
    bool recomputes = tg_savings_of(&trial->layout) & TG_SAVING_RECOMPUTE;
    for (int32_t l = 0; l < trial->chain.count; l++) {
        const tg_stage_cost *cost = &plan->layers[l].cost;
        layers[l].times = (tg_work_times){cost->forward, cost->input_gradient, cost->weight_gradient,
                                          recomputes ? 0 : LEAST_REPLAYED * cost->forward, 0};
        layers[l].link = cost->link;
    }
    double computing = 0;
    double flops = 0;
    for (int32_t i = 0; i < program->instructions.count; i++) {
        const tg_instruction_site *site = &plan->sites[i];
        const tg_instruction *instruction = &program->instructions.items[i];
        if (site->runs == 0 || site->phase == TG_PHASE_BEGIN || site->phase >= TG_PHASE_UPDATE) continue;
        double seconds = tg_plan_time_total(&plan->prices[i].time);
        tg_work_times *times = &layers[site->layer].times;
        /* What the model itself asks to have recomputed stays a part of the backward pass. */
        if (site->is_recomputation && recomputes) {
            times->replay += seconds;
            times->input_gradient = fmax(times->input_gradient - seconds, 0);
        } else if (instruction->kind == TG_INSTRUCTION_COMPUTE) {
            computing += seconds;
            flops += program->sets.items[instruction->set].flops;
        }
    }
    trial->total = tg_chain_total(&trial->chain);
    const tg_target *target = &program->target;
    double peak = target->lane_count * target->clock_hz *
                  (trial->layout.precision == TG_F32 ? target->f32_flops : target->f16_flops);
    double total = tg_work_times_total(&trial->total.times, false);
    trial->compute_share = total > 0 ? fmin(computing / total, 1) : 1;
    trial->peak_share = computing > 0 ? fmin(flops / peak / computing, 1) : 0;
}

tg_status tg_trial_take_plan(tg_trial *trial, const tg_plan *plan) {
    const tg_compilation *compiled = plan->compiled;
    const tg_plan_summary *summary = &plan->summary;
    const tg_machine_options *machine = trial->request.options.machine;
    trial->outcome = TG_PLANNED;
    trial->fits = summary->fits;
    trial->tile_bytes = summary->tile_bytes_max;
    trial->seconds = summary->step_seconds;
    trial->busy_seconds = summary->is_host ? summary->step_seconds - summary->time.bubble : 0;
    trial->fullness = (double)(summary->tile_bytes_max - summary->code_bytes) /
                      (double)(summary->tile_bytes_limit - summary->code_bytes);
    if (summary->is_host && !machine->offline)
        trial->fullness =
            fmax(trial->fullness, (double)summary->process_bytes / (double)summary->process_bytes_limit);
    if (compiled->entry_point == TG_ENTRY_UPDATE) return TG_OK;

    TG_TRY(take_outline(trial, compiled));
    take_times(trial, plan);
    tg_scenario own = {&trial->chain, &trial->layout, TG_UNSCALED, compiled->schedule,
                       .first_layers = trial->first_layers};
    TG_OWNED(tg_schedule) forwards = NULL;
    if (!own.schedule) TG_TRY(tg_scenario_choose_schedule(&own, &forwards));
    return tg_scenario_forecast(&own, &trial->forecast);
}
