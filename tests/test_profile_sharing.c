/* Runs that write the same profile and journal side by side, or stop in the middle of a write. */
#include <time.h>
#include <unistd.h>

#include "support/runs.h"
#include "support/wrapped.h"

static bf_status look_in_from_a_second_tuner(rig *self, const bf_slice *slice) {
    assert_contains(read_text("sizes"), "\nnote ");
    bf_config config = BF_CONFIG_INIT;
    config.options = OPTIONS(PROFILE);
    bf_tuner *second;
    assert_ok(bf_tuner_create(&config, &second, NULL));
    self->before_slice = NULL;
    assert_ok(bf_step(second, &self->job, &self->result));
    assert_int_equal(self->result.slice, 256);
    bf_tuner_destroy(second);
    assert_contains(read_text("sizes"), "\nnote ");
    return BF_OK;
}

TEST(the_note_of_a_run_that_is_alive_is_no_kill) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->before_slice = look_in_from_a_second_tuner;
    rig_run(run, 1);
    assert_null(strstr(read_text("sizes"), "\nnote "));
}

static struct {
    char name[16];
    int steps;
} churned;

/* Each step is of a new size, and so writes the profile twice. */
static void churn(void) {
    wrapped_clock.is_real = true;
    rig *run = rig_open(OPTIONS(PROFILE, "journal=run.jsonl"));
    run->job.name = churned.name;
    run->limit = 100;
    for (int i = 0; i < churned.steps; i++) {
        run->job.size++;
        if (rig_step(run) != BF_OK || strstr(run->log, ".old")) _Exit(1);
    }
}

TEST(processes_that_share_a_path_lose_nothing) {
    child_process children[4];
    churned.steps = 100;
    for (size_t i = 0; i < BF_COUNT(children); i++) {
        snprintf(churned.name, sizeof churned.name, "job%zu", i);
        children[i] = start_run_with(churn, &churned, sizeof churned);
    }
    for (size_t i = 0; i < BF_COUNT(children); i++) assert_true(finishes(children[i]));
    assert_int_equal(count_in(read_text("sizes"), "proven 100,"), BF_COUNT(children));
    assert_int_equal(count_in(read_text("sizes"), "\n"), BF_COUNT(children) + 2);
}

/* Only the last line may be torn, and the next run must close it. */
static void check_journal(void) {
    rig_open(OPTIONS("journal=run.jsonl"));
    const char *text = read_text("run.jsonl");
    int lines = count_in(text, "\n");
    assert_in_range(count_in(text, "}\n"), lines - 1, lines);
    assert_int_equal(count_in(text, "{\"v\":1,\"event\""),
                     1 + count_in(text, "\n{\"v\":1,\"event\""));
    remove("run.jsonl");
}

TEST(killed_at_random_moments_the_records_always_open) {
    uint64_t random = 5;
    int notes = 0;
    churned.steps = INT32_MAX;
    for (int i = 0; i < SWEEP(1000); i++) {
        snprintf(churned.name, sizeof churned.name, "job%d", i);
        if (i % 10 == 0) remove("sizes");
        child_process child = start_run_with(churn, &churned, sizeof churned);
        while (access("run.jsonl", F_OK) != 0) nanosleep(&(struct timespec){0, 50000}, NULL);
        nanosleep(&(struct timespec){0, (long)random_between(&random, 0, 3000000)}, NULL);
        kill_child(child);
        assert_false(finishes(child));
        notes += strstr(read_text("sizes"), "profile 2\nnote ") != NULL;
        assert_int_equal(first_slice(0), 256);
        check_journal();
    }
    assert_true(notes > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(the_note_of_a_run_that_is_alive_is_no_kill),
        FOLDER_TEST(processes_that_share_a_path_lose_nothing),
        FOLDER_TEST(killed_at_random_moments_the_records_always_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
