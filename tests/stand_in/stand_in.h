/* A stand-in for the CUDA runtime, cuDNN and cuBLAS that follows their documented behaviour on the
 * host. It is for tests alone, and what passes on it has not run on a GPU.
 *
 * Work on a stream runs as late as the documentation allows, so a missing wait gives a wrong
 * result. Device memory starts as NaNs, and a kernel that gets any other address kills the device.
 */
#ifndef TESTS_STAND_IN_H
#define TESTS_STAND_IN_H

#include <stdbool.h>
#include <stdint.h>

#include <cuda_runtime_api.h>

enum { STAND_IN_DEVICES = 2, STAND_IN_BUDGET_BYTES = 256 << 20 };

extern struct stand_in {
    bool has_no_driver, has_no_pools;
    bool spills; /* as on Windows: blocks are granted past the budget */
    int64_t calls;
    int64_t fails_at; /* the call that fails with `failure`, or 0 */
    cudaError_t failure;
    int64_t synchronisations, launches, device_allocations;
    int64_t live_objects;      /* blocks, pools, events, descriptors and handles */
    unsigned last_blocks_only; /* of each launch, if not 0; addresses then go unchecked */
    int algorithm;             /* of the latest convolution */
    int64_t rankings;
    int starved_candidates; /* the first so many report a lack of memory */
} stand_in;

/* Forked processes share the budget, as processes share a card. */
size_t stand_in_free_bytes(int device);

/* Starts again, as a new process would. */
void stand_in_reset(void);

/* For the other libraries: counts a call, and gives the error that it meets. */
cudaError_t stand_in_enter(void);

/* Runs all that is pending on the legacy stream, which is the one that handles use. */
void stand_in_catch_up(void);

bool stand_in_holds(const void *data, size_t bytes);

/* What a kernel sees. */
extern uint3 blockIdx, threadIdx, gridDim;

#endif
