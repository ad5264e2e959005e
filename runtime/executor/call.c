/* A call on the caller's arrays. Rows that already have the right type are streamed from where they are. */
#include <inttypes.h>
#include <string.h>

#include "base/number.h"
#include "base/sized.h"
#include "runtime/executor/outputs.h"
#include "runtime/streams/column.h"

typedef struct call_input {
    tg_dataset_entry entry;
    tg_column column;
    void *converted; /* one step's rows */
} call_input;

struct tg_call_state {
    tg_run run;
    tg_call_outputs outputs;
    int32_t input_count;
    call_input inputs[];
};

void tg_call_options_init_sized(tg_call_options *options, size_t size) {
    tg_call_options defaults = {.size = sizeof defaults, .iterations = 1, .period = 1};
    tg_sized_write(&defaults, options, size);
}

void tg_call_state_destroy(tg_call_state *call) {
    if (!call) return;
    for (int32_t i = 0; i < call->input_count; i++) tg_free(call->inputs[i].converted);
    tg_heap_release(&call->outputs.heap);
    tg_free(call);
}

void tg_call_state_forget_ports(tg_call_state *call) {
    if (call) call->outputs.options.iterations = 0;
}

static const tg_array *find_array(const tg_array *arrays, int32_t count, const char *name) {
    for (int32_t i = 0; name && i < count; i++)
        if (arrays[i].name && strcmp(arrays[i].name, name) == 0) return &arrays[i];
    return NULL;
}

static tg_status check_rows(const tg_executor *executor, const tg_array *array, int64_t iterations) {
    const tg_compilation *compiled = executor->compiled;
    int64_t rows = 0;
    if (compiled->micro_batch == 0 && iterations > 1)
        return tg_fail(TG_INVALID,
                       "iterations share out rows, so they need a micro-batch size; compile with one");
    if (compiled->micro_batch == 0 ||
        (tg_checked_multiply(iterations, tg_executor_rows_per_step(executor), &rows) &&
         array->shape.size[0] == rows))
        return TG_OK;
    return tg_fail(TG_INVALID,
                   "array '%s' has %" PRId64 " rows, but a call takes %" PRId64
                   " iterations x %d accumulated x %d "
                   "replicas x a micro-batch of %" PRId64 " = %" PRId64 "; change the rows or those counts",
                   array->name, array->shape.size[0], iterations, compiled->micro_batch_count,
                   compiled->program.replica_count, compiled->micro_batch, rows);
}

static tg_status bind(const tg_executor *executor, const tg_feed *feed, const tg_array *array,
                      int64_t iterations, call_input *input) {
    if (!array) return tg_fail(TG_INVALID, "the call has no array '%s'; add one of that name", feed->name);
    if (array->type >= TG_DTYPE_COUNT || !tg_shape_is_valid(&array->shape) ||
        (!array->data && tg_shape_count(&array->shape)))
        return tg_fail(TG_INVALID, "array '%s' needs a known type, a valid shape and its elements",
                       array->name);
    input->entry = (tg_dataset_entry){*array, "the call", false};
    TG_TRY(tg_column_of(&input->entry, feed, executor->compiled->micro_batch == 0, &input->column));
    TG_TRY(check_rows(executor, array, iterations));
    if (tg_column_needs_check(&input->column))
        TG_TRY(tg_column_check(&input->column, 0, input->column.row_count));
    if (input->converted || tg_column_is_ready(&input->column)) return TG_OK;
    input->converted = tg_alloc((size_t)executor->copies, (size_t)tg_shape_bytes(&feed->shape, feed->type));
    return input->converted ? TG_OK : TG_NO_MEMORY;
}

static tg_status fetch(tg_run *run, const void **out_buffers) {
    const tg_call_state *call = (const tg_call_state *)run;
    int64_t rows = tg_max(run->valid_rows, 1);
    for (int32_t i = 0; i < call->input_count; i++) {
        const tg_column *column = &call->inputs[i].column;
        out_buffers[i] = call->inputs[i].converted;
        if (tg_column_is_ready(column))
            out_buffers[i] = column->data + run->step * rows * tg_column_row_bytes(column);
        else
            tg_column_copy(column, run->step * rows, rows, call->inputs[i].converted);
    }
    return TG_OK;
}

static tg_status collect(tg_run *run) {
    tg_call_outputs_collect(&((tg_call_state *)run)->outputs, run);
    return TG_OK;
}

static tg_status resolve_options(const tg_executor *executor, const tg_call_options *given,
                                 tg_call_options *out) {
    tg_call_options_init(out);
    if (given) TG_TRY(tg_sized_read(given, out, "tg_call_options_init"));
    if (out->output_mode > TG_OUTPUT_EVERY) return tg_fail(TG_INVALID, "the call's output mode is not valid");
    if (out->output_mode == TG_OUTPUT_DEFAULT)
        out->output_mode = executor->compiled->mode == TG_MODE_TRAINING ? TG_OUTPUT_FINAL : TG_OUTPUT_ALL;
    if (out->iterations < 1 || out->iterations > INT32_MAX)
        return tg_fail(TG_INVALID, "a call makes 1 to %d iterations, not %" PRId64, INT32_MAX,
                       out->iterations);
    if (out->output_mode == TG_OUTPUT_EVERY && (out->period < 1 || out->iterations % out->period))
        return tg_fail(TG_INVALID,
                       "the outputs' period of %" PRId64 " must divide the call's %" PRId64 " iterations",
                       out->period, out->iterations);
    return TG_OK;
}

tg_status tg_executor_call(tg_executor *executor, const tg_array *inputs, int32_t input_count,
                           const tg_call_options *options, const tg_array **out_outputs,
                           int32_t *out_output_count) {
    TG_TRY(tg_executor_check(executor, TG_ANY_MODE, __func__));
    if (input_count > 0) TG_REQUIRE(inputs);
    tg_call_options resolved;
    TG_TRY(resolve_options(executor, options, &resolved));
    if (!executor->call)
        executor->call =
            tg_alloc(1, sizeof(tg_call_state) + (size_t)executor->feed_count * sizeof(call_input));
    tg_call_state *call = executor->call;
    if (!call) return TG_NO_MEMORY;
    call->input_count = executor->feed_count;
    for (int32_t f = 0; f < executor->feed_count; f++) {
        const tg_feed *feed = &executor->feeds[f];
        const tg_array *array = find_array(inputs, input_count, feed->name);
        if (!array) array = find_array(inputs, input_count, feed->alias);
        TG_TRY(bind(executor, feed, array, resolved.iterations, &call->inputs[f]));
    }
    TG_TRY(tg_call_outputs_prepare(&call->outputs, executor, &resolved));
    call->run = (tg_run){.fetch = fetch, .collect = collect};
    TG_TRY(tg_executor_run(executor, &call->run, resolved.iterations));
    if (out_outputs) *out_outputs = call->outputs.arrays;
    if (out_output_count) *out_output_count = call->outputs.count;
    return TG_OK;
}
