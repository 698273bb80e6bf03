#include "traces.h"

#include <math.h>

#include "core/hash.h"

enum { ROOMY = 400, USUAL_SIZE = 128, LONGEST_SIZE = 2048 };

/* It is no count of the kinds, so that a new kind leaves the others' traces as they are. */
enum { SEED_STRIDE = 6 };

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

/* The longest batch runs in slices of 4 to 48, and the shortest is 8 to 64 times shorter. Gives the
 * size of the shortest. */
static int64_t make_room_for_lengths(trace_step *steps, uint64_t *random, int64_t knee) {
    trace_step longest = {.size = LONGEST_SIZE, .knee = knee};
    double room = (double)random_scale(random, 4 * trace_sample_load(&longest),
                                       48 * trace_sample_load(&longest));
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        steps[i].room = room;
        steps[i].knee = knee;
    }
    return LONGEST_SIZE / random_scale(random, 8, 64);
}

/* Each epoch goes through all lengths. In half of the runs, memory is quadratic in them. */
static void sort_lengths(trace_step *steps, uint64_t *random, bool is_longest_first) {
    int64_t knee = random_between(random, 0, 1) ? 0 : random_scale(random, 16, LONGEST_SIZE);
    double shortest = (double)make_room_for_lengths(steps, random, knee);
    int64_t epoch = random_scale(random, 200, TRACE_STEPS);
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        double done = (double)(i % epoch) / (double)epoch;
        steps[i].size =
            llround(shortest * pow(LONGEST_SIZE / shortest, is_longest_first ? 1 - done : done));
    }
}

static void longest_first(trace_step *steps, uint64_t *random) {
    sort_lengths(steps, random, true);
}

static void shortest_first(trace_step *steps, uint64_t *random) {
    sort_lengths(steps, random, false);
}

static void quadratic(trace_step *steps, uint64_t *random) {
    int64_t shortest = make_room_for_lengths(steps, random, random_scale(random, 1, LONGEST_SIZE));
    for (int64_t i = 0; i < TRACE_STEPS; i++)
        steps[i].size = random_scale(random, shortest, LONGEST_SIZE);
}

/* Memory leaks until something frees it all. */
static void sawtooth(trace_step *steps, uint64_t *random) {
    int64_t high = usual_limit(random);
    int64_t low = random_scale(random, 8, high / 2);
    int64_t period = random_scale(random, 20, 2000);
    for (int64_t i = 0; i < TRACE_STEPS; i++)
        hold(steps, i, 1, high - (high - low) * (i % period) / period);
}

static void flicker(trace_step *steps, uint64_t *random) {
    int64_t high = usual_limit(random);
    int64_t low = random_scale(random, 8, high / 2);
    int64_t one_in = random_scale(random, 2, 50);
    for (int64_t i = 0; i < TRACE_STEPS; i++)
        hold(steps, i, 1, random_between(random, 1, one_in) == 1 ? low : high);
}

static void square_wave(trace_step *steps, uint64_t *random) {
    int64_t high = usual_limit(random);
    int64_t low = random_scale(random, 8, high / 2);
    int64_t stay = random_scale(random, 2, 200);
    for (int64_t i = 0; i < TRACE_STEPS; i++) hold(steps, i, 1, i / stay % 2 ? low : high);
}

/* Each step changes the room by up to 1% to 20%. */
static void random_walk(trace_step *steps, uint64_t *random) {
    double high = (double)(usual_limit(random) * USUAL_SIZE);
    double low = high / (double)random_between(random, 3, 12);
    double stride = (double)random_scale(random, 10, 200) / 1000;
    double room = high;
    for (int64_t i = 0; i < TRACE_STEPS; i++) {
        steps[i].room = room;
        room *= exp(stride * (2 * bf_hash_fraction(random_bits(random)) - 1));
        room = fmin(fmax(room, low), high);
    }
}

/* Each step's room is up to 5% to 50% off the usual. */
static void jitter(trace_step *steps, uint64_t *random) {
    double usual = (double)(random_scale(random, 16, 300) * USUAL_SIZE);
    double spread = (double)random_scale(random, 50, 500) / 1000;
    for (int64_t i = 0; i < TRACE_STEPS; i++)
        steps[i].room = usual * (1 + spread * (2 * bf_hash_fraction(random_bits(random)) - 1));
}

static const struct {
    const char *name, *title;
    trace_family family;
    void (*set_limits)(trace_step *steps, uint64_t *random);
} kinds[TRACE_KINDS] = {
    {"fixed", "fixed limit", TRACE_CALM, fixed_limit},
    {"squeeze", "squeeze that ends", TRACE_CALM, squeeze},
    {"neighbour", "neighbour", TRACE_CALM, neighbour},
    {"blips", "one-step blips", TRACE_CALM, blips},
    {"long_samples", "rare long samples", TRACE_CALM, long_samples},
    {"leak", "slow leak", TRACE_CALM, slow_leak},
    {"oversize", "a sample that does not fit", TRACE_REMEDIED, oversize},
    {"samples_meet", "a batch that should stay whole", TRACE_REMEDIED, samples_meet},
    {"longest_first", "longest first", TRACE_SIZED, longest_first},
    {"shortest_first", "shortest first", TRACE_SIZED, shortest_first},
    {"quadratic", "quadratic cost", TRACE_SIZED, quadratic},
    {"sawtooth", "sawtooth", TRACE_RESTLESS, sawtooth},
    {"flicker", "flicker", TRACE_RESTLESS, flicker},
    {"square_wave", "square wave", TRACE_RESTLESS, square_wave},
    {"random_walk", "random walk", TRACE_RESTLESS, random_walk},
    {"jitter", "jitter", TRACE_RESTLESS, jitter},
};

trace_family trace_family_of(int kind) {
    return kinds[kind].family;
}

const char *trace_name(int kind) {
    return kinds[kind].name;
}

const char *trace_title(int kind) {
    return kinds[kind].title;
}

void trace_make(int kind, uint64_t seed, trace_step steps[TRACE_STEPS]) {
    uint64_t random = seed * SEED_STRIDE + (uint64_t)kind;
    for (int i = 0; i < TRACE_STEPS; i++)
        steps[i] =
            (trace_step){seed % 2 ? random_between(&random, 224, 288) : 256, .size = USUAL_SIZE};
    kinds[kind].set_limits(steps, &random);
}
