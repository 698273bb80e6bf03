/* How remedies are added, trimmed and withdrawn. */
#include "support/remedied.h"
#include "support/runs.h"

static int level_of(const rig *run, const char *name) {
    return bf_tuner_remedy_level(run->tuner, name);
}

static int steps_until_withdrawn(rig *run, int most) {
    for (int steps = 1; steps <= most; steps++) {
        rig_run(run, 1);
        if (run->result.remedies[0] == '\0') return steps;
    }
    fail_msg("%s is still in force after %d steps", run->result.remedies, most);
    return most;
}

TEST(slices_come_first) {
    rig *run = open_remedied(NULL, NULL);
    program.room = 100;
    for (int i = 0; i < 300; i++) {
        rig_run(run, 1);
        assert_string_equal(run->result.remedies, "");
    }
}

TEST(one_long_sample_gets_a_remedy_for_its_own_step) {
    rig *run = open_remedied(NULL, NULL);
    program.room = 3200;
    rig_run(run, 5);
    run->job.size = 6000;
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute");
    assert_true(run->result.waited_seconds == 0);
    assert_contains(run->log, "step 6: ran as 32 x 1 with recompute on 12 of 16 blocks");
    run->job.size = 100;
    assert_int_equal(rig_run(run, 1), 0);
    assert_string_equal(run->trail, "32");
    assert_contains(run->log, "step 7: ran as 1 x 32, and no longer needs recompute");
}

TEST(a_remedy_is_trimmed_to_what_it_takes) {
    for (int least = 1; least <= 16; least++) {
        program.room = 5 * (20 - least);
        rig *run = open_remedied(NULL, NULL);
        rig_run(run, 12);
        assert_string_equal(run->result.remedies, "recompute");
        assert_int_equal(level_of(run, "recompute"), least);
        assert_in_range(rig_run(run, 1000), 1, 130);
    }
}

TEST(remedies_combine) {
    program.room = 10;
    rig *run = open_remedied(NULL, NULL);
    rig_run(run, 20);
    assert_string_equal(run->result.remedies, "recompute,offload");
}

TEST(remedies_that_were_passed_on_the_way_go_and_slices_grow_under_the_one_that_helps) {
    for (int has_readings = 0; has_readings < 2; has_readings++) {
        program.has_readings = has_readings;
        program.state_bytes = 80000;
        program.room = 5000;
        rig *run = open_remedied(NULL, NULL);
        rig_run(run, 20);
        assert_string_equal(run->result.remedies, "offload_optimizer");
        assert_int_equal(run->result.slices, 1);
        assert_in_range(rig_run(run, 1000), 1, 15);
    }
}

TEST(memory_that_a_lasting_remedy_frees_is_not_taken_for_the_end_of_the_shortage) {
    program.has_readings = true;
    program.state_bytes = 80000;
    program.room = 45000;
    program.update_bytes = 16000;
    rig *run = open_remedied(NULL, NULL);
    rig_run(run, 10);
    assert_int_equal(level_of(run, "offload_optimizer"), 4);
    assert_in_range(rig_run(run, 500), 1, 12);
    program.room = 200000;
    assert_int_equal(steps_until_withdrawn(run, 1), 1);
}

TEST(an_update_gets_its_own_remedies_and_keeps_its_slices) {
    rig *run = open_remedied(NULL, NULL);
    program.update_bytes = 2 * program.room;
    rig_run(run, 1);
    assert_string_equal(run->trail, "32 32 32");
    assert_string_equal(run->result.remedies, "single_tensor_update");
    assert_int_equal(rig_run(run, 10), 0);
    assert_ok(rig_map(run));
    assert_string_equal(run->result.remedies, "");
    program.update_bytes = 0;
    steps_until_withdrawn(run, 16);
}

TEST(a_remedy_goes_when_the_squeeze_ends) {
    const int lengths[] = {1, 10, 100, 1000};
    for (size_t i = 0; i < 2 * BF_COUNT(lengths); i++) {
        program.has_readings = i % 2;
        program.room = 5000;
        rig *run = open_remedied(NULL, NULL);
        rig_run(run, 5);
        program.room = 50;
        rig_run(run, lengths[i / 2]);
        assert_string_equal(run->result.remedies, "recompute");
        program.room = 5000;
        steps_until_withdrawn(run, program.has_readings ? 1 : 17);
        rig_steps_until(run, 32, 2);
    }
}

TEST(one_remedy_goes_while_another_is_needed_for_good) {
    program.update_bytes = 100;
    program.room = 50;
    rig *run = open_remedied(NULL, NULL);
    run->job.samples = 1;
    rig_run(run, 40);
    assert_string_equal(run->result.remedies, "recompute,single_tensor_update");
    program.room = 5000;
    program.update_bytes = 10000;
    rig_run(run, 200);
    assert_string_equal(run->result.remedies, "single_tensor_update");
    assert_contains(run->log, "with single_tensor_update, and no longer needs recompute");
}

