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

void bf_set_exactness(lua_State *lua, bf_exactness exactness) {
    if (exactness == BF_UNCHECKED)
        lua_pushnil(lua);
    else
        lua_pushboolean(lua, exactness == BF_EXACT);
    lua_setfield(lua, -2, "exact");
}

void bf_add_remedies(lua_State *lua, const bf_remedy_names *names, bf_remedy_set remedies) {
    for (int i = 0, count = 0; i < names->count; i++) {
        if (remedies.levels[i] == 0) continue;
        bf_set_integer(lua, names->items[i], remedies.levels[i]);
        lua_pushstring(lua, names->items[i]);
        lua_rawseti(lua, -2, ++count);
    }
}

void bf_set_remedies(lua_State *lua, const char *field, const bf_remedy_names *names,
                     bf_remedy_set remedies) {
    lua_newtable(lua);
    bf_add_remedies(lua, names, remedies);
    lua_setfield(lua, -2, field);
}

static uint8_t read_level(lua_State *lua, const char *name) {
    if (lua_isboolean(lua, -1)) return lua_toboolean(lua, -1) ? BF_MAX_REMEDY_LEVELS : 0;
    double level = lua_tonumber(lua, -1);
    if (lua_type(lua, -1) != LUA_TNUMBER || !(level >= 0))
        luaL_error(lua, "the level of %s must be 0 or more, not '%s'", name,
                   luaL_tolstring(lua, -1, NULL));
    return (uint8_t)(level < BF_MAX_REMEDY_LEVELS ? level : BF_MAX_REMEDY_LEVELS);
}

bf_remedy_set bf_read_remedies(lua_State *lua, int index, const bf_offers *offers,
                               bool *is_lacking) {
    index = lua_absindex(lua, index);
    if (!lua_istable(lua, index))
        luaL_error(lua, "remedies must be a list, as in { \"recompute\" }, not a %s",
                   luaL_typename(lua, index));
    bf_remedy_set remedies = BF_NO_REMEDIES;
    bool has_level[BF_MAX_REMEDIES] = {false};
    for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1)) {
        bool is_bare = lua_type(lua, -2) == LUA_TNUMBER;
        const char *name = bf_read_text(lua, is_bare ? -1 : -2, "the name of a remedy");
        bf_error error = BF_ERROR_INIT;
        int place;
        if (bf_offers_look_up(offers, name, &place, &error) != BF_OK)
            luaL_error(lua, "%s", error.message);
        uint8_t level = is_bare ? BF_MAX_REMEDY_LEVELS : read_level(lua, name);
        *is_lacking |= place < 0 && level > 0;
        if (place < 0 || (is_bare && has_level[place])) continue;
        remedies.levels[place] = level;
        has_level[place] = !is_bare;
    }
    return remedies;
}

void bf_push_stats(lua_State *lua, const bf_stats *stats) {
    lua_createtable(lua, 0, 9);
    bf_set_integer(lua, "steps", stats->steps);
    bf_set_integer(lua, "samples", stats->samples);
    bf_set_integer(lua, "attempts", stats->attempts);
    bf_set_integer(lua, "faults", stats->faults);
    bf_set_integer(lua, "faults_recovered", stats->faults_recovered);
    bf_set_integer(lua, "skips", stats->skips);
    bf_set_integer(lua, "samples_skipped", stats->samples_skipped);
    bf_set_integer(lua, "give_ups", stats->give_ups);
    bf_set_number(lua, "waited_seconds", stats->waited_seconds);
}

const char *bf_read_text(lua_State *lua, int index, const char *name) {
    if (lua_type(lua, index) != LUA_TSTRING)
        luaL_error(lua, "%s must be a string, not a %s", name, luaL_typename(lua, index));
    size_t length;
    const char *text = lua_tolstring(lua, index, &length);
    if (strlen(text) != length) luaL_error(lua, "%s must not hold a zero byte", name);
    return text;
}

/* Pushes the strings of the list at `index`, joined by commas. */
static void push_joined(lua_State *lua, int index, const char *name) {
    lua_pushliteral(lua, "");
    lua_Integer count = 0;
    for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1)) count++;
    if ((lua_Unsigned)count != lua_rawlen(lua, index) || count > 4 * BF_MAX_REMEDIES)
        luaL_error(lua, "%s must be a short list of names, as in { \"recompute\" }", name);
    for (lua_Integer i = 1; i <= count; i++) {
        lua_pushstring(lua, i > 1 ? "," : "");
        lua_rawgeti(lua, index, i);
        bf_read_text(lua, -1, "each name in the list");
        lua_concat(lua, 3);
    }
    if (count > 0) return;
    lua_pop(lua, 1);
    lua_pushliteral(lua, "none");
}

void bf_take_option(lua_State *lua, int index, size_t option, bf_options *options,
                    bf_source source) {
    const bf_option_info *info = bf_option_at(option);
    int type = lua_type(lua, index);
    bool is_list = type == LUA_TTABLE && bf_option_takes_list(option);
    if (!is_list && type != LUA_TSTRING && type != LUA_TNUMBER && type != LUA_TBOOLEAN)
        luaL_error(lua, "%s must be %s, not a %s", info->name, info->accepts,
                   lua_typename(lua, type));
    bf_value value = {.kind = type == LUA_TBOOLEAN ? BF_VALUE_BOOLEAN : BF_VALUE_TEXT};
    if (type == LUA_TNUMBER) value = (bf_value){BF_VALUE_NUMBER, NULL, lua_tonumber(lua, index)};
    if (is_list)
        push_joined(lua, lua_absindex(lua, index), info->name);
    else
        luaL_tolstring(lua, index, NULL);
    value.text = bf_read_text(lua, -1, info->name);
    bf_error error = BF_ERROR_INIT;
    if (bf_options_set(options, info->name, value, source, &error) != BF_OK)
        luaL_error(lua, "%s", error.message);
    lua_pop(lua, 1);
}
