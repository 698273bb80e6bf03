/* Shared by the stand-in's streams and its memory. */
#ifndef TESTS_STAND_IN_INTERNAL_H
#define TESTS_STAND_IN_INTERNAL_H

#include "stand_in.h"

/* Leaves the function with the error that this call meets, if any. */
#define ENTER()                                                                                    \
    do {                                                                                           \
        cudaError_t met = stand_in_enter();                                                        \
        if (met) return met;                                                                       \
    } while (0)

/* Records the error as the last one, and returns it. */
cudaError_t stand_in_fail(cudaError_t error);

int stand_in_device(void);
bool stand_in_is_capturing(void);

/* Has `run` called in the stream's order, with a copy of the payload. */
cudaError_t stand_in_enqueue(cudaStream_t stream, void (*run)(void *payload), const void *payload,
                             size_t bytes);

/* Whether there is room for it, and if so takes it from the current device's budget. */
bool stand_in_spend(size_t bytes);

/* What a synchronisation does to the pools. */
void stand_in_release_idle(void);

void stand_in_reset_memory(void);

#endif
