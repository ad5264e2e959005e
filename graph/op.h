/* An operator: a shape rule, a gradient and a tiling rule with its cost. Passes know operators only through
 * this table. docs/operators.md shows how to add one. */
#ifndef TG_GRAPH_OP_H
#define TG_GRAPH_OP_H

#include "graph/graph.h"
#include "graph/tiling.h"

typedef struct tg_signature {
    tg_dtype type;
    tg_shape shape;
    bool full_precision;
} tg_signature;

static inline tg_signature tg_signature_like(const tg_graph *graph, tg_value x, bool full_precision) {
    return (tg_signature){tg_graph_type(graph, x), *tg_graph_shape(graph, x), full_precision};
}

/* The `infer` of a node with nothing to check, whose result is like its first input. */
static inline int tg_infer_like_input(tg_graph *graph, const tg_node *node, tg_signature *out) {
    *out = tg_signature_like(graph, node->inputs[0], false);
    return 1;
}

/* One node's part of the backward pass. */
typedef struct tg_backward {
    tg_graph *graph;
    const tg_node *node;
    tg_value of_output[TG_MAX_OUTPUTS]; /* gradients; TG_NO_VALUE for an output that has none */
    bool wanted[TG_MAX_INPUTS];
    tg_value shared[TG_MAX_INPUTS]; /* start as TG_NO_VALUE: for work that serves several inputs */
    tg_value *copies;               /* by value of a backward pattern: what it has become, or TG_NO_VALUE */
} tg_backward;

/* The elements of a value that can reach a loss or a returned output in a step: those where an f32 mask is
 * not 0. It broadcasts to `frame`, which is some reshaping of the value. See compiler/dead_rows.c. */
typedef struct tg_live {
    tg_value mask;
    tg_shape frame;
} tg_live;

#define TG_ALL_LIVE ((tg_live){.mask = TG_NO_VALUE})

/* Whether a value can be computed cheaply before the rest of the step, as a mask must be. */
typedef enum tg_foresight { TG_NOT_KNOWN, TG_KNOWN_WITH_GRADIENT, TG_KNOWN_AHEAD } tg_foresight;

/* What is live of one node's results. */
typedef struct tg_demand {
    tg_graph *graph;
    const tg_node *node;
    bool is_read[TG_MAX_OUTPUTS]; /* true of the first, if there is only one */
    tg_live of_output[TG_MAX_OUTPUTS];
    tg_foresight foresight[TG_MAX_INPUTS];
    tg_value shared; /* starts as TG_NO_VALUE: for work that serves several inputs */
    /* For the rule to set. Bit i: at some finite value of input i, the result or its slope is not finite. */
    uint32_t poles;
} tg_demand;

/* How a producer with an epilogue (see kernels/matmul.h) can do a pointwise node's work before its store. */
typedef enum tg_fusion { TG_FUSES_AS_CALL, TG_FUSES_AS_ADD, TG_FUSES_AS_RELU, TG_FUSES_AS_GATE } tg_fusion;

/* In one core's cycles: what a product would spend on narrowing an operand in its own vertices, and on
 * multiplying. */
typedef struct tg_narrowing_cost {
    double narrowing, product;
} tg_narrowing_cost;

/* One member's share of a node, of which a tensor-parallel group has split one axis. A result that does not
 * follow the axis is a term of a sum over the members. See compiler/tensor_parallel/. */
typedef struct tg_part {
    const tg_node *node;
    int32_t axis;          /* of its tiling rule; a pointwise node's split may run on into later ones */
    tg_split_layout along; /* how the axis is split */
    tg_value inputs[TG_MAX_INPUTS];
    tg_split_layout result; /* how its first result is split, if it is */
    tg_shape shape;         /* of this member's first result */
} tg_part;

/* The node's operator on the part's inputs. */
static inline tg_outputs tg_part_rebuild(tg_graph *graph, const tg_part *part, const void *attributes) {
    return tg_graph_add(graph, part->node->op, attributes, part->inputs, part->node->input_count);
}

/* The `build_part` of a node whose attribute is its result's shape. */
static inline tg_outputs tg_part_of_shape(tg_graph *graph, const tg_part *part) {
    return tg_part_rebuild(graph, part, &part->shape);
}

/* What a member has of the axis. */
static inline int64_t tg_part_extent(const tg_part *part) {
    return part->along.outer * tg_split_run(&part->along);
}

struct tg_op {
    const char *name;
    size_t attribute_bytes;

    /* Checks the inputs and describes the outputs. Returns their number, after tg_graph_fail if need be. */
    int (*infer)(tg_graph *graph, const tg_node *node, tg_signature *out_outputs);

    /* Optional. Builds the form of the node that suits the target, with packed weights, before gradients are
     * taken; it returns the first output's replacement, or TG_NO_VALUE to keep the node as it is. */
    tg_value (*prepare)(tg_graph *graph, const tg_node *node, const tg_target *target);

    /* Optional, both or neither, for a node that can read its first input, a weight, in the packing that
     * another node wants. The first says whether that is cheaper than packing it in every step. The second
     * builds the replacement of the node's one output, or returns TG_NO_VALUE if it cannot take that packing.
     */
    bool (*prefers_packed)(const tg_graph *graph, const tg_node *node);
    tg_value (*read_packed)(tg_graph *graph, const tg_node *node, tg_value packed, const tg_packing *packing);

