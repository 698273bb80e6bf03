/* After a fault, the first of these that is left gives the next attempt:
 *
 *  1. The same again, once, if freeing caches may have made room. A failed update always gets that.
 *  2. What has fit, if the attempt was a probe with less of a remedy, or one for exactness.
 *  3. The same slices with a remedy that comes before slicing.
 *  4. Smaller slices. They cannot help an update.
 *  5. More of a remedy: see remedy_search.c.
 *  6. The whole batch once more, which holds no earlier slices' gradients.
 *  7. Rungs 4 to 6 again, with slices that are not exact or not checked: see exactness.c.
 *  8. A wait, after which the ladder starts from the top, since any amount of memory may be back.
 *  9. Skipping the batch, or giving up.
 *
 * A remedy that fails itself says nothing about memory, and is left out until the next wait. Every
 * rung but 1, 6 and 7 lowers the slice or raises a level, so a step takes a bounded number of
 * moves.
 */
#include "ladder.h"

#include "exactness.h"
#include "remedy_search.h"

/* What an adviser may ask for in one step: sizes in all, and sizes no smaller than what failed. */
enum { MAX_ADVICE = 32, MAX_REPEATS = 3 };

static const double FIRST_WAIT_SECONDS = 0.25;
static const double LONGEST_WAIT_SECONDS = 16;
/* Less than this is rounding, not time left to wait. */
static const double SHORTEST_WAIT_SECONDS = 1e-6;

static bf_move attempt(int64_t slice, bf_remedy_set remedies) {
    return (bf_move){BF_MOVE_TRY, slice, remedies};
}

static double seconds_left(const bf_step_state *step, const bf_options *options) {
    return options->max_wait_seconds - step->waited_seconds;
}

static bool waiting_may_cure(const bf_fault *fault) {
    return !fault->suspect && fault->status != BF_TOO_LARGE;
}

static bool can_wait(const bf_step_state *step, const bf_options *options) {
    return waiting_may_cure(&step->fault) && seconds_left(step, options) > SHORTEST_WAIT_SECONDS;
}

static double next_wait_seconds(const bf_step_state *step, const bf_options *options) {
    double seconds = FIRST_WAIT_SECONDS;
    for (int i = 0; i < step->ladder.waits && seconds < LONGEST_WAIT_SECONDS; i++) seconds *= 2;
    return seconds < seconds_left(step, options) ? seconds : seconds_left(step, options);
}

static bf_move skip_or_give_up(const bf_step_state *step, const bf_options *options) {
    bool skips = options->on_exhausted == BF_EXHAUSTED_SKIP && bf_step_may_skip(step, options);
    return (bf_move){.kind = skips ? BF_MOVE_SKIP : BF_MOVE_GIVE_UP};
}

static bf_move last_rungs(const bf_step_state *step, const bf_options *options,
                          int64_t slice_after_wait) {
    /* A lone fault may have been a passing one, whatever the readings say now. */
    bool is_futile = step->ladder.is_alone && step->faults > 1;
    if (can_wait(step, options) && !is_futile)
        return (bf_move){BF_MOVE_WAIT, slice_after_wait, step->ladder.first_remedies};
    return skip_or_give_up(step, options);
}

/* Gives what has fit, once. */
static bool end_withdrawal(bf_step_state *step, const bf_options *options, bf_move *move) {
    *move = step->ladder.fallback;
    if (move->kind == BF_MOVE_TRY && step->ladder.is_fallback_loose &&
        bf_exactness_may_loosen(step, options))
        bf_exactness_set_rules(step, options, true);
    move->slice = bf_min(move->slice, step->ladder.ceiling);
    step->ladder.fallback.kind = BF_MOVE_NONE;
    return move->kind == BF_MOVE_TRY;
}

static bool add_remedy(const bf_step_state *step, bf_move *move) {
    bf_batch next = step->batch;
    bool in_update = step->fault.in_update;
    bool is_added = step->fault.status != BF_TOO_LARGE &&
                    bf_remedies_raise(&next, bf_batch_helping(&next, in_update)) &&
                    bf_remedies_escalate(&step->job->search, &next, in_update);
    *move = attempt(step->plan.slice, next.remedies);
    return is_added;
}

/* The first fault may have been a passing one, and a remedy for the update is slow to withdraw. */
static bf_move after_update_fault(bf_step_state *step, const bf_options *options,
                                  const bf_outcome *reclaimed) {
    bool has_remedies =
        bf_remedies_masked(step->batch.available, bf_batch_helping(&step->batch, true)).bits != 0;
    bool is_expected = step->fault.was_probe && has_remedies;
    if (!is_expected && step->ladder.update_retries <= reclaimed->freed_own_cache) {
        step->ladder.update_retries++;
        return bf_step_attempt(step);
    }
    if (has_remedies)
        bf_search_note_update_failure(&step->job->search, &step->batch, step->reading.free_bytes);
    bf_move move;
    if (end_withdrawal(step, options, &move) || add_remedy(step, &move)) return move;
    return last_rungs(step, options, step->plan.slice);
}

