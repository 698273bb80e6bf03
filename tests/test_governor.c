/* The governor on the stand-in, whose usable algorithms need 8, 2 and 0 times the output. */
#include <batchfit/cudnn.h>

#include "stand_in/stand_in.h"
#include "support/testing.h"

enum { FAST = 3, MIDDLING = 4, LEAN = 5 };
/* A batch of 8 images of 4 x 4 and a filter of 1 x 1: input and output take one UNIT each. */
enum { SAMPLES = 8, PIXELS = 16, UNIT = SAMPLES * PIXELS * sizeof(float) };

static struct {
    bf_cuda *cuda;
    bf_pool *pool;
    bf_tuner *tuner;
    bf_governor *governor;
    cudnnHandle_t handle;
    bf_convolution of;
    float *input, *filter;
    size_t later_bytes_per_sample; /* what a slice takes after its convolution */
    size_t unseen_bytes;           /* a slice fails if the pool leaves less free */
    bf_result result;
} run;

static void set_samples(int64_t samples) {
    assert_ok(cudnnSetTensor4dDescriptor(run.of.input, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT,
                                         (int)samples, 1, 4, 4));
    assert_ok(cudnnSetTensor4dDescriptor(run.of.output, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT,
                                         (int)samples, 1, 4, 4));
}

static float *place(float value, size_t count) {
    void *block;
    assert_ok(bf_pool_take(run.pool, count * sizeof value, &block));
    for (size_t i = 0; i < count; i++) ((float *)block)[i] = value;
    return block;
}

/* Beyond the input and the filter. */
static void allow_units(size_t units) {
    bf_pool_set_limit(run.pool, UNIT + sizeof(float) + units * UNIT);
}

static void open_without_tuner(bool deterministic, size_t max_workspace_bytes) {
    stand_in_reset();
    memset(&run, 0, sizeof run);
    assert_ok(bf_cuda_create(NULL, &run.cuda, NULL));
    assert_ok(bf_pool_create(bf_cuda_backend(run.cuda), &run.pool, NULL));
    assert_ok(cudnnCreate(&run.handle) | cudnnCreateTensorDescriptor(&run.of.input) |
              cudnnCreateTensorDescriptor(&run.of.output) |
              cudnnCreateFilterDescriptor(&run.of.filter) |
              cudnnCreateConvolutionDescriptor(&run.of.convolution));
    assert_ok(
        cudnnSetFilter4dDescriptor(run.of.filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 1, 1, 1, 1));
    set_samples(SAMPLES);
    run.input = place(2, SAMPLES * PIXELS);
    run.filter = place(3, 1);
    bf_governor_config config = {sizeof config, run.handle, run.pool, deterministic,
                                 max_workspace_bytes};
    assert_ok(bf_governor_create(&config, &run.governor, NULL));
}

static void open_tuner(const bf_remedy *remedy) {
    bf_config tuning = BF_CONFIG_INIT;
    tuning.pool = run.pool;
    tuning.options = OPTIONS("log=quiet", "max_wait_seconds=0");
    tuning.remedies = (const bf_remedy *const[]){remedy, NULL};
    assert_ok(bf_tuner_create(&tuning, &run.tuner, NULL));
}

static void open_governor(bool deterministic, size_t max_workspace_bytes) {
    open_without_tuner(deterministic, max_workspace_bytes);
    open_tuner(NULL);
    assert_ok(bf_tuner_add_cache(run.tuner, bf_governor_reclaim, run.governor, NULL));
}

static void open_remedy(bool deterministic, size_t max_workspace_bytes) {
    open_without_tuner(deterministic, max_workspace_bytes);
    bf_remedy remedy = BF_REMEDY_INIT;
    assert_ok(bf_governor_make_remedy(run.governor, &remedy, NULL));
    open_tuner(&remedy);
}

static void close_governor(void) {
    bf_tuner_destroy(run.tuner);
    bf_governor_destroy(run.governor);
    bf_pool_destroy(run.pool);
    bf_cuda_destroy(run.cuda);
    assert_ok(cudnnDestroy(run.handle) | cudnnDestroyTensorDescriptor(run.of.input) |
              cudnnDestroyTensorDescriptor(run.of.output) |
              cudnnDestroyFilterDescriptor(run.of.filter) |
              cudnnDestroyConvolutionDescriptor(run.of.convolution));
    assert_int_equal(stand_in.live_objects, 0);
}

