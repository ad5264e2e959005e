/* How calls report failure, and where the library's notices go. */
#ifndef TEGULA_STATUS_H
#define TEGULA_STATUS_H

#define TG_API __attribute__((visibility("default")))
#ifdef __cplusplus
#define TG_BEGIN_DECLS extern "C" {
#define TG_END_DECLS }
#else
#define TG_BEGIN_DECLS
#define TG_END_DECLS
#endif

TG_BEGIN_DECLS

typedef enum tg_status {
    TG_OK = 0,
    TG_INVALID,      /* a bad argument or bad input: the caller can mend it */
    TG_UNSUPPORTED,  /* valid input that Tegula cannot handle */
    TG_DOES_NOT_FIT, /* the plan needs more memory than the target has */
    TG_NO_MEMORY,    /* the process is out of memory */
    TG_IO_ERROR,     /* the system refused a write, or another resource */
    TG_FAILED,       /* a failure while running */
    TG_STOPPED       /* by tg_executor_request_stop, between two steps */
} tg_status;

/* The message of this thread's last failed call. It lasts until the thread's next failure. */
TG_API const char *tg_last_error(void);

/* For a callback that fails: gives its reason to the message of the call that ran it. Returns `status`. */
TG_API tg_status tg_report_failure(tg_status status, const char *message);

typedef enum tg_log_level {
    TG_LOG_DEBUG,
    TG_LOG_NOTICE,
    TG_LOG_WARNING,
    TG_LOG_PRINT /* what a model's print operator shows */
} tg_log_level;
typedef void (*tg_log_fn)(void *context, tg_log_level level, const char *message);

/* Sends the library's messages to `function`; NULL, the default, drops them. Call it before other threads
 * use the library. */
TG_API void tg_log_set_callback(tg_log_fn function, void *context);

/* "MAJOR.MINOR.PATCH". */
TG_API const char *tg_version(void);

TG_END_DECLS
#endif
