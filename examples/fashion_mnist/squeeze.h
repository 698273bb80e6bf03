/* The demo's memory limit. Another program takes most of the memory, then so much that not even one
 * sample fits, gives some back, and leaves. */
#ifndef FASHION_MNIST_SQUEEZE_H
#define FASHION_MNIST_SQUEEZE_H

#include "network.h"

/* The pool's peak in a slice of one sample, with the model. */
typedef struct squeeze {
    size_t plain_bytes;
    size_t recomputed_bytes; /* with as many blocks recomputed as can be */
} squeeze;

/* Finds both by trying them, on networks of its own. */
bf_status squeeze_measure(squeeze *needs, network_maker create, bf_error *error);

/* Call it before each step. It says so when it changes the limit. */
void squeeze_follow(const squeeze *needs, bf_pool *pool, int64_t step, int64_t steps);

#endif
