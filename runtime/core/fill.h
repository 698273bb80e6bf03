/* Slices for a batch that gives a size for each sample. A slice is taken to need as much memory as
 * its count times its largest size, as when it is padded to its own longest sample. */
#ifndef BF_CORE_FILL_H
#define BF_CORE_FILL_H

#include "step.h"

/* Before an attempt's first slice. Reads plan.slice as a budget, that many samples of the batch's
 * size. If slices that are filled to it in order keep the rules and are fewer than balanced ones,
 * it sets step->is_filled and their number in plan.slices. */
void bf_fill_plan(bf_step_state *step);

/* The number of samples in the attempt's slice `index`, which starts at sample `first`. */
int64_t bf_fill_count(const bf_step_state *step, int64_t index, int64_t first);

#endif
