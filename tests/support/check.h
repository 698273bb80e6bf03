/* Assertions for tests that must build where there is no test framework. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (condition) break;                                                                      \
        fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition);                  \
        _Exit(1);                                                                                  \
    } while (0)

/* For any status whose success is 0: batchfit's, CUDA's, cuDNN's or cuBLAS's. */
#define CHECK_OK(call)                                                                             \
    do {                                                                                           \
        int checked_status = (int)(call);                                                          \
        if (checked_status == 0) break;                                                            \
        fprintf(stderr, "%s:%d: status %d from %s\n", __FILE__, __LINE__, checked_status, #call);  \
        _Exit(1);                                                                                  \
    } while (0)

#endif
