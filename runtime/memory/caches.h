/* The caller's caches, which are emptied after a memory fault. */
#ifndef BF_MEMORY_CACHES_H
#define BF_MEMORY_CACHES_H

#include <batchfit/tuner.h>

typedef struct bf_cache {
    bf_reclaim_fn reclaim;
    void *user;
} bf_cache;

/* All zero is an empty list. */
typedef struct bf_caches {
    bf_cache *items;
    size_t count;
} bf_caches;

/* False if there is no memory for it. */
bool bf_caches_add(bf_caches *caches, bf_cache cache);

/* False if it is not there. */
bool bf_caches_remove(bf_caches *caches, bf_cache cache);

/* Whether any of them freed memory. */
bool bf_caches_reclaim(const bf_caches *caches);

void bf_caches_free(bf_caches *caches);

#endif
