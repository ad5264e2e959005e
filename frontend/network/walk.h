/* The walk over a network's nodes and brackets, which control.c and loops.c share. Failures stick in the
 * graph.
 */
#ifndef TG_FRONTEND_NETWORK_WALK_H
#define TG_FRONTEND_NETWORK_WALK_H

#include "frontend/network/lowering.h"

enum { TG_LOOP_TRIP_COUNT, TG_LOOP_CONDITION, TG_LOOP_FIRST_CARRIED }; /* a Loop's inputs, and its body's */
/* A Loop's attribute: the trips that training has room for, where no small constant bounds them. */
#define TG_KEPT_TRIPS "tegula.kept_trips"

typedef const tg_network_node *tg_walked;

typedef struct tg_walk {
    tg_lowering *lowering;
    tg_graph *graph;
    int32_t depth;
    int64_t visits; /* of nodes within brackets, which are limited */
} tg_walk;

/* Lowers the nodes. With the second they run only where the condition holds. */
tg_status tg_walk_range(tg_walk *self, tg_walked begin, tg_walked end);
tg_status tg_walk_if(tg_walk *self, tg_walked begin, tg_walked end, tg_value condition);
/* Each takes a pair of brackets. */
tg_status tg_walk_loop(tg_walk *self, tg_walked first, tg_walked last);
tg_status tg_walk_scan(tg_walk *self, tg_walked first, tg_walked last);

/* A bracket's inputs and outputs. */
tg_lowered tg_walk_input(tg_walk *self, tg_walked node, int32_t input);
void tg_walk_set(tg_walk *self, tg_walked node, int32_t output, tg_lowered x);

tg_lowered tg_walk_lowered(tg_walk *self, tg_value x);
tg_value tg_walk_tensor(tg_walk *self, tg_lowered x);
/* A bool without axes. */
tg_value tg_walk_condition(tg_walk *self, tg_lowered x);
tg_lowered tg_walk_either(tg_walk *self, tg_value condition, tg_lowered first, tg_lowered second);

bool tg_is_known_to_be(const tg_graph *graph, tg_value condition, bool truth);
/* Also if just one term of a conjunction is. */
bool tg_is_known_false(const tg_graph *graph, tg_value condition);

#endif
