/* A remedy in place of more slices. The clock is the tests' own, and a slice moves it by minutes.
 */
#include "support/remedied.h"
#include "support/wrapped.h"

static double slice_overhead, top_level_cost, paid;
static bf_status (*need_memory)(rig *self, const bf_slice *slice);

static bf_status take_time(rig *self, const bf_slice *slice) {
    double cost = (slice_overhead + (double)slice->count) *
                  (1 + top_level_cost * slice->remedies[RECOMPUTE] / 16);
    wrapped_clock.slept_seconds += cost * 60;
    paid += cost;
    return need_memory(self, slice);
}

/* Slices of 4 fit, of 6 with half of recompute, and of 20 with all. It claims to cost 0.3. */
static rig *open_timed(double overhead, double cost, unsigned flag) {
    slice_overhead = overhead;
    top_level_cost = cost;
    program.room = 400;
    program.remedies[RECOMPUTE].flags = BF_HELPS_SLICES | flag;
    rig *run = open_remedied(NULL, OPTIONS("profile=sizes"));
    need_memory = run->before_slice;
    run->before_slice = take_time;
    return run;
}

TEST(the_faster_of_the_two_is_taken_whatever_the_remedy_claims) {
    const double overheads[] = {0, 1, 16, 200};
    const double costs[] = {0.05, 0.3, 1, 4};
    for (int i = 0; i < 16; i++) {
        remove("sizes");
        rig *run = open_timed(overheads[i / 4], costs[i % 4], BF_IF_FASTER);
        rig_run(run, 200);
        paid = 0;
        rig_run(run, 3000);
        double best =
            fmin(32 + 8 * slice_overhead, (32 + 2 * slice_overhead) * (1 + top_level_cost));
        assert_near(paid / 3000 / best, 1, 0.06);
    }
}

TEST(without_the_flag_the_clock_changes_nothing) {
    rig *run = open_timed(200, 0.05, 0);
    for (int i = 0; i < 300; i++) {
        rig_run(run, 1);
        assert_string_equal(run->result.remedies, "");
    }
}

TEST(a_batch_that_fits_whole_has_no_remedy) {
    rig *run = open_timed(200, 0.05, BF_IF_FASTER);
    rig_run(run, 40);
    assert_string_equal(run->result.remedies, "recompute");
    run->job.size = 10;
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "");
    run->job.size = 100;
    program.room = 3200;
    rig_run(run, 1100);
    for (int i = 0; i < 300; i++) {
        rig_run(run, 1);
        assert_int_equal(run->result.slices, 1);
        assert_string_equal(run->result.remedies, "");
    }
}

TEST(a_restart_keeps_the_choice) {
    rig_run(open_timed(200, 0.05, BF_IF_FASTER), 40);
    rig *run = open_timed(200, 0.05, BF_IF_FASTER);
    assert_int_equal(rig_run(run, 1), 0);
    assert_string_equal(run->result.remedies, "recompute");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REMEDY_TEST(the_faster_of_the_two_is_taken_whatever_the_remedy_claims),
        REMEDY_TEST(without_the_flag_the_clock_changes_nothing),
        REMEDY_TEST(a_batch_that_fits_whole_has_no_remedy),
        REMEDY_TEST(a_restart_keeps_the_choice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
