#include "machine.h"

#include <inttypes.h>
#include <string.h>

#include "drill.h"
#include "error.h"
#include "exactness.h"
#include "fill.h"
#include "ladder.h"
#include "lockstep.h"
#include "remedy_search.h"

/* A host that changes its mind this often in one step does not know its slices, so they count as
 * inexact. If it goes on even so, the step fails. */
enum { MAX_DOUBTS = 8 };

const char *const bf_move_names[] = {[BF_MOVE_TRY] = "retry",
                                     [BF_MOVE_WAIT] = "wait",
                                     [BF_MOVE_SKIP] = "skip",
                                     [BF_MOVE_GIVE_UP] = "give_up",
                                     [BF_MOVE_STOP] = "stop"};

const char *const bf_reclaim_names[] = {"quick", "usual", "thorough"};

static void emit(const bf_machine *machine, bf_event event) {
    if (machine->observe) machine->observe(machine->observer, event, &machine->step);
}

static bf_action run_next_slice(bf_step_state *step) {
    if (step->request.sizes && step->slice_index == 0) bf_fill_plan(step);
    step->count = bf_fill_count(step, step->slice_index, step->first);
    return BF_RUN_SLICE;
}

static bool wants_check(const bf_step_state *step) {
    return step->request.checks && !step->is_loose && bf_step_slices(step) > 1;
}

static bf_action propose(bf_machine *machine) {
    machine->step.proposal = bf_lockstep_propose(&machine->step, machine->options);
    return BF_PROPOSE;
}

static bf_action start_slices(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    if (step->request.in_lockstep) return propose(machine);
    bf_action run = run_next_slice(step);
    return wants_check(step) && step->first == 0 ? BF_CHECK : run;
}

static void begin_attempt(bf_step_state *step, bf_plan plan) {
    step->plan = plan;
    step->slice_index = 0;
    step->attempts++;
    step->ladder.passed_heavy_check = step->is_checked = false;
    step->phase = BF_PHASE_SLICES;
}

static bf_action retry(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    step->batch.remedies = step->move.remedies;
    step->ladder.tried = bf_remedies_joined(step->ladder.tried, step->move.remedies);
    begin_attempt(step, bf_search_allowed(&step->job->search, &step->batch, step->move.slice));
    return start_slices(machine);
}

static void decline_plan(bf_machine *machine, bf_move_kind answer) {
    bf_step_state *step = &machine->step;
    if (answer == BF_MOVE_STOP && bf_stop_spares(&machine->stop, step)) return;
    if (answer == BF_MOVE_SKIP && step->request.only_updates) {
        bf_advice_object(&machine->adviser, step, BF_OBJECTION_BATCHES_HAVE_RUN);
        return;
    }
    bf_move move = bf_advice_end(&machine->adviser, &machine->stop, step, machine->options, answer);
    if (move.kind == BF_MOVE_NONE) return;
    step->move = move;
    step->is_declined = true;
}

static void take_advice(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    bf_move suggested = bf_step_attempt(step);
    bf_move advice = machine->adviser.plan(machine->adviser.context, step, suggested);
    if (advice.kind >= BF_MOVE_SKIP) decline_plan(machine, advice.kind);
    advice.remedies = bf_remedies_capped(advice.remedies, step->batch.available);
    if (advice.kind != BF_MOVE_TRY || bf_moves_match(advice, suggested)) return;
    step->advised = true;
    if (bf_exactness_yields_to(step, machine->options, advice.slice)) {
        bf_remedy_set remedies = bf_exactness_loosen(step, machine->options);
        if (advice.remedies.bits == suggested.remedies.bits) advice.remedies = remedies;
        step->ladder.fallback.kind = BF_MOVE_NONE;
    }
    bf_advice_check_size(&machine->adviser, step, advice.slice);
    /* Two plans can share their largest slice, and a journal tells an answer by that alone. */
    int64_t slice = bf_search_allowed(&step->job->search, &step->batch, advice.slice).slice;
    if (slice != suggested.slice)
        step->plan = bf_search_allowed(&step->job->search, &step->batch, slice);
    bool keeps_remedies = advice.remedies.bits == suggested.remedies.bits;
    if (slice != suggested.slice || keeps_remedies) step->ladder.ceiling = slice;
    if (keeps_remedies) return;
    step->batch.remedies = step->ladder.first_remedies = advice.remedies;
    step->ladder.fallback.kind = BF_MOVE_NONE;
}

