/* What one job has learned about memory, and which slice size follows from it.
 *
 * It learns only from what really ran, so a policy may overrule any choice. */
#ifndef BF_CORE_SEARCH_H
#define BF_CORE_SEARCH_H

#include <batchfit/status.h>

#include "observations.h"
#include "plan.h"

typedef struct bf_batch {
    const bf_slice_rules *rules;
    int64_t samples;
    int64_t size;
    bool accumulates; /* training does, evaluation does not */
} bf_batch;

/* The latest time that a size failed after it had fit. */
typedef struct bf_drop {
    int64_t step;
    int64_t slice, slices; /* of the plan that failed */
    int64_t steps_held;    /* how long that plan had lasted */
    int64_t wasted;        /* the cost of that step's failed attempts */
} bf_drop;

/* All zero is a search that knows nothing. Times are counted in the job's own steps. */
typedef struct bf_search {
    int64_t step;
    int64_t changed_at;      /* the latest drop, or return of memory */
    int64_t probe_failed_at; /* the latest failure of a size that was known to fail */
    int64_t whole_failed_at;
    int64_t drops_in_a_row; /* with no return of memory between them */
    int64_t patience;       /* steps without probes after a drop, while sizes keep flapping */
    int64_t strained_in_a_row;
    int64_t room_came_back; /* not 0, so the next probe aims high */
    bf_drop drop;
    bf_observations fits, failures, too_large;
} bf_search;

/* Whether a memory reading could change the next choice. */
static inline bool bf_search_wants_reading(const bf_search *search, int64_t size) {
    return search->failures.count > 0 && bf_observations_smallest(&search->failures, size);
}

/* Starts a step, and gives its first plan. `free_bytes` may be BF_UNKNOWN. */
bf_plan bf_search_choose(bf_search *search, const bf_batch *batch, bool grow, int64_t free_bytes);

/* The plan nearest to `slice` that the rules allow and that is not known to be too large. */
bf_plan bf_search_allowed(const bf_search *search, const bf_batch *batch, int64_t slice);

/* The plan to try after `failed`. Its slices are no smaller only if none can be. */
bf_plan bf_search_fall_back(const bf_search *search, const bf_batch *batch, const bf_plan *failed);

bool bf_search_has_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* Whether the plan to try after this one is known to fit. */
bool bf_search_has_fallback(const bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* For a plan that ran through. Tells whether it counts as a failure all the same. */
bool bf_search_note_strain(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                           bool strained);

void bf_search_note_fit(bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* `index` is that of the slice that failed. */
void bf_search_note_failure(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                            int64_t index, int64_t free_bytes);
void bf_search_note_too_large(bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* A checkpoint leaves out what came from the profile, so that deleting the profile undoes it. */
typedef enum bf_origin { BF_FROM_THIS_RUN, BF_FROM_PROFILE } bf_origin;

/* Takes this load for too large. */
void bf_search_bar(bf_search *search, bf_load load, bf_origin origin);

/* Nothing fit, which says more about this batch or this moment than about any slice size. */
void bf_search_note_exhausted(bf_search *search);

#endif
