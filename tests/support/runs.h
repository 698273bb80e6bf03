/* Runs that follow one another on the same profile, in this process or in a child. */
#ifndef TESTS_RUNS_H
#define TESTS_RUNS_H

#include <sys/types.h>

#include "files.h"

#define PROFILE "profile=sizes"

/* Closes the rig, and runs the program in a child. */
pid_t start_run(void (*program)(void));

/* Waits for the child. False if SIGKILL ended it; any other failure fails the test. */
bool finishes(pid_t child);

/* The slice of a new run's first step, which must have no fault and this many warnings. */
int64_t first_slice(int warnings);

#endif
