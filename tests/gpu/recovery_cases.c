#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "scene.h"

static scene run;

static void step_and_check(scene *self, bf_status expected) {
    bf_status status = scene_step(self);
    if (status != expected) fprintf(stderr, "%s\n", self->result.message);
    CHECK(status == expected);
    scene_check(self);
}

void a_failed_malloc_mid_step_leaves_no_trace(void) {
    const scene_options variants[] = {
        {.streams = 0}, {.streams = 3}, {.plain_malloc = true, .streams = 2}, {.own_malloc = true}};
    for (size_t i = 0; i < sizeof variants / sizeof variants[0]; i++) {
        CHECK_OK(scene_open(&run, variants[i]));
        run.bytes_per_sample = device_free_bytes() / 100;
        step_and_check(&run, BF_OK);
        CHECK(run.result.attempts >= 3 && run.result.slice == 64);
        run.bytes_per_sample *= 200;
        step_and_check(&run, BF_GAVE_UP);
        scene_close(&run);
        CHECK_OK(cudaDeviceSynchronize());
    }
}

/* The work that is queued first takes far longer than the step's own calls. */
void a_step_does_not_wait_for_the_device(void) {
    CHECK_OK(scene_open(&run, (scene_options){.streams = 1}));
    step_and_check(&run, BF_OK);
    size_t bytes = device_free_bytes() / 8;
    void *block;
    CHECK_OK(cudaMalloc(&block, bytes));
    for (int i = 0; i < 50; i++) CHECK_OK(cudaMemsetAsync(block, i, bytes, run.streams[0]));
    CHECK_OK(scene_step(&run));
    CHECK(cudaStreamQuery(run.streams[0]) == cudaErrorNotReady);
    (void)cudaGetLastError();
    scene_check(&run);
    CHECK_OK(cudaFree(block));
    scene_close(&run);
}

enum { MAX_HOARD = 256 };
static void *hoard[MAX_HOARD];
static int hoarded;

/* Takes all but `spared_bytes`, in ever smaller blocks. */
static void fill_device(size_t spared_bytes) {
    void *spared = NULL;
    if (spared_bytes > 0) CHECK_OK(cudaMalloc(&spared, spared_bytes));
    for (size_t bytes = device_free_bytes(); bytes >= 256 && hoarded < MAX_HOARD;) {
        if (cudaMalloc(&hoard[hoarded], bytes) == cudaSuccess)
            hoarded++;
        else
            bytes /= 2;
    }
    CHECK_OK(cudaFree(spared));
}

static void empty_device(void) {
    while (hoarded > 0) CHECK_OK(cudaFree(hoard[--hoarded]));
}

/* It leaves the last error set, as a careless program would. */
static bf_status fail_on_a_full_device(scene *self, const bf_slice *slice) {
    fill_device(0);
    return BF_FAILED;
}

void recovery_needs_no_device_memory(void) {
    CHECK_OK(scene_open(&run, (scene_options){.plain_malloc = true}));
    run.in_slice = fail_on_a_full_device;
    CHECK(scene_step(&run) == BF_FAILED);
    /* No kernel of this type has run yet. */
    bf_tensor unused = {run.state->gradient, 8, BF_FLOAT64};
    CHECK_OK(run.backend->zero(run.backend->context, &unused, 1));
    CHECK_OK(cudaGetLastError());
    empty_device();
    scene_check(&run);
    scene_close(&run);
}

static void pass_turn(int to, int from) {
    char token = 0;
    if (to >= 0) CHECK(write(to, &token, 1) == 1);
    if (from >= 0) CHECK(read(from, &token, 1) == 1);
}

