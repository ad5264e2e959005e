/* How a model is compiled: what to compute, on which machine, and in what layout.
 *
 * The initialisers are macros, which tell the library the size that the caller was compiled with. */
#ifndef TEGULA_OPTIONS_H
#define TEGULA_OPTIONS_H

#include <math.h>

#include "tegula/state.h"

TG_BEGIN_DECLS

typedef enum tg_mode {
    TG_MODE_TRAINING,
    TG_MODE_EVALUATION, /* losses and accuracy, with running statistics and no dropout */
    TG_MODE_INFERENCE   /* the model's outputs */
} tg_mode;

typedef enum tg_loss_kind {
    TG_LOSS_CROSS_ENTROPY,
    TG_LOSS_NLL,
    TG_LOSS_BCE, /* on logits */
    TG_LOSS_MSE,
    TG_LOSS_L1,
    TG_LOSS_HUBER,
    TG_LOSS_OUTPUT, /* the model computes the loss itself; its mean is taken */
    TG_LOSS_PRODUCT /* a micro-batch's sum of output x label: the label is the output's gradient */
} tg_loss_kind;

/* An output whose name starts so is there for a head alone, and is never returned. */
#define TG_HIDDEN_OUTPUT_PREFIX "tegula."

/* One term of the loss: the mean over a step's valid elements, times `weight`. */
typedef struct tg_head {
    tg_loss_kind kind;
    const char *output; /* NULL: the model's only output */
    const char *label;  /* the array to compare with; NULL: "label" */
    double weight;
} tg_head;

typedef enum tg_optimizer_kind {
    TG_OPTIMIZER_SGD,
    TG_OPTIMIZER_ADAM,
    TG_OPTIMIZER_ADAMW,
    TG_OPTIMIZER_NONE, /* no update: for an executor that only returns gradients */
    TG_OPTIMIZER_LAMB,
    TG_OPTIMIZER_RMSPROP,
    TG_OPTIMIZER_NETWORK /* the caller's own; see tegula/update.h */
} tg_optimizer_kind;

/* Other hyper-parameters for the parameters whose names match. NaN keeps the optimiser's own. */
typedef struct tg_parameter_group {
    const char *patterns; /* shell patterns, with commas between */
    double learning_rate, weight_decay, momentum, beta1, beta2, epsilon;
} tg_parameter_group;
/* A group that changes nothing yet. Zeros would not do: they are values. */
#define TG_PARAMETER_GROUP_INIT(patterns)                                                                    \
    { patterns, NAN, NAN, NAN, NAN, NAN, NAN }

typedef enum tg_decay {
    TG_DECAY_NONE,
    TG_DECAY_STEP,  /* StepLR: times `decay_factor` after every `decay_steps` */
    TG_DECAY_COSINE /* CosineAnnealingLR: down to `decay_factor` of the rate over `decay_steps`, then level */
} tg_decay;

/* PyTorch's formulas, and for LAMB PopTorch's. */
typedef struct tg_optimizer {
    size_t size;
    tg_optimizer_kind kind;
    double learning_rate, weight_decay;
    double momentum; /* SGD and RMSprop */
    bool nesterov;
    double beta1, beta2, epsilon;     /* Adam, AdamW and LAMB. RMSprop's alpha is beta2 */
    double clip_norm;                 /* of all gradients together; 0 for none */
    const tg_parameter_group *groups; /* a parameter belongs to the first that it matches */
    int32_t group_count;
    /* Step n of the first `warmup_steps` has n / warmup_steps of the rates. The decay starts after them. */
    tg_decay decay;
    int64_t warmup_steps, decay_steps;
    double decay_factor;

    bool centered;           /* RMSprop */
    bool no_bias_correction; /* Adam, AdamW and LAMB */
    /* In LAMB's trust ratio a weight's norm counts as at most this. 0 makes the ratio 1. */
    double max_weight_norm;
    const double *group_max_weight_norms; /* NULL, or one for each group; NaN keeps the optimiser's own */
    /* For TG_OPTIMIZER_NETWORK, which reads no other member but `clip_norm`. An executor retains it; for
     * anything else it must last. With NULL, programs are compiled but make no step. */
    struct tg_model *update;
} tg_optimizer;

/* PyTorch's defaults for that optimiser, except that SGD's learning rate is 0.01. */
#define tg_optimizer_init(optimizer, kind) tg_optimizer_init_sized(optimizer, kind, sizeof(tg_optimizer))
TG_API void tg_optimizer_init_sized(tg_optimizer *optimizer, tg_optimizer_kind kind, size_t size);
/* What the learning rates are multiplied by in the step that follows the first `steps`; NaN for an
 * optimiser that is not valid. */
TG_API double tg_optimizer_rate_factor(const tg_optimizer *optimizer, int64_t steps);

typedef enum tg_exchange_mode {
    TG_EXCHANGE_DIRECT,  /* a device's tiles share one arena and read in place */
    TG_EXCHANGE_ISOLATED /* each tile has a private arena, and exchanges copy */
} tg_exchange_mode;

/* The simulated machine, and how it is run. Only the first three affect results. */
typedef struct tg_machine_options {
    size_t size;
    const char *target;  /* "host" (or NULL), a preset such as "a100", a JSON file, or such a file's text */
    int64_t tile_count;  /* 0: the target's */
    int64_t tile_memory; /* bytes; 0: the target's */
    tg_exchange_mode exchange;
    int32_t worker_count; /* 0: as many as the process may use */
    bool steal_within_device;
    bool offline;        /* only compile: the executor takes no device memory, and can be saved but not run */
    uint64_t chaos_seed; /* not 0: to show up races, work is shared and stolen in a random order */
    struct tg_ranks *ranks; /* that share the devices; NULL: this process has them all. See tegula/ranks.h */
    /* The ranks get whole replicas as far as they can, and not stages first: for calls with `own_rows`. */
    bool deals_replicas_first;
} tg_machine_options;

