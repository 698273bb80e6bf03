#include "host.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/plan.h"
#include "files.h"

enum { TEXT_BYTES = 8192, KIB = 1024 };

/* Version 1 spells "no limit" as a huge number. */
static const int64_t MAX_BYTES = INT64_C(1) << 52;

typedef struct {
    const char *controller, *limit, *usage, *droppable;
} cgroup_layout;

static const cgroup_layout layouts[] = {
    {"", "memory.max", "memory.current", "inactive_file "},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "},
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

static int64_t read_figure(const char *folder, const char *name, const char *label) {
    char text[TEXT_BYTES];
    read_text(folder, name, text);
    return find_figure(text, label, 1);
}

bf_heap bf_host_read_heap(void) {
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 33)
    /* Where another allocator has replaced glibc's, next to nothing shows here. */
    struct mallinfo2 heap = mallinfo2();
    int64_t held_bytes = (int64_t)(heap.uordblks + heap.hblkhd);
    if (held_bytes > KIB * KIB) return (bf_heap){held_bytes, (int64_t)heap.fordblks};
#endif
    char status[TEXT_BYTES];
    read_text("/proc/self", "status", status);
    return (bf_heap){find_figure(status, "VmRSS:", KIB), 0};
}

/* `own_bytes` is this process's part of what is used. */
static void tighten(bf_reading *reading, int64_t total, int64_t used, int64_t own_bytes) {
    if (total == BF_UNKNOWN || used < 0) return;
    reading->total_bytes =
        reading->total_bytes == BF_UNKNOWN ? total : bf_min(reading->total_bytes, total);
    int64_t free_bytes = bf_max(total - used, 0);
    if (reading->free_bytes != BF_UNKNOWN && reading->free_bytes <= free_bytes) return;
    reading->free_bytes = free_bytes;
    reading->other_bytes = own_bytes == BF_UNKNOWN ? BF_UNKNOWN : bf_max(used - own_bytes, 0);
}

/* A level may be hidden from a container, or have no limit. */
static void read_cgroup(const char *root, const cgroup_layout *layout, const char *group,
                        int64_t own_bytes, bf_reading *reading) {
    char folder[BF_RESOLVED_BYTES];
    int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, layout->controller);
    if ((size_t)top + strlen(group) >= sizeof folder) return;
    memcpy(folder + top, group, strlen(group) + 1);
    for (;;) {
        int64_t limit = read_figure(folder, layout->limit, "");
        int64_t usage = limit == BF_UNKNOWN ? BF_UNKNOWN : read_figure(folder, layout->usage, "");
        if (usage != BF_UNKNOWN) {
            int64_t droppable = bf_max(read_figure(folder, "memory.stat", layout->droppable), 0);
            tighten(reading, limit, bf_max(usage - droppable, 0), own_bytes);
        }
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

static void read_own_limit(int resource, int64_t used, bf_reading *reading) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur < (rlim_t)MAX_BYTES)
        tighten(reading, (int64_t)limit.rlim_cur, used, used);
}

void bf_host_read_room(const char *root, bf_reading *reading) {
    reading->free_bytes = reading->total_bytes = reading->other_bytes = BF_UNKNOWN;
    reading->of_host = true;
    char text[TEXT_BYTES];
    read_text(root, "proc/self/status", text);
    int64_t own_bytes = find_figure(text, "VmRSS:", KIB);
    read_own_limit(RLIMIT_AS, find_figure(text, "VmSize:", KIB), reading);
    read_own_limit(RLIMIT_DATA, find_figure(text, "VmData:", KIB), reading);

    read_text(root, "proc/meminfo", text);
    int64_t total = find_figure(text, "MemTotal:", KIB);
    int64_t available = find_figure(text, "MemAvailable:", KIB);
    if (available != BF_UNKNOWN) tighten(reading, total, total - available, own_bytes);
    read_cgroups(root, own_bytes, reading);
}
