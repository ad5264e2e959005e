/* An executor is a state (weights, optimiser state and random state) on a machine, with the programs that
 * have been compiled for it: one for each shape, mode and set of trained parameters that it has met lately.
 * docs/c-api.md tells when weights move.
 *
 * One thread at a time may use an executor. Executors of different models are independent. Those of one model
 * that do not train may be created, run and destroyed on different threads at once, while nothing else uses
 * the model. */
#ifndef TEGULA_EXECUTOR_H
#define TEGULA_EXECUTOR_H

#include "tegula/data.h"
#include "tegula/model.h"

TG_BEGIN_DECLS

typedef struct tg_executor tg_executor;

/* Compiles, and uploads the model's weights. `sample` gives the shapes that the model leaves open, and may be
 * NULL when it leaves none but the batch. A plan that does not fit is TG_DOES_NOT_FIT, with the reason. */
TG_API tg_status tg_executor_create(tg_model *model, const tg_options *options, const tg_dataset *sample,
                                    tg_executor **out_executor);
/* Trained weights go back to the model first; over ranks, only a download brings them. */
TG_API void tg_executor_destroy(tg_executor *executor);
/* The same, but training that has not been downloaded is lost: for a model that is saved, and too large for
 * the host. */
TG_API void tg_executor_discard(tg_executor *executor);

/* Later calls run this model under these options, on the same state: the progress, the optimiser state unless
 * the options name another, and whichever weights the model shares with earlier ones. The machine, replicas,
 * devices, tensor parallelism, seed and size of the cache stay the executor's. The model's trained parameters
 * are read anew, and it is kept for as long as a program needs it. After a failure nothing has changed. */
TG_API tg_status tg_executor_select(tg_executor *executor, tg_model *model, const tg_options *options,
                                    const tg_dataset *sample);
/* How many programs it has compiled so far. */
TG_API int64_t tg_executor_compilations(const tg_executor *executor);

TG_API int64_t tg_executor_rows_per_step(const tg_executor *executor);
/* Of the first loss that takes class labels; 0 if none does. */
TG_API int64_t tg_executor_class_count(const tg_executor *executor);
/* Random data of the shapes that the executor takes, for timing. The caller destroys it. */
TG_API tg_status tg_executor_synthetic_data(const tg_executor *executor, tg_dataset **out_data);

/* Checks the training data and starts to stream it, from the place that the steps so far have reached. The
 * data must last until the executor is destroyed or given other data. */
TG_API tg_status tg_executor_set_data(tg_executor *executor, const tg_dataset *data,
                                      int64_t *out_steps_per_epoch);
/* Makes `steps` updates in one loop on the device; `out_losses`, unless NULL, gets each one's loss. A loss
 * that is not finite stops the loop with TG_FAILED; tg_executor_steps then tells how many steps came before
 * it. */
TG_API tg_status tg_executor_train(tg_executor *executor, int64_t steps, float *out_losses);
TG_API int64_t tg_executor_steps(const tg_executor *executor);
/* New hyper-parameters, from the next step. Only a change of form (another kind, or momentum or clipping
 * switched on or off) takes another program. The state is kept if the two kinds have the same slots. */
TG_API tg_status tg_executor_set_optimizer(tg_executor *executor, const tg_optimizer *optimizer);
/* What it was created or last selected with: nothing is left to the model, and the optimiser is the present
 * one. They last until the optimiser or the data is set, or another model is selected. */
TG_API const tg_options *tg_executor_options(const tg_executor *executor);

typedef struct tg_step_report {
    int64_t step; /* from 1 */
    double loss;
    double learning_rate; /* of the parameters that are in no group, after warm-up and decay */
    double gradient_norm; /* before clipping. It may be NaN without the options' `measures_gradient_norm` */
    double loss_scale;
} tg_step_report;
typedef void (*tg_watch_fn)(void *context, const tg_step_report *report);
/* The function is called after each whole training step, on the calling thread, and must not use the
 * executor. NULL ends that. */
TG_API void tg_executor_watch(tg_executor *executor, tg_watch_fn function, void *context);

/* Makes the call in progress, or else the next, return TG_STOPPED before its next step. The steps that it
 * made stand. Both may be called from any thread, and from a signal handler. Cancelling tells whether a
 * request was still waiting. */
TG_API void tg_executor_request_stop(tg_executor *executor);
TG_API bool tg_executor_cancel_stop(tg_executor *executor);

typedef struct tg_metrics {
    size_t size;
    double loss;
    double accuracy; /* 0..1, of the first head that has classes; NaN when none has */
} tg_metrics;
#define TG_METRICS_INIT                                                                                      \
    { .size = sizeof(tg_metrics) }

