#include <math.h>
#include <string.h>

#include "cases.h"
#include "examples/fashion_mnist/network.h"
#include "examples/random.h"
#include "scene.h"

enum { SAMPLES = 4 };

static sample batch[SAMPLES];
static int64_t batch_samples = SAMPLES;
static double loss;
static int workspace_level; /* in the latest slice */

typedef struct {
    network *net;
    bf_tuner *tuner;
} trainer;

static bf_status run_slice(void *user, const bf_slice *slice) {
    network *net = user;
    if (net->remedies[SMALL_WORKSPACE].name) workspace_level = slice->remedies[SMALL_WORKSPACE];
    return net->backward(net, batch, slice, &loss);
}

static bf_status update(void *user) {
    return network_update(user, 0.001F);
}

static trainer open_trainer(network_maker create) {
    uint64_t random = 1;
    for (int s = 0; s < SAMPLES; s++) {
        for (int p = 0; p < IMAGE_PIXELS; p++) batch[s].pixels[p] = (uint8_t)random_bits(&random);
        batch[s].label = (uint8_t)s;
    }
    trainer opened;
    bf_error error = BF_ERROR_INIT;
    CHECK_OK(create(&opened.net, &error));
    bf_config config = BF_CONFIG_INIT;
    config.options = (const char *const[]){"log=quiet", "max_wait_seconds=0", NULL};
    CHECK_OK(network_create_tuner(opened.net, config, &opened.tuner, NULL));
    return opened;
}

static bf_status try_step(const trainer *self, bf_result *result) {
    bf_job job = BF_JOB_INIT;
    job.samples = batch_samples;
    job.run_slice = run_slice;
    job.update = update;
    job.user = self->net;
    *result = (bf_result)BF_RESULT_INIT;
    return bf_step(self->tuner, &job, result);
}

static bf_result next_step(const trainer *self) {
    bf_result result;
    CHECK_OK(try_step(self, &result));
    return result;
}

/* As if it were the first. */
static bf_result step(const trainer *self, int64_t max_slice) {
    char text[24];
    snprintf(text, sizeof text, "%d", (int)max_slice);
    CHECK_OK(bf_tuner_set_option(self->tuner, "max_slice", text, NULL));
    CHECK_OK(bf_tuner_forget(self->tuner, NULL));
    return next_step(self);
}

static bf_pool_stats pool_stats(const trainer *self) {
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    CHECK_OK(bf_pool_get_stats(self->net->pool, &stats));
    return stats;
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

/* A smaller workspace may do for a convolution, so not every fault brings a retry. */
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
        bf_pool_stats stats = pool_stats(&gpu);
        close_trainer(&gpu);
        close_trainer(&cpu);
        if (stats.failures == 0) break;
    }
    CHECK(retries >= 15);
}

/* ---- Remedies ---- */

/* A network whose convolutions use the algorithms of this level, whatever its tuner thinks. */
static trainer open_with_workspace(int level) {
    trainer gpu = open_trainer(gpu_network_create);
    const bf_remedy *remedy = &gpu.net->remedies[SMALL_WORKSPACE];
    CHECK_OK(remedy->apply(remedy->user, level < remedy->levels ? level : remedy->levels));
    return gpu;
}

enum { LEAST_WORKSPACE = 255 };

static void run_first_slice(const trainer *gpu, int64_t count, int recomputed_blocks) {
    const uint8_t levels[REMEDIES] = {[RECOMPUTE] = (uint8_t)recomputed_blocks};
    bf_slice slice = {.count = count, .slices = 1, .remedies = levels};
    CHECK_OK(gpu->net->backward(gpu->net, batch, &slice, &loss));
}

static size_t measure_peak(int64_t count, int workspace, int recomputed_blocks) {
    trainer gpu = open_with_workspace(workspace);
    run_first_slice(&gpu, count, recomputed_blocks);
    size_t peak_bytes = pool_stats(&gpu).peak_bytes;
    close_trainer(&gpu);
    return peak_bytes;
}

