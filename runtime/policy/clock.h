/* The times that hooks see. */
#ifndef BF_POLICY_CLOCK_H
#define BF_POLICY_CLOCK_H

#include "system/system.h"

/* A host owns it, so that it outlasts a policy that is reloaded. */
typedef struct bf_clock {
    double made_at, step_began_at;
    double pretended_seconds; /* a simulation adds its waits here, and they count as if real */
} bf_clock;

static inline bf_clock bf_clock_make(void) {
    return (bf_clock){.made_at = bf_system_seconds()};
}

static inline double bf_clock_now(const bf_clock *clock) {
    return bf_system_seconds() + clock->pretended_seconds;
}

static inline void bf_clock_begin_step(bf_clock *clock) {
    clock->step_began_at = bf_clock_now(clock);
}

#endif
