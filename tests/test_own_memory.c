/* The library's own use of the heap. */
#include "support/mlp.h"
#include "support/testing.h"
#include "support/wrapped.h"

typedef struct {
    bf_pool *pool;
    bf_tuner *tuner;
    mlp net;
    double sum, term;
} program;

static size_t free_nothing(void *user) {
    return 0;
}

static bf_status set_up(program *self, const char *policy) {
    bf_config config = BF_CONFIG_INIT;
    config.policy = policy;
    config.options = OPTIONS("log=quiet");
    bf_error error = BF_ERROR_INIT;
    bf_status status = bf_pool_create(NULL, &self->pool, &error);
    config.pool = self->pool;
    mlp_init(&self->net, self->pool, true);
    if (status == BF_OK) status = bf_tuner_create(&config, &self->tuner, &error);
    if (status == BF_OK) status = bf_tuner_add_cache(self->tuner, free_nothing, NULL, &error);
    if (status == BF_OK)
        status = bf_tuner_register_accumulator(self->tuner, (bf_tensor){&self->sum, 1, BF_FLOAT64},
                                               (bf_tensor){&self->term, 1, BF_FLOAT64}, &error);
    if (status != BF_OK) assert_contains(error.message, "no host memory");
    return status == BF_OK ? mlp_register(&self->net, self->tuner) : status;
}

static void tear_down(program *self) {
    bf_tuner_destroy(self->tuner);
    bf_pool_destroy(self->pool);
    assert_int_equal(wrapped_heap.live_blocks, 0);
}

TEST(each_allocation_of_setting_up_may_fail) {
    for (int for_good = 0; for_good < 2; for_good++) {
        bf_status status = BF_OUT_OF_MEMORY;
        int64_t nth = 0;
        while (status != BF_OK) {
            assert_int_equal(status, BF_OUT_OF_MEMORY);
            program self = {0};
            wrapped_heap = (struct wrapped_heap){.fails_at = ++nth, .fails_for_good = for_good};
            status = set_up(&self, SOURCE_DIR "/scripts/policies/shared_card.lua");
            tear_down(&self);
        }
        assert_int_equal(wrapped_heap.allocations, nth - 1);
        assert_true(nth > 15);
    }
    wrapped_heap.fails_at = 0;
}

TEST(steps_without_a_fault_allocate_nothing_under_any_shipped_policy) {
    for (size_t i = 0; bf_policy_name_at(i); i++) {
        program self = {0};
        assert_ok(set_up(&self, bf_policy_name_at(i)));
        bf_job job = mlp_job(&self.net);
        assert_ok(bf_step(self.tuner, &job, NULL));
        int64_t allocations = wrapped_heap.allocations;
        size_t cached_bytes = pool_stats(self.pool).cached_bytes;
        for (int step = 0; step < 2000; step++) assert_ok(bf_step(self.tuner, &job, NULL));
        assert_int_equal(wrapped_heap.allocations, allocations);
        assert_int_equal(pool_stats(self.pool).cached_bytes, cached_bytes);
        tear_down(&self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_of_setting_up_may_fail),
        cmocka_unit_test(steps_without_a_fault_allocate_nothing_under_any_shipped_policy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
