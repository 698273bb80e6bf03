/* The recovery ladder: what follows a memory fault that has been rolled back. */
#ifndef BF_CORE_LADDER_H
#define BF_CORE_LADDER_H

#include "advice.h"

/* Learns from step.fault, and sets step.move. step.wait_seconds is what a wait would take, or 0.
 * Whatever the adviser says, a step takes a bounded number of moves. */
void bf_ladder_climb(bf_step_state *step, const bf_options *options, const bf_adviser *adviser,
                     bf_stop *stop, const bf_outcome *reclaimed);

#endif
