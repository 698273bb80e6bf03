/* The search takes each fault for news. Where the room changes every few steps and no reading shows
 * it, that news is stale at once, and it is cheaper to keep to one first slice: either one that
 * always fits, or a large one that fails now and then.
 *
 * A job is restless once its faults have cost more than one part in WASTE_SHARE for some time. From
 * then on this rule and the search take turns. The one whose steps have cost less gets long turns,
 * and the other short ones, so seldom that they lose one part in TRIAL_SHARE. The job is calm again
 * when nothing that has fit has failed for CALM_STEPS.
 *
 * This rule is a bandit. Each failure makes the slice just below it a candidate. A step shows what
 * every candidate up to its first slice would have cost, and the next step takes the one with the
 * lowest mean, less a bonus for having been seen little. What was seen fades, so larger slices are
 * tried again. */
#include "steady.h"

#include <batchfit/step.h>
#include <math.h>

enum {
    WASTE_SHARE = 40,
    RESTLESS_STEPS = 512,
    CALM_STEPS = 1024,
    TRIAL_STEPS = 32,
    TRIAL_SHARE = 200,
    MEMORY_STEPS = 2048,
    GUESSES = 8,
    /* Candidates differ by at least one part in this. */
    SPACING = 16,
    /* A new candidate starts as the next larger one, seen for at most this many steps. */
    INHERITED_STEPS = 4,
};

/* About how much the costs of steps differ, as a share of their mean. */
static const double SPREAD = 0.6;

/* Costs are stored in parts of the whole batch's. A score holds a mean cost above a count of steps,
 * both in fixed point, and in so few bits that any reader of JSON keeps them. */
enum { COST_UNIT = 1 << 20, MAX_COST = 63, SEEN_UNIT = 1 << 12, SEEN_SPAN = 1 << 26 };

typedef struct {
    double mean, seen;
} score;

static score score_of(const bf_observation *candidate) {
    int64_t mean = candidate->since / SEEN_SPAN;
    return (score){(double)mean / COST_UNIT, (double)(candidate->since % SEEN_SPAN) / SEEN_UNIT};
}

static int64_t stored_cost(double cost) {
    return (int64_t)(fmin(cost, MAX_COST) * COST_UNIT);
}

static int64_t stored_score(score given) {
    return stored_cost(given.mean) * SEEN_SPAN + (int64_t)(given.seen * SEEN_UNIT);
}

static double relative(int64_t cost, const bf_batch *batch) {
    return (double)cost / (double)(batch->samples + BF_SLICE_OVERHEAD);
}

/* The smallest candidate of at least `slice` samples, or NULL. */
static const bf_observation *find_from(const bf_steady *steady, const bf_scale *scale,
                                       int64_t slice, int64_t *found) {
    const bf_observation *smallest = NULL;
    *found = INT64_MAX;
    for (int i = 0; i < steady->candidates.count; i++) {
        const bf_observation *candidate = &steady->candidates.items[i];
        int64_t own = bf_scale_slice(scale, candidate);
        if (!bf_scale_suits(scale, candidate) || own < slice || own >= *found) continue;
        smallest = candidate;
        *found = own;
    }
    return smallest;
}

static void propose(bf_steady *steady, const bf_scale *scale, int64_t slice) {
    int64_t above;
    const bf_observation *next = find_from(steady, scale, slice - slice / SPACING, &above);
    if (above <= slice) return;
    score inherited = next ? score_of(next) : (score){0, 0};
    inherited.seen = fmin(inherited.seen, INHERITED_STEPS);
    bf_observation added = {scale->load, stored_score(inherited), scale->free_bytes};
    added.load.slice = bf_min(slice, above - above / SPACING);
    /* The first is the whole batch, which no failure would bring back. */
    if (steady->candidates.count == BF_MAX_OBSERVATIONS)
        bf_observations_remove(&steady->candidates, 1);
    bf_observations_add(&steady->candidates, added);
    steady->step.proposed++;
}

int64_t bf_steady_begin_step(bf_steady *steady, const bf_model *model, const bf_batch *batch) {
    steady->step = (bf_steady_step){0};
    if (!steady->has_turn || !batch->is_modelled) return 0;
    bf_scale scale = bf_model_scale(model, batch);
    if (!find_from(steady, &scale, 0, &steady->step.floor)) propose(steady, &scale, BF_MAX_SAMPLES);
    steady->step.proposed = 0;
    double least = INFINITY;
    for (int i = 0; i < steady->candidates.count; i++) {
        const bf_observation *candidate = &steady->candidates.items[i];
        double root = sqrt(score_of(candidate).seen);
        double hope = score_of(candidate).mean * root / (root + SPREAD);
        if (!bf_scale_suits(&scale, candidate) || hope >= least) continue;
        least = hope;
        steady->step.chosen = bf_max(bf_scale_slice(&scale, candidate), 1);
    }
    return steady->step.chosen;
}

/* Stopping at the floor finds out whether it still is one. */
int64_t bf_steady_fall_back(const bf_steady *steady, int64_t failed) {
    int64_t half = (failed + 1) / 2;
    return steady->step.floor < failed ? bf_max(steady->step.floor, half) : half;
}

