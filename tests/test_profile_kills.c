/* Which deaths of a process or a device the next run blames on the slice. */
#include "support/runs.h"

static struct {
    int64_t deadly_above;
    bool lengths_vary;
} job;

static bf_status die_if_large(rig *self, const bf_slice *slice) {
    if (slice->count > job.deadly_above) be_killed();
    return BF_OK;
}

static void train(void) {
    setenv("BATCHFIT_PROFILE", "sizes", 1);
    rig *run = rig_open(NULL);
    run->before_slice = die_if_large;
    uint64_t random = 1;
    for (int i = 0; i < 3000; i++) {
        run->job.size = job.lengths_vary ? random_between(&random, 70, 128) : 0;
        if (rig_step(run) != BF_OK) _Exit(1);
    }
}

static int count_starts(void) {
    int starts = 1;
    while (!finishes(start_run_with(train, &job, sizeof job)) && starts < 100) starts++;
    return starts;
}

TEST(a_job_that_large_slices_kill_finishes_within_eight_starts) {
    job.deadly_above = 40;
    job.lengths_vary = false;
    assert_int_equal(count_starts(), 5);
    assert_int_equal(first_slice(0), 37);
    remove("sizes");
    job.lengths_vary = true;
    assert_in_range(count_starts(), 5, 8);
}

static void train_until_preempted(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    rig_run(run, 5);
    /* The search forgets that the whole batch fit, and the kill strikes as it is tried again. */
    run->limit = 200;
    rig_run(run, 1);
    job.deadly_above = 200;
    run->before_slice = die_if_large;
    rig_run(run, 1000);
}

static void train_and_die(void) {
    rig_run(rig_open(OPTIONS(PROFILE)), 5);
    job.deadly_above = 0;
    job.lengths_vary = false;
    train();
}

TEST(a_kill_at_a_proven_size_does_not_lower_it) {
    assert_false(finishes(start_run(train_and_die)));
    assert_int_equal(first_slice(0), 256);
    assert_false(finishes(start_run(train_until_preempted)));
    rig *run = rig_open(OPTIONS(PROFILE));
    rig_steps_until(run, 256, 20);
    assert_int_equal(run->warnings, 0);
}

static bf_status die(void *user) {
    be_killed();
}

static void die_in_the_update(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->job.update = die;
    rig_step(run);
}

static void die_in_small_slices(void) {
    rig *run = rig_open(OPTIONS(PROFILE, "max_slice=16"));
    job.deadly_above = 0;
    run->before_slice = die_if_large;
    rig_step(run);
}

TEST(a_kill_in_the_update_or_below_a_proven_slice_is_not_blamed_on_the_slice) {
    assert_false(finishes(start_run(die_in_the_update)));
    assert_int_equal(first_slice(0), 256);
    assert_false(finishes(start_run(die_in_small_slices)));
    assert_int_equal(first_slice(0), 256);
}

static void die_once_there_is_optimizer_state(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    void *block;
    bf_pool_set_limit(run->pool, 1000);
    bf_pool_take(run->pool, 100, &block);
    rig_run(run, 1);
    bf_pool_take(run->pool, 200, &block);
    job.deadly_above = 128;
    run->before_slice = die_if_large;
    rig_step(run);
}

TEST(a_first_step_that_ran_without_optimizer_state_proves_nothing) {
    assert_false(finishes(start_run(die_once_there_is_optimizer_state)));
    assert_int_equal(first_slice(1), 128);
}

static bf_status expect_no_note(rig *self, const bf_slice *slice) {
    assert_null(strstr(read_text("sizes"), "\nnote "));
    return BF_OK;
}

TEST(every_shape_of_a_token_budget_stays_proven) {
    rig *run = rig_open(OPTIONS(PROFILE));
    for (int epoch = 0; epoch < 2; epoch++, run->before_slice = expect_no_note)
        for (run->job.size = 16; run->job.size <= 512; run->job.size++) {
            run->job.samples = 16384 / run->job.size;
            rig_run(run, 1);
        }
}

static bf_status fill_the_disk(rig *self, const bf_slice *slice) {
    limit_file_size(1);
    return BF_OK;
}

TEST(a_note_that_cannot_be_taken_back_is_no_kill) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->before_slice = fill_the_disk;
    rig_run(run, 5);
    rig_close(NULL);
    limit_file_size(0);
    assert_int_equal(first_slice(0), 256);
}

static bf_status lose_the_device(void *user) {
    return BF_DEVICE_LOST;
}

TEST(a_device_that_shows_its_death_only_in_the_update_bars_the_slice_too) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->job.update = lose_the_device;
    assert_int_equal(rig_step(run), BF_DEVICE_LOST);
    assert_int_equal(first_slice(1), 128);
}

TEST(a_kill_is_told_once_in_the_log_and_the_journal) {
    job.deadly_above = 128;
    job.lengths_vary = false;
    assert_false(finishes(start_run_with(train, &job, sizeof job)));
    rig *run = rig_open(OPTIONS(PROFILE, "journal=run.jsonl"));
    rig_run(run, 600);
    assert_int_equal(run->result.slice, 128);
    assert_contains(run->log, "an earlier run died while 'train' first tried slice 256");
    assert_contains(read_text("run.jsonl"), "\"name\":\"train\",\"size\":0,\"slice\":256}");
    assert_int_equal(first_slice(0), 128);
}

TEST(a_restart_begins_below_a_size_that_killed_the_device) {
    for (int64_t slice = 256; slice > 64; slice /= 2) {
        rig *run = rig_open(OPTIONS(PROFILE));
        run->limit = 64;
        run->failure = BF_DEVICE_LOST;
        assert_int_equal(rig_step(run), BF_DEVICE_LOST);
    }
    assert_int_equal(first_slice(1), 64);
}

TEST(an_error_of_the_programs_own_is_no_kill) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->limit = 0;
    run->failure = BF_FAILED;
    assert_int_equal(rig_step(run), BF_FAILED);
    assert_int_equal(first_slice(0), 256);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_job_that_large_slices_kill_finishes_within_eight_starts),
        FOLDER_TEST(a_kill_at_a_proven_size_does_not_lower_it),
        FOLDER_TEST(a_kill_in_the_update_or_below_a_proven_slice_is_not_blamed_on_the_slice),
        FOLDER_TEST(a_first_step_that_ran_without_optimizer_state_proves_nothing),
        FOLDER_TEST(every_shape_of_a_token_budget_stays_proven),
        FOLDER_TEST(a_note_that_cannot_be_taken_back_is_no_kill),
        FOLDER_TEST(a_device_that_shows_its_death_only_in_the_update_bars_the_slice_too),
        FOLDER_TEST(a_kill_is_told_once_in_the_log_and_the_journal),
        FOLDER_TEST(a_restart_begins_below_a_size_that_killed_the_device),
        FOLDER_TEST(an_error_of_the_programs_own_is_no_kill),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
