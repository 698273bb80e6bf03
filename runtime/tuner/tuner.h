/* The tuner joins the state machine to the policy, the log and the caller's memory. */
#ifndef BF_TUNER_TUNER_H
#define BF_TUNER_TUNER_H

#include <stdatomic.h>

#include "log.h"
#include "memory/caches.h"
#include "memory/registry.h"
#include "policy/policy.h"

struct bf_tuner {
    atomic_bool interrupted;
    bool in_step;
    bool warned_of_no_rollback;
    bf_log log;
    bf_policy *policy; /* NULL without hooks */
    bf_pool *pool;
    bf_registry registry;
    bf_caches caches;
    bf_machine machine;
    bf_options options;
};

/* Refuses a tuner that is NULL or in the middle of a step. */
bf_status bf_tuner_check_idle(const bf_tuner *tuner, bf_error *error);

#endif
