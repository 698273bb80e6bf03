/* Plans for sizes and readings that a job has never met. benchmarks/goodput.c holds the ratios. */
#include "support/runs.h"

static struct {
    int64_t free_bytes, base_bytes, readings;
    bool has_readings;
    int64_t (*sample_bytes)(int64_t size);
} card;

static int64_t linear(int64_t size) {
    return 100 * size;
}

static int64_t quadratic(int64_t size) {
    return 20 * size + size * size / 4;
}

static int64_t with_constant(int64_t size) {
    return 20000 + 60 * size;
}

static int64_t in_buckets(int64_t size) {
    return (size + 255) / 256 * 25600;
}

static void measure(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    card.readings++;
    if (card.has_readings) *free_bytes = card.free_bytes;
    *total_bytes = INT64_C(1) << 30;
}

static rig *open_card(bool has_readings, int64_t (*sample_bytes)(int64_t), const char *option) {
    card.free_bytes = 3000000;
    card.base_bytes = card.readings = 0;
    card.has_readings = has_readings;
    card.sample_bytes = sample_bytes;
    bf_backend backend = BF_BACKEND_INIT;
    backend.measure = measure;
    return rig_open_on(&backend, OPTIONS(option));
}

/* Gives the faults. */
static int64_t step_at(rig *run, int64_t size) {
    run->job.size = size;
    run->limit = (card.free_bytes - card.base_bytes) / card.sample_bytes(size);
    return rig_run(run, 1);
}

static int64_t spare_slices(const rig *run) {
    return run->result.slices - (256 + run->limit - 1) / run->limit;
}

/* Stops right after a probe has failed, so that none is due. */
static void settle_at(rig *run, int64_t size) {
    for (int i = 0; i < 200; i++) step_at(run, size);
    while (step_at(run, size) == 0) continue;
}

TEST(a_new_size_is_planned_from_another) {
    rig *run = open_card(false, linear, NULL);
    settle_at(run, 2500);
    assert_int_equal(run->result.slice, 12);
    assert_int_equal(step_at(run, 1250), 0);
    assert_int_equal(run->result.slice, 24);
    assert_int_equal(step_at(run, 10000), 0);
    assert_int_equal(run->result.slice, 3);
}

TEST(faults_correct_the_curve) {
    int64_t (*const curves[])(int64_t) = {linear, quadratic, with_constant};
    for (int i = 0; i < 6; i++) {
        rig *run = open_card(i % 2, curves[i / 2], NULL);
        int64_t misses = 0;
        int64_t slices = 0;
        for (int64_t size = 2000; size > 100; size--) {
            misses += step_at(run, size);
            misses += spare_slices(run);
            slices += run->result.slices;
        }
        assert_in_range(misses, 1, slices / 50);
    }
}

TEST(memory_that_no_curve_describes_is_learned_all_the_same) {
    rig *run = open_card(false, in_buckets, NULL);
    uint64_t random = 1;
    int64_t misses = 0;
    for (int i = 0; i < 6000; i++) {
        int64_t faults = step_at(run, random_between(&random, 1, 1024));
        if (i >= 3000) misses += faults + spare_slices(run);
    }
    assert_in_range(misses, 0, 150);
}

/* The neighbour takes another amount in every step. Gives the faults and the spare slices. */
static int64_t live_with_a_neighbour(rig *run, int steps, uint64_t seed) {
    int64_t misses = 0;
    for (int i = 0; i < steps; i++) {
        card.free_bytes = card.base_bytes + random_between(&seed, 200000, 4000000);
        misses += step_at(run, random_between(&seed, 100, 400));
        misses += spare_slices(run);
    }
    return misses;
}

TEST(with_readings_a_neighbour_is_followed_and_only_probes_fail) {
    for (int64_t base = 0; base < 100000000; base = 10 * base + 300000) {
        rig *run = open_card(true, quadratic, NULL);
        card.base_bytes = base;
        live_with_a_neighbour(run, 2000, 1);
        assert_in_range(live_with_a_neighbour(run, 1000, 2), 0, 30);
    }
}

TEST(a_neighbour_comes_and_goes_without_a_fault) {
    rig *run = open_card(true, linear, NULL);
    settle_at(run, 2500);
    const int64_t phases[][2] = {{1000000, 4}, {6000000, 24}, {64000000, 256}, {500000, 2}};
    for (size_t i = 0; i < BF_COUNT(phases); i++) {
        card.free_bytes = phases[i][0];
        assert_int_equal(step_at(run, 2500), 0);
        assert_int_equal(run->result.slice, phases[i][1]);
    }
}

TEST(a_restart_keeps_the_model) {
    rig *run = open_card(true, quadratic, PROFILE);
    card.base_bytes = 1000000;
    live_with_a_neighbour(run, 1000, 1);
    int64_t misses = 0;
    for (uint64_t restart = 0; restart < 10; restart++) {
        run = open_card(true, quadratic, PROFILE);
        card.base_bytes = 1000000;
        misses += live_with_a_neighbour(run, 3, 2 + restart);
    }
    assert_in_range(misses, 0, 2);
}

TEST(memory_is_read_in_each_step_only_after_a_fault) {
    rig *run = open_card(true, linear, NULL);
    for (int i = 0; i < 5000; i++) step_at(run, 10 + i % 100);
    assert_in_range(card.readings, 0, 500);
    step_at(run, 1000);
    card.readings = 0;
    for (int i = 0; i < 100; i++) step_at(run, 10);
    assert_true(card.readings >= 100);
}

TEST(slices_grow_back_when_memory_stops_flickering) {
    for (int64_t low = 10; low < 256; low *= 2) {
        rig *run = rig_open(NULL);
        uint64_t random = 1;
        for (int i = 0; i < 3000; i++) {
            run->limit = random_between(&random, 0, 1) ? low : 256;
            rig_run(run, 1);
        }
        run->limit = 256;
        rig_run(run, 1100);
        for (int i = 0; i < 100; i++) rig_steps_until(run, 256, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_new_size_is_planned_from_another),
        RIG_TEST(faults_correct_the_curve),
        RIG_TEST(memory_that_no_curve_describes_is_learned_all_the_same),
        RIG_TEST(with_readings_a_neighbour_is_followed_and_only_probes_fail),
        RIG_TEST(a_neighbour_comes_and_goes_without_a_fault),
        FOLDER_TEST(a_restart_keeps_the_model),
        RIG_TEST(memory_is_read_in_each_step_only_after_a_fault),
        RIG_TEST(slices_grow_back_when_memory_stops_flickering),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
