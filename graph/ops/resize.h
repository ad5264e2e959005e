/* Nearest, linear and cubic resizing along any axes, with the meaning of ONNX's Resize. It is done one axis
 * at a time. Nearest takes every type, and the others take reals. */
#ifndef TG_GRAPH_OPS_RESIZE_H
#define TG_GRAPH_OPS_RESIZE_H

#include "graph/graph.h"

typedef enum tg_resize_mode { TG_RESIZE_NEAREST, TG_RESIZE_LINEAR, TG_RESIZE_CUBIC } tg_resize_mode;

typedef enum tg_resize_coordinates {
    TG_RESIZE_HALF_PIXEL,
    TG_RESIZE_HALF_PIXEL_SYMMETRIC,
    TG_RESIZE_PYTORCH_HALF_PIXEL,
    TG_RESIZE_ALIGN_CORNERS,
    TG_RESIZE_ASYMMETRIC,
    TG_RESIZE_TF_HALF_PIXEL_FOR_NN,
    TG_RESIZE_TF_CROP_AND_RESIZE
} tg_resize_coordinates;

typedef enum tg_resize_rounding {
    TG_RESIZE_ROUND_PREFER_FLOOR,
    TG_RESIZE_ROUND_PREFER_CEIL,
    TG_RESIZE_FLOOR,
    TG_RESIZE_CEIL
} tg_resize_rounding;

/* For axes that are given by size: whether they all take the smallest or the largest of their scales. */
typedef enum tg_resize_aspect {
    TG_RESIZE_STRETCH,
    TG_RESIZE_NOT_LARGER,
    TG_RESIZE_NOT_SMALLER
} tg_resize_aspect;

/* Zeros are ONNX's defaults, but for the last, which it has as -0.75. */
typedef struct tg_resize_method {
    tg_resize_mode mode;
    tg_resize_coordinates coordinates;
    tg_resize_rounding rounding;
    tg_resize_aspect aspect;
    bool antialias, exclude_outside;
    float extrapolation_value;
    float cubic_coefficient; /* the slope of the cubic filter at a distance of 1 */
} tg_resize_method;

typedef struct tg_resize_axis {
    int64_t axis;                /* may count from the end */
    double scale;                /* 0: it follows from the size */
    int64_t size;                /* used where the scale is 0 */
    double crop_begin, crop_end; /* for TG_RESIZE_TF_CROP_AND_RESIZE; the whole is 0 to 1 */
} tg_resize_axis;

/* In a node the axis is not negative, the size is the result's, and the scale is 0 if that size defines it.
 */
typedef struct tg_resize_attributes {
    tg_resize_method method;
    tg_resize_axis along;
} tg_resize_attributes;

tg_value tg_resize(tg_graph *graph, tg_value x, const tg_resize_method *method, const tg_resize_axis *axes,
                   int32_t axis_count);

#endif
