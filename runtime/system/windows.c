/* Paths and variables are UTF-8 on this side of the header, and UTF-16 on the other, so the
 * program's code page plays no part. A file is a HANDLE, of which only 32 bits count. */
#include "system.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <errno.h>
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <psapi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "core/error.h"
#include "core/hash.h"
#include "room.h"

static int last_error(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH:
    case ERROR_BAD_NET_NAME:
    case ERROR_BAD_PATHNAME:
    case ERROR_INVALID_NAME: return ENOENT;
    case ERROR_ACCESS_DENIED: return EACCES;
    case ERROR_SHARING_VIOLATION:
    case ERROR_USER_MAPPED_FILE: return EBUSY;
    case ERROR_LOCK_VIOLATION: return EAGAIN;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
    case ERROR_DISK_QUOTA_EXCEEDED: return ENOSPC;
    case ERROR_WRITE_PROTECT: return EROFS;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY:
    case ERROR_COMMITMENT_LIMIT: return ENOMEM;
    case ERROR_FILENAME_EXCED_RANGE:
    case ERROR_INSUFFICIENT_BUFFER: return ENAMETOOLONG;
    case ERROR_NO_UNICODE_TRANSLATION: return EILSEQ;
    case ERROR_TOO_MANY_OPEN_FILES: return EMFILE;
    case ERROR_BROKEN_PIPE:
    case ERROR_NO_DATA: return EPIPE;
    default: return EIO;
    }
}

static int error_unless(BOOL succeeded) {
    return succeeded ? 0 : last_error();
}

static int64_t joined(DWORD high, DWORD low) {
    return (int64_t)((uint64_t)high << 32 | low);
}

/* ---- Clocks and the process. */

static double seconds_of(FILETIME time) {
    return (double)joined(time.dwHighDateTime, time.dwLowDateTime) * 1e-7;
}

double bf_system_seconds(void) {
    LARGE_INTEGER ticks;
    LARGE_INTEGER ticks_a_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&ticks_a_second);
    return (double)ticks.QuadPart / (double)ticks_a_second.QuadPart;
}

double bf_system_calendar_seconds(void) {
    const double from_1601_to_1970 = 11644473600.0;
    FILETIME now;
    GetSystemTimePreciseAsFileTime(&now);
    return seconds_of(now) - from_1601_to_1970;
}

double bf_system_work_seconds(void) {
    FILETIME created, ended, kernel, user;
    if (!GetThreadTimes(GetCurrentThread(), &created, &ended, &kernel, &user)) return 0;
    return seconds_of(kernel) + seconds_of(user);
}

void bf_system_sleep(double seconds) {
    Sleep((DWORD)(seconds * 1000 + 0.999));
}

/* The C library's copy of the environment misses what other libraries have set. Names have no
 * letter case here. */
bool bf_system_variable(const char *prefix, size_t index, char text[BF_VARIABLE_BYTES]) {
    enum { MOST_UNITS = BF_VARIABLE_BYTES / 3 - 1 };
    wchar_t *block = GetEnvironmentStringsW();
    bool found = false;
    for (const wchar_t *each = block; each && *each && !found; each += wcslen(each) + 1) {
        int length = WideCharToMultiByte(CP_UTF8, 0, each, (int)wcsnlen(each, MOST_UNITS), text,
                                         BF_VARIABLE_BYTES - 1, NULL, NULL);
        text[length] = '\0';
        found = _strnicmp(text, prefix, strlen(prefix)) == 0 && index-- == 0;
    }
    if (block) FreeEnvironmentStringsW(block);
    return found;
}

int64_t bf_system_process(void) {
    return GetCurrentProcessId();
}

uintptr_t bf_system_thread(void) {
    return GetCurrentThreadId();
}

uint64_t bf_system_unique(const void *owner) {
    FILETIME now;
    GetSystemTimePreciseAsFileTime(&now);
    uint64_t moment = bf_hash(0, joined(now.dwHighDateTime, now.dwLowDateTime));
    return bf_hash(bf_hash(moment, bf_system_process()), (int64_t)(intptr_t)owner);
}

