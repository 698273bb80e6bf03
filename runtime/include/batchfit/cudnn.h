/* cuDNN statuses, and a governor that runs convolutions in the memory at hand. */
#ifndef BATCHFIT_CUDNN_H
#define BATCHFIT_CUDNN_H

#include <cudnn.h>

#include <batchfit/cuda.h>

/* As bf_cuda_status. */
BF_API bf_status bf_cudnn_status(cudnnStatus_t status);

/* One thread at a time may use a governor, with its handle's device current. */
typedef struct bf_governor bf_governor;

typedef struct bf_governor_config {
    size_t struct_size;
    cudnnHandle_t handle; /* borrowed; its stream is the first of the pool's back end */
    bf_pool *pool;        /* borrowed; holds the workspace, and is the tuner's */
    bool deterministic;   /* use no algorithm whose result varies from run to run */
    /* The algorithm that needs least is always allowed. So at 0 the choice, and with it the bits
     * of the result, never depends on memory. */
    size_t max_workspace_bytes;
} bf_governor_config;

#define BF_GOVERNOR_CONFIG_INIT                                                                    \
    { sizeof(bf_governor_config), NULL, NULL, false, BF_NO_LIMIT }

/* The caller's descriptors, named as in the forward pass. They may change between calls. */
typedef struct bf_convolution {
    cudnnTensorDescriptor_t input;
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t convolution;
    cudnnTensorDescriptor_t output;
} bf_convolution;

typedef struct bf_governor_stats {
    size_t struct_size;
    size_t workspace_bytes;
    int64_t convolutions;
    int64_t slowed; /* of those, the ones that passed over a faster algorithm to save memory */
} bf_governor_stats;

#define BF_GOVERNOR_STATS_INIT                                                                     \
    { sizeof(bf_governor_stats), 0, 0, 0 }

/* The caller owns the governor. Returns BF_OK, BF_OUT_OF_MEMORY or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_governor_create(const bf_governor_config *config, bf_governor **governor,
                                    bf_error *error);

/* Destroy it after the tuner that has it as a remedy or a cache, and before its pool. NULL is
 * ignored. */
BF_API void bf_governor_destroy(bf_governor *governor);

/* Fills in the remedy `small_workspace`, for the config.remedies of one tuner. Start `remedy` from
 * BF_REMEDY_INIT. From now on the tuner decides how much workspace is allowed, and a convolution
 * that cannot get its workspace returns BF_OUT_OF_MEMORY instead of taking a slower algorithm.
 * Returns BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_governor_make_remedy(bf_governor *governor, bf_remedy *remedy, bf_error *error);

/* For a governor that is not a remedy, and so decides for itself. Gives up the workspace until
 * there is room for it again. Hand it to the tuner:
 * bf_tuner_add_cache(tuner, bf_governor_reclaim, governor, &error). */
BF_API size_t bf_governor_reclaim(void *governor);

/* Each writes alpha * result + beta * its last argument, as cuDNN's function of that name does.
 * Statuses are those of bf_cudnn_status, and BF_INVALID_ARGUMENT. BF_FAILED also means that no
 * algorithm can do this convolution, or no deterministic one. */
BF_API bf_status bf_governor_forward(bf_governor *governor, const bf_convolution *convolution,
                                     double alpha, const void *input, const void *filter,
                                     double beta, void *output);
BF_API bf_status bf_governor_backward_data(bf_governor *governor, const bf_convolution *convolution,
                                           double alpha, const void *filter, const void *d_output,
                                           double beta, void *d_input);
BF_API bf_status bf_governor_backward_filter(bf_governor *governor,
                                             const bf_convolution *convolution, double alpha,
                                             const void *input, const void *d_output, double beta,
                                             void *d_filter);

/* Returns BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_governor_get_stats(const bf_governor *governor, bf_governor_stats *stats);

#endif
