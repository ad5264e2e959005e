/* What the parts of the `updates` pass share: the step's weights, each with its copies in the stages. */
#ifndef TG_COMPILER_UPDATE_BUILDER_H
#define TG_COMPILER_UPDATE_BUILDER_H

#include "compiler/update_order.h"

/* One stage's copy of a weight. */
typedef struct tg_weight_copy {
    const tg_value_info *info;
    tg_value value;
    const char *layer;
    bool is_advanced; /* this stage's forward pass changes it */
} tg_weight_copy;

typedef struct tg_step_weight {
    tg_weight_copy *copies; /* in stage order */
    int32_t copy_count;
    /* Values are numbered as they are made, so this tells when the gradient is complete. */
    tg_value last_share;
    tg_value gradient; /* summed, at home */
    tg_value keys;     /* the rows that `gradient` holds, or TG_NO_VALUE for all */
    tg_value lookups;  /* see tg_trained_weight */
    tg_value uses;     /* in the whole step, at home; TG_NO_VALUE if every step uses it */
    /* Its gradient is a dense share and a list of rows. Their sum must be stored whole, which is best done
     * last, when the stashes are empty. */
    bool is_tied_table;
} tg_step_weight;

typedef struct tg_update_builder {
    tg_compiler *compiler;
    tg_graph *graph;
    const tg_update_form *form;
    int32_t replicas;
    tg_step_weight *weights;
    int32_t weight_count;
    tg_value *squares; /* by stage */
    tg_value *rates;   /* by stage */
    tg_value rates_port, clip_limit;
    tg_update_order order;
} tg_update_builder;

/* In the order in which their gradients become complete. */
tg_status tg_list_weights(tg_update_builder *self);

/* The nodes that follow go to the copy's layer and stage. */
void tg_enter_copy(tg_graph *graph, const tg_weight_copy *place, tg_phase phase);
/* "NAME.SUFFIX", or "" if that fails the graph. */
const char *tg_suffixed_name(tg_graph *graph, const char *name, const char *suffix);
tg_value tg_copy_add_state(tg_graph *graph, const tg_weight_copy *owner, const char *suffix, tg_dtype type,
                           const tg_shape *shape);
void tg_copy_add_store(tg_update_builder *self, const tg_weight_copy *of, tg_store store);
/* A slot that the program changes, or with NULL the replica's shard of the weight. */
tg_value tg_copy_add_slot(tg_update_builder *self, const tg_weight_copy *home, const char *slot);

bool tg_update_is_network(const tg_update_builder *self);
/* Whether the update is a network that has the input "ROLE/NAME". */
bool tg_update_reads(const tg_update_builder *self, const char *role, const tg_step_weight *item);
/* The copy that the forward pass changes, or NULL. */
tg_weight_copy *tg_advanced_copy(const tg_step_weight *item);
/* W, if the update has nothing to wait for. */
tg_phase tg_update_phase(const tg_update_builder *self, const tg_step_weight *item);

#endif
