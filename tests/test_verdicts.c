/* How the state machine keeps a step exact, for a host that checks its slices. */
#include "core/hash.h"
#include "record/messages.h"
#include "support/runs.h"
#include "support/scripted.h"

/* At size 100, the whole batch takes 3200 bytes, and 640 with all of the remedy. */
enum { ROOMY = 4000, NEEDS_REMEDY = 2000, NEEDS_SLICES = 450 };

#define NO_WAIT "max_wait_seconds=0"

static void expect_trail(bf_status status, const char *trail) {
    assert_int_equal(scripted_step(), status);
    assert_string_equal(scripted.trail, trail);
}

static const char *explanation(void) {
    static char message[BF_MESSAGE_BYTES];
    bf_messages_explain(&scripted.host->log, scripted.step, NULL, message, sizeof message);
    return message;
}

static int steps_until_exact(int most) {
    for (int steps = 0; steps <= most; steps++) {
        assert_ok(scripted_step());
        if (bf_step_exactness(scripted.step) == BF_EXACT) return steps;
    }
    fail_msg("still inexact after %d steps: %s", most, scripted.trail);
    return most;
}

TEST(a_whole_batch_is_not_checked) {
    scripted_open(BF_SLICING_INEXACT, ROOMY, NULL, NULL);
    expect_trail(BF_OK, "32");
    assert_int_equal(bf_step_exactness(scripted.step), BF_EXACT);
}

TEST(remedies_come_before_inexact_slices) {
    scripted_open(BF_SLICING_INEXACT, NEEDS_REMEDY, NULL, NULL);
    expect_trail(BF_OK, "32! ? 32+1! 32+2");
    assert_contains(scripted.log, "slices change the result (BatchNorm2d in stem.1); the batch is "
                                  "kept whole, as 1 x 32 with recompute on 1 of 4 blocks");
    assert_in_range(scripted_run(300, BF_EXACT), 1, 12);
    scripted_open(BF_SLICING_INEXACT, NEEDS_SLICES, NULL, NULL);
    expect_trail(BF_OK, "32! ? 32+1! 32+2! 32+3! 32+4! 16! 8! 4 4 4 4 4 4 4 4");
    assert_int_equal(bf_step_exactness(scripted.step), BF_INEXACT);
    assert_int_equal(scripted.warnings, 0);
}

TEST(later_steps_start_loose_and_probe_for_exactness_now_and_then) {
    scripted_open(BF_SLICING_INEXACT, NEEDS_SLICES, NULL, NULL);
    scripted_run(1, BF_INEXACT);
    int probes = 0;
    for (int i = 0; i < 500; i++) {
        assert_in_range(scripted_run(1, BF_INEXACT), 0, 1);
        probes += strncmp(scripted.trail, "32+4! 4 ", 8) == 0;
        assert_true(scripted.step->faults == 0 || scripted.step->fault.was_probe);
    }
    assert_in_range(probes, 3, 16);
}

TEST(a_job_is_exact_again_when_memory_returns) {
    for (int has_readings = 0; has_readings < 2; has_readings++)
        for (int64_t room = 640; room <= ROOMY; room += ROOMY - 640) {
            scripted_open(BF_SLICING_INEXACT, 599, NULL, NULL);
            scripted.has_readings = has_readings;
            scripted_run(100, BF_INEXACT);
            scripted.room = room;
            steps_until_exact(has_readings && room == ROOMY ? 0 : 128);
            assert_contains(scripted.log, "exact again");
            scripted_run(300, BF_EXACT);
            assert_string_equal(scripted.trail, room == ROOMY ? "32" : "32+4");
        }
}

TEST(require_waits_and_gives_up_and_says_why) {
    scripted_open(BF_SLICING_INEXACT, NEEDS_SLICES, NULL,
                  OPTIONS("exact=require", "max_wait_seconds=0.25", "max_slice=4"));
    expect_trail(BF_GAVE_UP, "? 32! 32+1! 32+2! 32+3! 32+4! w 32! 32+1! 32+2! 32+3! 32+4!");
    assert_contains(explanation(), "it was not cut, as slices change the result (BatchNorm2d in "
                                   "stem.1) and exact=require forbids that");
    assert_int_equal(scripted.step->diagnosis.cause, BF_CAUSE_WHOLE_BATCH);
}

