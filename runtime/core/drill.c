#include "drill.h"

#include "hash.h"

/* A step that is struck is struck again half of the time, so that later slices fail too. */
enum { MAX_DRILLS = 3 };

bool bf_drill_strikes(const bf_step_state *step, const bf_options *options) {
    if (step->ladder.drills == MAX_DRILLS || step->attempts != step->ladder.drills + 1)
        return false;
    uint64_t seed = bf_hash(0, options->drill_seed);
    uint64_t draw = bf_hash(bf_hash(seed, step->index), step->attempts);
    double chance = step->ladder.drills == 0 ? options->drill : 0.5;
    return bf_hash_fraction(draw) < chance &&
           bf_hash(draw, 0) % (uint64_t)step->plan.slices == (uint64_t)step->slice_index;
}
