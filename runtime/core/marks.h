/* A bounded list of slices that were seen to fit, or to fail. */
#ifndef BF_CORE_MARKS_H
#define BF_CORE_MARKS_H

#include <stdbool.h>
#include <stdint.h>

enum { BF_MAX_MARKS = 128 };

/* What one slice asks of memory. */
typedef struct bf_load {
    int64_t size;
    int64_t slice;
    bool accumulating; /* earlier slices' gradients are held as well */
} bf_load;

typedef struct bf_mark {
    bf_load load;
    int64_t since; /* failures: the step at which this shortage began; too large: a bf_origin */
    int64_t free_bytes; /* failures: the reading after rollback, or BF_UNKNOWN */
} bf_mark;

typedef struct bf_marks {
    int count;
    bf_mark items[BF_MAX_MARKS]; /* oldest first */
} bf_marks;

/* Whether `light` is sure to need no more memory than `heavy`. */
static inline bool bf_load_within(bf_load light, bf_load heavy) {
    return light.size <= heavy.size && light.slice <= heavy.slice &&
           light.accumulating <= heavy.accumulating;
}

/* A full list loses its oldest mark. */
void bf_marks_add(bf_marks *marks, bf_mark mark);
void bf_marks_remove(bf_marks *marks, int index);

/* The oldest mark that is at least as heavy as `load`, or at most as heavy; NULL if none is. */
const bf_mark *bf_marks_find_heavier(const bf_marks *marks, bf_load load);
const bf_mark *bf_marks_find_lighter(const bf_marks *marks, bf_load load);

/* Removes the marks from step `since` on that are at least as heavy as `load`. */
void bf_marks_remove_heavier(bf_marks *marks, bf_load load, int64_t since);
void bf_marks_remove_lighter(bf_marks *marks, bf_load load);

/* Each adds `load` in place of the marks that it covers, unless one covers it, and tells if so. */
bool bf_marks_keep_heaviest(bf_marks *marks, bf_load load);
bool bf_marks_keep_lightest(bf_marks *marks, bf_load load);

/* Of the marks at `size` or below, the one with the smallest slice; NULL if there is none. */
const bf_mark *bf_marks_smallest(const bf_marks *marks, int64_t size);

/* The largest slice under `load.slice` that a mark covers, for that kind of load; 0 if none. */
int64_t bf_marks_largest_below(const bf_marks *marks, bf_load load);

#endif
