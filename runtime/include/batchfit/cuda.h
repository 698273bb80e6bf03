/* CUDA errors as statuses, and the back end for device memory.
 * Link with pkg-config batchfit-cuda, or CMake batchfit::cuda. */
#ifndef BATCHFIT_CUDA_H
#define BATCHFIT_CUDA_H

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <batchfit/batchfit.h>

/* Each gives BF_OK, BF_OUT_OF_MEMORY, BF_TOO_LARGE, BF_DEVICE_LOST or BF_FAILED, on any thread.
 * Success costs nothing. After a failure they clear the last error and synchronise the current
 * device, since the failure may only be the echo of an earlier, fatal one. */
BF_API bf_status bf_cuda_status(cudaError_t error);
BF_API bf_status bf_cublas_status(cublasStatus_t status);

#ifdef __CUDACC__
/* nvcc links a private copy of the runtime, whose last error only this program can clear. */
static inline bf_status bf_cuda_status_here(cudaError_t error) {
    if (error != cudaSuccess) (void)cudaGetLastError();
    return bf_cuda_status(error);
}
#define bf_cuda_status(error) bf_cuda_status_here(error)
#endif

#define BF_MAX_STREAMS 16

typedef struct bf_cuda bf_cuda;

/* A Windows driver goes on in system memory when the card is full, and training then crawls. */
typedef enum bf_spill {
    BF_SPILL_AUTO = 0,  /* a fault on Windows, and left to the driver elsewhere */
    BF_SPILL_FAULT = 1, /* a block that the card has no room for is refused; WSL needs this */
    BF_SPILL_ALLOW = 2
} bf_spill;

typedef struct bf_cuda_config {
    size_t struct_size;
    int device;
    bool plain_malloc; /* even where the device has stream-ordered allocation */
    /* Every stream that steps use, borrowed; with none, the legacy default stream. batchfit works
     * on the first, after all of them and before all of them. Pool blocks are reused in the first
     * stream's order, so make it wait for any other that used a block before you release that. */
    const cudaStream_t *streams;
    size_t stream_count;
    bf_spill spill;
    int unused;
} bf_cuda_config;

#define BF_CUDA_CONFIG_INIT                                                                        \
    { sizeof(bf_cuda_config), 0, false, NULL, 0, BF_SPILL_AUTO, 0 }

/* Loads the kernels and sets aside about 1 MiB of device memory, so that recovery needs none.
 * `config` may be NULL. The caller owns the result, which one thread at a time may use. No call
 * changes the current device. Returns BF_OK, BF_OUT_OF_MEMORY, BF_INVALID_ARGUMENT, BF_FAILED, or
 * BF_DEVICE_LOST, also where there is no device or driver. */
BF_API bf_status bf_cuda_create(const bf_cuda_config *config, bf_cuda **cuda, bf_error *error);

/* Destroy its tuners and pools first. NULL is ignored. */
BF_API void bf_cuda_destroy(bf_cuda *cuda);

/* For bf_pool_create or bf_config.backend; it lasts as long as `cuda`. Its kernels may be called
 * directly. They are asynchronous, except for `norm` and `finite`, which wait for their answer. */
BF_API const bf_backend *bf_cuda_backend(const bf_cuda *cuda);

#endif
