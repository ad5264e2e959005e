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

typedef struct replacement {
    char final[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* empty when the file is written in place */
    FILE *file;
} replacement;

static tg_status refuse(tg_status status, const char *path, int error) {
    return tg_fail(status, "cannot write %s: %s; choose another path or free some space", path,
                   strerror(error));
}

static bool is_special(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && !S_ISREG(about.st_mode) && !S_ISDIR(about.st_mode);
}

static tg_status begin(const char *path, replacement *out) {
    static atomic_uint serial;
    struct stat about;
    bool exists = stat(path, &about) == 0;
    if (exists && S_ISDIR(about.st_mode)) return refuse(TG_INVALID, path, EISDIR);
    if (!path[0] || strlen(path) >= PATH_MAX)
        return refuse(TG_INVALID, path, path[0] ? ENAMETOOLONG : ENOENT);
    if (!realpath(path, out->final)) snprintf(out->final, sizeof out->final, "%s", path);
    out->temporary[0] = '\0';
    if (!is_special(path))
        snprintf(out->temporary, sizeof out->temporary, "%s.%ld-%u.tmp", out->final, (long)getpid(),
                 serial++);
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

tg_status tg_file_replace(const char *path, tg_file_writer writer, void *context) {
    replacement job;
    TG_TRY(begin(path, &job));
    bool renames = job.temporary[0] != '\0';
    errno = 0;
    tg_status status = writer(job.file, context);
    if (status == TG_OK &&
        (fflush(job.file) != 0 || ferror(job.file) || (renames && fsync(fileno(job.file)))))
        status = refuse(TG_IO_ERROR, path, errno ? errno : EIO);
    if (fclose(job.file) != 0 && status == TG_OK) status = refuse(TG_IO_ERROR, path, errno);
    if (!renames) return status;
    if (status == TG_OK && rename(job.temporary, job.final) != 0) status = refuse(TG_IO_ERROR, path, errno);
    if (status == TG_OK)
        sync_folder(job.final);
    else
        unlink(job.temporary);
    return status;
}

tg_status tg_file_check_replaceable(const char *path) {
    if (is_special(path)) return access(path, W_OK) == 0 ? TG_OK : refuse(TG_INVALID, path, errno);
    replacement job;
    TG_TRY(begin(path, &job));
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
