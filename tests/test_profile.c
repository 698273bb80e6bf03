#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "core/text.h"
#include "support/files.h"
#include "support/wrapped.h"

#define PROFILE "profile=sizes"

static int64_t deadly_above;
static bool lengths_vary;

static bf_status die_if_large(rig *self, const bf_slice *slice) {
    if (slice->count > deadly_above) raise(SIGKILL);
    return BF_OK;
}

static pid_t start(void (*program)(void)) {
    rig_close(NULL);
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0) return child;
    program();
    _Exit(0);
}

static bool finishes(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status == 0;
}

static void train(void) {
    setenv("BATCHFIT_PROFILE", "sizes", 1);
    rig *run = rig_open(NULL);
    run->before_slice = die_if_large;
    uint64_t random = 1;
    for (int i = 0; i < 3000; i++) {
        run->job.size = lengths_vary ? random_between(&random, 70, 128) : 0;
        if (rig_step(run) != BF_OK) _Exit(1);
    }
}

static int count_starts(void) {
    int starts = 1;
    while (!finishes(start(train)) && starts < 100) starts++;
    return starts;
}

/* Of a new run's first step. */
static int64_t first_slice(int warnings) {
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 1), 0);
    assert_int_equal(run->warnings, warnings);
    return run->result.slice;
}

static void learn_a_limit(int64_t limit) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->limit = limit;
    rig_run(run, 3);
    rig_close(NULL);
}

TEST(a_job_that_large_slices_kill_finishes_within_eight_starts) {
    deadly_above = 40;
    lengths_vary = false;
    assert_int_equal(count_starts(), 5);
    assert_int_equal(first_slice(0), 37);
    remove("sizes");
    lengths_vary = true;
    assert_in_range(count_starts(), 5, 8);
}

static void train_until_preempted(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    rig_run(run, 5);
    /* The search forgets that the whole batch fit, and the kill strikes as it is tried again. */
    run->limit = 200;
    rig_run(run, 1);
    deadly_above = 200;
    run->before_slice = die_if_large;
    rig_run(run, 1000);
}

static void train_and_die(void) {
    rig_run(rig_open(OPTIONS(PROFILE)), 5);
    deadly_above = 0;
    lengths_vary = false;
    train();
}

TEST(a_kill_at_a_proven_size_does_not_lower_it) {
    assert_false(finishes(start(train_and_die)));
    assert_int_equal(first_slice(0), 256);
    assert_false(finishes(start(train_until_preempted)));
    rig *run = rig_open(OPTIONS(PROFILE));
    rig_steps_until(run, 256, 20);
    assert_int_equal(run->warnings, 0);
}

static bf_status die(void *user) {
    return raise(SIGKILL) == 0 ? BF_OK : BF_FAILED;
}

static void die_in_the_update(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->job.update = die;
    rig_step(run);
}

static void die_in_small_slices(void) {
    rig *run = rig_open(OPTIONS(PROFILE, "max_slice=16"));
    deadly_above = 0;
    run->before_slice = die_if_large;
    rig_step(run);
}

TEST(a_kill_in_the_update_or_below_a_proven_slice_is_not_blamed_on_the_slice) {
    assert_false(finishes(start(die_in_the_update)));
    assert_int_equal(first_slice(0), 256);
    assert_false(finishes(start(die_in_small_slices)));
    assert_int_equal(first_slice(0), 256);
}

static void die_once_there_is_optimizer_state(void) {
    rig *run = rig_open(OPTIONS(PROFILE));
    void *block;
    bf_pool_set_limit(run->pool, 1000);
    bf_pool_take(run->pool, 100, &block);
    rig_run(run, 1);
    bf_pool_take(run->pool, 200, &block);
    deadly_above = 128;
    run->before_slice = die_if_large;
    rig_step(run);
}

TEST(a_first_step_that_ran_without_optimizer_state_proves_nothing) {
    assert_false(finishes(start(die_once_there_is_optimizer_state)));
    assert_int_equal(first_slice(1), 128);
}

