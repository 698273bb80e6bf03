#include "services.h"

#include "system/system.h"
#include "values.h"

/* How soon a wait notices Ctrl-C. */
static const double NAP_SECONDS = 0.02;

/* Far above any memory, and low enough for sums of readings not to overflow. */
static const double MAX_BYTES = 0x1p60;

static int64_t read_bytes(lua_State *lua, int index, const char *field) {
    if (!bf_push_field(lua, index, field, LUA_TNUMBER)) return BF_UNKNOWN;
    double bytes = lua_tonumber(lua, -1);
    if (!(bytes >= 0 && bytes <= MAX_BYTES))
        luaL_error(lua, "%s must be from 0 to 2^60, not %s", field, lua_tostring(lua, -1));
    return (int64_t)bytes;
}

static int call_measure(lua_State *lua) {
    static const char *const fields[] = {"free_bytes", "total_bytes", "peak_bytes", "held_bytes",
                                         NULL};
    lua_call(lua, 0, 1);
    if (!lua_toboolean(lua, 2)) return 0;
    if (!lua_istable(lua, 2))
        luaL_error(lua, "measure must return a table or nil, not a %s", luaL_typename(lua, 2));
    bf_check_keys(lua, 2, fields, "a reading");
    bf_reading reading = BF_NO_READING;
    reading.free_bytes = read_bytes(lua, 2, "free_bytes");
    reading.total_bytes = read_bytes(lua, 2, "total_bytes");
    reading.peak_bytes = read_bytes(lua, 2, "peak_bytes");
    reading.held_bytes = read_bytes(lua, 2, "held_bytes");
    *(bf_reading *)lua_touserdata(lua, 1) = reading;
    return 0;
}

bf_reading bf_service_measure(bf_call *call) {
    bf_reading reading = BF_NO_READING;
    bf_call_service(call, BF_SERVICE_MEASURE, call_measure, &reading);
    return reading;
}

static int call_reclaim(lua_State *lua) {
    lua_call(lua, 0, 1);
    bool freed = lua_type(lua, 2) == LUA_TNUMBER ? lua_tonumber(lua, 2) > 0 : lua_toboolean(lua, 2);
    *(bool *)lua_touserdata(lua, 1) = freed;
    return 0;
}

/* Tensors that the failed attempt dropped hold their memory until their finalizers have run. */
void bf_service_reclaim(bf_call *call, bf_outcome *outcome) {
    bf_call_service(call, BF_SERVICE_RECLAIM, call_reclaim, &outcome->freed_own_cache);
    lua_gc(call->lua, LUA_GCCOLLECT);
    outcome->reading = bf_service_measure(call);
}

static int do_nothing(lua_State *lua) {
    return 0;
}

/* The interpreter turns Ctrl-C into an error at the next call, so each nap ends with one. */
static bf_status sleep_until(bf_call *call, double ends_at) {
    while (!call->has_error) {
        double seconds_left = ends_at - bf_system_seconds();
        if (seconds_left <= 0) return BF_OK;
        bf_system_sleep(seconds_left < NAP_SECONDS ? seconds_left : NAP_SECONDS);
        lua_pushnil(call->lua);
        bf_call_protected(call, do_nothing, NULL, false);
    }
    return BF_INTERRUPTED;
}

typedef struct {
    double seconds;
    bf_status status;
} waiting;

static int call_wait(lua_State *lua) {
    waiting *wait = lua_touserdata(lua, 1);
    lua_pushnumber(lua, wait->seconds);
    lua_call(lua, 1, 2);
    if (bf_read_answer(lua, "wait") == BF_OK) wait->status = BF_OK;
    return 0;
}

bf_status bf_service_wait(bf_call *call, double seconds) {
    double ends_at = bf_system_seconds() + seconds;
    if (call->has_error) return BF_INTERRUPTED;
    if (!call->object->has[BF_SERVICE_WAIT]) return sleep_until(call, ends_at);
    waiting wait = {seconds, BF_INTERRUPTED};
    bf_call_service(call, BF_SERVICE_WAIT, call_wait, &wait);
    /* A policy's times count the whole wait, also one that was only pretended. */
    double seconds_left = ends_at - bf_system_seconds();
    if (seconds_left > 0) call->object->host->clock.pretended_seconds += seconds_left;
    return wait.status;
}