/* An update that goes without a remedy that it has needed may well fail, whatever the host thinks.
 */
static void guard_withdrawal(bf_step_state *step) {
    bf_remedy_set had =
        bf_remedies_masked(step->ladder.fallback.remedies, bf_batch_helping(&step->batch, true));
    if (step->guard == BF_GUARD_AUTO && !bf_remedies_within(had, step->batch.remedies))
        step->guard = BF_GUARD_SNAPSHOT;
}

static void recall_fallback(bf_step_state *step) {
    bf_batch batch = step->batch;
    bf_plan plan = step->plan;
    if (bf_remedies_recall(&step->job->search, &batch, &plan))
        step->ladder.fallback = (bf_move){BF_MOVE_TRY, plan.slice, batch.remedies};
}

static bf_action choose_plan(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    bf_search *search = &step->job->search;
    bool grow = machine->options->grow;
    bool has_reading = step->reading.free_bytes != BF_UNKNOWN;
    step->batch.free_bytes = step->reading.free_bytes;
    bf_search_begin_step(search, grow, &step->reading);
    bf_exactness_settle(step, machine->options);
    /* The ranks' clocks differ, and each one's time holds the wait for the others. */
    bool is_by_choice = step->batch.is_modelled && !step->is_loose && !step->request.across_ranks &&
                        bf_remedies_weigh(search, &step->batch, &step->is_timed);
    begin_attempt(step, bf_search_choose(search, &step->batch, grow, has_reading));
    bf_move chosen = bf_step_attempt(step);
    step->ladder.first_remedies = chosen.remedies;
    step->ladder.is_fallback_loose = step->is_loose;
    if (grow && !is_by_choice &&
        (bf_exactness_probe(step, machine->options, has_reading) ||
         bf_remedies_withdraw(search, &step->batch, &step->plan, has_reading)))
        step->ladder.fallback = chosen;
    else if (search->had_remedies && !step->is_timed)
        recall_fallback(step);
    if (machine->adviser.context) step->began_as_probe = bf_step_is_probe(step);
    bf_plan suggested = step->plan;
    if (machine->stop.is_due && !bf_stop_spares(&machine->stop, step))
        step->is_declined = bf_stop_take(&machine->stop, step);
    if (machine->adviser.plan && !step->is_declined) take_advice(machine);
    if (step->batch.is_modelled) bf_search_note_advice(search, &suggested, &step->plan);
    if (step->advised) step->began_as_probe = bf_step_is_probe(step);
    if (step->ladder.fallback.remedies.bits != 0) guard_withdrawal(step);
    step->ladder.tried = step->batch.remedies;
    return BF_PREPARE;
}

static void count_step(const bf_step_state *step) {
    bf_job_record *job = step->job;
    job->stats.attempts += step->attempts;
    job->stats.faults += step->faults;
    job->stats.waited_seconds += step->waited_seconds;
    if (step->status == BF_OK) {
        job->stats.steps++;
        job->stats.samples += step->request.samples;
        job->stats.faults_recovered += step->faults;
        job->skips_in_a_row = 0;
    } else if (step->exhausted && step->status == BF_SKIPPED) {
        job->stats.skips++;
        job->stats.samples_skipped += step->request.samples - step->first;
        job->skips_in_a_row++;
    } else if (step->exhausted && step->status == BF_GAVE_UP) {
        job->stats.give_ups++;
    }
}

static void note_commit(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    bf_job_record *job = step->job;
    bf_remedy_set remedies = step->batch.remedies;
    if (step->batch.accumulates &&
        (remedies.bits != 0 || job->search.had_remedies || job->search.failures.count > 0))
        bf_search_note_update_fit(&job->search, &step->batch);
    if (remedies.bits != 0 && step->faults > 0) bf_search_note_relief(&job->search, &step->reading);
    if (step->is_timed)
        bf_pace_note(&job->search.pace, &step->batch, job->search.step,
                     step->attempts == 1 ? step->microseconds : 0);
    if (remedies.bits != job->last_remedies.bits) emit(machine, BF_EVENT_REMEDIES);
    job->last_remedies = remedies;
    job->search.had_remedies = remedies.bits != 0;
    if (job->is_inexact == (bf_step_exactness(step) == BF_INEXACT)) return;
    job->is_inexact = !job->is_inexact;
    emit(machine, job->is_inexact ? BF_EVENT_INEXACT : BF_EVENT_EXACT);
    job->has_been_inexact = true;
}

