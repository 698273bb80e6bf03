/* Names the likely cause of a fault, and sees a leak coming. No decision depends on it. */
#ifndef BF_DIAGNOSIS_DIAGNOSIS_H
#define BF_DIAGNOSIS_DIAGNOSIS_H

#include "core/machine.h"

/* Whether the next survey should tell what is free, where that costs more than what is held. */
bool bf_diagnosis_wants_room(const bf_history *history);

/* Each sets step.diagnosis, and may emit BF_EVENT_LEAKING. A survey that finds no leak worth a
 * warning leaves it alone. */
void bf_diagnose_survey(bf_machine *machine, const bf_reading *reading);
void bf_diagnose_fault(bf_machine *machine, const bf_reading *reading);

/* For an attempt whose slices all ran. */
void bf_diagnosis_note_fit(bf_step_state *step);

#endif
