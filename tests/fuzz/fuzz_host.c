/* The reader of /proc and cgroup files, with the input as the text of each. */
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"
#include "system/host.h"

static const char *const folders[] = {"proc", "proc/self", "sys", "sys/fs", "sys/fs/cgroup"};
static const char *const files[] = {"proc/meminfo",
                                    "proc/self/status",
                                    "proc/self/cgroup",
                                    "sys/fs/cgroup/memory.max",
                                    "sys/fs/cgroup/memory.current",
                                    "sys/fs/cgroup/memory.stat"};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *input = fuzz_input_file(data, size);
    char root[] = "/tmp/batchfit-fuzz-XXXXXX";
    char path[128];
    REQUIRE(mkdtemp(root));
    size_t folder_count = sizeof folders / sizeof folders[0];
    size_t count = folder_count + sizeof files / sizeof files[0];
    for (size_t i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/%s", root,
                 i < folder_count ? folders[i] : files[i - folder_count]);
        REQUIRE((i < folder_count ? mkdir(path, 0700) : symlink(input, path)) == 0);
    }
    bf_reading reading;
    bf_host_read_room(root, &reading);
    REQUIRE(reading.free_bytes >= BF_UNKNOWN && reading.free_bytes <= reading.total_bytes);
    for (size_t i = count; i-- > 0;) {
        snprintf(path, sizeof path, "%s/%s", root,
                 i < folder_count ? folders[i] : files[i - folder_count]);
        remove(path);
    }
    remove(root);
    return 0;
}
