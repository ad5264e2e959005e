/* What a loop keeps of each trip. */
#ifndef TG_KERNELS_TRIPS_H
#define TG_KERNELS_TRIPS_H

#include "kernels/kernel.h"

/* (x [length], trip, all [trips, length]): x becomes the row that the int64 `trip` names. It has the type of
 * `all`, which may be any. */
extern const tg_kernel tg_kernel_keep_trip;

#endif
