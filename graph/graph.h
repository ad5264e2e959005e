/* The dataflow graph: values with static shapes, and nodes in an order in which they may run.
 *
 * Building never needs a check after each call. The first failure is kept in `status`, with its message; from
 * then on builders return TG_NO_VALUE, which every function here accepts. A node whose inputs are all
 * constants is evaluated at once, so its outputs are constants too. */
#ifndef TG_GRAPH_GRAPH_H
#define TG_GRAPH_GRAPH_H

#include <stdio.h>

#include "base/alloc.h"
#include "base/shape.h"
#include "base/size.h"
#include "base/split.h"
#include "kernels/packing.h"

typedef struct tg_op tg_op;
typedef int32_t tg_value;
enum { TG_NO_VALUE = -1, TG_MAX_INPUTS = 12, TG_MAX_OUTPUTS = 4 };

typedef enum tg_role {
    TG_ROLE_COMPUTED,
    TG_ROLE_INPUT,     /* one micro-batch from a stream */
    TG_ROLE_SETTING,   /* from a stream, once for the whole step */
    TG_ROLE_CONSTANT,  /* known when compiling */
    TG_ROLE_PARAMETER, /* a weight of the model that is trained */
    TG_ROLE_BUFFER,    /* a weight of the model that is not: frozen, or a running statistic */
    TG_ROLE_STATE      /* the executor's own: optimiser state, accumulators. It starts as zeros */
} tg_role;

/* When in a step a node runs. The forward pass and the two gradients run once per micro-batch. */
typedef enum tg_phase {
    TG_PHASE_BEGIN,
    TG_PHASE_FORWARD,
    TG_PHASE_INPUT_GRADIENT,
    TG_PHASE_WEIGHT_GRADIENT,
    TG_PHASE_UPDATE,
    TG_PHASE_MERGE, /* of running statistics, over stages and replicas */
    TG_PHASE_COUNT
} tg_phase;

typedef struct tg_node {
    const tg_op *op;
    const void *attributes;
    int32_t input_count, output_count;
    tg_value inputs[TG_MAX_INPUTS]; /* an optional input that is absent is TG_NO_VALUE */
    tg_value outputs[TG_MAX_OUTPUTS];
    const char *layer;
    const char *origin; /* what the user's model calls it, for faults; or NULL */
    int32_t stage;
    tg_phase phase;
    const struct tg_node *loop; /* the node whose `expand` built it, or NULL */
    int64_t trip_count;         /* in that loop */
    int32_t segment; /* not 0: the model asks for the nodes that have it to be recomputed together */
    bool is_kept;    /* as if it had an effect, which its prepared form will */
    /* TG_NO_VALUE, or a bool without axes. Where that is false the node does not run, and its outputs read as
     * zeros. A reshape or a transfer has none, and nor has work on fixed weights that cannot fail. */
    tg_value guard;
} tg_node;

typedef struct tg_value_info {
    tg_dtype type;
    tg_shape shape;
    tg_role role;
    const char *name;  /* NULL for most computed values and constants */
    tg_node *producer; /* of a computed value */
    const void *data;  /* a constant's elements */
    int32_t stage;
    int64_t class_count; /* not 0: an integer input whose values must be below this */
    bool full_precision; /* stays f32 under a half --precision: statistics and sums */
    bool is_derived;     /* computed from nothing but constants and weights that are not trained */
    bool is_pattern;     /* of a custom backward pass; see graph/ops/custom_gradient.h */
    bool
        follows_first_replica; /* a buffer that changes: the replicas' copies are not averaged after a step */
    bool is_in_place;          /* a weight in the host's own memory, which may change between any two runs */
    bool is_packed;            /* a weight stored in `packing`; `shape` is then the packed shape */
    tg_packing packing;
    /* Of a weight that is split over a group: `shape` and `packing` are then those of one member's part. */
    tg_split_layout split;
    const tg_shape *whole_shape;
    bool has_partial_gradient; /* a weight that is not, whose members each find a term of its gradient */
    int32_t stream;            /* of an input or setting */
    tg_value replacement;      /* set by tg_graph_replace */
    /* Of a constant that has been tried as a causal mask: the keys that its first row sees, or -1. */
    int64_t causal_keys;
} tg_value_info;

typedef struct tg_graph_result {
    const char *name;
    tg_value value;
} tg_graph_result;

typedef TG_LIST(tg_node *) tg_node_list;

typedef struct tg_graph {
    tg_status status;
    tg_heap heap; /* for anything that should last as long as the graph */
    TG_LIST(tg_value_info *) values;
    tg_node_list nodes;
    TG_LIST(tg_graph_result) results;
    int32_t replica_count;
    int32_t group_size;      /* the members of a tensor-parallel group; at first 1 */
    bool rounds_activations; /* some f32 values will be stored in half precision, and others not */
    tg_value random_state;
    int32_t random_streams;
    double folded_bytes, folded_operations; /* so far */
    /* Given to the nodes that are added. `layer` also prefixes error messages, and must outlive the graph. */
    const char *layer, *origin;
    int32_t stage;
    tg_phase phase;
    const tg_node *loop;
    int64_t trip_count;
    int32_t segment;
    tg_value guard;
} tg_graph;

