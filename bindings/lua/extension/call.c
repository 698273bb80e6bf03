#include "call.h"

void bf_refuse_obstacle(lua_State *lua, bf_obstacle obstacle) {
    if (obstacle != BF_NO_OBSTACLE) luaL_error(lua, "%s", bf_obstacle_text(obstacle));
}

bf_object *bf_object_open(lua_State *lua) {
    bf_object *object = luaL_checkudata(lua, 1, BF_TUNER_TYPE);
    if (!object->host) luaL_error(lua, "the tuner is closed");
    bf_obstacle obstacle = bf_claim_look(&object->claim);
    if (bf_obstacle_is_foreign(obstacle)) bf_refuse_obstacle(lua, obstacle);
    return object;
}

bf_object *bf_object_idle(lua_State *lua) {
    bf_object *object = bf_object_open(lua);
    bf_refuse_obstacle(lua, bf_claim_look(&object->claim));
    return object;
}

void bf_call_begin(bf_call *call, lua_State *lua, bf_object *object) {
    bf_refuse_obstacle(lua, bf_claim_take(&object->claim));
    bf_call_begin_claimed(call, lua, object);
}

void bf_call_begin_claimed(bf_call *call, lua_State *lua, bf_object *object) {
    lua_pushnil(lua);
    *call = (bf_call){.lua = lua, .object = object, .error_index = lua_gettop(lua)};
    object->call = call;
}

void bf_call_end(bf_call *call) {
    call->object->call = NULL;
    bf_claim_release(&call->object->claim);
    lua_settop(call->lua, call->error_index);
    if (call->has_error) lua_error(call->lua);
    lua_pop(call->lua, 1);
}

int bf_call_protected(bf_call *call, lua_CFunction function, void *context, bool must_run) {
    lua_State *lua = call->lua;
    lua_pushcfunction(lua, function);
    lua_pushlightuserdata(lua, context);
    lua_rotate(lua, -3, 2);
    int status = lua_pcall(lua, 2, 0, 0);
    if (status == LUA_OK) return status;
    if (call->has_error || (status == LUA_ERRMEM && !must_run)) {
        lua_pop(lua, 1);
        return status;
    }
    lua_replace(lua, call->error_index);
    call->has_error = true;
    return status;
}

bf_status bf_call_attempt(bf_call *call, lua_CFunction function, void *context) {
    if (call->has_error) {
        lua_pop(call->lua, 1);
        return BF_FAILED;
    }
    switch (bf_call_protected(call, function, context, false)) {
    case LUA_OK: return BF_OK;
    case LUA_ERRMEM: return BF_OUT_OF_MEMORY;
    default: return BF_FAILED;
    }
}

/* A step can do without a message, a reading or a freed cache, but not without its wait. */
int bf_call_service(bf_call *call, bf_service service, lua_CFunction function, void *context) {
    if (!call->object->has[service]) return LUA_OK;
    lua_getiuservalue(call->lua, 1, (int)service + 1);
    return bf_call_protected(call, function, context, service == BF_SERVICE_WAIT);
}

typedef struct {
    bf_log_level level;
    const char *message;
} log_line;

static int call_on_log(lua_State *lua) {
    static const char *const levels[] = {
        [BF_LOG_WARNING] = "warning", [BF_LOG_INFO] = "info", [BF_LOG_DEBUG] = "debug"};
    const log_line *line = lua_touserdata(lua, 1);
    lua_pushstring(lua, levels[line->level]);
    lua_pushstring(lua, line->message);
    lua_call(lua, 2, 0);
    return 0;
}

void bf_call_log(void *object, bf_log_level level, const char *message) {
    log_line line = {level, message};
    bf_call_service(((bf_object *)object)->call, BF_SERVICE_ON_LOG, call_on_log, &line);
}
