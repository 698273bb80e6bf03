/* The life of a remedy.
 *
 * Every observation holds the remedies that were in force. What fit also fits with more of them,
 * and what failed also fails with fewer. So one list of each serves all sets, and the search for a
 * slice size runs unchanged under whichever set is chosen here.
 *
 * Up, within one step: once the smallest slices or the update have failed, remedies rise a quarter
 * at a time, cheapest first, and each stays on while the next is added. That finds some attempt
 * that fits in few tries, but may end with more than it takes.
 *
 * Down, one probe a step: each remedy in turn is left out, or bisected between the level that fit
 * and the highest that failed. When all are as low as they can be, one is lowered all the same from
 * time to time. If that fits, the shortage is over, and the search forgets its failures. The
 * next step starts with none, as a probe: what has fit is still there to go back to.
 *
 * A step of a size at which the smallest slices have not failed needs none of this. It has a
 * remedy only by choice: see pace.c. */
#include "remedy_search.h"

#include <math.h>

/* A failed probe of the update loses a whole step's gradients, so it is rarer. */
enum { RUNGS = 4, MIN_UPDATE_INTERVAL = 16 };

static bf_batch with(const bf_batch *batch, bf_remedy_set remedies) {
    bf_batch changed = *batch;
    changed.remedies = remedies;
    return changed;
}

static double cost_of(const bf_batch *batch, const bf_plan *plan) {
    double permille = 1000;
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (batch->remedies.levels[i] > 0)
            permille += (double)bf_max(batch->offers->items[i].cost_permille, 1) *
                        batch->remedies.levels[i] / batch->available.levels[i];
    return permille * (double)bf_step_cost(plan);
}

static int rung_height(const bf_batch *batch, int place) {
    return (batch->available.levels[place] + RUNGS - 1) / RUNGS;
}

bool bf_remedies_raise(bf_batch *batch, bf_remedy_set mask) {
    const struct bf_offer *offers = batch->offers->items;
    int cheapest = -1;
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        if (!mask.levels[i] || batch->remedies.levels[i] >= batch->available.levels[i]) continue;
        if (cheapest < 0 || offers[i].cost_permille < offers[cheapest].cost_permille) cheapest = i;
    }
    if (cheapest < 0) return false;
    int level = batch->remedies.levels[cheapest] + rung_height(batch, cheapest);
    batch->remedies.levels[cheapest] = (uint8_t)bf_min(level, batch->available.levels[cheapest]);
    return true;
}

/* A load that killed an earlier run. Unlike an index that overflows, a remedy may save it. */
static bool has_killed(const bf_search *search, bf_load load) {
    for (int i = 0; i < search->too_large.count; i++) {
        const bf_observation *barred = &search->too_large.items[i];
        if (barred->since == BF_FROM_PROFILE && bf_load_within(barred->load, load)) return true;
    }
    return false;
}

static bool is_hopeless(const bf_search *search, const bf_batch *batch, bool in_update) {
    bf_plan smallest = bf_plan_make(batch->rules, batch->samples, 1);
    bf_load load = in_update ? bf_update_load(batch) : bf_plan_load(batch, &smallest);
    return bf_observations_find_lighter(&search->failures, load) || has_killed(search, load);
}

bool bf_remedies_escalate(const bf_search *search, bf_batch *batch, bool in_update) {
    while (is_hopeless(search, batch, in_update))
        if (!bf_remedies_raise(batch, bf_batch_helping(batch, in_update))) return false;
    return true;
}

/* Of what has fit and what is not known to fail, the cheapest that includes batch->remedies. */
static void settle(const bf_search *search, bf_batch *batch, bool in_update) {
    const bf_batch given = *batch;
    bf_plan expected = bf_search_expect(search, &given);
    double lowest = is_hopeless(search, &given, in_update) ? INFINITY : cost_of(&given, &expected);
    bf_remedies_escalate(search, batch, in_update);
    for (int i = 0; i < search->fits.count; i++) {
        bf_load fit = search->fits.items[i].load;
        if (fit.in_update != in_update || !bf_remedies_within(fit.remedies, given.available))
            continue;
        bf_batch tried = with(&given, bf_remedies_joined(given.remedies, fit.remedies));
        bf_plan plan = in_update ? expected : bf_search_allowed(search, &tried, fit.slice);
        bool applies = in_update || bf_load_within(bf_plan_load(&tried, &plan), fit);
        if (!applies || cost_of(&tried, &plan) >= lowest) continue;
        lowest = cost_of(&tried, &plan);
        batch->remedies = tried.remedies;
    }
}

void bf_remedies_choose(const bf_search *search, bf_batch *batch) {
    if (batch->available.bits == 0 || !bf_search_knows_limits(search)) return;
    if (batch->accumulates) settle(search, batch, true);
    settle(search, batch, false);
}

bool bf_remedies_weigh(bf_search *search, bf_batch *batch, bool *is_timed) {
    bf_remedy_set optional =
        bf_remedies_masked(batch->offers->if_faster, bf_batch_helping(batch, false));
    if ((batch->available.bits & optional.bits) == 0 || !bf_search_knows_limits(search))
        return false;
    bf_batch plain = with(batch, BF_NO_REMEDIES);
    plain.available.bits &= ~optional.bits;
    bf_remedies_choose(search, &plain);
    if (is_hopeless(search, &plain, false) ||
        (batch->accumulates && is_hopeless(search, &plain, true)) ||
        bf_search_expect(search, &plain).slices == 1)
        return false;
    bf_remedy_set chosen = bf_pace_choose(&search->pace, batch, search->step, is_timed);
    batch->remedies = bf_remedies_joined(plain.remedies, chosen);
    return chosen.bits != 0;
}

