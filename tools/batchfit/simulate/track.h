/* The steps that one job meets, from a built-in trace or from a journal. */
#ifndef CLI_SIMULATE_TRACK_H
#define CLI_SIMULATE_TRACK_H

#include <batchfit/step.h>

#include "savings.h"
#include "traces.h"

/* Of one step. All zero is a step that nothing can run. */
typedef struct price {
    double cost;         /* to the oracle */
    double cost_of_loss; /* to a policy that skips it or gives up */
    bool has_remedies, is_inexact;
} price;

/* Steps that are alike. */
typedef struct stretch {
    int64_t steps;
    trace_step batch;
    double blocked_seconds;
    bool outlives_give_up; /* the recorded job gave up here too, so what follows is its own doing */
    price price;           /* set by oracle_price */
} stretch;

/* All zero is an empty track. */
typedef struct track {
    char name[BF_MAX_NAME_BYTES + 1];
    int64_t min_slice;
    bool evaluates;
    savings remedies;
    stretch *stretches;
    size_t count, capacity;
} track;

static inline work track_work(const track *job) {
    return job->evaluates ? WORK_EVALUATION : WORK_SLICES;
}

void track_append(track *job, stretch more);
void track_free(track *job);

track track_of_trace(int kind, uint64_t seed);

#endif
