/* The CUDA back end on the stand-in, for what a real GPU cannot be made to do or to show. */
#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for MAP_NORESERVE */
#include <sys/mman.h>

#include "gpu/scene.h"
#include "stand_in/stand_in.h"
#include "support/testing.h"

static scene run;

static void open_scene(scene_options options) {
    stand_in_reset();
    assert_ok(scene_open(&run, options));
}

static void close_scene(void) {
    scene_close(&run);
    assert_int_equal(stand_in.live_objects, 0);
}

static void fail_call(int64_t nth, cudaError_t failure) {
    stand_in.fails_at = stand_in.calls + nth;
    stand_in.failure = failure;
}

static const cudaError_t failures[] = {cudaErrorMemoryAllocation, cudaErrorInvalidValue,
                                       cudaErrorIllegalAddress};
static const scene_options variants[] = {
    {.streams = 0}, {.streams = 2}, {.plain_malloc = true}, {.own_malloc = true}};

TEST(each_call_of_setting_up_may_fail) {
    for (size_t i = 0; i < BF_COUNT(failures) * BF_COUNT(variants); i++) {
        bool struck = true;
        for (int64_t nth = 1; struck; nth++) {
            stand_in_reset();
            cudaError_t failure = failures[i % BF_COUNT(failures)];
            fail_call(nth, failure);
            bf_status status = scene_open(&run, variants[i / BF_COUNT(failures)]);
            struck = stand_in.calls >= nth;
            assert_true(struck == (status != BF_OK));
            if (failure != cudaErrorIllegalAddress) assert_ok(cudaGetLastError());
            stand_in.fails_at = 0;
            close_scene();
        }
    }
}

/* The step has a real fault too, so that the calls of recovery are among those that fail. */
TEST(each_call_of_a_step_may_fail) {
    int outcomes[BF_POLICY_ERROR] = {0};
    for (size_t i = 0; i < BF_COUNT(failures) * BF_COUNT(variants); i++) {
        bool struck = true;
        for (int64_t nth = 1; struck; nth++) {
            open_scene(variants[i / BF_COUNT(failures)]);
            cudaError_t failure = failures[i % BF_COUNT(failures)];
            bf_pool_set_limit(run.pool, sizeof(scene_state) + 2 * SCENE_ELEMENTS + 1100);
            fail_call(nth, failure);
            bf_status status = scene_step(&run);
            struck = stand_in.calls >= stand_in.fails_at;
            stand_in.fails_at = 0;
            outcomes[status]++;
            if (struck && failure == cudaErrorIllegalAddress) {
                assert_int_equal(status, BF_DEVICE_LOST);
            } else if (status != BF_DEVICE_LOST) {
                scene_check(&run);
                assert_ok(scene_step(&run));
                scene_check(&run);
            }
            close_scene();
        }
    }
    assert_true(outcomes[BF_OK] > 50 && outcomes[BF_FAILED] > 50 && outcomes[BF_DEVICE_LOST] > 50);
}

TEST(a_step_without_a_fault_neither_synchronises_nor_allocates) {
    open_scene((scene_options){.streams = 3});
    assert_ok(scene_step(&run));
    struct stand_in before = stand_in;
    for (int i = 0; i < 20; i++) assert_ok(scene_step(&run));
    assert_int_equal(stand_in.synchronisations, before.synchronisations);
    assert_int_equal(stand_in.device_allocations, before.device_allocations);
    scene_check(&run);
    close_scene();
}

TEST(the_limit_is_exact_and_trimming_frees_the_device_with_or_without_pools) {
    for (int has_no_pools = 0; has_no_pools < 2; has_no_pools++) {
        stand_in_reset();
        stand_in.has_no_pools = has_no_pools;
        assert_ok(scene_open(&run, (scene_options){0}));
        size_t free_bytes = stand_in_free_bytes(0);
        bf_pool_set_limit(run.pool, sizeof(scene_state) + 1001);
        void *block;
        assert_int_equal(bf_pool_take(run.pool, 1002, &block), BF_OUT_OF_MEMORY);
        assert_ok(bf_pool_take(run.pool, 1001, &block));
        assert_ok(bf_pool_release(run.pool, block));
        bf_pool_set_limit(run.pool, BF_NO_LIMIT);
        assert_int_equal(bf_pool_headroom(run.pool), free_bytes);
        assert_int_equal(bf_pool_trim(run.pool), 1001);
        assert_int_equal(stand_in_free_bytes(0), free_bytes);
        close_scene();
    }
}