static bf_status run_slice(void *user, const bf_slice *slice) {
    void *output;
    void *later;
    set_samples(slice->count);
    bf_status status =
        bf_pool_take(run.pool, (size_t)slice->count * PIXELS * sizeof(float), &output);
    if (status == BF_OK)
        status = bf_governor_forward(run.governor, &run.of, 1, run.input, run.filter, 0, output);
    if (status == BF_OK)
        status = bf_pool_take(run.pool, (size_t)slice->count * run.later_bytes_per_sample, &later);
    if (status != BF_OK) return status;
    bf_pool_stats stats = pool_stats(run.pool);
    if (stats.limit_bytes - stats.used_bytes < run.unseen_bytes) return BF_OUT_OF_MEMORY;
    assert_near(((float *)output)[slice->count * PIXELS - 1], 6, 0);
    assert_ok(bf_pool_release(run.pool, later));
    return bf_pool_release(run.pool, output);
}

static void roll_back(void *user) {}

static bf_status run_batch(bf_status (*call)(bf_tuner *, const bf_job *, bf_result *)) {
    bf_job job = BF_JOB_INIT;
    job.samples = SAMPLES;
    job.run_slice = run_slice;
    job.roll_back = roll_back;
    run.result = (bf_result)BF_RESULT_INIT;
    return call(run.tuner, &job, &run.result);
}

static bf_status step(void) {
    return run_batch(bf_step);
}

static void assert_step(int algorithm, int64_t attempts, int64_t slices) {
    assert_ok(step());
    assert_int_equal(stand_in.algorithm, algorithm);
    assert_int_equal(run.result.attempts, attempts);
    assert_int_equal(run.result.slices, slices);
}

TEST(it_takes_the_fastest_algorithm_that_is_allowed_and_fits) {
    const struct {
        size_t max_workspace_bytes, units;
        bool deterministic;
        int algorithm;
    } cases[] = {{BF_NO_LIMIT, 9, false, FAST},  {BF_NO_LIMIT, 8, false, MIDDLING},
                 {BF_NO_LIMIT, 2, false, LEAN},  {BF_NO_LIMIT, 9, true, MIDDLING},
                 {2 * UNIT, 9, false, MIDDLING}, {0, 9, false, LEAN}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        open_governor(cases[i].deterministic, cases[i].max_workspace_bytes);
        allow_units(cases[i].units);
        for (int warm = 0; warm < 2; warm++) assert_step(cases[i].algorithm, 1, 1);
        int64_t takes = pool_stats(run.pool).takes;
        int64_t synchronisations = stand_in.synchronisations;
        for (int later = 0; later < 10; later++) assert_step(cases[i].algorithm, 1, 1);
        assert_int_equal(pool_stats(run.pool).takes - takes, 10);
        assert_int_equal(stand_in.synchronisations, synchronisations);
        assert_int_equal(stand_in.rankings, 1);
        close_governor();
    }
}

TEST(all_three_passes_share_one_workspace) {
    open_governor(false, BF_NO_LIMIT);
    float *output = place(5, SAMPLES * PIXELS);
    assert_ok(bf_governor_forward(run.governor, &run.of, 2, run.input, run.filter, 1, output));
    assert_near(output[0], 2 * 2 * 3 + 5, 0);
    assert_ok(
        bf_governor_backward_filter(run.governor, &run.of, 1, run.input, output, 0, run.filter));
    assert_near(run.filter[0], 2 * 17 * SAMPLES * PIXELS, 0);
    assert_ok(
        bf_governor_backward_data(run.governor, &run.of, 0.5, run.filter, output, 0, run.input));
    assert_near(run.input[0], 0.5 * run.filter[0] * 17, 0);
    bf_governor_stats stats = BF_GOVERNOR_STATS_INIT;
    assert_ok(bf_governor_get_stats(run.governor, &stats));
    assert_int_equal(stats.convolutions, 3);
    assert_int_equal(stats.slowed, 0);
    assert_int_equal(pool_stats(run.pool).used_bytes,
                     2 * UNIT + sizeof(float) + stats.workspace_bytes);
    close_governor();
}

