/* Branches and loops. A network is one list of nodes, in which brackets enclose a branch or a loop's body:
 *
 *   When(condition) ... EndWhen, whose values mean something later only where the condition holds
 *   Then(condition) ... Else ... EndIf(the first branch's results, the second's) gives If's outputs
 *   Loop or Scan, of ONNX's inputs, gives the body's ... EndLoop(the body's results) gives the outputs
 *
 * They are of the domain "tegula". Lowering takes only the branch that a known condition names. One that
 * depends on data is the guard of the branch's nodes. A loop's body is lowered once, unless its trips differ
 * in more than their values: then they are written out. See graph/ops/control.h. */
#ifndef TG_FRONTEND_NETWORK_CONTROL_H
#define TG_FRONTEND_NETWORK_CONTROL_H

#include "frontend/network/lowering.h"

enum { TG_DEEPEST_BRACKET = 32 };

/* Lowers all the network's nodes. */
tg_status tg_lower_nodes(tg_lowering *lowering);

#endif
