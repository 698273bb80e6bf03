/* The options' values, and the one table that defines them. */
#ifndef BF_CORE_OPTIONS_H
#define BF_CORE_OPTIONS_H

#include <batchfit/options.h>

#include "plan.h"
#include "text.h"

enum { BF_OPTION_COUNT = 22, BF_PATH_BYTES = 4096 };

/* A later source wins, in whichever order they are read. */
typedef enum bf_source {
    BF_FROM_DEFAULT,
    BF_FROM_POLICY,
    BF_FROM_CODE,
    BF_FROM_ENVIRONMENT
} bf_source;

enum { BF_EXHAUSTED_GIVE_UP, BF_EXHAUSTED_SKIP };
enum { BF_GUARD_AUTO, BF_GUARD_SNAPSHOT, BF_GUARD_NONE };
enum { BF_EXACT_PREFER, BF_EXACT_REQUIRE, BF_EXACT_OFF };
enum { BF_SPILL_OPTION_AUTO, BF_SPILL_OPTION_FAULT, BF_SPILL_OPTION_ALLOW };
enum { BF_OPTIMIZE_MEMORY, BF_OPTIMIZE_SPEED };

typedef struct bf_options {
    bf_slice_rules rules;
    int64_t max_skips;
    double max_wait_seconds;
    double reload_seconds, deadline_seconds, deadline_time; /* each is INFINITY for none */
    double checkpoint_seconds;
    double drill;
    int64_t drill_seed;
    bool grow;
    int on_exhausted;
    int update_guard;
    int exact;
    int optimize;
    int spill;
    int log; /* the highest bf_log_level that is shown */
    bf_source sources[BF_OPTION_COUNT];
    char remedies[BF_PATH_BYTES]; /* only a host knows the names: see bf_offers_allow */
    char journal[BF_PATH_BYTES];
    char profile[BF_PATH_BYTES];
    char policy[BF_PATH_BYTES];
} bf_options;

/* Text is parsed as the option's type. A number or a boolean must already be of that type. */
typedef struct bf_value {
    enum { BF_VALUE_TEXT, BF_VALUE_NUMBER, BF_VALUE_BOOLEAN } kind;
    const char *text; /* for every kind: how a message shows the value */
    double number;
} bf_value;

static inline bf_value bf_text_value(const char *text) {
    return (bf_value){.kind = BF_VALUE_TEXT, .text = text};
}

void bf_options_init(bf_options *options);

/* Those that were set from `source` go back to their defaults. */
void bf_options_forget(bf_options *options, bf_source source);

/* The option's index in the table, or -1. Letter case does not matter. */
int bf_option_find(const char *name);

/* Whether the value is a list, whose items a binding joins with commas. */
bool bf_option_takes_list(size_t index);

bf_nearest bf_option_nearest(const char *name);

/* The value as text that sets it again: in `number`, or in the options or the table. */
const char *bf_options_show(const bf_options *options, size_t index, char number[BF_NUMBER_BYTES]);

/* A bad value is refused even where a later source has set the option. */
bf_status bf_options_set(bf_options *options, const char *name, bf_value value, bf_source source,
                         bf_error *error);

#endif
