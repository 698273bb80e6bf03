/* Whether a step may be cut, given what its host knows about slices. */
#ifndef BF_CORE_EXACTNESS_H
#define BF_CORE_EXACTNESS_H

#include "options.h"
#include "step.h"

/* Sets step->rules from the options and the verdict. With `is_loose`, slices need not be exact. */
void bf_exactness_set_rules(bf_step_state *step, const bf_options *options, bool is_loose);

/* Whether slices that need not be exact are allowed, and could fit where exact attempts do not. */
bool bf_exactness_may_loosen(const bf_step_state *step, const bf_options *options);

/* The same, where only a size that the user has chosen can be the reason. */
bool bf_exactness_yields_to(const bf_step_state *step, const bf_options *options, int64_t slice);

/* Goes back to exact attempts, unless the user has chosen a size that is not. */
void bf_exactness_tighten(bf_step_state *step, const bf_options *options);

/* Sets the remedies that are expected to fit, and loosens the rules if no exact attempt is. */
void bf_exactness_settle(bf_step_state *step, const bf_options *options);

/* Allows any slices. Gives the remedies that they call for: those in force were for others. */
bf_remedy_set bf_exactness_loosen(bf_step_state *step, const bf_options *options);

/* Given a loose plan that has fit, may change the attempt to a probe that is exact. Tells if so. */
bool bf_exactness_probe(bf_step_state *step, const bf_options *options, bool has_reading);

/* That this rank's batch can be cut into, exactly or not. */
int64_t bf_exactness_most_slices(const bf_step_state *step, const bf_options *options);

#endif
