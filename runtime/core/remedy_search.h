/* Which remedies follow from what a job has learned. */
#ifndef BF_CORE_REMEDY_SEARCH_H
#define BF_CORE_REMEDY_SEARCH_H

#include "search.h"

/* Sets batch->remedies to the cheapest that are expected to fit. */
void bf_remedies_choose(const bf_search *search, bf_batch *batch);

/* After that, where slices fit without the remedies in offers.if_faster, leaves those to the clock.
 * Tells whether one of them is then in force by choice. */
bool bf_remedies_weigh(bf_search *search, bf_batch *batch, bool *is_timed);

/* Given a plan that has fit, may change it and batch->remedies to a probe with less of one remedy.
 * Tells whether it did. */
bool bf_remedies_withdraw(bf_search *search, bf_batch *batch, bf_plan *plan, bool has_reading);

/* Given an attempt that has less of a remedy only because failures were forgotten, changes it to
 * what has fit. Tells whether it was such an attempt; if not, both are of no use. */
bool bf_remedies_recall(const bf_search *search, bf_batch *batch, bf_plan *plan);

/* Raises the cheapest remedy in `mask` that can be, by a quarter of its levels. False if none can.
 */
bool bf_remedies_raise(bf_batch *batch, bf_remedy_set mask);

/* Raises remedies until the smallest slices, or the update, are not known to fail with them. False
 * if they still are with all. */
bool bf_remedies_escalate(const bf_search *search, bf_batch *batch, bool in_update);

#endif
