/* Seeded traces of how much fits at each step of a run. */
#ifndef BENCHMARKS_TRACES_H
#define BENCHMARKS_TRACES_H

#include <stdint.h>

enum { TRACE_STEPS = 20000, TRACE_KINDS = 6 };

typedef struct trace_step {
    int64_t samples;
    int64_t size;
    int64_t limit; /* the largest slice that fits */
} trace_step;

const char *trace_name(int kind);

/* The seed picks depths, durations and rates. With an odd seed, batches vary around 256. */
void trace_make(int kind, uint64_t seed, trace_step steps[TRACE_STEPS]);

#endif
