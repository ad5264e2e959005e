/* Branches and loops. Their nodes lie in line with all others, and are known by their guards: see tg_node. */
#ifndef TG_GRAPH_OPS_CONTROL_H
#define TG_GRAPH_OPS_CONTROL_H

#include "graph/graph.h"

/* A guard that holds where the graph's present one and the condition, a bool without axes, both do. Other
 * nodes may take what its nodes compute only through a tg_where that passes it over where it does not hold.
 */
tg_value tg_guard(tg_graph *graph, tg_value condition);

#endif
