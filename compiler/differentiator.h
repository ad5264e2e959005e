/* What gradients.c, which takes the gradients of nodes, shares with loop_gradients.c. */
#ifndef TG_COMPILER_DIFFERENTIATOR_H
#define TG_COMPILER_DIFFERENTIATOR_H

#include "compiler/passes.h"

/* The tables are by value, as the compiler's `gradient_of` is. They grow as loops' bodies are copied. */
typedef struct tg_differentiator {
    tg_compiler *compiler;
    tg_graph *graph;
    bool *wanted, *weight_only;
    tg_value *copies; /* see tg_backward */
    int32_t capacity;
    tg_value running; /* of the backward loop that is being built, or TG_NO_VALUE */
} tg_differentiator;

/* Adds a term to a value's gradient. */
void tg_contribute(tg_differentiator *self, tg_value value, tg_value gradient);
/* Takes the gradients of the nodes from end - 1 down to `begin`. */
void tg_differentiate(tg_differentiator *self, int32_t begin, int32_t end);

/* A loop's state is wanted if any trip makes it so, and a later trip or the loop's readers can pass it a
 * gradient. The first goes on from the other nodes' marks, and returns whether it has added any. */
bool tg_want_carried(const tg_graph *graph, bool *wanted);
tg_status tg_drop_unreached_state(tg_compiler *compiler, bool *wanted);
/* For the loop that the node at this place closes. The nodes that leave it lie before `end`. */
void tg_differentiate_loop(tg_differentiator *outer, int32_t closing, int32_t end);

#endif
