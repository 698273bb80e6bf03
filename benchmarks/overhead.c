/* The cost of a step without a fault, and of each kernel, as ratios to memcpy in the same run. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include <batchfit/batchfit.h>

enum { COPY_BYTES = 16 << 10, TENSORS = 16, ELEMENTS = 4096, ROUNDS = 200, CALLS = 500 };
enum { FEW_TENSORS = 1000, MANY_TENSORS = 100000 };

static _Alignas(64) float sources[TENSORS][ELEMENTS], targets[TENSORS][ELEMENTS];
static bf_tensor source_list[TENSORS], target_list[TENSORS];
static bf_job job = BF_JOB_INIT;
/* Volatile, so that the compiler cannot drop the copies. */
static void *(*volatile copy_bytes)(void *, const void *, size_t) = memcpy;

static bf_status run_slice(void *user, const bf_slice *slice) {
    return BF_OK;
}

static bf_status update(void *user) {
    return BF_OK;
}

static bf_status copy_16_kib(bf_tuner *tuner) {
    return copy_bytes(targets, sources, COPY_BYTES) ? BF_OK : BF_FAILED;
}

static bf_status copy_all(bf_tuner *tuner) {
    return copy_bytes(targets, sources, sizeof sources) ? BF_OK : BF_FAILED;
}

static bf_status step(bf_tuner *tuner) {
    return bf_step(tuner, &job, NULL);
}

static bf_status accumulate(bf_tuner *tuner) {
    return bf_tensors_accumulate(target_list, source_list, TENSORS, 1, 0.5);
}

static bf_status norm(bf_tuner *tuner) {
    double value;
    return bf_tensors_norm(source_list, TENSORS, &value);
}

static bf_status check_finite(bf_tuner *tuner) {
    bool finite;
    return bf_tensors_finite(source_list, TENSORS, &finite);
}

static double nanoseconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

typedef bf_status (*operation)(bf_tuner *tuner);

/* Alternates the two and keeps the best round of each, so that noise hits both alike. */
static bool compare(const char *label, const char *policy, operation measured, operation baseline) {
    bf_config config = BF_CONFIG_INIT;
    config.policy = policy;
    bf_tuner *tuner;
    bf_status status = bf_tuner_create(&config, &tuner, NULL);
    operation sides[2] = {measured, baseline};
    double best[2] = {INFINITY, INFINITY};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        double start = nanoseconds();
        for (int i = 0; i < CALLS && status == BF_OK; i++) status = sides[round % 2](tuner);
        best[round % 2] = fmin(best[round % 2], (nanoseconds() - start) / CALLS);
    }
    bf_tuner_destroy(tuner);
    if (status == BF_OK)
        printf("| %-32s | %7.0f | %9.0f | %5.2f |\n", label, best[0], best[1], best[0] / best[1]);
    else
        fprintf(stderr, "%s: %s\n", label, bf_status_text(status));
    return status == BF_OK;
}

/* The best of a few rounds, in nanoseconds for each tensor. NaN if a call fails. */
static double time_registering(int tensors) {
    static float gradients[MANY_TENSORS];
    double best = INFINITY;
    for (int round = 0; round < 5; round++) {
        bf_tuner *tuner;
        bf_status status = bf_tuner_create(NULL, &tuner, NULL);
        double start = nanoseconds();
        for (int i = 0; i < tensors && status == BF_OK; i++)
            status = bf_tuner_register(tuner, BF_GRADIENT,
                                       (bf_tensor){&gradients[i], 1, BF_FLOAT32}, NULL);
        best = fmin(best, (nanoseconds() - start) / tensors);
        bf_tuner_destroy(tuner);
        if (status != BF_OK) return NAN;
    }
    return best;
}

int main(void) {
    for (int i = 0; i < TENSORS; i++) {
        for (int j = 0; j < ELEMENTS; j++) sources[i][j] = (float)(i + j);
        source_list[i] = (bf_tensor){sources[i], ELEMENTS, BF_FLOAT32};
        target_list[i] = (bf_tensor){targets[i], ELEMENTS, BF_FLOAT32};
    }
    job.samples = 256;
    job.run_slice = run_slice;
    job.update = update;
    printf("| operation (bytes of the memcpy)  |      ns | memcpy ns | ratio |\n"
           "|----------------------------------|---------|-----------|-------|\n");
    bool ran = compare("step (16 KiB)", NULL, step, copy_16_kib) &&
               compare("step with two Lua hooks (16 KiB)", "shared_card", step, copy_16_kib) &&
               compare("accumulate (256 KiB)", NULL, accumulate, copy_all) &&
               compare("norm (256 KiB)", NULL, norm, copy_all) &&
               compare("finite check (256 KiB)", NULL, check_finite, copy_all);
    double many = time_registering(MANY_TENSORS);
    printf("registering one of %d tensors: %.0f ns, %.2f times as long as one of %d\n",
           MANY_TENSORS, many, many / time_registering(FEW_TENSORS), FEW_TENSORS);
    return ran && !isnan(many) ? 0 : 1;
}