TEST(a_failed_try_with_less_of_a_remedy_is_logged_as_a_probe) {
    program.has_readings = true;
    program.remedies[OFFLOAD].flags |= BF_BEFORE_SLICING;
    program.remedies[OFFLOAD].cost = 0.1;
    program.room = 2100;
    rig *run = open_remedied(NULL, OPTIONS("log=debug"));
    rig_run(run, 14);
    assert_contains(run->log, "step 1: out of memory at slice 32; retrying as 1 x 32 with offload");
    assert_contains(run->log, "step 5: out of memory at slice 32 (a probe); back to 1 x 32 with");
    program.room = 2500;
    rig_run(run, 1);
    assert_contains(run->log, "step 15: out of memory at slice 32 (a probe); back to 1 x 32");
    assert_int_equal(run->result.attempts, 2);
    assert_null(strstr(run->log, "step 15: out of memory at slice 32;"));
    program.room = 1700;
    rig_run(run, 1);
    assert_contains(run->log, "step 16: out of memory at slice 32; retrying");
}

TEST(a_long_account_of_giving_up_keeps_its_cause_and_advice) {
    program.has_readings = true;
    program.room = 0;
    program.remedies[RECOMPUTE].name = "recompute_each_attention_block";
    program.remedies[OFFLOAD].name = "offload_activations_to_the_disk";
    program.remedies[OFFLOAD_OPTIMIZER].name = "offload_both_moments_of_adam";
    program.remedies[SINGLE_TENSOR].name = "accumulate_in_the_host_memory";
    program.remedies[SINGLE_TENSOR].flags = BF_HELPS_SLICES;
    rig *run = open_remedied(NULL, NULL);
    run->job.name = "pretraining_on_the_long_documents_of_the_second_corpus";
    run->before_slice = NULL;
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message, "accumulate_in_the_host_memory; memory: weights 4 bytes");
    assert_contains(run->result.message, "share with policy=shared_card");
    const char *logged = strstr(run->log, "gave up on");
    assert_contains(logged, "accumulate_in_the_host_memory; last: out of memory at slice 1");
    assert_contains(logged, "share with policy=shared_card");
}

TEST(an_early_remedy_is_tried_before_slices_shrink) {
    program.remedies[OFFLOAD].flags |= BF_BEFORE_SLICING;
    program.room = 2900;
    rig *run = open_remedied(NULL, NULL);
    rig_run(run, 1);
    assert_string_equal(run->trail, "32! 32");
    assert_string_equal(run->result.remedies, "offload");
}

TEST(evaluation_keeps_its_slices_and_takes_only_what_helps_it) {
    program.state_bytes = 8000;
    program.room = 7000;
    rig *run = open_remedied(NULL, NULL);
    assert_ok(rig_map(run));
    assert_string_equal(run->result.remedies, "offload_optimizer");
    for (int i = 0; i < 32; i++) assert_int_equal(run->times_seen[i], 1);
}

TEST(a_remedy_that_fails_makes_way_for_the_next) {
    program.disk_is_full = true;
    program.state_bytes = 80;
    program.room = 90;
    rig *run = open_remedied(NULL, OPTIONS("max_wait_seconds=0"));
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute,offload_optimizer");
    assert_contains(run->log, "going on without offload, which failed");
    program.room = 10;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message,
                    "remedies tried: recompute, offload, offload_optimizer (offload failed)");
    assert_refused(bf_tuner_fail_remedy(run->tuner, "recompute"));
}

TEST(no_remedy_is_tried_on_a_slice_that_is_too_large_or_in_a_drill) {
    rig *run = open_remedied(NULL, NULL);
    run->limit = 0;
    run->failure = BF_TOO_LARGE;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_string_equal(run->trail, "32! 16! 8! 4! 2! 1!");
    run = open_remedied(NULL, OPTIONS("drill=1", "max_slice=1"));
    assert_true(rig_run(run, 1) > 0);
    assert_string_equal(run->result.remedies, "");
}

TEST(a_step_waits_only_for_memory_that_somebody_holds) {
    rig *run = rig_open(NULL);
    run->bytes_per_sample = 1 << 20;
    bf_pool_set_limit(run->pool, 1000);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message, "0 s of waiting, as nobody else holds memory");
    assert_contains(run->result.message, "a sample is too large");

    program.has_readings = true;
    program.room = 1;
    run = open_remedied(NULL, NULL);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_near(run->result.waited_seconds, 300, 1e-3);
}

