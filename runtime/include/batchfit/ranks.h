/* Data-parallel training: several processes, each with a tuner, the same weights and its own batch.
 *
 * Every rank calls bf_step the same number of times. Each runs and recovers its own slices, and no
 * callback below runs while a slice is under way. bf_map stays local. */
#ifndef BATCHFIT_RANKS_H
#define BATCHFIT_RANKS_H

#include <batchfit/kernels.h>

#define BF_MAX_RANKS 65536

typedef struct bf_ranks {
    size_t struct_size;
    int rank; /* this process, from 0 */
    int count;
    void *user; /* passed to both callbacks */

    /* As MPI_Allgather: puts each rank's `bytes` of host memory into `all`, in rank order. It must
     * outwait a rank that waits for memory. After a failure it is not called again, and every step
     * fails. */
    bf_status (*gather)(void *user, const void *own, void *all, size_t bytes);

    /* As MPI_Allreduce with MPI_SUM, in place. It gets the registered gradients, and may sum others
     * too. It runs on all ranks or on none, before the update, and must need no new memory. */
    bf_status (*sum)(void *user, const bf_tensor *gradients, size_t count);
} bf_ranks;

#define BF_RANKS_INIT                                                                              \
    { sizeof(bf_ranks), 0, 1, NULL, NULL, NULL }

#endif
