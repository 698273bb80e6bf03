/* Device memory under a budget, pools with deferred frees, and pinned memory. */
#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for MAP_ANONYMOUS */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "internal.h"

enum { MAX_BLOCKS = 4096, PINNED = -1, POISONED_BYTES = 1 << 20 };

struct CUmemPoolHandle_st {
    int device;
};

typedef struct {
    char *data;
    size_t bytes;
    int device;
    bool is_pooled;
    bool is_freeing; /* its free is queued */
    bool is_idle;    /* its free has run, and the pool still holds it */
} block;

static block blocks[MAX_BLOCKS];
static int block_count;
static size_t *spent_bytes;

__attribute__((constructor)) static void share_budget(void) {
    spent_bytes = mmap(NULL, STAND_IN_DEVICES * sizeof *spent_bytes, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

size_t stand_in_free_bytes(int device) {
    size_t spent = spent_bytes[device];
    return spent < STAND_IN_BUDGET_BYTES ? STAND_IN_BUDGET_BYTES - spent : 0;
}

bool stand_in_spend(size_t bytes) {
    if (bytes > stand_in_free_bytes(stand_in_device()) && !stand_in.spills) return false;
    spent_bytes[stand_in_device()] += bytes;
    return true;
}

static block *find(const void *data) {
    for (block *each = blocks; each < blocks + block_count; each++)
        if ((uintptr_t)data - (uintptr_t)each->data < each->bytes && !each->is_idle) return each;
    return NULL;
}

bool stand_in_holds(const void *data, size_t bytes) {
    const block *found = find(data);
    return found && bytes <= found->bytes - (size_t)((const char *)data - found->data);
}

static void forget(block *freed) {
    if (freed->device != PINNED) spent_bytes[freed->device] -= freed->bytes;
    free(freed->data);
    *freed = blocks[--block_count];
}

void stand_in_release_idle(void) {
    for (int i = block_count - 1; i >= 0; i--)
        if (blocks[i].is_idle) forget(&blocks[i]);
}

void stand_in_reset_memory(void) {
    while (block_count > 0) forget(blocks);
    memset(spent_bytes, 0, STAND_IN_DEVICES * sizeof *spent_bytes);
}

/* The output is unspecified after a failure. */
static cudaError_t allocate(void **data, size_t bytes, int device, bool is_pooled) {
    *data = blocks;
    ENTER();
    if (stand_in_is_capturing()) return stand_in_fail(cudaErrorStreamCaptureUnsupported);
    if (device != PINNED && !stand_in_spend(bytes)) return stand_in_fail(cudaErrorMemoryAllocation);
    if (block_count == MAX_BLOCKS || posix_memalign(data, 256, bytes) != 0) abort();
    memset(*data, 0xFF, bytes < POISONED_BYTES ? bytes : POISONED_BYTES);
    blocks[block_count++] = (block){*data, bytes, device, is_pooled, false, false};
    stand_in.device_allocations += device != PINNED;
    stand_in.live_objects++;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    return allocate(devPtr, size, stand_in_device(), false);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
    return allocate(pHost, size, PINNED, false);
}

/* A pool can reuse what was freed earlier on the same stream. */
cudaError_t cudaMallocFromPoolAsync(void **ptr, size_t size, cudaMemPool_t memPool,
                                    cudaStream_t stream) {
    /* A captured allocation succeeds, but its address has memory only while the graph runs. */
    *ptr = blocks;
    if (stand_in_is_capturing()) return stand_in_enter();
    if (size > stand_in_free_bytes(memPool->device)) stand_in_release_idle();
    return allocate(ptr, size, memPool->device, true);
}

/* Frees cannot be made to fail, since nothing could be done about it. A wrong one ends the test. */
static block *begin_free(void *data) {
    block *found = find(data);
    if (!found || found->data != data || found->is_freeing) abort();
    found->is_freeing = true;
    stand_in.live_objects--;
    return found;
}

cudaError_t cudaFree(void *devPtr) {
    if (!devPtr) return cudaSuccess;
    struct stand_in before = stand_in;
    stand_in.fails_at = 0;
    cudaError_t error = cudaDeviceSynchronize();
    stand_in.fails_at = before.fails_at;
    stand_in.calls = before.calls;
    forget(begin_free(devPtr));
    return error;
}

cudaError_t cudaFreeHost(void *ptr) {
    forget(begin_free(ptr));
    return cudaSuccess;
}

static void make_idle(void *payload) {
    find(*(void **)payload)->is_idle = true;
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream) {
    begin_free(devPtr);
    return stand_in_enqueue(hStream, make_idle, &devPtr, sizeof devPtr);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *memPool, const struct cudaMemPoolProps *poolProps) {
    ENTER();
    if (stand_in.has_no_pools) return stand_in_fail(cudaErrorNotSupported);
    *memPool = malloc(sizeof **memPool);
    (*memPool)->device = poolProps->location.id;
    stand_in.live_objects++;
    return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t memPool) {
    free(memPool);
    stand_in.live_objects--;
    return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
    ENTER();
    stand_in_release_idle();
    return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, enum cudaMemPoolAttr attr, void *value) {
    ENTER();
    uint64_t bytes = 0;
    for (const block *each = blocks; each < blocks + block_count; each++)
        if (each->is_pooled && each->device == memPool->device &&
            (attr == cudaMemPoolAttrReservedMemCurrent || !each->is_freeing))
            bytes += each->bytes;
    memcpy(value, &bytes, sizeof bytes);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    ENTER();
    *free_bytes = stand_in_free_bytes(stand_in_device());
    *total = STAND_IN_BUDGET_BYTES;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    ENTER();
    const block *found = find(ptr);
    attributes->type = found && found->device != PINNED ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    if (!found) attributes->type = cudaMemoryTypeUnregistered;
    attributes->device = found ? found->device : cudaInvalidDeviceId;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    cudaError_t error = cudaStreamSynchronize(NULL);
    if (error) return error;
    if (!stand_in_holds(kind == cudaMemcpyHostToDevice ? dst : src, count))
        return stand_in_fail(cudaErrorInvalidValue);
    memcpy(dst, src, count);
    return cudaSuccess;
}

typedef struct {
    void *data;
    int value;
    size_t count;
} fill;

static void run_fill(void *payload) {
    const fill *self = payload;
    if (!stand_in_holds(self->data, self->count)) abort();
    memset(self->data, self->value, self->count);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    ENTER();
    return stand_in_enqueue(stream, run_fill, &(fill){devPtr, value, count}, sizeof(fill));
}
