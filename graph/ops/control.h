/* Branches and loops. Their nodes lie in line with all others, and are known by their guards: see tg_node. */
#ifndef TG_GRAPH_OPS_CONTROL_H
#define TG_GRAPH_OPS_CONTROL_H

#include "graph/graph.h"

/* A guard that holds where the graph's present one and the condition, a bool without axes, both do. Other
 * nodes may take what its nodes compute only through a tg_where that passes it over where it does not hold.
 */
tg_value tg_guard(tg_graph *graph, tg_value condition);

/* A loop is built as if it made one trip:
 *
 *   tg_loop_open; tg_loop_carry for each part of the state; the body; tg_loop_close;
 *   tg_loop_result for each part of the state, and any tg_loop_stack.
 *
 * Its body is the nodes whose guards are within `running`, so the early passes see ordinary nodes, and only
 * must not cut it. Nothing else may read the body's values. */
typedef struct tg_loop {
    tg_value running; /* the guard */
    tg_value trip;    /* an int64 without axes, from 0; carried, as the state is */
    tg_value count;   /* of the trips that were made, once it is closed */
} tg_loop;

/* The attributes of the node that opens a loop. */
typedef struct tg_trips {
    int64_t expected; /* that plans count */
    int64_t kept;     /* that a stack has room for. A loop with a stack fails if it makes more */
    bool may_be_endless;
} tg_trips;

/* It makes its first trip if the condition holds. The graph's guard is the loop's until it is closed. */
tg_loop tg_loop_open(tg_graph *graph, tg_value condition);
/* The state at the start of a trip. `first` is broadcast to the shape. */
tg_value tg_loop_carry(tg_graph *graph, const tg_loop *loop, tg_value first, const tg_shape *shape);
/* It makes another trip if `goes_on`, a bool without axes, holds. Each trip draws new random numbers. */
void tg_loop_close(tg_graph *graph, tg_loop *loop, tg_value goes_on, tg_trips trips);
/* The state after the last trip, where each trip leaves it as `next`, which has its type and shape. */
tg_value tg_loop_result(tg_graph *graph, tg_value carried, tg_value next);
/* [kept trips, the elements of x]: each trip puts its x in a row, and the others are zeros. The row is the
 * trip, except in a backward loop. */
tg_value tg_loop_stack(tg_graph *graph, const tg_loop *loop, tg_value x, tg_value row);

/* The inputs of the nodes of those last three. A stack's state is the trip. */
enum { TG_CLOSE_GOES_ON, TG_CLOSE_RUNNING, TG_CLOSE_TRIP };
enum { TG_LEAVING_STATE, TG_LEAVING_NEXT, TG_LEAVING_ROW };
extern const tg_op tg_op_carry, tg_op_loop_result, tg_op_loop_stack;

/* The `running` of the innermost loop that a guard is within, or TG_NO_VALUE. */
tg_value tg_loop_around(const tg_graph *graph, tg_value guard);
const tg_trips *tg_loop_trips(const tg_graph *graph, tg_value running);
/* How often plans count a node of this guard. */
int64_t tg_expected_runs(const tg_graph *graph, tg_value guard);
/* Whether the nodes from `first` on can be a loop's body. The backward pass runs them again, and replicas
 * make different trips, so they may have no effect and no collective. */
bool tg_can_be_loop_body(const tg_graph *graph, int32_t first);

/* For the pass that makes a loop work in place. The first two change their last argument. The third ends the
 * body: the loop is then repeated while `running` holds. */
void tg_loop_set(tg_graph *graph, tg_value next, tg_value carried);
void tg_loop_keep(tg_graph *graph, tg_value x, tg_value trip, tg_value stack);
void tg_loop_repeat(tg_graph *graph, tg_value goes_on, tg_value running);
extern const tg_op tg_op_repeat;

#endif
