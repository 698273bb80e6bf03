#include "hindsight.h"

#include <math.h>

#include "cost.h"

static void take_step(fixed_slice *rule, const trace_step *step) {
    int64_t limit = trace_limit(step);
    int64_t slice = largest_of_balanced(step->samples, rule->slice);
    while (slice > limit && slice > 1) {
        rule->cost += (double)cost_of_slice(slice);
        rule->faults++;
        slice = largest_of_balanced(step->samples, divide_up(slice, 2));
    }
    rule->cost += (double)cost_of_clean_step(step->samples, slice);
}

fixed_slice hindsight_best_slice(const trace_step steps[TRACE_STEPS]) {
    int64_t largest = 1;
    for (int i = 0; i < TRACE_STEPS; i++)
        if (steps[i].samples > largest) largest = steps[i].samples;
    fixed_slice best = {.cost = INFINITY};
    for (int64_t slice = largest; slice > 0; slice--) {
        fixed_slice rule = {.slice = slice};
        for (int i = 0; i < TRACE_STEPS && rule.cost < best.cost; i++) take_step(&rule, &steps[i]);
        if (rule.cost < best.cost) best = rule;
    }
    return best;
}
