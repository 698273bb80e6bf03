#include "system.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "core/hash.h"

extern char **environ;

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

char *const *bf_system_environment(void) {
    static char *const empty[] = {NULL};
    return environ ? environ : empty;
}

int64_t bf_system_process(void) {
    return getpid();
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
