/* Each cause is staged with allocations that really fail. */
#ifndef _WIN32
#include <sys/resource.h>
#endif

#include "support/files.h"

enum { KIB = 1 << 10, MIB = 1 << 20, SLOTS = 64 };

/* The sanitiser takes time for each byte of a block. Ten seeds cover every spread of sizes. */
#ifdef __SANITIZE_ADDRESS__
enum { HEALTHY_RUNS = 10 };
#else
enum { HEALTHY_RUNS = 40 };
#endif

static const char POLICY[] =
    "return { max_wait_seconds = 0, on_oom = function(step) if step.attempt == 1 then\n"
    "  print('sees ' .. step.cause, step.leak_bytes_per_step) end end }";

/* A batch of 256 takes 16 of the 64 MiB. */
static rig *open_capped(void) {
    rig *run = rig_open_policy(POLICY, NULL);
    bf_pool_set_limit(run->pool, 64 * MIB);
    run->bytes_per_sample = 64 * KIB;
    return run;
}

static void *take(rig *run, size_t bytes) {
    void *block;
    assert_ok(bf_pool_take(run->pool, bytes, &block));
    return block;
}

static void assert_gives_up(rig *run, const char *cause) {
    assert_int_equal(rig_step(run), BF_GAVE_UP);
    assert_contains(run->result.message, cause);
}

TEST(a_leak_is_told_early_with_its_rate_and_the_steps_left) {
    const int cases[][2] = {{0, MIB}, {0, 16 * KIB}, {5000, 256 * KIB}}; /* onset, bytes a step */
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run = open_capped();
        rig_run(run, cases[i][0]);
        int steps = 0;
        for (; run->warnings == 0; steps++) {
            assert_int_equal(rig_run(run, 1), 0);
            take(run, (size_t)cases[i][1]);
        }
        char expected[64];
        snprintf(expected, sizeof expected, "at most %d steps", 64 * MIB / cases[i][1] - steps + 1);
        assert_contains(run->log, expected);
        while (rig_step(run) == BF_OK) take(run, (size_t)cases[i][1]);
        assert_contains(run->result.message, "likely cause: a leak");
        snprintf(expected, sizeof expected, "sees leak %d", cases[i][1]);
        assert_contains(run->log, expected);
        assert_in_range(run->warnings, 2, 5);
    }
}

TEST(a_slow_leak_shows_through_batches_of_uneven_size) {
    rig *run = open_capped();
    uint64_t random = 3;
    while (run->warnings == 0) {
        void *batch = take(run, (size_t)random_between(&random, 1, 16) * 128 * KIB);
        assert_int_equal(rig_run(run, 1), 0);
        bf_pool_release(run->pool, batch);
        take(run, 2 * KIB);
    }
    assert_contains(run->log, "a leak");
}

TEST(a_healthy_run_raises_no_alarm) {
    for (uint64_t seed = 0; seed < HEALTHY_RUNS; seed++) {
        uint64_t random = seed;
        rig *run = open_capped();
        run->bytes_per_sample = 1;
        double spread = 1 + (double)(seed % 10);
        for (int i = 0; i < 5000; i++) {
            /* Optimizer state, layers that are unfrozen, and a list of losses. */
            if (i == 1 || i == 700 || i == 3000) take(run, 6 * MIB);
            if (i % 50 == 0) take(run, KIB);
            double kib = 1 + 16384 * pow(random_fraction(&random), spread);
            void *batch = take(run, (size_t)kib * KIB);
            rig_run(run, 1);
            bf_pool_release(run->pool, batch);
        }
        assert_string_equal(run->log, "");
    }
}

TEST(outputs_that_pile_up_during_evaluation_are_no_leak) {
    rig *run = open_capped();
    void *outputs[150];
    for (int epoch = 0; epoch < 3; epoch++) {
        rig_run(run, 20);
        for (size_t i = 0; i < BF_COUNT(outputs); i++) {
            assert_ok(rig_map(run));
            outputs[i] = take(run, 256 * KIB);
        }
        for (size_t i = 0; i < BF_COUNT(outputs); i++) bf_pool_release(run->pool, outputs[i]);
    }
    assert_string_equal(run->log, "");
}

