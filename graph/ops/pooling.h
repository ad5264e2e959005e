/* Pooling of channels-last tensors, [batch, spatial..., channels], with 1 to 3 spatial dimensions. */
#ifndef TG_GRAPH_OPS_POOLING_H
#define TG_GRAPH_OPS_POOLING_H

#include "graph/graph.h"

enum { TG_POOLING_MAX_RANK = 3 };

/* One entry for each spatial dimension of x. */
typedef struct tg_pooling {
    int64_t kernel[TG_POOLING_MAX_RANK], stride[TG_POOLING_MAX_RANK], dilation[TG_POOLING_MAX_RANK];
    int64_t pad_begin[TG_POOLING_MAX_RANK], pad_end[TG_POOLING_MAX_RANK];
    bool ceil_mode;         /* a last window may overhang, provided that it starts before the end padding */
    bool count_include_pad; /* an average's divisor counts the padding, though never the overhang */
} tg_pooling;

/* The first maximum wins a tie, and NaN propagates. x may also be uint8. */
tg_value tg_max_pool(tg_graph *graph, tg_value x, const tg_pooling *pooling);
/* The indices have the result's shape. They count as ONNX's do, row-major in [batch, channels, spatial...],
 * but `by_columns` makes the first spatial index the fastest. */
tg_value tg_max_pool_with_indices(tg_graph *graph, tg_value x, const tg_pooling *pooling, bool by_columns,
                                  tg_value *out_indices);
tg_value tg_average_pool(tg_graph *graph, tg_value x, const tg_pooling *pooling);

#endif
