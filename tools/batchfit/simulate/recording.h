/* Infers tracks from a journal, one for each job of each run.
 *
 * A slice's load is its samples times their size, less what its remedies are taken to save. Steps
 * form a period for as long as every load that fit is below every load that failed, and each step
 * of a period has room for the largest load that fit anywhere in it. */
#ifndef CLI_SIMULATE_RECORDING_H
#define CLI_SIMULATE_RECORDING_H

#include "journal/reader.h"
#include "track.h"

enum { MAX_RECORDED_JOBS = 1024, MAX_STRETCHES = 1 << 20 };

/* Loads that were seen. Either is 0 if there was none. */
typedef struct evidence {
    double largest_fit, smallest_failure;
} evidence;

typedef struct recorded_job {
    track steps;
    uint64_t key;
    int64_t last_index; /* that the track has reached */
    trace_step last_batch;
    bool is_update_short; /* it has failed, and has needed remedies since */
    evidence period;
    size_t period_start;

    /* The step that has begun, if open_index is not 0. */
    int64_t open_index;
    trace_step open_batch;
    evidence seen;
    double failure_before_wait;
} recorded_job;

typedef struct recorded_offers {
    uint64_t run;
    bf_offers offers;
} recorded_offers;

typedef struct recording {
    int64_t steps_left, samples_left; /* set these: a longer journal is cut short */
    savings given;                    /* and this, for remedies whose savings are known */
    bool is_cut_short;
    size_t stretches;
    int count;
    recorded_job jobs[MAX_RECORDED_JOBS];
    int64_t starts_with_offers;
    recorded_offers offers[MAX_RECORDED_JOBS]; /* a ring of the latest */
} recording;

/* Reads to the end, or to a limit. Some tracks may be empty. */
void recording_read(recording *record, journal_reader *reader);

/* Frees the tracks, but not the recording. */
void recording_clear(recording *record);

#endif
