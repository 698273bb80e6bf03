#include "question.h"

#include <math.h>

#include "diagnosis/findings.h"
#include "values.h"

const char *const bf_hook_names[BF_HOOK_COUNT] = {"plan", "on_oom", "on_commit"};

static void set_known(lua_State *lua, const char *field, int64_t value) {
    if (value != BF_UNKNOWN) bf_set_integer(lua, field, value);
}

static void set_cause(lua_State *lua, const bf_step_state *step) {
    char detail[BF_MESSAGE_BYTES];
    bf_findings_describe(step, detail);
    bf_set_text(lua, "cause", bf_cause_name(step->diagnosis.cause));
    bf_set_text(lua, "cause_detail", detail);
    if (step->diagnosis.cause != BF_CAUSE_LEAK) return;
    bf_set_integer(lua, "leak_bytes_per_step", step->diagnosis.bytes_per_step);
    set_known(lua, "steps_left", step->diagnosis.steps_left);
}

static void set_remedies(lua_State *lua, const bf_question *asked) {
    const bf_step_state *step = asked->step;
    const bf_remedy_names *names = &step->batch.offers->names;
    bf_set_remedies(lua, "remedies", names, step->batch.remedies);
    bf_set_remedies(lua, "offered", names, step->batch.available);
    bf_set_remedies(lua, "suggested_remedies", names, asked->suggested.remedies);
    if (asked->hook == BF_HOOK_ON_OOM)
        bf_set_remedies(lua, "failed_remedies", names, step->fault.failed_remedies);
}

static void set_times(lua_State *lua, const bf_question *asked) {
    const bf_options *options = asked->machine->options;
    double now = bf_clock_now(asked->clock);
    double elapsed_seconds = now - asked->clock->made_at;
    double time = bf_system_calendar_seconds() + asked->clock->pretended_seconds;
    double seconds_left =
        fmin(options->deadline_seconds - elapsed_seconds, options->deadline_time - time);
    bf_set_number(lua, "elapsed_seconds", elapsed_seconds);
    bf_set_number(lua, "time", time);
    if (isfinite(seconds_left)) bf_set_number(lua, "seconds_left", seconds_left);
    bf_set_number(lua, "checkpoint_seconds", options->checkpoint_seconds);
    bf_set_number(lua, "waited_seconds", asked->step->waited_seconds);
    if (asked->hook != BF_HOOK_PLAN)
        bf_set_number(lua, "seconds", now - asked->clock->step_began_at);
}

static void set_totals(lua_State *lua, const char *field, bf_stats totals) {
    bf_push_stats(lua, &totals);
    lua_setfield(lua, -2, field);
}

void bf_question_push(lua_State *lua, const bf_question *asked) {
    const bf_step_state *step = asked->step;
    const bf_stop *stop = &asked->machine->stop;
    lua_createtable(lua, 0, 32);
    bf_set_text(lua, "name", step->job->name);
    bf_set_integer(lua, "index", step->index);
    bf_set_integer(lua, "samples", step->request.samples);
    bf_set_integer(lua, "size", step->request.size);
    bf_set_integer(lua, "slice", step->plan.slice);
    bf_set_integer(lua, "attempt", step->attempts);
    if (asked->suggested.kind == BF_MOVE_TRY)
        bf_set_integer(lua, "suggested", asked->suggested.slice);
    else
        bf_set_text(lua, "suggested", bf_move_names[asked->suggested.kind]);
    bf_set_boolean(lua, "evaluates", step->request.evaluates);
    bf_set_boolean(lua, "only_updates", step->request.only_updates);
    bf_set_boolean(lua, "can_stop", !bf_stop_must_wait(stop, step) && !bf_stop_spares(stop, step));
    set_times(lua, asked);
    set_totals(lua, "totals", bf_jobs_stats(&asked->machine->jobs, NULL));
    set_totals(lua, "job_totals", step->job->stats);
    set_known(lua, "free_bytes", step->reading.free_bytes);
    set_known(lua, "total_bytes", step->reading.total_bytes);
    set_remedies(lua, asked);
    bf_set_exactness(lua, bf_step_slice_exactness(step));
    bf_set_boolean(lua, "probe",
                   asked->hook == BF_HOOK_ON_OOM ? step->fault.was_probe
                                                 : step->began_as_probe && step->attempts == 1);
    if (asked->hook == BF_HOOK_PLAN) return;
    set_known(lua, "peak_bytes", step->reading.peak_bytes);
    if (step->faults > 0 || step->diagnosis.cause == BF_CAUSE_LEAK) set_cause(lua, step);
    if (asked->hook != BF_HOOK_ON_OOM) return;
    bf_set_boolean(lua, "had_fit", step->fault.had_fit);
    bf_set_boolean(lua, "in_update", step->fault.in_update);
    bf_set_number(lua, "wait_seconds", step->wait_seconds);
    bf_set_text(lua, "reclaim", bf_reclaim_names[step->reclaim]);
}
