/* Clocks and the process. This folder has every call to the operating system, for a port's sake. */
#ifndef BF_SYSTEM_SYSTEM_H
#define BF_SYSTEM_SYSTEM_H

#include <stdint.h>

/* From an arbitrary start. */
double bf_system_seconds(void);

/* Since 1970. */
double bf_system_calendar_seconds(void);

/* The processor time of this thread, which stands still while the process is suspended. */
double bf_system_work_seconds(void);

/* May return early when a signal arrives. */
void bf_system_sleep(double seconds);

/* "NAME=value" strings, then NULL. */
char *const *bf_system_environment(void);

int64_t bf_system_process(void);

/* A number that no other process, and no other owner in this one, is likely to get. */
uint64_t bf_system_unique(const void *owner);

/* To standard error, after the library's name. */
void bf_system_write_line(const char *line);

#endif
