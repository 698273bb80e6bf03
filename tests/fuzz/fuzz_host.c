/* The reader of /proc and cgroup files, with the input as the text of each. */
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"
#include "system/system.h"

/* In the order of making. Folders end with a slash. */
static const char *const entries[] = {"proc/",
                                      "proc/meminfo",
                                      "proc/self/",
                                      "proc/self/status",
                                      "proc/self/cgroup",
                                      "sys/",
                                      "sys/fs/",
                                      "sys/fs/cgroup/",
                                      "sys/fs/cgroup/memory.max",
                                      "sys/fs/cgroup/memory.current",
                                      "sys/fs/cgroup/memory.stat"};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *input = fuzz_input_file(data, size);
    char root[] = "/tmp/batchfit-fuzz-XXXXXX";
    char path[128];
    REQUIRE(mkdtemp(root));
    size_t count = sizeof entries / sizeof entries[0];
    for (size_t i = 0; i < count; i++) {
        int length = snprintf(path, sizeof path, "%s/%s", root, entries[i]);
        REQUIRE((path[length - 1] == '/' ? mkdir(path, 0700) : symlink(input, path)) == 0);
    }
    bf_reading reading;
    bf_system_read_room(root, &reading);
    REQUIRE(reading.free_bytes >= BF_UNKNOWN && reading.free_bytes <= reading.total_bytes);
    for (size_t i = count; i-- > 0;) {
        snprintf(path, sizeof path, "%s/%s", root, entries[i]);
        remove(path);
    }
    remove(root);
    return 0;
}