/* It may well end the run, and the state is that of the last commit. */
static bool is_worth_a_checkpoint(bf_status status) {
    return status != BF_OK && status != BF_SKIPPED && status != BF_INTERRUPTED &&
           status != BF_TORN_UPDATE && status != BF_DEVICE_LOST;
}

/* An update's first error, such as a gradient that is NaN, comes after slices that have recovered,
 * and has nothing to do with their retries. */
static bool has_retried(const bf_step_state *step) {
    const bf_fault *fault = &step->fault;
    return fault->suspect || (fault->in_update ? step->ladder.update_retries : step->faults) > 0;
}

/* The status is final, and every rank has it. */
static bf_action conclude(bf_machine *machine, bf_status status) {
    bf_step_state *step = &machine->step;
    step->status = status;
    step->phase = BF_PHASE_END;
    count_step(step);
    bf_stop_end_step(&machine->stop, step);
    if (status == BF_OK) note_commit(machine);
    step->follows_retries &= !step->exhausted && is_worth_a_checkpoint(status);
    if (step->follows_retries || (step->exhausted && status != BF_SKIPPED)) return BF_GIVE_UP;
    return status == BF_OK && machine->adviser.on_commit ? BF_MEASURE : BF_FINISH;
}

static bf_action update(bf_machine *machine) {
    if (machine->step.request.evaluates) return conclude(machine, BF_OK);
    machine->step.phase = BF_PHASE_UPDATE;
    return BF_UPDATE;
}

/* This rank is through with its slices: they all ran, or it has rolled back for good. */
static bf_action end_slices(bf_machine *machine, bf_status status) {
    bf_step_state *step = &machine->step;
    step->follows_retries = is_worth_a_checkpoint(status) && has_retried(step);
    if (!step->request.across_ranks)
        return status == BF_OK ? update(machine) : conclude(machine, status);
    step->phase = BF_PHASE_SLICES;
    step->vote = (bf_outcome){.status = status,
                              .undoable = true,
                              .is_inexact = bf_step_exactness(step) == BF_INEXACT,
                              .is_unchecked = bf_step_exactness(step) == BF_UNCHECKED,
                              .follows_retries = step->follows_retries};
    return BF_AGREE;
}

/* For a move that ends the step, with nothing left to roll back. */
static bf_action end_by_move(bf_machine *machine) {
    bf_move_kind kind = machine->step.move.kind;
    machine->step.exhausted = true;
    return end_slices(machine, kind == BF_MOVE_SKIP   ? BF_SKIPPED
                               : kind == BF_MOVE_STOP ? BF_STOPPED
                                                      : BF_GAVE_UP);
}

static bf_action roll_back(bf_step_state *step, const bf_outcome *outcome) {
    bool in_update = step->phase == BF_PHASE_UPDATE;
    step->fault = (bf_fault){.status = outcome->status,
                             .suspect = outcome->suspect,
                             .in_update = in_update,
                             .slice = step->plan.slice,
                             .first = step->first,
                             .count = step->count,
                             .remedies = step->batch.remedies,
                             .failed_remedies =
                                 bf_remedies_masked(step->batch.remedies, outcome->failed_remedies),
                             .blame = outcome->blame};
    step->fault.had_fit =
        !in_update && bf_search_has_fit(&step->job->search, &step->batch, &step->plan);
    step->fault.was_probe =
        step->fault.failed_remedies.bits == 0 &&
        (in_update ? step->ladder.fallback.kind == BF_MOVE_TRY : bf_step_is_probe(step));
    if (in_update && step->guard == BF_GUARD_AUTO) step->guard = BF_GUARD_SNAPSHOT;
    step->faults += outcome->suspect || bf_is_memory_fault(outcome->status);
    if (outcome->status != BF_OK &&
        (step->smallest_failed == 0 || step->plan.slice < step->smallest_failed))
        step->smallest_failed = step->plan.slice;
    step->undo_update = in_update && outcome->undoable;
    if (!bf_step_keeps_slices(step)) step->first = step->slices_done = step->largest_done = 0;
    return BF_ROLL_BACK;
}

