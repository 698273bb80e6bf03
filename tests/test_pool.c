#include "memory/pool.h"
#include "support/testing.h"

/* A device with a budget of its own, which the pool does not know. */
static size_t held_bytes, budget_bytes;

static bf_status allocate(void *context, size_t bytes, void **block) {
    if (bytes > budget_bytes - held_bytes) return BF_OUT_OF_MEMORY;
    held_bytes += bytes;
    *block = malloc(1);
    return BF_OK;
}

static void release(void *context, void *block, size_t bytes) {
    held_bytes -= bytes;
    free(block);
}

static bf_pool *pool_on_device(size_t budget) {
    assert_int_equal(held_bytes, 0);
    budget_bytes = budget;
    bf_backend backend = BF_BACKEND_INIT;
    backend.allocate = allocate;
    backend.release = release;
    bf_pool *pool;
    assert_ok(bf_pool_create(&backend, &pool, NULL));
    return pool;
}

static void *take(bf_pool *pool, size_t bytes) {
    void *block;
    assert_ok(bf_pool_take(pool, bytes, &block));
    return block;
}

TEST(a_released_block_is_reused) {
    bf_pool *pool = pool_on_device(1000);
    void *block = take(pool, 100);
    assert_ok(bf_pool_release(pool, block));
    assert_ptr_equal(take(pool, 100), block);
    assert_int_equal(pool_stats(pool).allocations, 1);
    bf_pool_destroy(pool);
}

TEST(a_take_succeeds_exactly_when_the_bytes_in_use_leave_room) {
    bf_pool *pool = pool_on_device(6000);
    void *blocks[32] = {0};
    size_t sizes[32] = {0};
    size_t used = 0;
    size_t limit = BF_NO_LIMIT;
    uint64_t random = 1;
    for (int i = 0; i < 50000; i++) {
        if (i % 100 == 99)
            bf_pool_set_limit(pool, limit = (size_t)random_between(&random, 0, 9000));
        int64_t slot = random_between(&random, 0, 31);
        assert_ok(bf_pool_release(pool, blocks[slot]));
        used -= sizes[slot];
        size_t bytes = (size_t)random_between(&random, 1, 8) * 50;
        bool fits = used + bytes <= limit && used + bytes <= budget_bytes;
        assert_int_equal(bf_pool_take(pool, bytes, &blocks[slot]), fits ? BF_OK : BF_OUT_OF_MEMORY);
        used += sizes[slot] = fits ? bytes : 0;
        assert_int_equal(pool_stats(pool).used_bytes, used);
        assert_int_equal(pool_stats(pool).cached_bytes, held_bytes - used);
        if (fits) assert_true(held_bytes <= limit);
    }
    bf_pool_destroy(pool);
    assert_int_equal(held_bytes, 0);
}

TEST(changing_shapes_do_not_grow_the_cache_without_end) {
    bf_pool *pool = pool_on_device(SIZE_MAX);
    for (size_t i = 0; i < 2000; i++) assert_ok(bf_pool_release(pool, take(pool, (1 << 20) + i)));
    assert_in_range(held_bytes, 1 << 20, 80 << 20);
    bf_pool_destroy(pool);
}

TEST(a_rollback_releases_what_was_taken_since_unless_it_is_kept) {
    bf_pool *pool = pool_on_device(1000);
    take(pool, 1);
    bf_pool_mark mark = bf_pool_begin_attempt(pool);
    take(pool, 10);
    assert_ok(bf_pool_keep(pool, take(pool, 20)));
    take(pool, 40);
    bf_pool_roll_back(pool, &mark);
    assert_int_equal(pool_stats(pool).used_bytes, 21);
    assert_int_equal(bf_pool_trim(pool), 50);
    bf_pool_destroy(pool);
}

TEST(an_injected_fault_strikes_once_or_for_good) {
    bf_pool *pool = pool_on_device(1000);
    void *block;
    for (int for_good = 0; for_good < 2; for_good++) {
        bf_pool_inject_fault(pool, 3, for_good);
        for (int nth = 1; nth <= 5; nth++)
            assert_int_equal(bf_pool_take(pool, 1, &block) != BF_OK,
                             for_good ? nth >= 3 : nth == 3);
    }
    bf_pool_destroy(pool);
}

TEST(misuse_gets_a_status) {
    bf_pool *pool;
    assert_ok(bf_pool_create(NULL, &pool, NULL));
    void *block = take(pool, 8);
    assert_int_equal((uintptr_t)block % 64, 0);
    assert_ok(bf_pool_release(pool, block));
    assert_refused(bf_pool_release(pool, block));
    assert_refused(bf_pool_keep(pool, &block));
    assert_int_equal(bf_pool_take(pool, SIZE_MAX, &block), BF_OUT_OF_MEMORY);
    assert_null(block);
    assert_null(take(pool, 0));
    assert_refused(bf_pool_take(NULL, 1, &block));
    assert_refused(bf_pool_take(pool, 1, NULL));
    bf_pool_destroy(pool);

    bf_backend half = BF_BACKEND_INIT;
    half.allocate = allocate;
    assert_refused(bf_pool_create(&half, &pool, NULL));
}

static bf_status never_confirm(void *context) {
    return BF_FAILED;
}

TEST(a_back_end_of_the_first_release_works) {
    bf_backend old = BF_BACKEND_INIT;
    old.struct_size = offsetof(bf_backend, confirm_work);
    old.confirm_work = never_confirm;
    bf_pool *pool;
    assert_ok(bf_pool_create(&old, &pool, NULL));
    assert_ok(bf_pool_backend(pool)->confirm_work(NULL));
    bf_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_released_block_is_reused),
        cmocka_unit_test(a_take_succeeds_exactly_when_the_bytes_in_use_leave_room),
        cmocka_unit_test(changing_shapes_do_not_grow_the_cache_without_end),
        cmocka_unit_test(a_rollback_releases_what_was_taken_since_unless_it_is_kept),
        cmocka_unit_test(an_injected_fault_strikes_once_or_for_good),
        cmocka_unit_test(misuse_gets_a_status),
        cmocka_unit_test(a_back_end_of_the_first_release_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
