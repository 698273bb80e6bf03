/* What a policy's hooks must be ready for. */
#ifndef CLI_CHECK_SITUATIONS_H
#define CLI_CHECK_SITUATIONS_H

#include "simulate/simulator.h"

typedef struct situation {
    phrase description;
    int script;
    bool has_readings;
    int64_t size;
} situation;

int situation_count(void);
situation situation_at(int index);

/* On a new simulator. Stops at the step in which a hook fails. */
void situation_play(const situation *played, simulator *host);

#endif
