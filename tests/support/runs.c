#include "runs.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

pid_t start_run(void (*program)(void)) {
    rig_close(NULL);
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0) return child;
    program();
    _Exit(0);
}

bool finishes(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status == 0;
}

int64_t first_slice(int warnings) {
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 1), 0);
    assert_int_equal(run->warnings, warnings);
    return run->result.slice;
}
