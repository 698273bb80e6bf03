/* The part of Lua's standard library that a policy sees. */
#ifndef BF_POLICY_LIBRARY_H
#define BF_POLICY_LIBRARY_H

#include <lua.h>

/* May raise a Lua error. */
void bf_library_open(lua_State *lua);

#endif
