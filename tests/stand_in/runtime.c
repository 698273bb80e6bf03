/* Devices, errors, streams, events and launches. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"
#include "kernels/launch.h"
#include "kernels/tensor.h"

enum { MAX_STREAMS = 16, MAX_KERNELS = 64, KERNEL_CODE_BYTES = 4096 };

typedef struct task {
    struct task *next;
    void (*run)(void *payload);
    max_align_t payload[];
} task;

struct CUstream_st {
    bool exists, is_capturing;
    int device;
    task *first, *last;
    int64_t queued, done;
};

/* A point in a stream. */
struct CUevent_st {
    struct CUstream_st *stream;
    int64_t after;
};

struct stand_in stand_in;
uint3 blockIdx, threadIdx, gridDim;

/* The first streams are the devices' legacy ones. All others are non-blocking. */
static struct {
    struct CUstream_st streams[MAX_STREAMS];
    int device;
    cudaError_t last_error, sticky_error;
    bool is_loaded[STAND_IN_DEVICES][MAX_KERNELS];
} process;

cudaError_t stand_in_fail(cudaError_t error) {
    if (error == cudaErrorIllegalAddress) process.sticky_error = error;
    return process.last_error = error;
}

cudaError_t stand_in_enter(void) {
    if (stand_in.has_no_driver) return cudaErrorInsufficientDriver;
    if (process.sticky_error) return stand_in_fail(process.sticky_error);
    return ++stand_in.calls == stand_in.fails_at ? stand_in_fail(stand_in.failure) : cudaSuccess;
}

int stand_in_device(void) {
    return process.device;
}

static struct CUstream_st *resolve(cudaStream_t stream) {
    if (stream && stream != cudaStreamLegacy) return stream;
    process.streams[process.device].device = process.device;
    return &process.streams[process.device];
}

/* After a fault nothing more runs. */
static void run_until(struct CUstream_st *stream, int64_t count) {
    while (stream->done < count) {
        task *next = stream->first;
        stream->first = next->next;
        stream->done++;
        if (!process.sticky_error) next->run(next->payload);
        free(next);
    }
}

static cudaError_t synchronise(struct CUstream_st *first, int count) {
    stand_in.synchronisations++;
    for (int i = 0; i < count; i++)
        if (first[i].is_capturing) return stand_in_fail(cudaErrorStreamCaptureUnsupported);
    for (int i = 0; i < count; i++) run_until(&first[i], first[i].queued);
    stand_in_release_idle();
    return process.sticky_error ? stand_in_fail(process.sticky_error) : cudaSuccess;
}

void stand_in_catch_up(void) {
    run_until(resolve(NULL), resolve(NULL)->queued);
}

void stand_in_reset(void) {
    process.sticky_error = cudaErrorUnknown;
    for (int i = 0; i < MAX_STREAMS; i++) run_until(&process.streams[i], process.streams[i].queued);
    stand_in_reset_memory();
    memset(&process, 0, sizeof process);
    memset(&stand_in, 0, sizeof stand_in);
}

cudaError_t stand_in_enqueue(cudaStream_t given, void (*run)(void *), const void *payload,
                             size_t bytes) {
    struct CUstream_st *stream = resolve(given);
    if (stream->device != process.device) return stand_in_fail(cudaErrorInvalidResourceHandle);
    if (stream->is_capturing) return cudaSuccess;
    task *added = malloc(sizeof *added + bytes);
    if (!added) abort();
    added->next = NULL;
    added->run = run;
    memcpy(added->payload, payload, bytes);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    if (stand_in.has_no_driver) return cudaErrorInsufficientDriver;
    cudaError_t error = process.sticky_error ? process.sticky_error : process.last_error;
    process.last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the stand-in";
}

cudaError_t cudaGetDeviceCount(int *count) {
    ENTER();
    *count = STAND_IN_DEVICES;
    return cudaSuccess;
}

/* These two only touch the calling thread's state, and so cannot be made to fail. */
cudaError_t cudaGetDevice(int *device) {
    *device = process.device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    process.device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    ENTER();
    snprintf(prop->name, sizeof prop->name, "a stand-in, not a GPU");
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    ENTER();
    *value = attr == cudaDevAttrMemoryPoolsSupported && !stand_in.has_no_pools;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    ENTER();
    return synchronise(process.streams, MAX_STREAMS);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER();
    return synchronise(resolve(stream), 1);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return resolve(stream)->first ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    ENTER();
    *pStream = &process.streams[STAND_IN_DEVICES];
    while ((*pStream)->exists) ++*pStream;
    **pStream = (struct CUstream_st){.exists = true, .device = process.device};
    return cudaSuccess;
}

bool stand_in_is_capturing(void) {
    for (int i = 0; i < MAX_STREAMS; i++)
        if (process.streams[i].is_capturing) return true;
    return false;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    stream->is_capturing = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    stream->is_capturing = false;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  enum cudaStreamCaptureStatus *pCaptureStatus) {
    ENTER();
    *pCaptureStatus =
        resolve(stream)->is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    ENTER();
    *event = calloc(1, sizeof **event);
    stand_in.live_objects++;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    stand_in.live_objects--;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER();
    *event = (struct CUevent_st){resolve(stream), resolve(stream)->queued};
    return cudaSuccess;
}

static void wait_for(void *event) {
    run_until(((cudaEvent_t)event)->stream, ((cudaEvent_t)event)->after);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    ENTER();
    return stand_in_enqueue(stream, wait_for, event, sizeof *event);
}

typedef struct {
    const bf_kernel *kernel;
    unsigned blocks, threads;
    bf_launch parameters;
} launch;

static void run_kernel(void *payload) {
    const launch *self = payload;
    const bf_launch *given = &self->parameters;
    for (int i = 0; i < given->tensors && !stand_in.last_blocks_only; i++) {
        size_t elements = (size_t)given->elements[i];
        if (stand_in_holds(given->targets[i],
                           elements * bf_type_bytes(self->kernel->target_type)) &&
            stand_in_holds(given->sources[i], elements * bf_type_bytes(self->kernel->source_type)))
            continue;
        process.sticky_error = cudaErrorIllegalAddress;
        return;
    }
    void (*function)(const bf_launch *);
    memcpy(&function, &self->kernel->function, sizeof function);
    gridDim.x = self->blocks;
    unsigned skipped = stand_in.last_blocks_only ? self->blocks - stand_in.last_blocks_only : 0;
    for (blockIdx.x = skipped; blockIdx.x < self->blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < self->threads; threadIdx.x++) function(given);
}

/* A kernel loads on first use, and that takes device memory. */
static cudaError_t load(const void *function, const bf_kernel **kernel) {
    size_t index = 0;
    while ((*kernel = bf_kernel_at(index))->function != function) index++;
    bool *is_loaded = &process.is_loaded[process.device][index];
    *is_loaded = *is_loaded || stand_in_spend(KERNEL_CODE_BYTES);
    return *is_loaded ? cudaSuccess : stand_in_fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func) {
    ENTER();
    const bf_kernel *kernel;
    return load(func, &kernel);
}

cudaError_t cudaLaunchKernel(const void *func, dim3 grid, dim3 block, void **args, size_t sharedMem,
                             cudaStream_t stream) {
    ENTER();
    if (grid.x == 0 || grid.x > INT32_MAX) return stand_in_fail(cudaErrorInvalidConfiguration);
    launch queued = {NULL, grid.x, block.x, *(bf_launch *)args[0]};
    cudaError_t error = load(func, &queued.kernel);
    stand_in.launches++;
    return error ? error : stand_in_enqueue(stream, run_kernel, &queued, sizeof queued);
}
