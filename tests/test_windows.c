/* What is particular to Windows: its paths, variables, sharing of files, Ctrl-C and job objects. */
#include "support/runs.h"

#include <errno.h>
#include <windows.h>

#include "support/wrapped.h"
#include "system/system.h"

enum { MIB = 1 << 20 };

#define TOKYO "\xE6\x9D\xB1\xE4\xBA\xAC"
#define SMILE "\xF0\x9F\x99\x82"

static void learn_a_limit_with(const char *const *options) {
    rig *run = rig_open(options);
    run->limit = 100;
    rig_run(run, 3);
    assert_int_equal(run->warnings, 0);
    rig_close(NULL);
}

TEST(paths_may_be_in_any_script_and_have_either_slash) {
    write_text(TOKYO "/" SMILE ".lua", "return { max_slice = 64 }");
    learn_a_limit_with(OPTIONS("policy=" TOKYO "\\" SMILE ".lua",
                               "journal=" TOKYO "\\" SMILE ".jsonl",
                               "profile=.\\" TOKYO "/..\\" TOKYO "/" SMILE));
    assert_contains(read_text(TOKYO "/" SMILE ".jsonl"), "\"max_slice\":\"64\"");
    assert_contains(read_text(TOKYO "/" SMILE), "proven 0,64");
}

TEST(a_message_names_a_policy_without_its_folder) {
    write_text("rules/wrong.lua", "return {\r\n  min_slice = 0 }");
    rig *run;
    assert_int_equal(rig_try_option("policy=rules\\wrong.lua", &run), BF_POLICY_ERROR);
    assert_contains(run->error.message, ": wrong.lua:2: ");
    assert_int_equal(rig_try_option("policy=rules\\missing", &run), BF_POLICY_ERROR);
    assert_contains(run->error.message, "cannot read the file: No such file");
}

TEST(a_path_that_is_not_utf8_is_refused) {
    rig *run;
    assert_refused(rig_try_option("journal=caf\xE9.jsonl", &run));
    assert_contains(run->error.message, strerror(EILSEQ));
}

TEST(a_colon_in_a_name_is_refused) {
    rig *run;
    assert_refused(rig_try_option("journal=run-12:30.jsonl", &run));
    assert_refused(rig_try_option("profile=run-12:30", &run));
}

TEST(the_journal_and_the_profile_cannot_be_one_file_by_two_spellings) {
    const char *const profiles[] = {"profile=RUN.LOG", "profile=run.log.", "profile=run.log "};
    for (size_t i = 0; i < BF_COUNT(profiles); i++) {
        bf_config config = BF_CONFIG_INIT;
        config.options = OPTIONS("journal=run.log", profiles[i]);
        rig *run;
        assert_refused(rig_try_open(config, &run));
        assert_contains(run->error.message, "a file of its own");
        remove("run.log");
    }
}

TEST(a_path_may_be_longer_than_260_characters) {
    char path[BF_RESOLVED_BYTES];
    assert_int_equal(bf_file_resolve("x", path), 0);
    char verbatim[2 * BF_RESOLVED_BYTES];
    for (int i = 0; i < 4; i++) {
        sprintf(path + strlen(path), "%0100d", i);
        snprintf(verbatim, sizeof verbatim, "\\\\?\\%s", path);
        make_folder(verbatim);
        sprintf(path + strlen(path), "\\");
    }
    char option[2 * BF_RESOLVED_BYTES];
    snprintf(option, sizeof option, "profile=%ssizes", path);
    learn_a_limit_with(OPTIONS(option));
    rig *run = rig_open(OPTIONS(option));
    rig_run(run, 1);
    assert_int_equal(run->result.slice, 86);
}

TEST(variables_have_no_letter_case_and_may_be_in_any_script) {
    setenv("batchfit_Journal", TOKYO ".jsonl", 1);
    rig *run = rig_open(NULL);
    unsetenv("batchfit_Journal");
    rig_run(run, 1);
    assert_contains(read_text(TOKYO ".jsonl"), "\"event\":\"start\"");
}

static HANDLE open_as_a_scanner_does(DWORD sharing) {
    HANDLE file = CreateFileW(L"sizes", GENERIC_READ, sharing, NULL, OPEN_EXISTING, 0, NULL);
    assert_true(file != INVALID_HANDLE_VALUE);
    return file;
}

static HANDLE glance;

