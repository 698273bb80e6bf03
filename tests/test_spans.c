/* The index that keeps registering a tensor cheap, however many there are. */
#include "memory/spans.h"
#include "support/rig.h"

enum { MANY = 100000 };

static char bytes[MANY];

/* NOLINTNEXTLINE(misc-no-recursion) */
static int depth_of(const bf_span *spans) {
    if (!spans) return 0;
    int depths[2] = {depth_of(spans->sides[0]), depth_of(spans->sides[1])};
    return 1 + depths[depths[1] > depths[0]];
}

TEST(overlaps_are_those_that_a_map_of_bytes_shows) {
    enum { BYTES = 400 };
    size_t lengths[BYTES] = {0};
    bool is_taken[BYTES + 8] = {false};
    bf_span *spans = NULL;
    uint64_t random = 1;
    for (int i = 0; i < 50000; i++) {
        int64_t start = random_between(&random, 0, BYTES - 1);
        size_t length = (size_t)random_between(&random, 1, 8);
        bool overlaps = memchr(is_taken + start, true, length) != NULL;
        assert_int_equal(bf_spans_overlap(spans, bytes + start, length), overlaps);
        if (overlaps)
            bf_spans_remove(&spans, bytes + start);
        else
            assert_true(bf_spans_add(&spans, bytes + start, length));
        memset(is_taken + start, !overlaps, overlaps ? lengths[start] : length);
        lengths[start] = overlaps ? 0 : length;
    }
    bf_spans_free(&spans);
    assert_null(spans);
}

TEST(a_search_takes_few_steps_in_whatever_order_ranges_come) {
    const int64_t strides[] = {1, MANY - 1, 7919};
    for (size_t i = 0; i < BF_COUNT(strides); i++) {
        bf_span *spans = NULL;
        for (int64_t j = 0; j < MANY; j++)
            assert_true(bf_spans_add(&spans, bytes + j * strides[i] % MANY, 1));
        assert_in_range(depth_of(spans), 17, 80);
        bf_spans_free(&spans);
    }
}

TEST(many_tensors_are_registered_and_each_only_once) {
    static float gradients[MANY];
    rig *run = rig_open(NULL);
    for (int i = 0; i < 2 * MANY; i++) {
        bf_tensor tensor = {&gradients[i % MANY], 1, BF_FLOAT32};
        assert_int_equal(bf_tuner_register(run->tuner, BF_GRADIENT, tensor, NULL),
                         i < MANY ? BF_OK : BF_INVALID_ARGUMENT);
    }
    assert_ok(bf_tuner_unregister(run->tuner, gradients + 1, NULL));
    assert_ok(bf_tuner_unregister(run->tuner, gradients + 2, NULL));
    for (int i = 0; i < 2; i++) {
        assert_ok(bf_tuner_register_accumulator(run->tuner,
                                                (bf_tensor){gradients + 1, 1, BF_FLOAT32},
                                                (bf_tensor){gradients + 2, 1, BF_FLOAT32}, NULL));
        assert_ok(bf_tuner_unregister(run->tuner, gradients + 1, NULL));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlaps_are_those_that_a_map_of_bytes_shows),
        cmocka_unit_test(a_search_takes_few_steps_in_whatever_order_ranges_come),
        RIG_TEST(many_tensors_are_registered_and_each_only_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