#ifndef _WIN32
TEST(a_leak_on_the_heap_is_measured_against_the_processs_limit) {
#ifdef __SANITIZE_ADDRESS__
    skip();
#endif
    static void *leaked[800];
    rig *run = rig_open(NULL);
    const char *size = strstr(read_text("/proc/self/status"), "VmSize:");
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_AS, &usual), 0);
    rlim_t limit = (rlim_t)strtol(size + strlen("VmSize:"), NULL, 10) * KIB + (rlim_t)400 * MIB;
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){limit, usual.rlim_max}), 0);
    bf_job job = run->job;
    bf_config config = BF_CONFIG_INIT;
    config.options = OPTIONS("log=quiet", "journal=run.jsonl");
    bf_tuner *without_pool;
    assert_ok(bf_tuner_create(&config, &without_pool, NULL));
    int steps = 0;
    while (bf_step(without_pool, &job, NULL) == BF_OK && steps < 800 &&
           (leaked[steps] = malloc(MIB)))
        steps++;
    for (int i = 0; i < steps; i++) free(leaked[i]);
    setrlimit(RLIMIT_AS, &usual);
    bf_tuner_destroy(without_pool);
    const char *leak = strstr(read_text("run.jsonl"), "\"event\":\"leak\"");
    assert_non_null(leak);
    long told_at = strtol(strstr(leak, "\"index\":") + strlen("\"index\":"), NULL, 10);
    long left = strtol(strstr(leak, "\"steps_left\":") + strlen("\"steps_left\":"), NULL, 10);
    assert_in_range(told_at, 5, 50);
    assert_in_range(told_at + left, steps * 9 / 10, steps * 21 / 20);
}
#endif

/* A device of 64 slots of 1 MiB, where a block needs slots that adjoin. */
static bool is_taken[SLOTS];

static bf_status take_slots(void *context, size_t bytes, void **block) {
    size_t count = (bytes + MIB - 1) / MIB;
    for (size_t slot = 0, run = 0; slot < SLOTS; slot++) {
        run = is_taken[slot] ? 0 : run + 1;
        if (run < count) continue;
        *block = memset(&is_taken[slot + 1 - count], true, count);
        return BF_OK;
    }
    return BF_OUT_OF_MEMORY;
}

static void release_slots(void *context, void *block, size_t bytes) {
    memset(block, false, (bytes + MIB - 1) / MIB);
}

static void count_slots(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    *free_bytes = *total_bytes = SLOTS * MIB;
    for (int slot = 0; slot < SLOTS; slot++) *free_bytes -= is_taken[slot] * MIB;
}

static rig *open_on_slots(void) {
    bf_backend backend = BF_BACKEND_INIT;
    backend.allocate = take_slots;
    backend.release = release_slots;
    backend.measure = count_slots;
    rig *run = rig_open_on(&backend, OPTIONS("max_wait_seconds=0"));
    memset(is_taken, false, sizeof is_taken);
    run->bytes_per_sample = 64 * KIB;
    return run;
}

TEST(fragmentation_is_named) {
    rig *run = open_on_slots();
    rig_run(run, 20);
    bf_pool_trim(run->pool);
    for (int i = 0; i < 6; i++) {
        take(run, 9 * MIB - (size_t)i);
        take(run, MIB);
    }
    for (int i = 0; i < 6; i++) bf_pool_release(run->pool, &is_taken[10 * i]);
    rig_run(run, 1);
    assert_contains(run->log, "fragmentation: 58 MiB were free, but not 16 MiB in one piece");
}