TEST(a_check_that_cannot_tell_leaves_slices_unchecked) {
    scripted_open(BF_SLICING_UNKNOWN, NEEDS_REMEDY, NULL, NULL);
    scripted_run(1, BF_UNCHECKED);
    scripted_open(BF_SLICING_UNKNOWN, NEEDS_REMEDY, NULL, OPTIONS("exact=require"));
    expect_trail(BF_OK, "32! ? 32+1! 32+2");
}

TEST(a_program_that_fails_on_slices_is_never_cut) {
    scripted_open(BF_SLICING_IMPOSSIBLE, NEEDS_SLICES,
                  "return { on_oom = function() return 4 end }", OPTIONS(NO_WAIT, "max_slice=4"));
    assert_int_equal(scripted_step(), BF_GAVE_UP);
    assert_int_equal(scripted.step->smallest_failed, 32);
    assert_contains(explanation(),
                    "not cut, as the program fails on slices (BatchNorm2d in stem.1);");
}

TEST(a_size_that_the_user_chose_is_honoured_and_called_inexact) {
    const char *const ways[] = {"return { max_slice = 16 }",
                                "return { plan = function() return 16 end }",
                                "return { on_oom = function() return 16 end }"};
    for (size_t i = 0; i < BF_COUNT(ways); i++) {
        scripted_open(BF_SLICING_INEXACT, NEEDS_REMEDY, ways[i], NULL);
        scripted.request.verdict = scripted.truth;
        scripted_run(1, BF_INEXACT);
        assert_string_equal(scripted.trail, i < 2 ? "16 16" : "32! 16 16");
        scripted_open(BF_SLICING_INEXACT, NEEDS_REMEDY, ways[i], OPTIONS("exact=require"));
        scripted_run(20, BF_EXACT);
    }
    for (size_t i = 0; i < 2; i++) {
        scripted_open(BF_SLICING_INEXACT, ROOMY, ways[i], NULL);
        expect_trail(BF_OK, "? 16 16");
    }
}

TEST(shipped_policies_do_not_cut_a_batch_that_a_remedy_can_save) {
    for (size_t i = 0; bf_policy_name_at(i); i++) {
        char option[64];
        snprintf(option, sizeof option, "policy=%s", bf_policy_name_at(i));
        scripted_open(BF_SLICING_EXACT, 1200, NULL, OPTIONS(option));
        scripted_run(20, BF_EXACT);
        scripted.truth.slicing = BF_SLICING_INEXACT;
        scripted_run(20, BF_EXACT);
        assert_int_equal(scripted.step->plan.slices, 1);
    }
}

TEST(a_fault_in_the_check_is_the_attempts) {
    scripted_open(BF_SLICING_EXACT, 150, NULL, NULL);
    assert_ok(scripted_step());
    assert_contains(scripted.trail, "32! ?! ?! ?! ?! ?! ?! ? 1+2 1+2");
    assert_contains(scripted.log, "out of memory at slice 16, in the check; retrying as 4 x 8");
    scripted_run(20, BF_EXACT);
    assert_int_equal(scripted.step->batch.remedies.bits, 0);
}

TEST(what_exactness_needs_is_not_tried_in_every_step_if_it_never_fits) {
    for (int needs_batch = 0; needs_batch < 2; needs_batch++) {
        scripted_open(needs_batch ? BF_SLICING_EXACT_WITH_BATCH : BF_SLICING_EXACT, NEEDS_SLICES,
                      NULL, NULL);
        *(needs_batch ? &scripted.batch_bytes : &scripted.check_bytes) = 1000;
        bf_exactness loose = needs_batch ? BF_INEXACT : BF_UNCHECKED;
        scripted_run(1, loose);
        assert_in_range(scripted_run(1000, loose), 5, 80);
        assert_int_equal(scripted.step->plan.slice, 4);
        scripted.batch_bytes = scripted.check_bytes = 0;
        steps_until_exact(256);
        scripted_run(100, BF_EXACT);
    }
}

