/* What a program that embeds Lua can do, and plain Lua cannot: threads and forks. */
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lauxlib.h>

static void *call(void *lua) {
    lua_pushboolean(lua, lua_pcall(lua, lua_gettop(lua) - 1, 1, 0) == LUA_OK);
    return NULL;
}

/* As pcall, but on another thread, which this one waits for. */
static int on_thread(lua_State *lua) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, call, lua) != 0) return luaL_error(lua, "no thread");
    pthread_join(thread, NULL);
    lua_insert(lua, -2);
    return 2;
}

/* Gives true in the child. The parent gets false, once the child has exited with success. */
static int fork_and_wait(lua_State *lua) {
    fflush(NULL);
    pid_t child = fork();
    int status = 0;
    if (child != 0 && (child < 0 || waitpid(child, &status, 0) != child || status != 0))
        return luaL_error(lua, "the child failed");
    lua_pushboolean(lua, child == 0);
    return 1;
}

int luaopen_elsewhere(lua_State *lua) {
    static const luaL_Reg functions[] = {
        {"on_thread", on_thread}, {"fork", fork_and_wait}, {NULL, NULL}};
    luaL_newlib(lua, functions);
    return 1;
}