static void note_fit(bf_machine *machine, bool strained) {
    bf_step_state *step = &machine->step;
    bf_job_record *job = step->job;
    if (bf_search_note_strain(&job->search, &step->batch, &step->plan, strained)) {
        emit(machine, BF_EVENT_STRAINED);
        return;
    }
    if (step->plan.slices != job->last_slices && job->last_slices > 0) {
        bool grew = step->plan.slices < job->last_slices && step->faults == 0 && !step->advised &&
                    !bf_search_has_fit(&job->search, &step->batch, &step->plan);
        emit(machine, grew ? BF_EVENT_GREW : BF_EVENT_RESIZED);
    }
    job->last_slices = step->plan.slices;
    if (step->ladder.passed_heavy_check) step->batch.largest_heavy_slice = step->plan.slice;
    bf_search_note_fit(&job->search, &step->batch, &step->plan);
}

static bf_action start_drill(bf_step_state *step) {
    roll_back(step, &(bf_outcome){.status = BF_OUT_OF_MEMORY});
    step->fault.is_drill = true;
    step->fault.was_probe = false;
    step->ladder.drills++;
    return BF_ROLL_BACK;
}

static bf_action after_doubt(bf_machine *machine, const bf_outcome *outcome) {
    bf_step_state *step = &machine->step;
    if (step->ladder.doubts++ > MAX_DOUBTS)
        return roll_back(step, &(bf_outcome){.status = BF_FAILED});
    emit(machine, BF_EVENT_DOUBTED);
    return roll_back(step, outcome);
}

static bf_action after_slice(bf_machine *machine, const bf_outcome *outcome) {
    bf_step_state *step = &machine->step;
    if (outcome->status != BF_OK) return roll_back(step, outcome);
    if (outcome->redo) return after_doubt(machine, outcome);
    if (machine->options->drill > 0 && bf_drill_strikes(step, machine->options))
        return start_drill(step);
    step->first += step->count;
    step->slices_done++;
    step->largest_done = bf_max(step->largest_done, step->count);
    if (++step->slice_index < step->plan.slices)
        return bf_step_keeps_slices(step) ? BF_PREPARE : run_next_slice(step);
    note_fit(machine, outcome->strained);
    return end_slices(machine, BF_OK);
}

/* What was learned about memory counted the batch's samples another way. */
static void recount(bf_step_state *step, const bf_outcome *outcome) {
    step->request.samples = step->batch.samples = step->ladder.ceiling = outcome->samples;
    step->request.size = step->batch.size = outcome->size;
    step->request.sizes = NULL;
    step->is_filled = false;
    step->smallest_failed = 0;
    int64_t steps = step->job->search.step;
    memset(&step->job->search, 0, sizeof(bf_search));
    step->job->search.step = steps;
}

/* Nothing has run under the old plan, so the new one is the same attempt. */
static void plan_anew(bf_machine *machine, int64_t largest_slice) {
    bf_step_state *step = &machine->step;
    const bf_search *search = &step->job->search;
    bf_exactness_settle(step, machine->options);
    int64_t slice = bf_min(bf_search_expect(search, &step->batch).slice, largest_slice);
    step->plan = bf_search_allowed(search, &step->batch, slice);
    step->ladder.fallback.kind = BF_MOVE_NONE;
    step->ladder.at_bottom = step->ladder.passed_heavy_check = false;
    step->ladder.doubts++;
    step->began_as_probe = bf_step_is_probe(step);
}

static bf_verdict accept_verdict(const bf_step_state *step, bf_verdict verdict) {
    if (verdict.slicing == BF_SLICING_UNKNOWN) verdict.slicing = BF_SLICING_UNCHECKED;
    if (step->ladder.doubts >= MAX_DOUBTS && verdict.slicing != BF_SLICING_IMPOSSIBLE)
        verdict.slicing = BF_SLICING_INEXACT;
    return verdict;
}

/* A size that the adviser chose for exact slices is no wish for inexact ones, so it is asked again.
 */
