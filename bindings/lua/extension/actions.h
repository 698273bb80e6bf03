/* Carries out the state machine's actions for a Lua program. */
#ifndef BF_LUA_ACTIONS_H
#define BF_LUA_ACTIONS_H

#include "call.h"

/* Where step and map hold the job's values on the stack, safe from changes to its table. */
enum { BF_AT_JOB = 2, BF_AT_NAME, BF_AT_RUN_SLICE, BF_AT_UPDATE, BF_AT_ROLL_BACK, BF_AT_GIVE_UP };

/* One call of step or map. */
typedef struct bf_run {
    bf_call call;
    bf_host *host;
    const bf_step_state *step;
    bool undoes_update; /* the job's roll_back does */
    char message[BF_EXPLANATION_BYTES];
} bf_run;

/* Takes the machine from its first action to BF_FINISH. Raises no Lua error. A child that a
 * callback has forked leaves the step where it is. */
void bf_carry_out_step(bf_run *run, bf_action action);

#endif
