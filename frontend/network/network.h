/* Inside a network: its values and nodes, and the passes that complete it when it becomes a model. */
#ifndef TG_FRONTEND_NETWORK_NETWORK_H
#define TG_FRONTEND_NETWORK_NETWORK_H

#include "frontend/network/model.h"
#include "io/tensors/contents.h"

enum {
    TG_ABSENT = -1, /* in place of a value's number */
    TG_NETWORK_MAX_NODES = 1 << 18,
    TG_NETWORK_MAX_VALUES = 1 << 20
};

typedef enum tg_origin { TG_FROM_INPUT, TG_FROM_CONSTANT, TG_FROM_WEIGHT, TG_FROM_NODE } tg_origin;

/* What an input takes, or what a file says that an output gives. Sizes may be TG_SIZE_ values. */
typedef struct tg_declaration {
    bool has_shape;
    tg_dtype type;
    tg_shape shape;
    const char *symbols[TG_MAX_RANK];
} tg_declaration;

/* What an exporter recorded about an initialiser. */
typedef enum tg_exported_as {
    TG_EXPORTED_UNMARKED,
    TG_EXPORTED_PARAMETER,
    TG_EXPORTED_BUFFER
} tg_exported_as;

/* What a file leaves open about an initialiser, as bits. Either stops training; see merges.h. */
enum {
    TG_DOUBT_MERGED = 1, /* if it is trained: it may stand for several parameters */
    TG_DOUBT_FOLDED = 2  /* if it is a constant: it was computed from a parameter */
};

typedef enum tg_exporter {
    TG_EXPORTER_NONE, /* the network is not a file's */
    TG_EXPORTER_OTHER,
    TG_EXPORTER_TEGULA,
    TG_EXPORTER_TORCHSCRIPT, /* PyTorch's with dynamo=False, and nothing after it */
    TG_EXPORTER_PYTORCH      /* its other one, or either and then an optimiser */
} tg_exporter;

/* A parameter or buffer of the program that PyTorch's dynamo exporter was given. */
typedef struct tg_recorded_tensor {
    const char *placeholder, *name; /* "p_fc_weight" and "fc.weight" */
    bool is_parameter;
    int32_t value; /* that stands for it, or TG_ABSENT */
} tg_recorded_tensor;

/* What a file says of itself beside its metadata. A saved model keeps it. The texts may be NULL. */
typedef struct tg_description {
    const char *domain, *doc_string, *graph_name, *graph_doc_string;
    int64_t model_version;
} tg_description;

typedef struct tg_network_value {
    const char *name;
    tg_origin origin;
    const tg_declaration *declaration; /* of an input, and perhaps of an output */
    const tg_array *array;             /* of a constant, and of a weight as it was given */
    tg_weight *weight;
    int32_t producer;
    int32_t root;        /* see tg_network_root */
    bool is_initializer; /* a file's, which does not say whether it is a weight */
    tg_exported_as exported_as;
    bool is_computed;        /* by the exporter, and so not in a module's own form or under its name */
    const char *folded_from; /* the exporter's list of what it was computed from, or NULL */
    const char *copy_of;     /* the initialiser that the exporter had merged it with, or NULL */
    bool is_restored;        /* a weight that the export lacked, as do weights saved with its merges kept */
    const tg_array *stored;  /* the initialiser that it was before a node came to derive it, or NULL */
    uint8_t doubt;
    bool is_copied; /* another value has its `array` too */
    bool is_default, is_output;
    bool is_assigned;   /* by a node */
    bool is_read;       /* some node needs more than its shape and type */
    bool is_static;     /* something reads its elements when compiling */
    bool is_activation; /* its elements depend on those of an input */
    int32_t next;       /* in its hash chain */
} tg_network_value;

typedef struct tg_network_node {
    const char *op_type, *domain, *name; /* the last two may be "" */
    const char *scope;                   /* the path of the module that an exporter found it in, or NULL */
    const char *call;                    /* PyTorch's record of the call that it came from, or NULL */
    const char *layer;
    int32_t *inputs, *outputs;
    int32_t input_count, output_count;
    tg_attribute *attributes;
    int32_t attribute_count;
    const struct tg_operator *rules; /* NULL for an operator that we lack */
} tg_network_node;

struct tg_network {
    tg_status status;
    char message[1024];
    int32_t opset;
    bool marks_parameters; /* its exporter recorded which initialisers were parameters */
    tg_exporter exporter;
    TG_LIST(tg_recorded_tensor) signature;
    const char *lost_parameter; /* one that the exported program used and the file lacks, or NULL */
    tg_description description;
    tg_contents memory; /* its heap holds everything small; its blocks are mapped files and large arrays */
    TG_LIST(tg_network_value) values;
    TG_LIST(tg_network_node) nodes;
    TG_LIST(int32_t) inputs, outputs;
    TG_LIST(int32_t) defaults; /* constants and weights that are inputs instead, where the data has them */
    int32_t *buckets;
    int32_t bucket_count;
};

tg_status tg_network_set_opset(tg_network *network, int64_t opset);
/* The first failure of the builder, with its message set again. */
tg_status tg_network_status(const tg_network *network);
/* A value's number, or TG_ABSENT. */
int32_t tg_network_find(const tg_network *network, const char *name);
/* Adds a value as it is, but for a copy of its name: what it points to must last as long as the network. */
tg_status tg_network_define(tg_network *network, tg_network_value value);
/* Lets data take the place of a constant or weight. The declaration is copied. */
tg_status tg_network_add_default(tg_network *network, int32_t value, const tg_declaration *declaration);
/* Turns a real constant into a weight. */
tg_status tg_network_make_weight(tg_network *network, int32_t value, bool is_parameter);

static inline int32_t tg_node_input(const tg_network_node *node, int32_t index) {
    return index < node->input_count ? node->inputs[index] : TG_ABSENT;
}
const tg_attribute *tg_node_attribute(const tg_network_node *node, const char *name);
/* Whether the node is this operator of ONNX's own. */
bool tg_node_is(const tg_network_node *node, const char *op_type);
/* Its operator and something to call it by, for a message. */
const char *tg_node_type_label(const tg_network_node *node);
const char *tg_node_label(const tg_network *network, const tg_network_node *node);
/* The value that this one only renames, casts, reshapes or transposes, or else itself. */
int32_t tg_network_root(const tg_network *network, int32_t value);

bool tg_name_ends_with(const char *name, const char *end);
/* Whether it is what the TorchScript exporter calls a tensor that it has computed. */
bool tg_is_computed_name(const char *name);

typedef struct tg_module_name {
    char text[256];
} tg_module_name;
/* The module that a node with a name such as "/block/fc/MatMul" is in. */
tg_module_name tg_module_of_path(const char *path);

/* Sets `root`, `is_read`, `is_static` and `is_activation`. Every node's operator must be known. */
void tg_network_mark_values(tg_network *network);
/* Decides which of a file's initialisers are parameters, running statistics and constants. */
tg_status tg_network_choose_weights(tg_network *network);
/* Gives a layer to each node that has none. */
tg_status tg_network_name_layers(tg_network *network);

#endif
