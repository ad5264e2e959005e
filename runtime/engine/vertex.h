/* Calling a vertex: the part that does not depend on where its operands are. */
#ifndef TG_RUNTIME_ENGINE_VERTEX_H
#define TG_RUNTIME_ENGINE_VERTEX_H

#include "runtime/engine/internal.h"

/* A rough time on one core of the host, whatever the target, for the pool to size its chunks by. */
double tg_vertex_host_seconds(const tg_vertex_group *group);
double tg_set_host_seconds(const tg_compute_set *set);

static inline void tg_instance_cell(const tg_instance *instance, const tg_vertex_group *group, int64_t vertex,
                                    tg_cell *out_cell) {
    tg_grid_cell(&group->grid, vertex, out_cell);
    out_cell->trip = instance->frame->trip;
}

/* The view of an operand's region, when `data` densely holds the box `stored`; NULL is the whole tensor. */
void tg_operand_view(const tg_operand *operand, void *data, const tg_box *stored, const tg_box *region,
                     tg_view *out_view);

/* What a call is given. `views` are the group's, and `out_operands` has room for the call's. */
tg_vertex tg_call_vertex(const tg_instance *instance, const tg_call *call, int32_t tile, const tg_view *views,
                         void *scratch, const tg_view **out_operands);
static inline bool tg_vertex_is_skipped(const tg_vertex_group *group, const tg_view *views) {
    return group->is_conditional && !*(const uint8_t *)views[group->operand_count - 1].data;
}
/* All that a vertex does if it is skipped. */
void tg_vertex_clear(const tg_vertex_group *group, const tg_view *views);
/* Makes those of a group's calls that are due at that time, in order. Returns false after a fault, which it
 * reports. */
bool tg_vertex_run(const tg_instance *instance, const tg_vertex_group *group, int32_t tile,
                   const tg_view *views, void *scratch, tg_call_time time);

static inline tg_call_time tg_slice_time(int64_t slice) {
    return slice == 0 ? TG_IN_FIRST_SLICE : TG_IN_LATER_SLICES;
}

void tg_vertex_report(const tg_instance *instance, tg_fault fault);

#endif
