#include "base/status.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* Room for a message that lists tensors or operators. Failing must not allocate. */
enum { MESSAGE_BYTES = 4096 };

static _Thread_local char last_error[MESSAGE_BYTES];
static _Thread_local bool is_error_new; /* since a callback last began */
static tg_log_fn log_function;
static void *log_context;

const char *tg_last_error(void) {
    return last_error;
}

const char *tg_version(void) {
    return TG_VERSION_STRING;
}

void tg_set_error(const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
    is_error_new = true;
}

tg_status tg_report_failure(tg_status status, const char *message) {
    return tg_fail(status, "%s",
                   message ? message : "the callback gave no reason; give one with tg_report_failure");
}

void tg_callback_begin(void) {
    is_error_new = false;
}

tg_status tg_callback_end(tg_status status) {
    return status == TG_OK || is_error_new ? status : tg_report_failure(status, NULL);
}

tg_status tg_explain(tg_status status, const char *format, ...) {
    if (status == TG_OK) return status;
    char context[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    return tg_fail(status, "%s: %s", context, last_error);
}

void tg_log_set_callback(tg_log_fn function, void *context) {
    log_function = function;
    log_context = context;
}

void tg_log(tg_log_level level, const char *format, ...) {
    if (!log_function) return;
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    log_function(log_context, level, message);
}
