#include "graph/ops/control.h"

#include "graph/ops/optimizer.h"

/* A copy is a computed value of its own, which no pass moves, repeats or replaces. */
tg_value tg_guard(tg_graph *graph, tg_value condition) {
    return tg_snapshot(graph, condition);
}
