#include "search.h"

enum {
    /* Probes are paced by a rough cost: a slice takes as long as its samples and this many more. */
    SLICE_OVERHEAD = 16,
    MIN_INTERVAL = 4,
    MAX_INTERVAL = 256,
    /* Without readings only probes show that memory is back, so cheap ones are kept frequent: the
     * interval stops growing once they take one part in PROBE_SHARE of the work. */
    PROBE_SHARE = 200,
    MIN_BLIND_INTERVAL = 16,
    MIN_WHOLE_INTERVAL = 128,
    CREEPING_DROPS = 3,
    /* One flush of the allocator may only follow a change of shapes. */
    MAX_STRAINED_STEPS = 3,
    /* Readings are noisy, so free memory must rise by one part in this to count. */
    READING_NOISE = 8,
};

static const bf_load NO_LOAD = {0, 0, false};

static bf_load load_of(const bf_batch *batch, const bf_plan *plan) {
    return (bf_load){batch->size, plan->slice, batch->accumulates && plan->slices > 1};
}

static int64_t step_cost(const bf_plan *plan) {
    return plan->samples + SLICE_OVERHEAD * plan->slices;
}

static int64_t failure_cost(const bf_plan *plan) {
    return plan->slice + SLICE_OVERHEAD;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return bf_min(bf_max(value, low), high);
}

static int64_t smallest_slice(const bf_observations *observations, int64_t size) {
    const bf_observation *observation = bf_observations_smallest(observations, size);
    return observation ? observation->load.slice : INT64_MAX;
}

bf_plan bf_search_allowed(const bf_search *search, const bf_batch *batch, int64_t slice) {
    if (search->too_large.count > 0)
        slice = bf_min(slice, smallest_slice(&search->too_large, batch->size) - 1);
    return bf_plan_make(batch->rules, batch->samples, slice);
}

bool bf_search_has_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    return bf_observations_find_heavier(&search->fits, load_of(batch, plan)) != NULL;
}

/* Halve, or take a size that is known to fit if that costs less than one more failure would. */
static bf_plan plan_below(const bf_search *search, const bf_batch *batch, int64_t failed_slice) {
    bf_plan half = bf_search_allowed(search, batch, (failed_slice + 1) / 2);
    bf_load failed = {batch->size, failed_slice, batch->accumulates};
    int64_t fit_slice = bf_observations_largest_below(&search->fits, failed);
    if (fit_slice == 0) return half;
    bf_plan fit = bf_search_allowed(search, batch, fit_slice);
    bool is_adjacent = bf_plan_next_larger(batch->rules, &fit).slice >= half.slice;
    return is_adjacent || step_cost(&fit) <= step_cost(&half) + failure_cost(&half) ? fit : half;
}

static int64_t smallest_failed_slice(const bf_search *search, const bf_batch *batch) {
    return bf_min(smallest_slice(&search->failures, batch->size),
                  smallest_slice(&search->too_large, batch->size));
}

bf_plan bf_search_fall_back(const bf_search *search, const bf_batch *batch, const bf_plan *failed) {
    return plan_below(search, batch, bf_min(failed->slice, smallest_failed_slice(search, batch)));
}

bool bf_search_has_fallback(const bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_plan next = bf_search_fall_back(search, batch, plan);
    return bf_search_has_fit(search, batch, &next);
}

/* One failure that no longer holds discredits all that were met in the same shortage or later. */
static void end_shortage(bf_search *search, int64_t since) {
    bf_observations_remove_heavier(&search->failures, NO_LOAD, since);
    search->changed_at = search->step;
    search->drops_in_a_row = 0;
    search->room_came_back = true;
}

static void heed_reading(bf_search *search, int64_t free_bytes) {
    for (int i = search->failures.count - 1; i >= 0; i--) {
        int64_t then = search->failures.items[i].free_bytes;
        if (then == BF_UNKNOWN || free_bytes - then <= then / READING_NOISE) continue;
        bf_observations_remove(&search->failures, i);
        search->drops_in_a_row = 0;
        search->room_came_back = true;
    }
}

