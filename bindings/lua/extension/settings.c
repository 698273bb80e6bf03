#include "settings.h"

#include <string.h>

#include "values.h"

static const char *const service_names[BF_SERVICE_COUNT] = {
    [BF_SERVICE_ON_LOG] = "on_log",
    [BF_SERVICE_MEASURE] = "measure",
    [BF_SERVICE_RECLAIM] = "reclaim",
    [BF_SERVICE_WAIT] = "wait",
};

static const char OFFERS[] = "offers";

static int find_option(lua_State *lua, const char *name, bool at_creation) {
    int option = bf_option_find(name);
    if (option >= 0) return option;
    bf_nearest nearest = bf_option_nearest(name);
    if (at_creation) bf_nearest_offer(&nearest, OFFERS);
    for (int i = 0; at_creation && i < BF_SERVICE_COUNT; i++)
        bf_nearest_offer(&nearest, service_names[i]);
    return luaL_error(lua, "unknown option '%s'; did you mean '%s'?", name, nearest.best);
}

const char *bf_read_option(lua_State *lua, const char *name, int index, bf_options *options,
                           char number[BF_NUMBER_BYTES]) {
    size_t option = (size_t)find_option(lua, name, false);
    bf_take_option(lua, index, option, options, BF_FROM_CODE);
    return bf_options_show(options, option, number);
}

static bool is_service(const char *name) {
    for (int i = 0; i < BF_SERVICE_COUNT; i++)
        if (strcmp(name, service_names[i]) == 0) return true;
    return false;
}

static void read_options(lua_State *lua, int index, bf_options *options) {
    char number[BF_NUMBER_BYTES];
    bf_options_init(options);
    for (lua_pushnil(lua); lua_next(lua, index); lua_pop(lua, 1)) {
        const char *name = bf_read_text(lua, -2, "the name of an option");
        if (is_service(name) || strcmp(name, OFFERS) == 0) continue;
        if (options->sources[find_option(lua, name, true)] == BF_FROM_CODE)
            luaL_error(lua, "'%s' is set twice, in different letter case", name);
        bf_read_option(lua, name, -1, options, number);
    }
}

void bf_read_settings(lua_State *lua, int index, bf_object *object,
                      const char *texts[BF_OPTION_COUNT + 1]) {
    for (int i = 0; i < BF_SERVICE_COUNT; i++) {
        object->has[i] = bf_push_field(lua, index, service_names[i], LUA_TFUNCTION);
        lua_setiuservalue(lua, 1, i + 1);
    }
    bf_options options;
    read_options(lua, index, &options);
    luaL_checkstack(lua, BF_OPTION_COUNT + LUA_MINSTACK, NULL);
    for (size_t i = 0; i < BF_OPTION_COUNT; i++) {
        char number[BF_NUMBER_BYTES];
        if (options.sources[i] != BF_FROM_CODE) continue;
        *texts++ = lua_pushfstring(lua, "%s=%s", bf_option_at(i)->name,
                                   bf_options_show(&options, i, number));
    }
    *texts = NULL;
}
