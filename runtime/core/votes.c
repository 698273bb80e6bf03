#include "votes.h"

static int gravity(const bf_outcome *vote) {
    if (vote->suspect) return 2;
    switch (vote->status) {
    case BF_OK: return 0;
    case BF_OUT_OF_MEMORY: return 1;
    case BF_TOO_LARGE: return 3;
    case BF_SKIPPED: return 4;
    case BF_STOPPED: return 5;
    case BF_GAVE_UP: return 6;
    case BF_INTERRUPTED: return 7;
    case BF_TORN_UPDATE: return 9;
    case BF_DEVICE_LOST: return 10;
    default: return 8;
    }
}

void bf_votes_add(bf_outcome *agreed, const bf_outcome *vote, int rank, bool is_own) {
    agreed->undoable &= vote->undoable;
    agreed->is_inexact |= vote->is_inexact;
    agreed->is_unchecked |= vote->is_unchecked;
    agreed->follows_retries |= vote->follows_retries;
    if (vote->status == BF_OK || gravity(vote) + is_own <= gravity(agreed)) return;
    agreed->status = vote->status;
    agreed->suspect = vote->suspect;
    agreed->blame = (bf_blame){!is_own, rank};
}