/* Waiting for as long as the failure had lasted at the last probe doubles the interval. */
static bool is_due(const bf_search *search, int64_t since, int64_t last_probe, int64_t shortest,
                   int64_t longest) {
    int64_t interval = clamp(last_probe - since, shortest, longest);
    return search->step - bf_max(last_probe, since) >= interval;
}

/* A leak brings drop after drop, and none of them ends. */
static bool is_creeping(const bf_search *search) {
    return search->drops_in_a_row > CREEPING_DROPS;
}

static bool is_probe_due(const bf_search *search, const bf_observation *failure,
                         const bf_plan *safe, const bf_plan *probe, const bf_plan *top,
                         bool has_reading) {
    int64_t longest = MAX_INTERVAL;
    if (!has_reading)
        longest = clamp(failure_cost(probe) * PROBE_SHARE / step_cost(safe), MIN_BLIND_INTERVAL,
                        MAX_INTERVAL);
    /* No sooner than the extra slices have cost as much as a failed probe would. */
    int64_t break_even = failure_cost(probe) / bf_max(1, step_cost(safe) - step_cost(top));
    int64_t shortest = is_creeping(search) ? longest : bf_max(break_even, MIN_INTERVAL);
    return is_due(search, failure->since, search->probe_failed_at, shortest, longest);
}

/* Many drops last for one step only. The next step finds out, with the smallest size that failed,
 * unless a whole step at that size would cost more than risking the size from before the drop. */
static bf_plan test_for_blip(const bf_search *search, const bf_batch *batch, const bf_plan *probe) {
    bf_plan before = bf_search_allowed(search, batch, search->drop.slice);
    return 2 * (step_cost(probe) - step_cost(&before)) > failure_cost(&before) ? before : *probe;
}

/* The whole batch holds no earlier gradients, so it may fit where slices do not. That is likely
 * when the first slice passed and a later one failed. */
static bool is_whole_due(const bf_search *search, const bf_observation *failure) {
    int64_t shortest = failure->load.accumulating ? MIN_INTERVAL : MIN_WHOLE_INTERVAL;
    return is_due(search, failure->since, search->whole_failed_at, shortest, MAX_INTERVAL);
}

/* Gives a size that failed another chance, if its time has come. */
static bool retry_failure(const bf_search *search, const bf_batch *batch, const bf_plan *safe,
                          const bf_plan *top, bool has_reading, bf_plan *probe) {
    const bf_observation *failure = bf_observations_smallest(&search->failures, batch->size);
    if (!failure || failure->load.slice > top->slice) return false;
    bf_plan below = bf_search_allowed(search, batch, failure->load.slice - 1);
    *probe = bf_plan_next_larger(batch->rules, &below);
    if (probe->slice > top->slice) *probe = *top;
    if (failure->since == search->drop.step && search->step == failure->since + 1 &&
        !is_creeping(search)) {
        *probe = test_for_blip(search, batch, probe);
        return true;
    }
    if (is_probe_due(search, failure, safe, probe, top, has_reading)) return true;
    *probe = *top;
    return top->slices == 1 && batch->accumulates && is_whole_due(search, failure);
}

static bf_plan bisect(const bf_search *search, const bf_batch *batch, const bf_plan *safe,
                      int64_t failed_slice) {
    bf_plan middle = bf_search_allowed(search, batch, (safe->slice + failed_slice) / 2);
    if (middle.slice <= safe->slice) middle = bf_plan_next_larger(batch->rules, safe);
    return middle.slice < failed_slice ? middle : *safe;
}

