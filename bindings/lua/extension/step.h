/* tuner:step and tuner:map: checks the job, runs it, and makes the result. */
#ifndef BF_LUA_STEP_H
#define BF_LUA_STEP_H

#include <lua.h>

int bf_method_step(lua_State *lua);
int bf_method_map(lua_State *lua);

#endif
