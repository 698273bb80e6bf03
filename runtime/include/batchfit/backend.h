/* A back end is one kind of memory, with the operations that the runtime needs on it. */
#ifndef BATCHFIT_BACKEND_H
#define BATCHFIT_BACKEND_H

#include <batchfit/kernels.h>

/* Each function gets `context` first. Pools and tuners copy the table; the context must outlive
 * them. To write a back end for another kind of host memory, start from BF_BACKEND_INIT and set
 * `allocate` and `release`: a function left NULL is the host's. */
typedef struct bf_backend {
    size_t struct_size;
    void *context;

    /* BF_OUT_OF_MEMORY when there is no room. Set both or neither. */
    bf_status (*allocate)(void *context, size_t bytes, void **block);
    void (*release)(void *context, void *block, size_t bytes);

    /* Hands released memory on to other programs, where releasing alone does not. */
    void (*trim)(void *context);

    /* Host memory that `copy` can reach. Set both or neither. */
    bf_status (*allocate_snapshot)(void *context, size_t bytes, void **block);
    void (*release_snapshot)(void *context, void *block, size_t bytes);

    /* Whether the operations below can work on this address. */
    bool (*can_reach)(void *context, const void *data);

    /* Leaves a figure that it cannot tell unwritten. The host tells neither. */
    void (*measure)(void *context, int64_t *free_bytes, int64_t *total_bytes);

    /* Runs before every step. A failure refuses the step, with the reason in `error`. */
    bf_status (*admit_step)(void *context, bf_error *error);

    /* Runs first and last in every rollback: finishes pending work and clears the error.
     * BF_DEVICE_LOST when the device cannot go on. */
    bf_status (*recover)(void *context);

    /* As in kernels.h. Either side of a copy may be a snapshot. */
    bf_status (*zero)(void *context, const bf_tensor *tensors, size_t count);
    bf_status (*copy)(void *context, const bf_tensor *targets, const bf_tensor *sources,
                      size_t count);
    bf_status (*accumulate)(void *context, const bf_tensor *targets, const bf_tensor *sources,
                            size_t count, double keep, double scale);
    bf_status (*norm)(void *context, const bf_tensor *tensors, size_t count, double *norm);
    bf_status (*finite)(void *context, const bf_tensor *tensors, size_t count, bool *finite);

    /* Runs after each slice and each update that succeeded, and should not wait. A failure counts
     * as theirs: it says that their work will not happen, as when it was only recorded. */
    bf_status (*confirm_work)(void *context);
} bf_backend;

#define BF_BACKEND_INIT                                                                            \
    {                                                                                              \
        sizeof(bf_backend), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,      \
            NULL, NULL, NULL, NULL, NULL                                                           \
    }

#endif
