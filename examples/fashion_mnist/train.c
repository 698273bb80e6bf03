/* Trains a small convolutional network on Fashion-MNIST while its memory limit falls and returns.
 * The allocations really fail; batchfit keeps every batch at 256, by slicing it, and by recomputing
 * activations when not even one sample fits. It uses a GPU if it can.
 *
 * Usage: train_fashion_mnist [folder of IDX files] */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "examples/random.h"
#include "network.h"
#include "squeeze.h"

enum { BATCH = 256, EPOCHS = 2, REPORT_EVERY = 25 };

static const char DEBIAN_FOLDER[] = "/usr/share/datasets/fashion-mnist";
static const float PEAK_LEARNING_RATE = 0.05F;

typedef struct {
    network *net;
    squeeze needs;
    const sample *batch;
    float learning_rate;
    /* Slices add to this, so it is registered: a failed attempt must not count. */
    struct {
        double loss;
        int64_t correct;
        uint8_t times_seen[BATCH];
    } tally;
    int64_t samples_due, samples_trained, steps_recomputed;
} trainer;

static bf_tuner *tuner;

/* ---- The three callbacks ---- */

static bf_status train_slice(void *user, const bf_slice *slice) {
    trainer *run = user;
    double loss;
    bf_status status = run->net->backward(run->net, run->batch, slice, &loss);
    if (status != BF_OK) return status;
    run->tally.loss += slice->weight * loss;
    for (int64_t i = 0; i < slice->count; i++) run->tally.times_seen[slice->first + i]++;
    return BF_OK;
}

static bf_status update(void *user) {
    trainer *run = user;
    return network_update(run->net, run->learning_rate);
}

static bf_status evaluate_slice(void *user, const bf_slice *slice) {
    trainer *run = user;
    int64_t correct;
    bf_status status =
        run->net->count_correct(run->net, run->batch + slice->first, slice->count, &correct);
    if (status == BF_OK) run->tally.correct += correct;
    return status;
}

/* ---- The loop ---- */

static void shuffle(dataset *data, uint64_t *random) {
    for (int64_t i = data->count - 1; i > 0; i--) {
        int64_t other = random_between(random, 0, i);
        sample swapped = data->samples[i];
        data->samples[i] = data->samples[other];
        data->samples[other] = swapped;
    }
}

static bf_status train_batch(trainer *run, int64_t samples, bf_result *result) {
    bf_job job = BF_JOB_INIT;
    job.samples = samples;
    job.run_slice = train_slice;
    job.update = update;
    job.max_grad_norm = 2;
    job.user = run;
    memset(&run->tally, 0, sizeof run->tally);
    bf_status status = bf_step(tuner, &job, result);

    /* Counted here and not taken from batchfit, since it is the check on batchfit. */
    run->samples_due += samples;
    for (int i = 0; status == BF_OK && i < BATCH; i++)
        run->samples_trained += run->tally.times_seen[i] == 1;
    run->steps_recomputed += status == BF_OK && strstr(result->remedies, "recompute");
    return status;
}

static void show_progress(const trainer *run, int64_t step, int64_t steps,
                          const bf_result *result) {
    printf("step %3" PRId64 "/%" PRId64 "  loss %.3f  batch %" PRId64 " as %" PRId64 " x %" PRId64
           "%s%s\n",
           step + 1, steps, run->tally.loss, result->samples_done, result->slices, result->slice,
           result->remedies[0] ? " with " : "", result->remedies);
}

static bf_status train(trainer *run, dataset *data, bf_result *result) {
    int64_t steps_per_epoch = (data->count + BATCH - 1) / BATCH;
    int64_t steps = EPOCHS * steps_per_epoch;
    uint64_t random = 1;
    for (int64_t step = 0; step < steps; step++) {
        int64_t first = step % steps_per_epoch * BATCH;
        if (first == 0) shuffle(data, &random);
        squeeze_follow(&run->needs, run->net->pool, step, steps);
        run->batch = data->samples + first;
        run->learning_rate = PEAK_LEARNING_RATE * (float)(steps - step) / (float)steps;

        int64_t samples = data->count - first < BATCH ? data->count - first : BATCH;
        bf_status status = train_batch(run, samples, result);
        if (status == BF_SKIPPED) continue;
        if (status != BF_OK) return status;
        if ((step + 1) % REPORT_EVERY == 0) show_progress(run, step, steps, result);
    }
    return BF_OK;
}

