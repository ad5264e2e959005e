/* Binding a program's stores to the copies of variables. */
#include <string.h>

#include "runtime/state/prefault.h"
#include "runtime/state/state.h"

static bool is_gradient(const char *slot) {
    return slot && strcmp(slot, TG_GRADIENT_SLOT) == 0;
}

static bool are_alike(const tg_state *state, const tg_devices *other) {
    const tg_devices *own = &state->devices;
    return own->mesh.ranks == other->mesh.ranks && own->mesh.replica_count == other->mesh.replica_count &&
           own->mesh.device_count == other->mesh.device_count &&
           own->mesh.group_size == other->mesh.group_size &&
           (!state->has_mesh || (own->mesh.groups_replicas == other->mesh.groups_replicas &&
                                 own->mesh.replicas.count == other->mesh.replicas.count)) &&
           own->is_isolated == other->is_isolated && own->tile_count == other->tile_count &&
           own->panel_width == other->panel_width && own->isa == other->isa;
}

static bool may_follow(const tg_store_layout *own, const tg_store_layout *wanted) {
    return own->stage_count == wanted->stage_count && own->is_shard == wanted->is_shard &&
           (wanted->stage == TG_NONE || own->stage == wanted->stage);
}

/* Where the program will have the variable once it is on the devices. */
static bool find_planned(const tg_bindings *bindings, const tg_variable *variable, tg_store_layout *layout) {
    const tg_store_layout *first = NULL;
    for (int32_t b = 0; b < bindings->count; b++) {
        const tg_store_layout *own = &bindings->items[b].store->layout;
        if (bindings->items[b].variable == variable && may_follow(own, layout) &&
            (!first || own->stage < first->stage))
            first = own;
    }
    if (first) *layout = *first;
    return first;
}

/* The newest copy wins, and then that of the first stage. Training never follows what only inference has
 * settled, since its bits would then depend on whether that came first. */
bool tg_state_find_settled(const tg_request *request, const char *name, const char *slot,
                           tg_store_layout *layout) {
    const tg_settled_search *search = request->settled_context;
    const tg_weight *weight = tg_model_find_weight(request->model, name);
    const tg_variable *variable =
        !weight             ? NULL
        : !slot             ? weight->variable
        : is_gradient(slot) ? weight->variable->gradient
                            : tg_parameter_slot(tg_parameter_find(search->optimizer, weight->variable), slot);
    const tg_device_copy *best = NULL;
    tg_copies_lock();
    for (int32_t c = 0; variable && c < variable->copies.count; c++) {
        const tg_device_copy *copy = variable->copies.items[c];
        const tg_store_layout *own = &copy->layout;
        if (!are_alike(search->state, &copy->devices) ||
            (request->options.mode == TG_MODE_TRAINING && !copy->is_for_training) || !may_follow(own, layout))
            continue;
        if (!best || (copy->is_for_training != best->is_for_training ? copy->is_for_training
                      : copy->version != best->version               ? copy->version > best->version
                                                                     : own->stage < best->layout.stage))
            best = copy;
    }
    if (best) {
        *layout = best->layout;
        search->state->devices.mesh = best->devices.mesh;
        search->state->has_mesh = true;
    }
    tg_copies_unlock();
    return best || (search->detached && find_planned(search->detached, variable, layout));
}

static tg_status find_variable(tg_bindings *bindings, const tg_store *store, tg_binding *out_binding) {
    const tg_weight *weight = tg_model_find_weight(bindings->model, store->name);
    tg_variable *variable = weight->variable;
    if (is_gradient(store->slot)) {
        if (!variable->gradient) variable->gradient = tg_variable_new(TG_GRADIENT_SLOT, &variable->shape);
        if (!(variable = variable->gradient)) return TG_NO_MEMORY;
    } else if (store->slot) {
        const tg_store_layout *layout = &store->layout;
        const tg_shape *shape = layout->is_packed || layout->is_shard || tg_is_split(&layout->split)
                                    ? &weight->shape
                                    : &layout->shape;
        TG_TRY(tg_optimizer_state_shaped_slot(bindings->optimizer, weight->variable, store->slot, shape,
                                              &variable));
    }
    *out_binding = (tg_binding){store, weight, tg_variable_retain(variable), NULL};
    return TG_OK;
}

