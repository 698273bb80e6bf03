/* The rule for room that keeps changing unseen: start every step at the same slice. */
#ifndef BF_CORE_STEADY_H
#define BF_CORE_STEADY_H

#include "model.h"

/* What has happened in one step. */
typedef struct bf_steady_step {
    int64_t chosen;                    /* the first slice that this rule gave, or 0 */
    int64_t floor;                     /* the smallest candidate, below all that has failed */
    int64_t first_failed, last_failed; /* slices; 0 before a fault */
    int64_t wasted;                    /* the cost of the failed attempts */
    int proposed;                      /* candidates */
    bool has_dropped;                  /* one of them should have fit */
} bf_steady_step;

/* All zero is a job that is calm. Times are counted in the job's own steps. */
typedef struct bf_steady {
    int64_t calm_at;     /* when the trouble so far will be forgotten */
    int64_t is_restless; /* not 0, so this rule and the search take turns */
    int64_t has_turn;    /* not 0 if this rule plans, and 0 if the search does */
    int64_t is_trial;    /* not 0 if the turn is a short one */
    int64_t turn_ends_at;
    int64_t paid[2], steps[2];  /* by has_turn: the cost of recent steps, and their number */
    bf_observations candidates; /* first slices, each with its score in `since` */
    bf_steady_step step;
} bf_steady;

/* Gives the slice for this step's first attempt, or 0 if the search should choose. */
int64_t bf_steady_begin_step(bf_steady *steady, const bf_model *model, const bf_batch *batch);

/* The slice to try after `failed`, in a step that this rule has begun. */
int64_t bf_steady_fall_back(const bf_steady *steady, int64_t failed);

void bf_steady_note_failure(bf_steady *steady, const bf_model *model, const bf_batch *batch,
                            const bf_plan *plan, bool is_drop);
void bf_steady_note_fit(bf_steady *steady, const bf_model *model, const bf_batch *batch,
                        const bf_plan *plan, int64_t step);

#endif
