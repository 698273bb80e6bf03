/* A training step in miniature on a device, real or stand-in. Each slice takes memory, fills some
 * on a stream of its own, and adds it to the gradient and to a running total. */
#ifndef TESTS_GPU_SCENE_H
#define TESTS_GPU_SCENE_H

#include <batchfit/cuda.h>

#include "tests/support/check.h"

enum { SCENE_SAMPLES = 256, SCENE_ELEMENTS = 5000 };

typedef struct scene_options {
    int device;
    int streams; /* 0 for the legacy stream */
    bool plain_malloc;
    bool own_malloc; /* slices call cudaMalloc, not the pool */
} scene_options;

typedef struct scene_state {
    float gradient[SCENE_ELEMENTS], total[SCENE_ELEMENTS], weights[SCENE_ELEMENTS];
} scene_state;

typedef struct scene {
    scene_options options;
    cudaStream_t streams[3];
    bf_cuda *cuda;
    const bf_backend *backend;
    bf_pool *pool;
    bf_tuner *tuner;
    scene_state *state; /* on the device */
    size_t bytes_per_sample;
    /* Optional: runs in each slice after the gradient has changed. */
    bf_status (*in_slice)(struct scene *self, const bf_slice *slice);
    bf_result result;
    bf_error error;
    int commits;
} scene;

/* Close it whatever the status. */
bf_status scene_open(scene *self, scene_options options);
void scene_close(scene *self);

bf_status scene_step(scene *self);

/* Checks that the device holds just what the committed steps gave, and has no error pending. */
void scene_check(const scene *self);

size_t device_free_bytes(void);

#endif
