/* Running a batch. Callbacks run on the calling thread, and must return: no exception or longjmp
 * may leave them. */
#ifndef BATCHFIT_STEP_H
#define BATCHFIT_STEP_H

#include <batchfit/tuner.h>

#define BF_MAX_SAMPLES (INT64_C(1) << 40)
#define BF_MAX_NAME_BYTES 127

/* Samples [first, first + count). Owned by the library, and valid during the callback. */
typedef struct bf_slice {
    size_t struct_size;
    int64_t first;
    int64_t count;
    double weight;           /* add this times the slice's mean gradient */
    int64_t index;           /* among the slices, from 0 */
    int64_t slices;          /* how many there are if nothing more fails */
    int64_t attempt;         /* from 1 */
    const uint8_t *remedies; /* the level of each of config.remedies, in that order; 0 is off */
} bf_slice;

typedef enum bf_reduction { BF_MEAN = 0, BF_SUM = 1 } bf_reduction;

/* Whether a result is the one that the whole batch gives, up to rounding. */
typedef enum bf_exactness { BF_UNCHECKED = 0, BF_EXACT = 1, BF_INEXACT = 2 } bf_exactness;

/* Whether one sample's part in the result depends on the others in its slice. */
typedef enum bf_coupling {
    BF_SAMPLES_UNCHECKED = 0,   /* it is not known: the batch is cut as if they were independent */
    BF_SAMPLES_INDEPENDENT = 1, /* it does not, so slices are exact */
    BF_SAMPLES_MEET = 2         /* it does, as in batch normalisation: the batch is cut last */
} bf_coupling;

typedef struct bf_job {
    size_t struct_size;
    int64_t samples;  /* 1 to BF_MAX_SAMPLES */
    int64_t size;     /* grows with the memory that one sample needs; 0 if unknown */
    const char *name; /* each is tuned on its own; NULL for "train", or "eval" in bf_map */
    void *user;       /* passed to every callback */

    /* May see a sample more than once. BF_OUT_OF_MEMORY and BF_TOO_LARGE are retried; any other
     * failure is rolled back and returned as it is. */
    bf_status (*run_slice)(void *user, const bf_slice *slice);
    /* Optional. Applies the gradient, after the last slice. */
    bf_status (*update)(void *user);
    /* Optional. Undoes what a failed attempt did to anything that is not registered. The pool
     * blocks that the attempt took are still valid here. */
    void (*roll_back)(void *user);
    /* Optional. Runs before BF_GAVE_UP or BF_STOPPED is returned, and before any error that ends
     * a step's retries, on the state of the last committed step. */
    void (*give_up)(void *user, const char *message);

    /* Optional: one weight a sample, finite and not negative. A slice's mean is then
     * its weighted mean. bf_step neither runs nor numbers a slice whose weights are all 0. */
    const double *weights;
    /* Whether the loss is the mean or the sum over samples. */
    bf_reduction reduction;
    /* Fail with BF_FAILED, before the update, if a registered gradient is infinite or NaN. */
    bool check_finite;
    /* Above 0: the same check, and then the registered gradients are scaled down to this norm.
     * INFINITY only measures it. */
    double max_grad_norm;
    bf_coupling coupling;
    int reserved;
    /* Optional: one size a sample, in place of `size`. Slices of short samples then hold more of
     * them. For a job that pads each slice to its own longest sample. */
    const int64_t *sizes;
    /* Optional: the fewest samples that the model can run. The option min_slice may ask for more.
     */
    int64_t min_slice;
} bf_job;

#define BF_JOB_INIT                                                                                \
    {                                                                                              \
        sizeof(bf_job), 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, BF_MEAN, false, 0.0,       \
            BF_SAMPLES_UNCHECKED, 0, NULL, 0                                                       \
    }

typedef struct bf_result {
    size_t struct_size;
    int64_t slices;       /* whose work was kept */
    int64_t slice;        /* the largest of them */
    int64_t samples_done; /* in them; only bf_map can keep part of a batch */
    int64_t attempts;     /* 1 when nothing failed */
    double waited_seconds;
    double grad_norm; /* before clipping; 0 without max_grad_norm */
    bf_status cause;  /* the last failure of a callback, or BF_OK */
    BF_EXTENSION union {
        int reserved;       /* its earlier name */
        bf_exactness exact; /* of the work that was kept, on all ranks; BF_UNCHECKED if none was */
    };
    char message[BF_MESSAGE_BYTES];      /* empty after BF_OK */
    char remedies[BF_REMEDY_LIST_BYTES]; /* the names in force in the last attempt, or empty */
} bf_result;

#define BF_RESULT_INIT                                                                             \
    { sizeof(bf_result), 0, 0, 0, 0, 0.0, 0.0, BF_OK, {0}, "", "" }

/* Runs one training step: every slice, then the update. `result` may be NULL.
 * Returns BF_OK, BF_SKIPPED, BF_GAVE_UP, BF_STOPPED, BF_TORN_UPDATE, BF_INTERRUPTED,
 * BF_INVALID_ARGUMENT, or a callback's own failure. After any but BF_OK, BF_TORN_UPDATE and
 * BF_DEVICE_LOST, state is that of the last committed step. */
BF_API bf_status bf_step(bf_tuner *tuner, const bf_job *job, bf_result *result);

/* Evaluates a batch. Finished slices are kept, and a retry goes on from the one that failed, so
 * `roll_back` undoes that slice alone. Gradients and `update` are left alone.
 * Statuses are those of bf_step, but after a failure the first result->samples_done samples stay
 * done. */
BF_API bf_status bf_map(bf_tuner *tuner, const bf_job *job, bf_result *result);

#endif
