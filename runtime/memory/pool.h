/* What a tuner needs of a pool. */
#ifndef BF_MEMORY_POOL_H
#define BF_MEMORY_POOL_H

#include <batchfit/pool.h>

#include "claim/claim.h"
#include "core/plan.h"
#include "core/reading.h"

/* The pool as it was when an attempt began. */
typedef struct bf_pool_mark {
    int64_t takes;
    int64_t failures;
    size_t used_bytes;
    size_t cached_bytes;
} bf_pool_mark;

/* Held through a step, since a rollback would release the blocks of another thread's step too. */
bf_claim *bf_pool_claim(bf_pool *pool);

bf_pool_mark bf_pool_begin_attempt(bf_pool *pool);

/* Releases every block that was taken since the mark and not kept. */
void bf_pool_roll_back(bf_pool *pool, const bf_pool_mark *mark);

/* Trims, and tells whether that gives a retry memory which the failed attempt did not have. */
bool bf_pool_reclaim(bf_pool *pool, const bf_pool_mark *mark);

/* Adjusts the back end's reading for the pool's cache and limit, and adds the peak. */
void bf_pool_measure(const bf_pool *pool, const bf_pool_mark *mark, bf_reading *reading);

#endif
