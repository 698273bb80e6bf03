/* The counts that are kept for each rank and each job, and how they add up. */
#ifndef CLI_REPORT_TALLY_H
#define CLI_REPORT_TALLY_H

#include "journal/fields.h"

/* How a step can end without a commit. */
typedef enum ending {
    ENDING_SKIPPED,
    ENDING_GAVE_UP,
    ENDING_STOPPED,
    ENDING_TORN_UPDATE,
    ENDING_DEVICE_LOST,
    ENDING_FAILED,
    ENDING_INTERRUPTED,
    ENDING_OUT_OF_MEMORY,
    ENDING_TOO_LARGE,
    ENDING_OTHER,
    ENDING_COUNT
} ending;

typedef struct ending_names {
    const char *status; /* as the journal spells it */
    const char *title;
} ending_names;

extern const ending_names endings[ENDING_COUNT];

typedef enum fault_kind { FAULT_SURPRISE, FAULT_PROBE, FAULT_DRILL, FAULT_KINDS } fault_kind;

typedef struct tally {
    /* Ranks share these: all of them take each step, and agree on how it ends. */
    int64_t steps, steps_with_remedies, inexact_steps, unchecked_steps;
    int64_t endings[ENDING_COUNT];
    double lost_seconds, waited_seconds, covered_seconds;

    /* Each rank has its own. */
    int64_t runs;
    int64_t faults[FAULT_KINDS];
    int64_t recovered; /* faults in steps that went on to commit */
    int64_t samples_skipped;
    int64_t kills, leak_warnings;
    int64_t remedy_failures; /* faults that were a remedy's own */
} tally;

ending ending_of(const json_t *end_line);
fault_kind fault_kind_of(const json_t *fault_line);
bool is_remedy_failure(const json_t *fault_line);

int64_t tally_faults(const tally *counts);
/* Without stops, which are no trouble. */
int64_t tally_endings(const tally *counts);
double tally_wasted_seconds(const tally *counts);

/* Takes the larger of what ranks share, and the sum of the rest. */
void tally_merge_rank(tally *total, const tally *rank);

/* Only what each rank has of its own. */
void tally_add_own(tally *total, const tally *more);

void tally_add(tally *total, const tally *more);

#endif
