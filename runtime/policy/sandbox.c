#include "sandbox.h"

#include <lauxlib.h>

#include "system/system.h"

enum { WORK_PER_CALL = 5000000, INSTRUCTIONS_PER_CHECK = 200, PRINTS_PER_CALL = 20 };

/* Counting work gives the same verdict on every machine. The clock is for what it cannot see, such
 * as single instructions that compare long strings. */
static const double SECONDS_PER_CALL = 0.5;

static void *allocate(void *context, void *block, size_t old_bytes, size_t new_bytes) {
    bf_sandbox *sandbox = context;
    /* Without a block, Lua passes the kind of object in place of the old size. */
    if (!block && old_bytes == LUA_TSTRING && new_bytes > BF_MAX_STRING_BYTES) return NULL;
    return bf_arena_resize(&sandbox->arena, block, block ? old_bytes : 0, new_bytes);
}

bf_sandbox *bf_sandbox_of(lua_State *lua) {
    void *sandbox;
    lua_getallocf(lua, &sandbox);
    return sandbox;
}

void bf_sandbox_charge(lua_State *lua, double work) {
    bf_sandbox *sandbox = bf_sandbox_of(lua);
    double now = bf_system_work_seconds();
    if (sandbox->stops_at == 0) sandbox->stops_at = now + SECONDS_PER_CALL;
    if (work > 0) sandbox->work_left -= work;
    if (sandbox->work_left >= 0 && now <= sandbox->stops_at) return;
    lua_Debug frame;
    int level = 0;
    while (lua_getstack(lua, level, &frame) && lua_getinfo(lua, "l", &frame) &&
           frame.currentline <= 0)
        level++;
    luaL_where(lua, level);
    lua_pushliteral(lua, "too much work: an endless loop, or a costly call?");
    lua_concat(lua, 2);
    lua_error(lua);
}

static void check_budget(lua_State *lua, lua_Debug *frame) {
    bf_sandbox_charge(lua, INSTRUCTIONS_PER_CHECK);
}

/* Gives a value that is not a string a text, while errors can still be caught. */
static int describe_error(lua_State *lua) {
    if (lua_type(lua, 1) != LUA_TSTRING)
        lua_pushfstring(lua, "raised a %s value as its error", luaL_typename(lua, 1));
    return 1;
}

const char *bf_sandbox_run(bf_sandbox *sandbox, lua_CFunction function, void *context) {
    lua_State *lua = sandbox->lua;
    sandbox->work_left = WORK_PER_CALL;
    sandbox->stops_at = 0;
    sandbox->prints_left = PRINTS_PER_CALL;
    lua_sethook(lua, check_budget, LUA_MASKCOUNT, INSTRUCTIONS_PER_CHECK);
    lua_settop(lua, 0);
    lua_pushcfunction(lua, describe_error);
    lua_pushcfunction(lua, function);
    lua_pushlightuserdata(lua, context);
    int status = lua_pcall(lua, 1, 0, 1);
    if (status == LUA_OK) return NULL;
    /* Our pcall passes a memory error on, and lua_error keeps its status. */
    if (status == LUA_ERRMEM)
        return "too much memory, or endless recursion: a policy has 16 MiB, and 64 KiB a string";
    return lua_tostring(lua, -1);
}

bool bf_sandbox_open(bf_sandbox *sandbox, bf_policy_output output) {
    *sandbox = (bf_sandbox){.output = output};
    if (bf_arena_init(&sandbox->arena)) sandbox->lua = lua_newstate(allocate, sandbox);
    return sandbox->lua != NULL;
}

void bf_sandbox_close(bf_sandbox *sandbox) {
    if (sandbox->lua) lua_close(sandbox->lua);
    bf_arena_free(&sandbox->arena);
}
