/* NOLINTNEXTLINE(bugprone-reserved-identifier): for locks that belong to an open file. */
#define _GNU_SOURCE
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "core/hash.h"
#include "room.h"

/* ---- Clocks and the process. */

static double read_clock(clockid_t clock) {
    struct timespec now = {0, 0};
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double bf_system_seconds(void) {
    return read_clock(CLOCK_MONOTONIC);
}

double bf_system_calendar_seconds(void) {
    return read_clock(CLOCK_REALTIME);
}

double bf_system_work_seconds(void) {
    return read_clock(CLOCK_THREAD_CPUTIME_ID);
}

void bf_system_sleep(double seconds) {
    struct timespec span = {.tv_sec = (time_t)seconds};
    span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
    nanosleep(&span, NULL);
}

bool bf_system_variable(const char *prefix, size_t index, char text[BF_VARIABLE_BYTES]) {
    for (char *const *each = environ; each && *each; each++)
        if (strncmp(*each, prefix, strlen(prefix)) == 0 && index-- == 0)
            return snprintf(text, BF_VARIABLE_BYTES, "%s", *each) > 0;
    return false;
}

/* Written only where no other thread can read it: on loading, and in a new child. */
static pid_t known_process;

static void note_process(void) {
    known_process = getpid();
}

__attribute__((constructor)) static void watch_for_forks(void) {
    if (pthread_atfork(NULL, NULL, note_process) == 0) note_process();
}

int64_t bf_system_process(void) {
    return known_process != 0 ? known_process : getpid();
}

uintptr_t bf_system_thread(void) {
    return (uintptr_t)pthread_self();
}

uint64_t bf_system_unique(const void *owner) {
    struct timespec now = {0, 0};
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t moment = bf_hash(bf_hash(0, now.tv_sec), now.tv_nsec);
    return bf_hash(bf_hash(moment, getpid()), (int64_t)(intptr_t)owner);
}

void bf_system_write_line(const char *line) {
    fprintf(stderr, "batchfit: %s\n", line);
}

void bf_system_prepare_output(void) {}

void *bf_system_allocate(size_t alignment, size_t bytes) {
    return aligned_alloc(alignment, bytes);
}

void bf_system_release(void *block) {
    free(block);
}

/* ---- Files. */

_Static_assert(BF_RESOLVED_BYTES >= PATH_MAX, "realpath needs PATH_MAX bytes");

static const mode_t NEW_FILE_MODE = 0666;

static int error_of(int result) {
    return result < 0 ? errno : 0;
}

/* If the program has closed a standard stream, the next file gets its number, and with that all
 * that is written to the stream. */
static int open_apart(const char *path, int flags, int *file) {
    *file = open(path, flags | O_CLOEXEC, NEW_FILE_MODE);
    if (*file < 0 || *file > STDERR_FILENO) return error_of(*file);
    int low = *file;
    *file = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int cause = error_of(*file);
    close(low);
    return cause;
}

const char *bf_file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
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
    if (path) return open_apart(path, O_RDONLY, file);
    *file = dup(STDIN_FILENO);
    return error_of(*file);
}

int bf_file_read_some(int file, char *bytes, size_t capacity, size_t *length) {
    ssize_t count;
    while ((count = read(file, bytes, capacity)) < 0 && errno == EINTR) continue;
    *length = count < 0 ? 0 : (size_t)count;
    return count < 0 ? errno : 0;
}

