/* The back end's memory: device blocks, pinned snapshots and readings. */
#ifndef BF_CUDA_MEMORY_H
#define BF_CUDA_MEMORY_H

#include <batchfit/backend.h>

/* Sets its functions in the table, whose context must be a bf_cuda. */
void bf_cuda_add_memory(bf_backend *backend);

#endif
