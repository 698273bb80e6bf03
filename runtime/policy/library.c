/* Lua counts instructions only in Lua code. So a library function whose work the memory caps do
 * not bound is charged for its worst case before it runs. */
#include "library.h"

#include <math.h>
#include <string.h>

#include <lauxlib.h>
#include <lualib.h>

#include "core/error.h"
#include "pattern.h"
#include "sandbox.h"

static double integer_at(lua_State *lua, int index, lua_Integer absent) {
    return (double)luaL_optinteger(lua, index, absent);
}

static double table_cost(lua_State *lua) {
    return (double)lua_rawlen(lua, 1);
}

/* Adding or removing the last element moves nothing. */
static double insert_cost(lua_State *lua) {
    return lua_gettop(lua) > 2 ? table_cost(lua) : 0;
}

static double remove_cost(lua_State *lua) {
    return lua_gettop(lua) > 1 ? table_cost(lua) : 0;
}

static double range_cost(lua_State *lua, int first_at) {
    lua_Integer length = (lua_Integer)lua_rawlen(lua, 1);
    return integer_at(lua, first_at + 1, length) - integer_at(lua, first_at, 1) + 1;
}

static double move_cost(lua_State *lua) {
    return range_cost(lua, 2);
}

static double concat_cost(lua_State *lua) {
    return range_cost(lua, 3);
}

static double sort_cost(lua_State *lua) {
    luaL_checktype(lua, 1, LUA_TTABLE);
    double length = table_cost(lua);
    bf_sandbox_charge(lua, length);
    double compared_bytes = 0;
    for (lua_Integer i = 1; i <= (lua_Integer)length; i++) {
        if (lua_rawgeti(lua, 1, i) == LUA_TSTRING) compared_bytes += (double)lua_rawlen(lua, -1);
        lua_pop(lua, 1);
    }
    return (length + compared_bytes) * log2(length + 1);
}

static double rep_cost(lua_State *lua) {
    return integer_at(lua, 2, 0) * (double)(1 + lua_rawlen(lua, 1) + lua_rawlen(lua, 3));
}

static double pattern_cost(lua_State *lua) {
    return bf_pattern_cost(lua, lua_tocfunction(lua, lua_upvalueindex(3)));
}

static double find_cost(lua_State *lua) {
    if (!lua_toboolean(lua, 4)) return pattern_cost(lua);
    return (double)lua_rawlen(lua, 1) * (double)lua_rawlen(lua, 2);
}

/* Each match goes through the replacement once. */
static double gsub_cost(lua_State *lua) {
    return pattern_cost(lua) + (double)(lua_rawlen(lua, 1) + 1) * (double)lua_rawlen(lua, 3);
}

typedef struct {
    const char *library;
    const char *name;
    double (*cost)(lua_State *lua);
} charged_function;

static const charged_function charged_functions[] = {
    {"table", "concat", concat_cost}, {"table", "insert", insert_cost},
    {"table", "move", move_cost},     {"table", "remove", remove_cost},
    {"table", "sort", sort_cost},     {"table", "unpack", move_cost},
    {"string", "find", find_cost},    {"string", "gmatch", pattern_cost},
    {"string", "gsub", gsub_cost},    {"string", "match", pattern_cost},
    {"string", "rep", rep_cost},
};

/* gmatch's iterator scans again on each call after its last match, so each call meets the clock. */
static int call_iterator(lua_State *lua) {
    bf_sandbox_charge(lua, 1);
    lua_settop(lua, 0);
    lua_pushvalue(lua, lua_upvalueindex(1));
    lua_call(lua, 0, LUA_MULTRET);
    return lua_gettop(lua);
}

/* Its upvalues are Lua's own function, its place in the table above, and Lua's own gsub. */
static int call_charged(lua_State *lua) {
    const charged_function *called = &charged_functions[lua_tointeger(lua, lua_upvalueindex(2))];
    bf_sandbox_charge(lua, called->cost(lua));
    int results = lua_tocfunction(lua, lua_upvalueindex(1))(lua);
    if (strcmp(called->name, "gmatch") == 0) lua_pushcclosure(lua, call_iterator, 1);
    return results;
}

/* Catches the script's own errors, but not the end of its work or memory. */
static int limited_pcall(lua_State *lua) {
    luaL_checkany(lua, 1);
    int status = lua_pcall(lua, lua_gettop(lua) - 1, LUA_MULTRET, 0);
    if (status == LUA_ERRMEM) lua_error(lua);
    bf_sandbox_charge(lua, 1);
    luaL_checkstack(lua, 1, NULL);
    lua_pushboolean(lua, status == LUA_OK);
    lua_insert(lua, 1);
    return lua_gettop(lua);
}

static int print_to_log(lua_State *lua) {
    bf_sandbox *sandbox = bf_sandbox_of(lua);
    if (sandbox->prints_left == 0) return 0;
    sandbox->prints_left--;
    int count = lua_gettop(lua);
    luaL_Buffer line;
    luaL_buffinit(lua, &line);
    for (int i = 1; i <= count; i++) {
        if (i > 1) luaL_addchar(&line, ' ');
        luaL_tolstring(lua, i, NULL);
        luaL_addvalue(&line);
    }
    luaL_pushresult(&line);
    sandbox->output.write(sandbox->output.context, BF_LOG_INFO, lua_tostring(lua, -1));
    return 0;
}

static bool is_listed(const char *name, const char *const *names) {
    while (*names && strcmp(*names, name) != 0) names++;
    return *names != NULL;
}

/* Prunes in place, since string methods are looked up in the library's own table. */
static void open_only(lua_State *lua, const char *library, lua_CFunction open,
                      const char *const *allowed) {
    luaL_requiref(lua, library, open, 1);
    lua_pushnil(lua);
    while (lua_next(lua, -2)) {
        lua_pop(lua, 1);
        if (is_listed(lua_tostring(lua, -1), allowed)) continue;
        lua_pushvalue(lua, -1);
        lua_pushnil(lua);
        lua_rawset(lua, -4);
    }
    lua_pop(lua, 1);
}

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

void bf_library_open(lua_State *lua) {
    open_only(lua, LUA_GNAME, luaopen_base,
              NAMES("_G", "_VERSION", "assert", "error", "ipairs", "next", "pairs", "select",
                    "tonumber", "tostring", "type"));
    open_only(lua, "string", luaopen_string,
              NAMES("byte", "char", "find", "format", "gmatch", "gsub", "len", "lower", "match",
                    "rep", "reverse", "sub", "upper"));
    open_only(lua, "table", luaopen_table,
              NAMES("concat", "insert", "move", "pack", "remove", "sort", "unpack"));
    open_only(lua, "math", luaopen_math,
              NAMES("abs", "ceil", "cos", "exp", "floor", "fmod", "huge", "log", "max",
                    "maxinteger", "min", "mininteger", "modf", "pi", "sin", "sqrt", "tointeger",
                    "type"));
    lua_register(lua, "pcall", limited_pcall);
    lua_register(lua, "print", print_to_log);
    lua_getglobal(lua, "string");
    lua_getfield(lua, -1, "gsub");
    int gsub = lua_gettop(lua);
    for (size_t i = 0; i < BF_COUNT(charged_functions); i++) {
        lua_getglobal(lua, charged_functions[i].library);
        lua_getfield(lua, -1, charged_functions[i].name);
        lua_pushinteger(lua, (lua_Integer)i);
        lua_pushvalue(lua, gsub);
        lua_pushcclosure(lua, call_charged, 3);
        lua_setfield(lua, -2, charged_functions[i].name);
        lua_pop(lua, 1);
    }
}
