/* Operations on many tensors at once, in host memory.
 *
 * They allocate nothing and may be called from any thread. Each returns BF_OK, or
 * BF_INVALID_ARGUMENT before it has written anything. Data is aligned to its element type.
 * Results are the same bits on every run, with or without vector instructions. */
#ifndef BATCHFIT_KERNELS_H
#define BATCHFIT_KERNELS_H

#include <batchfit/status.h>

typedef enum bf_type {
    BF_BYTES = 0, /* no arithmetic: can only be zeroed and copied */
    BF_FLOAT16 = 1,
    BF_BFLOAT16 = 2,
    BF_FLOAT32 = 3,
    BF_FLOAT64 = 4
} bf_type;

/* A view of contiguous elements. It is passed in arrays, so its layout is final. */
typedef struct bf_tensor {
    void *data;
    int64_t elements;
    bf_type type;
} bf_tensor;

BF_API bf_status bf_tensors_zero(const bf_tensor *tensors, size_t count);

/* Pairs agree in type and length, and do not overlap. */
BF_API bf_status bf_tensors_copy(const bf_tensor *targets, const bf_tensor *sources, size_t count);

/* target = keep * target + scale * source, computed in float32 (float64 for a float64 target).
 * Pairs agree in length. They agree in type too, or the target is float32 and the source has
 * 16 bits. A source may be its own target. */
BF_API bf_status bf_tensors_accumulate(const bf_tensor *targets, const bf_tensor *sources,
                                       size_t count, double keep, double scale);

/* The Euclidean norm over all elements of all tensors. */
BF_API bf_status bf_tensors_norm(const bf_tensor *tensors, size_t count, double *norm);

/* Whether no element is infinite or NaN. */
BF_API bf_status bf_tensors_finite(const bf_tensor *tensors, size_t count, bool *finite);

#endif