static bf_status expect_no_note(rig *self, const bf_slice *slice) {
    assert_null(strstr(read_text("sizes"), "\nnote "));
    return BF_OK;
}

TEST(every_shape_of_a_token_budget_stays_proven) {
    rig *run = rig_open(OPTIONS(PROFILE));
    for (int epoch = 0; epoch < 2; epoch++, run->before_slice = expect_no_note)
        for (run->job.size = 16; run->job.size <= 512; run->job.size++) {
            run->job.samples = 16384 / run->job.size;
            rig_run(run, 1);
        }
}

static bf_status fill_the_disk(rig *self, const bf_slice *slice) {
    limit_file_size(1);
    return BF_OK;
}

TEST(a_note_that_cannot_be_taken_back_is_no_kill) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->before_slice = fill_the_disk;
    rig_run(run, 5);
    rig_close(NULL);
    limit_file_size(0);
    assert_int_equal(first_slice(0), 256);
}

static bf_status lose_the_device(void *user) {
    return BF_DEVICE_LOST;
}

TEST(a_device_that_shows_its_death_only_in_the_update_bars_the_slice_too) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->job.update = lose_the_device;
    assert_int_equal(rig_step(run), BF_DEVICE_LOST);
    assert_int_equal(first_slice(1), 128);
}

TEST(a_kill_is_told_once_in_the_log_and_the_journal) {
    deadly_above = 128;
    lengths_vary = false;
    assert_false(finishes(start(train)));
    rig *run = rig_open(OPTIONS(PROFILE, "journal=run.jsonl"));
    rig_run(run, 600);
    assert_int_equal(run->result.slice, 128);
    assert_contains(run->log, "an earlier run died while 'train' first tried slice 256");
    assert_contains(read_text("run.jsonl"), "\"name\":\"train\",\"size\":0,\"slice\":256}");
    assert_int_equal(first_slice(0), 128);
}

TEST(a_restart_begins_below_a_size_that_killed_the_device) {
    for (int64_t slice = 256; slice > 64; slice /= 2) {
        rig *run = rig_open(OPTIONS(PROFILE));
        run->limit = 64;
        run->failure = BF_DEVICE_LOST;
        assert_int_equal(rig_step(run), BF_DEVICE_LOST);
    }
    assert_int_equal(first_slice(1), 64);
}

TEST(an_error_of_the_programs_own_is_no_kill) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->limit = 0;
    run->failure = BF_FAILED;
    assert_int_equal(rig_step(run), BF_FAILED);
    assert_int_equal(first_slice(0), 256);
}

TEST(a_restart_skips_the_search_and_still_grows) {
    learn_a_limit(100);
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(rig_run(run, 2), 0);
    assert_int_equal(run->result.slice, 86);
    rig_steps_until(run, 256, 10);
}

TEST(each_job_name_and_size_is_kept_apart) {
    const char *name = "a b%\n\xFF";
    for (int is_restart = 0; is_restart < 2; is_restart++) {
        rig *run = rig_open(OPTIONS(PROFILE));
        run->job.size = 512;
        assert_int_equal(rig_run(run, 1), 0);
        run->job.name = name;
        run->limit = 128;
        assert_int_equal(rig_run(run, 1), !is_restart);
        run->job.size = 64;
        run->limit = 256;
        rig_run(run, 1);
        assert_int_equal(run->result.slice, 256);
    }
}

static int64_t card_bytes;

static void measure_card(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    *total_bytes = card_bytes;
}

static rig *open_on(int64_t bytes, int64_t parameters) {
    static float gradient[8];
    bf_backend backend = BF_BACKEND_INIT;
    backend.measure = measure_card;
    card_bytes = bytes;
    rig *run = rig_open_on(&backend, OPTIONS(PROFILE));
    assert_ok(bf_tuner_register(run->tuner, BF_GRADIENT,
                                (bf_tensor){gradient, parameters, BF_FLOAT32}, NULL));
    run->limit = 128;
    return run;
}

