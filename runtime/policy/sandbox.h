/* A Lua state with caps on memory and work. */
#ifndef BF_POLICY_SANDBOX_H
#define BF_POLICY_SANDBOX_H

#include <lua.h>

#include <batchfit/tuner.h>

#include "arena.h"

enum { BF_MAX_STRING_BYTES = 64 << 10 };

/* Where a script's prints and failures go. */
typedef struct bf_policy_output {
    void (*write)(void *context, bf_log_level level, const char *text);
    void *context;
} bf_policy_output;

/* It must not move while it is open. */
typedef struct bf_sandbox {
    lua_State *lua;
    bf_arena arena;
    bf_policy_output output;
    double work_left; /* in instructions; below 0 the script is stopped */
    double stops_at;  /* in processor seconds; 0 until this call first reads the clock */
    int prints_left;
} bf_sandbox;

/* False if there is no memory for it. Closing it is safe either way. */
bool bf_sandbox_open(bf_sandbox *sandbox, bf_policy_output output);
void bf_sandbox_close(bf_sandbox *sandbox);

/* Runs `function` in protected mode with a fresh budget, and `context` as its argument. All use of
 * the Lua state goes through here, since an unprotected error would end the process.
 * Returns NULL, or the error's text, which lasts until the next call. */
const char *bf_sandbox_run(bf_sandbox *sandbox, lua_CFunction function, void *context);

bf_sandbox *bf_sandbox_of(lua_State *lua);

/* Takes from the budget, and raises a Lua error if it is spent. */
void bf_sandbox_charge(lua_State *lua, double work);

#endif