TEST(another_process_is_named_whether_it_came_first_or_later) {
    for (int steps_before = 0; steps_before <= 20; steps_before += 20) {
        rig *run = open_on_slots();
        rig_run(run, steps_before);
        bf_pool_trim(run->pool);
        memset(is_taken, true, 56);
        rig_run(run, 1);
        assert_contains(run->log, "another process: 56 MiB of 64 MiB are in use outside");
        bf_pool_trim(run->pool);
        memset(is_taken, true, SLOTS);
        assert_gives_up(run, "another process: 64 MiB");
    }
}

TEST(an_outlier_input_is_named) {
    rig *run = open_capped();
    run->job.size = 64;
    rig_run(run, 20);
    run->job.size = 1 << 17;
    run->bytes_per_sample = 128 * MIB;
    assert_gives_up(run, "an outlier input: its size is 131072, and the usual is 64");
    assert_contains(run->log, "sees outlier_input");
}

static size_t state_bytes;

static bf_status make_state(void *user) {
    void *state;
    return bf_pool_take(((rig *)user)->pool, state_bytes, &state);
}

TEST(optimizer_state_is_named_when_it_does_not_fit_and_when_it_crowds_out_the_next_step) {
    static float weight;
    rig *run = open_capped();
    take(run, 20 * MIB);
    assert_ok(
        bf_tuner_register(run->tuner, BF_PARAMETER, (bf_tensor){&weight, 1, BF_FLOAT32}, NULL));
    bf_status (*update)(void *) = run->job.update;
    run->job.update = make_state;
    state_bytes = 60 * MIB;
    assert_gives_up(run, "optimizer state: the update needs more memory");
    state_bytes = 40 * MIB;
    rig_run(run, 1);
    run->job.update = update;
    run->log[0] = '\0';
    rig_run(run, 1);
    assert_contains(run->log, "optimizer state: the first update added 40 MiB");
}

TEST(a_fault_that_tears_the_update_is_diagnosed_too) {
    rig *run = open_capped();
    run->job.update = make_state;
    state_bytes = 128 * MIB;
    assert_int_equal(rig_step(run), BF_TORN_UPDATE);
    assert_contains(run->result.message, "likely cause: optimizer state");
}

TEST(a_model_that_does_not_fit_at_all_is_named) {
    rig *run = open_capped();
    take(run, 64 * MIB - KIB);
    assert_gives_up(run, "does not fit at all, not even with a slice of 1: it holds 64 MiB");
}

TEST(a_lower_limit_is_named) {
    rig *run = open_capped();
    rig_run(run, 20);
    bf_pool_set_limit(run->pool, 10 * MIB);
    rig_run(run, 1);
    assert_contains(run->log, "a lower limit: it fell by 54 MiB to 10 MiB");
}

TEST(a_fault_that_the_readings_do_not_explain_is_unknown) {
    rig *run = open_capped();
    rig_run(run, 20);
    run->limit = 0;
    assert_gives_up(run, "; cause unknown");
    assert_contains(run->log, "sees unknown");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_leak_is_told_early_with_its_rate_and_the_steps_left),
        FOLDER_TEST(a_slow_leak_shows_through_batches_of_uneven_size),
        FOLDER_TEST(a_healthy_run_raises_no_alarm),
        FOLDER_TEST(outputs_that_pile_up_during_evaluation_are_no_leak),
#ifndef _WIN32
        FOLDER_TEST(a_leak_on_the_heap_is_measured_against_the_processs_limit),
#endif
        FOLDER_TEST(fragmentation_is_named),
        FOLDER_TEST(another_process_is_named_whether_it_came_first_or_later),
        FOLDER_TEST(an_outlier_input_is_named),
        FOLDER_TEST(
            optimizer_state_is_named_when_it_does_not_fit_and_when_it_crowds_out_the_next_step),
        FOLDER_TEST(a_fault_that_tears_the_update_is_diagnosed_too),
        FOLDER_TEST(a_model_that_does_not_fit_at_all_is_named),
        FOLDER_TEST(a_lower_limit_is_named),
        FOLDER_TEST(a_fault_that_the_readings_do_not_explain_is_unknown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