static void heed_verdict(bf_machine *machine, bool is_recounted) {
    bf_step_state *step = &machine->step;
    bool asks_again = machine->adviser.plan && step->verdict.slicing == BF_SLICING_INEXACT &&
                      step->ladder.ceiling < step->request.samples;
    if (asks_again) step->ladder.ceiling = step->request.samples;
    if (asks_again && step->advised) step->batch.remedies = BF_NO_REMEDIES;
    step->advised = false;
    int64_t multiple = step->rules.multiple;
    int64_t heavy_slice = step->batch.largest_heavy_slice;
    step->ladder.passed_heavy_check = step->plan.slice <= heavy_slice;
    bf_exactness_tighten(step, machine->options);
    if (is_recounted || asks_again)
        plan_anew(machine, step->ladder.ceiling);
    else if (step->is_kept_whole || step->rules.multiple != multiple ||
             step->batch.largest_heavy_slice > heavy_slice)
        plan_anew(machine, step->plan.slice);
    if (asks_again) take_advice(machine);
    if (step->advised) step->began_as_probe = bf_step_is_probe(step);
    step->ladder.passed_heavy_check &= step->verdict.slicing == BF_SLICING_EXACT;
    step->ladder.tried = bf_remedies_joined(step->ladder.tried, step->batch.remedies);
}

static bf_action after_check(bf_machine *machine, const bf_outcome *outcome) {
    bf_step_state *step = &machine->step;
    bool is_recounted = outcome->samples > 0 && (outcome->samples != step->request.samples ||
                                                 outcome->size != step->request.size);
    /* Slices that evaluation has kept were counted the old way. */
    bool is_too_late = is_recounted && step->first > 0;
    if (outcome->status != BF_OK || is_too_late) {
        roll_back(step, is_too_late ? &(bf_outcome){.status = BF_FAILED} : outcome);
        step->fault.in_check = true;
        return BF_ROLL_BACK;
    }
    bf_verdict before = step->verdict;
    step->ranks_exactness = BF_EXACT;
    step->verdict = accept_verdict(step, outcome->verdict);
    if (is_recounted) recount(step, outcome);
    if (is_recounted || before.slicing != step->verdict.slicing ||
        before.multiple != step->verdict.multiple) {
        heed_verdict(machine, is_recounted);
        emit(machine, BF_EVENT_VERDICT);
    }
    if (step->is_declined) return roll_back(step, &(bf_outcome){.status = BF_OK});
    step->is_checked = true;
    return step->request.in_lockstep ? propose(machine) : run_next_slice(step);
}

static bf_action after_update(bf_machine *machine, const bf_outcome *outcome) {
    return outcome->status == BF_OK ? conclude(machine, BF_OK) : roll_back(&machine->step, outcome);
}

static bf_action after_agreement(bf_machine *machine, const bf_outcome *agreed) {
    bf_step_state *step = &machine->step;
    step->blame = agreed->blame;
    if (step->phase == BF_PHASE_UPDATE) {
        bf_outcome own = *agreed;
        own.failed_remedies = step->vote.failed_remedies;
        return after_update(machine, &own);
    }
    step->follows_retries = agreed->follows_retries;
    step->is_any_rank_inexact = agreed->is_inexact;
    step->is_any_rank_unchecked = agreed->is_unchecked;
    if (agreed->status == BF_OK) return agreed->redo ? roll_back(step, agreed) : update(machine);
    step->exhausted = agreed->status == BF_SKIPPED || agreed->status == BF_GAVE_UP ||
                      agreed->status == BF_STOPPED;
    /* An error in another rank's update comes back from all, as they have all rolled it back. */
    if (step->fault.blame.is_another_ranks && step->vote.status == step->fault.status)
        step->blame = step->fault.blame;
    if (step->vote.status != BF_OK) return conclude(machine, agreed->status);
    step->phase = BF_PHASE_END;
    return roll_back(step, agreed);
}

static bf_action after_proposal(bf_machine *machine, const bf_outcome *agreed) {
    bf_step_state *step = &machine->step;
    if (agreed->status != BF_OK) {
        step->vote.status = BF_OK;
        return after_agreement(machine, agreed);
    }
    bf_move own = bf_step_attempt(step);
    bf_lockstep_adopt(step, machine->options, &agreed->proposal);
    if (step->advised && !bf_moves_match(own, bf_step_attempt(step)))
        bf_advice_object(&machine->adviser, step, BF_OBJECTION_LOCKSTEP);
    bf_action run = run_next_slice(step);
    return wants_check(step) && !step->is_checked ? BF_CHECK : run;
}

static bf_action reclaim(bf_step_state *step) {
    const bf_fault *fault = &step->fault;
    bool is_grave =
        fault->had_fit || fault->in_update || bf_step_smallest_slice(step) == fault->slice;
    step->reclaim = fault->was_probe                                 ? BF_RECLAIM_QUICK
                    : is_grave && !step->ladder.reclaimed_thoroughly ? BF_RECLAIM_THOROUGH
                                                                     : BF_RECLAIM_USUAL;
    step->ladder.reclaimed_thoroughly |= step->reclaim == BF_RECLAIM_THOROUGH;
    return BF_RECLAIM;
}

