/* Cutting a batch whose samples differ in size. A slice is padded to its largest sample, so its
 * work and its memory go with its area: its samples times that size. */
#ifndef BF_CORE_PACKING_H
#define BF_CORE_PACKING_H

#include <stdbool.h>

#include "plan.h"

typedef struct bf_packing {
    const int64_t *sizes; /* in any order; falling sizes waste the least */
    int64_t samples;
    bf_slice_rules rules;
    double most_area; /* min_slice and the multiple win over it */
    double overhead;  /* the time that a slice takes by itself, as an area */
} bf_packing;

typedef struct bf_packed {
    int64_t slices;
    double area;
} bf_packed;

/* The samples in the slice that starts at `first`. */
int64_t bf_packing_count(const bf_packing *packing, int64_t first);

/* Not if the rules have left no choice. */
bool bf_packing_fits(const bf_packing *packing, int64_t first, int64_t count);

/* Raises the overhead until there are at most so many slices, if the area allows that. */
bf_packed bf_packing_limit(bf_packing *packing, int64_t most_slices);

#endif
