#include "base/memory_budget.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/size.h"

/* The fields of /proc/self/statm. */
enum { MAPPED, RESIDENT, OF_FILES, CODE, UNUSED, WRITABLE, FIELD_COUNT };

enum { BOUND_COUNT = 5, MEBIBYTE = 1 << 20, RUNNING_CODE_BYTES = 16 << 20 };

typedef struct bound {
    const char *name;
    int64_t limit;
    int field; /* that counts against it */
} bound;

static pthread_once_t discovery = PTHREAD_ONCE_INIT;
static int64_t machine_bytes, cgroup_bytes;
static _Atomic int64_t taken_bytes;

static void discover(void) {
    int64_t pages = sysconf(_SC_PHYS_PAGES);
    machine_bytes = pages > 0 ? pages * sysconf(_SC_PAGESIZE) : INT64_MAX;
    cgroup_bytes = tg_cgroup_read("").memory_bytes;
}

static int64_t resource_limit(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur < INT64_MAX ? (int64_t)limit.rlim_cur
                                                                          : INT64_MAX;
}

/* Linux itself ignores ulimit -m, but batch systems state a job's memory in it, and kill by their own count.
 */
static void list_bounds(bound *out) {
    pthread_once(&discovery, discover);
    out[0] = (bound){"the machine's memory", machine_bytes, RESIDENT};
    out[1] = (bound){"its cgroup's limit", cgroup_bytes, RESIDENT};
    out[2] = (bound){"ulimit -m", resource_limit(RLIMIT_RSS), RESIDENT};
    out[3] = (bound){"ulimit -d", resource_limit(RLIMIT_DATA), WRITABLE};
    out[4] = (bound){"ulimit -v", resource_limit(RLIMIT_AS), MAPPED};
}

int64_t tg_memory_budget_limit(void) {
    bound bounds[BOUND_COUNT];
    list_bounds(bounds);
    int64_t least = INT64_MAX;
    for (int i = 0; i < BOUND_COUNT; i++) least = tg_min(least, bounds[i].limit);
    return least;
}

/* Without stdio, which allocates. What cannot be read counts as nothing. */
static void read_use(int64_t *out_bytes) {
    char text[256] = "";
    int descriptor = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (descriptor >= 0 && read(descriptor, text, sizeof text - 1) < 0) text[0] = '\0';
    if (descriptor >= 0) close(descriptor);
    char *rest = text;
    for (int i = 0; i < FIELD_COUNT; i++) out_bytes[i] = strtoll(rest, &rest, 10) * sysconf(_SC_PAGESIZE);
}

void tg_memory_budget_take(int64_t bytes) {
    atomic_fetch_add_explicit(&taken_bytes, bytes, memory_order_relaxed);
}

tg_status tg_memory_budget_check(double wanted) {
    bound bounds[BOUND_COUNT];
    int64_t used[FIELD_COUNT];
    list_bounds(bounds);
    read_use(used);
    /* The system can drop the pages of files, but those of the running code would only come back. */
    used[RESIDENT] =
        tg_max(used[RESIDENT] - used[OF_FILES], atomic_load_explicit(&taken_bytes, memory_order_relaxed)) +
        tg_min(used[OF_FILES], RUNNING_CODE_BYTES);
    const bound *tightest = bounds;
    for (const bound *each = bounds; each != bounds + BOUND_COUNT; each++)
        if (each->limit - used[each->field] < tightest->limit - used[tightest->field]) tightest = each;
    if (wanted <= (double)(tightest->limit - used[tightest->field])) return TG_OK;
    return tg_fail(TG_NO_MEMORY,
                   "out of memory: %.0f MiB are needed beside the %" PRId64
                   " in use, and this process may use %" PRId64
                   " (%s); use a smaller model, batch or file, or allow it more",
                   ceil(wanted / MEBIBYTE), used[tightest->field] / MEBIBYTE, tightest->limit / MEBIBYTE,
                   tightest->name);
}
