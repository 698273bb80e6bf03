/* A policy's file changes while its job runs. */
#include "support/files.h"
#include "support/wrapped.h"

#define PLAN(answer) "plan = function(step) return " #answer " end"

static rig *open_with_file(const char *text, const char *option) {
    write_text("mine.lua", text);
    return rig_open(OPTIONS("policy=mine.lua", "reload_seconds=0", option));
}

static int64_t next_slice(rig *run) {
    assert_ok(rig_step(run));
    return run->result.slice;
}

static int64_t slice_after(rig *run, const char *text) {
    write_text("mine.lua", text);
    return next_slice(run);
}

TEST(hooks_and_options_come_and_go_with_the_file) {
    rig *run = open_with_file("return {}", NULL);
    assert_int_equal(slice_after(run, "return { max_slice = 64 }"), 64);
    assert_int_equal(slice_after(run, "return { max_slice = 32 }"), 32);
    assert_int_equal(slice_after(run, "return { " PLAN(128) " }"), 128);
    assert_int_equal(slice_after(run, "return {}"), 256);
    rig_run(run, 3);
    assert_int_equal(count_in(run->log, "reloaded policy"), 4);
    assert_int_equal(run->warnings, 0);
}

TEST(the_program_still_wins) {
    rig *run = open_with_file("return { max_slice = 8 }", "max_slice=64");
    assert_int_equal(slice_after(run, "return { max_slice = 16 }"), 64);
    assert_int_equal(slice_after(run, "return {}"), 64);
}

TEST(a_wrong_file_is_reported_once_and_the_old_policy_stays_whole) {
    const char *const wrong[] = {
        "return { max_slice = 8, plan = funct",
        "",
        "return { max_slice = 8, min_slise = 1 }",
        "return { max_slice = 8, remedies = 'nonesuch' }",
        "return { max_slice = 8, profile = 'new', journal = 'no/such/folder' }",
        "while true do end"};
    const char *good = "return { max_slice = 64, journal = 'run.jsonl', " PLAN(
        step.totals.steps % 2 == 1 and 32) " }";
    for (size_t i = 0; i < BF_COUNT(wrong); i++) {
        remove("run.jsonl");
        rig *run = open_with_file(good, NULL);
        for (int step = 0; step < 6; step++)
            assert_int_equal(slice_after(run, wrong[i]), step % 2 ? 32 : 64);
        assert_int_equal(run->warnings, 1);
        assert_contains(run->log, "cannot reload");
        assert_int_equal(count_in(read_text("run.jsonl"), "\"event\":\"end\""), 6);
        assert_int_equal(slice_after(run, "return { max_slice = 16 }"), 16);
    }
}

TEST(a_file_may_be_missing_for_a_moment) {
    rig *run = open_with_file("return { max_slice = 64 }", NULL);
    remove("mine.lua");
    assert_int_equal(next_slice(run), 64);
    assert_int_equal(slice_after(run, "return { max_slice = 64 }"), 64);
    assert_string_equal(run->log, "");
    remove("mine.lua");
    rig_run(run, 5);
    assert_int_equal(run->warnings, 1);
}

TEST(a_hook_that_failed_comes_back_and_the_runs_clock_goes_on) {
    rig *run = open_with_file("return { " PLAN(step.no.such) " }", NULL);
    assert_int_equal(next_slice(run), 256);
    wrapped_clock.slept_seconds += 1000;
    assert_int_equal(slice_after(run, "return { " PLAN(step.elapsed_seconds > 999 and 8) " }"), 8);
}

TEST(the_file_is_looked_at_only_when_due_or_asked_for) {
    write_text("mine.lua", "return { reload_seconds = 600 }");
    rig *run = rig_open(OPTIONS("policy=mine.lua"));
    assert_int_equal(slice_after(run, "return { max_slice = 64 }"), 256);
    wrapped_clock.slept_seconds += 600;
    assert_int_equal(next_slice(run), 64);
    assert_contains(run->log, "no longer sets reload_seconds");
    wrapped_clock.slept_seconds += 600;
    assert_int_equal(slice_after(run, "return { max_slice = 32 }"), 64);
    assert_ok(bf_tuner_reload_policy(run->tuner, NULL));
    assert_int_equal(slice_after(run, "return 5"), 32);
    assert_int_equal(bf_tuner_reload_policy(run->tuner, &run->error), BF_POLICY_ERROR);
    assert_contains(run->error.message, "must return a table");
}

TEST(a_shipped_policy_has_no_file) {
    rig *run = rig_open(OPTIONS("policy=overnight", "reload_seconds=1"));
    assert_contains(run->log, "reload_seconds has no effect");
    assert_int_equal(bf_tuner_reload_policy(run->tuner, NULL), BF_POLICY_ERROR);
    assert_refused(bf_tuner_reload_policy(NULL, NULL));
}

TEST(the_journal_records_new_options_and_may_move) {
    rig *run = open_with_file("return { journal = 'a' }", NULL);
    slice_after(run, "return { journal = 'a', max_slice = 64 }");
    assert_contains(strstr(read_text("a"), "\"event\":\"options\""), "\"max_slice\":\"64\"");
    slice_after(run, "return { journal = 'b' }");
    assert_contains(read_text("a"), "\"event\":\"stop\"");
    assert_contains(read_text("b"), "\"event\":\"end\"");
}

TEST(looking_allocates_nothing_and_a_reload_without_memory_changes_nothing) {
    rig *run = open_with_file("return { " PLAN(64) " }", NULL);
    next_slice(run);
    int64_t allocations = wrapped_heap.allocations;
    rig_run(run, 10);
    assert_int_equal(wrapped_heap.allocations, allocations);
    run = open_with_file("return { " PLAN(64) " }", "reload_seconds=none");
    write_text("mine.lua", "return { journal = 'j', profile = 'p', " PLAN(32) " }");
    int failures = 0;
    for (;; failures++) {
        assert_int_equal(next_slice(run), 64);
        int64_t live_blocks = wrapped_heap.live_blocks;
        wrapped_heap.fails_at = wrapped_heap.allocations + failures + 1;
        bf_status status = bf_tuner_reload_policy(run->tuner, NULL);
        wrapped_heap.fails_at = 0;
        if (status == BF_OK) break;
        assert_int_equal(status, BF_OUT_OF_MEMORY);
        assert_int_equal(wrapped_heap.live_blocks, live_blocks);
    }
    assert_true(failures >= 5);
    assert_int_equal(next_slice(run), 32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(hooks_and_options_come_and_go_with_the_file),
        FOLDER_TEST(the_program_still_wins),
        FOLDER_TEST(a_wrong_file_is_reported_once_and_the_old_policy_stays_whole),
        FOLDER_TEST(a_file_may_be_missing_for_a_moment),
        FOLDER_TEST(a_hook_that_failed_comes_back_and_the_runs_clock_goes_on),
        FOLDER_TEST(the_file_is_looked_at_only_when_due_or_asked_for),
        FOLDER_TEST(a_shipped_policy_has_no_file),
        FOLDER_TEST(the_journal_records_new_options_and_may_move),
        FOLDER_TEST(looking_allocates_nothing_and_a_reload_without_memory_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
