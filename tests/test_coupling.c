/* C jobs that say whether their samples meet. */
#include "support/remedied.h"

static rig *open_coupled(bf_coupling coupling, int64_t room, const char *policy) {
    program.room = room;
    rig *run = open_remedied(policy, OPTIONS("max_wait_seconds=0"));
    run->job.coupling = coupling;
    return run;
}

TEST(the_result_says_what_the_slices_were) {
    const struct {
        bf_coupling coupling;
        int room, slice;
        bf_exactness exact;
    } cases[] = {{BF_SAMPLES_UNCHECKED, 3200, 32, BF_EXACT},
                 {BF_SAMPLES_UNCHECKED, 1600, 16, BF_UNCHECKED},
                 {BF_SAMPLES_INDEPENDENT, 1600, 16, BF_EXACT},
                 {BF_SAMPLES_MEET, 1600, 32, BF_EXACT},
                 {BF_SAMPLES_MEET, 200, 2, BF_INEXACT}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run = open_coupled(cases[i].coupling, cases[i].room, NULL);
        rig_run(run, 1);
        assert_int_equal(run->result.slice, cases[i].slice);
        assert_int_equal(run->result.exact, cases[i].exact);
        program.room = 1;
        assert_int_equal(rig_step(run), BF_GAVE_UP);
        assert_int_equal(run->result.exact, BF_UNCHECKED);
    }
}

TEST(a_job_warns_once_that_it_is_inexact) {
    program.has_readings = true;
    rig *run = open_coupled(BF_SAMPLES_MEET, 200, NULL);
    for (int i = 0; i < 4; i++) {
        program.room = i % 2 ? 4000 : 200;
        rig_run(run, 3);
    }
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log,
                    "(batch stays 32); the batch is kept whole, as slices change the result");
    assert_contains(run->log, "step 1: 16 x 2 is not exact, as slices change the result (samples "
                              "meet); set exact=require");
    assert_contains(run->log, "step 4: exact again, as 1 x 32");
    assert_contains(run->log, "step 7: 16 x 2 is not exact");
}

TEST(require_cuts_an_undeclared_job_only_to_evaluate) {
    rig *run = open_coupled(BF_SAMPLES_UNCHECKED, 200, "return { exact = 'require' }");
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message, "nobody has said whether samples meet) and exact=require");
    assert_ok(rig_map(run));
    assert_int_equal(run->result.exact, BF_UNCHECKED);
}

TEST(the_larger_of_the_jobs_and_the_options_min_slice_holds) {
    const struct {
        int64_t own;
        bf_status status;
    } cases[] = {{0, BF_OK},
                 {4, BF_OK},
                 {5, BF_GAVE_UP},
                 {BF_MAX_SAMPLES, BF_GAVE_UP},
                 {-1, BF_INVALID_ARGUMENT},
                 {BF_MAX_SAMPLES + 1, BF_INVALID_ARGUMENT}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run = open_coupled(BF_SAMPLES_INDEPENDENT, 400, "return { remedies = 'none' }");
        run->job.min_slice = cases[i].own;
        assert_int_equal(rig_step(run), cases[i].status);
    }
    rig *run =
        open_coupled(BF_SAMPLES_INDEPENDENT, 400, "return { remedies = 'none', min_slice = 8 }");
    run->job.min_slice = 2;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
}

TEST(a_job_of_the_first_releases_size_is_unchecked) {
    rig *run = open_coupled((bf_coupling)7, 1600, NULL);
    assert_refused(rig_step(run));
    assert_contains(run->result.message, "job.coupling");
    void *released = malloc(offsetof(bf_job, coupling));
    run->job.struct_size = offsetof(bf_job, coupling);
    memcpy(released, &run->job, run->job.struct_size);
    assert_ok(bf_step(run->tuner, released, &run->result));
    free(released);
    assert_int_equal(run->result.slice, 16);
    assert_int_equal(run->result.exact, BF_UNCHECKED);
}

TEST(a_job_from_before_min_slice_keeps_its_coupling) {
    rig *run = open_coupled(BF_SAMPLES_INDEPENDENT, 1600, NULL);
    run->job.struct_size = offsetof(bf_job, min_slice);
    run->job.min_slice = -1;
    rig_run(run, 1);
    assert_int_equal(run->result.slice, 16);
    assert_int_equal(run->result.exact, BF_EXACT);
}

TEST(a_policy_sees_whether_slices_are_exact) {
    const char *const seen[] = {"slices nil", "slices true", "slices false"};
    for (bf_coupling coupling = BF_SAMPLES_UNCHECKED; coupling <= BF_SAMPLES_MEET; coupling++) {
        rig *run = open_coupled(
            coupling, 3200,
            "return { plan = function(step) print('slices ' .. tostring(step.exact)) end }");
        rig_run(run, 1);
        assert_contains(run->log, seen[coupling]);
    }
}

TEST(shared_card_keeps_no_margin_at_the_price_of_exactness) {
    rig *run = rig_open(OPTIONS("policy=shared_card"));
    run->job.coupling = BF_SAMPLES_MEET;
    run->bytes_per_sample = 1000;
    bf_pool_set_limit(run->pool, 280000);
    rig_run(run, 3);
    assert_int_equal(run->result.slice, 256);
}

TEST(patient_tries_remedies_and_then_waits_before_it_cuts) {
    program.room = 3200;
    rig *run = open_remedied(NULL, OPTIONS("policy=patient"));
    run->job.coupling = BF_SAMPLES_MEET;
    rig_run(run, 1);
    program.room = 1600;
    rig_steps_until(run, 32, 0);
    assert_near(run->result.waited_seconds, 0, 0);
    rig_run(run, 3);
    program.room = 200;
    rig_steps_until(run, 2, 0);
    assert_true(run->result.waited_seconds >= 60);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REMEDY_TEST(the_result_says_what_the_slices_were),
        REMEDY_TEST(a_job_warns_once_that_it_is_inexact),
        REMEDY_TEST(require_cuts_an_undeclared_job_only_to_evaluate),
        REMEDY_TEST(the_larger_of_the_jobs_and_the_options_min_slice_holds),
        REMEDY_TEST(a_job_of_the_first_releases_size_is_unchecked),
        REMEDY_TEST(a_job_from_before_min_slice_keeps_its_coupling),
        REMEDY_TEST(a_policy_sees_whether_slices_are_exact),
        REMEDY_TEST(shared_card_keeps_no_margin_at_the_price_of_exactness),
        REMEDY_TEST(patient_tries_remedies_and_then_waits_before_it_cuts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
