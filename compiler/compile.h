/* The compiler: from a model's graph to a program, with what an executor needs to feed it and to find its
 * weights. It reads no weights and takes no device memory. */
#ifndef TG_COMPILER_COMPILE_H
#define TG_COMPILER_COMPILE_H

#include "frontend/network/model.h"
#include "graph/graph.h"
#include "graph/optimizers/optimizer.h"
#include "io/datasets/feed.h"
#include "kernels/kernel.h"
#include "tegula/layout.h"
#include "tegula/schedule.h"
#include "tiles/program.h"

/* Limits on a layout, far above real use. */
enum { TG_MAX_REPLICAS = 4096, TG_MAX_ACCUMULATE = 65536, TG_MAX_HEADS = 256 };

typedef enum tg_port_kind {
    /* To the devices, for each micro-batch. */
    TG_PORT_DATA,       /* an input or a label */
    TG_PORT_VALID_ROWS, /* int32: the rows that are not padding */
    /* The same, as the backward pass begins. */
    TG_PORT_SEED, /* of head `index`: loss scale x weight / valid elements in the step, or 0 for padding */
    TG_PORT_OUTPUT_GRADIENT,
    /* To the devices, once in a step. */
    TG_PORT_RANDOM_STATE,
    TG_PORT_RATES,   /* a row for each weight that is updated */
    TG_PORT_SCALARS, /* of an update network */
    TG_PORT_CLIP_LIMIT,
    /* From the devices, for each micro-batch. */
    TG_PORT_OUTPUT,
    TG_PORT_INPUT_GRADIENT,
    TG_PORT_TOTALS, /* of head `index` */
    /* From each replica, once in a step. */
    TG_PORT_WEIGHT_GRADIENT, /* one stage's share */
    TG_PORT_USES,            /* of the weight in row `index` of the rates; with none it is not updated */
    TG_PORT_SQUARES,         /* of all the gradients */
    /* To or from a host call. */
    TG_PORT_HOST_CALL
} tg_port_kind;

static inline bool tg_port_is_result(tg_port_kind kind) {
    return kind >= TG_PORT_OUTPUT && kind <= TG_PORT_SQUARES;
}

static inline bool tg_port_is_setting(tg_port_kind kind) {
    return kind >= TG_PORT_RANDOM_STATE && kind <= TG_PORT_CLIP_LIMIT;
}

static inline bool tg_port_is_per_micro_batch(tg_port_kind kind) {
    return !tg_port_is_setting(kind) && (kind < TG_PORT_WEIGHT_GRADIENT || kind > TG_PORT_SQUARES);
}

/* A stream of the program, which has the port's number. */
typedef struct tg_port {
    tg_port_kind kind;
    int32_t index;
    tg_feed about;
    int32_t result; /* the graph's, for what comes from the devices; else TG_NONE */
} tg_port;

/* How and where a variable lies on the devices. It is settled once, and later programs take it as it is. */
typedef struct tg_store_layout {
    int32_t stage, stage_count, device;
    uint64_t cut;      /* a hash of the name of the stage's first layer */
    bool is_shard;     /* each replica holds its own flat piece of the packed elements */
    bool is_offloaded; /* it lies in the large memory, and `blocks` are only where it is loaded to */
    bool is_packed;
    tg_packing packing;
    tg_dtype type;  /* f32, or the weights' precision */
    tg_shape shape; /* on one device */
    tg_blocks blocks;
    /* Each member of a tensor-parallel group holds a part, and it is the part that is packed and sharded. */
    tg_split_layout split;
} tg_store_layout;

/* A tensor of the program that is a copy of a variable: a weight, or one of its slots. */
typedef struct tg_store {
    const char *name; /* the weight's */
    const char *slot; /* NULL for the weight itself */
    tg_value value;
    int32_t tensor;
    tg_store_layout layout;
    bool is_copy; /* another store of the program holds the same */
    bool changes; /* while the program runs */
} tg_store;

