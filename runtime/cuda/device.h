/* One device and its streams. */
#ifndef BF_CUDA_DEVICE_H
#define BF_CUDA_DEVICE_H

#include "errors.h"

struct bf_cuda {
    bf_backend backend;
    int device;
    size_t stream_count;
    cudaStream_t streams[BF_MAX_STREAMS]; /* the library works on the first */
    cudaEvent_t event;                    /* orders them; NULL with one stream */
    cudaMemPool_t memory_pool;            /* NULL for plain cudaMalloc */
    double *partial_sums;
    double *folded_sums; /* in pinned host memory */
};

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

/* Restores the caller's device, and leaves the last error clear. */
bf_status bf_visit_end(bf_visit *visit);

/* Each sets its own functions in the table. */
void bf_cuda_add_memory(bf_backend *backend);
void bf_cuda_add_kernels(bf_backend *backend);

#endif
