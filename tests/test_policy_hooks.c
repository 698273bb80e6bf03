#include "support/rig.h"

static rig *open_hook(const char *hook, const char *body, const char *const *options) {
    char text[1024];
    snprintf(text, sizeof text, "return { %s = function(step) %s end }", hook, body);
    return rig_open_policy(text, options);
}

TEST(hooks_see_the_step) {
    rig *run = rig_open_policy(
        "local function show(s) print(s.name, s.index, s.samples, s.size, s.slice, s.attempt,\n"
        "  s.suggested, s.free_bytes, s.total_bytes, s.peak_bytes, type(s.seconds), s.had_fit) "
        "end\n"
        "return { plan = show, on_oom = show, on_commit = show }",
        NULL);
    run->job.size = 7;
    run->bytes_per_sample = 10;
    bf_pool_set_limit(run->pool, 2000);
    rig_run(run, 1);
    assert_contains(run->log, "policy: train 1 256 7 256 1 256 2000 2000 nil nil nil\n"
                              "policy: train 1 256 7 256 1 128 2000 2000 nil number false\n");
    assert_contains(run->log, "policy: train 1 256 7 128 2 128 2000 2000 1280 number nil");
}

TEST(on_oom_chooses_what_follows) {
    const struct {
        const char *body;
        bf_status status;
        const char *trail;
    } cases[] = {
        {"return step.slice // 4", BF_OK, "8! 2 2 2 2 update"},
        {"return nil", BF_OK, "8! 4 4 update"},
        {"return step.suggested", BF_OK, "8! 4 4 update"},
        {"return 'skip'", BF_SKIPPED, "8!"},
        {"return 'give_up'", BF_GAVE_UP, "8!"},
        {"return 'wait'", BF_OK, "8! 8! 8! 8! 4 4 update"},
        {"return step.slice", BF_OK, "8! 8! 8! 8! 4 4 update"},
        {"return math.huge", BF_OK, "8! 8! 8! 8! 4 4 update"},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run = open_hook("on_oom", cases[i].body, OPTIONS("max_wait_seconds=1"));
        run->job.samples = 8;
        run->limit = 4;
        assert_int_equal(rig_step(run), cases[i].status);
        assert_string_equal(run->trail, cases[i].trail);
    }
}

TEST(no_answer_keeps_a_hopeless_step_from_ending) {
    const char *bodies[] = {
        "return 'wait'",         "return step.slice", "return step.slice // 2",
        "return step.slice - 1", "return 1e30",       "return step.attempt % 200",
        "return step.suggested"};
    for (size_t i = 0; i < BF_COUNT(bodies); i++) {
        rig *run = open_hook("on_oom", bodies[i], OPTIONS("max_wait_seconds=5"));
        run->limit = 0;
        assert_int_equal(rig_step(run), BF_GAVE_UP);
        assert_in_range(run->result.attempts, 2, 100);
        assert_true(run->result.waited_seconds <= 5);
        assert_null(strstr(run->log, "takes over"));
    }
}

TEST(no_answer_breaks_the_options) {
    rig_steps_until(open_hook("plan", "return 0", OPTIONS("min_slice=4")), 4, 0);
    rig_steps_until(open_hook("plan", "return 1e30", OPTIONS("max_slice=64")), 64, 0);
    rig *run = open_hook("on_oom", "return 'skip'", OPTIONS("max_skips=1"));
    run->limit = 4;
    assert_int_equal(rig_step(run), BF_SKIPPED);
    assert_int_equal(rig_step(run), BF_GAVE_UP);

    run = open_hook("plan", "return 256", NULL);
    run->limit = 128;
    run->failure = BF_TOO_LARGE;
    assert_int_equal(rig_run(run, 10), 1);
}

#define SPARSE "local t = {} for i = 50, 0, -1 do t[1 << i] = i end "

