#include "oracle.h"

#include <stdlib.h>

#include "core/plan.h"
#include "cost.h"
#include "output.h"

enum { MAX_CHOICES = 4096 };

typedef struct {
    int count;
    struct choice {
        double slices_left, update_left, slowdown;
    } items[MAX_CHOICES];
} choices;

static int64_t count_sets(bf_remedy_set tops, int rungs) {
    int64_t sets = 1;
    for (int i = 0; i < BF_MAX_REMEDIES && sets <= MAX_CHOICES; i++)
        sets *= bf_min(tops.levels[i], rungs) + 1;
    return sets;
}

/* Every set of levels, or where those are too many, evenly spaced ones. The last is the dearest. */
static void list_choices(const track *job, choices *all) {
    bf_remedy_set tops = job->remedies.offers.levels;
    int rungs = BF_MAX_REMEDY_LEVELS;
    while (count_sets(tops, rungs) > MAX_CHOICES) rungs--;
    all->count = (int)count_sets(tops, rungs);
    for (int number = 0; number < all->count; number++) {
        bf_remedy_set set = BF_NO_REMEDIES;
        for (int i = 0, rest = number; i < BF_MAX_REMEDIES; i++) {
            int own = (int)bf_min(tops.levels[i], rungs);
            if (own > 0) set.levels[i] = (uint8_t)(rest % (own + 1) * tops.levels[i] / own);
            rest /= own + 1;
        }
        all->items[number] =
            (struct choice){savings_memory_left(&job->remedies, set, track_work(job)),
                            savings_memory_left(&job->remedies, set, WORK_UPDATE),
                            savings_slowdown(&job->remedies, set)};
    }
}

/* 0 if it does not fit. */
static double cost_with(const track *job, const trace_step *batch, const struct choice *chosen) {
    int64_t limit = trace_limit_with(batch, chosen->slices_left);
    bool fits = limit >= bf_max(bf_min(job->min_slice, batch->samples), 1) &&
                trace_update_fits(batch, chosen->update_left);
    return fits ? chosen->slowdown * (double)cost_of_clean_step(batch->samples, limit) : 0;
}

/* A lost batch earns nothing, and costs as if it ran in slices of one, with every remedy if it
 * needs any. So losing it is worse than running it, however clumsily. */
static price price_in_slices(const track *job, const trace_step *batch, const choices *all) {
    double clumsy = (double)cost_of_clean_step(batch->samples, 1);
    price best = {0};
    if (trace_update_fits(batch, 1) && trace_limit(batch) > 0)
        best = (price){(double)cost_of_oracle(batch), clumsy, false, false};
    if (cost_with(job, batch, &all->items[0]) > 0) return best;
    for (int i = 1; i < all->count; i++) {
        double cost = cost_with(job, batch, &all->items[i]);
        if (cost > 0 && (!best.has_remedies || cost < best.cost))
            best = (price){cost, clumsy * all->items[all->count - 1].slowdown, true, false};
    }
    return best;
}

/* Where samples meet, the oracle keeps the batch whole if any remedies let it. */
static price price_of(const track *job, const trace_step *batch, const choices *all) {
    price best = price_in_slices(job, batch, all);
    if (!batch->samples_meet || best.cost == 0) return best;
    best.is_inexact = true;
    for (int i = 0; i < all->count; i++) {
        if (trace_limit_with(batch, all->items[i].slices_left) < batch->samples) continue;
        double cost = cost_with(job, batch, &all->items[i]);
        if (cost > 0 && (best.is_inexact || cost < best.cost))
            best = (price){cost, best.cost_of_loss, i > 0, false};
    }
    return best;
}

static bool are_alike(const trace_step *left, const trace_step *right) {
    return left->samples == right->samples && left->size == right->size &&
           left->room == right->room && left->update_room == right->update_room &&
           left->samples_meet == right->samples_meet && left->knee == right->knee;
}

void oracle_price(track *job) {
    choices *all = allocate(1, sizeof *all);
    list_choices(job, all);
    for (size_t i = 0; i < job->count; i++) {
        stretch *at = &job->stretches[i];
        bool repeats = i > 0 && are_alike(&at->batch, &at[-1].batch);
        at->price = repeats ? at[-1].price : price_of(job, &at->batch, all);
    }
    free(all);
}