static void fail_every_check(bf_action action, bf_outcome *outcome) {
    if (action == BF_CHECK) outcome->status = BF_OUT_OF_MEMORY;
}

TEST(a_later_check_that_never_fits_loses_no_batch) {
    scripted_open(BF_SLICING_EXACT, NEEDS_SLICES, NULL, OPTIONS(NO_WAIT));
    scripted_run(1, BF_EXACT);
    scripted.meddle = fail_every_check;
    scripted_run(10, BF_UNCHECKED);
    assert_in_range(scripted_run(500, BF_UNCHECKED), 5, 60);
}

TEST(a_whole_batch_that_fits_where_heavy_slices_do_not_stays_in_use) {
    scripted_open(BF_SLICING_EXACT_WITH_BATCH, 7000, NULL, NULL);
    scripted.request.samples = 320;
    scripted.batch_bytes = 10000;
    scripted_run(1, BF_EXACT);
    assert_in_range(scripted_run(1000, BF_EXACT), 0, 60);
}

TEST(a_host_that_begins_each_step_unknown_still_tries_less_of_a_remedy) {
    scripted_open(BF_SLICING_EXACT, 30, NULL, NULL);
    scripted.forgets_verdict = true;
    scripted.check_bytes = -100;
    scripted.request.samples = 2;
    scripted_run(1, BF_EXACT);
    int probes = 0;
    for (int i = 0; i < 50; i++) {
        scripted_run(1, BF_EXACT);
        probes += strcmp(scripted.trail, "? 1+3! ? 1+4 1+4") == 0;
    }
    assert_in_range(probes, 1, 6);
}

TEST(a_whole_batch_that_is_too_large_is_not_tried_again) {
    for (int run = 0; run < 2; run++) {
        scripted_open(BF_SLICING_INEXACT, ROOMY, NULL, OPTIONS(PROFILE));
        scripted.largest_slice = 16;
        assert_in_range(scripted_run(300, BF_INEXACT), 1, 2);
    }
}

TEST(slices_follow_the_multiple_and_the_count_that_a_check_finds) {
    scripted_open(BF_SLICING_EXACT, 1300, NULL, OPTIONS("slice_multiple=2"));
    scripted.truth.multiple = 3;
    expect_trail(BF_OK, "32! ? 12 12 8");
    scripted_open(BF_SLICING_EXACT, 1300, NULL, NULL);
    scripted.true_samples = 20;
    expect_trail(BF_OK, "32! ? 20! ? 10 10");
}

static void doubt_every_slice(bf_action action, bf_outcome *outcome) {
    outcome->redo = action == BF_RUN_SLICE;
}

TEST(a_doubt_brings_another_check_but_not_for_ever) {
    scripted_open(BF_SLICING_EXACT, NEEDS_REMEDY, NULL, NULL);
    scripted.doubts = 1;
    expect_trail(BF_OK, "32! ? 16 16~ ? 16 16");
    assert_int_equal(scripted.step->faults, 1);
    scripted.doubts = 1000;
    scripted_run(1, BF_EXACT);
    assert_int_equal(scripted.doubts, 992);
    assert_int_equal(scripted.step->plan.slices, 1);
    scripted.meddle = doubt_every_slice;
    assert_int_equal(scripted_step(), BF_FAILED);
}

TEST(evaluation_keeps_its_slices_through_a_doubt_and_is_cut_last_too) {
    scripted_open(BF_SLICING_EXACT, 800, NULL, NULL);
    scripted.request.evaluates = true;
    scripted.doubts = 1;
    expect_trail(BF_OK, "32! ? 16! ? 8 8~ ? 8 8 8");
    scripted_open(BF_SLICING_INEXACT, NEEDS_REMEDY, NULL, NULL);
    scripted.request.evaluates = true;
    expect_trail(BF_OK, "32! ? 32+1! 32+2");
}

