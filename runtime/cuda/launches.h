/* The back end's five operations: packs lists of tensors into launches. */
#ifndef BF_CUDA_LAUNCHES_H
#define BF_CUDA_LAUNCHES_H

#include <batchfit/backend.h>

/* Sets its functions in the table, whose context must be a bf_cuda. */
void bf_cuda_add_kernels(bf_backend *backend);

#endif
