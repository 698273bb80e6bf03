/* How well a policy does on tracks. */
#ifndef CLI_SIMULATE_SCORE_H
#define CLI_SIMULATE_SCORE_H

#include "phrase.h"
#include "track.h"

/* All zero is the score of no steps. */
typedef struct score {
    int64_t steps, committed, faults, skips, give_ups, stops, steps_with_remedies, inexact_steps;
    double waited_seconds;
    double earned; /* what the oracle pays for the steps that committed */
    double cost;   /* of all slices, and of the batches that were lost although they fit */
} score;

/* Runs a fresh tuner over a priced track. False, with the reason, if the policy or a hook fails. */
bool score_policy(score *total, const track *job, const char *policy, bool with_readings,
                  phrase *error);

void score_oracle(score *total, const track *job);

/* From 0 to 1, unless inexact slices or a needless remedy made a step cheaper than the oracle's. */
double score_goodput(const score *total);

#endif
