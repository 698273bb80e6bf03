/* What is kept for each job name. */
#ifndef BF_CORE_JOBS_H
#define BF_CORE_JOBS_H

#include <batchfit/step.h>

#include "search.h"
#include "speed.h"

enum { BF_MAX_JOBS = 256 };

typedef struct bf_job_record {
    char name[BF_MAX_NAME_BYTES + 1];
    int64_t used_at;
    int64_t steps_begun;
    int64_t skips_in_a_row;
    int64_t last_slices;         /* of the last committed step */
    bf_remedy_set last_remedies; /* of the same */
    bool is_inexact;             /* the same */
    bool has_been_inexact;
    double usual_size;
    int64_t largest_size; /* that has fit */
    double heaviest_fit;  /* slice times size, over all time */
    bool is_recalled;     /* from the profile */
    uint64_t journaled;   /* the hash of the knowledge that the journal ends with, or 0 */
    bf_stats stats;
    bf_speed speed;
    bf_search search;
} bf_job_record;

/* All zero is an empty table. Records past `count` need not be, so their pages stay untouched. */
typedef struct bf_jobs {
    int count;
    int64_t uses;
    bf_stats evicted; /* so that totals stay whole */
    bf_job_record records[BF_MAX_JOBS];
} bf_jobs;

/* Finds or makes the record. In a full table it replaces the older of two, picked by lot. */
bf_job_record *bf_jobs_use(bf_jobs *jobs, const char *name);

/* For one name, or for all when it is NULL. */
bf_stats bf_jobs_stats(const bf_jobs *jobs, const char *name);

void bf_jobs_forget_sizes(bf_jobs *jobs);

#endif