/* What a program has compiled in of the optimiser. */
typedef struct tg_update_form {
    const tg_optimizer_rule *rule;
    unsigned slots;     /* those of the rule's that it keeps, as bits */
    bool takes_norm;    /* of the gradients, to clip them or to find an overflow */
    bool measures_norm; /* only to report it; see compiler/gradient_norm.h */
    tg_model *network;  /* the optimiser's update, which a compilation retains; or NULL */
} tg_update_form;

tg_update_form tg_update_form_of(const tg_options *options);

static inline bool tg_update_forms_equal(const tg_update_form *a, const tg_update_form *b) {
    return a->rule->build == b->rule->build && a->rule->slots == b->rule->slots && a->slots == b->slots &&
           a->takes_norm == b->takes_norm && a->measures_norm == b->measures_norm && a->network == b->network;
}

/* One term of the loss. */
typedef struct tg_term {
    tg_loss_kind kind;
    double weight;
    int32_t label,
        totals;     /* ports. A term may have no label, and one that is seeded from outside has no totals */
    int32_t result; /* of the graph, at which its backward pass starts */
    tg_value seed, output_gradient;
    int64_t items;  /* in a micro-batch */
    bool has_rows;  /* its items belong to rows, so that padding can be left out */
    bool sums_rows; /* it is one number, which grows with the rows */
} tg_term;

/* What a layer's tensors take on one device, before any is sharded, offloaded or recomputed. */
typedef struct tg_layer_demand {
    double parameters; /* the elements that are trained */
    double trained_bytes, frozen_bytes;
    double stash_bytes;   /* of one micro-batch */
    double working_bytes; /* the most that one compute set reads and writes, weights apart */
    double largest_weight_bytes;
} tg_layer_demand;

/* A run of nodes between which there may be a cut, with its static costs for one micro-batch. */
typedef struct tg_layer_cost {
    const char *name;
    int32_t stage;
    double seconds[TG_PHASE_COUNT];
    double weight_bytes;                    /* with gradients and optimiser state */
    double gradient_bytes, optimizer_bytes; /* those parts of it */
    double
        shared_bytes; /* of weights that an earlier layer has too, with a gradient for each that is trained */
    bool is_recomputed;
    double stash_bytes, kept_bytes; /* what the backward pass reads, and the part that W reads */
    double cut_bytes;               /* what a cut after it would send forward */
    tg_layer_demand demand;
} tg_layer_cost;

/* A stash's class is named for when it is written and when it is last read. */
typedef enum tg_slot_class { TG_SLOTS_F_TO_I, TG_SLOTS_F_TO_W, TG_SLOTS_I_TO_W } tg_slot_class;

typedef struct tg_stage {
    int32_t device;
    tg_stage_cost cost;
    double weight_bytes;
    int32_t functions[TG_ACTION_BACKWARD + 1]; /* a sequence instruction for each kind of action */
    int32_t slot_counts[TG_SLOT_CLASSES];
} tg_stage;

/* A call instruction, and the action of the schedule that it stands for. */
typedef struct tg_action_call {
    tg_action action;
    int32_t instruction;
} tg_action_call;

/* The context of a host call's instruction. */
typedef struct tg_host_site {
    const tg_node *node;
    int32_t first_port; /* its inputs' ports, and then its outputs' */
    void *context;      /* the request's */
} tg_host_site;

typedef tg_status (*tg_hook_fn)(void *context, const tg_frame *frame);

struct tg_compilation;

