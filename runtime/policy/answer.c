#include "answer.h"

#include <stdio.h>

#include <lauxlib.h>

#include "values.h"

const char *bf_objection_text(bf_objection objection) {
    static const char *const texts[BF_OBJECTION_COUNT] = {
        [BF_OBJECTION_AFTER_COMMIT] =
            "returned a value that is ignored: its only answer is \"stop\"",
        [BF_OBJECTION_MORE_VALUES] =
            "returned more values than its answer takes, and the rest is ignored",
        [BF_OBJECTION_NOT_OFFERED] =
            "asked for a remedy or a level that is not in step.offered, and gets only what is",
        [BF_OBJECTION_KEPT_WHOLE] =
            "asked for slices, but the batch stays whole, as exact=require or the program demands",
        [BF_OBJECTION_BELOW_RULES] =
            "asked for a smaller slice than min_slice, slice_multiple or the model allows",
        [BF_OBJECTION_ABOVE_RULES] = "asked for a larger slice than max_slice allows",
        [BF_OBJECTION_TOO_LARGE] = "asked for a slice that has been too large, and gets less",
        [BF_OBJECTION_TOO_MANY_SIZES] =
            "chose too many sizes in one step, so the built-in choice applies",
        [BF_OBJECTION_TOO_MANY_REPEATS] =
            "kept asking for no less than what failed, so the built-in choice applies",
        [BF_OBJECTION_LOCKSTEP] =
            "chose an attempt, but ranks in lockstep all make the one that suits every rank",
        [BF_OBJECTION_WAIT_IS_SPENT] =
            "answered \"wait\" after max_wait_seconds was spent, so the built-in choice applies",
        [BF_OBJECTION_WAIT_IS_USELESS] =
            "answered \"wait\" to an error that no wait cures, so the built-in choice applies",
        [BF_OBJECTION_SKIPS_ARE_SPENT] =
            "answered \"skip\" after max_skips skips in a row, so the step gives up",
        [BF_OBJECTION_ONLY_SUSPECTED] =
            "would skip or stop for what may be no memory fault, so the step ends with that error",
        [BF_OBJECTION_RANK_IS_APART] =
            "would stop a step that this rank runs alone, so the next that all ranks share stops",
        [BF_OBJECTION_MUST_FINISH] =
            "would stop an evaluation that must run to its end, so the next training step stops",
        [BF_OBJECTION_BATCHES_HAVE_RUN] =
            "would skip an update whose batches have run, so it is made; see step.only_updates"};
    return texts[objection];
}

/* A fraction is rounded down. The state machine brings any size within the rules. */
static bool read_size(lua_State *lua, bf_move *move) {
    double size = lua_tonumber(lua, -1);
    if (lua_type(lua, -1) != LUA_TNUMBER || !(size >= 0)) return false;
    move->slice = size < BF_MAX_SAMPLES ? (int64_t)size : BF_MAX_SAMPLES;
    return true;
}

static void read_remedies(lua_State *lua, const bf_batch *batch, bf_answer *answer) {
    bool is_lacking = false;
    answer->move.remedies = bf_read_remedies(lua, -1, batch->offers, &is_lacking);
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        int level = answer->move.remedies.levels[i];
        is_lacking |= (level == BF_MAX_REMEDY_LEVELS ? 1 : level) > batch->available.levels[i];
    }
    if (is_lacking) answer->objections |= 1U << BF_OBJECTION_NOT_OFFERED;
}

static bool read_table(lua_State *lua, const bf_batch *batch, bf_answer *answer) {
    if (!lua_istable(lua, -1)) return false;
    bool has_field = false;
    for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1)) {
        has_field = true;
        const char *key = lua_type(lua, -2) == LUA_TSTRING ? lua_tostring(lua, -2) : "";
        if (bf_text_matches(key, "remedies"))
            read_remedies(lua, batch, answer);
        else if (!bf_text_matches(key, "slice"))
            luaL_error(lua,
                       "its table has '%s', but may hold only slice and remedies, as in { slice = "
                       "8, remedies = { \"recompute\" } }",
                       luaL_tolstring(lua, -2, NULL));
        else if (!read_size(lua, &answer->move))
            luaL_error(lua, "slice must be a size, not '%s'", luaL_tolstring(lua, -1, NULL));
    }
    return has_field;
}

static bool read_word(lua_State *lua, bf_hook hook, bf_move *move) {
    static const bf_move_kind first_words[BF_HOOK_COUNT] = {[BF_HOOK_PLAN] = BF_MOVE_SKIP,
                                                            [BF_HOOK_ON_OOM] = BF_MOVE_WAIT,
                                                            [BF_HOOK_ON_COMMIT] = BF_MOVE_STOP};
    if (lua_type(lua, -1) != LUA_TSTRING) return false;
    for (int kind = (int)first_words[hook]; kind <= BF_MOVE_STOP; kind++) {
        if (!bf_text_matches(lua_tostring(lua, -1), bf_move_names[kind])) continue;
        *move = (bf_move){.kind = (bf_move_kind)kind};
        return true;
    }
    return false;
}

/* The value is on top of the stack. */
static void read_move(lua_State *lua, const bf_question *asked, bf_answer *answer) {
    if (read_word(lua, asked->hook, &answer->move)) return;
    if (asked->hook == BF_HOOK_ON_COMMIT) {
        answer->objections |= 1U << BF_OBJECTION_AFTER_COMMIT;
        return;
    }
    /* What the answer leaves out stays as suggested, or else as it was. */
    answer->move =
        asked->suggested.kind == BF_MOVE_TRY ? asked->suggested : bf_step_attempt(asked->step);
    if (read_size(lua, &answer->move) || read_table(lua, &asked->step->batch, answer)) return;
    luaL_error(lua,
               "it must return a size, %s\"skip\", \"give_up\", \"stop\" or nil, or a table of "
               "slice and remedies, not '%s'",
               asked->hook == BF_HOOK_ON_OOM ? "\"wait\", " : "", luaL_tolstring(lua, -1, NULL));
}

void bf_answer_read(lua_State *lua, int first, const bf_question *asked, bf_answer *answer) {
    int last = lua_gettop(lua);
    if (first > last) return;
    luaL_checkstack(lua, LUA_MINSTACK, NULL);
    lua_pushvalue(lua, first);
    /* `return condition and 32` gives false for "no opinion". */
    if (lua_toboolean(lua, -1)) read_move(lua, asked, answer);
    if (answer->objections & 1U << BF_OBJECTION_AFTER_COMMIT) return;
    int next = first + 1;
    /* `return condition and "stop", "why"` gives its reason either way. */
    bool takes_reason = answer->move.kind == BF_MOVE_NONE || answer->move.kind >= BF_MOVE_SKIP;
    if (takes_reason && next <= last && lua_type(lua, next) == LUA_TSTRING)
        snprintf(answer->reason, sizeof answer->reason, "%s", lua_tostring(lua, next++));
    for (; next <= last; next++)
        if (lua_toboolean(lua, next)) answer->objections |= 1U << BF_OBJECTION_MORE_VALUES;
}