/* A console would read bytes in its own code page. */
void bf_system_write_line(const char *line) {
    HANDLE console = GetStdHandle(STD_ERROR_HANDLE);
    wchar_t wide[BF_RESOLVED_BYTES];
    DWORD mode;
    DWORD written;
    int length = GetConsoleMode(console, &mode)
                     ? MultiByteToWideChar(CP_UTF8, 0, line, -1, wide, BF_RESOLVED_BYTES)
                     : 0;
    if (length > 0) {
        WriteConsoleW(console, L"batchfit: ", sizeof "batchfit: " - 1, &written, NULL);
        wide[length - 1] = L'\n';
        WriteConsoleW(console, wide, (DWORD)length, &written, NULL);
        return;
    }
    fprintf(stderr, "batchfit: %s\n", line);
    fflush(stderr);
}

static UINT shells_code_page;

static void restore_code_page(void) {
    fflush(NULL);
    SetConsoleOutputCP(shells_code_page);
}

void bf_system_prepare_output(void) {
    (void)_setmode(_fileno(stdout), _O_BINARY);
    (void)_setmode(_fileno(stderr), _O_BINARY);
    shells_code_page = GetConsoleOutputCP();
    if (SetConsoleOutputCP(CP_UTF8)) atexit(restore_code_page);
}

void *bf_system_allocate(size_t alignment, size_t bytes) {
    return _aligned_malloc(bytes, alignment);
}

void bf_system_release(void *block) {
    _aligned_free(block);
}

/* ---- Files. */

/* Virus scanners, indexers and other runs open a file for a moment, and bar others meanwhile. */
enum { BUSY_TRIES = 20, BUSY_NAP_MILLISECONDS = 10 };

/* This lifts the limit of 260 characters. For a share, "\\?\UNC" replaces the first backslash. */
static const wchar_t VERBATIM[] = L"\\\\?\\UNC";
enum { VERBATIM_UNITS = 4, VERBATIM_SHARE_UNITS = 7 };

typedef struct {
    wchar_t storage[VERBATIM_SHARE_UNITS + BF_RESOLVED_BYTES];
    const wchar_t *text;
} wide_path;

/* Verbatim paths are not tidied by the system, so that is done first. */
static int widen(const char *path, wide_path *wide) {
    wchar_t given[BF_RESOLVED_BYTES];
    wchar_t *full = wide->storage + VERBATIM_SHARE_UNITS;
    wide->text = full;
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given, BF_RESOLVED_BYTES))
        return last_error();
    DWORD length = GetFullPathNameW(given, BF_RESOLVED_BYTES, full, NULL);
    if (length == 0 || length >= BF_RESOLVED_BYTES) return length ? ENAMETOOLONG : ENOENT;
    const wchar_t *name = wcsrchr(full, L'\\');
    /* A colon in a name, as in a time of day, would make a hidden stream of another file. */
    if (name && wcschr(name, L':')) return EINVAL;
    if (full[1] == L':')
        wide->text = wmemcpy(full - VERBATIM_UNITS, VERBATIM, VERBATIM_UNITS);
    else if (full[2] != L'?' && full[2] != L'.')
        wide->text = wmemcpy(full + 1 - VERBATIM_SHARE_UNITS, VERBATIM, VERBATIM_SHARE_UNITS);
    return 0;
}

static int narrow(const wchar_t *text, char path[BF_RESOLVED_BYTES]) {
    bool is_share = wcsncmp(text, VERBATIM, VERBATIM_SHARE_UNITS) == 0;
    bool is_drive =
        wcsncmp(text, VERBATIM, VERBATIM_UNITS) == 0 && text[VERBATIM_UNITS + 1] == L':';
    text += is_share ? VERBATIM_SHARE_UNITS - 1 : is_drive ? VERBATIM_UNITS : 0;
    if (!WideCharToMultiByte(CP_UTF8, 0, text, -1, path, BF_RESOLVED_BYTES, NULL, NULL))
        return last_error();
    if (is_share) path[0] = '\\';
    return 0;
}

