#include "errors.h"

#include "codes.h"

bf_status bf_cuda_absorb(cudaError_t error) {
    if (error != cudaSuccess) (void)cudaGetLastError();
    return bf_cuda_code_status(error);
}

bf_status bf_cuda_settle(bf_status status) {
    if (status == BF_OK || status == BF_DEVICE_LOST) return status;
    (void)cudaGetLastError();
    /* Synchronising would end a capture that the caller could still finish. One on a non-blocking
     * stream cannot be asked about without that stream, and shows only in that way. */
    enum cudaStreamCaptureStatus capture;
    cudaError_t error = cudaStreamIsCapturing(cudaStreamLegacy, &capture);
    if (error != cudaErrorStreamCaptureImplicit) error = cudaDeviceSynchronize();
    if (bf_cuda_absorb(error) == BF_DEVICE_LOST) return BF_DEVICE_LOST;
    bool is_capturing = error == cudaErrorStreamCaptureImplicit ||
                        error == cudaErrorStreamCaptureUnsupported ||
                        error == cudaErrorStreamCaptureInvalidated;
    return is_capturing ? BF_FAILED : status;
}

bf_status bf_cuda_status(cudaError_t error) {
    return bf_cuda_settle(bf_cuda_absorb(error));
}

bf_status bf_cuda_settle_internal(void) {
    enum { FULL_BELOW_ONE_PART_IN = 64 };
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    bool is_full = cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess &&
                   free_bytes < total_bytes / FULL_BELOW_ONE_PART_IN;
    return bf_cuda_settle(is_full ? BF_OUT_OF_MEMORY : BF_FAILED);
}

bf_status bf_cublas_status(cublasStatus_t status) {
    switch (status) {
    case CUBLAS_STATUS_SUCCESS: return BF_OK;
    case CUBLAS_STATUS_ALLOC_FAILED: return bf_cuda_settle(BF_OUT_OF_MEMORY);
    case CUBLAS_STATUS_NOT_INITIALIZED:
    case CUBLAS_STATUS_EXECUTION_FAILED:
    case CUBLAS_STATUS_INTERNAL_ERROR: return bf_cuda_settle_internal();
    default: return bf_cuda_settle(BF_FAILED);
    }
}