/* Checks that tg_executor_evaluate or tg_executor_infer would take the data. */
TG_API tg_status tg_executor_check_data(const tg_executor *executor, const tg_dataset *data);
/* Both use every row, and the model's newest trained weights, whatever the executor's mode. The caller
 * destroys `out_outputs`, which holds each output of the model under its name. `data` may be NULL for a model
 * with no inputs. */
TG_API tg_status tg_executor_evaluate(tg_executor *executor, const tg_dataset *data, tg_metrics *out_metrics);
TG_API tg_status tg_executor_infer(tg_executor *executor, const tg_dataset *data, tg_dataset **out_outputs);

/* Which micro-batches' outputs a call returns. Several are joined along their first dimension, and scalars
 * become a vector. */
typedef enum tg_output_mode {
    TG_OUTPUT_DEFAULT, /* TG_OUTPUT_FINAL in training, and else TG_OUTPUT_ALL */
    TG_OUTPUT_ALL,
    TG_OUTPUT_FINAL, /* each replica's last */
    TG_OUTPUT_SUM,   /* each replica's sum */
    TG_OUTPUT_EVERY  /* all those of the last iteration in each `period` */
} tg_output_mode;

typedef struct tg_call_options {
    size_t size;
    int64_t iterations; /* steps in one call */
    tg_output_mode output_mode;
    int64_t period;
    /* Over ranks: the arrays hold only the micro-batches of this rank's replicas, and so do the outputs. See
     * tg_ranks_position. */
    bool own_rows;
    /* Over ranks: outputs that may stay where they were made until a rank asks for them, as large ones then
     * do. The call leaves their arrays unfilled. See tg_executor_deferred_output. */
    const char *const *deferred_outputs;
    int32_t deferred_output_count;
} tg_call_options;

/* The number that tg_ranks_fetch_output takes for an output of the last call, or 0 if its array was filled.
 */
TG_API int64_t tg_executor_deferred_output(const tg_executor *executor, const char *name);

/* One iteration, and the default mode. */
#define tg_call_options_init(options) tg_call_options_init_sized(options, sizeof(tg_call_options))
TG_API void tg_call_options_init_sized(tg_call_options *options, size_t size);

/* How a call's rows become micro-batches. */
typedef struct tg_batch_split {
    int64_t iterations, micro_batch;
    int32_t accumulate;
    int32_t micro_batches; /* in a step. The rest of accumulate x replicas add nothing to any result */
} tg_batch_split;

/* Rows that iterations x accumulate x replicas divides are cut evenly. Others, such as a short last batch,
 * make as many of the iterations as divide them, each of the largest equal micro-batches below twice the
 * options' own. */
TG_API tg_status tg_split_batch(const tg_options *options, int64_t iterations, int64_t rows,
                                tg_batch_split *out_split);

/* Runs on arrays in memory, which are found by name and usually hold iterations x accumulate x replicas x
 * micro_batch rows in that order. Other rows are split as above, unless they are whole micro-batches that
 * need the options' `accumulate`. Those, and other sizes of the axes that the model leaves open, take another
 * program.
 *
 * `options` may be NULL. The outputs belong to the executor, and last until its next call: the model's, the
 * returned gradients (a parameter's is that of the last step's loss), and unless it is inference each
 * micro-batch's "loss". That is its share, so that the mean over a step is the step's loss however many
 * labels are ignored; a last micro-batch that is returned without the step's others has its own mean. */
TG_API tg_status tg_executor_call(tg_executor *executor, const tg_array *inputs, int32_t input_count,
                                  const tg_call_options *options, const tg_array **out_outputs,
                                  int32_t *out_output_count);

/* A training step in three parts. The forward pass gives what a call of one iteration would under
 * TG_OUTPUT_ALL, but for the gradients, and counts as a step. Any number of its activations may be open, with
 * any calls between; release them before the executor is destroyed. */
typedef struct tg_activations tg_activations;
TG_API tg_status tg_executor_forward(tg_executor *executor, const tg_array *inputs, int32_t input_count,
                                     tg_activations **out_activations, const tg_array **out_outputs,
                                     int32_t *out_output_count);
TG_API void tg_activations_release(tg_activations *activations);
/* Whether their backward pass reads a weight. One that it does not may change after the forward pass. */
TG_API tg_status tg_activations_need_weight(const tg_activations *activations, const tg_variable *weight,
                                            bool *out_is_needed);
/* Adds to each trained weight's gradient (see tg_variable_gradient), from the weights as they are now, and
 * gives the returned gradients. It may be repeated. It starts from the loss; a head of TG_LOSS_PRODUCT takes
 * its label, the output's gradient, here and not in the forward pass. */
TG_API tg_status tg_executor_backward(tg_executor *executor, tg_activations *activations,
                                      const tg_array *output_gradients, int32_t count,
                                      const tg_array **out_gradients, int32_t *out_gradient_count);
