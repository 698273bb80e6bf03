/* Batches that give a size for each sample. */
#include "support/rig.h"

enum { SAMPLES = 64 };

static int64_t sizes[SAMPLES], room, sample_overhead;

static bf_status pad_to_longest(rig *self, const bf_slice *slice) {
    int64_t longest = 0;
    for (int64_t i = slice->first; i < slice->first + slice->count; i++)
        if (sizes[i] > longest) longest = sizes[i];
    assert_true(slice->index < slice->slices);
    if (slice->first + slice->count == SAMPLES) assert_int_equal(slice->index, slice->slices - 1);
    return slice->count * (longest + sample_overhead) <= room ? BF_OK : BF_OUT_OF_MEMORY;
}

/* Two samples of 512, and then ever more that are half as long. */
static rig *open_sized(const char *const *options) {
    for (int i = 0, size = 512; i < SAMPLES; i++) {
        if (i > 1 && (i & (i - 1)) == 0) size /= 2;
        sizes[i] = size;
    }
    room = 1024;
    sample_overhead = 0;
    rig *run = rig_open(options);
    run->job.samples = SAMPLES;
    run->job.sizes = sizes;
    run->before_slice = pad_to_longest;
    return run;
}

TEST(slices_of_short_samples_hold_more_of_them) {
    rig *run = open_sized(NULL);
    rig_run(run, 3);
    assert_string_equal(run->trail, "2 4 8 16 32 2 update");
    assert_int_equal(run->result.slices, 6);
    assert_int_equal(run->result.slice, 32);
    run->job.sizes = NULL;
    run->job.size = 512;
    rig_run(run, 1);
    assert_int_equal(run->result.slices, 32);
}

TEST(a_batch_that_fits_stays_whole) {
    rig *run = open_sized(NULL);
    room = INT64_MAX;
    rig_run(run, 1);
    assert_string_equal(run->trail, "64 update");
}

TEST(short_samples_that_need_more_than_their_share_end_one_a_slice) {
    rig *run = open_sized(NULL);
    sample_overhead = 512;
    rig_run(run, 1);
    assert_int_equal(run->result.slices, SAMPLES);
}

static bf_status check_rules(rig *self, const bf_slice *slice) {
    assert_in_range(slice->count, 3, 20);
    assert_int_equal(slice->count % 2, 0);
    return pad_to_longest(self, slice);
}

TEST(every_sample_counts_once_and_the_options_hold) {
    rig *run = open_sized(OPTIONS("min_slice=3", "max_slice=20", "slice_multiple=2"));
    run->before_slice = check_rules;
    double weights[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) weights[i] = 1 + i % 3;
    run->job.weights = weights;
    uint64_t random = 1;
    int filled = 0;
    for (int step = 0; step < 2000; step++) {
        if (step % 20 == 0) room = random_between(&random, 3100, 7000);
        for (int i = 0; i < SAMPLES; i++)
            sizes[i] = random_between(&random, 0, random_between(&random, 0, 15) ? 64 : 512);
        assert_ok((step % 3 ? rig_step : rig_map)(run));
        for (int i = 0; i < SAMPLES; i++) assert_int_equal(run->times_seen[i], 1);
        assert_near(run->weight_seen, 1, 1e-12);
        filled += run->result.slice * (run->result.slices - 1) > SAMPLES + run->result.slices * 2;
    }
    assert_true(filled > 100);
}

TEST(a_negative_size_is_refused_unless_the_job_is_too_old_to_have_it) {
    rig *run = open_sized(NULL);
    sizes[5] = -1;
    assert_refused(rig_step(run));
    assert_contains(run->result.message, "job.sizes");
    run->job.struct_size = offsetof(bf_job, sizes);
    assert_ok(rig_step(run));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(slices_of_short_samples_hold_more_of_them),
        RIG_TEST(a_batch_that_fits_stays_whole),
        RIG_TEST(short_samples_that_need_more_than_their_share_end_one_a_slice),
        RIG_TEST(every_sample_counts_once_and_the_options_hold),
        RIG_TEST(a_negative_size_is_refused_unless_the_job_is_too_old_to_have_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