/* A first check that fails says nothing about the slices that it came before. */
static void learn(bf_step_state *step) {
    bf_search *search = &step->job->search;
    bf_batch batch = step->batch;
    if (step->fault.in_check && step->verdict.slicing == BF_SLICING_UNKNOWN)
        batch.largest_heavy_slice = step->plan.slice;
    if (step->fault.status == BF_TOO_LARGE)
        bf_search_note_too_large(search, &batch, &step->plan);
    else
        bf_search_note_failure(search, &batch, &step->plan, step->slice_index,
                               step->reading.free_bytes);
}

static bf_move loosen(bf_step_state *step, const bf_options *options) {
    const bf_search *search = &step->job->search;
    bf_remedy_set remedies = bf_exactness_loosen(step, options);
    step->ladder.retried_whole = true;
    bf_batch next = step->batch;
    next.remedies = remedies;
    int64_t slice = bf_min(bf_search_expect(search, &next).slice, (next.samples + 1) / 2);
    return attempt(bf_search_allowed(search, &next, bf_min(slice, step->ladder.ceiling)).slice,
                   next.remedies);
}

static bf_move at_the_bottom(bf_step_state *step, const bf_options *options) {
    bf_ladder *ladder = &step->ladder;
    ladder->at_bottom = true;
    /* A verdict whose check has no room is no reason to lose a batch that unchecked slices save. */
    if (step->fault.in_check && step->verdict.slicing == BF_SLICING_EXACT) {
        step->verdict.slicing = BF_SLICING_UNKNOWN;
        bf_exactness_set_rules(step, options, false);
    }
    bf_plan top = bf_search_allowed(&step->job->search, &step->batch, ladder->ceiling);
    if (!ladder->retried_whole && top.slices == 1 && step->plan.slices > 1 &&
        step->batch.accumulates) {
        ladder->retried_whole = true;
        return attempt(top.slice, step->batch.remedies);
    }
    if (bf_exactness_may_loosen(step, options)) return loosen(step, options);
    return last_rungs(step, options, top.slice);
}

static bool add_early_remedy(const bf_step_state *step, bf_move *move) {
    bf_batch next = step->batch;
    bf_remedy_set early =
        bf_remedies_masked(next.offers->before_slicing, bf_batch_helping(&next, false));
    bool is_added = !step->fault.was_probe && step->fault.status != BF_TOO_LARGE &&
                    bf_remedies_raise(&next, early);
    *move = attempt(step->plan.slice, next.remedies);
    return is_added;
}

static bool shrink(const bf_step_state *step, bf_move *move) {
    bf_plan smaller = bf_search_fall_back(&step->job->search, &step->batch, &step->plan);
    *move = attempt(smaller.slice, step->batch.remedies);
    return smaller.slice < step->plan.slice;
}

static bf_move after_slice_fault(bf_step_state *step, const bf_options *options,
                                 const bf_outcome *reclaimed) {
    /* An allocator nearly always has something cached, so that alone says little. */
    bool made_room =
        reclaimed->freed_own_cache || (reclaimed->freed_allocator_cache && step->fault.had_fit);
    bool retries =
        made_room && step->fault.status != BF_TOO_LARGE && !step->ladder.retried_same_size;
    if (!retries) learn(step);
    step->batch.samples = step->request.samples - step->first;
    if (retries) {
        step->ladder.retried_same_size = true;
        return bf_step_attempt(step);
    }
    bf_move move;
    bool is_found = !step->ladder.at_bottom &&
                    (end_withdrawal(step, options, &move) || add_early_remedy(step, &move) ||
                     shrink(step, &move) || add_remedy(step, &move));
    return is_found ? move : at_the_bottom(step, options);
}

static bf_move after_failed_remedy(bf_step_state *step) {
    bf_batch *batch = &step->batch;
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (step->fault.failed_remedies.levels[i] > 0) batch->available.levels[i] = 0;
    batch->samples = step->request.samples - step->first;
    step->ladder.fallback.kind = BF_MOVE_NONE;
    bf_batch next = *batch;
    next.remedies = bf_remedies_capped(next.remedies, next.available);
    /* What is known may be outdated, so the attempt is made even where it is not expected to fit.
     */
    bf_remedies_escalate(&step->job->search, &next, true);
    bf_remedies_escalate(&step->job->search, &next, false);
    return attempt(step->plan.slice, next.remedies);
}

/* A drill shows nothing about memory, so it teaches nothing and never exhausts the ladder. */
static bf_move after_drill(bf_step_state *step) {
    step->batch.samples = step->request.samples - step->first;
    int64_t half = (step->plan.slice + 1) / 2;
    return attempt(bf_search_allowed(&step->job->search, &step->batch, half).slice,
                   step->batch.remedies);
}

