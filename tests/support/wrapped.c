#include "wrapped.h"

#include <stddef.h>

struct wrapped_clock wrapped_clock;
struct wrapped_heap wrapped_heap;

static bool may_allocate(void) {
    int64_t nth = ++wrapped_heap.allocations;
    if (wrapped_heap.fails_at == 0 || nth < wrapped_heap.fails_at) return true;
    return nth > wrapped_heap.fails_at && !wrapped_heap.fails_for_good;
}

static void *count_block(void *block) {
    wrapped_heap.live_blocks += block != NULL;
    return block;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
double __real_bf_system_seconds(void);
void __real_bf_system_sleep(double seconds);
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_bf_system_allocate(size_t alignment, size_t bytes);
void __real_bf_system_release(void *block);
void *__real_realloc(void *block, size_t bytes);
void __real_free(void *block);

double __wrap_bf_system_seconds(void) {
    return __real_bf_system_seconds() + wrapped_clock.slept_seconds;
}

void __wrap_bf_system_sleep(double seconds) {
    if (wrapped_clock.before_sleep) wrapped_clock.before_sleep();
    if (wrapped_clock.is_real)
        __real_bf_system_sleep(seconds);
    else
        wrapped_clock.slept_seconds += seconds;
}

void *__wrap_malloc(size_t bytes) {
    return may_allocate() ? count_block(__real_malloc(bytes)) : NULL;
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return may_allocate() ? count_block(__real_calloc(count, bytes)) : NULL;
}

void *__wrap_bf_system_allocate(size_t alignment, size_t bytes) {
    return may_allocate() ? count_block(__real_bf_system_allocate(alignment, bytes)) : NULL;
}

/* On some platforms it calls free, which counts too. */
void __wrap_bf_system_release(void *block) {
    int64_t left = wrapped_heap.live_blocks - (block != NULL);
    __real_bf_system_release(block);
    wrapped_heap.live_blocks = left;
}

void *__wrap_realloc(void *block, size_t bytes) {
    if (!block) return __wrap_malloc(bytes);
    return may_allocate() ? __real_realloc(block, bytes) : NULL;
}

void __wrap_free(void *block) {
    wrapped_heap.live_blocks -= block != NULL;
    __real_free(block);
}
/* NOLINTEND(bugprone-reserved-identifier) */
