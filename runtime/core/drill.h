/* The fire drill: which slices are called faults although they ran through. */
#ifndef BF_CORE_DRILL_H
#define BF_CORE_DRILL_H

#include "options.h"
#include "step.h"

/* For the slice that has just run. It depends on the seed and the step alone. */
bool bf_drill_strikes(const bf_step_state *step, const bf_options *options);

#endif
