/* On a GPU: the kernels' bandwidth beside a device-to-device copy, and a step beside the bare loop.
 * Fails if accumulate is under 90% of the copy, or the step over 1.01 times the loop. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <batchfit/cuda.h>

enum { MAX_TENSORS = 161, ROUNDS = 15, CALLS = 10, PASSES_PER_STEP = 100 };

static bf_tensor gradients[MAX_TENSORS], weights[MAX_TENSORS];
static size_t tensor_count, total_bytes;
static char *memory; /* the gradients, then the weights */
static const bf_backend *backend;
static bf_tuner *tuner;

static void require(bf_status status) {
    if (status == BF_OK) return;
    fprintf(stderr, "gpu_speed: %s\n", bf_status_text(status));
    exit(1);
}

static void add_tensor(int64_t elements) {
    gradients[tensor_count++] = (bf_tensor){NULL, elements, BF_FLOAT32};
    total_bytes += (size_t)elements * sizeof(float);
}

/* A convolution, and its BatchNorm's scale and shift. */
static void add_layer(int64_t inputs, int64_t outputs, int64_t side) {
    add_tensor(inputs * outputs * side * side);
    add_tensor(outputs);
    add_tensor(outputs);
}

/* ResNet-50 has 161 tensors and 25,557,032 parameters. */
static void lay_out_resnet_50(void) {
    static const int stage_blocks[] = {3, 4, 6, 3};
    int64_t inputs = 64;
    add_layer(3, inputs, 7);
    for (int stage = 0; stage < 4; stage++) {
        int64_t width = INT64_C(64) << stage;
        add_layer(inputs, 4 * width, 1);
        for (int block = 0; block < stage_blocks[stage]; block++, inputs = 4 * width) {
            add_layer(inputs, width, 1);
            add_layer(width, width, 3);
            add_layer(width, 4 * width, 1);
        }
    }
    add_tensor(inputs * 1000);
    add_tensor(1000);
}

static void place_tensors(void) {
    void *block;
    require(bf_cuda_status(cudaMalloc(&block, 2 * total_bytes)));
    require(bf_cuda_status(cudaMemset(block, 0x3C, 2 * total_bytes)));
    char *next = memory = block;
    for (size_t i = 0; i < tensor_count; next += (size_t)gradients[i++].elements * sizeof(float)) {
        weights[i] = gradients[i];
        gradients[i].data = next;
        weights[i].data = next + total_bytes;
        require(bf_tuner_register(tuner, BF_GRADIENT, gradients[i], NULL));
    }
}

/* BatchNorm's running means and variances, which are saved in every step. */
static void register_statistics(void) {
    for (size_t i = 0; i + 2 < tensor_count; i++)
        if (i % 3 != 0) require(bf_tuner_register(tuner, BF_STATE, weights[i], NULL));
}

static bf_status device_copy(void) {
    return bf_cuda_status(
        cudaMemcpyAsync(memory, memory + total_bytes, total_bytes, cudaMemcpyDeviceToDevice, NULL));
}

static bf_status zero(void) {
    return backend->zero(backend->context, gradients, tensor_count);
}

static bf_status copy(void) {
    return backend->copy(backend->context, gradients, weights, tensor_count);
}

static bf_status accumulate(void) {
    return backend->accumulate(backend->context, gradients, weights, tensor_count, 1, 0.5);
}

static bf_status norm(void) {
    double value;
    return backend->norm(backend->context, gradients, tensor_count, &value);
}

/* Stands for forward and backward: each pass moves 300 MB. */
static bf_status run_slice(void *user, const bf_slice *slice) {
    for (int i = 0; i < PASSES_PER_STEP; i++) require(accumulate());
    return BF_OK;
}

static bf_status bare_step(void) {
    require(zero());
    return run_slice(NULL, NULL);
}

static bf_status tuned_step(void) {
    bf_job job = BF_JOB_INIT;
    job.samples = 256;
    job.run_slice = run_slice;
    return bf_step(tuner, &job, NULL);
}

static double time_ms(bf_status (*operation)(void)) {
    static cudaEvent_t marks[2];
    for (int i = 0; i < 2; i++)
        if (!marks[i]) require(bf_cuda_status(cudaEventCreate(&marks[i])));
    require(operation());
    require(bf_cuda_status(cudaEventRecord(marks[0], NULL)));
    for (int i = 0; i < CALLS; i++) require(operation());
    require(bf_cuda_status(cudaEventRecord(marks[1], NULL)));
    require(bf_cuda_status(cudaEventSynchronize(marks[1])));
    float elapsed;
    require(bf_cuda_status(cudaEventElapsedTime(&elapsed, marks[0], marks[1])));
    return (double)elapsed / CALLS;
}

/* Alternates the two, and keeps the best round of each. */
static void race(bf_status (*measured)(void), bf_status (*baseline)(void), double best_ms[2]) {
    best_ms[0] = best_ms[1] = INFINITY;
    for (int round = 0; round < 2 * ROUNDS; round++)
        best_ms[round % 2] = fmin(best_ms[round % 2], time_ms(round % 2 ? baseline : measured));
}

/* Bandwidth counts bytes read and written, in passes over the tensors: a copy makes two. */
static double compare_bandwidth(const char *name, bf_status (*operation)(void), int passes) {
    double ms[2];
    race(operation, device_copy, ms);
    double rates[] = {passes * (double)total_bytes / ms[0] / 1e6,
                      2 * (double)total_bytes / ms[1] / 1e6};
    printf("%-10s %5.0f GB/s, device copy %5.0f GB/s, ratio %.3f\n", name, rates[0], rates[1],
           rates[0] / rates[1]);
    return rates[0] / rates[1];
}

int main(void) {
    lay_out_resnet_50();
    printf("ResNet-50: %zu tensors, %zu parameters\n", tensor_count, total_bytes / sizeof(float));
    bf_cuda *cuda;
    bf_error error = BF_ERROR_INIT;
    if (bf_cuda_create(NULL, &cuda, &error) != BF_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    bf_config config = BF_CONFIG_INIT;
    config.backend = backend = bf_cuda_backend(cuda);
    require(bf_tuner_create(&config, &tuner, NULL));
    place_tensors();
    register_statistics();

    compare_bandwidth("zero", zero, 1);
    compare_bandwidth("copy", copy, 2);
    compare_bandwidth("norm", norm, 1);
    double bandwidth = compare_bandwidth("accumulate", accumulate, 3);
    double ms[2];
    race(tuned_step, bare_step, ms);
    printf("step %.3f ms, bare loop %.3f ms, ratio %.4f\n", ms[0], ms[1], ms[0] / ms[1]);
    return bandwidth >= 0.9 && ms[0] <= 1.01 * ms[1] ? 0 : 1;
}
