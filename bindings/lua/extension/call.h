/* One call from Lua into the library, and the calls back into Lua that it makes.
 *
 * Between bf_call_begin and bf_call_end nothing may raise a Lua error: whatever allocates or runs
 * the caller's code goes through bf_call_protected. The tuner's object is at index 1 throughout. */
#ifndef BF_LUA_CALL_H
#define BF_LUA_CALL_H

#include <lauxlib.h>

#include "claim/claim.h"
#include "host/host.h"
#include "host/own_remedies.h"

#define BF_TUNER_TYPE "batchfit.tuner"

/* The functions that a tuner is created with. Each is the user value of its number plus one. */
typedef enum bf_service {
    BF_SERVICE_ON_LOG,
    BF_SERVICE_MEASURE,
    BF_SERVICE_RECLAIM,
    BF_SERVICE_WAIT,
    BF_SERVICE_COUNT
} bf_service;

/* The last user value: a table of each offer's `apply`, by place from 1, and of their texts. */
enum { BF_KEPT_OFFERS = BF_SERVICE_COUNT + 1 };

typedef struct bf_call bf_call;
typedef struct bf_object bf_object;

/* Leads from a remedy's callback in C to its function in Lua. */
typedef struct bf_applier {
    bf_object *object;
    int place;
} bf_applier;

struct bf_object {
    bf_host *host; /* NULL once closed */
    bf_call *call; /* the one in progress, or NULL */
    bf_claim claim;
    bool has[BF_SERVICE_COUNT];
    bf_own_remedies remedies;
    bf_applier appliers[BF_MAX_REMEDIES];
    char remedy_failure[BF_MESSAGE_BYTES / 2]; /* the reason that came with remedies.failed */
};

struct bf_call {
    lua_State *lua;
    bf_object *object;
    int error_index; /* where a callback's error waits on the stack */
    bool has_error;
};

/* Each takes the object at index 1, and raises an error if it is closed, or is another thread's or
 * process's. The second also does inside one of its own calls. */
bf_object *bf_object_open(lua_State *lua);
bf_object *bf_object_idle(lua_State *lua);

/* Raises the error for an obstacle, if there is one. */
void bf_refuse_obstacle(lua_State *lua, bf_obstacle obstacle);

/* Takes the object's claim, or raises an error. */
void bf_call_begin(bf_call *call, lua_State *lua, bf_object *object);

/* The same, for a claim that has been taken. */
void bf_call_begin_claimed(bf_call *call, lua_State *lua, bf_object *object);

/* Releases the claim, and raises the error that was kept, if any. */
void bf_call_end(bf_call *call);

/* Calls `function` with `context` and the value on top of the stack, which it pops. Yields fail
 * like errors. The first error is kept, but a memory error only if `must_run`. Gives Lua's status.
 */
int bf_call_protected(bf_call *call, lua_CFunction function, void *context, bool must_run);

/* The same for a part of an attempt. Lua's own lack of memory is BF_OUT_OF_MEMORY, a fault like any
 * other. An error is BF_FAILED, and so is one that already waits: then nothing is called. */
bf_status bf_call_attempt(bf_call *call, lua_CFunction function, void *context);

/* As bf_call_protected, for a service, if the tuner has it. */
int bf_call_service(bf_call *call, bf_service service, lua_CFunction function, void *context);

/* The library's log function, for an object with on_log. */
void bf_call_log(void *object, bf_log_level level, const char *message);

#endif
