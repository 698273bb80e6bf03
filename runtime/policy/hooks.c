#include <inttypes.h>
#include <stdio.h>

#include <lauxlib.h>

#include "core/error.h"
#include "diagnosis/findings.h"
#include "policy.h"
#include "system/system.h"
#include "values.h"

const char *const bf_hook_names[BF_HOOK_COUNT] = {"plan", "on_oom", "on_commit"};

typedef struct {
    const bf_policy *policy;
    bf_hook hook;
    const bf_step_state *step;
    bf_move suggested;
    bf_move answer;
} hook_call;

static void set_known(lua_State *lua, const char *field, int64_t value) {
    if (value != BF_UNKNOWN) bf_set_integer(lua, field, value);
}

static void set_cause(lua_State *lua, const bf_step_state *step) {
    char detail[BF_MESSAGE_BYTES];
    bf_findings_describe(step, detail);
    bf_set_text(lua, "cause", bf_cause_name(step->diagnosis.cause));
    bf_set_text(lua, "cause_detail", detail);
    if (step->diagnosis.cause != BF_CAUSE_LEAK) return;
    bf_set_integer(lua, "leak_bytes_per_step", step->diagnosis.bytes_per_step);
    set_known(lua, "steps_left", step->diagnosis.steps_left);
}

static void set_remedies(lua_State *lua, const hook_call *call) {
    const bf_step_state *step = call->step;
    const bf_remedy_names *names = &step->batch.offers->names;
    bf_set_remedies(lua, "remedies", names, step->batch.remedies);
    bf_set_remedies(lua, "offered", names, step->batch.available);
    bf_set_remedies(lua, "suggested_remedies", names, call->suggested.remedies);
    if (call->hook == BF_HOOK_ON_OOM)
        bf_set_remedies(lua, "failed_remedies", names, step->fault.failed_remedies);
}

static void push_step(lua_State *lua, const hook_call *call) {
    const bf_step_state *step = call->step;
    lua_createtable(lua, 0, 24);
    bf_set_text(lua, "name", step->job->name);
    bf_set_integer(lua, "index", step->index);
    bf_set_integer(lua, "samples", step->request.samples);
    bf_set_integer(lua, "size", step->request.size);
    bf_set_integer(lua, "slice", step->plan.slice);
    bf_set_integer(lua, "attempt", step->attempts);
    if (call->suggested.kind == BF_MOVE_TRY)
        bf_set_integer(lua, "suggested", call->suggested.slice);
    else
        bf_set_text(lua, "suggested", bf_move_names[call->suggested.kind]);
    bf_set_number(lua, "waited_seconds", step->waited_seconds);
    set_known(lua, "free_bytes", step->reading.free_bytes);
    set_known(lua, "total_bytes", step->reading.total_bytes);
    set_remedies(lua, call);
    bf_set_exactness(lua, bf_step_slice_exactness(step));
    bf_set_boolean(lua, "probe",
                   call->hook == BF_HOOK_ON_OOM ? step->fault.was_probe
                                                : step->began_as_probe && step->attempts == 1);
    if (call->hook == BF_HOOK_PLAN) return;
    bf_set_number(lua, "seconds", bf_system_seconds() - call->policy->step_began_at);
    set_known(lua, "peak_bytes", step->reading.peak_bytes);
    if (step->faults > 0 || step->diagnosis.cause == BF_CAUSE_LEAK) set_cause(lua, step);
    if (call->hook != BF_HOOK_ON_OOM) return;
    bf_set_boolean(lua, "had_fit", step->fault.had_fit);
    bf_set_boolean(lua, "in_update", step->fault.in_update);
    bf_set_text(lua, "reclaim", bf_reclaim_names[step->reclaim]);
}

/* A fraction is rounded down. The state machine brings any size within the rules. */
static bool read_size(lua_State *lua, bf_move *answer) {
    double size = lua_tonumber(lua, -1);
    if (lua_type(lua, -1) != LUA_TNUMBER || !(size >= 0)) return false;
    answer->slice = size < BF_MAX_SAMPLES ? (int64_t)size : BF_MAX_SAMPLES;
    return true;
}