static void WINAPI end_the_glance(DWORD milliseconds) {
    if (glance) CloseHandle(glance);
    glance = NULL;
    SleepEx(milliseconds, FALSE);
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses the name. */
__typeof__(Sleep) *__wrap___imp_Sleep = end_the_glance;

TEST(a_profile_that_is_open_for_a_moment_is_read_and_replaced) {
    learn_a_limit_with(OPTIONS(PROFILE));
    const DWORD sharings[] = {0, FILE_SHARE_READ, FILE_SHARE_READ | FILE_SHARE_WRITE};
    const char *const names[] = {"first", "second", "third"};
    for (size_t i = 0; i < BF_COUNT(sharings); i++) {
        rig *run = rig_open(OPTIONS(PROFILE));
        run->job.name = names[i];
        glance = open_as_a_scanner_does(sharings[i]);
        rig_run(run, 1);
        assert_null(glance);
        assert_int_equal(run->warnings, 0);
        assert_contains(read_text("sizes"), run->job.name);
    }
}

TEST(a_profile_that_stays_open_warns_once_and_stays_whole) {
    learn_a_limit_with(OPTIONS(PROFILE));
    rig *run = rig_open(OPTIONS(PROFILE));
    HANDLE file = open_as_a_scanner_does(FILE_SHARE_READ);
    run->limit = 50;
    rig_run(run, 50);
    assert_int_equal(run->warnings, 1);
    assert_contains(read_text("sizes"), "fits 0,86,1");
    CloseHandle(file);
    assert_int_equal(first_slice(0), 43);
}

static HANDLE reader;

static bf_status open_the_profile(rig *self, const bf_slice *slice) {
    self->before_slice = NULL;
    reader = open_as_a_scanner_does(FILE_SHARE_READ | FILE_SHARE_WRITE);
    return BF_OK;
}

TEST(a_profile_that_is_opened_during_a_first_try_loses_only_its_note) {
    learn_a_limit_with(OPTIONS(PROFILE));
    rig *run = rig_open(OPTIONS(PROFILE));
    run->job.name = "other";
    run->before_slice = open_the_profile;
    rig_run(run, 1);
    CloseHandle(reader);
    assert_contains(read_text("sizes"), "fits 0,86,1");
    assert_null(strstr(read_text("sizes"), "\nnote "));
}

TEST(a_journal_that_is_deleted_warns_once_and_the_run_goes_on) {
    /* Wine does not tell that an open file has been deleted. */
    if (GetProcAddress(GetModuleHandleW(L"ntdll"), "wine_get_version")) skip();
    rig *run = rig_open(OPTIONS("journal=run.jsonl"));
    assert_true(DeleteFileW(L"run.jsonl"));
    run->limit = 100;
    rig_run(run, 50);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "it has been deleted");
}

static bf_tuner *interrupted_tuner;

static BOOL WINAPI on_control(DWORD event) {
    bf_tuner_interrupt(interrupted_tuner);
    return TRUE;
}

static void press_ctrl_c(void) {
    wrapped_clock.before_sleep = NULL;
    GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0);
}

/* The event goes to all on the console, so the child takes one of its own. */
static void wait_until_ctrl_c(void) {
    SetCurrentDirectoryW(L"\\"); /* or the console would keep the folder in use */
    FreeConsole();
    if (!AllocConsole()) _Exit(2);
    rig *run = rig_open(OPTIONS("max_wait_seconds=60"));
    interrupted_tuner = run->tuner;
    SetConsoleCtrlHandler(NULL, FALSE);
    SetConsoleCtrlHandler(on_control, TRUE);
    wrapped_clock.is_real = true;
    wrapped_clock.before_sleep = press_ctrl_c;
    run->limit = 0;
    _Exit(rig_step(run) != BF_INTERRUPTED);
}

TEST(ctrl_c_ends_a_wait) {
    assert_true(finishes(start_run(wait_until_ctrl_c)));
}

/* Wine keeps no limits for a job object, so the answers come from here. */
static struct {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits;
    JOBOBJECT_LIMIT_VIOLATION_INFORMATION usage;
} job;

static BOOL WINAPI query_job(HANDLE handle, JOBOBJECTINFOCLASS question, void *answer, DWORD bytes,
                             DWORD *written) {
    bool asks_limits = question == JobObjectExtendedLimitInformation;
    assert_true(asks_limits || question == JobObjectLimitViolationInformation);
    assert_int_equal(bytes, asks_limits ? sizeof job.limits : sizeof job.usage);
    memcpy(answer, asks_limits ? (void *)&job.limits : (void *)&job.usage, bytes);
    return TRUE;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses the name. */
__typeof__(QueryInformationJobObject) *__wrap___imp_QueryInformationJobObject = query_job;

TEST(the_host_has_the_room_of_its_job_object) {
    bf_reading reading;
    int64_t own_bytes = bf_system_read_heap().held_bytes;
    assert_in_range(own_bytes, 1, 100 * MIB);
    job.limits.ProcessMemoryLimit = 200 * MIB;
    job.limits.JobMemoryLimit = 300 * MIB;
    job.usage.JobMemory = 290 * MIB;
    bf_system_read_room("", &reading);
    assert_true(reading.total_bytes > 300 * MIB);

    job.limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY;
    bf_system_read_room("", &reading);
    assert_int_equal(reading.total_bytes, 200 * MIB);
    assert_near(reading.free_bytes, 200 * MIB - own_bytes, MIB);
    assert_int_equal(reading.other_bytes, 0);

    job.limits.BasicLimitInformation.LimitFlags |= JOB_OBJECT_LIMIT_JOB_MEMORY;
    bf_system_read_room("", &reading);
    assert_int_equal(reading.free_bytes, 10 * MIB);
    assert_near(reading.other_bytes, 290 * MIB - own_bytes, MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(paths_may_be_in_any_script_and_have_either_slash),
        FOLDER_TEST(a_message_names_a_policy_without_its_folder),
        FOLDER_TEST(a_path_that_is_not_utf8_is_refused),
        FOLDER_TEST(a_colon_in_a_name_is_refused),
        FOLDER_TEST(the_journal_and_the_profile_cannot_be_one_file_by_two_spellings),
        FOLDER_TEST(a_path_may_be_longer_than_260_characters),
        FOLDER_TEST(variables_have_no_letter_case_and_may_be_in_any_script),
        FOLDER_TEST(a_profile_that_is_open_for_a_moment_is_read_and_replaced),
        FOLDER_TEST(a_profile_that_stays_open_warns_once_and_stays_whole),
        FOLDER_TEST(a_profile_that_is_opened_during_a_first_try_loses_only_its_note),
        FOLDER_TEST(a_journal_that_is_deleted_warns_once_and_the_run_goes_on),
        FOLDER_TEST(ctrl_c_ends_a_wait),
        FOLDER_TEST(the_host_has_the_room_of_its_job_object),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
