#include <pthread.h>

#include "support/rig.h"
#include "support/wrapped.h"

static rig *batch_of_8(int64_t limit, const char *const *options) {
    rig *run = rig_open(options);
    run->job.samples = 8;
    run->limit = limit;
    wrapped_clock = (struct wrapped_clock){0};
    return run;
}

TEST(a_fault_is_logged_with_the_old_and_the_new_size) {
    rig *run = batch_of_8(8, NULL);
    rig_run(run, 999);
    assert_string_equal(run->log, "");
    run->limit = 4;
    rig_run(run, 1);
    assert_string_equal(run->log,
                        "step 1000: out of memory at slice 8; retrying as 2 x 4 (batch stays 8); "
                        "cause unknown: the readings do not tell");
}

static bf_status expect_last_two(rig *run, const bf_slice *slice) {
    assert_int_equal(slice->slices, 2);
    assert_int_equal(slice->index, slice->first / 2 - 2);
    return BF_OK;
}

TEST(slices_of_weight_0_are_neither_run_nor_numbered) {
    rig *run = batch_of_8(8, OPTIONS("max_slice=2"));
    run->before_slice = expect_last_two;
    run->job.weights = (double[8]){[5] = 1, [6] = 3};
    rig_run(run, 1);
    assert_string_equal(run->trail, "2 2 update");
    run->job.weights = (double[8]){0};
    rig_run(run, 1);
    assert_string_equal(run->trail, "update");
}

TEST(other_errors_roll_back_and_come_back_unchanged) {
    const bf_status errors[] = {BF_FAILED,  BF_DEVICE_LOST, BF_INVALID_ARGUMENT,
                                BF_GAVE_UP, BF_SKIPPED,     (bf_status)77};
    for (size_t i = 0; i < BF_COUNT(errors); i++) {
        rig *run = batch_of_8(0, NULL);
        run->failure = errors[i];
        assert_int_equal(rig_step(run), errors[i]);
        assert_string_equal(run->trail, "8!");
        assert_int_equal(run->roll_backs, 1);
        assert_int_equal(run->give_ups + tuner_stats(run->tuner, NULL).skips, 0);
        assert_contains(run->result.message, "samples 0 to 7");
    }
}

