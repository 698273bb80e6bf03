/* Exit codes, complaints, and the memory that the command cannot go on without. */
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <stdio.h>

#include <jansson.h>

#include "phrase.h"

enum { EXIT_USAGE = 2, JSON_OUTPUT_VERSION = 1 };

/* One line on standard error. */
void complain(const char *format, ...) BF_PRINTF(1);

/* Each ends the process if there is no memory. New memory from `allocate` is zero. */
void *allocate(size_t count, size_t bytes);
void *reallocate(void *block, size_t count, size_t bytes);

/* Takes the reference. The text is ASCII, so that it is safe on a terminal too. */
void write_json(FILE *out, json_t *value);

/* Escaped for HTML and XML. */
void write_markup(FILE *out, const char *visible_text);

/* Closes it, and complains if any write failed. */
bool close_output(FILE *out, const char *name);

#endif
