#include "options.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <batchfit/step.h>

#include "error.h"

typedef enum {
    WHOLE,
    WHOLE_OR_NONE,
    NUMBER,
    NUMBER_OR_NONE,
    BOOLEAN,
    CHOICE,
    PATH,
    LIST
} option_type;

typedef struct {
    bf_option_info info;
    option_type type;
    size_t offset;
    double low, high;
    const char *choices[4]; /* in the order of the option's enum */
} option;

#define FIELD(name) .offset = offsetof(bf_options, name)

static const option table[] = {
    {{"min_slice", "a whole number from 1 to 2^40", "1",
      "No slice is smaller, unless the batch is. Wins over max_slice."},
     WHOLE,
     FIELD(rules.min_slice),
     .low = 1,
     .high = BF_MAX_SAMPLES},
    {{"max_slice", "a whole number from 1 to 2^40, or none", "none", "No slice is larger."},
     WHOLE_OR_NONE,
     FIELD(rules.max_slice),
     .low = 1,
     .high = BF_MAX_SAMPLES},
    {{"slice_multiple", "a whole number from 1 to 2^40", "1",
      "Slices are multiples of this, and the last takes the remainder. Wins over max_slice."},
     WHOLE,
     FIELD(rules.multiple),
     .low = 1,
     .high = BF_MAX_SAMPLES},
    {{"remedies", "all, none or a list of names", "all",
      "Which remedies may be used where slices alone do not fit."},
     LIST,
     FIELD(remedies)},
    {{"grow", "true or false", "true",
      "After a fault, try larger slices again, and scale them to sizes and readings."},
     BOOLEAN,
     FIELD(grow)},
    {{"max_wait_seconds", "a number from 0 to 604800", "300",
      "How long one step may wait for memory, in all."},
     NUMBER,
     FIELD(max_wait_seconds),
     .low = 0,
     .high = 604800},
    {{"on_exhausted", "give_up or skip", "give_up",
      "What becomes of a batch when nothing fits and waiting is over."},
     CHOICE,
     FIELD(on_exhausted),
     .choices = {"give_up", "skip"}},
    {{"max_skips", "a whole number from 0 to 1000000000", "10",
      "How many batches of one job may be skipped in a row. The next gives up."},
     WHOLE,
     FIELD(max_skips),
     .low = 0,
     .high = 1e9},
    {{"update_guard", "auto, snapshot or none", "auto",
      "Whether an update is saved so that it can be undone: where it may fail, always, or never."},
     CHOICE,
     FIELD(update_guard),
     .choices = {"auto", "snapshot", "none"}},
    {{"journal", "a path", "", "A file to which faults, decisions and summaries are appended."},
     PATH,
     FIELD(journal)},
    {{"profile", "a path", "",
      "A file that keeps what was learned, and which slices killed the process, for a restart."},
     PATH,
     FIELD(profile)},
    {{"drill", "a number from 0 to 1", "0",
      "The share of steps that get a made-up fault, to test that a program survives them."},
     NUMBER,
     FIELD(drill),
     .low = 0,
     .high = 1},
    {{"drill_seed", "a whole number from 0 to 2^40", "0",
      "Picks the steps and slices of the drill."},
     WHOLE,
     FIELD(drill_seed),
     .low = 0,
     .high = BF_MAX_SAMPLES},
    {{"log", "quiet, info or debug", "info",
      "quiet shows warnings only, info adds faults and changes of size, debug adds every probe."},
     CHOICE,
     FIELD(log),
     .choices = {"quiet", "info", "debug"}},
    {{"policy", "a shipped name or a path", "default",
      "The Lua policy. A policy cannot set this option."},
     PATH,
     FIELD(policy)},
    {{"exact", "prefer, require or off", "prefer",
      "Slices that change the result are used when nothing else fits, never, or without a check."},
     CHOICE,
     FIELD(exact),
     .choices = {"prefer", "require", "off"}},
    {{"optimize", "memory or speed", "memory",
      "With speed, a padded batch is cut and trimmed also when it fits, if that is faster."},
     CHOICE,
     FIELD(optimize),
     .choices = {"memory", "speed"}},
    {{"spill", "auto, fault or allow", "auto",
      "In PyTorch, whether going past the card's own memory is a fault. With auto, on Windows."},
     CHOICE,
     FIELD(spill),
     .choices = {"auto", "fault", "allow"}},
    {{"reload_seconds", "a number from 0 to 604800, or none", "none",
      "How often to look, between steps, whether the policy's file has changed, and reload it."},
     NUMBER_OR_NONE,
     FIELD(reload_seconds),
     .low = 0,
     .high = 604800},
    {{"deadline_seconds", "a number from 0 to 1000000000, or none", "none",
      "For the policy deadline: how long the run may take, from when the tuner is made."},
     NUMBER_OR_NONE,
     FIELD(deadline_seconds),
     .low = 0,
     .high = 1e9},
    {{"deadline_time", "seconds since 1970, as from date +%s, or none", "none",
      "For the policy deadline: when the run must be over. The earlier deadline counts."},
     NUMBER_OR_NONE,
     FIELD(deadline_time),
     .low = 1e9,
     .high = 1e10},
    {{"checkpoint_seconds", "a number from 0 to 604800", "120",
      "For the policy deadline: the time to leave for saving a checkpoint and exiting."},
     NUMBER,
     FIELD(checkpoint_seconds),
     .low = 0,
     .high = 604800},
};

