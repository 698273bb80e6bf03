/* Appends JSON objects to a file, one whole line at a time. */
#ifndef BF_RECORD_LINES_H
#define BF_RECORD_LINES_H

#include "buffer.h"
#include "log.h"

/* More than the longest line, which is a step with all the knowledge and sizes that it can have. */
enum { BF_LINE_BYTES = 256 << 10 };

typedef struct bf_lines {
    int file;
    int64_t process; /* that opened it */
    const bf_log *log;
    bool may_be_torn; /* the file may not end with a newline */
    bool had_name;    /* unlike a temporary file behind /dev/stdout */
    bool has_warned;
    bf_buffer line;
    char storage[BF_LINE_BYTES];
} bf_lines;

/* BF_OK, or BF_INVALID_ARGUMENT if the file cannot be written or holds something else. */
bf_status bf_lines_open(bf_lines *lines, const char *path, const bf_log *log, bf_error *error);
void bf_lines_close(bf_lines *lines);

/* Keys are written as they are. A NULL key adds to a list. */
void bf_lines_begin(bf_lines *lines);
void bf_lines_enter(bf_lines *lines, const char *key, char bracket);
void bf_lines_leave(bf_lines *lines, char bracket);
void bf_lines_integer(bf_lines *lines, const char *key, int64_t value);
void bf_lines_seconds(bf_lines *lines, const char *key, double value);
void bf_lines_boolean(bf_lines *lines, const char *key, bool value);
void bf_lines_text(bf_lines *lines, const char *key, const char *value);

/* Tells whether the line was written. The first failure is logged. A forked child, such as a data
 * loader's worker, writes nothing. */
bool bf_lines_end(bf_lines *lines);

#endif
