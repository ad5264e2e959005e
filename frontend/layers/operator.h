/* Layers that are one ONNX operator. Their attributes are the operator's, and "op_type". */
#ifndef TG_FRONTEND_LAYERS_OPERATOR_H
#define TG_FRONTEND_LAYERS_OPERATOR_H

#include "frontend/layers/layer.h"

tg_layer *tg_layer_new_operator(const char *name, const char *op_type);

#endif