static bf_status run_out_first(rig *run, const bf_slice *slice) {
    return slice->attempt == 1 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(an_error_that_follows_retries_comes_after_the_checkpoint_if_the_state_is_sound) {
    const bf_status errors[] = {BF_FAILED, (bf_status)77, BF_DEVICE_LOST, BF_INTERRUPTED,
                                BF_SKIPPED};
    for (size_t i = 0; i < BF_COUNT(errors); i++) {
        rig *run = batch_of_8(0, NULL);
        run->before_slice = run_out_first;
        run->failure = errors[i];
        assert_int_equal(rig_step(run), errors[i]);
        assert_string_equal(run->trail, "8! 4!");
        assert_int_equal(run->give_ups, i < 2);
    }
}

static size_t free_the_cache(void *user) {
    rig *run = user;
    size_t freed_bytes = run->limit < 8 ? 100 : 0;
    run->limit = 8;
    return freed_bytes;
}

TEST(a_size_that_has_fit_is_retried_once_a_cache_is_freed) {
    rig *run = batch_of_8(8, NULL);
    assert_ok(bf_tuner_add_cache(run->tuner, free_the_cache, run, NULL));
    rig_run(run, 1);
    run->limit = 4;
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 8 update");

    assert_ok(bf_tuner_remove_cache(run->tuner, free_the_cache, run, NULL));
    run->limit = 4;
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 4 4 update");
}

static size_t claim_to_free(void *user) {
    return SIZE_MAX;
}

TEST(freeing_earns_one_retry_a_step) {
    rig *run = batch_of_8(4, NULL);
    assert_ok(bf_tuner_add_cache(run->tuner, claim_to_free, NULL, NULL));
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 8! 4 4 update");
    run->limit = 1;
    rig_run(run, 1);
    assert_string_equal(run->trail, "4! 4! 2! 1 1 1 1 1 1 1 1 update");
}

TEST(the_pools_cache_earns_a_retry_only_for_memory_sought_elsewhere) {
    rig *run = batch_of_8(8, NULL);
    run->bytes_per_sample = 100;
    rig_run(run, 1);
    run->limit = 4;
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 8! 4 4 update");

    run = batch_of_8(8, NULL);
    run->bytes_per_sample = 100;
    rig_run(run, 1);
    bf_pool_set_limit(run->pool, 400);
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 4 4 update");
}

TEST(giving_up_is_orderly_and_the_tuner_can_go_on) {
    rig *run = batch_of_8(0, OPTIONS("max_wait_seconds=0"));
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_string_equal(run->trail, "8! 4! 2! 1! 8!");
    assert_int_equal(run->roll_backs, 5);
    assert_int_equal(run->give_ups, 1);
    assert_int_equal(run->result.cause, BF_OUT_OF_MEMORY);
    assert_contains(run->result.message,
                    "step 1: gave up on a batch of 8 after 5 attempts down to slice 1");
    assert_contains(run->result.message, "does not fit at all");
    run->limit = 8;
    rig_steps_until(run, 8, 0);
}

static bf_status only_the_whole_and_not_at_first(rig *run, const bf_slice *slice) {
    return slice->slices == 1 && slice->attempt > 1 ? BF_OK : BF_OUT_OF_MEMORY;
}

TEST(the_whole_batch_is_tried_again_before_waiting) {
    rig *run = batch_of_8(8, NULL);
    run->before_slice = only_the_whole_and_not_at_first;
    rig_run(run, 1);
    assert_string_equal(run->trail, "8! 4! 2! 1! 8 update");
    assert_near(run->result.waited_seconds, 0, 0);
}

TEST(waiting_is_announced_backs_off_and_ends) {
    rig *run = batch_of_8(0, NULL);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_near(run->result.waited_seconds, 300, 1e-9);
    assert_in_range(wrapped_clock.slept_seconds, 290, 300);
    assert_in_range(run->result.attempts, 20, 120);
    assert_contains(run->log, "waiting 0.25 s");
    assert_contains(run->log, "waiting 16 s");
}

static bf_status neighbour_stays_30_seconds(rig *run, const bf_slice *slice) {
    return wrapped_clock.slept_seconds < 30 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(a_wait_outlasts_a_neighbour) {
    rig *run = batch_of_8(4, NULL);
    run->before_slice = neighbour_stays_30_seconds;
    rig_steps_until(run, 4, 0);
    assert_near(tuner_stats(run->tuner, NULL).waited_seconds, 31.75, 0);
}

TEST(too_large_is_not_waited_for) {
    rig *run = batch_of_8(0, NULL);
    run->failure = BF_TOO_LARGE;
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_string_equal(run->trail, "8! 4! 2! 1!");
    assert_contains(run->result.message, "size limit");
}

TEST(skips_are_counted_logged_and_bounded) {
    rig *run = batch_of_8(
        0, OPTIONS("max_wait_seconds=0", "on_exhausted=skip", "max_skips=2", "log=quiet"));
    assert_int_equal(rig_step(run), BF_SKIPPED);
    run->limit = 8;
    rig_run(run, 1);
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(run->give_ups, 0);
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    bf_stats stats = tuner_stats(run->tuner, NULL);
    assert_int_equal(stats.skips, 3);
    assert_int_equal(stats.samples_skipped, 24);
    assert_int_equal(stats.give_ups, 1);
    assert_int_equal(stats.faults_recovered, 0);
    assert_int_equal(run->warnings, 4);
    assert_contains(run->log, "step 4: skipped a batch of 8");
}

static bf_status interrupt_in_slice(rig *run, const bf_slice *slice) {
    bf_tuner_interrupt(run->tuner);
    return BF_OK;
}

TEST(an_interruption_rolls_back_and_is_used_up) {
    const char *limits[] = {"max_slice=4", "max_slice=8"};
    for (int i = 0; i < 2; i++) {
        rig *run = batch_of_8(8, OPTIONS(limits[i]));
        run->before_slice = interrupt_in_slice;
        assert_int_equal(rig_step(run), BF_INTERRUPTED);
        assert_string_equal(run->trail, i ? "8" : "4");
        assert_int_equal(run->roll_backs, 1);
        run->before_slice = NULL;
        rig_run(run, 1);
    }
}

static bf_tuner *waiting_tuner;
static int naps;

static void *interrupt_the_wait(void *unused) {
    bf_tuner_interrupt(waiting_tuner);
    return NULL;
}

static void interrupt_from_a_thread(void) {
    naps++;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, interrupt_the_wait, NULL), 0);
    pthread_join(thread, NULL);
}

