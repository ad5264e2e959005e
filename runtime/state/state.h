/* An executor's state: its models' variables on its devices, an optimiser's slots and step counts, and its
 * progress, which is the random state too. Programs bind to it, and own only their temporaries. */
#ifndef TG_RUNTIME_STATE_STATE_H
#define TG_RUNTIME_STATE_STATE_H

#include "runtime/state/device_copy.h"
#include "runtime/state/optimizer_state.h"
#include "tegula/executor.h"

typedef struct tg_state {
    char name[256]; /* of its first model, for messages */
    tg_machine_options machine;
    tg_devices devices;
    const char *offload_dir; /* of the program that is being bound */
    bool has_mesh; /* the ranks' places have been settled, by the first binding or by a copy that it shares */
    tg_optimizer_state *optimizer;
    tg_progress progress;
    /* The loss scale that training last asked for: 0 for a dynamic one, and NaN before it has asked. */
    double asked_scale;
    tg_progress dynamic; /* as it was when the scale stopped being dynamic */
    int64_t passes;      /* steps outside training, since the last in it or since the progress was set */
    tg_transfer_counts transfers;
    bool is_unread; /* it has trained since the host last read any weight */
} tg_state;

/* What one store of a program stands for. */
typedef struct tg_binding {
    const tg_store *store;
    const tg_weight *weight;
    tg_variable *variable; /* the weight's, or its slot's or gradient's */
    tg_device_copy *copy;  /* NULL while the program is not on the devices */
} tg_binding;

/* All of a program's. Starts as {0}. */
typedef struct tg_bindings {
    const tg_model *model;
    const tg_compilation *compiled;
    tg_optimizer_state *optimizer;
    tg_binding *items; /* by store */
    int32_t count;
    bool has_changes;
    tg_parameter **parameters; /* by row of the rates */
    int32_t parameter_count;   /* none for the backward entry */
    const tg_device_copy **by_tensor;
    int64_t fixed_versions; /* the sum over what the program does not change, when it was last brought up to
                               date */
} tg_bindings;

/* A request's find_settled. Its context is a tg_settled_search. */
typedef struct tg_settled_search {
    tg_state *state;
    const tg_optimizer_state *optimizer;
    const tg_bindings *detached; /* NULL, or those of a training program that is off the devices for now */
} tg_settled_search;
bool tg_state_find_settled(const tg_request *request, const char *name, const char *slot,
                           tg_store_layout *layout);

/* Finds the variables, and adds the slots that are new. It takes no device memory. Release the result either
 * way. */
tg_status tg_bindings_create(const tg_model *model, const tg_compilation *compiled,
                             tg_optimizer_state *optimizer, tg_bindings *out_bindings);
/* After unbinding. */
void tg_bindings_release(tg_bindings *bindings);
/* Makes the parameters' slots those of the program's optimiser. Returns whether any were another kind's, and
 * so have started afresh. */
bool tg_bindings_claim_slots(const tg_bindings *bindings);
/* Marks its copies as counted or not, and gives the bytes on their fullest tiles of those that were not. */
int64_t tg_bindings_count_copies(const tg_bindings *bindings, bool are_counted);
bool tg_bindings_are_fresh(const tg_bindings *bindings);
/* Whether a weight has been given another variable for its gradient since. */
bool tg_bindings_are_outdated(const tg_bindings *bindings);
/* Whether newer weights than the program's lie on its own devices, in another layout. */
bool tg_bindings_are_displaced(const tg_state *state, const tg_bindings *bindings);

/* Settles the mesh, if this is the first program. */
void tg_state_place(tg_state *state, const tg_program *program);
/* Shares the copies that the devices have, and makes the others. */
tg_status tg_state_bind(tg_state *state, tg_bindings *bindings);
/* What is downloaded if it would be lost with its copy. Gradients count as weights. */
typedef enum tg_keep { TG_KEEP_NOTHING, TG_KEEP_WEIGHTS, TG_KEEP_ALL } tg_keep;
/* A failure leaves some bound. */
tg_status tg_state_unbind(tg_state *state, tg_bindings *bindings, tg_keep keep);
/* When it drops its last program of the model, whose weights must not point to it any longer. */
void tg_state_leave_model(const tg_state *state, const tg_model *model);

/* Makes every copy fresh. `out_is_changed` says whether one that the program does not change is new since the
 * last time. A program that `is_attaching` takes up edits of the host's weights. */
tg_status tg_state_update(tg_state *state, tg_bindings *bindings, bool is_attaching, bool *out_is_changed);
/* The program is writing what it changes, so those copies alone are fresh. */
void tg_state_mark_trained(tg_state *state, const tg_bindings *bindings);
/* For a program that leaves its all-gathers to its next step. `deferred` is by tensor, or NULL for none. */
void tg_bindings_mark_scattered(const tg_bindings *bindings, const bool *deferred);
/* On all ranks together: gathers the scattered copies, but for those that the program gathers itself.
 * `is_entering` if it has not made the executor's last call. */
tg_status tg_state_gather(const tg_state *state, const tg_bindings *bindings, const bool *deferred,
                          bool is_entering);
void tg_state_count_slots(tg_state *state, tg_direction direction);

/* Whether another state has trained it since the host last read it. */
bool tg_variable_has_other_trainer(const tg_variable *variable, const tg_state *state);
/* Makes the host's copy fresh. */
tg_status tg_variable_download(tg_variable *variable);
/* Reads the newest elements, and keeps none on the host. `weight` is NULL for a slot. */
tg_status tg_variable_get(const tg_variable *variable, const tg_model *model, const tg_weight *weight,
                          float *out_elements);
/* Writes new elements to the device copies, or without any to the host's. */
tg_status tg_variable_set(tg_variable *variable, const float *elements);
/* Counts the times that devices have been given weights which the host lacks, in the whole process. */
int64_t tg_device_writes(void);
/* Writes the model with these f32 arrays as its weights, in the format that the name of `path` asks for. */
tg_status tg_model_write(tg_model *model, const tg_array *weights, const char *path);

void tg_state_start_progress(tg_state *state, const tg_options *options);
/* For training that asks for this loss scale, or with 0 for a dynamic one, which goes on where it was left.
 */
void tg_state_scale_loss(tg_state *state, double asked);
tg_status tg_progress_check(const tg_progress *progress);
/* Counts steps outside training, for an executor that has not trained; or takes them back. */
void tg_progress_count_passes(tg_progress *progress, int64_t count);
/* Counts an update, which is skipped if its gradients overflowed. */
void tg_progress_count_update(tg_progress *progress, bool scales_dynamically, bool overflowed);

#endif