static const char *const abuses[][2] = {
    {"error('boom')", "my policy.lua:1: boom"},
    {"error()", "raised a nil"},
    {"os.exit(1)", "global 'os'"},
    {"while true do end", "too much work"},
    {"while true do pcall(function() while true do end end) end", "too much work"},
    {"local function f() while true do pcall(f) end end f()", "too much"},
    {"local function f() return f() end f()", "too much work"},
    {"local function f() return 1 + f() end f()", "recursion"},
    {"local t = {} while true do t[#t + 1] = {} end", "too much memory"},
    {"local s = 'x' while true do pcall(function() s = s .. s end) end", "too much memory"},
    {"string.rep('', 1 << 62)", "too much work"},
    {"local s = ('a'):rep(60) s:find(('a*'):rep(30) .. 'b')", "too much work"},
    {"local s = ('a'):rep(60) s:match(('a?'):rep(60) .. s)", "too much work"},
    {"local s = ('a'):rep(60) s:gsub(('[%]a]-'):rep(30) .. 'b', '')", "too much work"},
    {"for _ in ('[]' .. ('a'):rep(60)):gmatch('%b[]' .. ('.-'):rep(30) .. 'b') do end", "too much"},
    {"local it = ('a'):rep(300):gmatch('a*b'); ('x'):rep(6e4):gsub('.', it) while 1 do it() end",
     "too much"},
    {"table.move({}, 1, 1 << 60, 2)", "too much work"},
    {SPARSE "table.insert(t, 1, 0)", "too much work"},
    {SPARSE "table.remove(t, 1)", "too much work"},
    {SPARSE "table.sort(t)", "too much work"},
    {"local t = {} for i = 1, 1e5 do t[i] = -i end while true do table.sort(t) end", "too much"},
    {"local a = ('\\0'):rep(6e4) local b = a .. 'x' while a < b do end", "too much work"},
};

static void assert_reported_once(const char *hook, const char *body, const char *cause) {
    rig *run = open_hook(hook, body, NULL);
    run->limit = 100;
    rig_run(run, 20);
    assert_int_equal(run->result.slice, 86);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, hook);
    assert_contains(run->log, cause);
}

TEST(a_hook_that_misbehaves_is_reported_once_and_the_run_goes_on) {
    const char *hooks[] = {"plan", "on_oom", "on_commit"};
    for (size_t i = 0; i < BF_COUNT(abuses); i++)
        assert_reported_once(hooks[i % 3], abuses[i][0], abuses[i][1]);
}

TEST(a_hook_that_returns_nonsense_is_reported_once) {
    const char *bodies[] = {"return -1",   "return 0/0", "return {}",
                            "return true", "return 'x'", "return '32'"};
    for (size_t i = 0; i < BF_COUNT(bodies); i++) {
        assert_reported_once("plan", bodies[i], "must return a size, \"skip\"");
        assert_reported_once("on_oom", bodies[i], "must return a size, \"wait\"");
    }
    assert_reported_once("plan", "return 'wait'", "not 'wait'");
}

TEST(garbage_is_collected_but_a_slow_leak_is_caught) {
    rig *run = open_hook("on_commit", "last = { step, ('x'):rep(step.index % 5000) }", NULL);
    rig_run(run, 50000);
    assert_int_equal(run->warnings, 0);
    run = open_hook("on_commit", "last = { step, last }", NULL);
    rig_run(run, 50000);
    assert_int_equal(run->warnings, 1);
    assert_contains(run->log, "too much memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(hooks_see_the_step),
        RIG_TEST(on_oom_chooses_what_follows),
        RIG_TEST(no_answer_keeps_a_hopeless_step_from_ending),
        RIG_TEST(no_answer_breaks_the_options),
        RIG_TEST(a_hook_that_misbehaves_is_reported_once_and_the_run_goes_on),
        RIG_TEST(a_hook_that_returns_nonsense_is_reported_once),
        RIG_TEST(garbage_is_collected_but_a_slow_leak_is_caught),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
