#include "fill.h"

#include <math.h>

#include "packing.h"

/* Nothing is known of what a slice costs, so each is filled. */
static bf_packing packing_of(const bf_step_state *step) {
    const bf_request *request = &step->request;
    double budget = (double)step->plan.slice * (double)bf_max(request->size, 1);
    return (bf_packing){request->sizes, request->samples, step->rules, budget, INFINITY};
}

/* The smallest slices stay as they are, since short samples too may need more than their share. */
void bf_fill_plan(bf_step_state *step) {
    step->is_filled = false;
    step->plan.slices = bf_plan_make(&step->rules, step->plan.samples, step->plan.slice).slices;
    if (step->plan.slices == 1 || step->plan.slice <= bf_step_smallest_slice(step)) return;
    bf_packing packing = packing_of(step);
    int64_t slices = 0;
    for (int64_t first = step->first; first < step->request.samples; slices++) {
        int64_t count = bf_packing_count(&packing, first);
        if (count > step->plan.slice && !bf_packing_fits(&packing, first, count)) return;
        first += count;
    }
    step->is_filled = slices < step->plan.slices;
    if (step->is_filled) step->plan.slices = slices;
}

int64_t bf_fill_count(const bf_step_state *step, int64_t index, int64_t first) {
    if (!step->is_filled) return bf_plan_count(&step->plan, index);
    bf_packing packing = packing_of(step);
    return bf_packing_count(&packing, first);
}