static bf_action redo(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    step->batch.samples = step->request.samples - step->first;
    step->move = bf_step_attempt(step);
    if (retry(machine) == BF_PROPOSE) return BF_PROPOSE;
    return wants_check(step) ? BF_CHECK : BF_RUN_SLICE;
}

static bf_action after_roll_back(bf_machine *machine, bf_status rolled_back) {
    bf_step_state *step = &machine->step;
    bf_fault *fault = &step->fault;
    if (rolled_back != BF_OK && fault->status != BF_DEVICE_LOST) {
        /* State that cannot be restored is lost, whatever stopped the restoring. */
        fault->status = BF_DEVICE_LOST;
        fault->suspect = step->exhausted = false;
    }
    if (step->phase == BF_PHASE_END) return conclude(machine, fault->status);
    if (fault->status == BF_OK) return step->is_declined ? end_by_move(machine) : redo(machine);
    /* An index that overflows kills the device. A restart with this knowledge begins below it. */
    if (fault->status == BF_DEVICE_LOST && !fault->in_update && !fault->had_fit)
        bf_search_note_too_large(&step->job->search, &step->batch, &step->plan);
    if (fault->suspect || bf_is_memory_fault(fault->status)) return reclaim(step);
    if (bf_step_is_torn(step))
        return conclude(machine, fault->status == BF_DEVICE_LOST ? BF_DEVICE_LOST : BF_TORN_UPDATE);
    return end_slices(machine, fault->status);
}

static bf_action after_reclaim(bf_machine *machine, const bf_outcome *outcome) {
    bf_step_state *step = &machine->step;
    step->reading = outcome->reading;
    if (step->reading.of_host) step->reading.free_bytes = step->reading.total_bytes = BF_UNKNOWN;
    /* A rollback may free what every step begins with, and a neighbour may have come since. */
    if (step->batch.free_bytes == BF_UNKNOWN || step->reading.free_bytes < step->batch.free_bytes)
        step->batch.free_bytes = step->reading.free_bytes;
    if (bf_step_is_torn(step))
        step->move = (bf_move){.kind = BF_MOVE_GIVE_UP};
    else
        bf_ladder_climb(step, machine->options, &machine->adviser, &machine->stop, outcome);
    emit(machine, BF_EVENT_FAULT);
    if (bf_step_is_torn(step)) return conclude(machine, BF_TORN_UPDATE);
    if (step->move.kind == BF_MOVE_TRY) return retry(machine);
    if (step->move.kind == BF_MOVE_WAIT) return BF_WAIT;
    return step->fault.suspect ? end_slices(machine, step->fault.status) : end_by_move(machine);
}

static void tell_of_commit(bf_machine *machine) {
    const bf_step_state *step = &machine->step;
    const bf_adviser *adviser = &machine->adviser;
    bf_move answer = adviser->on_commit(adviser->context, step, bf_step_attempt(step));
    if (answer.kind == BF_MOVE_STOP && !bf_stop_spares(&machine->stop, step))
        bf_stop_make_due(&machine->stop, adviser);
}

static bf_action after_measuring(bf_machine *machine, const bf_reading *reading) {
    machine->step.reading = *reading;
    if (machine->step.phase == BF_PHASE_START) return choose_plan(machine);
    if (machine->adviser.on_commit) tell_of_commit(machine);
    return BF_FINISH;
}

static bf_action start_planning(bf_machine *machine) {
    const bf_step_state *step = &machine->step;
    bool wants_reading =
        machine->adviser.plan || bf_search_wants_reading(&step->job->search, step->request.size);
    return wants_reading ? BF_MEASURE : choose_plan(machine);
}

