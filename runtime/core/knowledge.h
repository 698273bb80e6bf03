/* A job's counters and observations by name, for everything that stores them. The names are a
 * format. */
#ifndef BF_CORE_KNOWLEDGE_H
#define BF_CORE_KNOWLEDGE_H

#include "jobs.h"

typedef struct bf_field {
    const char *name;
    size_t offset;
} bf_field;

/* Each list ends with a NULL name. Decisions depend on the first two, and on search.step. */
extern const bf_field bf_deciding_counts[], bf_observation_lists[], bf_other_counts[];

static inline int64_t *bf_count_in(const bf_job_record *job, const bf_field *field) {
    return (int64_t *)((char *)job + field->offset);
}

/* False if it is out of range. */
bool bf_count_set(bf_job_record *job, const bf_field *field, int64_t count);

static inline bf_observations *bf_observations_in(const bf_job_record *job, const bf_field *field) {
    return (bf_observations *)((char *)job + field->offset);
}

/* An observation is stored as size, slice, accumulating, since and free_bytes. */
enum { BF_OBSERVATION_PARTS = 5 };

void bf_observation_split(const bf_observation *observation, int64_t parts[BF_OBSERVATION_PARTS]);

/* False if a part is out of range. */
bool bf_observations_add_parts(bf_observations *observations,
                               const int64_t parts[BF_OBSERVATION_PARTS]);

/* Both cover what decisions depend on, but not search.step. The hash is odd. */
void bf_knowledge_copy(bf_job_record *target, const bf_job_record *source);
uint64_t bf_knowledge_hash(const bf_job_record *job);

#endif
