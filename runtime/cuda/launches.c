#include "launches.h"

#include <math.h>

#include "kernels/launch.h"
#include "kernels/tensor.h"
#include "visit.h"

enum { MAX_BLOCKS = 1 << 30 };

/* An operation with one operand has its targets as sources too. */
typedef struct {
    bf_operation operation;
    const bf_tensor *targets, *sources;
    size_t count;
    double keep, scale;
} work;

static int64_t count_chunks(const bf_tensor *target) {
    size_t bytes = (uintptr_t)target->data % BF_PACKET_BYTES + bf_tensor_bytes(target);
    return (int64_t)((bytes + BF_CHUNK_BYTES - 1) / BF_CHUNK_BYTES);
}

static void send(bf_visit *visit, const bf_kernel *kernel, bf_launch *launch) {
    int64_t blocks = launch->first_chunk[launch->tensors];
    bool sums = kernel->operation == BF_SUM_SQUARES || kernel->operation == BF_SUM_NOT_FINITE;
    int64_t most_blocks = sums ? BF_SUM_BLOCKS : MAX_BLOCKS;
    if (kernel->operation == BF_FOLD) blocks = BF_FOLD_BLOCKS;
    if (blocks == 0) return;
    dim3 grid = {(unsigned)(blocks < most_blocks ? blocks : most_blocks), 1, 1};
    dim3 block = {BF_THREADS, 1, 1};
    void *arguments[] = {launch};
    BF_VISIT_CALL(*visit, cudaLaunchKernel(kernel->function, grid, block, arguments, 0,
                                           visit->cuda->streams[0]));
    launch->tensors = 0;
}

/* Runs the kernel on those tensors that are of its types. */
static void run_kernel(bf_visit *visit, const bf_kernel *kernel, const work *all,
                       bf_launch *launch) {
    for (size_t i = 0; i < all->count; i++) {
        const bf_tensor *target = &all->targets[i];
        if (target->type != kernel->target_type || all->sources[i].type != kernel->source_type ||
            target->elements == 0)
            continue;
        int slot = launch->tensors++;
        launch->targets[slot] = target->data;
        launch->sources[slot] = all->sources[i].data;
        launch->elements[slot] = target->elements;
        launch->first_chunk[slot + 1] = launch->first_chunk[slot] + count_chunks(target);
        if (launch->tensors == BF_LAUNCH_TENSORS) send(visit, kernel, launch);
    }
    send(visit, kernel, launch);
}

static void run(bf_visit *visit, const work *all) {
    bf_launch launch = {.keep = all->keep,
                        .scale = all->scale,
                        .partial_sums = visit->cuda->partial_sums,
                        .folded_sums = visit->cuda->folded_sums};
    const bf_kernel *kernel;
    for (size_t i = 0; (kernel = bf_kernel_at(i)); i++)
        if (kernel->operation == all->operation) run_kernel(visit, kernel, all, &launch);
}

static bf_status write_tensors(const bf_cuda *cuda, work all) {
    bf_visit visit = bf_visit_begin(cuda, true);
    run(&visit, &all);
    return bf_visit_end(&visit);
}

static bf_status sum_tensors(const bf_cuda *cuda, bf_operation operation, const bf_tensor *tensors,
                             size_t count, double *sum) {
    if (!bf_all_tensors(bf_tensor_is_numeric, tensors, count)) return BF_INVALID_ARGUMENT;
    bf_tensor partial_sums = {cuda->partial_sums, BF_PARTIAL_SUMS, BF_FLOAT64};
    bf_visit visit = bf_visit_begin(cuda, true);
    run(&visit, &(work){BF_ZERO, &partial_sums, &partial_sums, 1, 0, 0});
    run(&visit, &(work){operation, tensors, tensors, count, 0, 0});
    run(&visit, &(work){.operation = BF_FOLD});
    BF_VISIT_CALL(visit, cudaStreamSynchronize(cuda->streams[0]));
    *sum = 0;
    for (int i = 0; visit.error == cudaSuccess && i < BF_FOLDED_SUMS; i++)
        *sum += cuda->folded_sums[i];
    return bf_visit_end(&visit);
}

static bf_status zero(void *context, const bf_tensor *tensors, size_t count) {
    if (!bf_all_tensors(bf_tensor_is_valid, tensors, count)) return BF_INVALID_ARGUMENT;
    return write_tensors(context, (work){BF_ZERO, tensors, tensors, count, 0, 0});
}

static bf_status copy(void *context, const bf_tensor *targets, const bf_tensor *sources,
                      size_t count) {
    if (!bf_all_pairs(bf_can_copy, targets, sources, count)) return BF_INVALID_ARGUMENT;
    return write_tensors(context, (work){BF_COPY, targets, sources, count, 0, 0});
}

static bf_status accumulate(void *context, const bf_tensor *targets, const bf_tensor *sources,
                            size_t count, double keep, double scale) {
    if (!bf_all_pairs(bf_can_accumulate, targets, sources, count)) return BF_INVALID_ARGUMENT;
    return write_tensors(context, (work){BF_ACCUMULATE, targets, sources, count, keep, scale});
}

static bf_status measure_norm(void *context, const bf_tensor *tensors, size_t count, double *norm) {
    double sum;
    if (!norm) return BF_INVALID_ARGUMENT;
    bf_status status = sum_tensors(context, BF_SUM_SQUARES, tensors, count, &sum);
    if (status == BF_OK) *norm = sqrt(sum);
    return status;
}

static bf_status check_finite(void *context, const bf_tensor *tensors, size_t count, bool *finite) {
    double sum;
    if (!finite) return BF_INVALID_ARGUMENT;
    bf_status status = sum_tensors(context, BF_SUM_NOT_FINITE, tensors, count, &sum);
    if (status == BF_OK) *finite = sum == 0;
    return status;
}

void bf_cuda_add_kernels(bf_backend *backend) {
    backend->zero = zero;
    backend->copy = copy;
    backend->accumulate = accumulate;
    backend->norm = measure_norm;
    backend->finite = check_finite;
}