bf_plan bf_search_choose(bf_search *search, const bf_batch *batch, bool grow, int64_t free_bytes) {
    search->step++;
    if (search->failures.count == 0 && search->too_large.count == 0) {
        search->room_came_back = false;
        return bf_plan_make(batch->rules, batch->samples, batch->samples);
    }
    if (grow && free_bytes != BF_UNKNOWN) heed_reading(search, free_bytes);
    bool aim_high = search->room_came_back;
    search->room_came_back = false;

    bf_plan top = bf_search_allowed(search, batch, batch->samples);
    int64_t failed_slice = smallest_failed_slice(search, batch);
    bf_plan uncut = bf_plan_make(batch->rules, batch->samples, batch->samples);
    if (uncut.slice < failed_slice || bf_search_has_fit(search, batch, &top)) return top;

    bf_plan safe = plan_below(search, batch, failed_slice);
    if (!grow || search->step - search->drop.step <= search->patience) return safe;
    if (aim_high) return bf_search_allowed(search, batch, failed_slice - 1);
    bf_plan probe;
    if (retry_failure(search, batch, &safe, &top, free_bytes != BF_UNKNOWN, &probe)) return probe;
    if (!bf_search_has_fit(search, batch, &safe)) return safe;
    return bisect(search, batch, &safe, failed_slice);
}

/* A size that fails again before it has paid for its failure is best left alone for a while. */
static void weigh_drop(bf_search *search, const bf_plan *landed) {
    const bf_drop *drop = &search->drop;
    double saved = (double)drop->steps_held * (double)(landed->slices - drop->slices);
    bool flapping = landed->slices > drop->slices && saved * SLICE_OVERHEAD < (double)drop->wasted;
    search->patience = flapping ? bf_min(search->patience * 2 + 1, MAX_INTERVAL) : 0;
}

void bf_search_note_fit(bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_load load = load_of(batch, plan);
    if (search->drop.step == search->step) weigh_drop(search, plan);
    if (!bf_observations_keep_heaviest(&search->fits, load)) return;
    /* Only the smallest slices can run against such an observation: it came from an odd sample. */
    bf_observations_remove_lighter(&search->too_large, load);
    const bf_observation *disproved = bf_observations_find_lighter(&search->failures, load);
    if (disproved) end_shortage(search, disproved->since);
}

void bf_search_note_failure(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                            int64_t index, int64_t free_bytes) {
    bf_load load = {batch->size, plan->slice, batch->accumulates && index > 0};
    if (search->drop.step != search->step && bf_search_has_fit(search, batch, plan)) {
        search->drop = (bf_drop){search->step, plan->slice, plan->slices,
                                 search->step - search->changed_at, 0};
        search->drops_in_a_row++;
        search->changed_at = search->step;
    }
    bool dropped = search->drop.step == search->step;
    if (dropped) search->drop.wasted += failure_cost(plan);
    if (plan->slices == 1) search->whole_failed_at = search->step;
    bf_observations_remove_heavier(&search->fits, load, 0);

    bf_observations *failures = &search->failures;
    if (bf_observations_find_lighter(failures, load)) {
        search->probe_failed_at = search->step;
        return;
    }
    bool is_new_shortage = dropped || failures->count == 0;
    int64_t since = is_new_shortage ? search->step : failures->items[failures->count - 1].since;
    bf_observations_remove_heavier(failures, load, since);
    bf_observations_add(failures, (bf_observation){load, since, free_bytes});
}

bool bf_search_note_strain(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                           bool strained) {
    search->strained_in_a_row = strained ? search->strained_in_a_row + 1 : 0;
    if (!strained) return false;
    bf_load load = load_of(batch, plan);
    bool was_probe = bf_observations_find_lighter(&search->failures, load) != NULL;
    if (!was_probe && search->strained_in_a_row < MAX_STRAINED_STEPS) return false;
    search->strained_in_a_row = 0;
    /* Without its fit it is no drop, and so is not tested for a blip. */
    bf_observations_remove_heavier(&search->fits, load, 0);
    bf_search_note_failure(search, batch, plan, plan->slices - 1, BF_UNKNOWN);
    return true;
}

void bf_search_bar(bf_search *search, bf_load load, bf_origin origin) {
    bf_observations_remove_heavier(&search->fits, load, 0);
    bf_observations *observations = &search->too_large;
    if (bf_observations_keep_lightest(observations, load))
        observations->items[observations->count - 1].since = origin;
}

void bf_search_note_too_large(bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_search_bar(search, (bf_load){batch->size, plan->slice, false}, BF_FROM_THIS_RUN);
}

void bf_search_note_exhausted(bf_search *search) {
    search->failures.count = 0;
}
