#include "runtime/engine/vertex.h"

#include <string.h>

#include "base/shape.h"

/* What a recent core does in a second. Being out by a factor of two changes little. */
static const double HOST_FLOPS = 1e11, HOST_OPERATIONS = 3e10, HOST_BYTES = 5e10;
static const double CALL_SECONDS = 2e-8;

double tg_vertex_host_seconds(const tg_vertex_group *group) {
    return group->work.flops / HOST_FLOPS + group->work.operations / HOST_OPERATIONS +
           group->work.bytes / HOST_BYTES + group->call_count * CALL_SECONDS;
}

double tg_set_host_seconds(const tg_compute_set *set) {
    double seconds = 0;
    for (const tg_vertex_group *group = set->groups; group < set->groups + set->group_count; group++)
        seconds += tg_vertex_host_seconds(group) * (double)tg_grid_vertex_count(&group->grid);
    return seconds;
}

void tg_operand_view(const tg_operand *operand, void *data, const tg_box *stored, const tg_box *region,
                     tg_view *out_view) {
    tg_box_view(data, operand->type, &operand->cover.shape, stored, region, out_view);
    int32_t hidden = operand->hidden_rank;
    out_view->rank -= hidden;
    for (int d = 0; hidden > 0 && d < out_view->rank; d++) {
        out_view->size[d] = out_view->size[d + hidden];
        out_view->stride[d] = out_view->stride[d + hidden];
        out_view->origin[d] = out_view->origin[d + hidden];
    }
}

tg_vertex tg_call_vertex(const tg_instance *instance, const tg_call *call, int32_t tile, const tg_view *views,
                         void *scratch, const tg_view **out_operands) {
    for (int32_t i = 0; i < call->operand_count; i++)
        out_operands[i] = call->operands[i] == TG_NONE ? NULL : &views[call->operands[i]];
    return (tg_vertex){
        .operands = out_operands,
        .operand_count = call->operand_count,
        .arguments = call->arguments,
        .scratch = scratch,
        .tile = tile,
        .replica = instance->engine ? tg_instance_replica(instance) : 0,
        .member = instance->engine ? tg_instance_member(instance) : 0,
        .micro_batch = instance->frame->micro_batch,
        .first_micro_batch = instance->frame->first_micro_batch,
        .replay =
            instance->engine &&
            instance->engine->program->sets.items[tg_instance_instruction(instance)->set].is_recomputation};
}

static void clear(const tg_view *view, int dimension, char *data) {
    const int64_t element_bytes = (int64_t)tg_dtype_bytes(view->type);
    int64_t run = 1;
    int last = view->rank - 1;
    for (; last >= dimension && (view->stride[last] == run || view->size[last] == 1); last--)
        run *= view->size[last];
    if (last < dimension) memset(data, 0, (size_t)(run * element_bytes));
    for (int64_t i = 0; last >= dimension && i < view->size[dimension]; i++)
        clear(view, dimension + 1, data + i * view->stride[dimension] * element_bytes);
}

void tg_vertex_clear(const tg_vertex_group *group, const tg_view *views) {
    for (int32_t i = 0; i < group->operand_count; i++)
        if (group->cleared >> i & 1U && tg_view_count(&views[i]) > 0) clear(&views[i], 0, views[i].data);
}

bool tg_vertex_run(const tg_instance *instance, const tg_vertex_group *group, int32_t tile,
                   const tg_view *views, void *scratch, tg_call_time time) {
    if (tg_vertex_is_skipped(group, views)) {
        if (time == TG_AFTER_SLICES) tg_vertex_clear(group, views);
        return true;
    }
    for (const tg_call *call = group->calls; call < group->calls + group->call_count; call++) {
        if (call->time != time && !(call->time & time)) continue;
        const tg_view *operands[TG_MAX_CALL_OPERANDS];
        tg_vertex vertex = tg_call_vertex(instance, call, tile, views, scratch, operands);
        tg_fault fault = call->function(&vertex);
        if (!fault) continue;
        tg_vertex_report(instance, fault);
        return false;
    }
    return true;
}

void tg_vertex_report(const tg_instance *instance, tg_fault fault) {
    tg_fault none = NULL;
    if (atomic_compare_exchange_strong(&instance->engine->fault, &none, fault))
        instance->engine->faulty_set = tg_instance_set(instance);
}
