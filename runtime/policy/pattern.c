/* Backtracking tries, at worst, every path through the pattern from every start. The paths are
 * counted item by item over the real subject, in time that is linear in each. */
#include "pattern.h"

#include <string.h>

#include <lauxlib.h>

#include "sandbox.h"

enum { BYTE_VALUES = 256 };

/* Steps over an escape, a set or a byte. */
static const char *skip_class(const char *item, const char *end) {
    if (*item == '%') return item + 1 < end ? item + 2 : end;
    if (*item++ != '[') return item;
    if (item < end && *item == '^') item++;
    while (item < end) {
        item += *item == '%' && item + 1 < end ? 2 : 1;
        if (item < end && *item == ']') return item + 1;
    }
    return end;
}

/* Lua tells which bytes a class holds, by deleting them from a string of all. */
static void list_members(lua_State *lua, lua_CFunction gsub, const char *item, size_t length,
                         bool members[BYTE_VALUES]) {
    bool is_literal = *item != '%' && *item != '[' && *item != '.';
    memset(members, !is_literal, BYTE_VALUES);
    members[(unsigned char)*item] = true;
    if (is_literal || *item == '.') return;
    unsigned char all[BYTE_VALUES];
    for (int i = 0; i < BYTE_VALUES; i++) all[i] = (unsigned char)i;
    bf_sandbox_charge(lua, (double)length * BYTE_VALUES);
    lua_pushcfunction(lua, gsub);
    lua_pushlstring(lua, (const char *)all, sizeof all);
    lua_pushlstring(lua, item, length);
    lua_pushliteral(lua, "");
    lua_call(lua, 3, 1);
    size_t count;
    const char *others = lua_tolstring(lua, -1, &count);
    while (count > 0) members[(unsigned char)others[--count]] = false;
    lua_pop(lua, 1);
}

/* Gives the item's end. What matches no byte is an empty class that may be skipped, and what this
 * does not follow, a balance or a back reference, counts as any run of bytes. */
static const char *read_item(lua_State *lua, lua_CFunction gsub, const char *item, const char *end,
                             bool is_first, bool members[BYTE_VALUES], char *repetition) {
    const char *next = skip_class(item, end);
    int escaped = *item == '%' ? item[1] : '\0';
    bool is_any_run = escaped == 'b' || (escaped >= '0' && escaped <= '9');
    memset(members, is_any_run, BYTE_VALUES);
    *repetition = '*';
    if (escaped == 'b') return end - next >= 2 ? next + 2 : end;
    if (escaped == 'f') return next < end ? skip_class(next, end) : end;
    if (is_any_run || *item == '(' || *item == ')') return next;
    list_members(lua, gsub, item, (size_t)(next - item), members);
    /* An anchor, except in gmatch. There it may be repeated, which makes it anything at all. */
    if (is_first && *item == '^') {
        if (next == end || !strchr("*+-?", *next)) return next;
        memset(members, true, BYTE_VALUES);
        return next + 1;
    }
    *repetition = '\0';
    if (next < end && *next != '\0' && strchr("*+-?", *next)) *repetition = *next++;
    return next;
}

/* paths[i] is the number of ways to stand after i bytes. Gives their sum after one more item. */
static double advance(double *paths, const char *subject, size_t length, const bool *members,
                      char repetition) {
    bool may_skip = repetition == '*' || repetition == '-' || repetition == '?';
    bool may_repeat = repetition == '*' || repetition == '-' || repetition == '+';
    double taken = 0;
    double sum = 0;
    for (size_t i = 0; i <= length; i++) {
        double before = paths[i];
        sum += paths[i] = taken + (may_skip ? before : 0);
        bool is_member = i < length && members[(unsigned char)subject[i]];
        taken = is_member ? before + (may_repeat ? taken : 0) : 0;
    }
    return sum;
}

double bf_pattern_cost(lua_State *lua, lua_CFunction gsub) {
    size_t length;
    size_t pattern_length;
    const char *subject = luaL_checklstring(lua, 1, &length);
    const char *item = luaL_checklstring(lua, 2, &pattern_length);
    const char *end = item + pattern_length;
    bf_sandbox_charge(lua, (double)(length + 1) * (double)(pattern_length + 1));
    double *paths = lua_newuserdatauv(lua, (length + 1) * sizeof *paths, 0);
    for (size_t i = 0; i <= length; i++) paths[i] = 1;
    double standing = (double)length + 1;
    double cost = 0;
    for (bool is_first = true; item < end; is_first = false) {
        bool members[BYTE_VALUES];
        char repetition;
        const char *next = read_item(lua, gsub, item, end, is_first, members, &repetition);
        double before = standing;
        standing = advance(paths, subject, length, members, repetition);
        cost += (before + standing) * (double)(next - item);
        item = next;
    }
    lua_pop(lua, 1);
    return cost;
}
