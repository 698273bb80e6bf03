#include "memory.h"

#include "core/reading.h"
#include "errors.h"
#include "visit.h"

static void release(void *context, void *block, size_t bytes) {
    const bf_cuda *cuda = context;
    bf_visit visit = bf_visit_begin(cuda, true);
    /* If the streams could not be ordered, only an idle device makes freeing safe. */
    if (cuda->memory_pool && visit.error != cudaSuccess) (void)cudaDeviceSynchronize();
    bf_cuda_absorb(cuda->memory_pool ? cudaFreeAsync(block, cuda->streams[0]) : cudaFree(block));
    bf_visit_end(&visit);
}

/* The device counts what the driver's pool holds as used, although it is ours to use. */
static void measure(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    const bf_cuda *cuda = context;
    size_t device_free = 0;
    size_t device_total = 0;
    uint64_t reserved = 0;
    uint64_t used = 0;
    bf_visit visit = bf_visit_begin(cuda, false);
    BF_VISIT_CALL(visit, cudaMemGetInfo(&device_free, &device_total));
    if (cuda->memory_pool) {
        BF_VISIT_CALL(visit, cudaMemPoolGetAttribute(cuda->memory_pool,
                                                     cudaMemPoolAttrReservedMemCurrent, &reserved));
        BF_VISIT_CALL(visit, cudaMemPoolGetAttribute(cuda->memory_pool,
                                                     cudaMemPoolAttrUsedMemCurrent, &used));
    }
    if (bf_visit_end(&visit) != BF_OK) return;
    *free_bytes = (int64_t)(device_free + (reserved > used ? reserved - used : 0));
    *total_bytes = (int64_t)device_total;
}

static bool would_spill(void *context, size_t bytes) {
    int64_t free_bytes = BF_UNKNOWN;
    int64_t total_bytes;
    measure(context, &free_bytes, &total_bytes);
    return free_bytes != BF_UNKNOWN && (free_bytes < BF_SPILL_MARGIN_BYTES ||
                                        bytes > (size_t)(free_bytes - BF_SPILL_MARGIN_BYTES));
}

/* Inside a capture, the block would be the graph's, and have no memory behind it in the cache. That
 * is asked first, since ordering the streams would draw the others into the capture. */
static bf_status allocate(void *context, size_t bytes, void **block) {
    const bf_cuda *cuda = context;
    bf_status asked = bf_cuda_refuse_capture(context);
    if (asked != BF_OK) return asked;
    if (cuda->refuses_spill && would_spill(context, bytes)) return BF_OUT_OF_MEMORY;
    bf_visit visit = bf_visit_begin(cuda, true);
    BF_VISIT_CALL(visit, cuda->memory_pool ? cudaMallocFromPoolAsync(
                                                 block, bytes, cuda->memory_pool, cuda->streams[0])
                                           : cudaMalloc(block, bytes));
    bool allocated = visit.error == cudaSuccess;
    bf_status status = bf_visit_end(&visit);
    if (allocated && status != BF_OK) release(context, *block, bytes);
    return status;
}

/* The driver keeps a block until the host has seen its free finish. */
static void trim(void *context) {
    const bf_cuda *cuda = context;
    if (!cuda->memory_pool) return;
    bf_visit visit = bf_visit_begin(cuda, false);
    BF_VISIT_CALL(visit, cudaStreamSynchronize(cuda->streams[0]));
    BF_VISIT_CALL(visit, cudaMemPoolTrimTo(cuda->memory_pool, 0));
    bf_visit_end(&visit);
}

/* The kernels that write a snapshot may still be running. */
static void release_snapshot(void *context, void *block, size_t bytes) {
    const bf_cuda *cuda = context;
    bf_visit visit = bf_visit_begin(cuda, false);
    BF_VISIT_CALL(visit, cudaStreamSynchronize(cuda->streams[0]));
    bf_cuda_absorb(cudaFreeHost(block));
    bf_visit_end(&visit);
}

/* Kernels write pinned memory directly, so saving state needs no synchronisation. */
static bf_status allocate_snapshot(void *context, size_t bytes, void **block) {
    bf_visit visit = bf_visit_begin(context, false);
    bool allocated = !BF_VISIT_CALL(visit, cudaHostAlloc(block, bytes, cudaHostAllocMapped));
    bf_status status = bf_visit_end(&visit);
    if (allocated && status != BF_OK) release_snapshot(context, *block, bytes);
    return status;
}

static bool can_reach(void *context, const void *data) {
    const bf_cuda *cuda = context;
    struct cudaPointerAttributes pointer = {.type = cudaMemoryTypeUnregistered};
    bf_visit visit = bf_visit_begin(cuda, false);
    BF_VISIT_CALL(visit, cudaPointerGetAttributes(&pointer, data));
    if (bf_visit_end(&visit) != BF_OK) return false;
    return pointer.type == cudaMemoryTypeManaged ||
           (pointer.type == cudaMemoryTypeDevice && pointer.device == cuda->device);
}

void bf_cuda_add_memory(bf_backend *backend) {
    backend->allocate = allocate;
    backend->release = release;
    backend->trim = trim;
    backend->allocate_snapshot = allocate_snapshot;
    backend->release_snapshot = release_snapshot;
    backend->can_reach = can_reach;
    backend->measure = measure;
}
