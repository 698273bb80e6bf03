#include "support/rig.h"

static void assert_job_refused(rig *run, bf_job job, const char *cause) {
    assert_refused(bf_step(run->tuner, &job, &run->result));
    assert_contains(run->result.message, cause);
    assert_refused(bf_map(run->tuner, &job, NULL));
    assert_contains(run->log, cause);
    assert_string_equal(run->trail, "");
}

#define ASSERT_FIELD_REFUSED(field, value, cause)                                                  \
    do {                                                                                           \
        bf_job changed = run->job;                                                                 \
        changed.field = (value);                                                                   \
        assert_job_refused(run, changed, cause);                                                   \
    } while (0)

TEST(a_bad_job_is_refused_with_its_cause) {
    rig *run = rig_open(NULL);
    char long_name[BF_MAX_NAME_BYTES + 2] = "";
    memset(long_name, 'x', sizeof long_name - 1);
    run->job.samples = 2;
    ASSERT_FIELD_REFUSED(samples, 0, "job.samples must be from 1 to 2^40, not 0");
    ASSERT_FIELD_REFUSED(samples, -5, "not -5");
    ASSERT_FIELD_REFUSED(samples, INT64_MIN, "not -9223372036854775808");
    ASSERT_FIELD_REFUSED(samples, INT64_MAX, "not 9223372036854775807");
    ASSERT_FIELD_REFUSED(size, -1, "job.size");
    ASSERT_FIELD_REFUSED(run_slice, NULL, "job.run_slice");
    ASSERT_FIELD_REFUSED(struct_size, 0, "BF_JOB_INIT");
    ASSERT_FIELD_REFUSED(name, long_name, "job.name");
    ASSERT_FIELD_REFUSED(reduction, (bf_reduction)9, "job.reduction");
    ASSERT_FIELD_REFUSED(max_grad_norm, NAN, "job.max_grad_norm");
    ASSERT_FIELD_REFUSED(check_finite, true, "registered gradients");
    ASSERT_FIELD_REFUSED(weights, ((double[]){1, -1}), "job.weights[1]");
    ASSERT_FIELD_REFUSED(weights, ((double[]){NAN, 1}), "job.weights[0]");
    ASSERT_FIELD_REFUSED(weights, ((double[]){1e308, 1e308}), "overflows");
    rig_run(run, 1);
}

TEST(null_is_refused_or_ignored) {
    rig *run = rig_open(NULL);
    assert_refused(bf_step(NULL, &run->job, &run->result));
    assert_contains(run->result.message, "the tuner is NULL");
    assert_refused(bf_step(run->tuner, NULL, &run->result));
    assert_contains(run->result.message, "the job is NULL");
    assert_refused(bf_step(NULL, NULL, NULL));
    assert_refused(bf_tuner_create(NULL, NULL, NULL));
    assert_refused(bf_tuner_set_option(run->tuner, NULL, NULL, NULL));
    assert_refused(bf_tuner_add_cache(run->tuner, NULL, NULL, NULL));
    assert_refused(bf_tuner_remove_cache(run->tuner, NULL, NULL, NULL));
    assert_refused(bf_tuner_unregister(run->tuner, NULL, NULL));
    assert_refused(bf_tuner_get_stats(run->tuner, NULL, NULL));
    bf_tuner_interrupt(NULL);
    bf_tuner_destroy(NULL);
}

TEST(a_struct_without_its_size_is_refused) {
    rig *run = rig_open(NULL);
    assert_refused(bf_step(run->tuner, &run->job, &(bf_result){0}));
    assert_contains(run->log, "BF_RESULT_INIT");
    assert_refused(bf_tuner_get_stats(run->tuner, NULL, &(bf_stats){0}));
    assert_refused(rig_try_open((bf_config){0}, &run));
    assert_contains(run->error.message, "BF_CONFIG_INIT");
    assert_null(run->tuner);
}

TEST(the_largest_batch_runs) {
    rig *run = rig_open(NULL);
    run->job.samples = run->job.size = BF_MAX_SAMPLES;
    run->limit = BF_MAX_SAMPLES / 3;
    rig_run(run, 10);
    assert_int_equal(run->result.samples_done, BF_MAX_SAMPLES);
}

