/* Steps with real allocation failures, against a plain loop and against finite differences. */
#include "support/mlp.h"
#include "support/rig.h"
#include "support/wrapped.h"

static mlp net, plain;

static rig *open_network(bool has_dropout, const char *const *options) {
    rig *run = rig_open(options);
    mlp_init(&net, run->pool, has_dropout);
    plain = net;
    assert_ok(mlp_register(&net, run->tuner));
    run->job = mlp_job(&net);
    return run;
}

/* Whatever the outcome, the state is the plain loop's, and the pool has everything back. */
static bf_status step_and_compare(rig *run) {
    bf_status status = bf_step(run->tuner, &run->job, &run->result);
    bf_pool_inject_fault(run->pool, 0, false);
    bf_pool_set_limit(run->pool, BF_NO_LIMIT);
    wrapped_heap.fails_at = 0;
    assert_int_equal(pool_stats(run->pool).used_bytes, 0);
    net.committed_count = net.state.unregistered_count;
    if (status == BF_OK)
        mlp_plain_step(&plain, run->result.slices);
    else
        memset(plain.state.gradient, 0, sizeof plain.state.gradient);
    assert_memory_equal(&net.state, &plain.state, sizeof net.state);
    return status;
}

TEST(without_a_fault_a_step_is_the_plain_loop) {
    rig *run = open_network(true, NULL);
    for (int i = 0; i < 5; i++) assert_ok(step_and_compare(run));
    assert_int_equal(run->result.slices, 1);
}

typedef struct {
    const char *max_slice;
    int steps_before;
    bool for_good;
} sweep;

static rig *open_sweep(const sweep *how) {
    rig *run = open_network(true, OPTIONS(how->max_slice, "max_wait_seconds=1"));
    for (int i = 0; i < how->steps_before; i++) assert_ok(step_and_compare(run));
    bf_pool_trim(run->pool);
    return run;
}

static void finish_sweep_step(rig *run, const sweep *how) {
    assert_int_equal(step_and_compare(run), how->for_good ? BF_GAVE_UP : BF_OK);
    assert_ok(step_and_compare(run));
}

static void sweep_pool(const sweep *how) {
    rig *run = open_sweep(how);
    int64_t takes = -pool_stats(run->pool).takes;
    assert_ok(bf_step(run->tuner, &run->job, &run->result));
    takes += pool_stats(run->pool).takes;
    assert_int_equal(takes, 3 * run->result.slices + 2);
    for (int64_t nth = 1; nth <= takes; nth++) {
        run = open_sweep(how);
        bf_pool_inject_fault(run->pool, nth, how->for_good);
        finish_sweep_step(run, how);
        assert_true(tuner_stats(run->tuner, NULL).faults >= 1);
    }
}

/* The pool's own records fail too, and recovery has to do without the heap. */
static void sweep_heap(const sweep *how) {
    rig *run = open_sweep(how);
    int64_t allocations = -wrapped_heap.allocations;
    assert_ok(bf_step(run->tuner, &run->job, &run->result));
    allocations += wrapped_heap.allocations;
    assert_true(allocations >= 10);
    rig_close(NULL);
    int64_t kept_by_the_c_library = wrapped_heap.live_blocks;
#ifndef _WIN32
    assert_int_equal(kept_by_the_c_library, 0);
#endif
    for (int64_t nth = 1; nth <= allocations; nth++) {
        run = open_sweep(how);
        wrapped_heap.fails_at = wrapped_heap.allocations + nth;
        wrapped_heap.fails_for_good = how->for_good;
        finish_sweep_step(run, how);
    }
    rig_close(NULL);
    assert_int_equal(wrapped_heap.live_blocks, kept_by_the_c_library);
}

TEST(failed_attempts_leave_no_trace) {
    for (int variant = 0; variant < 8; variant++) {
        sweep how = {.max_slice = variant & 1 ? "max_slice=10" : "max_slice=none",
                     .steps_before = variant & 2 ? 2 : 0,
                     .for_good = variant & 4};
        sweep_pool(&how);
        sweep_heap(&how);
    }
}