static bool read_table(lua_State *lua, const bf_offers *offers, bf_move *answer) {
    if (!lua_istable(lua, -1)) return false;
    bool has_field = false;
    for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1)) {
        has_field = true;
        const char *key = lua_type(lua, -2) == LUA_TSTRING ? lua_tostring(lua, -2) : "";
        if (bf_text_matches(key, "remedies"))
            answer->remedies = bf_read_remedies(lua, -1, offers);
        else if (!bf_text_matches(key, "slice"))
            luaL_error(lua,
                       "its table has '%s', but may hold only slice and remedies, as in { slice = "
                       "8, remedies = { \"recompute\" } }",
                       luaL_tolstring(lua, -2, NULL));
        else if (!read_size(lua, answer))
            luaL_error(lua, "slice must be a size, not '%s'", luaL_tolstring(lua, -1, NULL));
    }
    return has_field;
}

static bool read_word(lua_State *lua, bf_move *answer) {
    if (lua_type(lua, -1) != LUA_TSTRING) return false;
    for (answer->kind = BF_MOVE_WAIT; answer->kind <= BF_MOVE_GIVE_UP; answer->kind++)
        if (bf_text_matches(lua_tostring(lua, -1), bf_move_names[answer->kind])) return true;
    return false;
}

static int run_hook(lua_State *lua) {
    hook_call *call = lua_touserdata(lua, 1);
    lua_rawgeti(lua, LUA_REGISTRYINDEX, call->policy->hooks[call->hook]);
    push_step(lua, call);
    lua_call(lua, 1, 1);
    /* `return condition and 32` gives false for "no opinion". */
    if (call->hook == BF_HOOK_ON_COMMIT || !lua_toboolean(lua, -1)) return 0;
    bool takes_words = call->hook == BF_HOOK_ON_OOM;
    /* What the answer leaves out stays as suggested, or else as it was. */
    call->answer =
        call->suggested.kind == BF_MOVE_TRY ? call->suggested : bf_step_attempt(call->step);
    if (read_size(lua, &call->answer) || read_table(lua, call->step->batch.offers, &call->answer) ||
        (takes_words && read_word(lua, &call->answer)))
        return 0;
    return luaL_error(
        lua, "it must return a size%s or nil, or a table of slice and remedies, not '%s'",
        takes_words ? ", \"wait\", \"skip\", \"give_up\"" : "", luaL_tolstring(lua, -1, NULL));
}

static bf_move ask(bf_policy *policy, bf_hook hook, const bf_step_state *step, bf_move suggested) {
    static const bf_move no_opinion = {.kind = BF_MOVE_NONE};
    if (policy->failure.reason) return no_opinion;
    hook_call call = {policy, hook, step, suggested, no_opinion};
    const char *failure = bf_sandbox_run(&policy->sandbox, run_hook, &call);
    if (!failure) return call.answer;
    policy->failure = (bf_hook_failure){hook, step->index, failure};
    char warning[BF_MESSAGE_BYTES];
    snprintf(warning, sizeof warning,
             "%s failed in step %" PRId64 " (%.300s); the built-in policy takes over",
             bf_hook_names[hook], step->index, failure);
    policy->sandbox.output.write(policy->sandbox.output.context, BF_LOG_WARNING, warning);
    return no_opinion;
}

static bf_move plan(void *policy, const bf_step_state *step, bf_move suggested) {
    return ask(policy, BF_HOOK_PLAN, step, suggested);
}

static bf_move on_oom(void *policy, const bf_step_state *step, bf_move suggested) {
    return ask(policy, BF_HOOK_ON_OOM, step, suggested);
}

static void on_commit(void *policy, const bf_step_state *step) {
    ask(policy, BF_HOOK_ON_COMMIT, step, bf_step_attempt(step));
}

bf_adviser bf_policy_adviser(bf_policy *policy) {
    return (bf_adviser){policy, policy->hooks[BF_HOOK_PLAN] ? plan : NULL,
                        policy->hooks[BF_HOOK_ON_OOM] ? on_oom : NULL,
                        policy->hooks[BF_HOOK_ON_COMMIT] ? on_commit : NULL};
}

void bf_policy_begin_step(bf_policy *policy) {
    policy->step_began_at = bf_system_seconds();
}
