#include "failure.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int reference;
    lua_Debug found;
} definition;

static int find_definition(lua_State *lua) {
    definition *hook = lua_touserdata(lua, 1);
    lua_rawgeti(lua, LUA_REGISTRYINDEX, hook->reference);
    lua_getinfo(lua, ">S", &hook->found);
    return 0;
}

/* Steps over "file:line: ", and gives that line. Without one it gives the hook's first. */
static long take_line_number(const char **text, const lua_Debug *hook) {
    size_t length = strlen(hook->short_src);
    if (strncmp(*text, hook->short_src, length) != 0 || (*text)[length] != ':')
        return hook->linedefined;
    char *end;
    long line = strtol(*text + length + 1, &end, 10);
    *text = end + strspn(end, ": ");
    return line;
}

/* The warning reads "<hook> failed in step <n> (<Lua's message>); the built-in policy ...". */
phrase explain_failure(simulator *host) {
    const char *warning = host->failure.text;
    const char *opening = strchr(warning, '(');
    const char *closing = strrchr(warning, ')');
    definition hook = {0};
    for (int i = 0; i < BF_HOOK_COUNT; i++)
        if (strncmp(warning, bf_hook_names[i], strlen(bf_hook_names[i])) == 0)
            hook.reference = host->policy->hooks[i];
    const char *path = host->options.policy;
    if (!opening || !closing || !hook.reference) return phrase_of("%s: %s", path, warning);
    bf_sandbox_run(&host->policy->sandbox, find_definition, &hook);
    const char *message = opening + 1;
    long line = take_line_number(&message, &hook.found);
    phrase place = line > 0 ? phrase_of("%s:%ld", path, line) : phrase_of("%s", path);
    return phrase_of("%s: %.*s: %.*s", place.text, (int)(opening - 1 - warning), warning,
                     (int)(closing - message), message);
}
