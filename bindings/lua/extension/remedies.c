#include "remedies.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/text.h"
#include "values.h"

static const struct {
    const char *name;
    bf_remedy_flag flag;
} flags[] = {{"helps_slices", BF_HELPS_SLICES},
             {"helps_update", BF_HELPS_UPDATE},
             {"helps_evaluation", BF_HELPS_EVALUATION},
             {"before_slicing", BF_BEFORE_SLICING},
             {"if_faster", BF_IF_FASTER}};

typedef struct {
    int level;
    bf_status status;
} change;

static int call_apply(lua_State *lua) {
    change *asked = lua_touserdata(lua, 1);
    lua_pushinteger(lua, asked->level);
    lua_call(lua, 1, 2);
    asked->status = bf_read_answer(lua, "apply");
    return 0;
}

static bf_status apply(void *user, int level) {
    const bf_applier *applier = user;
    bf_call *call = applier->object->call;
    lua_getiuservalue(call->lua, 1, BF_KEPT_OFFERS);
    lua_rawgeti(call->lua, -1, applier->place + 1);
    lua_remove(call->lua, -2);
    change asked = {.level = level};
    bf_status status = bf_call_attempt(call, call_apply, &asked);
    return status == BF_OK ? asked.status : status;
}

/* Of the table on top of the stack; -1 if it has other keys than 1 to n. */
static lua_Integer count_items(lua_State *lua) {
    lua_Integer count = 0;
    for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1)) count++;
    for (lua_Integer i = 1; i <= count; i++) {
        if (lua_rawgeti(lua, -1, i) == LUA_TNIL) count = -1;
        lua_pop(lua, 1);
    }
    return count;
}

static unsigned find_flag(lua_State *lua, const char *name) {
    bf_nearest nearest = {.word = name};
    for (size_t i = 0; i < BF_COUNT(flags); i++) {
        if (strcmp(name, flags[i].name) == 0) return flags[i].flag;
        bf_nearest_offer(&nearest, flags[i].name);
    }
    luaL_error(lua, "a remedy has no flag '%s'; did you mean '%s'?", name, nearest.best);
    return 0;
}

static unsigned read_flags(lua_State *lua) {
    lua_Integer count = count_items(lua);
    if (count < 0) luaL_error(lua, "flags must be a list, as in { \"helps_slices\" }");
    unsigned found = 0;
    for (lua_Integer i = 1; i <= count; i++) {
        lua_rawgeti(lua, -1, i);
        found |= find_flag(lua, bf_read_text(lua, -1, "each flag"));
        lua_pop(lua, 1);
    }
    return found;
}

static int read_levels(lua_State *lua) {
    int is_integer;
    lua_Integer levels = lua_tointegerx(lua, -1, &is_integer);
    if (!is_integer || levels < INT_MIN || levels > INT_MAX)
        luaL_error(lua, "levels must be a whole number from 1 to %d, not %s", BF_MAX_REMEDY_LEVELS,
                   lua_tostring(lua, -1));
    return (int)levels;
}

/* NULL for nil. The text lives for as long as the table at `kept`. */
static const char *keep_text(lua_State *lua, int offer, const char *field, int kept) {
    if (!bf_push_field(lua, offer, field, LUA_TSTRING)) return NULL;
    const char *text = bf_read_text(lua, -1, field);
    lua_rawsetp(lua, kept, text);
    return text;
}

/* Pops the offer. Its `apply` goes into its place in the table at `kept`. */
static bf_remedy read_offer(lua_State *lua, int kept, bf_applier *applier) {
    static const char *const fields[] = {"name", "cost", "levels", "flags", "unit", "apply", NULL};
    int offer = lua_gettop(lua);
    if (!lua_istable(lua, offer))
        luaL_error(lua, "each offer must be a table, as in { name = \"recompute\" }, not a %s",
                   luaL_typename(lua, offer));
    bf_check_keys(lua, offer, fields, "an offer");
    bf_remedy remedy = BF_REMEDY_INIT;
    remedy.name = keep_text(lua, offer, "name", kept);
    remedy.unit = keep_text(lua, offer, "unit", kept);
    if (bf_push_field(lua, offer, "cost", LUA_TNUMBER)) remedy.cost = lua_tonumber(lua, -1);
    if (bf_push_field(lua, offer, "levels", LUA_TNUMBER)) remedy.levels = read_levels(lua);
    if (bf_push_field(lua, offer, "flags", LUA_TTABLE)) remedy.flags = read_flags(lua);
    if (bf_push_field(lua, offer, "apply", LUA_TFUNCTION)) remedy.apply = apply;
    remedy.user = applier;
    lua_rawseti(lua, kept, applier->place + 1);
    lua_settop(lua, offer - 1);
    return remedy;
}

void bf_read_offers(lua_State *lua, int index, bf_object *object, bf_offer_list *offers) {
    *offers = (bf_offer_list){0};
    lua_newtable(lua);
    int kept = lua_gettop(lua);
    lua_Integer count = bf_push_field(lua, index, "offers", LUA_TTABLE) ? count_items(lua) : 0;
    if (count < 0 || count > BF_MAX_REMEDIES)
        luaL_error(lua, "offers must be a list of at most %d, as in { { name = \"recompute\" } }",
                   BF_MAX_REMEDIES);
    for (int i = 0; i < count; i++) {
        object->appliers[i] = (bf_applier){object, i};
        lua_rawgeti(lua, kept + 1, i + 1);
        offers->items[i] = read_offer(lua, kept, &object->appliers[i]);
        offers->pointers[i] = &offers->items[i];
    }
    lua_settop(lua, kept);
    lua_setiuservalue(lua, 1, BF_KEPT_OFFERS);
}

/* A slip must not pass for a remedy that is off. */
static const char *read_name(lua_State *lua, const bf_host *host) {
    const char *name = bf_read_text(lua, 2, "the name of a remedy");
    bf_error error = BF_ERROR_INIT;
    int place;
    if (bf_offers_look_up(&host->machine.offers, name, &place, &error) != BF_OK)
        luaL_error(lua, "%s", error.message);
    return name;
}

int bf_method_remedy_level(lua_State *lua) {
    const bf_host *host = bf_object_open(lua)->host;
    lua_pushinteger(lua, bf_own_remedies_level(&host->machine, read_name(lua, host)));
    return 1;
}

int bf_method_fail_remedy(lua_State *lua) {
    bf_object *object = bf_object_open(lua);
    const char *name = read_name(lua, object->host);
    const char *reason = lua_isnoneornil(lua, 3) ? "" : bf_read_text(lua, 3, "the reason");
    const bf_machine *machine = &object->host->machine;
    bool is_attempting = machine->action == BF_RUN_SLICE || machine->action == BF_UPDATE;
    if (!is_attempting || !bf_own_remedies_fail(&object->remedies, machine, name))
        return luaL_error(lua, "the remedy '%s' is not in force in a running slice or update",
                          name);
    snprintf(object->remedy_failure, sizeof object->remedy_failure, "%s", reason);
    lua_pushliteral(lua, "out_of_memory");
    return 1;
}
