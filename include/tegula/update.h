/* An optimiser of the caller's own: TG_OPTIMIZER_NETWORK, whose `update` is a model with no weights that
 * makes one step for all the parameters. Its inputs and outputs are f32, and their names say what they are.
 *
 *   input                         is
 *   weight/NAME                   a parameter that is trained
 *   gradient/NAME                 its gradient over the whole step, unscaled and clipped
 *   lookups/NAME                  for each element of a table, how often the step has looked up its row
 *   slot/SLOT/NAME                a slot that is kept for the parameter, of any shape. It starts as zeros
 *   scalar/INDEX                  one of the numbers below, with no axes
 *
 *   output                        is
 *   new/weight/NAME               what the parameter becomes. One that has no such output stays as it is
 *   new/slot/SLOT/NAME            the same for a slot
 *
 * Every input has its value from before the step. Where a parameter is only worked on element by element,
 * each replica updates one shard of it, and keeps one shard of its slots. */
#ifndef TEGULA_UPDATE_H
#define TEGULA_UPDATE_H

#include "tegula/executor.h"

TG_BEGIN_DECLS

/* Copies the numbers that the update network reads in later steps: learning rates, bias corrections and the
 * like. */
TG_API tg_status tg_executor_set_scalars(tg_executor *executor, const float *scalars, int32_t count);

TG_END_DECLS

#endif
