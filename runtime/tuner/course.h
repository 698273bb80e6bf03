/* One step's course through the state machine, the journal and the profile. Every host calls these
 * in place of the machine's own functions. */
#ifndef BF_TUNER_COURSE_H
#define BF_TUNER_COURSE_H

#include "tuner.h"

/* The request has passed bf_request_check. */
bf_action bf_course_begin(bf_tuner *tuner, const bf_request *request);

/* A reading that tells nothing of the device is completed from the operating system. */
bf_action bf_course_report(bf_tuner *tuner, bf_outcome *outcome);

/* For a host that leaves a step before BF_FINISH, as Ctrl-C can make it. */
void bf_course_abandon(bf_tuner *tuner);

/* For a step that did not commit: logs why, and gives those words. */
void bf_course_report_failure(const bf_tuner *tuner, char message[BF_MESSAGE_BYTES]);

/* The machine's observer. */
void bf_course_observe(void *tuner, bf_event event, const bf_step_state *step);

#endif
