/* What each step costs someone who knows how much room it has.
 *
 * The oracle takes the fewest slices that fit. Only where slices alone do not fit does it use
 * remedies, and then those that make the step cheapest. So a step that needs no remedy has one
 * price, whatever is offered. */
#ifndef CLI_SIMULATE_ORACLE_H
#define CLI_SIMULATE_ORACLE_H

#include "track.h"

/* Sets the price of each stretch. */
void oracle_price(track *job);

#endif
