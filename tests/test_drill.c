#include "support/rig.h"

static void assert_each_sample_once(const rig *run) {
    for (int i = 0; i < run->job.samples; i++) assert_int_equal(run->times_seen[i], 1);
}

TEST(the_asked_share_of_steps_is_struck_and_no_sample_is_lost) {
    rig *run = rig_open(OPTIONS("drill=0.25"));
    assert_contains(run->log, "fire drill: 25% of steps");
    int struck = 0;
    int struck_after_a_slice = 0;
    for (int i = 0; i < 2000; i++) {
        struck += rig_run(run, 1) > 0;
        assert_each_sample_once(run);
        struck_after_a_slice += strstr(run->trail, "256 128 128 64") != NULL;
        /* It teaches nothing. */
        assert_memory_equal(run->trail, "256 ", 4);
    }
    assert_in_range(struck, 430, 570);
    assert_in_range(struck_after_a_slice, 80, 170);
    assert_contains(run->log, "likely cause: the fire drill");
}

static uint64_t pattern_of(const char *seed) {
    rig *run = rig_open(OPTIONS("drill=0.5", seed));
    uint64_t pattern = 0;
    for (int i = 0; i < 32; i++) pattern = pattern << 2 | (uint64_t)rig_run(run, 1);
    return pattern;
}

TEST(the_seed_alone_decides) {
    uint64_t first = pattern_of("drill_seed=1");
    assert_int_equal(pattern_of("drill_seed=1"), first);
    assert_int_not_equal(pattern_of("drill_seed=2"), first);
}

TEST(it_never_ends_a_run_that_cannot_shrink_or_wait) {
    rig *run = rig_open(OPTIONS("drill=1", "max_wait_seconds=0"));
    run->job.samples = 1;
    for (int i = 0; i < 100; i++) assert_in_range(rig_run(run, 1), 1, 3);
}

TEST(the_search_finds_a_real_limit_all_the_same) {
    rig *run = rig_open(OPTIONS("drill=0.5"));
    run->limit = 100;
    rig_steps_until(run, 86, 20);
}

TEST(the_policy_is_drilled_too) {
    rig *run = rig_open_policy(
        "return { on_oom = function(s) return s.cause == 'drill' and 'give_up' end }",
        OPTIONS("drill=1"));
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_int_equal(run->give_ups, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(the_asked_share_of_steps_is_struck_and_no_sample_is_lost),
        RIG_TEST(the_seed_alone_decides),
        RIG_TEST(it_never_ends_a_run_that_cannot_shrink_or_wait),
        RIG_TEST(the_search_finds_a_real_limit_all_the_same),
        RIG_TEST(the_policy_is_drilled_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
