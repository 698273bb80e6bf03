/* cmocka, and the helpers that most tests share. */
#ifndef TESTS_TESTING_H
#define TESTS_TESTING_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <batchfit/batchfit.h>

#include "core/error.h"
#include "examples/random.h"
#include "platform.h"

#define TEST(name) static void name(void **state)
#define OPTIONS(...) ((const char *const[]){__VA_ARGS__, NULL})

#define assert_ok(call) assert_int_equal(call, BF_OK)
#define assert_refused(call) assert_int_equal(call, BF_INVALID_ARGUMENT)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr(text, part)) fail_msg("'%s' is not in: %s", part, text);                       \
    } while (0)

#define assert_near(actual, expected, tolerance)                                                   \
    do {                                                                                           \
        if (!(fabs((double)(actual) - (double)(expected)) <= (tolerance)))                         \
            fail_msg("%.17g is not near %.17g", (double)(actual), (double)(expected));             \
    } while (0)

static inline bf_pool_stats pool_stats(const bf_pool *pool) {
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    assert_ok(bf_pool_get_stats(pool, &stats));
    return stats;
}

static inline bf_stats tuner_stats(const bf_tuner *tuner, const char *name) {
    bf_stats stats = BF_STATS_INIT;
    assert_ok(bf_tuner_get_stats(tuner, name, &stats));
    return stats;
}

#endif