/* The fork comes first, since a child cannot use a runtime that its parent has started. */
void slices_shrink_for_a_second_process_and_grow_back(void) {
    int down[2];
    int up[2];
    CHECK(pipe(down) == 0 && pipe(up) == 0);
    pid_t neighbour = fork();
    CHECK(neighbour >= 0);
    close(neighbour ? up[1] : down[1]);
    if (neighbour == 0) {
        pass_turn(-1, down[0]);
        fill_device(device_free_bytes() / 5);
        pass_turn(up[1], down[0]);
        empty_device();
        _Exit(0);
    }
    CHECK_OK(scene_open(&run, (scene_options){.streams = 1}));
    run.bytes_per_sample = device_free_bytes() / 2 / SCENE_SAMPLES;
    for (int i = 0; i < 2; i++) step_and_check(&run, BF_OK);
    CHECK(run.result.slices == 1);
    bf_pool_trim(run.pool);

    pass_turn(down[1], up[0]);
    for (int i = 0; i < 10; i++) step_and_check(&run, BF_OK);
    CHECK(run.result.slices >= 3);
    run.bytes_per_sample *= SCENE_SAMPLES;
    step_and_check(&run, BF_GAVE_UP);
    CHECK(strstr(run.result.message, "likely cause: another process"));
    run.bytes_per_sample /= SCENE_SAMPLES;
    step_and_check(&run, BF_OK);

    pass_turn(down[1], -1);
    int status;
    CHECK(waitpid(neighbour, &status, 0) == neighbour && status == 0);
    step_and_check(&run, BF_OK);
    CHECK(run.result.slices == 1);
    scene_close(&run);
}

/* The kernel faults later, and the slice itself only sees a lack of memory. */
static bf_status write_astray(scene *self, const bf_slice *slice) {
    bf_tensor astray = {(void *)256, 1024, BF_FLOAT32}; /* NOLINT(performance-no-int-to-ptr) */
    CHECK_OK(self->backend->zero(self->backend->context, &astray, 1));
    return BF_OUT_OF_MEMORY;
}

void a_sticky_error_is_never_retried(void) {
    CHECK_OK(scene_open(&run, (scene_options){0}));
    run.in_slice = write_astray;
    CHECK(scene_step(&run) == BF_DEVICE_LOST);
    CHECK(run.result.attempts == 1);
    CHECK(bf_cuda_status(cudaErrorMemoryAllocation) == BF_DEVICE_LOST);
    CHECK(bf_cublas_status(CUBLAS_STATUS_EXECUTION_FAILED) == BF_DEVICE_LOST);
    run.in_slice = NULL;
    CHECK(scene_step(&run) == BF_DEVICE_LOST);
    scene_close(&run);
}

void stream_capture_is_refused(void) {
    CHECK_OK(scene_open(&run, (scene_options){.streams = 2}));
    CHECK_OK(cudaStreamBeginCapture(run.streams[1], cudaStreamCaptureModeGlobal));
    CHECK(scene_step(&run) == BF_INVALID_ARGUMENT);
    CHECK(strstr(run.result.message, "captured into a graph"));
    cudaGraph_t graph;
    CHECK_OK(cudaStreamEndCapture(run.streams[1], &graph));
    step_and_check(&run, BF_OK);
    scene_close(&run);
}

void each_device_has_its_own_tuner(void) {
    static scene runs[2];
    int devices;
    CHECK_OK(cudaGetDeviceCount(&devices));
    if (devices < 2) skip_case("it needs two devices");
    for (int i = 0; i < 2; i++) CHECK_OK(scene_open(&runs[i], (scene_options){.device = i}));
    int current;
    CHECK(cudaGetDevice(&current) == cudaSuccess && current == 0);
    bf_tensor foreign = {runs[1].state, 4, BF_FLOAT32};
    CHECK(bf_tuner_register(runs[0].tuner, BF_STATE, foreign, NULL) == BF_INVALID_ARGUMENT);
    for (int step = 0; step < 4; step++) {
        CHECK_OK(cudaSetDevice(step % 2));
        if (step == 1) runs[1].bytes_per_sample = device_free_bytes() / 100;
        step_and_check(&runs[step % 2], BF_OK);
    }
    CHECK(runs[0].result.slices == 1 && runs[1].result.slices > 1);
    for (int i = 0; i < 2; i++) scene_close(&runs[i]);
}
