/* The fields of a journal line. One that is missing, or of another type, reads as 0 or empty. */
#ifndef CLI_JOURNAL_FIELDS_H
#define CLI_JOURNAL_FIELDS_H

#include <batchfit/remedy.h>

#include "output.h"
#include "record/log.h"

/* Every reader of JSON holds this exactly. Counts and their sums stop here. */
#define MAX_COUNT ((INT64_C(1) << 53) - 1)

/* The start of a string, which may hold any character. */
typedef struct excerpt {
    size_t length;
    char bytes[BF_EXPLANATION_BYTES];
} excerpt;

/* Remedies as a line names them. The names last as long as the line. */
typedef struct named_levels {
    int count;
    const char *names[BF_MAX_REMEDIES];
    int64_t levels[BF_MAX_REMEDIES]; /* each is 1 or more */
} named_levels;

bool field_has_number(const json_t *line, const char *key);
bool field_is_true(const json_t *line, const char *key);
bool field_equals(const json_t *line, const char *key, const char *text);

int64_t field_count(const json_t *line, const char *key);

/* From 0 to some thousands of years. */
double field_seconds(const json_t *line, const char *key);

/* Of the whole string, to stand for it in a table. `seed` may be another hash, or a number. */
uint64_t field_hash(const json_t *line, const char *key, uint64_t seed);
uint64_t text_hash(const char *text, uint64_t seed);

excerpt field_excerpt(const json_t *line, const char *key);
excerpt text_excerpt(const char *text);

named_levels field_levels(const json_t *line, const char *key);

/* Whether its slice and remedies are those of a step that committed. */
bool line_shows_commit(const json_t *line);

phrase excerpt_visible(const excerpt *text);
phrase excerpt_label(const excerpt *text); /* visible, and no longer than a job's name may be */
json_t *excerpt_as_json(const excerpt *text);

/* Both are from 0 to MAX_COUNT. */
static inline void add_count(int64_t *total, int64_t more) {
    *total = *total < MAX_COUNT - more ? *total + more : MAX_COUNT;
}

#endif