tg_status tg_bindings_create(const tg_model *model, const tg_compilation *compiled,
                             tg_optimizer_state *optimizer, tg_bindings *out_bindings) {
    tg_bindings *bindings = out_bindings;
    *bindings = (tg_bindings){model,
                              compiled,
                              tg_optimizer_state_retain(optimizer),
                              TG_NEW(tg_binding, compiled->stores.count),
                              .parameters = TG_NEW(tg_parameter *, compiled->updated.count),
                              .by_tensor = TG_NEW(const tg_device_copy *, compiled->program.tensors.count)};
    if (!bindings->items || !bindings->parameters || !bindings->by_tensor) return TG_NO_MEMORY;
    for (; bindings->count < compiled->stores.count; bindings->count++)
        TG_TRY(find_variable(bindings, &compiled->stores.items[bindings->count],
                             &bindings->items[bindings->count]));
    for (int32_t s = 0; s < compiled->stores.count; s++)
        bindings->has_changes |= compiled->stores.items[s].changes;
    bindings->parameter_count = compiled->entry_point == TG_ENTRY_BACKWARD ? 0 : compiled->updated.count;
    for (int32_t row = 0; row < bindings->parameter_count; row++)
        TG_TRY(tg_parameter_add(optimizer,
                                tg_model_find_weight(model, compiled->updated.items[row])->variable,
                                &bindings->parameters[row]));
    return TG_OK;
}

void tg_bindings_release(tg_bindings *bindings) {
    for (int32_t b = 0; b < bindings->count; b++) tg_variable_release(bindings->items[b].variable);
    tg_optimizer_state_release(bindings->optimizer);
    tg_free(bindings->items);
    tg_free(bindings->parameters);
    tg_free(bindings->by_tensor);
    *bindings = (tg_bindings){0};
}

static bool has_other_slots(const tg_parameter *parameter, const char *const *slots) {
    return parameter->rule_slots && parameter->rule_slots != slots;
}

bool tg_bindings_claim_slots(const tg_bindings *bindings) {
    const char *const *slots = bindings->compiled->form.rule->slots;
    bool has_reset = false;
    for (int32_t row = 0; row < bindings->parameter_count; row++)
        has_reset |= has_other_slots(bindings->parameters[row], slots);
    /* Frozen parameters too, or thawing one would bring back what an earlier optimiser left. */
    for (int32_t w = 0; has_reset && w < bindings->model->weights.count; w++) {
        tg_parameter *parameter =
            tg_parameter_find(bindings->optimizer, bindings->model->weights.items[w]->variable);
        if (parameter && has_other_slots(parameter, slots)) tg_parameter_reset(parameter);
    }
    for (int32_t row = 0; row < bindings->parameter_count; row++)
        bindings->parameters[row]->rule_slots = slots;
    for (int32_t b = 0; b < bindings->count; b++)
        if (bindings->items[b].variable->is_slot) bindings->items[b].variable->is_present = true;
    return has_reset;
}

int64_t tg_bindings_count_copies(const tg_bindings *bindings, bool are_counted) {
    int64_t bytes = 0;
    tg_copies_lock();
    for (const tg_binding *binding = bindings->items; binding < bindings->items + bindings->count;
         binding++) {
        if (!binding->copy) continue;
        if (!binding->copy->is_counted) bytes += binding->copy->tile_bytes;
        binding->copy->is_counted = are_counted;
    }
    tg_copies_unlock();
    return bytes;
}

bool tg_bindings_are_fresh(const tg_bindings *bindings) {
    for (int32_t b = 0; b < bindings->count; b++)
        if (!bindings->items[b].copy || !tg_device_copy_is_fresh(bindings->items[b].copy)) return false;
    return true;
}

bool tg_bindings_are_outdated(const tg_bindings *bindings) {
    for (int32_t b = 0; b < bindings->count; b++) {
        const tg_binding *binding = &bindings->items[b];
        const tg_variable *variable = binding->variable;
        if (binding->store->slot && !variable->is_slot && variable != binding->weight->variable->gradient)
            return true;
    }
    return false;
}

bool tg_bindings_are_displaced(const tg_state *state, const tg_bindings *bindings) {
    bool is_displaced = false;
    for (const tg_binding *binding = bindings->items;
         !is_displaced && binding < bindings->items + bindings->count; binding++) {
        if (!binding->copy || tg_device_copy_is_fresh(binding->copy)) continue;
        tg_copies_lock();
        const tg_device_copy *newer = tg_variable_fresh_copy(binding->variable, NULL);
        is_displaced = newer && newer->is_for_training && are_alike(state, &newer->devices) &&
                       newer->layout.stage_count == binding->store->layout.stage_count;
        tg_copies_unlock();
    }
    return is_displaced;
}