_Static_assert(BF_COUNT(table) == BF_OPTION_COUNT, "BF_OPTION_COUNT must match the table");

const bf_option_info *bf_option_at(size_t index) {
    return index < BF_OPTION_COUNT ? &table[index].info : NULL;
}

int bf_option_find(const char *name) {
    for (int i = 0; i < BF_OPTION_COUNT; i++)
        if (bf_text_matches(name, table[i].info.name)) return i;
    return -1;
}

bool bf_option_takes_list(size_t index) {
    return table[index].type == LIST;
}

bf_nearest bf_option_nearest(const char *name) {
    bf_nearest nearest = {.word = name};
    for (int i = 0; i < BF_OPTION_COUNT; i++) bf_nearest_offer(&nearest, table[i].info.name);
    return nearest;
}

static bool parse_number(const option *entry, bf_value value, double *number) {
    *number = value.number;
    if (value.kind == BF_VALUE_BOOLEAN) return false;
    if (value.kind == BF_VALUE_TEXT && !bf_text_to_number(value.text, number)) return false;
    if (!(*number >= entry->low && *number <= entry->high)) return false;
    return entry->type == NUMBER || entry->type == NUMBER_OR_NONE ||
           *number == (double)(int64_t)*number;
}

static bool parse_word(const char *const *words, bf_value value, double *index) {
    for (int i = 0; words[i]; i++) {
        *index = i;
        if (bf_text_matches(value.text, words[i])) return true;
    }
    return false;
}

static bool parse_boolean(bf_value value, double *truth) {
    static const char *const falsehoods[] = {"false", "0", "no", "off", NULL};
    static const char *const truths[] = {"true", "1", "yes", "on", NULL};
    double index;
    *truth = parse_word(truths, value, &index);
    return *truth != 0 || parse_word(falsehoods, value, &index);
}

/* Every type but a path and a list comes out as a number. */
static bool parse(const option *entry, bf_value value, double *number) {
    switch (entry->type) {
    case WHOLE_OR_NONE:
    case NUMBER_OR_NONE:
        *number = entry->type == WHOLE_OR_NONE ? entry->high : INFINITY;
        if (bf_text_matches(value.text, "none") || value.number == INFINITY) return true;
        return parse_number(entry, value, number);
    case WHOLE:
    case NUMBER: return parse_number(entry, value, number);
    case BOOLEAN: return parse_boolean(value, number);
    case CHOICE: return parse_word(entry->choices, value, number);
    case LIST:
    case PATH: return value.kind == BF_VALUE_TEXT && strlen(value.text) < BF_PATH_BYTES;
    }
    return false;
}

static void store(const option *entry, void *field, const char *text, double number) {
    switch (entry->type) {
    case WHOLE:
    case WHOLE_OR_NONE: *(int64_t *)field = (int64_t)number; break;
    case NUMBER:
    case NUMBER_OR_NONE: *(double *)field = number; break;
    case BOOLEAN: *(bool *)field = number != 0; break;
    case CHOICE: *(int *)field = (int)number; break;
    case LIST:
    case PATH: memcpy(field, text, strlen(text) + 1); break;
    }
}

bf_status bf_options_set(bf_options *options, const char *name, bf_value value, bf_source source,
                         bf_error *error) {
    int index = bf_option_find(name);
    if (index < 0)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "unknown option '%.64s'; did you mean '%s'?",
                       name, bf_option_nearest(name).best);
    const option *entry = &table[index];
    double number = 0;
    if (!parse(entry, value, &number))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "%s must be %s, not '%.64s'", entry->info.name,
                       entry->info.accepts, value.text);
    if (source < options->sources[index]) return BF_OK;
    options->sources[index] = source;
    store(entry, (char *)options + entry->offset, value.text, number);
    return BF_OK;
}

const char *bf_options_show(const bf_options *options, size_t index, char number[BF_NUMBER_BYTES]) {
    const option *entry = &table[index];
    const void *field = (const char *)options + entry->offset;
    switch (entry->type) {
    case WHOLE_OR_NONE:
    case WHOLE:
        snprintf(number, BF_NUMBER_BYTES, "%" PRId64, *(const int64_t *)field);
        bool is_none = entry->type == WHOLE_OR_NONE && *(const int64_t *)field == BF_MAX_SAMPLES;
        return is_none ? "none" : number;
    case NUMBER:
    case NUMBER_OR_NONE:
        if (isinf(*(const double *)field)) return "none";
        return bf_text_from_number(*(const double *)field, 9, number);
    case BOOLEAN: return *(const bool *)field ? "true" : "false";
    case CHOICE: return entry->choices[*(const int *)field];
    case LIST:
    case PATH: break;
    }
    return field;
}

void bf_options_forget(bf_options *options, bf_source source) {
    for (int i = 0; i < BF_OPTION_COUNT; i++) {
        if (options->sources[i] != source) continue;
        options->sources[i] = BF_FROM_DEFAULT;
        bf_options_set(options, table[i].info.name, bf_text_value(table[i].info.default_value),
                       BF_FROM_DEFAULT, NULL);
    }
}

void bf_options_init(bf_options *options) {
    memset(options, 0, sizeof *options);
    bf_options_forget(options, BF_FROM_DEFAULT);
}
