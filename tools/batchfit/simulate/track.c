#include "track.h"

#include <stdlib.h>

#include "output.h"

void track_append(track *job, stretch more) {
    if (job->count == job->capacity) {
        job->capacity = job->capacity * 2 + 16;
        job->stretches = reallocate(job->stretches, job->capacity, sizeof more);
    }
    job->stretches[job->count++] = more;
}

void track_free(track *job) {
    free(job->stretches);
}

track track_of_trace(int kind, uint64_t seed) {
    track job = {.name = "train"};
    trace_step *steps = allocate(TRACE_STEPS, sizeof *steps);
    trace_make(kind, seed, steps);
    for (int i = 0; i < TRACE_STEPS; i++) track_append(&job, (stretch){1, .batch = steps[i]});
    free(steps);
    return job;
}
