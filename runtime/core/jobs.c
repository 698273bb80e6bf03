#include "jobs.h"

#include <stdio.h>
#include <string.h>

#include "hash.h"

static void add_stats(bf_stats *total, const bf_stats *part) {
    total->steps += part->steps;
    total->samples += part->samples;
    total->attempts += part->attempts;
    total->faults += part->faults;
    total->faults_recovered += part->faults_recovered;
    total->skips += part->skips;
    total->samples_skipped += part->samples_skipped;
    total->give_ups += part->give_ups;
    total->waited_seconds += part->waited_seconds;
}

/* Names that come in turn would each find themselves replaced, if the oldest of all had to go. */
static bf_job_record *evict(bf_jobs *jobs) {
    uint64_t place = bf_hash(0, jobs->uses) % BF_MAX_JOBS;
    bf_job_record *oldest = &jobs->records[place];
    bf_job_record *other = &jobs->records[(place + BF_MAX_JOBS / 2) % BF_MAX_JOBS];
    if (other->used_at < oldest->used_at) oldest = other;
    add_stats(&jobs->evicted, &oldest->stats);
    return oldest;
}

static bf_job_record *find_or_make(bf_jobs *jobs, const char *name) {
    for (int i = 0; i < jobs->count; i++)
        if (strcmp(jobs->records[i].name, name) == 0) return &jobs->records[i];
    bf_job_record *record = jobs->count < BF_MAX_JOBS ? &jobs->records[jobs->count++] : evict(jobs);
    memset(record, 0, sizeof *record);
    snprintf(record->name, sizeof record->name, "%s", name);
    return record;
}

bf_job_record *bf_jobs_use(bf_jobs *jobs, const char *name) {
    bf_job_record *record = find_or_make(jobs, name);
    record->used_at = ++jobs->uses;
    return record;
}

bf_stats bf_jobs_stats(const bf_jobs *jobs, const char *name) {
    bf_stats total = BF_STATS_INIT;
    if (!name) add_stats(&total, &jobs->evicted);
    for (int i = 0; i < jobs->count; i++)
        if (!name || strcmp(jobs->records[i].name, name) == 0)
            add_stats(&total, &jobs->records[i].stats);
    return total;
}

void bf_jobs_forget_sizes(bf_jobs *jobs) {
    for (int i = 0; i < jobs->count; i++) memset(&jobs->records[i].search, 0, sizeof(bf_search));
}
