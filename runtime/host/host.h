/* One step's course through the state machine, the journal and the profile. Every host calls these
 * in place of the machine's own functions. */
#ifndef BF_HOST_HOST_H
#define BF_HOST_HOST_H

#include "tuner/tuner.h"

/* The request has passed bf_request_check. */
bf_action bf_host_begin(bf_tuner *tuner, const bf_request *request);

/* A reading that tells nothing of the device is completed from the operating system. */
bf_action bf_host_report(bf_tuner *tuner, bf_outcome *outcome);

/* For a host that leaves a step before BF_FINISH, as Ctrl-C can make it. */
void bf_host_abandon(bf_tuner *tuner);

/* For a step that did not commit: logs why, and gives those words. */
void bf_host_report_failure(const bf_tuner *tuner, char message[BF_MESSAGE_BYTES]);

/* The machine's observer. */
void bf_host_observe(void *tuner, bf_event event, const bf_step_state *step);

#endif