static HANDLE handle_of(int file) {
    return LongToHandle(file);
}

static bool is_folder(const wide_path *path) {
    DWORD attributes = GetFileAttributesW(path->text);
    return attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_DIRECTORY);
}

/* Others may read, write, rename and delete it meanwhile, as on Linux. With no access it may be a
 * folder. */
static int open_shared(const char *path, DWORD access, DWORD creation, int *file) {
    *file = BF_NO_FILE;
    wide_path wide;
    int cause = widen(path, &wide);
    for (int tries = 0; cause == 0 || (cause == EBUSY && tries < BUSY_TRIES); tries++) {
        if (tries > 0) Sleep(BUSY_NAP_MILLISECONDS);
        HANDLE handle = CreateFileW(
            wide.text, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
            creation, access ? FILE_ATTRIBUTE_NORMAL : FILE_FLAG_BACKUP_SEMANTICS, NULL);
        *file = HandleToLong(handle);
        if (handle != INVALID_HANDLE_VALUE) return 0;
        cause = last_error();
    }
    return cause == EACCES && is_folder(&wide) ? EISDIR : cause;
}

static int examine_open(int file, bf_file_facts *facts, bool *is_directory) {
    BY_HANDLE_FILE_INFORMATION found;
    DWORD type = GetFileType(handle_of(file));
    /* What has no number of its own is not mistaken for another file. */
    *facts = (bf_file_facts){.is_pipe = type == FILE_TYPE_PIPE, .device = UINT64_MAX - type};
    *is_directory = false;
    if (type != FILE_TYPE_DISK) return 0;
    if (!GetFileInformationByHandle(handle_of(file), &found)) return last_error();
    *is_directory = (found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
    *facts = (bf_file_facts){!*is_directory, false, joined(found.nFileSizeHigh, found.nFileSizeLow),
                             found.dwVolumeSerialNumber,
                             (uint64_t)joined(found.nFileIndexHigh, found.nFileIndexLow)};
    return 0;
}

const char *bf_file_name(const char *path) {
    const char *name = path[0] && path[1] == ':' ? path + 2 : path;
    for (const char *at = name; *at; at++)
        if (*at == '/' || *at == '\\') name = at + 1;
    return name;
}

int bf_file_examine(const char *path, bf_file_facts *facts) {
    int file;
    bool is_directory;
    *facts = (bf_file_facts){0};
    int cause =
        path ? open_shared(path, 0, OPEN_EXISTING, &file) : bf_file_open_to_read(NULL, &file);
    if (cause == 0) cause = examine_open(file, facts, &is_directory);
    bf_file_close(&file);
    return cause;
}

int bf_file_open_to_read(const char *path, int *file) {
    if (path) return open_shared(path, GENERIC_READ, OPEN_EXISTING, file);
    HANDLE copy = NULL;
    BOOL copied = DuplicateHandle(GetCurrentProcess(), GetStdHandle(STD_INPUT_HANDLE),
                                  GetCurrentProcess(), &copy, 0, FALSE, DUPLICATE_SAME_ACCESS);
    *file = copied ? HandleToLong(copy) : BF_NO_FILE;
    return copied ? 0 : EBADF;
}

static DWORD one_go(size_t bytes) {
    return (DWORD)(bytes < INT32_MAX ? bytes : INT32_MAX);
}

/* A pipe ends with an error. */
int bf_file_read_some(int file, char *bytes, size_t capacity, size_t *length) {
    DWORD count = 0;
    int cause = error_unless(ReadFile(handle_of(file), bytes, one_go(capacity), &count, NULL));
    *length = count;
    return cause == EPIPE ? 0 : cause;
}

int bf_file_anchor(const char *path, char anchored[BF_RESOLVED_BYTES]) {
    wide_path wide = {L"", NULL};
    int cause = widen(path, &wide);
    return cause == 0 ? narrow(wide.text, anchored) : cause;
}

/* Some drives, such as RAM disks, cannot tell where links lead. */
static int resolve_open(int file, const char *path, char resolved[BF_RESOLVED_BYTES]) {
    wide_path wide;
    DWORD length = GetFinalPathNameByHandleW(handle_of(file), wide.storage, BF_RESOLVED_BYTES, 0);
    if (length == 0) return bf_file_anchor(path, resolved);
    return length < BF_RESOLVED_BYTES ? narrow(wide.storage, resolved) : ENAMETOOLONG;
}

static int resolve_missing(const char *given, char resolved[BF_RESOLVED_BYTES]) {
    /* This drops a dot or a space at the end of the name, as opening it would. */
    char path[BF_RESOLVED_BYTES];
    int cause = bf_file_anchor(given, path);
    if (cause != 0) return cause;
    const char *name = bf_file_name(path);
    char folder[BF_RESOLVED_BYTES];
    snprintf(folder, sizeof folder, "%.*s", (int)(name - path), path);
    int file;
    cause = open_shared(folder, 0, OPEN_EXISTING, &file);
    if (cause == 0) cause = resolve_open(file, folder, resolved);
    bf_file_close(&file);
    if (cause != 0) return cause;
    size_t length = strlen(resolved);
    length -= resolved[length - 1] == '\\';
    size_t room = BF_RESOLVED_BYTES - length;
    return (size_t)snprintf(resolved + length, room, "\\%s", name) < room ? 0 : ENAMETOOLONG;
}

int bf_file_resolve(const char *path, char resolved[BF_RESOLVED_BYTES]) {
    int file;
    bf_file_facts facts;
    bool is_directory;
    int cause = open_shared(path, 0, OPEN_EXISTING, &file);
    if (cause != 0) return cause == ENOENT ? resolve_missing(path, resolved) : cause;
    cause = examine_open(file, &facts, &is_directory);
    if (cause == 0 && !facts.is_regular) cause = is_directory ? EISDIR : EINVAL;
    if (cause == 0) cause = resolve_open(file, path, resolved);
    bf_file_close(&file);
    return cause;
}

/* Without the right to write elsewhere, each write goes to the end, whoever else appends. */
int bf_file_open_to_append(const char *path, int *file) {
    return open_shared(path, GENERIC_READ | FILE_APPEND_DATA, OPEN_ALWAYS, file);
}

bool bf_file_is_deleted(int file) {
    FILE_STANDARD_INFO found;
    return GetFileType(handle_of(file)) == FILE_TYPE_DISK &&
           GetFileInformationByHandleEx(handle_of(file), FileStandardInfo, &found, sizeof found) &&
           (found.DeletePending || found.NumberOfLinks == 0);
}

static OVERLAPPED place_at(int64_t offset) {
    OVERLAPPED place = {0};
    place.Offset = (DWORD)offset;
    place.OffsetHigh = (DWORD)(offset >> 32);
    return place;
}

size_t bf_file_peek(int file, int64_t offset, char *bytes, size_t capacity) {
    bf_file_facts facts;
    bool is_directory;
    if (examine_open(file, &facts, &is_directory) != 0 || facts.bytes == 0) return 0;
    OVERLAPPED place = place_at(offset < 0 ? facts.bytes + offset : offset);
    DWORD count;
    return ReadFile(handle_of(file), bytes, one_go(capacity), &count, &place) ? count : 0;
}

int bf_file_append(int file, const char *bytes, size_t length) {
    for (DWORD count; length > 0; bytes += count, length -= count) {
        if (!WriteFile(handle_of(file), bytes, one_go(length), &count, NULL)) return last_error();
        if (count == 0) return EIO;
    }
    return 0;
}

void bf_file_close(int *file) {
    if (*file != BF_NO_FILE) CloseHandle(handle_of(*file));
    *file = BF_NO_FILE;
}

int bf_file_write(const char *path, const char *bytes, size_t length) {
    int file;
    int cause = open_shared(path, GENERIC_WRITE, CREATE_ALWAYS, &file);
    if (cause != 0) return cause;
    cause = bf_file_append(file, bytes, length);
    if (!CloseHandle(handle_of(file)) && cause == 0) cause = last_error();
    if (cause != 0) bf_file_remove(path);
    return cause;
}

bool bf_file_exists(const char *path) {
    wide_path wide;
    return widen(path, &wide) == 0 && GetFileAttributesW(wide.text) != INVALID_FILE_ATTRIBUTES;
}

/* A file that is open anywhere cannot be replaced, and the error is then a denial of access. */
int bf_file_rename(const char *from, const char *to) {
    wide_path source;
    wide_path target;
    int cause = widen(from, &source);
    if (cause == 0) cause = widen(to, &target);
    if (cause != 0) return cause;
    for (int tries = 1;; tries++) {
        cause = error_unless(MoveFileExW(source.text, target.text, MOVEFILE_REPLACE_EXISTING));
        if ((cause != EACCES && cause != EBUSY) || tries == BUSY_TRIES) return cause;
        Sleep(BUSY_NAP_MILLISECONDS);
    }
}

int bf_file_remove(const char *path) {
    wide_path wide;
    int cause = widen(path, &wide);
    return cause == 0 ? error_unless(DeleteFileW(wide.text)) : cause;
}

static int lock_byte(int file, int32_t number, DWORD kind) {
    OVERLAPPED place = place_at(number);
    return error_unless(
        LockFileEx(handle_of(file), kind | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &place));
}

int bf_file_try_lock(int file, int32_t number) {
    return lock_byte(file, number, LOCKFILE_EXCLUSIVE_LOCK);
}

/* Trying is the only way to ask. A shared lock does not mislead others who ask at the same time. */
bool bf_file_is_locked(int file, int32_t number) {
    int cause = lock_byte(file, number, 0);
    if (cause == 0) bf_file_unlock(file, number);
    return cause == EAGAIN;
}

void bf_file_unlock(int file, int32_t number) {
    OVERLAPPED place = place_at(number);
    UnlockFileEx(handle_of(file), 0, 1, 0, &place);
}

/* ---- The machine's memory.
 *
 * Windows counts memory when it is committed, not when it is touched, and refuses what would pass a
 * limit. A job object, which is what containers and schedulers use, limits each of its processes,
 * or all together. */

static int64_t read_committed_bytes(void) {
    PROCESS_MEMORY_COUNTERS counters;
    return K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters)
               ? (int64_t)counters.PagefileUsage
               : BF_UNKNOWN;
}