TEST(errors_are_told_apart) {
    stand_in_reset();
    /* Older toolkits have no names for 226 and 721. */
    const int sticky[] = {cudaErrorECCUncorrectable,
                          cudaErrorNvlinkUncorrectable,
                          226,
                          cudaErrorIllegalAddress,
                          cudaErrorLaunchTimeout,
                          cudaErrorAssert,
                          cudaErrorHardwareStackError,
                          cudaErrorIllegalInstruction,
                          cudaErrorMisalignedAddress,
                          cudaErrorInvalidAddressSpace,
                          cudaErrorInvalidPc,
                          cudaErrorLaunchFailure,
                          721,
                          cudaErrorMpsClientTerminated,
                          cudaErrorExternalDevice,
                          cudaErrorUnknown};
    for (size_t i = 0; i < BF_COUNT(sticky); i++)
        assert_int_equal(bf_cuda_status((cudaError_t)sticky[i]), BF_DEVICE_LOST);
    const int plain[] = {1, 35, 46, 209, 600, 701, 900};
    for (size_t i = 0; i < BF_COUNT(plain); i++)
        assert_int_equal(bf_cuda_status((cudaError_t)plain[i]), BF_FAILED);
    assert_int_equal(bf_cuda_status(cudaErrorInvalidConfiguration), BF_TOO_LARGE);
    assert_int_equal(bf_cublas_status(CUBLAS_STATUS_ALLOC_FAILED), BF_OUT_OF_MEMORY);
    assert_int_equal(bf_cublas_status(CUBLAS_STATUS_NOT_INITIALIZED), BF_FAILED);
    int64_t calls = stand_in.calls;
    assert_ok(bf_cuda_status(cudaSuccess) | bf_cublas_status(CUBLAS_STATUS_SUCCESS));
    assert_int_equal(stand_in.calls, calls);

    void *block;
    assert_int_equal(bf_cuda_status(cudaMalloc(&block, SIZE_MAX)), BF_OUT_OF_MEMORY);
    assert_ok(cudaGetLastError());
}

static bf_status fail_inside_a_capture(scene *self, const bf_slice *slice) {
    assert_ok(cudaStreamBeginCapture(self->streams[0], cudaStreamCaptureModeGlobal));
    assert_int_equal(bf_cuda_status(cudaErrorMemoryAllocation), BF_FAILED);
    return BF_OUT_OF_MEMORY;
}

TEST(a_fault_inside_a_capture_is_not_recovered) {
    open_scene((scene_options){.streams = 1});
    run.in_slice = fail_inside_a_capture;
    assert_int_equal(scene_step(&run), BF_DEVICE_LOST);
    assert_contains(run.result.message, "captured");
    assert_ok(cudaStreamEndCapture(run.streams[0], NULL));
    close_scene();
}

static bf_status leave_a_capture_open(scene *self, const bf_slice *slice) {
    return bf_cuda_status(cudaStreamBeginCapture(self->streams[1], cudaStreamCaptureModeGlobal));
}

static bf_status capture_the_update(void *self) {
    return leave_a_capture_open(self, NULL);
}

static bf_status do_nothing(void *self, const bf_slice *slice) {
    return BF_OK;
}

TEST(work_that_was_only_captured_does_not_commit) {
    for (int in_update = 0; in_update < 2; in_update++) {
        open_scene((scene_options){.streams = 2});
        run.in_slice = leave_a_capture_open;
        bf_job job = BF_JOB_INIT;
        job.samples = 1;
        job.user = &run;
        job.run_slice = do_nothing;
        job.update = capture_the_update;
        assert_int_equal(in_update ? bf_step(run.tuner, &job, &run.result) : scene_step(&run),
                         BF_DEVICE_LOST);
        assert_contains(run.result.message, "captured");
        assert_int_equal(!strstr(run.result.message, "half updated"), !in_update);
        assert_ok(cudaStreamEndCapture(run.streams[1], NULL));
        close_scene();
    }
}

static bf_status capture_and_end(scene *self, const bf_slice *slice) {
    assert_ok(cudaStreamBeginCapture(self->streams[0], cudaStreamCaptureModeGlobal));
    void *block;
    assert_int_equal(bf_pool_take(self->pool, 12345, &block), BF_FAILED);
    return bf_cuda_status(cudaStreamEndCapture(self->streams[0], NULL));
}

