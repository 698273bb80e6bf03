/* Every call to the operating system. Each platform implements this header in one file. Text is
 * UTF-8 where the platform cares, and nothing but bf_system_allocate takes from the heap. */
#ifndef BF_SYSTEM_SYSTEM_H
#define BF_SYSTEM_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "core/reading.h"

/* ---- Clocks and the process. */

/* From an arbitrary start. */
double bf_system_seconds(void);

/* Since 1970. */
double bf_system_calendar_seconds(void);

/* The processor time of this thread, which stands still while the process is suspended. */
double bf_system_work_seconds(void);

/* May return early when a signal arrives. */
void bf_system_sleep(double seconds);

/* Holds a path that is too long for an option, so that a value which is cut short is refused. */
enum { BF_VARIABLE_BYTES = 16384 };

/* Gives "NAME=value" for one of the variables that start with `prefix`. False past the last. */
bool bf_system_variable(const char *prefix, size_t index, char text[BF_VARIABLE_BYTES]);

/* Which process and which of its threads this is. Neither is 0, or makes a system call. */
int64_t bf_system_process(void);
uintptr_t bf_system_thread(void);

/* A number that no other process, and no other owner in this one, is likely to get. */
uint64_t bf_system_unique(const void *owner);

/* To standard error, after the library's name. */
void bf_system_write_line(const char *line);

/* For the command: its standard streams then take UTF-8, and leave line ends as they are. */
void bf_system_prepare_output(void);

/* `bytes` is a multiple of the alignment. NULL if there is no room. */
void *bf_system_allocate(size_t alignment, size_t bytes);
void bf_system_release(void *block);

/* ---- Files. An int result is 0 or an errno value. No file that is opened by its path takes
 * the place of a standard stream that is closed. */

enum { BF_NO_FILE = -1, BF_RESOLVED_BYTES = 4096 };

typedef struct bf_file_facts {
    bool is_regular, is_pipe;
    int64_t bytes;
    uint64_t device, number; /* the same for every path to one file */
} bf_file_facts;

/* The part after the last folder. */
const char *bf_file_name(const char *path);

/* In each, a NULL path is standard input. */
int bf_file_examine(const char *path, bf_file_facts *facts);
int bf_file_open_to_read(const char *path, int *file);

/* Waits for at least one byte, and gives none only at the end. */
int bf_file_read_some(int file, char *bytes, size_t capacity, size_t *length);

/* Reads up to `capacity` bytes. */
int bf_file_read(const char *path, char *bytes, size_t capacity, size_t *length);

/* The absolute path, past any links, of a regular file or of where one would be made. */
int bf_file_resolve(const char *path, char resolved[BF_RESOLVED_BYTES]);

/* An absolute path that still goes through any links, so that it follows one that is changed. */
int bf_file_anchor(const char *path, char anchored[BF_RESOLVED_BYTES]);

/* Makes the file if need be. */
int bf_file_open_to_append(const char *path, int *file);

/* Whether an open file has no name left. Writing to it still succeeds. */
bool bf_file_is_deleted(int file);

/* Up to `capacity` bytes from `offset`, or from the end if that is negative. Gives their number,
 * which is 0 for anything but a regular file. */
size_t bf_file_peek(int file, int64_t offset, char *bytes, size_t capacity);

/* Fails where the write would pass the limit on a file's size, which would end the process. */
int bf_file_append(int file, const char *bytes, size_t length);

/* Sets *file to BF_NO_FILE, which is itself ignored. */
void bf_file_close(int *file);

/* Makes or overwrites the file. A failure leaves none. */
int bf_file_write(const char *path, const char *bytes, size_t length);
bool bf_file_exists(const char *path);
int bf_file_rename(const char *from, const char *to);
int bf_file_remove(const char *path);

/* Takes one numbered lock of an open file, until that is closed or its process dies. EAGAIN if it
 * is held, even by this process; other errors mean that the file system has no locks. */
int bf_file_try_lock(int file, int32_t number);
bool bf_file_is_locked(int file, int32_t number);

/* Closing alone leaves a lock held, if a child has been forked since the file was opened. */
void bf_file_unlock(int file, int32_t number);

/* ---- The machine's memory. A figure that cannot be read is BF_UNKNOWN. */

typedef struct bf_heap {
    int64_t held_bytes;  /* taken from malloc and not freed; failing that, all that is resident */
    int64_t spare_bytes; /* freed, but not handed back to the system; 0 if unknown */
} bf_heap;

bf_heap bf_system_read_heap(void);

/* Whether GPU drivers here go on in the machine's memory when a card is full. */
bool bf_system_drivers_spill(void);

/* Sets free, total and other bytes by the tightest of the machine, each enclosing cgroup or job
 * object, and the process's own limits. `root` is "", or on Linux a folder that stands in for the
 * file system. */
void bf_system_read_room(const char *root, bf_reading *reading);

#endif
