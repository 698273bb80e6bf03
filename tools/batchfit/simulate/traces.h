/* Seeded traces of how much fits at each step of a run. */
#ifndef CLI_SIMULATE_TRACES_H
#define CLI_SIMULATE_TRACES_H

#include <stdbool.h>
#include <stdint.h>

enum { TRACE_STEPS = 20000, TRACE_KINDS = 16 };

typedef enum trace_family {
    TRACE_CALM,     /* the room changes seldom or slowly */
    TRACE_REMEDIED, /* slices are not enough */
    TRACE_SIZED,    /* the room stays, and the size keeps changing */
    TRACE_RESTLESS  /* the room keeps changing */
} trace_family;

typedef struct trace_step {
    int64_t samples;
    int64_t size;
    double room;        /* a slice fits if its samples times their load are no more */
    double update_room; /* as a share of what the update needs without remedies; 0 is enough */
    bool samples_meet;
    int64_t knee; /* the size at which a quadratic term doubles a sample's load; 0 for none */
} trace_step;

/* What one sample takes of the room. A size of 0 is unknown, and counts as 1. */
static inline int64_t trace_sample_load(const trace_step *step) {
    int64_t size = step->size > 0 ? step->size : 1;
    return step->knee > 0 ? size + size * size / step->knee : size;
}

/* The largest slice that fits, if remedies leave this share of what a sample needs. A room that was
 * computed from a slice must hold that slice, whichever way it was rounded. */
static inline int64_t trace_limit_with(const trace_step *step, double share_left) {
    double limit = step->room / ((double)trace_sample_load(step) * share_left) * (1 + 0x1p-48);
    return (int64_t)(limit < 0x1p60 ? limit : 0x1p60);
}

static inline int64_t trace_limit(const trace_step *step) {
    return trace_limit_with(step, 1);
}

static inline bool trace_update_fits(const trace_step *step, double share_left) {
    return step->update_room == 0 || share_left <= step->update_room;
}

/* One word, and a few. */
const char *trace_name(int kind);
const char *trace_title(int kind);

trace_family trace_family_of(int kind);

/* The seed picks depths, durations and rates. With an odd seed, batches vary around 256. */
void trace_make(int kind, uint64_t seed, trace_step steps[TRACE_STEPS]);

#endif
