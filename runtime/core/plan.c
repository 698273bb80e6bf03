#include "plan.h"

static int64_t divide_up(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

int64_t bf_plan_count(const bf_plan *plan, int64_t index) {
    if (plan->slices == 1) return plan->samples;
    int64_t units = plan->samples / plan->multiple;
    int64_t count = (units / plan->slices + (index < units % plan->slices)) * plan->multiple;
    return index == plan->slices - 1 ? count + plan->samples % plan->multiple : count;
}

bf_plan bf_plan_of(const bf_slice_rules *rules, int64_t samples, int64_t slices) {
    bf_plan plan = {samples, rules->multiple, slices, 0};
    plan.slice = bf_max(bf_plan_count(&plan, 0), bf_plan_count(&plan, slices - 1));
    return plan;
}

/* The remainder can stand in for one unit of the last slice, if it brings that up to min_slice. */
static int64_t most_slices(const bf_slice_rules *rules, int64_t samples) {
    int64_t min_units = divide_up(rules->min_slice, rules->multiple);
    int64_t short_slice = (min_units - 1) * rules->multiple + samples % rules->multiple;
    int64_t units = samples / rules->multiple + (short_slice >= rules->min_slice);
    int64_t slices = bf_max(1, units / min_units);
    return rules->most_slices > 0 ? bf_min(slices, rules->most_slices) : slices;
}

/* Both the first slice, with an extra unit, and the last, with the remainder, must be in bounds. */
static int64_t fewest_slices(int64_t samples, int64_t multiple, int64_t slice) {
    int64_t units = samples / multiple;
    int64_t last_units = (slice - samples % multiple) / multiple;
    return bf_max(divide_up(units, slice / multiple), units / (last_units + 1) + 1);
}

bf_plan bf_plan_make(const bf_slice_rules *rules, int64_t samples, int64_t slice) {
    slice = bf_max(bf_min(slice, rules->max_slice), rules->multiple);
    if (slice >= samples) return (bf_plan){samples, rules->multiple, 1, samples};
    int64_t slices = fewest_slices(samples, rules->multiple, slice);
    return bf_plan_of(rules, samples, bf_min(slices, most_slices(rules, samples)));
}

bf_plan bf_plan_next_larger(const bf_slice_rules *rules, const bf_plan *plan) {
    int64_t slices = bf_plan_make(rules, plan->samples, plan->slice).slices;
    if (slices == 1) return *plan;
    return bf_plan_make(rules, plan->samples, bf_plan_of(rules, plan->samples, slices - 1).slice);
}
