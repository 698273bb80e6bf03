/* NOLINTNEXTLINE(bugprone-reserved-identifier): for locks that belong to an open file. */
#define _GNU_SOURCE
#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(BF_RESOLVED_BYTES >= PATH_MAX, "realpath needs PATH_MAX bytes");

static const mode_t NEW_FILE_MODE = 0666;

static int error_of(int result) {
    return result < 0 ? errno : 0;
}

int bf_file_examine(const char *path, bf_file_facts *facts) {
    struct stat status;
    *facts = (bf_file_facts){0};
    if ((path ? stat(path, &status) : fstat(STDIN_FILENO, &status)) != 0) return errno;
    *facts = (bf_file_facts){S_ISREG(status.st_mode), S_ISFIFO(status.st_mode), status.st_size,
                             status.st_dev, status.st_ino};
    return 0;
}

int bf_file_open_to_read(const char *path, int *file) {
    *file = path ? open(path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
    return error_of(*file);
}

int bf_file_read_some(int file, char *bytes, size_t capacity, size_t *length) {
    ssize_t count;
    while ((count = read(file, bytes, capacity)) < 0 && errno == EINTR) continue;
    *length = count < 0 ? 0 : (size_t)count;
    return count < 0 ? errno : 0;
}

int bf_file_read(const char *path, char *bytes, size_t capacity, size_t *length) {
    int file;
    int cause = bf_file_open_to_read(path, &file);
    *length = 0;
    for (size_t count = 1; cause == 0 && count != 0 && *length < capacity; *length += count)
        cause = bf_file_read_some(file, bytes + *length, capacity - *length, &count);
    bf_file_close(&file);
    return cause;
}

static int resolve_missing(const char *path, char resolved[BF_RESOLVED_BYTES]) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    char folder[BF_RESOLVED_BYTES];
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    if (!realpath(folder, resolved)) return errno;
    size_t length = strlen(resolved);
    size_t room = BF_RESOLVED_BYTES - length;
    return (size_t)snprintf(resolved + length, room, "/%s", name) < room ? 0 : ENAMETOOLONG;
}

int bf_file_resolve(const char *path, char resolved[BF_RESOLVED_BYTES]) {
    struct stat status;
    if (stat(path, &status) != 0) return errno == ENOENT ? resolve_missing(path, resolved) : errno;
    if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    return realpath(path, resolved) ? 0 : errno;
}

/* A pipe neither blocks nor, being open for reading too, raises SIGPIPE. */
int bf_file_open_to_append(const char *path, int *file) {
    *file =
        open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, NEW_FILE_MODE);
    return error_of(*file);
}

static int64_t regular_size(int file) {
    struct stat status;
    return fstat(file, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

size_t bf_file_peek(int file, int64_t offset, char *bytes, size_t capacity) {
    int64_t size = regular_size(file);
    ssize_t count =
        size > 0 ? pread(file, bytes, capacity, offset < 0 ? size + offset : offset) : 0;
    return count > 0 ? (size_t)count : 0;
}

static bool passes_size_limit(int file, size_t length) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return false;
    int64_t size = regular_size(file);
    return size >= 0 && (uint64_t)size + length > limit.rlim_cur;
}

int bf_file_append(int file, const char *bytes, size_t length) {
    if (passes_size_limit(file, length)) return EFBIG;
    while (length > 0) {
        ssize_t count = write(file, bytes, length);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return count < 0 ? errno : EIO;
        bytes += count;
        length -= (size_t)count;
    }
    return 0;
}

void bf_file_close(int *file) {
    if (*file != BF_NO_FILE) close(*file);
    *file = BF_NO_FILE;
}

int bf_file_write(const char *path, const char *bytes, size_t length) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, NEW_FILE_MODE);
    if (file < 0) return errno;
    int cause = bf_file_append(file, bytes, length);
    /* A network file system may report a full disk only now. */
    if (close(file) != 0 && cause == 0) cause = errno;
    if (cause != 0) unlink(path);
    return cause;
}

bool bf_file_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

int bf_file_rename(const char *from, const char *to) {
    return error_of(rename(from, to));
}

int bf_file_remove(const char *path) {
    return error_of(unlink(path));
}

static struct flock lock_numbered(int32_t number) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = number, .l_len = 1};
}

int bf_file_try_lock(int file, int32_t number) {
    struct flock lock = lock_numbered(number);
    int cause = error_of(fcntl(file, F_OFD_SETLK, &lock));
    return cause == EACCES ? EAGAIN : cause;
}

bool bf_file_is_locked(int file, int32_t number) {
    struct flock lock = lock_numbered(number);
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}
