#include "advice.h"

#include <stdio.h>

void bf_advice_object(const bf_adviser *adviser, const bf_step_state *step,
                      bf_objection objection) {
    if (adviser->on_objection) adviser->on_objection(adviser->context, step, objection);
}

/* Halving ends at 0, and math.huge means the whole batch, so neither is a mistake. */
void bf_advice_check_size(const bf_adviser *adviser, const bf_step_state *step, int64_t slice) {
    const bf_batch *batch = &step->batch;
    int64_t asked = bf_max(bf_min(slice, batch->samples), 1);
    int64_t allowed = bf_search_allowed(&step->job->search, batch, asked).slice;
    if (allowed > asked)
        bf_advice_object(adviser, step,
                         step->is_kept_whole ? BF_OBJECTION_KEPT_WHOLE : BF_OBJECTION_BELOW_RULES);
    else if (allowed < bf_plan_make(batch->rules, batch->samples, asked).slice)
        bf_advice_object(adviser, step, BF_OBJECTION_TOO_LARGE);
    else if (allowed < asked && asked > batch->rules->max_slice)
        bf_advice_object(adviser, step, BF_OBJECTION_ABOVE_RULES);
}

static bool must_finish(const bf_stop *stop, const bf_step_state *step) {
    return stop->finishes_evaluations && step->request.evaluates;
}

bool bf_stop_must_wait(const bf_stop *stop, const bf_step_state *step) {
    return must_finish(stop, step) || (stop->has_other_ranks && !step->request.across_ranks);
}

void bf_stop_make_due(bf_stop *stop, const bf_adviser *adviser) {
    stop->is_due = true;
    snprintf(stop->reason, sizeof stop->reason, "%s", adviser->reason ? adviser->reason : "");
}

bool bf_stop_take(const bf_stop *stop, bf_step_state *step) {
    if (!stop->is_due || bf_stop_must_wait(stop, step)) return false;
    step->move = (bf_move){.kind = BF_MOVE_STOP};
    step->reason = stop->reason;
    return true;
}

bf_move bf_advice_end(const bf_adviser *adviser, bf_stop *stop, bf_step_state *step,
                      const bf_options *options, bf_move_kind answer) {
    if (answer == BF_MOVE_STOP) {
        bf_stop_make_due(stop, adviser);
        if (bf_stop_take(stop, step)) return step->move;
        bf_advice_object(adviser, step,
                         must_finish(stop, step) ? BF_OBJECTION_MUST_FINISH
                                                 : BF_OBJECTION_RANK_IS_APART);
        return (bf_move){.kind = BF_MOVE_NONE};
    }
    step->reason = adviser->reason;
    if (answer != BF_MOVE_SKIP || bf_step_may_skip(step, options)) return (bf_move){.kind = answer};
    bf_advice_object(adviser, step, BF_OBJECTION_SKIPS_ARE_SPENT);
    return (bf_move){.kind = BF_MOVE_GIVE_UP};
}
