#include "step.h"

#include "actions.h"
#include "core/status.h"
#include "host/reload.h"
#include "values.h"

static int64_t read_integer(lua_State *lua, const char *field) {
    int is_integer = true;
    int64_t value = 0;
    if (bf_push_field(lua, BF_AT_JOB, field, LUA_TNUMBER))
        value = lua_tointegerx(lua, -1, &is_integer);
    if (!is_integer)
        luaL_error(lua, "%s must be a whole number, not %s", field, lua_tostring(lua, -1));
    lua_pop(lua, 1);
    return value;
}

/* Fills the stack from BF_AT_NAME. */
static bf_request read_request(lua_State *lua, bool evaluates) {
    bf_request request = {.name = evaluates ? "eval" : "train", .evaluates = evaluates};
    if (bf_push_field(lua, BF_AT_JOB, "name", LUA_TSTRING))
        request.name = bf_read_text(lua, BF_AT_NAME, "name");
    request.samples = read_integer(lua, "samples");
    request.size = read_integer(lua, "size");
    if (bf_push_field(lua, BF_AT_JOB, "samples_meet", LUA_TBOOLEAN))
        request.verdict.slicing = lua_toboolean(lua, -1) ? BF_SLICING_INEXACT : BF_SLICING_EXACT;
    lua_pop(lua, 1);
    bf_error error = BF_ERROR_INIT;
    if (bf_request_check(&request, "", &error) != BF_OK) luaL_error(lua, "%s", error.message);
    return request;
}

/* Fills the stack from BF_AT_RUN_SLICE. */
static void read_callbacks(lua_State *lua, bf_run *run) {
    if (!bf_push_field(lua, BF_AT_JOB, "run_slice", LUA_TFUNCTION))
        luaL_error(lua, "a job needs a run_slice function");
    bf_push_field(lua, BF_AT_JOB, "update", LUA_TFUNCTION);
    bool rolls_back = bf_push_field(lua, BF_AT_JOB, "roll_back", LUA_TFUNCTION);
    bf_push_field(lua, BF_AT_JOB, "give_up", LUA_TFUNCTION);
    bf_push_field(lua, BF_AT_JOB, "undoes_update", LUA_TBOOLEAN);
    run->undoes_update = lua_toboolean(lua, -1);
    lua_pop(lua, 1);
    if (run->undoes_update && !rolls_back) luaL_error(lua, "undoes_update needs a roll_back");
}

/* Leaves a copy on the stack, or nil. */
static void read_sizes(lua_State *lua, bf_request *request) {
    if (!bf_push_field(lua, BF_AT_JOB, "sizes", LUA_TTABLE)) return;
    if ((int64_t)lua_rawlen(lua, -1) != request->samples)
        luaL_error(lua, "sizes must list one size for each sample");
    int64_t *sizes = lua_newuserdatauv(lua, (size_t)request->samples * sizeof *sizes, 0);
    for (int64_t i = 0; i < request->samples; i++) {
        int is_integer = lua_rawgeti(lua, -2, i + 1) == LUA_TNUMBER;
        if (is_integer) sizes[i] = lua_tointegerx(lua, -1, &is_integer);
        if (!is_integer) luaL_error(lua, "sizes[%I] must be a whole number", (lua_Integer)i + 1);
        lua_pop(lua, 1);
    }
    lua_remove(lua, -2);
    bf_error error = BF_ERROR_INIT;
    if (bf_request_take_sizes(request, sizes, "", &error) != BF_OK)
        luaL_error(lua, "%s", error.message);
}

static void fill_result(lua_State *lua, const bf_step_state *step) {
    bf_set_text(lua, "status", bf_status_name(step->status));
    bf_set_integer(lua, "slices", step->slices_done);
    bf_set_integer(lua, "slice", step->largest_done);
    bf_set_integer(lua, "samples_done", step->first);
    bf_set_integer(lua, "attempts", step->attempts);
    bf_set_number(lua, "waited_seconds", step->waited_seconds);
    bf_set_exactness(lua, bf_step_kept_exactness(step));
}

/* With its fields in place, and room for every remedy, the result of a committed step cannot fail
 * for lack of memory. The names take none, since the object keeps them. */
static void push_result(lua_State *lua, int remedies) {
    lua_createtable(lua, 0, 9);
    fill_result(lua, &(bf_step_state){.status = BF_OK, .slices_done = 1});
    lua_createtable(lua, remedies, remedies);
    lua_setfield(lua, -2, "remedies");
}

static int run_job(lua_State *lua, bool evaluates) {
    static const char *const fields[] = {"samples",      "size",      "name",    "run_slice",
                                         "update",       "roll_back", "give_up", "undoes_update",
                                         "samples_meet", "sizes",     NULL};
    const bf_remedy_names names = bf_object_idle(lua)->host->machine.offers.names;
    luaL_checktype(lua, BF_AT_JOB, LUA_TTABLE);
    lua_settop(lua, BF_AT_JOB);
    bf_check_keys(lua, BF_AT_JOB, fields, "a job");
    bf_run run = {0};
    bf_request request = read_request(lua, evaluates);
    read_callbacks(lua, &run);
    read_sizes(lua, &request);
    push_result(lua, names.count);

    /* Checked again, since a metamethod or a finalizer may have closed the tuner by now. */
    bf_object *object = bf_object_idle(lua);
    run.host = object->host;
    run.step = &run.host->machine.step;
    request.levels = run.host->machine.offers.levels;
    bf_call_begin(&run.call, lua, object);
    if (bf_reload_is_on(run.host)) bf_reload_if_changed(run.host);
    bf_carry_out_step(&run, bf_host_begin(run.host, &request));
    if (run.step->status != BF_OK)
        bf_host_report_failure(run.host, run.message, sizeof run.message);
    bf_step_state ended = *run.step; /* for the same reason */
    bf_call_end(&run.call);
    if (bf_claim_is_inherited(&object->claim)) bf_refuse_obstacle(lua, BF_FORKED);

    fill_result(lua, &ended);
    lua_getfield(lua, -1, "remedies");
    bf_add_remedies(lua, &names, ended.batch.remedies);
    lua_pop(lua, 1);
    if (ended.status != BF_OK) bf_set_text(lua, "message", run.message);
    return 1;
}

int bf_method_step(lua_State *lua) {
    return run_job(lua, false);
}

int bf_method_map(lua_State *lua) {
    return run_job(lua, true);
}
