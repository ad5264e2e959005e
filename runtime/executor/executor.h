/* Inside an executor: a state, and a cache of executables that take turns with one arena. A program's loop
 * calls the host around every step: before it, to point the streams at the step's rows and settings, and
 * after it, to take the results. */
#ifndef TG_RUNTIME_EXECUTOR_EXECUTOR_H
#define TG_RUNTIME_EXECUTOR_EXECUTOR_H

#include <stdatomic.h>

#include "base/exact_sum.h"
#include "kernels/loss.h"
#include "runtime/engine/engine.h"
#include "runtime/executor/recorder.h"
#include "runtime/executor/settings.h"
#include "runtime/state/state.h"
#include "runtime/streams/feeder.h"

/* A compiled program, bound to the state. */
typedef struct tg_executable {
    tg_settings settings; /* it retains the model */
    tg_heap heap;
    tg_compilation *compiled;
    int64_t number; /* among the executor's compilations */
    int64_t tile_bytes, last_use;
    int64_t copies; /* micro-batches in a step, over all replicas */
    int32_t pins;   /* what keeps it in the cache: activations, a profile */
    bool has_followed_trainer;
    tg_bindings bindings;
    int32_t *groups; /* by row of the rates */
    int64_t groups_version;
    char *model_identity; /* see runtime/executor/identity.h */

    /* The data ports', and then those of the outputs' gradients. */
    tg_feed *feeds;
    int32_t *feed_ports;
    const void **fed;
    int32_t feed_count, gradient_feed_count;
    double (*totals)[TG_TOTAL_COUNT]; /* by term: of the last step's counted micro-batches */
    /* NULL unless there are other ranks. */
    struct tg_distributed *distributed;
    int32_t *port_devices; /* by port: the device that writes it, or TG_NONE */
    bool *reads_port;      /* by port: whether a device of this rank does */
    tg_feed_share *shares; /* by feed */
    /* By term, where a loss has classes: the step's valid labels, when they are summed over the ranks. */
    int64_t *valid_labels;
    bool sums_labels; /* in every step, since they are too many for a rank to read them all */

    /* While it is loaded. */
    tg_engine *engine;
    int64_t arena_generation;
    void **buffers; /* by port, in the arena; a feed's is the caller's, and changes with each step */
} tg_executable;

/* What a forward pass leaves for its backward pass. The stashes stay in the arena until something else needs
 * it. */
struct tg_activations {
    tg_executor *executor;
    tg_executable *executable;
    int64_t steps; /* before the pass, for the random state */
    int64_t valid_copies;
    char *stashes;
    int64_t valid_items[]; /* by term */
};

typedef enum tg_audience { TG_FOR_NOBODY, TG_FOR_FIRST_RANK, TG_FOR_OWN_REPLICAS, TG_FOR_ALL } tg_audience;

/* Over ranks: which results of a run's steps are wanted, and where. */
typedef struct tg_delivery {
    tg_audience audience;
    const bool *ports;     /* NULL for all */
    int64_t period;        /* the last step of each gives them */
    int64_t iterations;    /* the same, for weights' gradients */
    bool takes_last_round; /* of micro-batches, and no other */
} tg_delivery;

/* Where one run's rows come from, and where its results go. */
typedef struct tg_run {
    /* Gives a buffer for each feed, with all the rows of step `step` of the run. */
    tg_status (*fetch)(struct tg_run *run, const void **out_buffers);
    /* Optional. Called after each step that succeeded, with the results in the ports' buffers. */
    tg_status (*collect)(struct tg_run *run);
    /* Optional. The micro-batches of the step in hand that count for its totals, in place of the valid ones.
     */
    int64_t (*count_copies)(const struct tg_run *run);
    tg_delivery delivery;
    tg_executable *executable;
    tg_feeder *feeder; /* in place of `fetch` */
    int32_t entry;
    tg_activations *activations; /* of either entry of TG_ENTRY_BACKWARD */
    void *const *places;         /* NULL, or by port: the caller's array for a result, or NULL */
    int64_t valid_copies;        /* of each step; the others are padding. 0 stands for all */
    int64_t step;
    int64_t valid_rows; /* of the step in hand */
    double loss;        /* of a training step */
    double loss_scale;  /* that its gradients carry */
    uint64_t rows_hash; /* over ranks: of the caller's rows so far */
    /* Over ranks: the caller gives only the rows of this rank's replicas, and gets only their outputs. */
    bool has_own_rows;
    tg_span own_replicas;
    uint64_t own_rows_hash;
} tg_run;

/* The micro-batches of a step in the caller's arrays. */
static inline int64_t tg_run_given_copies(const tg_run *run) {
    int32_t replicas = run->executable->compiled->program.replica_count;
    return run->has_own_rows ? run->valid_copies / replicas * run->own_replicas.count : run->valid_copies;
}

typedef struct tg_call_state tg_call_state;

struct tg_executor {
    tg_state state;
    tg_target target;
    const struct tg_coordinator *coordinator; /* NULL unless there are other ranks */
    tg_optimizer optimizer, no_optimizer;     /* of the programs that train, and of the others */
    tg_heap heap, group_heap;
    TG_LIST(float) scalars; /* of an update network */
    int64_t groups_version;
    bool trains; /* or has; then the other modes' steps are not counted */
    atomic_bool stop_requested;
    bool must_stop; /* as the ranks have agreed */

