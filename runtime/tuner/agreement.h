/* A C program's exchanges with the other ranks. */
#ifndef BF_TUNER_AGREEMENT_H
#define BF_TUNER_AGREEMENT_H

#include <batchfit/ranks.h>

#include "core/step.h"

typedef struct bf_ballot bf_ballot;

/* All zero is a program with no other ranks. */
typedef struct bf_agreement {
    bf_ranks ranks;
    bf_ballot *ballots;
    bool is_cut_off;
} bf_agreement;

/* BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. */
bf_status bf_agreement_set_up(bf_agreement *agreement, const bf_ranks *ranks, bf_error *error);
void bf_agreement_free(bf_agreement *agreement);

/* Pools this rank's vote with the others', and replaces *weight, unless NULL, by the sum of all. */
bf_outcome bf_agreement_reach(bf_agreement *agreement, const bf_outcome *vote, double *weight);

#define BF_CUT_OFF "contact with the other ranks is lost"

#endif
