#include "support/rig.h"

static rig *limited_to(int64_t limit, const char *const *options) {
    rig *run = rig_open(options);
    run->limit = limit;
    return run;
}

TEST(it_halves_then_bisects_one_probe_a_step) {
    rig *run = limited_to(100, NULL);
    const char *trails[] = {"256! 128! 64 64 64 64 update", "86 85 85 update", "86 85 85 update"};
    for (size_t i = 0; i < BF_COUNT(trails); i++) {
        assert_ok(rig_step(run));
        assert_string_equal(run->trail, trails[i]);
    }
}

TEST(a_failed_probe_falls_back_on_the_size_that_fit) {
    rig *run = limited_to(70, NULL);
    rig_run(run, 2);
    assert_string_equal(run->trail, "86! 64 64 64 64 update");
}

TEST(every_fixed_limit_ends_at_the_fewest_slices) {
    for (int64_t limit = 1; limit <= 256; limit++) {
        rig *run = limited_to(limit, NULL);
        rig_run(run, 10);
        assert_int_equal(run->result.slices, (256 + limit - 1) / limit);
        for (int i = 0; i < 300; i++) assert_in_range(rig_run(run, 1), 0, 1);
    }
}

TEST(probes_of_a_lasting_limit_become_rare) {
    rig *run = limited_to(100, NULL);
    rig_run(run, 1000);
    assert_in_range(rig_run(run, 2560), 10, 40);
}

TEST(slices_grow_back_when_a_squeeze_ends) {
    for (int64_t limit = 1; limit < 256; limit *= 3) {
        rig *run = limited_to(limit, NULL);
        rig_run(run, 3000);
        run->limit = 256;
        rig_steps_until(run, 256, 258);
        assert_int_equal(rig_run(run, 300), 0);
    }
}

TEST(a_blip_is_over_in_two_steps) {
    rig *run = rig_open(NULL);
    rig_run(run, 50);
    run->limit = 20;
    rig_run(run, 1);
    run->limit = 256;
    rig_steps_until(run, 256, 1);
}

TEST(a_leak_is_followed_without_probing_after_each_drop) {
    rig *run = rig_open(NULL);
    /* It takes a few drops in a row to tell a leak from a squeeze. */
    for (run->limit = 16; run->limit > 12; run->limit--) rig_run(run, 16);
    for (; run->limit >= 2; run->limit--) assert_in_range(rig_run(run, 16), 1, 2);
}

TEST(a_size_that_keeps_flapping_is_left_alone) {
    rig *run = rig_open(NULL);
    uint64_t random = 1;
    int64_t faults = 0;
    for (int i = 0; i < 5000; i++) {
        run->limit = random_between(&random, 1, 3) == 1 ? 200 : 256;
        faults += rig_run(run, 1);
    }
    assert_in_range(faults, 1, 100);
}

TEST(a_reading_brings_growth_at_once) {
    rig *run = rig_open(NULL);
    run->bytes_per_sample = 1000;
    bf_pool_set_limit(run->pool, 20000);
    rig_run(run, 700);
    assert_int_equal(run->result.slice, 20);
    bf_pool_set_limit(run->pool, 300000);
    rig_steps_until(run, 256, 0);
}

TEST(without_grow_slices_only_shrink) {
    rig *run = limited_to(100, OPTIONS("grow=false"));
    rig_run(run, 1);
    run->limit = 256;
    rig_run(run, 600);
    assert_int_equal(run->result.slice, 64);
}

TEST(one_long_batch_does_not_slow_the_short_ones) {
    rig *run = rig_open(NULL);
    for (int i = 0; i < 200; i++) {
        bool is_long = i % 10 == 0;
        run->job.size = is_long ? 512 : 100 + i % 7;
        run->limit = is_long ? 16 : 256;
        rig_run(run, 1);
        if (!is_long) assert_string_equal(run->trail, "256 update");
    }
}

TEST(what_failed_at_a_small_size_is_not_tried_at_a_large_one) {
    rig *run = limited_to(128, NULL);
    run->job.size = 128;
    rig_run(run, 1);
    run->job.size = 512;
    assert_int_equal(rig_run(run, 1), 0);
}

TEST(what_fit_at_a_large_size_is_the_fallback_at_a_small_one) {
    rig *run = limited_to(90, NULL);
    run->job.size = 512;
    rig_run(run, 3);
    run->job.size = 128;
    rig_run(run, 1);
    assert_string_equal(run->trail, "256! 86 85 85 update");
}

TEST(thousands_of_sizes_share_what_is_learned) {
    rig *run = rig_open(NULL);
    uint64_t random = 1;
    int64_t faults = 0;
    for (int i = 0; i < 5000; i++) {
        run->job.size = random_between(&random, 1000, 20000);
        run->limit = 500000 / run->job.size;
        faults += rig_run(run, 1);
    }
    assert_in_range(faults, 1, 5000 / 12);
}

