#include "situations.h"

#include <limits.h>

enum { BATCH = 256, ROOMY = 400, USUAL_SIZE = 128, MAX_ACTS = 4, VARIANTS = 4 };

/* Steps that are alike. `fits` is the largest slice at the usual size. */
typedef struct {
    int steps;
    int64_t fits;
    int64_t samples;    /* 0 for the usual batch */
    int64_t size_times; /* 0 for the usual size */
    bool samples_meet;
    bool nears_deadline; /* a minute is left, beside the time for a checkpoint */
    scene extras;
    enum { NO_NEED, SOME_REMEDY, ALL_REMEDIES } sample_needs, update_needs;
} act;

#define QUIET                                                                                      \
    { 3, .fits = ROOMY }

static const struct {
    const char *description;
    act acts[MAX_ACTS];
} scripts[] = {
    {"quiet steps", {{20, .fits = ROOMY}}},
    {"a fault in the first step", {{20, .fits = 40}}},
    {"memory that falls and returns", {QUIET, {20, .fits = 20}, {60, .fits = ROOMY}}},
    {"a long batch", {QUIET, {1, ROOMY, .size_times = 64}, QUIET}},
    {"batches of 1, 7 and 1000",
     {{2, 3, .samples = 1}, {2, 3, .samples = 7}, {2, 90, .samples = 1000}}},
    {"a slice that is too large", {{4, 40, .extras.refusal = BF_TOO_LARGE}}},
    {"an error that only suggests a fault",
     {{2, 0, .extras = {.refusal = BF_FAILED, .suspect = true}}, QUIET}},
    {"a fault in the update",
     {{1, ROOMY, .extras.update_faults = 1}, {1, 40, .extras.update_faults = 4}, QUIET}},
    {"an update that never fits", {QUIET, {1, ROOMY, .extras.update_faults = INT_MAX}, QUIET}},
    {"memory that returns after a wait", {QUIET, {1, ROOMY, .extras.blocked_seconds = 10}, QUIET}},
    {"nothing fits, from the start", {{1, .fits = 0}, QUIET}},
    {"nothing fits any more", {QUIET, {2, .fits = 0}, QUIET}},
    {"evaluation", {{3, ROOMY, .extras.evaluates = true}, {3, 40, .extras.evaluates = true}}},
    {"evaluation and another job between training steps",
     {QUIET, {2, 40, .extras.evaluates = true}, {2, 40, .extras.name = "warmup"}, QUIET}},
    {"a sample that needs a remedy for a while",
     {QUIET, {12, .sample_needs = SOME_REMEDY}, {40, .fits = ROOMY}}},
    {"a sample that needs every remedy", {QUIET, {3, .sample_needs = ALL_REMEDIES}, QUIET}},
    {"an update that needs remedies",
     {{3, ROOMY, .update_needs = SOME_REMEDY}, {3, ROOMY, .update_needs = ALL_REMEDIES}, QUIET}},
    {"evaluation that needs a remedy",
     {{3, .sample_needs = SOME_REMEDY, .extras.evaluates = true}, QUIET}},
    {"a remedy that fails",
     {QUIET,
      {2, .sample_needs = SOME_REMEDY, .extras.remedy_faults = 1},
      {1, .sample_needs = SOME_REMEDY, .extras.remedy_faults = INT_MAX},
      QUIET}},
    {"samples that meet",
     {{3, ROOMY, .samples_meet = true},
      {6, 200, .samples_meet = true},
      {20, 2, .samples_meet = true},
      {60, ROOMY, .samples_meet = true}}},
    {"slices that nobody has checked",
     {{3, ROOMY, .extras.is_unchecked = true}, {6, 40, .extras.is_unchecked = true}}},
    {"a deadline that passes during a wait",
     {{3, ROOMY, .nears_deadline = true},
      {2, .fits = 0},
      {3, 40, .extras.evaluates = true},
      QUIET}},
};

int situation_count(void) {
    return (int)BF_COUNT(scripts) * VARIANTS;
}

/* The most usual variant comes first, so that a failure names no more than it needs. */
situation situation_at(int index) {
    int variant = index / (int)BF_COUNT(scripts);
    situation found = {.script = index % (int)BF_COUNT(scripts),
                       .has_readings = variant % 2 == 0,
                       .size = variant < 2 ? USUAL_SIZE : 0};
    found.description =
        phrase_of("%s, %s memory readings%s", scripts[found.script].description,
                  found.has_readings ? "with" : "without", found.size == 0 ? ", at size 0" : "");
    return found;
}

/* A share of the plain need. It follows the offers, so that any of them can be seen to work. */
static double room_for_remedies(const savings *remedies, work kind, bool needs_all) {
    double least = savings_memory_left(remedies, remedies->offers.levels, kind);
    return needs_all ? least : (1 + least) / 2;
}

static scene scene_of(const act *each, int64_t usual_size, const savings *remedies) {
    scene met = each->extras;
    int64_t times = bf_max(each->size_times, 1);
    met.batch = (trace_step){each->samples > 0 ? each->samples : BATCH, .size = usual_size * times,
                             .samples_meet = each->samples_meet};
    int64_t limit = each->fits / times;
    work kind = met.evaluates ? WORK_EVALUATION : WORK_SLICES;
    double samples = each->sample_needs == NO_NEED
                         ? (double)limit
                         : room_for_remedies(remedies, kind, each->sample_needs == ALL_REMEDIES);
    met.batch.room = samples * (double)trace_sample_load(&met.batch);
    if (each->update_needs != NO_NEED)
        met.batch.update_room =
            room_for_remedies(remedies, WORK_UPDATE, each->update_needs == ALL_REMEDIES);
    return met;
}

void situation_play(const situation *played, simulator *host) {
    if (played->has_readings) host->card_room = (double)(ROOMY * bf_max(played->size, 1));
    const act *acts = scripts[played->script].acts;
    for (const act *each = acts; each < acts + MAX_ACTS; each++) {
        if (each->nears_deadline)
            host->options.deadline_seconds = host->options.checkpoint_seconds + 60;
        scene met = scene_of(each, played->size, &host->remedies);
        for (int i = 0; i < each->steps && !simulator_has_failed(host); i++)
            simulator_step(host, &met);
    }
}
