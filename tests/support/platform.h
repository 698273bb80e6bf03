/* What tests ask of the operating system. linux.c and windows.c each give all of it. */
#ifndef TESTS_PLATFORM_H
#define TESTS_PLATFORM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* Paths are UTF-8. */
FILE *open_file(const char *path, const char *mode);
void make_folder(const char *path);

/* With all that it holds. 0 is success. */
int remove_folder(const char *path);

/* Makes a new folder whose name is not ASCII, and works in it. Leaving removes it. 0 is success. */
int enter_new_folder(void);
int leave_new_folder(void);

/* As a full disk would; 0 lifts it. */
void limit_file_size(size_t bytes);

typedef intptr_t child_process;

/* The child sees the static `settings` as they are now. It must not count on other state. */
child_process start_child(void (*program)(void), void *settings, size_t bytes);

/* Waits for the child. False if it was killed; any other failure fails the test. */
bool finishes(child_process child);

/* Without warning, as when the machine is out of memory. */
void kill_child(child_process child);
_Noreturn void be_killed(void);

#ifdef _WIN32
#define NULL_DEVICE "NUL"
/* Under Wine, starting a tuner or a process is slow, so long sweeps are a tenth as long. */
#define SWEEP(count) ((count) / 10)
int setenv(const char *name, const char *value, int overwrite);
int unsetenv(const char *name);
#else
#define NULL_DEVICE "/dev/null"
#define SWEEP(count) (count)
#endif

#endif