    TG_LIST(tg_executable *) cache;
    int64_t compilations, uses;
    int64_t swept_at; /* the compilations when programs of destroyed models were last dropped */
    tg_executable *selected;

    bool is_attached;
    tg_arena arena;
    tg_executable *active;                                /* whose turn it is with the arena, or NULL */
    tg_activations *resident;                             /* whose stashes are there, or NULL */
    int64_t earlier_exchanged_bytes, far_exchanged_bytes; /* by engines that are gone, and on other ranks */

    tg_run *run;
    bool holds_rows; /* of the run's feeder */
    const tg_dataset *data;
    tg_feeder *feeder;      /* of the training data */
    int64_t feeder_step;    /* the step that it would give next */
    int64_t data_step_rows; /* in each of the progress's `data_steps`; 0 until there has been training data */
    bool shuffles_by_table; /* whatever the rows, as a run does that began before there was another way */
    char *data_identity;
    tg_call_state *call;
    tg_recorder *recorder; /* while it is being profiled */
    tg_executable *recorded;
    tg_watch_fn watcher;
    void *watcher_context;
};

/* For a request whose graph is not the model's own. */
tg_status tg_executor_from_request(tg_model *model, const tg_request *request, tg_executor **out_executor);
tg_status tg_executor_select_request(tg_executor *executor, tg_model *model, const tg_request *request);
/* A request for these settings. The caller destroys the sample that it points to. */
tg_status tg_executor_request(const tg_executor *executor, const tg_settings *settings,
                              tg_request *out_request, tg_dataset **out_sample);

/* TG_INVALID for a NULL executor, or one that is running; or, for the second, one that is not set for
 * training. */
tg_status tg_executor_check(const tg_executor *executor, const char *call);
tg_status tg_executor_check_training(const tg_executor *executor, const char *call);

/* The cached executable for these settings, or a new one. `sample` is optional: the dataset that their
 * samples are from, for messages. It stays in the cache at least until another has run. */
tg_status tg_executor_find(tg_executor *executor, const tg_settings *wanted, const tg_dataset *sample,
                           tg_executable **out_executable);
/* The same, with the shapes of these arrays where those decide anything. */
tg_status tg_executor_find_for(tg_executor *executor, tg_settings wanted, const tg_array *arrays,
                               int32_t count, tg_executable **out_executable);
tg_status tg_executor_find_for_data(tg_executor *executor, tg_settings wanted, const tg_dataset *data,
                                    tg_executable **out_executable);
/* The selected settings, for whole steps in this mode. */
tg_settings tg_executor_settings_for(const tg_executor *executor, tg_mode mode);
/* Compiles it again, or only binds it again, for the state as it is now. It must not be loaded. */
tg_status tg_executable_renew(tg_executor *executor, tg_executable *executable, bool compiles);
/* Drops those of destroyed models, and then the least recently used, down to the cache's size. */
tg_status tg_executor_trim_cache(tg_executor *executor);
void tg_executor_release_cache(tg_executor *executor, bool keeps_training);
/* Whether the host may have no room for the whole state, which then passes through it one tensor at a time.
 */
bool tg_executor_outgrows_host(const tg_executor *executor);
bool tg_executor_offloads_state(const tg_executor *executor);

/* `data_steps` for another number of rows in a step: the step of the same epoch that holds the next row.
 * Negative if that is too large to count. */
int64_t tg_place_in_data(int64_t data_steps, int64_t rows, int64_t old_step_rows, int64_t step_rows);

/* Gives it the arena and up-to-date weights, after attaching. */
tg_status tg_executor_activate(tg_executor *executor, tg_executable *executable);
/* Frees its engine. Its stashes are dropped, if they have not been spilled. */
void tg_executable_unload(tg_executor *executor, tg_executable *executable);
/* The same, and lets go of its copies of the state, of which nothing is lost. */
tg_status tg_executable_evict(tg_executor *executor, tg_executable *executable);
int64_t tg_executor_local_exchanged_bytes(const tg_executor *executor);

/* Starts the recorder afresh, on this executable or on none. */
void tg_executor_record(tg_executor *executor, tg_executable *executable);
/* Activates the run's executable, and makes the steps. */
tg_status tg_executor_run(tg_executor *executor, tg_run *run, int64_t steps);
tg_status tg_executor_begin_step(void *context, const tg_frame *frame);
tg_status tg_executor_end_step(void *context, const tg_frame *frame);
tg_status tg_executor_call_host(void *context, const tg_frame *frame);
/* Adds the totals in a port, of these replicas' counted micro-batches. The sums are exact, so that they do
 * not depend on which rank has which. */
void tg_run_add_totals(const tg_run *run, int32_t port, tg_span replicas, tg_exact_sum *sums);

/* One pass over every row. A model with no inputs has no feeder, and makes one step. */
tg_status tg_executor_open_sweep(tg_executor *executor, tg_mode mode, const tg_dataset *data, tg_run *run);
tg_status tg_executor_sweep(tg_executor *executor, tg_run *run);
tg_status tg_executor_open_feeder(const tg_executor *executor, const tg_executable *executable,
                                  const tg_dataset *data, tg_feeder **out_feeder);

void tg_call_state_destroy(tg_call_state *call);
/* The fewest accumulated micro-batches that the schedule allows and that make `count` over the replicas. */
tg_status tg_accumulation_for(const tg_options *options, int64_t count, int32_t *out_accumulate);

static inline int64_t tg_port_bytes(const tg_port *port) {
    return tg_shape_bytes(&port->about.shape, port->about.type);
}

#endif