void tg_state_place(tg_state *state, const tg_program *program) {
    if (!state->has_mesh)
        state->devices.mesh =
            tg_mesh_make(state->machine.ranks, program->replica_count, program->device_count,
                         program->group_size, program->channels.items, program->channels.count);
    if (state->machine.deals_replicas_first)
        state->devices.mesh = tg_mesh_with_replicas_first(&state->devices.mesh);
    state->has_mesh = true;
}

/* In direct mode a tensor lies whole, whatever its tiles. */
static bool lies_as(const tg_device_copy *copy, const tg_store_layout *wanted) {
    const tg_store_layout *own = &copy->layout;
    return own->stage == wanted->stage && own->stage_count == wanted->stage_count &&
           own->device == wanted->device && own->is_shard == wanted->is_shard && own->type == wanted->type &&
           own->is_offloaded == wanted->is_offloaded && own->is_packed == wanted->is_packed &&
           tg_splits_equal(&own->split, &wanted->split) &&
           (!own->is_packed || tg_packing_equal(&own->packing, &wanted->packing)) &&
           (!copy->devices.is_isolated || own->is_offloaded ||
            tg_blocks_equal(&own->blocks, &wanted->blocks));
}

static tg_status find_or_add_copy(const tg_state *state, const tg_compilation *compiled,
                                  tg_binding *binding) {
    tg_variable *variable = binding->variable;
    const tg_store_layout *layout = &binding->store->layout;
    for (int32_t c = 0; !binding->copy && c < variable->copies.count; c++) {
        tg_device_copy *copy = variable->copies.items[c];
        if (!are_alike(state, &copy->devices) || !lies_as(copy, layout)) continue;
        binding->copy = copy;
        copy->references++;
    }
    bool is_in_place = variable->memory == TG_VARIABLE_IN_PLACE;
    if (is_in_place && (state->devices.is_isolated || state->devices.mesh.replica_count > 1 ||
                        state->devices.mesh.group_size > 1 || layout->stage_count > 1 || layout->is_packed))
        return tg_fail(TG_INVALID,
                       "'%s' is used in place, which needs one replica and one device in direct mode, and a "
                       "gradient in place needs its weight so; lend it instead",
                       binding->weight->name);
    if (!binding->copy && !(binding->copy = tg_device_copy_new(variable, &state->devices, layout,
                                                               &compiled->program, binding->store->tensor)))
        return TG_NO_MEMORY;
    /* Nothing is ever moved to or from one in place, so it stays out of the list. */
    if (is_in_place) binding->copy->elements = (char *)variable->data;
    if (compiled->mode == TG_MODE_TRAINING && !binding->copy->is_for_training) {
        binding->copy->is_for_training = true;
        binding->copy->layout = *layout;
    }
    return TG_OK;
}

/* Weights and slots do not end together, so each have memory of their own. */
enum { OF_SLOTS = 1, OFFLOADED = 2, MEMORY_KINDS = 4 };

static bool needs_memory(const tg_binding *binding, int kind) {
    const tg_device_copy *copy = binding->copy;
    return !copy->elements && !copy->memory &&
           kind == ((binding->store->slot ? OF_SLOTS : 0) | (copy->layout.is_offloaded ? OFFLOADED : 0)) &&
           tg_span_has(copy->devices.mesh.devices, copy->layout.device);
}

