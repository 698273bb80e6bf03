#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "backend.h"
#include "core/error.h"
#include "core/hash.h"
#include "ring.h"

enum { BUCKET_BITS = 10, BUCKETS = 1 << BUCKET_BITS };

/* Only a block of the very size is reused, so that what fits never depends on history. Shapes
 * that keep changing would then fill the cache without end: it is held to a multiple of the peak.
 */
enum { CACHE_PEAKS = 4, MIN_CACHE_BYTES = 64 << 20 };

/* Kept apart from the memory, which the host may not be able to touch. */
typedef struct block {
    void *data;
    size_t bytes;
    int64_t taken_at; /* 0 once kept */
    bf_link bucket, order;
} block;

#define BLOCK_OF(link, field) ((block *)(void *)((char *)(link)-offsetof(block, field)))

struct bf_pool {
    bf_backend backend;
    bf_claim claim;
    bf_pool_stats stats;
    atomic_size_t limit_bytes;
    size_t attempt_peak_bytes;
    size_t round_peak_bytes; /* of the last attempt that was not undone */
    bool attempt_stands;
    int64_t injected_at; /* the take that fails, or 0 */
    bool injected_for_good;
    int64_t refused_bytes;  /* in this attempt's latest refusal, or 0 */
    int64_t stranded_bytes; /* free at that moment */
    bf_link used;           /* kept ones first, then in the order taken */
    bf_link cached;         /* in the order released */
    bf_link used_by_address[BUCKETS];
    bf_link cached_by_size[BUCKETS];
};

static size_t bucket_of(uint64_t key) {
    return (size_t)(key * BF_HASH_STRIDE >> (64 - BUCKET_BITS));
}

static block *find_used(bf_pool *pool, const void *data) {
    bf_link *head = &pool->used_by_address[bucket_of((uintptr_t)data)];
    for (bf_link *link = head->next; link != head; link = link->next)
        if (BLOCK_OF(link, bucket)->data == data) return BLOCK_OF(link, bucket);
    return NULL;
}

static block *find_cached(bf_pool *pool, size_t bytes) {
    bf_link *head = &pool->cached_by_size[bucket_of(bytes)];
    for (bf_link *link = head->next; link != head; link = link->next)
        if (BLOCK_OF(link, bucket)->bytes == bytes) return BLOCK_OF(link, bucket);
    return NULL;
}

static void mark_used(bf_pool *pool, block *taken) {
    taken->taken_at = pool->stats.takes;
    bf_ring_insert_after(&pool->used_by_address[bucket_of((uintptr_t)taken->data)], &taken->bucket);
    bf_ring_insert_after(pool->used.previous, &taken->order);
    size_t used_bytes = pool->stats.used_bytes += taken->bytes;
    if (used_bytes > pool->stats.peak_bytes) pool->stats.peak_bytes = used_bytes;
    if (used_bytes > pool->attempt_peak_bytes) pool->attempt_peak_bytes = used_bytes;
}

static void move_to_cache(bf_pool *pool, block *released) {
    bf_ring_remove(&released->bucket);
    bf_ring_remove(&released->order);
    pool->stats.used_bytes -= released->bytes;
    bf_ring_insert_after(&pool->cached_by_size[bucket_of(released->bytes)], &released->bucket);
    bf_ring_insert_after(pool->cached.previous, &released->order);
    pool->stats.cached_bytes += released->bytes;
}

static void remove_from_cache(bf_pool *pool, block *cached) {
    bf_ring_remove(&cached->bucket);
    bf_ring_remove(&cached->order);
    pool->stats.cached_bytes -= cached->bytes;
}

static void shrink_cache(bf_pool *pool, size_t most_bytes) {
    for (bf_link *link = pool->cached.next; pool->stats.cached_bytes > most_bytes;) {
        block *oldest = BLOCK_OF(link, order);
        link = link->next;
        remove_from_cache(pool, oldest);
        pool->backend.release(pool->backend.context, oldest->data, oldest->bytes);
        free(oldest);
    }
}

static bf_status allocate_fresh(bf_pool *pool, size_t bytes, block **fresh) {
    block *record = malloc(sizeof *record);
    if (!record) return BF_OUT_OF_MEMORY;
    bf_status status = pool->backend.allocate(pool->backend.context, bytes, &record->data);
    if (status != BF_OK) {
        free(record);
        return status;
    }
    record->bytes = bytes;
    pool->stats.allocations++;
    *fresh = record;
    return BF_OK;
}

