/* Reads a journal line by line, in bounded memory.
 *
 *     journal_reader reader;
 *     journal_open(&reader, path);
 *     for (const json_t *line; (line = journal_next(&reader));) use(line, reader.line_number);
 *     if (!journal_close(&reader)) complain("%s", reader.error.text);
 */
#ifndef CLI_JOURNAL_READER_H
#define CLI_JOURNAL_READER_H

#include "output.h"

typedef struct journal_reader {
    const char *name;    /* for messages: the path, or "standard input" */
    int64_t line_number; /* of the latest line, from 1 */
    int64_t good_lines;
    int64_t damaged_lines, first_damaged_line;
    phrase error; /* why the file is refused, with its name; empty if it is not */

    /* The rest is the reader's own. */
    int file;
    char *buffer;
    size_t start, end;
    int64_t bytes_read, bytes_taken;
    bool at_end, after_carriage_return;
    bool met_foreign_line;
    json_t *line;
} journal_reader;

/* "-" is standard input. The path is borrowed. A failure shows as a journal that ends at once. */
void journal_open(journal_reader *reader, const char *path);

/* The next line, which lasts until the next call, or NULL at the end or on a refusal. It has a
 * string `event` and `run`, and a number `steps` and `time`. Damaged lines are counted and skipped.
 */
const json_t *journal_next(journal_reader *reader);

/* False if the file was refused. The counts and the error stay. */
bool journal_close(journal_reader *reader);

/* Says which lines were skipped. Empty if none was. */
phrase journal_describe_damage(const char *name, int64_t damaged_lines, int64_t first_line);

#endif
