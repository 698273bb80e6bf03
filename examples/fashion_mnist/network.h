/* Three blocks of convolution, BatchNorm, ReLU and pooling, then dropout and a linear layer.
 * It comes in two kinds, for the CPU and for a GPU, which compute the same thing. */
#ifndef FASHION_MNIST_NETWORK_H
#define FASHION_MNIST_NETWORK_H

#include <batchfit/batchfit.h>

#include "dataset.h"
#include "layers.h"

/* Images get a black border, so that each block can halve their side. */
enum { BLOCKS = 3, INPUT_SIDE = 32, INPUT_PIXELS = INPUT_SIDE * INPUT_SIDE };
enum { FEATURES = (INPUT_SIDE >> BLOCKS) * (INPUT_SIDE >> BLOCKS) * MAX_CHANNELS };

/* Floats only, so that it can be registered as one tensor. */
typedef struct parameters {
    float filters[BLOCKS][PATCH_PIXELS * MAX_CHANNELS / 2 * MAX_CHANNELS];
    affine affines[BLOCKS];
    float classifier[FEATURES * CLASSES];
} parameters;

enum { PARAMETER_COUNT = sizeof(parameters) / sizeof(float) };

typedef struct model {
    parameters weights, velocity, gradient, slice_gradient;
    moments running[BLOCKS];
} model;

/* Places in net->remedies, and so in slice->remedies. */
enum { RECOMPUTE, SMALL_WORKSPACE, REMEDIES };

typedef struct network network;

/* After a failure, the pool blocks that a pass took are the tuner's to release. */
struct network {
    char device[300];
    bf_pool *pool;
    model *state; /* in the pool's memory */
    uint64_t random;
    bf_remedy remedies[REMEDIES]; /* the CPU has no workspace, and leaves that one zeroed */

    /* Writes the mean gradient of one slice of `batch` to slice_gradient, and gives its loss. */
    bf_status (*backward)(network *net, const sample *batch, const bf_slice *slice, double *loss);
    bf_status (*count_correct)(network *net, const sample *samples, int64_t count,
                               int64_t *correct);
    /* After the tuner. */
    void (*destroy)(network *net);
};

/* *net is NULL after a failure. */
typedef bf_status (*network_maker)(network **net, bf_error *error);
bf_status cpu_network_create(network **net, bf_error *error);
bf_status gpu_network_create(network **net, bf_error *error);

/* Creates a tuner from `config`, with the network's pool and remedies, and tells it what a step
 * changes. Destroy *tuner whatever the status. */
bf_status network_create_tuner(network *net, bf_config config, bf_tuner **tuner, bf_error *error);

/* SGD with momentum. */
bf_status network_update(network *net, float learning_rate);

/* ---- For the two kinds ---- */

/* Leaves the function unless the call succeeds. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        bf_status tried = (call);                                                                  \
        if (tried != BF_OK) return tried;                                                          \
    } while (0)

/* Takes `count` elements from the pool of `net`. */
#define TAKE(pointer, count)                                                                       \
    do {                                                                                           \
        void *block;                                                                               \
        TRY(bf_pool_take(net->pool, (size_t)(count) * sizeof *(pointer), &block));                 \
        (pointer) = block;                                                                         \
    } while (0)

/* Makes the pool, and puts the first weights into it. */
bf_status network_init(network *net, const bf_backend *backend, bf_error *error);

shape block_input(int b, int64_t count);
shape block_output(int b, int64_t count); /* before pooling */

void load_pixels(const sample *samples, int64_t count, float *pixels);

/* Each is 0, or what makes up for those that are. */
void draw_dropout(network *net, int64_t count, float *factors);

/* How far one slice moves BatchNorm's running statistics. */
double running_rate(const bf_slice *slice);

/* Gives the mean cross-entropy, and overwrites the logits with its gradient. */
double cross_entropy(float *logits, const sample *samples, int64_t count);

int64_t count_best_guesses(const float *logits, const sample *samples, int64_t count);

#endif
