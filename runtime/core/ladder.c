#include "ladder.h"

/* What an adviser may ask for in one step: sizes in all, and sizes no smaller than what failed. */
enum { MAX_ADVICE = 32, MAX_REPEATS = 3 };

static const double FIRST_WAIT_SECONDS = 0.25;
static const double LONGEST_WAIT_SECONDS = 16;
/* Less than this is rounding, not time left to wait. */
static const double SHORTEST_WAIT_SECONDS = 1e-6;

static bf_move try_slice(int64_t slice) {
    return (bf_move){BF_MOVE_TRY, slice};
}

static double seconds_left(const bf_step_state *step, const bf_options *options) {
    return options->max_wait_seconds - step->waited_seconds;
}

static bool can_wait(const bf_step_state *step, const bf_options *options) {
    const bf_fault *fault = &step->fault;
    return !fault->suspect && fault->status != BF_TOO_LARGE &&
           seconds_left(step, options) > SHORTEST_WAIT_SECONDS;
}

static double next_wait_seconds(const bf_step_state *step, const bf_options *options) {
    double seconds = FIRST_WAIT_SECONDS;
    for (int i = 0; i < step->ladder.waits && seconds < LONGEST_WAIT_SECONDS; i++) seconds *= 2;
    return seconds < seconds_left(step, options) ? seconds : seconds_left(step, options);
}

static bf_move skip_or_give_up(const bf_step_state *step, const bf_options *options,
                               bool wants_skip) {
    bool skips = wants_skip && step->job->skips_in_a_row < options->max_skips;
    return (bf_move){skips ? BF_MOVE_SKIP : BF_MOVE_GIVE_UP, 0};
}

static bf_move last_rungs(const bf_step_state *step, const bf_options *options,
                          int64_t slice_after_wait) {
    if (can_wait(step, options)) return (bf_move){BF_MOVE_WAIT, slice_after_wait};
    return skip_or_give_up(step, options, options->on_exhausted == BF_EXHAUSTED_SKIP);
}

/* The update needs the same memory whatever the slices were, so they stay as they are. */
static bf_move after_update_fault(bf_step_state *step, const bf_options *options,
                                  const bf_outcome *reclaimed) {
    if (step->ladder.update_retries > reclaimed->freed_own_cache)
        return last_rungs(step, options, step->plan.slice);
    step->ladder.update_retries++;
    return try_slice(step->plan.slice);
}

static void learn(bf_step_state *step) {
    bf_search *search = &step->job->search;
    if (step->fault.status == BF_TOO_LARGE)
        bf_search_note_too_large(search, &step->batch, &step->plan);
    else
        bf_search_note_failure(search, &step->batch, &step->plan, step->slice_index,
                               step->reading.free_bytes);
}

/* Below the smallest slices there is still the whole batch, which holds no earlier gradients.
 * After a wait the ladder starts from the top, since any amount of memory may be back. */
static bf_move at_the_bottom(bf_step_state *step, const bf_options *options) {
    bf_ladder *ladder = &step->ladder;
    ladder->at_bottom = true;
    bf_plan top = bf_search_allowed(&step->job->search, &step->batch, ladder->ceiling);
    if (!ladder->retried_whole && top.slices == 1 && step->plan.slices > 1 &&
        step->batch.accumulates) {
        ladder->retried_whole = true;
        return try_slice(top.slice);
    }
    return last_rungs(step, options, top.slice);
}

static bf_move after_slice_fault(bf_step_state *step, const bf_options *options,
                                 const bf_outcome *reclaimed) {
    const bf_search *search = &step->job->search;
    /* An allocator nearly always has something cached, so that alone says little. */
    bool made_room =
        reclaimed->freed_own_cache || (reclaimed->freed_allocator_cache && step->fault.had_fit);
    bool retries =
        made_room && step->fault.status != BF_TOO_LARGE && !step->ladder.retried_same_size;
    if (!retries) learn(step);
    step->batch.samples = step->request.samples - step->first;
    if (retries) {
        step->ladder.retried_same_size = true;
        return try_slice(step->plan.slice);
    }
    if (!step->ladder.at_bottom) {
        bf_plan smaller = bf_search_fall_back(search, &step->batch, &step->plan);
        if (smaller.slice < step->plan.slice) return try_slice(smaller.slice);
    }
    return at_the_bottom(step, options);
}

/* A drill shows nothing about memory, so it teaches nothing and never exhausts the ladder. */
static bf_move after_drill(bf_step_state *step) {
    step->batch.samples = step->request.samples - step->first;
    int64_t half = (step->plan.slice + 1) / 2;
    return try_slice(bf_search_allowed(&step->job->search, &step->batch, half).slice);
}

static bf_move vet_size(bf_step_state *step, int64_t slice, bf_move suggested) {
    bf_plan plan = bf_search_allowed(&step->job->search, &step->batch, slice);
    bool repeats = plan.slice >= step->plan.slice;
    /* Asking for less than the rules allow is no mistake: halving ends at 0. */
    bool none_smaller = repeats && slice < step->plan.slice;
    if (none_smaller || step->ladder.advice_taken == MAX_ADVICE) return suggested;
    if (repeats && step->ladder.repeats == MAX_REPEATS) return suggested;
    step->ladder.advice_taken++;
    step->ladder.repeats += repeats;
    return try_slice(plan.slice);
}

static bf_move vet(bf_step_state *step, const bf_options *options, bf_move advice,
                   bf_move suggested) {
    if (advice.kind == suggested.kind &&
        (advice.kind != BF_MOVE_TRY || advice.slice == suggested.slice))
        return suggested;
    switch (advice.kind) {
    case BF_MOVE_TRY: return vet_size(step, advice.slice, suggested);
    case BF_MOVE_WAIT:
        return can_wait(step, options) ? (bf_move){BF_MOVE_WAIT, step->plan.slice} : suggested;
    case BF_MOVE_SKIP:
    case BF_MOVE_GIVE_UP: return skip_or_give_up(step, options, advice.kind == BF_MOVE_SKIP);
    case BF_MOVE_NONE: break;
    }
    return suggested;
}

void bf_ladder_climb(bf_step_state *step, const bf_options *options, const bf_adviser *adviser,
                     const bf_outcome *reclaimed) {
    bf_move suggested = step->fault.is_drill    ? after_drill(step)
                        : step->fault.in_update ? after_update_fault(step, options, reclaimed)
                                                : after_slice_fault(step, options, reclaimed);
    step->move = suggested;
    if (adviser->on_oom)
        step->move =
            vet(step, options, adviser->on_oom(adviser->context, step, suggested), suggested);
    step->advised = step->move.kind != suggested.kind || step->move.slice != suggested.slice;
    if (step->move.kind == BF_MOVE_TRY) return;
    if (step->ladder.at_bottom) bf_search_note_exhausted(&step->job->search);
    if (step->move.kind != BF_MOVE_WAIT) return;
    step->wait_seconds = next_wait_seconds(step, options);
    step->ladder.waits++;
    step->ladder.at_bottom = false;
}
