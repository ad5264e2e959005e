/* The figure to take from timings, of which any one may have been interrupted. */
#ifndef TG_BASE_MEDIAN_H
#define TG_BASE_MEDIAN_H

#include <stdint.h>

/* Sorts the values, and gives the lower of two middle ones. Of none it is 0. */
double tg_median(double *values, int32_t count);

#endif
