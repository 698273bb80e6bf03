#include "search.h"

enum {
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
    MAX_MODEL_MISSES = 6,
};

/* More than any reading, and small enough for a journal to hold it exactly. */
static const int64_t ANY_ROOM = INT64_C(1) << 52;

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return bf_min(bf_max(value, low), high);
}

static const bf_observation *smallest_failure(const bf_search *search, const bf_batch *batch) {
    return bf_observations_smallest(&search->failures, bf_slice_load(batch, 1, true));
}

/* No curve suits a job whose memory jumps with the size, but enough observations do. */
static bool trusts_model(const bf_search *search) {
    return search->model_misses < MAX_MODEL_MISSES;
}

/* The model speaks where it has scaled from another size or reading. Elsewhere the observations
 * say the same, and more, since they compare across sets of remedies. */
static bf_forecast forecast_for(const bf_search *search, const bf_batch *batch) {
    bf_forecast forecast = {.is_scaled = false};
    if (batch->is_modelled) forecast = bf_model_forecast(&search->model, batch);
    if (forecast.is_scaled && trusts_model(search)) return forecast;
    const bf_observation *failure = smallest_failure(search, batch);
    if (failure) return (bf_forecast){.failure = *failure};
    return forecast.is_scaled ? forecast : (bf_forecast){.failure.load.slice = INT64_MAX};
}

/* A slice that was too large stays barred under any remedy. */
static int64_t smallest_barred_slice(const bf_search *search, const bf_batch *batch) {
    bf_load any = {.size = batch->size, .accumulating = true};
    const bf_observation *barred = bf_observations_smallest(&search->too_large, any);
    return barred ? barred->load.slice : INT64_MAX;
}

bf_plan bf_search_allowed(const bf_search *search, const bf_batch *batch, int64_t slice) {
    if (search->too_large.count > 0)
        slice = bf_min(slice, smallest_barred_slice(search, batch) - 1);
    return bf_plan_make(batch->rules, batch->samples, slice);
}

bool bf_search_has_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    return bf_observations_find_heavier(&search->fits, bf_plan_load(batch, plan)) != NULL;
}

static bool expects_fit(const bf_search *search, const bf_batch *batch, const bf_forecast *forecast,
                        const bf_plan *plan) {
    if (!forecast->is_scaled) return bf_search_has_fit(search, batch, plan);
    return plan->slice <= (plan->slices == 1 ? forecast->whole : forecast->slice);
}

bool bf_search_expects_fit(const bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_forecast forecast = forecast_for(search, batch);
    return expects_fit(search, batch, &forecast, plan);
}

static int64_t largest_fit_below(const bf_search *search, const bf_batch *batch, int64_t slice) {
    return bf_observations_largest_below(&search->fits, bf_slice_load(batch, slice, true));
}

/* Halve, or take a size that is expected to fit if that costs less than one more failure would. */
static bf_plan plan_below(const bf_search *search, const bf_batch *batch,
                          const bf_forecast *forecast, int64_t failed_slice) {
    bf_plan half = bf_search_allowed(search, batch, (failed_slice + 1) / 2);
    int64_t fit_slice = forecast->is_scaled && forecast->slice < failed_slice
                            ? forecast->slice
                            : largest_fit_below(search, batch, failed_slice);
    if (fit_slice == 0) return half;
    bf_plan fit = bf_search_allowed(search, batch, fit_slice);
    bool is_adjacent = bf_plan_next_larger(batch->rules, &fit).slice >= half.slice;
    return is_adjacent || bf_step_cost(&fit) <= bf_step_cost(&half) + bf_failure_cost(&half) ? fit
                                                                                             : half;
}

static int64_t smallest_failed_slice(const bf_search *search, const bf_batch *batch,
                                     const bf_forecast *forecast) {
    return bf_min(forecast->failure.load.slice, smallest_barred_slice(search, batch));
}

bf_plan bf_search_fall_back(const bf_search *search, const bf_batch *batch, const bf_plan *failed) {
    if (search->steady.step.chosen > 0)
        return bf_search_allowed(search, batch,
                                 bf_steady_fall_back(&search->steady, failed->slice));
    bf_forecast forecast = forecast_for(search, batch);
    int64_t failed_slice = bf_min(failed->slice, smallest_failed_slice(search, batch, &forecast));
    /* After a fault, a forecast counts for no more than what has been seen to fit. After two, it
     * may only speed the halving up. */
    int64_t seen = largest_fit_below(search, batch, failed_slice);
    if (seen > 0) forecast.slice = bf_min(forecast.slice, seen);
    if (search->steady.step.first_failed > failed->slice)
        forecast.slice = bf_min(forecast.slice, (failed->slice + 1) / 2);
    return plan_below(search, batch, &forecast, failed_slice);
}

