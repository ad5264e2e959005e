#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "tegula/data.h"

enum { WRITE_BUFFER_BYTES = 512 << 10 };

static tg_status refuse(tg_status status, const char *path, int error) {
    return tg_fail(status, "cannot write %s: %s; choose another path or free some space", path,
                   strerror(error));
}

static bool is_special(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && !S_ISREG(about.st_mode) && !S_ISDIR(about.st_mode);
}

tg_status tg_file_fail(const char *path, int error) {
    return refuse(TG_IO_ERROR, path, error);
}

static void name_files(const char *path, tg_replacement *out) {
    if (!realpath(path, out->final)) snprintf(out->final, sizeof out->final, "%s", path);
    out->temporary[0] = '\0';
    if (!is_special(path))
        snprintf(out->temporary, sizeof out->temporary, "%s.%ld-%u.tmp", out->final,
                 (long)(out->identity >> 32), (unsigned)out->identity);
}

int tg_replacement_join(const char *path, int64_t identity) {
    tg_replacement names = {.identity = identity};
    name_files(path, &names);
    /* A client of NFS would read a page that it writes a part of, and send all of it back, if it could read.
     */
    return names.temporary[0] ? open(names.temporary, O_WRONLY | O_CLOEXEC) : -1;
}

tg_status tg_replacement_begin(const char *path, tg_replacement *out) {
    static atomic_uint serial;
    struct stat about;
    bool exists = stat(path, &about) == 0;
    if (exists && S_ISDIR(about.st_mode)) return refuse(TG_INVALID, path, EISDIR);
    if (!path[0] || strlen(path) >= PATH_MAX)
        return refuse(TG_INVALID, path, path[0] ? ENAMETOOLONG : ENOENT);
    out->identity = (int64_t)getpid() << 32 | serial++;
    name_files(path, out);
    out->file = fopen(out->temporary[0] ? out->temporary : path, "wbe");
    if (!out->file) return refuse(TG_INVALID, path, errno);
    if (exists && out->temporary[0]) fchmod(fileno(out->file), about.st_mode & 0777);
    return TG_OK;
}

/* Makes the rename itself durable. Some file systems cannot sync a folder, and the file is in place anyway.
 */
static void sync_folder(char *path) {
    int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return;
    fsync(folder);
    close(folder);
}

tg_status tg_replacement_end(tg_replacement *replacement, const char *path, tg_status status) {
    FILE *file = replacement->file;
    bool renames = replacement->temporary[0] != '\0';
    replacement->file = NULL;
    if (status == TG_OK && (fflush(file) != 0 || ferror(file) || (renames && fsync(fileno(file)))))
        status = tg_file_fail(path, errno ? errno : EIO);
    if (fclose(file) != 0 && status == TG_OK) status = tg_file_fail(path, errno);
    if (!renames) return status;
    if (status == TG_OK && rename(replacement->temporary, replacement->final) != 0)
        status = tg_file_fail(path, errno);
    if (status == TG_OK)
        sync_folder(replacement->final);
    else
        unlink(replacement->temporary);
    return status;
}

tg_status tg_file_replace(const char *path, tg_file_writer writer, void *context) {
    /* The usual buffer would make a system call for each page. */
    TG_TEMPORARY char *buffer = tg_alloc(WRITE_BUFFER_BYTES, 1);
    if (!buffer) return TG_NO_MEMORY;
    tg_replacement job;
    TG_TRY(tg_replacement_begin(path, &job));
    setvbuf(job.file, buffer, _IOFBF, WRITE_BUFFER_BYTES);
    errno = 0;
    return tg_replacement_end(&job, path, writer(job.file, context));
}

tg_status tg_file_write_to_memory(tg_file_writer writer, void *context, char **out_bytes, size_t *out_size) {
    *out_bytes = NULL;
    FILE *file = open_memstream(out_bytes, out_size);
    if (!file) return tg_fail_no_memory();
    tg_status status = writer(file, context);
    bool is_whole = !ferror(file);
    if ((fclose(file) != 0 || !is_whole || !*out_bytes) && status == TG_OK) status = tg_fail_no_memory();
    return status;
}

tg_status tg_file_check_replaceable(const char *path) {
    if (is_special(path)) return access(path, W_OK) == 0 ? TG_OK : refuse(TG_INVALID, path, errno);
    tg_replacement job;
    TG_TRY(tg_replacement_begin(path, &job));
    fclose(job.file);
    unlink(job.temporary);
    return TG_OK;
}

/* Whether the text is ".PROCESS-SERIAL.tmp". */
static bool is_temporary_suffix(const char *text) {
    int end = 0;
    return sscanf(text, ".%*[0-9]-%*[0-9].tmp%n", &end) != EOF && end > 0 && text[end] == '\0';
}

void tg_file_remove_unfinished(const char *path) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    DIR *folder = opendir(dirname(copy));
    if (!folder) return;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        if (strncmp(entry->d_name, name, strlen(name)) == 0 &&
            is_temporary_suffix(entry->d_name + strlen(name)))
            unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
}

bool tg_path_has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

tg_status tg_folder_make(const char *path) {
    TG_REQUIRE(path);
    char folder[PATH_MAX];
    for (size_t length = 1; length <= strlen(path); length++) {
        if (path[length] != '/' && path[length] != '\0') continue;
        if (length >= sizeof folder)
            return tg_fail(TG_INVALID, "a folder's name is too long; use a shorter one");
        snprintf(folder, sizeof folder, "%.*s", (int)length, path);
        if (mkdir(folder, 0777) != 0 && errno != EEXIST)
            return tg_fail(TG_INVALID, "cannot make the folder %s: %s; name another", folder,
                           strerror(errno));
    }
    return TG_OK;
}
