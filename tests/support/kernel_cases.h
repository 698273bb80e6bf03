/* One list of cases for the kernels of any back end. It needs no test framework. */
#ifndef TESTS_KERNEL_CASES_H
#define TESTS_KERNEL_CASES_H

#include <batchfit/backend.h>

/* The table is complete. Prints each failure to standard error, and gives their number. */
int kernel_cases_run(const bf_backend *tested);

#endif
