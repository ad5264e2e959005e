/* The table of a network's operators. Each family is a file in operators/, with a line for each operator. */
#ifndef TG_FRONTEND_NETWORK_OPERATORS_H
#define TG_FRONTEND_NETWORK_OPERATORS_H

#include "frontend/network/attributes.h"

typedef struct tg_lowering tg_lowering;

/* A set of a node's inputs. */
#define TG_INPUT(index) (1U << (index))
#define TG_ALL_INPUTS (~0U)
static inline bool tg_has_input(uint32_t set, int32_t index) {
    return set >> tg_min(index, 31) & 1U;
}

/* A mask's value at or below this leaves a softmax nothing. */
#define TG_HIDDEN_SCORE (-1e4)

enum { TG_ANY_COUNT = INT32_MAX, TG_MIXED = -1 };

/* See control.h. Those that open come first. */
typedef enum tg_bracket {
    TG_BRACKET_NONE,
    TG_BRACKET_WHEN,
    TG_BRACKET_THEN,
    TG_BRACKET_LOOP,
    TG_BRACKET_SCAN,
    TG_BRACKET_ELSE,
    TG_BRACKET_END_WHEN,
    TG_BRACKET_END_IF,
    TG_BRACKET_END_LOOP
} tg_bracket;

typedef struct tg_operator {
    const char *name; /* "Conv", or with its domain "tegula.Print" */
    /* Adds the node to the graph and sets its outputs; see lowering.h. */
    void (*lower)(tg_lowering *lowering);
    int32_t least_inputs, most_inputs; /* the first `least_inputs` are never absent */

    /* For changing a file's fixed batch size, and called right after `lower`. It gives the axis of the
     * outputs whose slices each depend on just the same slice along `axis` of this input, and in the same
     * way; or TG_MIXED. Without it, or `reshapes`, a model that passes its batch to this operator keeps its
     * size. */
    int (*follow)(tg_lowering *lowering, int32_t input, int axis);
    bool reshapes; /* the result is its first input, reshaped or broadcast to sizes that are written out */
    bool needs_full_inputs; /* it does not broadcast a size of 1 along the axes that it follows */
    bool keeps_elements;    /* the result has its first input's elements, in some order or type */
    bool is_random;         /* each row has its own numbers, even where the inputs have no rows */

    const tg_attribute_rule *attributes; /* see TG_TAKES; NULL for none */
    int32_t redefined_in; /* the opset, if any, from which the same node gives another result */

    /* For an operator that marks a loss: adds that as a result, after the whole network; see tg_build. */
    void (*mark_loss)(tg_lowering *lowering);
    bool assigns;           /* to its first input */
    bool saves_as_identity; /* one of our own domain, which a saved model can do without */

    uint32_t static_inputs;   /* their elements are read when compiling */
    uint32_t unread_inputs;   /* only their shapes or types matter */
    uint32_t discrete_inputs; /* no gradient reaches them */
    uint32_t weight_inputs;   /* a file's initialiser here is a parameter, whatever it holds */

    tg_bracket bracket; /* a bracket has no `lower` */

    /* For operators that share a `lower`. */
    union {
        tg_value (*unary)(tg_graph *graph, tg_value x);
        tg_value (*binary)(tg_graph *graph, tg_value a, tg_value b);
        tg_value (*reduce)(tg_graph *graph, tg_value x, uint32_t dimensions, bool keep);
        tg_value (*compose)(tg_lowering *lowering, const tg_value *inputs);
    };
} tg_operator;

/* NULL when there is none. ONNX's own domain is "". */
const tg_operator *tg_operator_find(const char *domain, const char *op_type);
/* Fails with one message for all the operators that we lack, or for the first node with the wrong number of
 * inputs or a wrong attribute. */
tg_status tg_network_check_operators(const tg_network *network);

/* The families. Each ends with an entry that has no name. */
extern const tg_operator tg_attention_operators[], tg_control_operators[], tg_einsum_operators[],
    tg_elementwise_operators[], tg_host_operators[], tg_marker_operators[], tg_indexing_operators[],
    tg_linear_algebra_operators[], tg_loss_operators[], tg_movement_operators[], tg_norm_operators[],
    tg_product_operators[], tg_random_operators[], tg_recurrent_operators[], tg_reduction_operators[],
    tg_sampling_operators[], tg_shape_operators[], tg_window_operators[];

#endif
