/* The tuner joins the state machine to the policy, the log, its records and the caller's memory. */
#ifndef BF_TUNER_TUNER_H
#define BF_TUNER_TUNER_H

#include <stdatomic.h>

#include "agreement.h"
#include "memory/caches.h"
#include "memory/registry.h"
#include "policy/policy.h"
#include "record/log.h"
#include "record/profile.h"

struct bf_tuner {
    atomic_bool interrupted;
    bool in_step;
    bool warned_of_no_rollback;
    bool is_identified; /* to the profile, since sizes were last forgotten */
    /* A binding's model, and its device's bytes or BF_UNKNOWN. All zero in C, which registers. */
    bf_identity stated;
    const char *detail; /* the host's own account of why this step fails, or NULL */
    double heap_read_at, heap_reading_seconds;
    bf_log log;
    bf_journal *journal; /* each is NULL without its option */
    bf_profile *profile;
    bf_policy *policy; /* NULL without hooks */
    bf_pool *pool;
    bf_registry registry;
    bf_caches caches;
    bf_agreement agreement;
    bf_machine machine;
    bf_options options;
};

/* bf_tuner_create, for a binding. `host` is as in bf_log. */
bf_status bf_tuner_create_for(const char *host, const bf_config *config, bf_tuner **tuner,
                              bf_error *error);

void bf_tuner_forget_sizes(bf_tuner *tuner);

/* Refuses a tuner that is NULL or in the middle of a step. */
bf_status bf_tuner_check_idle(const bf_tuner *tuner, bf_error *error);

#endif