/* Only now does it show whether the back end had the bytes, but not in one piece. */
static void note_refusal(bf_pool *pool, size_t bytes) {
    int64_t total_bytes;
    pool->refused_bytes = bytes < INT64_MAX ? (int64_t)bytes : INT64_MAX;
    pool->stranded_bytes = BF_UNKNOWN;
    pool->backend.measure(pool->backend.context, &pool->stranded_bytes, &total_bytes);
}

/* A cached block is cheaper than a device call, and the cache may be all that stands in the way. */
static bf_status obtain(bf_pool *pool, size_t bytes, block **obtained) {
    size_t limit_bytes = atomic_load(&pool->limit_bytes);
    size_t used_bytes = pool->stats.used_bytes;
    if (used_bytes > limit_bytes || bytes > limit_bytes - used_bytes) return BF_OUT_OF_MEMORY;
    *obtained = find_cached(pool, bytes);
    if (*obtained) remove_from_cache(pool, *obtained);
    shrink_cache(pool, limit_bytes - used_bytes - bytes);
    if (*obtained) return BF_OK;

    shrink_cache(pool, pool->stats.peak_bytes * CACHE_PEAKS + MIN_CACHE_BYTES);
    bf_status status = allocate_fresh(pool, bytes, obtained);
    if (status == BF_OUT_OF_MEMORY && bf_pool_trim(pool) > 0)
        status = allocate_fresh(pool, bytes, obtained);
    if (status == BF_OUT_OF_MEMORY) note_refusal(pool, bytes);
    return status;
}

static bool is_injected(const bf_pool *pool) {
    if (pool->injected_at == 0 || pool->stats.takes < pool->injected_at) return false;
    return pool->injected_for_good || pool->stats.takes == pool->injected_at;
}

bf_status bf_pool_take(bf_pool *pool, size_t bytes, void **data) {
    if (data) *data = NULL;
    if (!pool || !data) return BF_INVALID_ARGUMENT;
    if (bytes == 0) return BF_OK;
    pool->stats.takes++;
    block *taken = NULL;
    bf_status status = is_injected(pool) ? BF_OUT_OF_MEMORY : obtain(pool, bytes, &taken);
    if (status != BF_OK) {
        pool->stats.failures++;
        return status;
    }
    mark_used(pool, taken);
    *data = taken->data;
    return BF_OK;
}

bf_status bf_pool_release(bf_pool *pool, void *data) {
    if (!data) return BF_OK;
    block *released = pool ? find_used(pool, data) : NULL;
    if (!released) return BF_INVALID_ARGUMENT;
    move_to_cache(pool, released);
    return BF_OK;
}

bf_status bf_pool_keep(bf_pool *pool, void *data) {
    block *kept = pool ? find_used(pool, data) : NULL;
    if (!kept) return BF_INVALID_ARGUMENT;
    kept->taken_at = 0;
    bf_ring_remove(&kept->order);
    bf_ring_insert_after(&pool->used, &kept->order);
    return BF_OK;
}

size_t bf_pool_trim(bf_pool *pool) {
    if (!pool) return 0;
    size_t cached_bytes = pool->stats.cached_bytes;
    shrink_cache(pool, 0);
    pool->backend.trim(pool->backend.context);
    return cached_bytes;
}

void bf_pool_set_limit(bf_pool *pool, size_t limit_bytes) {
    if (pool) atomic_store(&pool->limit_bytes, limit_bytes);
}

void bf_pool_inject_fault(bf_pool *pool, int64_t nth, bool for_good) {
    if (!pool) return;
    bool is_reachable = nth > 0 && nth <= INT64_MAX - pool->stats.takes;
    pool->injected_at = is_reachable ? pool->stats.takes + nth : 0;
    pool->injected_for_good = for_good;
}

bf_status bf_pool_get_stats(const bf_pool *pool, bf_pool_stats *stats) {
    if (!pool || !stats || !BF_IS_WHOLE(bf_pool_stats, stats, rounds)) return BF_INVALID_ARGUMENT;
    size_t struct_size = stats->struct_size;
    *stats = pool->stats;
    stats->struct_size = struct_size;
    stats->limit_bytes = atomic_load(&pool->limit_bytes);
    return BF_OK;
}

