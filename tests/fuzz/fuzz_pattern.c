/* The cost of a pattern: the first line is the pattern, and the rest the subject. A match that is
 * called cheap is run, so a wrong bound shows as a timeout. Lua uses malloc here, unlike in a
 * policy, so that the sanitiser sees the end of each string. */
#include <string.h>

#include <lauxlib.h>
#include <lualib.h>

#include "fuzz.h"
#include "policy/pattern.h"
#include "policy/sandbox.h"

enum { CHEAP = 5000000 };

static void *allocate_plainly(void *sandbox, void *block, size_t old_bytes, size_t new_bytes) {
    if (new_bytes > 0) return realloc(block, new_bytes);
    free(block);
    return NULL;
}

static int match_if_cheap(lua_State *lua) {
    luaopen_string(lua);
    lua_getfield(lua, -1, "gsub");
    lua_CFunction gsub = lua_tocfunction(lua, -1);
    lua_settop(lua, 2);
    double cost = bf_pattern_cost(lua, gsub);
    REQUIRE(cost >= 0);
    lua_pushliteral(lua, "");
    return cost <= CHEAP ? gsub(lua) : 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *newline = memchr(data, '\n', size);
    if (!newline) return 0;
    size_t pattern_length = (size_t)(newline - data);
    bf_sandbox sandbox = {.work_left = CHEAP};
    lua_State *lua = lua_newstate(allocate_plainly, &sandbox);
    lua_pushcfunction(lua, match_if_cheap);
    lua_pushlstring(lua, (const char *)newline + 1, size - pattern_length - 1);
    lua_pushlstring(lua, (const char *)data, pattern_length);
    lua_pcall(lua, 2, 0, 0);
    lua_close(lua);
    return 0;
}
