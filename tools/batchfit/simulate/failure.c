#include "failure.h"

#include <inttypes.h>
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

phrase explain_failure(simulator *host) {
    const bf_hook_failure *failure = &host->policy->failure;
    phrase reason = phrase_of("%s", failure->reason);
    definition hook = {.reference = host->policy->hooks[failure->hook]};
    bf_sandbox_run(&host->policy->sandbox, find_definition, &hook);
    const char *message = reason.text;
    long line = take_line_number(&message, &hook.found);
    const char *path = host->options.policy;
    phrase place = line > 0 ? phrase_of("%s:%ld", path, line) : phrase_of("%s", path);
    return phrase_of("%s: %s failed in step %" PRId64 ": %.300s", place.text,
                     bf_hook_names[failure->hook], failure->step, message);
}
