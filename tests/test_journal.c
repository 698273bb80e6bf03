#include <unistd.h>

#include "core/text.h"
#include "support/runs.h"
#include "support/wrapped.h"

#define JOURNAL "journal=run.jsonl"

static int count_events(const char *event) {
    char part[64];
    snprintf(part, sizeof part, "\"event\":\"%s\"", event);
    return count_in(read_text("run.jsonl"), part);
}

TEST(every_fault_wait_skip_and_change_of_size_is_written) {
    rig *run = rig_open(OPTIONS(JOURNAL, "max_wait_seconds=0.75", "on_exhausted=skip"));
    run->limit = 100;
    int64_t faults = rig_run(run, 2);
    assert_contains(read_text("run.jsonl"), "\"move\":\"retry\",\"next_slice\":64");
    assert_contains(read_text("run.jsonl"), "\"status\":\"ok\",\"slice\":86,\"slices\":3");
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(count_events("fault"), faults + run->result.attempts);
    assert_int_equal(count_in(read_text("run.jsonl"), "\"move\":\"wait\""), 2);
    assert_contains(read_text("run.jsonl"), run->result.message);
    assert_int_equal(count_events("stop"), 0);
    rig_close(NULL);
    assert_contains(read_text("run.jsonl"), ",\"steps\":2}\n");
}

static void check_written_already(void *user, const char *message) {
    assert_contains(read_text("run.jsonl"), "\"status\":\"gave_up\"");
    ((rig *)user)->give_ups++;
}

TEST(giving_up_is_written_once_and_before_the_callback_that_may_exit) {
    rig *run = rig_open(OPTIONS(JOURNAL, "max_wait_seconds=0"));
    run->limit = 0;
    run->job.give_up = check_written_already;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_int_equal(run->give_ups, 1);
    assert_int_equal(count_events("end"), 1);
}

static bf_status do_nothing(void *user, const bf_slice *slice) {
    return BF_OK;
}

TEST(a_million_quiet_steps_write_under_a_megabyte_and_allocate_nothing) {
    rig *run = rig_open(OPTIONS(JOURNAL));
    bf_job job = BF_JOB_INIT;
    job.run_slice = do_nothing;
    int64_t allocations = wrapped_heap.allocations;
    for (int i = 0; i < 1000000; i++) {
        job.name = i % 3 ? "generator" : "discriminator";
        job.samples = 200 + i % 57;
        job.size = i;
        assert_ok(bf_step(run->tuner, &job, NULL));
    }
    assert_int_equal(wrapped_heap.allocations, allocations);
    assert_in_range(strlen(read_text("run.jsonl")), 1, 1000000);
    assert_in_range(count_events("summary"), 1000, 1200);
}

TEST(a_summary_never_goes_back_to_an_older_reading) {
    rig *run = rig_open(OPTIONS(JOURNAL));
    run->bytes_per_sample = 1;
    bf_pool_set_limit(run->pool, 777);
    rig_run(run, 600);
    size_t before_the_fall = strlen(read_text("run.jsonl"));
    bf_pool_set_limit(run->pool, 100);
    rig_run(run, 30);
    assert_contains(read_text("run.jsonl") + before_the_fall, "summary");
    assert_null(strstr(read_text("run.jsonl") + before_the_fall, "\"total_bytes\":777"));
}

TEST(a_restart_appends_and_closes_a_torn_line) {
    write_text("run.jsonl", BF_BOM "\r\n{\"v\":1,\"ev");
    rig_run(rig_open(OPTIONS(JOURNAL)), 1);
    rig_run(rig_open(OPTIONS(JOURNAL)), 1);
    assert_contains(read_text("run.jsonl"), "{\"v\":1,\"ev\n{\"v\":1,\"event\":\"start\"");
    assert_int_equal(count_events("start"), 2);
    assert_int_equal(count_in(read_text("run.jsonl"), "\n\n"), 0);
}

TEST(a_full_disk_warns_once_and_the_journal_goes_on_when_there_is_room) {
    rig *run = rig_open(OPTIONS(JOURNAL));
    run->limit = 100;
    rig_run(run, 1);
    limit_file_size(1);
    rig_run(run, 50);
    limit_file_size(0);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "cannot write the journal 'run.jsonl'");
    size_t before_gap = strlen(read_text("run.jsonl"));
    rig_run(run, 1);
    assert_contains(read_text("run.jsonl") + before_gap, "\"knowledge\"");
#ifndef _WIN32
    run = rig_open(OPTIONS("journal=/dev/full"));
    rig_run(run, 50);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "No space left");
#endif
}

#ifndef _WIN32
TEST(a_journal_whose_folder_is_deleted_warns_once_and_the_run_goes_on) {
    write_text("logs/run.jsonl", "");
    rig *run = rig_open(OPTIONS("journal=logs/run.jsonl"));
    run->limit = 100;
    rig_run(run, 1);
    assert_int_equal(remove("logs/run.jsonl") | remove("logs"), 0);
    rig_run(run, 50);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "the journal 'logs/run.jsonl': it has been deleted");
}

