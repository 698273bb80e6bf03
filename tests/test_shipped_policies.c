#include "support/rig.h"
#include "support/wrapped.h"

TEST(overnight_waits_then_skips_then_gives_up) {
    rig *run = rig_open(OPTIONS("policy=overnight"));
    run->limit = 0;
    for (int i = 0; i < 3; i++) assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_near(tuner_stats(run->tuner, NULL).waited_seconds, 2 * 3600, 1e-6);
}

static bf_status forbid_other_sizes(rig *run, const bf_slice *slice) {
    assert_int_equal(slice->count & (slice->count - 1), 0);
    return BF_OK;
}

TEST(powers_of_two_runs_no_other_size_and_still_grows) {
    rig *run = rig_open(OPTIONS("policy=powers_of_two"));
    run->before_slice = forbid_other_sizes;
    const int64_t limits[][2] = {{100, 64}, {7, 4}, {200, 128}, {256, 256}};
    for (size_t i = 0; i < BF_COUNT(limits); i++) {
        run->limit = limits[i][0];
        assert_in_range(rig_run(run, 400), 0, 40);
        assert_int_equal(run->result.slice, limits[i][1]);
    }
    assert_int_equal(run->warnings, 0);
}

TEST(shared_card_leaves_its_margin_without_a_fault) {
    rig *run = rig_open(OPTIONS("policy=shared_card"));
    run->bytes_per_sample = 1000;
    bf_pool_set_limit(run->pool, 280000);
    assert_int_equal(rig_run(run, 2), 0);
    assert_int_equal(run->result.slice, 128);
    void *neighbour;
    assert_ok(bf_pool_take(run->pool, 190000, &neighbour));
    assert_int_equal(rig_run(run, 1), 0);
    assert_int_equal(run->result.slice, 43);
    void *crowd;
    assert_ok(bf_pool_take(run->pool, 58000, &crowd));
    rig_steps_until(run, 16, 0);
    assert_ok(bf_pool_release(run->pool, crowd));
    assert_ok(bf_pool_release(run->pool, neighbour));
    rig_steps_until(run, 128, 0);
}

static bf_status squeezed_for_20_seconds(rig *run, const bf_slice *slice) {
    return wrapped_clock.slept_seconds < 20 && slice->count > 10 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(patient_outwaits_a_short_squeeze_and_yields_to_a_long_one) {
    rig *run = rig_open(OPTIONS("policy=patient"));
    rig_run(run, 1);
    wrapped_clock.slept_seconds = 0;
    run->before_slice = squeezed_for_20_seconds;
    rig_steps_until(run, 256, 0);
    run->limit = 128;
    rig_steps_until(run, 128, 0);
    assert_in_range(run->result.waited_seconds, 60, 80);
    double waited_seconds = tuner_stats(run->tuner, NULL).waited_seconds;
    assert_true(rig_run(run, 100) > 0);
    assert_near(tuner_stats(run->tuner, NULL).waited_seconds, waited_seconds, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(overnight_waits_then_skips_then_gives_up),
        RIG_TEST(powers_of_two_runs_no_other_size_and_still_grows),
        RIG_TEST(shared_card_leaves_its_margin_without_a_fault),
        RIG_TEST(patient_outwaits_a_short_squeeze_and_yields_to_a_long_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
