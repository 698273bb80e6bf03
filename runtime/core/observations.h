/* A bounded list of loads that were seen to fit, or to fail. */
#ifndef BF_CORE_OBSERVATIONS_H
#define BF_CORE_OBSERVATIONS_H

#include "remedies.h"

enum { BF_MAX_OBSERVATIONS = 128 };

/* What one slice asks of memory, or the update: that has size 0 and slice 1. */
typedef struct bf_load {
    int64_t size;
    int64_t slice;
    bool accumulating; /* earlier slices' gradients are held as well */
    bool in_update;
    bf_remedy_set remedies; /* of those in force, the ones that help here */
    bool is_heavy; /* it takes more than its slice, in order to be exact; and so accumulates */
} bf_load;

typedef struct bf_observation {
    bf_load load;
    int64_t since;      /* failures: the step at which this shortage began; too large: a bf_origin;
                           candidates: a score */
    int64_t free_bytes; /* failures: the reading after rollback; in the model, the step's; or
                           BF_UNKNOWN */
} bf_observation;

typedef struct bf_observations {
    int count;
    bf_observation items[BF_MAX_OBSERVATIONS]; /* oldest first */
} bf_observations;

/* Whether `light` is sure to need no more memory than `heavy`. */
static inline bool bf_load_within(bf_load light, bf_load heavy) {
    return light.size <= heavy.size && light.slice <= heavy.slice &&
           light.accumulating <= heavy.accumulating && light.is_heavy <= heavy.is_heavy &&
           light.in_update == heavy.in_update &&
           (heavy.remedies.bits == 0 || bf_remedies_within(heavy.remedies, light.remedies));
}

/* A full list loses its oldest observation. */
void bf_observations_add(bf_observations *observations, bf_observation observation);
void bf_observations_remove(bf_observations *observations, int index);

/* The oldest observation that is at least as heavy as `load`, or at most as heavy; NULL if none is.
 */
const bf_observation *bf_observations_find_heavier(const bf_observations *observations,
                                                   bf_load load);
const bf_observation *bf_observations_find_lighter(const bf_observations *observations,
                                                   bf_load load);

/* Removes the observations from step `since` on that are at least as heavy as `load`. */
void bf_observations_remove_heavier(bf_observations *observations, bf_load load, int64_t since);
void bf_observations_remove_since(bf_observations *observations, int64_t since);
void bf_observations_remove_lighter(bf_observations *observations, bf_load load);

/* Each adds `load` in place of the observations that it covers, unless one covers it, and tells if
 * so. */
bool bf_observations_keep_heaviest(bf_observations *observations, bf_load load);
bool bf_observations_keep_lightest(bf_observations *observations, bf_load load);

/* Of the observations that are at most as heavy as `load` in all but its slice, the one with the
 * smallest slice; NULL if there is none. */
const bf_observation *bf_observations_smallest(const bf_observations *observations, bf_load load);

/* The largest slice under `load.slice` that an observation covers, for that kind of load; 0 if
 * none. */
int64_t bf_observations_largest_below(const bf_observations *observations, bf_load load);

/* For loads that were stored with other names. One that had a remedy which `to` lacks still fails
 * without it, but is no longer known to fit. */
void bf_observations_translate(bf_observations *observations, bool are_fits,
                               const bf_remedy_names *from, const bf_remedy_names *to);

#endif
