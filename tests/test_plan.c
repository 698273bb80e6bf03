#include "core/plan.h"
#include "support/testing.h"

static void assert_counts(bf_slice_rules rules, int64_t samples, int64_t slice,
                          const char *counts) {
    bf_plan plan = bf_plan_make(&rules, samples, slice);
    char text[256] = "";
    for (int64_t i = 0; i < plan.slices; i++)
        snprintf(text + strlen(text), 24, "%s%d", i ? " " : "", (int)bf_plan_count(&plan, i));
    assert_string_equal(text, counts);
}

TEST(slices_are_balanced_with_larger_ones_first) {
    assert_counts((bf_slice_rules){1, 1000, 1, 0}, 256, 100, "86 85 85");
    assert_counts((bf_slice_rules){1, 1000, 1, 0}, 9, 4, "3 3 3");
    assert_counts((bf_slice_rules){1, 1000, 1, 0}, 9, 0, "1 1 1 1 1 1 1 1 1");
}

TEST(min_slice_wins_over_max_slice) {
    assert_counts((bf_slice_rules){4, 2, 1, 0}, 11, 11, "6 5");
    assert_counts((bf_slice_rules){4, 1000, 1, 0}, 3, 1, "3");
}

TEST(the_last_slice_takes_the_remainder_of_the_multiple) {
    assert_counts((bf_slice_rules){1, 1000, 8, 0}, 100, 32, "24 24 24 28");
    assert_counts((bf_slice_rules){1, 1000, 8, 0}, 100, 26, "24 24 16 16 20");
    assert_counts((bf_slice_rules){1, 1000, 8, 0}, 20, 1, "8 8 4");
    assert_counts((bf_slice_rules){5, 1000, 8, 0}, 20, 1, "8 12");
}

/* The reference deals out units one at a time, and gives the largest slice, or 0 if one is short.
 */
static int64_t deal(const bf_slice_rules *rules, int64_t samples, int64_t slices, int64_t *counts) {
    memset(counts, 0, (size_t)slices * sizeof *counts);
    for (int64_t unit = 0; unit < samples / rules->multiple; unit++)
        counts[unit % slices] += rules->multiple;
    counts[slices - 1] += samples % rules->multiple;
    int64_t largest = 0;
    for (int64_t i = 0; i < slices; i++) {
        if (slices > 1 && counts[i] < rules->min_slice) return 0;
        largest = bf_max(largest, counts[i]);
    }
    return largest;
}

TEST(every_plan_is_the_one_that_trying_each_count_finds) {
    uint64_t random = 1;
    for (int trial = 0; trial < 20000; trial++) {
        bf_slice_rules rules = {random_between(&random, 1, 9), random_between(&random, 1, 120),
                                trial % 2 ? 1 : random_between(&random, 2, 9), 0};
        int64_t samples = random_between(&random, 1, 90);
        int64_t slice = random_between(&random, 1, 100);
        int64_t bound = bf_max(bf_min(slice, rules.max_slice), rules.multiple);
        int64_t counts[100];
        int64_t slices = 1;
        while (deal(&rules, samples, slices, counts) > bound &&
               deal(&rules, samples, slices + 1, counts) > 0)
            slices++;

        bf_plan plan = bf_plan_make(&rules, samples, slice);
        assert_int_equal(plan.slices, slices);
        assert_int_equal(plan.slice, deal(&rules, samples, slices, counts));
        for (int64_t i = 0; i < slices; i++) assert_int_equal(bf_plan_count(&plan, i), counts[i]);
    }
}

TEST(the_largest_batch_does_not_overflow) {
    bf_slice_rules rules = {1, BF_MAX_SAMPLES, 1, 0};
    assert_int_equal(bf_plan_make(&rules, BF_MAX_SAMPLES, INT64_MAX).slices, 1);
    assert_int_equal(bf_plan_make(&rules, BF_MAX_SAMPLES, 1).slices, BF_MAX_SAMPLES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slices_are_balanced_with_larger_ones_first),
        cmocka_unit_test(min_slice_wins_over_max_slice),
        cmocka_unit_test(the_last_slice_takes_the_remainder_of_the_multiple),
        cmocka_unit_test(every_plan_is_the_one_that_trying_each_count_finds),
        cmocka_unit_test(the_largest_batch_does_not_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
