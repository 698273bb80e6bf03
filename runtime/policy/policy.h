/* A Lua policy: its options, and its hooks as an adviser to the state machine. */
#ifndef BF_POLICY_POLICY_H
#define BF_POLICY_POLICY_H

#include "answer.h"
#include "sandbox.h"
#include "script.h"

typedef struct bf_hook_failure {
    bf_hook hook;
    int64_t step;
    /* Lua's message, until the sandbox runs again; NULL if no hook has failed. */
    const char *reason;
} bf_hook_failure;

typedef struct bf_policy {
    bf_sandbox sandbox;
    int hooks[BF_HOOK_COUNT]; /* references into Lua's registry; 0 where there is no hook */
    bf_hook_failure failure;
    bool names_deadline; /* its text does */
    const bf_machine *machine;
    const bf_clock *clock;
    bf_hook latest_hook;
    bf_answer answer;                   /* of that hook */
    uint32_t objections[BF_HOOK_COUNT]; /* a bit for each that has been reported */
} bf_policy;

/* Loads options->policy and sets the options that it gives. *policy is NULL if it has no hooks.
 * `source` says where to read it, if it has a path, and is told what was read.
 * Returns BF_OK, BF_POLICY_ERROR or BF_OUT_OF_MEMORY. */
bf_status bf_policy_load(bf_options *options, bf_script_source *source, bf_policy_output output,
                         bf_policy **policy, bf_error *error);

void bf_policy_destroy(bf_policy *policy);

/* Makes it the machine's adviser; NULL leaves the machine with none. The first hook that fails is
 * reported as a warning, and none is called after it. */
void bf_policy_advise(bf_policy *policy, bf_machine *machine, const bf_clock *clock);

#endif
