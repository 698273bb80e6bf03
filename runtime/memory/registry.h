/* The tensors that a tuner looks after, and their snapshots. */
#ifndef BF_MEMORY_REGISTRY_H
#define BF_MEMORY_REGISTRY_H

#include <batchfit/tuner.h>

#include "spans.h"

enum { BF_ROLE_COUNT = BF_PARAMETER + 1 };

/* Two parallel arrays, as the kernels take them. */
typedef struct bf_tensor_list {
    bf_tensor *tensors;
    bf_tensor *partners; /* snapshots; for accumulators, the slice gradients */
    size_t count;
    size_t capacity;
} bf_tensor_list;

/* All zero, with `backend` set, is an empty registry. */
typedef struct bf_registry {
    bf_backend backend;
    bf_tensor_list roles[BF_ROLE_COUNT];
    bf_tensor_list accumulators; /* each is among the gradients too */
    bf_span *spans;              /* of the tensors and the slice gradients */
} bf_registry;

/* `slice_gradient` is NULL, or makes a gradient an accumulator. A failure changes nothing. */
bf_status bf_registry_add(bf_registry *registry, bf_role role, bf_tensor tensor,
                          const bf_tensor *slice_gradient, bf_error *error);

/* Whether it was registered, and if so in which role. */
bool bf_registry_remove(bf_registry *registry, const void *data, bf_role *role);

void bf_registry_free(bf_registry *registry);

/* Of the lengths and types of the gradients and parameters. Not negative. */
int64_t bf_registry_hash_model(const bf_registry *registry);

int64_t bf_registry_bytes(const bf_registry *registry, bf_role role);

bf_status bf_registry_save(const bf_registry *registry, bf_role role);
bf_status bf_registry_restore(const bf_registry *registry, bf_role role);
bf_status bf_registry_zero_gradients(const bf_registry *registry);
bf_status bf_registry_accumulate(const bf_registry *registry, double weight);

/* Tells whether the gradients are finite. If they are, and `max_norm` is above 0, gives their
 * norm and scales them down to at most `max_norm`. */
bf_status bf_registry_vet_gradients(const bf_registry *registry, double max_norm, bool *finite,
                                    double *norm);

#endif
