/* Hooks that skip a batch or end the run, and answers that are not followed. */
#include "support/scripted.h"
#include "support/wrapped.h"
#include "tuner/tuner.h"

TEST(a_stop_from_plan_runs_nothing_and_a_last_evaluation_still_runs) {
    rig *run = rig_open_policy(
        "return { plan = function(s) return s.totals.steps >= 2 and 'stop', 'enough' end }",
        OPTIONS("log=quiet"));
    rig_run(run, 2);
    assert_int_equal(rig_map(run), BF_STOPPED);
    assert_string_equal(run->trail, "");
    assert_int_equal(run->give_ups, 1);
    assert_contains(run->log, "eval step 1: stopped, as the policy asks (enough)");
    assert_ok(rig_map(run));
    assert_int_equal(rig_step(run), BF_STOPPED);
    assert_string_equal(run->trail, "");
    assert_int_equal(run->warnings, 2);
    assert_int_equal(tuner_stats(run->tuner, NULL).give_ups, 0);
}

TEST(a_stop_from_on_oom_comes_after_the_rollback) {
    rig *run = rig_open_policy("return { on_oom = function() return 'stop' end }", NULL);
    run->limit = 100;
    assert_int_equal(rig_step(run), BF_STOPPED);
    assert_string_equal(run->trail, "256!");
    assert_int_equal(run->roll_backs, 1);
    assert_int_equal(run->give_ups, 1);
    assert_contains(run->result.message, "asks, after out of memory at slice 256");
}

TEST(a_stop_from_on_commit_keeps_that_step_and_ends_the_next_once) {
    rig *run = rig_open_policy(
        "return { on_commit = function(s) if s.index == 1 then return 'stop', 'done' end end }",
        NULL);
    assert_ok(rig_step(run));
    assert_string_equal(run->trail, "256 update");
    assert_int_equal(run->give_ups, 0);
    run->job.name = "other";
    assert_int_equal(rig_step(run), BF_STOPPED);
    assert_string_equal(run->trail, "");
    assert_contains(run->result.message, "(done)");
    rig_run(run, 2);
    assert_int_equal(run->give_ups, 1);
}

TEST(skips_from_plan_are_counted_logged_and_bounded) {
    rig *run = rig_open_policy("return { plan = function(s) return s.size > 9 and 'skip' end }",
                               OPTIONS("log=quiet", "max_skips=2"));
    run->job.size = 10;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_string_equal(run->trail, "");
    assert_int_equal(count_in(run->log, "skipped a batch of 256 (size 10) without running"), 2);
    assert_int_equal(run->give_ups, 0);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message, "max_skips=2");
    assert_null(strstr(run->log, "memory"));
    bf_stats stats = tuner_stats(run->tuner, NULL);
    assert_true(stats.skips == 2 && stats.samples_skipped == 512 && stats.faults == 0);
    run->job.size = 9;
    rig_run(run, 1);
}

TEST(a_plan_that_is_asked_again_after_a_check_may_end_the_step) {
    scripted_open(BF_SLICING_INEXACT, 1 << 20,
                  "return { plan = function(s) return s.exact == false and 'stop' or 8 end }",
                  NULL);
    assert_int_equal(scripted_step(), BF_STOPPED);
    assert_string_equal(scripted.trail, "?");
}

TEST(each_hook_can_tell_a_probe_from_a_surprise) {
    rig *run = rig_open_policy("local function show(hook) return function(s)\n"
                               "  print(hook, s.index, s.slice, s.probe) end end\n"
                               "return { plan = show 'plan', on_oom = show 'on_oom',\n"
                               "  on_commit = show 'on_commit' }",
                               OPTIONS("log=debug"));
    run->limit = 100;
    rig_run(run, 12);
    assert_contains(run->log, "plan 1 256 false\npolicy: on_oom 1 256 false");
    assert_contains(run->log, "on_commit 1 64 false");
    assert_contains(run->log, "plan 2 86 true");
    assert_contains(run->log, "on_commit 2 86 true");
    assert_contains(run->log, "plan 3 86 false");
    int failed_probes = count_in(run->log, "(a probe)");
    assert_true(failed_probes > 0);
    assert_int_equal(count_in(run->log, " 128 true\npolicy: on_oom"), failed_probes);
    assert_int_equal(count_in(run->log, " 128 true"), 2 * failed_probes);
}

