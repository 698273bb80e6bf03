/* A policy's memory: one allocation, made at load. It caps the script, keeps steps free of
 * allocations, and lets a hook run while the host is out of memory. */
#ifndef BF_POLICY_ARENA_H
#define BF_POLICY_ARENA_H

#include <stdbool.h>
#include <stddef.h>

enum { BF_ARENA_BYTES = 16 << 20, BF_ARENA_CLASSES = 21 };

typedef struct bf_arena {
    char *bytes;
    size_t handed_out_bytes;
    void *released[BF_ARENA_CLASSES]; /* a list for each power of two from 16 bytes */
} bf_arena;

bool bf_arena_init(bf_arena *arena);
void bf_arena_free(bf_arena *arena);

/* As realloc, with the old size given: 0 for no block. Shrinking never fails. */
void *bf_arena_resize(bf_arena *arena, void *block, size_t old_bytes, size_t new_bytes);

#endif