TEST(a_drill_does_not_cut_where_samples_meet) {
    scripted_open(BF_SLICING_INEXACT, ROOMY, NULL, OPTIONS("drill=1"));
    assert_true(scripted_run(20, BF_EXACT) >= 20);
    assert_int_equal(scripted.step->batch.remedies.bits, 0);
}

static uint64_t hash_a_run(uint64_t seed) {
    uint64_t hash = 0;
    scripted.has_readings = seed % 2;
    for (int i = 0; i < 400; i++) {
        if (i % 50 == 0) scripted.room = random_between(&seed, 200, 4000);
        scripted.request.size = random_between(&seed, 90, i % 20 == 19 ? 900 : 100);
        assert_ok(scripted_step());
        const int64_t parts[] = {scripted.step->attempts, scripted.step->plan.slice,
                                 scripted.step->batch.remedies.levels[0]};
        for (size_t part = 0; part < BF_COUNT(parts); part++) hash = bf_hash(hash, parts[part]);
    }
    return hash;
}

TEST(exact_slices_and_the_option_off_take_the_course_of_a_host_without_checks) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        scripted_open(BF_SLICING_UNCHECKED, 0, NULL, OPTIONS("log=quiet"));
        scripted.request.checks = false;
        uint64_t unchecked = hash_a_run(seed);
        scripted_open(BF_SLICING_EXACT, 0, NULL, OPTIONS("log=quiet"));
        assert_int_equal(hash_a_run(seed), unchecked);
        scripted_open(BF_SLICING_INEXACT, 0, NULL, OPTIONS("log=quiet", "exact=off"));
        if (seed % 4 < 2) scripted.request.verdict = scripted.truth;
        assert_int_equal(hash_a_run(seed), unchecked);
    }
}

static void check_commit(void) {
    const bf_step_state *step = scripted.step;
    assert_int_equal(scripted.samples_kept, step->request.samples);
    if (step->request.evaluates) return;
    if (step->verdict.slicing == BF_SLICING_IMPOSSIBLE) assert_int_equal(step->slices_done, 1);
    if (scripted.host->options.exact == BF_EXACT_REQUIRE)
        assert_int_equal(bf_step_exactness(step), BF_EXACT);
    if (step->slices_done == 1 || bf_step_exactness(step) != BF_EXACT || !step->request.checks)
        return;
    const char *last_check = strrchr(scripted.trail, '?');
    assert_non_null(last_check);
    assert_null(strpbrk(last_check, "!~w"));
}

TEST(every_step_ends_and_only_checked_slices_pass_for_exact) {
    int64_t commits[3] = {0};
    for (uint64_t seed = 0; seed < SWEEP(300); seed++) {
        scripted_open_at_random(seed, seed % 10 ? "log=quiet" : "log=debug");
        for (int i = 0; i < 80; i++) {
            scripted_change_at_random();
            bf_status status = scripted_step();
            assert_in_range(scripted.step->attempts, 1, 150);
            assert_true(status == BF_OK || status == BF_GAVE_UP || status == BF_SKIPPED);
            if (status == BF_OK) check_commit();
            commits[bf_step_exactness(scripted.step)] += status == BF_OK;
        }
    }
    assert_true(commits[BF_EXACT] > SWEEP(6000) && commits[BF_INEXACT] > SWEEP(1000) &&
                commits[BF_UNCHECKED] > SWEEP(1000));
}

TEST(a_run_of_inexact_steps_is_counted_in_few_lines) {
    scripted_open(BF_SLICING_INEXACT, NEEDS_SLICES, NULL,
                  OPTIONS("journal=run.jsonl", "grow=false"));
    scripted_run(2000, BF_INEXACT);
    scripted_close(NULL);
    const char *text = read_text("run.jsonl");
    assert_in_range(count_in(text, "\n"), 20, 250);
    assert_contains(text, "\"verdict\":\"inexact\",\"detail\":\"BatchNorm2d in stem.1\"");
    long counted = 0;
    static const char key[] = "\"inexact_steps\":";
    while ((text = strstr(text, key))) counted += strtol(text += strlen(key), NULL, 10);
    assert_int_equal(counted, 2000);
}

