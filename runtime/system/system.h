/* Every call to the operating system, so that a port changes one file. */
#ifndef BF_SYSTEM_SYSTEM_H
#define BF_SYSTEM_SYSTEM_H

#include <stddef.h>

/* From an arbitrary start. */
double bf_system_seconds(void);

/* The processor time of this thread, which stands still while the process is suspended. */
double bf_system_work_seconds(void);

/* May return early when a signal arrives. */
void bf_system_sleep(double seconds);

/* "NAME=value" strings, then NULL. */
char *const *bf_system_environment(void);

/* Reads up to `capacity` bytes. Returns 0, or an errno value. */
int bf_system_read_file(const char *path, char *bytes, size_t capacity, size_t *length);

/* To standard error, after the library's name. */
void bf_system_write_line(const char *line);

#endif
