/* Writing a large file past the page cache. For a file that is synced and not read again, filling the cache
 * takes more processor time than all the rest, and pushes the training data out of it. */
#ifndef TG_BASE_BULK_H
#define TG_BASE_BULK_H

#include <stdbool.h>
#include <stdint.h>

/* One huge page, so that the system sends it as one piece. */
enum { TG_BULK_BLOCK_BYTES = 2 << 20 };

/* Starts as {descriptor, block}. The block starts a page. */
typedef struct tg_bulk {
    int descriptor;
    char *block;
    int64_t begin, end; /* in the file, of what the block holds */
    bool uses_cache;    /* on request, or since the file system cannot bypass it */
    int error;          /* the first failure's errno, after which nothing is written */
} tg_bulk;

/* Other processes may write other bytes of the file meanwhile. A pipe takes them in the order of the calls.
 */
void tg_bulk_write(tg_bulk *bulk, int64_t offset, const void *bytes, int64_t count);
void tg_bulk_flush(tg_bulk *bulk);

#endif
