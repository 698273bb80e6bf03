/* What one job has learned about memory, and which slice size follows from it under the
 * remedies that are in force.
 *
 * It learns only from what really ran, so a policy may overrule any choice. */
#ifndef BF_CORE_SEARCH_H
#define BF_CORE_SEARCH_H

#include "pace.h"
#include "reading.h"
#include "steady.h"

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
    int64_t withdrawals,
        withdrawn_at;        /* probes with less of a remedy than was known to be needed */
    int64_t room_at_fault;   /* free and held bytes, until the next reading: see search.c */
    int64_t had_remedies;    /* not 0 if the last commit had any */
    int64_t exact_probed_at; /* the latest try at an exact attempt that was known to fail */
    int64_t whole_was_cut;   /* not 0 if a policy made slices of the last whole batch */
    int64_t model_misses;    /* its surprises since the room was last seen to change */
    bf_drop drop;
    bf_observations fits, failures, too_large;
    bf_model model;
    bf_steady steady;
    bf_pace pace;
} bf_search;

/* Whether a memory reading could change the next choice. */
static inline bool bf_search_wants_reading(const bf_search *search, int64_t size) {
    for (int i = 0; i < search->failures.count; i++)
        if (search->failures.items[i].load.size <= size) return true;
    return search->model.failures.count > 0 && bf_model_wants_reading(&search->model);
}

static inline bool bf_search_knows_limits(const bf_search *search) {
    return search->failures.count > 0 || search->too_large.count > 0 ||
           search->model.failures.count > 0;
}

/* Starts a step. With `grow`, it forgets the failures that the reading has outdated. */
void bf_search_begin_step(bf_search *search, bool grow, const bf_reading *reading);

/* The step's first plan. */
bf_plan bf_search_choose(bf_search *search, const bf_batch *batch, bool grow, bool has_reading);

/* The same without a probe: the largest slices that have fit, or are worth a first try. */
bf_plan bf_search_expect(const bf_search *search, const bf_batch *batch);

/* Whether sizes have stopped flapping, so that a probe may be worth its risk. */
static inline bool bf_search_may_probe(const bf_search *search) {
    return search->step - search->drop.step > search->patience;
}

/* Whether to try again what failed. A failed try costs `risk`, and a step at `safe` is the
 * alternative. `shortest` is the least interval in steps. */
bool bf_search_is_probe_due(const bf_search *search, const bf_observation *failure,
                            int64_t last_probe, int64_t shortest, int64_t risk, const bf_plan *safe,
                            bool has_reading);

/* Whether the failure came in the step before, to what had fit. Many drops last no longer. */
bool bf_search_may_be_blip(const bf_search *search, const bf_observation *failure);

/* The plan nearest to `slice` that the rules allow and that is not known to be too large. */
bf_plan bf_search_allowed(const bf_search *search, const bf_batch *batch, int64_t slice);

/* The plan to try after `failed`. Its slices are no smaller only if none can be. */
bf_plan bf_search_fall_back(const bf_search *search, const bf_batch *batch, const bf_plan *failed);

bool bf_search_has_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* The same, or by the model where that has more to go on. */
bool bf_search_expects_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* Whether the plan to try after this one is expected to fit. */
bool bf_search_has_fallback(const bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* For a plan that ran through. Tells whether it counts as a failure all the same. */
bool bf_search_note_strain(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                           bool strained);

/* A policy has answered `suggested` with `advised`, which may be the same. */
void bf_search_note_advice(bf_search *search, const bf_plan *suggested, const bf_plan *advised);

void bf_search_note_fit(bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* `index` is that of the slice that failed. */
void bf_search_note_failure(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                            int64_t index, int64_t free_bytes);
void bf_search_note_too_large(bf_search *search, const bf_batch *batch, const bf_plan *plan);

/* The same for the update, which no slice size helps. */
void bf_search_note_update_fit(bf_search *search, const bf_batch *batch);
void bf_search_note_update_failure(bf_search *search, const bf_batch *batch, int64_t free_bytes);

/* For a step that committed with a remedy after a fault, given the reading after that fault. */
void bf_search_note_relief(bf_search *search, const bf_reading *reading);

/* A checkpoint leaves out what came from the profile, so that deleting the profile undoes it. */
typedef enum bf_origin { BF_FROM_THIS_RUN, BF_FROM_PROFILE } bf_origin;

/* Takes this load for too large. */
void bf_search_bar(bf_search *search, bf_load load, bf_origin origin);

/* A remedy may save a load that killed an earlier run, but not one whose index overflows. */
bool bf_search_is_barred(const bf_search *search, bf_load load);

/* Nothing fit, which says more about this batch or this moment than about any attempt. */
void bf_search_note_exhausted(bf_search *search, bool in_update);

#endif
