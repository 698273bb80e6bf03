/* The tables and answers that a Lua program gives. Each function may raise a Lua error. */
#ifndef BF_LUA_VALUES_H
#define BF_LUA_VALUES_H

#include <lauxlib.h>

#include "policy/values.h"

/* What a callback means by its two results, which are on top of the stack. */
bf_status bf_read_answer(lua_State *lua, const char *callback);

/* Refuses a key of the table at `index` that is not among `names`, which end with NULL. */
void bf_check_keys(lua_State *lua, int index, const char *const *names, const char *owner);

/* Pushes a field of the table at `index`, which must be nil or of `type`. False for nil. */
bool bf_push_field(lua_State *lua, int index, const char *field, int type);

#endif
