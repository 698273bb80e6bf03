#define _XOPEN_SOURCE 700 /* NOLINT(bugprone-reserved-identifier): for nftw */
#include <ftw.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "testing.h"

FILE *open_file(const char *path, const char *mode) {
    return fopen(path, mode);
}

void make_folder(const char *path) {
    mkdir(path, 0777);
}

static char folder[32];

int enter_new_folder(void) {
    snprintf(folder, sizeof folder,
             "mes donn\xC3\xA9"
             "es XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    return remove(path);
}

int remove_folder(const char *path) {
    return nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int leave_new_folder(void) {
    return chdir("..") || remove_folder(folder);
}

void limit_file_size(size_t bytes) {
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = bytes > 0 ? bytes : limit.rlim_max;
    setrlimit(RLIMIT_FSIZE, &limit);
}

child_process start_child(void (*program)(void), void *settings, size_t bytes) {
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0) return child;
    program();
    _Exit(0);
}

bool finishes(child_process child) {
    int status;
    assert_int_equal(waitpid((pid_t)child, &status, 0), child);
    assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status == 0;
}

void kill_child(child_process child) {
    kill((pid_t)child, SIGKILL);
}

void be_killed(void) {
    raise(SIGKILL);
    abort();
}