/* The whole test set is one batch: batchfit finds out how much of it fits. */
static bf_status evaluate(trainer *run, const dataset *data, bf_result *result) {
    bf_job job = BF_JOB_INIT;
    job.samples = data->count;
    job.run_slice = evaluate_slice;
    job.user = run;
    run->batch = data->samples;
    run->tally.correct = 0;
    return bf_map(tuner, &job, result);
}

static bool train_and_report(trainer *run, dataset *training, const dataset *test) {
    bf_result result = BF_RESULT_INIT;
    if (train(run, training, &result) != BF_OK || evaluate(run, test, &result) != BF_OK) {
        fprintf(stderr, "stopped at %s\n", result.message);
        return false;
    }
    bf_stats stats = BF_STATS_INIT;
    bf_tuner_get_stats(tuner, NULL, &stats);
    printf("%" PRId64 " steps recomputed activations, and %.0f s were spent waiting for memory\n",
           run->steps_recomputed, stats.waited_seconds);
    printf("%" PRId64 " faults recovered, %" PRId64 " samples lost, test accuracy %.4f\n",
           stats.faults_recovered, run->samples_due - run->samples_trained,
           (double)run->tally.correct / (double)test->count);
    return true;
}

/* ---- Setting up ---- */

static void show_decision(void *user, bf_log_level level, const char *message) {
    printf("   batchfit: %s\n", message);
}

static void interrupt(int signal_number) {
    bf_tuner_interrupt(tuner); /* NOLINT(bugprone-signal-handler): documented as safe here */
}

static bf_status create_network(trainer *run, network_maker create, bf_error *error) {
    TRY(squeeze_measure(&run->needs, create, error));
    return create(&run->net, error);
}

static bf_status create_on_best_device(trainer *run, bf_error *error) {
#ifdef HAS_GPU_NETWORK
    bf_status status = create_network(run, gpu_network_create, error);
    if (status != BF_DEVICE_LOST) return status;
    printf("%s\n", error->message);
#endif
    return create_network(run, cpu_network_create, error);
}

static bf_status set_up(trainer *run, bf_error *error) {
    TRY(create_on_best_device(run, error));
    bf_config config = BF_CONFIG_INIT;
    config.log = show_decision;
    TRY(network_create_tuner(run->net, config, &tuner, error));
    bf_tensor tally = {&run->tally, sizeof run->tally, BF_BYTES};
    return bf_tuner_register(tuner, BF_HOST_STATE, tally, error);
}

int main(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        fprintf(stderr, "usage: train_fashion_mnist [folder of IDX files, by default %s]\n",
                DEBIAN_FOLDER);
        return 2;
    }
    const char *folder = argc == 2 ? argv[1] : DEBIAN_FOLDER;
    setvbuf(stdout, NULL, _IOLBF, 0);

    static trainer run;
    dataset training = {NULL, 0};
    dataset test = {NULL, 0};
    bf_error error = BF_ERROR_INIT;
    bool succeeded = false;
    if (set_up(&run, &error) != BF_OK) {
        fprintf(stderr, "%s\n", error.message);
    } else if (dataset_load(folder, "train", &training) && dataset_load(folder, "t10k", &test)) {
        printf("training on %s: %" PRId64 " images, %d epochs\n", run.net->device, training.count,
               EPOCHS);
        signal(SIGINT, interrupt);
        succeeded = train_and_report(&run, &training, &test);
        signal(SIGINT, SIG_DFL);
    }
    bf_tuner_destroy(tuner);
    if (run.net) run.net->destroy(run.net);
    free(training.samples);
    free(test.samples);
    return succeeded ? 0 : 1;
}
