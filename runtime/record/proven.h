/* Every slice that has ever run through, which a search forgets when memory gets short. */
#ifndef BF_RECORD_PROVEN_H
#define BF_RECORD_PROVEN_H

#include "core/search.h"

/* Batches with a budget of a million tokens have about this many shapes that no other covers. */
enum { BF_MAX_PROOFS = 2048 };

/* Whether a load is accumulating does not matter here. A full list loses its oldest proof. */
typedef struct bf_proven {
    int count;
    struct bf_proof {
        int64_t size, slice;
        bf_remedy_set remedies;
    } items[BF_MAX_PROOFS];
} bf_proven;

bool bf_proven_covers(const bf_proven *proven, bf_load load);
void bf_proven_add(bf_proven *proven, bf_load load);

/* Removes every proof that covers `load`. */
void bf_proven_doubt(bf_proven *proven, bf_load load);

/* For proofs that were stored with other names of remedies. */
void bf_proven_translate(bf_proven *proven, const bf_remedy_names *from, const bf_remedy_names *to);

/* Bars a load that ended a process, and its like. */
void bf_proven_note_kill(const bf_proven *proven, bf_search *search, bf_load load);

#endif
