/* Threads that work in the background. */
#ifndef TG_BASE_THREAD_H
#define TG_BASE_THREAD_H

#include <pthread.h>

#include "base/status.h"

/* The thread blocks signals, so that the application's handlers run on its own threads. Faults stay open, so
 * that its crash handler runs. `job` completes "the thread that", in the message of a failure. */
tg_status tg_thread_start(void *(*function)(void *context), void *context, const char *job,
                          pthread_t *out_thread);

#endif
