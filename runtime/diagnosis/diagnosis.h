/* Names the likely cause of a fault, and sees a leak coming. It watches a step from outside the
 * state machine. */
#ifndef BF_DIAGNOSIS_DIAGNOSIS_H
#define BF_DIAGNOSIS_DIAGNOSIS_H

#include "core/step.h"
#include "history.h"

/* Gives request.surveys. */
bool bf_diagnosis_begin_step(bf_history *history, const bf_request *request);

/* Whether the next survey should tell what is free, where that costs more than what is held. */
bool bf_diagnosis_wants_room(const bf_history *history);

/* Sees each outcome before the machine does. After a fault, or a survey that finds a leak, it sets
 * step.diagnosis, whose holdings the host has filled in, and outcome.is_alone. Tells whether to
 * warn of that leak now. */
bool bf_diagnosis_see(bf_history *history, bf_step_state *step, bf_action done,
                      bf_outcome *outcome);

/* Once the step's status is final. */
void bf_diagnosis_end_step(bf_history *history, const bf_step_state *step);

#endif