void bf_steady_note_failure(bf_steady *steady, const bf_model *model, const bf_batch *batch,
                            const bf_plan *plan, bool is_drop) {
    bf_steady_step *step = &steady->step;
    if (step->first_failed == 0) step->first_failed = plan->slice;
    step->last_failed = plan->slice;
    step->wasted += bf_failure_cost(plan);
    step->has_dropped |= is_drop;
    if (step->chosen == 0 || plan->slice == 1) return;
    bf_scale scale = bf_model_scale(model, batch);
    propose(steady, &scale, plan->slice - 1);
}

/* Of a step that starts at `slice`, where `limit` samples fit. */
static int64_t cost_from(const bf_steady *steady, const bf_batch *batch, int64_t slice,
                         int64_t limit) {
    int64_t cost = 0;
    bf_plan plan = bf_plan_make(batch->rules, batch->samples, slice);
    for (int64_t failed = INT64_MAX; plan.slice > limit && plan.slice < failed;) {
        cost += bf_failure_cost(&plan);
        failed = plan.slice;
        plan = bf_plan_make(batch->rules, batch->samples, bf_steady_fall_back(steady, failed));
    }
    return cost + bf_step_cost(&plan);
}

/* The limit lay between the slice that fit and the one that failed. The guesses crowd towards the
 * lower end, since falling back aims at a limit that has been met before. */
static double expected_cost(const bf_steady *steady, const bf_batch *batch, int64_t slice,
                            int64_t fit) {
    int64_t gap = bf_max(steady->step.last_failed - fit, 0);
    int64_t guesses = slice > fit ? GUESSES : 1;
    double cost = 0;
    for (int64_t i = 0; i < guesses; i++) {
        int64_t limit = fit + gap * (2 * i + 1) * (2 * i + 1) / (4 * guesses * guesses);
        cost += relative(cost_from(steady, batch, slice, limit), batch);
    }
    return cost / (double)guesses;
}

/* A candidate is not judged by the step that proposed it, which is sure to be a bad one. A policy
 * may have cut the chosen slice, and is taken to cut the other candidates to the same. */
static void score_candidates(bf_steady *steady, const bf_model *model, const bf_batch *batch,
                             const bf_plan *fit) {
    const bf_steady_step *step = &steady->step;
    bf_scale scale = bf_model_scale(model, batch);
    int64_t first = bf_max(step->first_failed, fit->slice);
    for (int i = 0; i < steady->candidates.count - step->proposed; i++) {
        bf_observation *candidate = &steady->candidates.items[i];
        if (!bf_scale_suits(&scale, candidate)) continue;
        int64_t slice = bf_scale_slice(&scale, candidate);
        score own = score_of(candidate);
        own.seen -= own.seen / MEMORY_STEPS;
        if (step->chosen > 0 && slice <= step->chosen) {
            own.seen++;
            own.mean +=
                (expected_cost(steady, batch, bf_min(slice, first), fit->slice) - own.mean) /
                own.seen;
        }
        candidate->since = stored_score(own);
    }
}

static double mean_paid(const bf_steady *steady, bool has_turn) {
    return (double)steady->paid[has_turn] / (double)bf_max(steady->steps[has_turn], 1);
}

/* A lead counts for no longer than a few times the steps that it rests on. */
static void end_turn(bf_steady *steady, int64_t step) {
    bool own = steady->has_turn != 0;
    double lead = mean_paid(steady, !own) / fmax(mean_paid(steady, own), 1) - 1;
    bool goes_on = steady->is_trial && lead > 0;
    double longest = fmin(4 * (double)steady->steps[!own], MEMORY_STEPS);
    steady->turn_ends_at =
        step + (goes_on ? (int64_t)fmin(lead * TRIAL_STEPS * TRIAL_SHARE, longest) : TRIAL_STEPS);
    steady->is_trial = !goes_on;
    steady->has_turn = goes_on ? own : !own;
}

static void note_cost(bf_steady *steady, double cost, int64_t step) {
    bool own = steady->has_turn != 0;
    steady->paid[own] += stored_cost(cost);
    if (++steady->steps[own] >= MEMORY_STEPS) {
        steady->paid[own] /= 2;
        steady->steps[own] /= 2;
    }
    if (step >= steady->turn_ends_at) end_turn(steady, step);
}

/* A drop counts as a whole step on top, for the small slices that follow it. */
static void note_trouble(bf_steady *steady, const bf_plan *plan, int64_t step) {
    int64_t steps = steady->step.wasted * WASTE_SHARE / bf_step_cost(plan);
    steps += steady->step.has_dropped ? WASTE_SHARE : 0;
    steady->calm_at = bf_min(bf_max(steady->calm_at, step) + steps, step + RESTLESS_STEPS);
    if (steady->calm_at < step + RESTLESS_STEPS || !steady->step.has_dropped) return;
    steady->is_restless = steady->has_turn = steady->is_trial = true;
    steady->turn_ends_at = step + TRIAL_STEPS;
}

void bf_steady_note_fit(bf_steady *steady, const bf_model *model, const bf_batch *batch,
                        const bf_plan *plan, int64_t step) {
    if (!steady->is_restless) {
        if (steady->step.wasted > 0) note_trouble(steady, plan, step);
    } else if (step > steady->calm_at) {
        *steady = (bf_steady){0};
    } else {
        if (steady->step.has_dropped) steady->calm_at = step + CALM_STEPS;
        score_candidates(steady, model, batch, plan);
        note_cost(steady, relative(bf_step_cost(plan) + steady->step.wasted, batch), step);
    }
    steady->step = (bf_steady_step){0};
}
