#include <stdlib.h>
#include <string.h>

#include <lauxlib.h>

#include "core/error.h"
#include "library.h"
#include "policy.h"
#include "values.h"

typedef struct {
    bf_policy *policy;
    const bf_script *script;
    bf_options *options;
    size_t compiled_bytes;
    const char *key; /* of the entry that is being taken, or NULL */
    bool seen[BF_OPTION_COUNT + BF_HOOK_COUNT];
} loading;

/* Options first, then hooks. */
static int find_key(lua_State *lua, const char *key) {
    int option = bf_option_find(key);
    if (option >= 0) return option;
    bf_nearest nearest = bf_option_nearest(key);
    for (int hook = 0; hook < BF_HOOK_COUNT; hook++) {
        if (bf_text_matches(key, bf_hook_names[hook])) return BF_OPTION_COUNT + hook;
        bf_nearest_offer(&nearest, bf_hook_names[hook]);
    }
    return luaL_error(lua, "unknown option '%s'; did you mean '%s'?", key, nearest.best);
}

/* The value is on top of the stack. */
static void take_hook(lua_State *lua, bf_policy *policy, int hook) {
    if (!lua_isfunction(lua, -1))
        luaL_error(lua, "%s must be a function, not a %s", bf_hook_names[hook],
                   luaL_typename(lua, -1));
    policy->hooks[hook] = luaL_ref(lua, LUA_REGISTRYINDEX);
}

static void take_entry(lua_State *lua, loading *load) {
    if (lua_type(lua, -2) != LUA_TSTRING)
        luaL_error(lua, "every entry needs a name, as in { min_slice = 4 }");
    const char *key = bf_read_text(lua, -2, "the name of an entry");
    load->key = key;
    int index = find_key(lua, key);
    if (load->seen[index]) luaL_error(lua, "'%s' is set twice, in different letter case", key);
    load->seen[index] = true;
    if (bf_text_matches(key, "policy")) luaL_error(lua, "a policy cannot set the option 'policy'");
    if (index < BF_OPTION_COUNT)
        bf_take_option(lua, -1, (size_t)index, load->options, BF_FROM_POLICY);
    else
        take_hook(lua, load->policy, index - BF_OPTION_COUNT);
    load->key = NULL;
}

/* In small pieces, since compiling some texts takes quadratic time. */
static const char *read_piece(lua_State *lua, void *context, size_t *length) {
    enum { PIECE_BYTES = 1024 };
    loading *load = context;
    bf_sandbox_charge(lua, 0);
    size_t left = load->script->length - load->compiled_bytes;
    *length = left < PIECE_BYTES ? left : PIECE_BYTES;
    load->compiled_bytes += *length;
    return load->script->text + load->compiled_bytes - *length;
}

static int run_script(lua_State *lua) {
    loading *load = lua_touserdata(lua, 1);
    bf_library_open(lua);
    const char *chunk_name = lua_pushfstring(lua, "@%s", load->script->name);
    int status = lua_load(lua, read_piece, load, chunk_name, "t");
    /* Lua shows such a character as the number of its first byte, and an editor may not at all. */
    if (status == LUA_ERRSYNTAX && strstr(lua_tostring(lua, -1), "near '<\\"))
        luaL_error(lua,
                   "%s, which is no plain character: retype the line without its no-break space, "
                   "curly quote or colour code",
                   lua_tostring(lua, -1));
    if (status != LUA_OK) lua_error(lua);
    lua_call(lua, 0, 1);
    if (!lua_istable(lua, -1))
        luaL_error(lua, "it must return a table, as in return { min_slice = 4 }, but returns %s",
                   lua_isnil(lua, -1) ? "nothing"
                                      : lua_pushfstring(lua, "a %s", luaL_typename(lua, -1)));
    int table = lua_gettop(lua);
    for (lua_pushnil(lua); lua_next(lua, table); lua_settop(lua, table + 1)) take_entry(lua, load);
    return 0;
}

static bf_status run(const bf_script *script, bf_options *options, bf_policy_output output,
                     bf_policy **policy, bf_error *error) {
    *policy = calloc(1, sizeof **policy);
    if (!*policy || !bf_sandbox_open(&(*policy)->sandbox, output))
        return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory to run it");
    (*policy)->names_deadline = strstr(script->text, "seconds_left") != NULL;
    loading load = {.policy = *policy, .script = script, .options = options};
    const char *failure = bf_sandbox_run(&(*policy)->sandbox, run_script, &load);
    if (!failure) return BF_OK;
    int line = load.key ? bf_script_line_of(script, load.key) : 0;
    if (line == 0) return BF_FAIL(error, BF_POLICY_ERROR, "%s", failure);
    return BF_FAIL(error, BF_POLICY_ERROR, "%s:%d: %s", script->name, line, failure);
}

static bool has_hooks(const bf_policy *policy) {
    for (int hook = 0; hook < BF_HOOK_COUNT; hook++)
        if (policy->hooks[hook]) return true;
    return false;
}

bf_status bf_policy_load(bf_options *options, bf_script_source *source, bf_policy_output output,
                         bf_policy **policy, bf_error *error) {
    enum { SHOWN_PATH_BYTES = 200 };
    *policy = NULL;
    bf_script script;
    bf_error cause = BF_ERROR_INIT;
    bf_status status = bf_script_find(options->policy, source, &script, &cause);
    if (status == BF_OK) status = run(&script, options, output, policy, &cause);
    free(script.buffer);
    if (status != BF_OK || !has_hooks(*policy)) {
        bf_policy_destroy(*policy);
        *policy = NULL;
    }
    if (status == BF_OK) return BF_OK;
    size_t length = strlen(options->policy);
    size_t hidden = length > SHOWN_PATH_BYTES ? length - SHOWN_PATH_BYTES : 0;
    return BF_FAIL(error, status, "policy '%s%s': %s", hidden ? "..." : "",
                   options->policy + hidden, cause.message);
}

void bf_policy_destroy(bf_policy *policy) {
    if (policy) bf_sandbox_close(&policy->sandbox);
    free(policy);
}
