/* What simulated work costs, in the time of one sample. */
#ifndef CLI_SIMULATE_COST_H
#define CLI_SIMULATE_COST_H

#include "traces.h"

enum { SLICE_COST = 16 };

static inline int64_t divide_up(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

/* Of the fewest slices of at most `slice` samples. */
static inline int64_t largest_of_balanced(int64_t samples, int64_t slice) {
    return divide_up(samples, divide_up(samples, slice));
}

/* Whether it fits or not. */
static inline int64_t cost_of_slice(int64_t count) {
    return SLICE_COST + count;
}

static inline int64_t cost_of_clean_step(int64_t samples, int64_t slice) {
    return samples + SLICE_COST * divide_up(samples, slice);
}

/* The oracle takes the fewest slices that fit, and does not try a batch of which nothing does. */
static inline int64_t cost_of_oracle(const trace_step *step) {
    int64_t limit = trace_limit(step);
    return limit > 0 ? cost_of_clean_step(step->samples, limit) : 0;
}

#endif
