/* The passes, in the order in which they run, and what they hand to each other. */
#ifndef TG_COMPILER_PASSES_H
#define TG_COMPILER_PASSES_H

#include "compiler/compile.h"
#include "graph/op.h"

#define TG_LOSS_LAYER "loss"

enum { TG_MAX_FUSED = 8 };
/* A smaller value stays in cache when it is stored, so nothing is gained by making it in its reader's
 * vertices. */
enum { TG_LEAST_MOVED_ELEMENTS = 1 << 15 };

/* Nodes that run as one vertex: any node, and pointwise or row-wise nodes that follow it on the blocks of one
 * of its results. A transfer or a host call is a cluster of its own. */
typedef struct tg_cluster {
    const tg_node *nodes[TG_MAX_FUSED];
    int32_t node_count;
    tg_value chain;               /* that result, or TG_NO_VALUE */
    int32_t operand_count;        /* at most, before any conversion */
    int32_t first_set, set_count; /* the compute sets that it becomes */
} tg_cluster;

typedef struct tg_phase_instruction {
    int32_t instruction;
    tg_phase phase;
} tg_phase_instruction;
typedef TG_LIST(tg_phase_instruction) tg_instruction_list;

/* Of a value that is stored in the weights' precision. */
typedef struct tg_rounding {
    uint64_t key;          /* of its random numbers */
    tg_value random_state; /* of its stage; TG_NO_VALUE unless the program changes the value */
    bool is_narrow;
    bool is_per_replica; /* the replicas hold different numbers in it */
} tg_rounding;

/* A gradient whose norm a step only reports. */
typedef struct tg_measured_gradient {
    tg_value value;
    float share;      /* of its squares that each replica and member counts */
    tg_value squares; /* their sum, from the pass `norm` on; or TG_NO_VALUE */
} tg_measured_gradient;

typedef struct tg_compiler {
    const tg_request *request;
    const tg_options *options;
    tg_compilation *out;
    tg_graph *graph;
    tg_program *program;
    const tg_target *target;
    tg_heap heap; /* for what is needed only while compiling */

    tg_costs *given_costs; /* of each stage, from the options' file; or NULL */
    /* By value of the model: a product's mask, in whose dead rows the value may be zeros; or TG_NO_VALUE. */
    tg_value *row_mask_of;
    int32_t masked_value_count;
    tg_value *gradient_of; /* by value of the forward graph */
    int32_t forward_value_count;
    TG_LIST(tg_measured_gradient) measured;
    TG_LIST(tg_cluster) clusters;
    int32_t *cluster_of;    /* by value: the cluster that computes it, or TG_NONE */
    int32_t *reads;         /* by value: how many inputs of nodes, and results, are stored in it */
    tg_rounding *roundings; /* by value, of those that there were at fusion */
    /* Each stage's instructions for one micro-batch; and, across stages, those before and after the
     * micro-batches.
     */
    tg_instruction_list *stage_instructions;
    tg_instruction_list begin_instructions, update_instructions;
} tg_compiler;

/* Settles the number of stages, and reads the file of costs. */
tg_status tg_pass_shape(tg_compiler *compiler);
/* Builds the model's graph, and gives its inputs, outputs and loss terms their ports. */
tg_status tg_pass_heads(tg_compiler *compiler);
/* In its place for an update alone: adds the weights, as and where the state has them. */
tg_status tg_pass_weights(tg_compiler *compiler);
/* Folds a fixed scale and shift of each channel into the fixed weights before it. */
tg_status tg_pass_scales(tg_compiler *compiler);
/* Leaves the graph that one member of a tensor-parallel group runs. */
tg_status tg_pass_tensor_parallel(tg_compiler *compiler);
/* Lets each operator take the form that suits the target, and stores weights packed. */
tg_status tg_pass_packing(tg_compiler *compiler);
/* Measures the layers, and gives each node its stage. */
tg_status tg_pass_cuts(tg_compiler *compiler);
/* Chooses the order of the actions, and each stage's device. */
tg_status tg_pass_schedule(tg_compiler *compiler);
/* Gives the nodes that can skip rows a mask of those that matter in a step. */
tg_status tg_pass_dead_rows(tg_compiler *compiler);
/* Makes each stage self-contained: its own weights and inputs, and transfers for the rest. */
tg_status tg_pass_stages(tg_compiler *compiler);
/* Appends the backward pass. */
tg_status tg_pass_gradients(tg_compiler *compiler);
/* Appends accumulation, the sums over stages and replicas, clipping and the optimiser. */
tg_status tg_pass_updates(tg_compiler *compiler);
/* Runs a large head, its loss and their gradients over slices of rows. */
tg_status tg_pass_serialize(tg_compiler *compiler);
/* Moves a large share of a gradient down to the node that adds it to the others. */
tg_status tg_pass_defer(tg_compiler *compiler);
/* Makes cheap values again in the backward pass, where large stashes would hold them. */
tg_status tg_pass_rematerialize(tg_compiler *compiler);
/* Replaces the nodes that need a longer line than a tile can work on. */
tg_status tg_pass_divide(tg_compiler *compiler);
/* Replaces each loop by the nodes of its body. */
tg_status tg_pass_loops(tg_compiler *compiler);
/* Gives large products narrow forms of their operands, where the options allow and the target gains. */
tg_status tg_pass_narrow(tg_compiler *compiler);
/* Outside training, has large f32 products pair their terms, where the target gains. */
tg_status tg_pass_pairs(tg_compiler *compiler);
/* Makes a batch or group norm pointwise where it can then share a pass with its activation. */
tg_status tg_pass_pointwise_norms(tg_compiler *compiler);
/* Appends the sum of the gradients' squares, for a step that only reports their norm. */
tg_status tg_pass_norm(tg_compiler *compiler);
/* Groups the nodes into clusters. */
tg_status tg_pass_fusion(tg_compiler *compiler);
/* Gives a tensor, and its precision, to every value that outlives its vertex. */
tg_status tg_pass_tensors(tg_compiler *compiler);
/* Counts what the layers ask of memory, and shows that to the request's reviewer. */
tg_status tg_pass_demand(tg_compiler *compiler);
/* Cuts each cluster into vertices, and maps vertices and tensors to tiles. */
tg_status tg_pass_mapping(tg_compiler *compiler);
/* Leaves each variable on the tiles where the state has it, and records the layouts. */
tg_status tg_pass_stores(tg_compiler *compiler);
/* Makes the instructions of each stage. */
tg_status tg_pass_instructions(tg_compiler *compiler);
/* Moves the work on weights that never change into the program's set-up. */
tg_status tg_pass_setup(tg_compiler *compiler);
/* Repeats segments of the forward pass in the backward pass, in place of stashing their activations. */
tg_status tg_pass_recompute(tg_compiler *compiler);
/* Puts weights' gradients where they hide a tensor-parallel group's collectives. */
tg_status tg_pass_overlap(tg_compiler *compiler);
/* Leaves each replica a shard of each weight, and gathers the weight for each use. */
tg_status tg_pass_shard(tg_compiler *compiler);
/* Moves tensors to the large memory, and loads and stores them around each use. */
tg_status tg_pass_offload(tg_compiler *compiler);
/* Makes the update's shards views of their whole tensors. */
tg_status tg_pass_views(tg_compiler *compiler);
/* Makes each stage's functions, sizes its stashes, and calls the functions in the schedule's order. */
tg_status tg_pass_calls(tg_compiler *compiler);
/* Gives each direct channel its count of slots. */
tg_status tg_pass_rings(tg_compiler *compiler);

