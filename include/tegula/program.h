/* Hand-written tile programs for one device: declare tensors, map them to tiles, put your own vertex
 * functions in compute sets, and order those in routines. The exchanges are derived. See
 * docs/tile-programs.md.
 *
 * Tensors, sets and routines belong to their program and last as long as it does. A program remembers its
 * first failure, and every later call on it fails in the same way, so it is enough to check the call that
 * compiles; a creation that fails still gives a handle that is safe to pass on. One thread at a time may use
 * a program or an executor. */
#ifndef TEGULA_PROGRAM_H
#define TEGULA_PROGRAM_H

#include "tegula/options.h"
#include "tegula/vertex.h"

TG_BEGIN_DECLS

typedef struct tg_tile_program tg_tile_program;
typedef struct tg_tile_tensor tg_tile_tensor;
typedef struct tg_tile_set tg_tile_set;
typedef struct tg_routine tg_routine;
typedef struct tg_tile_executor tg_tile_executor;

/* `machine` may be NULL, for the host. */
TG_API tg_status tg_tile_program_create(const tg_machine_options *machine, tg_tile_program **out_program);
/* Destroy its executors first. */
TG_API void tg_tile_program_destroy(tg_tile_program *program);
TG_API int32_t tg_tile_program_tile_count(const tg_tile_program *program);

/* Tensors. Names are copied, and appear in messages. */

TG_API tg_status tg_tile_tensor_create(tg_tile_program *program, const char *name, tg_dtype type,
                                       tg_shape shape, tg_tile_tensor **out_tensor);
/* What the tensor holds in a new executor: a copy of dense row-major values, or zeros for NULL. Without this,
 * the program must write an element before it reads it. */
TG_API tg_status tg_tile_tensor_initialize(tg_tile_tensor *tensor, const void *values);

/* Indices [begin, end) in each dimension of a tensor. */
typedef struct tg_region {
    tg_tile_tensor *tensor;
    int64_t begin[TG_MAX_RANK], end[TG_MAX_RANK];
} tg_region;

TG_API tg_region tg_region_whole(tg_tile_tensor *tensor);
/* Sets one dimension to [begin, end), in the tensor's own indices. Bounds are checked where a region is used.
 */
TG_API tg_region tg_region_slice(tg_region region, int32_t dimension, int64_t begin, int64_t end);
/* Makes `tile` the region's owner. Every element of every tensor needs exactly one. */
TG_API tg_status tg_region_map(tg_region region, int32_t tile);

/* Compute sets. A set's vertices may all run at once. They read values as they were before it began, and no
 * two may write one element. */

#define TG_MAX_VERTEX_OPERANDS 24

typedef struct tg_vertex_operand {
    tg_access access;
    tg_region region;
} tg_vertex_operand;

/* What the pointers refer to is copied. */
typedef struct tg_vertex_options {
    size_t size;
    tg_vertex_fn function;
    int32_t tile;
    const tg_vertex_operand *operands; /* the function gets their views in this order */
    int32_t operand_count;
    const void *arguments;
    size_t argument_bytes;
    size_t scratch_bytes;
    /* Roughly how many arithmetic operations it does, so that tiny vertices are not shared among workers. 0
     * means unknown. It never affects results. */
    double operations;
} tg_vertex_options;

#define tg_vertex_options_init(options) tg_vertex_options_init_sized(options, sizeof(tg_vertex_options))
TG_API void tg_vertex_options_init_sized(tg_vertex_options *options, size_t size);

TG_API tg_status tg_tile_set_create(tg_tile_program *program, const char *name, tg_tile_set **out_set);
TG_API tg_status tg_tile_set_add_vertex(tg_tile_set *set, const tg_vertex_options *vertex);

/* Routines. A routine is a list of steps, to which each of these calls appends one. The result is as if they
 * ran in order. A routine may be used in many places, but not within itself. */

TG_API tg_status tg_routine_create(tg_tile_program *program, const char *name, tg_routine **out_routine);
TG_API tg_status tg_routine_execute(tg_routine *routine, tg_tile_set *set);
/* The regions have one type, and the same sizes apart from sizes of 1. They may overlap. */
TG_API tg_status tg_routine_copy(tg_routine *routine, tg_region from, tg_region to);

/* Fills or reads a dense array of the tensor's name, type and shape, which lasts until it returns. It runs on
 * the thread that runs the program, while the device waits. Any status but TG_OK ends the run. */
typedef tg_status (*tg_stream_fn)(void *context, const tg_array *array);
TG_API tg_status tg_routine_stream_in(tg_routine *routine, tg_tile_tensor *tensor, tg_stream_fn fill,
                                      void *context);
TG_API tg_status tg_routine_stream_out(tg_routine *routine, tg_tile_tensor *tensor, tg_stream_fn take,
                                       void *context);

TG_API tg_status tg_routine_call(tg_routine *routine, tg_routine *callee);
TG_API tg_status tg_routine_repeat(tg_routine *routine, int64_t count, tg_routine *body);
/* These three are steered by a tensor of one element. The first reads its integer count once, beforehand. */
TG_API tg_status tg_routine_repeat_by(tg_routine *routine, tg_tile_tensor *count, tg_routine *body);
/* Runs `then` if the condition is not zero, and else `otherwise`, which may be NULL. */
TG_API tg_status tg_routine_if(tg_routine *routine, tg_tile_tensor *condition, tg_routine *then,
                               tg_routine *otherwise);
/* Runs `body` while the condition is not zero. `test`, unless NULL, runs before each look at it. */
TG_API tg_status tg_routine_while(tg_routine *routine, tg_routine *test, tg_tile_tensor *condition,
                                  tg_routine *body);

/* Compiling and running. Both ways to compile take the program as it is then, and give TG_INVALID for an
 * element that two vertices of a set write, that has no tile, or that is read before anything writes it. */

typedef struct tg_tile_plan {
    size_t size;
    bool fits;
    int32_t fullest_tile;
    /* As in a tg_plan_summary, a tile's bytes include the code reserve. */
    int64_t tile_bytes_max, tile_bytes_limit, code_bytes;
} tg_tile_plan;
#define TG_TILE_PLAN_INIT                                                                                    \
    { .size = sizeof(tg_tile_plan) }

/* Compiles without taking any device memory. It succeeds whether or not the plan fits. */
TG_API tg_status tg_routine_plan(tg_routine *entry, tg_tile_plan *out_plan);

/* A plan that does not fit the target is TG_DOES_NOT_FIT, with the tile and its largest tensors. */
TG_API tg_status tg_tile_executor_create(tg_routine *entry, tg_tile_executor **out_executor);
TG_API void tg_tile_executor_destroy(tg_tile_executor *executor);
/* Runs the entry routine. Tensors keep their values from one run to the next. A vertex's fault is TG_FAILED.
 */
TG_API tg_status tg_tile_executor_run(tg_tile_executor *executor);
/* Copy all of a tensor, which must take exactly `bytes`, between runs or from a stream's callback. */
TG_API tg_status tg_tile_executor_write(tg_tile_executor *executor, const tg_tile_tensor *tensor,
                                        const void *values, size_t bytes);
TG_API tg_status tg_tile_executor_read(const tg_tile_executor *executor, const tg_tile_tensor *tensor,
                                       void *out_values, size_t bytes);
/* Bytes that have crossed between tiles so far: counted while copying, or in direct mode from the plan. */
TG_API int64_t tg_tile_executor_exchanged_bytes(const tg_tile_executor *executor);

TG_END_DECLS
#endif
