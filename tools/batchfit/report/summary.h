/* What journals add up to. Every table is bounded, and what overflows one still counts in totals.
 */
#ifndef CLI_REPORT_SUMMARY_H
#define CLI_REPORT_SUMMARY_H

#include "core/causes.h"
#include "journal/reader.h"
#include "remedies.h"
#include "tally.h"

enum { MAX_RANKS = 1024, MAX_JOB_ROWS = 256, MAX_CAUSES = 32, MAX_DAMAGED_FILES = 16 };

typedef struct rank_row {
    int64_t rank;
    tally counts;
} rank_row;

/* One job on one rank. */
typedef struct job_row {
    excerpt name;
    int64_t rank;
    tally counts;
    int64_t last_index, samples;
    int64_t slice, smallest_slice; /* the latest and the smallest that committed; 0 if none did */
    remark exactness; /* on its latest inexact step, or else its latest unchecked one */
    remark leak;
    int64_t leak_bytes_per_step, leak_steps_left; /* the latter may be BF_UNKNOWN */
    bool leaks_in_pytorch;
} job_row;

typedef struct cause_row {
    uint64_t key;
    excerpt name;
    phrase advice; /* empty for a cause that this version does not know */
    int64_t faults;
    remark latest;
} cause_row;

typedef struct damaged_file {
    const char *name;
    int64_t lines, first_line;
} damaged_file;

/* All zero is the summary of nothing. */
typedef struct summary {
    int64_t lines;
    double first_time, last_time;
    int64_t runs_without_stop;
    tally total; /* set by summary_finish */

    /* Rows that are not reported: runs without a rank, and whatever a full table leaves out. */
    tally unranked, spare_rank;
    job_row spare_job;

    int rank_count, job_count, cause_count, damaged_count;
    rank_row ranks[MAX_RANKS];
    uint64_t job_keys[MAX_JOB_ROWS];
    job_row jobs[MAX_JOB_ROWS];
    cause_row causes[MAX_CAUSES];
    damaged_file damaged[MAX_DAMAGED_FILES];
    int64_t damaged_lines;

    remark last_endings[ENDING_COUNT];
    remark last_kill;
    int64_t killing_size, killing_slice;

    bool left_out_jobs, left_out_causes, lost_track_of_runs, met_unknown_rank;
    remedy_table remedies;
    run_table runs;
} summary;

/* Gives the line's run, which lasts until the next call. */
const run_record *summary_add(summary *sum, const json_t *line);

/* The reader's name is kept, not copied. */
void summary_note_damage(summary *sum, const journal_reader *reader);

/* Adds up the ranks, and sorts the rows. No line may be added after it. */
void summary_finish(summary *sum);

/* No fault but recovered probes and drills, no step that is inexact or has no commit, no leak and
 * no kill. */
bool summary_is_healthy(const summary *sum);

#endif
