/* A Lua policy: its options, and its hooks as an adviser to the state machine. */
#ifndef BF_POLICY_POLICY_H
#define BF_POLICY_POLICY_H

#include "core/machine.h"
#include "sandbox.h"

typedef enum bf_hook { BF_HOOK_PLAN, BF_HOOK_ON_OOM, BF_HOOK_ON_COMMIT, BF_HOOK_COUNT } bf_hook;

extern const char *const bf_hook_names[BF_HOOK_COUNT];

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
    double step_began_at;
} bf_policy;

/* Loads options->policy and sets the options that it gives. *policy is NULL if it has no hooks.
 * Returns BF_OK, BF_POLICY_ERROR or BF_OUT_OF_MEMORY. */
bf_status bf_policy_load(bf_options *options, bf_policy_output output, bf_policy **policy,
                         bf_error *error);

void bf_policy_destroy(bf_policy *policy);

/* The first hook that fails is reported as a warning, and none is called after it. */
bf_adviser bf_policy_adviser(bf_policy *policy);

/* Starts the clock behind `step.seconds`. */
void bf_policy_begin_step(bf_policy *policy);

#endif
