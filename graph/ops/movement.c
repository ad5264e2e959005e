#include "graph/ops/movement.h"

#include <inttypes.h>

#include "base/number.h"
#include "graph/ops/pointwise.h"

enum { ROW_CYCLES = 2 };

int tg_resolve_axis(tg_graph *graph, const char *what, tg_value x, int64_t axis) {
    const tg_shape *shape = tg_graph_shape(graph, x);
    if (axis < -shape->rank || axis >= shape->rank)
        tg_graph_fail(graph, TG_INVALID, "%s of %s has no axis %" PRId64, what, tg_shape_text(shape).text,
                      axis);
    return graph->status == TG_OK ? (int)(axis < 0 ? axis + shape->rank : axis) : -1;
}

bool tg_dtypes_mix(tg_dtype a, tg_dtype b) {
    return a == b || (tg_dtype_is_float(a) && tg_dtype_is_float(b));
}

bool tg_broadcasts_to(const tg_shape *part, const tg_shape *whole) {
    tg_shape both;
    return tg_shape_broadcast(part, whole, &both) && tg_shape_equal(&both, whole);
}

tg_signature tg_moved_signature(const tg_graph *graph, tg_value x, const tg_shape *shape) {
    const tg_value_info *info = tg_graph_info(graph, x);
    return (tg_signature){info->type, *shape, info->full_precision};
}

int tg_lattice_infer(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_moved_signature(graph, node->inputs[0], &((const tg_lattice *)node->attributes)->shape);
    return 1;
}

tg_shape tg_shape_around(const tg_shape *shape, int begin, int end) {
    return TG_SHAPE(tg_shape_product(shape, 0, begin), tg_shape_product(shape, begin, end),
                    tg_shape_product(shape, end, shape->rank));
}

void tg_lattice_join(tg_lattice *lattice, tg_shape *small, tg_shape *large) {
    int last = -1;
    for (int d = 0; d < large->rank; d++) {
        const int64_t size = large->size[d];
        const bool is_whole = small->size[d] == size && lattice->begin[d] == 0 && lattice->step[d] == 1;
        if (last >= 0 && is_whole && lattice->step[last] == 1) {
            lattice->begin[last] *= size;
            small->size[last] *= size;
            large->size[last] *= size;
            continue;
        }
        last++;
        lattice->begin[last] = lattice->begin[d];
        lattice->step[last] = lattice->step[d];
        small->size[last] = small->size[d];
        large->size[last] = size;
    }
    small->rank = large->rank = last + 1;
}

void tg_tiling_moves(tg_tiling *tiling, const tg_kernel *kernel) {
    uint32_t real_types = 0;
    for (int i = 0; i < tiling->operand_count; i++) {
        const tg_value value = tiling->operands[i].value;
        const tg_dtype type = tg_graph_type(tiling->graph, value);
        if (value != TG_NO_VALUE && tg_dtype_is_float(type)) real_types |= 1U << type;
    }
    tiling->takes_half = (real_types & (real_types - 1)) == 0;
    tiling->kernel = kernel;
}

double tg_block_rows(const tg_tiling *tiling, const int64_t *block) {
    double rows = 1;
    for (int a = 0; a < tiling->grid.axis_count - 1; a++) rows *= (double)block[a];
    return rows;
}

double tg_block_points(const tg_tiling *tiling, const int64_t *block) {
    const int axes = tiling->grid.axis_count;
    return axes ? tg_block_rows(tiling, block) * (double)block[axes - 1] : 1;
}

void tg_measure_rows(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    work->operations += tg_serial_operations(tiling->target, ROW_CYCLES * tg_block_rows(tiling, block));
}

void tg_measure_columns(const tg_tiling *tiling, const int64_t *block, tg_work *work) {
    work->operations =
        (double)block[0] * tg_padded_length(tiling->target, block[1]) * tiling->operations_per_point;
}
