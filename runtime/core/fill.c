#include "fill.h"

static int64_t count_from(const bf_step_state *step, int64_t first) {
    const bf_request *request = &step->request;
    double budget = (double)step->plan.slice * (double)bf_max(request->size, 1);
    int64_t left = request->samples - first;
    int64_t count = 0;
    for (int64_t largest = 1; count < bf_min(left, step->rules.max_slice); count++) {
        largest = bf_max(largest, request->sizes[first + count]);
        if ((double)(count + 1) * (double)largest > budget) break;
    }
    return count == left ? count : count - count % step->rules.multiple;
}

/* The smallest slices stay as they are, since short samples too may need more than their share. */
void bf_fill_plan(bf_step_state *step) {
    step->is_filled = false;
    step->plan.slices = bf_plan_make(&step->rules, step->plan.samples, step->plan.slice).slices;
    if (step->plan.slices == 1 || step->plan.slice <= bf_step_smallest_slice(step)) return;
    int64_t slices = 0;
    for (int64_t first = step->first; first < step->request.samples; slices++) {
        int64_t count = count_from(step, first);
        if (count < step->rules.min_slice) return;
        first += count;
    }
    step->is_filled = slices < step->plan.slices;
    if (step->is_filled) step->plan.slices = slices;
}

int64_t bf_fill_count(const bf_step_state *step, int64_t index, int64_t first) {
    return step->is_filled ? count_from(step, first) : bf_plan_count(&step->plan, index);
}
