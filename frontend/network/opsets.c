#include "frontend/network/opsets.h"

#include "base/text.h"
#include "frontend/network/network.h"

static const struct {
    const char *op_type;
    int32_t opset;
} newer_operators[] = {
    {"Attention", 23}, {"RMSNormalization", 23}, {"Swish", 24}, {"BitCast", 26}, {"CumProd", 26}};

void tg_network_admit_operator(tg_network *network, const char *op_type) {
    for (int i = 0; i < TG_COUNT_OF(newer_operators); i++)
        if (tg_texts_equal(op_type, newer_operators[i].op_type))
            network->opset = (int32_t)tg_max(network->opset, newer_operators[i].opset);
}

int32_t tg_network_opset(const tg_network *network) {
    return network->opset;
}
