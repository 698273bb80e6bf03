/* Usage: gpu_cases [name]    With a name, runs that case in this process. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "scene.h"

enum { SKIPPED = 77 };

#define CASE(name)                                                                                 \
    { #name, name }

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(kernels_match_plain_arithmetic),
    CASE(kernels_pass_two_billion_elements),
    CASE(a_failed_malloc_mid_step_leaves_no_trace),
    CASE(a_step_does_not_wait_for_the_device),
    CASE(recovery_needs_no_device_memory),
    CASE(slices_shrink_for_a_second_process_and_grow_back),
    CASE(a_sticky_error_is_never_retried),
    CASE(stream_capture_is_refused),
    CASE(each_device_has_its_own_tuner),
#ifdef HAS_GPU_NETWORK
    CASE(the_network_matches_the_cpus),
    CASE(the_network_survives_each_failed_allocation),
    CASE(recomputing_gives_the_same_bits_in_less_memory),
    CASE(recomputing_survives_each_failed_allocation),
    CASE(the_workspace_shrinks_before_slices_and_comes_back),
    CASE(the_network_goes_through_a_squeeze),
#endif
};

void skip_case(const char *reason) {
    printf("skipped: %s\n", reason);
    fflush(stdout);
    _Exit(SKIPPED);
}

/* Prints the card, or why there is none. */
static void name_the_device(void) {
    bf_cuda *cuda;
    bf_error error = BF_ERROR_INIT;
    if (bf_cuda_create(NULL, &cuda, &error) != BF_OK) skip_case(error.message);
    struct cudaDeviceProp properties;
    CHECK_OK(cudaGetDeviceProperties(&properties, 0));
    printf("device: %s\n", properties.name);
    bf_cuda_destroy(cuda);
}

static int run_in_child(const char *program, const char *name) {
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        execl(program, program, name, (char *)NULL);
        _Exit(1);
    }
    int status = 0;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

int main(int argc, char **argv) {
    size_t count = sizeof cases / sizeof cases[0];
    if (argc > 1) {
        void (*run)(void) = strcmp(argv[1], "device") == 0 ? name_the_device : NULL;
        for (size_t i = 0; i < count; i++)
            if (strcmp(argv[1], cases[i].name) == 0) run = cases[i].run;
        CHECK(run);
        run();
        return 0;
    }
    int opened = run_in_child(argv[0], "device");
    if (opened != 0) return opened;
    int failed = 0;
    int skipped = 0;
    for (size_t i = 0; i < count; i++) {
        int status = run_in_child(argv[0], cases[i].name);
        printf("%-7s %s\n",
               status == 0         ? "ok"
               : status == SKIPPED ? "SKIPPED"
                                   : "FAILED",
               cases[i].name);
        skipped += status == SKIPPED;
        failed += status != 0 && status != SKIPPED;
    }
    printf("%d passed, %d failed, %d skipped\n", (int)count - failed - skipped, failed, skipped);
    return failed > 0;
}
