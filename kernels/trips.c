#include "kernels/trips.h"

#include <string.h>

#include "base/number.h"

static tg_fault keep_trip(const tg_vertex *vertex) {
    const tg_view *x = vertex->operands[0], *all = vertex->operands[2];
    const int64_t trip = *(const int64_t *)vertex->operands[1]->data;
    const int64_t bytes = (int64_t)tg_dtype_bytes(x->type);
    if (trip >= all->size[0])
        return "the loop has made more trips than are kept for the backward pass; bound it by a constant";
    memcpy((char *)all->data + trip * all->stride[0] * bytes, x->data, (size_t)(x->size[0] * bytes));
    return NULL;
}

const tg_kernel tg_kernel_keep_trip = {"keep_trip", {keep_trip}};
