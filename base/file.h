/* Writing a file so that a reader sees the old one or the new one, whole, whatever happens. */
#ifndef TG_BASE_FILE_H
#define TG_BASE_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/status.h"

/* Writes the contents. It need not check each write: the stream's error flag is checked afterwards. */
typedef tg_status (*tg_file_writer)(FILE *file, void *context);

/* Writes to a temporary name beside `path`, syncs and renames. On failure `path` is untouched. A symbolic
 * link is followed, and a device or pipe is written in place. */
tg_status tg_file_replace(const char *path, tg_file_writer writer, void *context);
/* Gives what the writer writes. Release the bytes with free, after a failure too. */
tg_status tg_file_write_to_memory(tg_file_writer writer, void *context, char **out_bytes, size_t *out_size);

/* The same in two halves, between which other processes may write parts of the file. */
typedef struct tg_replacement {
    char final[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* empty when the file is written in place */
    int64_t identity;
    FILE *file; /* NULL once it has ended */
} tg_replacement;

tg_status tg_replacement_begin(const char *path, tg_replacement *out);
/* Gives the file its name if the status is TG_OK, and otherwise removes it. */
tg_status tg_replacement_end(tg_replacement *replacement, const char *path, tg_status status);
/* For another process: a descriptor that writes to the file, or -1 if this one does not see it. */
int tg_replacement_join(const char *path, int64_t identity);
/* TG_IO_ERROR, for a write that failed with this errno. */
tg_status tg_file_fail(const char *path, int error);

/* TG_INVALID, with the reason, when tg_file_replace could not create `path`. */
tg_status tg_file_check_replaceable(const char *path);

/* Whether the name ends so, in either case: tg_path_has_extension(path, ".onnx"). */
bool tg_path_has_extension(const char *path, const char *extension);

/* Removes the temporary files that killed processes left beside `path`. Nobody else may be replacing it. */
void tg_file_remove_unfinished(const char *path);

#endif
