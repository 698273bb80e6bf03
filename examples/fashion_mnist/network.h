/* Two blocks of convolution, BatchNorm, ReLU and pooling, then dropout and a linear layer. */
#ifndef FASHION_MNIST_NETWORK_H
#define FASHION_MNIST_NETWORK_H

#include <batchfit/batchfit.h>

#include "dataset.h"
#include "layers.h"

enum { BLOCKS = 2, FEATURES = 7 * 7 * MAX_CHANNELS };

/* Floats only, so that it can be registered as one tensor. */
typedef struct parameters {
    float filters[BLOCKS][PATCH_PIXELS * MAX_CHANNELS / 2 * MAX_CHANNELS];
    affine affines[BLOCKS];
    float classifier[FEATURES * CLASSES];
} parameters;

enum { PARAMETER_COUNT = sizeof(parameters) / sizeof(float) };

typedef struct network {
    bf_pool *pool; /* for activations */
    parameters weights, velocity, gradient, slice_gradient;
    moments running[BLOCKS];
    uint64_t random;
} network;

void network_init(network *net, bf_pool *pool, uint64_t seed);

/* Tells the tuner what a step changes. */
bf_status network_register(network *net, bf_tuner *tuner, bf_error *error);

/* Writes the mean gradient of one slice of `batch` to slice_gradient, and gives its mean loss.
 * After a failure, here and below, the pool blocks that were taken are the tuner's to release. */
bf_status network_backward(network *net, const sample *batch, const bf_slice *slice, double *loss);

bf_status network_count_correct(network *net, const sample *samples, int64_t count,
                                int64_t *correct);

/* SGD with momentum. */
void network_update(network *net, float learning_rate);

#endif
