/* Lua's values, to and from the library's. Each function may raise a Lua error. */
#ifndef BF_LUA_VALUES_H
#define BF_LUA_VALUES_H

#include <batchfit/status.h>
#include <lauxlib.h>

void bf_push_status(lua_State *lua, bf_status status);

/* What a callback means by its two results, which are on top of the stack. */
bf_status bf_read_answer(lua_State *lua, const char *callback);

/* The string at `index`. Refuses any other type, and a zero byte, at which C would cut it short. */
const char *bf_read_text(lua_State *lua, int index, const char *name);

/* Refuses a key of the table at `index` that is not among `names`, which end with NULL. */
void bf_check_keys(lua_State *lua, int index, const char *const *names, const char *owner);

/* Pushes a field of the table at `index`, which must be nil or of `type`. False for nil. */
bool bf_push_field(lua_State *lua, int index, const char *field, int type);

/* Each sets a field of the table on top of the stack. */
void bf_set_integer(lua_State *lua, const char *field, int64_t value);
void bf_set_number(lua_State *lua, const char *field, double value);

#endif
