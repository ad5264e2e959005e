/* Choosing the opset of a network that is built here, so that other runtimes know all its operators. */
#ifndef TG_FRONTEND_NETWORK_OPSETS_H
#define TG_FRONTEND_NETWORK_OPSETS_H

#include "tegula/network.h"

/* The oldest with Gelu and today's GroupNormalization, so that a saved model opens widely. */
enum { TG_USUAL_OPSET = 21 };

/* Raises the network's opset, from the usual one on, to the first that has this operator. */
void tg_network_admit_operator(tg_network *network, const char *op_type);
int32_t tg_network_opset(const tg_network *network);

#endif
