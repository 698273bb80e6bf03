#include "scene.h"

/* Two such bytes are a sample's gradient in bfloat16. It has few bits, so every sum is exact. */
enum { FILL = 0x3F };
static const float SAMPLE_GRADIENT = 0.74609375F;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        bf_status tried = (call);                                                                  \
        if (tried != BF_OK) return tried;                                                          \
    } while (0)

static bf_tensor view(float *data) {
    return (bf_tensor){data, SCENE_ELEMENTS, BF_FLOAT32};
}

static bf_status add(const scene *self, float *target, bf_tensor source, double scale) {
    bf_tensor sum = view(target);
    return self->backend->accumulate(self->backend->context, &sum, &source, 1, 1, scale);
}

static bf_status work_in(scene *self, void *block, const bf_slice *slice) {
    cudaStream_t last = self->options.streams ? self->streams[self->options.streams - 1] : NULL;
    bf_tensor filled = {block, SCENE_ELEMENTS, BF_BFLOAT16};
    TRY(bf_cuda_status(cudaMemsetAsync(block, FILL, SCENE_ELEMENTS * 2, last)));
    TRY(add(self, self->state->gradient, filled, slice->weight));
    TRY(add(self, self->state->total, filled, (double)slice->count));
    /* Spoils the sums above if it overtakes them. */
    TRY(bf_cuda_status(cudaMemsetAsync(block, 0xFF, SCENE_ELEMENTS * 2, last)));
    return self->in_slice ? self->in_slice(self, slice) : BF_OK;
}

static bf_status take(const scene *self, size_t bytes, void **block) {
    if (!self->options.own_malloc) return bf_pool_take(self->pool, bytes, block);
    bf_status status = bf_cuda_status(cudaMalloc(block, bytes));
    if (status != BF_OK) *block = NULL;
    return status;
}

static bf_status run_slice(void *user, const bf_slice *slice) {
    scene *self = user;
    void *blocks[2] = {NULL, NULL};
    bf_status status = take(self, SCENE_ELEMENTS * 2, &blocks[0]);
    if (status == BF_OK) status = work_in(self, blocks[0], slice);
    if (status == BF_OK)
        status = take(self, (size_t)slice->count * self->bytes_per_sample, &blocks[1]);
    for (int i = 0; i < 2; i++) {
        if (self->options.own_malloc)
            cudaFree(blocks[i]);
        else if (status == BF_OK)
            CHECK_OK(bf_pool_release(self->pool, blocks[i]));
    }
    return status;
}

static bf_status update(void *user) {
    scene *self = user;
    return add(self, self->state->weights, view(self->state->gradient), -1);
}

static void keep_quiet(void *user, bf_log_level level, const char *message) {}

static bf_status open_device(scene *self) {
    bf_cuda_config config = BF_CUDA_CONFIG_INIT;
    config.device = self->options.device;
    config.plain_malloc = self->options.plain_malloc;
    config.streams = self->streams;
    config.stream_count = (size_t)self->options.streams;
    for (int i = 0; i < self->options.streams; i++)
        TRY(bf_cuda_status(cudaStreamCreateWithFlags(&self->streams[i], cudaStreamNonBlocking)));
    TRY(bf_cuda_create(&config, &self->cuda, &self->error));
    self->backend = bf_cuda_backend(self->cuda);
    return bf_pool_create(self->backend, &self->pool, &self->error);
}

bf_status scene_open(scene *self, scene_options options) {
    *self = (scene){.options = options,
                    .bytes_per_sample = 8,
                    .result = BF_RESULT_INIT,
                    .error = BF_ERROR_INIT};
    TRY(open_device(self));
    bf_config config = BF_CONFIG_INIT;
    config.pool = self->pool;
    config.options = (const char *const[]){"max_wait_seconds=0", NULL};
    config.log = keep_quiet;
    TRY(bf_tuner_create(&config, &self->tuner, &self->error));
    bf_tensor all = {NULL, sizeof(scene_state), BF_BYTES};
    TRY(bf_pool_take(self->pool, sizeof(scene_state), &all.data));
    self->state = all.data;
    TRY(self->backend->zero(self->backend->context, &all, 1));
    TRY(bf_tuner_register(self->tuner, BF_GRADIENT, view(self->state->gradient), &self->error));
    TRY(bf_tuner_register(self->tuner, BF_STATE, view(self->state->total), &self->error));
    return bf_tuner_register(self->tuner, BF_PARAMETER, view(self->state->weights), &self->error);
}

void scene_close(scene *self) {
    bf_tuner_destroy(self->tuner);
    bf_pool_destroy(self->pool);
    bf_cuda_destroy(self->cuda);
}

bf_status scene_step(scene *self) {
    bf_job job = BF_JOB_INIT;
    job.samples = SCENE_SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.user = self;
    bf_status status = bf_step(self->tuner, &job, &self->result);
    self->commits += status == BF_OK;
    return status;
}

void scene_check(const scene *self) {
    static scene_state seen;
    CHECK_OK(cudaGetLastError());
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(cudaMemcpy(&seen, self->state, sizeof seen, cudaMemcpyDeviceToHost));
    for (int i = 0; i < SCENE_ELEMENTS; i++) {
        CHECK(seen.total[i] == SAMPLE_GRADIENT * SCENE_SAMPLES * (float)self->commits);
        CHECK(seen.weights[i] == -SAMPLE_GRADIENT * (float)self->commits);
    }
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    CHECK_OK(bf_pool_get_stats(self->pool, &stats));
    CHECK(stats.used_bytes == sizeof seen);
}

size_t device_free_bytes(void) {
    size_t free_bytes;
    size_t total_bytes;
    CHECK_OK(cudaMemGetInfo(&free_bytes, &total_bytes));
    return free_bytes;
}
