/* What CUDA's errors mean for a step. */
#ifndef BF_CUDA_ERRORS_H
#define BF_CUDA_ERRORS_H

#include <batchfit/cuda.h>

/* Classifies, and clears the last error if there is one. It does not synchronise. */
bf_status bf_cuda_absorb(cudaError_t error);

/* Clears the last error and synchronises. Gives `status`, unless that shows a retry to be futile.
 */
bf_status bf_cuda_settle(bf_status status);

/* For a library's internal error, which on a full device is most likely a lack of memory. */
bf_status bf_cuda_settle_internal(void);

#endif
