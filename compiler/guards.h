/* The compute sets of a node that has a guard are conditional. Where one does not run, it clears just those
 * of its results that something else would still read. */
#ifndef TG_COMPILER_GUARDS_H
#define TG_COMPILER_GUARDS_H

#include "compiler/fused_kernel.h"

typedef struct tg_guards {
    const tg_compiler *compiler;
    bool *escapes; /* by value: it is read where its own guard may not hold */
    int32_t value_count;
} tg_guards;

tg_status tg_guards_find(tg_compiler *compiler, tg_guards *out_guards);
/* Adds the node's guard, if it has one, as the last operand. Gives tg_vertex_group's `cleared`. */
tg_status tg_guards_add(const tg_guards *guards, const tg_node *node, tg_fused_kernel *fused_kernel,
                        uint64_t *out_cleared);

#endif
