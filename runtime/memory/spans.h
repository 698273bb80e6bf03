/* A set of address ranges that do not overlap. Each call takes logarithmic time. */
#ifndef BF_MEMORY_SPANS_H
#define BF_MEMORY_SPANS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NULL is the empty set. */
typedef struct bf_span {
    uintptr_t start, end;
    struct bf_span *sides[2]; /* those at lower addresses, and those at higher ones */
} bf_span;

bool bf_spans_overlap(const bf_span *spans, const void *data, size_t bytes);

/* The range is not empty and overlaps none. False if there is no host memory. */
bool bf_spans_add(bf_span **spans, const void *data, size_t bytes);

/* Removes the range that starts at `data`, if there is one. */
void bf_spans_remove(bf_span **spans, const void *data);

void bf_spans_free(bf_span **spans);

#endif