TEST(a_file_that_never_had_a_name_is_written) {
    FILE *nameless = tmpfile();
    char option[64];
    snprintf(option, sizeof option, "journal=/proc/self/fd/%d", fileno(nameless));
    rig *run = rig_open(OPTIONS(option));
    rig_run(run, 1);
    assert_int_equal(run->warnings, 0);
    assert_int_equal(fgetc(nameless), '{');
    fclose(nameless);
}

static bf_status print_and_fit_one(void *user, const bf_slice *slice) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (write(stream, "stray\n", 6) >= 0) _Exit(1);
    return slice->count > 1 ? BF_OUT_OF_MEMORY : BF_OK;
}

static void run_without_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) close(stream);
    bf_config config = BF_CONFIG_INIT;
    config.options = OPTIONS(JOURNAL, PROFILE);
    bf_job job = BF_JOB_INIT;
    job.samples = 4;
    job.run_slice = print_and_fit_one;
    bf_tuner *tuner;
    _Exit(bf_tuner_create(&config, &tuner, NULL) || bf_step(tuner, &job, NULL));
}

TEST(the_records_do_not_take_the_place_of_a_closed_stream) {
    assert_true(finishes(start_run(run_without_standard_streams)));
    assert_int_equal(count_events("fault"), 2);
    assert_null(strstr(read_text("run.jsonl"), "batchfit: "));
    assert_string_equal(read_text("sizes.lock"), "");
}
#endif

TEST(a_wrong_path_is_refused_at_the_start_and_nothing_is_touched) {
    write_text("model.pt", "PK weights");
    write_text("config.json", "{\n  \"v\": 1\n}");
    write_text("data.jsonl", "{\"video\": 1}");
    const char *const cases[][2] = {{"journal=missing/run.jsonl", "No such file"},
                                    {"journal=config.json", "is not a journal"},
                                    {"journal=data.jsonl", "is not a journal"},
                                    {"journal=.", "Is a directory"},
                                    {"journal=model.pt", "is not a journal"}};
    rig *run;
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        assert_refused(rig_try_option(cases[i][0], &run));
        assert_contains(run->error.message, cases[i][1]);
    }
    assert_string_equal(read_text("model.pt"), "PK weights");
}

TEST(options_can_open_change_and_close_it) {
    rig *run = rig_open(NULL);
    assert_ok(bf_tuner_set_option(run->tuner, "journal", "run.jsonl", NULL));
    assert_refused(bf_tuner_set_option(run->tuner, "journal", "missing/run.jsonl", NULL));
    assert_refused(bf_tuner_set_option(run->tuner, "profile", "./run.jsonl", NULL));
    assert_ok(bf_tuner_set_option(run->tuner, "max_wait_seconds", "1.25", NULL));
    assert_contains(read_text("run.jsonl"), "\"max_wait_seconds\":\"1.25\"");
    assert_ok(bf_tuner_set_option(run->tuner, "journal", "", NULL));
    assert_int_equal(count_events("start"), 1);
    assert_int_equal(count_events("options"), 1);
    assert_int_equal(count_events("stop"), 1);
}

TEST(a_name_stays_text_whatever_its_bytes) {
    rig *run = rig_open(OPTIONS(JOURNAL));
    run->job.name =
        "\"\\\n\x1b\xC2\x9B\xE2\x80\xA8\xC3\xA9\xF0\x9F\x99\x82\xFF\xC0\x80\xED\xA0\x80\xE2";
    rig_run(run, 1);
    assert_contains(read_text("run.jsonl"),
                    "\"name\":\"\\\"\\\\\\u000a\\u001b\\u009b\\u2028\xC3\xA9\xF0\x9F\x99\x82"
                    "\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(every_fault_wait_skip_and_change_of_size_is_written),
        FOLDER_TEST(giving_up_is_written_once_and_before_the_callback_that_may_exit),
        FOLDER_TEST(a_million_quiet_steps_write_under_a_megabyte_and_allocate_nothing),
        FOLDER_TEST(a_summary_never_goes_back_to_an_older_reading),
        FOLDER_TEST(a_restart_appends_and_closes_a_torn_line),
        FOLDER_TEST(a_full_disk_warns_once_and_the_journal_goes_on_when_there_is_room),
#ifndef _WIN32
        FOLDER_TEST(a_journal_whose_folder_is_deleted_warns_once_and_the_run_goes_on),
        FOLDER_TEST(a_file_that_never_had_a_name_is_written),
        FOLDER_TEST(the_records_do_not_take_the_place_of_a_closed_stream),
#endif
        FOLDER_TEST(a_wrong_path_is_refused_at_the_start_and_nothing_is_touched),
        FOLDER_TEST(options_can_open_change_and_close_it),
        FOLDER_TEST(a_name_stays_text_whatever_its_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
