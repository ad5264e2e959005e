/* State that outlives programs: variables, and an optimiser's slots and step counts.
 *
 * A model makes its own variables and an executor its own optimiser state, so most programs need none of
 * this. It is for several networks on one set of weights, and for several executors with one optimiser. */
#ifndef TEGULA_STATE_H
#define TEGULA_STATE_H

#include "tegula/types.h"

TG_BEGIN_DECLS

/* An f32 tensor with a copy on the host, and one on each set of devices that uses it. It knows which copies
 * are the newest. It is reference counted: whatever is given one retains it. */
typedef struct tg_variable tg_variable;

typedef enum tg_variable_memory {
    TG_VARIABLE_OWN,  /* the host's copy is its own, and starts as the elements given, or as zeros */
    TG_VARIABLE_LENT, /* the host's copy is the caller's dense f32 array, which must outlive it */
    /* Lent, and programs work on that very memory, so it may be edited at any time between calls. Only for
     * one replica on one device, in direct mode. */
    TG_VARIABLE_IN_PLACE
} tg_variable_memory;

TG_API tg_status tg_variable_create(const tg_array *value, tg_variable_memory memory,
                                    tg_variable **out_variable);
TG_API tg_variable *tg_variable_retain(tg_variable *variable);
TG_API void tg_variable_release(tg_variable *variable);
/* Releases a lent variable whose memory is about to go. If anything still has the variable, that goes on with
 * a copy; one in place must not be run again. */
TG_API void tg_variable_end_loan(tg_variable *variable);
/* Gives a variable in place another array of its shape, between calls. Nothing is copied or compiled. */
TG_API tg_status tg_variable_move(tg_variable *variable, float *elements);

/* Gives a new variable with its own memory a function that writes its first values, in place of those that it
 * has. That is called whenever the host or a device of this rank needs them, so they are not kept on the
 * host. NULL removes it. */
typedef tg_status (*tg_variable_source)(void *context, float *out_elements);
TG_API tg_status tg_variable_set_source(tg_variable *variable, tg_variable_source source, void *context);

/* Whether some devices have newer values than the host. */
TG_API bool tg_variable_is_stale(const tg_variable *variable);
/* Gives the host's copy, after a download if it is stale. */
TG_API tg_status tg_variable_read(tg_variable *variable, tg_array *out_value);
/* Makes the host's copy the newest. Every executor takes it at its next call, and training that the host has
 * not read is discarded. */
TG_API void tg_variable_mark_written(tg_variable *variable);

/* For a weight with its own memory, so that a framework's dense f32 array is the only copy on the host. Both
 * make the variable view the array, which must last until the next such call. The library reads it to fill a
 * device, so report an edit before anything runs; any download but the one asked for goes to memory of its
 * own.
 *
 * The first gives the host's values, which count as written unless they equal the newest. NULL ends the view,
 * and with it values that are nowhere else. The second reads the newest values into the array. */
TG_API tg_status tg_variable_view(tg_variable *variable, const float *elements);
TG_API tg_status tg_variable_read_into(tg_variable *variable, float *out_elements);

/* What tg_executor_backward has added up for a weight since the last tg_executor_update, or NULL. It is
 * borrowed. Setting one of the weight's shape gives it a gradient; setting NULL drops what it has. */
TG_API tg_variable *tg_variable_gradient(const tg_variable *weight);
TG_API tg_status tg_variable_set_gradient(tg_variable *weight, tg_variable *gradient);

/* What an optimiser keeps for each weight: named slots, and a count of its updates.
 * docs/training.md names the slots. It is reference counted, and keeps its values when its executors end. */
typedef struct tg_optimizer_state tg_optimizer_state;

TG_API tg_status tg_optimizer_state_create(tg_optimizer_state **out_state);
TG_API void tg_optimizer_state_release(tg_optimizer_state *state);

/* The weight's slots in turn, and then NULL. */
TG_API const char *tg_optimizer_state_slot_name(const tg_optimizer_state *state, const tg_variable *weight,
                                                int32_t index);
/* The slot is borrowed, and what reading it gives lasts until an executor next runs. One that the weight
 * lacks is added, as zeros of the weight's shape. */
TG_API tg_status tg_optimizer_state_slot(tg_optimizer_state *state, tg_variable *weight, const char *name,
                                         tg_variable **out_slot);
/* The same for one of any shape. A name keeps its shape until the state is reset. */
TG_API tg_status tg_optimizer_state_shaped_slot(tg_optimizer_state *state, tg_variable *weight,
                                                const char *name, const tg_shape *shape,
                                                tg_variable **out_slot);
TG_API int64_t tg_optimizer_state_steps(const tg_optimizer_state *state, const tg_variable *weight);
TG_API tg_status tg_optimizer_state_set_steps(tg_optimizer_state *state, tg_variable *weight, int64_t steps);
/* Starts afresh, with no slots and every count 0. */
TG_API void tg_optimizer_state_reset(tg_optimizer_state *state);

/* A hint, for a caller that is about to spend a while on one core, as in tracing a model: the next executor
 * to attach will need at least this many bytes for its weights and slots. A thread has the system supply
 * their pages meanwhile, unless the machine has one CPU or several NUMA nodes. That executor frees what it
 * does not need, and so does the next call, for which 0 will do. */
TG_API void tg_state_prefault(int64_t bytes);

TG_END_DECLS

#endif
