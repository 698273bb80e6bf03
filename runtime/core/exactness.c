/* A step is tight or loose. A tight one makes only attempts that are exact, and a loose one takes
 * any slices. The search and the ladder run unchanged in both, under other rules:
 *
 * - Where slices are known not to be exact, a tight step's smallest slice is the whole batch, so
 *   the ladder goes straight to the remedies.
 * - Where that is not known yet, it plans slices, and the host checks before it runs the first. A
 *   fault in the check is that attempt's fault.
 *
 * A step becomes loose when the smallest tight attempt has failed with every remedy. That failure
 * is an observation like any other, so later steps start loose, and probe it from time to time. */
#include "exactness.h"

#include "remedy_search.h"

/* Its probe is a whole step with every remedy, and its success starts the search afresh. */
enum { MIN_PROBE_INTERVAL = 16 };

const char *const bf_slicing_names[] = {"unchecked",        "unknown", "exact",
                                        "exact_with_batch", "inexact", "impossible"};

static int64_t common_multiple(int64_t left, int64_t right) {
    int64_t divisor = left;
    for (int64_t rest = right; rest > 0;) {
        int64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return left / divisor > BF_MAX_SAMPLES / right ? BF_MAX_SAMPLES : left / divisor * right;
}

static bf_slice_rules loose_rules(const bf_step_state *step, const bf_options *options) {
    bf_slice_rules rules = options->rules;
    rules.min_slice = bf_max(rules.min_slice, step->request.min_slice);
    if (step->verdict.multiple > 1)
        rules.multiple = common_multiple(rules.multiple, step->verdict.multiple);
    rules.most_slices = step->most_slices;
    return rules;
}

static bool keeps_whole(const bf_step_state *step, const bf_options *options) {
    bf_slicing slicing = step->verdict.slicing;
    if (slicing == BF_SLICING_UNCHECKED)
        return options->exact == BF_EXACT_REQUIRE && !step->request.evaluates;
    if (slicing == BF_SLICING_INEXACT) return options->exact != BF_EXACT_OFF;
    return slicing == BF_SLICING_IMPOSSIBLE;
}

static bool can_be_cut(const bf_step_state *step, const bf_options *options) {
    bf_slice_rules rules = loose_rules(step, options);
    return bf_plan_make(&rules, step->batch.samples, 1).slices > 1;
}

int64_t bf_exactness_most_slices(const bf_step_state *step, const bf_options *options) {
    bf_slice_rules rules = loose_rules(step, options);
    rules.most_slices = 0;
    return bf_plan_make(&rules, step->batch.samples, 1).slices;
}

/* A check takes two of the smallest slices at once. */
static int64_t largest_heavy_slice(const bf_step_state *step) {
    if (step->is_loose) return 0;
    if (step->verdict.slicing == BF_SLICING_EXACT_WITH_BATCH) return step->request.samples - 1;
    if (step->verdict.slicing != BF_SLICING_UNKNOWN) return 0;
    return bf_min(bf_step_smallest_slice(step), step->request.samples - 1);
}

void bf_exactness_set_rules(bf_step_state *step, const bf_options *options, bool is_loose) {
    step->is_loose = is_loose;
    step->rules = loose_rules(step, options);
    step->is_kept_whole = !is_loose && keeps_whole(step, options) && can_be_cut(step, options);
    if (step->is_kept_whole) step->rules.min_slice = step->request.samples;
    step->batch.largest_heavy_slice = largest_heavy_slice(step);
}

bool bf_exactness_may_loosen(const bf_step_state *step, const bf_options *options) {
    bf_slicing slicing = step->verdict.slicing;
    if (step->is_loose || options->exact != BF_EXACT_PREFER) return false;
    return (slicing == BF_SLICING_UNKNOWN || slicing == BF_SLICING_EXACT_WITH_BATCH ||
            slicing == BF_SLICING_INEXACT) &&
           can_be_cut(step, options);
}

bool bf_exactness_yields_to(const bf_step_state *step, const bf_options *options, int64_t slice) {
    return step->verdict.slicing == BF_SLICING_INEXACT && slice < step->request.samples &&
           bf_exactness_may_loosen(step, options);
}

void bf_exactness_tighten(bf_step_state *step, const bf_options *options) {
    bf_exactness_set_rules(step, options, false);
    if (bf_exactness_yields_to(step, options,
                               bf_min(options->rules.max_slice, step->ladder.ceiling)))
        bf_exactness_set_rules(step, options, true);
}

/* The attempt that needs the least memory under the rules in force. */
static bf_batch least_of(const bf_step_state *step, bf_plan *plan) {
    bf_batch least = step->batch;
    least.remedies = bf_remedies_joined(
        least.remedies, bf_remedies_masked(least.available, bf_batch_helping(&least, false)));
    *plan = bf_plan_make(&step->rules, least.samples, 1);
    return least;
}

static const bf_observation *find_obstacle(const bf_step_state *step) {
    bf_plan plan;
    bf_batch least = least_of(step, &plan);
    return bf_observations_find_lighter(&step->job->search.failures, bf_plan_load(&least, &plan));
}

/* The whole batch is never heavy, so it may have fit where the smallest slices have not. */
static bool is_out_of_reach(const bf_step_state *step) {
    const bf_search *search = &step->job->search;
    bf_plan plan;
    bf_batch least = least_of(step, &plan);
    bf_plan top = bf_search_allowed(search, &least, least.samples);
    if (bf_search_has_fit(search, &least, &top)) return false;
    return find_obstacle(step) || bf_search_is_barred(search, bf_plan_load(&least, &plan));
}

void bf_exactness_settle(bf_step_state *step, const bf_options *options) {
    const bf_search *search = &step->job->search;
    if (!bf_search_knows_limits(search)) return;
    if (bf_exactness_may_loosen(step, options) && is_out_of_reach(step)) {
        bf_exactness_set_rules(step, options, true);
        step->batch.remedies = BF_NO_REMEDIES;
    }
    bf_remedies_choose(search, &step->batch);
}

bf_remedy_set bf_exactness_loosen(bf_step_state *step, const bf_options *options) {
    bf_exactness_set_rules(step, options, true);
    step->ladder.at_bottom = false;
    bf_batch afresh = step->batch;
    afresh.remedies = BF_NO_REMEDIES;
    bf_remedies_choose(&step->job->search, &afresh);
    return afresh.remedies;
}

bool bf_exactness_probe(bf_step_state *step, const bf_options *options, bool has_reading) {
    bf_search *search = &step->job->search;
    if (!step->is_loose || !bf_search_may_probe(search) ||
        !bf_search_has_fit(search, &step->batch, &step->plan))
        return false;
    bf_exactness_tighten(step, options);
    const bf_observation *obstacle = step->is_loose ? NULL : find_obstacle(step);
    bf_plan plan;
    bf_batch least = least_of(step, &plan);
    if (!obstacle ||
        !bf_search_is_probe_due(search, obstacle, search->exact_probed_at, MIN_PROBE_INTERVAL,
                                bf_failure_cost(&plan), &step->plan, has_reading)) {
        bf_exactness_set_rules(step, options, true);
        return false;
    }
    search->exact_probed_at = search->step;
    step->batch = least;
    step->plan = plan;
    return true;
}
