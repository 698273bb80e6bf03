/* The steps that one job meets, from a built-in trace or from a journal. */
#ifndef CLI_SIMULATE_TRACK_H
#define CLI_SIMULATE_TRACK_H

#include <batchfit/step.h>

#include "traces.h"

/* Steps that are alike. */
typedef struct stretch {
    int64_t steps;
    trace_step batch;
    double blocked_seconds;
    bool outlives_give_up; /* the recorded job gave up here too, so what follows is its own doing */
} stretch;

/* All zero is an empty track. */
typedef struct track {
    char name[BF_MAX_NAME_BYTES + 1];
    int64_t min_slice;
    bool evaluates;
    stretch *stretches;
    size_t count, capacity;
} track;

void track_append(track *job, stretch more);
void track_free(track *job);

track track_of_trace(int kind, uint64_t seed);

#endif