TEST(a_run_under_a_wandering_limit_is_the_plain_loop) {
    rig *run = open_network(true, OPTIONS("max_wait_seconds=0"));
    uint64_t random = 1;
    for (int i = 0; i < 1000; i++) {
        bf_pool_set_limit(run->pool, (size_t)random_between(&random, 50, 3000));
        if (i % 3 == 0) bf_pool_inject_fault(run->pool, random_between(&random, 1, 20), false);
        step_and_compare(run);
    }
    bf_stats stats = tuner_stats(run->tuner, NULL);
    assert_true(stats.faults_recovered > 100 && stats.give_ups > 0 && stats.steps > 900);
}

static double batch_loss(bf_reduction reduction) {
    double loss = 0;
    double total = 0;
    for (int s = 0; s < MLP_SAMPLES; s++) {
        double weight = plain.sample_weights ? plain.sample_weights[s] : 1;
        loss += weight * mlp_loss(&plain, s);
        total += weight;
    }
    return reduction == BF_MEAN ? loss / total : loss;
}

static double finite_difference(int index, bf_reduction reduction) {
    const double step = 1e-6;
    double weight = plain.state.weights[index];
    plain.state.weights[index] = weight + step;
    double above = batch_loss(reduction);
    plain.state.weights[index] = weight - step;
    double below = batch_loss(reduction);
    plain.state.weights[index] = weight;
    return (above - below) / (2 * step);
}

static void check_gradient(const double *weights, bf_reduction reduction) {
    double whole[MLP_WEIGHTS];
    for (size_t samples = MLP_SAMPLES; samples >= 1; samples--) {
        rig *run = open_network(false, NULL);
        run->job.weights = net.sample_weights = plain.sample_weights = weights;
        run->job.reduction = reduction;
        bf_pool_set_limit(run->pool, (samples * (MLP_HIDDEN + 1) + MLP_HIDDEN) * sizeof(double));
        assert_ok(bf_step(run->tuner, &run->job, &run->result));
        assert_true((run->result.slices == 1) == (samples == MLP_SAMPLES));
        if (samples == MLP_SAMPLES) memcpy(whole, net.state.gradient, sizeof whole);
        double scale = reduction == BF_SUM ? 1000 : 1;
        for (int i = 0; i < MLP_WEIGHTS; i++) {
            assert_near(net.state.gradient[i], whole[i], 1e-15 * scale);
            assert_near(net.state.gradient[i], finite_difference(i, reduction), 1e-9 * scale);
        }
    }
}

TEST(the_sliced_gradient_is_the_whole_batchs) {
    double weights[MLP_SAMPLES] = {[0] = 1, [9] = 0.25, [10] = 500, [11] = 3, [30] = 17};
    check_gradient(NULL, BF_MEAN);
    check_gradient(NULL, BF_SUM);
    check_gradient(weights, BF_MEAN);
    check_gradient(weights, BF_SUM);
}

enum { SECOND_HALF_OF_UPDATE = 5 };

TEST(a_fault_in_the_update_does_not_shrink_slices) {
    rig *run = open_network(true, NULL);
    bf_pool_inject_fault(run->pool, SECOND_HALF_OF_UPDATE, false);
    assert_ok(step_and_compare(run));
    assert_int_equal(run->result.attempts, 2);
    assert_int_equal(run->result.slices, 1);
}

static void forbid_checkpoint(void *user, const char *message) {
    fail_msg("the give-up callback ran on a torn update");
}

