#include "output.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void complain(const char *format, ...) {
    char message[2 * sizeof(phrase)];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    fprintf(stderr, "batchfit: %s\n", phrase_visible(message).text);
}

static void *insist_on(void *block) {
    if (block) return block;
    complain("out of memory");
    exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t bytes) {
    return insist_on(calloc(count, bytes));
}

void *reallocate(void *block, size_t count, size_t bytes) {
    return insist_on(realloc(block, count * bytes));
}

void write_json(FILE *out, json_t *value) {
    json_dumpf(insist_on(value), out, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    fputc('\n', out);
    json_decref(value);
}

void write_markup(FILE *out, const char *visible_text) {
    for (const char *at = visible_text; *at; at++) {
        switch (*at) {
        case '&': fputs("&amp;", out); break;
        case '<': fputs("&lt;", out); break;
        case '>': fputs("&gt;", out); break;
        case '"': fputs("&quot;", out); break;
        default: fputc(*at, out);
        }
    }
}

bool close_output(FILE *out, const char *name) {
    bool failed_earlier = ferror(out);
    if (fclose(out) == 0 && !failed_earlier) return true;
    complain("cannot write %s: %s", name, strerror(errno));
    return false;
}
