#include "cli/paths.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>

static bool is_same(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Gives the file's own name, or NULL when its folder is not there. */
static const char *find_folder(const char *path, struct stat *out_folder) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    return stat(folder, out_folder) == 0 ? name : NULL;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat about_a;
    struct stat about_b;
    if (stat(a, &about_a) == 0)
        return S_ISREG(about_a.st_mode) && stat(b, &about_b) == 0 && is_same(&about_a, &about_b);
    const char *name_a = find_folder(a, &about_a);
    const char *name_b = find_folder(b, &about_b);
    return name_a && name_b && strcmp(name_a, name_b) == 0 && is_same(&about_a, &about_b);
}

tg_status cli_check_apart(cli_path written, cli_path other) {
    if (!written.path || !other.path || !is_same_file(written.path, other.path)) return TG_OK;
    return cli_fail(TG_INVALID, "%s would write over %s, the file of %s; give it a file of its own",
                    written.flag, other.path, other.flag);
}