TEST(an_unguarded_update_that_fails_is_torn_and_never_retried) {
    for (int by_option = 0; by_option < 2; by_option++) {
        rig *run = open_network(true, by_option ? OPTIONS("update_guard=none") : NULL);
        if (!by_option) {
            assert_ok(bf_tuner_unregister(run->tuner, net.state.weights, NULL));
            assert_ok(bf_tuner_unregister(run->tuner, net.state.velocity, NULL));
        }
        run->job.give_up = forbid_checkpoint;
        bf_pool_inject_fault(run->pool, SECOND_HALF_OF_UPDATE, false);
        assert_int_equal(bf_step(run->tuner, &run->job, &run->result), BF_TORN_UPDATE);
        assert_int_equal(run->result.attempts, 1);
        assert_int_equal(run->result.cause, BF_OUT_OF_MEMORY);
        assert_contains(run->log, "reload a checkpoint");
    }
}

static bf_status spoil_and_fail(void *user) {
    net.state.weights[0] = 99;
    return BF_FAILED;
}

TEST(a_guarded_update_with_its_own_error_is_undone) {
    rig *run = open_network(true, NULL);
    run->job.update = spoil_and_fail;
    assert_int_equal(step_and_compare(run), BF_FAILED);
    assert_int_equal(run->result.attempts, 1);
}

TEST(a_gradient_that_is_not_finite_never_reaches_the_update) {
    for (int clips = 0; clips < 2; clips++) {
        rig *run = open_network(true, NULL);
        run->job.check_finite = !clips;
        run->job.max_grad_norm = clips ? INFINITY : 0;
        assert_ok(step_and_compare(run));
        net.targets[20] = NAN;
        assert_int_equal(step_and_compare(run), BF_FAILED);
        assert_contains(run->result.message, "NaN");
    }
}

TEST(clipping_scales_the_whole_batchs_gradient) {
    rig *run = open_network(false, OPTIONS("max_slice=5"));
    run->job.max_grad_norm = 0.01;
    assert_ok(bf_step(run->tuner, &run->job, &run->result));
    mlp_plain_step(&plain, 1);
    double norm = 0;
    for (int i = 0; i < MLP_WEIGHTS; i++) norm = hypot(norm, plain.state.gradient[i]);
    assert_true(norm > 0.01);
    assert_near(run->result.grad_norm, norm, 1e-15);
    for (int i = 0; i < MLP_WEIGHTS; i++)
        assert_near(net.state.gradient[i], plain.state.gradient[i] * 0.01 / norm, 1e-15);
}

static double sum, slice_mean;

static bf_status write_mean_index(rig *run, const bf_slice *slice) {
    slice_mean = (double)slice->first + (double)(slice->count - 1) / 2;
    return slice->index == 1 && slice->count > 30 ? BF_OUT_OF_MEMORY : BF_OK;
}

TEST(an_accumulator_sums_weighted_slice_gradients) {
    rig *run = rig_open(OPTIONS("max_slice=100"));
    assert_ok(bf_tuner_register_accumulator(run->tuner, (bf_tensor){&sum, 1, BF_FLOAT64},
                                            (bf_tensor){&slice_mean, 1, BF_FLOAT64}, NULL));
    run->before_slice = write_mean_index;
    assert_int_equal(rig_run(run, 1), 2);
    assert_near(sum, 127.5, 1e-12);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(without_a_fault_a_step_is_the_plain_loop),
        RIG_TEST(failed_attempts_leave_no_trace),
        RIG_TEST(a_run_under_a_wandering_limit_is_the_plain_loop),
        RIG_TEST(the_sliced_gradient_is_the_whole_batchs),
        RIG_TEST(a_fault_in_the_update_does_not_shrink_slices),
        RIG_TEST(an_unguarded_update_that_fails_is_torn_and_never_retried),
        RIG_TEST(a_guarded_update_with_its_own_error_is_undone),
        RIG_TEST(a_gradient_that_is_not_finite_never_reaches_the_update),
        RIG_TEST(clipping_scales_the_whole_batchs_gradient),
        RIG_TEST(an_accumulator_sums_weighted_slice_gradients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
