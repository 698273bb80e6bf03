#include "traces.h"

#include <math.h>

#include "core/hash.h"

enum { ROOMY = 400, USUAL_SIZE = 128 };

/* SplitMix64. */
static uint64_t random_bits(uint64_t *random) {
    uint64_t bits = bf_hash(*random, 0);
    *random += BF_HASH_STRIDE;
    return bits;
}

/* Both ends are included. */
static int64_t random_between(uint64_t *random, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(random) % (uint64_t)(high - low + 1));
}

/* As likely to land in one octave as in another. */
static int64_t random_scale(uint64_t *random, int64_t low, int64_t high) {
    return llround((double)low *
                   pow((double)high / (double)low, bf_hash_fraction(random_bits(random))));
}

/* Half of the runs have room for the whole batch when nothing else is going on. */
static int64_t usual_limit(uint64_t *random) {
    return random_between(random, 0, 1) ? ROOMY : random_scale(random, 64, 255);
}

static void hold(trace_step *steps, int64_t from, int64_t count, int64_t limit) {
    for (int64_t i = from; i < from + count && i < TRACE_STEPS; i++)
        steps[i].room = (double)(limit * USUAL_SIZE);
}

static void fixed_limit(trace_step *steps, uint64_t *random) {
    hold(steps, 0, TRACE_STEPS, random_scale(random, 4, 255));
}

static void squeeze(trace_step *steps, uint64_t *random) {
    int64_t usual = usual_limit(random);
    hold(steps, 0, TRACE_STEPS, usual);
    int64_t from = random_between(random, 0, 8000);
    int64_t count = random_scale(random, 200, 10000);
    hold(steps, from, count, random_scale(random, 4, usual / 2));
}

static void neighbour(trace_step *steps, uint64_t *random) {
    int64_t usual = usual_limit(random);
    int64_t typical_stay = random_scale(random, 200, 2000);
    int64_t from = 0;
    for (int present = 0; from < TRACE_STEPS; present = !present) {
        int64_t count = random_between(random, typical_stay / 2, typical_stay * 3 / 2);
        hold(steps, from, count, present ? random_scale(random, 12, usual / 2) : usual);
        from += count;
    }
}

static void blips(trace_step *steps, uint64_t *random) {
    int64_t usual = usual_limit(random);
    int64_t one_in = random_scale(random, 100, 1000);
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        int blip = random_between(random, 1, one_in) == 1;
        hold(steps, i, 1, blip ? random_scale(random, 8, usual / 2) : usual);
    }
}

static void long_samples(trace_step *steps, uint64_t *random) {
    int64_t usual = usual_limit(random);
    int64_t one_in = random_scale(random, 20, 500);
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        int is_long = random_between(random, 1, one_in) == 1;
        steps[i].size = is_long ? random_scale(random, 256, 2048) : random_between(random, 96, 128);
        steps[i].room = (double)(usual * USUAL_SIZE);
    }
}

static void slow_leak(trace_step *steps, uint64_t *random) {
    int64_t first = usual_limit(random);
    int64_t last = random_scale(random, 4, 48);
    for (int64_t i = 0; i < TRACE_STEPS; i++)
        hold(steps, i, 1, first - (first - last) * i / TRACE_STEPS);
}

/* Now and then a sample is too long for all of the room, and once the room is too small for any. */
static void oversize(trace_step *steps, uint64_t *random) {
    int64_t usual = usual_limit(random);
    hold(steps, 0, TRACE_STEPS, usual);
    int64_t from = random_between(random, 1000, 8000);
    int64_t until = from + random_scale(random, 100, 1000);
    double room = (double)random_between(random, USUAL_SIZE / 3, USUAL_SIZE * 3 / 4);
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        if (i >= from && i < until)
            steps[i].room = room;
        else if (random_between(random, 1, 500) == 1)
            steps[i].size = usual * random_between(random, USUAL_SIZE + 1, 3 * USUAL_SIZE);
    }
}

/* The room is by turns enough for the whole batch, for that with remedies, and for slices only. */
static void samples_meet(trace_step *steps, uint64_t *random) {
    hold(steps, 0, TRACE_STEPS, ROOMY);
    int64_t from = random_between(random, 1000, 8000);
    hold(steps, from, random_between(random, 3000, 6000), random_between(random, 64, 192));
    from += random_between(random, 500, 1500);
    hold(steps, from, random_scale(random, 100, 1000), random_between(random, 4, 8));
    for (int64_t i = 0; i < TRACE_STEPS; i++) steps[i].samples_meet = true;
}

static const struct {
    const char *name, *title;
    void (*set_limits)(trace_step *steps, uint64_t *random);
} kinds[ALL_TRACE_KINDS] = {
    {"fixed", "fixed limit", fixed_limit},
    {"squeeze", "squeeze that ends", squeeze},
    {"neighbour", "neighbour", neighbour},
    {"blips", "one-step blips", blips},
    {"long_samples", "rare long samples", long_samples},
    {"leak", "slow leak", slow_leak},
    {"oversize", "a sample that does not fit", oversize},
    {"samples_meet", "a batch that should stay whole", samples_meet},
};

const char *trace_name(int kind) {
    return kinds[kind].name;
}

const char *trace_title(int kind) {
    return kinds[kind].title;
}

void trace_make(int kind, uint64_t seed, trace_step steps[TRACE_STEPS]) {
    uint64_t random = seed * TRACE_KINDS + (uint64_t)kind;
    for (int i = 0; i < TRACE_STEPS; i++)
        steps[i] =
            (trace_step){seed % 2 ? random_between(&random, 224, 288) : 256, .size = USUAL_SIZE};
    kinds[kind].set_limits(steps, &random);
}