TEST(hooks_see_the_runs_time_and_totals) {
    rig *run = rig_open_policy(
        "return { plan = function(s) local all, own = s.totals, s.job_totals\n"
        "  print(s.evaluates, all.steps, all.samples, all.faults, all.skips, all.waited_seconds,\n"
        "    own.steps, s.elapsed_seconds // 1000, s.seconds_left // 1000, s.time > 1e9) end }",
        OPTIONS("deadline_seconds=9900", "max_wait_seconds=0.25", "on_exhausted=skip",
                "min_slice=256"));
    rig_run(run, 2);
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    run->limit = 256;
    wrapped_clock.slept_seconds += 3000;
    assert_ok(rig_map(run));
    assert_contains(run->log, "policy: true 2 512 2 1 0.25 0 3.0 6.0 true");
}

TEST(an_answer_that_is_not_followed_is_reported_once_and_the_hook_stays) {
    const struct {
        const char *hook, *answer, *option, *words;
        bf_status failure;
    } cases[] = {
        {"on_commit", "8", NULL, "its only answer", BF_OUT_OF_MEMORY},
        {"on_commit", "'skip'", NULL, "its only answer", BF_OUT_OF_MEMORY},
        {"plan", "8, { 'recompute' }", NULL, "more values", BF_OUT_OF_MEMORY},
        {"plan", "{ remedies = { 'recompute' } }", NULL, "not in step.offered", BF_OUT_OF_MEMORY},
        {"plan", "8", "exact=require", "stays whole", BF_OUT_OF_MEMORY},
        {"plan", "2", "min_slice=4", "min_slice", BF_OUT_OF_MEMORY},
        {"plan", "64", "max_slice=32", "max_slice", BF_OUT_OF_MEMORY},
        {"plan", "256", NULL, "has been too large", BF_TOO_LARGE},
        {"plan", "'skip'", "max_skips=0", "after max_skips", BF_OUT_OF_MEMORY},
        {"on_oom", "'skip'", "max_skips=0", "after max_skips", BF_OUT_OF_MEMORY},
        {"on_oom", "'wait'", NULL, "max_wait_seconds", BF_OUT_OF_MEMORY},
        {"on_oom", "'wait'", NULL, "no wait cures", BF_TOO_LARGE},
        {"on_oom", "s.slice", NULL, "no less than what failed", BF_OUT_OF_MEMORY},
        {"on_oom", "8", "exact=require", "stays whole", BF_OUT_OF_MEMORY},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        char text[256];
        snprintf(text, sizeof text, "return { %s = function(s) print(s.index) return %s end }",
                 cases[i].hook, cases[i].answer);
        rig *run = rig_open_policy(text, OPTIONS("max_wait_seconds=0", cases[i].option));
        run->failure = cases[i].failure;
        for (run->limit = 64; run->limit > 4; run->limit /= 2) rig_step(run);
        assert_contains(run->log, cases[i].words);
        assert_int_equal(count_in(run->log, "reported only once"), 1);
        assert_contains(run->log, "policy: 4");
    }
}

TEST(sizes_past_the_limit_of_one_step_are_reported) {
    rig *run = rig_open_policy("return { on_oom = function(s) return s.slice - 1 end }", NULL);
    run->job.samples = 1024;
    run->limit = 4;
    assert_ok(rig_step(run));
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "too many sizes");
}

static void suspect_each_slice(bf_action action, bf_outcome *outcome) {
    if (action == BF_RUN_SLICE) *outcome = (bf_outcome){.status = BF_FAILED, .suspect = true};
}

TEST(a_stop_does_not_hide_an_error_that_only_suggests_a_fault) {
    scripted_open(BF_SLICING_EXACT, 1 << 20, "return { on_oom = function() return 'stop' end }",
                  NULL);
    scripted.meddle = suspect_each_slice;
    assert_int_equal(scripted_step(), BF_FAILED);
    assert_contains(scripted.log, "ends with that error");
}

TEST(an_answer_that_is_followed_is_not_reported) {
    const char *answers[] = {"100", "math.huge", "0", "false", "nil, nil", "{ remedies = {} }"};
    for (size_t i = 0; i < BF_COUNT(answers); i++) {
        char text[128];
        snprintf(text, sizeof text, "return { plan = function() return %s end }", answers[i]);
        rig *run = rig_open_policy(text, NULL);
        rig_run(run, 1);
        assert_int_equal(run->warnings, 0);
    }
}

