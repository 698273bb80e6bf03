/* Carries out the state machine's actions for a C program. */
#ifndef BF_TUNER_ACTIONS_H
#define BF_TUNER_ACTIONS_H

#include "memory/pool.h"
#include "tuner.h"

/* One call of bf_step or bf_map. */
typedef struct bf_run {
    bf_tuner *tuner;
    bf_job job; /* a copy up to its coupling, since a callback may change the caller's */
    const bf_step_state *step;
    double total_weight;               /* what slices' weights are divided by */
    int64_t slices_run, slices_to_run; /* as the caller counts them */
    double grad_norm;
    bool parameters_saved;
    bf_pool_mark mark;
} bf_run;

/* Takes the machine from its first action to BF_FINISH. A child that a callback has forked leaves
 * the step where it is. */
void bf_run_to_finish(bf_run *run, bf_action action);

#endif