typedef struct tg_request {
    /* Adds the inputs, the nodes and the results to an empty graph. */
    tg_status (*build)(void *source, const tg_build *what, tg_graph *graph);
    void *source;
    const tg_model *model;
    const bool *frozen; /* as in a tg_build; an update takes the other weights */
    int32_t frozen_count;
    /* Optional. Finds the layout that a weight or its slot has been given already, for the layout's
     * `stage_count`, `is_shard` and `stage`, where TG_NONE is any. It is called with `settled_context`. */
    bool (*find_settled)(const struct tg_request *request, const char *name, const char *slot,
                         tg_store_layout *layout);
    void *settled_context;
    tg_options options;       /* with nothing left to the model: see tg_request_for_model */
    const tg_dataset *sample; /* may be NULL */
    const tg_target *target;  /* NULL: what the options say */
    const double
        *stash_limits; /* by device, for `auto`, in the unit of tg_stage.cost; NULL: it estimates them */
    tg_head default_head;
    tg_optimizer optimizer;
    tg_machine_options machine;
    /* The program calls the first two around every step, with `context`, and the third with a tg_host_site.
     */
    tg_hook_fn begin_step, end_step, call_host;
    void *context;
    /* Optional. Sees the layers and their demands before anything is mapped, and may stop the compiler. */
    tg_status (*review)(void *reviewer, const struct tg_compilation *outline);
    tg_status (*may_go_on)(void *reviewer); /* optional; it is asked often, and may stop it too */
    void *reviewer;
} tg_request;

/* The part of the next function's checks that a change of layout can fail. */
tg_status tg_check_layout(const tg_options *options);

/* Checks the options, and fills in what they leave to the model. The request points into itself, so it must
 * not be moved. */
tg_status tg_request_for_model(tg_model *model, const tg_options *options, const tg_dataset *sample,
                               tg_request *out_request);

/* TG_INVALID if one of the optimiser's groups has none of the model's weights, but for an update alone. */
tg_status tg_check_groups(const tg_model *model, const tg_options *options);

typedef struct tg_compilation {
    tg_graph graph;
    tg_program program;
    tg_isa isa;
    tg_mode mode;
    tg_entry_point entry_point;
    tg_layout layout;    /* with what `fit` has added to the options */
    int64_t micro_batch; /* 0: arrays are taken whole */
    int32_t micro_batch_count;
    bool scales_dynamically;
    tg_update_form form;
    int32_t scalar_count; /* that its update network reads */
    bool follows_state;   /* it has taken some settled layout */

    TG_LIST(tg_port) ports;
    TG_LIST(tg_store) stores;
    TG_LIST(const char *) updated; /* the weights, by row of the rates */
    TG_LIST(int32_t) stashes;      /* the tensors that a forward pass leaves for its backward pass */
    TG_LIST(tg_term) terms;
    TG_LIST(tg_layer_cost) layers;
    int32_t stage_count;
    bool cuts_are_given;  /* by a file of costs or by the state, so they would not come out the same again */
    bool cuts_are_forced; /* memory has moved them from where they would be fastest */
    double least_device_bytes; /* that the fullest device needs, however it is mapped */
    tg_stage *stages;
    tg_schedule *schedule;         /* NULL unless it makes whole training steps */
    TG_LIST(tg_action_call) calls; /* in the program's order */
    int32_t begin, update;         /* the sequence instructions before and after the calls */
    TG_LIST(int32_t) tensor_of;    /* by value: the tensor that stores it, or TG_NONE */
    int32_t step_count_tensor;     /* int64: how many steps a run makes */
} tg_compilation;

/* With TEGULA_PRINT set to a pass's name, or to `all`, that pass prints its result on standard error. */
tg_status tg_compile(const tg_request *request, tg_compilation **out_compilation);
void tg_compilation_destroy(tg_compilation *compilation);
TG_DEFINE_OWNED(tg_compilation)

static inline bool tg_recomputes(const tg_options *options) {
    return options->recompute || options->recompute_layers;
}

/* Whether some gradients are stored in f16, whose range needs a loss scale. */
static inline bool tg_has_f16_gradients(const tg_options *options) {
    return options->precision == TG_F16 || options->weight_precision == TG_F16;
}

/* The name or the file that the options ask for, or else the default. */
const char *tg_schedule_name(const tg_options *options);

/* A program for TG_ENTRY_BACKWARD has both of these entries, and any other only the first. */
enum { TG_FIRST_ENTRY, TG_BACKWARD_ENTRY };

#endif
