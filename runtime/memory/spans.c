/* A treap: a search tree by address, and a heap by the address's hash. The hash keeps it shallow in
 * whatever order the ranges come. */
#include "spans.h"

#include <stdlib.h>

#include "core/hash.h"

static uint64_t rank_of(const bf_span *span) {
    return bf_hash(0, (int64_t)span->start);
}

bool bf_spans_overlap(const bf_span *spans, const void *data, size_t bytes) {
    uintptr_t start = (uintptr_t)data;
    while (spans && (start >= spans->end || start + bytes <= spans->start))
        spans = spans->sides[start > spans->start];
    return spans != NULL;
}

/* Deals a tree out to the two sides of `root`. */
static void split(bf_span *tree, bf_span *root) {
    bf_span **ends[2] = {&root->sides[0], &root->sides[1]};
    while (tree) {
        bool side = tree->start > root->start;
        *ends[side] = tree;
        ends[side] = &tree->sides[!side];
        tree = tree->sides[!side];
    }
    *ends[0] = *ends[1] = NULL;
}

bool bf_spans_add(bf_span **spans, const void *data, size_t bytes) {
    bf_span *added = malloc(sizeof *added);
    if (!added) return false;
    added->start = (uintptr_t)data;
    added->end = added->start + bytes;
    while (*spans && rank_of(*spans) > rank_of(added))
        spans = &(*spans)->sides[added->start > (*spans)->start];
    split(*spans, added);
    *spans = added;
    return true;
}

static void remove_root(bf_span **place) {
    bf_span *sides[2] = {(*place)->sides[0], (*place)->sides[1]};
    free(*place);
    while (sides[0] && sides[1]) {
        bool side = rank_of(sides[1]) > rank_of(sides[0]);
        *place = sides[side];
        place = &sides[side]->sides[!side];
        sides[side] = *place;
    }
    *place = sides[0] ? sides[0] : sides[1];
}

void bf_spans_remove(bf_span **spans, const void *data) {
    uintptr_t start = (uintptr_t)data;
    while (*spans && (*spans)->start != start) spans = &(*spans)->sides[start > (*spans)->start];
    if (*spans) remove_root(spans);
}

void bf_spans_free(bf_span **spans) {
    while (*spans) remove_root(spans);
}
