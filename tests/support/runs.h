/* Runs that follow one another on the same profile, in this process or in a child. */
#ifndef TESTS_RUNS_H
#define TESTS_RUNS_H

#include "files.h"

#define PROFILE "profile=sizes"

/* Each closes the rig, and runs the program in a child, as start_child does. */
child_process start_run(void (*program)(void));
child_process start_run_with(void (*program)(void), void *settings, size_t bytes);

/* The slice of a new run's first step, which must have no fault and this many warnings. */
int64_t first_slice(int warnings);

#endif
