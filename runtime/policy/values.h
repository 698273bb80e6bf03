/* Lua's values, to and from the library's, for policies and the Lua module alike. Each function may
 * raise a Lua error. */
#ifndef BF_POLICY_VALUES_H
#define BF_POLICY_VALUES_H

#include <lua.h>

#include <batchfit/step.h>

#include "core/options.h"
#include "core/remedies.h"

/* Each sets a field of the table on top of the stack. */
void bf_set_integer(lua_State *lua, const char *field, int64_t value);
void bf_set_number(lua_State *lua, const char *field, double value);
void bf_set_text(lua_State *lua, const char *field, const char *value);
void bf_set_boolean(lua_State *lua, const char *field, bool value);

/* The field `exact`: true, false, or nil for unchecked. */
void bf_set_exactness(lua_State *lua, bf_exactness exactness);

/* A list of the names in force, which also gives each one's level: { "recompute", recompute = 12 }.
 */
void bf_set_remedies(lua_State *lua, const char *field, const bf_remedy_names *names,
                     bf_remedy_set remedies);

/* Makes such a list of the empty table on top of the stack. */
void bf_add_remedies(lua_State *lua, const bf_remedy_names *names, bf_remedy_set remedies);

/* Reads such a table at `index`. A name without a level stands for the highest. Sets
 * *is_lacking if it asks for one of batchfit's own that the program does not have. */
bf_remedy_set bf_read_remedies(lua_State *lua, int index, const bf_offers *offers,
                               bool *is_lacking);

/* Pushes a table of the counts. */
void bf_push_stats(lua_State *lua, const bf_stats *stats);

/* The string at `index`. Refuses any other type, and a zero byte, at which C would cut it short. */
const char *bf_read_text(lua_State *lua, int index, const char *name);

/* Sets the option numbered `option` to the value at `index`, whose Lua type must suit it. */
void bf_take_option(lua_State *lua, int index, size_t option, bf_options *options,
                    bf_source source);

#endif
