/* The journals that a report reads. */
#ifndef CLI_REPORT_INPUTS_H
#define CLI_REPORT_INPUTS_H

#include "arguments.h"
#include "system/system.h"

typedef struct input {
    const char *path;
    bf_file_facts file;
    bool exists;
    double first_time;
    int place; /* on the command line */
} input;

/* The operands, oldest first, so that a rotated journal reads in order. A file that is named twice
 * is listed once, and pipes come last. The caller frees the list. */
input *inputs_list(const arguments *given, int *count);

/* Whether writing there would destroy an input, or any other journal. */
bool inputs_forbid_writing(const input *inputs, int count, const char *path);

#endif