TEST(the_workspace_goes_before_slices_shrink_and_returns_with_memory) {
    open_governor(false, BF_NO_LIMIT);
    run.later_bytes_per_sample = 8 * UNIT / SAMPLES;
    allow_units(10);
    assert_step(LEAN, 2, 1);
    for (int i = 0; i < 20; i++) assert_step(LEAN, 1, 1);
    allow_units(12);
    assert_step(MIDDLING, 1, 1);
    allow_units(20);
    assert_step(FAST, 1, 1);
    allow_units(12);
    assert_step(LEAN, 2, 1);
    assert_step(MIDDLING, 1, 1);
    close_governor();
}

TEST(headroom_that_misleads_is_trusted_ever_more_rarely) {
    open_governor(false, BF_NO_LIMIT);
    allow_units(12);
    run.unseen_bytes = 10 * UNIT;
    for (int i = 0; i < 1000; i++) assert_ok(step());
    assert_in_range(tuner_stats(run.tuner, NULL).faults, 5, 12);
    assert_int_equal(run.result.slices, 1);
    close_governor();
}

TEST(the_remedy_gives_up_as_little_as_fits_before_slices_shrink) {
    const struct {
        size_t max_workspace_bytes, units;
        int algorithm;
        int64_t attempts;
        const char *remedies;
    } cases[] = {{BF_NO_LIMIT, 9, FAST, 1, ""},
                 {BF_NO_LIMIT, 8, MIDDLING, 2, "small_workspace"},
                 {BF_NO_LIMIT, 2, LEAN, 3, "small_workspace"},
                 {2 * UNIT, 9, MIDDLING, 1, ""},
                 {0, 1, LEAN, 1, ""}};
    for (size_t i = 0; i < 2 * BF_COUNT(cases); i++) {
        open_remedy(false, cases[i / 2].max_workspace_bytes);
        allow_units(cases[i / 2].units);
        assert_ok(run_batch(i % 2 ? bf_map : bf_step));
        assert_int_equal(stand_in.algorithm, cases[i / 2].algorithm);
        assert_int_equal(run.result.attempts, cases[i / 2].attempts);
        assert_int_equal(run.result.slices, 1);
        assert_string_equal(run.result.remedies, cases[i / 2].remedies);
        close_governor();
    }
}

TEST(the_remedy_is_withdrawn_when_memory_returns) {
    open_remedy(false, BF_NO_LIMIT);
    run.later_bytes_per_sample = 3 * UNIT / SAMPLES;
    allow_units(2);
    for (int i = 0; i < 20; i++) assert_ok(step());
    assert_int_equal(run.result.slices, 2);
    allow_units(9);
    for (int i = 0; i < 3; i++) assert_ok(step());
    assert_step(FAST, 1, 1);
    assert_string_equal(run.result.remedies, "");
    close_governor();
}

TEST(under_the_remedy_all_shapes_borrow_one_block_and_hold_none) {
    open_remedy(false, BF_NO_LIMIT);
    float *output = place(0, SAMPLES * PIXELS);
    bf_pool_stats before = pool_stats(run.pool);
    for (int samples = SAMPLES; samples >= 1; samples--) {
        set_samples(samples);
        assert_ok(bf_governor_forward(run.governor, &run.of, 1, run.input, run.filter, 0, output));
        assert_int_equal(pool_stats(run.pool).used_bytes, before.used_bytes);
    }
    assert_int_equal(pool_stats(run.pool).allocations, before.allocations + 1);
    bf_governor_stats stats = BF_GOVERNOR_STATS_INIT;
    assert_ok(bf_governor_get_stats(run.governor, &stats));
    assert_int_equal(stats.workspace_bytes, 8 * UNIT);

    /* Room for what one sample needs, but not for the usual block. */
    allow_units(2);
    assert_ok(bf_governor_forward(run.governor, &run.of, 1, run.input, run.filter, 0, output));
    assert_int_equal(stand_in.algorithm, FAST);
    close_governor();
}

TEST(candidates_that_lacked_memory_come_back) {
    open_governor(false, BF_NO_LIMIT);
    stand_in.starved_candidates = LEAN + 1;
    assert_int_equal(step(), BF_GAVE_UP);
    stand_in.starved_candidates = LEAN;
    assert_step(LEAN, 1, 1);
    stand_in.starved_candidates = 0;
    assert_step(FAST, 1, 1);
    close_governor();
}

