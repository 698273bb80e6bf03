#include "runs.h"

child_process start_run(void (*program)(void)) {
    return start_run_with(program, NULL, 0);
}

child_process start_run_with(void (*program)(void), void *settings, size_t bytes) {
    rig_close(NULL);
    return start_child(program, settings, bytes);
}

int64_t first_slice(int warnings) {
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 1), 0);
    assert_int_equal(run->warnings, warnings);
    return run->result.slice;
}
