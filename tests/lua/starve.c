/* starve(nth, count, function, ...) calls the function as pcall does, while `count` of Lua's
 * allocations fail, from the nth on. Gives first whether the nth was reached. */
#include <lauxlib.h>

typedef struct {
    lua_Alloc allocate;
    void *context;
    lua_Integer until_failure, failures_left;
} famine;

static void *allocate(void *context, void *block, size_t old_bytes, size_t new_bytes) {
    famine *state = context;
    if (new_bytes > 0 && --state->until_failure <= 0 && state->failures_left-- > 0) return NULL;
    return state->allocate(state->context, block, old_bytes, new_bytes);
}

static int starve(lua_State *lua) {
    famine state = {NULL, NULL, luaL_checkinteger(lua, 1), luaL_checkinteger(lua, 2)};
    state.allocate = lua_getallocf(lua, &state.context);
    lua_setallocf(lua, allocate, &state);
    int status = lua_pcall(lua, lua_gettop(lua) - 3, 1, 0);
    lua_setallocf(lua, state.allocate, state.context);
    lua_pushboolean(lua, state.until_failure <= 0);
    lua_pushboolean(lua, status == LUA_OK);
    lua_pushvalue(lua, 3);
    return 3;
}

int luaopen_starve(lua_State *lua) {
    lua_pushcfunction(lua, starve);
    return 1;
}
