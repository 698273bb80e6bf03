/* One list of cases for the kernels of any back end. It needs no test framework. */
#ifndef TESTS_KERNEL_CASES_H
#define TESTS_KERNEL_CASES_H

#include <batchfit/backend.h>

/* Every function of the table is set. A failure ends the process. */
void kernel_cases_run(const bf_backend *tested);

#endif
