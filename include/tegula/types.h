/* Element types, shapes and arrays in host memory. */
#ifndef TEGULA_TYPES_H
#define TEGULA_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tegula/status.h"

TG_BEGIN_DECLS

#define TG_MAX_RANK 8

/* Devices compute with the first seven. The rest occur in files, and are converted on the way in. */
typedef enum tg_dtype {
    TG_F32,
    TG_F16,
    TG_BF16,
    TG_I32,
    TG_I64,
    TG_U8,
    TG_BOOL,
    TG_F64,
    TG_I8,
    TG_I16,
    TG_U16,
    TG_U32,
    TG_U64
} tg_dtype;

typedef struct tg_shape {
    int32_t rank;
    int64_t size[TG_MAX_RANK];
} tg_shape;

/* A named, dense, row-major array in the machine's byte order. It owns nothing. */
typedef struct tg_array {
    const char *name;
    tg_dtype type;
    tg_shape shape;
    void *data;
} tg_array;

TG_API size_t tg_dtype_bytes(tg_dtype type);
TG_API const char *tg_dtype_name(tg_dtype type);
TG_API int64_t tg_shape_count(const tg_shape *shape);

/* An array that owns its elements: a copy of `source`, without the name, or zeros if that has no data.
 * Releasing it sets `data` to NULL. */
TG_API tg_status tg_array_create(const tg_array *source, tg_array *out_array);
TG_API void tg_array_release(tg_array *array);

TG_END_DECLS
#endif
