#include "base/thread.h"

#include <signal.h>
#include <string.h>

tg_status tg_thread_start(void *(*function)(void *context), void *context, const char *job,
                          pthread_t *out_thread) {
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(out_thread, NULL, function, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return TG_OK;
    return tg_fail(
        TG_IO_ERROR,
        "cannot start the thread that %s: %s; use fewer workers, or raise the limit on threads or memory",
        job, strerror(error));
}