static void train_on_a_host_that_kills(void) {
    set_up_program();
    program.room = 70;
    program.faults_kill = true;
    rig_run(open_remedied(NULL, OPTIONS(PROFILE, "max_slice=1")), 600);
}

TEST(a_restart_takes_a_remedy_where_one_sample_was_fatal) {
    int starts = 1;
    while (!finishes(start_run(train_on_a_host_that_kills)) && starts < 20) starts++;
    assert_in_range(starts, 3, 5);
}

TEST(a_profile_finds_its_remedies_by_name) {
    program.room = 50;
    rig_run(open_remedied(NULL, OPTIONS(PROFILE)), 20);
    rig *run = open_remedied(NULL, OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 1), 0);
    assert_int_equal(level_of(run, "recompute"), 10);

    program.remedies[RECOMPUTE].name = "offload";
    program.remedies[OFFLOAD].name = "recompute";
    program.remedies[OFFLOAD].levels = 16;
    run = open_remedied(NULL, OPTIONS(PROFILE));
    run->before_slice = NULL;
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute");
}

TEST(a_profile_of_version_2_opens) {
    write_text("sizes", read_text(SOURCE_DIR "/tests/fuzz/seeds/profile/version_2.txt"));
    program.has_readings = true;
    program.room = 50;
    program.update_bytes = 100;
    rig *run = open_remedied(NULL, OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 1), 0);
    assert_string_equal(run->result.remedies, "recompute,single_tensor_update");
    assert_int_equal(level_of(run, "recompute"), 10);
    assert_contains(run->log, "first tried slice 2");
}

TEST(whatever_fits_with_every_remedy_is_found_and_counted_once) {
    static const uint8_t all[REMEDY_COUNT] = {16, 4, 8, 1};
    for (uint64_t seed = 0; seed < 60; seed++) {
        uint64_t random = seed;
        program.has_readings = seed % 2;
        program.state_bytes = random_between(&random, 0, 2) * 2000;
        program.update_bytes = random_between(&random, 0, 2) * 500;
        rig *run = open_remedied(NULL, OPTIONS("max_wait_seconds=0", "log=quiet",
                                               seed % 3 ? "grow=true" : "grow=false"));
        for (int i = 0; i < 300; i++) {
            if (random_between(&random, 0, 15) == 0)
                program.room = random_between(&random, 1, 1 << random_between(&random, 5, 14));
            run->job.samples = random_between(&random, 1, 40);
            run->job.size = random_between(&random, 50, random_between(&random, 0, 9) ? 100 : 3000);
            int updates = program.updates;
            bool fits = would_fit(1, run->job.size, all);
            assert_int_equal(rig_step(run), fits ? BF_OK : BF_GAVE_UP);
            assert_int_equal(program.updates, updates + fits);
            for (int j = 0; j < run->job.samples; j++) assert_int_equal(run->times_seen[j], fits);
            assert_in_range(run->result.attempts, 1, 32);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REMEDY_TEST(slices_come_first),
        REMEDY_TEST(one_long_sample_gets_a_remedy_for_its_own_step),
        REMEDY_TEST(a_remedy_is_trimmed_to_what_it_takes),
        REMEDY_TEST(remedies_combine),
        REMEDY_TEST(
            remedies_that_were_passed_on_the_way_go_and_slices_grow_under_the_one_that_helps),
        REMEDY_TEST(memory_that_a_lasting_remedy_frees_is_not_taken_for_the_end_of_the_shortage),
        REMEDY_TEST(an_update_gets_its_own_remedies_and_keeps_its_slices),
        REMEDY_TEST(a_remedy_goes_when_the_squeeze_ends),
        REMEDY_TEST(one_remedy_goes_while_another_is_needed_for_good),
        REMEDY_TEST(a_failed_try_with_less_of_a_remedy_is_logged_as_a_probe),
        REMEDY_TEST(a_long_account_of_giving_up_keeps_its_cause_and_advice),
        REMEDY_TEST(an_early_remedy_is_tried_before_slices_shrink),
        REMEDY_TEST(evaluation_keeps_its_slices_and_takes_only_what_helps_it),
        REMEDY_TEST(a_remedy_that_fails_makes_way_for_the_next),
        REMEDY_TEST(no_remedy_is_tried_on_a_slice_that_is_too_large_or_in_a_drill),
        REMEDY_TEST(a_step_waits_only_for_memory_that_somebody_holds),
        REMEDY_TEST(a_restart_takes_a_remedy_where_one_sample_was_fatal),
        REMEDY_TEST(a_profile_finds_its_remedies_by_name),
        REMEDY_TEST(a_profile_of_version_2_opens),
        REMEDY_TEST(whatever_fits_with_every_remedy_is_found_and_counted_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
