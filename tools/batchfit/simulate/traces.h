/* Seeded traces of how much fits at each step of a run. */
#ifndef CLI_SIMULATE_TRACES_H
#define CLI_SIMULATE_TRACES_H

#include <stdint.h>

enum { TRACE_STEPS = 20000, TRACE_KINDS = 6 };

typedef struct trace_step {
    int64_t samples;
    int64_t size;
    int64_t room; /* a slice fits if its samples times their size are no more */
} trace_step;

/* What one sample takes of the room. A size of 0 is unknown, and counts as 1. */
static inline int64_t trace_sample_load(const trace_step *step) {
    return step->size > 0 ? step->size : 1;
}

/* The largest slice that fits. */
static inline int64_t trace_limit(const trace_step *step) {
    return step->room / trace_sample_load(step);
}

/* One word, and a few. */
const char *trace_name(int kind);
const char *trace_title(int kind);

/* The seed picks depths, durations and rates. With an odd seed, batches vary around 256. */
void trace_make(int kind, uint64_t seed, trace_step steps[TRACE_STEPS]);

#endif
