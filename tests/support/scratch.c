#include "tests/support/scratch.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OPEN_FOLDERS = 8 };

static char scratch[PATH_MAX];

int enter_scratch(void **state) {
    const char *parent = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/tegula-test-XXXXXX", parent ? parent : "/tmp");
    *state = mkdtemp(scratch);
    return *state ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

int leave_scratch(void **state) {
    (void)state;
    return nftw(scratch, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

int empty_scratch(void) {
    DIR *folder = opendir(scratch);
    if (!folder) return -1;
    int count = 0;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        count += unlinkat(dirfd(folder), entry->d_name, 0) == 0;
    closedir(folder);
    return count;
}
