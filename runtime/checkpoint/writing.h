/* Writing an image to its file, by one process or by all the ranks that save it together.
 *
 * The first saver leads: it makes the temporary file and its header. The tensors are assigned to the savers
 * that can open that file, and each gathers its own and writes them at their places. It then syncs them, and
 * leaves a receipt behind the file's end. Once the leader has read every receipt it completes the checksum,
 * and gives the file its name. No message need pass after the gathering, so the rest may run on threads
 * beside the training: in one process from a snapshot, and over ranks, which have no room for one, from the
 * system's page cache. */
#ifndef TG_RUNTIME_CHECKPOINT_WRITING_H
#define TG_RUNTIME_CHECKPOINT_WRITING_H

#include "base/bulk.h"
#include "base/file.h"
#include "base/message.h"
#include "runtime/checkpoint/file.h"

typedef struct tg_write_request {
    tg_executor *executor;
    const char *path; /* NULL for a rank that only serves the others */
    /* Lists the tensors. Only the leader's metadata is written. */
    tg_status (*describe)(void *context, tg_image *image, bool leads);
    void *context;
    bool only_if_finite;
    bool waits_for_all; /* the ranks, however long they take to come */
    bool may_go_on;     /* in the background, if that holds for all */
    bool syncs;
    int synced_first; /* a file that must be on the disk before this one has its name */
} tg_write_request;

typedef struct tg_pages {
    char *memory;
    int64_t bytes;
} tg_pages;

/* Starts as {0}, and serves one write after another. */
typedef struct tg_writing {
    tg_image image;
    /* Kept, since new pages cost more than all that is done in them. */
    tg_pages snapshot, block;

    const char *path;
    const tg_executor *executor; /* NULL once there is a snapshot */
    bool leads, only_if_finite;
    tg_replacement replacement; /* the leader's */
    char *header;
    int64_t header_bytes, file_bytes;
    int32_t *writers; /* their ranks, the leader's first */
    int32_t writer_count, place;
    int synced_first; /* or -1 */
    double timeout;
    _Atomic bool is_hurried; /* the ranks are broken, so receipts are awaited only briefly */

    tg_bulk bulk; /* whose descriptor is -1 if this rank writes nothing */
    uint32_t checksum;
    bool has_snapshot;
    tg_status status; /* of this rank's part */
    tg_message failure;
} tg_writing;

/* On every rank that saves. With `*out_goes_on`, the state is no longer needed, and tg_writing_finish must
 * follow, on any thread. Otherwise the file has been written, or all have the same failure. */
tg_status tg_writing_start(tg_writing *writing, const tg_write_request *request, bool *out_goes_on);
/* The leader's status is that of the whole file. */
tg_status tg_writing_finish(tg_writing *writing);
void tg_writing_release(tg_writing *writing);

/* Writes the file before it returns. */
tg_status tg_write_image(const tg_write_request *request);

#endif
