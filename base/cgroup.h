/* The limits that Linux control groups, version 1 or 2, put on this process. */
#ifndef TG_BASE_CGROUP_H
#define TG_BASE_CGROUP_H

#include <stdint.h>

typedef struct tg_cgroup_limits {
    double cpus;          /* CPU seconds per second; INFINITY without a quota */
    int64_t memory_bytes; /* INT64_MAX without a limit */
} tg_cgroup_limits;

/* The tightest limits of the process's groups and their ancestors. What cannot be read sets no limit.
 * `root` goes before every path: "" for the real files. */
tg_cgroup_limits tg_cgroup_read(const char *root);

#endif
