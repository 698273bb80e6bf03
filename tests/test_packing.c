#include "core/speed.h"
#include "support/testing.h"

enum { SAMPLES = 32, LONGEST = 512 };

static int by_falling_size(const void *left, const void *right) {
    return (int)(*(const int64_t *)right - *(const int64_t *)left);
}

static void draw_sizes(uint64_t *random, int64_t sizes[SAMPLES]) {
    for (int i = 0; i < SAMPLES; i++)
        sizes[i] =
            bf_min(1 + (int64_t)exp(1 + 2 * (random_fraction(random) + random_fraction(random) +
                                             random_fraction(random))),
                   LONGEST);
    qsort(sizes, SAMPLES, sizeof *sizes, by_falling_size);
}

/* By trying every last slice of every start of the batch. */
static double least_cost(const int64_t sizes[SAMPLES], double overhead) {
    double costs[SAMPLES + 1] = {0};
    for (int end = 1; end <= SAMPLES; end++) {
        costs[end] = INFINITY;
        for (int first = 0; first < end; first++)
            costs[end] =
                fmin(costs[end], costs[first] + overhead + (double)((end - first) * sizes[first]));
    }
    return costs[SAMPLES];
}

static bf_packing unlimited(const int64_t *sizes, double overhead) {
    return (bf_packing){sizes, SAMPLES, {1, SAMPLES - 1, 1, 0}, INFINITY, overhead};
}

TEST(packing_comes_near_the_best_cut) {
    uint64_t random = 1;
    for (int power = 2; power < 6; power++) {
        double overhead = pow(4, power);
        double cost = 0;
        double best = 0;
        for (int round = 0; round < 200; round++) {
            int64_t sizes[SAMPLES];
            draw_sizes(&random, sizes);
            bf_packing packing = unlimited(sizes, overhead);
            bf_packed packed = bf_packing_limit(&packing, SAMPLES);
            cost += overhead * (double)packed.slices + packed.area;
            best += least_cost(sizes, overhead);
        }
        assert_near(cost / best, 1.03, 0.03);
    }
}

TEST(slices_keep_the_rules_and_the_area_and_are_no_more_than_the_plans) {
    uint64_t random = 2;
    for (int round = 0; round < 3000; round++) {
        int64_t sizes[SAMPLES];
        draw_sizes(&random, sizes);
        bf_slice_rules rules = {1 + round % 3, 4 + round % 29, 1 + round / 3 % 4, 0};
        bf_plan plan = bf_plan_make(&rules, SAMPLES - round % 5, 1 + round % 17);
        bf_packing packing = {sizes, plan.samples, rules, (double)(plan.slice * LONGEST), 8};
        packing.rules.max_slice = bf_max(rules.max_slice, plan.slice);
        assert_in_range(bf_packing_limit(&packing, plan.slices).slices, 1, plan.slices);
        int64_t first = 0;
        for (int64_t count; first < plan.samples; first += count) {
            count = bf_packing_count(&packing, first);
            bool is_last = first + count == plan.samples;
            assert_true(count >= rules.min_slice && (is_last || count % rules.multiple == 0));
            bool is_least = count < 2 * (rules.min_slice + rules.multiple);
            assert_true(is_least || count <= packing.rules.max_slice);
            assert_true(is_least || (double)(count * sizes[first]) <= packing.most_area);
        }
        assert_int_equal(first, plan.samples);
    }
}

/* On a made-up machine whose clock is up to a tenth off. Gives the time over the best possible. */
static double run_for_speed(double overhead, double whole_factor) {
    uint64_t random = 3;
    bf_speed speed = {0};
    double paid = 0;
    double best = 0;
    for (int step = 0; step < 400; step++) {
        int64_t sizes[SAMPLES];
        draw_sizes(&random, sizes);
        bf_packing packing = unlimited(sizes, 0);
        bf_packed ran = {1, (double)(SAMPLES * sizes[0])};
        if (bf_speed_choose(&speed, &packing, sizes[0], SAMPLES))
            ran = bf_packing_limit(&packing, SAMPLES);
        double seconds = overhead * (double)ran.slices + ran.area;
        seconds *= ran.slices == 1 ? whole_factor : 1;
        bool is_timed = ran.slices > 1 || bf_speed_times_whole(&speed);
        bf_speed_note(&speed, ran, sizes[0],
                      is_timed * seconds * (0.9 + 0.2 * random_fraction(&random)));
        paid += seconds;
        best += fmin(least_cost(sizes, overhead),
                     whole_factor * (overhead + (double)(SAMPLES * sizes[0])));
    }
    return paid / best;
}

TEST(timing_finds_the_overhead_or_that_cutting_does_not_pay) {
    for (int power = 0; power < 9; power++) {
        double overhead = 10 * pow(4, power);
        assert_near(run_for_speed(overhead, 1), 1.07, 0.07);
        assert_near(run_for_speed(overhead, 0.5), 1.07, 0.07);
    }
}

TEST(equal_sizes_are_never_cut_by_choice) {
    int64_t sizes[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) sizes[i] = LONGEST;
    bf_packing packing = unlimited(sizes, 0);
    for (bf_speed speed = {0}; speed.batches < 100; speed.batches++)
        assert_false(bf_speed_choose(&speed, &packing, LONGEST, SAMPLES));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packing_comes_near_the_best_cut),
        cmocka_unit_test(slices_keep_the_rules_and_the_area_and_are_no_more_than_the_plans),
        cmocka_unit_test(timing_finds_the_overhead_or_that_cutting_does_not_pay),
        cmocka_unit_test(equal_sizes_are_never_cut_by_choice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
