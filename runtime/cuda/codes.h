/* What each of CUDA's error codes means for a step. They are numbers, so that it serves the Python
 * extension, which has no toolkit, and toolkits that do not name them all. */
#ifndef BF_CUDA_CODES_H
#define BF_CUDA_CODES_H

#include <batchfit/status.h>

static inline bf_status bf_cuda_code_status(long code) {
    switch (code) {
    case 0: return BF_OK;
    case 2: /* cudaErrorMemoryAllocation */ return BF_OUT_OF_MEMORY;
    /* A grid that is sized by the batch has passed its limit. */
    case 9: /* cudaErrorInvalidConfiguration */ return BF_TOO_LARGE;
    case 226: /* cudaErrorContained */
    case 700: /* cudaErrorIllegalAddress */
    case 702: /* cudaErrorLaunchTimeout */
    case 710: /* cudaErrorAssert */
    case 714: /* cudaErrorHardwareStackError */
    case 715: /* cudaErrorIllegalInstruction */
    case 716: /* cudaErrorMisalignedAddress */
    case 717: /* cudaErrorInvalidAddressSpace */
    case 718: /* cudaErrorInvalidPc */
    case 719: /* cudaErrorLaunchFailure */
    case 721: /* cudaErrorTensorMemoryLeak */
    case 810: /* cudaErrorMpsClientTerminated */
    case 911: /* cudaErrorExternalDevice */
    /* These are not documented as sticky, but no result can be trusted after them. */
    case 214: /* cudaErrorECCUncorrectable */
    case 220: /* cudaErrorNvlinkUncorrectable */
    case 999: /* cudaErrorUnknown */ return BF_DEVICE_LOST;
    default: return BF_FAILED;
    }
}

#endif
