#include "visit.h"

#include "errors.h"

bf_visit bf_visit_begin(const bf_cuda *cuda, bool is_ordered) {
    bf_visit visit = {cuda, cuda->device, is_ordered && cuda->stream_count > 1, cudaSuccess};
    BF_VISIT_CALL(visit, cudaGetDevice(&visit.callers_device));
    if (visit.callers_device != cuda->device) BF_VISIT_CALL(visit, cudaSetDevice(cuda->device));
    /* A wait takes the event as it is at that moment, so one event serves every stream. */
    for (size_t i = 1; visit.is_ordered && i < cuda->stream_count; i++) {
        BF_VISIT_CALL(visit, cudaEventRecord(cuda->event, cuda->streams[i]));
        BF_VISIT_CALL(visit, cudaStreamWaitEvent(cuda->streams[0], cuda->event, 0));
    }
    return visit;
}

static cudaError_t check_for_capture(cudaStream_t stream) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaError_t error = cudaStreamIsCapturing(stream, &capture);
    bool is_captured = error == cudaSuccess ? capture != cudaStreamCaptureStatusNone
                                            : error == cudaErrorStreamCaptureImplicit;
    return is_captured ? cudaErrorStreamCaptureUnsupported : error;
}

void bf_visit_refuse_capture(bf_visit *visit) {
    for (size_t i = 0; i < visit->cuda->stream_count; i++)
        BF_VISIT_CALL(*visit, check_for_capture(visit->cuda->streams[i]));
}

bf_status bf_visit_end(bf_visit *visit) {
    const bf_cuda *cuda = visit->cuda;
    if (visit->is_ordered) BF_VISIT_CALL(*visit, cudaEventRecord(cuda->event, cuda->streams[0]));
    for (size_t i = 1; visit->is_ordered && i < cuda->stream_count; i++)
        BF_VISIT_CALL(*visit, cudaStreamWaitEvent(cuda->streams[i], cuda->event, 0));
    if (visit->callers_device != cuda->device) {
        cudaError_t restored = cudaSetDevice(visit->callers_device);
        BF_VISIT_CALL(*visit, restored);
    }
    return bf_cuda_absorb(visit->error);
}

bf_status bf_cuda_refuse_capture(void *cuda) {
    bf_visit visit = bf_visit_begin(cuda, false);
    bf_visit_refuse_capture(&visit);
    return bf_visit_end(&visit);
}
