/* Calls on the device, with the caller's device and last error left as they were. */
#ifndef BF_CUDA_VISIT_H
#define BF_CUDA_VISIT_H

#include "device.h"

/* A stretch of calls on the device. After the first failure, `error` keeps it. */
typedef struct bf_visit {
    const bf_cuda *cuda;
    int callers_device;
    bool is_ordered;
    cudaError_t error;
} bf_visit;

#define BF_VISIT_CALL(visit, call) ((visit).error = (visit).error ? (visit).error : (call))

/* Makes the device current. With `is_ordered`, what is put on the first stream until the end of
 * the visit comes after the other streams' earlier work, and before their later work. */
bf_visit bf_visit_begin(const bf_cuda *cuda, bool is_ordered);

/* Fails the visit with cudaErrorStreamCaptureUnsupported if a stream is being captured, and leaves
 * that capture valid. Each stream is asked, since the legacy one knows only of blocking streams. */
void bf_visit_refuse_capture(bf_visit *visit);

/* Restores the caller's device, and leaves the last error clear. */
bf_status bf_visit_end(bf_visit *visit);

/* A visit that only looks for a capture, for a bf_cuda. Work in a capture succeeds, and never runs.
 */
bf_status bf_cuda_refuse_capture(void *cuda);

#endif
