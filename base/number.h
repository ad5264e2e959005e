/* Number types: one element at a time. Bulk conversion is a kernel. */
#ifndef TG_BASE_NUMBER_H
#define TG_BASE_NUMBER_H

#include "tegula/types.h"

#define TG_DTYPE_COUNT (TG_U64 + 1)

static inline bool tg_dtype_is_half(tg_dtype type) {
    return type == TG_F16 || type == TG_BF16;
}

static inline bool tg_dtype_is_float(tg_dtype type) {
    return type == TG_F32 || type == TG_F64 || tg_dtype_is_half(type);
}

/* Narrowing rounds to nearest, ties to even. */
float tg_f16_to_f32(uint16_t bits);
uint16_t tg_f32_to_f16(float value);
float tg_bf16_to_f32(uint16_t bits);
uint16_t tg_f32_to_bf16(float value);

/* Element `index` of an array of any type, which need not be aligned. A real becomes an integer by
 * truncation, saturating at 64 bits, and NaN becomes 0; a narrower integer then wraps. */
double tg_load_real(const void *data, tg_dtype type, int64_t index);
int64_t tg_load_integer(const void *data, tg_dtype type, int64_t index);
void tg_store_real(void *data, tg_dtype type, int64_t index, double value);
void tg_store_integer(void *data, tg_dtype type, int64_t index, int64_t value);

/* Says that f64 is computed in f32, once per process: a model and its data are usually alike. */
void tg_notice_f64(const char *array, const char *file);

#endif
