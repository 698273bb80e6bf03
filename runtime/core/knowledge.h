/* A job's counters and observations by name, for everything that stores them. The names are a
 * format. */
#ifndef BF_CORE_KNOWLEDGE_H
#define BF_CORE_KNOWLEDGE_H

#include "jobs.h"

typedef struct bf_field {
    const char *name;
    size_t offset;
    /* The first release stored only the first kind, so the others may be missing. */
    enum { BF_ALWAYS_STORED, BF_STORED_WITH_REMEDIES, BF_STORED_IF_SET } storage;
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

/* An observation is stored as size, slice, place, since and free_bytes, and then the level of each
 * remedy, without zeros at the end. The place is 0 for a first slice, 1 for a later one, 2 for
 * the update, and 3 for a heavy slice. */
enum { BF_FIXED_PARTS = 5, BF_OBSERVATION_PARTS = BF_FIXED_PARTS + BF_MAX_REMEDIES };

/* Fills all parts, and gives the number that must be stored. */
int bf_observation_split(const bf_observation *observation, int64_t parts[BF_OBSERVATION_PARTS]);

/* False if a part is out of range. */
bool bf_observations_add_parts(bf_observations *observations,
                               const int64_t parts[BF_OBSERVATION_PARTS]);

bool bf_knowledge_has_remedies(const bf_job_record *job);

/* For knowledge that was stored with other names of remedies. */
void bf_knowledge_translate(bf_job_record *job, const bf_remedy_names *from,
                            const bf_remedy_names *to);

/* Both cover what decisions depend on, but not search.step. The hash is odd. */
void bf_knowledge_copy(bf_job_record *target, const bf_job_record *source);
uint64_t bf_knowledge_hash(const bf_job_record *job);

#endif
