/* What PyTorch's allocators call of the CUDA runtime, over a budget of host memory. Nothing runs
 * asynchronously, so streams and events have nothing to do. Its caller holds a lock. */
#include "budget.h"

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <sys/mman.h>

budget card_budget;

/* A block's size is kept in a page before it. */
enum { HEADER_BYTES = 4096 };

static cudaError_t last_error;
static size_t pool_peak_bytes;

static size_t free_bytes(void) {
    size_t taken = card_budget.used_bytes + card_budget.neighbour_bytes;
    return taken < card_budget.total_bytes ? card_budget.total_bytes - taken : 0;
}

bool card_take(size_t bytes) {
    if (bytes > free_bytes() && !card_budget.may_spill) return false;
    card_budget.spills += bytes > free_bytes();
    card_budget.used_bytes += bytes;
    card_budget.allocations++;
    if (card_budget.used_bytes > pool_peak_bytes) pool_peak_bytes = card_budget.used_bytes;
    return true;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    if (!card_take(size)) return last_error = cudaErrorMemoryAllocation;
    size_t *header =
        mmap(NULL, HEADER_BYTES + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (header == MAP_FAILED) return last_error = cudaErrorUnknown;
    *header = size;
    *devPtr = (char *)header + HEADER_BYTES;
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr) {
    size_t *header = (void *)((char *)devPtr - HEADER_BYTES);
    card_budget.used_bytes -= *header;
    munmap(header, HEADER_BYTES + *header);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = free_bytes();
    *total = card_budget.total_bytes;
    return cudaSuccess;
}

/* The pool of cudaMallocAsync keeps nothing in reserve here. */
cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream) {
    (void)hStream;
    return cudaMalloc(devPtr, size);
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream) {
    (void)hStream;
    return cudaFree(devPtr);
}

static int is_peak(enum cudaMemPoolAttr attribute) {
    return attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value) {
    (void)memPool;
    *(uint64_t *)value = is_peak(attr) ? pool_peak_bytes : card_budget.used_bytes;
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value) {
    (void)memPool, (void)value;
    if (is_peak(attr)) pool_peak_bytes = card_budget.used_bytes;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "not part of the test bed";
}

const char *cudaGetErrorName(cudaError_t error) {
    return cudaGetErrorString(error);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    (void)device;
    *prop = (struct cudaDeviceProp){.totalGlobalMem = card_budget.total_bytes, .major = 9};
    return cudaSuccess;
}

static cudaError_t answer(int *place, int value) {
    *place = value;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    return answer(device, 0);
}

cudaError_t cudaGetDeviceCount(int *count) {
    return answer(count, 1);
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    return answer(driverVersion, CUDART_VERSION);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    *greatestPriority = -1;
    return answer(leastPriority, 0);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  enum cudaStreamCaptureStatus *pCaptureStatus) {
    (void)stream;
    *pCaptureStatus = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* The linker gives this the names of all other calls. */
cudaError_t card_do_nothing(void) {
    return cudaSuccess;
}
