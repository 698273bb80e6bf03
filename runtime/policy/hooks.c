#include <inttypes.h>
#include <stdio.h>

#include "policy.h"

typedef struct {
    bf_policy *policy;
    bf_question asked;
} hook_call;

static int run_hook(lua_State *lua) {
    hook_call *call = lua_touserdata(lua, 1);
    lua_rawgeti(lua, LUA_REGISTRYINDEX, call->policy->hooks[call->asked.hook]);
    bf_question_push(lua, &call->asked);
    lua_call(lua, 1, LUA_MULTRET);
    bf_answer_read(lua, 2, &call->asked, &call->policy->answer);
    return 0;
}

static void warn(const bf_policy *policy, const char *text) {
    policy->sandbox.output.write(policy->sandbox.output.context, BF_LOG_WARNING, text);
}

static void on_objection(void *context, const bf_step_state *step, bf_objection objection) {
    bf_policy *policy = context;
    uint32_t *reported = &policy->objections[policy->latest_hook];
    if (*reported & 1U << objection) return;
    *reported |= 1U << objection;
    char warning[BF_MESSAGE_BYTES];
    snprintf(warning, sizeof warning, "in %s step %" PRId64 ", %s %s (reported only once)",
             step->job->name, step->index, bf_hook_names[policy->latest_hook],
             bf_objection_text(objection));
    warn(policy, warning);
}

static void fail(bf_policy *policy, const bf_step_state *step, const char *reason) {
    policy->failure = (bf_hook_failure){policy->latest_hook, step->index, reason};
    char warning[BF_MESSAGE_BYTES];
    snprintf(warning, sizeof warning,
             "%s failed in step %" PRId64 " (%.300s); the built-in policy takes over",
             bf_hook_names[policy->latest_hook], step->index, reason);
    warn(policy, warning);
}

static bf_move ask(bf_policy *policy, bf_hook hook, const bf_step_state *step, bf_move suggested) {
    static const bf_move no_opinion = {.kind = BF_MOVE_NONE};
    if (policy->failure.reason) return no_opinion;
    policy->latest_hook = hook;
    policy->answer = (bf_answer){.move = no_opinion};
    hook_call call = {policy, {hook, step, suggested, policy->machine, policy->clock}};
    const char *failure = bf_sandbox_run(&policy->sandbox, run_hook, &call);
    if (failure) {
        fail(policy, step, failure);
        return no_opinion;
    }
    for (int i = 0; policy->answer.objections >> i != 0; i++)
        if (policy->answer.objections >> i & 1) on_objection(policy, step, (bf_objection)i);
    return policy->answer.move;
}

static bf_move plan(void *policy, const bf_step_state *step, bf_move suggested) {
    return ask(policy, BF_HOOK_PLAN, step, suggested);
}

static bf_move on_oom(void *policy, const bf_step_state *step, bf_move suggested) {
    return ask(policy, BF_HOOK_ON_OOM, step, suggested);
}

static bf_move on_commit(void *policy, const bf_step_state *step, bf_move committed) {
    return ask(policy, BF_HOOK_ON_COMMIT, step, committed);
}

void bf_policy_advise(bf_policy *policy, bf_machine *machine, const bf_clock *clock) {
    machine->adviser = (bf_adviser){0};
    if (!policy) return;
    policy->machine = machine;
    policy->clock = clock;
    machine->adviser = (bf_adviser){policy,
                                    policy->hooks[BF_HOOK_PLAN] ? plan : NULL,
                                    policy->hooks[BF_HOOK_ON_OOM] ? on_oom : NULL,
                                    policy->hooks[BF_HOOK_ON_COMMIT] ? on_commit : NULL,
                                    on_objection,
                                    policy->answer.reason};
}
