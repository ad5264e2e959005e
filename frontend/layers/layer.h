/* Inside a layer, and what makes a kind of layer. docs/layers.md shows how to add a kind. */
#ifndef TG_FRONTEND_LAYERS_LAYER_H
#define TG_FRONTEND_LAYERS_LAYER_H

#include <stdatomic.h>

#include "base/alloc.h"
#include "base/shape.h"
#include "base/size.h"
#include "tegula/layer_run.h"

typedef struct tg_emitter tg_emitter;
typedef struct tg_initialization tg_initialization;

enum { TG_LAYER_PART_COUNT = TG_LAYER_REF + 1, TG_MAX_KIND_WEIGHTS = 4 };

/* What a tree's model is for. All but the last work in place on the tree's parameters. */
typedef enum tg_emit_purpose {
    TG_EMIT_DIRECT,
    TG_EMIT_SAMPLE, /* the same while initialising, when debug hooks do not fire */
    TG_EMIT_UPDATE, /* no nodes, and every parameter that is set */
    TG_EMIT_MODEL   /* the user's, with a copy of the parameters that are set */
} tg_emit_purpose;

/* A dimension, parameter, gradient, attribute or reference. A gradient that is unset may hold zeros. */
typedef struct tg_entry {
    bool is_set;
    bool is_lent; /* the elements of `value` are the caller's */
    int64_t dim;
    tg_array value;         /* a parameter, a gradient, or what `attribute` holds */
    tg_attribute attribute; /* points into `value` */
    tg_layer *target;       /* retained, unless it is the layer that holds the entry */
    tg_variable *variable;  /* what programs and optimisers know a parameter by, wherever its elements are */
    char name[];
} tg_entry;

/* A parameter as a model sees it. */
typedef struct tg_weight_spec {
    const char *param; /* its name in the layer: "W" */
    const char *key;   /* the last part of its name in the model: "weight" */
    tg_shape shape;
    tg_initializer initializer;
    bool is_statistic;
} tg_weight_spec;

typedef struct tg_layer_kind {
    const char *name;
    bool is_wrapper;    /* its child needs no label */
    bool only_combines; /* it is no layer of its own in a plan */
    int width_axis;     /* of the samples that give nI and nO: 1, -1 for the last, or 0 for none */

    /* Optional. Works out the weights from the dimensions, into TG_MAX_KIND_WEIGHTS zeroed specs. */
    tg_status (*describe_weights)(const tg_layer *layer, tg_weight_spec *out_specs);
    /* Optional. Initialises the children, where they do not simply all take the layer's input. */
    tg_status (*initialize)(tg_initialization *initialization, tg_layer *layer, const tg_array *x,
                            const tg_array *y);
    /* Adds the nodes of one use, and returns the name of their result. */
    const char *(*emit)(tg_emitter *emitter, tg_layer *layer, const char *x);
} tg_layer_kind;

struct tg_layer {
    tg_status status; /* the failed layers are constants with nothing else in them */
    atomic_int references;
    int64_t id;
    int64_t edited; /* when what its network is made from last changed, by a clock that all layers share */
    const tg_layer_kind *kind;
    char *name, *label;
    TG_LIST(tg_layer *) children;
    TG_LIST(tg_entry *) parts[TG_LAYER_PART_COUNT];
    tg_heap heap; /* of the entries and their lists. An entry is never removed */
    TG_LIST(tg_shim) shims;
    tg_context context;           /* of the user's functions */
    tg_layer_functions functions; /* of a custom layer */
    tg_debug_hooks hooks;         /* of a debug layer */

    /* For using the tree from here directly. */
    tg_model *models[TG_EMIT_MODEL]; /* the latest for each purpose */
    struct tg_executor *executor;
    void (*destroy_executor)(struct tg_executor *executor);
    uint64_t seed; /* of dropout */
    int64_t update_count;
    bool is_running;

    tg_layer *next_to_free;
};

/* Building. Each step passes a failed layer on, so a constructor needs no checks. */

