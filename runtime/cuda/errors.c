#include "errors.h"

static bf_status classify(cudaError_t error) {
    /* Numbers stand for the codes that older toolkits do not name. */
    switch ((int)error) {
    case cudaSuccess: return BF_OK;
    case cudaErrorMemoryAllocation: return BF_OUT_OF_MEMORY;
    /* A grid that is sized by the batch has passed its limit. */
    case cudaErrorInvalidConfiguration: return BF_TOO_LARGE;
    case 226: /* cudaErrorContained */
    case 721: /* cudaErrorTensorMemoryLeak */
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorMpsClientTerminated:
    case cudaErrorExternalDevice:
    /* These are not documented as sticky, but no result can be trusted after them. */
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorUnknown: return BF_DEVICE_LOST;
    default: return BF_FAILED;
    }
}

bf_status bf_cuda_absorb(cudaError_t error) {
    if (error != cudaSuccess) (void)cudaGetLastError();
    return classify(error);
}

bf_status bf_cuda_settle(bf_status status) {
    if (status == BF_OK || status == BF_DEVICE_LOST) return status;
    (void)cudaGetLastError();
    /* Synchronising would end a capture that the caller could still finish. */
    enum cudaStreamCaptureStatus capture;
    cudaError_t error = cudaStreamIsCapturing(cudaStreamLegacy, &capture);
    if (error != cudaErrorStreamCaptureImplicit) error = cudaDeviceSynchronize();
    if (bf_cuda_absorb(error) == BF_DEVICE_LOST) return BF_DEVICE_LOST;
    bool is_capturing =
        error == cudaErrorStreamCaptureImplicit || error == cudaErrorStreamCaptureUnsupported;
    return is_capturing ? BF_FAILED : status;
}

bf_status bf_cuda_status(cudaError_t error) {
    return bf_cuda_settle(bf_cuda_absorb(error));
}

bf_status bf_cublas_status(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return BF_OK;
    return bf_cuda_settle(status == CUBLAS_STATUS_ALLOC_FAILED ? BF_OUT_OF_MEMORY : BF_FAILED);
}