static bf_move vet_attempt(bf_step_state *step, const bf_options *options,
                           const bf_adviser *adviser, bf_move advice, bf_move suggested) {
    if (step->ladder.advice_taken < MAX_ADVICE &&
        bf_exactness_yields_to(step, options, advice.slice)) {
        bf_remedy_set remedies = bf_exactness_loosen(step, options);
        if (advice.remedies.bits == suggested.remedies.bits) advice.remedies = remedies;
    }
    bf_plan plan = bf_search_allowed(&step->job->search, &step->batch, advice.slice);
    bool repeats = plan.slice >= step->plan.slice &&
                   bf_remedies_within(advice.remedies, step->batch.remedies) &&
                   step->fault.failed_remedies.bits == 0;
    if (step->ladder.advice_taken == MAX_ADVICE) {
        bf_advice_object(adviser, step, BF_OBJECTION_TOO_MANY_SIZES);
        return suggested;
    }
    bf_advice_check_size(adviser, step, advice.slice);
    /* Asking for less than the rules allow is no wish for the same again. */
    if (repeats && advice.slice < step->plan.slice) return suggested;
    if (repeats && step->ladder.repeats == MAX_REPEATS) {
        bf_advice_object(adviser, step, BF_OBJECTION_TOO_MANY_REPEATS);
        return suggested;
    }
    step->ladder.advice_taken++;
    step->ladder.repeats += repeats;
    return attempt(plan.slice, advice.remedies);
}

static bf_move vet_wait(const bf_step_state *step, const bf_options *options,
                        const bf_adviser *adviser, bf_move suggested) {
    if (can_wait(step, options))
        return (bf_move){BF_MOVE_WAIT, step->plan.slice, step->batch.remedies};
    bf_advice_object(adviser, step,
                     waiting_may_cure(&step->fault) ? BF_OBJECTION_WAIT_IS_SPENT
                                                    : BF_OBJECTION_WAIT_IS_USELESS);
    return suggested;
}

/* A step that has to leave its stop to a later one goes on, but waits no more. */
static bf_move vet_ending(bf_step_state *step, const bf_options *options, const bf_adviser *adviser,
                          bf_stop *stop, bf_move_kind answer, bf_move suggested) {
    if (step->fault.suspect && answer != BF_MOVE_GIVE_UP) {
        bf_advice_object(adviser, step, BF_OBJECTION_ONLY_SUSPECTED);
        return (bf_move){.kind = answer};
    }
    bf_move move = bf_advice_end(adviser, stop, step, options, answer);
    if (move.kind != BF_MOVE_NONE) return move;
    return suggested.kind == BF_MOVE_WAIT ? skip_or_give_up(step, options) : suggested;
}

static bf_move ask(bf_step_state *step, const bf_options *options, const bf_adviser *adviser,
                   bf_stop *stop, bf_move suggested) {
    bf_move advice = adviser->on_oom(adviser->context, step, suggested);
    advice.remedies = bf_remedies_capped(advice.remedies, step->batch.available);
    if (advice.kind == BF_MOVE_TRY ? bf_moves_match(advice, suggested)
                                   : advice.kind == suggested.kind)
        return suggested;
    switch (advice.kind) {
    case BF_MOVE_TRY: return vet_attempt(step, options, adviser, advice, suggested);
    case BF_MOVE_WAIT: return vet_wait(step, options, adviser, suggested);
    case BF_MOVE_SKIP:
    case BF_MOVE_GIVE_UP:
    case BF_MOVE_STOP: return vet_ending(step, options, adviser, stop, advice.kind, suggested);
    case BF_MOVE_NONE: break;
    }
    return suggested;
}

static bf_move suggest(bf_step_state *step, const bf_options *options,
                       const bf_outcome *reclaimed) {
    if (step->fault.is_drill) return after_drill(step);
    if (step->fault.failed_remedies.bits != 0) return after_failed_remedy(step);
    return step->fault.in_update ? after_update_fault(step, options, reclaimed)
                                 : after_slice_fault(step, options, reclaimed);
}

void bf_ladder_climb(bf_step_state *step, const bf_options *options, const bf_adviser *adviser,
                     bf_stop *stop, const bf_outcome *reclaimed) {
    step->ladder.is_alone = reclaimed->is_alone;
    bf_move suggested = suggest(step, options, reclaimed);
    step->move = suggested;
    step->wait_seconds = can_wait(step, options) ? next_wait_seconds(step, options) : 0;
    if (adviser->on_oom) step->move = ask(step, options, adviser, stop, suggested);
    step->advised = !bf_moves_match(step->move, suggested);
    if (step->move.kind == BF_MOVE_TRY) return;
    if (step->ladder.at_bottom) bf_search_note_exhausted(&step->job->search, false);
    if (step->fault.in_update) bf_search_note_exhausted(&step->job->search, true);
    if (step->move.kind != BF_MOVE_WAIT) return;
    step->ladder.waits++;
    step->batch.available = bf_step_offered(step);
    /* Evaluation keeps its slices, and they cannot be made exact afterwards. */
    if (step->first == 0) bf_exactness_tighten(step, options);
    step->ladder.at_bottom = false;
}
