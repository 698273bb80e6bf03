/* A bound on the work of matching a Lua pattern, which Lua itself does not count. */
#ifndef BF_POLICY_PATTERN_H
#define BF_POLICY_PATTERN_H

#include <lua.h>

/* The subject and the pattern are the first two arguments. `gsub` is Lua's own, uncharged. */
double bf_pattern_cost(lua_State *lua, lua_CFunction gsub);

#endif