TEST(a_slice_may_capture_a_graph_but_gets_no_new_block_meanwhile) {
    open_scene((scene_options){.streams = 1});
    run.in_slice = capture_and_end;
    assert_ok(scene_step(&run));
    scene_check(&run);
    close_scene();
}

TEST(bad_arguments_are_refused_with_their_cause) {
    open_scene((scene_options){0});
    float on_host;
    assert_refused(
        bf_tuner_register(run.tuner, BF_STATE, (bf_tensor){&on_host, 1, BF_FLOAT32}, &run.error));
    assert_contains(run.error.message, "BF_HOST_STATE");
    close_scene();
    assert_refused(scene_open(&run, (scene_options){.device = 2}));
    assert_contains(run.error.message, "from 0 to 1, not 2");
    stand_in.has_no_driver = true;
    assert_int_equal(scene_open(&run, (scene_options){0}), BF_DEVICE_LOST);
    assert_contains(run.error.message, "no CUDA device: the NVIDIA driver is missing");
}

TEST(many_tensors_share_a_launch) {
    open_scene((scene_options){0});
    bf_tensor tensors[400];
    for (int i = 0; i < 400; i++) tensors[i] = (bf_tensor){run.state->total + i, 1, BF_FLOAT32};
    int64_t launches = stand_in.launches;
    assert_ok(run.backend->zero(run.backend->context, tensors, 400));
    assert_int_equal(stand_in.launches - launches, 3);
    close_scene();
}

TEST(indices_pass_32_bits) {
    open_scene((scene_options){0});
    assert_ok(cudaDeviceSynchronize());
    const int64_t elements = (INT64_C(1) << 32) + 12345;
    size_t bytes = (size_t)(elements + 2) * sizeof(float);
    float *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) skip();
    float *end = data + 1 + elements;
    for (int i = -5000; i <= 0; i++) end[i] = 1;
    stand_in.last_blocks_only = 3;
    bf_tensor all = {data + 1, elements, BF_FLOAT32};
    assert_ok(run.backend->accumulate(run.backend->context, &all, &all, 1, 1, 2));
    assert_ok(cudaDeviceSynchronize());
    for (int i = -5000; i <= 0; i++) assert_near(end[i], i < 0 ? 3 : 1, 0);
    munmap(data, bytes);
    close_scene();
}

static bf_status take_with(bf_cuda_config config, size_t bytes) {
    stand_in_reset();
    stand_in.spills = true;
    bf_cuda *cuda;
    bf_pool *pool;
    void *block;
    bf_status status = bf_cuda_create(&config, &cuda, NULL);
    if (status != BF_OK) return status;
    assert_ok(bf_pool_create(bf_cuda_backend(cuda), &pool, NULL));
    status = bf_pool_take(pool, bytes, &block);
    bf_pool_destroy(pool);
    bf_cuda_destroy(cuda);
    return status;
}

TEST(a_block_that_would_spill_is_refused_on_request) {
    bf_cuda_config config = BF_CUDA_CONFIG_INIT;
    assert_ok(take_with(config, STAND_IN_BUDGET_BYTES));
    config.spill = BF_SPILL_FAULT;
    assert_ok(take_with(config, STAND_IN_BUDGET_BYTES / 4));
    assert_int_equal(take_with(config, STAND_IN_BUDGET_BYTES), BF_OUT_OF_MEMORY);
    config.spill = (bf_spill)7;
    assert_refused(take_with(config, 1));
    config.struct_size = offsetof(bf_cuda_config, spill);
    assert_ok(take_with(config, STAND_IN_BUDGET_BYTES));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_call_of_setting_up_may_fail),
        cmocka_unit_test(each_call_of_a_step_may_fail),
        cmocka_unit_test(a_step_without_a_fault_neither_synchronises_nor_allocates),
        cmocka_unit_test(the_limit_is_exact_and_trimming_frees_the_device_with_or_without_pools),
        cmocka_unit_test(a_block_that_would_spill_is_refused_on_request),
        cmocka_unit_test(errors_are_told_apart),
        cmocka_unit_test(a_fault_inside_a_capture_is_not_recovered),
        cmocka_unit_test(work_that_was_only_captured_does_not_commit),
        cmocka_unit_test(a_slice_may_capture_a_graph_but_gets_no_new_block_meanwhile),
        cmocka_unit_test(bad_arguments_are_refused_with_their_cause),
        cmocka_unit_test(many_tensors_share_a_launch),
        cmocka_unit_test(indices_pass_32_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
