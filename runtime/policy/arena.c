#include "arena.h"

#include <stdlib.h>
#include <string.h>

static const size_t SMALLEST_BYTES = 16;

bool bf_arena_init(bf_arena *arena) {
    *arena = (bf_arena){.bytes = malloc(BF_ARENA_BYTES)};
    return arena->bytes != NULL;
}

void bf_arena_free(bf_arena *arena) {
    free(arena->bytes);
}

static int class_of(size_t bytes) {
    int size_class = 0;
    while (SMALLEST_BYTES << size_class < bytes) size_class++;
    return size_class;
}

static void *take(bf_arena *arena, int size_class) {
    void *block = arena->released[size_class];
    if (block) {
        memcpy(&arena->released[size_class], block, sizeof block);
        return block;
    }
    size_t bytes = SMALLEST_BYTES << size_class;
    if (bytes > BF_ARENA_BYTES - arena->handed_out_bytes) return NULL;
    block = arena->bytes + arena->handed_out_bytes;
    arena->handed_out_bytes += bytes;
    return block;
}

static void release(bf_arena *arena, void *block, size_t bytes) {
    if (!block) return;
    void **list = &arena->released[class_of(bytes)];
    memcpy(block, list, sizeof block);
    *list = block;
}

void *bf_arena_resize(bf_arena *arena, void *block, size_t old_bytes, size_t new_bytes) {
    if (new_bytes > BF_ARENA_BYTES) return NULL;
    if (new_bytes == 0) {
        release(arena, block, old_bytes);
        return NULL;
    }
    if (block && class_of(new_bytes) == class_of(old_bytes)) return block;
    void *moved = take(arena, class_of(new_bytes));
    if (!moved) return new_bytes < old_bytes ? block : NULL;
    if (block) memcpy(moved, block, old_bytes < new_bytes ? old_bytes : new_bytes);
    release(arena, block, old_bytes);
    return moved;
}
