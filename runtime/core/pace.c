/* A round times a few steps with the favourite, and then a few with a rival, once the search has
 * found slices for it. A rival that is clearly faster takes over. One that is not earns a rest,
 * long enough to make up for what it lost.
 *
 * The rivals are each remedy at its top level and at half of that. While a remedy is the favourite,
 * every other round is against slices alone, which also finds out whether memory has come back. */
#include "pace.h"

#include <math.h>

enum {
    TIMED_STEPS = 8,
    SETTLING_STEPS = 4,
    ROUND_STEPS = 2 * TIMED_STEPS + SETTLING_STEPS,
    /* Rivals lose one part in this of the time. */
    TRIAL_SHARE = 100,
    MIN_REST = 64,
    MAX_REST = 1024,
    RUNGS = 2,
    CONTENDERS = 1 + BF_MAX_REMEDIES * RUNGS,
};

static const double CLEAR_GAIN = 0.03;
static const double PACE_UNIT = 0x1p20, MAX_PACE = 0x1p48;

static int place_of(int64_t contender) {
    return (int)((contender - 1) / RUNGS);
}

/* Empty for one that this batch cannot have, or that is the same as the rung above. */
static bf_remedy_set remedies_of(int64_t contender, const bf_batch *batch) {
    bf_remedy_set set = BF_NO_REMEDIES;
    if (contender == 0 || contender >= CONTENDERS) return set;
    int place = place_of(contender);
    set.levels[place] = (uint8_t)(batch->available.levels[place] >> (contender - 1) % RUNGS);
    set = bf_remedies_masked(set, batch->offers->if_faster);
    return bf_remedies_masked(set, bf_batch_helping(batch, false));
}

static void begin_round(bf_pace *pace, const bf_batch *batch) {
    if (remedies_of(pace->favourite, batch).bits == 0) pace->favourite = 0;
    int64_t others[CONTENDERS];
    int64_t count = 0;
    for (int64_t each = 1; each < CONTENDERS; each++)
        if (each != pace->favourite && remedies_of(each, batch).bits != 0) others[count++] = each;
    bool has_remedy = pace->favourite != 0;
    bool is_against_slices = count == 0 || (has_remedy && pace->rounds % 2 == 0);
    pace->rival = is_against_slices ? 0 : others[(pace->rounds >> has_remedy) % count];
}

bf_remedy_set bf_pace_choose(bf_pace *pace, const bf_batch *batch, int64_t step, bool *is_timed) {
    *is_timed = step >= pace->rests_until;
    if (*is_timed && pace->steps == 0) begin_round(pace, batch);
    return remedies_of(pace->steps < TIMED_STEPS ? pace->favourite : pace->rival, batch);
}

static void end_round(bf_pace *pace, int64_t step) {
    double own = (double)pace->sum[0] * (double)pace->timed[1];
    double rivals = (double)pace->sum[1] * (double)pace->timed[0];
    double loss = own > 0 ? rivals / own - 1 : INFINITY;
    bool has_won = loss < -CLEAR_GAIN;
    double rest = fmin(fmax(loss * (ROUND_STEPS - TIMED_STEPS) * TRIAL_SHARE, MIN_REST), MAX_REST);
    *pace = (bf_pace){.favourite = has_won ? pace->rival : pace->favourite,
                      .rounds = pace->rounds + 1,
                      .rests_until = step + (int64_t)rest};
}

void bf_pace_note(bf_pace *pace, const bf_batch *batch, int64_t step, int64_t microseconds) {
    bool is_rivals = pace->steps >= TIMED_STEPS;
    bool is_settled = !is_rivals || pace->steps >= TIMED_STEPS + SETTLING_STEPS;
    if (microseconds > 0 && is_settled) {
        double work = (double)batch->samples * (double)bf_max(batch->size, 1);
        pace->sum[is_rivals] += (int64_t)fmin((double)microseconds * PACE_UNIT / work, MAX_PACE);
        pace->timed[is_rivals]++;
    }
    if (++pace->steps >= ROUND_STEPS) end_round(pace, step);
}

int64_t bf_pace_translate(int64_t favourite, const bf_remedy_names *from,
                          const bf_remedy_names *to) {
    if (favourite <= 0 || favourite > (int64_t)from->count * RUNGS) return 0;
    int place = bf_remedy_find(to, from->items[place_of(favourite)]);
    return place < 0 ? 0 : 1 + (int64_t)place * RUNGS + (favourite - 1) % RUNGS;
}
