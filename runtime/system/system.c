#include "system.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>

extern char **environ;

static double read_clock(clockid_t clock) {
    struct timespec now = {0, 0};
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double bf_system_seconds(void) {
    return read_clock(CLOCK_MONOTONIC);
}

double bf_system_work_seconds(void) {
    return read_clock(CLOCK_THREAD_CPUTIME_ID);
}

void bf_system_sleep(double seconds) {
    struct timespec span = {.tv_sec = (time_t)seconds};
    span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
    nanosleep(&span, NULL);
}

char *const *bf_system_environment(void) {
    static char *const empty[] = {NULL};
    return environ ? environ : empty;
}

int bf_system_read_file(const char *path, char *bytes, size_t capacity, size_t *length) {
    FILE *file = fopen(path, "rb");
    if (!file) return errno;
    *length = fread(bytes, 1, capacity, file);
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    return cause;
}

void bf_system_write_line(const char *line) {
    fprintf(stderr, "batchfit: %s\n", line);
}
