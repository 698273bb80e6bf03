/* Ten million steps of uneven length, under a limit that keeps moving. */
#include "support/files.h"
#include "support/wrapped.h"
#include "system/system.h"

#ifdef __SANITIZE_ADDRESS__
enum { STEPS = 1000000, STEPS_WITH_PROFILE = 5000 };
#else
enum { STEPS = SWEEP(10000000), STEPS_WITH_PROFILE = 5000 };
#endif

typedef struct {
    int64_t limit, next_sample, samples_applied, faults;
    double weight;
} tally;

static bf_status run_slice(void *user, const bf_slice *slice) {
    tally *run = user;
    if (slice->first != run->next_sample) return BF_FAILED;
    run->next_sample += slice->count;
    run->weight += slice->weight;
    run->faults += slice->count > run->limit;
    return slice->count > run->limit ? BF_OUT_OF_MEMORY : BF_OK;
}

static void roll_back(void *user) {
    ((tally *)user)->next_sample = 0;
    ((tally *)user)->weight = 0;
}

static bf_status update(void *user) {
    tally *run = user;
    if (!(fabs(run->weight - 1) < 1e-9)) return BF_FAILED;
    run->samples_applied += run->next_sample;
    roll_back(run);
    return BF_OK;
}

TEST(no_sample_is_lost_and_memory_stays_flat) {
    rig *owner = rig_open(OPTIONS("log=quiet", "journal=" NULL_DEVICE, "profile=sizes"));
    tally run = {0};
    bf_job job = BF_JOB_INIT;
    job.run_slice = run_slice;
    job.roll_back = roll_back;
    job.update = update;
    job.user = &run;
    uint64_t random = 7;
    int64_t room = 0;
    int64_t samples = 0;
    int64_t allocations = wrapped_heap.allocations;
    int64_t early_bytes = 0;
    for (int i = 0; i < STEPS; i++) {
        if (i == STEPS_WITH_PROFILE)
            assert_ok(bf_tuner_set_option(owner->tuner, "profile", "", NULL));
        if (i == STEPS / 10) early_bytes = bf_system_read_heap().held_bytes;
        if (i % 500 == 0) room = random_between(&random, 4000, 50000);
        bf_pool_set_limit(owner->pool, (size_t)room);
        job.samples = random_between(&random, 250, 256);
        job.size = random_between(&random, 0, 200) ? 128 : random_between(&random, 256, 2048);
        run.limit = room / job.size;
        samples += job.samples;
        if (bf_step(owner->tuner, &job, NULL) != BF_OK) fail_msg("step %d failed", i);
    }
    print_message("%lld faults\n", (long long)run.faults);
    assert_true(run.faults > STEPS / 1000);
    assert_int_equal(tuner_stats(owner->tuner, NULL).faults_recovered, run.faults);
    assert_int_equal(run.samples_applied, samples);
    assert_int_equal(wrapped_heap.allocations, allocations);
    assert_true(bf_system_read_heap().held_bytes - early_bytes < 1 << 20);
    assert_int_equal(owner->warnings, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(no_sample_is_lost_and_memory_stays_flat),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