void tg_graph_init(tg_graph *graph, int32_t replica_count);
void tg_graph_release(tg_graph *graph);

/* Records a failure, unless there is one already, and returns TG_NO_VALUE. */
tg_value tg_graph_fail(tg_graph *graph, tg_status status, const char *format, ...) TG_PRINTF(3);
/* Records the status of a call that has set its own message. Returns whether the graph is still sound. */
bool tg_graph_check(tg_graph *graph, tg_status status);
/* Names the layer of the nodes that follow. */
void tg_graph_enter(tg_graph *graph, const char *layer);

/* A value that no node computes. The name is copied. */
tg_value tg_graph_source(tg_graph *graph, tg_role role, const char *name, tg_dtype type,
                         const tg_shape *shape);
/* Both copy their data. A scalar has rank 0. */
tg_value tg_graph_constant(tg_graph *graph, tg_dtype type, const tg_shape *shape, const void *data);
tg_value tg_graph_scalar(tg_graph *graph, tg_dtype type, double value);
/* A value like another, which no node computes, in the graph's present stage. */
tg_value tg_graph_copy_source(tg_graph *graph, tg_value source);
void tg_graph_add_result(tg_graph *graph, const char *name, tg_value value);

/* For operators that draw random numbers: int64 [2], the seed and the step, and a stream number that no other
 * node of the model has. An element's position in the stream is its place in the step's whole batch:
 * (micro_batch * replica_count + replica) * elements + index. */
tg_value tg_graph_random_state(tg_graph *graph, int32_t *out_stream);

/* Adds a node, copying its attributes, and gives its outputs; after a failure they are TG_NO_VALUE. */
typedef struct tg_outputs {
    tg_value at[TG_MAX_OUTPUTS];
} tg_outputs;
tg_outputs tg_graph_add(tg_graph *graph, const tg_op *op, const void *attributes, const tg_value *inputs,
                        int32_t input_count);
#define TG_ADD(graph, op, attributes, ...)                                                                   \
    tg_graph_add(graph, op, attributes, (const tg_value[]){__VA_ARGS__},                                     \
                 (int32_t)(sizeof((const tg_value[]){__VA_ARGS__}) / sizeof(tg_value)))
#define TG_APPLY(graph, op, attributes, ...) (TG_ADD(graph, op, attributes, __VA_ARGS__).at[0])

/* Pointers to values and nodes stay valid as the graph grows. TG_NO_VALUE reads as an f32 scalar. */
const tg_value_info *tg_graph_info(const tg_graph *graph, tg_value value);
static inline const tg_shape *tg_graph_shape(const tg_graph *graph, tg_value value) {
    return &tg_graph_info(graph, value)->shape;
}
static inline tg_dtype tg_graph_type(const tg_graph *graph, tg_value value) {
    return tg_graph_info(graph, value)->type;
}
/* The node that computes `value` if its operator is `op`, else NULL: for matching patterns. */
const tg_node *tg_graph_made_by(const tg_graph *graph, tg_value value, const tg_op *op);
/* The value whose memory this one is: itself, or what it reshapes. */
tg_value tg_graph_storage(const tg_graph *graph, tg_value value);
/* Whether the value is a parameter, a buffer or a constant. */
bool tg_graph_is_weight(const tg_graph *graph, tg_value value);
/* Whether it is a buffer or a constant, or derived from such. Work on it is then seldom repeated. */
bool tg_graph_is_fixed(const tg_graph *graph, tg_value value);
/* That of the node which computes the value's storage. A guard's own is the one that it is nested in. */
tg_value tg_graph_guard_of(const tg_graph *graph, tg_value value);
/* Whether a guard is the other one, or nested in it. All are nested in TG_NO_VALUE. */
bool tg_graph_is_within(const tg_graph *graph, tg_value guard, tg_value outer);

/* Rewriting. A pass takes the nodes out of the graph, and then keeps each one or builds its replacement. */
typedef void (*tg_rewrite_fn)(tg_graph *graph, tg_node *node, void *context);
/* Calls `rewrite` on each node, with replaced inputs resolved and the graph's layer, stage, phase and guard
 * set. */
tg_status tg_graph_rewrite(tg_graph *graph, tg_rewrite_fn rewrite, void *context);
void tg_graph_keep(tg_graph *graph, tg_node *node);
void tg_graph_replace(tg_graph *graph, tg_value old_value, tg_value new_value);
/* What a value has been replaced by, or else itself. */
tg_value tg_graph_resolve(const tg_graph *graph, tg_value value);
/* Drops the nodes that neither lead to a result nor have an effect. */
tg_status tg_graph_prune(tg_graph *graph);

void tg_graph_print(const tg_graph *graph, FILE *file);

#endif
