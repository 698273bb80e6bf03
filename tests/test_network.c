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

static bf_slice slice_of(int64_t count, int recomputed_blocks) {
    static uint8_t levels[REMEDIES];
    levels[RECOMPUTE] = (uint8_t)recomputed_blocks;
    return (bf_slice){.count = count, .slices = SAMPLES / count, .remedies = levels};
}

static void run_first_slice(network *on, int64_t count, int recomputed_blocks) {
    bf_slice slice = slice_of(count, recomputed_blocks);
    assert_ok(run_slice(on, &slice));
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
    bf_slice slice = slice_of(SAMPLES / slices, 0);
    for (; slice.first < SAMPLES; slice.first += slice.count) {
        assert_ok(run_slice(plain, &slice));
        for (int i = 0; i < PARAMETER_COUNT; i++) sum[i] += (float)(1.0 / (double)slices) * term[i];
    }
    update(plain);
}

static void assert_same_as_plain(void) {
    assert_memory_equal(net->state, plain->state, sizeof(model));
    assert_int_equal(net->random, plain->random);
    assert_int_equal(pool_stats(net->pool).used_bytes, sizeof(model));
}

static size_t peak_of_one_sample(int recomputed_blocks) {
    start();
    run_first_slice(net, 1, recomputed_blocks);
    size_t peak_bytes = pool_stats(net->pool).peak_bytes;
    stop();
    return peak_bytes;
}

static bf_result result;
static bf_status status;

/* Tells whether the step got as far as its nth allocation. */
static bool step_with_fault(size_t limit_bytes, int64_t nth, bool for_good) {
    start();
    bf_config config = BF_CONFIG_INIT;
    config.options = OPTIONS("max_slice=3", "max_wait_seconds=0", "on_exhausted=skip", "log=quiet");
    bf_tuner *tuner;
    assert_ok(network_create_tuner(net, config, &tuner, NULL));
    bf_job job = BF_JOB_INIT;
    job.samples = SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.user = net;
    result = (bf_result)BF_RESULT_INIT;
    int64_t earlier_takes = pool_stats(net->pool).takes;
    bf_pool_set_limit(net->pool, limit_bytes);
    bf_pool_inject_fault(net->pool, nth, for_good);
    status = bf_step(tuner, &job, &result);
    bool struck = pool_stats(net->pool).takes - earlier_takes >= nth;

    if (status == BF_OK)
        plain_step(result.slices);
    else
        assert_int_equal(status, BF_SKIPPED);
    plain->state->slice_gradient = net->state->slice_gradient;
    assert_same_as_plain();
    bf_tuner_destroy(tuner);
    stop();
    return struck;
}

TEST(failed_attempts_leave_no_trace_in_the_network) {
    for (int for_good = 0; for_good < 2; for_good++) {
        int64_t nth = 1;
        for (; step_with_fault(BF_NO_LIMIT, nth, for_good); nth++)
            assert_int_equal(status, for_good ? BF_SKIPPED : BF_OK);
        assert_ok(status);
        assert_true(nth > 20);
    }
}

TEST(recomputing_changes_no_bit) {
    for (int level = 1; level < BLOCKS; level++) {
        start();
        for (int64_t count = 1; count <= SAMPLES; count++) {
            run_first_slice(plain, count, 0);
            double plain_loss = loss;
            run_first_slice(net, count, level);
            assert_near(loss, plain_loss, 0);
            assert_same_as_plain();
        }
        stop();
    }
}

TEST(each_level_of_recomputing_saves_a_quarter_or_more) {
    for (int level = 1; level < BLOCKS; level++) {
        size_t before = peak_of_one_sample(level - 1) - sizeof(model);
        assert_in_range(peak_of_one_sample(level) - sizeof(model), 1, before * 3 / 4);
    }
}

/* The limit leaves the level just room for one sample, so the tuner has no other way. */
TEST(failed_attempts_leave_no_trace_while_recomputing) {
    for (int level = 1; level < BLOCKS; level++) {
        size_t limit_bytes = peak_of_one_sample(level);
        int64_t nth = 1;
        for (; step_with_fault(limit_bytes, nth, false); nth++)
            if (status == BF_OK) assert_string_equal(result.remedies, "recompute");
        assert_ok(status);
        assert_int_equal(result.slice, 1);
        assert_true(nth > 20 * SAMPLES);
    }
}

/* The loss after a move along one tensor's gradient, with the same dropout. */
static double loss_along(size_t first, size_t count, double distance) {
    parameters before = plain->state->weights;
    uint64_t random = plain->random;
    for (size_t i = first; i < first + count; i++)
        ((float *)&plain->state->weights)[i] +=
            (float)distance * ((float *)&net->state->slice_gradient)[i];
    run_first_slice(plain, SAMPLES, 0);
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
    run_first_slice(net, SAMPLES, 0);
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
        cmocka_unit_test(recomputing_changes_no_bit),
        cmocka_unit_test(each_level_of_recomputing_saves_a_quarter_or_more),
        cmocka_unit_test(failed_attempts_leave_no_trace_while_recomputing),
        cmocka_unit_test(the_gradient_of_each_layer_is_the_slope_of_the_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
