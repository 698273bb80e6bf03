/* A caching allocator with an exact limit, whose blocks a tuner can take back after a fault.
 *
 * One thread at a time may use a pool. Only bf_pool_set_limit is safe from any thread. A step
 * is refused while another thread runs one on the same pool; the calls below are not checked. */
#ifndef BATCHFIT_POOL_H
#define BATCHFIT_POOL_H

#include <batchfit/backend.h>

#define BF_NO_LIMIT SIZE_MAX

typedef struct bf_pool bf_pool;

typedef struct bf_pool_stats {
    size_t struct_size;
    size_t used_bytes;   /* taken and not released */
    size_t cached_bytes; /* released, and held for reuse */
    size_t peak_bytes;   /* the most that was ever in use */
    size_t limit_bytes;
    int64_t takes;       /* calls of bf_pool_take for one byte or more */
    int64_t failures;    /* of those, the ones that failed */
    int64_t allocations; /* of those, the ones that got a new block from the back end */
    int64_t rounds; /* attempts, or slices of an evaluation, that a tuner ran and did not undo */
} bf_pool_stats;

#define BF_POOL_STATS_INIT                                                                         \
    { sizeof(bf_pool_stats), 0, 0, 0, 0, 0, 0, 0, 0 }

/* A NULL back end means host memory, aligned to 64 bytes. The caller owns the pool.
 * Returns BF_OK, BF_OUT_OF_MEMORY or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_pool_create(const bf_backend *backend, bf_pool **pool, bf_error *error);

/* Frees every block, also those in use. Destroy the pool's tuners first. NULL is ignored. */
BF_API void bf_pool_destroy(bf_pool *pool);

/* Takes an uninitialised block. *block is NULL for 0 bytes and on failure.
 * A block taken during an attempt that then fails is released by the tuner, unless it is kept.
 * Returns BF_OK, BF_OUT_OF_MEMORY, BF_INVALID_ARGUMENT or the back end's error. */
BF_API bf_status bf_pool_take(bf_pool *pool, size_t bytes, void **block);

/* Gives a block back for reuse. NULL is ignored. BF_INVALID_ARGUMENT if it is not in use. */
BF_API bf_status bf_pool_release(bf_pool *pool, void *block);

/* Lets a block outlive a failed attempt, as a workspace that is made on first use must.
 * BF_INVALID_ARGUMENT if it is not in use. */
BF_API bf_status bf_pool_keep(bf_pool *pool, void *block);

/* Returns cached blocks to the back end, and gives their size in bytes. */
BF_API size_t bf_pool_trim(bf_pool *pool);

/* Caps the bytes in use plus those cached, from the next take on. Blocks in use stay valid. */
BF_API void bf_pool_set_limit(bf_pool *pool, size_t limit_bytes);

/* For tests: the nth take from now runs out of memory, and with `for_good` so does every later
 * one. An nth of 0 ends the injection. */
BF_API void bf_pool_inject_fault(bf_pool *pool, int64_t nth, bool for_good);

/* How many bytes would stay free, with memory as it is now, at the peak of a round like the last.
 * BF_UNKNOWN without a reading. */
BF_API int64_t bf_pool_headroom(const bf_pool *pool);

/* The pool's own table, with every function set. It lasts as long as the pool. */
BF_API const bf_backend *bf_pool_backend(const bf_pool *pool);

/* Returns BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_pool_get_stats(const bf_pool *pool, bf_pool_stats *stats);

#endif
