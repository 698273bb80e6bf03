/* What C, PyTorch and Lua share around the state machine: options, policy, diagnosis, log, journal
 * and profile. Each of them calls these functions in place of the machine's own. */
#ifndef BF_HOST_HOST_H
#define BF_HOST_HOST_H

#include "policy/policy.h"
#include "readings.h"
#include "records.h"

/* What is known of the policy's file: see reload.h. */
typedef struct bf_watch {
    double looked_at;
    uint64_t loaded_hash, seen_hash; /* of the bytes in force, and of those last looked at */
    int empty_looks;                 /* in a row, that found nothing to read */
    bf_script_source source;
} bf_watch;

typedef struct bf_host {
    bool warned_of_no_rollback;
    const char *detail; /* the host's own account of why this step fails, or NULL */
    char verdict_cause[BF_MESSAGE_BYTES / 2];
    double timed_from; /* when a timed step was prepared */
    bf_ranks ranks;
    bf_log log;
    bf_records records;
    bf_policy *policy; /* NULL without hooks */
    bf_clock clock;
    bf_watch watch;
    bf_heap_pace heap_pace;
    bf_history history;
    bf_options options;
    bf_machine machine; /* last, for its table of jobs */
} bf_host;

/* As bf_tuner_create, from a config of full size. `name` is as in bf_log. Of the ranks it reads
 * only the rank and the count. */
bf_status bf_host_create(const char *name, const bf_config *config, bf_host **host,
                         bf_error *error);

/* NULL is ignored. */
void bf_host_destroy(bf_host *host);

/* Acts on options that have changed from `previous`. A failure puts those back. */
bf_status bf_host_apply_options(bf_host *host, const bf_options *previous, bf_error *error);

/* As bf_tuner_set_option. */
bf_status bf_host_set_option(bf_host *host, const char *name, const char *value, bf_error *error);

void bf_host_forget_sizes(bf_host *host);

/* The request has passed bf_request_check. */
bf_action bf_host_begin(bf_host *host, bf_request *request);

bf_action bf_host_report(bf_host *host, bf_outcome *outcome);

/* For the diagnosis, before BF_RECLAIM is reported. */
static inline void bf_host_state_holdings(bf_host *host, bf_holdings holdings) {
    host->machine.step.diagnosis.holdings = holdings;
}

/* Why slices are inexact or impossible, in this step. It is copied, and only goes into words. */
void bf_host_state_cause(bf_host *host, const char *cause);

/* For a host that leaves a step before BF_FINISH, as Ctrl-C can make it. */
void bf_host_abandon(bf_host *host);

/* For a step that did not commit: logs why, and gives those words as bf_messages_explain does. */
void bf_host_report_failure(const bf_host *host, char *message, size_t bytes);

#endif