static bf_status take_100_seconds_once(rig *run, const bf_slice *slice) {
    wrapped_clock.slept_seconds += tuner_stats(run->tuner, NULL).steps == 1 ? 100 : 20;
    return BF_OK;
}

TEST(deadline_leaves_room_for_the_longest_step_and_a_checkpoint) {
    rig *run =
        rig_open(OPTIONS("policy=deadline", "deadline_seconds=1000", "checkpoint_seconds=50"));
    run->before_slice = take_100_seconds_once;
    double began_at = wrapped_clock.slept_seconds;
    for (int i = 0; i < 100 && rig_step(run) == BF_OK; i++) continue;
    assert_contains(run->result.message, "until the deadline");
    assert_in_range(wrapped_clock.slept_seconds - began_at, 839, 861);
    run->limit = 64;
    assert_ok(rig_map(run));
    assert_int_equal(run->warnings, 1);
}

static bf_status take_20_seconds(rig *run, const bf_slice *slice) {
    wrapped_clock.slept_seconds += 20;
    return BF_OK;
}

TEST(deadline_leaves_room_for_a_whole_evaluation_that_must_finish) {
    rig *run =
        rig_open(OPTIONS("policy=deadline", "deadline_seconds=1000", "checkpoint_seconds=50"));
    run->tuner->host->machine.stop.finishes_evaluations = true;
    run->before_slice = take_20_seconds;
    double began_at = wrapped_clock.slept_seconds;
    for (int i = 0; i < 100 && rig_step(run) == BF_OK; i++)
        for (int batch = 0; batch < 10; batch++) assert_ok(rig_map(run));
    assert_contains(run->result.message, "until the deadline");
    assert_in_range(wrapped_clock.slept_seconds - began_at, 879, 890);
    assert_int_equal(run->warnings, 1);
}

TEST(deadline_does_not_wait_past_it) {
    rig *run =
        rig_open(OPTIONS("policy=deadline", "deadline_seconds=100", "checkpoint_seconds=10"));
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_STOPPED);
    assert_in_range(run->result.waited_seconds, 60, 90);
}

TEST(a_deadline_may_be_a_time_and_one_that_nothing_reads_is_reported) {
    assert_int_equal(rig_step(rig_open(OPTIONS("policy=deadline", "deadline_time=1000000000"))),
                     BF_STOPPED);
    rig_run(rig_open(OPTIONS("policy=deadline", "deadline_time=9e9")), 1);
    assert_contains(rig_open(OPTIONS("deadline_seconds=5"))->log, "deadline has no effect");
    rig *run = rig_open(OPTIONS("policy=deadline"));
    rig_run(run, 3);
    assert_int_equal(count_in(run->log, "no deadline"), 1);
    assert_refused(bf_tuner_set_option(run->tuner, "deadline_time", "3600", NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_stop_from_plan_runs_nothing_and_a_last_evaluation_still_runs),
        RIG_TEST(a_stop_from_on_oom_comes_after_the_rollback),
        RIG_TEST(a_stop_from_on_commit_keeps_that_step_and_ends_the_next_once),
        RIG_TEST(skips_from_plan_are_counted_logged_and_bounded),
        SCRIPTED_TEST(a_plan_that_is_asked_again_after_a_check_may_end_the_step),
        RIG_TEST(each_hook_can_tell_a_probe_from_a_surprise),
        RIG_TEST(hooks_see_the_runs_time_and_totals),
        RIG_TEST(an_answer_that_is_not_followed_is_reported_once_and_the_hook_stays),
        RIG_TEST(sizes_past_the_limit_of_one_step_are_reported),
        SCRIPTED_TEST(a_stop_does_not_hide_an_error_that_only_suggests_a_fault),
        RIG_TEST(an_answer_that_is_followed_is_not_reported),
        RIG_TEST(deadline_leaves_room_for_the_longest_step_and_a_checkpoint),
        RIG_TEST(deadline_leaves_room_for_a_whole_evaluation_that_must_finish),
        RIG_TEST(deadline_does_not_wait_past_it),
        RIG_TEST(a_deadline_may_be_a_time_and_one_that_nothing_reads_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
