/* A baseline that learns nothing: it starts every step at one slice, and halves that on a fault. */
#ifndef CLI_SIMULATE_HINDSIGHT_H
#define CLI_SIMULATE_HINDSIGHT_H

#include "traces.h"

typedef struct fixed_slice {
    int64_t slice, faults;
    double cost;
} fixed_slice;

/* The first slice that turns out cheapest. One sample must fit in every step. */
fixed_slice hindsight_best_slice(const trace_step steps[TRACE_STEPS]);

#endif