static inline tg_status tg_compiler_may_go_on(const tg_compiler *compiler) {
    const tg_request *request = compiler->request;
    return request->may_go_on ? request->may_go_on(request->reviewer) : TG_OK;
}

/* A table of `count` entries that are all -1, or NULL. It lasts until the end of compiling. */
int32_t *tg_compiler_table(tg_compiler *compiler, int64_t count);

/* In a rewrite: the node gives way to what stands for its first result, unless that is TG_NO_VALUE. */
static inline void tg_keep_or_replace(tg_graph *graph, tg_node *node, tg_value replacement) {
    if (replacement == TG_NO_VALUE)
        tg_graph_keep(graph, node);
    else
        tg_graph_replace(graph, node->outputs[0], replacement);
}

/* The layout that the state has for a weight, or its slot, in a stage or with TG_NONE in the first that has
 * it. */
bool tg_find_settled(tg_compiler *compiler, const char *name, const char *slot, int32_t stage, bool is_shard,
                     tg_store_layout *out_layout);
/* The same for a value of the graph, in any stage. False unless it is a weight. */
bool tg_find_settled_weight(tg_compiler *compiler, tg_value value, tg_store_layout *out_layout);
/* Whether the pass `shard` will replace a store by shards. */
bool tg_store_will_be_sharded(const tg_compiler *compiler, const tg_store *store);
/* A source like a weight, in the graph's present stage, that is stored packed. */
tg_value tg_add_packed(tg_graph *graph, tg_value weight, const tg_packing *packing);

/* Adds a port, and returns its number, or TG_NONE once the graph has failed. For one from the devices, the
 * value becomes a result of the graph. */
int32_t tg_port_add(tg_compiler *compiler, tg_port_kind kind, int32_t index, const char *name,
                    tg_value value);
/* Adds a value that a new port fills, in the graph's present stage. */
tg_value tg_port_add_source(tg_compiler *compiler, tg_port_kind kind, int32_t index, const char *name,
                            tg_dtype type, const tg_shape *shape);

tg_status tg_tensor_add(tg_compiler *compiler, tg_value value, tg_dtype type, const char *layer);
/* The tensor that stores a value or what it reshapes, or TG_NONE. */
static inline int32_t tg_tensor_of(const tg_compiler *compiler, tg_value value) {
    return compiler->out->tensor_of.items[tg_graph_storage(compiler->graph, value)];
}
void tg_clusters_print(const tg_compiler *compiler, FILE *file);

/* By value: whether it depends on nothing but constants and weights that stay as they are during a step. */
bool *tg_find_weight_only(tg_compiler *compiler);
bool tg_node_is_weight_only(const tg_node *node, const bool *weight_only);
/* Whether the options ask for a layer to be recomputed. */
bool tg_recomputes_layer(const tg_options *options, const char *layer);
/* The rows of logits that a serialised head holds at a time. */
int64_t tg_head_slice_rows(const tg_target *target, int64_t rows, int64_t classes);
bool tg_gradient_is_returned(const tg_compiler *compiler, const tg_value_info *source);

/* The share of a tile's memory that one vertex's regions and scratch may take. */
#define TG_WORKSPACE_SHARE 0.2
static inline double tg_workspace_limit(const tg_target *target) {
    return TG_WORKSPACE_SHARE * (double)(target->tile_bytes - target->code_bytes);
}

#endif
