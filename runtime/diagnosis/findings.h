/* A diagnosis in words. */
#ifndef BF_DIAGNOSIS_FINDINGS_H
#define BF_DIAGNOSIS_FINDINGS_H

#include "core/step.h"

/* step.diagnosis with its numbers, as a clause without a capital or a full stop. */
void bf_findings_describe(const bf_step_state *step, char words[BF_MESSAGE_BYTES]);

#endif