static bf_status whole_or_tiny(rig *run, const bf_slice *slice) {
    return slice->index > 0 && slice->count > 16 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(the_whole_batch_is_probed_although_larger_slices_fail) {
    rig *run = limited_to(255, NULL);
    run->before_slice = whole_or_tiny;
    rig_run(run, 40);
    assert_int_equal(run->result.slice, 16);
    run->limit = 256;
    rig_steps_until(run, 256, 64);
    assert_int_equal(rig_run(run, 300), 0);
    assert_int_equal(run->result.slices, 1);
}

TEST(too_large_is_never_probed_again) {
    rig *run = limited_to(100, NULL);
    run->failure = BF_TOO_LARGE;
    rig_run(run, 3);
    assert_int_equal(rig_run(run, 2000), 0);
    assert_int_equal(run->result.slice, 86);
}

TEST(a_batch_that_is_too_large_at_any_slice_does_not_pin_later_ones) {
    rig *run = limited_to(0, NULL);
    run->failure = BF_TOO_LARGE;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    run->limit = 256;
    rig_steps_until(run, 256, 1);
}

TEST(job_names_are_tuned_apart) {
    rig *run = limited_to(64, NULL);
    rig_run(run, 1);
    run->limit = 256;
    run->job.name = "warmup";
    rig_steps_until(run, 256, 0);
    assert_int_equal(tuner_stats(run->tuner, "warmup").faults, 0);
    assert_int_equal(tuner_stats(run->tuner, "train").faults, 2);
}

TEST(totals_outlast_the_table_of_names) {
    rig *run = rig_open(NULL);
    char name[16];
    run->job.name = name;
    for (int i = 0; i < 1000; i++) {
        snprintf(name, sizeof name, "job %d", i);
        rig_run(run, 1);
    }
    assert_int_equal(tuner_stats(run->tuner, NULL).samples, 1000 * 256);
}

/* In the last of a few rounds through all names. */
static int64_t faults_with_names(int names) {
    rig *run = limited_to(64, OPTIONS("grow=false"));
    char name[16];
    run->job.name = name;
    int64_t faults = 0;
    for (int i = 0; i < 6 * names; i++) {
        snprintf(name, sizeof name, "job %d", i % names);
        faults += rig_run(run, 1) * (i >= 5 * names);
    }
    return faults;
}

TEST(many_names_in_turn_keep_what_they_have_learned) {
    assert_int_equal(faults_with_names(256), 0);
    /* A name that has been forgotten meets two faults. */
    assert_in_range(faults_with_names(280), 2 * 24, 2 * 280 / 3);
}

static int64_t faults_under(rig *run, int64_t low, int64_t high) {
    uint64_t random = 1;
    int64_t faults = 0;
    for (int i = 0; i < 2000; i++) {
        run->limit = random_between(&random, low, high);
        faults += rig_run(run, 1);
    }
    return faults;
}

TEST(a_policy_that_caps_the_suggestion_faults_as_seldom_as_the_option) {
    const char *policy = "return { plan = function(step) return math.min(step.suggested, 64) end }";
    for (int64_t limit = 1; limit < 64; limit += 3) {
        int64_t by_option = faults_under(rig_open(OPTIONS("max_slice=64")), limit, limit);
        assert_in_range(faults_under(rig_open_policy(policy, NULL), limit, limit), 1,
                        by_option * 11 / 10 + 1);
    }
    int64_t by_option = faults_under(rig_open(OPTIONS("max_slice=64")), 30, 70);
    assert_in_range(faults_under(rig_open_policy(policy, NULL), 30, 70), 1, by_option * 3 / 2);
}

TEST(a_new_parameter_set_forgets_all) {
    static float gradient[4];
    rig *run = limited_to(10, OPTIONS("grow=false"));
    rig_run(run, 1);
    assert_ok(
        bf_tuner_register(run->tuner, BF_GRADIENT, (bf_tensor){gradient, 4, BF_FLOAT32}, NULL));
    assert_int_equal(rig_run(run, 1), 5);
    assert_ok(bf_tuner_unregister(run->tuner, gradient, NULL));
    assert_int_equal(rig_run(run, 1), 5);
    assert_ok(bf_tuner_forget(run->tuner, NULL));
    assert_int_equal(rig_run(run, 1), 5);
    assert_int_equal(rig_run(run, 1), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(it_halves_then_bisects_one_probe_a_step),
        RIG_TEST(a_failed_probe_falls_back_on_the_size_that_fit),
        RIG_TEST(every_fixed_limit_ends_at_the_fewest_slices),
        RIG_TEST(probes_of_a_lasting_limit_become_rare),
        RIG_TEST(slices_grow_back_when_a_squeeze_ends),
        RIG_TEST(a_blip_is_over_in_two_steps),
        RIG_TEST(a_leak_is_followed_without_probing_after_each_drop),
        RIG_TEST(a_size_that_keeps_flapping_is_left_alone),
        RIG_TEST(a_reading_brings_growth_at_once),
        RIG_TEST(without_grow_slices_only_shrink),
        RIG_TEST(one_long_batch_does_not_slow_the_short_ones),
        RIG_TEST(what_failed_at_a_small_size_is_not_tried_at_a_large_one),
        RIG_TEST(what_fit_at_a_large_size_is_the_fallback_at_a_small_one),
        RIG_TEST(thousands_of_sizes_share_what_is_learned),
        RIG_TEST(the_whole_batch_is_probed_although_larger_slices_fail),
        RIG_TEST(too_large_is_never_probed_again),
        RIG_TEST(a_batch_that_is_too_large_at_any_slice_does_not_pin_later_ones),
        RIG_TEST(job_names_are_tuned_apart),
        RIG_TEST(totals_outlast_the_table_of_names),
        RIG_TEST(many_names_in_turn_keep_what_they_have_learned),
        RIG_TEST(a_policy_that_caps_the_suggestion_faults_as_seldom_as_the_option),
        RIG_TEST(a_new_parameter_set_forgets_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
