/* Control group limits, read from a made-up /proc and /sys. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cgroup.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

static void put(const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "./%s", name);
    for (char *slash = path + 1; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void assert_limits(double cpus, int64_t memory_bytes) {
    tg_cgroup_limits limits = tg_cgroup_read(".");
    assert_true(limits.cpus == cpus);
    assert_int_equal(limits.memory_bytes, memory_bytes);
}

TEST(version_2_takes_the_tightest_of_all_ancestors) {
    put("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                               "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n");
    put("proc/self/cgroup", "0::/jobs/a:b\n");
    put("sys/fs/cgroup/jobs/a:b/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/jobs/a:b/memory.max", "max\n");
    put("sys/fs/cgroup/jobs/other/cpu.max", "1000 100000\n");
    assert_limits(INFINITY, INT64_MAX);
    put("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
    put("sys/fs/cgroup/memory.max", "8589934592\n");
    assert_limits(2.5, INT64_C(8) << 30);
    put("sys/fs/cgroup/jobs/a:b/cpu.max", "25000 50000\n");
    put("sys/fs/cgroup/jobs/a:b/memory.max", "17179869184\n");
    assert_limits(0.5, INT64_C(8) << 30);
}

TEST(version_1_is_read_where_a_container_mounts_its_own_group) {
    put("proc/self/mountinfo",
        "31 22 0:27 /box /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "32 22 0:28 /box /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 22 0:29 / /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
    put("proc/self/cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:/box/job\n3:memory:/job\n0::/\n");
    put("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
    put("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_limits(INFINITY, INT64_MAX);
    put("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "300000\n");
    put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1048576\n");
    assert_limits(3, 1 << 20);
    put("sys/fs/cgroup/memory/job/memory.stat", "cache 7\nhierarchical_memory_limit 65536\ntotal_rss 9\n");
    assert_limits(3, 1 << 16);
}

TEST(missing_and_damaged_files_set_no_limit) {
    assert_limits(INFINITY, INT64_MAX);
    put("proc/self/mountinfo", "\n - \n1 - cgroup2\n30 22 0:26 / /cg rw - cgroup2 none rw");
    assert_limits(INFINITY, INT64_MAX);
    put("proc/self/cgroup", "nonsense\n0:\n0::/");
    put("cg/cpu.max", "100000 0\n");
    put("cg/memory.max", "");
    assert_limits(INFINITY, INT64_MAX);
    put("cg/cpu.max", "100000 100000");
    assert_limits(1, INT64_MAX);
    put("cg/memory.high", "max\n");
    assert_limits(1, INT64_MAX);
    put("cg/memory.high", "4096\n");
    put("cg/memory.max", "8192\n");
    assert_limits(1, 4096);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(version_2_takes_the_tightest_of_all_ancestors, enter_scratch,
                                        leave_scratch),
        cmocka_unit_test_setup_teardown(version_1_is_read_where_a_container_mounts_its_own_group,
                                        enter_scratch, leave_scratch),
        cmocka_unit_test_setup_teardown(missing_and_damaged_files_set_no_limit, enter_scratch, leave_scratch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
