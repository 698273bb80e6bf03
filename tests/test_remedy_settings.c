/* Offering remedies, the option that limits them, and policies that choose them. */
#include "support/remedied.h"

TEST(the_option_limits_them) {
    const char *const cases[][2] = {{"remedies=offload", "offload"},
                                    {"remedies= OFFLOAD, small_workspace\r", "offload"},
                                    {"remedies=All", "recompute"},
                                    {"remedies=none", ""}};
    program.room = 60;
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run = open_remedied(NULL, OPTIONS(cases[i][0], "max_wait_seconds=0"));
        assert_int_equal(rig_step(run), cases[i][1][0] ? BF_OK : BF_GAVE_UP);
        assert_string_equal(run->result.remedies, cases[i][1]);
    }
    rig *run = open_remedied("return { remedies = { 'offload' } }", NULL);
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "offload");
    assert_ok(bf_tuner_set_option(run->tuner, "remedies", "recompute", NULL));
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute");
}

TEST(an_unknown_name_is_refused_with_the_nearest) {
    rig *run;
    assert_refused(try_open_remedied(NULL, OPTIONS("remedies=offload,recomptue"), &run));
    assert_contains(run->error.message, "unknown remedy 'recomptue'; did you mean 'recompute'?");
    assert_refused(try_open_remedied(NULL, OPTIONS("remedies=all,offload"), &run));
    assert_refused(try_open_remedied(NULL, OPTIONS("remedies= ,"), &run));
    assert_int_equal(try_open_remedied("return { remedies = { 'ofload' } }", NULL, &run),
                     BF_POLICY_ERROR);
    assert_contains(run->error.message, "did you mean 'offload'?");
    assert_int_equal(try_open_remedied("return { remedies = { recompute = 3 } }", NULL, &run),
                     BF_POLICY_ERROR);

    program.room = 60;
    run = open_remedied(NULL, NULL);
    assert_refused(bf_tuner_set_option(run->tuner, "remedies", "offload,x", NULL));
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute");
}

TEST(a_bad_offer_is_refused) {
    const size_t size = sizeof(bf_remedy);
    const struct {
        bf_remedy remedy;
        const char *message;
    } cases[] = {
        {{0, "mine", .levels = 1, BF_HELPS_SLICES}, "BF_REMEDY_INIT"},
        {{size, NULL, .levels = 1, BF_HELPS_SLICES}, "needs a name"},
        {{size, "offload", .levels = 1, BF_HELPS_SLICES}, "of its own"},
        {{size, "none", .levels = 1, BF_HELPS_SLICES}, "of its own"},
        {{size, "a\"b", .levels = 1, BF_HELPS_SLICES}, "small letters"},
        {{size, "a_name_of_thirty_two_bytes_in_al", .levels = 1, BF_HELPS_SLICES}, "up to 31"},
        {{size, "mine", NAN, .levels = 1, BF_HELPS_SLICES}, "cost"},
        {{size, "mine", .levels = 256, BF_HELPS_SLICES}, "1 to 255 levels"},
        {{size, "mine", .levels = 1, BF_BEFORE_SLICING}, "must help"},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run;
        program.remedies[RECOMPUTE] = cases[i].remedy;
        assert_refused(try_open_remedied(NULL, NULL, &run));
        assert_contains(run->error.message, cases[i].message);
    }
}

TEST(the_first_releases_structs_are_not_overrun) {
    rig *run = open_remedied(NULL, NULL);
    program.room = 60;
    run->result.struct_size = offsetof(bf_result, remedies);
    run->result.remedies[0] = '?';
    rig_run(run, 1);
    run->job.samples = 0;
    assert_refused(rig_step(run));
    assert_int_equal(run->result.remedies[0], '?');

    bf_config config = BF_CONFIG_INIT;
    config.struct_size = offsetof(bf_config, remedies);
    config.remedies = (const bf_remedy *[]){&(bf_remedy){0}, NULL};
    assert_ok(rig_try_open(config, &run));
}

TEST(a_policy_chooses_remedies_before_a_step) {
    rig *run =
        open_remedied("return { plan = function(step)\n"
                      "  return { slice = 8, remedies = { 'offload', recompute = 3 } } end }",
                      NULL);
    rig_run(run, 1);
    assert_string_equal(run->trail, "8 8 8 8");
    assert_int_equal(bf_tuner_remedy_level(run->tuner, "recompute"), 3);
    assert_int_equal(bf_tuner_remedy_level(run->tuner, "offload"), 4);
    assert_ok(bf_tuner_set_option(run->tuner, "remedies", "offload", NULL));
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "offload");
}

TEST(a_policy_prefers_a_remedy_to_slices_and_sees_it) {
    program.room = 1000;
    rig *run = open_remedied(
        "return { on_oom = function(step)\n"
        "  return { slice = step.slice, remedies = { recompute = step.offered.recompute } } end,\n"
        "  on_commit = function(step)\n"
        "    print(table.concat(step.remedies), step.remedies.recompute, step.probe) end }",
        NULL);
    rig_run(run, 1);
    assert_string_equal(run->trail, "32! 32");
    assert_contains(run->log, "recompute 16 false");
    rig_run(run, 10);
    assert_contains(run->log, " true");
}

TEST(a_size_alone_keeps_the_suggested_remedies) {
    program.room = 50;
    rig *run = open_remedied("return { on_oom = function(step) return step.slice // 4 end }", NULL);
    rig_run(run, 1);
    assert_string_equal(run->result.remedies, "recompute");
}

TEST(a_wrong_answer_is_reported) {
    const char *const cases[][2] = {
        {"{ remedies = { 'recompute', 'ofload' } }", "did you mean 'offload'?"},
        {"{ remedies = 'recompute' }", "must be a list"},
        {"{ remedies = { recompute = -1 } }", "0 or more"},
        {"{ remedy = {} }", "only slice and remedies"},
        {"{ slice = 'half' }", "must be a size"}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        char policy[200];
        snprintf(policy, sizeof policy, "return { plan = function() return %s end }", cases[i][0]);
        rig *run = open_remedied(policy, NULL);
        rig_run(run, 1);
        assert_contains(run->log, cases[i][1]);
        assert_string_equal(run->result.remedies, "");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REMEDY_TEST(the_option_limits_them),
        REMEDY_TEST(an_unknown_name_is_refused_with_the_nearest),
        REMEDY_TEST(a_bad_offer_is_refused),
        REMEDY_TEST(the_first_releases_structs_are_not_overrun),
        REMEDY_TEST(a_policy_chooses_remedies_before_a_step),
        REMEDY_TEST(a_policy_prefers_a_remedy_to_slices_and_sees_it),
        REMEDY_TEST(a_size_alone_keeps_the_suggested_remedies),
        REMEDY_TEST(a_wrong_answer_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