TEST(an_internal_error_on_a_full_device_is_a_memory_fault) {
    stand_in_reset();
    void *everything;
    assert_ok(cudaMalloc(&everything, STAND_IN_BUDGET_BYTES));
    assert_int_equal(bf_cudnn_status(CUDNN_STATUS_INTERNAL_ERROR), BF_OUT_OF_MEMORY);
    assert_int_equal(bf_cublas_status(CUBLAS_STATUS_NOT_INITIALIZED), BF_OUT_OF_MEMORY);
    assert_int_equal(bf_cudnn_status(CUDNN_STATUS_BAD_PARAM), BF_FAILED);
}

TEST(each_call_may_fail) {
    const cudaError_t failures[] = {cudaErrorMemoryAllocation, cudaErrorInvalidValue,
                                    cudaErrorIllegalAddress};
    const bf_status statuses[] = {BF_OK, BF_FAILED, BF_DEVICE_LOST};
    for (size_t variant = 0; variant < 2 * BF_COUNT(failures); variant++) {
        size_t i = variant / 2;
        bool struck = true;
        /* The first call only admits the step, and the next three survey memory. */
        for (int64_t nth = 5; struck; nth++) {
            (variant % 2 ? open_remedy : open_governor)(false, BF_NO_LIMIT);
            stand_in.fails_at = stand_in.calls + nth;
            stand_in.failure = failures[i];
            bf_status status = step();
            struck = stand_in.calls >= stand_in.fails_at;
            stand_in.fails_at = 0;
            assert_int_equal(status, struck ? statuses[i] : BF_OK);
            if (status != BF_DEVICE_LOST) assert_ok(step());
            close_governor();
        }
    }
}

TEST(cudnn_statuses_are_told_apart) {
    stand_in_reset();
    const int cases[][2] = {
        {0, BF_OK},        {4004, BF_OUT_OF_MEMORY}, {4003, BF_OUT_OF_MEMORY}, {3000, BF_TOO_LARGE},
        {3010, BF_FAILED}, {2006, BF_FAILED},        {4000, BF_FAILED},        {5003, BF_FAILED}};
    for (size_t i = 0; i < BF_COUNT(cases); i++)
        assert_int_equal(bf_cudnn_status((cudnnStatus_t)cases[i][0]), cases[i][1]);
}

TEST(bad_arguments_are_refused) {
    bf_governor_config config = BF_GOVERNOR_CONFIG_INIT;
    bf_error error = BF_ERROR_INIT;
    assert_refused(bf_governor_create(&config, &run.governor, &error));
    assert_contains(error.message, "config.handle");
    assert_refused(bf_governor_create(NULL, &run.governor, NULL));
    assert_refused(bf_governor_forward(NULL, &run.of, 1, NULL, NULL, 0, NULL));
    bf_remedy remedy = BF_REMEDY_INIT;
    assert_refused(bf_governor_make_remedy(NULL, &remedy, NULL));
    open_governor(false, BF_NO_LIMIT);
    assert_refused(bf_governor_make_remedy(run.governor, NULL, NULL));
    assert_refused(bf_governor_make_remedy(run.governor, &(bf_remedy){0}, &error));
    assert_contains(error.message, "BF_REMEDY_INIT");
    close_governor();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_takes_the_fastest_algorithm_that_is_allowed_and_fits),
        cmocka_unit_test(all_three_passes_share_one_workspace),
        cmocka_unit_test(the_workspace_goes_before_slices_shrink_and_returns_with_memory),
        cmocka_unit_test(headroom_that_misleads_is_trusted_ever_more_rarely),
        cmocka_unit_test(the_remedy_gives_up_as_little_as_fits_before_slices_shrink),
        cmocka_unit_test(the_remedy_is_withdrawn_when_memory_returns),
        cmocka_unit_test(under_the_remedy_all_shapes_borrow_one_block_and_hold_none),
        cmocka_unit_test(candidates_that_lacked_memory_come_back),
        cmocka_unit_test(an_internal_error_on_a_full_device_is_a_memory_fault),
        cmocka_unit_test(each_call_may_fail),
        cmocka_unit_test(cudnn_statuses_are_told_apart),
        cmocka_unit_test(bad_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
