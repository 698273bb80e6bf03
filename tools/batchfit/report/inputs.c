#include "inputs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "journal/fields.h"
#include "journal/reader.h"

/* Infinite if it holds no journal line. */
static double peek_first_time(const char *path) {
    journal_reader reader;
    journal_open(&reader, path);
    const json_t *line = journal_next(&reader);
    double time = line ? field_seconds(line, "time") : INFINITY;
    journal_close(&reader);
    return time;
}

static input examine(const char *path, int place) {
    input found = {.path = path, .first_time = INFINITY, .place = place};
    bool is_standard = strcmp(path, "-") == 0;
    found.exists = bf_file_examine(is_standard ? NULL : path, &found.file) == 0;
    if (!is_standard && found.file.is_regular) found.first_time = peek_first_time(path);
    return found;
}

static bool is_listed(const input *inputs, int count, const input *sought) {
    for (const input *each = inputs; sought->exists && each < inputs + count; each++)
        if (each->exists && each->file.device == sought->file.device &&
            each->file.number == sought->file.number)
            return true;
    return false;
}

static int oldest_first(const void *left_input, const void *right_input) {
    const input *left = left_input;
    const input *right = right_input;
    if (left->first_time == right->first_time) return left->place - right->place;
    return left->first_time < right->first_time ? -1 : 1;
}

input *inputs_list(const arguments *given, int *count) {
    input *inputs = allocate((size_t)given->count, sizeof *inputs);
    *count = 0;
    const char *path;
    for (int i = 0; (path = arguments_operand(given, i)); i++) {
        input found = examine(path, i);
        if (!is_listed(inputs, *count, &found)) inputs[(*count)++] = found;
    }
    qsort(inputs, (size_t)*count, sizeof *inputs, oldest_first);
    return inputs;
}

bool inputs_forbid_writing(const input *inputs, int count, const char *path) {
    input target = examine(path, 0);
    return isfinite(target.first_time) ||
           (target.file.is_regular && is_listed(inputs, count, &target));
}
