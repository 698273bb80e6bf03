/* A Lua program's own remedies: its offers, their `apply` functions, and two methods. */
#ifndef BF_LUA_REMEDIES_H
#define BF_LUA_REMEDIES_H

#include "call.h"

typedef struct bf_offer_list {
    bf_remedy items[BF_MAX_REMEDIES];
    const bf_remedy *pointers[BF_MAX_REMEDIES + 1]; /* for bf_config */
} bf_offer_list;

/* Reads `offers` from the table at `index`. The object at index 1 keeps their texts and functions
 * alive. Raises an error for a wrong shape or type, and leaves the values for the host to check. */
void bf_read_offers(lua_State *lua, int index, bf_object *object, bf_offer_list *offers);

int bf_method_remedy_level(lua_State *lua);
int bf_method_fail_remedy(lua_State *lua);

#endif
