#include "caches.h"

#include <stdlib.h>

bool bf_caches_add(bf_caches *caches, bf_cache cache) {
    bf_cache *items = realloc(caches->items, (caches->count + 1) * sizeof *items);
    if (!items) return false;
    caches->items = items;
    items[caches->count++] = cache;
    return true;
}

bool bf_caches_remove(bf_caches *caches, bf_cache cache) {
    for (size_t i = 0; i < caches->count; i++) {
        if (caches->items[i].reclaim != cache.reclaim || caches->items[i].user != cache.user)
            continue;
        caches->items[i] = caches->items[--caches->count];
        return true;
    }
    return false;
}

bool bf_caches_reclaim(const bf_caches *caches) {
    bool freed = false;
    for (size_t i = 0; i < caches->count; i++)
        freed |= caches->items[i].reclaim(caches->items[i].user) > 0;
    return freed;
}

void bf_caches_free(bf_caches *caches) {
    free(caches->items);
}
