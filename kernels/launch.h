/* What the CUDA kernels and the C code that launches them agree on. */
#ifndef BF_KERNELS_LAUNCH_H
#define BF_KERNELS_LAUNCH_H

#include <batchfit/kernels.h>

enum {
    BF_LAUNCH_TENSORS = 192,
    BF_THREADS = 256,
    /* A thread moves packets, aligned in the target. A block moves a chunk of them at a time. */
    BF_PACKET_BYTES = 16,
    BF_THREAD_PACKETS = 4,
    BF_CHUNK_BYTES = BF_THREADS * BF_THREAD_PACKETS * BF_PACKET_BYTES,
    /* A sum always has this many partial sums, so that its order never depends on the device. */
    BF_SUM_BLOCKS = 512,
    BF_PARTIAL_SUMS = BF_SUM_BLOCKS * BF_THREADS,
    BF_FOLD_BLOCKS = 8,
    BF_FOLDED_SUMS = BF_FOLD_BLOCKS * BF_THREADS,
};

typedef enum bf_operation {
    BF_ZERO,
    BF_COPY,
    BF_ACCUMULATE,
    BF_SUM_SQUARES,
    BF_SUM_NOT_FINITE,
    BF_FOLD /* adds the partial sums up into fewer */
} bf_operation;

/* Passed by value, so that a launch needs no memory. */
typedef struct bf_launch {
    int tensors;
    double keep, scale;
    double *partial_sums, *folded_sums;
    int64_t first_chunk[BF_LAUNCH_TENSORS + 1]; /* ends with the number of chunks */
    int64_t elements[BF_LAUNCH_TENSORS];
    void *targets[BF_LAUNCH_TENSORS]; /* also what a sum reads */
    const void *sources[BF_LAUNCH_TENSORS];
} bf_launch;

typedef struct bf_kernel {
    bf_operation operation;
    bf_type target_type, source_type;
    const void *function;
} bf_kernel;

#ifdef __cplusplus
extern "C" {
#endif

/* Counts from 0, and returns NULL past the last. */
const bf_kernel *bf_kernel_at(size_t index);

#ifdef __cplusplus
}
#endif

#endif
