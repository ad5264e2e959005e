/* Raising, passing on and explaining failures; logging. */
#ifndef TG_BASE_STATUS_H
#define TG_BASE_STATUS_H

#include "tegula/status.h"

#define TG_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Sets this thread's message. The arguments may include tg_last_error(). */
void tg_set_error(const char *format, ...) TG_PRINTF(1);

/* `return tg_fail(TG_INVALID, "...")`. A macro, so that static analysis sees the status. */
#define tg_fail(status, ...) (tg_set_error(__VA_ARGS__), (status))
#define tg_fail_no_memory() tg_fail(TG_NO_MEMORY, "out of memory; use a smaller model or batch")

/* For a public function's own pointer arguments: the message names the function and the argument. */
#define TG_REQUIRE(pointer)                                                                                  \
    do {                                                                                                     \
        if (!(pointer)) return tg_fail(TG_INVALID, "%s: " #pointer " is NULL", __func__);                    \
    } while (0)

/* Puts "<context>: " before the message of a failed status, and returns the status. */
tg_status tg_explain(tg_status status, const char *format, ...) TG_PRINTF(2);

/* Around a call of a function of the user's. If that fails with no message, the result has one that says so,
 * and not that of some earlier failure: `TG_CALL_BACK(fill(context, &array))`. */
#define TG_CALL_BACK(call) (tg_callback_begin(), tg_callback_end(call))
void tg_callback_begin(void);
tg_status tg_callback_end(tg_status status);

#define TG_TRY(call)                                                                                         \
    do {                                                                                                     \
        tg_status tg_tried = (call);                                                                         \
        if (tg_tried != TG_OK) return tg_tried;                                                              \
    } while (0)

void tg_log(tg_log_level level, const char *format, ...) TG_PRINTF(2);

#endif
