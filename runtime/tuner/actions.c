#include "actions.h"

#include <string.h>

#include "core/fill.h"
#include "record/messages.h"
#include "system/system.h"

/* How soon a wait notices an interruption from another thread. */
static const double NAP_SECONDS = 0.02;

static bool take_interruption(bf_tuner *tuner) {
    return atomic_load(&tuner->interrupted) && atomic_exchange(&tuner->interrupted, false);
}

static void mark_pool(bf_run *run) {
    if (run->tuner->pool) run->mark = bf_pool_begin_attempt(run->tuner->pool);
}

static bf_reading measure(const bf_run *run) {
    const bf_backend *backend = &run->tuner->registry.backend;
    bf_reading reading = BF_NO_READING;
    backend->measure(backend->context, &reading.free_bytes, &reading.total_bytes);
    if (run->tuner->pool) bf_pool_measure(run->tuner->pool, &run->mark, &reading);
    return reading;
}

static bf_status prepare(bf_run *run) {
    const bf_registry *registry = &run->tuner->registry;
    bf_status status = bf_registry_save(registry, BF_HOST_STATE);
    if (status == BF_OK) status = bf_registry_save(registry, BF_STATE);
    if (status == BF_OK && !run->step->request.evaluates)
        status = bf_registry_zero_gradients(registry);
    if (status != BF_OK)
        run->tuner->host->detail = "the back end could not save state and clear gradients";
    return status;
}

static double weigh(const bf_run *run, int64_t first, int64_t count) {
    double sum = run->job.weights ? 0 : (double)count;
    for (int64_t i = 0; run->job.weights && i < count; i++) sum += run->job.weights[first + i];
    return sum / run->total_weight;
}

/* Training leaves out a slice of weight 0, whose weighted mean would be 0 / 0. The others are
 * numbered without it, so that the caller still sees a first and a last. */
static int64_t count_slices_to_run(const bf_run *run) {
    const bf_plan *plan = &run->step->plan;
    if (!run->job.weights || run->step->request.evaluates) return plan->slices;
    int64_t slices = 0;
    for (int64_t i = 0, first = 0; i < plan->slices; i++) {
        int64_t count = bf_fill_count(run->step, i, first);
        slices += weigh(run, first, count) > 0;
        first += count;
    }
    return slices;
}

static bf_status confirm(const bf_run *run, bf_status returned) {
    const bf_backend *backend = &run->tuner->registry.backend;
    return returned == BF_OK ? backend->confirm_work(backend->context) : returned;
}

static bf_status run_slice(bf_run *run) {
    const bf_step_state *step = run->step;
    bool evaluates = step->request.evaluates;
    if (step->slice_index == 0) {
        run->slices_run = step->slices_done;
        run->slices_to_run = step->slices_done + count_slices_to_run(run);
    }
    bf_status status =
        step->slice_index == 0 ? bf_own_remedies_apply(&run->tuner->remedies, &step->batch) : BF_OK;
    if (step->slice_index == 0 || evaluates) mark_pool(run);
    if (status != BF_OK) return status;
    if (take_interruption(run->tuner)) return BF_INTERRUPTED;
    double weight = weigh(run, step->first, step->count);
    if (weight == 0 && !evaluates) return BF_OK;
    bf_slice slice = {.struct_size = sizeof slice,
                      .first = step->first,
                      .count = step->count,
                      .weight = weight,
                      .index = run->slices_run++,
                      .slices = run->slices_to_run,
                      .attempt = step->attempts,
                      .remedies = step->batch.remedies.levels};
    status = confirm(run, run->job.run_slice(run->job.user, &slice));
    if (status != BF_OK || evaluates) return status;
    return bf_registry_accumulate(&run->tuner->registry, weight);
}

static bf_status vet_gradients(bf_run *run) {
    if (!run->job.check_finite && run->job.max_grad_norm == 0) return BF_OK;
    bool finite = true;
    bf_status status = bf_registry_vet_gradients(&run->tuner->registry, run->job.max_grad_norm,
                                                 &finite, &run->grad_norm);
    if (status != BF_OK || finite) return status;
    run->tuner->host->detail = "a gradient is infinite or NaN, so there was no update";
    return BF_FAILED;
}

/* Every rank must come here, so an interruption waits for the next step. */
static bf_status sum_gradients(const bf_tuner *tuner) {
    const bf_ranks *ranks = &tuner->agreement.ranks;
    const bf_tensor_list *gradients = &tuner->registry.roles[BF_GRADIENT];
    return ranks->sum(ranks->user, gradients->tensors, gradients->count);
}

static void agree(const bf_run *run, bf_outcome *outcome) {
    *outcome = bf_agreement_reach(&run->tuner->agreement, &run->step->vote, NULL);
    if (run->tuner->agreement.is_cut_off) run->tuner->host->detail = BF_CUT_OFF;
}

static void update(bf_run *run, bf_outcome *outcome) {
    bf_tuner *tuner = run->tuner;
    run->parameters_saved = false;
    outcome->undoable = true;
    if (run->step->request.across_ranks)
        outcome->status = sum_gradients(tuner);
    else
        outcome->status = take_interruption(tuner) ? BF_INTERRUPTED : BF_OK;
    if (outcome->status == BF_OK) outcome->status = vet_gradients(run);
    if (outcome->status != BF_OK || !run->job.update) return;
    if (tuner->registry.roles[BF_PARAMETER].count > 0 && run->step->guard != BF_GUARD_NONE) {
        outcome->status = bf_registry_save(&tuner->registry, BF_PARAMETER);
        if (outcome->status != BF_OK) return;
        run->parameters_saved = true;
    }
    outcome->undoable = run->parameters_saved;
    outcome->status = confirm(run, run->job.update(run->job.user));
}

