/* The trainer's network, which has BatchNorm and dropout. */
#include "examples/fashion_mnist/network.h"
#include "support/testing.h"

enum { SAMPLES = 6 };

static sample batch[SAMPLES];
static network net, plain;
static double loss;

static bf_status run_slice(void *user, const bf_slice *slice) {
    return network_backward(user, batch, slice, &loss);
}

static bf_status update(void *user) {
    network_update(user, 0.1F);
    return BF_OK;
}

static bf_pool *start(void) {
    uint64_t random = 1;
    for (int s = 0; s < SAMPLES; s++) {
        for (int p = 0; p < IMAGE_PIXELS; p++) batch[s].pixels[p] = (uint8_t)random_bits(&random);
        batch[s].label = (uint8_t)s;
    }
    bf_pool *pool;
    assert_ok(bf_pool_create(NULL, &pool, NULL));
    network_init(&net, pool, 1);
    plain = net;
    return pool;
}

static void plain_step(int64_t slices) {
    float *sum = (float *)&plain.gradient;
    const float *term = (const float *)&plain.slice_gradient;
    bf_slice slice = {.slices = slices, .count = SAMPLES / slices};
    for (; slice.first < SAMPLES; slice.first += slice.count) {
        assert_ok(run_slice(&plain, &slice));
        for (int i = 0; i < PARAMETER_COUNT; i++) sum[i] += (float)(1.0 / (double)slices) * term[i];
    }
    update(&plain);
}

/* Gives the number of faults, which is 0 once `nth` is past the step's last allocation. */
static int64_t step_with_fault(int64_t nth, bool for_good) {
    bf_config config = BF_CONFIG_INIT;
    config.pool = start();
    config.options = OPTIONS("max_slice=3", "max_wait_seconds=0", "on_exhausted=skip", "log=quiet");
    bf_tuner *tuner;
    assert_ok(bf_tuner_create(&config, &tuner, NULL));
    assert_ok(network_register(&net, tuner, NULL));
    bf_job job = BF_JOB_INIT;
    job.samples = SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.user = &net;
    bf_result result = BF_RESULT_INIT;
    bf_pool_inject_fault(config.pool, nth, for_good);
    bf_status status = bf_step(tuner, &job, &result);
    bf_pool_inject_fault(config.pool, 0, false);

    int64_t faults = tuner_stats(tuner, NULL).faults;
    assert_int_equal(status, for_good && faults ? BF_SKIPPED : BF_OK);
    if (status == BF_OK) plain_step(result.slices);
    plain.slice_gradient = net.slice_gradient;
    assert_memory_equal(&net, &plain, sizeof net);
    assert_int_equal(pool_stats(config.pool).used_bytes, 0);
    bf_tuner_destroy(tuner);
    bf_pool_destroy(config.pool);
    return faults;
}

TEST(failed_attempts_leave_no_trace_in_the_network) {
    for (int for_good = 0; for_good < 2; for_good++) {
        int64_t nth = 1;
        while (step_with_fault(nth, for_good) > 0) nth++;
        assert_true(nth > 20);
    }
}

/* The loss after a move along one tensor's gradient, with the same dropout. */
static double loss_along(size_t first, size_t count, double distance) {
    static network moved;
    moved = plain;
    for (size_t i = first; i < first + count; i++)
        ((float *)&moved.weights)[i] += (float)distance * ((float *)&net.slice_gradient)[i];
    assert_ok(run_slice(&moved, &(bf_slice){.count = SAMPLES, .slices = 1}));
    return loss;
}

#define PART(field)                                                                                \
    { offsetof(parameters, field) / sizeof(float), sizeof net.weights.field / sizeof(float) }

TEST(the_gradient_of_each_layer_is_the_slope_of_the_loss) {
    bf_pool *pool = start();
    assert_ok(run_slice(&net, &(bf_slice){.count = SAMPLES, .slices = 1}));
    const size_t parts[][2] = {PART(filters[0]), PART(filters[1]), PART(affines[0]),
                               PART(affines[1]), PART(classifier)};
    for (size_t p = 0; p < BF_COUNT(parts); p++) {
        double norm = 0;
        for (size_t i = 0; i < parts[p][1]; i++)
            norm = hypot(norm, ((float *)&net.slice_gradient)[parts[p][0] + i]);
        double rise = loss_along(parts[p][0], parts[p][1], 1e-3 / norm) -
                      loss_along(parts[p][0], parts[p][1], -1e-3 / norm);
        assert_near(rise / 2e-3, norm, 0.02 * norm);
    }
    bf_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(failed_attempts_leave_no_trace_in_the_network),
        cmocka_unit_test(the_gradient_of_each_layer_is_the_slope_of_the_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
