/* The way through the blocks and back, for both kinds of network, and the remedy `recompute`. */
#ifndef FASHION_MNIST_BLOCKS_H
#define FASHION_MNIST_BLOCKS_H

#include "network.h"

typedef struct pass pass;

/* RECOMPUTING must give the bits that TRAINING gave, and leave the running statistics alone. */
typedef enum purpose { TRAINING, RECOMPUTING, EVALUATING } purpose;

/* What a kind of network does for block b. Its activations are all that `forward` takes from the
 * pool. They are needed by `backward`, and held until `drop`. */
typedef struct block_functions {
    /* Reads values[b]. */
    bf_status (*forward)(network *net, const pass *run, int b, purpose why, float *output);
    /* Finds the output's gradient in values[b + 1], and overwrites values[b] with the input's,
     * unless b is 0. */
    bf_status (*backward)(network *net, const pass *run, int b);
    void (*drop)(network *net, int b);
} block_functions;

/* Some samples on their way through the network. */
struct pass {
    const block_functions *blocks;
    int64_t count;
    const bf_slice *slice; /* NULL in evaluation */
    /* Each block's input, and then the last one's output. They are pool blocks. */
    float *values[BLOCKS + 1];
    float *dropout, *logits;
};

/* From the pixels in values[0] to the features in values[BLOCKS]. In evaluation, it releases all
 * but those. */
bf_status blocks_forward(network *net, pass *run);

/* From the features' gradient in values[BLOCKS] to the blocks' own. It releases all the values. */
bf_status blocks_backward(network *net, pass *run);

/* For net->remedies[RECOMPUTE]. */
bf_remedy recompute_remedy(void);

#endif