static bf_status restore(const bf_run *run) {
    const bf_registry *registry = &run->tuner->registry;
    bf_status status = bf_registry_restore(registry, BF_STATE);
    if (status == BF_OK && run->step->undo_update && run->parameters_saved)
        status = bf_registry_restore(registry, BF_PARAMETER);
    if (status == BF_OK && !run->step->request.evaluates)
        status = bf_registry_zero_gradients(registry);
    return status;
}

/* The caller's roll_back comes before the pool's, since it may release blocks itself. A torn
 * update keeps its blocks: the half that was applied may point to them. */
static bf_status roll_back(bf_run *run) {
    bf_tuner *tuner = run->tuner;
    const bf_backend *backend = &tuner->registry.backend;
    bf_status status = backend->recover(backend->context);
    if (run->job.roll_back) run->job.roll_back(run->job.user);
    if (tuner->pool && !bf_step_is_torn(run->step)) bf_pool_roll_back(tuner->pool, &run->mark);
    bf_registry_restore(&tuner->registry, BF_HOST_STATE);
    if (status == BF_OK) status = restore(run);
    if (status == BF_OK) status = backend->recover(backend->context);
    if (status != BF_OK)
        run->tuner->host->detail =
            "the device is lost or a stream is being captured, so state was not restored";
    return status;
}

static void warn_if_nothing_rolls_back(const bf_run *run) {
    bf_tuner *tuner = run->tuner;
    if (tuner->host->warned_of_no_rollback || run->step->request.evaluates || run->job.roll_back ||
        tuner->registry.roles[BF_GRADIENT].count > 0)
        return;
    tuner->host->warned_of_no_rollback = true;
    bf_log_write(&tuner->host->log, BF_LOG_WARNING,
                 "no gradient is registered and the job has no roll_back, so a retry adds to what "
                 "the failed attempt left, unless the first slice clears it");
}

/* Registered tensors are allocated already, so what matters is whether they leave much room. */
static bf_holdings count_holdings(const bf_registry *registry, const bf_reading *reading) {
    return (bf_holdings){.weight_bytes = bf_registry_bytes(registry, BF_PARAMETER),
                         .gradient_bytes = bf_registry_bytes(registry, BF_GRADIENT),
                         .fit = reading->free_bytes == BF_UNKNOWN
                                    ? registry->roles[BF_GRADIENT].count > 0
                                    : reading->free_bytes > bf_max(reading->held_bytes, 0)};
}

/* The caller's caches go first, since they may hold pool blocks. */
static void reclaim(const bf_run *run, bf_outcome *outcome) {
    warn_if_nothing_rolls_back(run);
    outcome->freed_own_cache = bf_caches_reclaim(&run->tuner->caches);
    outcome->freed_allocator_cache =
        run->tuner->pool && bf_pool_reclaim(run->tuner->pool, &run->mark);
    outcome->reading = measure(run);
    bf_host_state_holdings(run->tuner->host,
                           count_holdings(&run->tuner->registry, &outcome->reading));
}

static bf_status wait_for_memory(const bf_run *run) {
    double ends_at = bf_system_seconds() + run->step->wait_seconds;
    while (!take_interruption(run->tuner)) {
        double seconds_left = ends_at - bf_system_seconds();
        if (seconds_left <= 0) return BF_OK;
        bf_system_sleep(seconds_left < NAP_SECONDS ? seconds_left : NAP_SECONDS);
    }
    return BF_INTERRUPTED;
}

static void give_up(const bf_run *run) {
    if (!run->job.give_up) return;
    const bf_host *host = run->tuner->host;
    char message[BF_EXPLANATION_BYTES];
    bf_messages_explain(&host->log, run->step, host->detail, message, sizeof message);
    run->job.give_up(run->job.user, message);
}

static void carry_out(bf_run *run, bf_action action, bf_outcome *outcome) {
    switch (action) {
    case BF_SURVEY:
    case BF_MEASURE: outcome->reading = measure(run); break;
    case BF_PREPARE: outcome->status = prepare(run); break;
    case BF_RUN_SLICE: outcome->status = run_slice(run); break;
    case BF_AGREE: agree(run, outcome); break;
    case BF_UPDATE: update(run, outcome); break;
    case BF_ROLL_BACK: outcome->status = roll_back(run); break;
    case BF_RECLAIM: reclaim(run, outcome); break;
    case BF_WAIT: outcome->status = wait_for_memory(run); break;
    case BF_GIVE_UP: give_up(run); break;
    case BF_PROPOSE:
    case BF_CHECK:
    case BF_FINISH: break;
    }
}

/* In halves: for the whole, GCC picks an instruction whose start costs a sixth of a quiet step. */
static void clear(bf_outcome *outcome) {
    memset(outcome, 0, sizeof *outcome / 2);
    memset((char *)outcome + sizeof *outcome / 2, 0, sizeof *outcome / 2);
}

void bf_run_to_finish(bf_run *run, bf_action action) {
    while (action != BF_FINISH) {
        bf_outcome outcome;
        clear(&outcome);
        carry_out(run, action, &outcome);
        if (bf_claim_is_inherited(&run->tuner->claim)) return;
        outcome.failed_remedies = bf_own_remedies_take_failed(&run->tuner->remedies);
        action = bf_host_report(run->tuner->host, &outcome);
    }
}
