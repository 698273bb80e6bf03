#include "support/rig.h"

#define BYTES(literal) literal, sizeof(literal) - 1

TEST(a_file_as_editors_save_it_works) {
    const char *texts[] = {
        "\xEF\xBB\xBFreturn { max_slice = 16 }",
        "-- note\r\nreturn {\r\n  max_slice = 16,\r\n}\r\n",
        "#!/usr/bin/lua\r-- note\rreturn { max_slice = 16 }\r",
        "-- r\xE8gle de nuit\nreturn { max_slice = 16 }",
        "#!/usr/bin/env lua\nreturn { max_slice = 16 }",
        "\xEF\xBB\xBF#!/usr/bin/env lua\r\nreturn { max_slice = 16 }",
        "return { Max_Slice = 256 / 16, on_exhausted = 'Skip', grow = false }",
        "return { plan = function(step) return step.samples / 16 end, max_slice = math.huge }",
        "return { plan = function(step) return 16.9 end }",
    };
    for (size_t i = 0; i < BF_COUNT(texts); i++) {
        rig *run = rig_open_policy(texts[i], NULL);
        rig_steps_until(run, 16, 0);
        assert_string_equal(run->log, "");
    }
}

TEST(a_wrong_file_is_refused_with_its_cause) {
    const struct {
        const char *text;
        size_t length;
        const char *cause;
    } cases[] = {
        {BYTES("\xFF\xFEr\0e\0t\0"), "UTF-16"},
        {BYTES("\0r\0e\0t"), "UTF-16"},
        {BYTES("\x1bLua\x54\0"), "compiled"},
        {BYTES("#!lua\r\nreturn {\r\n  min_slice = = 4 }"), "my policy.lua:3:"},
        {BYTES("\nerror('no')"), "my policy.lua:2: no"},
        {BYTES("return {\n\xC2\xA0 grow = true }"), "no-break space"},
        {BYTES("return { log = \xE2\x80\x9Cquiet\xE2\x80\x9D }"), "curly quote"},
        {BYTES("error({})"), "raised a table"},
        {BYTES("return { min_slise = 4 }"), "unknown option 'min_slise'; did you mean 'min_slice'"},
        {BYTES("-- grow = 1\r\nreturn {\r\n grow = 7 }"), "my policy.lua:3: grow must be"},
        {BYTES("return { on_omm = print }"), "did you mean 'on_oom'"},
        {BYTES("return { min_slice = -1 }"), "min_slice must be a whole number from 1"},
        {BYTES("return { min_slice = 0/0 }"), "min_slice must be"},
        {BYTES("return { min_slice = true }"), "not 'true'"},
        {BYTES("return { min_slice = {} }"), "not a table"},
        {BYTES("return { journal = 4 }"), "must be a path"},
        {BYTES("return { journal = 'a\\0b' }"), "journal must not hold a zero byte"},
        {BYTES("return { ['grow\\0th'] = true }"), "must not hold a zero byte"},
        {BYTES("return { min_slice = 2, MIN_SLICE = 4 }"), "twice"},
        {BYTES("return { policy = 'overnight' }"), "cannot set"},
        {BYTES("return { plan = 32 }"), "plan must be a function, not a number"},
        {BYTES("return { 32 }"), "needs a name"},
        {BYTES("min_slice = 4"), "returns nothing"},
        {BYTES(""), "returns nothing"},
        {BYTES("return 4"), "returns a number"},
        {BYTES("\nwhile true do end"), "my policy.lua:2: too much work"},
        {BYTES("local t = {} for i = 1, 1e9 do t[i] = {} end"), "too much memory"},
        {BYTES("return require('os')"), "require"},
    };
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        rig *run;
        assert_int_equal(rig_try_policy(cases[i].text, cases[i].length, NULL, &run),
                         BF_POLICY_ERROR);
        assert_contains(run->error.message, cases[i].cause);
        assert_contains(run->error.message, "/my policy.lua");
        assert_null(run->tuner);
    }
}

TEST(a_file_past_the_limits_of_size_or_nesting_is_refused) {
    static char text[(1 << 20) + 1];
    rig *run;
    memset(text, '(', sizeof text);
    assert_int_equal(rig_try_policy(text, sizeof text, NULL, &run), BF_POLICY_ERROR);
    assert_contains(run->error.message, "1 MiB");
    assert_int_equal(rig_try_policy(text, 100000, NULL, &run), BF_POLICY_ERROR);
    assert_contains(run->error.message, "overflow");
    size_t length = (size_t)sprintf(text, "local x = 1 local y = x");
    while (length < 1000000) length += (size_t)sprintf(text + length, " or x");
    assert_int_equal(rig_try_policy(text, length, NULL, &run), BF_POLICY_ERROR);
    assert_contains(run->error.message, "too much work");
}

TEST(a_policy_that_is_not_there_is_refused) {
    const char *cases[][2] = {{"overnite", "the nearest shipped one is 'overnight'"},
                              {"no/such.lua", "No such file"},
                              {".", "Is a directory"}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        bf_config config = BF_CONFIG_INIT;
        config.policy = cases[i][0];
        rig *run;
        assert_int_equal(rig_try_open(config, &run), BF_POLICY_ERROR);
        assert_contains(run->error.message, cases[i][1]);
    }
}

TEST(only_listed_globals_exist) {
    rig *run = rig_open_policy("local names = {}\n"
                               "for name in pairs(_G) do names[#names + 1] = name end\n"
                               "table.sort(names)\n"
                               "print(table.concat(names, ' '), ('').dump, math.random)\n"
                               "return {}",
                               NULL);
    assert_string_equal(run->log, "policy: _G _VERSION assert error ipairs math next pairs pcall "
                                  "print select string table tonumber tostring type nil nil");
}

TEST(ordinary_use_of_the_bounded_functions_works) {
    rig *run = rig_open_policy(
        "local t = {}\n"
        "for i = 1, 2000 do table.insert(t, -i) end\n"
        "table.sort(t); table.insert(t, 1, 0); table.remove(t, 1); table.remove(t)\n"
        "local a, b = ('eval-large-2024'):match('^(%a+)%-(%a+)%-%d+$')\n"
        "print(t[1], #t, a, b, ('x'):rep(3, '-'), ('a b'):gsub('%s+', '_'), pcall(error, 'e'))\n"
        "for word in ('p q'):gmatch('%S+') do print(word, ('a.b'):find('.', 1, true)) end\n"
        "print(table.unpack(table.move({1, 2}, 1, 2, 2)))\n"
        "for _ in ('train = 128, eval = 512, '):rep(40):gmatch('(%w+)%s*=%s*(%d+)') do end\n"
        "assert(('resnet_finetune_1024x768'):match('^(%w+)_(%w+)_(%d+)x(%d+)$'))\n"
        "assert(('f(a) b b'):find('%f[%w]f%b() ([^]%s]) %1') and not pcall(string.find, 'a', "
        "'[a'))\n"
        "return {}",
        NULL);
    assert_string_equal(run->log, "policy: -2000 1999 eval large x-x-x a_b false e\n"
                                  "policy: p 2 2\npolicy: q 2 2\npolicy: 1 1 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_file_as_editors_save_it_works),
        RIG_TEST(a_wrong_file_is_refused_with_its_cause),
        RIG_TEST(a_file_past_the_limits_of_size_or_nesting_is_refused),
        RIG_TEST(a_policy_that_is_not_there_is_refused),
        RIG_TEST(only_listed_globals_exist),
        RIG_TEST(ordinary_use_of_the_bounded_functions_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