bf_heap bf_system_read_heap(void) {
    return (bf_heap){read_committed_bytes(), 0};
}

static void read_job(int64_t own_bytes, bf_reading *reading) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits;
    if (!QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &limits, sizeof limits,
                                   NULL))
        return;
    DWORD flags = limits.BasicLimitInformation.LimitFlags;
    if (flags & JOB_OBJECT_LIMIT_PROCESS_MEMORY)
        bf_room_tighten(reading, (int64_t)limits.ProcessMemoryLimit, own_bytes, own_bytes);
    if (!(flags & JOB_OBJECT_LIMIT_JOB_MEMORY)) return;
    JOBOBJECT_LIMIT_VIOLATION_INFORMATION usage;
    int64_t used = own_bytes;
    if (QueryInformationJobObject(NULL, JobObjectLimitViolationInformation, &usage, sizeof usage,
                                  NULL))
        used = bf_max(used, (int64_t)usage.JobMemory);
    bf_room_tighten(reading, (int64_t)limits.JobMemoryLimit, used, own_bytes);
}

bool bf_system_drivers_spill(void) {
    return true;
}

void bf_system_read_room(const char *root, bf_reading *reading) {
    bf_room_begin(reading);
    int64_t own_bytes = read_committed_bytes();
    MEMORYSTATUSEX machine = {.dwLength = sizeof machine};
    if (GlobalMemoryStatusEx(&machine)) {
        bf_room_tighten(reading, (int64_t)machine.ullTotalPhys,
                        (int64_t)(machine.ullTotalPhys - machine.ullAvailPhys), own_bytes);
        bf_room_tighten(reading, (int64_t)machine.ullTotalPageFile,
                        (int64_t)(machine.ullTotalPageFile - machine.ullAvailPageFile), own_bytes);
    }
    read_job(own_bytes, reading);
}