TEST(a_restart_knows_that_heavy_slices_failed_and_plain_ones_fit) {
    for (int run = 0; run < 2; run++) {
        scripted_open(BF_SLICING_EXACT_WITH_BATCH, NEEDS_SLICES, NULL,
                      OPTIONS(PROFILE, "grow=false"));
        scripted.request.verdict = scripted.truth;
        scripted.batch_bytes = 1000;
        assert_int_equal(scripted_run(1, BF_INEXACT) == 0, run == 1);
        assert_int_equal(scripted.step->plan.slice, 4);
    }
}

static void die_in_the_check(bf_action action, bf_outcome *outcome) {
    if (action == BF_CHECK) be_killed();
}

static void be_killed_in_the_check(void) {
    scripted_open(BF_SLICING_EXACT, NEEDS_REMEDY, NULL, OPTIONS(PROFILE));
    scripted.meddle = die_in_the_check;
    scripted_step();
}

TEST(a_check_that_kills_the_process_is_noted_first) {
    assert_false(finishes(start_run(be_killed_in_the_check)));
    scripted_open(BF_SLICING_EXACT, NEEDS_REMEDY, NULL, OPTIONS(PROFILE));
    scripted_run(1, BF_EXACT);
    assert_contains(scripted.log, "first tried slice 16");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRIPTED_TEST(a_whole_batch_is_not_checked),
        SCRIPTED_TEST(remedies_come_before_inexact_slices),
        SCRIPTED_TEST(later_steps_start_loose_and_probe_for_exactness_now_and_then),
        SCRIPTED_TEST(a_job_is_exact_again_when_memory_returns),
        SCRIPTED_TEST(require_waits_and_gives_up_and_says_why),
        SCRIPTED_TEST(a_check_that_cannot_tell_leaves_slices_unchecked),
        SCRIPTED_TEST(a_program_that_fails_on_slices_is_never_cut),
        SCRIPTED_TEST(a_size_that_the_user_chose_is_honoured_and_called_inexact),
        SCRIPTED_TEST(shipped_policies_do_not_cut_a_batch_that_a_remedy_can_save),
        SCRIPTED_TEST(a_fault_in_the_check_is_the_attempts),
        SCRIPTED_TEST(what_exactness_needs_is_not_tried_in_every_step_if_it_never_fits),
        SCRIPTED_TEST(a_later_check_that_never_fits_loses_no_batch),
        SCRIPTED_TEST(a_whole_batch_that_fits_where_heavy_slices_do_not_stays_in_use),
        SCRIPTED_TEST(a_host_that_begins_each_step_unknown_still_tries_less_of_a_remedy),
        SCRIPTED_TEST(a_whole_batch_that_is_too_large_is_not_tried_again),
        SCRIPTED_TEST(slices_follow_the_multiple_and_the_count_that_a_check_finds),
        SCRIPTED_TEST(a_doubt_brings_another_check_but_not_for_ever),
        SCRIPTED_TEST(evaluation_keeps_its_slices_through_a_doubt_and_is_cut_last_too),
        SCRIPTED_TEST(a_drill_does_not_cut_where_samples_meet),
        SCRIPTED_TEST(exact_slices_and_the_option_off_take_the_course_of_a_host_without_checks),
        SCRIPTED_TEST(every_step_ends_and_only_checked_slices_pass_for_exact),
        SCRIPTED_TEST(a_run_of_inexact_steps_is_counted_in_few_lines),
        SCRIPTED_TEST(a_restart_knows_that_heavy_slices_failed_and_plain_ones_fit),
        SCRIPTED_TEST(a_check_that_kills_the_process_is_noted_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
