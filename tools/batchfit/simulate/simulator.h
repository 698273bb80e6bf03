/* A host for the real state machine in which nothing runs and no time passes. It reads no
 * environment variable, and opens no file but the policy. */
#ifndef CLI_SIMULATE_SIMULATOR_H
#define CLI_SIMULATE_SIMULATOR_H

#include "diagnosis/history.h"
#include "phrase.h"
#include "policy/policy.h"
#include "savings.h"
#include "traces.h"

/* One step, and what it meets. */
typedef struct scene {
    trace_step batch;
    const char *name; /* NULL for train, or eval */
    int64_t min_slice;
    bool evaluates;
    bool is_unchecked;      /* else slices are exact, unless the batch's samples meet */
    double blocked_seconds; /* nothing fits until the step has waited this long */
    bf_status refusal;      /* of a slice that does not fit; BF_OK stands for BF_OUT_OF_MEMORY */
    bool suspect;
    int update_faults; /* how often the update fails before it passes */
    int remedy_faults; /* how often a remedy that is in force fails itself */
} scene;

typedef struct simulator {
    bf_options options;
    bf_machine machine;
    bf_history history;
    bf_policy *policy; /* NULL if it has no hooks */
    bf_clock clock;
    savings remedies;
    double card_room; /* set it for memory readings: the room on an idle card */
    double cost;      /* of all slices so far */
} simulator;

/* NULL, with the reason in `error`, if the policy cannot be loaded or names an unknown remedy. */
simulator *simulator_create(const char *policy, const savings *remedies, phrase *error);
void simulator_destroy(simulator *host);

static inline bool simulator_has_failed(const simulator *host) {
    return host->policy && host->policy->failure.reason;
}

/* The finished step, which lasts until the next call. */
const bf_step_state *simulator_step(simulator *host, const scene *met);

#endif
