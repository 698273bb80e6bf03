/* What expandable segments call of the CUDA driver: reserving addresses, and mapping memory there.
 */
#include "budget.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>
#include <sys/mman.h>

enum { GRANULE_BYTES = 2 << 20 };

static void *pointer_to(CUdeviceptr address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static CUresult reserve(CUdeviceptr *address, size_t bytes) {
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *address = (CUdeviceptr)range;
    return range == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

static CUresult free_addresses(CUdeviceptr address, size_t bytes) {
    return munmap(pointer_to(address), bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* A handle is its own size. */
static CUresult create(CUmemGenericAllocationHandle *handle, size_t bytes) {
    *handle = bytes;
    return card_take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult release(CUmemGenericAllocationHandle handle) {
    card_budget.used_bytes -= handle;
    return CUDA_SUCCESS;
}

static CUresult remap(CUdeviceptr address, size_t bytes, int access) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    void *range = mmap(pointer_to(address), bytes, access, flags, -1, 0);
    return range == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

static CUresult map(CUdeviceptr address, size_t bytes) {
    return remap(address, bytes, PROT_READ | PROT_WRITE);
}

static CUresult unmap(CUdeviceptr address, size_t bytes) {
    return remap(address, bytes, PROT_NONE);
}

static CUresult read_granularity(size_t *bytes) {
    *bytes = GRANULE_BYTES;
    return CUDA_SUCCESS;
}

static CUresult answer_zero(int *value) {
    *value = 0;
    return CUDA_SUCCESS;
}

static CUresult do_nothing(void) {
    return CUDA_SUCCESS;
}

/* Each ignores the arguments after its own, which the platform's calling convention allows. */
static const struct {
    const char *name;
    void *function;
} CALLS[] = {
    {"cuMemAddressReserve", reserve},
    {"cuMemAddressFree", free_addresses},
    {"cuMemCreate", create},
    {"cuMemRelease", release},
    {"cuMemMap", map},
    {"cuMemUnmap", unmap},
    {"cuMemGetAllocationGranularity", read_granularity},
    {"cuDeviceGet", answer_zero},
    {"cuDeviceGetAttribute", answer_zero},
};

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned int cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus) {
    (void)cudaVersion, (void)flags;
    *funcPtr = do_nothing;
    for (size_t i = 0; i < sizeof CALLS / sizeof *CALLS; i++)
        if (strcmp(CALLS[i].name, symbol) == 0) *funcPtr = CALLS[i].function;
    *driverStatus = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
