/* What the profile carries from one run to the next, and what may happen to its file between. */
#include <sys/stat.h>
#include <unistd.h>

#include "core/text.h"
#include "support/runs.h"
#include "support/wrapped.h"

static void learn_a_limit(int64_t limit) {
    rig *run = rig_open(OPTIONS(PROFILE));
    run->limit = limit;
    rig_run(run, 3);
    rig_close(NULL);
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
#ifdef _WIN32
                                    {"profile=NUL", "not a regular file"}};
#else
                                    {"profile=pipe", "not a regular file"}};
    assert_int_equal(mkfifo("pipe", 0600), 0);
#endif
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run;
        assert_refused(rig_try_option(cases[i][0], &run));
        assert_contains(run->error.message, cases[i][1]);
    }
}

#ifndef _WIN32
TEST(a_link_stays_a_link_and_the_working_folder_may_change) {
    write_text("store/real", "");
    assert_int_equal(symlink("store/real", "sizes"), 0);
    rig *run = rig_open(OPTIONS(PROFILE));
    assert_int_equal(chdir("store"), 0);
    rig_run(run, 1);
    assert_int_equal(chdir(".."), 0);
    assert_contains(read_text("store/real"), "proven 0,256");
}
#endif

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

TEST(a_deleted_folder_warns_once_and_the_profile_comes_back_with_it) {
    write_text("kept/sizes", "");
    rig *run = rig_open(OPTIONS("profile=kept/sizes"));
    rig_run(run, 1);
    assert_int_equal(remove_folder("kept"), 0);
    run->limit = 50;
    rig_run(run, 50);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "cannot write the profile");
    write_text("kept/other", "");
    rig_close(NULL);
    assert_contains(read_text("kept/sizes"), "fits 0,43,1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_restart_skips_the_search_and_still_grows),
        FOLDER_TEST(each_job_name_and_size_is_kept_apart),
        FOLDER_TEST(another_card_or_model_warns_and_learns_again_and_the_first_is_not_lost),
        FOLDER_TEST(forgetting_reaches_the_profile),
        FOLDER_TEST(any_damage_warns_keeps_the_file_and_learns_again),
        FOLDER_TEST(a_profile_that_an_editor_has_saved_reads_the_same),
        FOLDER_TEST(a_profile_of_version_1_opens),
        FOLDER_TEST(a_wrong_path_is_refused_at_the_start),
#ifndef _WIN32
        FOLDER_TEST(a_link_stays_a_link_and_the_working_folder_may_change),
#endif
        FOLDER_TEST(a_full_disk_warns_once_and_leaves_the_last_profile),
        FOLDER_TEST(a_deleted_folder_warns_once_and_the_profile_comes_back_with_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
