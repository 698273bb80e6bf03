/* The trainer's network, which has BatchNorm and dropout. */
#include "examples/fashion_mnist/network.h"
#include "support/testing.h"

enum { SAMPLES = 6 };

static sample batch[SAMPLES];
static network *net, *plain;
static double loss;

static bf_status run_slice(void *user, const bf_slice *slice) {
    return net->backward(user, batch, slice, &loss);
}

static bf_status update(void *user) {
    return network_update(user, 0.1F);
}

static void start(void) {
    uint64_t random = 1;
    for (int s = 0; s < SAMPLES; s++) {
        for (int p = 0; p < IMAGE_PIXELS; p++) batch[s].pixels[p] = (uint8_t)random_bits(&random);
        batch[s].label = (uint8_t)s;
    }
    bf_error error = BF_ERROR_INIT;
    assert_ok(cpu_network_create(&net, &error));
    assert_ok(cpu_network_create(&plain, &error));
}

static void stop(void) {
    net->destroy(net);
    plain->destroy(plain);
}

static void plain_step(int64_t slices) {
    float *sum = (float *)&plain->state->gradient;
    const float *term = (const float *)&plain->state->slice_gradient;
    bf_slice slice = {.slices = slices, .count = SAMPLES / slices};
    for (; slice.first < SAMPLES; slice.first += slice.count) {
        assert_ok(run_slice(plain, &slice));
        for (int i = 0; i < PARAMETER_COUNT; i++) sum[i] += (float)(1.0 / (double)slices) * term[i];
    }
    update(plain);
}

/* Gives the number of faults, which is 0 once `nth` is past the step's last allocation. */
static int64_t step_with_fault(int64_t nth, bool for_good) {
    bf_config config = BF_CONFIG_INIT;
    start();
    config.pool = net->pool;
    config.options = OPTIONS("max_slice=3", "max_wait_seconds=0", "on_exhausted=skip", "log=quiet");
    bf_tuner *tuner;
    assert_ok(bf_tuner_create(&config, &tuner, NULL));
    assert_ok(network_register(net, tuner, NULL));
    bf_job job = BF_JOB_INIT;
    job.samples = SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.user = net;
    bf_result result = BF_RESULT_INIT;
    bf_pool_inject_fault(config.pool, nth, for_good);
    bf_status status = bf_step(tuner, &job, &result);
    bf_pool_inject_fault(config.pool, 0, false);

    int64_t faults = tuner_stats(tuner, NULL).faults;
    assert_int_equal(status, for_good && faults ? BF_SKIPPED : BF_OK);
    if (status == BF_OK) plain_step(result.slices);
    plain->state->slice_gradient = net->state->slice_gradient;
    assert_memory_equal(net->state, plain->state, sizeof(model));
    assert_int_equal(net->random, plain->random);
    assert_int_equal(pool_stats(config.pool).used_bytes, sizeof(model));
    bf_tuner_destroy(tuner);
    stop();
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
    parameters before = plain->state->weights;
    uint64_t random = plain->random;
    for (size_t i = first; i < first + count; i++)
        ((float *)&plain->state->weights)[i] +=
            (float)distance * ((float *)&net->state->slice_gradient)[i];
    assert_ok(run_slice(plain, &(bf_slice){.count = SAMPLES, .slices = 1}));
    plain->state->weights = before;
    plain->random = random;
    return loss;
}

#define PART(field)                                                                                \
    {                                                                                              \
        offsetof(parameters, field) / sizeof(float),                                               \
            sizeof net->state->weights.field / sizeof(float)                                       \
    }

TEST(the_gradient_of_each_layer_is_the_slope_of_the_loss) {
    start();
    assert_ok(run_slice(net, &(bf_slice){.count = SAMPLES, .slices = 1}));
    const size_t parts[][2] = {PART(filters[0]), PART(filters[1]), PART(filters[2]),
                               PART(affines[0]), PART(affines[1]), PART(affines[2]),
                               PART(classifier)};
    for (size_t p = 0; p < BF_COUNT(parts); p++) {
        double norm = 0;
        for (size_t i = 0; i < parts[p][1]; i++)
            norm = hypot(norm, ((float *)&net->state->slice_gradient)[parts[p][0] + i]);
        double rise = loss_along(parts[p][0], parts[p][1], 1e-3 / norm) -
                      loss_along(parts[p][0], parts[p][1], -1e-3 / norm);
        assert_near(rise / 2e-3, norm, 0.02 * norm);
    }
    stop();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(failed_attempts_leave_no_trace_in_the_network),
        cmocka_unit_test(the_gradient_of_each_layer_is_the_slope_of_the_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
