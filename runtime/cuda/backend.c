/* Makes the back end of <batchfit/cuda.h> from its parts. */
#include <stdlib.h>

#include "core/error.h"
#include "errors.h"
#include "kernels/launch.h"
#include "launches.h"
#include "memory.h"
#include "visit.h"

static bf_status admit_step(void *context, bf_error *error) {
    bf_visit visit = bf_visit_begin(context, false);
    bf_visit_refuse_capture(&visit);
    bf_status status = bf_visit_end(&visit);
    if (visit.error == cudaErrorStreamCaptureUnsupported)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "a stream is being captured into a graph, where a fault cannot be rolled "
                       "back; end the capture, and launch the graph from inside a slice");
    if (status == BF_OK) return BF_OK;
    return BF_FAIL(error, status, "the step did not start: %s", cudaGetErrorString(visit.error));
}

/* A sticky error comes back from every synchronisation, so clearing cannot hide it. */
static bf_status recover(void *context) {
    const bf_cuda *cuda = context;
    (void)cudaGetLastError();
    bf_visit visit = bf_visit_begin(cuda, false);
    bf_visit_refuse_capture(&visit);
    for (size_t i = 0; i < cuda->stream_count; i++)
        BF_VISIT_CALL(visit, cudaStreamSynchronize(cuda->streams[i]));
    return bf_visit_end(&visit) == BF_OK ? BF_OK : BF_DEVICE_LOST;
}

static cudaError_t create_memory_pool(bf_cuda *cuda) {
    int supported = 0;
    cudaError_t error =
        cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, cuda->device);
    if (error != cudaSuccess || !supported) return error;
    struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = cuda->device}};
    cudaMemPool_t created;
    error = cudaMemPoolCreate(&created, &properties);
    if (error == cudaSuccess) cuda->memory_pool = created;
    return error;
}

/* A failed call may leave anything in its output, so each result is kept only after success. */
static bf_status set_up(bf_cuda *cuda, bool plain_malloc, bf_error *error) {
    bf_visit visit = bf_visit_begin(cuda, false);
    bf_visit_refuse_capture(&visit);
    /* Kernels load on first use, which takes memory. Asking about one loads it now. */
    struct cudaFuncAttributes attributes;
    for (size_t i = 0; bf_kernel_at(i); i++)
        BF_VISIT_CALL(visit, cudaFuncGetAttributes(&attributes, bf_kernel_at(i)->function));
    if (!plain_malloc) BF_VISIT_CALL(visit, create_memory_pool(cuda));
    cudaEvent_t event = NULL;
    if (cuda->stream_count > 1 &&
        !BF_VISIT_CALL(visit, cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
        cuda->event = event;
    void *block = NULL;
    if (!BF_VISIT_CALL(visit, cudaMalloc(&block, BF_PARTIAL_SUMS * sizeof(double))))
        cuda->partial_sums = block;
    if (!BF_VISIT_CALL(visit,
                       cudaHostAlloc(&block, BF_FOLDED_SUMS * sizeof(double), cudaHostAllocMapped)))
        cuda->folded_sums = block;
    bf_status status = bf_visit_end(&visit);
    if (status == BF_OK) return BF_OK;
    bool lacks_room = status == BF_OUT_OF_MEMORY || visit.error == cudaErrorDevicesUnavailable;
    return BF_FAIL(error, lacks_room ? BF_OUT_OF_MEMORY : status, "cannot use CUDA device %d: %s%s",
                   cuda->device, cudaGetErrorString(visit.error),
                   lacks_room ? "; another process may hold it, and no smaller slice can help"
                              : "");
}

static bf_spill spill_of(const bf_cuda_config *config) {
    bf_spill spill = BF_IS_WHOLE(bf_cuda_config, config, unused) ? config->spill : BF_SPILL_AUTO;
#ifdef _WIN32
    if (spill == BF_SPILL_AUTO) return BF_SPILL_FAULT;
#endif
    return spill;
}

static bf_status check_config(const bf_cuda_config *config, bf_error *error) {
    if (config->struct_size < offsetof(bf_cuda_config, spill))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the config from BF_CUDA_CONFIG_INIT");
    if (config->stream_count > BF_MAX_STREAMS || (config->stream_count > 0 && !config->streams))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "config.streams must list up to %d streams",
                       BF_MAX_STREAMS);
    if ((unsigned)spill_of(config) > BF_SPILL_ALLOW)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "config.spill must be a bf_spill");
    int devices = 0;
    cudaError_t counted = cudaGetDeviceCount(&devices);
    if (bf_cuda_absorb(counted) != BF_OK || devices == 0)
        return BF_FAIL(error, BF_DEVICE_LOST, "no CUDA device: %s",
                       counted == cudaErrorInsufficientDriver
                           ? "the NVIDIA driver is missing, or too old for this CUDA version"
                           : cudaGetErrorString(counted ? counted : cudaErrorNoDevice));
    if (config->device < 0 || config->device >= devices)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "config.device must be from 0 to %d, not %d",
                       devices - 1, config->device);
    return BF_OK;
}

bf_status bf_cuda_create(const bf_cuda_config *config, bf_cuda **created, bf_error *error) {
    static const bf_cuda_config defaults = BF_CUDA_CONFIG_INIT;
    if (!created) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the place for the device is NULL");
    *created = NULL;
    if (!config) config = &defaults;
    bf_status status = check_config(config, error);
    if (status != BF_OK) return status;
    bf_cuda *cuda = calloc(1, sizeof *cuda);
    if (!cuda) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for a CUDA back end");
    cuda->device = config->device;
    cuda->refuses_spill = spill_of(config) == BF_SPILL_FAULT;
    cuda->streams[0] = cudaStreamLegacy;
    cuda->stream_count = config->stream_count > 0 ? config->stream_count : 1;
    for (size_t i = 0; i < config->stream_count; i++) cuda->streams[i] = config->streams[i];
    cuda->backend = (bf_backend){.struct_size = sizeof(bf_backend),
                                 .context = cuda,
                                 .admit_step = admit_step,
                                 .recover = recover,
                                 .confirm_work = bf_cuda_refuse_capture};
    bf_cuda_add_memory(&cuda->backend);
    bf_cuda_add_kernels(&cuda->backend);
    status = set_up(cuda, config->plain_malloc, error);
    if (status == BF_OK)
        *created = cuda;
    else
        bf_cuda_destroy(cuda);
    return status;
}

void bf_cuda_destroy(bf_cuda *cuda) {
    if (!cuda) return;
    bf_visit visit = bf_visit_begin(cuda, false);
    if (cuda->partial_sums) bf_cuda_absorb(cudaFree(cuda->partial_sums));
    if (cuda->folded_sums) bf_cuda_absorb(cudaFreeHost(cuda->folded_sums));
    if (cuda->event) bf_cuda_absorb(cudaEventDestroy(cuda->event));
    if (cuda->memory_pool) bf_cuda_absorb(cudaMemPoolDestroy(cuda->memory_pool));
    bf_visit_end(&visit);
    free(cuda);
}

const bf_backend *bf_cuda_backend(const bf_cuda *cuda) {
    return cuda ? &cuda->backend : NULL;
}
