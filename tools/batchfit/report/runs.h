/* The runs that were heard from last, so that lines which interleave find their own. */
#ifndef CLI_REPORT_RUNS_H
#define CLI_REPORT_RUNS_H

#include "journal/fields.h"

enum { MAX_RUNS = 1024, NO_RANK = -1 };

/* What kept a run from using remedies. Nothing is known to have, if its journal is an older one. */
typedef enum run_remedies {
    REMEDIES_UNHINDERED,
    REMEDIES_NOT_OFFERED,
    REMEDIES_RESTRICTED
} run_remedies;

typedef struct run_record {
    uint64_t key;
    int64_t heard_at;
    int64_t rank;
    int rank_row; /* in the summary */
    int64_t steps;
    int64_t faults_in_step;
    double first_time, last_time;
    run_remedies remedies;
    bool in_pytorch, has_start, has_stop;
} run_record;

/* All zero is an empty table. */
typedef struct run_table {
    int count;
    int64_t lines;
    bool dropped_open_run;
    uint64_t keys[MAX_RUNS]; /* apart from the records, for a quick search */
    run_record records[MAX_RUNS];
} run_table;

typedef enum run_standing {
    RUN_KNOWN,
    RUN_NEW,
    RUN_RETURNING /* taken for one that a full table has dropped, and so is counted already */
} run_standing;

/* A new record takes its rank and host from the line, and has no steps yet. */
run_record *runs_find(run_table *runs, const json_t *line, run_standing *standing);

#endif
