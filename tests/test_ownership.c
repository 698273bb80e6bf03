/* Calls from a second thread, from a forked child, and from the tuner's own callbacks. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support/runs.h"

#define JOURNAL "journal=run.jsonl"

static void on_another_thread(void *(*work)(void *), rig *run) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, work, run), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
}

static size_t free_nothing(void *user) {
    return 0;
}

enum { CALLS = 13 };

/* cmocka's checks work only on the test's own thread, so the messages go to standard error. */
static void *make_every_call(void *user) {
    rig *run = user;
    bf_tuner *tuner = run->tuner;
    static float numbers[2];
    bf_tensor first = {numbers, 1, BF_FLOAT32};
    bf_tensor second = {numbers + 1, 1, BF_FLOAT32};
    bf_result result = BF_RESULT_INIT;
    bf_error errors[7] = {{0}};
    const bf_status statuses[] = {bf_tuner_set_option(tuner, "max_slice", "1", &errors[0]),
                                  bf_tuner_register(tuner, BF_STATE, first, &errors[1]),
                                  bf_tuner_register_accumulator(tuner, first, second, &errors[2]),
                                  bf_tuner_unregister(tuner, numbers, &errors[3]),
                                  bf_tuner_add_cache(tuner, free_nothing, NULL, &errors[4]),
                                  bf_tuner_remove_cache(tuner, free_nothing, NULL, &errors[5]),
                                  bf_tuner_forget(tuner, &errors[6]),
                                  bf_step(tuner, &run->job, &result),
                                  bf_step(tuner, &run->job, NULL),
                                  bf_map(tuner, &run->job, NULL),
                                  bf_tuner_get_stats(tuner, NULL, &(bf_stats)BF_STATS_INIT),
                                  bf_tuner_fail_remedy(tuner, "recompute")};
    for (size_t i = 0; i < BF_COUNT(statuses); i++)
        if (statuses[i] != BF_INVALID_ARGUMENT) fprintf(stderr, "call %zu went through\n", i);
    for (size_t i = 0; i < BF_COUNT(errors); i++) fprintf(stderr, "%s\n", errors[i].message);
    fprintf(stderr, "%s\n", result.message);
    bf_tuner_destroy(tuner);
    return NULL;
}

static void send_errors_to_a_file(void) {
    int file = open("errors", O_WRONLY | O_CREAT | O_APPEND, 0666);
    dup2(file, STDERR_FILENO);
    close(file);
}

static void assert_refusals(const char *cause, int count) {
    assert_int_equal(count_in(read_text("errors"), cause), count);
    assert_int_equal(count_in(read_text("errors"), "\n"), count);
}

static bf_status let_a_thread_intrude(rig *run, const bf_slice *slice) {
    run->before_slice = NULL;
    int standard_error = dup(STDERR_FILENO);
    send_errors_to_a_file();
    on_another_thread(make_every_call, run);
    dup2(standard_error, STDERR_FILENO);
    close(standard_error);
    return BF_OK;
}

TEST(a_second_thread_is_refused_and_the_step_goes_on) {
    rig *run = rig_open(OPTIONS("log=quiet"));
    run->before_slice = let_a_thread_intrude;
    run->limit = 128;
    rig_run(run, 1);
    assert_string_equal(run->trail, "256! 128 128 update");
    assert_string_equal(run->log, "");
    assert_refusals("another thread is using the tuner", CALLS);
}

static void *step_once(void *run) {
    rig_step(run);
    return NULL;
}

TEST(threads_may_take_turns) {
    rig *run = rig_open(NULL);
    for (int i = 0; i < 3; i++) {
        on_another_thread(step_once, run);
        rig_run(run, 1);
    }
    assert_int_equal(tuner_stats(run->tuner, NULL).steps, 6);
}

static atomic_int commits, surprises;

static bf_status fit_a_quarter(void *user, const bf_slice *slice) {
    return slice->count > 2 ? BF_OUT_OF_MEMORY : BF_OK;
}

static void *race(void *tuner) {
    bf_job job = BF_JOB_INIT;
    job.samples = 8;
    job.run_slice = fit_a_quarter;
    for (int i = 0; i < 50000; i++) {
        bf_result result = BF_RESULT_INIT;
        bf_status status = bf_step(tuner, &job, &result);
        commits += status == BF_OK;
        surprises += status == BF_OK ? result.samples_done != 8 : !strstr(result.message, "thread");
        if (i % 100 == 0) bf_tuner_forget(tuner, NULL);
    }
    return NULL;
}

TEST(threads_that_race_each_get_a_whole_step_or_an_error) {
    rig *run = rig_open(OPTIONS("log=quiet"));
    pthread_t threads[4];
    for (size_t i = 0; i < BF_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, race, run->tuner), 0);
    for (size_t i = 0; i < BF_COUNT(threads); i++) pthread_join(threads[i], NULL);
    assert_int_equal(surprises, 0);
    assert_int_equal(tuner_stats(run->tuner, NULL).steps, commits);
    rig_run(run, 1);
}