static bf_status call_back_in(rig *run, const bf_slice *slice) {
    bf_result inner = BF_RESULT_INIT;
    assert_refused(bf_step(run->tuner, &run->job, &inner));
    assert_contains(inner.message, "re-entrant");
    assert_refused(bf_tuner_set_option(run->tuner, "max_slice", "1", NULL));
    assert_refused(bf_tuner_forget(run->tuner, NULL));
    assert_refused(bf_tuner_register(run->tuner, BF_STATE, (bf_tensor){&inner, 1, BF_BYTES}, NULL));
    bf_tuner_destroy(run->tuner);
    return BF_OK;
}

TEST(calls_from_inside_a_step_are_refused_and_the_step_goes_on) {
    rig *run = rig_open(NULL);
    run->before_slice = call_back_in;
    run->limit = 128;
    rig_run(run, 1);
    assert_string_equal(run->trail, "256! 128 128 update");
}

static bf_status change_the_job(rig *run, const bf_slice *slice) {
    run->job = (bf_job)BF_JOB_INIT;
    return BF_OK;
}

TEST(a_callback_may_reuse_the_job_struct) {
    rig *run = rig_open(OPTIONS("max_slice=128"));
    run->before_slice = change_the_job;
    rig_run(run, 1);
    assert_string_equal(run->trail, "128 128 update");
}

TEST(a_bad_tensor_is_refused_with_its_cause) {
    static float data[8];
    rig *run = rig_open(NULL);
    assert_ok(bf_tuner_register(run->tuner, BF_GRADIENT, (bf_tensor){data, 4, BF_FLOAT32}, NULL));
    const struct {
        bf_role role;
        bf_tensor tensor;
        const char *cause;
    } cases[] = {
        {BF_STATE, {data + 3, 2, BF_FLOAT32}, "overlaps"},
        {BF_STATE, {NULL, 2, BF_FLOAT32}, "aligned"},
        {BF_STATE, {(char *)(data + 4) + 1, 2, BF_FLOAT32}, "aligned"},
        {BF_STATE, {data + 4, INT64_MAX, BF_FLOAT32}, "element"},
        {BF_STATE, {data + 4, 0, BF_FLOAT32}, "element"},
        {BF_GRADIENT, {data + 4, 2, BF_BYTES}, "floating-point"},
        {(bf_role)9, {data + 4, 2, BF_BYTES}, "role"},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        assert_refused(bf_tuner_register(run->tuner, cases[i].role, cases[i].tensor, &run->error));
        assert_contains(run->error.message, cases[i].cause);
    }
    bf_tensor sum = {data + 4, 2, BF_FLOAT32};
    assert_refused(bf_tuner_register_accumulator(run->tuner, sum, sum, &run->error));
    assert_contains(run->error.message, "memory of its own");
    bf_tensor singles[] = {
        {data + 4, 1, BF_FLOAT32}, {data + 5, 1, BF_FLOAT32}, {data + 6, 1, BF_FLOAT32}};
    assert_ok(bf_tuner_register_accumulator(run->tuner, singles[0], singles[2], NULL));
    assert_refused(bf_tuner_register_accumulator(run->tuner, singles[1], singles[2], NULL));
}

TEST(a_job_name_stays_text_in_the_log) {
    rig *run = rig_open(NULL);
    run->job.name = "%s%n\n\x1b[2J\xC2\x9B";
    run->limit = 128;
    rig_run(run, 1);
    assert_contains(run->log, "%s%n  [2J   step 1: out of memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_bad_job_is_refused_with_its_cause),
        RIG_TEST(null_is_refused_or_ignored),
        RIG_TEST(a_struct_without_its_size_is_refused),
        RIG_TEST(the_largest_batch_runs),
        RIG_TEST(calls_from_inside_a_step_are_refused_and_the_step_goes_on),
        RIG_TEST(a_callback_may_reuse_the_job_struct),
        RIG_TEST(a_bad_tensor_is_refused_with_its_cause),
        RIG_TEST(a_job_name_stays_text_in_the_log),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