    /* Optional, for a node that is x * scale + shift, where x is its first input and the other two have one
     * f32 for each channel. Builds those two, or returns false if this node is not of that form. */
    bool (*as_affine)(tg_graph *graph, const tg_node *node, tg_value *out_scale, tg_value *out_shift);
    /* Optional, for a node that is linear in its second input: builds that input for a result whose channels
     * are each multiplied by their factor, or returns TG_NO_VALUE. */
    tg_value (*scale_weight)(tg_graph *graph, const tg_node *node, tg_value factors);

    /* Builds the gradient of one wanted input, or returns TG_NO_VALUE where it is zero. Activations are asked
     * for first, and their nodes become the stage's I action; nodes built for weights become its W action. */
    tg_value (*gradient)(tg_backward *backward, int input);

    /* Optional, for a node of the backward pass whose result is the gradient of a ReLU's output: builds the
     * gradient of the ReLU's input more cheaply than by gating that result, or returns TG_NO_VALUE. */
    tg_value (*gate)(tg_graph *graph, const tg_node *node, tg_value rectified);

    /* Optional, for a node of one output that is a pointwise function of its first input, given a few figures
     * that follow from the others: builds those, and the output again from a pointwise node. */
    tg_value (*as_pointwise)(tg_graph *graph, const tg_node *node);

    /* Optional. Gives the elements of an input that the live results read. The others may then hold any
     * finite numbers, and must get a gradient of zero. With no rule every element is live. */
    tg_live (*live)(tg_demand *demand, int input);

    /* Optional, for a node that can skip dead rows: builds the mask that it takes as one more input, or
     * returns TG_NO_VALUE. A mask of rank 1 has an element for each row of the result. */
    tg_value (*live_rows)(const tg_demand *demand);

    /* Optional, for a product, after gradients are taken. If the method is faster for this node, builds
     * narrow forms of its inputs (see graph/ops/narrow.h), and changes the node to take them. */
    void (*narrow)(tg_graph *graph, tg_node *node, const tg_target *target, tg_method method);
    /* Optional, for one that does without a form, an input, if that is TG_NO_VALUE. */
    tg_narrowing_cost (*narrowing_cost)(const tg_graph *graph, const tg_node *node, const tg_target *target,
                                        int input);
    /* Optional, for a product that has stayed f32. If it gains by kernels/matmul_paired.h, builds its result
     * that way. Otherwise it returns TG_NO_VALUE. */
    tg_value (*pair_terms)(tg_graph *graph, const tg_node *node, const tg_target *target);

    /* Optional, after gradients are taken, for a node of one output that works on whole lines. If one takes
     * more than this many bytes, builds the output from nodes that can be cut along it; else returns
     * TG_NO_VALUE. */
    tg_value (*divide)(tg_graph *graph, const tg_node *node, double workspace_bytes);

    /* Optional, for a node whose attributes hold an extent, or whose kernel must know where its operands lie
     * in the whole: builds it again on one member's parts. Any other is just given those as its inputs. */
    tg_outputs (*build_part)(tg_graph *graph, const tg_part *part);

    /* Describes the kernel call. Operators that only rename or move a value have none. One that `prepare`
     * always replaces states only its axes and its cost. */
    void (*tile)(const tg_graph *graph, const tg_node *node, tg_tiling *tiling);

    /* Optional, for a loop: after gradients are taken, builds the nodes that replace this one, and gives the
     * values of its outputs, of which only those that are read are needed. The first nodes run once. Those
     * that are added after it sets the graph's `trip_count` run in turn that many times; they pass state from
     * trip to trip by updating it in place, and go along sequences with tg_tiled_by_trip. The loop's own
     * `tile` only states its cost. */
    tg_outputs (*expand)(tg_graph *graph, const tg_node *node, const bool *is_read);

    /* Each element of the results depends on the same element of the inputs, so the node can run on its
     * producer's blocks while they are in cache. Its tiling comes from tg_tiling_pointwise, and its kernel
     * gives the same bits for any reshaping of its operands, never looks at their origins, and takes no
     * scratch. */
    bool is_pointwise;
    /* Each row of the results depends on the same row of the inputs. Its tiling's last operand is its first
     * result, and its kernel takes any run of a block's rows, and no scratch. So it can skip dead rows, and
     * run in the vertices of a node that has the same grid. */
    bool is_row_wise;
    tg_fusion fusion;
    /* Where its last two axes are rows and columns, after any of samples, and its results do not follow the
     * rows, the vertices that write an input may take its partial results. Its kernel then gets views of any
     * rank for the operands that follow the rows: see kernels/simd/row_runs.h. */
    bool sums_rows;
    enum { TG_OPENS_PATTERN = 1, TG_CLOSES_PATTERN } pattern; /* see graph/ops/custom_gradient.h */
    /* See graph/ops/control.h. */
    enum { TG_OPENS_LOOP = 1, TG_CLOSES_LOOP, TG_LEAVES_LOOP } in_loop;
    bool is_alias;        /* the output is the first input's memory under another shape */
    bool is_transfer;     /* brings its first input through a channel; see graph/ops/transfer.h */
    bool runs_on_host;    /* see graph/ops/host.h */
    bool has_effect;      /* kept, and never evaluated when compiling, even if nothing uses its outputs */
    uint32_t updates;     /* bit i: input i is changed in place. Implies an effect */
    bool knows_member;    /* its result differs between a group's members, so it is never evaluated when
                             compiling */
    bool joins_parts;     /* its `build_part` gives whole results, and not terms of a sum */
    bool stops_gradient;  /* has no gradient rule because its gradient is zero, as for a comparison */
    const void *function; /* for a family of operators that share their rules */
};

#endif
