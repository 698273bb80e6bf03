#include "values.h"

#include <string.h>

#include "core/error.h"
#include "core/status.h"
#include "core/text.h"

static bf_status read_status(lua_State *lua, const char *name, const char *callback) {
    static const bf_status answers[] = {BF_OK,     BF_OUT_OF_MEMORY, BF_TOO_LARGE,
                                        BF_FAILED, BF_DEVICE_LOST,   BF_INTERRUPTED};
    bf_nearest nearest = {.word = name};
    for (size_t i = 0; i < BF_COUNT(answers); i++) {
        if (strcmp(name, bf_status_name(answers[i])) == 0) return answers[i];
        bf_nearest_offer(&nearest, bf_status_name(answers[i]));
    }
    luaL_error(lua, "%s may not return '%s'; did you mean '%s'?", callback, name, nearest.best);
    return BF_FAILED;
}

/* `false` and `nil, message` are how Lua's own functions fail, and must not pass for success. */
bf_status bf_read_answer(lua_State *lua, const char *callback) {
    switch (lua_type(lua, -2)) {
    case LUA_TSTRING: return read_status(lua, lua_tostring(lua, -2), callback);
    case LUA_TNIL: return lua_isnil(lua, -1) ? BF_OK : BF_FAILED;
    default: return lua_toboolean(lua, -2) ? BF_OK : BF_FAILED;
    }
}

static void check_key(lua_State *lua, const char *key, const char *const *names,
                      const char *owner) {
    for (const char *const *name = names; *name; name++)
        if (strcmp(key, *name) == 0) return;
    bf_nearest nearest = {.word = key};
    for (const char *const *name = names; *name; name++) bf_nearest_offer(&nearest, *name);
    luaL_error(lua, "%s has no field '%s'; did you mean '%s'?", owner, key, nearest.best);
}

void bf_check_keys(lua_State *lua, int index, const char *const *names, const char *owner) {
    for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1))
        check_key(lua, bf_read_text(lua, -2, "the name of a field"), names, owner);
}

bool bf_push_field(lua_State *lua, int index, const char *field, int type) {
    int found = lua_getfield(lua, index, field);
    if (found != LUA_TNIL && found != type)
        luaL_error(lua, "%s must be a %s, not a %s", field, lua_typename(lua, type),
                   lua_typename(lua, found));
    return found != LUA_TNIL;
}
