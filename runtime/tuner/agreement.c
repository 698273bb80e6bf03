#include "agreement.h"

#include <stdlib.h>

#include "core/error.h"
#include "core/votes.h"

struct bf_ballot {
    int32_t status;
    uint8_t undoable, is_inexact, is_unchecked, follows_retries;
    double weight;
};

bf_status bf_agreement_set_up(bf_agreement *agreement, const bf_ranks *ranks, bf_error *error) {
    if (!BF_IS_WHOLE(bf_ranks, ranks, sum))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the ranks from BF_RANKS_INIT");
    if (ranks->count > BF_MAX_RANKS || ranks->rank < 0 || ranks->rank >= ranks->count)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "ranks need 0 <= rank < count <= %d, but this is rank %d of %d",
                       BF_MAX_RANKS, ranks->rank, ranks->count);
    agreement->ranks = *ranks;
    if (!ranks->gather || !ranks->sum)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "ranks need both gather and sum");
    agreement->ballots = calloc((size_t)ranks->count, sizeof(bf_ballot));
    if (agreement->ballots) return BF_OK;
    return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for the ranks' votes");
}

void bf_agreement_free(bf_agreement *agreement) {
    free(agreement->ballots);
}

bf_outcome bf_agreement_reach(bf_agreement *agreement, const bf_outcome *vote, double *weight) {
    const bf_ranks *ranks = &agreement->ranks;
    bf_ballot own = {(int32_t)vote->status, vote->undoable,        vote->is_inexact,
                     vote->is_unchecked,    vote->follows_retries, weight ? *weight : 0};
    if (!agreement->is_cut_off)
        agreement->is_cut_off =
            ranks->gather(ranks->user, &own, agreement->ballots, sizeof own) != BF_OK;
    if (agreement->is_cut_off) return (bf_outcome){.status = BF_FAILED, .undoable = vote->undoable};
    bf_outcome agreed = BF_NO_VOTES;
    double sum = 0;
    for (int rank = 0; rank < ranks->count; rank++) {
        const bf_ballot *ballot = &agreement->ballots[rank];
        bf_outcome cast = {.status = (bf_status)ballot->status,
                           .undoable = ballot->undoable,
                           .is_inexact = ballot->is_inexact,
                           .is_unchecked = ballot->is_unchecked,
                           .follows_retries = ballot->follows_retries};
        bf_votes_add(&agreed, &cast, rank, rank == ranks->rank);
        sum += ballot->weight;
    }
    if (weight) *weight = sum;
    return agreed;
}