static int resolve_missing(const char *path, char resolved[BF_RESOLVED_BYTES]) {
    const char *name = bf_file_name(path);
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

int bf_file_anchor(const char *path, char anchored[BF_RESOLVED_BYTES]) {
    char folder[BF_RESOLVED_BYTES] = "";
    if (path[0] != '/' && !getcwd(folder, sizeof folder)) return errno;
    int length = snprintf(anchored, BF_RESOLVED_BYTES, "%s%s%s", folder, *folder ? "/" : "", path);
    return length < BF_RESOLVED_BYTES ? 0 : ENAMETOOLONG;
}

/* A pipe neither blocks nor, being open for reading too, raises SIGPIPE. */
int bf_file_open_to_append(const char *path, int *file) {
    return open_apart(path, O_RDWR | O_APPEND | O_CREAT | O_NONBLOCK | O_NOCTTY, file);
}

bool bf_file_is_deleted(int file) {
    struct stat status;
    return fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink == 0;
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
    int file;
    int cause = open_apart(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, &file);
    if (cause != 0) return cause;
    cause = bf_file_append(file, bytes, length);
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

void bf_file_unlock(int file, int32_t number) {
    struct flock lock = lock_numbered(number);
    lock.l_type = F_UNLCK;
    fcntl(file, F_OFD_SETLK, &lock);
}

/* ---- The machine's memory. */

enum { TEXT_BYTES = 8192, KIB = 1024 };

/* Version 1 spells "no limit" as a huge number. */
static const int64_t MAX_BYTES = INT64_C(1) << 52;

/* Above memory.high the kernel throttles a group to a crawl. Version 1's soft limit is not like it:
 * that only matters when the whole machine is short. The kernel drops the pages of files, active
 * or not, before it enforces a limit. Those of tmpfs are in neither list. */
typedef struct {
    const char *controller, *limit, *throttle, *usage, *active_files, *inactive_files;
} cgroup_layout;

static const cgroup_layout layouts[] = {
    {"", "memory.max", "memory.high", "memory.current", "active_file ", "inactive_file "},
    {"memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

/* A file that cannot be read is empty. */
static void read_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[BF_RESOLVED_BYTES];
    size_t length = 0;
    if ((size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path)
        bf_file_read(path, text, TEXT_BYTES - 1, &length);
    text[length] = '\0';
}

/* The number after `label`, which starts a line. */
static int64_t find_figure(const char *text, const char *label, int64_t unit) {
    const char *at = strstr(text, label);
    while (at && at != text && at[-1] != '\n') at = strstr(at + 1, label);
    if (!at) return BF_UNKNOWN;
    char *end;
    long long figure = strtoll(at + strlen(label), &end, 10);
    return end > at + strlen(label) && figure >= 0 && figure < MAX_BYTES / unit ? figure * unit
                                                                                : BF_UNKNOWN;
}

static int64_t read_figure(const char *folder, const char *name) {
    char text[TEXT_BYTES];
    read_text(folder, name, text);
    return find_figure(text, "", 1);
}

#if defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 33
/* A wheel is built for an old glibc, and mostly runs on one that has this. */
struct mallinfo2 {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};
#endif

#ifdef __GLIBC__
/* NOLINTNEXTLINE(readability-redundant-declaration): it makes the reference weak. */
__attribute__((weak)) struct mallinfo2 mallinfo2(void);

/* If another allocator has replaced glibc's, the first call sets that one up, without a lock. */
static void set_up_heap(void) {
    mallinfo2();
}

static struct mallinfo2 ask_malloc(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!mallinfo2) return (struct mallinfo2){0};
    pthread_once(&once, set_up_heap);
    return mallinfo2();
}
#endif

bf_heap bf_system_read_heap(void) {
#ifdef __GLIBC__
    /* Where another allocator has replaced glibc's, next to nothing shows here. */
    struct mallinfo2 heap = ask_malloc();
    int64_t held_bytes = (int64_t)(heap.uordblks + heap.hblkhd);
    if (held_bytes > KIB * KIB) return (bf_heap){held_bytes, (int64_t)heap.fordblks};
#endif
    char status[TEXT_BYTES];
    read_text("/proc/self", "status", status);
    return (bf_heap){find_figure(status, "VmRSS:", KIB), 0};
}

/* A level may be hidden from a container, or have no limit. */
static void read_level(const char *folder, const cgroup_layout *layout, int64_t own_bytes,
                       bf_reading *reading) {
    int64_t limit = read_figure(folder, layout->limit);
    int64_t throttle = layout->throttle ? read_figure(folder, layout->throttle) : BF_UNKNOWN;
    if (limit == BF_UNKNOWN && throttle == BF_UNKNOWN) return;
    int64_t usage = read_figure(folder, layout->usage);
    if (usage == BF_UNKNOWN) return;
    char text[TEXT_BYTES];
    read_text(folder, "memory.stat", text);
    int64_t cached = bf_max(find_figure(text, layout->active_files, 1), 0) +
                     bf_max(find_figure(text, layout->inactive_files, 1), 0);
    int64_t used = bf_max(usage - cached, 0);
    bf_room_tighten(reading, limit, used, own_bytes);
    bf_room_tighten(reading, throttle, used, own_bytes);
}

static void read_cgroup(const char *root, const cgroup_layout *layout, const char *group,
                        int64_t own_bytes, bf_reading *reading) {
    char folder[BF_RESOLVED_BYTES];
    int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, layout->controller);
    if ((size_t)top + strlen(group) >= sizeof folder) return;
    memcpy(folder + top, group, strlen(group) + 1);
    for (;;) {
        read_level(folder, layout, own_bytes, reading);
        char *slash = strrchr(folder + top, '/');
        if (!slash) return;
        *slash = '\0';
    }
}

/* Each line is number:controller:path. */
static void read_cgroups(const char *root, int64_t own_bytes, bf_reading *reading) {
    char text[TEXT_BYTES];
    read_text(root, "proc/self/cgroup", text);
    char *rest;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *controller = strchr(line, ':');
        char *group = controller ? strchr(++controller, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        for (size_t i = 0; i < sizeof layouts / sizeof layouts[0]; i++)
            if (strcmp(controller, layouts[i].controller) == 0)
                read_cgroup(root, &layouts[i], group, own_bytes, reading);
    }
}

static void read_own_limit(unsigned resource, int64_t used, bf_reading *reading) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur < (rlim_t)MAX_BYTES)
        bf_room_tighten(reading, (int64_t)limit.rlim_cur, used, used);
}

bool bf_system_drivers_spill(void) {
    return false;
}

void bf_system_read_room(const char *root, bf_reading *reading) {
    bf_room_begin(reading);
    char text[TEXT_BYTES];
    read_text(root, "proc/self/status", text);
    int64_t own_bytes = find_figure(text, "VmRSS:", KIB);
    read_own_limit(RLIMIT_AS, find_figure(text, "VmSize:", KIB), reading);
    read_own_limit(RLIMIT_DATA, find_figure(text, "VmData:", KIB), reading);

    read_text(root, "proc/meminfo", text);
    int64_t total = find_figure(text, "MemTotal:", KIB);
    int64_t available = find_figure(text, "MemAvailable:", KIB);
    if (available != BF_UNKNOWN) bf_room_tighten(reading, total, total - available, own_bytes);
    read_cgroups(root, own_bytes, reading);
}
