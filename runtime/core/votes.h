/* How the ranks' outcomes become one. */
#ifndef BF_CORE_VOTES_H
#define BF_CORE_VOTES_H

#include "step.h"

/* Takes the votes in the order of their ranks, into an `agreed` that starts as BF_NO_VOTES. The
 * gravest status wins, and an update can be undone only if every rank can undo it. */
void bf_votes_add(bf_outcome *agreed, const bf_outcome *vote, int rank, bool is_own);

#define BF_NO_VOTES ((bf_outcome){.status = BF_OK, .undoable = true})

#endif
