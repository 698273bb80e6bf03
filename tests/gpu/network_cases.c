#include <math.h>

#include "cases.h"
#include "examples/fashion_mnist/network.h"
#include "examples/random.h"
#include "scene.h"

enum { SAMPLES = 4 };

static sample batch[SAMPLES];
static double loss;

typedef struct {
    network *net;
    bf_tuner *tuner;
} trainer;

static bf_status run_slice(void *user, const bf_slice *slice) {
    network *net = user;
    return net->backward(net, batch, slice, &loss);
}

static bf_status update(void *user) {
    return network_update(user, 0.001F);
}

static trainer open_trainer(bf_status (*create)(network **, bf_error *)) {
    uint64_t random = 1;
    for (int s = 0; s < SAMPLES; s++) {
        for (int p = 0; p < IMAGE_PIXELS; p++) batch[s].pixels[p] = (uint8_t)random_bits(&random);
        batch[s].label = (uint8_t)s;
    }
    trainer opened;
    bf_error error = BF_ERROR_INIT;
    CHECK_OK(create(&opened.net, &error));
    bf_config config = BF_CONFIG_INIT;
    config.pool = opened.net->pool;
    config.options = (const char *const[]){"log=quiet", NULL};
    CHECK_OK(bf_tuner_create(&config, &opened.tuner, NULL));
    CHECK_OK(network_register(opened.net, opened.tuner, NULL));
    return opened;
}

static bf_result step(const trainer *self, int64_t max_slice) {
    char text[24];
    snprintf(text, sizeof text, "%d", (int)max_slice);
    CHECK_OK(bf_tuner_set_option(self->tuner, "max_slice", text, NULL));
    CHECK_OK(bf_tuner_forget(self->tuner, NULL));
    bf_job job = BF_JOB_INIT;
    job.samples = SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.user = self->net;
    bf_result result = BF_RESULT_INIT;
    CHECK_OK(bf_step(self->tuner, &job, &result));
    return result;
}

static void check_close(const void *actual, const void *expected, size_t bytes) {
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        error = hypot(error, ((const float *)actual)[i] - ((const float *)expected)[i]);
        norm = hypot(norm, ((const float *)expected)[i]);
    }
    /* Loose, since rounding can turn a near tie in pooling or ReLU and so reroute a gradient. */
    CHECK(norm > 0 && error <= 5e-3 * norm);
}

#define CHECK_FIELD(field) check_close(&seen.field, &cpu->net->state->field, sizeof seen.field)

static void compare(const trainer *gpu, const trainer *cpu) {
    static model seen;
    CHECK_OK(cudaMemcpy(&seen, gpu->net->state, sizeof seen, cudaMemcpyDeviceToHost));
    for (int b = 0; b < BLOCKS; b++) {
        CHECK_FIELD(gradient.filters[b]);
        CHECK_FIELD(gradient.affines[b]);
        CHECK_FIELD(running[b].mean);
        CHECK_FIELD(running[b].variance);
    }
    CHECK_FIELD(gradient.classifier);
    CHECK_FIELD(velocity);
    CHECK_FIELD(weights);
    CHECK(gpu->net->random == cpu->net->random);
}

static void close_trainer(const trainer *self) {
    bf_tuner_destroy(self->tuner);
    self->net->destroy(self->net);
}

void the_network_matches_the_cpus(void) {
    trainer both[] = {open_trainer(gpu_network_create), open_trainer(cpu_network_create)};
    double losses[2];
    int64_t correct[2];
    for (int64_t slice = SAMPLES; slice >= 1; slice /= 2) {
        for (int i = 0; i < 2; i++) {
            step(&both[i], slice);
            losses[i] = loss;
            CHECK_OK(both[i].net->count_correct(both[i].net, batch, SAMPLES, &correct[i]));
        }
        compare(&both[0], &both[1]);
        CHECK(fabs(losses[0] - losses[1]) <= 1e-3 && correct[0] == correct[1]);
    }
    for (int i = 0; i < 2; i++) close_trainer(&both[i]);
}

/* A workspace that cannot be had costs only speed, so not every fault brings a retry. */
void the_network_survives_each_failed_allocation(void) {
    int retries = 0;
    for (int64_t nth = 1;; nth++) {
        trainer gpu = open_trainer(gpu_network_create);
        trainer cpu = open_trainer(cpu_network_create);
        bf_pool_inject_fault(gpu.net->pool, nth, false);
        bf_result result = step(&gpu, SAMPLES);
        step(&cpu, result.slice);
        compare(&gpu, &cpu);
        retries += result.attempts > 1;
        bf_pool_stats stats = BF_POOL_STATS_INIT;
        CHECK_OK(bf_pool_get_stats(gpu.net->pool, &stats));
        close_trainer(&gpu);
        close_trainer(&cpu);
        if (stats.failures == 0) break;
    }
    CHECK(retries >= 15);
}

static size_t used_bytes(const trainer *self) {
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    CHECK_OK(bf_pool_get_stats(self->net->pool, &stats));
    return stats.used_bytes;
}

/* Between steps the pool holds the model and the workspace, and nothing else. */
void the_network_goes_through_a_squeeze(void) {
    trainer gpu = open_trainer(gpu_network_create);
    step(&gpu, SAMPLES);
    size_t roomy_bytes = used_bytes(&gpu);
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    CHECK_OK(bf_pool_get_stats(gpu.net->pool, &stats));
    if (roomy_bytes == sizeof(model)) skip_case("the fastest algorithms need no workspace here");

    bf_pool_set_limit(gpu.net->pool, stats.peak_bytes);
    for (int i = 0; i < 2; i++) step(&gpu, SAMPLES);
    size_t spare_bytes = (size_t)bf_pool_headroom(gpu.net->pool);
    bf_pool_set_limit(gpu.net->pool, stats.peak_bytes - spare_bytes - 1);
    CHECK(step(&gpu, SAMPLES).attempts > 1);
    CHECK(used_bytes(&gpu) < roomy_bytes);
    bf_pool_set_limit(gpu.net->pool, BF_NO_LIMIT);
    for (int i = 0; i < 3; i++) step(&gpu, SAMPLES);
    CHECK(used_bytes(&gpu) == roomy_bytes);
    close_trainer(&gpu);
}