static bf_tuner *neighbour;
static bf_result neighbours_result = BF_RESULT_INIT;

static void *step_the_neighbour(void *run) {
    bf_job job = BF_JOB_INIT;
    job.samples = 1;
    job.run_slice = fit_a_quarter;
    bf_step(neighbour, &job, &neighbours_result);
    return NULL;
}

static bf_status share_the_pool(rig *run, const bf_slice *slice) {
    step_the_neighbour(run);
    assert_string_equal(neighbours_result.message, "");
    on_another_thread(step_the_neighbour, run);
    assert_contains(neighbours_result.message, "on the same pool");
    return BF_OK;
}

TEST(a_pool_serves_the_steps_of_one_thread_at_a_time) {
    rig *run = rig_open(NULL);
    bf_config config = BF_CONFIG_INIT;
    config.pool = run->pool;
    assert_ok(bf_tuner_create(&config, &neighbour, NULL));
    run->before_slice = share_the_pool;
    rig_run(run, 1);
    on_another_thread(step_the_neighbour, run);
    assert_int_equal(tuner_stats(neighbour, NULL).steps, 2);
    bf_tuner_destroy(neighbour);
}

static void call_from_the_log(void *user, bf_log_level level, const char *message) {
    bf_error error = BF_ERROR_INIT;
    assert_refused(bf_tuner_set_option(neighbour, "drill", "1", &error));
    assert_contains(error.message, "not re-entrant");
    bf_tuner_destroy(neighbour);
    ++*(int *)user;
}

TEST(the_log_function_cannot_call_back_in) {
    int lines = 0;
    bf_config config = BF_CONFIG_INIT;
    config.log = call_from_the_log;
    config.log_user = &lines;
    assert_ok(bf_tuner_create(&config, &neighbour, NULL));
    assert_ok(bf_tuner_set_option(neighbour, "drill", "0.5", NULL));
    assert_int_equal(lines, 2);
    bf_tuner_destroy(neighbour);
}

#ifndef _WIN32
/* The parent returns once the child has exited, and has left the records as they were. */
static bool fork_and_be_the_child(void) {
    char *journal = strdup(read_text("run.jsonl"));
    char *profile = strdup(read_text("sizes"));
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        send_errors_to_a_file();
    } else {
        assert_true(finishes(child));
        assert_string_equal(read_text("run.jsonl"), journal);
        assert_string_equal(read_text("sizes"), profile);
    }
    free(journal);
    free(profile);
    return child == 0;
}

TEST(a_forked_child_is_refused_and_may_destroy_the_tuner_and_make_its_own) {
    rig *run = rig_open(OPTIONS(JOURNAL, PROFILE));
    run->limit = 100;
    rig_run(run, 3);
    if (fork_and_be_the_child()) {
        make_every_call(run);
        bf_config config = BF_CONFIG_INIT;
        config.pool = run->pool;
        bf_tuner_create(&config, &run->tuner, NULL);
        run->limit = 256;
        _Exit(rig_step(run) != BF_OK);
    }
    assert_refusals("forked from", CALLS - 1);
    rig_run(run, 1);
}

static bool is_child;

static bf_status fork_in_the_slice(rig *run, const bf_slice *slice) {
    run->before_slice = NULL;
    is_child = fork_and_be_the_child();
    if (is_child) bf_tuner_destroy(run->tuner);
    return BF_OK;
}

TEST(a_child_that_returns_from_a_slice_does_not_go_on_with_the_step) {
    rig *run = rig_open(OPTIONS(JOURNAL, PROFILE));
    run->before_slice = fork_in_the_slice;
    bf_status status = rig_step(run);
    if (is_child) {
        fprintf(stderr, "%s: %s\n", run->trail, run->result.message);
        bf_tuner_destroy(run->tuner);
        _Exit(status != BF_INVALID_ARGUMENT);
    }
    assert_ok(status);
    assert_refusals("256: the tuner belongs to the process", 1);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_second_thread_is_refused_and_the_step_goes_on),
        RIG_TEST(threads_may_take_turns),
        RIG_TEST(threads_that_race_each_get_a_whole_step_or_an_error),
        RIG_TEST(a_pool_serves_the_steps_of_one_thread_at_a_time),
        RIG_TEST(the_log_function_cannot_call_back_in),
#ifndef _WIN32
        FOLDER_TEST(a_forked_child_is_refused_and_may_destroy_the_tuner_and_make_its_own),
        FOLDER_TEST(a_child_that_returns_from_a_slice_does_not_go_on_with_the_step),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