/* The failed layer for a status whose message has been set. */
tg_layer *tg_layer_failed(tg_status status);
/* Returns `layer` if the status is TG_OK; otherwise releases it and returns a failed layer. */
tg_layer *tg_layer_unless(tg_layer *layer, tg_status status);
tg_layer *tg_layer_new(const tg_layer_kind *kind, const char *name);
/* A size of TG_INFER leaves the dimension unset. */
tg_layer *tg_layer_with_dim(tg_layer *layer, const char *name, int64_t size);
tg_layer *tg_layer_with_param(tg_layer *layer, const char *name);
tg_layer *tg_layer_with_attr(tg_layer *layer, tg_attribute attribute);
/* The layer must be new, and so in no other's tree. */
tg_layer *tg_layer_with_children(tg_layer *layer, tg_layer *const *children, int32_t count);
/* Names the layer after its children, as "a>>b" or "residual(a)". */
tg_layer *tg_layer_named_after_children(tg_layer *layer, const char *before, const char *between,
                                        const char *after);

#define TG_INTEGER(name, value) ((tg_attribute){name, TG_ATTRIBUTE_INTEGER, .integer = (value)})
#define TG_REAL(name, value) ((tg_attribute){name, TG_ATTRIBUTE_REAL, .real = (value)})
#define TG_TEXT(name, value) ((tg_attribute){name, TG_ATTRIBUTE_TEXT, .text = (value)})
#define TG_INTEGERS(name, values, n)                                                                         \
    ((tg_attribute){name, TG_ATTRIBUTE_INTEGERS, .count = (n), .integers = (values)})

/* Reading what a kind needs. A user may have changed any of it, so each checks. */
tg_status tg_layer_need_dim(const tg_layer *layer, const char *name, int64_t *out_size);
tg_status tg_layer_need_attr(const tg_layer *layer, const char *name, tg_attribute_kind kind,
                             tg_attribute *out_attribute);

void tg_layer_touch(tg_layer *layer);
/* Bounds the passes that recurse, and that follow a shared layer at each of its uses. */
tg_status tg_layer_check_nesting(int32_t depth, int32_t uses);
/* Fails if `child`, or a reference beneath it, leads to `layer`. */
tg_status tg_layer_check_no_cycle(const tg_layer *layer, tg_layer *child);

/* NULL when the name is not declared. */
tg_entry *tg_layer_find(const tg_layer *layer, tg_layer_part part, const char *name);
/* Sets a parameter, gradient or attribute, and declares it if need be. It takes over an array that is not
 * lent, whether or not it succeeds. A parameter of a new shape loses its gradient. */
tg_status tg_layer_give(tg_layer *layer, tg_layer_part part, const char *name, tg_array value, bool is_lent);
/* The same with a new copy of `value`, or zeros if that has no data. */
tg_status tg_layer_put(tg_layer *layer, tg_layer_part part, const char *name, const tg_array *value,
                       tg_dtype type);
/* Unsets an entry of `layer`. */
void tg_entry_clear(const tg_layer *layer, tg_entry *entry);
/* Sets a reference, without checking that the target is in the tree. */
void tg_entry_point_at(const tg_layer *layer, tg_entry *entry, tg_layer *target);
/* The attribute that `value` stands for, as in tg_entry. It points into `value`. */
tg_status tg_attribute_from_array(const char *name, tg_attribute_kind kind, const tg_array *value,
                                  tg_attribute *out_attribute);

tg_status tg_context_copy(const tg_context *context, tg_context *out_copy);
void tg_context_release(const tg_context *context);

void tg_swap_bytes(void *a, void *b, size_t size);
/* Checks an array from the caller, which needs no name, and no elements unless `needs_data`. */
tg_status tg_array_check_given(const tg_array *array, bool needs_data);
/* Fills `target` from as many elements of `source`, or with zeros if that has no data. */
void tg_array_convert(const tg_array *source, const tg_array *target);
/* Like tg_array_create, into another type. */
tg_status tg_array_create_as(const tg_array *source, tg_dtype type, tg_array *out_array);

#endif
