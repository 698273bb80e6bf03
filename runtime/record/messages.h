/* Puts the state machine's decisions into words. */
#ifndef BF_RECORD_MESSAGES_H
#define BF_RECORD_MESSAGES_H

#include "core/machine.h"
#include "log.h"

/* `detail` says why a remedy failed, or is NULL. */
void bf_messages_observe(const bf_log *log, bf_event event, const bf_step_state *step,
                         const char *detail);

/* Why slices are as the step's verdict says: in the host's words, if it has given any. */
const char *bf_messages_verdict_cause(const bf_step_state *step);

/* Says why a step did not commit. `detail` is the host's own account of the failure, or NULL.
 * `bytes` is BF_MESSAGE_BYTES or more. Below BF_EXPLANATION_BYTES, details may be left out. */
void bf_messages_explain(const bf_log *log, const bf_step_state *step, const char *detail,
                         char *message, size_t bytes);

#endif