/* Updates each of the model's weights that has a gradient. That becomes zeros, and the weight then has none.
 */
TG_API tg_status tg_executor_update(tg_executor *executor);

/* The next call, forward pass or backward pass writes the outputs of these names straight into these arrays,
 * which must have their types and shapes, and last until then. It must be of one micro-batch. The loss and
 * the weights' gradients cannot be placed so, and a name that it does not return is passed over. */
TG_API tg_status tg_executor_place_outputs(tg_executor *executor, const tg_array *arrays, int32_t count);

/* Both run on the calling thread, between steps, which count from 0 in each call. Their arrays hold one
 * step's rows, and last until they return. A failure ends the call with that status. */
typedef tg_status (*tg_step_fn)(void *context, int64_t step, const tg_array *arrays, int32_t count);
/* Makes `steps` steps in one loop. `fill` writes the inputs, which have the names, types and shapes that the
 * executor takes. `take`, unless NULL, reads what a call would return under TG_OUTPUT_ALL. */
TG_API tg_status tg_executor_stream(tg_executor *executor, int64_t steps, tg_step_fn fill, tg_step_fn take,
                                    void *context);

/* Brings back the weights, if the devices have newer ones than the host. Reading the model does so too. */
TG_API tg_status tg_executor_download(tg_executor *executor);
/* TG_FAILED, with its name, if a trained weight is NaN or infinite. It reads one weight at a time. */
TG_API tg_status tg_executor_check_finite(tg_executor *executor);
/* tg_model_save of the executor's model. Of the ranks that call it the first writes, and a .safetensors file
 * one weight at a time, where reading the model would bring all of it to the rank. */
TG_API tg_status tg_executor_save_model(tg_executor *executor, const char *path);
/* Gives the devices, and so every executor of the model, the host's weights as they are. This executor's
 * training that the host has not read is discarded. */
TG_API tg_status tg_executor_upload(tg_executor *executor);

/* Downloads the weights and the optimiser state, and frees the devices. Attaching uploads both, as the host
 * then has them; a call that runs does so by itself. Each does nothing if it has been done. */
TG_API tg_status tg_executor_detach(tg_executor *executor);
TG_API tg_status tg_executor_attach(tg_executor *executor);
TG_API bool tg_executor_is_attached(const tg_executor *executor);

/* Borrowed. See tegula/state.h. */
TG_API tg_optimizer_state *tg_executor_optimizer_state(const tg_executor *executor);

/* The slots "first_moment" and "second_moment". */
typedef enum tg_moment {
    TG_MOMENT_FIRST, /* SGD's momentum buffer, or Adam's mean gradient */
    TG_MOMENT_SECOND /* Adam's mean squared gradient */
} tg_moment;

/* A parameter's optimiser state: `count` f32 values, in the parameter's own shape and layout. A parameter
 * that is frozen or unused has none. */
TG_API bool tg_executor_has_moment(const tg_executor *executor, const char *parameter, tg_moment moment);
TG_API tg_status tg_executor_read_moment(tg_executor *executor, const char *parameter, tg_moment moment,
                                         float *out_elements, int64_t count);
TG_API tg_status tg_executor_write_moment(tg_executor *executor, const char *parameter, tg_moment moment,
                                          const float *elements, int64_t count);

/* All that a run has changed, besides weights and moments. The seed and the steps are its random state. */
typedef struct tg_progress {
    size_t size;
    uint64_t seed;
    int64_t steps;
    int64_t updates;    /* leaves out steps that were skipped for an overflow. Changing it sets each trained
                           parameter's count */
    int64_t data_steps; /* the place in the data: `steps`, unless the run once had other rows per step */
    double loss_scale;
    int64_t steps_at_scale;
} tg_progress;
#define TG_PROGRESS_INIT                                                                                     \
    { .size = sizeof(tg_progress), .loss_scale = 1 }

TG_API tg_status tg_executor_get_progress(const tg_executor *executor, tg_progress *out_progress);
TG_API tg_status tg_executor_set_progress(tg_executor *executor, const tg_progress *progress);

/* How often state has been copied. Each copy is also logged, at TG_LOG_DEBUG. */
typedef struct tg_transfer_counts {
    int64_t uploads, downloads;               /* of all the weights */
    int64_t moment_uploads, moment_downloads; /* of one moment, or of all */
    int64_t snapshots;                        /* of everything, for a checkpointer */
} tg_transfer_counts;
/* The counts belong to the executor, and go on changing. */
TG_API const tg_transfer_counts *tg_executor_transfers(const tg_executor *executor);

/* Bytes that have crossed between tiles so far: counted while copying, or in direct mode from the plan. */
TG_API int64_t tg_executor_exchanged_bytes(const tg_executor *executor);

TG_END_DECLS
#endif