/* The newest fit of a similar size that had more of a remedy than `load`, for no reason that is
 * still known. */
static const bf_load *find_unexplained(const bf_search *search, const bf_batch *batch,
                                       bf_load load) {
    if (bf_observations_find_heavier(&search->fits, load)) return NULL;
    for (int i = search->fits.count - 1; i >= 0; i--) {
        const bf_load *fit = &search->fits.items[i].load;
        bf_load without = *fit;
        without.remedies = load.remedies;
        if (fit->in_update == load.in_update && fit->size >= load.size &&
            fit->size / 2 <= load.size && !bf_remedies_within(fit->remedies, load.remedies) &&
            bf_remedies_within(fit->remedies, batch->available) &&
            !bf_observations_find_lighter(&search->failures, without))
            return fit;
    }
    return NULL;
}

bool bf_remedies_recall(const bf_search *search, bf_batch *batch, bf_plan *plan) {
    const bf_batch given = *batch;
    const bf_load *fit = bf_search_has_fallback(search, &given, plan)
                             ? NULL
                             : find_unexplained(search, &given, bf_plan_load(&given, plan));
    *plan = fit ? bf_search_allowed(search, &given, bf_min(fit->slice, plan->slice))
                : bf_search_expect(search, &given);
    if (fit) batch->remedies = bf_remedies_joined(given.remedies, fit->remedies);
    fit = given.accumulates ? find_unexplained(search, &given, bf_update_load(&given)) : NULL;
    if (fit) batch->remedies = bf_remedies_joined(batch->remedies, fit->remedies);
    return batch->remedies.bits != given.remedies.bits && bf_search_has_fit(search, batch, plan);
}

/* An attempt with less of one remedy. */
typedef struct {
    bf_batch batch;
    bf_plan plan;
    const bf_observation *failure; /* that speaks against it, or NULL */
    bool has_killed;
} withdrawal;

static const bf_observation *find_failure(const bf_search *search, const bf_batch *batch,
                                          const bf_plan *plan) {
    const bf_observation *failure =
        batch->accumulates ? bf_observations_find_lighter(&search->failures, bf_update_load(batch))
                           : NULL;
    return failure ? failure
                   : bf_observations_find_lighter(&search->failures, bf_plan_load(batch, plan));
}

/* Its slices are as small as they can be while it stays the cheaper attempt. */
static withdrawal lower(const bf_search *search, const bf_batch *batch, const bf_plan *plan,
                        int place, int level) {
    withdrawal less = {.batch = *batch, .plan = *plan};
    less.batch.remedies.levels[place] = (uint8_t)level;
    while (bf_batch_helping(batch, false).levels[place]) {
        bf_plan half = bf_search_allowed(search, batch, (less.plan.slice + 1) / 2);
        if (half.slice >= less.plan.slice || cost_of(&less.batch, &half) >= cost_of(batch, plan))
            break;
        less.plan = half;
    }
    less.failure = find_failure(search, &less.batch, &less.plan);
    /* The whole batch holds no earlier gradients, so it may fit where slices do not. */
    if (less.failure && !find_failure(search, &less.batch, plan)) {
        less.plan = *plan;
        less.failure = NULL;
    }
    less.has_killed = has_killed(search, bf_plan_load(&less.batch, &less.plan));
    return less;
}

static bool is_untried(const withdrawal *less) {
    return !less->failure && !less->has_killed;
}

static bool trim(const bf_search *search, const bf_batch *batch, const bf_plan *plan, int place,
                 withdrawal *less) {
    int level = batch->remedies.levels[place];
    if (level == 0) return false;
    *less = lower(search, batch, plan, place, 0);
    for (int failed = 0; !is_untried(less) && failed < level - 1;) {
        failed = (failed + level) / 2;
        *less = lower(search, batch, plan, place, failed);
    }
    return is_untried(less);
}

/* They take turns, since one may be needed for good and another only for a while. */
static int next_in_turn(const bf_search *search, bf_remedy_set remedies) {
    int places[BF_MAX_REMEDIES] = {0};
    int count = 0;
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (remedies.levels[i] > 0) places[count++] = i;
    return places[search->withdrawals % bf_max(count, 1)];
}

static bool retry_without(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                          bool has_reading, withdrawal *less) {
    int place = next_in_turn(search, batch->remedies);
    int level = batch->remedies.levels[place] - rung_height(batch, place);
    *less = lower(search, batch, plan, place, (int)bf_max(level, 0));
    if (less->has_killed || !less->failure) {
        search->withdrawals++;
        return false;
    }
    bool in_update = less->failure->load.in_update;
    int64_t risk = in_update ? bf_step_cost(plan) : bf_failure_cost(&less->plan);
    if (!bf_search_may_be_blip(search, less->failure) &&
        !bf_search_is_probe_due(search, less->failure, search->withdrawn_at,
                                in_update ? MIN_UPDATE_INTERVAL : 0, risk, plan, has_reading))
        return false;
    search->withdrawals++;
    search->withdrawn_at = search->step;
    return true;
}

bool bf_remedies_withdraw(bf_search *search, bf_batch *batch, bf_plan *plan, bool has_reading) {
    if (batch->remedies.bits == 0 || !bf_search_may_probe(search) ||
        !bf_search_has_fit(search, batch, plan))
        return false;
    withdrawal less;
    bool is_found = false;
    for (int place = BF_MAX_REMEDIES - 1; place >= 0 && !is_found; place--)
        is_found = trim(search, batch, plan, place, &less);
    if (!is_found && !retry_without(search, batch, plan, has_reading, &less)) return false;
    *batch = less.batch;
    *plan = less.plan;
    return true;
}
