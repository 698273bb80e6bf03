/* Random options, policies and faults, from fixed seeds. */
#include "support/rig.h"

static uint64_t random_state;
static int fault_percent;

static int64_t draw(int64_t low, int64_t high) {
    return random_between(&random_state, low, high);
}

/* Answers at random, but always with something that a hook may return. */
static const char ERRATIC_POLICY[] =
    "local n = 0\n"
    "local function draw(k) n = (n * 1103515245 + 12345) % 2147483648; return n // 65536 % k end\n"
    "local words = {'wait', 'wait', 'wait', 'skip', 'give_up'}\n"
    "return { plan = function(step) return draw(2) == 0 and draw(300) / 2 end,\n"
    "  on_oom = function(step) return words[draw(60)] or (draw(2) == 0 and draw(300)) end }";

static int64_t min_slice, max_slice, multiple, next_sample;
static bool evaluating;

static bf_status check_slice(rig *run, const bf_slice *slice) {
    if (slice->index == 0) next_sample = 0;
    assert_int_equal(slice->first, next_sample);
    assert_in_range(slice->count, min_slice < run->job.samples ? min_slice : run->job.samples,
                    run->job.samples - slice->first);
    bool is_last = slice->first + slice->count == run->job.samples;
    assert_true(is_last == (slice->index == slice->slices - 1));
    if (!is_last) assert_int_equal(slice->count % multiple, 0);
    if (max_slice >= 2 * (min_slice + multiple)) assert_true(slice->count <= max_slice);
    assert_true(slice->attempt < 200);

    if (draw(1, 100) <= fault_percent) {
        int64_t kind = draw(1, 100);
        return kind == 1 ? BF_FAILED : kind == 2 ? BF_TOO_LARGE : BF_OUT_OF_MEMORY;
    }
    if (slice->count <= run->limit) next_sample += slice->count;
    return BF_OK;
}

static rig *open_at_random(int seed) {
    random_state = (uint64_t)seed;
    min_slice = draw(0, 1) ? 1 : draw(2, 9);
    max_slice = draw(0, 1) ? 1000 : draw(1, 200);
    multiple = draw(0, 2) ? 1 : draw(2, 16);
    fault_percent = (int)draw(0, 10);
    char sizes[3][32];
    snprintf(sizes[0], sizeof sizes[0], "min_slice=%d", (int)min_slice);
    snprintf(sizes[1], sizeof sizes[1], "max_slice=%d", (int)max_slice);
    snprintf(sizes[2], sizeof sizes[2], "slice_multiple=%d", (int)multiple);
    const char *const *options = OPTIONS(sizes[0], sizes[1], sizes[2], "max_wait_seconds=1",
                                         "log=debug", seed % 2 ? "on_exhausted=skip" : "grow=true",
                                         seed % 7 ? "grow=true" : "grow=false");
    rig *run = seed % 3 ? rig_open(options) : rig_open_policy(ERRATIC_POLICY, options);
    run->before_slice = check_slice;
    return run;
}

static void check_outcome(const rig *run, bf_status status) {
    int64_t done = status == BF_OK ? run->job.samples : evaluating ? next_sample : 0;
    assert_true(status == BF_OK || status == BF_FAILED || status == BF_SKIPPED ||
                status == BF_GAVE_UP);
    assert_int_equal(run->result.samples_done, done);
    for (int64_t i = 0; i < RIG_MAX_SAMPLES; i++) assert_int_equal(run->times_seen[i], i < done);
    assert_near(run->weight_seen, (double)done / (double)run->job.samples, 1e-13);
    assert_true((status == BF_OK) == (run->result.message[0] == '\0'));
}

TEST(each_sample_counts_once_or_the_caller_is_told) {
    int64_t outcomes[BF_POLICY_ERROR] = {0};
    for (int seed = 0; seed < 300; seed++) {
        rig *run = open_at_random(seed);
        int64_t committed_samples = 0;
        for (int step = 0; step < 60; step++) {
            if (draw(1, 5) == 1) run->limit = draw(0, 3) ? draw(1, 300) : draw(0, 4);
            run->job.samples = draw(0, 1) ? 256 : draw(1, 300);
            run->job.size = draw(0, 5);
            run->log[0] = '\0';
            evaluating = draw(1, 4) == 1;
            bf_status status = evaluating ? rig_map(run) : rig_step(run);
            check_outcome(run, status);
            outcomes[status]++;
            committed_samples += status == BF_OK ? run->job.samples : 0;
            assert_null(strstr(run->log, "takes over"));
        }
        assert_int_equal(tuner_stats(run->tuner, NULL).samples, committed_samples);
    }
    assert_true(outcomes[BF_OK] > 10000 && outcomes[BF_SKIPPED] > 100 &&
                outcomes[BF_GAVE_UP] > 100);
}

TEST(a_step_commits_whenever_the_smallest_slice_fits) {
    for (int seed = 0; seed < 100; seed++) {
        random_state = (uint64_t)seed;
        rig *run = rig_open(OPTIONS("max_wait_seconds=0", "log=quiet"));
        for (int step = 0; step < 200; step++) {
            run->limit = draw(1, 1 << draw(0, 9));
            run->job.samples = draw(1, 300);
            run->job.size = draw(0, 1000);
            assert_in_range(rig_run(run, 1), 0, 20);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(each_sample_counts_once_or_the_caller_is_told),
        RIG_TEST(a_step_commits_whenever_the_smallest_slice_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
