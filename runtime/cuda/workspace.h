/* One pool block that all convolutions share, in one of two ways.
 *
 * As a cache, it is reserved and then held. It decides for itself how large it may be, from the
 * pool's headroom and from when it was last given up.
 *
 * Under a remedy, the machine decides. The block is borrowed for one convolution at a time, so that
 * whether an attempt fits never depends on what an earlier one left. */
#ifndef BF_CUDA_WORKSPACE_H
#define BF_CUDA_WORKSPACE_H

#include <batchfit/pool.h>

/* Times are the pool's rounds. */
typedef struct bf_workspace {
    bf_pool *pool;
    void *data;
    size_t bytes;
    size_t usual_bytes;   /* what a borrower takes, if that is enough and can be had */
    size_t allowed_bytes; /* BF_NO_LIMIT until memory first runs short */
    int64_t review_at;
    int64_t grown_at;
    int64_t pause; /* from a shortage to the next review */
} bf_workspace;

bf_workspace bf_workspace_make(bf_pool *pool);

/* Makes it at least this large. Unless that `is_essential`, it answers BF_OUT_OF_MEMORY without
 * trying where the rest of the step is expected to need the memory. A failure may leave it empty.
 */
bf_status bf_workspace_reserve(bf_workspace *workspace, size_t bytes, bool is_essential);

/* Takes at least this much, until bf_workspace_release. */
bf_status bf_workspace_borrow(bf_workspace *workspace, size_t bytes);

void bf_workspace_release(bf_workspace *workspace);

/* Releases it, and keeps it small until a round has shown how much room there is. */
size_t bf_workspace_give_up(bf_workspace *workspace);

#endif
