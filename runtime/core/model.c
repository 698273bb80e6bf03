/* The search's own observations are facts about one size, and go when the reading changes. The
 * model keeps those nearest to the limit for longer, and puts them on one scale: a slice's weight
 * is its share of the room, by the job's curve. All that fit is lighter than all that failed, so
 * the heaviest fit and the lightest failure bracket the limit for any size and any reading.
 *
 * A surprise is a fit that is heavier than a failure, or the reverse. If some curve puts everything
 * in order again, the old one was wrong. If none does, the room has changed in a way that readings
 * do not show, and the older observations give way.
 *
 * Each set of remedies has its own observations, from its first failure on. They share the curve.
 */
#include "model.h"

#include <batchfit/step.h>
#include <stdlib.h>

/* Fits, and failures, for one set of remedies. */
enum { MAX_ALIKE = 32 };

/* Sizes and readings are near if they differ by one part in this. */
enum { NEAR_SHARE = 16 };

/* Of two sizes, beyond which a failure at the larger says little about the smaller. */
static const double FAR_RATIO = 2;

/* Weights that differ by less are the same. */
static const double ROUNDING = 1e-12;

/* Either all slices are heavy, or only the smallest, which the model then leaves out. */
bf_scale bf_model_scale(const bf_model *model, const bf_batch *batch) {
    return (bf_scale){&model->curve, bf_slice_load(batch, bf_max(batch->samples - 1, 1), true),
                      batch->free_bytes,
                      bf_curve_share(&model->curve, batch->size, batch->free_bytes)};
}

static double samples_like(const bf_scale *scale, const bf_observation *observation) {
    double samples = bf_curve_weight(scale->curve, observation) / scale->share;
    return samples < 2 * (double)BF_MAX_SAMPLES ? samples : 2 * (double)BF_MAX_SAMPLES;
}

int64_t bf_scale_slice(const bf_scale *scale, const bf_observation *observation) {
    return (int64_t)(samples_like(scale, observation) * (1 + ROUNDING));
}

static bool is_elsewhere(const bf_observation *observation, const bf_batch *batch) {
    return observation->load.size != batch->size || observation->free_bytes != batch->free_bytes;
}

/* With less free memory, the slice that fits shrinks at least in proportion. */
static bool is_near(const bf_observation *failure, const bf_batch *batch) {
    return llabs(failure->load.size - batch->size) <= batch->size / NEAR_SHARE &&
           failure->free_bytes >= batch->free_bytes - batch->free_bytes / NEAR_SHARE;
}

bf_forecast bf_model_forecast(const bf_model *model, const bf_batch *batch) {
    bf_scale scale = bf_model_scale(model, batch);
    bf_forecast forecast = {.failure.load.slice = INT64_MAX};
    for (int i = 0; i < model->failures.count; i++) {
        const bf_observation *failure = &model->failures.items[i];
        if (!bf_scale_suits(&scale, failure)) continue;
        forecast.is_scaled |= is_elsewhere(failure, batch);
        forecast.is_near |= is_near(failure, batch);
        int64_t slice = (int64_t)(samples_like(&scale, failure) * (1 - ROUNDING)) + 1;
        if (slice >= forecast.failure.load.slice) continue;
        forecast.failure = *failure;
        forecast.failure.load.slice = slice;
    }
    for (int i = 0; i < model->fits.count && forecast.failure.load.slice < INT64_MAX; i++) {
        const bf_observation *fit = &model->fits.items[i];
        if (!bf_scale_suits(&scale, fit)) continue;
        forecast.is_scaled |= is_elsewhere(fit, batch);
        int64_t slice = bf_scale_slice(&scale, fit);
        forecast.whole = bf_max(forecast.whole, slice);
        if (slice < forecast.failure.load.slice) forecast.slice = bf_max(forecast.slice, slice);
    }
    return forecast;
}

/* It would fit if the curve were steeper by one power of the size. */
bool bf_model_is_unsure(const bf_model *model, const bf_batch *batch) {
    bf_scale scale = bf_model_scale(model, batch);
    for (int i = 0; i < model->failures.count; i++) {
        const bf_observation *failure = &model->failures.items[i];
        double ratio = (double)failure->load.size / (double)bf_max(batch->size, 1);
        if (bf_scale_suits(&scale, failure) &&
            (ratio <= FAR_RATIO || samples_like(&scale, failure) * ratio <= (double)batch->samples))
            return false;
    }
    return true;
}

bool bf_model_wants_reading(const bf_model *model) {
    for (int i = 0; i < model->failures.count; i++)
        if (model->failures.items[i].free_bytes != BF_UNKNOWN) return true;
    return false;
}

/* Whatever the curve. */
static bool is_within(const bf_observation *light, const bf_observation *heavy) {
    return bf_load_within(light->load, heavy->load) && light->free_bytes >= heavy->free_bytes;
}

static bool contradicts(const bf_model *model, const bf_observation *fit, double fit_weight,
                        const bf_observation *failure) {
    return failure->load.accumulating <= fit->load.accumulating &&
           bf_curve_weight(&model->curve, failure) <= fit_weight * (1 + ROUNDING);
}

