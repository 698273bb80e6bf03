/* The reading of /proc and of cgroups, on files that the test writes. */
#include "support/files.h"
#include "system/system.h"

static void assert_host(int64_t free_bytes, int64_t total_bytes, int64_t other_bytes) {
    bf_reading reading;
    bf_system_read_room(".", &reading);
    assert_int_equal(reading.free_bytes, free_bytes);
    assert_int_equal(reading.total_bytes, total_bytes);
    assert_int_equal(reading.other_bytes, other_bytes);
}

TEST(the_host_has_the_room_of_its_tightest_cgroup) {
    assert_host(BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN);
    write_text("proc/self/status", "Name: VmRSS: 7\nVmRSS:\t 1 kB\n");
    write_text("proc/meminfo", "MemTotal: 10 kB\nMemAvailable: 8 kB\n");
    write_text("proc/self/cgroup", "3:cpu:/x\nnonsense\n4:memory:/old\n0::/job/task\n");
    write_text("sys/fs/cgroup/job/task/memory.max", "max\n");
    write_text("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "9223372036854771712\n");
    write_text("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "2000\n");
    assert_host(8192, 10240, 1024);
    write_text("sys/fs/cgroup/job/memory.max", "5000\n");
    write_text("sys/fs/cgroup/job/memory.current", "3000\n");
    write_text("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 500\n");
    assert_host(2500, 5000, 1476);
    write_text("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "2100\n");
    write_text("sys/fs/cgroup/memory/old/memory.stat", "inactive_file 1\ntotal_inactive_file 76\n");
    assert_host(176, 2100, 900);
}

TEST(the_page_cache_is_room_and_shared_memory_is_not) {
    write_text("proc/self/cgroup", "0::/job\n");
    write_text("sys/fs/cgroup/job/memory.max", "5000\n");
    write_text("sys/fs/cgroup/job/memory.current", "5000\n");
    write_text("sys/fs/cgroup/job/memory.stat",
               "file 4000\nshmem 500\ninactive_file 1000\nactive_file 2500\n");
    assert_host(3500, 5000, BF_UNKNOWN);
    write_text("proc/self/cgroup", "4:memory:/old\n");
    write_text("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "900\n");
    write_text("sys/fs/cgroup/memory/old/memory.soft_limit_in_bytes", "100\n");
    write_text("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "900\n");
    write_text("sys/fs/cgroup/memory/old/memory.stat",
               "active_file 1\ntotal_inactive_file 200\ntotal_active_file 400\n");
    assert_host(600, 900, BF_UNKNOWN);
}

TEST(the_throttle_is_a_limit_too) {
    write_text("proc/self/cgroup", "0::/job\n");
    write_text("sys/fs/cgroup/job/memory.max", "max\n");
    write_text("sys/fs/cgroup/job/memory.high", "4000\n");
    write_text("sys/fs/cgroup/job/memory.current", "3000\n");
    assert_host(1000, 4000, BF_UNKNOWN);
    write_text("sys/fs/cgroup/job/memory.max", "3500\n");
    assert_host(500, 3500, BF_UNKNOWN);
    write_text("sys/fs/cgroup/job/memory.high", "2000\n");
    assert_host(0, 2000, BF_UNKNOWN);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(the_host_has_the_room_of_its_tightest_cgroup),
        FOLDER_TEST(the_page_cache_is_room_and_shared_memory_is_not),
        FOLDER_TEST(the_throttle_is_a_limit_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
