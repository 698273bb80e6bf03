#include <unistd.h>

#include "fuzz.h"

const char *fuzz_input_file(const uint8_t *data, size_t size) {
    static FILE *file;
    static char path[32];
    if (!file) file = tmpfile();
    REQUIRE(file);
    int descriptor = fileno(file);
    REQUIRE(pwrite(descriptor, data, size, 0) == (ssize_t)size);
    REQUIRE(ftruncate(descriptor, (off_t)size) == 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return path;
}
