/* How a batch is cut into balanced slices. */
#ifndef BF_CORE_PLAN_H
#define BF_CORE_PLAN_H

#include <stdint.h>

typedef struct bf_slice_rules {
    int64_t min_slice;
    int64_t max_slice;
    int64_t multiple;
    int64_t most_slices; /* 0 for any number */
} bf_slice_rules;

typedef struct bf_plan {
    int64_t samples;
    int64_t multiple;
    int64_t slices;
    int64_t slice; /* the largest */
} bf_plan;

static inline int64_t bf_min(int64_t left, int64_t right) {
    return left < right ? left : right;
}

static inline int64_t bf_max(int64_t left, int64_t right) {
    return left > right ? left : right;
}

/* The fewest slices of at most `slice` samples, or the nearest plan that the rules allow. */
bf_plan bf_plan_make(const bf_slice_rules *rules, int64_t samples, int64_t slice);

/* That number of slices, whatever the rules' limits. There must be a unit for each. */
bf_plan bf_plan_of(const bf_slice_rules *rules, int64_t samples, int64_t slices);

/* The plan with the next larger slices, or the same one if the rules allow none. */
bf_plan bf_plan_next_larger(const bf_slice_rules *rules, const bf_plan *plan);

/* The number of samples in one slice, counted from 0. */
int64_t bf_plan_count(const bf_plan *plan, int64_t index);

#endif