/* After a step, slice_gradient is only scratch. */
static void check_same_bits(const trainer *one, const trainer *other, bool compares_scratch) {
    static model seen[2];
    CHECK_OK(cudaMemcpy(&seen[0], one->net->state, sizeof(model), cudaMemcpyDeviceToHost));
    CHECK_OK(cudaMemcpy(&seen[1], other->net->state, sizeof(model), cudaMemcpyDeviceToHost));
    if (!compares_scratch) seen[0].slice_gradient = seen[1].slice_gradient;
    CHECK(memcmp((const char *)&seen[0], (const char *)&seen[1], sizeof(model)) == 0);
    CHECK(one->net->random == other->net->random);
    CHECK(pool_stats(one).used_bytes == sizeof(model));
}

void recomputing_gives_the_same_bits_in_less_memory(void) {
    size_t plain_bytes = measure_peak(1, LEAST_WORKSPACE, 0) - sizeof(model);
    for (int level = 1; level < BLOCKS; level++) {
        CHECK(measure_peak(1, LEAST_WORKSPACE, level) - sizeof(model) <= plain_bytes * 9 / 10);
        trainer both[] = {open_trainer(gpu_network_create), open_trainer(gpu_network_create)};
        for (int64_t count = SAMPLES; count >= 1; count /= 2) {
            run_first_slice(&both[0], count, level);
            run_first_slice(&both[1], count, 0);
            check_same_bits(&both[0], &both[1], true);
        }
        for (int i = 0; i < 2; i++) close_trainer(&both[i]);
    }
}

/* The limit leaves just room for one sample that is recomputed, so the tuner has no other way. */
void recomputing_survives_each_failed_allocation(void) {
    batch_samples = 2;
    size_t limit_bytes = measure_peak(1, LEAST_WORKSPACE, BLOCKS - 1);
    int commits = 0;
    for (int64_t nth = 1;; nth++) {
        trainer gpu = open_trainer(gpu_network_create);
        int64_t earlier_takes = pool_stats(&gpu).takes;
        bf_pool_set_limit(gpu.net->pool, limit_bytes);
        bf_pool_inject_fault(gpu.net->pool, nth, false);
        bf_result result;
        bf_status status = try_step(&gpu, &result);
        bool struck = pool_stats(&gpu).takes - earlier_takes >= nth;
        CHECK(status == BF_OK || (struck && status == BF_GAVE_UP));

        trainer plain = open_with_workspace(workspace_level);
        if (status == BF_OK) {
            CHECK(strstr(result.remedies, "recompute"));
            CHECK(step(&plain, result.slice).remedies[0] == '\0');
            commits++;
        }
        check_same_bits(&gpu, &plain, false);
        close_trainer(&gpu);
        close_trainer(&plain);
        if (!struck) break;
    }
    CHECK(commits >= 50);
}

static void check_that_remedies_go(const trainer *gpu) {
    bf_pool_set_limit(gpu->net->pool, BF_NO_LIMIT);
    for (int i = 0; i < 3; i++) next_step(gpu);
    bf_result result = next_step(gpu);
    CHECK(result.slices == 1 && result.attempts == 1 && result.remedies[0] == '\0');
}

void the_workspace_shrinks_before_slices_and_comes_back(void) {
    trainer gpu = open_trainer(gpu_network_create);
    size_t least_bytes = measure_peak(SAMPLES, LEAST_WORKSPACE, 0);
    if (measure_peak(SAMPLES, 0, 0) <= least_bytes)
        skip_case("the fastest algorithms' workspace does not raise the peak here");
    bf_pool_set_limit(gpu.net->pool, least_bytes);
    bf_result result = next_step(&gpu);
    CHECK(result.slices == 1 && strcmp(result.remedies, "small_workspace") == 0);
    trainer cpu = open_trainer(cpu_network_create);
    next_step(&cpu);
    compare(&gpu, &cpu);
    check_that_remedies_go(&gpu);
    close_trainer(&gpu);
    close_trainer(&cpu);
}

void the_network_goes_through_a_squeeze(void) {
    trainer gpu = open_trainer(gpu_network_create);
    next_step(&gpu);
    bf_pool_set_limit(gpu.net->pool, measure_peak(1, LEAST_WORKSPACE, 0) - 1);
    for (int i = 0; i < 5; i++) CHECK(strstr(next_step(&gpu).remedies, "recompute"));
    check_that_remedies_go(&gpu);
    close_trainer(&gpu);
}
