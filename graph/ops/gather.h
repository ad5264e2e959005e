/* Reading a tensor at indices that are data: int32 or int64. An index that is out of range fails the run, or
 * the build if it is a constant. Gradients add in the order of the indices. Axes may count from the end. */
#ifndef TG_GRAPH_OPS_GATHER_H
#define TG_GRAPH_OPS_GATHER_H

#include "graph/graph.h"

typedef struct tg_gather_attributes {
    int32_t axis; /* the first dimension that is indexed: for gather_nd, the batch dimensions' number */
    bool refuses_negative; /* otherwise a negative index counts from the end */
    int64_t padding_index; /* the row that gets no gradient, or -1 */
} tg_gather_attributes;

extern const tg_op tg_op_gather; /* (x, indices), with ONNX's meaning. An embedding is one. */

tg_value tg_gather(tg_graph *graph, tg_value x, tg_value indices, int64_t axis);
tg_value tg_gather_elements(tg_graph *graph, tg_value x, tg_value indices, int64_t axis);
tg_value tg_gather_nd(tg_graph *graph, tg_value x, tg_value indices, int64_t batch_dimensions);
/* The first two as PyTorch has them, where a negative index is out of range. */
tg_value tg_gather_from_start(tg_graph *graph, tg_value x, tg_value indices, int64_t axis);
tg_value tg_gather_elements_from_start(tg_graph *graph, tg_value x, tg_value indices, int64_t axis);

/* Rows of a table; `padding_index` is a row or -1. Where the indices are a graph input, reshaped or cast,
 * that input's class_count is set, so that data is checked before a run. */
tg_value tg_embedding(tg_graph *graph, tg_value table, tg_value indices, int64_t padding_index);

#endif