TEST(another_card_or_model_warns_and_learns_again_and_the_first_is_not_lost) {
    const int64_t runs[][4] = {/* bytes, parameters, faults, warnings */
                               {8000, 4, 1, 0},
                               {16000, 4, 1, 1},
                               {8000, 8, 1, 1},
                               {8010, 4, 0, 0}};
    for (size_t i = 0; i < BF_COUNT(runs); i++) {
        rig *run = open_on(runs[i][0], runs[i][1]);
        assert_int_equal(rig_run(run, 1), runs[i][2]);
        assert_int_equal(count_in(run->log, "from another device or model"), runs[i][3]);
    }
}

TEST(forgetting_reaches_the_profile) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->limit = 100;
    run->failure = BF_TOO_LARGE;
    rig_run(run, 3);
    assert_ok(bf_tuner_forget(run->tuner, NULL));
    run->job.samples = 100;
    rig_run(run, 1);
    assert_int_equal(first_slice(0), 256);
}

TEST(any_damage_warns_keeps_the_file_and_learns_again) {
    learn_a_limit(100);
    char whole[512];
    char damaged[512];
    snprintf(whole, sizeof whole, "%.500s", read_text("sizes"));
    for (size_t at = 1; at + 1 < strlen(whole); at++)
        for (int is_cut = 0; is_cut < 2; is_cut++) {
            memcpy(damaged, whole, sizeof whole);
            damaged[at] = (char)(is_cut ? 0 : damaged[at] ^ 1);
            write_text("sizes", damaged);
            assert_int_equal(first_slice(1), 256);
            assert_string_equal(read_text("sizes.old"), damaged);
            remove("sizes.old");
        }
    write_text("sizes.old", "weights");
    write_text("sizes", "");
    assert_int_equal(truncate("sizes", 1 << 30), 0);
    assert_int_equal(first_slice(1), 256);
    assert_string_equal(read_text("sizes.old"), "weights");
}

TEST(a_profile_that_an_editor_has_saved_reads_the_same) {
    learn_a_limit(100);
    char edited[512] = BF_BOM;
    for (char *line = strtok(read_text("sizes"), "\n"); line; line = strtok(NULL, "\n"))
        snprintf(edited + strlen(edited), sizeof edited - strlen(edited), "%.200s \r\n\r\n", line);
    write_text("sizes", edited);
    assert_int_equal(first_slice(0), 86);
    write_text("sizes", "");
    assert_int_equal(first_slice(0), 256);
}

TEST(a_profile_of_version_1_opens) {
    write_text("sizes", "batchfit profile 1\n"
                        "note 1442596568764554569 8000 :train 77 0 86 #2539201707\n"
                        "job 1442596568764554569 8000 :train fits 0,64,1,-1 failures 0,128,0,-1 "
                        "too_large proven 0,64 #4026171354\n"
                        "end\n");
    rig *run = open_on(8000, 4);
    rig_run(run, 1);
    assert_string_equal(run->trail, "64 64 64 64 update");
    assert_contains(run->log, "first tried slice 86");
}

TEST(a_wrong_path_is_refused_at_the_start) {
    const char *const cases[][2] = {{"profile=missing/sizes", "No such file"},
                                    {"profile=.", "Is a directory"},
                                    {"profile=pipe", "not a regular file"}};
    assert_int_equal(mkfifo("pipe", 0600), 0);
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run;
        assert_refused(rig_try_option(cases[i][0], &run));
        assert_contains(run->error.message, cases[i][1]);
    }
}

TEST(a_link_stays_a_link_and_the_working_folder_may_change) {
    write_text("store/real", "");
    assert_int_equal(symlink("store/real", "sizes"), 0);
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(chdir("store"), 0);
    rig_run(run, 1);
    assert_int_equal(chdir(".."), 0);
    assert_contains(read_text("store/real"), "proven 0,256");
}

