#include "values.h"

#include <string.h>

#include <lauxlib.h>

void bf_set_integer(lua_State *lua, const char *field, int64_t value) {
    lua_pushinteger(lua, value);
    lua_setfield(lua, -2, field);
}

void bf_set_number(lua_State *lua, const char *field, double value) {
    lua_pushnumber(lua, value);
    lua_setfield(lua, -2, field);
}

void bf_set_text(lua_State *lua, const char *field, const char *value) {
    lua_pushstring(lua, value);
    lua_setfield(lua, -2, field);
}

void bf_set_boolean(lua_State *lua, const char *field, bool value) {
    lua_pushboolean(lua, value);
    lua_setfield(lua, -2, field);
}

const char *bf_read_text(lua_State *lua, int index, const char *name) {
    if (lua_type(lua, index) != LUA_TSTRING)
        luaL_error(lua, "%s must be a string, not a %s", name, luaL_typename(lua, index));
    size_t length;
    const char *text = lua_tolstring(lua, index, &length);
    if (strlen(text) != length) luaL_error(lua, "%s must not hold a zero byte", name);
    return text;
}

void bf_take_option(lua_State *lua, int index, size_t option, bf_options *options,
                    bf_source source) {
    const bf_option_info *info = bf_option_at(option);
    int type = lua_type(lua, index);
    if (type != LUA_TSTRING && type != LUA_TNUMBER && type != LUA_TBOOLEAN)
        luaL_error(lua, "%s must be %s, not a %s", info->name, info->accepts,
                   lua_typename(lua, type));
    bf_value value = {.kind = type == LUA_TBOOLEAN ? BF_VALUE_BOOLEAN : BF_VALUE_TEXT};
    if (type == LUA_TNUMBER) value = (bf_value){BF_VALUE_NUMBER, NULL, lua_tonumber(lua, index)};
    luaL_tolstring(lua, index, NULL);
    value.text = bf_read_text(lua, -1, info->name);
    bf_error error = BF_ERROR_INIT;
    if (bf_options_set(options, info->name, value, source, &error) != BF_OK)
        luaL_error(lua, "%s", error.message);
    lua_pop(lua, 1);
}