static tg_status allocate(const tg_state *state, const tg_bindings *bindings, int kind) {
    const tg_mesh *mesh = &state->devices.mesh;
    const tg_binding *end = bindings->items + bindings->count;
    tg_copy_memory *memory = TG_NEW(tg_copy_memory, 1);
    if (!memory) return TG_NO_MEMORY;
    for (const tg_binding *binding = bindings->items; binding < end; binding++) {
        memory->references += needs_memory(binding, kind);
        if (needs_memory(binding, kind))
            memory->bytes += binding->copy->replica_bytes * mesh->pipelines.count;
    }
    tg_status status = TG_OK;
    if (memory->references > 0 && kind & OFFLOADED)
        status = tg_large_memory_create(state->offload_dir, memory->bytes, &memory->large_memory);
    else if (memory->references > 0 && !(memory->pages = tg_prefault_take(memory->bytes)))
        status = TG_NO_MEMORY;
    if (!memory->pages && !memory->large_memory) {
        tg_free(memory);
        return status;
    }
    tg_page_runs runs = {0};
    int64_t next = 0;
    for (const tg_binding *binding = bindings->items; binding < end; binding++) {
        tg_device_copy *copy = binding->copy;
        if (!needs_memory(binding, kind)) continue;
        copy->memory = memory;
        copy->elements = memory->pages ? memory->pages + next : NULL;
        copy->large_offset = next;
        for (int32_t pipeline = mesh->pipelines.first; pipeline < tg_span_end(mesh->pipelines);
             pipeline++, next += copy->replica_bytes)
            if (status == TG_OK && memory->pages)
                status = tg_page_runs_add(&runs, memory->pages + next, copy->replica_bytes,
                                          tg_mesh_domain(mesh, pipeline, copy->layout.device));
    }
    return tg_page_runs_touch(&runs, tg_task_options_for(&state->machine, mesh), status);
}

static tg_status add_to_list(tg_device_copy *copy) {
    tg_variable *variable = copy->variable;
    for (int32_t c = 0; c < variable->copies.count; c++)
        if (variable->copies.items[c] == copy) return TG_OK;
    return variable->memory == TG_VARIABLE_IN_PLACE ? TG_OK : TG_PUSH(variable->copies, copy);
}

static tg_status bind(const tg_state *state, tg_bindings *bindings) {
    tg_binding *end = bindings->items + bindings->count;
    for (tg_binding *binding = bindings->items; binding < end; binding++) {
        if (!binding->copy) TG_TRY(find_or_add_copy(state, bindings->compiled, binding));
        if (state->devices.mesh.ranks) tg_ranks_number(binding->copy, (int32_t)(binding - bindings->items));
        bindings->by_tensor[binding->store->tensor] = binding->copy;
    }
    for (int kind = 0; kind < MEMORY_KINDS; kind++) TG_TRY(allocate(state, bindings, kind));
    for (tg_binding *binding = bindings->items; binding < end; binding++) TG_TRY(add_to_list(binding->copy));
    return TG_OK;
}

tg_status tg_state_bind(tg_state *state, tg_bindings *bindings) {
    bool was_bound = bindings->count == 0 || bindings->items[0].copy;
    tg_copies_lock();
    tg_status status = bind(state, bindings);
    tg_prefault_end();
    tg_copies_unlock();
    if (status != TG_OK && !was_bound) tg_state_unbind(state, bindings, TG_KEEP_NOTHING);
    return status;
}

/* Lets go of the copy, unless that `must_keep` elements that no other has. Deciding and letting go are one
 * act, or two threads could each count on the other's reference. */
static bool try_to_unbind(tg_binding *binding, bool must_keep) {
    tg_device_copy *copy = binding->copy;
    tg_copies_lock();
    const tg_device_copy *other = tg_variable_fresh_copy(copy->variable, copy);
    if (!must_keep || copy->references > 1 || tg_host_is_fresh(copy->variable) ||
        (other && !tg_device_copy_is_rounded(other))) {
        if (--copy->references == 0) tg_device_copy_free(copy);
        binding->copy = NULL;
    }
    tg_copies_unlock();
    return !binding->copy;
}

tg_status tg_state_unbind(tg_state *state, tg_bindings *bindings, tg_keep keep) {
    bool has_read_slots = false;
    for (int32_t b = 0; b < bindings->count; b++) {
        tg_binding *binding = &bindings->items[b];
        bool is_slot = binding->variable->is_slot;
        if (!binding->copy || try_to_unbind(binding, keep >= (is_slot ? TG_KEEP_ALL : TG_KEEP_WEIGHTS)))
            continue;
        TG_TRY(tg_variable_download(binding->variable));
        try_to_unbind(binding, false);
        has_read_slots |= is_slot;
    }
    if (has_read_slots) tg_state_count_slots(state, TG_FROM_TENSOR);
    return TG_OK;
}

void tg_state_leave_model(const tg_state *state, const tg_model *model) {
    tg_copies_lock();
    for (int32_t w = 0; w < model->weights.count; w++)
        if (model->weights.items[w]->variable->trainer == state)
            model->weights.items[w]->variable->trainer = NULL;
    tg_copies_unlock();
}