TEST(a_full_disk_warns_once_and_leaves_the_last_profile) {
    learn_a_limit(100);
    rig *run = rig_open(OPTIONS(PROFILE));
    limit_file_size(1);
    run->limit = 50;
    int64_t allocations = wrapped_heap.allocations;
    rig_run(run, 50);
    limit_file_size(0);
    assert_int_equal(wrapped_heap.allocations, allocations);
    assert_int_equal(run->warnings, 1);
    assert_contains(read_text("sizes"), "fits 0,86,1");
    assert_int_equal(first_slice(0), 43);
}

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

static char own_name[16];
static int churned_steps;

/* Each step is of a new size, and so writes the profile twice. */
static void churn(void) {
    wrapped_clock.is_real = true;
    rig *run = rig_open(OPTIONS(PROFILE, "journal=run.jsonl"));
    run->job.name = own_name;
    run->limit = 100;
    for (int i = 0; i < churned_steps; i++) {
        run->job.size++;
        if (rig_step(run) != BF_OK || strstr(run->log, ".old")) _Exit(1);
    }
}

TEST(processes_that_share_a_path_lose_nothing) {
    pid_t children[4];
    churned_steps = 100;
    for (size_t i = 0; i < BF_COUNT(children); i++) {
        snprintf(own_name, sizeof own_name, "job%zu", i);
        children[i] = start(churn);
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

TEST(killed_at_a_thousand_random_moments_the_records_always_open) {
    uint64_t random = 5;
    int notes = 0;
    churned_steps = INT32_MAX;
    for (int i = 0; i < 1000; i++) {
        snprintf(own_name, sizeof own_name, "job%d", i);
        if (i % 10 == 0) remove("sizes");
        pid_t child = start(churn);
        while (access("run.jsonl", F_OK) != 0) nanosleep(&(struct timespec){0, 50000}, NULL);
        nanosleep(&(struct timespec){0, random_between(&random, 0, 3000000)}, NULL);
        kill(child, SIGKILL);
        assert_false(finishes(child));
        notes += strstr(read_text("sizes"), "profile 1\nnote ") != NULL;
        assert_int_equal(first_slice(0), 256);
        check_journal();
    }
    assert_true(notes > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_job_that_large_slices_kill_finishes_within_eight_starts),
        FOLDER_TEST(a_kill_at_a_proven_size_does_not_lower_it),
        FOLDER_TEST(a_kill_in_the_update_or_below_a_proven_slice_is_not_blamed_on_the_slice),
        FOLDER_TEST(a_first_step_that_ran_without_optimizer_state_proves_nothing),
        FOLDER_TEST(every_shape_of_a_token_budget_stays_proven),
        FOLDER_TEST(a_note_that_cannot_be_taken_back_is_no_kill),
        FOLDER_TEST(a_device_that_shows_its_death_only_in_the_update_bars_the_slice_too),
        FOLDER_TEST(a_kill_is_told_once_in_the_log_and_the_journal),
        FOLDER_TEST(a_restart_begins_below_a_size_that_killed_the_device),
        FOLDER_TEST(an_error_of_the_programs_own_is_no_kill),
        FOLDER_TEST(a_restart_skips_the_search_and_still_grows),
        FOLDER_TEST(each_job_name_and_size_is_kept_apart),
        FOLDER_TEST(another_card_or_model_warns_and_learns_again_and_the_first_is_not_lost),
        FOLDER_TEST(forgetting_reaches_the_profile),
        FOLDER_TEST(any_damage_warns_keeps_the_file_and_learns_again),
        FOLDER_TEST(a_profile_that_an_editor_has_saved_reads_the_same),
        FOLDER_TEST(a_profile_of_version_1_opens),
        FOLDER_TEST(a_wrong_path_is_refused_at_the_start),
        FOLDER_TEST(a_link_stays_a_link_and_the_working_folder_may_change),
        FOLDER_TEST(a_full_disk_warns_once_and_leaves_the_last_profile),
        FOLDER_TEST(the_note_of_a_run_that_is_alive_is_no_kill),
        FOLDER_TEST(processes_that_share_a_path_lose_nothing),
        FOLDER_TEST(killed_at_a_thousand_random_moments_the_records_always_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
