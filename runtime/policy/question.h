/* What a hook is asked: its table `step`. */
#ifndef BF_POLICY_QUESTION_H
#define BF_POLICY_QUESTION_H

#include <lua.h>

#include "clock.h"
#include "core/machine.h"

typedef enum bf_hook { BF_HOOK_PLAN, BF_HOOK_ON_OOM, BF_HOOK_ON_COMMIT, BF_HOOK_COUNT } bf_hook;

extern const char *const bf_hook_names[BF_HOOK_COUNT];

typedef struct bf_question {
    bf_hook hook;
    const bf_step_state *step;
    bf_move suggested;
    const bf_machine *machine;
    const bf_clock *clock;
} bf_question;

/* May raise a Lua error. */
void bf_question_push(lua_State *lua, const bf_question *asked);

#endif
