/* Writing checkpoints in the background, and keeping other runs away from the file meanwhile. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/thread.h"
#include "runtime/checkpoint/writing.h"

struct tg_checkpointer {
    char path[PATH_MAX];
    char lock_path[PATH_MAX + sizeof ".lock"];
    int lock, synced_first; /* or -1 */
    pid_t owner;            /* a forked child has not its thread, and must leave its files alone */
    const tg_ranks *ranks;  /* that share it, or NULL */

    /* The thread's, while it runs. */
    bool is_writing;
    pthread_t thread;
    tg_writing writing;
    tg_status status;
    tg_message failure;
};

static bool is_still_there(int descriptor, const char *path) {
    struct stat held;
    struct stat named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_dev == named.st_dev &&
           held.st_ino == named.st_ino;
}

/* The checkpoint itself is replaced at each write, so the lock is a file beside it. The system frees the lock
 * of a process that is killed. One that ends removes the file, which is why it must be looked for again. */
static tg_status take_lock(tg_checkpointer *self, const char *path) {
    for (;;) {
        int lock = open(self->lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock < 0)
            return tg_fail(TG_INVALID, "cannot write %s: %s; choose another path", self->lock_path,
                           strerror(errno));
        int error = flock(lock, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
        if (error != EWOULDBLOCK && is_still_there(lock, self->lock_path)) {
            if (error)
                tg_log(TG_LOG_WARNING, "cannot lock %s (%s); make sure that no other run uses it", path,
                       strerror(error));
            self->lock = lock;
            return TG_OK;
        }
        close(lock);
        if (error == EWOULDBLOCK)
            return tg_fail(
                TG_INVALID,
                "checkpoint %s is in use by another run; wait for that to end, or choose another path", path);
    }
}

tg_status tg_checkpointer_create_shared(const tg_ranks *ranks, const char *path,
                                        tg_checkpointer **out_checkpointer) {
    TG_REQUIRE(out_checkpointer);
    *out_checkpointer = NULL;
    bool leads = tg_ranks_rank(ranks) == 0;
    if (leads || !path) TG_TRY(tg_checkpoint_check_path(path));
    tg_checkpointer *self = TG_NEW(tg_checkpointer, 1);
    if (!self) return TG_NO_MEMORY;
    self->lock = self->synced_first = -1;
    self->ranks = ranks;
    self->owner = getpid();
    if (!realpath(path, self->path)) snprintf(self->path, sizeof self->path, "%s", path);
    snprintf(self->lock_path, sizeof self->lock_path, "%s.lock", self->path);
    tg_status status = leads ? take_lock(self, path) : TG_OK;
    if (status != TG_OK) {
        tg_free(self);
        return status;
    }
    if (leads) tg_file_remove_unfinished(self->path);
    *out_checkpointer = self;
    return TG_OK;
}

tg_status tg_checkpointer_create(const char *path, tg_checkpointer **out_checkpointer) {
    return tg_checkpointer_create_shared(NULL, path, out_checkpointer);
}

void tg_checkpointer_sync_first(tg_checkpointer *checkpointer, int descriptor) {
    if (checkpointer) checkpointer->synced_first = descriptor;
}

static void *finish_writing(void *context) {
    tg_checkpointer *self = context;
    self->status = tg_writing_finish(&self->writing);
    if (self->status != TG_OK) tg_message_add(&self->failure, "", "%s", tg_last_error());
    return NULL;
}

static tg_status outcome(const tg_checkpointer *self) {
    if (self->status == TG_OK) return TG_OK;
    return tg_fail(self->status == TG_INVALID ? TG_IO_ERROR : self->status,
                   "the checkpoint of step %" PRId64 " was not written%s: %s", self->writing.image.steps,
                   access(self->path, F_OK) == 0 ? ", and the previous one is kept" : "", self->failure.text);
}

static void join_thread(tg_checkpointer *self) {
    self->writing.is_hurried = tg_ranks_are_broken(self->ranks);
    pthread_join(self->thread, NULL);
    self->is_writing = false;
}

tg_status tg_checkpointer_wait(tg_checkpointer *checkpointer) {
    TG_REQUIRE(checkpointer);
    if (checkpointer->owner != getpid())
        return tg_fail(TG_INVALID,
                       "checkpoint %s belongs to the parent process; make a checkpointer with another path "
                       "after the fork",
                       checkpointer->path);
    if (!checkpointer->is_writing) return TG_OK;
    join_thread(checkpointer);
    return outcome(checkpointer);
}

typedef struct request {
    tg_checkpointer *checkpointer;
    tg_executor *executor;
    const char *note;
    tg_status earlier; /* of the last write */
    tg_message cause;
    bool is_described;
} request;

static tg_status describe_state(void *context, tg_image *image, bool leads) {
    request *self = context;
    const tg_checkpointer *checkpointer = self->checkpointer;
    if (leads) TG_REQUIRE(checkpointer);
    if (self->earlier != TG_OK) return tg_fail(self->earlier, "%s", self->cause.text);
    TG_TRY(tg_image_describe(image, self->executor, self->note, leads));
    self->is_described = leads;
    return TG_OK;
}

static tg_status go_on_writing(tg_checkpointer *self, tg_executor *executor) {
    executor->state.transfers.snapshots += self->writing.has_snapshot;
    tg_log(TG_LOG_DEBUG, "%s is written in the background, from %s", executor->state.name,
           self->writing.has_snapshot ? "a snapshot" : "the page cache");
    self->is_writing = tg_thread_start(finish_writing, self, "writes the checkpoint", &self->thread) == TG_OK;
    /* The other writers count on this one's part. */
    if (!self->is_writing) finish_writing(self);
    return self->is_writing ? TG_OK : outcome(self);
}

static tg_status write_checkpoint(tg_checkpointer *checkpointer, tg_executor *executor, const char *note,
                                  bool may_go_on) {
    if (checkpointer && checkpointer->owner != getpid()) return tg_checkpointer_wait(checkpointer);
    request own = {checkpointer, executor, note, checkpointer ? tg_checkpointer_wait(checkpointer) : TG_OK,
                   .cause = {""}};
    if (own.earlier != TG_OK) tg_message_add(&own.cause, "", "%s", tg_last_error());
    tg_write_request write = {
        executor, NULL, describe_state, &own, .only_if_finite = true, .waits_for_all = true};
    if (!checkpointer) return tg_write_image(&write);
    write.path = checkpointer->path;
    write.may_go_on = may_go_on;
    write.syncs = checkpointer->synced_first >= 0;
    write.synced_first = checkpointer->synced_first;
    checkpointer->failure.text[0] = '\0';
    bool goes_on = false;
    checkpointer->status = tg_writing_start(&checkpointer->writing, &write, &goes_on);
    if (goes_on) return go_on_writing(checkpointer, executor);
    /* A failure of the last write speaks for itself, and the leader tells of this one's. */
    if (checkpointer->status == TG_OK || !own.is_described) return checkpointer->status;
    tg_message_add(&checkpointer->failure, "", "%s", tg_last_error());
    return outcome(checkpointer);
}

tg_status tg_checkpointer_write(tg_checkpointer *checkpointer, tg_executor *executor, const char *note) {
    TG_TRY(tg_executor_check(executor, __func__));
    return write_checkpoint(checkpointer, executor, note, true);
}

tg_status tg_checkpointer_write_and_wait(tg_checkpointer *checkpointer, tg_executor *executor,
                                         const char *note) {
    TG_TRY(tg_executor_check(executor, __func__));
    return write_checkpoint(checkpointer, executor, note, false);
}

void tg_checkpointer_destroy(tg_checkpointer *checkpointer) {
    if (!checkpointer) return;
    bool is_own = checkpointer->owner == getpid();
    if (is_own && checkpointer->is_writing) {
        join_thread(checkpointer);
        if (checkpointer->status != TG_OK)
            tg_log(TG_LOG_WARNING, "the last checkpoint was not written: %s", checkpointer->failure.text);
    }
    tg_writing_release(&checkpointer->writing);
    if (checkpointer->lock >= 0) {
        if (is_own) unlink(checkpointer->lock_path);
        close(checkpointer->lock);
    }
    tg_free(checkpointer);
}
