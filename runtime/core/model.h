/* The memory model: carries what was seen at one size and one reading over to any other. */
#ifndef BF_CORE_MODEL_H
#define BF_CORE_MODEL_H

#include "batch.h"
#include "curve.h"

/* A journal names it, since its decisions depend on it. The first release had none. */
enum { BF_MODEL_VERSION = 1 };

/* All zero is a model that knows nothing. Each observation holds the reading of its step. */
typedef struct bf_model {
    bf_curve curve;
    bf_observations fits, failures;
} bf_model;

/* What is expected of one batch, under its remedies and its reading. */
typedef struct bf_forecast {
    bool is_scaled;         /* from another size or reading; if not, the rest is no news */
    bool is_near;           /* something of about this size has failed, with as much memory free */
    int64_t whole, slice;   /* the most samples that fit as a whole batch, and as one of several */
    bf_observation failure; /* with the smallest slice that fails */
} bf_forecast;

bf_forecast bf_model_forecast(const bf_model *model, const bf_batch *batch);

/* Turns observations into slices of one batch. It lasts until the curve changes. */
typedef struct bf_scale {
    const bf_curve *curve;
    bf_load load; /* of one of the batch's slices */
    int64_t free_bytes;
    double share;
} bf_scale;

bf_scale bf_model_scale(const bf_model *model, const bf_batch *batch);

/* Whether the observation is of slices like this batch's, so that the two can be compared. */
static inline bool bf_scale_suits(const bf_scale *scale, const bf_observation *observation) {
    return observation->load.remedies.bits == scale->load.remedies.bits &&
           observation->load.is_heavy == scale->load.is_heavy &&
           (observation->free_bytes == BF_UNKNOWN) == (scale->free_bytes == BF_UNKNOWN);
}

/* How many of this batch's samples take as much of the room as the observation's slice did. */
int64_t bf_scale_slice(const bf_scale *scale, const bf_observation *observation);

/* Whether all that has failed was of much longer samples, so that the whole batch is worth a try.
 */
bool bf_model_is_unsure(const bf_model *model, const bf_batch *batch);

bool bf_model_wants_reading(const bf_model *model);

/* Gives the step at which a shortage began that this fit has ended, or BF_UNKNOWN. */
int64_t bf_model_note_fit(bf_model *model, const bf_batch *batch, bf_load load);

/* Tells whether room was lost: this should have fit, and no curve explains that it did not.
 * `earlier_fits` serve a model that has had no reason to collect any. They are NULL if the caller
 * knows that room was lost. */
bool bf_model_note_failure(bf_model *model, const bf_batch *batch, bf_load load, int64_t step,
                           const bf_observations *earlier_fits);

#endif
