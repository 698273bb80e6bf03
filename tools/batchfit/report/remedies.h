/* How much each remedy was used, and when. Every table is bounded.
 *
 * A journal writes each step that commits with other remedies than the one before, and each step
 * that does not commit. So the steps between two of a job's lines ran with the remedies of its
 * last commit. Those are kept for each job of each run, since runs may share a file. */
#ifndef CLI_REPORT_REMEDIES_H
#define CLI_REPORT_REMEDIES_H

#include "remark.h"
#include "runs.h"

enum { MAX_REMEDY_ROWS = 256, MAX_PERIODS = 8, MAX_OFFERS = 64, MAX_JOBS_IN_NEED = 2048 };

/* A job's commits in a row, all with one remedy. Its times are those at which it came and went. */
typedef struct remedy_period {
    int64_t first_index, last_index;
    double first_time, last_time;
    bool is_withdrawn; /* if not, the remedy was in force at the job's last line in that run */
} remedy_period;

/* What the latest run to offer a remedy has said about it. All zero is unknown. */
typedef struct remedy_offer {
    uint64_t key;
    excerpt unit;
    int64_t levels, cost_permille;
} remedy_offer;

/* One remedy, in one job on one rank. */
typedef struct remedy_row {
    uint64_t key;
    excerpt name, job;
    int64_t rank;
    remedy_offer offer;
    int64_t steps, lowest_level, highest_level;
    int64_t period_count;
    remedy_period periods[MAX_PERIODS]; /* a ring of the latest: use remedy_period_at */
    int64_t failures;
    remark last_failure;
} remedy_row;

/* A job of one run whose last commit had remedies. */
typedef struct job_in_need {
    uint64_t run;
    int64_t heard_at;
    int64_t index, run_steps; /* up to which its steps are counted */
    int count;
    struct remedy_in_force {
        remedy_row *row;
        int64_t period;
    } remedies[BF_MAX_REMEDIES];
} job_in_need;

/* All zero is empty. */
typedef struct remedy_table {
    int64_t lines;
    int row_count, offer_count, need_count;
    bool left_out_rows, lost_track_of_jobs;
    remedy_row rows[MAX_REMEDY_ROWS];
    remedy_offer offers[MAX_OFFERS];
    uint64_t need_keys[MAX_JOBS_IN_NEED];
    job_in_need needs[MAX_JOBS_IN_NEED];
} remedy_table;

/* Takes any line. Gives how many more steps of its job are now known to have had a remedy. */
int64_t remedies_add(remedy_table *used, const json_t *line, const run_record *run);

/* Puts the most used first. No line may be added after it. */
void remedies_finish(remedy_table *used);

/* Counted from 0. NULL for one that is no longer kept. */
const remedy_period *remedy_period_at(const remedy_row *row, int64_t number);

#endif
