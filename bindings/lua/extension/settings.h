/* What a tuner is created with: options and services. Each function may raise a Lua error. */
#ifndef BF_LUA_SETTINGS_H
#define BF_LUA_SETTINGS_H

#include "call.h"

/* Checks the value at `index` by its Lua type, as in a policy, and puts it into `options`. Gives
 * the text that sets it in a tuner, which is in `number`, the options or the option table. */
const char *bf_read_option(lua_State *lua, const char *name, int index, bf_options *options,
                           char number[BF_NUMBER_BYTES]);

/* Hands the services of the table at `index` to the object at index 1, and lists its options for
 * bf_config. The texts are left on the stack. */
void bf_read_settings(lua_State *lua, int index, bf_object *object,
                      const char *texts[BF_OPTION_COUNT + 1]);

#endif