static int count_alike(const bf_observations *list, const bf_scale *scale) {
    int count = 0;
    for (int i = 0; i < list->count; i++) count += bf_scale_suits(scale, &list->items[i]);
    return count;
}

static void copy_alike(bf_observations *alike, const bf_observations *all, const bf_scale *scale) {
    alike->count = 0;
    for (int i = 0; i < all->count; i++)
        if (bf_scale_suits(scale, &all->items[i])) bf_observations_add(alike, all->items[i]);
}

static bool find_better_curve(bf_model *model, const bf_scale *scale) {
    bf_observations fits;
    bf_observations failures;
    copy_alike(&fits, &model->fits, scale);
    copy_alike(&failures, &model->failures, scale);
    for (int i = 0; i < fits.count; i++)
        for (int j = 0; j < failures.count; j++)
            if (is_within(&failures.items[j], &fits.items[i])) return false;
    return bf_curve_fit(&model->curve, &fits, &failures);
}

/* Whether `one` says all that `other` does. A failure from before a shortage outlasts it. */
static bool covers(const bf_observation *one, const bf_observation *other, bool are_fits) {
    return are_fits ? is_within(other, one) : is_within(one, other) && other->since >= one->since;
}

/* A full list loses the observation that is farthest from the limit, which may be the new one. */
static void keep(bf_model *model, const bf_scale *scale, bf_observation added, bool is_fit) {
    bf_observations *list = is_fit ? &model->fits : &model->failures;
    for (int i = 0; i < list->count; i++)
        if (bf_scale_suits(scale, &list->items[i]) && covers(&list->items[i], &added, is_fit))
            return;
    for (int i = list->count - 1; i >= 0; i--)
        if (bf_scale_suits(scale, &list->items[i]) && covers(&added, &list->items[i], is_fit))
            bf_observations_remove(list, i);
    bf_observations_add(list, added);
    if (count_alike(list, scale) <= MAX_ALIKE) return;
    int farthest = list->count - 1;
    double weight = bf_curve_weight(&model->curve, &added);
    for (int i = 0; i < list->count; i++) {
        double other = bf_curve_weight(&model->curve, &list->items[i]);
        if (!bf_scale_suits(scale, &list->items[i]) || (other < weight) != is_fit) continue;
        farthest = i;
        weight = other;
    }
    bf_observations_remove(list, farthest);
}

int64_t bf_model_note_fit(bf_model *model, const bf_batch *batch, bf_load load) {
    bf_scale scale = bf_model_scale(model, batch);
    bf_observation fit = {load, 0, batch->free_bytes};
    if (!bf_scale_suits(&scale, &fit) || count_alike(&model->failures, &scale) == 0)
        return BF_UNKNOWN;
    keep(model, &scale, fit, true);
    double weight = bf_curve_weight(&model->curve, &fit);
    for (int i = 0; i < model->failures.count; i++) {
        const bf_observation *failure = &model->failures.items[i];
        if (!bf_scale_suits(&scale, failure) || !contradicts(model, &fit, weight, failure))
            continue;
        int64_t since = failure->since;
        if (find_better_curve(model, &scale)) break;
        bf_observations_remove_since(&model->failures, since);
        return since;
    }
    return BF_UNKNOWN;
}

static bool is_surprise(const bf_model *model, const bf_scale *scale, int fit_index,
                        const bf_observation *failure) {
    const bf_observation *fit = &model->fits.items[fit_index];
    return bf_scale_suits(scale, fit) &&
           contradicts(model, fit, bf_curve_weight(&model->curve, fit), failure);
}

/* Tells whether fits had to give way. */
static bool make_way(bf_model *model, const bf_scale *scale, const bf_observation *failure) {
    bool has_surprise = false;
    for (int i = 0; i < model->fits.count; i++)
        has_surprise |= is_surprise(model, scale, i, failure);
    if (!has_surprise) return false;
    bf_observations_add(&model->failures, *failure);
    bool is_explained = find_better_curve(model, scale);
    model->failures.count--;
    for (int i = model->fits.count - 1; !is_explained && i >= 0; i--)
        if (is_surprise(model, scale, i, failure)) bf_observations_remove(&model->fits, i);
    return !is_explained;
}

bool bf_model_note_failure(bf_model *model, const bf_batch *batch, bf_load load, int64_t step,
                           const bf_observations *earlier_fits) {
    bf_scale scale = bf_model_scale(model, batch);
    bf_observations *failures = &model->failures;
    bf_observation failure = {load, step, batch->free_bytes};
    if (!bf_scale_suits(&scale, &failure)) return false;
    bool is_first = count_alike(failures, &scale) == 0;
    for (int i = 0; is_first && earlier_fits && i < earlier_fits->count; i++) {
        bf_observation fit = {earlier_fits->items[i].load, 0, batch->free_bytes};
        if (!fit.load.in_update && bf_scale_suits(&scale, &fit)) keep(model, &scale, fit, true);
    }
    bool is_lost = make_way(model, &scale, &failure);
    if (!is_lost && earlier_fits && failures->count > 0)
        failure.since = failures->items[failures->count - 1].since;
    keep(model, &scale, failure, false);
    return is_lost;
}
