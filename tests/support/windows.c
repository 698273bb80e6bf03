#include "testing.h"

#include <windows.h>

#include <inttypes.h>

enum { KILLED = 137, MAX_SETTINGS_BYTES = 256 };

typedef struct {
    wchar_t text[4096];
} wide_text;

static wide_text wide(const char *text) {
    wide_text result = {L""};
    MultiByteToWideChar(CP_UTF8, 0, text, -1, result.text, BF_COUNT(result.text));
    return result;
}

int setenv(const char *name, const char *value, int overwrite) {
    return !SetEnvironmentVariableW(wide(name).text, wide(value).text);
}

int unsetenv(const char *name) {
    return !SetEnvironmentVariableW(wide(name).text, NULL);
}

FILE *open_file(const char *path, const char *mode) {
    return _wfopen(wide(path).text, wide(mode).text);
}

void make_folder(const char *path) {
    CreateDirectoryW(wide(path).text, NULL);
}

static wchar_t folder[64];

/* No code page but UTF-8 has all of these letters. */
int enter_new_folder(void) {
    swprintf(folder, BF_COUNT(folder), L"mes donn\u00E9es \u5B9F\u9A13 \u0416 %lu",
             GetCurrentProcessId());
    CreateDirectoryW(folder, NULL);
    return !SetCurrentDirectoryW(folder);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static bool remove_tree(const wchar_t *path) {
    if (DeleteFileW(path)) return true;
    wide_text inner;
    WIN32_FIND_DATAW entry;
    swprintf(inner.text, BF_COUNT(inner.text), L"%ls\\*", path);
    HANDLE search = FindFirstFileW(inner.text, &entry);
    for (BOOL more = search != INVALID_HANDLE_VALUE; more; more = FindNextFileW(search, &entry)) {
        swprintf(inner.text, BF_COUNT(inner.text), L"%ls\\%ls", path, entry.cFileName);
        if (entry.cFileName[wcsspn(entry.cFileName, L".")]) remove_tree(inner.text);
    }
    FindClose(search);
    return RemoveDirectoryW(path);
}

int remove_folder(const char *path) {
    return !remove_tree(wide(path).text);
}

int leave_new_folder(void) {
    wide_text path = {L"\\\\?\\"};
    GetCurrentDirectoryW(BF_COUNT(path.text) - 4, path.text + 4);
    return !SetCurrentDirectoryW(L"..") || !remove_tree(path.text);
}

/* Windows has no such limit, so the library's writes are refused here. */
static size_t most_file_bytes;

void limit_file_size(size_t bytes) {
    most_file_bytes = bytes;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
extern __typeof__(WriteFile) *__real___imp_WriteFile;

static BOOL WINAPI write_within_limit(HANDLE file, const void *bytes, DWORD count, DWORD *written,
                                      OVERLAPPED *place) {
    if (most_file_bytes == 0 || GetFileSize(file, NULL) + count <= most_file_bytes)
        return __real___imp_WriteFile(file, bytes, count, written, place);
    SetLastError(ERROR_DISK_FULL);
    return FALSE;
}

__typeof__(WriteFile) *__wrap___imp_WriteFile = write_within_limit;
/* NOLINTEND(bugprone-reserved-identifier) */

/* There is no fork. The child is this program again, and a variable tells it which function to run
 * in place of main. Addresses go as distances from one function, since the image may move. */
static const char ORDER[] = "TEST_CHILD";
#define ORIGIN ((intptr_t)be_killed)

child_process start_child(void (*program)(void), void *settings, size_t bytes) {
    char order[64 + 2 * MAX_SETTINGS_BYTES];
    assert_in_range(bytes, 0, MAX_SETTINGS_BYTES);
    int length = sprintf(order, "%" PRIdPTR " %" PRIdPTR " ", (intptr_t)program - ORIGIN,
                         (intptr_t)settings - ORIGIN);
    for (size_t i = 0; i < bytes; i++)
        length += sprintf(order + length, "%02x", ((unsigned char *)settings)[i]);
    wide_text path;
    GetModuleFileNameW(NULL, path.text, BF_COUNT(path.text));
    STARTUPINFOW start = {.cb = sizeof start};
    PROCESS_INFORMATION child;
    setenv(ORDER, order, 1);
    assert_true(CreateProcessW(path.text, NULL, NULL, NULL, FALSE, 0, NULL, NULL, &start, &child));
    unsetenv(ORDER);
    CloseHandle(child.hThread);
    return (child_process)child.hProcess;
}

/* NOLINTBEGIN(performance-no-int-to-ptr) */
__attribute__((constructor)) static void be_the_child(void) {
    char *order = getenv(ORDER);
    if (!order) return;
    void (*program)(void) = (void (*)(void))(ORIGIN + strtoll(order, &order, 10));
    unsigned char *settings = (unsigned char *)(ORIGIN + strtoll(order, &order, 10));
    for (order++; *order; order += 2)
        *settings++ = (unsigned char)strtoul((char[]){order[0], order[1], '\0'}, NULL, 16);
    program();
    _Exit(0);
}

bool finishes(child_process child) {
    DWORD code = 1;
    WaitForSingleObject((HANDLE)child, INFINITE);
    GetExitCodeProcess((HANDLE)child, &code);
    CloseHandle((HANDLE)child);
    assert_true(code == 0 || code == KILLED);
    return code == 0;
}

void kill_child(child_process child) {
    TerminateProcess((HANDLE)child, KILLED);
}

/* NOLINTEND(performance-no-int-to-ptr) */

void be_killed(void) {
    TerminateProcess(GetCurrentProcess(), KILLED);
    abort();
}
