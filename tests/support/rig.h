/* A tuner with a job that does no arithmetic, and records what it is asked to do. */
#ifndef TESTS_RIG_H
#define TESTS_RIG_H

#include "testing.h"

enum { RIG_MAX_SAMPLES = 1024, RIG_TEXT_BYTES = 1 << 14 };

typedef struct rig rig;

struct rig {
    bf_tuner *tuner;
    bf_pool *pool;
    bf_job job;
    bf_result result;
    bf_error error;

    int64_t limit;           /* a slice with more samples fails */
    bf_status failure;       /* with this status */
    size_t bytes_per_sample; /* each slice takes this from the pool */
    /* Optional: runs first in each slice, and any status but BF_OK fails it. */
    bf_status (*before_slice)(rig *self, const bf_slice *slice);

    /* The latest step: "256! 128 128 update" is a failed slice, two good ones and the update. */
    char trail[RIG_TEXT_BYTES];
    int times_seen[RIG_MAX_SAMPLES];
    double weight_seen;
    int roll_backs, give_ups, warnings;
    char log[RIG_TEXT_BYTES];
};

/* Batches of 256 with no limit. `config` may lack the log and the pool. The rig is static, so one
 * is open at a time; opening closes the last. */
bf_status rig_try_open(bf_config config, rig **opened);
bf_status rig_try_option(const char *option, rig **opened);
rig *rig_open_on(const bf_backend *backend, const char *const *options);
rig *rig_open(const char *const *options);
int rig_close(void **state);

/* The policy's text goes into a temporary file, under a name with spaces and accents. */
bf_status rig_try_policy(const char *text, size_t length, const char *const *options, rig **opened);
rig *rig_open_policy(const char *text, const char *const *options);

bf_status rig_step(rig *self);
bf_status rig_map(rig *self);

/* Runs steps that must all commit, and gives the number of faults in them. */
int64_t rig_run(rig *self, int steps);

/* The number of steps before one commits at `slice`; fails the test after `most`. */
int rig_steps_until(rig *self, int64_t slice, int most);

#define RIG_TEST(name) cmocka_unit_test_teardown(name, rig_close)

#endif
