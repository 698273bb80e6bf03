/* Hashes that are the same on every machine, since profiles store them. */
#ifndef BF_CORE_HASH_H
#define BF_CORE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* 2^64 over the golden ratio. */
#define BF_HASH_STRIDE UINT64_C(0x9E3779B97F4A7C15)

/* Folds one more value into a hash, with SplitMix64's finaliser. */
static inline uint64_t bf_hash(uint64_t hash, int64_t value) {
    hash = (hash ^ (uint64_t)value) + BF_HASH_STRIDE;
    hash = (hash ^ hash >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    hash = (hash ^ hash >> 27) * UINT64_C(0x94D049BB133111EB);
    return hash ^ hash >> 31;
}

static inline uint64_t bf_hash_bytes(uint64_t hash, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) hash = bf_hash(hash, (unsigned char)bytes[i]);
    return hash;
}

/* From 0 up to 1. */
static inline double bf_hash_fraction(uint64_t hash) {
    return (double)(hash >> 11) * 0x1p-53;
}

#endif