bf_status bf_pool_create(const bf_backend *backend, bf_pool **created, bf_error *error) {
    if (!created) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the place for the pool is NULL");
    *created = NULL;
    bf_backend complete;
    bf_status status = bf_backend_complete(backend, &complete, error);
    if (status != BF_OK) return status;
    bf_pool *pool = calloc(1, sizeof *pool);
    if (!pool) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for a pool");
    pool->backend = complete;
    atomic_init(&pool->limit_bytes, BF_NO_LIMIT);
    bf_ring_init(&pool->used);
    bf_ring_init(&pool->cached);
    for (size_t i = 0; i < BUCKETS; i++) {
        bf_ring_init(&pool->used_by_address[i]);
        bf_ring_init(&pool->cached_by_size[i]);
    }
    *created = pool;
    return BF_OK;
}

void bf_pool_destroy(bf_pool *pool) {
    if (!pool) return;
    bf_pool_roll_back(pool, &(bf_pool_mark){.takes = -1});
    bf_pool_trim(pool);
    free(pool);
}

const bf_backend *bf_pool_backend(const bf_pool *pool) {
    return pool ? &pool->backend : NULL;
}

bf_claim *bf_pool_claim(bf_pool *pool) {
    return &pool->claim;
}

bf_pool_mark bf_pool_begin_attempt(bf_pool *pool) {
    const bf_pool_stats *stats = &pool->stats;
    if (pool->attempt_stands) {
        pool->stats.rounds++;
        pool->round_peak_bytes = pool->attempt_peak_bytes;
    }
    pool->attempt_stands = true;
    pool->refused_bytes = 0;
    pool->attempt_peak_bytes = stats->used_bytes;
    return (bf_pool_mark){stats->takes, stats->failures, stats->used_bytes, stats->cached_bytes};
}

void bf_pool_roll_back(bf_pool *pool, const bf_pool_mark *mark) {
    pool->attempt_stands = false;
    while (pool->used.previous != &pool->used) {
        block *newest = BLOCK_OF(pool->used.previous, order);
        if (newest->taken_at <= mark->takes) return;
        move_to_cache(pool, newest);
    }
}

/* The cache was never in the way of a take, only of memory that the attempt sought elsewhere. */
bool bf_pool_reclaim(bf_pool *pool, const bf_pool_mark *mark) {
    bf_pool_trim(pool);
    return pool->stats.failures == mark->failures && mark->cached_bytes > 0;
}

static int64_t tighter(int64_t reading, int64_t bound) {
    return reading == BF_UNKNOWN ? bound : bf_min(reading, bound);
}

void bf_pool_measure(const bf_pool *pool, const bf_pool_mark *mark, bf_reading *reading) {
    if (reading->free_bytes != BF_UNKNOWN) reading->free_bytes += (int64_t)pool->stats.cached_bytes;
    reading->held_bytes = (int64_t)pool->stats.used_bytes;
    if (pool->refused_bytes > 0) {
        reading->refused_bytes = pool->refused_bytes;
        reading->stranded_bytes = pool->stranded_bytes;
    }
    if (pool->attempt_peak_bytes > mark->used_bytes)
        reading->peak_bytes = (int64_t)(pool->attempt_peak_bytes - mark->used_bytes);
    size_t limit_bytes = atomic_load(&pool->limit_bytes);
    if (limit_bytes > INT64_MAX) return;
    int64_t room = bf_max(0, (int64_t)limit_bytes - (int64_t)pool->stats.used_bytes);
    reading->free_bytes = tighter(reading->free_bytes, room);
    reading->total_bytes = tighter(reading->total_bytes, (int64_t)limit_bytes);
}

int64_t bf_pool_headroom(const bf_pool *pool) {
    if (!pool) return BF_UNKNOWN;
    bf_reading reading = BF_NO_READING;
    pool->backend.measure(pool->backend.context, &reading.free_bytes, &reading.total_bytes);
    bf_pool_measure(pool, &(bf_pool_mark){0}, &reading);
    if (reading.free_bytes == BF_UNKNOWN) return BF_UNKNOWN;
    int64_t still_to_take = (int64_t)pool->round_peak_bytes - (int64_t)pool->stats.used_bytes;
    return bf_max(0, reading.free_bytes - bf_max(0, still_to_take));
}
