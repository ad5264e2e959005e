/* What a plan tells a profile before anything is timed: its layers, and what each instruction belongs to. */
#include <string.h>

#include "analysis/profile/profile.h"
#include "analysis/search/trial.h"

static tg_status list_layers(tg_profile *profile, const tg_plan *plan) {
    for (int32_t l = 0; l < profile->layer_count; l++) {
        const tg_plan_layer *planned = &plan->layers[l];
        tg_profile_layer *layer = &profile->layers[l];
        *layer = (tg_profile_layer){tg_profile_text(profile, planned->name),
                                    planned->stage,
                                    .link = planned->cost.link,
                                    .activation = planned->cost.activation,
                                    .kept = planned->cost.kept,
                                    .flops = planned->flops};
        if (!layer->name) return TG_NO_MEMORY;
        layer->can_start_stage =
            strcmp(layer->name, planned->name) == 0 && tg_can_start_stage(plan->compiled, l);
    }
    for (int32_t s = 0; s < profile->shape.stages; s++)
        profile->stages[s] =
            (tg_profile_stage){plan->stages[s].device, .first_layer = plan->stages[s].first_layer};
    return TG_OK;
}

static tg_status list_activities(tg_profile *profile, const tg_plan *plan) {
    static const tg_bar_kind kinds[TG_PHASE_COUNT] = {TG_BAR_UPDATE, TG_BAR_FORWARD, TG_BAR_INPUT_GRADIENT,
                                                      TG_BAR_WEIGHT_GRADIENT, TG_BAR_UPDATE};
    const tg_program *program = &plan->compiled->program;
    for (int32_t s = 0; s < program->instructions.count; s++) {
        const tg_instruction_site *site = &plan->sites[s];
        tg_instruction_kind kind = program->instructions.items[s].kind;
        if (site->runs == 0) continue;
        tg_step_part part = kind == TG_INSTRUCTION_COMPUTE     ? TG_PART_COMPUTE
                            : kind == TG_INSTRUCTION_HOST_CALL ? TG_PART_HOST
                                                               : TG_PART_TRANSFER;
        profile->activities[s] = (tg_activity){tg_profile_text(profile, site->name),
                                               part,
                                               site->is_recomputation ? TG_BAR_REPLAY : kinds[site->phase],
                                               site->device,
                                               site->stage,
                                               part == TG_PART_TRANSFER ? TG_NONE : site->layer,
                                               .receives = kind == TG_INSTRUCTION_RECEIVE};
        if (!profile->activities[s].name) return TG_NO_MEMORY;
    }
    return TG_OK;
}

static void list_calls(tg_profile *profile, const tg_compilation *compiled) {
    for (int32_t device = 0; device < profile->shape.devices; device++)
        for (int32_t c = 0; c < compiled->calls.count; c++) {
            const tg_action_call *call = &compiled->calls.items[c];
            const tg_instruction *instruction = &compiled->program.instructions.items[call->instruction];
            if (instruction->device != device) continue;
            profile->activities[call->instruction].call = profile->call_count;
            profile->calls[profile->call_count++] =
                (tg_bar){(tg_bar_kind)call->action.kind, device, call->action.stage,
                         .micro_batch = call->action.micro_batch};
        }
}

static int64_t count_tokens_per_row(const tg_compilation *compiled) {
    for (const tg_port *port = compiled->ports.items; port != TG_END(compiled->ports); port++) {
        const tg_shape *shape = &port->about.shape;
        bool is_index = port->about.type == TG_I32 || port->about.type == TG_I64;
        if (port->kind == TG_PORT_DATA && !port->about.is_label && is_index && shape->rank == 2 &&
            shape->size[0] == compiled->micro_batch)
            return shape->size[1];
    }
    return 0;
}

tg_status tg_profile_outline(tg_profile *profile, const tg_plan *plan, const tg_options *options) {
    const tg_compilation *compiled = plan->compiled;
    const tg_program *program = &compiled->program;
    profile->target = program->target;
    profile->shape = (tg_schedule_shape){program->device_count, compiled->micro_batch_count,
                                         (int32_t)tg_ceil_div(compiled->stage_count, program->device_count),
                                         compiled->stage_count};
    profile->schedule_name = tg_profile_text(profile, tg_schedule_name(options));
    profile->target_name = tg_profile_text(profile, program->target.name);
    profile->has_layers = true;
    profile->track_count = program->replica_count * program->group_size * program->device_count;
    profile->replica_count = program->replica_count * program->group_size;
    profile->micro_batch = compiled->micro_batch;
    profile->tokens_per_row = count_tokens_per_row(compiled);
    profile->tensor_parallel = program->group_size;
    profile->trains = compiled->schedule != NULL;
    profile->recomputes = tg_recomputes(options);
    profile->updates_together = compiled->form.takes_norm;
    profile->activity_count = program->instructions.count;
    profile->layer_count = compiled->layers.count;
    profile->layers = TG_HEAP_NEW(&profile->heap, tg_profile_layer, profile->layer_count);
    profile->stages = TG_HEAP_NEW(&profile->heap, tg_profile_stage, compiled->stage_count);
    profile->activities = TG_HEAP_NEW(&profile->heap, tg_activity, program->instructions.count);
    profile->calls = TG_HEAP_NEW(&profile->heap, tg_bar, compiled->calls.count);
    if (!profile->schedule_name || !profile->target_name || !profile->layers || !profile->stages ||
        !profile->activities || !profile->calls)
        return TG_NO_MEMORY;
    TG_TRY(list_layers(profile, plan));
    list_calls(profile, compiled);
    return list_activities(profile, plan);
}
