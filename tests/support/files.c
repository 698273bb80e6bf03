#define _XOPEN_SOURCE 700 /* NOLINT(bugprone-reserved-identifier): for nftw */
#include "files.h"

#include <ftw.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static char folder[32];

int enter_folder(void **state) {
    snprintf(folder, sizeof folder,
             "mes donn\xC3\xA9"
             "es XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    return remove(path);
}

int leave_folder(void **state) {
    limit_file_size(0);
    rig_close(state);
    return chdir("..") == 0 ? nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) : -1;
}

char *read_text(const char *path) {
    static char text[16 << 20];
    FILE *file = fopen(path, "rb");
    text[file ? fread(text, 1, sizeof text - 1, file) : 0] = '\0';
    if (file) fclose(file);
    return text;
}

void write_text(const char *path, const char *text) {
    char parent[256];
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        mkdir(parent, 0777);
    }
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

int count_in(const char *text, const char *part) {
    int count = 0;
    for (size_t length = strlen(part); *text; text++) count += strncmp(text, part, length) == 0;
    return count;
}

void limit_file_size(size_t bytes) {
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = bytes > 0 ? bytes : limit.rlim_max;
    setrlimit(RLIMIT_FSIZE, &limit);
}
