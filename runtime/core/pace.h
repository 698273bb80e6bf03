/* Finds out by the clock whether a remedy with larger slices is faster than more slices. */
#ifndef BF_CORE_PACE_H
#define BF_CORE_PACE_H

#include "batch.h"

/* All zero favours slices. A contender is 0 for slices alone, or stands for one remedy's level. A
 * pace is time per sample and size. */
typedef struct bf_pace {
    int64_t favourite, rival; /* contenders */
    int64_t rounds;
    int64_t rests_until;      /* the job's step at which the next round starts */
    int64_t steps;            /* of this round */
    int64_t sum[2], timed[2]; /* the paces of the favourite and the rival, and their number */
} bf_pace;

/* For a batch that fits without the remedies in offers.if_faster, but only in slices. Gives the one
 * of them that it should have all the same, if any, and tells whether to time the step. */
bf_remedy_set bf_pace_choose(bf_pace *pace, const bf_batch *batch, int64_t step, bool *is_timed);

/* For a timed step that committed. `microseconds` is 0 if it does not count, as after a fault. */
void bf_pace_note(bf_pace *pace, const bf_batch *batch, int64_t step, int64_t microseconds);

/* The favourite, for other names of remedies; 0 if they lack it. */
int64_t bf_pace_translate(int64_t favourite, const bf_remedy_names *from,
                          const bf_remedy_names *to);

#endif