static bf_action advance(bf_machine *machine, const bf_outcome *outcome) {
    bf_step_state *step = &machine->step;
    if (outcome->is_outrun) {
        step->request.in_lockstep = true;
        return roll_back(step, outcome);
    }
    switch (machine->action) {
    case BF_SURVEY: return start_planning(machine);
    case BF_MEASURE: return after_measuring(machine, &outcome->reading);
    case BF_PREPARE:
        if (outcome->status == BF_OK)
            return step->is_declined ? end_by_move(machine) : start_slices(machine);
        step->fault = (bf_fault){.status = outcome->status};
        return end_slices(machine, outcome->status);
    case BF_PROPOSE: return after_proposal(machine, outcome);
    case BF_CHECK: return after_check(machine, outcome);
    case BF_RUN_SLICE: return after_slice(machine, outcome);
    case BF_AGREE: return after_agreement(machine, outcome);
    case BF_UPDATE:
        if (!step->request.across_ranks) return after_update(machine, outcome);
        step->vote = *outcome;
        return BF_AGREE;
    case BF_ROLL_BACK: return after_roll_back(machine, outcome->status);
    case BF_RECLAIM: return after_reclaim(machine, outcome);
    case BF_WAIT:
        if (outcome->status != BF_OK) return end_slices(machine, outcome->status);
        step->waited_seconds += step->wait_seconds;
        step->batch.free_bytes = BF_UNKNOWN;
        return retry(machine);
    case BF_GIVE_UP:
    case BF_FINISH: break;
    }
    return BF_FINISH;
}

bf_action bf_machine_report(bf_machine *machine, const bf_outcome *outcome) {
    machine->step.microseconds = outcome->microseconds;
    machine->action = advance(machine, outcome);
    return machine->action;
}

bool bf_machine_owes_vote(const bf_machine *machine) {
    const bf_step_state *step = &machine->step;
    return step->request.across_ranks && step->phase != BF_PHASE_END && !bf_step_is_torn(step);
}

void bf_machine_abandon(bf_machine *machine) {
    bf_step_state *step = &machine->step;
    bool is_final = step->phase == BF_PHASE_END && machine->action != BF_ROLL_BACK;
    step->exhausted &= is_final;
    if (!is_final) conclude(machine, BF_INTERRUPTED);
    machine->action = BF_FINISH;
}

bf_status bf_request_check(const bf_request *request, const char *prefix, bf_error *error) {
    if (request->samples < 1 || request->samples > BF_MAX_SAMPLES)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "%ssamples must be from 1 to 2^40, not %" PRId64,
                       prefix, request->samples);
    if (request->size < 0)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "%ssize must be 0 or more, not %" PRId64, prefix,
                       request->size);
    if (request->min_slice < 0 || request->min_slice > BF_MAX_SAMPLES)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "%smin_slice must be from 0 to 2^40", prefix);
    if (strnlen(request->name, BF_MAX_NAME_BYTES + 1) > BF_MAX_NAME_BYTES)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "%sname is longer than %d bytes", prefix,
                       BF_MAX_NAME_BYTES);
    return BF_OK;
}

bf_status bf_request_take_sizes(bf_request *request, const int64_t *sizes, const char *prefix,
                                bf_error *error) {
    request->sizes = sizes;
    request->size = 0;
    for (int64_t i = 0; i < request->samples; i++) {
        if (sizes[i] < 0)
            return BF_FAIL(error, BF_INVALID_ARGUMENT,
                           "each of %ssizes must be 0 or more, not %" PRId64, prefix, sizes[i]);
        request->size = bf_max(request->size, sizes[i]);
    }
    return BF_OK;
}

bf_action bf_machine_begin(bf_machine *machine, const bf_request *request) {
    bf_step_state *step = &machine->step;
    memset(step, 0, sizeof *step);
    step->reading = BF_NO_READING;
    step->request = *request;
    step->job = bf_jobs_use(&machine->jobs, request->name);
    step->index = ++step->job->steps_begun;
    step->verdict = request->verdict;
    step->request.checks &= machine->options->exact != BF_EXACT_OFF;
    if (!step->request.checks && step->verdict.slicing == BF_SLICING_UNKNOWN)
        step->verdict.slicing = BF_SLICING_UNCHECKED;
    step->batch = (bf_batch){&step->rules,
                             &machine->offers,
                             request->samples,
                             request->size,
                             .accumulates = !request->evaluates,
                             .free_bytes = BF_UNKNOWN,
                             .is_modelled = machine->options->grow && !machine->lacks_model};
    step->batch.available = bf_step_offered(step);
    step->guard = machine->options->update_guard;
    step->ladder.ceiling = request->samples;
    bf_exactness_tighten(step, machine->options);
    machine->action = request->surveys ? BF_SURVEY : start_planning(machine);
    return machine->action;
}