#define tg_machine_options_init(options) tg_machine_options_init_sized(options, sizeof(tg_machine_options))
TG_API void tg_machine_options_init_sized(tg_machine_options *options, size_t size);

/* A micro-batch that takes the arrays whole, whatever their shapes. It allows no accumulation or replicas. */
enum { TG_WHOLE_ARRAYS = -1 };

/* What a program does. See tegula/executor.h. */
typedef enum tg_entry_point {
    TG_ENTRY_STEP,     /* forward, backward and update, fused; outside training, forward alone */
    TG_ENTRY_BACKWARD, /* tg_executor_forward and tg_executor_backward */
    TG_ENTRY_UPDATE    /* tg_executor_update, which needs only the model's weights */
} tg_entry_point;

/* The least accuracy of matrix products, in PyTorch's words: that of f32, of TF32 or of bf16. */
typedef enum tg_matmul_precision { TG_MATMUL_HIGHEST, TG_MATMUL_HIGH, TG_MATMUL_MEDIUM } tg_matmul_precision;

/* What the replicas divide among them: the optimiser's state, or the weights and gradients too (ZeRO-3). */
typedef enum tg_shard { TG_SHARD_OPTIMIZER, TG_SHARD_WEIGHTS } tg_shard;

/* What may be kept in a device's large memory. They are bits, to be joined with `|`. */
enum { TG_OFFLOAD_OPTIMIZER = 1, TG_OFFLOAD_WEIGHTS = 2, TG_OFFLOAD_ACTIVATIONS = 4, TG_OFFLOAD_ALL = 7 };

enum { TG_CACHED_PROGRAMS = 32 };

/* What the pointers refer to is copied. */
typedef struct tg_options {
    size_t size;
    tg_mode mode;
    const tg_head *heads; /* none: the values that the model marks as its loss, or else its default loss */
    int32_t head_count;
    const tg_optimizer *optimizer;     /* NULL: the model's own */
    const tg_machine_options *machine; /* NULL: the host */
    tg_dtype precision;                /* of activations and their gradients: TG_F32, TG_BF16 or TG_F16 */

    /* One step takes accumulate x replicas x micro_batch rows, in that order. A micro-batch of 0 is the
     * model's own batch size, or 32; in inference it is TG_WHOLE_ARRAYS. */
    int64_t micro_batch;
    int32_t accumulate, replicas;

    int32_t devices;      /* per replica */
    int32_t chunks;       /* stages per device; 0: what the schedule needs */
    const char *schedule; /* a name or a CSV file; NULL: 1f1b, or interleaved with several chunks */
    const char *split;    /* each later stage's first layer, with commas between; NULL: automatic */
    const char *costs;    /* a costs file for the schedule search and the cuts; NULL: the static model */
    double memory;        /* the search's limit on peak activations; 0: what fits, up to 2 x devices */
    bool recompute;

    uint64_t seed; /* of shuffling and dropout */
    bool shuffle;

    /* In training a call gives the loss alone, unless it is asked for the model's outputs too, or for the
     * gradients of some inputs and parameters. Each of those is returned as "NAME.grad". */
    bool return_outputs;
    const char *const *gradients;
    int32_t gradient_count;
    /* What the loss is multiplied by, so that small half-precision gradients survive. 0: dynamic scaling
     * if `precision` or `weight_precision` is TG_F16, and otherwise none. */
    double loss_scale;

    tg_optimizer_state *optimizer_state; /* NULL: the executor's own */
    tg_entry_point entry_point;          /* what is compiled at once; the others are at their first use */
    int32_t cached_programs;             /* the most that the executor keeps; 0: TG_CACHED_PROGRAMS */

    /* Inference obeys the `training_mode` of an ONNX file's dropouts and batch norms. Without this it has no
     * dropout, and uses running statistics. */
    bool training_mode;
    tg_matmul_precision matmul_precision;
    /* tg_executor_backward writes each weight's gradient over the old one, and a weight that it does not
     * reach then has none. */
    bool overwrites_gradients;
    /* Recomputes only the layers that match these patterns, with commas between, and those inside them. */
    const char *recompute_layers;

    /* The devices that each stage spans. A job has replicas x devices x tensor_parallel in all. */
    int32_t tensor_parallel;
    tg_shard shard;
    int32_t offload;         /* TG_OFFLOAD_ bits */
    const char *offload_dir; /* where the host keeps its large memory; NULL: the system's temporary folder */
    bool fit;                /* adds the fastest sharding, offloading and recomputation that fit */
    /* Of weights and accumulated gradients on the devices. TG_F16 and TG_BF16 round stochastically. */
    tg_dtype weight_precision;
    /* Each step's report has the gradients' norm, even if nothing clips. See tg_executor_watch. */
    bool measures_gradient_norm;
} tg_options;

#define tg_options_init(options) tg_options_init_sized(options, sizeof(tg_options))
TG_API void tg_options_init_sized(tg_options *options, size_t size);
/* How large matrix products multiply under these options, on this CPU: "f32", "int16", "bf16" or "amx-bf16".
 */
TG_API tg_status tg_matmul_method(const tg_options *options, const char **out_name);

TG_END_DECLS
#endif
