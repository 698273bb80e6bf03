/* require "batchfit": the tuner's life, and its methods that have no file of their own. */
#include "host/reload.h"
#include "remedies.h"
#include "settings.h"
#include "step.h"
#include "values.h"

/* The object comes first, so that the collector owns the tuner from the moment that it exists. */
static bf_object *push_object(lua_State *lua) {
    bf_object *object = lua_newuserdatauv(lua, sizeof *object, BF_KEPT_OFFERS);
    *object = (bf_object){0};
    bf_claim_tie_to_process(&object->claim);
    luaL_setmetatable(lua, BF_TUNER_TYPE);
    return object;
}

static int create(lua_State *lua) {
    if (lua_isnoneornil(lua, 1)) {
        lua_settop(lua, 0);
        lua_newtable(lua);
    }
    luaL_checktype(lua, 1, LUA_TTABLE);
    lua_settop(lua, 1);
    bf_object *object = push_object(lua);
    lua_insert(lua, 1);
    bf_offer_list offers;
    bf_read_offers(lua, 2, object, &offers);
    const char *options[BF_OPTION_COUNT + 1];
    bf_read_settings(lua, 2, object, options);

    bf_config config = BF_CONFIG_INIT;
    config.options = options;
    config.remedies = offers.pointers;
    config.log = object->has[BF_SERVICE_ON_LOG] ? bf_call_log : NULL;
    config.log_user = object;
    bf_error error = BF_ERROR_INIT;
    bf_call call;
    bf_call_begin(&call, lua, object);
    bf_status status = bf_host_create("lua", &config, &object->host, &error);
    bf_call_end(&call);
    if (status != BF_OK) return luaL_error(lua, "%s", error.message);
    bf_own_remedies_set_up(&object->remedies, offers.pointers);
    lua_settop(lua, 1);
    return 1;
}

static int close_tuner(lua_State *lua) {
    bf_object *object = luaL_checkudata(lua, 1, BF_TUNER_TYPE);
    if (!object->host) return 0;
    bf_obstacle obstacle = bf_claim_take_to_destroy(&object->claim);
    if (obstacle == BF_FORKED) return 0;
    bf_refuse_obstacle(lua, obstacle);
    bf_call call;
    bf_call_begin_claimed(&call, lua, object);
    bf_host *host = object->host;
    object->host = NULL;
    bf_host_destroy(host);
    bf_call_end(&call);
    return 0;
}

static int set_option(lua_State *lua) {
    bf_object_idle(lua);
    const char *name = bf_read_text(lua, 2, "the name of an option");
    luaL_checkany(lua, 3);
    bf_options scratch;
    bf_options_init(&scratch);
    char number[BF_NUMBER_BYTES];
    const char *value = bf_read_option(lua, name, 3, &scratch, number);

    bf_error error = BF_ERROR_INIT;
    bf_call call;
    bf_call_begin(&call, lua, bf_object_idle(lua));
    bf_status status = bf_host_set_option(call.object->host, name, value, &error);
    bf_call_end(&call);
    return status == BF_OK ? 0 : luaL_error(lua, "%s", error.message);
}

static int reload_policy(lua_State *lua) {
    bf_error error = BF_ERROR_INIT;
    bf_call call;
    bf_call_begin(&call, lua, bf_object_idle(lua));
    bf_status status = bf_reload_now(call.object->host, &error);
    bf_call_end(&call);
    return status == BF_OK ? 0 : luaL_error(lua, "%s", error.message);
}

static int forget(lua_State *lua) {
    bf_host_forget_sizes(bf_object_idle(lua)->host);
    return 0;
}

static int get_stats(lua_State *lua) {
    const bf_host *host = bf_object_open(lua)->host;
    const char *name = lua_isnoneornil(lua, 2) ? NULL : bf_read_text(lua, 2, "name");
    bf_stats stats = bf_jobs_stats(&host->machine.jobs, name);
    bf_push_stats(lua, &stats);
    return 1;
}

static void define_tuner_type(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"step", bf_method_step},
        {"map", bf_method_map},
        {"stats", get_stats},
        {"remedy_level", bf_method_remedy_level},
        {"fail_remedy", bf_method_fail_remedy},
        {"set_option", set_option},
        {"reload_policy", reload_policy},
        {"forget", forget},
        {"close", close_tuner},
        {NULL, NULL},
    };
    static const luaL_Reg endings[] = {
        {"__close", close_tuner}, {"__gc", close_tuner}, {NULL, NULL}};
    luaL_newmetatable(lua, BF_TUNER_TYPE);
    luaL_setfuncs(lua, endings, 0);
    luaL_newlib(lua, methods);
    lua_setfield(lua, -2, "__index");
    lua_pop(lua, 1);
}

BF_API int luaopen_batchfit(lua_State *lua) {
    static const luaL_Reg functions[] = {{"tuner", create}, {NULL, NULL}};
    luaL_newlib(lua, functions);
    define_tuner_type(lua);
    bf_set_text(lua, "version", bf_version());
    return 1;
}
