#include <locale.h>

#include "core/options.h"
#include "support/rig.h"

static bf_status open_with_variable(const char *name, const char *value, rig **run) {
    setenv(name, value, 1);
    static const char policy[] = "return { max_slice = 128 }";
    bf_status status = rig_try_policy(policy, strlen(policy), OPTIONS("max_slice=64"), run);
    unsetenv(name);
    return status;
}

TEST(policy_code_and_environment_win_in_that_order) {
    rig_steps_until(rig_open_policy("return { max_slice = 128 }", NULL), 128, 0);
    rig *run = rig_open_policy("return { max_slice = 128 }", OPTIONS("max_slice=64"));
    rig_steps_until(run, 64, 0);
    assert_ok(bf_tuner_set_option(run->tuner, "max_slice", "none", NULL));
    rig_steps_until(run, 256, 0);

    assert_ok(open_with_variable("BATCHFIT_MAX_SLICE", "32", &run));
    assert_string_equal(run->log, "the environment overrides max_slice: BATCHFIT_MAX_SLICE=32");
    assert_ok(bf_tuner_set_option(run->tuner, "max_slice", "8", NULL));
    rig_steps_until(run, 32, 0);
}

TEST(the_environment_can_choose_the_policy) {
    rig *run;
    assert_ok(open_with_variable("BATCHFIT_POLICY", "overnight", &run));
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_refused(bf_tuner_set_option(run->tuner, "policy", "default", NULL));
}

TEST(a_bad_variable_is_named) {
    rig *run;
    assert_refused(open_with_variable("BATCHFIT_MAX_SLICE", "lots", &run));
    assert_contains(run->error.message, "BATCHFIT_MAX_SLICE: max_slice must be");
    assert_refused(open_with_variable("BATCHFIT_MAX_SLCIE", "4", &run));
    assert_contains(run->error.message, "did you mean 'max_slice'");
    assert_ok(open_with_variable("BATCHFIT_INSTALL_DIR", "x", &run));
    assert_contains(run->log, "ignoring BATCHFIT_INSTALL_DIR");
    assert_ok(open_with_variable("BATCHFIT_MAX_SLICE", "", &run));
    rig_steps_until(run, 64, 0);
}

TEST(a_bad_option_is_refused_with_its_cause) {
    const char *cases[][2] = {
        {"min_slise=4", "unknown option 'min_slise'; did you mean 'min_slice'?"},
        {"min_slice", "name=value"},
        {"min_slice=0", "min_slice must be a whole number from 1 to 2^40, not '0'"},
        {"min_slice=2.5", "not '2.5'"},
        {"min_slice=", "not ''"},
        {"min_slice=4x", "not '4x'"},
        {"max_slice=99999999999999999999999", "or none"},
        {"max_wait_seconds=-1", "from 0"},
        {"max_wait_seconds=0,5", "not '0,5'"},
        {"max_wait_seconds=nan", "not 'nan'"},
        {"max_wait_seconds=inf", "not 'inf'"},
        {"max_wait_seconds=1e999", "not '1e999'"},
        {"max_wait_seconds=1e", "not '1e'"},
        {"max_wait_seconds=1 e3", "not '1 e3'"},
        {"max_wait_seconds=.", "not '.'"},
        {"max_wait_seconds=0x10", "not '0x10'"},
        {"min_slice=1e-3", "a whole number"},
        {"drill=1e1", "from 0 to 1"},
        {"grow=maybe", "true or false"},
        {"on_exhausted=retry", "give_up or skip"},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run;
        assert_refused(rig_try_option(cases[i][0], &run));
        assert_contains(run->error.message, cases[i][1]);
    }
}

TEST(letter_case_and_stray_spaces_do_not_matter) {
    rig *run = rig_open(OPTIONS("On_Exhausted=SKIP\r", "max_wait_seconds = .5 ", "policy=Default"));
    run->limit = 0;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_near(run->result.waited_seconds, 0.5, 0);
}

static void check_numbers(void) {
    const struct {
        const char *text;
        double number;
    } cases[] = {{"1e-3", 1e-3}, {"1e-07", 1e-7}, {" +2.5E+2\r", 250}, {"5.", 5}, {"0.1", 0.1}};
    bf_options options;
    bf_options_init(&options);
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        assert_ok(bf_options_set(&options, "max_wait_seconds", bf_text_value(cases[i].text),
                                 BF_FROM_CODE, NULL));
        assert_near(options.max_wait_seconds, cases[i].number, 0);
    }
    assert_refused(bf_options_set(&options, "drill", bf_text_value("0,5"), BF_FROM_CODE, NULL));
}

TEST(a_number_may_have_an_exponent) {
    check_numbers();
    rig_steps_until(rig_open(OPTIONS("max_slice=6.4e1")), 64, 0);
}

TEST(numbers_read_the_same_where_the_locale_has_a_decimal_comma) {
    if (!setlocale(LC_NUMERIC, "comma") && !setlocale(LC_NUMERIC, "de-DE")) skip();
    check_numbers();
    assert_string_equal(localeconv()->decimal_point, ",");
    setlocale(LC_NUMERIC, "C");
}

TEST(every_default_can_be_set) {
    for (size_t i = 0; bf_option_at(i); i++) {
        rig *run;
        char text[128];
        snprintf(text, sizeof text, "%s=%s", bf_option_at(i)->name, bf_option_at(i)->default_value);
        assert_ok(rig_try_option(text, &run));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(policy_code_and_environment_win_in_that_order),
        RIG_TEST(the_environment_can_choose_the_policy),
        RIG_TEST(a_bad_variable_is_named),
        RIG_TEST(a_bad_option_is_refused_with_its_cause),
        RIG_TEST(letter_case_and_stray_spaces_do_not_matter),
        RIG_TEST(a_number_may_have_an_exponent),
        RIG_TEST(numbers_read_the_same_where_the_locale_has_a_decimal_comma),
        RIG_TEST(every_default_can_be_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
