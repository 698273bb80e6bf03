/* One device and its streams. */
#ifndef BF_CUDA_DEVICE_H
#define BF_CUDA_DEVICE_H

#include <batchfit/cuda.h>

struct bf_cuda {
    bf_backend backend;
    int device;
    bool refuses_spill;
    size_t stream_count;
    cudaStream_t streams[BF_MAX_STREAMS]; /* the library works on the first */
    cudaEvent_t event;                    /* orders them; NULL with one stream */
    cudaMemPool_t memory_pool;            /* NULL for plain cudaMalloc */
    double *partial_sums;
    double *folded_sums; /* in pinned host memory */
};

#endif
