/* The linker sends the library's sleeps and heap allocations through here. */
#ifndef TESTS_WRAPPED_H
#define TESTS_WRAPPED_H

#include <stdbool.h>
#include <stdint.h>

/* Sleeping only moves the clock forward, unless `is_real`. */
extern struct wrapped_clock {
    bool is_real;
    double slept_seconds;
    void (*before_sleep)(void); /* or NULL */
} wrapped_clock;

extern struct wrapped_heap {
    int64_t allocations; /* attempted */
    int64_t live_blocks;
    int64_t fails_at; /* the allocation that fails, or 0 */
    bool fails_for_good;
} wrapped_heap;

#endif