bool bf_search_has_fallback(const bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_plan next = bf_search_fall_back(search, batch, plan);
    return bf_search_expects_fit(search, batch, &next);
}

/* One failure that no longer holds discredits all that were met in the same shortage or later. */
static void end_shortage(bf_search *search, int64_t since) {
    bf_observations_remove_since(&search->failures, since);
    search->changed_at = search->step;
    search->drops_in_a_row = 0;
    search->room_came_back = true;
}

/* A remedy that lasts, such as optimizer state that stays offloaded, frees memory between steps.
 * That must not pass for the end of the shortage, so from here on only what comes on top counts. */
static void discount_relief(bf_search *search, const bf_reading *reading) {
    int64_t relieved =
        bf_min(reading->free_bytes, search->room_at_fault - bf_max(reading->held_bytes, 0));
    for (int i = 0; i < search->failures.count; i++) {
        int64_t *then = &search->failures.items[i].free_bytes;
        if (*then != BF_UNKNOWN) *then = bf_max(*then, relieved);
    }
    search->room_at_fault = 0;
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

bool bf_search_is_probe_due(const bf_search *search, const bf_observation *failure,
                            int64_t last_probe, int64_t shortest, int64_t risk, const bf_plan *safe,
                            bool has_reading) {
    int64_t longest = MAX_INTERVAL;
    if (!has_reading)
        longest = clamp(risk * PROBE_SHARE / bf_step_cost(safe), MIN_BLIND_INTERVAL, MAX_INTERVAL);
    shortest = is_creeping(search) ? longest : bf_max(shortest, MIN_INTERVAL);
    return is_due(search, failure->since, last_probe, shortest, longest);
}

bool bf_search_may_be_blip(const bf_search *search, const bf_observation *failure) {
    return failure->since == search->drop.step && search->step == failure->since + 1 &&
           !is_creeping(search);
}

/* Many drops last for one step only. The next step finds out, with the smallest size that failed,
 * unless a whole step at that size would cost more than risking the size from before the drop. */
static bf_plan test_for_blip(const bf_search *search, const bf_batch *batch, const bf_plan *probe) {
    bf_plan before = bf_search_allowed(search, batch, search->drop.slice);
    return 2 * (bf_step_cost(probe) - bf_step_cost(&before)) > bf_failure_cost(&before) ? before
                                                                                        : *probe;
}

/* The whole batch holds no earlier gradients, so it may fit where slices do not. That is likely
 * when the first slice passed and a later one failed. */
static bool is_whole_due(const bf_search *search, const bf_observation *failure) {
    int64_t shortest = failure->load.accumulating ? MIN_INTERVAL : MIN_WHOLE_INTERVAL;
    return is_due(search, failure->since, search->whole_failed_at, shortest, MAX_INTERVAL);
}

/* Gives a size that failed another chance, if its time has come. */
static bool retry_failure(const bf_search *search, const bf_batch *batch,
                          const bf_observation *failure, const bf_plan *safe, const bf_plan *top,
                          bool has_reading, bf_plan *probe) {
    if (failure->load.slice > top->slice) return false;
    bf_plan below = bf_search_allowed(search, batch, failure->load.slice - 1);
    *probe = bf_plan_next_larger(batch->rules, &below);
    if (probe->slice > top->slice) *probe = *top;
    if (bf_search_may_be_blip(search, failure)) {
        *probe = test_for_blip(search, batch, probe);
        return true;
    }
    /* No sooner than the extra slices have cost as much as a failed probe would. */
    int64_t risk = bf_failure_cost(probe);
    int64_t break_even = risk / bf_max(1, bf_step_cost(safe) - bf_step_cost(top));
    bool is_slice_due = bf_search_is_probe_due(search, failure, search->probe_failed_at, break_even,
                                               risk, safe, has_reading);
    /* With readings, the model has ruled the whole batch out if a first slice has failed. */
    bool is_whole_open =
        failure->load.accumulating || !batch->is_modelled || batch->free_bytes == BF_UNKNOWN;
    /* What a policy makes of the whole batch is one more probe of slices, so it takes their turn.
     */
    bool takes_whole = is_slice_due == (search->whole_was_cut != 0) && top->slices == 1 &&
                       batch->accumulates && is_whole_open && is_whole_due(search, failure);
    if (takes_whole) *probe = *top;
    return is_slice_due || takes_whole;
}

static bf_plan bisect(const bf_search *search, const bf_batch *batch, const bf_plan *safe,
                      int64_t failed_slice) {
    bf_plan middle = bf_search_allowed(search, batch, (safe->slice + failed_slice) / 2);
    if (middle.slice <= safe->slice) middle = bf_plan_next_larger(batch->rules, safe);
    return middle.slice < failed_slice ? middle : *safe;
}

void bf_search_begin_step(bf_search *search, bool grow, const bf_reading *reading) {
    search->step++;
    if (!grow || reading->free_bytes == BF_UNKNOWN) return;
    if (search->room_at_fault > 0) discount_relief(search, reading);
    heed_reading(search, reading->free_bytes);
}

static bool expects_top(const bf_search *search, const bf_batch *batch, const bf_forecast *forecast,
                        const bf_plan *top) {
    bf_plan uncut = bf_plan_make(batch->rules, batch->samples, batch->samples);
    if (uncut.slice < smallest_failed_slice(search, batch, forecast)) return true;
    return expects_fit(search, batch, forecast, top) ||
           (forecast->is_scaled && top->slices == 1 && bf_model_is_unsure(&search->model, batch) &&
            !smallest_failure(search, batch));
}

bf_plan bf_search_expect(const bf_search *search, const bf_batch *batch) {
    bf_plan top = bf_search_allowed(search, batch, batch->samples);
    bf_forecast forecast = forecast_for(search, batch);
    if (expects_top(search, batch, &forecast, &top)) return top;
    return plan_below(search, batch, &forecast, smallest_failed_slice(search, batch, &forecast));
}

bf_plan bf_search_choose(bf_search *search, const bf_batch *batch, bool grow, bool has_reading) {
    bool aim_high = search->room_came_back;
    search->room_came_back = false;
    int64_t steady = bf_steady_begin_step(&search->steady, &search->model, batch);
    if (steady > 0) return bf_search_allowed(search, batch, steady);
    if (!bf_search_knows_limits(search))
        return bf_plan_make(batch->rules, batch->samples, batch->samples);

    bf_plan top = bf_search_allowed(search, batch, batch->samples);
    bf_forecast forecast = forecast_for(search, batch);
    if (expects_top(search, batch, &forecast, &top)) return top;

    int64_t failed_slice = smallest_failed_slice(search, batch, &forecast);
    bf_plan safe = plan_below(search, batch, &forecast, failed_slice);
    /* With the model, slices that keep flapping are the steady rule's business. */
    if (!grow || (!batch->is_modelled && !bf_search_may_probe(search))) return safe;
    if (aim_high && !forecast.is_scaled) return bf_search_allowed(search, batch, failed_slice - 1);
    /* No reading shows that the curve is wrong where nothing has failed yet. */
    has_reading &= !forecast.is_scaled || forecast.is_near;
    bf_plan probe;
    if (retry_failure(search, batch, &forecast.failure, &safe, &top, has_reading, &probe))
        return probe;
    if (!expects_fit(search, batch, &forecast, &safe)) return safe;
    return bisect(search, batch, &safe, failed_slice);
}

/* A size that fails again before it has paid for its failure is best left alone for a while. */
static void weigh_drop(bf_search *search, const bf_plan *landed) {
    const bf_drop *drop = &search->drop;
    double saved = (double)drop->steps_held * (double)(landed->slices - drop->slices);
    bool flapping =
        landed->slices > drop->slices && saved * BF_SLICE_OVERHEAD < (double)drop->wasted;
    search->patience = flapping ? bf_min(search->patience * 2 + 1, MAX_INTERVAL) : 0;
}

static void add_fit(bf_search *search, bf_load load) {
    if (!bf_observations_keep_heaviest(&search->fits, load)) return;
    /* Only the smallest slices can run against such an observation: it came from an odd sample. */
    bf_observations_remove_lighter(&search->too_large, load);
    const bf_observation *disproved = bf_observations_find_lighter(&search->failures, load);
    if (!disproved) return;
    end_shortage(search, disproved->since);
    search->model_misses = 0;
}

/* Whether to take a surprise of the model's for a change of room. That is sure only if plain
 * observations contradict each other too. */
static bool heeds_surprise(bf_search *search, bool is_sure) {
    search->model_misses = is_sure ? 0 : bf_min(search->model_misses + 1, MAX_MODEL_MISSES);
    return trusts_model(search);
}

void bf_search_note_fit(bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    if (search->drop.step == search->step) weigh_drop(search, plan);
    bf_load load = bf_plan_load(batch, plan);
    int64_t changed_at = search->changed_at;
    add_fit(search, load);
    if (!batch->is_modelled) return;
    bf_steady_note_fit(&search->steady, &search->model, batch, plan, search->step);
    if (search->model.failures.count == 0) return;
    int64_t since = bf_model_note_fit(&search->model, batch, load);
    if (since != BF_UNKNOWN && heeds_surprise(search, search->changed_at != changed_at))
        end_shortage(search, since);
}

/* An update that has never needed a remedy is not worth an observation. */
void bf_search_note_update_fit(bf_search *search, const bf_batch *batch) {
    bf_load load = bf_update_load(batch);
    if (load.remedies.bits != 0 || bf_observations_find_lighter(&search->failures, load) ||
        bf_observations_find_lighter(&search->fits, load))
        add_fit(search, load);
}

void bf_search_note_relief(bf_search *search, const bf_reading *reading) {
    if (reading->free_bytes == BF_UNKNOWN) return;
    int64_t held_bytes =
        reading->held_bytes == BF_UNKNOWN ? ANY_ROOM : bf_min(reading->held_bytes, ANY_ROOM);
    search->room_at_fault = bf_min(bf_min(reading->free_bytes, ANY_ROOM) + held_bytes, ANY_ROOM);
}

/* Tells whether the failure is news. */
static bool add_failure(bf_search *search, bf_load load, bool is_new_shortage, int64_t free_bytes) {
    bf_observations *failures = &search->failures;
    bf_observations_remove_heavier(&search->fits, load, 0);
    if (bf_observations_find_lighter(failures, load)) return false;
    is_new_shortage |= failures->count == 0;
    int64_t since = is_new_shortage ? search->step : failures->items[failures->count - 1].since;
    bf_observations_remove_heavier(failures, load, since);
    bf_observations_add(failures, (bf_observation){load, since, free_bytes});
    return true;
}

void bf_search_note_failure(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                            int64_t index, int64_t free_bytes) {
    bf_load load = bf_slice_load(batch, plan->slice, index > 0);
    bf_forecast forecast = forecast_for(search, batch);
    bool had_fit = bf_search_has_fit(search, batch, plan);
    bool dropped = search->drop.step == search->step || (had_fit && !forecast.is_scaled);
    if (batch->is_modelled) {
        bool is_surprise = bf_model_note_failure(&search->model, batch, load, search->step,
                                                 dropped || had_fit ? NULL : &search->fits);
        if (had_fit || (is_surprise && !dropped))
            dropped |= heeds_surprise(search, had_fit) && is_surprise;
        bf_steady_note_failure(&search->steady, &search->model, batch, plan, dropped);
    }
    if (dropped && search->drop.step != search->step) {
        search->drop = (bf_drop){search->step, plan->slice, plan->slices,
                                 search->step - search->changed_at, 0};
        search->drops_in_a_row++;
        search->changed_at = search->step;
    }
    if (dropped) search->drop.wasted += bf_failure_cost(plan);
    if (plan->slices == 1) search->whole_failed_at = search->step;
    bool is_news = add_failure(search, load, dropped, free_bytes);
    if (forecast.is_scaled) is_news = plan->slice < forecast.failure.load.slice;
    if (!is_news) search->probe_failed_at = search->step;
}

void bf_search_note_advice(bf_search *search, const bf_plan *suggested, const bf_plan *advised) {
    if (suggested->slices > 1) return;
    search->whole_was_cut = advised->slices > 1;
    if (search->whole_was_cut && bf_search_knows_limits(search))
        search->whole_failed_at = search->step;
}

void bf_search_note_update_failure(bf_search *search, const bf_batch *batch, int64_t free_bytes) {
    add_failure(search, bf_update_load(batch), true, free_bytes);
}

bool bf_search_note_strain(bf_search *search, const bf_batch *batch, const bf_plan *plan,
                           bool strained) {
    search->strained_in_a_row = strained ? search->strained_in_a_row + 1 : 0;
    if (!strained) return false;
    bf_load load = bf_plan_load(batch, plan);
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

bool bf_search_is_barred(const bf_search *search, bf_load load) {
    for (int i = 0; i < search->too_large.count; i++) {
        bf_load barred = search->too_large.items[i].load;
        if (search->too_large.items[i].since != BF_FROM_PROFILE) barred.remedies = load.remedies;
        if (bf_load_within(barred, load)) return true;
    }
    return false;
}

/* A profile does not tell a kill from an overflow, and this run now has. */
void bf_search_note_too_large(bf_search *search, const bf_batch *batch, const bf_plan *plan) {
    bf_load load = {.size = batch->size, .slice = plan->slice};
    bf_search_bar(search, load, BF_FROM_THIS_RUN);
    if (!bf_search_is_barred(search, bf_slice_load(batch, plan->slice, false)))
        bf_observations_add(&search->too_large, (bf_observation){load, BF_FROM_THIS_RUN, 0});
}

void bf_search_note_exhausted(bf_search *search, bool in_update) {
    if (!in_update) search->model.failures.count = 0;
    for (int i = search->failures.count - 1; i >= 0; i--)
        if (search->failures.items[i].load.in_update == in_update)
            bf_observations_remove(&search->failures, i);
}
