#include "actions.h"

#include "record/messages.h"
#include "services.h"
#include "values.h"

typedef struct {
    const bf_step_state *step;
    bool has_begun;
    bf_status status;
} attempt;

static bool has(const bf_run *run, int callback) {
    return !lua_isnil(run->call.lua, callback);
}

/* An error that waits ends the step here. */
static bf_status try_callback(bf_run *run, int callback, lua_CFunction function, attempt *tried) {
    if (!has(run, callback)) return run->call.has_error ? BF_FAILED : BF_OK;
    lua_pushvalue(run->call.lua, callback);
    bf_status status = bf_call_attempt(&run->call, function, tried);
    return status == BF_OK ? tried->status : status;
}

static int call_run_slice(lua_State *lua) {
    attempt *tried = lua_touserdata(lua, 1);
    const bf_step_state *step = tried->step;
    lua_createtable(lua, 0, 8);
    bf_set_integer(lua, "first", step->first + 1);
    bf_set_integer(lua, "last", step->first + step->count);
    bf_set_integer(lua, "count", step->count);
    bf_set_number(lua, "weight", (double)step->count / (double)step->request.samples);
    bf_set_integer(lua, "index", step->slices_done + 1);
    bf_set_integer(lua, "slices", bf_step_slices(step));
    bf_set_integer(lua, "attempt", step->attempts);
    bf_set_remedies(lua, "remedies", &step->batch.offers->names, step->batch.remedies);
    lua_call(lua, 1, 2);
    tried->status = bf_read_answer(lua, "run_slice");
    return 0;
}

static bf_status run_slice(bf_run *run) {
    bf_own_remedies *remedies = &run->call.object->remedies;
    bf_status status =
        run->step->slice_index == 0 ? bf_own_remedies_apply(remedies, &run->step->batch) : BF_OK;
    if (status != BF_OK) return status;
    return try_callback(run, BF_AT_RUN_SLICE, call_run_slice, &(attempt){.step = run->step});
}

static int call_update(lua_State *lua) {
    attempt *tried = lua_touserdata(lua, 1);
    tried->has_begun = true;
    lua_call(lua, 0, 2);
    tried->status = bf_read_answer(lua, "update");
    return 0;
}

static void update(bf_run *run, bf_outcome *outcome) {
    attempt tried = {.step = run->step};
    outcome->status = try_callback(run, BF_AT_UPDATE, call_update, &tried);
    outcome->undoable = run->undoes_update || !tried.has_begun;
}

static int call_roll_back(lua_State *lua) {
    lua_call(lua, 0, 0);
    return 0;
}

/* Its error replaces an earlier one, whose catcher would take the state for restored. */
static bf_status roll_back(bf_run *run) {
    if (!has(run, BF_AT_ROLL_BACK)) return BF_OK;
    bool had_error = run->call.has_error;
    run->call.has_error = false;
    lua_pushvalue(run->call.lua, BF_AT_ROLL_BACK);
    bool is_restored = bf_call_protected(&run->call, call_roll_back, NULL, true) == LUA_OK;
    run->call.has_error |= had_error;
    if (is_restored) return BF_OK;
    run->host->detail = "roll_back raised an error, so state was not restored";
    return BF_FAILED;
}

static void reclaim(bf_run *run, bf_outcome *outcome) {
    bf_host *host = run->host;
    bf_service_reclaim(&run->call, outcome);
    if (host->warned_of_no_rollback || run->step->request.evaluates || has(run, BF_AT_ROLL_BACK))
        return;
    host->warned_of_no_rollback = true;
    bf_log_write(&host->log, BF_LOG_WARNING,
                 "the job has no roll_back, so a retry adds to what the failed attempt left, "
                 "unless the first slice clears it");
}

static int call_give_up(lua_State *lua) {
    lua_pushstring(lua, lua_touserdata(lua, 1));
    lua_call(lua, 1, 0);
    return 0;
}

static void give_up(bf_run *run) {
    if (!has(run, BF_AT_GIVE_UP)) return;
    bf_messages_explain(&run->host->log, run->step, NULL, run->message, sizeof run->message);
    lua_pushvalue(run->call.lua, BF_AT_GIVE_UP);
    bf_call_protected(&run->call, call_give_up, run->message, true);
}

static void carry_out(bf_run *run, bf_action action, bf_outcome *outcome) {
    switch (action) {
    case BF_SURVEY:
    case BF_MEASURE: outcome->reading = bf_service_measure(&run->call); break;
    case BF_RUN_SLICE: outcome->status = run_slice(run); break;
    case BF_UPDATE: update(run, outcome); break;
    case BF_ROLL_BACK: outcome->status = roll_back(run); break;
    case BF_RECLAIM: reclaim(run, outcome); break;
    case BF_WAIT: outcome->status = bf_service_wait(&run->call, run->step->wait_seconds); break;
    case BF_GIVE_UP: give_up(run); break;
    default: break;
    }
}

static void blame_remedies(bf_run *run, bf_outcome *outcome) {
    bf_object *object = run->call.object;
    outcome->failed_remedies = bf_own_remedies_take_failed(&object->remedies);
    bool has_reason = outcome->failed_remedies.bits != 0 && object->remedy_failure[0] != '\0';
    if (has_reason && bf_is_memory_fault(outcome->status))
        run->host->detail = object->remedy_failure;
}

void bf_carry_out_step(bf_run *run, bf_action action) {
    while (action != BF_FINISH) {
        bf_outcome outcome = {.status = BF_OK};
        carry_out(run, action, &outcome);
        if (bf_claim_is_inherited(&run->call.object->claim)) return;
        blame_remedies(run, &outcome);
        action = bf_host_report(run->host, &outcome);
    }
}