TEST(another_thread_interrupts_a_real_wait) {
    rig *run = batch_of_8(0, OPTIONS("min_slice=8", "max_wait_seconds=30"));
    waiting_tuner = run->tuner;
    wrapped_clock.is_real = true;
    wrapped_clock.before_sleep = interrupt_from_a_thread;
    assert_int_equal(rig_step(run), BF_INTERRUPTED);
    assert_int_equal(naps, 1);
    assert_string_equal(run->trail, "8!");
    assert_int_equal(run->give_ups, 0);
}

static bf_status sample_5_is_long(rig *run, const bf_slice *slice) {
    bool holds_it = slice->first <= 5 && 5 < slice->first + slice->count;
    return holds_it && slice->count > 1 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(evaluation_goes_on_from_the_slice_that_failed) {
    rig *run = batch_of_8(8, NULL);
    run->before_slice = sample_5_is_long;
    assert_ok(rig_map(run));
    assert_string_equal(run->trail, "8! 4 4! 2! 1 1 1 1");
    assert_int_equal(run->result.slices, 5);
    assert_int_equal(run->result.slice, 4);
    assert_int_equal(tuner_stats(run->tuner, "eval").steps, 1);
}

static bf_status count_then_fail_from_6(rig *run, const bf_slice *slice) {
    run->bytes_per_sample += (size_t)slice->count;
    return slice->first + slice->count > 6 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(evaluation_keeps_the_state_of_finished_slices_and_leaves_gradients) {
    static float gradient[1] = {3};
    rig *run = batch_of_8(8, OPTIONS("max_wait_seconds=0"));
    bf_tensor counter = {&run->bytes_per_sample, sizeof(size_t), BF_BYTES};
    assert_ok(bf_tuner_register(run->tuner, BF_STATE, counter, NULL));
    assert_ok(
        bf_tuner_register(run->tuner, BF_GRADIENT, (bf_tensor){gradient, 1, BF_FLOAT32}, NULL));
    run->before_slice = count_then_fail_from_6;
    assert_int_equal(rig_map(run), BF_GAVE_UP);
    assert_int_equal(run->result.samples_done, 6);
    assert_contains(run->result.message, "the first 6 samples stay done");
    assert_int_equal(run->bytes_per_sample, 6);
    assert_near(gradient[0], 3, 0);
}

static bf_status lose_the_device(void *context) {
    return BF_DEVICE_LOST;
}

TEST(a_device_found_dead_in_recovery_is_not_retried) {
    bf_backend backend = BF_BACKEND_INIT;
    backend.recover = lose_the_device;
    rig *run = rig_open_on(&backend, NULL);
    run->limit = 100;
    assert_int_equal(rig_step(run), BF_DEVICE_LOST);
    assert_string_equal(run->trail, "256!");
    assert_int_equal(run->give_ups, 0);
    assert_contains(run->result.message, "restart the process");
}

TEST(a_retry_with_nothing_to_roll_back_warns_once) {
    rig *run = batch_of_8(2, NULL);
    run->job.roll_back = NULL;
    rig_run(run, 20);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "no roll_back");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_fault_is_logged_with_the_old_and_the_new_size),
        RIG_TEST(slices_of_weight_0_are_neither_run_nor_numbered),
        RIG_TEST(other_errors_roll_back_and_come_back_unchanged),
        RIG_TEST(an_error_that_follows_retries_comes_after_the_checkpoint_if_the_state_is_sound),
        RIG_TEST(a_size_that_has_fit_is_retried_once_a_cache_is_freed),
        RIG_TEST(freeing_earns_one_retry_a_step),
        RIG_TEST(the_pools_cache_earns_a_retry_only_for_memory_sought_elsewhere),
        RIG_TEST(giving_up_is_orderly_and_the_tuner_can_go_on),
        RIG_TEST(the_whole_batch_is_tried_again_before_waiting),
        RIG_TEST(waiting_is_announced_backs_off_and_ends),
        RIG_TEST(a_wait_outlasts_a_neighbour),
        RIG_TEST(too_large_is_not_waited_for),
        RIG_TEST(skips_are_counted_logged_and_bounded),
        RIG_TEST(an_interruption_rolls_back_and_is_used_up),
        RIG_TEST(another_thread_interrupts_a_real_wait),
        RIG_TEST(evaluation_goes_on_from_the_slice_that_failed),
        RIG_TEST(evaluation_keeps_the_state_of_finished_slices_and_leaves_gradients),
        RIG_TEST(a_device_found_dead_in_recovery_is_not_retried),
        RIG_TEST(a_retry_with_nothing_to_roll_back_warns_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
