#include "files.h"

int enter_folder(void **state) {
    return enter_new_folder();
}

int leave_folder(void **state) {
    limit_file_size(0);
    rig_close(state);
    return leave_new_folder();
}

char *read_text(const char *path) {
    static char text[16 << 20];
    FILE *file = open_file(path, "rb");
    text[file ? fread(text, 1, sizeof text - 1, file) : 0] = '\0';
    if (file) fclose(file);
    return text;
}

void write_text(const char *path, const char *text) {
    char parent[256];
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        make_folder(parent);
    }
    FILE *file = open_file(path, "wb");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

int count_in(const char *text, const char *part) {
    int count = 0;
    for (size_t length = strlen(part); *text; text++) count += strncmp(text, part, length) == 0;
    return count;
}
