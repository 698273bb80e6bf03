/* Ranks whose slices wait for each other, as under FSDP, must all make the same attempt.
 *
 * Each rank searches and climbs its ladder as if it were alone, but its choice is only a proposal.
 * What runs is the least attempt that asks no rank for more memory than its own: the most slices,
 * and every remedy. A rank that was not at fault proposes the same again, so within a step the
 * attempts only get lighter, and each one follows a move on some rank's ladder. */
#ifndef BF_CORE_LOCKSTEP_H
#define BF_CORE_LOCKSTEP_H

#include "options.h"
#include "step.h"

bf_proposal bf_lockstep_propose(const bf_step_state *step, const bf_options *options);

/* The order of the ranks does not matter. */
bf_proposal bf_lockstep_join(const bf_proposal *left, const bf_proposal *right);

/* Makes the join of all ranks' proposals the running attempt. */
void bf_lockstep_adopt(bf_step_state *step, const bf_options *options, const bf_proposal *joined);

#endif
