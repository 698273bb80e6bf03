/* What is the same on every platform, given the rest of the header. */
#include "system.h"

int bf_file_read(const char *path, char *bytes, size_t capacity, size_t *length) {
    int file;
    int cause = bf_file_open_to_read(path, &file);
    *length = 0;
    for (size_t count = 1; cause == 0 && count != 0 && *length < capacity; *length += count)
        cause = bf_file_read_some(file, bytes + *length, capacity - *length, &count);
    bf_file_close(&file);
    return cause;
}
