/* The failure of a hook, as a compiler would put it. */
#ifndef CLI_SIMULATE_FAILURE_H
#define CLI_SIMULATE_FAILURE_H

#include "simulator.h"

/* "path:line: on_oom failed in step 3: why". Call it once, after a hook has failed. */
phrase explain_failure(simulator *host);

#endif
